//! Projections. Adapters and biases ride along in the base product as extra columns, the tails:
//!
//! ```text
//! y = [x | hidden | 1] · [W | B | bias]ᵀ        hidden = scale · dropout(x) Aᵀ
//! ```
//!
//! Quantised parts are written out one below the other, so all of them take one product, for
//! which the tail of `x` goes into the room beside it. Dense parts are multiplied where they lie,
//! and the tails are a product of their own.

mod adapters;
mod lora;
mod operands;
mod tails;

use anyhow::Result;

pub use operands::Temporaries;

use crate::backend::Matrix;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::view::{Product, View};
use crate::backend::op::{Linear, Weight};
use operands::{Backward, placed};

impl Cuda {
    pub(super) fn linear(
        &mut self,
        linear: Linear<'_>,
        y: Option<Matrix>,
        residual: Option<Matrix>,
    ) -> Result<()> {
        let (x, mut addend) = (self.view(linear.x)?, self.optional(residual)?);
        let (temporaries, adapters) = (self.temporaries(linear)?, self.adapters(linear)?);
        self.adapters_forward(x, &adapters, &temporaries)?;
        let Some(y) = self.optional(y)? else { return Ok(()) };

        let Temporaries { stacked, weights, mut inputs, .. } = temporaries;
        let tail = Linear::extra_cols(linear.parts);
        if stacked && linear.room >= tail {
            inputs = self.view(Matrix { cols: x.cols + tail, ..linear.x })?;
        } else if stacked {
            self.convert(Some(x), inputs.slice_cols(0, x.cols))?;
        }
        let input_tail = inputs.slice_cols(x.cols, tail);
        let weight_tail = weights.slice_cols(usize::from(stacked) * x.cols, tail);
        if tail > 0 {
            self.fill_tails(linear, &adapters, input_tail, weight_tail)?;
        }
        if stacked {
            self.stack_weights(linear, weights)?;
            let x = inputs.slice_cols(0, x.cols + tail);
            return self
                .multiply(Product::new(x, weights.slice_cols(0, x.cols).t(), y).plus(addend));
        }
        if tail > 0 {
            self.multiply(Product::new(input_tail, weight_tail.t(), y).plus(addend))?;
            addend = Some(y);
        }
        for (first, weight) in self.dense_weights(linear)? {
            let part = |view: View| view.slice_cols(first, weight.rows);
            self.multiply(Product::new(x, weight.t(), part(y)).plus(addend.map(part)))?;
        }
        Ok(())
    }

    pub(super) fn linear_backward(
        &mut self,
        linear: Linear<'_>,
        dy: Matrix,
        dx: Option<Matrix>,
    ) -> Result<()> {
        let (x, dy, dx) = (self.view(linear.x)?, self.view(dy)?, self.optional(dx)?);
        for (part, first, outputs) in placed(linear) {
            let dy = dy.slice_cols(first, outputs);
            if let Weight::Dense(dense) = part.weight
                && let Some(gradient) = self.optional(dense.gradient)?
            {
                self.multiply(Product::new(dy.t(), x, gradient).accumulated())?;
            }
            if let Some(gradient) = self.optional(part.bias.and_then(|bias| bias.gradient))? {
                self.bias_gradient(dy, gradient)?;
            }
        }

        // Only now, because a bias's gradient uses the same memory.
        let (temporaries, adapters) = (self.temporaries(linear)?, self.adapters(linear)?);
        self.adapters_backward(Backward {
            x,
            dy,
            dx,
            adapters: &adapters,
            temporaries: &temporaries,
        })?;
        let Some(dx) = dx else { return Ok(()) };
        let weights = if temporaries.stacked {
            self.stack_weights(linear, temporaries.weights)?;
            vec![(0, temporaries.weights.slice_cols(0, x.cols))]
        } else {
            self.dense_weights(linear)?
        };
        let mut addend = (!adapters.is_empty()).then_some(dx);
        for (first, weight) in weights {
            self.multiply(
                Product::new(dy.slice_cols(first, weight.rows), weight, dx).plus(addend),
            )?;
            addend = Some(dx);
        }
        Ok(())
    }

    /// Each dense part's first output and its weight.
    fn dense_weights(&self, linear: Linear<'_>) -> Result<Vec<(usize, View)>> {
        let dense = placed(linear).filter_map(|(part, first, _)| match part.weight {
            Weight::Dense(dense) => Some(self.view(dense.value).map(|weight| (first, weight))),
            Weight::Nf4(_) => None,
        });
        dense.collect()
    }

    fn stack_weights(&mut self, linear: Linear<'_>, weights: View) -> Result<()> {
        let mut quantized = Vec::new();
        for (part, first, outputs) in placed(linear) {
            let to = weights.slice_rows(first, outputs).slice_cols(0, linear.x.cols);
            match part.weight {
                Weight::Dense(dense) => self.convert(Some(self.view(dense.value)?), to)?,
                Weight::Nf4(weight) => quantized.push((weight, to)),
            }
        }
        self.dequantize(&quantized)
    }
}
