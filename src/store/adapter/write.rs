//! Writes an adapter that PEFT loads on the original model.

use std::path::Path;

use anyhow::{Context, Result};

use super::{Origin, STORAGE_NOTE, SavedAdapter, config, experts, table_factors};
use crate::backend::{DType, Device};
use crate::model::hub::{ADAPTER_CONFIG, ADAPTER_FILES};
use crate::model::{Lora, Model, Part, TrainedTensor};
use crate::store::durable::write_json;
use crate::store::tensor_file::TensorWriter;

fn as_factors(model: &Model, lora: &Lora, tensor: &TrainedTensor) -> bool {
    tensor.part == Part::Tokens && table_factors::suit(lora, &model.architecture)
}

fn contents(model: &Model, lora: &Lora) -> Vec<(String, Vec<usize>)> {
    let stored = |tensor: &TrainedTensor| match as_factors(model, lora, tensor) {
        true => table_factors::contents(&tensor.base, lora.rank).to_vec(),
        false => vec![(tensor.name.clone(), experts::peft_shape(tensor))],
    };
    model.trainable.tensors.iter().flat_map(stored).collect()
}

/// The size of the saved tensors. Trained tokens take far more there than in training.
pub fn saved_bytes(model: &Model, lora: &Lora) -> u64 {
    let sizes = contents(model, lora).into_iter().map(|(_, shape)| shape.iter().product::<usize>());
    (sizes.sum::<usize>() * DType::F32.bytes()) as u64
}

/// Saves the model's trained tensors, one at a time, into an existing folder, and reads them back
/// against their checksum.
pub fn write(folder: &Path, device: &mut Device, model: &Model, origin: &Origin) -> Result<()> {
    let lora = model.spec.lora().context("this model has no adapter to save")?;
    let tensors = &model.trainable.tensors;
    let values = model.trainable.values;
    let notes = [(STORAGE_NOTE, serde_json::to_string(&model.spec.storage)?)];
    let path = folder.join(ADAPTER_FILES[0]);
    let mut writer = TensorWriter::create(&path, DType::F32, &contents(model, lora), &notes)?;
    for tensor in tensors {
        match as_factors(model, lora, tensor) {
            true => table_factors::write(&mut writer, device, model, lora, tensor)?,
            false if let (Some(stack), Part::LoraB) = (tensor.base.stack(), tensor.part) => {
                experts::write_b(&mut writer, device, &tensor.name, stack, tensor.view(values))?;
            }
            false => writer.write_from(device, &tensor.name, tensor, values)?,
        }
    }
    writer.finish()?;
    write_json(&folder.join(ADAPTER_CONFIG), &config::to_json(lora, &model.architecture, origin))?;

    let saved = SavedAdapter::open(folder).context("the disk may be failing")?;
    saved.lora(&model.architecture).map(drop)
}
