//! Tokenised examples, as the training loop sees them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::example::Example;
use super::file::{DataFile, Location};
use super::store::{IndexEntry, Store};

/// Examples in file order, mapped from the cache. It is never empty, and each example but a
/// prompt has a target.
/// Cloning is cheap. An index past `len()` panics.
#[derive(Clone)]
pub struct Dataset {
    pub(super) store: Arc<Store>,
    files: Arc<[DataFile]>,
    /// The store's entries that belong to it; `None` is all of them.
    rows: Option<Arc<[usize]>>,
}

impl Dataset {
    pub(super) fn new(store: Store, files: Arc<[DataFile]>) -> Self {
        Self { store: Arc::new(store), files, rows: None }
    }

    pub(super) fn select(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        let rows = indices.into_iter().map(|index| self.row(index)).collect();
        Self { rows: Some(rows), ..self.clone() }
    }

    /// The range of examples that each record became.
    pub(super) fn records(&self) -> Vec<Range<usize>> {
        let continued = &self.store.counts.continued;
        let lasts =
            (0..self.len()).filter(|&index| continued.binary_search(&self.row(index)).is_err());
        lasts.scan(0, |start, last| Some(std::mem::replace(start, last + 1)..last + 1)).collect()
    }

    /// The last example of each of the first `most` records.
    pub(super) fn last_of_each_record(&self, most: usize) -> Self {
        self.select(self.records().iter().take(most).map(|examples| examples.end - 1))
    }

    /// How many of the store's examples lost their stop token to a length limit.
    pub(super) fn lost_stop(&self) -> usize {
        self.store.counts.lost_stop as usize
    }

    fn row(&self, index: usize) -> usize {
        self.rows.as_ref().map_or(index, |rows| rows[index])
    }

    pub(super) fn files(&self) -> &Arc<[DataFile]> {
        &self.files
    }

    pub(super) fn entry(&self, index: usize) -> &IndexEntry {
        &self.store.entries()[self.row(index)]
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &IndexEntry> {
        (0..self.len()).map(|index| self.entry(index))
    }

    #[expect(clippy::len_without_is_empty, reason = "a dataset is never empty")]
    pub fn len(&self) -> usize {
        self.rows.as_ref().map_or(self.store.entries().len(), |rows| rows.len())
    }

    pub fn example(&self, index: usize) -> Example<'_> {
        self.store.example(self.entry(index))
    }

    /// The length of an example (of a pair, both sequences), read from the index alone.
    pub fn tokens(&self, index: usize) -> usize {
        self.entry(index).tokens()
    }

    /// The number of labelled positions in an example, read from the index alone.
    pub fn targets(&self, index: usize) -> usize {
        self.entry(index).targets as usize
    }

    pub fn origin(&self, index: usize) -> Location<'_> {
        let origin = self.entry(index).origin();
        self.files[origin.file as usize].at(origin.line)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }

    pub fn longest_sequence(&self) -> usize {
        self.entries().flat_map(|entry| entry.lengths).max().unwrap_or(0) as usize
    }

    pub fn longest_example(&self) -> usize {
        self.entries().map(IndexEntry::tokens).max().unwrap_or(0)
    }

    pub fn total_tokens(&self) -> u64 {
        self.entries().map(|entry| entry.tokens() as u64).sum()
    }

    pub fn total_targets(&self) -> u64 {
        self.entries().map(|entry| u64::from(entry.targets)).sum()
    }

    /// A hash, in hexadecimal, of the ids and labels in order: the same wherever they came from.
    pub fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for entry in self.entries() {
            hasher.update(&entry.digest);
        }
        hasher.finalize().to_string()
    }
}
