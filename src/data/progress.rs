//! Progress reports from data preparation.

use std::sync::atomic::{AtomicU64, Ordering};

/// Takes the stage, then its bytes so far and in all. Called often, and from any thread.
pub type OnProgress<'a> = &'a (dyn Fn(&'static str, u64, u64) + Sync);

/// Hashing the data files or the cache.
pub const CHECKING: &str = "checking data";

/// Adds up the work of several threads on one stage: each passes the bytes that it has finished.
pub fn meter(stage: &'static str, total: u64, report: OnProgress) -> impl Fn(u64) + Sync {
    let done = AtomicU64::new(0);
    move |bytes| report(stage, done.fetch_add(bytes, Ordering::Relaxed) + bytes, total)
}
