//! The variables that a template is rendered with.

use minijinja::{Value, context};
use serde_json::{Map, Value as Json, json};

use super::entries::Entry;
use super::json::{from_json, python_json};
use super::layout::TextKind;
use super::marks::Marks;
use super::support::{Definitions, Reasoning, Support};
use crate::text::conversation::function;
use crate::text::{Call, ChatRole, Conversation};

pub struct JinjaInput<'a> {
    pub support: &'a Support,
    pub conversation: &'a Conversation,
    pub marks: &'a Marks<'a>,
    pub prompt: bool,
}

impl JinjaInput<'_> {
    /// The entries that `marked` picks get marks around their texts.
    pub fn variables(&self, entries: &[Entry], marked: impl Fn(usize) -> bool) -> Value {
        let messages = entries.iter().enumerate().map(|(index, entry)| {
            let text = |part, text: &str| match entry.markable && marked(index) {
                true => self.marks.text(index, part, text),
                false => self.marks.literal(text).into_owned(),
            };
            let is_history = self.prompt || index + 1 < entries.len();
            self.message(index, entry, is_history, &text)
        });
        let in_system =
            matches!(self.support.definitions, Definitions::Listed | Definitions::OnSystem);
        let apart = Value::from(self.marks.apart());
        let own = [
            ("messages", messages.collect()),
            ("tools", if in_system { Value::from(()) } else { self.tools().into() }),
            ("add_generation_prompt", self.prompt.into()),
            ("anew", apart.clone()),
            ("apart", apart),
        ];
        let stated = self.fields(&self.conversation.variables);
        Value::from_pairs([("documents", Value::from(()))].into_iter().chain(stated).chain(own))
    }

    fn message(
        &self,
        index: usize,
        entry: &Entry,
        is_history: bool,
        text: &impl Fn(TextKind, &str) -> String,
    ) -> Value {
        let role = match entry.role {
            ChatRole::System => "system",
            ChatRole::User => "user",
            ChatRole::Assistant | ChatRole::FunctionCall => "assistant",
            ChatRole::Observation => self.support.result_role,
        };
        let string_of = |string: &str| Value::from(text(TextKind::Json, string));
        let mut content = String::new();
        let mut rest = Vec::new();
        match (entry.thought, self.support.reasoning) {
            (Some(thought), Reasoning::Field(name)) => {
                rest.push((name, text(TextKind::Reasoning, thought.text).into()));
            }
            (Some(thought), form)
                if form == Reasoning::Inline
                    || form == Reasoning::Stripped && is_history && thought.is_inline =>
            {
                let reasoning = text(TextKind::Reasoning, thought.text.trim_matches('\n'));
                content = [thought.opening, &reasoning, thought.closing].concat();
            }
            _ => {}
        }
        let part = entry.reasoning().filter(|_| self.support.reasoning == Reasoning::Part);
        let content = match &entry.value {
            Some(value) => from_json(value, &|key| self.literal(key), &string_of),
            None => {
                content += &text(TextKind::Content, &entry.text);
                match entry.role.is_answer() {
                    true => content += &text(TextKind::Json, &entry.appendix),
                    false => content += &self.marks.literal(&entry.appendix),
                }
                let is_null = self.support.calls.is_some_and(|form| form.null_content);
                let typed = |kind: &str, text: String| {
                    Value::from_pairs([("type", kind.to_owned()), (kind, text)])
                };
                match part {
                    Some(part) => vec![
                        typed("thinking", text(TextKind::Reasoning, part)),
                        typed("text", content),
                    ]
                    .into(),
                    None if is_null && content.is_empty() && !entry.calls.is_empty() => ().into(),
                    None => content.into(),
                }
            }
        };
        rest.extend(entry.input.map(|input| ("input", text(TextKind::Content, input).into())));
        if entry.role.is_answer() {
            rest.push(("trained", self.marks.trained(index).into()));
        }
        if !entry.calls.is_empty() {
            let calls = entry.calls.iter().map(|call| self.call(call, &string_of));
            rest.push(("tool_calls", calls.collect()));
        }
        if let Some(call) = &entry.answers {
            rest.extend(call.id.iter().map(|id| ("tool_call_id", self.literal(id))));
            let is_named = entry.fields.is_some_and(|fields| fields.contains_key("name"));
            if self.support.result_name && !is_named {
                rest.push(("name", self.literal(&call.name)));
            }
        }
        if index == 0 && self.support.definitions == Definitions::OnSystem {
            rest.extend(self.tools().map(|tools| ("tools", tools)));
        }
        let others = entry.fields.into_iter().flat_map(|fields| self.fields(fields));
        Value::from_pairs(
            [("role", role.into()), ("content", content)].into_iter().chain(others).chain(rest),
        )
    }

    fn call(&self, call: &Call, string_of: &impl Fn(&str) -> Value) -> Value {
        let name = string_of(&call.name);
        let arguments = match self.support.calls.is_some_and(|form| form.encoded) {
            true => string_of(&python_json(&call.arguments)),
            false => from_json(&call.arguments, &|key| self.literal(key), string_of),
        };
        let id = self.literal(call.id.as_deref().unwrap_or_default());
        let function = context! { name, arguments };
        Value::from_pairs([("id", id), ("type", "function".into()), ("function", function)])
    }

    fn tools(&self) -> Option<Value> {
        let shaped = |tool: &Json| match self.support.definitions {
            Definitions::Bare => self.value(function(tool)),
            Definitions::AsGiven => self.value(tool),
            _ if tool.get("function").and(tool.get("type")).is_some() => self.value(tool),
            _ => self.value(&json!({ "type": "function", "function": function(tool) })),
        };
        let tools = &self.conversation.tools;
        (!tools.is_empty()).then(|| tools.iter().map(shaped).collect())
    }

    fn fields<'f>(&self, fields: &'f Map<String, Json>) -> impl Iterator<Item = (&'f str, Value)> {
        fields.iter().map(|(name, value)| (name.as_str(), self.value(value)))
    }

    fn value(&self, json: &Json) -> Value {
        from_json(json, &|key| self.literal(key), &|text| self.literal(text))
    }

    fn literal(&self, text: &str) -> Value {
        self.marks.literal(text).into()
    }
}
