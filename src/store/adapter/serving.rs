//! What vLLM's and llama.cpp's adapter loaders take: pairs of LoRA factors, and nothing else.

use super::table_factors;
use crate::model::{Architecture, Lora, TrainedTokens};

/// The families in which vLLM adapts the embedding and head.
const WITH_TABLES_IN_VLLM: [&str; 3] = ["LLaMA", "Qwen2", "Qwen3"];

pub fn serving_note(lora: &Lora, architecture: &Architecture) -> Option<String> {
    const MERGED: &str = "it must be merged first, with `trainer merge`";
    let what = if !lora.modules_to_save.is_empty() {
        format!("saved modules ({})", lora.modules_to_save.join(", "))
    } else if lora.dora {
        "DoRA".into()
    } else if lora.tokens == TrainedTokens::default() {
        return None;
    } else if !table_factors::suit(lora, architecture) {
        "this model's trained token rows (train_stop_tokens false trains none)".into()
    } else if WITH_TABLES_IN_VLLM.contains(&architecture.family) {
        return Some(
            "This adapter also adapts the embedding and head. PEFT and llama.cpp load it as it is. \
             vLLM needs --enable-lora-embedding-modules, and where it lacks that flag the adapter is \
             best merged, with `trainer merge`."
                .into(),
        );
    } else {
        let family = architecture.family;
        return Some(format!(
            "This adapter also adapts the embedding and head, which vLLM does not do for {family}. \
             For vLLM {MERGED}."
        ));
    };
    Some(format!(
        "vLLM and llama.cpp cannot load {what}. To serve this adapter with them, {MERGED}."
    ))
}
