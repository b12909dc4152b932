//! Shortens the log that a checkpoint keeps. With the whole log in each, disk use is quadratic.
//!
//! What is left out goes into one file, to which each save adds a line, and which passes from one
//! checkpoint to the next. So a save costs the same however long the run has been.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Event, LogEntry, STATE_FILE, TrainerState};
use crate::store::checkpoint::{Checkpoint, EARLIER_LOG};
use crate::store::durable::{remove, write_json};
use crate::store::run_folder::append_to;

/// The newest entries that stay of each list.
const KEPT: usize = 100;

/// A stretch of each of the state's lists.
type Entries<'a> = (&'a [LogEntry], &'a [Event], &'a [LogEntry], &'a [(u64, f64)]);

/// What was left out at the start of the lists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Omitted {
    counts: [usize; 4],
    blake3: String,
    /// The best evaluation, which the final figures need even if the rest is never found again.
    best: Option<LogEntry>,
}

/// The hash of each list's first entries.
#[derive(Default)]
struct Prefix {
    counts: [usize; 4],
    hashers: [blake3::Hasher; 4],
}

impl Prefix {
    /// Grows to `counts`, and returns the entries that this adds. `None` if there are too few.
    fn extend<'a>(&mut self, log: &'a TrainerState, counts: [usize; 4]) -> Option<Entries<'a>> {
        let entries = (
            self.add(0, &log.log_history, counts)?,
            self.add(1, &log.events, counts)?,
            self.add(2, &log.rolled_back, counts)?,
            self.add(3, &log.speeds, counts)?,
        );
        self.counts = counts;
        Some(entries)
    }

    fn add<'a, T: Serialize>(
        &mut self,
        list: usize,
        all: &'a [T],
        counts: [usize; 4],
    ) -> Option<&'a [T]> {
        let added = all.get(self.counts[list]..counts[list])?;
        for entry in added {
            self.hashers[list].update(&serde_json::to_vec(entry).ok()?);
        }
        Some(added)
    }

    fn hash(&self) -> String {
        let hashes = self.hashers.each_ref().map(|hasher| *hasher.finalize().as_bytes());
        blake3::hash(hashes.as_flattened()).to_string()
    }
}

/// Writes the logs of a run's checkpoints. After a failed save, a new one must take over.
#[derive(Default)]
pub struct CheckpointLog {
    omitted: Prefix,
    /// The length of `rolled_back`. If that changes, so may have the entries that were left out.
    undone: usize,
    /// The file of the last save, while it can be continued, and its length.
    file: Option<PathBuf>,
    bytes: u64,
}

impl CheckpointLog {
    /// Into the folder that will become a checkpoint.
    pub fn write(&mut self, log: &TrainerState, folder: &Path) -> Result<()> {
        let path = folder.join(EARLIER_LOG);
        let undone = log.rolled_back.len();
        let is_linked = |file: &PathBuf| {
            file.symlink_metadata().is_ok_and(|found| found.len() == self.bytes)
                && fs::hard_link(file, &path).is_ok()
        };
        if !(undone == self.undone && self.file.as_ref().is_some_and(is_linked)) {
            *self = Self { undone, ..Self::default() };
        }
        let counts = log.lengths().map(|length| length.saturating_sub(KEPT));
        if counts == [0; 4] {
            return write_json(&folder.join(STATE_FILE), log);
        }
        let added = self.omitted.extend(log, counts).context("the log has become shorter")?;
        let line = serde_json::to_string(&added)? + "\n";
        let written = append_to(&path)?.write_all(line.as_bytes());
        written.with_context(|| format!("cannot write {}", path.display()))?;
        self.bytes += line.len() as u64;
        write_json(&folder.join(STATE_FILE), &log.without(&self.omitted))
    }

    /// Takes the file from the older checkpoints, once the new one is in place.
    pub fn hand_over(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        let newest = checkpoint.path.join(EARLIER_LOG);
        let older = match self.file.replace(newest.clone()) {
            Some(file) => vec![file],
            None => checkpoint.older()?.iter().map(|it| it.path.join(EARLIER_LOG)).collect(),
        };
        older.iter().filter(|&file| *file != newest).try_for_each(|file| remove(file))
    }

    /// The entries in a checkpoint's file, as far as it is whole.
    pub fn read(checkpoint: &Path) -> Option<TrainerState> {
        let file = BufReader::new(File::open(checkpoint.join(EARLIER_LOG)).ok()?);
        let parse = |line: std::io::Result<String>| serde_json::from_str(&line.ok()?).ok();
        let mut log = TrainerState::default();
        for (mut history, mut events, mut undone, mut speeds) in file.lines().map_while(parse) {
            log.log_history.append(&mut history);
            log.events.append(&mut events);
            log.rolled_back.append(&mut undone);
            log.speeds.append(&mut speeds);
        }
        Some(log)
    }
}

impl TrainerState {
    fn lengths(&self) -> [usize; 4] {
        [self.log_history.len(), self.events.len(), self.rolled_back.len(), self.speeds.len()]
    }

