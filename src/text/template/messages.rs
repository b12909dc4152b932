//! A conversation in the shape that a given template takes.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use minijinja::{Value, context};
use serde_json::{Value as Json, json};

use super::jinja::{from_json, python_json};
use super::marks::Marks;
use crate::text::{Conversation, Message, Role};

const TOOLS_HEADING: &str = "You can call the tools below. To call one, answer with a JSON object \
                             that has its \"name\" and \"arguments\".";

/// What a template has a form of its own for. All else reaches it as plain messages.
#[derive(Clone, Copy)]
pub struct Support {
    pub system: bool,
    pub definitions: bool,
    pub calls: bool,
    /// Text beside a call.
    pub remarks: bool,
    /// A `<think>` block that opens an answer.
    pub reasoning: bool,
    /// The role under which it takes a tool's result.
    pub result_role: &'static str,
    /// Alpaca's `input`.
    pub input: bool,
}

impl Default for Support {
    fn default() -> Self {
        Self {
            system: true,
            definitions: false,
            calls: false,
            remarks: true,
            reasoning: false,
            result_role: "user",
            input: false,
        }
    }
}

/// A message as the template gets it.
pub struct Entry<'a> {
    pub role: Role,
    text: Cow<'a, str>,
    input: Option<&'a str>,
    /// The names and arguments of the functions that it calls.
    calls: Vec<(String, Json)>,
    /// False if it has no text to put marks around, or if marks would change what is rendered.
    pub markable: bool,
}

impl<'a> Entry<'a> {
    fn new(role: Role, text: Cow<'a, str>) -> Self {
        Self { role, markable: !text.trim().is_empty(), text, input: None, calls: Vec::new() }
    }

    /// Whether the template writes its text, from the calls' names and arguments.
    pub fn is_structured(&self) -> bool {
        !self.calls.is_empty()
    }
}

impl Support {
    pub fn entries<'a>(&self, conversation: &'a Conversation) -> Result<Vec<Entry<'a>>> {
        let entries = conversation.messages.iter().map(|message| self.entry(message));
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        if !self.definitions && !conversation.tools.is_empty() {
            let mut text = TOOLS_HEADING.to_owned();
            for tool in &conversation.tools {
                text = text + "\n" + &python_json(&from_json(function(tool), &|text| text.into()));
            }
            if entries.first().is_some_and(|first| first.role == Role::System) {
                text = format!("{}\n\n{text}", entries.remove(0).text);
            }
            entries.insert(0, Entry::new(Role::System, text.into()));
        }
        if !self.system
            && entries.first().is_some_and(|first| first.role == Role::System)
            && let Some(question) = entries.iter().rposition(|entry| entry.role == Role::User)
        {
            let text = format!("{}\n\n{}", entries[0].text, entries[question].text);
            entries[question] = Entry::new(Role::User, text.into());
            entries.remove(0);
        }
        Ok(entries)
    }

    fn entry<'a>(&self, message: &'a Message) -> Result<Entry<'a>> {
        let Message { role, content, input, remark, reasoning } = message;
        let mut entry = match input.as_deref().filter(|input| !input.is_empty()) {
            _ if *role == Role::FunctionCall && self.calls => {
                let calls = calls(content).context(
                    "a function call must be JSON with \"name\" and \"arguments\", or a list of those",
                )?;
                let remark = remark.as_deref().unwrap_or_default();
                ensure!(
                    self.remarks || remark.trim().is_empty(),
                    "an answer has both text and a tool call, and the model's own template would \
                     leave the text out; remove it, or set template_name to one that keeps it, such \
                     as mistral or llama3"
                );
                Entry { calls, markable: true, ..Entry::new(*role, remark.into()) }
            }
            _ if let Some(remark) = remark => {
                Entry::new(*role, format!("{remark}\n{content}").into())
            }
            Some(input) if !self.input => Entry::new(*role, format!("{content}\n{input}").into()),
            input => Entry { input, ..Entry::new(*role, content.into()) },
        };
        if let Some(reasoning) = reasoning.as_ref().filter(|_| self.reasoning) {
            let reasoning = reasoning.trim_matches('\n');
            entry.text = format!("<think>\n{reasoning}\n</think>\n\n{}", entry.text).into();
        }
        Ok(entry)
    }

    /// The template's variables. The entries that `marked` picks get marks around their text.
    pub fn context(
        &self,
        entries: &[Entry],
        conversation: &Conversation,
        marks: &Marks,
        prompt: bool,
        marked: impl Fn(usize) -> bool,
    ) -> Value {
        let literal = |text: &str| Value::from(marks.literal(text));
        let (mut calls_made, mut calls_answered) = (0, 0);
        let messages = entries.iter().enumerate().map(|(index, entry)| {
            let text = |text: &str| match entry.markable && marked(index) {
                true => Value::from(marks.text(index, text)),
                false => literal(text),
            };
            let role = match entry.role {
                Role::System => "system",
                Role::User => "user",
                Role::Assistant | Role::FunctionCall => "assistant",
                Role::Observation => self.result_role,
            };
            let mut fields = vec![("role", role.into()), ("content", text(&entry.text))];
            fields.extend(entry.input.map(|input| ("input", text(input))));
            if entry.role.is_answer() {
                fields.push(("trained", marks.trained(index).into()));
            }
            if entry.role == Role::Observation {
                fields.push(("tool_call_id", call_id(&mut calls_answered)));
            }
            if entry.is_structured() {
                calls_answered = calls_made;
                let calls = entry.calls.iter().map(|(name, arguments)| {
                    let function =
                        context! { name => text(name), arguments => from_json(arguments, &literal) };
                    let id = call_id(&mut calls_made);
                    Value::from_pairs([("id", id), ("type", "function".into()), ("function", function)])
                });
                fields.push(("tool_calls", calls.collect()));
            }
            Value::from_pairs(fields)
        });
        let messages: Value = messages.collect();
        let tools = (self.definitions && !conversation.tools.is_empty()).then(|| {
            let wrapped = |tool| json!({ "type": "function", "function": function(tool) });
            let tools = conversation.tools.iter().map(|tool| from_json(&wrapped(tool), &literal));
            tools.collect::<Value>()
        });
        let apart = Value::from(marks.apart());
        context! {
            messages,
            tools,
            documents => (),
            add_generation_prompt => prompt,
            anew => apart.clone(),
            apart,
        }
    }
}

/// Nine letters and digits, as Mistral's template demands.
fn call_id(count: &mut usize) -> Value {
    *count += 1;
    format!("call{:05}", *count % 100_000).into()
}

/// A tool or a call without OpenAI's wrapper.
fn function(wrapped: &Json) -> &Json {
    wrapped.get("function").unwrap_or(wrapped)
}

fn calls(content: &str) -> Option<Vec<(String, Json)>> {
    let calls = match serde_json::from_str(content).ok()? {
        Json::Array(calls) => calls,
        call => vec![call],
    };
    let parse = |call: &Json| {
        let call = function(call);
        let arguments = match call.get("arguments").or_else(|| call.get("parameters")) {
            Some(Json::String(encoded)) => serde_json::from_str(encoded).ok()?,
            None | Some(Json::Null) => json!({}),
            Some(arguments) => arguments.clone(),
        };
        let name = call["name"].as_str().filter(|name| !name.trim().is_empty())?;
        Some((name.to_owned(), arguments))
    };
    calls.iter().map(parse).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
