//! The file that holds tokenised examples, and its memory map.
//!
//! In order: the tokens (each sequence's ids, then its labels), one `IndexEntry` an example, the
//! `Counts` as JSON, and a `Footer`. Numbers are in the byte order of the machine.

mod prompt;

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use memmap2::Mmap;
use rayon::prelude::*;

use super::example::Example;
use super::records::Counts;
use crate::model::Sequence;

const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct IndexEntry {
    /// Where its tokens begin, in words.
    start: u64,
    line: u64,
    row: u64,
    /// A hash of its ids and labels.
    pub digest: [u8; 16],
    /// The second is 0 unless it is a pair.
    pub lengths: [u32; 2],
    pub targets: u32,
    /// The tokens before the last answer.
    pub prompt_length: u32,
    file: u32,
    /// 1 for a text for pre-training, whose ids serve as its labels and are stored once.
    is_document: u32,
}

/// The record that an example comes from.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// Among the dataset's files.
    pub file: u32,
    pub line: u64,
    /// From 0 in the whole file. Several records may start on one line.
    pub row: u64,
}

impl IndexEntry {
    pub fn origin(&self) -> Origin {
        Origin { file: self.file, line: self.line, row: self.row }
    }

    pub fn tokens(&self) -> usize {
        self.lengths[0] as usize + self.lengths[1] as usize
    }

    pub fn is_document(&self) -> bool {
        self.is_document == 1
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Footer {
    entries_at: u64,
    counts_at: u64,
    /// A hash of every byte before it.
    checksum: [u8; 32],
}

/// An example in its stored form. Building it is the costly part, and runs on all cores.
pub struct Stored {
    entry: IndexEntry,
    words: Vec<u32>,
}

impl Stored {
    pub fn labelled(example: Example, prompt_length: usize) -> Self {
        let prompt_length = prompt_length as u32;
        Self::new(example, IndexEntry { prompt_length, ..IndexEntry::zeroed() })
    }

    pub fn document(ids: &[u32]) -> Self {
        let example = Example::Single(Sequence { ids, labels: cast_slice(ids) });
        Self::new(example, IndexEntry { is_document: 1, ..IndexEntry::zeroed() })
    }

    pub fn digest(&self) -> [u8; 16] {
        self.entry.digest
    }

    /// The ids of its one or two sequences.
    pub fn ids(&self) -> [&[u32]; 2] {
        let [first, second] = self.entry.lengths.map(|length| length as usize);
        [&self.words[..first], &self.words[self.words.len() - 2 * second..][..second]]
    }

    /// Fills in what `entry` says of the tokens.
    fn new(example: Example, mut entry: IndexEntry) -> Self {
        let mut words = Vec::with_capacity(2 * example.tokens());
        let mut hasher = blake3::Hasher::new();
        for (length, sequence) in entry.lengths.iter_mut().zip(example.sequences()) {
            *length = sequence.ids.len() as u32;
            entry.targets += sequence.targets().count() as u32;
            hasher.update(cast_slice(sequence.ids)).update(cast_slice(sequence.labels));
            words.extend_from_slice(sequence.ids);
            if entry.is_document == 0 {
                words.extend_from_slice(cast_slice(sequence.labels));
            }
        }
        hasher.update(cast_slice(&entry.lengths)).finalize_xof().fill(&mut entry.digest);
        Self { entry, words }
    }
}

pub struct StoreWriter<'a> {
    file: &'a File,
    tokens: BufWriter<&'a File>,
    /// Kept on disk until the end, so that memory does not grow with the data.
    entries: BufWriter<File>,
    words: u64,
}

impl<'a> StoreWriter<'a> {
    /// Both files must be empty, readable and writable.
    pub fn new(file: &'a File, scratch: File) -> Self {
        let tokens = BufWriter::with_capacity(1 << 20, file);
        Self { file, tokens, entries: BufWriter::new(scratch), words: 0 }
    }

