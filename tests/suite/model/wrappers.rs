//! Models that come with more than is trained: a vision tower, or layers that predict further tokens.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use trainer::args::Targets;
use trainer::backend::DType;
use trainer::model::checkpoint::TensorFiles;
use trainer::model::{Architecture, Lora, Spec, Storage, Trained, read_json};
use trainer::store::adapter::SavedAdapter;
use trainer::store::plain;

use super::merge::{assert_ends, merge};
use super::support::*;

const WEIGHTS: &str = "model.safetensors";

/// Each case, with a part of the names of the tensors that it does not train.
const WITH_OTHERS: [(&str, &[&str]); 5] = [
    ("gemma3", &["vision_tower", "multi_modal_projector"]),
    ("gemma4-e", &["vision", "language_model.layers.2.self_attn.k_proj"]),
    ("glm4-moe", &["layers.2."]),
    ("ministral3", &["vision_tower", "multi_modal_projector"]),
    ("qwen3.5", &["visual", "mtp"]),
];

#[track_caller]
fn assert_carried_over(saved: &Path, base: &Path, others: &[&str]) -> Result<()> {
    let saved = TensorFiles::open(saved)?;
    let base = TensorFiles::open(base)?;
    assert_eq!(BTreeSet::from_iter(saved.names()), BTreeSet::from_iter(base.names()));
    for part in others {
        let names = Vec::from_iter(base.names().filter(|name| name.contains(part)));
        assert!(!names.is_empty(), "{part}");
        for name in names {
            let [found, expected] = [saved.get(name)?, base.get(name)?];
            assert_eq!((found.dtype()?, found.shape()), (expected.dtype()?, expected.shape()));
            assert!(found.bytes()? == expected.bytes()?, "{name}");
        }
    }
    Ok(())
}

