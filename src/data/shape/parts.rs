//! A message's content: text, JSON, or a list of typed parts.

use anyhow::Result;
use serde_json::{Map, Value};

use super::field::{Field, is_among};
use super::{loss, media, tools, turn};
use crate::text::{Call, ChatRole, Message};

pub const TEXT: [&str; 3] = ["text", "input_text", "output_text"];
const THOUGHT: [&str; 3] = ["reasoning", "thinking", "think"];
const CALL: [&str; 3] = ["tool_call", "tool_use", "function_call"];
const RESULT: [&str; 2] = ["tool_result", "tool_response"];
/// Other providers' part types. They are refused, so they must not be trained as plain JSON.
const FOREIGN: &str = "tools file input_file document refusal redacted_thinking server_tool_use \
                       mcp_tool_use reasoning_text summary_text tool-call function_call_output";
const PAYLOAD: [&str; 5] = ["text", "value", "thinking", "reasoning", "content"];
/// Fields of a part that do not affect training.
const HARMLESS: &str = "type id index name signature cache_control annotations logprobs is_error \
                        tool_call_id tool_use_id call_id";

pub struct Content {
    /// At least one.
    pub segments: Vec<Segment>,
    pub tools: Vec<Value>,
    /// The parts' fields that were not read.
    pub fields: Map<String, Value>,
}

/// What the model writes before it next stops, and the tool results that follow.
#[derive(Default)]
pub struct Segment {
    pub reasoning: Option<String>,
    pub text: String,
    pub calls: Vec<Call>,
    pub results: Vec<Message>,
}

/// Whether `value` is meant as parts, and not as the JSON that `role` writes.
fn is_typed(value: &Value, role: ChatRole) -> bool {
    let is_known = |kind: &str| {
        [&TEXT[..], &media::PARTS, &THOUGHT, &CALL, &RESULT]
            .iter()
            .any(|kinds| kinds.contains(&kind))
            || FOREIGN.split_whitespace().any(|foreign| foreign == kind)
    };
    match value {
        Value::Array(items) if items.is_empty() => !role.is_answer(),
        Value::Array(items) => (items.iter().filter_map(|item| item["type"].as_str()))
            .any(|kind| is_known(kind) || !role.is_answer()),
        // By itself, a part is told from other JSON by having nothing but a part's fields.
        Value::Object(fields) => value["type"].as_str().is_some_and(|kind| {
            let is_own = |name: &String| {
                name == kind
                    || PAYLOAD.contains(&name.as_str())
                    || is_among(name, "type cache_control annotations url path source data")
            };
            (TEXT.contains(&kind) || media::PARTS.contains(&kind))
                && (!role.is_answer() || fields.keys().all(is_own))
        }),
        _ => false,
    }
}

pub fn read(field: Field, role: ChatRole) -> Result<Content> {
    field.refuse_texts()?;
    let mut content = Content::default();
    match field.value {
        value if !is_typed(value, role) => {
            if value.is_array() && !role.is_answer() {
                field.items(media::refuse_untyped)?;
            }
            content.segments[0].text = field.text_or_python_json()?
        }
        Value::Array(_) => drop(field.items(|part| content.add(part))?),
        _ => content.add(field)?,
    }
    Ok(content)
}

/// Content that can only be text.
pub fn text(field: Field) -> Result<String> {
    match read(field, ChatRole::System)?.segments.swap_remove(0) {
        Segment { text, reasoning: None, calls, results }
            if calls.is_empty() && results.is_empty() =>
        {
            Ok(text)
        }
        _ => Err(field.expected("text")),
    }
}

impl Default for Content {
    fn default() -> Self {
        Self { segments: vec![Segment::default()], tools: Vec::new(), fields: Map::new() }
    }
}

