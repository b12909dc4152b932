//! A record's messages, and the merging of neighbours that make up one answer.

use serde_json::Value;

use crate::text::{ChatRole, Message};

/// A message, and whether it carries a loss if it is an answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    pub message: Message,
    pub has_loss: bool,
    /// The same for the words before a call, which may have been a message of their own.
    pub text_has_loss: bool,
    /// Whether it is an earlier answer inside the record's `prompt`.
    pub in_prompt: bool,
    /// The definitions that the record keeps in this message.
    pub tools: Vec<Value>,
}

impl From<Message> for Turn {
    fn from(message: Message) -> Self {
        Self { message, has_loss: true, text_has_loss: true, in_prompt: false, tools: Vec::new() }
    }
}

impl Turn {
    pub fn new(role: ChatRole, content: String) -> Self {
        Message::new(role, content).into()
    }

    pub fn is_blank(&self) -> bool {
        self.message.content.trim().is_empty()
    }

    /// An empty answer would only teach the model to stop at once.
    pub fn is_wanted(&self) -> bool {
        self.message.role.is_answer() && (self.has_loss || self.text_has_loss) && !self.is_blank()
    }

    pub fn is_trained(&self) -> bool {
        self.is_wanted() && !self.in_prompt
    }

    pub fn set_loss(&mut self, has_loss: bool) {
        (self.has_loss, self.text_has_loss) = (has_loss, has_loss);
    }

    /// Whether `next` continues the same answer. Text after a call does not.
    fn continues_with(&self, next: &Self) -> bool {
        self.in_prompt == next.in_prompt
            && match (self.message.role, next.message.role) {
                (ChatRole::Assistant | ChatRole::FunctionCall, ChatRole::FunctionCall) => true,
                (ChatRole::Assistant, ChatRole::Assistant) => {
                    self.message.fields == next.message.fields
                        && (self.has_loss == next.has_loss || self.is_blank())
                }
                _ => false,
            }
    }

    fn merge(&mut self, next: Self) {
        let Self { mut message, mut has_loss, text_has_loss, mut tools, .. } = next;
        let own = &mut self.message;
        let words = match own.role {
            ChatRole::Assistant => Some(own.content.clone()).filter(|text| !text.trim().is_empty()),
            _ => own.remark.take(),
        };
        self.text_has_loss = match (&words, &message.remark) {
            (Some(_), None) => self.text_has_loss,
            (Some(_), Some(_)) => self.text_has_loss && text_has_loss,
            (None, _) => text_has_loss,
        };
        if own.role == ChatRole::FunctionCall {
            has_loss &= self.has_loss;
            if let Some(calls) = own.calls().zip(message.calls()) {
                let both = Message::calling([calls.0, calls.1].concat());
                (message.content, message.call_ids) = (both.content, both.call_ids);
            } else {
                message.content = format!("{}\n{}", own.content, message.content);
            }
        }
        match message.role {
            ChatRole::Assistant => {
                message.content = lines(words, Some(message.content)).unwrap_or_default()
            }
            _ => message.remark = lines(words, message.remark),
        }
        message.reasoning = lines(own.reasoning.take(), message.reasoning);
        message.fields.append(&mut own.fields);
        self.tools.append(&mut tools);
        (self.message, self.has_loss) = (message, has_loss);
    }
}

/// Both texts, with a line break between them unless they bring white space of their own.
pub fn lines(first: Option<String>, second: Option<String>) -> Option<String> {
    let Some(first) = first else { return second };
    let second = second.unwrap_or_default();
    let is_spaced = first.ends_with(char::is_whitespace) || second.starts_with(char::is_whitespace);
    let gap = if is_spaced || first.is_empty() || second.is_empty() { "" } else { "\n" };
    Some([&first, gap, &second].concat())
}

/// Merges the parts of each answer into one turn. Otherwise each would teach a stop token.
pub fn joined(turns: Vec<Turn>) -> Vec<Turn> {
    let mut joined: Vec<Turn> = Vec::with_capacity(turns.len());
    for turn in turns {
        match joined.last_mut() {
            Some(last) if last.continues_with(&turn) => last.merge(turn),
            _ => joined.push(turn),
        }
    }
    joined
}
