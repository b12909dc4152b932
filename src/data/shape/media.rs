//! Images, sound and video are refused: without them, the text would teach a model to guess.

use anyhow::{Error, Result};
use serde_json::Value;

use super::Schema;
use super::field::Field;

/// The types of a message's parts.
pub const PARTS: [&str; 7] =
    ["image", "image_url", "input_image", "audio", "input_audio", "video", "video_url"];
/// The fields of a record or a message.
const FIELDS: [&str; 9] = [
    "image",
    "images",
    "image_path",
    "image_url",
    "audio",
    "audios",
    "video",
    "videos",
    "pixel_values",
];

pub fn refusal(field: Field, what: &str) -> Error {
    field.error(format!(
        "only text can be trained, not {what}; leave such records out, or remove this if the \
         answer does not depend on it"
    ))
}

/// Tables give every record these fields, so an empty one says nothing. One that the arguments
/// name as a column holds text.
pub fn refuse_fields(item: Field, layout: &Schema) -> Result<()> {
    let columns = [&layout.prompt, &layout.query, &layout.response, &layout.text];
    let is_column = |name: &str| columns.iter().copied().flatten().any(|column| column == name);
    for name in FIELDS.into_iter().filter(|name| !is_column(name)) {
        if let Some(field) = item.filled(&[name]).filter(|field| !field.is_empty()) {
            return Err(refusal(field, "images, audio or video"));
        }
    }
    Ok(())
}

/// Qwen's parts have no type: `{"image": "a.png"}`. Tables add the other parts' fields as nulls.
pub fn refuse_untyped(part: Field) -> Result<()> {
    let is_text = |(name, value): (&String, &Value)| name == "text" || value.is_null();
    let filled = part.value.as_object().into_iter().flatten().filter(|&field| !is_text(field));
    match part.filled(&PARTS).filter(|_| filled.count() == 1) {
        Some(field) => Err(refusal(field, "images, audio or video")),
        None => Ok(()),
    }
}
