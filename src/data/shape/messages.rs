//! Lists of messages, in the spellings of OpenAI, ShareGPT and Firefly.

use anyhow::Result;
use serde_json::{Value, json};

use super::field::Field;
use super::layout::Layout;
use crate::text::{Message, Role};

/// A message, and whether the record wants it learnt if it is an answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    pub message: Message,
    pub weighted: bool,
}

impl Turn {
    pub fn new(role: Role, content: String) -> Self {
        Self { message: Message::new(role, content), weighted: true }
    }

    pub fn is_blank(&self) -> bool {
        self.message.content.trim().is_empty()
    }

    /// An empty answer would only teach the model to stop at once.
    pub fn is_trained(&self) -> bool {
        self.message.role.is_answer() && self.weighted && !self.is_blank()
    }
}

pub fn list(field: Field, layout: &Layout) -> Result<Vec<Turn>> {
    Ok(field.items(|item| entry(item, layout))?.into_iter().flatten().collect())
}

/// One item of a list, which may stand for several messages.
pub fn entry(item: Field, layout: &Layout) -> Result<Vec<Turn>> {
    if item.present(&layout.role).is_none()
        && let Some(question) = item.present(&["human", "user"])
    {
        let answer = item.required(&["assistant"])?;
        return Ok(exchange(question.text()?, answer.text()?).into());
    }
    let role = role(item.required(&layout.role)?, layout)?;
    let calls = item.filled(&["tool_calls", "function_call"]).map(calls).transpose()?.flatten();
    let mut turns = match (role, calls, item.filled(&["observation"])) {
        (Role::Assistant, Some(calls), _) => {
            let mut call = Turn::new(Role::FunctionCall, calls);
            call.message.remark = item.filled(&layout.content).map(content).transpose()?;
            vec![call]
        }
        // Firefly keeps a call and its result in one message.
        (Role::Observation, _, Some(result)) => {
            let (name, arguments) = (item.required(&["name"])?, item.required(&["parameters"])?);
            let call = json!({ "name": name.text()?, "arguments": arguments.value });
            let result = Turn::new(Role::Observation, tool_text(result)?);
            vec![Turn::new(Role::FunctionCall, call.to_string()), result]
        }
        (Role::Observation | Role::FunctionCall, ..) => {
            vec![Turn::new(role, tool_text(item.required(&layout.content)?)?)]
        }
        _ => vec![Turn::new(role, content(item.required(&layout.content)?)?)],
    };
    if let Some(reasoning) = item.filled(&["reasoning_content"]).filter(|_| role.is_answer()) {
        turns[0].message.reasoning = Some(reasoning.text()?);
    }
    if let Some(weight) = item.filled(&["weight", "loss_weight"]).filter(|_| role.is_answer()) {
        let number = weight.whole_number().ok().filter(|number| matches!(number, 0 | 1));
        let weighted = number.ok_or_else(|| weight.expected("0 or 1"))? == 1;
        turns.iter_mut().for_each(|turn| turn.weighted = weighted);
    }
    Ok(turns)
}

/// `[[question, answer], …]`, or a list of messages.
pub fn history(field: Field, layout: &Layout) -> Result<Vec<Turn>> {
    let rounds = field.items(|round| {
        if round.value.is_object() {
            return entry(round, layout);
        }
        match <[String; 2]>::try_from(round.items(|side| side.text())?) {
            Ok([question, answer]) => Ok(exchange(question, answer).into()),
            Err(_) => Err(round.error("expected a list of two: a question and its answer")),
        }
    })?;
    Ok(rounds.into_iter().flatten().collect())
}

fn exchange(question: String, answer: String) -> [Turn; 2] {
    [Turn::new(Role::User, question), Turn::new(Role::Assistant, answer)]
}

fn role(field: Field, layout: &Layout) -> Result<Role> {
    let name = field.text()?;
    let known = layout.roles.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    let roles = "one of the roles system, user, assistant, function_call and observation";
    known.map(|&(_, role)| role).ok_or_else(|| field.expected(roles))
}

/// Text, or a list of typed parts.
fn content(field: Field) -> Result<String> {
    if !field.value.is_array() {
        return field.text();
    }
    let parts = field.items(|part| {
        if part.value.is_string() {
            return part.text();
        }
        match part.required(&["type"])? {
            kind if kind.value == "text" => part.required(&["text", "value"])?.text(),
            kind => Err(kind.expected("\"text\", the only kind that can be trained,")),
        }
    })?;
    Ok(parts.concat())
}

/// A call or its result, which may be given as JSON itself.
fn tool_text(field: Field) -> Result<String> {
    match field.value {
        Value::Array(parts) if parts.first().is_some_and(|part| part["type"] == "text") => {
            content(field)
        }
        Value::Array(_) | Value::Object(_) => Ok(field.value.to_string()),
        _ => field.text(),
    }
}

/// OpenAI's calls, as the content of a `Role::FunctionCall`; nothing if there are none.
fn calls(field: Field) -> Result<Option<String>> {
    let call = |call: Field| {
        let function = call.filled(&["function"]).unwrap_or(call);
        let arguments = function.filled(&["arguments"]).map(|arguments| arguments.structure());
        let arguments = arguments.transpose()?.map_or(json!({}), |value| value.into_owned());
        Ok(json!({ "name": function.required(&["name"])?.text()?, "arguments": arguments }))
    };
    let calls = if field.value.is_object() { vec![call(field)?] } else { field.items(call)? };
    Ok(match calls.as_slice() {
        [] => None,
        [only] => Some(only.to_string()),
        _ => Some(Value::from(calls).to_string()),
    })
}
