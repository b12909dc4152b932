//! Shares examples out by their token counts, over ranks or micro-batches.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Divides the indices of `sizes` into `groups` of nearly equal total, each in ascending order.
pub fn balance(sizes: &[usize], groups: usize) -> Vec<Vec<usize>> {
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&index| Reverse(sizes[index]));
    let mut members = vec![Vec::new(); groups];
    let mut lightest: BinaryHeap<_> = (0..groups).map(|group| Reverse((0, group))).collect();
    for index in largest_first {
        if let Some(Reverse((total, group))) = lightest.pop() {
            members[group].push(index);
            lightest.push(Reverse((total + sizes[index], group)));
        }
    }
    members.iter_mut().for_each(|group| group.sort_unstable());
    members
}

/// Few and even micro-batches of at most `limit` tokens. A larger example is alone in its own.
pub fn micro_batches(sizes: &[usize], limit: usize) -> Vec<Vec<usize>> {
    let fits = |group: &Vec<usize>| {
        group.len() == 1 || group.iter().map(|&index| sizes[index]).sum::<usize>() <= limit
    };
    let mut count = sizes.iter().map(|&size| size.min(limit)).sum::<usize>().div_ceil(limit);
    loop {
        let groups = balance(sizes, count.min(sizes.len()));
        if groups.iter().all(fits) {
            return groups;
        }
        count += 1 + count / 16;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn micro_batches_are_even() {
        assert_eq!(micro_batches(&[500, 400, 100, 200], 1000), [vec![0, 2], vec![1, 3]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_example_is_in_one_micro_batch_within_the_limit(
            sizes in prop::collection::vec(1usize..300, 0..60),
            limit in 1usize..700,
        ) {
            let groups = micro_batches(&sizes, limit);
            for group in &groups {
                let total: usize = group.iter().map(|&index| sizes[index]).sum();
                prop_assert!(group.len() == 1 || (1..=limit).contains(&total));
            }
            let mut all = groups.concat();
            all.sort_unstable();
            prop_assert_eq!(all, (0..sizes.len()).collect::<Vec<_>>());
        }
    }
}
