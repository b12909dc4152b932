//! NF4, one element at a time.

use anyhow::Result;
use candle_core::{Device::Cpu, Tensor};

use super::memory::ReferenceMemory;
use crate::backend::Matrix;
use crate::backend::nf4::{BLOCK, GROUP, LEVELS, Nf4Weight, Scales};

const ZERO_CODE: u8 = 7;

pub fn quantize(
    memory: &mut ReferenceMemory,
    x: Matrix,
    codes: Matrix,
    maxima: Matrix,
) -> Result<()> {
    let values = memory.floats(x);
    // In the total order a NaN is larger than any number, so it reaches the scale.
    let largest = |block: &[f32]| block.iter().map(|value| value.abs()).max_by(f32::total_cmp);
    let scales: Vec<f32> = values.chunks(BLOCK).filter_map(largest).collect();
    let code = |index: usize| match (values.get(index), scales[index / BLOCK]) {
        (None, _) | (_, 0.0) => ZERO_CODE,
        (Some(value), scale) => nearest_level(value / scale),
    };
    for (pair, byte) in memory.bytes_mut(codes).iter_mut().enumerate() {
        *byte = code(2 * pair) << 4 | code(2 * pair + 1);
    }
    memory.store(maxima, &Tensor::new(scales, &Cpu)?)
}

/// Counts the midpoints below `share`. They are exact in float64.
fn nearest_level(share: f32) -> u8 {
    let midpoints = LEVELS.windows(2).map(|pair| f64::from(pair[0]).midpoint(f64::from(pair[1])));
    midpoints.filter(|&midpoint| midpoint < f64::from(share)).count() as u8
}

pub fn dequantize(memory: &ReferenceMemory, weight: Nf4Weight) -> Result<Tensor> {
    let scales = match weight.scales {
        Scales::Plain(scales) => memory.floats(scales),
        Scales::Nested { codes, group_scales, map, offset } => {
            let groups = memory.floats(group_scales);
            let map = memory.floats(map);
            let levels = memory.bytes(codes).iter().map(|&code| map[usize::from(code)]);
            levels
                .enumerate()
                .map(|(block, level)| level * groups[block / GROUP] + offset)
                .collect()
        }
    };
    let codes = memory.bytes(weight.codes).iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let codes = codes.take(weight.rows * weight.cols).enumerate();
    let values = codes.map(|(index, code)| LEVELS[usize::from(code)] * scales[index / BLOCK]);
    Ok(Tensor::from_vec(values.collect(), (weight.rows, weight.cols), &Cpu)?)
}
