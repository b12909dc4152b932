//! Makes one training set of several, by their weights and sample counts.
//!
//! It follows the hold-out, so no record that is repeated lies on both sides of that.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::dataset::Dataset;
use super::order::Sampler;
use super::sources::FileGroup;
use crate::args::{Data, MixStrategy};

/// Each takes some tens of bytes while the sets are mixed.
const MAX_REPEATS: usize = 20_000_000;

/// The examples of one record.
type Examples = Range<usize>;

pub struct Mixture<'a> {
    groups: &'a [FileGroup],
    data: &'a Data,
    /// Each set's share of an epoch, unless they are simply joined.
    shares: Option<Vec<f64>>,
}

impl<'a> Mixture<'a> {
    pub fn new(groups: &'a [FileGroup], data: &'a Data) -> Result<Self> {
        let sets = groups.len();
        let mut weights = Vec::from_iter(groups.iter().filter_map(|group| group.weight));
        ensure!(
            weights.is_empty() || data.interleave_probs.is_empty(),
            "interleave_probs and the weights in `datasets` both give the shares; keep one"
        );
        ensure!(
            weights.is_empty() || weights.len() == sets,
            "{} of the {sets} training sets have a weight; list all in `datasets`, each with one",
            weights.len()
        );
        weights.extend(&data.interleave_probs);
        if weights.is_empty() && data.mix_strategy != MixStrategy::Concat {
            weights = vec![1.0; sets];
        }
        ensure!(
            weights.is_empty() || weights.len() == sets,
            "interleave_probs has {} shares for {sets} training sets; give one for each",
            weights.len()
        );
        let sum: f64 = weights.iter().sum();
        let shares = Vec::from_iter(weights.iter().map(|weight| weight / sum));
        ensure!(shares.iter().all(|it| it.is_normal()), "the sets' weights are too far apart");
        Ok(Self { groups, data, shares: (shares.len() > 1).then_some(shares) })
    }

    /// Whether an epoch is simply every record once, in the files' order.
    pub fn is_plain(&self) -> bool {
        self.shares.is_none() && self.groups.iter().all(|group| group.repeats_to().is_none())
    }

    /// An epoch's records and what each set gives to it; `None` if they are those of `train`.
    pub fn mix(
        &self,
        train: &Dataset,
        held_out: Option<&Dataset>,
        seed: u64,
    ) -> Result<Option<(Dataset, Vec<String>)>> {
        if self.is_plain() {
            return Ok(None);
        }
        let distinct = self.by_set(train);
        let held_out = held_out.map(|set| self.by_set(set));
        let mut sizes = Vec::new();
        for (index, (group, records)) in self.groups.iter().zip(&distinct).enumerate() {
            let name = &group.name;
            ensure!(!records.is_empty(), "{name} has no record left to train on; leave it out");
            let held = held_out.as_ref().map_or(0, |sets| sets[index].len());
            sizes.push(group.repeats_to().map_or(records.len(), |wanted| wanted - held));
        }
        let counts = self.counts(&sizes);
        let most = distinct.iter().map(Vec::len).sum::<usize>() + MAX_REPEATS;
        ensure!(
            [&sizes, &counts]
                .iter()
                .all(|it| it.iter().copied().fold(0, usize::saturating_add) <= most),
            "the mixture repeats records more than the limit of 20 million times; lower \
             num_samples, or give the small sets a larger share"
        );

        let mut turns = Vec::new();
        for (set, records) in distinct.iter().enumerate() {
            let records = resized(records, sizes[set], seed);
            let records = match self.data.mix_strategy {
                MixStrategy::Concat => resized(&records, counts[set], seed),
                _ => records.into_iter().cycle().take(counts[set]).collect(),
            };
            let time = |turn| self.shares.as_ref().map_or(0.0, |it| (turn as f64 + 0.5) / it[set]);
            turns.extend(records.into_iter().enumerate().map(|(turn, it)| (time(turn), set, it)));
        }
        turns.sort_by(|a, b| a.0.total_cmp(&b.0));
        turns.truncate(self.data.max_train_samples.unwrap_or(usize::MAX));

        let given = turns.iter().counts_by(|&(_, set, _)| set);
        let line = |(set, group): (usize, &FileGroup)| {
            let count = given.get(&set).copied().unwrap_or(0);
            let percent = 100.0 * count as f64 / turns.len() as f64;
            format!(
                "{}: {count} an epoch ({percent:.1}%) from {} records",
                group.name,
                distinct[set].len()
            )
        };
        let lines = self.groups.iter().enumerate().map(line).collect();
        Ok(Some((train.select(turns.into_iter().flat_map(|(_, _, examples)| examples)), lines)))
    }

    /// How many records each set gives, if it has so many.
    fn counts(&self, sizes: &[usize]) -> Vec<usize> {
        let Some(shares) = &self.shares else { return sizes.to_vec() };
        let totals = sizes.iter().zip(shares).map(|(&size, share)| size as f64 / share);
        let total = match self.data.mix_strategy {
            MixStrategy::Concat => sizes.iter().sum::<usize>() as f64,
            MixStrategy::InterleaveUnder => totals.fold(f64::INFINITY, f64::min),
            MixStrategy::InterleaveOver => totals.fold(0.0, f64::max),
            MixStrategy::InterleaveOnce => return sizes.to_vec(),
        };
        shares.iter().map(|share| (share * total).round() as usize).collect()
    }

    fn by_set(&self, dataset: &Dataset) -> Vec<Vec<Examples>> {
        let sets = self.groups.iter().enumerate();
        let of_file = Vec::from_iter(sets.flat_map(|(set, it)| it.files.iter().map(move |_| set)));
        let mut records = vec![Vec::new(); self.groups.len()];
        for examples in dataset.records() {
            records[of_file[dataset.entry(examples.start).origin().file as usize]].push(examples);
        }
        records
    }
}

/// All the records as often as they fit into `count`, and then a random few.
fn resized(records: &[Examples], count: usize, seed: u64) -> Vec<Examples> {
    let rest = count % records.len();
    let mut sampler = Sampler::new(rest as u64, records.len() as u64, seed);
    let rounds = records.iter().cycle().take(count - rest);
    rounds.chain(records.iter().filter(|_| sampler.takes_next())).cloned().collect()
}
