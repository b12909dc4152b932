//! Weights and layer inputs that live on the host.

mod passes;
mod plans;
mod runs;

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use trainer::backend::{DType, mix};
use trainer::model::Architecture;
use trainer::store::plain;

use crate::model::support::{case, patch};

/// Two slots are used again only from the third layer on, and most fixtures have two.
const LAYERS: usize = 4;

/// Writes a model like a fixture's into `folder`, with [`LAYERS`] layers of random weights. Those of
/// one MLP are `gain` times as large.
fn write_deeper(name: &str, folder: &Path, gain: f32) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::copy(case(name).join("config.json"), folder.join("config.json"))?;
    patch(&folder.join("config.json"), json!({"num_hidden_layers": LAYERS}))?;
    plain::write(
        folder,
        folder,
        &Architecture::read(folder)?,
        DType::Bf16,
        |tensor, rows, values| {
            let key = tensor.name().bytes().fold(0, |key, byte| mix(key ^ u32::from(byte)));
            let size =
                if tensor.name().ends_with("0.mlp.up_proj.weight") { 0.4 * gain } else { 0.4 };
            let value = |at: usize| size * (mix(key ^ at as u32) as f32 / u32::MAX as f32 - 0.5);
            (rows.start * tensor.cols..).zip(values).for_each(|(at, to)| *to = value(at));
            Ok(())
        },
    )?;
    Ok(())
}
