//! The kernel under every matrix product: a tile of sums held in registers.
//!
//! A product is taken in steps along its depth. In each step one word of every left row is
//! broadcast and multiplied with one row of the panel. A word is a float32 or a pair of bf16.

use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

pub use codes::{CodeFactors, CodeScales};

use super::math::multiply_add;
use super::{Simd, unrolled};
use crate::backend::DType;
use crate::backend::cpu::Isa;
use crate::backend::cpu::view::{LINE, View, prefetch};

/// The rows that a panel multiplies while the whole of the next one is fetched.
pub const FETCH_ROWS: usize = 48;

/// A right operand: one row of words for each step, as wide as a whole number of cache lines.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub words: View<'a>,
    /// What the words hold.
    pub dtype: DType,
    /// How many bytes further on the next panel lies, or 0. The kernel fetches it a little at each
    /// step: all at once, it would wait for main memory as long as packing takes.
    pub next: usize,
}

impl<'a> Panel<'a> {
    /// The first `rows` columns, as the rows of a left operand.
    #[inline(always)]
    pub fn transposed(self, rows: usize) -> Left<'a> {
        let words = self.words.slice_cols(0..rows);
        let start = words.address(0);
        let steps = words.rows();
        let step_pitch = words.pitch();
        Left { start, rows, steps, pitch: 4, step_pitch, dtype: self.dtype, memory: PhantomData }
    }

    /// For rows that start this far into the [`FETCH_ROWS`], or lie outside them and fetch nothing.
    #[inline(always)]
    pub fn fetching(self, row: Option<usize>) -> Self {
        let done = |row| fetched_bytes(self.words.rows() * row * self.words.cols());
        Self { next: row.filter(|_| self.next > 0).map_or(0, |row| self.next + done(row)), ..self }
    }

    pub fn slice_steps(self, steps: Range<usize>) -> Self {
        Self { words: self.words.slice_rows(steps), ..self }
    }
}

/// How much of the next panel is fetched during so many multiply-adds of words.
#[inline(always)]
fn fetched_bytes(multiply_adds: usize) -> usize {
    multiply_adds / (FETCH_ROWS / 4)
}

/// A left operand, which is read where it lies.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    start: *const u8,
    rows: usize,
    steps: usize,
    /// The bytes between rows, and between steps.
    pitch: usize,
    step_pitch: usize,
    dtype: DType,
    memory: PhantomData<View<'a>>,
}

impl<'a> Left<'a> {
    /// The rows of a view, which must be made of whole words.
    #[inline(always)]
    pub fn new(view: View<'a>) -> Self {
        let dtype = view.dtype();
        let start = view.address(0);
        let pitch = view.pitch();
        let bytes = view.cols() * dtype.bytes();
        assert!(bytes.is_multiple_of(4));
        let (rows, steps) = (view.rows(), bytes / 4);
        Self { start, rows, steps, pitch, step_pitch: 4, dtype, memory: PhantomData }
    }
}

/// The two sides of one product.
pub type Factors<'a> = (Left<'a>, Panel<'a>);

impl Simd {
    /// `sums = left · right`, or `sums += left · right`. `sums` is float32 and as wide as the panel.
    #[inline(always)]
    pub fn multiply(self, left: Left<'_>, right: Panel<'_>, sums: View<'_>, accumulate: bool) {
        self.add_products(&[(left, right)], accumulate.then_some(sums), sums);
    }

    /// Whether [`Simd::add_products`] can write here from operands of type `dtype`.
    #[inline(always)]
    pub fn stores(self, dtype: DType, output: View<'_>) -> bool {
        output.cols().is_multiple_of(LINE) && [DType::F32, dtype].contains(&output.dtype())
    }

