//! Copies between float types, and sums of float32 matrices.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Simd, vectorized};
use crate::backend::DType::{Bf16, F16, F32, U8, U32};
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::Isa;
use crate::backend::cpu::view::{View, runs};

impl Simd {
    /// `to = from`, rounded to nearest.
    #[inline(always)]
    pub fn convert(self, from: View<'_>, to: View<'_>) {
        assert!(from.shape() == to.shape());
        match (from.dtype(), to.dtype()) {
            (F32, F32) => copy_words(self, from, to),
            (Bf16, Bf16) | (F16, F16) => copy_halves(from, to),
            (Bf16, F32) => bf16_to_f32(self, from, to),
            // SAFETY: the processor has the instructions, and the shapes and types are as needed.
            #[cfg(target_arch = "x86_64")]
            (F32, Bf16) if self.0 == Isa::Avx512Bf16 => unsafe { x86::f32_to_bf16(from, to) },
            (F32, Bf16) => f32_to_bf16(self, from, to),
            // SAFETY: the processor has the instructions.
            #[cfg(target_arch = "x86_64")]
            (F16, F32) if self.0 >= Isa::Avx2 => unsafe { x86::f16_to_f32(from, to) },
            (F16, F32) => f16_to_f32(from, to),
            // SAFETY: the processor has the instructions.
            #[cfg(target_arch = "x86_64")]
            (F32, F16) if self.0 >= Isa::Avx2 => unsafe { x86::f32_to_f16(from, to) },
            (F32, F16) => f32_to_f16(from, to),
            (Bf16, F16) | (F16, Bf16) => self.convert_through_f32(from, to),
            (U32 | U8, _) | (_, U32 | U8) => unreachable!("only floats are converted"),
        }
    }

    /// Reads a view of one row.
    #[inline(always)]
    pub fn read(self, from: View<'_>, to: &mut [f32]) {
        self.convert(from, View::vector(to));
    }

    /// Writes a view of one row.
    #[inline(always)]
    pub fn write(self, from: &mut [f32], to: View<'_>) {
        self.convert(View::vector(from), to);
    }

    /// `to += from` in float32. If `from` has one row, that is added to every row.
    #[inline(always)]
    pub fn add(self, from: View<'_>, to: View<'_>) {
        assert!(from.cols() == to.cols() && (from.rows() == 1 || from.rows() == to.rows()));
        add(self, from, to);
    }

    /// `values *= factor` in float32.
    #[inline(always)]
    pub fn scale(self, values: View<'_>, factor: f32) {
        scale(self, values, factor);
    }

    fn convert_through_f32(self, from: View<'_>, to: View<'_>) {
        let mut floats = [0.0; 512];
        for row in 0..from.rows() {
            for cols in runs(from.cols(), floats.len()) {
                let floats = &mut floats[..cols.len()];
                self.read(from.block(row..row + 1, cols.clone()), floats);
                self.write(floats, to.block(row..row + 1, cols));
            }
        }
    }
}

#[inline(always)]
fn each_row<From: bytemuck::Pod, To: bytemuck::Pod>(
    from: View<'_>,
    to: View<'_>,
    convert: impl Fn(&[From], &mut [To]),
) {
    for row in 0..to.rows() {
        to.update(row, |to| convert(from.values(row), to));
    }
}

fn copy_halves(from: View<'_>, to: View<'_>) {
    each_row(from, to, |from: &[u16], to| to.copy_from_slice(from));
}

vectorized! {
    /// `memcpy` moves a row of this size by `rep movsb`, which is slow on memory outside the cache.
    fn copy_words(from: View<'_>, to: View<'_>) {
        let nothing = std::hint::black_box(0);
        each_row(from, to, |from: &[u32], to: &mut [u32]| {
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = from | nothing);
        });
    }
}

fn f16_to_f32(from: View<'_>, to: View<'_>) {
    each_row(from, to, <[f16]>::convert_to_f32_slice);
}

fn f32_to_f16(from: View<'_>, to: View<'_>) {
    each_row(from, to, |from, to: &mut [f16]| to.convert_from_f32_slice(from));
}

/// The nearest bf16, the even one on a tie, in the upper half of a word.
#[inline(always)]
pub(super) fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { bits | 0x40_0000 } else { rounded }) & 0xffff_0000
}

vectorized! {
    fn bf16_to_f32(from: View<'_>, to: View<'_>) {
        each_row(from, to, |from: &[u16], to: &mut [u32]| {
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = u32::from(from) << 16);
        });
    }

    fn f32_to_bf16(from: View<'_>, to: View<'_>) {
        each_row(from, to, |from: &[f32], to: &mut [u16]| {
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = (round_to_bf16(from) >> 16) as u16);
        });
    }

    fn add(from: View<'_>, to: View<'_>) {
        for row in 0..to.rows() {
            let from: &[f32] = from.values(row.min(from.rows() - 1));
            to.update(row, |to: &mut [f32]| {
                to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
            });
        }
    }

    fn scale(values: View<'_>, factor: f32) {
        for row in 0..values.rows() {
            values.update(row, |row: &mut [f32]| row.iter_mut().for_each(|value| *value *= factor));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use bytemuck::cast;

    use super::super::first_lanes;
    use super::*;

    /// # Safety
    /// `from` is float32, and `to` is bf16 of the same shape.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub unsafe fn f32_to_bf16(from: View<'_>, to: View<'_>) {
        let (rows, cols) = from.shape();
        for row in 0..rows {
            let (from, to) = (from.address(row).cast::<f32>(), to.address(row).cast::<i16>());
            let convert = |col: usize, lanes: u32| {
                // SAFETY: the lanes select only elements of the row.
                unsafe {
                    let low = _mm512_maskz_loadu_ps(lanes as u16, from.add(col));
                    let high =
                        _mm512_maskz_loadu_ps((lanes >> 16) as u16, from.wrapping_add(col + 16));
                    let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
                    _mm512_mask_storeu_epi16(to.add(col), lanes, rounded);
                }
            };
            (0..cols / 32).for_each(|index| convert(32 * index, u32::MAX));
            if cols % 32 > 0 {
                convert(cols / 32 * 32, first_lanes(cols % 32));
            }
        }
    }

    #[target_feature(enable = "avx2,f16c")]
    pub fn f16_to_f32(from: View<'_>, to: View<'_>) {
        each_row(from, to, |from: &[f16], to: &mut [f32]| {
            let ((from, from_rest), (to, to_rest)) =
                (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = cast(_mm256_cvtph_ps(cast(from))));
            to_rest.iter_mut().zip(from_rest).for_each(|(to, from)| *to = from.to_f32());
        });
    }

    #[target_feature(enable = "avx2,f16c")]
    pub fn f32_to_f16(from: View<'_>, to: View<'_>) {
        each_row(from, to, |from: &[f32], to: &mut [f16]| {
            let ((from, from_rest), (to, to_rest)) =
                (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
            for (to, &from) in to.iter_mut().zip(from) {
                *to = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(from)));
            }
            to_rest.iter_mut().zip(from_rest).for_each(|(to, &from)| *to = f16::from_f32(from));
        });
    }
}
