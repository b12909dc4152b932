//! Finds the fields of a record that the template ignores.

use super::entries::words;
use super::thinking::{self, SWITCH};
use super::{OWN, Template};
use crate::text::Conversation;

/// What comes before the name of a field where Jinja reads it.
const SUBSCRIPTS: [&str; 5] = [".", "['", "[\"", "get('", "get(\""];

impl Template {
    pub fn unread(&self, conversation: &Conversation) -> Vec<String> {
        let phrase = |what: &str, name: &str| {
            format!("the {what} {:?} has no effect", String::from_iter(name.chars().take(60)))
        };
        let fields = conversation.messages.iter().flat_map(|message| message.fields.keys());
        // A speaker's name is harmless where a template has no place for it.
        let fields = fields.filter(|name| *name != "name" && !self.reads(name, &SUBSCRIPTS));
        let variables = conversation.variables.keys();
        let variables = variables.filter(|name| *name != SWITCH && !self.reads(name, &[""]));
        let mut phrases = Vec::from_iter(fields.map(|name| phrase("message field", name)));
        phrases.extend(variables.map(|name| phrase("template variable", name)));

        let mut thoughts = conversation.messages.iter().filter_map(|it| words(it).ok()?.0);
        if thoughts.any(|thought| !thought.text.trim().is_empty())
            && thinking::is_off(&self.defaults.apply(conversation))
        {
            phrases.push("`enable_thinking` is false, so the reasoning is left out".into());
        }
        phrases
    }

    /// Whether the source has the word `name` after one of `starts`.
    fn reads(&self, name: &str, starts: &[&str]) -> bool {
        let in_word = |character: char| character.is_alphanumeric() || character == '_';
        let is_read = |(at, _): (usize, &str)| {
            let (before, after) = (&self.exported[..at], &self.exported[at + name.len()..]);
            starts.iter().any(|start| before.ends_with(start))
                && !before.ends_with(in_word)
                && !after.starts_with(in_word)
        };
        self.name == OWN && self.exported.match_indices(name).any(is_read)
    }
}
