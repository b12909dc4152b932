//! Element-wise factors, and DoRA's row lengths.

use std::ops::Range;

use anyhow::Result;

use super::simd::math::{dot, soft_cap};
use super::simd::{DropoutMask, vectorized};
use super::view::{View, run, runs};
use super::{CpuEngine, Memory};
use crate::backend::DType::F32;
use crate::backend::Matrix;
use crate::backend::op::{Factor, Gains, Growth, RowLengths, Scale};

/// The columns converted to float32 at a time. They fit on the stack and stay in L1.
const RUN: usize = 512;
/// The columns of one task of a sum over rows: few, so that every thread gets some.
const SUMMED_RUN: usize = 128;
/// Its rows at a time. The next ones are fetched meanwhile, as they are too far apart to be foreseen.
const STRIP: usize = 8;

/// The gains of some columns.
fn read_gains(memory: &Memory, gains: Gains, cols: Range<usize>, factors: &mut [f32]) {
    let [magnitudes, lengths] = [gains.magnitudes.value, gains.lengths]
        .map(|vector| &memory.view(vector).values::<f32>(0)[cols.clone()]);
    for ((factor, &magnitude), &length) in factors.iter_mut().zip(magnitudes).zip(lengths) {
        *factor = Gains::quotient(magnitude, length);
    }
}

pub fn scale(engine: &mut CpuEngine, memory: &Memory, op: Scale) -> Result<()> {
    let simd = engine.simd;
    let (x, y) = (memory.view(op.x), memory.view(op.y));
    let [bias, addend] = [op.bias, op.addend].map(|term| term.map(|it| memory.view(it)));
    let masked = op.factor.mask();
    let masked = masked.as_ref().map(|(dropout, factors)| {
        (DropoutMask::new(dropout, memory.view(dropout.row_keys).elements()), *factors)
    });
    engine.workers.rows(x.shape(), 0, &|_, rows| {
        let mut buffers = [[0.0; RUN]; 3];
        for cols in runs(x.cols(), RUN) {
            let [values, sums, factors] = buffers.each_mut().map(|all| &mut all[..cols.len()]);
            match op.factor {
                Factor::Gains(gains) => read_gains(memory, gains, cols.clone(), factors),
                Factor::Constant(factor) => factors.fill(factor),
                _ => factors.fill(masked.map_or(1.0, |(_, [dropped, _])| dropped)),
            }
            for row in rows.clone() {
                let own = |view| View::block(view, row..row + 1, cols.clone());
                simd.read(own(x), values);
                for ahead in [x, y].into_iter().chain(addend) {
                    ahead.prefetch_row(row + 2, cols.clone());
                }
                match op.factor {
                    Factor::Position { positions, beta, interval } => {
                        let intervals = memory.view(positions).values::<u32>(row)[0] / interval;
                        factors.fill(1.0 + beta * (intervals as f32).ln_1p());
                    }
                    Factor::SoftCap(cap) => soft_cap(simd, cap, values, &mut []),
                    _ => {}
                }
                match addend {
                    Some(addend) => simd.read(own(addend), sums),
                    None => sums.fill(0.0),
                }
                if let Some(bias) = bias {
                    simd.add(bias.slice_cols(cols.clone()), View::vector(sums));
                }
                add_products(simd, values, factors, sums);
                if let Some((mask, [dropped, kept])) = masked {
                    let mask = mask.block(row..row + 1, cols.start);
                    simd.scale(View::vector(values), kept - dropped);
                    let sums = View::vector(sums);
                    simd.add_masked(View::vector(values), mask, Some(sums), sums);
                }
                simd.write(sums, own(y));
            }
        }
    })
}

pub fn scale_backward(
    engine: &mut CpuEngine,
    memory: &Memory,
    gains: Gains,
    views: [Matrix; 2],
) -> Result<()> {
    let simd = engine.simd;
    let [x, dy] = views.map(|matrix| memory.view(matrix));
    engine.workers.runs((x.cols(), SUMMED_RUN), 0, &|_, cols| {
        let mut vectors = [[0.0; SUMMED_RUN]; 2];
        let mut strips = [[0.0; STRIP * SUMMED_RUN]; 2];
        let [factors, sums] = vectors.each_mut().map(|all| &mut all[..cols.len()]);
        read_gains(memory, gains, cols.clone(), factors);
        let [x, dy] = [x, dy].map(|all| all.slice_cols(cols.clone()));
        for (index, rows) in runs(x.rows(), STRIP).enumerate() {
            let [values, slopes] =
                strips.each_mut().map(|all| View::padded(all, rows.len(), cols.len(), F32));
            let ahead = run(x.rows(), STRIP, index + 2);
            x.slice_rows(ahead.clone()).prefetch();
            simd.convert(x.slice_rows(rows.clone()), values);
            dy.slice_rows(ahead).prefetch();
            simd.convert(dy.slice_rows(rows.clone()), slopes);
            differentiate(simd, values, slopes, factors, sums);
            simd.convert(values, x.slice_rows(rows));
        }
        let Some(gradient) = gains.magnitudes.gradient else { return };
        let lengths = &memory.view(gains.lengths).values::<f32>(0)[cols.clone()];
        sums.iter_mut()
            .zip(lengths)
            .for_each(|(sum, &length)| *sum = Gains::quotient(*sum, length));
        simd.add(View::vector(sums), memory.view(gradient).slice_cols(cols));
    })
}

pub fn row_lengths(engine: &mut CpuEngine, memory: &Memory, op: RowLengths) -> Result<()> {
    let simd = engine.simd;
    let (x, lengths) = (memory.view(op.x), memory.view(op.lengths));
    engine.workers.rows(x.shape(), 0, &|_, rows| {
        let mut buffers = [[0.0; RUN]; 2];
        for row in rows {
            let mut square = 0.0;
            for cols in runs(x.cols(), RUN) {
                let [values, others] = buffers.each_mut().map(|all| &mut all[..cols.len()]);
                simd.read(x.block(row..row + 1, cols.clone()), values);
                match op.growth.map(|growth| memory.view(growth.across)) {
                    Some(across) => (others.iter_mut().zip(cols))
                        .for_each(|(other, col)| *other = across.values(col)[row]),
                    None => others.copy_from_slice(values),
                }
                square += dot(values, others);
            }
            if let Some(Growth { start, scale, .. }) = op.growth {
                square = memory.view(start).values::<f32>(0)[row].powi(2) + scale * square;
            }
            let length = if square < 0.0 { 0.0 } else { square.sqrt() };
            simd.write(&mut [length], lengths.slice_cols(row..row + 1));
        }
    })
}

vectorized! {
    fn add_products(a: &[f32], b: &[f32], sums: &mut [f32]) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
    }

    /// Adds `x · dy` to each column's sum, and replaces `x` by its gradient.
    fn differentiate(x: View<'_>, dy: View<'_>, factors: &[f32], sums: &mut [f32]) {
        for row in 0..x.rows() {
            let columns = sums.iter_mut().zip(factors).zip(dy.values::<f32>(row));
            x.update(row, |x: &mut [f32]| {
                for (x, ((sum, factor), dy)) in x.iter_mut().zip(columns) {
                    *sum += *x * dy;
                    *x = dy * factor;
                }
            });
        }
    }
}
