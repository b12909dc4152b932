//! Assigns a kind to each byte of a rendered conversation, and so to each token.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::entries::Entry;
use super::inline_calls;
use super::layout::{Layout, TextKind};
use crate::text::tokenizer::TokenOffsets;
use crate::text::{ChatRole, Encoded, Kind, Tokenizer};

/// The bytes from the end of the span before up to `end`.
pub struct ByteSpan {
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
    /// What a generation prompt has after the header and not every answer does, `<think>` aside.
    pub prefilled: String,
    pub stops: Vec<u32>,
    /// The token, with its spelling, that ends a last answer which the template leaves open.
    pub closing: Option<(u32, String)>,
    /// The same for an answer that is a call.
    pub call_closing: Option<(u32, String)>,
    /// The label of every stop token, if it is not the token itself.
    pub label: Option<u32>,
}

/// Where an answer came out.
pub struct Answer {
    pub entry: usize,
    /// From where the model takes over up to the stop token.
    pub bytes: Range<usize>,
    stop: Option<(Range<usize>, u32)>,
    /// False for the earlier answers of ChatGLM-6B, which reads them both ways.
    pub is_trained: bool,
}

/// Where a message came out.
#[derive(Clone, Default)]
struct Extent {
    /// From the first of its texts to the last.
    all: Option<Range<usize>>,
    /// The same for its words and reasoning alone.
    words: Option<Range<usize>>,
    /// The same without the reasoning.
    content: Option<Range<usize>>,
    /// Whether a call's name or argument comes before the end of those.
    is_mixed: bool,
    trained: Option<usize>,
}

impl Extent {
    fn first_mark(&self) -> Option<usize> {
        self.trained.or(self.all.as_ref().map(|bytes| bytes.start))
    }
}

impl Answers {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self {
            header: None,
            prefilled: String::new(),
            stops: tokenizer.generation_stops().collect(),
            closing: Some((tokenizer.eos(), tokenizer.spelling(tokenizer.eos()))),
            call_closing: None,
            label: None,
        }
    }

    /// Finds the answers, and closes the last if the template left it open. `prompt` renders what
    /// the model is given before an answer, counted from 0.
    pub fn place(
        &self,
        layout: &mut Layout,
        entries: &[Entry],
        prompt: impl Fn(usize) -> Option<String>,
    ) -> Result<Vec<Answer>> {
        let found = locate(layout, entries.len());
        // A system message can be moved, so only the others bound an answer.
        let mut limits = vec![layout.text.len(); entries.len() + 1];
        for (index, entry) in entries.iter().enumerate().rev() {
            let mark = found[index].first_mark().filter(|_| entry.role != ChatRole::System);
            limits[index] = mark.unwrap_or(usize::MAX).min(limits[index + 1]);
        }

        let mut cursor = 0;
        let mut answers = Vec::new();
        for (index, (entry, found)) in entries.iter().zip(&found).enumerate() {
            let text_end = found.all.as_ref().map_or(cursor, |bytes| bytes.end.max(cursor));
            if !entry.role.is_answer() {
                cursor = if entry.role == ChatRole::System { cursor } else { text_end };
                continue;
            }
            let before = cursor..limits[index].max(cursor);
            let start = self.start(layout, before, found, entry, || prompt(answers.len()));
            let Some(start) = start else {
                let bytes = found.all.clone().unwrap_or(cursor..cursor);
                answers.push(Answer { entry: index, bytes, stop: None, is_trained: false });
                cursor = text_end;
                continue;
            };
            let after = text_end.max(start)..limits[index + 1];
            let stop = self.stop(layout, after.clone(), entry, index + 1 == entries.len());
            ensure!(
                stop.is_some() || entry.calls.is_empty(),
                "the template ends the tool call of answer {} with no token at which the model \
                 could stop; name another template",
                answers.len() + 1
            );
            let end = stop.as_ref().map_or(after.start, |(bytes, _)| bytes.start);
            cursor = stop.as_ref().map_or(end, |(bytes, _)| bytes.end);
            answers.push(Answer { entry: index, bytes: start..end, stop, is_trained: true });
        }
        Ok(answers)
    }

    pub fn spans(&self, layout: &Layout, entries: &[Entry], answers: &[Answer]) -> Vec<ByteSpan> {
        let found = locate(layout, entries.len());
        let mut parts = Vec::new();
        let mut answer_ends = Vec::new();
        for Answer { entry, bytes, stop, is_trained } in answers {
            let found = &found[*entry];
            let is_call = entries[*entry].role == ChatRole::FunctionCall;
            answer_ends.push(stop.as_ref().map_or(bytes.end, |(bytes, _)| bytes.end));
            if !is_trained {
                parts.extend(found.words.clone().map(|words| (words, Kind::Prompt)));
                continue;
            }
            let within = |at: usize| at.clamp(bytes.start, bytes.end);
            let words = match &found.words {
                Some(words) if !found.is_mixed => within(words.start)..within(words.end),
                _ if is_call => bytes.start..bytes.start,
                _ if entries[*entry].text.trim().is_empty() => bytes.end..bytes.end,
                _ => bytes.clone(),
            };
            let content =
                if found.words.is_some() { found.content.clone() } else { Some(words.clone()) };
            let inline = content.filter(|_| !is_call).and_then(|content| {
                Some(content.start + inline_calls::start(&layout.text[content])?)
            });
            let inline = inline.filter(|at| words.contains(at));
            let words = words.start..inline.unwrap_or(words.end);
            let rest = if is_call || inline.is_some() { Kind::Call } else { Kind::AnswerFrame };
            parts.push((bytes.start..words.start, Kind::AnswerFrame));
            parts.extend([(words.clone(), Kind::Answer), (words.end..bytes.end, rest)]);
            let label = |id| Kind::Stop { label: self.label.unwrap_or(id) };
            parts.extend(stop.clone().map(|(bytes, id)| (bytes, label(id))));
        }
        for text in &layout.texts {
            match entries[text.message].role {
                ChatRole::System => parts.push((text.bytes(), Kind::System)),
                ChatRole::User | ChatRole::Observation => parts.push((text.bytes(), Kind::Prompt)),
                ChatRole::Assistant | ChatRole::FunctionCall => {}
            }
        }
        cover(parts, &answer_ends)
    }

    /// Where the model takes over, given the bytes between the message before and the answer's text.
    fn start(
        &self,
        layout: &Layout,
        before: Range<usize>,
        found: &Extent,
        entry: &Entry,
        prompt: impl Fn() -> Option<String>,
    ) -> Option<usize> {
        let Some(header) = &self.header else { return found.trained };
        let after_header = layout.text[before.clone()].find(header).filter(|_| !header.is_empty());
        let after_header = after_header.map(|at| {
            let rest = &layout.text[before.start + at + header.len()..before.end];
            before.end - rest.strip_prefix(&self.prefilled).unwrap_or(rest).len()
        });
        // Mistral's and DeepSeek's templates have no header after a tool's result, only the tokens
        // that close it. Before a call, any further ones open the call.
        let after_prompt = || {
            let prompt = prompt()?;
            let asked = &prompt[..prompt.len() - super::think::prefill(&prompt).len()];
            let fits = (before.start..=before.end).contains(&asked.len());
            (fits && layout.text.starts_with(asked)).then_some(asked.len())
        };
        let text_start = found.first_mark().filter(|_| entry.calls.is_empty());
        let after_token = || {
            let mut ends = layout.tokens_in(before.clone()).map(|(bytes, _)| bytes.end);
            if text_start.is_some() { ends.last() } else { ends.next() }
        };
        let start = after_header.or_else(after_prompt).or_else(after_token).or(text_start);
        Some(start.unwrap_or(before.start))
    }

    /// The token that ends an answer, among the bytes `after` its text.
    fn stop(
        &self,
        layout: &mut Layout,
        after: Range<usize>,
        entry: &Entry,
        is_last: bool,
    ) -> Option<(Range<usize>, u32)> {
        let is_call = !entry.calls.is_empty();
        let known = layout.tokens_in(after.clone()).find(|(_, id)| self.stops.contains(id));
        // The first tokens after a call's last string may only close its arguments.
        let written = known.or_else(|| match is_call && is_last {
            true => layout.tokens_in(after).last(),
            false => layout.tokens_in(after).next(),
        });
        let closing = self.call_closing.as_ref().filter(|_| is_call).or(self.closing.as_ref());
        let closing = closing.filter(|_| is_last);
        written.or_else(|| closing.map(|(id, spelling)| (layout.push_token(*id, spelling), *id)))
    }
}