impl Content {
    /// Adds the message's `tool_calls`. Some logs have each of them as a part too.
    pub fn add_calls(&mut self, mut calls: Vec<Call>) {
        for part in self.segments.iter_mut().flat_map(|segment| &mut segment.calls) {
            let is_same = |it: &Call| (&it.name, &it.arguments) == (&part.name, &part.arguments);
            if let Some(at) = calls.iter().position(is_same) {
                part.id = calls.remove(at).id.or(part.id.take());
            }
        }
        match self.segments.iter_mut().find(|segment| segment.results.len() > segment.calls.len()) {
            Some(answered) => answered.calls.extend(calls),
            None if calls.is_empty() => {}
            None => self.open_segment().calls.extend(calls),
        }
    }

    fn last_segment(&mut self) -> &mut Segment {
        let last = self.segments.len() - 1;
        &mut self.segments[last]
    }

    /// The last segment, or a new one if a result has ended the last.
    fn open_segment(&mut self) -> &mut Segment {
        if !self.last_segment().results.is_empty() {
            self.segments.push(Segment::default());
        }
        self.last_segment()
    }

    fn add(&mut self, part: Field) -> Result<()> {
        if part.value.is_string() {
            return self.add_text(part, part.text()?);
        }
        let kind = part.required(&["type"])?;
        if loss::flag(part)? == Some(false) {
            return Err(part.error("a part cannot be left out of the loss; flag its whole message"));
        }
        let payload = || part.required(&PAYLOAD);
        let name = kind.text()?;
        match name.as_str() {
            name if TEXT.contains(&name) => self.add_text(part, payload()?.text()?)?,
            name if THOUGHT.contains(&name) => {
                let segment = self.open_segment();
                if !segment.text.trim().is_empty() || !segment.calls.is_empty() {
                    return Err(out_of_order(part));
                }
                segment.reasoning = turn::lines(segment.reasoning.take(), Some(text(payload()?)?));
            }
            name if CALL.contains(&name) => {
                let calls = match part.filled(&["value", "text", "tool_call"]) {
                    Some(call) => tools::written(call, &call.text_or_json()?)?
                        .ok_or_else(|| call.expected("a call with a \"name\""))?,
                    None => vec![tools::call(part)?],
                };
                self.open_segment().calls.extend(calls);
            }
            name if RESULT.contains(&name) => {
                let result = tools::result(payload()?, tools::id(part)?)?;
                self.last_segment().results.push(result);
            }
            name if media::PARTS.contains(&name) => {
                return Err(media::refusal(kind, &format!("a part of the type \"{name}\"")));
            }
            "tools" => self.tools.extend(tools::definitions(payload()?)?),
            _ => {
                let kinds =
                    "text, reasoning, tool_call or tool_result, the kinds that can be trained,";
                let problem = kind.expected(kinds);
                anyhow::bail!(
                    "{problem}; if the content is JSON to be trained, write it as a text"
                );
            }
        }
        let is_read = |field: &str, value: &Value| {
            part.present(&PAYLOAD).is_some_and(|payload| std::ptr::eq(payload.value, value))
                || CALL.contains(&name.as_str()) && tools::is_of_call(field)
                || is_among(field, HARMLESS)
                || loss::is_flag(field)
        };
        let others = part.fields().filter(|(field, value)| !is_read(field, value));
        self.fields.extend(others.map(|(field, it)| (format!("content[].{field}"), it.clone())));
        Ok(())
    }

    fn add_text(&mut self, part: Field, text: String) -> Result<()> {
        let last = self.last_segment();
        if text.trim().is_empty() && !(last.calls.is_empty() && last.results.is_empty()) {
            return Ok(());
        }
        let segment = self.open_segment();
        segment.text += &text;
        if segment.calls.is_empty() { Ok(()) } else { Err(out_of_order(part)) }
    }
}

fn out_of_order(part: Field) -> anyhow::Error {
    part.error(
        "a model reasons, then speaks, then calls, and goes on only after a result; put the parts \
         in that order",
    )
}
