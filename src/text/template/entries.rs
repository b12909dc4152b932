//! A conversation's messages in the shape that a given template takes.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::json::python_json;
use super::support::{Definitions, Support};
use super::think::{self, CLOSE, OPEN, Thought};
use super::thinking;
use crate::text::conversation::function;
use crate::text::{Call, ChatRole, Conversation, Message};

const TOOLS_HEADING: &str = "You can call the tools below. To call one, answer with a JSON object \
                             that has its \"name\" and \"arguments\".";

/// A message as the template gets it.
#[derive(Default)]
pub struct Entry<'a> {
    pub role: ChatRole,
    pub text: Cow<'a, str>,
    /// Text after the content that is never cut: a call or the tools, if the template has no syntax.
    pub appendix: String,
    pub input: Option<&'a str>,
    pub thought: Option<Thought<'a>>,
    /// The calls that the template writes in its own form.
    pub calls: Vec<Call>,
    /// For a tool's result, the call that it answers.
    pub answers: Option<Call>,
    /// A result that the template takes in place of `text`.
    pub value: Option<Value>,
    pub fields: Option<&'a Map<String, Value>>,
    /// False if marks would change what is rendered.
    pub markable: bool,
}

impl<'a> Entry<'a> {
    fn new(role: ChatRole, text: Cow<'a, str>) -> Self {
        Self { role, text, markable: true, ..Self::default() }
    }

    /// Puts `appendix` after the text, and `gap` between the two.
    fn append(&mut self, gap: &str, appendix: &str) {
        self.appendix = [if self.text.is_empty() { "" } else { gap }, appendix].concat();
    }

    pub fn reasoning(&self) -> Option<&'a str> {
        self.thought.map(|thought| thought.text).filter(|text| !text.trim().is_empty())
    }
}

impl Support {
    /// `messages` are those of `conversation`, or the first of them.
    pub fn entries<'a>(
        &self,
        messages: &'a [Message],
        conversation: &Conversation,
    ) -> Result<Vec<Entry<'a>>> {
        let mut ids = Ids { keeps_any: self.any_id, ..Ids::default() };
        let entries = messages.iter().map(|message| self.entry(message, &mut ids));
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        if thinking::is_off(conversation) {
            entries.iter_mut().for_each(|entry| entry.thought = None);
        }
        let has_system =
            |entries: &[Entry]| entries.first().is_some_and(|it| it.role == ChatRole::System);
        let in_system = matches!(self.definitions, Definitions::Listed | Definitions::OnSystem);
        if in_system && !conversation.tools.is_empty() {
            if !has_system(&entries) {
                entries.insert(0, Entry::new(ChatRole::System, "".into()));
            }
            if self.definitions == Definitions::Listed {
                let tools = conversation.tools.iter().map(|tool| python_json(function(tool)));
                let lines = Vec::from_iter([TOOLS_HEADING.to_owned()].into_iter().chain(tools));
                entries[0].append("\n\n", &lines.join("\n"));
            }
        }
        if !self.system
            && has_system(&entries)
            && let Some(question) = entries.iter().rposition(|entry| entry.role == ChatRole::User)
        {
            let Entry { text, appendix, .. } = entries.remove(0);
            let question = &mut entries[question - 1].text;
            *question = format!("{text}{appendix}\n\n{question}").into();
        }
        Ok(entries)
    }

    fn entry<'a>(&self, message: &'a Message, ids: &mut Ids) -> Result<Entry<'a>> {
        let Message { role, content, fields, .. } = message;
        let (thought, text) = words(message)?;
        let mut entry = Entry { thought, fields: Some(fields), ..Entry::new(*role, text.into()) };
        match (role, message.input.as_deref().filter(|input| !input.is_empty())) {
            (ChatRole::FunctionCall, _) if self.calls.is_some() => {
                entry.calls = ids.assign(message.calls().context(
                    "a function call must be JSON with \"name\" and \"arguments\", or a list of those",
                )?);
                ensure!(
                    self.remarks || text.trim().is_empty(),
                    "an answer has both text and a tool call, and the model's own template would \
                     leave the text out; remove it, or name a template that keeps it, such as \
                     mistral or llama3"
                );
            }
            (ChatRole::FunctionCall, _) => {
                ids.assign(message.calls().unwrap_or_default());
                entry.append("\n", content);
            }
            (ChatRole::Observation, _) => {
                entry.answers = Some(ids.answered(message.call_ids.iter().flatten().next()));
                let value = message.is_json.then(|| serde_json::from_str(content)).transpose()?;
                entry.value = value.filter(|value| self.takes_result(value));
            }
            (_, Some(input)) if !self.input => entry.text = format!("{text}\n{input}").into(),
            (_, input) => entry.input = input,
        }
        Ok(entry)
    }
}

