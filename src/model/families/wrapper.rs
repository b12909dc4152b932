//! Image-and-text models, of which only the text model is trained.

use anyhow::{Context, Result};

use super::Family;
use crate::model::config::Config;
use crate::model::{Architecture, Modules};

/// The names in transformers' wrapper classes, which PEFT's names follow.
pub const MODULES: Modules = Modules {
    embedding: "model.language_model.embed_tokens",
    layers: "model.language_model.layers",
    final_norm: "model.language_model.norm",
    head: "lm_head",
};

/// The model in `text_config`, which is of the first of these `families` unless it names another.
pub fn describe(config: &Config, families: &[Family]) -> Result<Architecture> {
    let text = Config::new(config.required("text_config")?);
    let read = || {
        let model_type =
            text.get("model_type")?.unwrap_or_else(|| families[0].model_type.to_owned());
        let architecture = (super::find(families, &model_type)?.describe)(&text)?;
        text.refuse_unread_features().map(|()| architecture)
    };
    let architecture = read().context("text_config")?;
    // The other keys describe the other parts.
    config.ignore_all();
    let tied = config.flag("tie_word_embeddings", architecture.tied)?;
    Ok(Architecture { modules: MODULES, tied, ..architecture })
}
