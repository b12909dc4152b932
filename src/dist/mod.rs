//! Several processes that train one model.
//!
//! `place` says what a process is, and `launcher` starts a machine's ranks. They find and admit each
//! other in `rendezvous`, and keep a control `channel` to rank 0, over which each one's `pulse`
//! reaches the `watchdog`. The rest of the program sees only a [`Group`].

mod admission;
mod channel;
mod group;
mod launcher;
mod links;
mod nccl;
mod place;
mod pulse;
mod rendezvous;
mod watchdog;
mod wire;

pub use channel::Announce;
pub use group::{Group, Meter};
pub use launcher::launch;
pub use place::{Machine, Place, Role, Seat, Share};
pub use pulse::{Beat, Phase};
pub use watchdog::{Finding, Watchdog};

/// `rank 3`, or `ranks 1, 3`, with a long list cut short.
pub fn name_ranks(ranks: &[usize]) -> String {
    const MOST_NAMED: usize = 8;
    let named: Vec<String> = ranks.iter().take(MOST_NAMED).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", named[0]),
        ..=MOST_NAMED => format!("ranks {}", named.join(", ")),
        all => format!("ranks {} and {} more", named.join(", "), all - MOST_NAMED),
    }
}
