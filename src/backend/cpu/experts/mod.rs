//! A mixture of experts.

pub mod linear;
pub mod route;
pub mod scale;

use std::ops::Range;

use anyhow::{Result, ensure};

use super::memory::Memory;
use crate::backend::Matrix;

/// Each expert that has any of the `rows` sorted rows, with its own.
fn busy_experts(
    memory: &Memory,
    offsets: Matrix,
    rows: usize,
) -> Result<Vec<(usize, Range<usize>)>> {
    let offsets = memory.view(offsets).elements::<u32>();
    let covers = offsets.first() == Some(&0) && offsets.last() == Some(&(rows as u32));
    ensure!(covers && offsets.is_sorted(), "the experts' offsets do not divide {rows} rows");
    let ranges = offsets.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize);
    Ok(ranges.enumerate().filter(|(_, rows)| !rows.is_empty()).collect())
}
