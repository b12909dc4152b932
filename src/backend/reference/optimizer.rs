//! The gradient norm and AdamW.

use anyhow::Result;
use candle_core::DType::{F32, F64};

use super::memory::ReferenceMemory;
use crate::backend::Matrix;
use crate::backend::op::AdamW;

/// Sums in float64, since one running float32 total drifts over millions of terms.
pub fn sum_squares(memory: &mut ReferenceMemory, x: Matrix, sum: Matrix) -> Result<()> {
    memory.store(sum, &memory.load(x)?.to_dtype(F64)?.sqr()?.sum_all()?.to_dtype(F32)?)
}

pub fn adamw(memory: &mut ReferenceMemory, op: AdamW) -> Result<()> {
    let c = op.coefficients;
    let g = (memory.load(op.gradients)? * f64::from(c.gradient_scale))?;
    let (m, v) = (memory.load(op.first_moments)?, memory.load(op.second_moments)?);
    let m = (&m + (&g - &m)? * f64::from(c.one_minus_beta1))?;
    let v = ((v * f64::from(c.beta2))? + g.sqr()? * f64::from(c.one_minus_beta2))?;
    let denominator = ((v.sqrt()? / f64::from(c.root_correction))? + f64::from(c.epsilon))?;
    let step = ((&m / denominator)? * f64::from(c.step_size))?;
    let p = ((memory.load(op.parameters)? * f64::from(c.decay))? - step)?;
    memory.store(op.first_moments, &m)?;
    memory.store(op.second_moments, &v)?;
    memory.store(op.parameters, &p)?;
    op.rounded.map_or(Ok(()), |rounded| memory.store(rounded, &p))
}
