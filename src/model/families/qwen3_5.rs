//! Qwen3.5 and 3.6: Qwen3-Next with an MLP in place of the experts, and the delta rule's inputs in
//! four matrices.

use anyhow::Result;
use serde_json::json;

use super::{Family, qwen3_next, wrapper};
use crate::model::Architecture;
use crate::model::config::Config;

pub const TEXT: Family =
    Family { model_type: "qwen3_5_text", classes: &["Qwen3_5ForCausalLM"], describe };

pub const FAMILY: Family = Family {
    model_type: "qwen3_5",
    classes: &["Qwen3_5ForConditionalGeneration"],
    describe: |config| wrapper::describe(config, &[TEXT]),
};

pub fn describe(config: &Config) -> Result<Architecture> {
    config.default_to(json!({"num_key_value_heads": 4}));
    qwen3_next::decoder(config, "Qwen3.5", false)
}
