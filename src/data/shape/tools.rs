//! Tools' definitions, calls and results, in the spellings of OpenAI, Anthropic and LLaMA-Factory.

use std::borrow::Cow;

use anyhow::Result;
use serde_json::{Value, json};

use super::field::{Field, is_among};
use super::{loss, parts};
use crate::text::{Call, ChatRole, Message};

pub const CALL_ID: [&str; 4] = ["tool_call_id", "tool_use_id", "call_id", "id"];
const ARGUMENTS: [&str; 6] = ["arguments", "parameters", "input", "args", "kwargs", "params"];
/// Fields of a call that cannot be its arguments.
const HARMLESS: &str = "name type function tool_call index status description caller \
                        cache_control extra_content thought_signature";

/// A list of definitions, or one. LLaMA-Factory and ms-swift keep the list in a string, and give
/// each tool OpenAI's wrapper when they read it.
pub fn definitions(field: Field) -> Result<Vec<Value>> {
    let read = |tool: Field| match tool.structure().map(Cow::into_owned) {
        Ok(bare)
            if field.value.is_string()
                && bare.get("name").is_some()
                && bare["type"] != "function" =>
        {
            Ok(json!({ "type": "function", "function": bare }))
        }
        Ok(tool) if tool.is_object() => Ok(tool),
        _ => Err(tool.expected("an object that describes a tool")),
    };
    let is_one = field
        .value
        .as_str()
        .map_or(field.value.is_object(), |text| text.trim_start().starts_with('{'));
    if is_one { Ok(vec![read(field)?]) } else { field.items(read) }
}

pub fn id(field: Field) -> Result<Option<String>> {
    field.filled(&CALL_ID).map(|id| id.text()).transpose()
}

pub fn calls(field: Field) -> Result<Vec<Call>> {
    if field.value.is_object() { Ok(vec![call(field)?]) } else { field.items(call) }
}

/// Whether a call's field of this name is understood.
pub fn is_of_call(name: &str) -> bool {
    let name = name.trim().to_lowercase();
    ARGUMENTS.iter().chain(&CALL_ID).any(|known| *known == name)
        || is_among(&name, HARMLESS)
        || loss::is_flag(&name)
}

pub fn call(field: Field) -> Result<Call> {
    let function = field.filled(&["function"]).unwrap_or(field);
    let name = function.required(&["name"])?.text()?;
    let holders = [function, field];
    let mut stated = Vec::new();
    for holder in &holders {
        for arguments in ARGUMENTS.iter().filter_map(|name| holder.filled(&[name])) {
            stated.push(arguments.structure()?.into_owned());
        }
    }
    let mut filled = stated.iter().filter(|value| !Field::record(value).is_empty());
    let arguments = filled.next();
    if filled.any(|other| Some(other) != arguments) {
        return Err(field.error("the call has two sets of arguments; keep one, as \"arguments\""));
    }
    // Beside arguments that are stated to be empty, only an object can be the real ones.
    let may_be_arguments = |(name, value): &(&String, &Value)| {
        !is_of_call(name) && (stated.is_empty() || value.is_object())
    };
    if arguments.is_none()
        && let Some((other, _)) = holders.iter().flat_map(Field::fields).find(may_be_arguments)
    {
        return Err(field.error(format_args!(
            "the call has no arguments but the unknown field {:?}; put its arguments in \"arguments\"",
            String::from_iter(other.chars().take(60))
        )));
    }
    let arguments = arguments.or(stated.first()).map_or(json!({}), Value::clone);
    Ok(Call { id: id(field)?, name, arguments })
}

/// The calls that `text`, from `field`, spells as JSON, if it does.
pub fn written(field: Field, text: &str) -> Result<Option<Vec<Call>>> {
    let read = |_| calls(field.holding(&serde_json::from_str(text)?));
    Call::list(text).map(read).transpose()
}

/// A message whose content is the call. LLaMA-Factory lets reasoning or words come before the JSON,
/// which may then stand in `<tool_call>` tags.
pub fn written_call(field: Field) -> Result<Message> {
    let text = field.text_or_json()?;
    // The record's own spelling stays, unless its arguments have a name that templates do not know.
    let spelled = |json: &str| -> Result<Message> {
        let message = Message::new(ChatRole::FunctionCall, json);
        let calls = written(field, json)?.filter(|calls| Some(calls) != message.calls().as_ref());
        Ok(calls.map_or(message, Message::calling))
    };
    if Call::list(&text).is_some() {
        return spelled(&text);
    }
    let thought = text.find("</think>").unwrap_or(0);
    let tagged = || {
        let at = thought + text[thought..].find("<tool_call>")?;
        let mut calls = Vec::new();
        let mut words = text[..at].to_owned();
        for block in text[at..].split("<tool_call>").skip(1) {
            let (call, after) = block.split_once("</tool_call>")?;
            calls.push(written(field, call).transpose()?);
            words += after.trim();
        }
        let calls = calls.into_iter().collect::<Result<Vec<_>>>();
        Some((words, calls.map(|calls| Message::calling(calls.concat()))))
    };
    let trailing = || {
        // Each attempt may parse all the remaining text, so their number is limited.
        let mut starts =
            text[thought..].match_indices(['{', '[']).map(|(at, _)| thought + at).take(64);
        let at = starts.find(|&at| Call::list(&text[at..]).is_some())?;
        Some((text[..at].to_owned(), spelled(&text[at..])))
    };
    let Some((words, call)) = tagged().or_else(trailing) else { return spelled(&text) };
    // The template puts its own line break between words and a call.
    let is_thought = words.trim_end().ends_with("</think>");
    let words = if is_thought { &words } else { words.trim_end() };
    Ok(Message { remark: Some(words.to_owned()).filter(|words| !words.is_empty()), ..call? })
}

/// What a tool returned: text, text parts, or any JSON value.
pub fn result(field: Field, id: Option<String>) -> Result<Message> {
    let is_part = |part: &Value| {
        parts::TEXT.iter().chain(&super::media::PARTS).any(|kind| part["type"] == *kind)
    };
    let (text, is_json) = match field.value {
        Value::Array(items) if items.first().is_some_and(is_part) => (parts::text(field)?, false),
        value => (field.text_or_json()?, !value.is_string() && !value.is_null()),
    };
    Ok(Message { call_ids: vec![id], is_json, ..Message::new(ChatRole::Observation, text) })
}
