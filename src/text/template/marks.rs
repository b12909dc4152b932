//! Marks that pass through a template with the text, and the layout that they reveal.
//!
//! A mark is a short code between two copies of an escape character that the conversation lacks.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result};

use crate::text::Conversation;
use crate::text::tokenizer::{AddedToken, Matcher, Place};

/// Rare ideographs: printable and without case, so that no filter escapes or changes them.
pub const ESCAPES: RangeInclusive<char> = '\u{2a000}'..='\u{2a6d6}';

const TEXT_START: char = '(';
const TEXT_END: char = ')';
const TRAINED: char = '!';
const APART: char = '|';
/// The token that is spelled next came from the data.
const LITERAL: char = '=';

/// Finds the tokens that only a template may write.
pub fn reserved(tokens: Vec<AddedToken>) -> Result<Matcher> {
    Matcher::new(tokens.into_iter().map(|token| AddedToken {
        // ChatGLM's `eop` is not in "people".
        single_word: token.content.chars().all(char::is_alphanumeric),
        ..token
    }))
}

/// A rendered conversation, free of marks.
#[derive(Default)]
pub struct Layout {
    pub text: String,
    /// Where the tokenizer is interrupted, in order.
    pub cuts: Vec<Cut>,
    /// Where the messages' texts came out, in order.
    pub texts: Vec<Text>,
    /// The messages that a named template trains, each with the byte at which that begins.
    pub trained: Vec<(usize, usize)>,
}

pub struct Cut {
    /// The spelling of `token`, or empty.
    pub bytes: Range<usize>,
    pub token: Option<u32>,
    /// The place of the text that follows.
    pub next: Place,
}

#[derive(Clone, Copy)]
pub struct Text {
    pub message: usize,
    /// `None` if the template dropped the beginning, as Qwen3's does with reasoning.
    pub start: Option<usize>,
    pub end: usize,
}

impl Layout {
    /// The template's tokens that begin within `bytes`.
    pub fn tokens_in(&self, bytes: Range<usize>) -> impl Iterator<Item = (Range<usize>, u32)> {
        let first = self.cuts.partition_point(|cut| cut.bytes.start < bytes.start);
        let cuts = self.cuts[first..].iter().take_while(move |cut| cut.bytes.start < bytes.end);
        cuts.filter_map(|cut| Some((cut.bytes.clone(), cut.token?)))
    }

    pub fn push_token(&mut self, id: u32, spelling: &str) -> Range<usize> {
        let bytes = self.text.len()..self.text.len() + spelling.len();
        self.text.push_str(spelling);
        self.cuts.push(Cut { bytes: bytes.clone(), token: Some(id), next: Place::AfterToken });
        bytes
    }

    fn cut_at(&mut self, at: usize, next: Place) {
        self.cuts.push(Cut { bytes: at..at, token: None, next });
    }
}

pub struct Marks<'a> {
    escape: char,
    reserved: &'a Matcher,
}

impl<'a> Marks<'a> {
    pub fn new(conversation: &Conversation, reserved: &'a Matcher) -> Result<Self> {
        let tools: Vec<_> = conversation.tools.iter().map(ToString::to_string).collect();
        let messages = conversation.messages.iter();
        let texts = messages.flat_map(|message| {
            let optional = [&message.input, &message.remark, &message.reasoning];
            optional.into_iter().flatten().chain([&message.content])
        });
        // Most texts have no character of four bytes, which is quick to see.
        let texts = texts.chain(&tools).filter(|text| text.as_bytes().contains(&0xf0));
        let used: HashSet<char> =
            texts.flat_map(|text| text.chars()).filter(|c| ESCAPES.contains(c)).collect();
        let escape = ESCAPES.rev().find(|escape| !used.contains(escape));
        let escape = escape.context("it uses every character from U+2A000 to U+2A6D6")?;
        Ok(Self { escape, reserved })
    }

    /// What a named template writes where a new call to the tokenizer begins.
    pub fn apart(&self) -> String {
        [self.escape, APART, self.escape].iter().collect()
    }

    /// What a named template writes where the trained part of `message` begins.
    pub fn trained(&self, message: usize) -> String {
        format!("{0}{TRAINED}{message}{0}", self.escape)
    }

    /// `text`, with the reserved tokens that it spells marked as text.
    pub fn literal<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let (mut marked, mut done) = (String::new(), 0);
        for (found, token) in self.reserved.find_in(text) {
            if token.span(text, found.clone(), 0).is_some() {
                marked.push_str(&text[done..found.start]);
                marked.extend([self.escape, LITERAL, self.escape]);
                done = found.start;
            }
        }
        if marked.is_empty() { text.into() } else { (marked + &text[done..]).into() }
    }

    /// `literal`, marked as the text of `message`. The marks go inside any white space at the ends,
    /// so that a template can still trim it.
    pub fn text(&self, message: usize, text: &str) -> String {
        let core = text.trim();
        if core.is_empty() {
            return text.to_owned();
        }
        let (before, after) = (text.len() - text.trim_start().len(), text.trim_end().len());
        let (before, core, after) = (&text[..before], self.literal(core), &text[after..]);
        let escape = self.escape;
        format!(
            "{before}{escape}{TEXT_START}{message}{escape}{core}{escape}{TEXT_END}{message}{escape}{after}"
        )
    }

    pub fn parse(&self, rendered: &str) -> Layout {
        let mut layout =
            Layout { text: String::with_capacity(rendered.len()), ..Layout::default() };
        let mut parts = rendered.split(self.escape);
        let (mut open, mut literal) = (None, false);
        while let Some(part) = parts.next() {
            self.copy(part, literal, &mut layout);
            let mut code = parts.next().unwrap_or_default().chars();
            let (kind, at) = (code.next(), layout.text.len());
            literal = kind == Some(LITERAL);
            match (kind, code.as_str().parse::<usize>()) {
                (Some(TEXT_START), Ok(message)) => open = Some((message, at)),
                (Some(TEXT_END), Ok(message)) => {
                    let start = open.take().filter(|open| open.0 == message).map(|open| open.1);
                    layout.texts.push(Text { message, start, end: at });
                }
                (Some(TRAINED), Ok(message)) => layout.trained.push((message, at)),
                (Some(APART), _) => layout.cut_at(at, Place::Start),
                _ => {}
            }
        }
        layout
    }

    /// Copies the text between two marks and notes its tokens, but for a `literal` one at its start.
    fn copy(&self, part: &str, literal: bool, layout: &mut Layout) {
        let mut done = 0;
        for (found, token) in self.reserved.find_in(part) {
            if literal && found.start == 0 {
                // The tokenizer itself would match one that is not special, unless it is split.
                if !token.special {
                    layout.cut_at(layout.text.len() + part.ceil_char_boundary(1), Place::Within);
                }
            } else if let Some(span) = token.span(part, found, done) {
                layout.text.push_str(&part[done..span.start]);
                layout.push_token(token.id, &part[span.clone()]);
                done = span.end;
            }
        }
        layout.text.push_str(&part[done..]);
    }
}
