//! Progress reports from data preparation.

use std::sync::atomic::{AtomicU64, Ordering};

/// Called often, and from any thread.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) + Sync);

/// `done` and `total` are bytes, and start again with each stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub stage: Stage,
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Hashing the data files or the cache.
    Checking,
    Tokenising,
    Packing,
    /// Another process is preparing the same data, and the figures are its own.
    Waiting,
}

impl Stage {
    pub fn label(self) -> &'static str {
        match self {
            Self::Checking => "checking data",
            Self::Tokenising => "tokenising",
            Self::Packing => "joining documents",
            Self::Waiting => "waiting for another process to prepare the data",
        }
    }
}

/// Adds up the work of several threads on one stage.
pub(super) struct ProgressMeter<'a> {
    stage: Stage,
    done: AtomicU64,
    total: u64,
    report: OnProgress<'a>,
}

impl<'a> ProgressMeter<'a> {
    pub fn new(stage: Stage, total: u64, report: OnProgress<'a>) -> Self {
        Self { stage, done: AtomicU64::new(0), total, report }
    }

    pub fn advance(&self, bytes: u64) {
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        (self.report)(Progress { stage: self.stage, done, total: self.total });
    }
}
