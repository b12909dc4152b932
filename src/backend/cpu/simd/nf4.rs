//! Expands NF4 codes through a table of each block's 16 values.

mod blocks;

use std::ops::Range;

use half::f16;

pub use blocks::Nf4Rows;

use super::Simd;
use super::convert::round_to_bf16;
use crate::backend::DType;
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::Isa;
use crate::backend::cpu::Memory;
use crate::backend::cpu::view::{View, prefetch};
use crate::backend::nf4::{BLOCK, GROUP, LEVELS, Nf4Weight, Scales};

/// How many rows ahead the codes are fetched. A block of columns takes too little from each row
/// for the processor to see the pattern.
const ROWS_AHEAD: usize = 16;

#[derive(Clone, Copy)]
enum BlockScales<'a> {
    Plain(&'a [f32]),
    Nested { codes: &'a [u8], group_scales: &'a [f32], map: &'a [f32], offset: f32 },
}

/// A block of a quantised matrix.
#[derive(Clone, Copy)]
pub struct Nf4View<'a> {
    codes: &'a [u8],
    scales: BlockScales<'a>,
    /// The type that the values are rounded to.
    rounding: DType,
    /// The index of the first element, and the elements from one row to the next.
    first: usize,
    stride: usize,
    pub shape: (usize, usize),
}

impl<'a> Nf4View<'a> {
    pub fn new(memory: &'a Memory, weight: Nf4Weight, rounding: DType) -> Self {
        let scales = match weight.scales {
            Scales::Plain(scales) => BlockScales::Plain(memory.view(scales).elements()),
            Scales::Nested { codes, group_scales, map, offset } => BlockScales::Nested {
                codes: memory.view(codes).elements(),
                group_scales: memory.view(group_scales).elements(),
                map: memory.view(map).elements(),
                offset,
            },
        };
        let codes = memory.view(weight.codes).elements();
        let shape = (weight.rows, weight.cols);
        Self { codes, scales, rounding, first: 0, stride: weight.cols, shape }
    }

    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let first = self.first + rows.start * self.stride + cols.start;
        Self { first, shape: (rows.len(), cols.len()), ..self }
    }

    /// Whether each row is exactly one block.
    pub fn is_one_block_wide(&self) -> bool {
        self.shape.1 == BLOCK && (self.first | self.stride).is_multiple_of(BLOCK)
    }

    /// Starts fetching the code and the scale of an element, if it exists.
    #[inline(always)]
    fn prefetch(&self, index: usize) {
        prefetch(self.codes.as_ptr().wrapping_add(index / 2));
        prefetch(match self.scales {
            BlockScales::Plain(scales) => scales.as_ptr().wrapping_add(index / BLOCK).cast(),
            BlockScales::Nested { codes, .. } => codes.as_ptr().wrapping_add(index / BLOCK),
        });
    }

    #[inline(always)]
    fn scale(&self, block: usize) -> f32 {
        match self.scales {
            BlockScales::Plain(scales) => scales[block],
            BlockScales::Nested { codes, group_scales, map, offset } => {
                map[usize::from(codes[block])] * group_scales[block / GROUP] + offset
            }
        }
    }

    /// The codes and the scale of a row that is one block.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn row_block(&self, row: usize) -> (&'a [u8; BLOCK / 2], f32) {
        let first = self.first + row * self.stride;
        self.prefetch(first + 2 * ROWS_AHEAD * self.stride);
        (&self.codes.as_chunks().0[first / BLOCK], self.scale(first / BLOCK))
    }

    fn element(&self, index: usize) -> f32 {
        let code = self.codes[index / 2] >> (4 - 4 * (index % 2)) & 15;
        round(LEVELS[usize::from(code)] * self.scale(index / BLOCK), self.rounding)
    }

    /// Gives whole blocks to `expand`, and the ragged ends of rows element by element to `single`.
    #[inline(always)]
    fn expand_into<T: bytemuck::Pod>(
        &self,
        to: View<'_>,
        expand: impl Fn(&[u8; BLOCK / 2], f32, &mut [T; BLOCK]),
        single: impl Fn(f32) -> T,
    ) {
        let codes = self.codes.as_chunks().0;
        for row in 0..to.rows() {
            let first = self.first + row * self.stride;
            let ahead = first + ROWS_AHEAD * self.stride;
            to.update(
                row,
                #[inline(always)]
                |to: &mut [T]| {
                    let cols = to.len();
                    let (head, rest) = to.split_at_mut(cols.min(first.wrapping_neg() % BLOCK));
                    let (blocks, tail) = rest.as_chunks_mut();
                    for (index, to) in blocks.iter_mut().enumerate() {
                        let block = first.div_ceil(BLOCK) + index;
                        self.prefetch(ahead + index * BLOCK);
                        expand(&codes[block], self.scale(block), to);
                    }
                    for (first, end) in [(first, head), (first + cols - tail.len(), tail)] {
                        for (index, to) in end.iter_mut().enumerate() {
                            *to = single(self.element(first + index));
                        }
                    }
                },
            );
        }
    }
}

