//! The vectors of x86-64.
//!
//! Every `unsafe` block here rests on what the callers of [`Vector`] and [`Kernel`] promise.

#![allow(clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::super::first_lanes;
use super::*;

#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn on_avx2<const TYPE: u8>(kernel: &impl Kernel) {
    unsafe { kernel.run::<Avx2, TYPE>() }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub unsafe fn on_avx512<const TYPE: u8>(kernel: &impl Kernel) {
    unsafe { kernel.run::<Avx512, TYPE>() }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn on_pairs(kernel: &impl Kernel) {
    unsafe { kernel.run::<Bf16Pairs, BF16>() }
}

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

impl Avx2 {
    /// `levels · scale`, rounded to nearest, and to even on a tie.
    #[inline(always)]
    unsafe fn scaled<const TYPE: u8>(levels: __m256, scale: f32) -> __m256 {
        // Rounding the bits of some other NaNs would carry into the sign.
        let scale = if TYPE == BF16 && scale.is_nan() { f32::NAN } else { scale };
        unsafe {
            let values = _mm256_mul_ps(levels, _mm256_set1_ps(scale));
            match TYPE {
                BF16 => {
                    let bits = _mm256_castps_si256(values);
                    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                    let raised =
                        _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
                    _mm256_castsi256_ps(_mm256_and_si256(raised, _mm256_set1_epi32(-0x10000)))
                }
                F16 => _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)),
                _ => values,
            }
        }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const MANY_REGISTERS: bool = false;
    /// Each byte of the values in a table of its own. Shuffles of bytes within a lane are quicker than
    /// those of words across lanes, which also reach only half of the values.
    type Table = [__m256i; 4];
    type Run = [Self; 4];

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load<const TYPE: u8>(from: *const u8) -> Self {
        unsafe {
            Self(match TYPE {
                BF16 => {
                    let words = _mm256_cvtepu16_epi32(from.cast::<__m128i>().read_unaligned());
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
                }
                F16 => _mm256_cvtph_ps(from.cast::<__m128i>().read_unaligned()),
                _ => from.cast::<__m256>().read_unaligned(),
            })
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(self, a: Self, b: Self) -> Self {
        unsafe { Self(_mm256_fmadd_ps(a.0, b.0, self.0)) }
    }

    #[inline(always)]
    unsafe fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
            let high = _mm256_extractf128_ps::<1>(halves);
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(halves), high))
        }
    }

    #[inline(always)]
    unsafe fn table<const TYPE: u8>(scale: f32) -> Self::Table {
        unsafe {
            let [a, b, c, d] = transmute::<[f32; 16], [__m128; 4]>(LEVELS);
            let ac = _mm256_castps_si256(Self::scaled::<TYPE>(_mm256_set_m128(c, a), scale));
            let bd = _mm256_castps_si256(Self::scaled::<TYPE>(_mm256_set_m128(d, b), scale));
            let by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let ac = _mm256_shuffle_epi8(ac, _mm256_broadcastsi128_si256(by_byte));
            let bd = _mm256_shuffle_epi8(bd, _mm256_broadcastsi128_si256(by_byte));
            let (low, high) = (_mm256_unpacklo_epi32(ac, bd), _mm256_unpackhi_epi32(ac, bd));
            [
                _mm256_permute4x64_epi64::<0b10_00_10_00>(low),
                _mm256_permute4x64_epi64::<0b11_01_11_01>(low),
                _mm256_permute4x64_epi64::<0b10_00_10_00>(high),
                _mm256_permute4x64_epi64::<0b11_01_11_01>(high),
            ]
        }
    }

    /// In their own order.
    #[inline(always)]
    unsafe fn look_up<const TYPE: u8>(table: Self::Table, codes: *const u8) -> Self::Run {
        unsafe {
            // Each lane takes every other pair of bytes, with a zero above each byte.
            let order: [u16; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
            let order = _mm256_or_si256(
                transmute::<[u16; 16], __m256i>(order),
                _mm256_set1_epi16(i16::MIN),
            );
            let bytes = _mm256_broadcastsi128_si256(codes.cast::<__m128i>().read_unaligned());
            let bytes = _mm256_shuffle_epi8(bytes, order);
            // The first code goes down, and the second into the zero.
            let indices =
                _mm256_srli_epi16::<4>(_mm256_mullo_epi16(bytes, _mm256_set1_epi16(0x1001)));
            let zero = _mm256_setzero_si256();
            let a = if TYPE == F32 { _mm256_shuffle_epi8(table[0], indices) } else { zero };
            let b = if TYPE == BF16 { zero } else { _mm256_shuffle_epi8(table[1], indices) };
            let c = _mm256_shuffle_epi8(table[2], indices);
            let d = _mm256_shuffle_epi8(table[3], indices);
            let low = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
            let high = [_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d)];
            transmute::<[__m256i; 4], [Self; 4]>([
                _mm256_unpacklo_epi16(low[0], high[0]),
                _mm256_unpackhi_epi16(low[0], high[0]),
                _mm256_unpacklo_epi16(low[1], high[1]),
                _mm256_unpackhi_epi16(low[1], high[1]),
            ])
        }
    }
}

