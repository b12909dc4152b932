//! Qwen1.5, 2 and 2.5: LLaMA with biases on q, k and v, and an optional window in upper layers.

use anyhow::{Result, bail, ensure};

use super::{Family, llama, mistral};
use crate::model::Architecture;
use crate::model::config::Config;

pub const FAMILY: Family = Family { model_type: "qwen2", classes: &["Qwen2ForCausalLM"], describe };

fn describe(config: &Config) -> Result<Architecture> {
    // The biases are there whatever this says.
    config.ignore(&["attention_bias"]);
    let biases = llama::Biases { qkv: true, ..Default::default() };
    with_windows(config, llama::decoder(config, "Qwen2", biases)?)
}

pub fn with_windows(config: &Config, mut architecture: Architecture) -> Result<Architecture> {
    config.ignore(&["sliding_window"]);
    let window =
        if config.flag("use_sliding_window", false)? { mistral::window(config)? } else { None };
    let first_windowed = config.get("max_window_layers")?.unwrap_or(28);
    let kinds = config.get::<Vec<String>>("layer_types")?;
    let layers = architecture.layers.len();
    let listed = kinds.as_ref().map_or(layers, Vec::len);
    ensure!(listed == layers, "\"layer_types\" lists {listed} of {layers} layers");
    for (layer, attention) in architecture.attentions_mut().enumerate() {
        attention.window = match kinds.as_ref().map(|kinds| kinds[layer].as_str()) {
            None => window.filter(|_| layer >= first_windowed),
            Some("full_attention") => None,
            Some("sliding_attention") => window,
            Some(kind) => bail!("\"{kind}\" in \"layer_types\" is not implemented"),
        };
    }
    Ok(architecture)
}