#[inline(always)]
fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::Bf16 => f32::from_bits(round_to_bf16(value)),
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::F32 | DType::U32 | DType::U8 => value,
    }
}

impl Simd {
    /// `to` has the operand type.
    pub fn dequantize(self, from: &Nf4View<'_>, to: View<'_>) {
        assert_eq!(from.shape, to.shape());
        match self.0 {
            // SAFETY: the processor has the instructions.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 if to.dtype() == DType::Bf16 => unsafe { x86::to_bf16(from, to) },
            // SAFETY: the processor has the instructions.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => unsafe { x86::to_f32_avx512(from, to) },
            // SAFETY: the processor has the instructions.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => unsafe {
                use super::vector::{BF16, F16, F32};
                match from.rounding {
                    DType::Bf16 => x86::to_f32_avx2::<BF16>(from, to),
                    DType::F16 => x86::to_f32_avx2::<F16>(from, to),
                    DType::F32 | DType::U32 | DType::U8 => x86::to_f32_avx2::<F32>(from, to),
                }
            },
            _ => to_f32(from, to),
        }
    }

    /// [`Simd::dequantize`] to bf16 and [`Simd::interleave`] in one, for a source one block wide.
    pub fn dequantize_pairs(self, from: &Nf4View<'_>, to: View<'_>) {
        assert!(from.is_one_block_wide() && to.shape() == (from.shape.0.div_ceil(2), BLOCK));
        match self.0 {
            // SAFETY: the processor has the instructions.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => unsafe { x86::to_pairs(from, to) },
            isa => unreachable!("{isa:?} has no bf16 operands"),
        }
    }
}

