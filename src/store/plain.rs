//! A whole model as transformers loads it: safetensors, its config and its authors' code.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::checksum;
use super::durable::{self, write_json};
use super::shards::{self, Pieces};
use super::tensor_file::PIECE;
use crate::backend::{DType, Device};
use crate::model::hub::{GENERATION_CONFIG, PROCESSOR_CONFIGS};
use crate::model::{Architecture, BaseTensor, BaseWeights, Model, Role, Trained, read_json};

const SHARD_BYTES: usize = 5_000_000_000;

/// Saves a fully trained model a piece at a time, in the compute type, and reads it
/// back. `base` is the folder that it was loaded from.
pub fn write_trained(folder: &Path, base: &Path, device: &mut Device, model: &Model) -> Result<()> {
    ensure!(model.spec.trained == Trained::Everything, "this model was not trained in full");
    let rows_of = |tensor: &BaseTensor, rows: Range<usize>, values: &mut [f32]| {
        let all = model.float32_values(tensor).context("a tensor was not trained")?;
        device.download_into(all.reshape(tensor.rows, tensor.cols).slice_rows(rows), values)
    };
    write_in_pieces(folder, base, &model.architecture, model.spec.compute, small_pieces, rows_of)?;
    checksum::verify_model(folder).context("the disk may be failing")?;
    BaseWeights::open(folder, &Architecture::read(folder)?).map(drop)
}

/// Small pieces, because the memory plan leaves no host memory for a whole tensor.
fn small_pieces(tensor: &BaseTensor) -> Vec<Range<usize>> {
    let step = PIECE.div_ceil(tensor.cols);
    (0..tensor.rows).step_by(step).map(|start| start..tensor.rows.min(start + step)).collect()
}

/// Writes the model into an existing folder, having `fill` give one piece of a tensor at a time.
pub fn write(
    folder: &Path,
    base: &Path,
    architecture: &Architecture,
    dtype: DType,
    fill: impl FnMut(&BaseTensor, Range<usize>, &mut [f32]) -> Result<()>,
) -> Result<()> {
    write_in_pieces(folder, base, architecture, dtype, |tensor| tensor.pieces().collect(), fill)
}

fn write_in_pieces(
    folder: &Path,
    base: &Path,
    architecture: &Architecture,
    dtype: DType,
    pieces: Pieces,
    fill: impl FnMut(&BaseTensor, Range<usize>, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let stored = base_to_follow(base, architecture)?;
    let tensors = shards::contents(architecture, stored.as_ref(), dtype)?;
    shards::write(folder, &tensors, SHARD_BYTES, pieces, fill)?;
    copied_files(base)?.iter().try_for_each(|name| copy_into(folder, &base.join(name)))?;
    write_json(&folder.join("config.json"), &config(base, architecture, dtype)?)
}

/// The size of the weights that [`write`] gives, with the tensors that it carries over.
pub fn weight_bytes(base: &Path, architecture: &Architecture, dtype: DType) -> Result<u64> {
    let stored = base_to_follow(base, architecture)?;
    let tensors = shards::contents(architecture, stored.as_ref(), dtype)?;
    Ok(tensors.iter().map(|tensor| tensor.bytes() as u64).sum())
}

/// The base's weights, if the output takes names, types or tensors from them. A long run of a plain
/// model does not depend on their staying in place.
fn base_to_follow(base: &Path, architecture: &Architecture) -> Result<Option<BaseWeights>> {
    let is_special = |it: &BaseTensor| matches!(it.role, Role::Parameter { .. } | Role::Experts(_));
    let follows = architecture.is_wrapped() || architecture.tensors().iter().any(is_special);
    follows.then(|| BaseWeights::open(base, &Architecture::read(base)?)).transpose()
}

/// The files that are copied from the base.
pub fn copied_files(base: &Path) -> Result<Vec<String>> {
    let mut names = durable::file_names(base)?;
    let is_setting = |name: &str| name == GENERATION_CONFIG || PROCESSOR_CONFIGS.contains(&name);
    names.retain(|name| is_setting(name) || name.ends_with(".py"));
    Ok(names)
}

pub fn is_shard(name: &str) -> bool {
    name.starts_with("model-") && name.ends_with(".safetensors")
}

/// Other programs stop at the ids in this file, and the template's may not be the base model's.
pub fn add_stop_tokens(folder: &Path, stop_tokens: &[u32]) -> Result<()> {
    if stop_tokens.is_empty() {
        return Ok(());
    }
    let path = folder.join(GENERATION_CONFIG);
    let mut config: Map<String, Value> = if path.exists() { read_json(&path)? } else { Map::new() };
    let stated = match config.get("eos_token_id") {
        Some(Value::Array(ids)) => ids.clone(),
        other => other.filter(|id| id.is_number()).cloned().into_iter().collect(),
    };
    let ids = stated.into_iter().chain(stop_tokens.iter().map(|id| json!(id))).unique();
    config.insert("eos_token_id".into(), ids.collect());
    // With this key set, transformers would prefer the ids in config.json.
    config.shift_remove("_from_model_config");
    write_json(&path, &config)
}

/// Copies the contents alone: a cached file may be a link, or read-only.
pub fn copy_into(folder: &Path, file: &Path) -> Result<()> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    durable::write(&folder.join(file.file_name().context("a file has no name")?), &bytes)
}

/// The base's config, with what training or merging has changed.
fn config(base: &Path, architecture: &Architecture, dtype: DType) -> Result<Map<String, Value>> {
    let mut config: Map<String, Value> = read_json(&base.join("config.json"))?;
    config.shift_remove("quantization_config");
    let dtype = json!(match dtype {
        DType::Bf16 => "bfloat16",
        DType::F16 => "float16",
        DType::F32 => "float32",
        DType::U32 | DType::U8 => anyhow::bail!("a model cannot be saved as {dtype:?}"),
    });
    let vocabulary = json!(architecture.vocabulary);
    for (key, value) in
        [("vocab_size", &vocabulary), ("padded_vocab_size", &vocabulary), ("dtype", &dtype)]
    {
        config.entry(key).and_modify(|held| held.clone_from(value));
    }
    if let Some(Value::Object(text)) = config.get_mut("text_config") {
        for key in ["dtype", "torch_dtype"] {
            text.entry(key).and_modify(|held| held.clone_from(&dtype));
        }
        text.insert("vocab_size".into(), vocabulary);
        text.insert("tie_word_embeddings".into(), architecture.tied.into());
    }
    config.insert("torch_dtype".into(), dtype);
    config.insert("tie_word_embeddings".into(), architecture.tied.into());
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_beyond_the_shard_size_is_split_and_indexed() -> Result<()> {
        let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models/qwen2");
        let architecture = Architecture::read(&base)?;
        let folder = tempfile::tempdir()?;
        let tensors = architecture.tensors();
        let original = BaseWeights::open(&base, &architecture)?;
        let limit = 100_000;
        let contents = shards::contents(&architecture, None, DType::Bf16)?;
        shards::write(folder.path(), &contents, limit, small_pieces, |tensor, rows, values| {
            original.read_rows(tensor, rows, values)
        })?;
        for file in folder.path().read_dir()? {
            assert!(file?.metadata()?.len() < limit as u64 + 2000);
        }
        let copy = BaseWeights::open(folder.path(), &architecture)?;
        for tensor in &tensors {
            assert_eq!(copy.stored(tensor)?.bytes()?, original.stored(tensor)?.bytes()?);
        }
        Ok(())
    }
}