    /// `output = Σ left · right + addend`. The addend is float32, and may be the output.
    #[inline(always)]
    pub fn add_products(self, terms: &[Factors<'_>], addend: Option<View<'_>>, output: View<'_>) {
        let operands = TileOperands { codes: None, terms, addend, output };
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
        let dtype = self.checked_type(&operands);
        let (rows, cols) = output.shape();
        // SAFETY: the processor has the instructions, and the shapes were checked above.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                _ if dtype == DType::Bf16 => x86::cover_wide::<x86::Bf16Pairs>(&operands),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 | Isa::Avx512Bf16 => x86::cover_wide::<x86::Avx512>(&operands),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => cover::<x86::Avx2, 2>(&operands, 0..rows, 0..cols),
                _ => cover::<Portable, 2>(&operands, 0..rows, 0..cols),
            }
        }
    }

    /// Checks all but the codes, and returns the operand type.
    #[inline(always)]
    fn checked_type(self, &TileOperands { terms, addend, output, .. }: &TileOperands<'_>) -> DType {
        let dtype = terms.first().map_or(self.operand_type(output.dtype()), |term| term.1.dtype);
        assert!(dtype == self.operand_type(dtype) && self.stores(dtype, output));
        assert!(addend.is_none_or(|it| it.dtype() == DType::F32 && it.shape() == output.shape()));
        for (left, right) in terms {
            assert!(left.dtype == dtype && right.dtype == dtype && left.rows == output.rows());
            assert!(right.words.dtype() == DType::F32 && left.steps > 0);
            assert!(right.words.shape() == (left.steps, output.cols()));
        }
        dtype
    }

    /// Repeats the multiply-add of a compute type on registers alone. Returns the FLOPs done.
    pub fn peak_loop(self, compute: DType, rounds: usize) -> usize {
        let dtype = self.operand_type(compute);
        // SAFETY: the processor has the instructions.
        let flops = unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                _ if dtype == DType::Bf16 => x86::Bf16Pairs::peak_loop::<12>(rounds),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 | Isa::Avx512Bf16 => x86::Avx512::peak_loop::<12>(rounds),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => x86::Avx2::peak_loop::<7>(rounds),
                _ => Portable::peak_loop::<6>(rounds),
            }
        };
        flops * 4 / dtype.bytes()
    }
}

struct TileOperands<'a> {
    codes: Option<&'a CodeFactors<'a>>,
    terms: &'a [Factors<'a>],
    addend: Option<View<'a>>,
    output: View<'a>,
}

/// What a tile holds before its first term.
trait Start<Vector> {
    /// # Safety
    /// The processor has the instructions, and the tile lies within the output.
    unsafe fn tile<const ROWS: usize, const VECTORS: usize, const FETCH: bool>(
        zero: Vector,
        codes: Option<&CodeFactors<'_>>,
        row: usize,
        col: usize,
    ) -> [[Vector; VECTORS]; ROWS];
}

struct Zeros;

impl<Vector: Copy> Start<Vector> for Zeros {
    #[inline(always)]
    unsafe fn tile<const ROWS: usize, const VECTORS: usize, const FETCH: bool>(
        zero: Vector,
        _: Option<&CodeFactors<'_>>,
        _: usize,
        _: usize,
    ) -> [[Vector; VECTORS]; ROWS] {
        [[zero; VECTORS]; ROWS]
    }
}

/// A vector of words with its multiply-add.
trait Lanes {
    /// # Safety
    /// The processor has the instructions, and the block lies within the output and is made of whole
    /// tiles.
    unsafe fn tiles<const ROWS: usize, const VECTORS: usize, const FETCH: bool>(
        operands: &TileOperands<'_>,
        rows: Range<usize>,
        cols: Range<usize>,
    );

    /// Runs twice `PAIRS` independent chains, and returns the FLOPs in float32.
    ///
    /// # Safety
    /// The processor has the instructions.
    unsafe fn peak_loop<const PAIRS: usize>(rounds: usize) -> usize;
}

