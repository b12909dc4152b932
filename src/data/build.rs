//! Reads, checks and tokenises a set of files into a store, on all cores and in bounded memory.

use std::collections::HashSet;
use std::iter::once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;
use itertools::Itertools;
use rayon::prelude::*;

use super::cache::WRITING;
use super::encode::{Fitted, RecordEncoder, Tokenised};
use super::file::DataFile;
use super::order::Sampler;
use super::progress::{CHECKING, OnProgress, meter};
use super::read::{Compression, Raw};
use super::records::{Counts, SkipReason};
use super::shape::{Answers, Recogniser};
use super::sources::FileGroup;
use super::store::{Origin, StoreWriter, content_hash};
use crate::objective::{ExampleKind, Task};
use crate::text::TooCostly;

/// A batch ends at either limit. It is large enough to keep many cores busy, while the three that
/// are in flight take some tens of megabytes.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_RECORDS: usize = 8192;
const MAX_ERRORS: usize = 5;

/// Everything that decides the examples of one split.
pub struct Preparation<'a> {
    pub sources: &'a [FileGroup],
    pub encoding: &'static Encoding,
    pub task: &'static Task,
    pub encoder: &'a RecordEncoder<'a>,
    pub max_per_source: Option<usize>,
    pub max_total: Option<usize>,
    pub deduplicates: bool,
}

pub type FileStamp = (u64, Option<SystemTime>);

struct Pending<'a> {
    raw: Raw,
    source: &'a FileGroup,
    file: &'a DataFile,
    file_index: u32,
    row: u64,
}

/// A batch of records, and the total bytes read so far.
type RecordBatch<'a> = (Vec<Pending<'a>>, u64);

