//! The flags with which other tools keep a message out of the loss.

use anyhow::Result;
use serde_json::Value;

use super::field::Field;

/// The flags of OpenAI, LLaMA-Factory, ms-swift, Axolotl and slime. True trains the message.
const TRAINS: [&str; 9] = [
    "weight",
    "loss_weight",
    "loss",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
];
/// torchtune's flag. True excludes the message.
const MASKS: &str = "masked";
/// Axolotl's flags for parts of a message.
const DETAILS: [&str; 2] = ["train_detail", "training_detail"];

pub fn is_flag(name: &str) -> bool {
    TRAINS.contains(&name) || name == MASKS
}

/// Whether `message` is trained, or `None` if it has no flag.
pub fn flag(message: Field) -> Result<Option<bool>> {
    if let Some(detail) = message.filled(&DETAILS).filter(|it| it.value != &Value::Array(vec![])) {
        return Err(
            detail.error("a message is trained whole or not at all; use \"train\" for that")
        );
    }
    let mut verdict = None;
    for name in TRAINS.into_iter().chain([MASKS]) {
        if let Some(field) = message.filled(&[name]) {
            let boolean = field.boolean().ok_or_else(|| field.expected("0, 1, true or false"))?;
            verdict = Some(verdict.unwrap_or(true) && boolean != (name == MASKS));
        }
    }
    Ok(verdict)
}
