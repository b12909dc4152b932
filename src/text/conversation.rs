//! A dialogue, before any template has been applied.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::compact_json;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChatRole {
    System,
    #[default]
    User,
    Assistant,
    /// The model calls tools. The content is JSON: `{"name": …, "arguments": …}` or a list of those.
    FunctionCall,
    /// What a tool returned.
    Observation,
}

impl ChatRole {
    /// Whether the model writes such messages, and so learns them.
    pub fn is_answer(self) -> bool {
        matches!(self, ChatRole::Assistant | ChatRole::FunctionCall)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub role: ChatRole,
    pub content: String,
    /// The `input` of an Alpaca record. The `alpaca` template gives it a heading; all others put it
    /// on a new line after `content`.
    pub input: Option<String>,
    /// What the model says before a function call, in the same answer.
    pub remark: Option<String>,
    /// What the model thinks before it answers, unless a `<think>` block opens the text.
    pub reasoning: Option<String>,
    /// The record's ids of the calls that it makes, or of the one call that it is the result of.
    pub call_ids: Vec<Option<String>>,
    /// Whether the record has a tool's result as a JSON value, of which `content` is the text.
    pub is_json: bool,
    /// The record's other fields of this message, which a template may read.
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: ChatRole, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// The calls of a `ChatRole::FunctionCall`, if its content is JSON of that shape.
    pub fn calls(&self) -> Option<Vec<Call>> {
        let mut calls = Call::list(&self.content)?;
        for (call, id) in calls.iter_mut().zip(&self.call_ids) {
            call.id = id.clone().or(call.id.take());
        }
        Some(calls)
    }

    pub fn calling(calls: Vec<Call>) -> Self {
        let written = |call: &Call| json!({ "name": call.name, "arguments": call.arguments });
        let content = match calls.as_slice() {
            [only] => written(only),
            _ => calls.iter().map(written).collect(),
        };
        let call_ids = calls.into_iter().map(|call| call.id).collect();
        Self { call_ids, ..Self::new(ChatRole::FunctionCall, compact_json(&content)) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Value,
}

impl Call {
    /// One call or a list of them, bare or in OpenAI's wrapper.
    pub fn list(text: &str) -> Option<Vec<Self>> {
        let calls = match serde_json::from_str(text).ok()? {
            Value::Array(calls) => calls,
            call => vec![call],
        };
        calls.iter().map(Self::read).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
    }

    fn read(wrapped: &Value) -> Option<Self> {
        let call = function(wrapped);
        let arguments = match call.get("arguments").or_else(|| call.get("parameters")) {
            Some(Value::String(encoded)) => serde_json::from_str(encoded).ok()?,
            None | Some(Value::Null) => json!({}),
            Some(arguments) => arguments.clone(),
        };
        let name = call["name"].as_str().filter(|name| !name.trim().is_empty())?;
        let id = wrapped["id"].as_str().map(str::to_owned);
        Some(Self { id, name: name.to_owned(), arguments })
    }
}

/// A tool or a call without OpenAI's wrapper.
pub(super) fn function(wrapped: &Value) -> &Value {
    wrapped.get("function").unwrap_or(wrapped)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The JSON schemas of the tools that the model may call, bare or in OpenAI's wrapper.
    pub tools: Vec<Value>,
    /// Variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// All the text that can reach a template.
    pub(super) fn texts(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let texts = self.messages.iter().flat_map(|message| {
            let optional = [&message.input, &message.remark, &message.reasoning];
            optional.into_iter().chain(&message.call_ids).flatten().chain([&message.content])
        });
        // JSON may spell a character as an escape.
        let escaped = self.messages.iter().filter(|message| message.content.contains("\\u"));
        let calls = escaped.filter_map(Message::calls).flatten();
        let fields = self.messages.iter().flat_map(|message| message.fields.values());
        let values = self.tools.iter().chain(self.variables.values()).chain(fields);
        (texts.map(Cow::from))
            .chain(calls.map(|call| format!("{}{}", call.name, call.arguments).into()))
            .chain(values.map(|value| value.to_string().into()))
    }
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}
