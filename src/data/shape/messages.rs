//! Lists of messages, in the spellings of OpenAI, ShareGPT and Firefly.

use anyhow::Result;
use serde_json::{Value, json};

use super::field::{Field, is_among};
use super::layout::Schema;
use super::parts::{self, Segment};
use super::turn::Turn;
use super::{loss, media, reasoning, tools};
use crate::text::{ChatRole, Message, compact_json};

const CALLS: [&str; 3] = ["tool_calls", "function_call", "function_calls"];
const DEFINITIONS: [&str; 2] = ["tools", "functions"];
const EXCHANGE: [&str; 3] = ["human", "user", "assistant"];
/// Bookkeeping fields, which do not affect training.
const HARMLESS: &str = "id index uuid message_id turn_id timestamp created created_at create_time \
                        model language lang finish_reason logprobs usage";

pub fn list(field: Field, layout: &Schema) -> Result<Vec<Turn>> {
    Ok(field.items(|item| entry(item, layout))?.into_iter().flatten().collect())
}

/// The messages in a prompt or an answer, unless it is text or the JSON that a model is to write.
/// They may be JSON in a text, as in a CSV cell.
pub fn held(field: Field, layout: &Schema) -> Result<Option<Vec<Turn>>> {
    let value = field.nested();
    let parsed = field.holding(&value);
    let is_message = |value: &Value| {
        let item = Field::record(value);
        let role = item.present(&layout.role).and_then(|role| role.value.as_str());
        // A misspelt role is to be refused, not trained as JSON.
        let is_usual = [["role", "content"], ["from", "value"]]
            .iter()
            .any(|names| item.fields().count() == 2 && names.iter().all(|it| !value[it].is_null()));
        role.is_some_and(|role| {
            layout.role_of(role).is_some() || is_usual && !field.value.is_string()
        }) && item.present(&layout.content).or(item.present(&CALLS)).is_some()
    };
    match &*value {
        Value::Array(items) if items.iter().any(is_message) => list(parsed, layout).map(Some),
        Value::String(text) if is_python(text, layout) => Err(field
            .error("these are messages as Python prints them; save the column with `json.dumps`")),
        message if is_message(message) => entry(parsed, layout).map(Some),
        _ => Ok(None),
    }
}

/// Whether `text` is messages as pandas writes them into a cell.
fn is_python(text: &str, layout: &Schema) -> bool {
    let has_role = |key: &String| {
        let after = text.split_once(&format!("'{key}': '")).map(|(_, after)| after);
        after.and_then(|after| layout.role_of(after.split_once('\'')?.0)).is_some()
    };
    let inner = text.trim().trim_matches(['[', ']']);
    inner.starts_with("{'") && inner.ends_with('}') && layout.role.iter().any(has_role)
}

/// One item of a list, which may stand for several messages.
pub fn entry(item: Field, layout: &Schema) -> Result<Vec<Turn>> {
    media::refuse_fields(item, layout)?;
    let (mut turns, mut used) = match item.present(&EXCHANGE[..2]) {
        Some(question) if item.present(&layout.role).is_none() => {
            let answer = item.required(&EXCHANGE[2..])?.text_or_python_json()?;
            (exchange(question.text()?, answer).into(), EXCHANGE.to_vec())
        }
        _ => turns(item, layout)?,
    };
    used.extend(DEFINITIONS);
    if let Some(definitions) = item.filled(&DEFINITIONS) {
        turns[0].tools.extend(tools::definitions(definitions)?);
    }
    let speaker = turns.iter().position(|turn| turn.message.role.is_answer());
    // Only answers are trained, so a true flag on another message is reported as unused.
    let flag = if speaker.is_some() { loss::flag(item)? } else { None };
    let heeds_flag = speaker.is_some() || loss::flag(item).is_ok_and(|flag| flag != Some(true));
    turns.iter_mut().for_each(|turn| turn.set_loss(flag != Some(false)));
    if let Some(speaker) = speaker {
        used.extend(reasoning::NAMES);
        for (field, text) in reasoning::fields(&item)? {
            reasoning::give(&mut turns[speaker].message, field, text)?;
        }
    }
    let own = [item.present(&layout.role), item.present(&layout.content)];
    let is_other = |(name, value): &(&String, &Value)| {
        let name = name.trim().to_lowercase();
        !(own.iter().flatten().any(|field| std::ptr::eq(field.value, *value))
            || used.contains(&name.as_str())
            || heeds_flag && loss::is_flag(&name)
            || is_among(&name, HARMLESS))
    };
    let others = item.fields().filter(is_other);
    let last = turns.len() - 1;
    turns[last].message.fields.extend(others.map(|(name, value)| (name.clone(), value.clone())));
    Ok(turns)
}