/// Whether `message` is an answer whose reasoning never ends, as where its writer was cut off.
pub fn leaves_thought_open(message: &Message) -> bool {
    let is_open =
        |(_, text): (_, &str)| text.trim_start().starts_with(OPEN) && !text.contains(CLOSE);
    message.role.is_answer() && words(message).is_ok_and(is_open)
}

/// Splits `message` into its reasoning and its text, without any call.
pub fn words(message: &Message) -> Result<(Option<Thought<'_>>, &str)> {
    let text = match message.role {
        ChatRole::Assistant => &message.content,
        ChatRole::FunctionCall => message.remark.as_deref().unwrap_or_default(),
        _ => return Ok((None, &message.content)),
    };
    let reasoning = message.reasoning.as_deref().map(think::without_tags);
    // A closing tag by itself is only text where the reasoning is known, or where no answer follows.
    let is_block = |(thought, rest): &(Thought, &str)| match reasoning {
        _ if thought.opening.contains(OPEN) => true,
        Some(reasoning) => reasoning.trim() == thought.text.trim(),
        None => message.role == ChatRole::FunctionCall || !rest.trim().is_empty(),
    };
    let (inline, rest) = Thought::split(text).filter(is_block).unzip();
    let Some(reasoning) = reasoning else { return Ok((inline, rest.unwrap_or(text))) };
    ensure!(
        inline.is_none_or(|it| ["", reasoning.trim()].contains(&it.text.trim())),
        "an answer has one reasoning in its own field and another in a <think> block; keep one"
    );
    Ok((Some(Thought::new(reasoning)), rest.unwrap_or(text)))
}

/// Ties results to their calls, and makes up the ids that the record lacks or the template refuses.
#[derive(Default)]
struct Ids {
    keeps_any: bool,
    count: usize,
    /// The calls that await a result, each after the record's id of it.
    open: Vec<(Option<String>, Call)>,
}

impl Ids {
    fn id(&mut self, own: Option<&String>) -> Option<String> {
        self.count += 1;
        let is_mistrals = |id: &str| id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric());
        let kept = own.filter(|id| self.keeps_any || is_mistrals(id)).cloned();
        kept.or_else(|| Some(format!("call{:05}", self.count % 100_000)))
    }

    fn assign(&mut self, mut calls: Vec<Call>) -> Vec<Call> {
        // A result without an id answers the latest calls, in their order.
        self.open.retain(|(own, _)| own.is_some());
        for (index, call) in calls.iter_mut().enumerate() {
            let own = call.id.take();
            call.id = self.id(own.as_ref());
            let name = call.name.clone();
            self.open
                .insert(index, (own, Call { id: call.id.clone(), name, arguments: Value::Null }));
        }
        calls
    }

    fn answered(&mut self, id: Option<&String>) -> Call {
        let named = self.open.iter().position(|(own, _)| id.is_some() && own.as_ref() == id);
        let next =
            || self.open.first().filter(|(own, _)| own.as_ref().and(id).is_none()).map(|_| 0);
        match named.or_else(next) {
            Some(index) => self.open.remove(index).1,
            None => Call { id: self.id(id), name: String::new(), arguments: Value::Null },
        }
    }
}
