//! One head's keys or values, copied out of the fused rows once for all the queries that read them.
//!
//! Where they lie, they are a whole row of every head apart. That wastes the cache, whose sets they
//! then share, and hides them from the processor's prefetching.

use std::ops::Range;

use crate::backend::DType;
use crate::backend::cpu::pack::{Packable::Dense, Packer, panel_words, steps};
use crate::backend::cpu::simd::{Left, Panel, Simd};
use crate::backend::cpu::view::{Arena, View, run, runs};

/// Copied while as many again are being fetched.
const RUN: usize = 16;

/// To be multiplied along the channels.
#[derive(Clone, Copy)]
pub struct HeadRows<'a>(View<'a>);

impl<'a> HeadRows<'a> {
    pub fn words(dtype: DType, longest: usize, size: usize) -> usize {
        View::padded_words(longest, size, dtype)
    }

    pub fn copy(simd: Simd, from: View<'_>, buffer: &'a mut [f32]) -> Self {
        let to = View::padded(buffer, from.rows(), from.cols(), simd.operand_type(from.dtype()));
        for (index, rows) in runs(from.rows(), RUN).enumerate() {
            from.slice_rows(run(from.rows(), RUN, index + 1)).prefetch();
            simd.convert(from.slice_rows(rows.clone()), to.slice_rows(rows));
        }
        Self(to)
    }

    pub fn view(self) -> View<'a> {
        self.0
    }

    pub fn of(self, keys: &Range<usize>) -> Left<'a> {
        Left::new(self.0.slice_rows(keys.clone()))
    }
}

/// To be summed over the positions.
#[derive(Clone, Copy)]
pub struct HeadColumns<'a>(Panel<'a>);

impl<'a> HeadColumns<'a> {
    pub fn words(dtype: DType, longest: usize, size: usize) -> usize {
        panel_words(longest, size, dtype)
    }

    pub fn pack(packer: &mut Packer<'_>, from: View<'_>, buffer: &'a mut [f32]) -> Self {
        Self(packer.panel(&Dense(from), &mut Arena(buffer)))
    }

    /// `keys` starts at an even position.
    pub fn of(self, keys: &Range<usize>) -> Panel<'a> {
        self.0.slice_steps(steps(keys.start, self.0.dtype)..steps(keys.end, self.0.dtype))
    }
}
