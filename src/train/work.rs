//! A set of examples, packed on the host into the micro-batches that the engine runs.

use super::objective::Score;
use super::split::{deal, micro_batches};
use crate::data::Example;
use crate::dist::Seat;
use crate::model::Architecture;
use crate::model::decoder::Batch;

#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    pub example: Example<'a>,
    /// DPO's reference cross-entropies.
    pub reference: [f64; 2],
}

/// What a step's dropout masks follow from, beside the tokens.
pub fn dropout_key(seed: u64, step: u64) -> u64 {
    let hash = blake3::hash([seed, step].map(u64::to_le_bytes).as_flattened());
    u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]))
}

pub struct MicroBatch {
    pub batch: Batch,
    /// For each sequence, its example's place in the work, and its own place in the example.
    pub owners: Vec<(usize, usize)>,
}

pub struct Work {
    /// This rank's share, which may be empty. The other fields cover all ranks.
    pub micro_batches: Vec<MicroBatch>,
    /// One for each example, with all filled in that needs no pass.
    pub blank_scores: Vec<Score>,
    pub tokens: u64,
}

impl Work {
    pub fn pack(
        architecture: &Architecture,
        items: &[Item<'_>],
        most_tokens: usize,
        seat: Seat,
        dropout_key: Option<u64>,
    ) -> Self {
        let sizes: Vec<usize> = items.iter().map(|item| item.example.tokens()).collect();
        let own = deal(&sizes, seat.ranks).swap_remove(seat.rank);
        let own_sizes: Vec<usize> = own.iter().map(|&index| sizes[index]).collect();
        let pack = |members: Vec<usize>| {
            let (mut batch, mut owners) = (Batch::default(), Vec::new());
            for member in members.into_iter().map(|place| own[place]) {
                for (side, sequence) in items[member].example.sequences().enumerate() {
                    batch.push(architecture, sequence, dropout_key);
                    owners.push((member, side));
                }
            }
            MicroBatch { batch: batch.sharing_prefixes(), owners }
        };
        let blank = |item: &Item<'_>| {
            let sequences = || item.example.sequences();
            let targets = sequences().map(|sequence| sequence.targets().count()).sum();
            let scored_rows = match architecture.z_loss_weight {
                0.0 => targets,
                _ => sequences().map(|sequence| sequence.ids.len() - 1).sum(),
            };
            Score { reference: item.reference, targets, scored_rows, ..Score::default() }
        };
        Self {
            micro_batches: micro_batches(&own_sizes, most_tokens).into_iter().map(pack).collect(),
            blank_scores: items.iter().map(blank).collect(),
            tokens: sizes.iter().sum::<usize>() as u64,
        }
    }
}