    fn without(&self, omitted: &Prefix) -> Self {
        let counts = omitted.counts;
        let best = self.best().and_then(|best| {
            let history = &self.log_history[..counts[0]];
            let last = history[..history.partition_point(|it| it.step <= best.step)].last();
            last.filter(|it| it.is_evaluation() && it.step == best.step).cloned()
        });
        Self {
            mark: self.mark(),
            max_steps: self.max_steps,
            train_runtime: self.train_runtime,
            log_history: self.log_history[counts[0]..].into(),
            events: self.events[counts[1]..].into(),
            rolled_back: self.rolled_back[counts[2]..].into(),
            speeds: self.speeds[counts[3]..].into(),
            sample_answers: self.sample_answers.clone(),
            omitted: Some(Omitted { counts, blake3: omitted.hash(), best }),
            tracking_id: self.tracking_id,
        }
    }

    /// Restores the omitted entries from the first of `others` that has them. False if none does.
    pub fn complete(&mut self, others: impl IntoIterator<Item = Self>) -> bool {
        let Some(Omitted { counts, blake3, best }) = self.omitted.take() else { return true };
        let has_it = |other: &Self| {
            let mut prefix = Prefix::default();
            prefix.extend(other, counts).is_some() && prefix.hash() == blake3
        };
        let Some(mut whole) = others.into_iter().find(has_it) else {
            self.log_history.splice(..0, best);
            return false;
        };
        self.log_history.splice(..0, whole.log_history.drain(..counts[0]));
        self.events.splice(..0, whole.events.drain(..counts[1]));
        self.rolled_back.splice(..0, whole.rolled_back.drain(..counts[2]));
        self.speeds.splice(..0, whole.speeds.drain(..counts[3]));
        true
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::model::read_json;
    use crate::report::state::numbers;

    fn add_steps(log: &mut TrainerState, count: u64, random: &mut ChaCha8Rng) {
        for step in log.global_step() + 1..=log.global_step() + count {
            let values = numbers(&[("loss", random.random())]);
            log.log_history.push(LogEntry { step, epoch: 0.0, values });
            log.speeds.push((step, random.random()));
            log.mark.global_step = step;
        }
    }

    fn save(writer: &mut CheckpointLog, log: &TrainerState, folder: &Path) -> Checkpoint {
        let fill = |into: &Path| writer.write(log, into).map(|()| Default::default());
        let checkpoint = Checkpoint::write(folder, log.global_step(), true, fill).unwrap();
        writer.hand_over(&checkpoint).unwrap();
        checkpoint
    }

    #[test]
    fn the_newest_checkpoint_has_the_whole_log_whatever_came_before() {
        for seed in 0..4 {
            let random = &mut ChaCha8Rng::seed_from_u64(seed);
            let folder = tempfile::tempdir().unwrap();
            let (mut log, mut writer) = (TrainerState::new(0), CheckpointLog::default());
            let mut marks = vec![log.mark()];
            for _ in 0..25 {
                add_steps(&mut log, random.random_range(0..90), random);
                let checkpoint = save(&mut writer, &log, folder.path());
                let mut found: TrainerState = read_json(&checkpoint.path.join(STATE_FILE)).unwrap();
                assert!(found.log_history.len() <= KEPT);
                assert!(found.complete(CheckpointLog::read(&checkpoint.path)) && found == log);
                if checkpoint.path.join(EARLIER_LOG).exists() {
                    let older = checkpoint.older().unwrap();
                    assert!(older.iter().all(|it| !it.path.join(EARLIER_LOG).exists()));
                }
                marks.push(log.mark());
                match random.random_range(0..8) {
                    0 => writer = CheckpointLog::default(),
                    1 => checkpoint.remove().unwrap(),
                    2 if writer.bytes > 0 => fs::write(writer.file.as_ref().unwrap(), "[").unwrap(),
                    3 => {
                        marks.truncate(marks.len().saturating_sub(3).max(1));
                        log.rewind(marks[marks.len() - 1].clone());
                        let all = Checkpoint::all_in(folder.path()).unwrap().into_iter();
                        let mut undone = all.filter(|it| it.step() > log.global_step());
                        undone.try_for_each(Checkpoint::remove).unwrap();
                    }
                    _ => {}
                }
            }
        }
    }

    #[test]
    fn a_save_writes_only_the_entries_that_are_new() {
        let random = &mut ChaCha8Rng::seed_from_u64(0);
        let folder = tempfile::tempdir().unwrap();
        let (mut log, mut writer) = (TrainerState::new(0), CheckpointLog::default());
        let mut earlier = String::new();
        for saves in 1..=3 {
            add_steps(&mut log, 2 * KEPT as u64, random);
            let file = save(&mut writer, &log, folder.path()).path.join(EARLIER_LOG);
            let text = fs::read_to_string(file).unwrap();
            assert!(text.starts_with(&earlier) && text.lines().count() == saves);
            earlier = text;
        }
    }
}
