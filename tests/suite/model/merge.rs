//! `trainer merge`.

use std::fs;
use std::path::Path;
use std::process::Output;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use trainer::backend::DType;
use trainer::model::checkpoint::TensorFiles;
use trainer::model::{Lora, Spec, Storage, Trained, read_json};
use trainer::store::adapter::SavedAdapter;
use trainer::store::merge::Merge;
use trainer::text::{Template, Tokenizer};

use super::support::*;
use crate::support::{fixture, trainer};

const IDS: [u32; 6] = [7, 200, 31, 5, 118, 64];

/// Merges into `scratch/merged`.
pub fn merge(scratch: &Path, adapter: &Path, flags: &[&str]) -> Result<Output> {
    let mut command = trainer(scratch);
    Ok(command
        .args(["merge", "--output", "merged", "--adapter"])
        .arg(adapter)
        .args(flags)
        .output()?)
}

#[track_caller]
pub fn assert_ends(output: &Output, status: i32, words: &str) {
    let text = String::from_utf8_lossy(if status == 0 { &output.stdout } else { &output.stderr });
    assert!(output.status.code() == Some(status) && text.contains(words), "{output:?}");
}

fn plain_logits(folder: &Path) -> Result<Vec<f32>> {
    let device = &mut cpu();
    let model = load(device, folder, &spec(Trained::Nothing))?;
    logits(device, &model, &IDS)
}

/// In float32, so that no rounding hides an error.
#[test]
fn every_family_merges_exactly() -> Result<()> {
    for (index, name) in cases().enumerate() {
        let (device, folder, adapter) =
            (&mut cpu(), tempfile::tempdir()?, case(name).join("adapter"));
        let storage = [NF4, Storage::Dense][index % 2];
        let merge = Merge::prepare(SavedAdapter::open(&adapter)?, &case(name), Some(storage))?;
        merge.write(device, folder.path(), DType::F32, |_| {})?;
        assert!(merge.verify(device, folder.path())?.relative < 1e-5, "{name}");
        let model = load_adapted(device, &case(name), &adapter, DType::F32, storage)?;
        let error = relative_error(&plain_logits(folder.path())?, &logits(device, &model, &IDS)?);
        assert!(error < 1e-5, "{name}: {error}");
    }
    Ok(())
}

#[test]
fn the_check_notices_a_model_that_lacks_the_adapter_or_the_quantisation() -> Result<()> {
    let (device, folder, base) = (&mut cpu(), tempfile::tempdir()?, case("llama3"));
    let prepare =
        |storage| Merge::prepare(SavedAdapter::open(&base.join("adapter"))?, &base, Some(storage));
    assert!(prepare(Storage::Dense)?.verify(device, &base)?.relative > 0.15);
    prepare(Storage::Dense)?.write(device, folder.path(), DType::F32, |_| {})?;
    assert!(prepare(NF4)?.verify(device, folder.path())?.relative > 0.15);
    Ok(())
}

#[test]
fn a_qlora_adapter_merges_into_the_base_that_it_was_trained_on() -> Result<()> {
    let (device, base) = (&mut cpu(), case("llama3"));
    let trained = Trained::Adapter(Lora { rslora: true, ..lora(&["norm"]) });
    let spec = Spec { storage: NF4, vocabulary: Some(390), ..spec(trained) };
    let (_, adapter) = saved_adapter(device, &base, &spec)?;
    for (flags, storage) in [(&[][..], NF4), (&["--base", "original"], Storage::Dense)] {
        let scratch = tempfile::tempdir()?;
        assert_ends(&merge(scratch.path(), adapter.path(), flags)?, 0, "largest difference");
        let merged = scratch.path().join("merged");
        assert_eq!(TensorFiles::open(&merged)?.get("lm_head.weight")?.dtype()?, DType::Bf16);
        let model = load_adapted(device, &base, adapter.path(), DType::F32, storage)?;
        let error = relative_error(&plain_logits(&merged)?, &logits(device, &model, &IDS)?);
        // The other base would be ten times as far.
        assert!(error < 0.02, "{flags:?}: {error}");
    }
    Ok(())
}

