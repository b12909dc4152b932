//! Decoding with a cache gives the logits of the training pass, and sampling follows them.

use anyhow::{Result, ensure};
use trainer::backend::{DType, Device, mix};
use trainer::model::Storage;
use trainer::model::generation::{Generator, Sampler};

use super::support::*;

/// A pass over a few rows sums in another order than one over all of them.
const TOLERANCE: f64 = 1e-5;

fn cached_logits_match(
    device: &mut Device,
    name: &str,
    storage: Storage,
    long: bool,
) -> Result<()> {
    let model =
        load_adapted(device, &case(name), &case(name).join("adapter"), DType::F32, storage)?;
    let mut generator = Generator::allocate(device, &model, 400)?;
    let mut rotary_length = 0;
    let mut length = 0;
    let mut compare = |device: &mut Device, ids: &[u32], reused: usize| {
        // Other frequencies make every key another.
        let before =
            std::mem::replace(&mut rotary_length, model.architecture.rotary_length(ids.len()));
        // Nor can linear attention's state be taken back.
        let continues = std::mem::replace(&mut length, ids.len()) == reused;
        let rewinds = !continues && model.architecture.delta_layout().is_some();
        let reused = if before == rotary_length && !rewinds { reused } else { 0 };
        assert_eq!(generator.reusable(&model, ids), reused, "{name}");
        let whole = logits(device, &model, ids)?;
        let expected = &whole[whole.len() - model.architecture.vocabulary..];
        let buffers = device.memory();
        let error = relative_error(&generator.logits(device, &model, ids)?, expected);
        ensure!(error < TOLERANCE, "{name}: off by {error} after {} tokens", ids.len());
        ensure!(device.memory() == buffers, "{name}: decoding took memory");
        Ok(())
    };
    let mut ids = records(name)?.swap_remove(0).input_ids;
    let last = ids.len() - 1;
    compare(device, &ids[..last - 1], 0)?;
    compare(device, &ids[..last], last - 1)?;
    compare(device, &ids, last)?;
    // Another ending, then a prompt of more than one piece, then another beginning.
    ids[last - 1] = 77;
    compare(device, &ids, last - 1)?;
    if long {
        ids.extend((0..300).map(|at| 10 + mix(at) % 200));
        compare(device, &ids, last + 1)?;
        ids[1] = 78;
        compare(device, &ids, usize::from(name != "chatglm-6b"))?;
        ids.push(79);
        compare(device, &ids, ids.len() - 1)?;
    }
    device.clear()
}

#[test]
fn cached_decoding_gives_the_training_logits_in_every_family() -> Result<()> {
    cases().try_for_each(|name| cached_logits_match(&mut cpu(), name, Storage::Dense, true))?;
    cached_logits_match(&mut cpu(), "qwen3", NF4, true)
}

#[test]
fn cached_decoding_gives_the_training_logits_on_the_simulator() -> Result<()> {
    crate::support::on_gpu(|mut device| {
        let dense = ["baichuan-13b", "chatglm-6b", "mistral"].map(|name| (name, Storage::Dense));
        let mut cases = dense.into_iter().chain([("qwen3", NF4)]);
        cases.try_for_each(|(name, storage)| cached_logits_match(&mut device, name, storage, false))
    })
}

#[test]
fn tokens_are_drawn_by_temperature_among_the_top_p() -> Result<()> {
    let logits = [0.1_f32, 0.6, 0.3].map(f32::ln);
    for (temperature, top_p, expected) in [
        (0.0, 1.0, [0.0, 1.0, 0.0]),
        (1.0, 1.0, [0.1, 0.6, 0.3]),
        (0.5, 1.0, [1.0 / 46.0, 36.0 / 46.0, 9.0 / 46.0]),
        (1.0, 0.8, [0.0, 2.0 / 3.0, 1.0 / 3.0]),
        (1.0, 0.0, [0.0, 1.0, 0.0]),
    ] {
        let (mut sampler, mut shares) = (Sampler::new(temperature, top_p, 1), [0.0_f64; 3]);
        for _ in 0..10_000 {
            shares[sampler.pick(&logits)? as usize] += 1e-4;
        }
        for (share, expected) in shares.into_iter().zip(expected) {
            // Four standard deviations, and none for a token that cannot be drawn.
            let bound = 0.04 * f64::sqrt(expected * (1.0 - expected)) + 1e-9;
            assert!((share - expected).abs() <= bound, "{temperature} {top_p}: {shares:?}");
        }
    }
    assert_refused(Sampler::new(0.0, 1.0, 1).pick(&[0.0, f32::NAN]), &["not a number"]);
    Ok(())
}
