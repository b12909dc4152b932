//! Counts of the records that were used, held out, skipped and cut.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use thiserror::Error;

use super::encode::Fitted;
use super::file::DataFile;
use super::store::Origin;

const MAX_NOTES: usize = 1000;
const MAX_PRINTED: usize = 20;
const KEEPS_STOP: &str = "\n  note: nearly every last answer is too long; so that the model learns to \
                          stop, conversations end with the last one that fits, and one that is cut \
                          to `max_target_length` keeps its stop token";

/// Why a well-formed record gives nothing to learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Error)]
#[serde(rename_all = "snake_case")]
pub enum SkipReason {
    #[error("the prompt is empty")]
    NoPrompt,
    #[error("the answer is empty or missing")]
    NoAnswer,
    #[error("the text is empty")]
    NoText,
    #[error("no token after the first has a label")]
    NoTarget,
    #[error("chosen and rejected are the same within the length limit")]
    SameAnswers,
    #[error("chosen and rejected differ before their last answer")]
    DifferentPrompts,
    #[error("its label, kto_tag or weight marks the answer as one to avoid")]
    Undesirable,
    #[error("its tools or calls would be cut; raise the length limit")]
    ToolsTooLong,
    #[error("an answer opens <think> and never closes it with </think>")]
    OpenThought,
    #[error("the prompt is too long; raise `max_seq_length` or `max_prompt_length`")]
    PromptTooLong,
    #[error("it is longer than the limit, and `overlong_records` is skip")]
    TooLong,
    #[error("it repeats an earlier record, and `deduplicate` is set")]
    Duplicate,
}

/// The tally as it is cached. Like the cache key, it holds no paths.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub read: u64,
    pub cut: u64,
    examples: usize,
    pub lost_stop: u64,
    /// The sorted indices of examples that are followed by another from the same record.
    pub continued: Vec<usize>,
    /// Phrases, each with its number of records and the file and line of the first.
    notes: BTreeMap<String, (u64, u32, u64)>,
    reasons: BTreeMap<SkipReason, u64>,
    /// The file, line and reason of the first records that were skipped.
    listed: Vec<(u32, u64, SkipReason)>,
}

impl Counts {
    pub fn skip(&mut self, Origin { file, line, .. }: Origin, reason: SkipReason) {
        *self.reasons.entry(reason).or_default() += 1;
        if self.listed.len() < MAX_PRINTED {
            self.listed.push((file, line, reason));
        }
    }

    pub fn keep(&mut self, examples: &[Fitted]) {
        self.cut += u64::from(examples.iter().any(|example| example.cut));
        self.lost_stop += examples.iter().filter(|example| example.lost_stop).count() as u64;
        self.continued.extend(self.examples..self.examples + examples.len() - 1);
        self.examples += examples.len();
    }

    pub fn note(&mut self, Origin { file, line, .. }: Origin, phrase: String) {
        if self.notes.len() < MAX_NOTES || self.notes.contains_key(&phrase) {
            self.notes.entry(phrase).or_insert((0, file, line)).0 += 1;
        }
    }

    /// Adds the files' paths. Every usable record counts as used.
    pub fn resolve(&self, files: &[DataFile], cached: bool) -> Records {
        let skipped = self.reasons.values().sum();
        Records {
            read: self.read,
            used: self.read - skipped,
            skipped,
            overlong: self.reasons.get(&SkipReason::TooLong).copied().unwrap_or(0),
            duplicates: self.reasons.get(&SkipReason::Duplicate).copied().unwrap_or(0),
            cut: self.cut,
            cached,
            skipped_lines: self.skipped_lines(files, skipped),
            note_lines: self.note_lines(files),
            ..Records::default()
        }
    }

    fn skipped_lines(&self, files: &[DataFile], skipped: u64) -> String {
        let mut lines = String::new();
        for &(file, line, reason) in &self.listed {
            lines += &format!("\n  skipped {}: {reason}", files[file as usize].at(line));
        }
        if let more @ 1.. = skipped - self.listed.len() as u64 {
            let reasons = self.reasons.iter().map(|(reason, count)| format!("{count} as {reason}"));
            lines +=
                &format!("\n  and {more} more; in all, {}", Vec::from_iter(reasons).join(", "));
        }
        lines
    }

    fn note_lines(&self, files: &[DataFile]) -> String {
        let mut lines = String::new();
        for (phrase, &(records, file, line)) in self.notes.iter().take(MAX_PRINTED) {
            let first = files[file as usize].at(line);
            lines += &match records {
                1 => format!("\n  note: in 1 record ({first}), {phrase}"),
                _ => format!("\n  note: in {records} records (the first is {first}), {phrase}"),
            };
        }
        if let more @ 1.. = self.notes.len().saturating_sub(MAX_PRINTED) {
            lines += &format!("\n  and {more} more notes");
        }
        lines
    }
}

/// `read = used + held_out + skipped`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    pub read: u64,
    pub used: u64,
    pub held_out: u64,
    pub skipped: u64,
    /// Those of them that the arguments ask to leave out for their length.
    pub overlong: u64,
    /// And those that they ask to leave out as copies.
    pub duplicates: u64,
    /// Used or held-out records that were shortened.
    pub cut: u64,
    /// Whether they were cut so as to keep stop tokens, since almost none would have been left.
    pub keeps_stop: bool,
    pub cached: bool,
    /// Which records were skipped and why. Each line starts with its line break.
    pub(super) skipped_lines: String,
    /// The same for what happened to records and may surprise the user.
    note_lines: String,
}

impl Records {
    pub(super) fn describe(&self, trained: bool) -> String {
        let Self { read, used, held_out, skipped, cut, skipped_lines, note_lines, .. } = self;
        let fate = if trained { format!("trained + {held_out} held out") } else { "used".into() };
        format!(
            "records: {read} read = {used} {fate} + {skipped} skipped; {cut} cut{}{skipped_lines}{note_lines}{}",
            if self.cached { " (tokens from the cache)" } else { "" },
            if self.keeps_stop { KEEPS_STOP } else { "" }
        )
    }
}
