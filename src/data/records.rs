//! What became of every record.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::file::DataFile;

const MOST_LISTED: usize = 1000;
const MOST_PRINTED: usize = 20;

/// Why a well-formed record gives nothing to learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Skip {
    NoPrompt,
    NoAnswer,
    NoText,
    NoTarget,
    SameAnswers,
    DifferentPrompts,
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoPrompt => "the prompt is empty",
            Self::NoAnswer => "the answer is empty or missing",
            Self::NoText => "the text is empty",
            Self::NoTarget => "no token after the first has a label",
            Self::SameAnswers => "chosen and rejected are the same within the length limit",
            Self::DifferentPrompts => "chosen and rejected differ before their last answer",
        })
    }
}

/// The tally as it is cached: free of paths, because the key is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub read: u64,
    pub cut: u64,
    reasons: BTreeMap<Skip, u64>,
    listed: Vec<(u32, u64, Skip)>,
}

impl Counts {
    pub fn skip(&mut self, file: u32, line: u64, reason: Skip) {
        *self.reasons.entry(reason).or_default() += 1;
        if self.listed.len() < MOST_LISTED {
            self.listed.push((file, line, reason));
        }
    }

    /// With every usable record counted as used.
    pub fn resolve(&self, files: &[DataFile], cached: bool) -> Records {
        let listed = self.listed.iter().map(|&(file, line, reason)| Skipped {
            origin: files[file as usize].at(line).to_string(),
            reason,
        });
        let skipped = self.reasons.values().sum();
        Records {
            read: self.read,
            used: self.read - skipped,
            held_out: 0,
            skipped,
            cut: self.cut,
            reasons: self.reasons.clone(),
            first_skipped: listed.collect(),
            cached,
        }
    }
}

/// `read = used + held_out + skipped`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Records {
    pub read: u64,
    pub used: u64,
    pub held_out: u64,
    pub skipped: u64,
    /// Used or held-out records that were shortened.
    pub cut: u64,
    pub reasons: BTreeMap<Skip, u64>,
    /// At most 1,000.
    pub first_skipped: Vec<Skipped>,
    /// Whether the tokens were found in the cache.
    pub cached: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Skipped {
    pub origin: String,
    pub reason: Skip,
}

impl Records {
    pub(super) fn describe(&self, trained: bool) -> String {
        let Self { read, used, held_out, skipped, cut, .. } = self;
        let fate = if trained { format!("trained + {held_out} held out") } else { "used".into() };
        format!(
            "records: {read} read = {used} {fate} + {skipped} skipped; {cut} cut{}{}",
            if self.cached { " (tokens from the cache)" } else { "" },
            self.skipped_lines()
        )
    }

    /// The first skipped records, each on a new line.
    pub(super) fn skipped_lines(&self) -> String {
        let first = self.first_skipped.iter().take(MOST_PRINTED);
        let mut lines: String =
            first.map(|skip| format!("\n  skipped {}: {}", skip.origin, skip.reason)).collect();
        if self.skipped > MOST_PRINTED as u64 {
            let reasons = self.reasons.iter().map(|(reason, count)| format!("{count} as {reason}"));
            let (more, reasons) = (self.skipped - MOST_PRINTED as u64, Vec::from_iter(reasons));
            lines += &format!("\n  and {more} more; in all, {}", reasons.join(", "));
        }
        lines
    }
}
