//! Mistral: LLaMA with a sliding window in every layer.

use anyhow::Result;

use super::{Family, llama};
use crate::model::Architecture;
use crate::model::config::Config;

pub const FAMILY: Family =
    Family { model_type: "mistral", classes: &["MistralForCausalLM"], describe };

fn describe(config: &Config) -> Result<Architecture> {
    let mut architecture = llama::decoder(config, "Mistral", llama::Biases::default())?;
    let window = window(config)?;
    architecture.attentions_mut().for_each(|attention| attention.window = window);
    Ok(architecture)
}

/// Null switches the window off, but a missing key leaves transformers' default.
pub fn window(config: &Config) -> Result<Option<usize>> {
    if config.has("sliding_window") { config.length("sliding_window") } else { Ok(Some(4096)) }
}
