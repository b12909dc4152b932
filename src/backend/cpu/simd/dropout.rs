//! Applies dropout masks, which are computed wherever they are needed and never stored.

use std::ops::Range;

use super::{Simd, vectorized};
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::Isa;
use crate::backend::cpu::view::View;
use crate::backend::{DType, Dropout, mix};

/// A block of a dropout mask. It multiplies by 0 or 1: the gain goes on rank-sized values.
#[derive(Clone, Copy)]
pub struct DropoutMask<'a> {
    dropout: &'a Dropout,
    threshold: u16,
    row_keys: &'a [u32],
    /// How far the first column's hash input lies from the row's seed.
    offset: u32,
}

impl<'a> DropoutMask<'a> {
    pub fn new(dropout: &'a Dropout, row_keys: &'a [u32]) -> Self {
        Self { dropout, threshold: dropout.threshold(), row_keys, offset: 0 }
    }

    #[inline]
    pub fn block(self, rows: Range<usize>, first_col: usize) -> Self {
        assert!(first_col.is_multiple_of(2));
        let offset = hash_input(self.offset, first_col / 2);
        Self { row_keys: &self.row_keys[rows], offset, ..self }
    }

    #[inline(always)]
    fn seed(&self, row: usize) -> u32 {
        self.dropout.row_seed(self.row_keys[row]).wrapping_add(self.offset)
    }
}

#[inline(always)]
fn hash_input(seed: u32, pair: usize) -> u32 {
    seed.wrapping_add((pair as u32).wrapping_mul(Dropout::PAIR_STEP))
}

impl Simd {
    /// `to = from` with the dropped elements zeroed. `to` has the operand type.
    pub fn convert_masked(self, from: View<'_>, mask: DropoutMask<'_>, to: View<'_>) {
        assert_eq!(from.shape(), to.shape());
        match self.0 {
            // SAFETY: the processor has the instructions, and the shapes and types are as needed.
            #[cfg(target_arch = "x86_64")]
            isa if isa >= Isa::Avx512 && [from.dtype(), to.dtype()] == [DType::Bf16; 2] => unsafe {
                x86::copy_masked(from, mask, to);
            },
            _ => {
                self.convert(from, to);
                zero_dropped(self, mask, to);
            }
        }
    }

    /// `to = addend +` the kept elements of `from`, in float32. The addend may be `to`, and `from` may
    /// be overwritten.
    pub fn add_masked(
        self,
        from: View<'_>,
        mask: DropoutMask<'_>,
        addend: Option<View<'_>>,
        to: View<'_>,
    ) {
        let fits = |view: View<'_>| view.shape() == to.shape() && view.dtype() == DType::F32;
        assert!(fits(from) && fits(to) && addend.is_none_or(fits));
        match self.0 {
            // SAFETY: the processor has the instructions, and the shapes and types are as needed.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => unsafe { x86::add_masked(from, mask, addend, to) },
            _ => {
                zero_dropped(self, mask, from);
                addend.inspect(|&addend| self.add(addend, from));
                self.convert(from, to);
            }
        }
    }
}

vectorized! {
    fn zero_dropped(mask: DropoutMask<'_>, values: View<'_>) {
        let keep = |bits: u32| if bits & 0xffff >= mask.threshold.into() { 1.0 } else { 0.0 };
        for row in 0..values.rows() {
            let seed = mask.seed(row);
            values.update(row, |values: &mut [f32]| {
                let (pairs, rest) = values.as_chunks_mut();
                for (pair, [even, odd]) in pairs.iter_mut().enumerate() {
                    let bits = mix(hash_input(seed, pair));
                    *even *= keep(bits);
                    *odd *= keep(bits >> 16);
                }
                if let [last] = rest {
                    *last *= keep(mix(hash_input(seed, pairs.len())));
                }
            });
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::super::first_lanes;
    use super::*;

    /// Calls `apply(row, col, present, kept)` with the lanes of each run of 32 columns.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn each_run(
        mask: DropoutMask<'_>,
        (rows, cols): (usize, usize),
        apply: impl Fn(usize, usize, u32, u32),
    ) {
        let splat = |value: u32| _mm512_set1_epi32(value as i32);
        let pairs = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        let offsets = _mm512_mullo_epi32(pairs, splat(Dropout::PAIR_STEP));
        let threshold = _mm512_set1_epi16(mask.threshold as i16);
        let kept = |x| {
            // This is `mix`, on 16 lanes.
            let x = _mm512_xor_si512(x, _mm512_srli_epi32::<16>(x));
            let x = _mm512_mullo_epi32(x, splat(0x7feb_352d));
            let x = _mm512_xor_si512(x, _mm512_srli_epi32::<15>(x));
            let x = _mm512_mullo_epi32(x, splat(0x846c_a68b));
            _mm512_cmpge_epu16_mask(_mm512_xor_si512(x, _mm512_srli_epi32::<16>(x)), threshold)
        };
        for row in 0..rows {
            let mut inputs = _mm512_add_epi32(splat(mask.seed(row)), offsets);
            for index in 0..cols / 32 {
                apply(row, 32 * index, u32::MAX, kept(inputs));
                inputs = _mm512_add_epi32(inputs, splat(hash_input(0, 16)));
            }
            if cols % 32 > 0 {
                apply(row, cols / 32 * 32, first_lanes(cols % 32), kept(inputs));
            }
        }
    }

    /// # Safety
    /// The views are bf16 and have one shape.
    #[target_feature(enable = "avx512f,avx512bw")]
    pub unsafe fn copy_masked(from: View<'_>, mask: DropoutMask<'_>, to: View<'_>) {
        // SAFETY: `present` selects only elements of the row.
        each_run(mask, to.shape(), |row, col, present, kept| unsafe {
            let values =
                _mm512_maskz_loadu_epi16(present, from.address(row).cast::<i16>().add(col));
            // NaN and infinity outlast a product with zero.
            let exponent = _mm512_set1_epi16(0x7f80);
            let special = _mm512_cmpeq_epi16_mask(_mm512_and_si512(values, exponent), exponent);
            let values = _mm512_maskz_mov_epi16(kept | special, values);
            _mm512_mask_storeu_epi16(to.address(row).cast::<i16>().add(col), present, values);
        });
    }

    /// # Safety
    /// The views are float32 and have one shape.
    #[target_feature(enable = "avx512f,avx512bw")]
    pub unsafe fn add_masked(
        from: View<'_>,
        mask: DropoutMask<'_>,
        addend: Option<View<'_>>,
        to: View<'_>,
    ) {
        each_run(mask, to.shape(), |row, col, present, kept| {
            for half in [0, 16] {
                let at = |view: View<'_>| view.address(row).cast::<f32>().wrapping_add(col + half);
                let (present, kept) = ((present >> half) as u16, (kept >> half) as u16);
                // SAFETY: `present` selects only elements of the row.
                unsafe {
                    let load = |view| _mm512_maskz_loadu_ps(present, at(view));
                    let sum = addend.map_or(_mm512_setzero_ps(), load);
                    let term = load(from);
                    _mm512_mask_storeu_ps(
                        at(to),
                        present,
                        _mm512_mask_add_ps(sum, kept, sum, term),
                    );
                }
            }
        });
    }
}
