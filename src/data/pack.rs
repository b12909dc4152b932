//! Pre-training: documents, each ending in EOS, joined and cut into blocks.

use anyhow::{Context, Result};

use super::cache::WRITING;
use super::dataset::Dataset;
use super::progress::{OnProgress, meter};
use super::store::{IndexEntry, Origin, StoreWriter, Stored};

/// Writes every token of `records` once, or without `joins` the first block of each document.
/// Pre-tokenised records stay as they are.
pub fn pack(
    records: &Dataset,
    block_size: usize,
    joins: bool,
    writer: &mut StoreWriter,
    progress: OnProgress,
) -> Result<()> {
    let bytes = |tokens: u64| tokens * size_of::<u32>() as u64;
    let advance = meter("joining documents", bytes(records.total_tokens()), progress);
    let documents = records.entries().filter(|entry| entry.is_document());
    let mut unwritten: usize = documents.map(IndexEntry::tokens).sum();
    let mut block = Vec::new();
    let mut block_origin = Origin::default();
    for (index, entry) in records.entries().enumerate() {
        let example = records.example(index);
        if !entry.is_document() {
            let stored = Stored::labelled(example, entry.prompt_length as usize);
            writer.push(&stored, entry.origin()).context(WRITING)?;
            continue;
        }
        let ids = example.sequences().flat_map(|document| document.ids);
        if !joins {
            let stored = Stored::document(&Vec::from_iter(ids.copied().take(block_size)));
            writer.push(&stored, entry.origin()).context(WRITING)?;
            advance(bytes(entry.tokens() as u64));
            continue;
        }
        for &id in ids {
            if block.is_empty() {
                block_origin = entry.origin();
            }
            block.push(id);
            if block.len() == next_block_size(unwritten, block_size) {
                writer.push(&Stored::document(&block), block_origin).context(WRITING)?;
                advance(bytes(block.len() as u64));
                unwritten -= block.len();
                block.clear();
            }
        }
    }
    Ok(())
}

/// A last block of one token would have no target, so the block before it gives up one.
fn next_block_size(unwritten: usize, block_size: usize) -> usize {
    if unwritten == block_size + 1 { block_size - 1 } else { block_size.min(unwritten) }
}
