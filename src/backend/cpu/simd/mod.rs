//! The vector kernels. Each checks its shapes, then picks the code for the instruction set.

mod convert;
mod dots;
mod dropout;
pub mod math;
mod nf4;
pub mod rotation;
mod shuffle;
mod tile;
mod vector;
mod weighted;

use anyhow::{Result, ensure};

pub use dots::{Dots, FEW_ROWS, Right};
pub use dropout::DropoutMask;
pub use nf4::{Nf4Rows, Nf4View};
pub use tile::{CodeFactors, CodeScales, FETCH_ROWS, Left, Panel};
pub use weighted::{MOST_SUMS, SUM_COLS};

use super::Isa;
use crate::backend::DType;

/// Instruction sets that this processor is known to run: for floats, and for int8 products.
#[derive(Clone, Copy)]
pub struct Simd(Isa, Isa);

impl Simd {
    pub fn new(isa: Isa) -> Result<Self> {
        ensure!(Isa::available().contains(&isa), "this processor cannot run {}", isa.name());
        Ok(Self(isa.for_floats(), isa))
    }

    /// That for floats.
    pub fn isa(self) -> Isa {
        self.0
    }

    #[inline(always)]
    pub fn operand_type(self, compute: DType) -> DType {
        self.0.operand_type(compute)
    }

    /// Leaves out the bf16 instructions, which round subnormal numbers to zero.
    pub fn exact(self) -> Self {
        Self(self.0.min(Isa::Avx512), self.1.min(Isa::Avx512Vnni))
    }
}

/// Compiles functions of plain loops once for each instruction set. Each gains a first parameter,
/// the [`Simd`], and a constant `FUSED` that says whether multiply-add is one instruction. What it
/// calls must be `#[inline(always)]` to be vectorised with it.
macro_rules! vectorized {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)?
        $body:block)+) => {$(
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name(simd: $crate::backend::cpu::simd::Simd, $($arg: $type),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            fn avx512($($arg: $type),*) $(-> $result)? {
                #[allow(dead_code)]
                const FUSED: bool = true;
                $body
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2($($arg: $type),*) $(-> $result)? {
                #[allow(dead_code)]
                const FUSED: bool = true;
                $body
            }

            fn portable($($arg: $type),*) $(-> $result)? {
                #[allow(dead_code)]
                const FUSED: bool = cfg!(target_arch = "aarch64");
                $body
            }

            match simd.isa() {
                // SAFETY: a `Simd` names only instructions that the processor has.
                #[cfg(target_arch = "x86_64")]
                isa if isa >= $crate::backend::cpu::Isa::Avx512 => unsafe { avx512($($arg),*) },
                // SAFETY: as above.
                #[cfg(target_arch = "x86_64")]
                $crate::backend::cpu::Isa::Avx2 => unsafe { avx2($($arg),*) },
                _ => portable($($arg),*),
            }
        }
    )+};
}
pub(super) use vectorized;

/// Repeats a statement for each index below a constant of at most 12. A loop would leave the sums in
/// memory unless the compiler unrolls it, which it does not in a test build.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:expr) => {
        unrolled!($index < $count => $body; 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($index:ident < $count:expr => $body:expr; $($value:literal)*) => {{
        $(if const { $value < $count } {
            let $index: usize = const { $value % $count };
            $body;
        })*
    }};
}
use unrolled;

/// Selects the first `count` of up to 32 lanes.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(count: usize) -> u32 {
    ((1u64 << count.min(32)) - 1) as u32
}
