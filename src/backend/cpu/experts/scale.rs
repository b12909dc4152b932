//! A factor for each row: a routing weight, or a shared expert's gate.

use anyhow::Result;

use crate::backend::Matrix;
use crate::backend::cpu::CpuEngine;
use crate::backend::cpu::memory::Memory;
use crate::backend::cpu::simd::{math, vectorized};
use crate::backend::cpu::view::{View, runs};
use crate::backend::op::RowFactors;

/// The columns that are converted to float32 at a time, so that they stay in L1.
const RUN: usize = 2048;

/// A row's factor, and its slope in the row's value.
fn factor_of(values: View<'_>, sigmoid: bool, row: usize) -> (f32, f32) {
    let value = values.values::<f32>(row)[0];
    if !sigmoid {
        return (value, 1.0);
    }
    let factor = math::sigmoid::<false>(value);
    (factor, factor * (1.0 - factor))
}

pub fn forward(
    engine: &mut CpuEngine,
    memory: &Memory,
    factors: RowFactors,
    [x, y]: [Matrix; 2],
) -> Result<()> {
    let simd = engine.simd;
    let [values, x, y] = [factors.values, x, y].map(|matrix| memory.view(matrix));
    engine.workers.rows(x.shape(), RUN, &|mut arena, rows| {
        let wide = View::vector(arena.take(RUN));
        for row in rows {
            let (factor, _) = factor_of(values, factors.sigmoid, row);
            for cols in runs(x.cols(), RUN) {
                let wide = wide.slice_cols(0..cols.len());
                simd.convert(x.block(row..row + 1, cols.clone()), wide);
                simd.scale(wide, factor);
                simd.convert(wide, y.block(row..row + 1, cols));
            }
        }
    })
}

pub fn backward(
    engine: &mut CpuEngine,
    memory: &Memory,
    factors: RowFactors,
    views: [Matrix; 4],
) -> Result<()> {
    let simd = engine.simd;
    let values = memory.view(factors.values);
    let [x, dy, dx, d_values] = views.map(|matrix| memory.view(matrix));
    engine.workers.rows(x.shape(), 2 * RUN, &|mut arena, rows| {
        let mut buffers = [RUN; 2].map(|words| arena.take(words));
        for row in rows {
            let (factor, slope) = factor_of(values, factors.sigmoid, row);
            let mut sum = 0.0;
            for cols in runs(x.cols(), RUN) {
                let [input, gradient] = buffers.each_mut().map(|all| &mut all[..cols.len()]);
                simd.read(x.block(row..row + 1, cols.clone()), input);
                simd.read(dy.block(row..row + 1, cols.clone()), gradient);
                sum += dot(simd, input, gradient);
                simd.scale(View::vector(gradient), factor);
                simd.write(gradient, dx.block(row..row + 1, cols));
            }
            simd.write(&mut [slope * sum], d_values.row(row));
        }
    })
}

vectorized! {
    fn dot(a: &[f32], b: &[f32]) -> f32 {
        math::dot(a, b)
    }
}