    pub fn push(&mut self, example: &Stored, origin: Origin) -> io::Result<()> {
        let Origin { file, line, row } = origin;
        let entry = IndexEntry { start: self.words, file, line, row, ..example.entry };
        self.words += example.words.len() as u64;
        self.tokens.write_all(cast_slice(&example.words))?;
        self.entries.write_all(bytes_of(&entry))
    }

    pub fn finish(mut self, counts: &Counts) -> io::Result<()> {
        let out = &mut self.tokens;
        if self.words % 2 == 1 {
            // Entries are aligned to two words.
            out.write_all(&[0; WORD])?;
        }
        let entries_at = out.stream_position()?;
        let mut entries = self.entries.into_inner()?;
        entries.rewind()?;
        io::copy(&mut entries, out)?;
        let counts_at = out.stream_position()?;
        serde_json::to_writer(&mut *out, counts)?;
        out.write_all(cast_slice(&[entries_at, counts_at]))?;
        let checksum = content_hash(self.file, out.stream_position()?, &|_| {})?;
        out.write_all(checksum.as_bytes())?;
        out.flush()
    }
}

pub struct Store {
    map: Mmap,
    entries: Range<usize>,
    pub counts: Counts,
}

impl Store {
    /// Opens a file from an earlier run, unless any byte of it has changed.
    pub fn verified(file: &File, passed: &(dyn Fn(u64) + Sync)) -> Result<Self> {
        let mut checksum = Footer::zeroed().checksum;
        let length = file.metadata()?.len();
        ensure!(length >= size_of::<Footer>() as u64, "it is cut short");
        let checked = length - checksum.len() as u64;
        file.read_exact_at(&mut checksum, checked)?;
        ensure!(content_hash(file, checked, passed)? == checksum, "its checksum is wrong");
        Self::open(file)
    }

    /// Opens a file that a `StoreWriter` has finished, and that has no name.
    pub fn open(file: &File) -> Result<Self> {
        // SAFETY: no other process can open a file with no name, and this one has done writing.
        let map = unsafe { Mmap::map(file) }.context("mapping the tokens into memory")?;
        let footer_at = map.len() - size_of::<Footer>();
        let footer: Footer = bytemuck::pod_read_unaligned(&map[footer_at..]);
        let entries = footer.entries_at as usize..footer.counts_at as usize;
        let counts = serde_json::from_slice(&map[entries.end..footer_at])?;
        Ok(Self { map, entries, counts })
    }

    pub fn entries(&self) -> &[IndexEntry] {
        cast_slice(&self.map[self.entries.clone()])
    }

    pub fn example(&self, entry: &IndexEntry) -> Example<'_> {
        let words: &[u32] = cast_slice(&self.map[..self.entries.start]);
        let sequence = |start: usize, length: usize| {
            let labels_at = if entry.is_document() { start } else { start + length };
            let labels = cast_slice(&words[labels_at..][..length]);
            Sequence { ids: &words[start..][..length], labels }
        };
        let start = entry.start as usize;
        match entry.lengths.map(|length| length as usize) {
            [length, 0] => Example::Single(sequence(start, length)),
            [chosen, rejected] => Example::Pair {
                chosen: sequence(start, chosen),
                rejected: sequence(start + 2 * chosen, rejected),
            },
        }
    }
}

/// A hash of a file's first `length` bytes, on all cores. It reads instead of mapping, which would
/// count the whole file as this process's memory.
pub fn content_hash(
    file: &File,
    length: u64,
    passed: &(dyn Fn(u64) + Sync),
) -> io::Result<blake3::Hash> {
    const CHUNK: u64 = 1 << 20;
    let hash_chunk = |buffer: &mut Vec<u8>, index: u64| {
        buffer.resize(CHUNK.min(length - index * CHUNK) as usize, 0);
        file.read_exact_at(buffer, index * CHUNK)?;
        passed(buffer.len() as u64);
        Ok(*blake3::hash(buffer).as_bytes())
    };
    let chunks = (0..length.div_ceil(CHUNK)).into_par_iter().map_init(Vec::new, hash_chunk);
    Ok(blake3::hash(chunks.collect::<io::Result<Vec<_>>>()?.as_flattened()))
}