#[inline(always)]
fn address(view: View<'_>, row: usize, col: usize) -> *mut u8 {
    view.address(row).wrapping_add(col.wrapping_mul(view.dtype().bytes()))
}

/// Where each of a tile's rows is in a left operand.
struct RowWords<const ROWS: usize> {
    /// Of every third row. If the compiler saw how these are related, it would reach each row from
    /// the one before, and a narrow tile would wait for that chain of additions.
    thirds: [*const u8; 4],
    pitch: usize,
    step_pitch: usize,
}

impl<const ROWS: usize> RowWords<ROWS> {
    #[inline(always)]
    fn new(&Left { start, pitch, step_pitch, .. }: &Left<'_>, row: usize) -> Self {
        let mut thirds = [start; 4];
        unrolled!(third < 4 => if 3 * third < ROWS {
            thirds[third] = black_box(start.wrapping_add((row + 3 * third) * pitch));
        }; 0 1 2 3);
        Self { thirds, pitch, step_pitch }
    }

    #[inline(always)]
    fn of(&self, row: usize) -> *const u8 {
        self.thirds[row / 3].wrapping_add((row % 3).wrapping_mul(self.pitch))
    }

    #[inline(always)]
    fn step(&mut self) {
        unrolled!(i < 4 => self.thirds[i] = self.thirds[i].wrapping_add(self.step_pitch); 0 1 2 3);
    }
}

/// Starts fetching a tile's part of a view.
#[inline(always)]
fn fetch<const ROWS: usize>(view: View<'_>, row: usize, cols: Range<usize>) {
    let bytes = cols.len() * view.dtype().bytes();
    unrolled!(line < 4 => if 4 * LINE * line < bytes {
        unrolled!(r < ROWS => prefetch(address(view, row + r, cols.start).wrapping_add(4 * LINE * line)));
    }; 0 1 2 3);
}

/// Takes a tile through all steps of one product. It uses the caller's `ROWS`, `VECTORS` and `FETCH`.
macro_rules! add_steps {
    ($tile:ident += $left:ident * $right:ident, ($row:ident, $col:ident), $vector:ty, $splat:expr,
        $multiply_add:expr) => {
        let mut steps = $left.steps;
        let mut words = RowWords::<ROWS>::new($left, $row);
        let mut panel = $right.words.address(0).wrapping_add(4 * $col);
        let done = fetched_bytes(steps * ($row * $right.words.cols() + ROWS * $col));
        let mut next = $right.words.address(0).wrapping_add($right.next + done);
        // If this loop could be skipped, the compiler would keep the sums twice.
        loop {
            let factors = panel.cast::<[$vector; VECTORS]>().read_unaligned();
            unrolled!(r < ROWS => {
                let word = $splat(std::ptr::read_unaligned(words.of(r).cast()));
                unrolled!(v < VECTORS => {
                    $tile[r][v] = $multiply_add($tile[r][v], factors[v], word);
                }; 0 1 2 3);
            });
            if FETCH {
                prefetch(next);
                next = next.wrapping_add(fetched_bytes(ROWS * VECTORS * size_of::<$vector>() / 4));
            }
            words.step();
            panel = panel.wrapping_add($right.words.pitch());
            steps -= 1;
            if steps == 0 {
                break;
            }
        }
    };
}

