//! Which bytes of a rendered conversation play which part, and so which tokens do.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::marks::{Layout, Text};
use super::messages::Entry;
use crate::text::tokenizer::Tokens;
use crate::text::{Encoded, Kind, Role, Tokenizer};

/// The bytes from the end of the span before up to `end`.
pub struct Span {
    end: usize,
    kind: Kind,
    turn: usize,
}

/// How a template opens and closes its answers.
#[derive(Debug)]
pub struct Answers {
    /// The frame that a model's own template ends with before an answer. A named one has none: it
    /// marks the place itself.
    pub header: Option<String>,
    /// What a generation prompt has after the header and not every answer does, such as `<think>`.
    pub prefilled: String,
    pub stops: Vec<u32>,
    /// The token, with its spelling, that ends a last answer which the template leaves open.
    pub closing: (u32, String),
    /// The label of every stop token, if it is not the token itself.
    pub label: Option<u32>,
}

/// Where a message came out: from the first of its texts to the last.
#[derive(Clone, Copy, Default)]
struct Found {
    text: Option<Text>,
    trained: Option<usize>,
}

impl Found {
    fn first_mark(self) -> Option<usize> {
        self.trained.or(self.text.map(|text| text.start.unwrap_or(text.end)))
    }
}

impl Answers {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let closing = (tokenizer.eos(), tokenizer.spelling(tokenizer.eos()));
        Self {
            header: None,
            prefilled: String::new(),
            stops: tokenizer.generation_stops().collect(),
            closing,
            label: None,
        }
    }

    /// Spans that cover `layout`, whose last answer is closed if the template left it open.
    pub fn spans(&self, layout: &mut Layout, entries: &[Entry]) -> Result<Vec<Span>> {
        let found = locate(layout, entries.len());
        // A system message can be moved, so only the others bound an answer.
        let mut limits = vec![layout.text.len(); entries.len() + 1];
        for (index, entry) in entries.iter().enumerate().rev() {
            let mark = found[index].first_mark().filter(|_| entry.role != Role::System);
            limits[index] = mark.unwrap_or(usize::MAX).min(limits[index + 1]);
        }

        let mut parts = Vec::new();
        let (mut cursor, mut answer_ends) = (0, Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            let text = found[index].text;
            let text_end = text.map_or(cursor, |text| text.end.max(cursor));
            if !entry.role.is_answer() {
                cursor = if entry.role == Role::System { cursor } else { text_end };
                continue;
            }
            ensure!(
                text.is_some() || !entry.markable,
                "the template leaves out answer {}",
                answer_ends.len() + 1
            );
            let before = cursor..limits[index].max(cursor);
            let Some(start) = self.start(layout, before, found[index], entry) else {
                // ChatGLM-6B reads earlier answers both ways, so they are part of the prompt.
                parts.extend(text.and_then(|text| Some((text.start?..text.end, Kind::Prompt))));
                cursor = text_end;
                answer_ends.push(cursor);
                continue;
            };
            let after = text_end.max(start)..limits[index + 1];
            let stop = self.stop(layout, after.clone(), index + 1 == entries.len());
            let end = stop.as_ref().map_or(after.start, |(bytes, _)| bytes.start);
            let body = match text.filter(|_| !entry.is_structured()) {
                Some(text) => text.start.unwrap_or(start).max(start)..after.start,
                None if layout.text[start..end].trim().is_empty() => end..end,
                None => start..end,
            };
            parts.push((start..body.start, Kind::AnswerFrame));
            parts.extend([(body.clone(), Kind::Answer), (body.end..end, Kind::AnswerFrame)]);
            cursor = end;
            if let Some((bytes, id)) = stop {
                cursor = bytes.end;
                parts.push((bytes, Kind::Stop { label: self.label.unwrap_or(id) }));
            }
            answer_ends.push(cursor);
        }
        let is_lost = |&(entry, found): &(&Entry, &Found)| entry.markable && found.text.is_none();
        if let Some((entry, _)) = entries.iter().zip(&found).find(is_lost) {
            bail!(
                "the template leaves out {}; remove or move it, or set another template_name",
                match entry.role {
                    Role::System => "a system message",
                    Role::Observation => "a tool's result",
                    _ => "a user's message",
                }
            );
        }
        for text in &layout.texts {
            let kind = match entries.get(text.message).map(|entry| entry.role) {
                Some(Role::System) => Kind::System,
                Some(Role::User | Role::Observation) => Kind::Prompt,
                _ => continue,
            };
            parts.extend(text.start.map(|start| (start..text.end, kind)));
        }
        Ok(cover(parts, &answer_ends))
    }

    /// Where the model takes over, given the bytes between the message before and the answer's text.
    fn start(
        &self,
        layout: &Layout,
        before: Range<usize>,
        found: Found,
        entry: &Entry,
    ) -> Option<usize> {
        let Some(header) = &self.header else { return found.trained };
        let after_header = layout.text[before.clone()].find(header).filter(|_| !header.is_empty());
        let text_start = found.text.and_then(|text| text.start).filter(|_| !entry.is_structured());
        // Mistral's and DeepSeek's templates have no header after a tool's result, only the tokens
        // that close it. Before a call, any further ones open the call.
        let after_token = || {
            let mut ends = layout.tokens_in(before.clone()).map(|(bytes, _)| bytes.end);
            if text_start.is_some() { ends.last() } else { ends.next() }
        };
        let start = after_header.map(|at| {
            let rest = &layout.text[before.start + at + header.len()..before.end];
            before.end - rest.strip_prefix(&self.prefilled).unwrap_or(rest).len()
        });
        Some(start.or_else(after_token).or(text_start).unwrap_or(before.start))
    }

    /// The token that ends an answer, among the bytes `after` its text.
    fn stop(
        &self,
        layout: &mut Layout,
        after: Range<usize>,
        is_last: bool,
    ) -> Option<(Range<usize>, u32)> {
        let known = layout.tokens_in(after.clone()).find(|(_, id)| self.stops.contains(id));
        let written = known.or_else(|| layout.tokens_in(after).next());
        let (id, spelling) = &self.closing;
        written.or_else(|| is_last.then(|| (layout.push_token(*id, spelling), *id)))
    }
}

