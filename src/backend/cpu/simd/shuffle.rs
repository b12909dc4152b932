//! Rearranges operands into the order in which the multiplying kernel reads them.
//!
//! Both work in 32-bit words, each a float32 or a pair of bf16.

use std::ops::Range;

use super::Simd;
use crate::backend::DType;
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::Isa;
use crate::backend::cpu::view::{LINE, View};

impl Simd {
    /// `to[word][row] = from[row][word]` for up to 16 rows. `to` has 16 columns; those that no row
    /// fills get any value.
    #[inline(always)]
    pub fn transpose(self, from: View<'_>, to: View<'_>) {
        assert!((1..=LINE).contains(&from.rows()) && to.cols() == LINE && to.dtype() == DType::F32);
        assert_eq!(from.cols() * from.dtype().bytes(), 4 * to.rows());
        // SAFETY: the processor has the instructions, and the shapes were checked above.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 | Isa::Avx512Bf16 => x86::transpose_avx512(from, to),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => x86::transpose_avx2(from, to),
                _ => transpose_singly(from, to, 0..from.rows(), 0..to.rows()),
            }
        }
    }

    /// `to[pair][col] = (from[2·pair][col], from[2·pair + 1][col])` in bf16, with zeros
    /// beyond `from`, which is bf16 or float32. The columns of `to` are rounded up to 16.
    #[inline(always)]
    pub fn interleave(self, from: View<'_>, to: View<'_>) {
        assert!([DType::Bf16, DType::F32].contains(&from.dtype()) && to.dtype() == DType::F32);
        assert_eq!(to.shape(), (from.rows().div_ceil(2), from.cols().next_multiple_of(LINE)));
        match self.0 {
            // SAFETY: the processor has the instructions, and the shapes were checked above.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => unsafe { x86::interleave(from, to) },
            isa => unreachable!("{isa:?} has no bf16 operands"),
        }
    }
}

