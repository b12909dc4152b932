//! Records that are both trained and held out, which make a model look better than it is.

use std::collections::HashMap;
use std::fmt;

use super::dataset::Dataset;

const MAX_NAMED: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Overlap {
    /// The held-out records whose tokens and labels are also those of a training record.
    pub records: usize,
    /// The locations of the first few, each with that of the matching training record.
    pub first: Vec<(String, String)>,
}

impl Overlap {
    pub(super) fn of(train: &Dataset, held_out: &Dataset) -> Option<Self> {
        let held_out = held_out.last_of_each_record(usize::MAX);
        let mut same: HashMap<_, _> =
            held_out.entries().map(|entry| (entry.digest, None)).collect();
        for (index, entry) in train.entries().enumerate() {
            same.get_mut(&entry.digest).map(|first| first.get_or_insert(index));
        }
        let both = held_out.entries().enumerate();
        let both =
            Vec::from_iter(both.filter_map(|(index, entry)| Some((index, same[&entry.digest]?))));
        let named = |&(held, trained)| {
            (held_out.origin(held).to_string(), train.origin(trained).to_string())
        };
        let first = both.iter().take(MAX_NAMED).map(named).collect();
        (!both.is_empty()).then_some(Self { records: both.len(), first })
    }
}

impl fmt::Display for Overlap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let records = match self.records {
            1 => "1 record is".into(),
            count => format!("{count} records are"),
        };
        write!(f, "note: {records} also in the training data, so the scores are too good")?;
        for (held_out, trained) in &self.first {
            write!(f, "\n  {held_out} is the same as {trained}")?;
        }
        match self.records - self.first.len() {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more"),
        }
    }
}
