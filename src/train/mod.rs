//! Training: `setup` checks and plans, `engine` computes, and `run` is the loop with its guard.

pub mod bench;
mod checksum;
pub mod engine;
pub mod fetch;
pub mod guard;
pub mod hardware;
pub mod memory;
pub mod objective;
pub mod optimizer;
pub mod run;
mod scaler;
pub mod schedule;
pub mod setup;
mod shards;
mod split;
mod stop_token;
pub mod work;