fn to_f32(from: &Nf4View<'_>, to: View<'_>) {
    let expand = |codes: &[u8; BLOCK / 2], scale: f32, to: &mut [f32; BLOCK]| {
        let table = LEVELS.map(|level| round(level * scale, from.rounding));
        for (to, &code) in to.as_chunks_mut().0.iter_mut().zip(codes) {
            *to = [table[usize::from(code >> 4)], table[usize::from(code & 15)]];
        }
    };
    from.expand_into(to, expand, |value| value);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use bytemuck::cast;
    use half::bf16;

    use super::super::vector::Vector;
    use super::super::vector::x86::Avx2;
    use super::*;

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn to_bf16(from: &Nf4View<'_>, to: View<'_>) {
        // SAFETY: both types are 512 plain bits.
        let levels = unsafe { transmute::<[f32; 16], __m512>(LEVELS) };
        let expand = |codes: &[u8; BLOCK / 2], scale: f32, to: &mut [bf16; BLOCK]| {
            let values = _mm512_mul_ps(levels, _mm512_set1_ps(scale));
            // The table stands twice, so that the fifth bit of an index does not matter.
            // SAFETY: both types are 512 plain bits.
            let table =
                unsafe { transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(values, values)) };
            for (to, &codes) in to.as_chunks_mut::<32>().0.iter_mut().zip(codes.as_chunks::<16>().0)
            {
                let bytes = _mm512_cvtepu8_epi32(cast(codes));
                let indices =
                    _mm512_or_si512(_mm512_srli_epi32::<4>(bytes), _mm512_slli_epi32::<16>(bytes));
                let values = _mm512_permutexvar_epi16(indices, table);
                // SAFETY: both types are 512 plain bits.
                *to = unsafe { transmute::<__m512i, [bf16; 32]>(values) };
            }
        };
        from.expand_into(to, expand, bf16::from_f32);
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn to_pairs(from: &Nf4View<'_>, to: View<'_>) {
        // SAFETY: both types are 512 plain bits.
        let levels = unsafe { transmute::<[f32; 16], __m512>(LEVELS) };
        // The byte of codes that each column needs, in both halves of its word, and its shift.
        let bytes = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
        let bytes = _mm512_or_si512(bytes, _mm512_slli_epi32::<16>(bytes));
        let shifts = _mm512_set1_epi64(0x0004_0004);
        for pair in 0..to.rows() {
            let (even, even_scale) = from.row_block(2 * pair);
            let has_odd = 2 * pair + 1 < from.shape.0;
            let (odd, odd_scale) = if has_odd { from.row_block(2 * pair + 1) } else { (even, 0.0) };
            let even_values = _mm512_mul_ps(levels, _mm512_set1_ps(even_scale));
            let odd_values = _mm512_mul_ps(levels, _mm512_set1_ps(odd_scale));
            // The even row's 16 values, and then the odd row's.
            // SAFETY: both types are 512 plain bits.
            let table = unsafe {
                transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd_values, even_values))
            };
            to.update(pair, |to: &mut [u32]| {
                for (index, to) in to.as_chunks_mut::<16>().0.iter_mut().enumerate().take(4) {
                    let spread = |codes: &[u8; BLOCK / 2]| {
                        _mm512_set1_epi64(cast(codes.as_chunks::<8>().0[index]))
                    };
                    let codes = _mm512_shuffle_epi8(spread(even), bytes);
                    let codes =
                        _mm512_mask_shuffle_epi8(codes, 0xcccc_cccc_cccc_cccc, spread(odd), bytes);
                    let codes =
                        _mm512_and_si512(_mm512_srlv_epi16(codes, shifts), _mm512_set1_epi16(15));
                    let indices = _mm512_or_si512(codes, _mm512_set1_epi32(16 << 16));
                    // SAFETY: both types are 512 plain bits.
                    *to = unsafe {
                        transmute::<__m512i, [u32; 16]>(_mm512_permutexvar_epi16(indices, table))
                    };
                }
            });
        }
    }

    /// `map` is not always inlined, and is then not vectorised.
    #[inline(always)]
    fn round_each_to_bf16<const N: usize>(mut values: [f32; N]) -> [f32; N] {
        for value in &mut values {
            *value = round(*value, DType::Bf16);
        }
        values
    }

    #[target_feature(enable = "avx512f,avx512bw")]
    pub fn to_f32_avx512(from: &Nf4View<'_>, to: View<'_>) {
        // SAFETY: both types are 512 plain bits.
        let vector = |values| unsafe { transmute::<[f32; 16], __m512>(values) };
        // SAFETY: as above.
        let floats = |values| unsafe { transmute::<__m512, [f32; 16]>(values) };
        // The byte of codes that each lane needs, and its shift.
        let bytes = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
        let shifts = _mm512_set1_epi64(4);
        let expand = |codes: &[u8; BLOCK / 2], scale: f32, to: &mut [f32; BLOCK]| {
            let values = _mm512_mul_ps(vector(LEVELS), _mm512_set1_ps(scale));
            let table = match from.rounding {
                DType::Bf16 => vector(round_each_to_bf16(floats(values))),
                DType::F16 => _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)),
                DType::F32 | DType::U32 | DType::U8 => values,
            };
            for (to, &codes) in to.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
                let codes =
                    _mm512_shuffle_epi8(_mm512_set1_epi64(i64::from_le_bytes(codes)), bytes);
                *to = floats(_mm512_permutexvar_ps(_mm512_srlv_epi32(codes, shifts), table));
            }
        };
        from.expand_into(to, expand, |value| value);
    }

    #[target_feature(enable = "avx2,f16c")]
    pub fn to_f32_avx2<const TYPE: u8>(from: &Nf4View<'_>, to: View<'_>) {
        let expand = |codes: &[u8; BLOCK / 2], scale: f32, to: &mut [f32; BLOCK]| {
            // SAFETY: the processor has the instructions, and a block is two runs.
            unsafe {
                let table = Avx2::table::<TYPE>(scale);
                let first = Avx2::look_up::<TYPE>(table, codes.as_ptr());
                let second = Avx2::look_up::<TYPE>(table, codes[Avx2::RUN_BYTES..].as_ptr());
                *to = transmute::<[[Avx2; 4]; 2], [f32; BLOCK]>([first, second]);
            }
        };
        from.expand_into(to, expand, |value| value);
    }
}
