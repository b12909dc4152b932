//! Small float32 matrices in a thread's working memory, and the arithmetic on them. Their
//! rows are whole vectors.

use std::hint::black_box;

use super::{CHUNK, PerToken};
use crate::backend::DType::F32;
use crate::backend::cpu::simd::math::multiply_add;
use crate::backend::cpu::simd::{Left, Panel, Simd, vectorized};
use crate::backend::cpu::view::{Arena, LINE, View, runs};

/// Hands out matrices, or only adds up their sizes, so that one function says both.
pub struct Allocator<'a> {
    arena: Option<Arena<'a>>,
    words: usize,
}

impl<'a> Allocator<'a> {
    pub fn of(arena: Arena<'a>) -> Self {
        Self { arena: Some(arena), words: 0 }
    }

    pub fn measure(layout: impl FnOnce(&mut Allocator<'_>)) -> usize {
        let mut allocator = Allocator { arena: None, words: 0 };
        layout(&mut allocator);
        allocator.words
    }

    pub fn matrix(&mut self, rows: usize, cols: usize) -> View<'a> {
        self.words += View::padded_words(rows, cols, F32);
        match &mut self.arena {
            Some(arena) => arena.matrix(rows, cols, F32),
            None => View::vector(&mut []),
        }
    }

    /// For a matrix whose padding nothing writes.
    pub fn zeros(&mut self, rows: usize, cols: usize) -> View<'a> {
        let matrix = self.matrix(rows, cols);
        matrix.clear();
        matrix
    }
}

/// `left · right`. Columns of `left` beyond the rows of `right` are padding.
pub fn times<'a>(left: View<'a>, right: View<'a>) -> (Left<'a>, Panel<'a>) {
    (Left::new(left.slice_cols(0..right.rows())), panel(right))
}

/// The first `rows` rows of `leftᵀ · right`.
pub fn transposed_times<'a>(left: View<'a>, rows: usize, right: View<'a>) -> (Left<'a>, Panel<'a>) {
    (panel(left).transposed(rows), panel(right))
}

fn panel(words: View<'_>) -> Panel<'_> {
    Panel { words, dtype: F32, next: 0 }
}

/// Writes `fromᵀ` into `scratch`, with any values in the columns up to a whole vector.
pub fn transpose<'a>(simd: Simd, from: View<'_>, scratch: View<'a>) -> View<'a> {
    let to = scratch.block(0..from.cols(), 0..from.rows().next_multiple_of(LINE));
    for rows in runs(from.rows(), LINE) {
        simd.transpose(from.slice_rows(rows.clone()), to.slice_cols(rows.start..rows.start + LINE));
    }
    to
}

vectorized! {
    /// `to[t] = factors[t] · from[t]`
    pub fn scale_rows(from: View<'_>, factors: &PerToken, to: View<'_>) {
        for (row, &factor) in (0..to.rows()).zip(factors) {
            let from: &[f32] = from.values(row);
            to.update(row, |to: &mut [f32]| {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = factor * from);
            });
        }
    }

    /// For up to a chunk of rows. All are first brought down to a vector each: one row's sum across
    /// its lanes would otherwise hold up the next row.
    pub fn row_dots(left: View<'_>, right: View<'_>) -> PerToken {
        let mut partials = [[0.0; LINE]; CHUNK];
        for (row, sums) in (0..left.rows()).zip(&mut partials) {
            *sums = lane_dots::<FUSED>(left.values(row), right.values(row));
        }
        let mut dots = [0.0; CHUNK];
        for (dot, sums) in dots.iter_mut().zip(black_box(&partials)) {
            *dot = sums.iter().sum();
        }
        dots
    }

    /// Of all the elements of two contiguous matrices.
    pub fn inner_product(left: View<'_>, right: View<'_>) -> f32 {
        black_box(lane_dots::<FUSED>(left.elements(), right.elements())).iter().sum()
    }
}

#[inline(always)]
fn lane_dots<const FUSED: bool>(left: &[f32], right: &[f32]) -> [f32; LINE] {
    let mut sums = [0.0; LINE];
    for (left, right) in left.as_chunks::<LINE>().0.iter().zip(right.as_chunks::<LINE>().0) {
        for lane in 0..LINE {
            sums[lane] = multiply_add::<FUSED>(left[lane], right[lane], sums[lane]);
        }
    }
    sums
}
