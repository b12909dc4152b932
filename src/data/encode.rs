//! A checked record to the tokens and labels of its example.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::example::Example;
use super::fit::{Limits, Text, Tokens, shorten_prompt};
use super::records::Skip;
use super::shape::{Dialogue, Record, Turn};
use super::store::Stored;
use crate::model::NO_LABEL;
use crate::text::{Conversation, Encoded, Kind, Role, Template};

pub enum Outcome {
    Kept { example: Stored, cut: bool },
    Skipped(Skip),
}

pub struct Encoder<'a> {
    pub template: Option<&'a Template>,
    pub vocab_size: usize,
    pub limits: Limits,
    pub train_on_prompt: bool,
    pub mask_history: bool,
}

impl Encoder<'_> {
    pub fn encode(&self, record: Record) -> Result<Outcome> {
        match record {
            Record::Dialogue(dialogue) => self.dialogue(dialogue),
            Record::Pair { chosen, rejected } => self.pair(chosen, rejected),
            Record::Document(text) => {
                let tokenizer = self.template()?.tokenizer();
                let mut ids = tokenizer.encode(&text)?;
                if ids.is_empty() {
                    return Ok(Outcome::Skipped(Skip::NoText));
                }
                ids.push(tokenizer.document_end());
                self.check_vocabulary(&ids)?;
                Ok(Outcome::Kept { example: Stored::document(&ids), cut: false })
            }
            Record::Tokens { ids, labels } => Ok(self.pre_tokenised(Tokens { ids, labels })),
            Record::TokenPair { prompt, chosen, rejected } => {
                Ok(self.fit_pair(prompt, &[], [&chosen, &rejected], false))
            }
            Record::Skipped(reason) => Ok(Outcome::Skipped(reason)),
        }
    }

    fn template(&self) -> Result<&Template> {
        self.template.context(
            "the record is text, but the model has no tokenizer; set `tokenizer_name_or_path`, or \
             give records of input_ids and labels",
        )
    }

    fn check_vocabulary(&self, ids: &[u32]) -> Result<()> {
        let highest = ids.iter().max().map_or(0, |&id| id as usize);
        ensure!(
            highest < self.vocab_size,
            "the text gives the token {highest}, outside the model's vocabulary of {}; the \
             tokenizer or `template` does not belong to this model",
            self.vocab_size
        );
        Ok(())
    }

    fn render(&self, dialogue: &Dialogue) -> Result<Rendered> {
        let messages = dialogue.turns.iter().map(|turn| turn.message.clone()).collect();
        let conversation = Conversation { messages, tools: dialogue.tools.clone() };
        let encoded = self.template()?.encode(&conversation)?;
        self.check_vocabulary(&encoded.ids)?;
        let last_turn = encoded.pieces.last().map(|piece| piece.turn);
        let last = encoded.pieces.iter().filter(|piece| Some(piece.turn) == last_turn);
        let answer = last.filter(|piece| piece.kind.is_trained()).map(|piece| piece.tokens.clone());
        let answer = answer.reduce(|first, later| first.start..later.end);
        Ok(Rendered { answer: answer.context("the template leaves out the answer")?, encoded })
    }

    /// Drops the oldest rounds until the prompt fits in `room(answer's length)` or one is left.
    /// Also tells whether any went.
    fn render_recent(
        &self,
        dialogue: &mut Dialogue,
        room: impl Fn(usize) -> usize,
    ) -> Result<(Rendered, bool)> {
        let mut dropped = false;
        loop {
            let rendered = self.render(dialogue)?;
            let excess = rendered.answer.start.saturating_sub(room(rendered.answer.len()));
            match rendered.oldest_rounds(&dialogue.turns, excess) {
                Some(rounds) => dialogue.turns.drain(rounds),
                None => return Ok((rendered, dropped)),
            };
            dropped = true;
        }
    }

    fn dialogue(&self, mut dialogue: Dialogue) -> Result<Outcome> {
        let room = |answer| self.limits.room_before(answer, 0);
        let (rendered, dropped) = self.render_recent(&mut dialogue, room)?;
        let labels = self.labels(&rendered.encoded, &dialogue.turns);
        let texts = rendered.texts(rendered.answer.start);
        let tokens = Tokens { ids: rendered.encoded.ids, labels };
        Ok(fit_single(&tokens, rendered.answer, &texts, &self.limits, dropped))
    }

    fn labels(&self, encoded: &Encoded, turns: &[Turn]) -> Vec<i32> {
        let answers = turns.iter().filter(|turn| turn.message.role.is_answer());
        let wanted: Vec<bool> = answers.map(Turn::is_trained).collect();
        let mut labels = vec![NO_LABEL; encoded.ids.len()];
        for piece in &encoded.pieces {
            let is_masked = self.mask_history && piece.turn + 1 < wanted.len();
            let is_wanted = match piece.kind.is_trained() {
                true => wanted.get(piece.turn) == Some(&true),
                false => self.train_on_prompt,
            };
            for position in piece.tokens.clone().filter(|_| is_wanted && !is_masked) {
                labels[position] = match piece.kind {
                    Kind::Stop { label } => label as i32,
                    _ => encoded.ids[position] as i32,
                };
            }
        }
        labels
    }

    fn pre_tokenised(&self, tokens: Tokens) -> Outcome {
        let has_label = |&position: &usize| tokens.labels[position] != NO_LABEL;
        let mut labelled = (1..tokens.ids.len()).filter(has_label);
        let Some(first) = labelled.next() else { return Outcome::Skipped(Skip::NoTarget) };
        let last = labelled.next_back().unwrap_or(first);
        let limits = Limits { prompt: None, answer: None, ..self.limits };
        let cut = tokens.ids.len() > limits.total;
        fit_single(&tokens, first..last + 1, &[], &limits, cut)
    }

    fn pair(&self, mut dialogue: Dialogue, rejected: Turn) -> Result<Outcome> {
        let room = |answer| self.limits.room_before(answer, self.limits.prompt_floor);
        let (mut chosen, dropped) = self.render_recent(&mut dialogue, room)?;
        let chosen_turn = dialogue.turns.pop();
        dialogue.turns.push(rejected);
        let (rejected, dropped_more) = self.render_recent(&mut dialogue, room)?;
        if dropped_more {
            dialogue.turns.pop();
            dialogue.turns.extend(chosen_turn);
            chosen = self.render(&dialogue)?;
        }
        // The end of a prompt can merge with the start of its answer, so the two may part earlier.
        let [first, second] =
            [&chosen, &rejected].map(|side| &side.encoded.ids[..side.answer.start]);
        let shared = first.iter().zip(second).take_while(|(first, second)| first == second).count();
        let answers = [&chosen, &rejected].map(|side| &side.encoded.ids[shared..side.answer.end]);
        let prompt = first[..shared].to_vec();
        Ok(self.fit_pair(prompt, &chosen.texts(shared), answers, dropped || dropped_more))
    }

    fn fit_pair(
        &self,
        prompt: Vec<u32>,
        texts: &[Text],
        answers: [&[u32]; 2],
        cut: bool,
    ) -> Outcome {
        let (length, longest) = (prompt.len(), answers[0].len().max(answers[1].len()));
        if length == 0 {
            return Outcome::Skipped(Skip::NoPrompt);
        } else if answers.iter().any(|answer| answer.is_empty()) {
            return Outcome::Skipped(Skip::NoAnswer);
        }
        let (prompt_room, answer_room) = self.limits.share(length, longest);
        let prompt = Tokens::unlabelled(prompt);
        let prompt = shorten_prompt(&prompt, length, texts, prompt_room, &self.limits);
        let [chosen, rejected] = answers.map(|answer| {
            let answer = &answer[..answer.len().min(answer_room)];
            let mut tokens = prompt.clone();
            tokens.ids.extend_from_slice(answer);
            tokens.labels.extend_from_slice(bytemuck::cast_slice(answer));
            tokens
        });
        if chosen == rejected {
            return Outcome::Skipped(Skip::SameAnswers);
        }
        let pair = Example::Pair { chosen: chosen.sequence(), rejected: rejected.sequence() };
        let cut = cut || prompt_room < length || answer_room < longest;
        Outcome::Kept { example: Stored::labelled(pair, prompt.ids.len()), cut }
    }
}