#[test]
fn merging_and_full_training_carry_the_other_tensors_and_the_processor_over() -> Result<()> {
    const PROCESSOR: &str = "preprocessor_config.json";
    for (name, others) in WITH_OTHERS {
        let base = copy(&case(name))?;
        fs::write(base.path().join(PROCESSOR), r#"{"image_processor_type": "Any"}"#)?;
        let scratch = tempfile::tempdir()?;
        let flags = ["--dtype", "fp16", "--model", base.path().to_str().unwrap()];
        assert_ends(&merge(scratch.path(), &case(name).join("adapter"), &flags)?, 0, "Wrote");

        let device = &mut cpu();
        let model = load(device, base.path(), &spec(Trained::Everything))?;
        plain::write_trained(scratch.path(), base.path(), device, &model)?;
        let file = fs::read(scratch.path().join(WEIGHTS))?;
        let header = 8 + u64::from_le_bytes(file[..8].try_into()?);
        let forecast = plain::weight_bytes(base.path(), &model.architecture, model.spec.compute)?;
        assert_eq!(forecast, file.len() as u64 - header);
        for saved in [&scratch.path().join("merged"), scratch.path()] {
            assert_carried_over(saved, base.path(), others)?;
            assert_eq!(fs::read(saved.join(PROCESSOR))?, fs::read(base.path().join(PROCESSOR))?);
        }
    }
    Ok(())
}

#[test]
fn small_float32_tensors_are_not_rounded_by_a_merge() -> Result<()> {
    for (name, tensor) in [
        ("glm4-moe", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("qwen3.5", "model.language_model.layers.0.linear_attn.norm.weight"),
    ] {
        let base = copy(&case(name))?;
        let scratch = tempfile::tempdir()?;
        edit_tensors(&base.path().join(WEIGHTS), |all| {
            all.get_mut(tensor).unwrap().1[0] = 0.123_456
        })?;
        let flags = ["--model", base.path().to_str().unwrap()];
        assert_ends(&merge(scratch.path(), &case(name).join("adapter"), &flags)?, 0, "Wrote");
        let merged = scratch.path().join("merged");
        assert_carried_over(&merged, base.path(), &[tensor])?;
        let embedding = Architecture::read(&merged)?.tensors()[0].name();
        assert_eq!(TensorFiles::open(&merged)?.get(&embedding)?.dtype()?, DType::Bf16);
    }
    Ok(())
}

fn renamed(file: &Path, from: &str, to: &str) -> Result<()> {
    edit_tensors(file, |all| {
        assert!(all.keys().any(|name| name.contains(from)));
        *all = all.iter().map(|(name, it)| (name.replace(from, to), it.clone())).collect();
    })
}

#[test]
fn weights_and_adapters_are_read_under_every_prefix() -> Result<()> {
    let logits_of = |base: &Path, adapter: &Path| {
        let device = &mut cpu();
        let model = load_adapted(device, base, adapter, DType::F32, Storage::Dense)?;
        logits(device, &model, &[5, 80, 9])
    };
    let original = case("gemma3");
    let expected = logits_of(&original, &original.join("adapter"))?;
    let newer = copy(&original)?;
    renamed(&newer.path().join(WEIGHTS), "language_model.model.", "model.language_model.")?;
    for prefix in ["language_model.model.", "model."] {
        let adapter = copy(&original.join("adapter"))?;
        renamed(
            &adapter.path().join("adapter_model.safetensors"),
            "model.language_model.",
            prefix,
        )?;
        assert!(logits_of(newer.path(), adapter.path())? == expected, "{prefix}");
    }
    // transformers saves the text class of Qwen3.5 under the wrapper's names.
    let text_only = copy(&case("qwen3.5"))?;
    let config = text_only.path().join("config.json");
    fs::write(&config, read_json::<Value>(&config)?["text_config"].to_string())?;
    let adapter = case("qwen3.5").join("adapter");
    assert!(logits_of(text_only.path(), &adapter)? == logits_of(&case("qwen3.5"), &adapter)?);
    Ok(())
}

#[test]
fn an_adapter_names_no_module_of_the_vision_tower() -> Result<()> {
    let targets = Targets::Named(vec!["q_proj".into()]);
    let trained = Trained::Adapter(Lora { targets: targets.clone(), ..lora(&["norm"]) });
    let (model, adapter) = saved_adapter(&mut cpu(), &case("ministral3"), &spec(trained))?;
    let config: Value = read_json(&adapter.path().join("adapter_config.json"))?;
    let full = [0, 1].map(|layer| format!("model.language_model.layers.{layer}.self_attn.q_proj"));
    assert_eq!(config["target_modules"], json!(full));
    assert_eq!(config["modules_to_save"], json!(["model.language_model.norm"]));
    assert_eq!(SavedAdapter::open(adapter.path())?.lora(&model.architecture)?.targets, targets);
    Ok(())
}

#[test]
fn a_grown_vocabulary_is_written_into_the_text_config() -> Result<()> {
    let device = &mut cpu();
    let grown = Spec { vocabulary: Some(330), ..spec(Trained::Everything) };
    let model = load(device, &case("gemma3"), &grown)?;
    let folder = tempfile::tempdir()?;
    plain::write_trained(folder.path(), &case("gemma3"), device, &model)?;
    assert_eq!(Architecture::read(folder.path())?, model.architecture);
    Ok(())
}

#[test]
fn a_stray_tensor_in_the_text_model_is_still_refused() -> Result<()> {
    let base = copy(&case("gemma3"))?;
    edit_tensors(&base.path().join(WEIGHTS), |all| {
        all.insert("language_model.model.layers.2.mlp.up_proj.weight".into(), (vec![1], vec![0.0]));
    })?;
    assert_refused(
        load(&mut cpu(), base.path(), &spec(Trained::Nothing)),
        &["layers.2", "no place"],
    );
    Ok(())
}

#[test]
fn factors_outside_the_text_model_are_dropped_unless_they_change_it() -> Result<()> {
    const TOWER: &str = "vision_tower.encoder.layers.0.self_attn.q_proj.linear";
    // Earlier releases of transformers had this module, and never ran it.
    const SHARED_KEYS: &str = "language_model.layers.2.self_attn.k_proj";
    let base = case("gemma4-e");
    let logits_with = |modules: &[(&str, f32)]| {
        let adapter = copy(&base.join("adapter"))?;
        edit_tensors(&adapter.path().join("adapter_model.safetensors"), |all| {
            for &(module, b) in modules {
                let name = |part| format!("base_model.model.model.{module}.lora_{part}.weight");
                all.insert(name("A"), (vec![2, 8], vec![0.5; 16]));
                all.insert(name("B"), (vec![8, 2], vec![b; 16]));
            }
        })?;
        let device = &mut cpu();
        let model = load_adapted(device, &base, adapter.path(), DType::F32, Storage::Dense)?;
        logits(device, &model, &[5, 80, 9])
    };
    assert!(logits_with(&[(TOWER, 0.0), (SHARED_KEYS, 0.5)])? == logits_with(&[])?);
    assert_refused(logits_with(&[(TOWER, 0.5)]), &[TOWER, "outside the text model"]);
    assert_refused(logits_with(&[("language_model.layers.9.mlp.up_proj", 0.0)]), &["layers.9"]);
    Ok(())
}
