//! Gemma 4 12B, whose text model is Gemma 4 without experts or per-layer inputs.

use anyhow::Result;
use serde_json::json;

use super::{Family, gemma4, wrapper};
use crate::model::Architecture;
use crate::model::config::Config;

pub const TEXT: Family =
    Family { model_type: "gemma4_unified_text", classes: &["Gemma4UnifiedForCausalLM"], describe };

pub const FAMILY: Family = Family {
    model_type: "gemma4_unified",
    classes: &["Gemma4UnifiedForConditionalGeneration"],
    describe: |config| wrapper::describe(config, &[TEXT]),
};

fn describe(config: &Config) -> Result<Architecture> {
    config.default_to(json!({"max_position_embeddings": 262_144, "sliding_window": 1024}));
    gemma4::decoder(config)
}
