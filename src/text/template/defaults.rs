//! What a run adds to every conversation. The template adds it, here and in other programs alike.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::text::{Conversation, Message, Role};

/// Starts the line that [`Defaults::exported`] puts before a template.
const MARK: &str = "{# What training added to each conversation. #}";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Defaults {
    /// For conversations that do not open with a system message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// Goes before the first question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_prefix: Option<String>,
}

impl Defaults {
    /// These where they are given, else the `earlier`. Empty text takes an earlier one away.
    pub(super) fn over(self, earlier: Self) -> Self {
        let pick = |own: Option<String>, earlier| own.or(earlier).filter(|text| !text.is_empty());
        Self {
            system: pick(self.system, earlier.system),
            source_prefix: pick(self.source_prefix, earlier.source_prefix),
        }
    }

    pub(super) fn apply<'a>(&self, conversation: &'a Conversation) -> Cow<'a, Conversation> {
        let first = |role| conversation.messages.iter().position(|message| message.role == role);
        let mut completed = Cow::Borrowed(conversation);
        if let (Some(prefix), Some(question)) = (&self.source_prefix, first(Role::User)) {
            completed.to_mut().messages[question].content.insert_str(0, prefix);
        }
        if let Some(system) = self.system.as_ref().filter(|_| first(Role::System) != Some(0)) {
            completed.to_mut().messages.insert(0, Message::new(Role::System, system));
        }
        completed
    }

    /// `source`, after a line of Jinja that does what `apply` does.
    pub(super) fn exported(&self, source: &str) -> String {
        let prefix = self.source_prefix.iter().map(|text| {
            "{% set prefixed = namespace(messages=[], text=TEXT) %}\
             {% for message in messages %}\
             {% if prefixed.text and message.role == 'user' %}\
             {% set prefixed.messages = prefixed.messages \
             + [{'role': 'user', 'content': prefixed.text + message.content}] %}\
             {% set prefixed.text = '' %}\
             {% else %}{% set prefixed.messages = prefixed.messages + [message] %}{% endif %}\
             {% endfor %}{% set messages = prefixed.messages %}"
                .replace("TEXT", &json!(text).to_string())
        });
        let system = self.system.iter().map(|text| {
            "{% if not messages or messages[0].role != 'system' %}\
             {% set messages = [{'role': 'system', 'content': TEXT}] + messages %}{% endif %}"
                .replace("TEXT", &json!(text).to_string())
        });
        match prefix.chain(system).collect::<String>() {
            line if line.is_empty() => source.to_owned(),
            line => format!("{MARK}{line}\n{source}"),
        }
    }
}

/// The source that [`Defaults::exported`] was given.
pub(super) fn without_defaults(exported: String) -> String {
    match exported.strip_prefix(MARK).and_then(|rest| rest.split_once('\n')) {
        Some((_, source)) => source.to_owned(),
        None => exported,
    }
}
