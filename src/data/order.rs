//! The order of examples. Checkpoints rely on it, so it uses no generator that a dependency
//! could change: it is a Fisher-Yates shuffle driven by SplitMix64.

/// A stream that no epoch uses, so that the split is unrelated to the order of training.
const SPLIT_STREAM: u64 = u64::MAX;
const SAMPLE_STREAM: u64 = u64::MAX - 1;

/// The indices `0..len` in the order in which `epoch` (from 0) visits them.
pub fn epoch_order(len: usize, seed: u64, epoch: u64, shuffle: bool) -> Vec<usize> {
    let mut order: Vec<usize> = (0..len).collect();
    if shuffle {
        let mut state = mix(mix(seed) ^ epoch);
        for last in (1..len).rev() {
            order.swap(last, draw_below(last as u64 + 1, &mut state) as usize);
        }
    }
    order
}

/// `count` random indices of `0..len`, in ascending order.
pub(super) fn held_out(len: usize, count: usize, seed: u64) -> Vec<usize> {
    let mut held = epoch_order(len, seed, SPLIT_STREAM, true).split_off(len - count);
    held.sort_unstable();
    held
}

/// Picks records at random from a stream of known length, in one pass.
pub(super) struct Sampler {
    wanted: u64,
    left: u64,
    state: u64,
}

impl Sampler {
    /// It takes all if more are `wanted` than there are `records`.
    pub fn new(wanted: u64, records: u64, seed: u64) -> Self {
        Self { wanted, left: records, state: mix(mix(seed) ^ SAMPLE_STREAM) }
    }

    pub fn takes_next(&mut self) -> bool {
        let takes = draw_below(self.left, &mut self.state) < self.wanted;
        self.wanted -= u64::from(takes);
        self.left = self.left.saturating_sub(1);
        takes
    }
}

fn draw_below(bound: u64, state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    ((u128::from(mix(*state)) * u128::from(bound)) >> 64) as u64
}

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_never_changes_between_releases() {
        assert_eq!(epoch_order(10, 42, 0, true), [0, 3, 5, 7, 9, 8, 2, 1, 4, 6]);
        assert_eq!(epoch_order(10, 42, 1, true), [6, 5, 1, 4, 7, 3, 2, 9, 8, 0]);
        assert_eq!(epoch_order(4, 42, 1, false), [0, 1, 2, 3]);
    }

    #[test]
    fn every_order_of_three_is_equally_likely() {
        let mut counts = std::collections::BTreeMap::new();
        for epoch in 0..6000 {
            *counts.entry(epoch_order(3, 7, epoch, true)).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        // Four standard deviations of a count around 1000.
        assert!(counts.values().all(|count| (885..1115).contains(count)), "{counts:?}");
    }
}
