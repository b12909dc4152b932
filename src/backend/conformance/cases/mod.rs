//! The cases, a file for each family of operations.
//!
//! Sizes are awkward on purpose, or cross a tile or chunk boundary. Each case stays small enough for
//! an interpreter of GPU code.

mod activation;
mod attention;
mod checksum;
mod copy;
mod delta;
mod dora;
mod experts;
mod linear;
mod loss;
mod norm;
mod optimizer;
mod quantize;
mod rotary;

use anyhow::Result;

use super::case::Case;
use super::rig::Fill::{Input, Random, Unwritten, Values};
use super::rig::Rig;
use super::rig::Strides::{Padded, Ragged};
use super::tolerance::Tolerance::{Chained, Exact, Rounded, Saturated};
use crate::backend::{DType::F32, Matrix};

pub fn all() -> Vec<Case> {
    [
        copy::cases(),
        quantize::cases(),
        norm::cases(),
        linear::cases(),
        dora::cases(),
        experts::cases(),
        rotary::cases(),
        attention::cases(),
        delta::cases(),
        activation::cases(),
        loss::cases(),
        optimizer::cases(),
        checksum::cases(),
    ]
    .concat()
}
