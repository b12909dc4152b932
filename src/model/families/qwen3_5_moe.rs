//! Qwen3.5 and 3.6 with Qwen3-Next's experts in every layer.

use anyhow::Result;
use serde_json::json;

use super::{Family, experts, qwen3_5, wrapper};
use crate::model::Architecture;
use crate::model::config::Config;

pub const TEXT: Family =
    Family { model_type: "qwen3_5_moe_text", classes: &["Qwen3_5MoeForCausalLM"], describe };

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_moe",
    classes: &["Qwen3_5MoeForConditionalGeneration"],
    describe: |config| wrapper::describe(config, &[TEXT]),
};

fn describe(config: &Config) -> Result<Architecture> {
    // No layer keeps its MLP, so the config has no width for one.
    config.default_to(json!({
        "intermediate_size": 1, "num_key_value_heads": 2, "num_experts_per_tok": 8,
    }));
    let mut architecture = qwen3_5::describe(config)?;
    let mut experts = experts::qwen(config, true)?;
    experts.routed.rule.normalize = true;
    experts.routed.gate_up.were_modules = false;
    experts.routed.down.were_modules = false;
    experts::replace_mlps(&mut architecture, &experts, |_| true);
    Ok(architecture)
}
