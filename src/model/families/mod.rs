//! Each family turns its own `config.json` into an [`Architecture`].

mod baichuan;
mod chatglm;
mod chatglm_6b;
mod experts;
mod glm;
mod glm4;
mod internlm3;
mod layer_types;
mod llama;
mod ministral;
mod mistral;
mod mixtral;
mod phi3;
mod qwen;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_moe;
mod rotary;
mod smollm3;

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
    glm::FAMILY,
    glm4::FAMILY,
    internlm3::FAMILY,
    llama::FAMILY,
    ministral::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    phi3::FAMILY,
    qwen::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let known = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type)).join(", ");
    let model_type: String = config.required("model_type")?;
    let family = FAMILIES.iter().find(|family| family.model_type == model_type);
    let family = family.with_context(|| {
        format!("the model type \"{model_type}\" is not supported; the known ones are {known}")
    })?;
    for class in config.get::<Vec<String>>("architectures")?.unwrap_or_default() {
        ensure!(
            family.classes.iter().any(|ours| ours.eq_ignore_ascii_case(&class)),
            "the architecture \"{class}\" is not supported; a {model_type} model must be {}, and \
             the known model types are {known}",
            family.classes.join(" or ")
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
