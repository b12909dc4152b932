//! Each family turns its own `config.json` into an [`Architecture`].

mod baichuan;
mod chatglm;
mod chatglm_6b;
mod experts;
mod gemma2;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod glm;
mod glm4;
mod glm4_moe;
mod internlm3;
mod layer_types;
mod llama;
mod ministral;
mod ministral3;
mod mistral;
mod mistral3;
mod mixtral;
mod phi3;
mod qwen;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod rotary;
mod smollm3;
mod wrapper;

use anyhow::{Context, Result, bail, ensure};

use super::config::Config;
use super::{Architecture, Prequantized};

struct Family {
    model_type: &'static str,
    /// The entries of `architectures` that are language models.
    classes: &'static [&'static str],
    describe: fn(&Config) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[
    baichuan::FAMILY,
    chatglm::FAMILY,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma3::TEXT,
    gemma4::FAMILY,
    gemma4::TEXT,
    gemma4_unified::FAMILY,
    gemma4_unified::TEXT,
    glm4::FAMILY,
    glm4_moe::FAMILY,
    glm::FAMILY,
    internlm3::FAMILY,
    llama::FAMILY,
    ministral3::FAMILY,
    ministral::FAMILY,
    mistral3::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::TEXT,
    qwen3_5_moe::FAMILY,
    qwen3_5_moe::TEXT,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen::FAMILY,
    smollm3::FAMILY,
];

fn listed(families: &[Family]) -> String {
    Vec::from_iter(families.iter().map(|family| family.model_type)).join(", ")
}

fn find<'a>(families: &'a [Family], model_type: &str) -> Result<&'a Family> {
    families.iter().find(|family| family.model_type == model_type).with_context(|| {
        let known = listed(families);
        format!("the model type \"{model_type}\" is not supported; the known ones are {known}")
    })
}

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let model_type: String = config.required("model_type")?;
    let family = find(FAMILIES, &model_type)?;
    for class in config.get::<Vec<String>>("architectures")?.unwrap_or_default() {
        ensure!(
            family.classes.iter().any(|ours| ours.eq_ignore_ascii_case(&class)),
            "the architecture \"{class}\" is not supported; a {model_type} model must be {}, and \
             the known model types are {}",
            family.classes.join(" or "),
            listed(FAMILIES)
        );
    }
    let prequantized = config.section("quantization_config")?.as_ref().map(prequantized);
    let prequantized = prequantized.transpose().context("quantization_config")?;
    Ok(Architecture { prequantized, ..(family.describe)(config)? })
}

const USE_ORIGINAL: &str = "use the 16-bit model, which is quantised while it loads";

fn prequantized(section: &Config) -> Result<Prequantized> {
    let method = section.get("quant_method")?.unwrap_or_else(|| "bitsandbytes".to_owned());
    if method != "bitsandbytes" {
        bail!("a checkpoint quantised by \"{method}\" cannot be trained; {USE_ORIGINAL}");
    }
    ensure!(
        section.flag(section.spelling(&["load_in_4bit", "_load_in_4bit"]), false)?,
        "an 8-bit checkpoint (load_in_8bit) cannot be trained; {USE_ORIGINAL}"
    );
    let kind = section.get("bnb_4bit_quant_type")?.unwrap_or_else(|| "fp4".to_owned());
    ensure!(kind == "nf4", "\"bnb_4bit_quant_type\" is \"{kind}\", not \"nf4\"; {USE_ORIGINAL}");
    Ok(Prequantized {
        double: section.flag("bnb_4bit_use_double_quant", false)?,
        skipped: section.get("llm_int8_skip_modules")?.unwrap_or_default(),
    })
}

/// The channels of a head when the heads divide the hidden size between them.
fn even_share(hidden: usize, heads: usize) -> Result<usize> {
    ensure!(
        hidden.is_multiple_of(heads),
        "a hidden_size of {hidden} cannot be split among {heads} attention heads"
    );
    Ok(hidden / heads)
}
