//! The gradient's norm and the update.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::simd::math::dot;
use super::simd::vectorized;
use super::view::View;
use super::workers::TASK_ELEMENTS;
use super::{CpuEngine, Memory};
use crate::backend::op::{AdamCoefficients, AdamW};

/// A vector is summed in at most this many parts, whatever the number of threads.
const PARTS: usize = 256;
/// The squares that are added in float32, before float64 takes over.
const RUN: usize = 2048;

pub fn sum_squares(engine: &mut CpuEngine, x: View<'_>, sum: View<'_>) -> Result<()> {
    let simd = engine.simd;
    let x = x.elements::<f32>();
    let size = x.len().div_ceil(PARTS).next_multiple_of(TASK_ELEMENTS);
    let parts = [const { AtomicU64::new(0) }; PARTS];
    engine.workers.runs((x.len(), size), 0, &|_, part| {
        parts[part.start / size].store(squares(simd, &x[part]).to_bits(), Relaxed);
    })?;
    let total: f64 = parts.into_iter().map(|part| f64::from_bits(part.into_inner())).sum();
    sum.update(0, |sum| sum[0] = total as f32);
    Ok(())
}

vectorized! {
    fn squares(x: &[f32]) -> f64 {
        let mut total = 0.0;
        for run in x.chunks(RUN) {
            total += f64::from(dot(run, run));
        }
        total
    }
}

pub fn adamw(engine: &mut CpuEngine, memory: &Memory, op: AdamW) -> Result<()> {
    let views = [op.parameters, op.gradients, op.first_moments, op.second_moments];
    let simd = engine.simd.exact();
    let views = views.map(|matrix| memory.view(matrix));
    engine.workers.runs((op.parameters.cols, TASK_ELEMENTS), 0, &|_, cols| {
        let [parameters, gradients, first, second] = views.map(|all| all.slice_cols(cols.clone()));
        parameters.update(0, |p| {
            first.update(0, |m| {
                second.update(0, |v| update(simd, op.coefficients, p, gradients.values(0), m, v));
            });
        });
        if let Some(rounded) = op.rounded {
            simd.convert(parameters, memory.view(rounded).slice_cols(cols));
        }
    })
}

vectorized! {
    fn update(c: AdamCoefficients, p: &mut [f32], gradients: &[f32], m: &mut [f32], v: &mut [f32]) {
        for (((p, gradient), m), v) in p.iter_mut().zip(gradients).zip(m).zip(v) {
            let g = c.gradient_scale * gradient;
            *m += c.one_minus_beta1 * (g - *m);
            *v = c.beta2 * *v + c.one_minus_beta2 * g * g;
            *p = c.decay * *p - c.step_size * (*m / (v.sqrt() / c.root_correction + c.epsilon));
        }
    }
}
