//! The records that `val_size` takes out of the training data.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::dataset::Dataset;
use super::order;
use crate::args::{Plan, ValSize};

/// Records in groups that are trained on or held out together.
pub struct HoldOut<'a> {
    all: &'a Dataset,
    /// Each record's examples, and the number of its group.
    records: Vec<(Range<usize>, usize)>,
    groups: usize,
}

pub struct Divided {
    pub train: Dataset,
    pub eval: Dataset,
    /// The records in `eval`.
    pub held: u64,
}

impl<'a> HoldOut<'a> {
    /// Groups the records that several sets make of one row of a file, perhaps from other columns.
    pub fn by_row(all: &'a Dataset) -> Self {
        let uses = all.paths().zip(0..).map(|(path, file)| (path.canonicalize().ok(), file));
        let uses = uses.into_group_map().into_values().filter(|files| files.len() > 1);
        let first_use: HashMap<u32, u32> = uses
            .flat_map(|files| files.clone().into_iter().zip(std::iter::repeat(files[0])))
            .collect();

        let (mut numbers, mut groups) = (HashMap::new(), 0);
        let number = |examples: Range<usize>| {
            let origin = all.entry(examples.start).origin();
            let group = match first_use.get(&origin.file) {
                Some(&file) => *numbers.entry((file, origin.row)).or_insert(groups),
                None => groups,
            };
            groups = groups.max(group + 1);
            (examples, group)
        };
        let records = all.records().into_iter().map(number).collect();
        Self { all, records, groups }
    }

    /// Each record alone, as released checkpoints have it. `None` if that is no different.
    pub fn by_record(&self) -> Option<Self> {
        let groups = self.records.len();
        let records = self.records.iter().map(|(examples, _)| examples.clone()).zip(0..);
        (groups > self.groups).then(|| Self { all: self.all, records: records.collect(), groups })
    }

    pub fn divide(&self, size: ValSize, plan: &Plan) -> Result<Divided> {
        let most = plan.data.max_eval_samples.unwrap_or(usize::MAX);
        let count = count(size, self.groups)?.min(most);
        let held = order::held_out(self.groups, count, plan.run.data_seed);
        let side = |is_held| {
            let held = &held;
            self.records
                .iter()
                .filter(move |(_, group)| held.binary_search(group).is_ok() == is_held)
        };
        let [train, eval] = [false, true].map(|is_held| {
            self.all.select(side(is_held).flat_map(|(examples, _)| examples.clone()))
        });
        Ok(Divided { train, eval, held: side(true).count() as u64 })
    }
}

fn count(size: ValSize, records: usize) -> Result<usize> {
    let count = match size {
        // Rounds up as transformers does. The epsilon keeps 0.07 × 100 from becoming 8.
        ValSize::Share(share) => (share * records as f64 - 1e-9).ceil().max(1.0) as usize,
        ValSize::Count(count) => count,
    };
    ensure!(
        count < records,
        "`val_size` holds out {count} of the {records} usable records, which leaves none to train on"
    );
    Ok(count)
}
