//! Whole tensors to NF4 and back.

use anyhow::Result;

use super::simd::{Nf4View, vectorized};
use super::{CpuEngine, Memory};
use crate::backend::DType::F32;
use crate::backend::Matrix;
use crate::backend::nf4::{BLOCK, Nf4Weight, upper_bounds};

/// The values in one task, which fit in L1.
const RUN: usize = 64 * BLOCK;

pub fn quantize(engine: &mut CpuEngine, memory: &Memory, views: [Matrix; 3]) -> Result<()> {
    let simd = engine.simd;
    let [x, codes, maxima] = views.map(|matrix| memory.view(matrix));
    let boundaries = upper_bounds();
    engine.workers.runs((x.cols(), RUN), RUN, &|mut arena, cols| {
        let values = arena.take(cols.len().next_multiple_of(BLOCK));
        simd.read(x.slice_cols(cols.clone()), &mut values[..cols.len()]);
        values[cols.len()..].fill(0.0);
        let own = |per_item: usize| cols.start / per_item..cols.end.div_ceil(per_item);
        let mut bytes = [[0; BLOCK / 2]; RUN / BLOCK];
        maxima.slice_cols(own(BLOCK)).update(0, |maxima| {
            encode(simd, values.as_chunks().0, &boundaries, &mut bytes, maxima);
        });
        codes.slice_cols(own(2)).update(0, |codes: &mut [u8]| {
            codes.copy_from_slice(&bytes.as_flattened()[..codes.len()]);
        });
    })
}

vectorized! {
    fn encode(
        blocks: &[[f32; BLOCK]],
        boundaries: &[f32; 16],
        bytes: &mut [[u8; BLOCK / 2]],
        maxima: &mut [f32],
    ) {
        for ((block, bytes), maximum) in blocks.iter().zip(bytes).zip(maxima) {
            // As integers, magnitudes keep their order and NaN comes last.
            let largest = block.iter().fold(0, |largest, x| x.abs().to_bits().max(largest));
            *maximum = f32::from_bits(largest);
            let divisor = if largest == 0 { 1.0 } else { *maximum };
            let mut codes = [0u8; BLOCK];
            for (code, x) in codes.iter_mut().zip(block) {
                let share = x / divisor;
                let mut below = 0u32;
                for &boundary in &boundaries[..15] {
                    below += u32::from(boundary < share);
                }
                *code = below as u8;
            }
            for (byte, &pair) in bytes.iter_mut().zip(codes.as_chunks().0) {
                let pair = u16::from_le_bytes(pair);
                *byte = (pair << 4 | pair >> 8) as u8;
            }
        }
    }
}

pub fn dequantize(
    engine: &mut CpuEngine,
    memory: &Memory,
    weight: Nf4Weight,
    y: Matrix,
) -> Result<()> {
    let simd = engine.simd.exact();
    let elements = y.elements();
    let weight = Nf4View::new(memory, Nf4Weight { rows: 1, cols: elements, ..weight }, F32);
    let y = memory.view(y.reshape(1, elements));
    engine.workers.runs((elements, RUN), RUN, &|mut arena, cols| {
        let values = arena.matrix(1, cols.len(), F32);
        simd.dequantize(&weight.block(0..1, cols.clone()), values);
        simd.convert(values, y.slice_cols(cols));
    })
}
