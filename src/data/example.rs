//! One training example.

use crate::model::Sequence;

/// An example is never split across steps or passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Example<'a> {
    Single(Sequence<'a>),
    /// Each is the same prompt and then its own answer, with labels on all of the answer.
    Pair {
        chosen: Sequence<'a>,
        rejected: Sequence<'a>,
    },
}

impl<'a> Example<'a> {
    /// The one sequence, or the chosen and then the rejected.
    pub fn sequences(self) -> impl Iterator<Item = Sequence<'a>> {
        let (first, second) = match self {
            Self::Single(sequence) => (sequence, None),
            Self::Pair { chosen, rejected } => (chosen, Some(rejected)),
        };
        std::iter::once(first).chain(second)
    }

    pub fn tokens(self) -> usize {
        self.sequences().map(|sequence| sequence.ids.len()).sum()
    }
}