/// Defines a [`Lanes`] from a [`Start`], a vector type, a broadcast, a float32 addition, `sum + a · b`,
/// and for bf16 operands the rounding of a vector to that type.
macro_rules! lanes {
    ($(#[$features:meta])? $name:ident, $start:ty, $vector:ty, $splat:expr, $add:expr,
        $multiply_add:expr $(, $downcast:expr)?) => {
        pub struct $name;

        impl Lanes for $name {
            $(#[$features])?
            #[inline(never)]
            unsafe fn tiles<const ROWS: usize, const VECTORS: usize, const FETCH: bool>(
                &TileOperands { codes, terms, addend, output }: &TileOperands<'_>,
                rows: Range<usize>,
                cols: Range<usize>,
            ) {
                let mut row = rows.start;
                let mut col = cols.start;
                let width = size_of::<$vector>() / 4;
                while row < rows.end {
                    // The addend comes last, so that fetching it overlaps with the products.
                    if let Some(addend) = addend {
                        fetch::<ROWS>(addend, row, col..col + VECTORS * width);
                    }
                    fetch::<ROWS>(output, row, col..col + VECTORS * width);
                    // SAFETY: the tile lies within the output, and the operands' shapes agree with it.
                    unsafe {
                        let mut tile = <$start>::tile::<ROWS, VECTORS, FETCH>($splat(0.0), codes, row, col);
                        for &(ref left, right) in terms {
                            add_steps!(tile += left * right, (row, col), $vector, $splat, $multiply_add);
                        }
                        if let Some(addend) = addend {
                            unrolled!(r < ROWS => {
                                let old = address(addend, row + r, col).cast::<[$vector; VECTORS]>().read_unaligned();
                                unrolled!(v < VECTORS => tile[r][v] = $add(tile[r][v], old[v]); 0 1 2 3);
                            });
                        }
                        match output.dtype() == DType::Bf16 {
                            $(true => unrolled!(r < ROWS => unrolled!(v < VECTORS => {
                                let to = address(output, row + r, col + width * v);
                                to.cast::<[u16; LINE]>().write_unaligned($downcast(tile[r][v]));
                            }; 0 1 2 3)),)?
                            _ => unrolled!(r < ROWS => {
                                address(output, row + r, col).cast::<[$vector; VECTORS]>().write_unaligned(tile[r]);
                            }),
                        }
                    }
                    col += VECTORS * width;
                    if col == cols.end {
                        (row, col) = (row + ROWS, cols.start);
                    }
                }
            }

            $(#[$features])?
            unsafe fn peak_loop<const PAIRS: usize>(rounds: usize) -> usize {
                let [mut a, mut b] = black_box([[$splat(1.1); PAIRS]; 2]);
                let factor = black_box($splat(1.3e-12));
                for _ in 0..rounds {
                    unrolled!(pair < PAIRS => {
                        a[pair] = $multiply_add(a[pair], a[pair], factor);
                        b[pair] = $multiply_add(b[pair], b[pair], factor);
                    });
                }
                black_box([a, b]);
                size_of::<$vector>() * PAIRS * rounds
            }
        }
    };
}

/// Defines a [`Lanes`] of float32 from its features, its [`Start`] and the bits in a vector.
#[cfg(target_arch = "x86_64")]
macro_rules! float32_lanes {
    ($features:literal, $name:ident, $start:ty, 256) => {
        lanes!(
            #[target_feature(enable = $features)]
            $name,
            $start,
            __m256,
            _mm256_set1_ps,
            _mm256_add_ps,
            |sum, a, b| _mm256_fmadd_ps(a, b, sum)
        );
    };
    ($features:literal, $name:ident, $start:ty, 512) => {
        lanes!(
            #[target_feature(enable = $features)]
            $name,
            $start,
            __m512,
            _mm512_set1_ps,
            _mm512_add_ps,
            |sum, a, b| _mm512_fmadd_ps(a, b, sum)
        );
    };
}

// It uses the macros above.
mod codes;

/// Covers a block of the output with tiles of 6 rows, and smaller ones at the end.
///
/// # Safety
/// The processor has the instructions, and the block lies within the output and is made of whole tiles
/// across.
unsafe fn cover<L: Lanes, const VECTORS: usize>(
    operands: &TileOperands<'_>,
    rows: Range<usize>,
    cols: Range<usize>,
) {
    // Two tiles of 4 rows keep the multipliers busier than one of 6 and one of 2.
    let spare = if rows.len() % 6 == 2 && rows.len() > 2 { 8 } else { rows.len() % 6 };
    let fours = rows.end - spare;
    let (twos, ones) = (rows.end - spare % 4, rows.end - spare % 2);
    // SAFETY: each run of rows lies within the block and is made of whole tiles.
    unsafe {
        if operands.terms.iter().any(|term| term.1.next > 0) {
            L::tiles::<6, VECTORS, true>(operands, rows.start..fours, cols.clone());
        } else if rows.start < fours {
            L::tiles::<6, VECTORS, false>(operands, rows.start..fours, cols.clone());
        }
        if fours < twos {
            L::tiles::<4, VECTORS, false>(operands, fours..twos, cols.clone());
        }
        if twos < ones {
            L::tiles::<2, VECTORS, false>(operands, twos..ones, cols.clone());
        }
        if ones < rows.end {
            L::tiles::<1, VECTORS, false>(operands, ones..rows.end, cols);
        }
    }
}

/// NEON has 32 registers of four lanes; SSE2 has 16.
const PORTABLE_WIDTH: usize = if cfg!(target_arch = "aarch64") { 8 } else { 4 };
type PortableVector = [f32; PORTABLE_WIDTH];

#[inline(always)]
fn portable_splat(word: f32) -> PortableVector {
    [word; PORTABLE_WIDTH]
}

#[inline(always)]
fn portable_multiply_add(
    mut sums: PortableVector,
    a: PortableVector,
    b: PortableVector,
) -> PortableVector {
    const FUSED: bool = cfg!(target_arch = "aarch64");
    unrolled!(i < PORTABLE_WIDTH => sums[i] = multiply_add::<FUSED>(a[i], b[i], sums[i]));
    sums
}

#[inline(always)]
fn portable_add(mut a: PortableVector, b: PortableVector) -> PortableVector {
    unrolled!(i < PORTABLE_WIDTH => a[i] += b[i]);
    a
}

lanes!(Portable, Zeros, PortableVector, portable_splat, portable_add, portable_multiply_add);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::*;

    float32_lanes!("avx2,fma", Avx2, Zeros, 256);
    float32_lanes!("avx512f", Avx512, Zeros, 512);
    lanes!(
        #[target_feature(enable = "avx512f,avx512bf16")]
        Bf16Pairs,
        Zeros,
        __m512,
        _mm512_set1_ps,
        _mm512_add_ps,
        dot,
        round_to_bf16
    );

    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub fn round_to_bf16(sums: __m512) -> [u16; LINE] {
        // SAFETY: both types are 256 plain bits.
        unsafe { transmute::<__m256bh, [u16; LINE]>(_mm512_cvtneps_pbh(sums)) }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub fn dot(sum: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: both types are 512 plain bits.
        let [a, b] = unsafe { transmute::<[__m512; 2], [__m512bh; 2]>([a, b]) };
        _mm512_dpbf16_ps(sum, a, b)
    }

    /// Covers the output using 32 registers: tiles of 6 by 4 vectors, or taller where the panel is
    /// narrow, since 12 independent sums are needed to keep the multipliers busy.
    ///
    /// # Safety
    /// The processor has the instructions.
    pub unsafe fn cover_wide<L: Lanes>(operands: &TileOperands<'_>) {
        let (rows, cols) = operands.output.shape();
        let edge = cols / (4 * LINE) * (4 * LINE);
        // SAFETY: each block lies within the output and is made of whole tiles across.
        unsafe {
            if edge > 0 {
                cover::<L, 4>(operands, 0..rows, 0..edge);
            }
            match (cols - edge) / LINE {
                0 => {}
                1 => {
                    L::tiles::<12, 1, false>(operands, 0..rows / 12 * 12, edge..cols);
                    cover::<L, 1>(operands, rows / 12 * 12..rows, edge..cols);
                }
                2 => cover::<L, 2>(operands, 0..rows, edge..cols),
                _ => cover::<L, 3>(operands, 0..rows, edge..cols),
            }
        }
    }
}