/// Returns at least one turn, and the names of the extra fields that were used.
fn turns(item: Field, layout: &Schema) -> Result<(Vec<Turn>, Vec<&'static str>)> {
    let role = role(item.required(&layout.role)?, layout)?;
    let calls = item.filled(&CALLS).filter(|_| role.is_answer());
    let calls = calls.map(tools::calls).transpose()?.unwrap_or_default();
    let content = || item.required(&layout.content);
    match (role, item.filled(&["observation"])) {
        // Firefly keeps a call and its result in one message.
        (ChatRole::Observation, Some(result)) => {
            let name = item.required(&["name"])?;
            let arguments = item.required(&["parameters"])?;
            let call = json!({ "name": name.text()?, "arguments": arguments.value });
            let turns = [
                Turn::new(ChatRole::FunctionCall, compact_json(&call)),
                tools::result(result, None)?.into(),
            ];
            Ok((turns.into(), vec!["name", "parameters", "observation"]))
        }
        (ChatRole::Observation, None) => {
            let result = tools::result(content()?, tools::id(item)?)?;
            Ok((vec![result.into()], tools::CALL_ID.into()))
        }
        (ChatRole::FunctionCall, _) if calls.is_empty() => {
            let mut call = tools::written_call(content()?)?;
            if call.call_ids.is_empty() {
                call.call_ids.push(tools::id(item)?);
            }
            Ok((vec![call.into()], tools::CALL_ID.into()))
        }
        _ => {
            let may_lack_content = !calls.is_empty()
                || item.filled(&reasoning::NAMES).or(item.filled(&DEFINITIONS)).is_some();
            let content = if may_lack_content { content().ok() } else { Some(content()?) };
            let content = content.filter(|it| calls.is_empty() || it.value != &json!([]));
            let mut content =
                content.map(|it| parts::read(it, role)).transpose()?.unwrap_or_default();
            let is_answers =
                |segment: &Segment| segment.reasoning.is_some() || !segment.calls.is_empty();
            if !role.is_answer() && content.segments.iter().any(is_answers) {
                return Err(item.error("only an assistant's message can hold reasoning or a call"));
            }
            content.add_calls(calls);
            let segments = content.segments.into_iter();
            let mut turns = Vec::from_iter(segments.flat_map(|segment| turns_of(role, segment)));
            (turns[0].tools, turns[0].message.fields) = (content.tools, content.fields);
            Ok((turns, if role.is_answer() { CALLS.into() } else { Vec::new() }))
        }
    }
}

/// At least one turn. Anthropic's results come as parts of the user's message.
fn turns_of(role: ChatRole, segment: Segment) -> impl Iterator<Item = Turn> {
    let Segment { text, reasoning, calls, results } = segment;
    let is_silent = text.trim().is_empty();
    let message = match calls.is_empty() {
        true if is_silent && !results.is_empty() && reasoning.is_none() => None,
        true => Some(Message::new(role, text)),
        false => Some(Message { remark: (!is_silent).then_some(text), ..Message::calling(calls) }),
    };
    let message = message.map(|message| Message { reasoning, ..message });
    message.into_iter().chain(results).map(Turn::from)
}

/// `[[question, answer], …]`, or a list of messages.
pub fn history(field: Field, layout: &Schema) -> Result<Vec<Turn>> {
    let rounds = field.items(|round| {
        if round.value.is_object() {
            return entry(round, layout);
        }
        match <[String; 2]>::try_from(round.items(|side| side.text_or_python_json())?) {
            Ok([question, answer]) => Ok(exchange(question, answer).into()),
            Err(_) => Err(round.error("expected a list of two: a question and its answer")),
        }
    })?;
    Ok(rounds.into_iter().flatten().collect())
}

fn exchange(question: String, answer: String) -> [Turn; 2] {
    [Turn::new(ChatRole::User, question), Turn::new(ChatRole::Assistant, answer)]
}

fn role(field: Field, layout: &Schema) -> Result<ChatRole> {
    let roles = "one of the roles system, user, assistant, function_call and observation";
    layout.role_of(&field.text()?).ok_or_else(|| field.expected(roles))
}
