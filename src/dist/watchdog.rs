//! Tells frozen and stuck ranks from slow ones. It has no clock: it is told how much time passes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Heartbeat, RankPhase, name_ranks};

/// Shorter than `STUCK`, because the others may be stuck on account of a frozen rank.
const FROZEN: Duration = Duration::from_secs(40);
const STUCK: Duration = Duration::from_secs(50);
const STALLED_LINKS: Duration = Duration::from_secs(20);
/// transformers' default `ddp_timeout`, for a wait on the GPU, which may hide any amount of work.
const LONG_WAIT: Duration = Duration::from_secs(1800);

/// Each with a sentence that names the ranks and their phase.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hang {
    Frozen(String),
    Stuck(String),
    StalledLinks(String),
}

#[derive(Default)]
struct RankStatus {
    beat: Heartbeat,
    /// Since the last beat, and since the last that differed from the one before.
    silent: Duration,
    idle: Duration,
}

pub struct Watchdog {
    ranks: BTreeMap<usize, RankStatus>,
    /// A stated `ddp_timeout`, which replaces every limit after which a live rank is ended.
    timeout: Option<Duration>,
    /// Whether stalled links lead to a restart, and not yet to the end.
    may_restart: bool,
}

impl Watchdog {
    pub fn new(
        ranks: impl IntoIterator<Item = usize>,
        timeout: Option<Duration>,
        may_restart: bool,
    ) -> Self {
        let ranks = ranks.into_iter().map(|rank| (rank, RankStatus::default())).collect();
        Self { ranks, timeout, may_restart }
    }

    pub fn hear(&mut self, rank: usize, beat: Heartbeat) {
        let watched = self.ranks.entry(rank).or_default();
        let idle = if watched.beat == beat { watched.idle } else { Duration::ZERO };
        *watched = RankStatus { beat, silent: Duration::ZERO, idle };
    }

    pub fn phase(&self, rank: usize) -> RankPhase {
        self.ranks.get(&rank).map(|watched| watched.beat.phase).unwrap_or_default()
    }

    pub fn advance(&mut self, time: Duration) -> Option<Hang> {
        for watched in self.ranks.values_mut() {
            watched.silent += time;
            watched.idle += time;
        }
        let sentence = |picks: &dyn Fn(&RankStatus) -> bool, fault: &str, limit: Duration| {
            let (ranks, beat) = self.pick(picks)?;
            Some(format!("{ranks} {fault} for {} s while {}", limit.as_secs(), beat.phase))
        };
        if let Some(frozen) = sentence(&|it| it.silent >= FROZEN, "gave no sign of life", FROZEN) {
            return Some(Hang::Frozen(frozen));
        }
        let idle = |picks: &dyn Fn(&RankStatus) -> bool, limit: Duration| {
            let is_idle = |it: &RankStatus| !it.beat.waiting && it.idle >= limit && picks(it);
            sentence(&is_idle, "made no progress", limit)
        };
        // While one rank is slow or silent, the others cannot blame the links.
        let is_blocked = |it: &RankStatus, limit| {
            (it.beat.waiting || it.idle >= limit) && it.silent < STALLED_LINKS / 2
        };
        for (phase, limit) in
            [(RankPhase::TestingLinks, STALLED_LINKS), (RankPhase::Connecting, STUCK)]
        {
            let limit = self.timeout.filter(|_| !self.may_restart).unwrap_or(limit);
            let all_blocked = self.ranks.values().all(|it| is_blocked(it, limit));
            if let Some(stalled) = idle(&|it| it.beat.phase == phase && all_blocked, limit) {
                return Some(Hang::StalledLinks(stalled));
            }
        }
        let [short, long] = [STUCK, LONG_WAIT].map(|limit| self.timeout.unwrap_or(limit));
        for (on_gpu, limit) in [(false, short), (true, long)] {
            let picks = |it: &RankStatus| {
                it.beat.on_gpu == on_gpu && !self.is_excused(it.beat.phase, limit)
            };
            if let Some(stuck) = idle(&picks, limit) {
                return Some(Hang::Stuck(stuck));
            }
        }
        let all_wait = self.ranks.values().all(|it| it.beat.waiting && it.idle >= STUCK);
        sentence(&|_| all_wait, "waited for each other", STUCK).map(Hang::Stuck)
    }

    /// Whether a rank has shown no progress for this long, though it waits for no other.
    pub fn has_idled(&self, time: Duration) -> bool {
        self.ranks.values().any(|it| !it.beat.waiting && it.idle >= time)
    }

    /// The ranks that are at work, and how far the first of them is.
    pub fn awaited(&self) -> Option<String> {
        let (ranks, beat) = self.pick(&|it| !it.beat.waiting)?;
        let percent = beat.percent.map(|percent| format!(", {percent}%")).unwrap_or_default();
        Some(format!("{ranks}: {}{percent}", beat.phase))
    }

    /// In these phases a rank may be blocked, inside NCCL or on the lock of a shared cache, by
    /// another that is getting on.
    fn is_excused(&self, phase: RankPhase, limit: Duration) -> bool {
        use RankPhase::{Connecting, Downloading, PreparingData, TestingLinks};
        let progresses =
            |it: &RankStatus| it.beat.phase == phase && !it.beat.waiting && it.idle < limit;
        matches!(phase, Connecting | TestingLinks | PreparingData | Downloading)
            && self.ranks.values().any(progresses)
    }

    fn pick(&self, picks: &dyn Fn(&RankStatus) -> bool) -> Option<(String, &Heartbeat)> {
        let ranks: Vec<usize> =
            self.ranks.iter().filter(|it| picks(it.1)).map(|it| *it.0).collect();
        Some((name_ranks(&ranks), &self.ranks[ranks.first()?].beat))
    }
}
