//! GLM-4-0414: LLaMA with rotation of adjacent pairs in half of each head, one matrix for gate and
//! up, and a norm after each body.

use anyhow::Result;
use serde_json::json;

use super::{Family, llama, rotary};
use crate::backend::op::Pairing;
use crate::model::config::Config;
use crate::model::decoder::AnyBody;
use crate::model::{Architecture, LinearModule};

pub const FAMILY: Family = Family { model_type: "glm4", classes: &["Glm4ForCausalLM"], describe };

const POST_NORMS: [&str; 2] = ["post_self_attn_layernorm", "post_mlp_layernorm"];

fn describe(config: &Config) -> Result<Architecture> {
    config.default_to(json!({
        "head_dim": 128, "num_key_value_heads": 2, "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-7, "max_position_embeddings": 131_072,
    }));
    let biases = llama::Biases { qkv: config.flag("attention_bias", true)?, ..Default::default() };
    let positions = |size| rotary::partial(config, size, Pairing::Adjacent);
    let mut architecture = llama::with_positions(config, "GLM-4", biases, positions)?;
    for (block, post_norm) in
        architecture.layers.iter_mut().flat_map(|it| it.iter_mut().zip(POST_NORMS))
    {
        block.post_norm = Some(post_norm);
        if let AnyBody::Mlp(mlp) = &mut block.body {
            let gate = mlp.up[0];
            mlp.up =
                vec![LinearModule { name: "mlp.gate_up_proj", outputs: 2 * gate.outputs, ..gate }];
        }
    }
    Ok(architecture)
}
