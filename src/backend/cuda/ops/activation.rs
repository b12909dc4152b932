//! Activations and gates.

use anyhow::Result;

use crate::backend::Matrix;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::view::{RawView, bytes_of, raw_or_absent};
use crate::backend::op;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawActivation {
    x: RawView,
    y: RawView,
    dy: RawView,
    dx: RawView,
    cols: i32,
    gated: i32,
    function: i32,
}

/// With the bytes of all its operands.
pub type ActivationOperands = (RawActivation, usize);

impl Cuda {
    /// `gradients` are `dy` and `dx`.
    pub(super) fn activation_operands(
        &self,
        kind: op::Activation,
        x: Matrix,
        y: Option<Matrix>,
        gradients: Option<(Matrix, Matrix)>,
    ) -> Result<ActivationOperands> {
        let (dy, dx) = gradients.unzip();
        let [y, dy, dx] = [self.optional(y)?, self.optional(dy)?, self.optional(dx)?];
        let x = self.view(x)?;
        let operands = RawActivation {
            x: x.raw(),
            y: raw_or_absent(y),
            dy: raw_or_absent(dy),
            dx: raw_or_absent(dx),
            cols: i32::try_from(x.cols / kind.fan_in())?,
            gated: i32::from(kind.fan_in() == 2),
            function: match kind {
                op::Activation::SwiGlu => 0,
                op::Activation::Gelu | op::Activation::GeGlu => 1,
                op::Activation::Glu => 2,
            },
        };
        Ok((operands, bytes_of([Some(x), y, dy, dx])))
    }

    /// The backward pass, if there are `gradients`.
    pub(super) fn activation(
        &mut self,
        kind: op::Activation,
        x: Matrix,
        y: Option<Matrix>,
        gradients: Option<(Matrix, Matrix)>,
    ) -> Result<()> {
        let (operands, bytes) = self.activation_operands(kind, x, y, gradients)?;
        let name = if gradients.is_some() { "activation_backward" } else { "activation" };
        self.launch(
            self.kernel(name)?.cells(x.rows, operands.cols as usize).moving(bytes),
            &[&operands],
        )
    }
}
