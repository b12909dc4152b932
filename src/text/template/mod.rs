//! Conversations to tokens.
//!
//! Every template is Jinja, the named ones included. A conversation is rendered with marks around
//! its texts (`marks`), the marks say which bytes are whose (`spans`), and the tokens take the part
//! of the bytes that they cover. So no answer is ever searched for.

mod choice;
mod defaults;
mod jinja;
mod marks;
mod messages;
mod named;
mod probe;
mod spans;

use std::sync::Arc;

use anyhow::{Context, Result};

use super::tokenizer::{AddedToken, Matcher, Place, Tokens};
use super::{Conversation, Encoded, Tokenizer};
pub use defaults::Defaults;
use jinja::Jinja;
use marks::{Layout, Marks};
use messages::{Entry, Support};
use named::Named;
use spans::Answers;

/// The name of the Jinja template that comes with the model.
const OWN: &str = "model";

pub struct Template {
    tokenizer: Arc<Tokenizer>,
    name: &'static str,
    /// Why it was taken.
    reason: &'static str,
    defaults: Defaults,
    notes: Vec<String>,
    jinja: Jinja,
    /// The source that transformers is given, less the defaults.
    exported: String,
    /// The tokens that only the template may write.
    reserved: Matcher,
    support: Support,
    answers: Answers,
}

impl Template {
    fn build(
        name: &str,
        reason: &'static str,
        own: Option<String>,
        tokenizer: Arc<Tokenizer>,
    ) -> Result<Self> {
        let folder = tokenizer.folder().display().to_string();
        let template = if name == OWN {
            let source =
                own.with_context(|| format!("{folder} has no chat template of its own"))?;
            Self::own(source, tokenizer).with_context(|| {
                format!(
                    "the chat template in {folder} is unusable; set template_name to replace it"
                )
            })?
        } else {
            Self::named(named::find(name)?, tokenizer)?
        };
        Ok(Self { reason, ..template })
    }

    fn own(source: String, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let special = tokenizer.added_tokens().iter().filter(|token| token.special).cloned();
        let mut template = Self::new(OWN, &source, special.collect(), tokenizer)?;
        template.support.reasoning = source.contains("reasoning_content");
        template.learn_own_frame()?;
        template.learn_tools_and_stops()?;
        template.learn_system();
        Ok(template)
    }

    fn named(named: &Named, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        // The authors' builders splice ids in, so no token of theirs swallows white space.
        let special = tokenizer.added_tokens().iter().filter(|token| token.special);
        let mut reserved: Vec<_> =
            special.map(|token| AddedToken::new(token.id, &token.content, true)).collect();
        for token in named.tokens(&tokenizer)? {
            if reserved.iter().all(|known| known.id != token.id) {
                reserved.push(token);
            }
        }
        let (source, exported) = (named.source(&tokenizer), named.exported(&tokenizer));
        let mut template = Self::new(named.name, &source, reserved, tokenizer)?;
        template.exported = exported;
        template.support.input = source.contains("message.input");
        template.support.reasoning = named.thinks();
        template.notes.extend(named.note.map(str::to_owned));
        template.answers.label = named.labels_stops_as_eos.then(|| template.tokenizer.eos());
        template.learn_tools_and_stops()?;
        Ok(template)
    }

    fn new(
        name: &'static str,
        source: &str,
        reserved: Vec<AddedToken>,
        tokenizer: Arc<Tokenizer>,
    ) -> Result<Self> {
        Ok(Self {
            name,
            reason: "",
            defaults: Defaults::default(),
            notes: Vec::new(),
            jinja: Jinja::new(source, &tokenizer)?,
            exported: source.to_owned(),
            reserved: marks::reserved(reserved)?,
            support: Support::default(),
            answers: Answers::new(&tokenizer),
            tokenizer,
        })
    }

    /// One of the named templates, or `model` for the model's own.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Its name, and why it was taken.
    pub fn describe(&self) -> String {
        let name = if self.name == OWN { "the model's own" } else { self.name };
        format!("{name}, {}", self.reason)
    }

    /// Sentences for the plan, on where other tools differ.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Changes whenever the template or its tokenizer does.
    pub fn fingerprint(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.tokenizer.fingerprint().as_bytes());
        let Self { name, defaults, answers, exported, .. } = self;
        hasher.update(format!("{name} {defaults:?} {answers:?} {exported}").as_bytes());
        hasher.finalize()
    }

    /// The tokens at which generation ends. The first is the one that a last answer is taught.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.answers.stops
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// A conversation for training. To drop turns, drop their messages and encode again: frames
    /// number the rounds and fold the system message into the first one.
    pub fn encode(&self, conversation: &Conversation) -> Result<Encoded> {
        let conversation = &*self.defaults.apply(conversation);
        let mut entries = self.support.entries(conversation)?;
        let mut layout = self.marked_layout(&mut entries, conversation)?;
        let spans = self.answers.spans(&mut layout, &entries)?;
        Ok(spans::label(self.tokenize(&layout)?, &spans))
    }

    /// The tokens after which the model writes the next answer of `conversation`.
    pub fn encode_prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let conversation = &*self.defaults.apply(conversation);
        let entries = self.support.entries(conversation)?;
        Ok(self.tokenize(&self.layout(&entries, conversation, true, |_| false)?)?.ids)
    }

    /// The conversation with every message marked whose marks leave the rendered text as it is.
    fn marked_layout(&self, entries: &mut [Entry], conversation: &Conversation) -> Result<Layout> {
        let text = self.layout(entries, conversation, false, |_| false)?.text;
        let unchanged = |layout: &Layout| layout.text == text;
        if let Some(layout) =
            self.layout(entries, conversation, false, |_| true).ok().filter(unchanged)
        {
            return Ok(layout);
        }
        // Rare: the template looks at how some message starts or ends.
        for index in 0..entries.len() {
            let alone = self.layout(entries, conversation, false, |other| other == index);
            entries[index].markable &= alone.as_ref().is_ok_and(unchanged);
        }
        self.layout(entries, conversation, false, |_| true)
    }

    fn layout(
        &self,
        entries: &[Entry],
        conversation: &Conversation,
        prompt: bool,
        marked: impl Fn(usize) -> bool,
    ) -> Result<Layout> {
        let marks = Marks::new(conversation, &self.reserved)?;
        let context = self.support.context(entries, conversation, &marks, prompt, marked);
        Ok(marks.parse(&self.jinja.render(context)?))
    }

    fn tokenize(&self, layout: &Layout) -> Result<Tokens> {
        let mut tokens = Tokens::expecting(&layout.text);
        let (mut start, mut place) = (0, Place::Start);
        for cut in &layout.cuts {
            self.tokenizer.append(
                &layout.text[start..cut.bytes.start],
                start,
                place,
                &mut tokens,
            )?;
            if let Some(id) = cut.token {
                tokens.push(id, cut.bytes.end);
            }
            (start, place) = (cut.bytes.end, cut.next);
        }
        self.tokenizer.append(&layout.text[start..], start, place, &mut tokens)?;
        Ok(tokens)
    }
}
