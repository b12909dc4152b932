//! Our logits against candle-transformers', a forward pass that we did not write. The weights are
//! the fixtures', and the tokens are random, so no stored result is involved.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::{DType::F32, Device::Cpu, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{glm4, llama, qwen2, qwen3};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::de::DeserializeOwned;
use trainer::model::{Trained, read_json};

use crate::model::support::{case, cpu, load, logits, lora, spec};

/// As against the authors' code in `golden.rs`: both sides sum in float32, in different orders.
const TOLERANCE: f32 = 2e-4;

/// `last_logits` builds candle's model, and gives its logits after the last of the tokens.
fn compare<Config: DeserializeOwned>(
    name: &str,
    last_logits: impl Fn(Config, VarBuilder<'_>, &Tensor) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let folder = case(name);
    let mut tensors = HashMap::new();
    for file in glob::glob(&format!("{}/model*.safetensors", folder.display()))? {
        tensors.extend(candle_core::safetensors::load(file?, &Cpu)?);
    }
    let weights = VarBuilder::from_tensors(tensors, F32, &Cpu);

    // A new adapter adds nothing.
    let device = &mut cpu();
    let model = load(device, &folder, &spec(Trained::Adapter(lora(&[]))))?;
    model.trainable.initialize(device, 1)?;
    let vocabulary = model.architecture.vocabulary;
    let mut random = ChaCha8Rng::seed_from_u64(16);
    for length in [2, 19, 67] {
        let ids: Vec<u32> =
            (0..length).map(|_| random.random_range(0..vocabulary as u32)).collect();
        let config = read_json(&folder.join("config.json"))?;
        let expected =
            last_logits(config, weights.clone(), &Tensor::new(&*ids, &Cpu)?.unsqueeze(0)?)?;
        let expected: Vec<f32> = expected.flatten_all()?.to_vec1()?;
        let found = logits(device, &model, &ids)?;
        let found = found.chunks(vocabulary).last().context("no logits")?;
        ensure!(found.len() == expected.len());
        for (found, expected) in found.iter().zip(expected) {
            ensure!(
                (found - expected).abs() <= TOLERANCE,
                "{length} tokens: {found}, not {expected}"
            );
        }
    }
    Ok(())
}

#[test]
fn llama3() -> Result<()> {
    compare("llama3", |config: llama::LlamaConfig, weights, ids| {
        // It would make a rotary table for all 131,072 positions.
        let config = llama::Config { max_position_embeddings: 128, ..config.into_config(false) };
        let cache = &mut llama::Cache::new(false, F32, &config, &Cpu)?;
        llama::Llama::load(weights, &config)?.forward(ids, 0, cache)
    })
}

#[test]
fn qwen2() -> Result<()> {
    compare("qwen2", |config, weights, ids| {
        // candle ignores that this model's `use_sliding_window` is false.
        let config = qwen2::Config { sliding_window: 128, ..config };
        qwen2::ModelForCausalLM::new(&config, weights)?.forward(ids, 0)
    })
}

#[test]
fn qwen3() -> Result<()> {
    compare("qwen3", |config, weights, ids| {
        qwen3::ModelForCausalLM::new(&config, weights)?.forward(ids, 0)
    })
}

#[test]
fn glm4() -> Result<()> {
    compare("glm4", |config, weights, ids| {
        glm4::Model::new(&glm4::Config { seq_length: 128, ..config }, weights)?.forward(ids)
    })
}