/// # Safety
/// The ranges lie within both views.
unsafe fn transpose_singly(from: View<'_>, to: View<'_>, rows: Range<usize>, words: Range<usize>) {
    for word in words {
        for row in rows.clone() {
            // SAFETY: the caller vouches for the ranges.
            unsafe {
                let value = from.address(row).cast::<u32>().add(word).read_unaligned();
                to.address(word).cast::<u32>().add(row).write(value);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::super::first_lanes;
    use super::*;

    /// # Safety
    /// The shapes are as [`Simd::transpose`] demands.
    #[target_feature(enable = "avx512f")]
    pub unsafe fn transpose_avx512(from: View<'_>, to: View<'_>) {
        let whole = if from.rows() == LINE { to.rows() / LINE } else { 0 };
        // SAFETY: each block lies within both views.
        unsafe {
            for index in 0..whole {
                transpose_block(&from, &to, index * LINE, LINE, LINE);
            }
            for first in (whole * LINE..to.rows()).step_by(LINE) {
                transpose_block(&from, &to, first, from.rows(), LINE.min(to.rows() - first));
            }
        }
    }

    /// # Safety
    /// The processor has AVX-512, and both views hold these rows and the words from `first` on.
    #[inline(always)]
    unsafe fn transpose_block(
        from: &View<'_>,
        to: &View<'_>,
        first: usize,
        rows: usize,
        words: usize,
    ) {
        // SAFETY: the lanes select only words of `from`, and `to` has a row of 16 for each word.
        unsafe {
            let mut lines = [_mm512_setzero_ps(); LINE];
            for (row, line) in lines.iter_mut().enumerate() {
                let start = from.address(row.min(rows - 1)).cast::<f32>().add(first);
                *line = _mm512_maskz_loadu_ps(first_lanes(words) as u16, start);
            }
            for (word, line) in transposed(lines).into_iter().enumerate() {
                if word < words {
                    _mm512_storeu_ps(to.address(first + word).cast(), line);
                }
            }
        }
    }

    /// Four perfect shuffles of the rows transpose 16 by 16.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn transposed(mut lines: [__m512; LINE]) -> [__m512; LINE] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        for _ in 0..4 {
            let before = lines;
            for pair in 0..LINE / 2 {
                lines[2 * pair] = _mm512_permutex2var_ps(before[pair], low, before[pair + 8]);
                lines[2 * pair + 1] = _mm512_permutex2var_ps(before[pair], high, before[pair + 8]);
            }
        }
        lines
    }

    /// # Safety
    /// The shapes are as [`Simd::transpose`] demands.
    #[target_feature(enable = "avx2")]
    pub unsafe fn transpose_avx2(from: View<'_>, to: View<'_>) {
        let (rows, words) = (from.rows() / 8 * 8, to.rows() / 4 * 4);
        for word in (0..words).step_by(4) {
            for row in (0..rows).step_by(8) {
                let at = |row| from.address(row).cast::<f32>().wrapping_add(word);
                // SAFETY: the block of 8 rows and 4 words lies within `from`.
                let load =
                    |index| unsafe { _mm256_loadu2_m128(at(row + index + 4), at(row + index)) };
                let mut lines = [load(0), load(1), load(2), load(3)];
                for _ in 0..2 {
                    let [a, b, c, d] = lines;
                    lines = [
                        _mm256_unpacklo_ps(a, c),
                        _mm256_unpackhi_ps(a, c),
                        _mm256_unpacklo_ps(b, d),
                        _mm256_unpackhi_ps(b, d),
                    ];
                }
                for (index, line) in lines.into_iter().enumerate() {
                    // SAFETY: the transposed block lies within `to`.
                    unsafe {
                        _mm256_storeu_ps(to.address(word + index).cast::<f32>().add(row), line)
                    };
                }
            }
        }
        // SAFETY: these are the edges of both views.
        unsafe {
            transpose_singly(from, to, rows..from.rows(), 0..words);
            transpose_singly(from, to, 0..from.rows(), words..to.rows());
        }
    }

    /// # Safety
    /// The shapes are as [`Simd::interleave`] demands.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub unsafe fn interleave(from: View<'_>, to: View<'_>) {
        let (rows, cols) = from.shape();
        let is_f32 = from.dtype() == DType::F32;
        // Where each pair's halves are: in one rounded vector, or in two loaded ones.
        let first = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        let second = _mm512_add_epi32(first, _mm512_set1_epi32(if is_f32 { 16 } else { 32 }));
        let low = _mm512_or_si512(first, _mm512_slli_epi32::<16>(second));
        let high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
        let pair_up = |pair: usize, col: usize, even_lanes: u32, odd_lanes: u32| {
            let at = |row| from.address(row).wrapping_add(col * if is_f32 { 4 } else { 2 });
            // SAFETY: the lanes select only elements of `from`, and `to` has a whole vector wherever
            // a column of `from` falls.
            unsafe {
                let to = to.address(pair).cast::<u32>().add(col).cast::<__m512i>();
                if is_f32 {
                    let even = _mm512_maskz_loadu_ps(even_lanes as u16, at(2 * pair).cast());
                    let odd = _mm512_maskz_loadu_ps(odd_lanes as u16, at(2 * pair + 1).cast());
                    let both = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd, even));
                    return _mm512_storeu_si512(to, _mm512_permutexvar_epi16(low, both));
                }
                let even = _mm512_maskz_loadu_epi16(even_lanes, at(2 * pair).cast());
                let odd = _mm512_maskz_loadu_epi16(odd_lanes, at(2 * pair + 1).cast());
                _mm512_storeu_si512(to, _mm512_permutex2var_epi16(even, low, odd));
                if even_lanes >> LINE != 0 {
                    _mm512_storeu_si512(to.add(1), _mm512_permutex2var_epi16(even, high, odd));
                }
            }
        };
        for col in (0..cols).step_by(if is_f32 { LINE } else { 2 * LINE }) {
            let lanes = first_lanes(cols - col);
            (0..rows / 2).for_each(|pair| pair_up(pair, col, lanes, lanes));
            if rows % 2 == 1 {
                pair_up(rows / 2, col, lanes, 0);
            }
        }
    }
}