impl<'a> Preparation<'a> {
    pub fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.sources.iter().flat_map(|source| &source.files)
    }

    pub fn stamps(&self) -> Result<Vec<FileStamp>> {
        let stamp = |file| {
            let metadata = DataFile::open(file)?.metadata()?;
            Ok((metadata.len(), metadata.modified().ok()))
        };
        self.files().map(stamp).collect()
    }

    /// The cache key: a hash of everything that the examples depend on, paths excluded.
    pub fn key(&self, stamps: &[FileStamp], progress: OnProgress) -> Result<blake3::Hash> {
        let Self { sources, encoding, task, max_per_source, max_total, deduplicates, .. } = self;
        let RecordEncoder {
            template,
            vocab_size,
            limits,
            train_on_prompt,
            mask_history,
            skips_overlong,
            trains_empty_reasoning,
        } = self.encoder;
        let advance = meter(CHECKING, total_bytes(stamps), progress);
        let contents = self.files().zip(stamps).map(|(file, &(bytes, _))| {
            let hash = content_hash(&file.open()?, bytes, &advance);
            let hash = hash.with_context(|| format!("reading {}", file.path.display()))?;
            Ok((file.format, Compression::of(&file.path), &file.rows, hash))
        });
        let layouts =
            sources.iter().map(|it| (&it.layout, it.files.len(), &it.features, it.sample));
        let everything = (
            program(),
            (contents.collect::<Result<Vec<_>>>()?, Vec::from_iter(layouts), encoding),
            (std::mem::discriminant(&task.examples), max_per_source, max_total, deduplicates),
            (template.map(|template| template.fingerprint()), vocab_size),
            (limits, train_on_prompt, mask_history, skips_overlong, trains_empty_reasoning),
        );
        Ok(blake3::hash(format!("{everything:?}").as_bytes()))
    }

    /// `stamps` are those from before the key was computed.
    pub fn run(
        &self,
        stamps: &[FileStamp],
        writer: &mut StoreWriter,
        progress: OnProgress,
    ) -> Result<Counts> {
        let total = total_bytes(stamps);
        let mut counts = Counts::default();
        let mut seen = HashSet::new();
        std::thread::scope(|scope| {
            let (sender, batches) = mpsc::sync_channel(1);
            let reader = scope.spawn(move || self.read(&sender));
            for (batch, done) in batches {
                self.tokenise(batch, writer, &mut counts, &mut seen)?;
                progress("tokenising", done, total);
            }
            reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        ensure!(self.stamps()? == stamps, "the data changed while it was being read; start again");
        Ok(counts)
    }

    /// Sends the records that precede a read error too, so that the first error is reported.
    fn read(&self, sender: &mpsc::SyncSender<RecordBatch<'a>>) -> Result<()> {
        let consumed = Arc::new(AtomicU64::new(0));
        let mut records = self.records(&consumed).take(self.max_total.unwrap_or(usize::MAX));
        let send = |batch| {
            sender.send((batch, consumed.load(Ordering::Relaxed))).ok().context("nobody listens")
        };
        let mut batch = Vec::new();
        let mut bytes = 0;
        let read = records.try_for_each(|pending| {
            let pending = pending?;
            bytes += pending.raw.bytes;
            batch.push(pending);
            if bytes >= BATCH_BYTES || batch.len() >= BATCH_RECORDS {
                bytes = 0;
                send(std::mem::take(&mut batch))?;
            }
            Ok(())
        });
        send(batch).and(read)
    }

    fn records(&self, consumed: &Arc<AtomicU64>) -> impl Iterator<Item = Result<Pending<'a>>> {
        let mut files_before = 0;
        self.sources.iter().flat_map(move |source| {
            let files = (files_before..).zip(&source.files);
            files_before += source.files.len() as u32;
            let records = files.flat_map(move |(file_index, file)| {
                let pending = move |raw, row| Pending { raw, source, file, file_index, row };
                let records = file.records(self.encoding, consumed.clone());
                let records = once(records).flatten_ok().zip(file.rows.start..);
                records.map(move |(raw, row)| Ok(pending(raw??, row)))
            });
            let mut sampler = source.sample.map(|it| Sampler::new(it.wanted, it.records, it.seed));
            let records = records.filter(move |pending| {
                pending.is_err() || sampler.as_mut().is_none_or(Sampler::takes_next)
            });
            records.take(self.max_per_source.unwrap_or(usize::MAX))
        })
    }

    fn tokenise(
        &self,
        batch: Vec<Pending>,
        writer: &mut StoreWriter,
        counts: &mut Counts,
        seen: &mut HashSet<blake3::Hash>,
    ) -> Result<()> {
        // The first record on which the template ran past its limit; those after it are not tried.
        let costly = AtomicUsize::new(usize::MAX);
        let convert = |(index, pending): (usize, Pending)| {
            let Pending { raw, source, file, file_index, row } = pending;
            if index > costly.load(Ordering::Relaxed) {
                return None;
            }
            let recogniser = Recogniser {
                layout: &source.layout,
                task: self.task,
                vocab_size: self.encoder.vocab_size,
                template: self.encoder.template,
            };
            let line = raw.line;
            let outcome = if self.task.examples == ExampleKind::Prompt {
                super::prompts::encode(raw, &source.features, &recogniser, self.encoder)
            } else {
                let long = raw.long_integers();
                let formatted =
                    |value| source.layout.formatted(value, &source.features, Answers::Required);
                raw.parse().and_then(formatted).and_then(|value| {
                    let mut outcome = self.encoder.encode(recogniser.recognise(&value)?)?;
                    if let Tokenised::Kept { notes, .. } = &mut outcome {
                        notes.extend(source.layout.missing_history(&value));
                    }
                    long.check(|| self.encoder.text(&outcome)).map(|()| outcome)
                })
            };
            Some(match outcome {
                Ok(outcome) => Ok((Origin { file: file_index, line, row }, outcome)),
                Err(error) => {
                    if error.is::<TooCostly>() {
                        costly.fetch_min(index, Ordering::Relaxed);
                    }
                    Err((file.at(line).to_string(), format!("{error:#}")))
                }
            })
        };
        let converted: Vec<_> = batch.into_par_iter().enumerate().map(convert).collect();
        let mut errors = Vec::new();
        for converted in converted.into_iter().take(costly.into_inner().saturating_add(1)).flatten()
        {
            counts.read += 1;
            match converted {
                Ok((origin, Tokenised::Kept { examples, .. }))
                    if self.deduplicates && !seen.insert(digest(&examples)) =>
                {
                    counts.skip(origin, SkipReason::Duplicate);
                }
                Ok((origin, Tokenised::Kept { examples, notes })) => {
                    counts.keep(&examples);
                    notes.into_iter().for_each(|phrase| counts.note(origin, phrase));
                    for Fitted { example, .. } in &examples {
                        writer.push(example, origin).context(WRITING)?;
                    }
                }
                Ok((origin, Tokenised::Skipped(reason))) => counts.skip(origin, reason),
                Err(error) => errors.push(error),
            }
        }
        if errors.is_empty() {
            return Ok(());
        }
        let all = errors.len();
        errors.dedup_by(|later, earlier| later.1 == earlier.1);
        let shown = errors.iter().take(MAX_ERRORS);
        let mut lines: Vec<_> = shown.map(|(origin, cause)| format!("{origin}: {cause}")).collect();
        if all > lines.len() {
            lines.push(format!("{all} of the first {} records have such faults", counts.read));
        }
        bail!(lines.join("\n"))
    }
}

/// A hash of the tokens and labels of a record's examples.
fn digest(examples: &[Fitted]) -> blake3::Hash {
    blake3::hash(&Vec::from_iter(examples.iter().flat_map(|fitted| fitted.example.digest())))
}

/// Identifies this build, since two builds of one version may tokenise differently.
pub fn program() -> (&'static str, Option<FileStamp>) {
    let binary = std::env::current_exe().and_then(std::fs::metadata).ok();
    (env!("CARGO_PKG_VERSION"), binary.map(|binary| (binary.len(), binary.modified().ok())))
}

fn total_bytes(stamps: &[FileStamp]) -> u64 {
    stamps.iter().map(|&(bytes, _)| bytes).sum()
}
