//! The watchdog's verdicts, on a clock that the test turns.

use std::time::Duration;

use trainer::dist::{Hang, Heartbeat, RankPhase, Watchdog};

#[derive(Clone, Copy)]
enum Rank {
    /// Makes progress once in this many seconds.
    Works(u64),
    Waits,
    Sticks,
    /// Is in one call to its GPU.
    WaitsForGpu,
    Freezes,
}
use Rank::*;

/// The first finding in an hour, and its second.
fn watch(phase: RankPhase, ranks: &[Rank]) -> Option<(u64, Hang)> {
    watch_with(None, true, phase, ranks)
}

fn watch_with(
    timeout: Option<u64>,
    may_restart: bool,
    phase: RankPhase,
    ranks: &[Rank],
) -> Option<(u64, Hang)> {
    let mut watchdog = Watchdog::new(0..ranks.len(), timeout.map(Duration::from_secs), may_restart);
    (0..3600).find_map(|second| {
        for (number, &rank) in ranks.iter().enumerate() {
            let progress = if let Works(every) = rank { second / every } else { 0 };
            if second == 0 || !matches!(rank, Freezes) {
                let waiting = matches!(rank, Waits);
                let on_gpu = matches!(rank, WaitsForGpu);
                watchdog
                    .hear(number, Heartbeat { phase, percent: None, progress, waiting, on_gpu });
            }
        }
        Some((second + 1, watchdog.advance(Duration::from_secs(1))?))
    })
}

const PHASES: [RankPhase; 10] = [
    RankPhase::Starting,
    RankPhase::PreparingData,
    RankPhase::Downloading,
    RankPhase::LoadingWeights,
    RankPhase::CheckingDevice,
    RankPhase::Training(7),
    RankPhase::Evaluating,
    RankPhase::Generating,
    RankPhase::Saving,
    RankPhase::Restoring,
];

#[test]
fn in_every_phase_frozen_and_stuck_ranks_are_named_and_slow_ones_are_left_alone() {
    for phase in PHASES {
        let frozen = Hang::Frozen(format!("rank 1 gave no sign of life for 40 s while {phase}"));
        assert_eq!(watch(phase, &[Sticks, Freezes, Waits]), Some((40, frozen)));
        let stuck = Hang::Stuck(format!("ranks 1, 2 made no progress for 50 s while {phase}"));
        assert_eq!(watch(phase, &[Waits, Sticks, Sticks]), Some((50, stuck)));
        assert_eq!(watch(phase, &[Waits, Works(45), Waits]), None);
    }
}

#[test]
fn a_rank_may_block_behind_another_s_download_but_not_in_a_step() {
    assert_eq!(watch(RankPhase::Downloading, &[Works(1), Sticks]), None);
    assert_eq!(watch(RankPhase::Training(1), &[Works(1), Sticks]).unwrap().0, 50);
}

#[test]
fn ranks_that_all_wait_are_ended() {
    let found = watch(RankPhase::Saving, &[Waits, Waits]);
    assert!(matches!(found, Some((50, Hang::Stuck(why))) if why.contains("for each other")));
}

#[test]
fn the_links_are_blamed_only_when_no_rank_is_slow_or_frozen() {
    for (phase, limit) in [(RankPhase::TestingLinks, 20), (RankPhase::Connecting, 50)] {
        let found = watch(phase, &[Sticks, Waits, Sticks]);
        assert!(matches!(found, Some((second, Hang::StalledLinks(_))) if second == limit));
        assert!(matches!(watch(phase, &[Sticks, Freezes]), Some((40, Hang::Frozen(_)))));
        assert_eq!(watch(phase, &[Sticks, Works(1)]), None);
    }
}

#[test]
fn a_long_step_or_a_slow_collective_has_half_an_hour() {
    for ranks in [[Waits, WaitsForGpu], [WaitsForGpu, WaitsForGpu]] {
        assert_eq!(watch(RankPhase::Training(1), &ranks).unwrap().0, 1800);
    }
    let found = watch(RankPhase::Training(1), &[WaitsForGpu, Sticks]);
    assert!(matches!(found, Some((50, Hang::Stuck(why))) if why.starts_with("rank 1 ")));
}

#[test]
fn a_stated_timeout_replaces_every_limit_that_ends_a_live_rank() {
    for timeout in [7, 3000] {
        let second = |may_restart, phase, rank| {
            watch_with(Some(timeout), may_restart, phase, &[Waits, rank]).unwrap().0
        };
        assert_eq!(second(true, RankPhase::Saving, Sticks), timeout);
        assert_eq!(second(true, RankPhase::Training(1), WaitsForGpu), timeout);
        assert_eq!(second(false, RankPhase::Connecting, WaitsForGpu), timeout);
        assert_eq!(second(true, RankPhase::TestingLinks, WaitsForGpu), timeout.min(20));
        assert_eq!(second(true, RankPhase::Saving, Freezes), timeout.min(40));
    }
}
