//! Projections with biases and low-rank adapters.

use anyhow::Result;
use candle_core::{Device::Cpu, Tensor};

use super::{memory::ReferenceMemory, quantize::dequantize, tape::Tape};
use crate::backend::op::{Adapter, Linear, Projection, Weight};
use crate::backend::{DType, Dropout, Matrix};

fn formula(memory: &ReferenceMemory, tape: &mut Tape, linear: Linear<'_>) -> Result<Tensor> {
    let parts = linear.parts.iter().map(|&part| project(memory, tape, part, linear.x.dtype));
    Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?)
}

fn project(
    memory: &ReferenceMemory,
    tape: &mut Tape,
    part: Projection,
    compute: DType,
) -> Result<Tensor> {
    let weight = match part.weight {
        Weight::Dense(dense) => tape.parameter(memory, dense)?,
        Weight::Nf4(quantized) => rounded(&dequantize(memory, quantized)?, compute)?,
    };
    let bias = part.bias.map(|bias| tape.parameter(memory, bias)).transpose()?;
    let mut y = tape.x.apply(&candle_nn::Linear::new(weight, bias))?;
    if let Some(Adapter { a, b, scale, dropout }) = part.adapter {
        let (a, b) = (tape.parameter(memory, a)?, tape.parameter(memory, b)?);
        let kept = dropout.map_or(Ok(tape.x.clone()), |dropout| drop_out(memory, &tape.x, dropout));
        y = (y + kept?.matmul(&a.t()?)?.matmul(&b.t()?)? * f64::from(scale))?;
    }
    Ok(y)
}

pub fn rounded(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let values = dtype.decode(&dtype.encode(&x.flatten_all()?.to_vec1()?));
    Ok(Tensor::from_vec(values, x.shape(), &Cpu)?)
}

pub fn drop_out(memory: &ReferenceMemory, x: &Tensor, dropout: Dropout) -> Result<Tensor> {
    let channels = x.dim(1)?;
    let factor = |key, channel| if dropout.keeps(key, channel) { dropout.gain() } else { 0.0 };
    let row = |key| (0..channels).map(move |channel| factor(key, channel));
    let mask = Tensor::from_iter(memory.integers(dropout.row_keys).into_iter().flat_map(row), &Cpu);
    Ok((x * mask?.reshape(x.shape())?)?)
}

pub fn forward(
    memory: &mut ReferenceMemory,
    linear: Linear<'_>,
    y: Option<Matrix>,
    residual: Option<Matrix>,
) -> Result<()> {
    // The backward pass starts again from `x`, so there is nothing to save.
    linear.saved.map_or(Ok(()), |saved| memory.zero(saved))?;
    let Some(y) = y else { return Ok(()) };
    let mut sum = formula(memory, &mut Tape::new(memory, linear.x)?, linear)?;
    if let Some(residual) = residual {
        sum = (sum + memory.load(residual)?)?;
    }
    memory.store(y, &sum)
}

pub fn backward(
    memory: &mut ReferenceMemory,
    linear: Linear<'_>,
    dy: Matrix,
    dx: Option<Matrix>,
) -> Result<()> {
    let mut tape = Tape::new(memory, linear.x)?;
    let y = formula(memory, &mut tape, linear)?;
    let dy = memory.load(dy)?;
    let gradient = tape.backward(memory, &y, &dy)?;
    dx.map_or(Ok(()), |dx| memory.store(dx, &gradient))
}
