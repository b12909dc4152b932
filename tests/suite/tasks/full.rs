//! The gradient of every weight of every family, against the reference backend's autograd.

use anyhow::Result;
use trainer::backend::Device;
use trainer::backend::reference::Reference;
use trainer::model::Trained;

use crate::model::support::*;
use crate::support::on_gpu;

/// The decoder's wiring is common to both; `model::trained` holds that to the slopes of the loss.
fn every_family(mut device: Device) -> Result<()> {
    for name in cases() {
        let mut shortest = records(name)?;
        shortest.sort_by_key(|record| record.input_ids.len());
        let gradients = |device: &mut Device| {
            let model = load(device, &case(name), &spec(Trained::Everything))?;
            anyhow::Ok((step(device, &model, &shortest[..1])?.gradients, model.trainable.tensors))
        };
        let (found, tensors) = gradients(&mut device)?;
        let (expected, _) = gradients(&mut Device::new(Box::new(Reference::new())))?;
        for tensor in tensors {
            let (found, expected) = (&found[tensor.range()], &expected[tensor.range()]);
            let error = relative_error(found, expected);
            assert!(error < 1e-4, "{name}: {} is off by {error}", tensor.name);
        }
        device.clear()?;
    }
    Ok(())
}

#[test]
fn gradients_follow_autograd_on_the_cpu() -> Result<()> {
    every_family(cpu())
}

#[test]
fn gradients_follow_autograd_on_the_simulator() -> Result<()> {
    on_gpu(every_family)
}