fn locate(layout: &Layout, messages: usize) -> Vec<Found> {
    let mut found = vec![Found::default(); messages];
    for &text in &layout.texts {
        if let Some(found) = found.get_mut(text.message) {
            found.text.get_or_insert(text).end = text.end;
        }
    }
    for &(message, at) in &layout.trained {
        if let Some(found) = found.get_mut(message) {
            found.trained = Some(at);
        }
    }
    found
}

/// Puts `parts` in order and fills the gaps with frame.
fn cover(mut parts: Vec<(Range<usize>, Kind)>, answer_ends: &[usize]) -> Vec<Span> {
    parts.retain(|(bytes, _)| !bytes.is_empty());
    parts.sort_by_key(|(bytes, _)| bytes.start);
    let (mut spans, mut done) = (Vec::with_capacity(parts.len() * 2 + 1), 0);
    let last_turn = answer_ends.len().saturating_sub(1);
    let mut extend = |end: usize, kind| {
        if end > done {
            let turn = answer_ends.partition_point(|&answer| answer <= done).min(last_turn);
            spans.push(Span { end, kind, turn });
            done = end;
        }
    };
    for (bytes, kind) in parts {
        extend(bytes.start, Kind::Frame);
        extend(bytes.end, kind);
    }
    extend(usize::MAX, Kind::Frame);
    spans
}

/// Gives each token the part of the bytes that it covers. One that covers several is trained if
/// any of them is, and otherwise counts as frame, so that cutting a prompt leaves the frame whole.
pub fn label(tokens: Tokens, spans: &[Span]) -> Encoded {
    let weight = |span: &&Span| match span.kind {
        Kind::System | Kind::Prompt => 0,
        Kind::Frame => 1,
        Kind::AnswerFrame => 2,
        Kind::Answer => 3,
        Kind::Stop { .. } => 4,
    };
    let mut encoded = Encoded { ids: tokens.ids, pieces: Vec::with_capacity(spans.len()) };
    let (mut first, mut start) = (0, 0);
    for end in tokens.ends {
        first += spans[first..].iter().take_while(|span| span.end <= start).count();
        let last = first + spans[first..].iter().take_while(|span| span.end < end).count();
        let span = spans[first..=last].iter().max_by_key(weight).unwrap_or(&spans[first]);
        encoded.assign(span.kind, span.turn);
        start = end;
    }
    encoded
}