#[test]
fn a_quantised_checkpoint_merges_into_a_plain_model() -> Result<()> {
    let (scratch, adapter) = (tempfile::tempdir()?, case("llama3").join("adapter"));
    let base = fixture("nf4/llama3-bnb-4bit").display().to_string();
    assert_ends(
        &merge(scratch.path(), &adapter, &["--model", &base, "--base", "original"])?,
        2,
        "4-bit",
    );
    assert_ends(
        &merge(scratch.path(), &adapter, &["--model", &base, "--dtype", "fp16"])?,
        0,
        "NF4",
    );
    let device = &mut cpu();
    let model = load_adapted(device, &case("llama3"), &adapter, DType::F32, NF4)?;
    let merged = plain_logits(&scratch.path().join("merged"))?;
    assert!(relative_error(&merged, &logits(device, &model, &IDS)?) < 3e-3);
    Ok(())
}

#[test]
fn the_merged_model_keeps_the_template_and_stops_where_it_does() -> Result<()> {
    let (scratch, base) = (tempfile::tempdir()?, with_tokenizer("qwen3")?);
    let generation = r#"{"eos_token_id": 402, "top_k": 20}"#;
    fs::write(base.path().join("generation_config.json"), generation)?;
    let tokenizer = |folder: &Path| anyhow::Ok(Arc::new(Tokenizer::load(folder)?.unwrap()));
    let template = Template::choose(Some("alpaca"), tokenizer(base.path())?)?;
    let (_, adapter) = saved_adapter(&mut cpu(), base.path(), &spec(Trained::Adapter(lora(&[]))))?;
    template.save(adapter.path())?;
    assert_ends(&merge(scratch.path(), adapter.path(), &[])?, 0, "Wrote");

    let merged = scratch.path().join("merged");
    assert_eq!(Template::choose(None, tokenizer(&merged)?)?.name(), "alpaca");
    let stops = [&[402], template.stop_tokens()].concat();
    let generation: Value = read_json(&merged.join("generation_config.json"))?;
    assert_eq!(generation, json!({"eos_token_id": stops, "top_k": 20}));
    Ok(())
}

#[test]
fn dora_rows_get_their_trained_lengths() -> Result<()> {
    let (folder, adapter) = (tempfile::tempdir()?, fixture("trajectories/dora/final_adapter"));
    let merge = Merge::prepare(SavedAdapter::open(&adapter)?, &case("llama3"), None)?;
    merge.write(&mut cpu(), folder.path(), DType::F32, |_| {})?;
    assert!(merge.verify(&mut cpu(), folder.path())?.relative < 1e-5);
    let module = "model.layers.1.mlp.down_proj";
    let merged =
        TensorFiles::open(folder.path())?.get(&format!("{module}.weight"))?.all_floats()?;
    let lengths: Vec<f32> = merged.chunks(192).map(|row| length(row) as f32).collect();
    let saved = TensorFiles::open_file(&adapter.join("adapter_model.safetensors"))?;
    let magnitudes = saved.get(&format!("base_model.model.{module}.lora_magnitude_vector"))?;
    assert!(relative_error(&lengths, &magnitudes.all_floats()?) < 1e-6);
    Ok(())
}

#[test]
fn nothing_is_overwritten_and_a_refusal_leaves_nothing() -> Result<()> {
    let (scratch, adapter) = (tempfile::tempdir()?, case("llama3").join("adapter"));
    let other = case("qwen2").display().to_string();
    // Away from its base, which would be found in a folder above it.
    let stray = copy(&adapter)?;
    assert_ends(&merge(scratch.path(), stray.path(), &[])?, 2, "--model");
    assert_ends(&merge(scratch.path(), &adapter, &["--model", &other])?, 2, "does not fit");
    assert_eq!(scratch.path().read_dir()?.count(), 0);

    let base = copy(&case("llama3"))?;
    std::os::unix::fs::symlink(base.path(), scratch.path().join("merged"))?;
    let before = fs::read(base.path().join("model.safetensors"))?;
    assert_ends(&merge(scratch.path(), &adapter, &["--model", "merged"])?, 2, "overwrites nothing");
    assert!(fs::read(base.path().join("model.safetensors"))? == before);
    Ok(())
}
