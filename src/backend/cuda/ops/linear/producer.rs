//! Which operations make the adapters' first product as they write its input: `lora_fused.cu`.

use std::any::Any;

use anyhow::Result;

use super::adapters::{suits_tensor_cores, suits_tensor_cores_backward};
use crate::backend::cuda::Cuda;
use crate::backend::cuda::ops::norm::group_size;
use crate::backend::cuda::view::RawView;
use crate::backend::op::{Linear, NormKind, saved_cols};
use crate::backend::{DType, Matrix, Op};

/// A job of these kernels has this many ranks, and all jobs' sums stay in registers.
pub const JOB_RANKS: usize = 16;
pub const MOST_FUSED_JOBS: usize = 4;

#[repr(C)]
struct RmsNorm {
    x: RawView,
    y: RawView,
    weight: u64,
    width: i32,
    group_size: i32,
    epsilon: f32,
    weight_offset: f32,
}

pub struct Producer {
    pub kernel: &'static str,
    /// The kernel's last argument.
    pub operands: Box<dyn Any>,
    /// What the operation would move by itself.
    pub bytes: usize,
}

impl Producer {
    fn new(kernel: &'static str, (operands, bytes): (impl Any, usize)) -> Self {
        Self { kernel, operands: Box::new(operands), bytes }
    }
}

fn has_few_ranks(linear: Linear<'_>) -> bool {
    saved_cols(linear.parts) <= JOB_RANKS * MOST_FUSED_JOBS
}

impl Cuda {
    /// `op`, if it writes the input of `linear` and the two can share a kernel.
    pub(in crate::backend::cuda) fn producer_of_input(
        &self,
        op: Op<'_>,
        linear: Linear<'_>,
    ) -> Result<Option<Producer>> {
        let (producer, input, weight) = match op {
            Op::Norm { norm, x, y, skip: None }
                if y == linear.x
                    && x.dtype == DType::F32
                    && norm.kind != NormKind::Layer
                    && norm.bias.is_none()
                    && norm.weight.value.cols == x.cols =>
            {
                let operands = RmsNorm {
                    x: self.view(x)?.raw(),
                    y: self.view(y)?.raw(),
                    weight: self.view(norm.weight.value)?.address,
                    width: i32::try_from(x.cols)?,
                    group_size: group_size(x.cols, self.kernel("norm_forward")?) as i32,
                    epsilon: norm.epsilon,
                    weight_offset: norm.kind.weight_offset(),
                };
                let bytes = self.view(x)?.bytes() + self.view(y)?.bytes();
                (Producer::new("norm_project", (operands, bytes)), x, Some(norm.weight.value))
            }
            Op::Activation { kind, x, y } if y == linear.x => {
                let operands = self.activation_operands(kind, x, Some(y), None)?;
                (Producer::new("activation_project", operands), x, None)
            }
            _ => return Ok(None),
        };
        // One kernel would write these while it still reads the others.
        let written = [linear.saved, linear.expanded, Some(linear.beside_x())];
        let read = [Some(input), weight];
        let collides = |a: &Matrix| a.cols > 0 && read.iter().flatten().any(|&b| a.overlaps(b));
        let fuses = has_few_ranks(linear)
            && !written.iter().flatten().any(collides)
            && self.are_vectorizable(read)?
            && suits_tensor_cores(self.view(linear.x)?, &self.adapters(linear)?);
        Ok(fuses.then_some(producer))
    }

    /// The same for the gradient `dy` of its output.
    pub(in crate::backend::cuda) fn producer_of_gradient(
        &self,
        op: Op<'_>,
        linear: Linear<'_>,
        dy: Matrix,
        dx: Option<Matrix>,
    ) -> Result<Option<Producer>> {
        let Op::ActivationBackward { kind, x, dy: incoming, dx: made, y } = op else {
            return Ok(None);
        };
        let adapters = self.adapters(linear)?;
        let whole_halves = |cols: usize| cols.is_multiple_of(incoming.cols);
        let fuses = made == dy
            && has_few_ranks(linear)
            && adapters.iter().all(|it| whole_halves(it.first_output) && whole_halves(it.b.rows))
            && self.are_vectorizable([Some(x), Some(incoming), y])?
            && suits_tensor_cores_backward(
                [self.view(linear.x)?, self.view(dy)?],
                self.optional(dx)?,
                &adapters,
            );
        let operands = self.activation_operands(kind, x, y, Some((incoming, made)))?;
        Ok(fuses.then(|| Producer::new("activation_backward_project", operands)))
    }

    fn are_vectorizable<const N: usize>(&self, matrices: [Option<Matrix>; N]) -> Result<bool> {
        let mut views = matrices.into_iter().flatten().map(|matrix| self.view(matrix));
        views.try_fold(true, |all, view| Ok(all && view?.is_vectorizable()))
    }
}
