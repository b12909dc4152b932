//! Double quantisation: NF4's block maxima in 8 bits each, as bitsandbytes computes them.

use std::sync::LazyLock;

use anyhow::Result;
use rayon::prelude::*;

use crate::backend::Device;
use crate::backend::nf4::{GROUP, Nf4Weight, Scales};

/// bitsandbytes' signed dynamic map: decade `k` holds the midpoints of `2^k` equal steps from 0.1
/// to 1. The roundings follow `torch.linspace`, which works inwards from both ends.
static MAP: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut positive = Vec::new();
    for (decade, size) in [1e-6_f32, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0].into_iter().enumerate() {
        let steps = 1_u32 << decade;
        let step = (1.0 - 0.1_f32) / steps as f32;
        let edge = |index: u32| {
            if index < steps.div_ceil(2) {
                step.mul_add(index as f32, 0.1)
            } else {
                (-step).mul_add((steps - index) as f32, 1.0)
            }
        };
        positive.extend((0..steps).map(|index| size * ((edge(index) + edge(index + 1)) / 2.0)));
    }
    let negative = positive.iter().rev().map(|value| -value);
    negative.chain([0.0]).chain(positive.iter().copied()).chain([1.0]).collect()
});

/// The midpoints between the map's entries.
static BOUNDS: LazyLock<[f32; 255]> =
    LazyLock::new(|| std::array::from_fn(|code| (MAP[code] + MAP[code + 1]) / 2.0));

/// Stores the scales of `weight` from its block maxima, and returns it with its offset.
pub fn store(device: &mut Device, mut weight: Nf4Weight, maxima: &[f32]) -> Result<Nf4Weight> {
    match &mut weight.scales {
        Scales::Plain(scales) => device.upload(*scales, maxima)?,
        Scales::Nested { codes, group_scales, map, offset } => {
            let sum: f64 = maxima.iter().copied().map(f64::from).sum();
            let mean = (sum / maxima.len() as f64) as f32;
            let mut quantized = vec![0; maxima.len()];
            let groups = maxima.par_chunks(GROUP).zip(quantized.par_chunks_mut(GROUP));
            let scales: Vec<f32> = groups.map(|(group, out)| quantize(group, mean, out)).collect();
            device.upload(*codes, &quantized)?;
            device.upload(*group_scales, &scales)?;
            device.upload(*map, &MAP)?;
            *offset = mean;
        }
    }
    Ok(weight)
}

/// Gives each maximum the nearest code, the lower on a tie, and returns the group's scale.
fn quantize(maxima: &[f32], offset: f32, codes: &mut [u8]) -> f32 {
    let bounds = &*BOUNDS;
    let scale = maxima.iter().fold(0.0_f32, |top, maximum| top.max((maximum - offset).abs()));
    let divisor = scale.max(1e-38);
    for (code, maximum) in codes.iter_mut().zip(maxima) {
        // bitsandbytes divides only in a short last group, and a last bit can decide a code.
        let centred = maximum - offset;
        let share =
            if maxima.len() == GROUP { centred * divisor.recip() } else { centred / divisor };
        *code = bounds.partition_point(|&bound| bound < share) as u8;
    }
    scale
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::backend::reference::Reference;
    use crate::backend::{DType, Op, Purpose};
    use crate::model::arena::DeviceArena;
    use crate::model::checkpoint::TensorFiles;

    #[test]
    fn nested_scales_are_those_of_bitsandbytes_bit_for_bit() -> Result<()> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/nf4");
        for name in ["normal", "zero_block", "outliers", "ragged", "odd_f32"] {
            let file = TensorFiles::open_file(&folder.join(format!("{name}.safetensors")))?;
            let floats = |name| file.get(name)?.all_floats();
            let &[rows, cols] = file.get("input")?.shape() else { panic!("not a matrix") };
            let device = &mut Device::new(Box::new(Reference::new()));
            let (weight, _) = DeviceArena::carve(device, Purpose::Weights, |arena| {
                arena.quantized(rows, cols, true)
            })?;
            device.upload(weight.codes, &file.get("packed")?.bytes()?)?;
            let weight = store(device, weight, &floats("single.absmax")?)?;

            let Scales::Nested { codes, group_scales, map, offset } = weight.scales else {
                panic!("not nested")
            };
            assert_eq!(device.download::<f32>(map)?, floats("nested_quant_map")?);
            assert_eq!(vec![offset], floats("double.nested_offset")?, "{name}");
            assert_eq!(device.download::<f32>(group_scales)?, floats("double.nested_absmax")?);
            assert_eq!(device.download::<u8>(codes)?, file.get("double.absmax")?.bytes()?);
            let y = device.allocate(Purpose::Staging, rows, cols, DType::F32)?;
            device.run(Op::Dequantize { weight, y })?;
            assert_eq!(device.download::<f32>(y)?, floats("double.dequantized")?, "{name}");
        }
        Ok(())
    }

    #[test]
    fn equal_maxima_come_back_exactly() {
        let mut codes = [0; 3];
        assert_eq!(quantize(&[0.5; 3], 0.5, &mut codes), 0.0);
        assert_eq!(codes.map(|code| MAP[usize::from(code)]), [0.0; 3]);
    }
}
