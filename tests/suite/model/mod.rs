//! Families, checkpoints, adapters and merging.

mod adapters;
mod checkpoints;
mod families;
mod generation;
mod hub;
mod merge;
mod python;
mod sharing;
pub mod support;
mod trained;
