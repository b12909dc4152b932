//! The MLP's non-linearities.

use std::f64::consts::FRAC_2_PI;

use anyhow::Result;
use candle_core::Tensor;

use super::{memory::Memory, tape::Tape};
use crate::backend::Matrix;
use crate::backend::op::Activation;

fn formula(kind: Activation, x: &Tensor) -> Result<Tensor> {
    Ok(match kind {
        Activation::SwiGlu => candle_nn::ops::swiglu(x)?,
        // The gradient of candle's own GELU has constants of only six digits.
        Activation::Gelu => {
            let inner = ((x + (x.sqr()? * x)? * 0.044715)? * FRAC_2_PI.sqrt())?;
            ((x * 0.5)? * (inner.tanh()? + 1.0)?)?
        }
    })
}

pub fn forward(memory: &mut Memory, kind: Activation, x: Matrix, y: Matrix) -> Result<()> {
    memory.store(y, &formula(kind, &memory.load(x)?)?)
}

pub fn backward(
    memory: &mut Memory,
    kind: Activation,
    x: Matrix,
    dy: Matrix,
    dx: Matrix,
) -> Result<()> {
    let tape = Tape::new(memory, x)?;
    let y = formula(kind, &tape.x)?;
    let dy = memory.load(dy)?;
    let gradient = tape.backward(memory, &y, &dy)?;
    memory.store(dx, &gradient)
}