/// A cut answer loses its end, and its stop token with it.
fn fit_single(
    tokens: &Tokens,
    answer: Range<usize>,
    texts: &[Text],
    limits: &Limits,
    cut: bool,
) -> Outcome {
    let (prompt_room, answer_room) = limits.share(answer.start, answer.len());
    let mut kept = shorten_prompt(tokens, answer.start, texts, prompt_room, limits);
    let prompt_length = kept.ids.len();
    let end = match answer.len() > answer_room {
        true => answer.start + answer_room,
        // What the template writes after the stop token stays as far as it fits.
        false => tokens.ids.len().min(answer.start + limits.total - prompt_length),
    };
    kept.extend(tokens, answer.start..end);
    if kept.sequence().targets().next().is_none() {
        return Outcome::Skipped(Skip::NoTarget);
    }
    let example = Stored::labelled(Example::Single(kept.sequence()), prompt_length);
    Outcome::Kept { example, cut: cut || prompt_room < answer.start || end < answer.end }
}

struct Rendered {
    encoded: Encoded,
    /// The last answer, with its stop token.
    answer: Range<usize>,
}

impl Rendered {
    /// The fewest leading rounds of `turns` that hold `excess` tokens, or else all but the last.
    /// A round starts where a user speaks after an answer, so a tool's result keeps its call.
    fn oldest_rounds(&self, turns: &[Turn], excess: usize) -> Option<Range<usize>> {
        let role = |index: usize| turns[index].message.role;
        let first = (0..turns.len()).find(|&index| role(index) != Role::System)?;
        let pieces = self.encoded.pieces.iter().filter(|piece| piece.kind != Kind::System);
        let mut pieces = pieces.peekable();
        let (mut rounds, mut answers, mut freed) = (None, 0, 0);
        for index in first + 1..turns.len() {
            if freed >= excess {
                break;
            }
            answers += usize::from(role(index - 1).is_answer());
            if role(index - 1).is_answer() && matches!(role(index), Role::User | Role::System) {
                while let Some(piece) = pieces.next_if(|piece| piece.turn < answers) {
                    freed += piece.tokens.len();
                }
                rounds = Some(first..index);
            }
        }
        rounds
    }

    /// What may be shortened among the first `length` tokens.
    fn texts(&self, length: usize) -> Vec<Text> {
        let mut texts: Vec<Text> = Vec::new();
        let mut open_answer = false;
        for piece in self.encoded.pieces.iter().take_while(|piece| piece.tokens.start < length) {
            match (piece.kind, texts.last_mut()) {
                (Kind::System | Kind::Prompt | Kind::Answer, _) => {
                    let tokens = piece.tokens.start..piece.tokens.end.min(length);
                    texts.push(Text { tokens, stop: None });
                    open_answer = piece.kind == Kind::Answer;
                }
                (Kind::Stop { .. }, Some(answer)) if open_answer => {
                    answer.stop = Some(piece.tokens.start);
                    open_answer = false;
                }
                _ => {}
            }
        }
        texts
    }
}