fn locate(layout: &Layout, messages: usize) -> Vec<Extent> {
    let mut found = vec![Extent::default(); messages];
    for text in layout.texts.iter().filter(|text| !text.is_repeat) {
        let found = &mut found[text.message];
        if text.part != TextKind::Json {
            found.is_mixed |= found.all != found.words;
            found.words.get_or_insert(text.bytes()).end = text.end;
        }
        if text.part == TextKind::Content {
            found.content.get_or_insert(text.bytes()).end = text.end;
        }
        found.all.get_or_insert(text.bytes()).end = text.end;
    }
    for &(message, at) in &layout.trained {
        if let Some(found) = found.get_mut(message) {
            found.trained = Some(at);
        }
    }
    found
}

/// Puts `parts` in order and fills the gaps with frame.
fn cover(mut parts: Vec<(Range<usize>, Kind)>, answer_ends: &[usize]) -> Vec<ByteSpan> {
    parts.retain(|(bytes, _)| !bytes.is_empty());
    parts.sort_by_key(|(bytes, _)| bytes.start);
    let mut spans = Vec::with_capacity(parts.len() * 2 + 1);
    let mut done = 0;
    let last_turn = answer_ends.len().saturating_sub(1);
    let mut extend = |end: usize, kind| {
        if end > done {
            let turn = answer_ends.partition_point(|&answer| answer <= done).min(last_turn);
            spans.push(ByteSpan { end, kind, turn });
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
pub fn label(tokens: TokenOffsets, spans: &[ByteSpan]) -> Encoded {
    let weight = |span: &&ByteSpan| match span.kind {
        Kind::System | Kind::Prompt => 0,
        Kind::Frame => 1,
        Kind::AnswerFrame => 2,
        Kind::Answer => 3,
        Kind::Call => 4,
        Kind::Stop { .. } => 5,
    };
    let mut encoded =
        Encoded { ids: tokens.ids, pieces: Vec::with_capacity(spans.len()), ..Encoded::default() };
    let mut first = 0;
    let mut start = 0;
    for end in tokens.ends {
        first += spans[first..].iter().take_while(|span| span.end <= start).count();
        let last = first + spans[first..].iter().take_while(|span| span.end < end).count();
        let span = spans[first..=last].iter().max_by_key(weight).unwrap_or(&spans[first]);
        encoded.assign(span.kind, span.turn);
        start = end;
    }
    encoded
}
