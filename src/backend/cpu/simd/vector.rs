//! One vector of each instruction set, for kernels that read weights or a cache in their stored type.

#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::ops::Index;

use half::f16;

use super::Simd;
use super::convert::round_to_bf16;
use super::math::multiply_add;
use crate::backend::DType;
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::Isa;
use crate::backend::nf4::LEVELS;

/// The float types, as constant parameters.
pub const F32: u8 = DType::F32 as u8;
pub const BF16: u8 = DType::Bf16 as u8;
pub const F16: u8 = DType::F16 as u8;

pub const fn bytes(dtype: u8) -> usize {
    if dtype == F32 { 4 } else { 2 }
}

/// Operands, or float32 sums of their products.
///
/// # Safety
/// For every method: the processor has the instructions, and the memory that it reads exists.
#[allow(clippy::missing_safety_doc)]
pub trait Vector: Copy {
    /// The operands in one vector.
    const LANES: usize;
    /// Whether they are bf16 rather than float32.
    const PAIRS: bool = false;
    /// Whether 24 sums and their operands fit the registers.
    const MANY_REGISTERS: bool;
    /// The 16 values of a block of NF4.
    type Table: Copy;
    /// The vectors that one look-up gives.
    type Run: Copy + Index<usize, Output = Self>;
    const RUN_VECTORS: usize = size_of::<Self::Run>() / size_of::<Self>();
    /// The bytes of codes that it takes.
    const RUN_BYTES: usize = Self::RUN_VECTORS * Self::LANES / 2;

    unsafe fn splat(value: f32) -> Self;

    unsafe fn load<const TYPE: u8>(from: *const u8) -> Self;

    /// Up to [`Self::LANES`] elements, and then zeros.
    #[inline(always)]
    unsafe fn load_first<const TYPE: u8>(from: *const u8, count: usize) -> Self {
        let mut padded = [0; 64];
        // SAFETY: no vector is wider than `padded`.
        unsafe {
            from.copy_to_nonoverlapping(padded.as_mut_ptr(), count * bytes(TYPE));
            Self::load::<TYPE>(padded.as_ptr())
        }
    }

    /// `self + a · b`
    unsafe fn multiply_add(self, a: Self, b: Self) -> Self;

    /// The total of each vector of sums. All four are added up in the same order.
    unsafe fn totals(sums: [Self; 4]) -> [f32; 4];

    /// Rounded to `TYPE`.
    unsafe fn table<const TYPE: u8>(scale: f32) -> Self::Table;

    /// The values of [`Self::RUN_BYTES`] bytes of codes, in the order of [`Simd::split_pairs`].
    unsafe fn look_up<const TYPE: u8>(table: Self::Table, codes: *const u8) -> Self::Run;
}

/// Code that is compiled for each vector and type. `run` must be `#[inline(always)]`, with all that it
/// calls, and have no closures: those would not get the instructions.
pub trait Kernel {
    /// # Safety
    /// The processor has the instructions of `V`, and the kernel's shapes have been checked.
    unsafe fn run<V: Vector, const TYPE: u8>(&self);
}

impl Simd {
    /// The [`Vector::LANES`] with which a compute type is multiplied.
    pub fn lanes(self, compute: DType) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            isa if isa >= Isa::Avx512 => 64 / self.operand_type(compute).bytes(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => x86::Avx2::LANES,
            _ => Portable::LANES,
        }
    }

    /// # Safety
    /// The kernel's shapes have been checked.
    #[inline(always)]
    pub(super) unsafe fn run(self, dtype: DType, kernel: &impl Kernel) {
        // SAFETY: a `Simd` names only instructions that the processor has.
        unsafe {
            match dtype {
                #[cfg(target_arch = "x86_64")]
                DType::Bf16 if self.0 == Isa::Avx512Bf16 => x86::on_pairs(kernel),
                DType::Bf16 => self.run_as::<BF16>(kernel),
                DType::F16 => self.run_as::<F16>(kernel),
                DType::F32 => self.run_as::<F32>(kernel),
                DType::U32 | DType::U8 => unreachable!("only floats are multiplied"),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn run_as<const TYPE: u8>(self, kernel: &impl Kernel) {
        // SAFETY: a `Simd` names only instructions that the processor has.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                isa if isa >= Isa::Avx512 => x86::on_avx512::<TYPE>(kernel),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => x86::on_avx2::<TYPE>(kernel),
                _ => on_portable::<TYPE>(kernel),
            }
        }
    }
}

/// # Safety
/// As for [`Kernel::run`].
#[inline(never)]
unsafe fn on_portable<const TYPE: u8>(kernel: &impl Kernel) {
    // SAFETY: passed on.
    unsafe { kernel.run::<Portable, TYPE>() }
}

/// One register of NEON or SSE2.
#[derive(Clone, Copy)]
struct Portable([f32; 4]);

impl Vector for Portable {
    const LANES: usize = 4;
    const MANY_REGISTERS: bool = cfg!(target_arch = "aarch64");
    type Table = [f32; 16];
    type Run = [Self; 2];

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load<const TYPE: u8>(from: *const u8) -> Self {
        // SAFETY: the elements exist.
        let halves = || unsafe { from.cast::<[u16; 4]>().read_unaligned() };
        Self(match TYPE {
            BF16 => halves().map(|bits| f32::from_bits(u32::from(bits) << 16)),
            F16 => halves().map(|bits| f16::from_bits(bits).to_f32()),
            // SAFETY: the elements exist.
            _ => unsafe { from.cast::<[f32; 4]>().read_unaligned() },
        })
    }

    #[inline(always)]
    unsafe fn multiply_add(self, a: Self, b: Self) -> Self {
        const FUSED: bool = cfg!(target_arch = "aarch64");
        Self(std::array::from_fn(|i| multiply_add::<FUSED>(a.0[i], b.0[i], self.0[i])))
    }

    #[inline(always)]
    unsafe fn totals(sums: [Self; 4]) -> [f32; 4] {
        sums.map(|Self([a, b, c, d])| (a + b) + (c + d))
    }

    #[inline(always)]
    unsafe fn table<const TYPE: u8>(scale: f32) -> Self::Table {
        LEVELS.map(|level| match TYPE {
            BF16 => f32::from_bits(round_to_bf16(level * scale)),
            F16 => f16::from_f32(level * scale).to_f32(),
            _ => level * scale,
        })
    }

    #[inline(always)]
    unsafe fn look_up<const TYPE: u8>(table: Self::Table, codes: *const u8) -> Self::Run {
        // SAFETY: the codes exist.
        let codes = unsafe { codes.cast::<[u8; 4]>().read() };
        [4, 0].map(|shift| Self(codes.map(|code| table[usize::from(code >> shift & 15)])))
    }
}