#[derive(Clone, Copy)]
struct Avx512(__m512);

impl Avx512 {
    #[inline(always)]
    unsafe fn widened<const TYPE: u8>(halves: __m256i) -> Self {
        unsafe {
            Self(match TYPE {
                F16 => _mm512_cvtph_ps(halves),
                _ => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))),
            })
        }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const MANY_REGISTERS: bool = true;
    type Table = __m512;
    type Run = [Self; 2];

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load<const TYPE: u8>(from: *const u8) -> Self {
        unsafe {
            match TYPE {
                F32 => Self(from.cast::<__m512>().read_unaligned()),
                _ => Self::widened::<TYPE>(from.cast::<__m256i>().read_unaligned()),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_first<const TYPE: u8>(from: *const u8, count: usize) -> Self {
        let lanes = first_lanes(count) as u16;
        unsafe {
            match TYPE {
                F32 => Self(_mm512_maskz_loadu_ps(lanes, from.cast())),
                _ => Self::widened::<TYPE>(_mm256_maskz_loadu_epi16(lanes, from.cast())),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(self, a: Self, b: Self) -> Self {
        unsafe { Self(_mm512_fmadd_ps(a.0, b.0, self.0)) }
    }

    #[inline(always)]
    unsafe fn totals([Self(a), Self(b), Self(c), Self(d)]: [Self; 4]) -> [f32; 4] {
        unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let quarters =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let halves = _mm256_add_ps(
                _mm512_castps512_ps256(quarters),
                _mm512_extractf32x8_ps::<1>(quarters),
            );
            let high = _mm256_extractf128_ps::<1>(halves);
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(halves), high))
        }
    }

    #[inline(always)]
    unsafe fn table<const TYPE: u8>(scale: f32) -> Self::Table {
        unsafe {
            match TYPE {
                F32 => _mm512_mul_ps(transmute::<[f32; 16], __m512>(LEVELS), _mm512_set1_ps(scale)),
                _ => {
                    let [low, high] = transmute::<[f32; 16], [__m256; 2]>(LEVELS);
                    let (low, high) =
                        (Avx2::scaled::<TYPE>(low, scale), Avx2::scaled::<TYPE>(high, scale));
                    _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn look_up<const TYPE: u8>(table: Self::Table, codes: *const u8) -> Self::Run {
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(codes.cast::<__m128i>().read_unaligned());
            [
                Self(_mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), table)),
                Self(_mm512_permutexvar_ps(bytes, table)),
            ]
        }
    }
}

#[derive(Clone, Copy)]
struct Bf16Pairs(__m512);

impl Vector for Bf16Pairs {
    const LANES: usize = 32;
    const PAIRS: bool = true;
    const MANY_REGISTERS: bool = true;
    /// It stands twice, so that the fifth bit of an index does not matter.
    type Table = __m512i;
    type Run = [Self; 2];

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load<const TYPE: u8>(from: *const u8) -> Self {
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_first<const TYPE: u8>(from: *const u8, count: usize) -> Self {
        unsafe {
            Self(_mm512_castsi512_ps(_mm512_maskz_loadu_epi16(first_lanes(count), from.cast())))
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(self, a: Self, b: Self) -> Self {
        unsafe {
            let [a, b] = transmute::<[Self; 2], [__m512bh; 2]>([a, b]);
            Self(_mm512_dpbf16_ps(self.0, a, b))
        }
    }

    #[inline(always)]
    unsafe fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        unsafe { Avx512::totals([Avx512(a.0), Avx512(b.0), Avx512(c.0), Avx512(d.0)]) }
    }

    #[inline(always)]
    unsafe fn table<const TYPE: u8>(scale: f32) -> Self::Table {
        unsafe {
            let values = Avx512::table::<F32>(scale);
            transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(values, values))
        }
    }

    #[inline(always)]
    unsafe fn look_up<const TYPE: u8>(table: Self::Table, codes: *const u8) -> Self::Run {
        unsafe {
            let bytes = _mm512_cvtepu8_epi16(codes.cast::<__m256i>().read_unaligned());
            transmute::<[__m512i; 2], [Self; 2]>([
                _mm512_permutexvar_epi16(_mm512_srli_epi16::<4>(bytes), table),
                _mm512_permutexvar_epi16(bytes, table),
            ])
        }
    }
}
