//! Byte-pair encoding: keep joining the neighbours of lowest rank, the leftmost on a tie.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

/// For a pair of ids, the rank of joining them and the id that results.
pub(super) type Merges = FxHashMap<(u32, u32), (u32, u32)>;

/// The id of a symbol that joins nothing.
pub(super) const NO_TOKEN: u32 = u32::MAX;
const NO_SYMBOL: usize = usize::MAX;

struct Symbol {
    id: u32,
    end: usize,
    previous: usize,
    next: usize,
    /// The rank and result of joining the next symbol.
    merge: Option<(u32, u32)>,
}

/// One word as it is merged. Its buffers are reused for the next.
#[derive(Default)]
pub(super) struct Word {
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Reverse<(u32, usize)>>,
}

impl Word {
    /// Adds a symbol that ends at byte `end` of the text.
    pub fn push(&mut self, id: u32, end: usize) {
        let index = self.symbols.len();
        let previous = index.checked_sub(1).unwrap_or(NO_SYMBOL);
        self.symbols.push(Symbol { id, end, previous, next: index + 1, merge: None });
    }

    /// Merges the word, gives `emit` the id and end of each token, and starts a new word.
    pub fn finish(&mut self, merges: &Merges, mut emit: impl FnMut(u32, usize)) {
        for index in 1..self.symbols.len() {
            self.consider(index - 1, merges);
        }
        while let Some(Reverse((rank, left))) = self.queue.pop() {
            // An entry is stale once either side has been merged with something else.
            let Some((_, id)) = self.symbols[left].merge.filter(|merge| merge.0 == rank) else {
                continue;
            };
            let right = self.symbols[left].next;
            let Symbol { end, next, .. } = self.symbols[right];
            self.symbols[right].merge = None;
            let previous = self.symbols[left].previous;
            self.symbols[left] = Symbol { id, end, previous, next, merge: None };
            if let Some(following) = self.symbols.get_mut(next) {
                following.previous = left;
            }
            self.consider(left, merges);
            if previous != NO_SYMBOL {
                self.consider(previous, merges);
            }
        }
        let mut index = 0;
        while let Some(symbol) = self.symbols.get(index) {
            emit(symbol.id, symbol.end);
            index = symbol.next;
        }
        self.symbols.clear();
    }

    fn consider(&mut self, left: usize, merges: &Merges) {
        let Some(right) = self.symbols.get(self.symbols[left].next) else { return };
        let merge = merges.get(&(self.symbols[left].id, right.id)).copied();
        self.symbols[left].merge = merge;
        if let Some((rank, _)) = merge {
            self.queue.push(Reverse((rank, left)));
        }
    }
}
