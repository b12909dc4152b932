//! The 4-bit NormalFloat format, as bitsandbytes stores it.

use std::ops::Range;

use super::{Matrix, runs};

/// Weights that share a scale. Blocks run over the matrix flattened by rows.
pub const BLOCK: usize = 64;

/// Scales that share a second-level scale under double quantisation.
pub const GROUP: usize = 256;

/// The value of each code, as a share of its block's scale.
pub const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The largest float32 share of a block's maximum that each code stands for.
pub fn upper_bounds() -> [f32; 16] {
    std::array::from_fn(|code| {
        let above = LEVELS.get(code + 1).map_or(f64::INFINITY, |&level| level.into());
        let midpoint = f64::from(LEVELS[code]).midpoint(above);
        let rounded = midpoint as f32;
        if f64::from(rounded) > midpoint { rounded.next_down() } else { rounded }
    })
}

/// A quantised `[rows, cols]` matrix. Element `i` is `LEVELS[code] * scale[i / BLOCK]`, computed in
/// float32 and then rounded to the compute type.
#[derive(Clone, Copy, Debug)]
pub struct Nf4Weight {
    pub rows: usize,
    pub cols: usize,
    /// `U8 [1, ⌈rows·cols / 2⌉]`; the first of two codes is the high nibble.
    pub codes: Matrix,
    pub scales: Scales,
}

impl Nf4Weight {
    /// That of nested scales, or else 0.
    pub fn offset(&self) -> f32 {
        match self.scales {
            Scales::Plain(_) => 0.0,
            Scales::Nested { offset, .. } => offset,
        }
    }

    /// The rows of each of its [`Self::pieces`] but the last: about half a million weights, in whole
    /// groups of blocks.
    pub fn piece_rows(&self) -> usize {
        let fewest = ((BLOCK * GROUP) >> self.cols.trailing_zeros()).max(1);
        ((1 << 19) / self.cols).max(1).next_multiple_of(fewest).min(self.rows)
    }

    /// Runs of rows, each as a matrix of its own that is small enough to dequantise in a cache.
    pub fn pieces(self) -> impl Iterator<Item = (Range<usize>, Self)> {
        runs(self.rows, self.piece_rows()).map(move |rows| {
            let (start, end) = (rows.start * self.cols, rows.end * self.cols);
            let own = |all: Matrix, each: usize| all.slice_cols(start / each..end.div_ceil(each));
            let scales = match self.scales {
                Scales::Plain(scales) => Scales::Plain(own(scales, BLOCK)),
                Scales::Nested { codes, group_scales, map, offset } => Scales::Nested {
                    codes: own(codes, BLOCK),
                    group_scales: own(group_scales, BLOCK * GROUP),
                    map,
                    offset,
                },
            };
            (rows.clone(), Self { rows: rows.len(), codes: own(self.codes, 2), scales, ..self })
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Scales {
    /// `F32 [1, blocks]`.
    Plain(Matrix),
    /// Scale `b` is `map[codes[b]] * group_scales[b / GROUP] + offset`, with two roundings.
    Nested {
        /// `U8 [1, blocks]`.
        codes: Matrix,
        /// `F32 [1, ⌈blocks / GROUP⌉]`.
        group_scales: Matrix,
        /// `F32 [1, 256]`.
        map: Matrix,
        offset: f32,
    },
}

/// Matrices of one shape, each quantised on its own.
#[derive(Clone, Copy, Debug)]
pub struct Nf4Stack {
    /// Its views, but for the map, are contiguous and have a row for each matrix.
    pub matrices: Nf4Weight,
    /// Contiguous `F32 [matrices, 1]`: the offset of each one's nested scales, and unread otherwise.
    pub offsets: Matrix,
}

impl Nf4Stack {
    pub fn count(&self) -> usize {
        self.offsets.rows
    }

    /// `offset` is the matrix's entry of [`Self::offsets`].
    pub fn matrix(&self, index: usize, offset: f32) -> Nf4Weight {
        let own = |view: Matrix| view.slice_rows(index..index + 1);
        let scales = match self.matrices.scales {
            Scales::Plain(scales) => Scales::Plain(own(scales)),
            Scales::Nested { codes, group_scales, map, .. } => {
                Scales::Nested { codes: own(codes), group_scales: own(group_scales), map, offset }
            }
        };
        Nf4Weight { codes: own(self.matrices.codes), scales, ..self.matrices }
    }
}
