//! Products of rows with rows, as generation needs them: the weights are read once, where they lie.
//!
//! The lanes of a vector run along the depth, so nothing is transposed. Each result is summed in an
//! order that depends only on the depth, so a row has the same bits alone and among many.

use std::ops::Range;

use super::nf4::Nf4Rows;
use super::vector::{F32, Kernel, Vector, bytes};
use super::{Simd, unrolled, vectorized};
use crate::backend::DType;
use crate::backend::cpu::view::{LINE, View, prefetch, prefetch_to_l2, runs};
use crate::backend::nf4::BLOCK;

/// The most rows for which NF4 is decoded in registers. More would decode it again and again.
pub const FEW_ROWS: usize = 3;
/// The weight rows of one tile.
const OUTPUTS: usize = 4;
/// So many bytes of weights stay in L1 while the left rows pass by.
const KEPT_BYTES: usize = 26 << 10;
/// How far beyond a tile's weights a few rows fetch, in bytes: what one core reads while it waits for
/// main memory, and as much again.
const FETCH_DISTANCE: usize = 8192;

/// Rows of weights.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    /// In the compute type, like the left rows.
    Stored(View<'a>),
    /// In the operand type, like the left rows.
    Operands(View<'a>),
    /// For a few left rows from [`Simd::split_pairs`].
    Codes(Nf4Rows<'a>),
}

/// `sums = left · rightᵀ + low_rank[0] · low_rank[1]ᵀ`
pub struct Dots<'a> {
    pub left: View<'a>,
    pub right: Right<'a>,
    /// In the compute type.
    pub low_rank: Option<[View<'a>; 2]>,
    /// Float32. Its columns go on to a whole number of cache lines, and those beyond the right rows
    /// get any values.
    pub sums: View<'a>,
    /// Bytes to fetch meanwhile, a little before each tile. A few rows need none: they fetch what
    /// follows the weights.
    pub ahead: Range<*const u8>,
}

impl Right<'_> {
    fn shape(&self) -> (usize, usize) {
        match self {
            Self::Stored(view) | Self::Operands(view) => view.shape(),
            Self::Codes(rows) => rows.shape(),
        }
    }
}

impl Simd {
    pub fn dots(self, compute: DType, dots: &Dots<'_>) {
        let Dots { left, right, low_rank, sums, .. } = *dots;
        let (outputs, depth) = right.shape();
        let operand = self.operand_type(compute);
        assert!(outputs > 0 && left.shape() == (sums.rows(), depth));
        assert!(sums.dtype() == DType::F32 && sums.cols() == outputs.next_multiple_of(LINE));
        assert!(match right {
            Right::Stored(view) => view.dtype() == compute && left.dtype() == compute,
            Right::Operands(view) => view.dtype() == operand && left.dtype() == operand,
            Right::Codes(_) => left.dtype() == operand && left.rows() <= FEW_ROWS,
        });
        assert!(low_rank.is_none_or(|[hidden, b]| {
            let fits = hidden.rows() == sums.rows() && b.shape() == (outputs, hidden.cols());
            fits && hidden.dtype() == compute && b.dtype() == compute
        }));
        // SAFETY: the shapes and types were checked above.
        unsafe {
            if left.rows() <= FEW_ROWS {
                self.run(compute, &CheckedDots::<true> { dots, outputs })
            } else {
                self.run(compute, &CheckedDots::<false> { dots, outputs })
            }
        }
    }

    /// Writes the rows in the operand type, in the order of [`Simd::split_pairs`].
    pub fn decode_split(self, compute: DType, from: Nf4Rows<'_>, to: View<'_>) {
        assert!(from.shape() == to.shape() && to.dtype() == self.operand_type(compute));
        // SAFETY: the shapes and types were checked above.
        unsafe { self.run(compute, &Decoding { from, to }) }
    }

    /// In each two vectors' worth of a row of operands, puts the even elements first. That is the
    /// order in which bytes of codes are quickest to decode, except with AVX2, where nothing moves.
    pub fn split_pairs(self, compute: DType, rows: View<'_>) {
        split_pairs(self, self.lanes(compute), rows);
    }
}

vectorized! {
    fn split_pairs(lanes: usize, rows: View<'_>) {
        match lanes {
            32 => split::<u16, 32>(rows),
            16 => split::<u32, 16>(rows),
            8 => {}
            _ => split::<u32, 4>(rows),
        }
    }
}

#[inline(always)]
fn split<T: bytemuck::Pod, const LANES: usize>(rows: View<'_>) {
    for row in 0..rows.rows() {
        rows.update(
            row,
            #[inline(always)]
            |row: &mut [T]| {
                for run in row.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0 {
                    let pairs = *run;
                    for (lane, &pair) in pairs.as_flattened().as_chunks().0.iter().enumerate() {
                        [run[0][lane], run[1][lane]] = pair;
                    }
                }
            },
        );
    }
}

struct Decoding<'a> {
    from: Nf4Rows<'a>,
    to: View<'a>,
}

impl Kernel for Decoding<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector, const TYPE: u8>(&self) {
        let from = self.from;
        for row in 0..self.to.rows() {
            let mut to = self.to.address(row).cast::<V::Run>();
            for block in 0..from.blocks_per_row() {
                // SAFETY: the block exists, and has its place in `to`.
                unsafe {
                    let (codes, scale) = from.block(row * from.blocks_per_row() + block);
                    let table = V::table::<TYPE>(scale);
                    for run in 0..BLOCK / 2 / V::RUN_BYTES {
                        to.write_unaligned(V::look_up::<TYPE>(
                            table,
                            codes.add(run * V::RUN_BYTES),
                        ));
                        to = to.add(1);
                    }
                }
            }
        }
    }
}

/// A tile of many rows fills AVX2's registers. It is compiled apart from that of a few, or NF4's
/// constants would push some sums out to the stack, which halves the speed.
struct CheckedDots<'a, const IS_FEW: bool> {
    dots: &'a Dots<'a>,
    outputs: usize,
}

impl<const IS_FEW: bool> Kernel for CheckedDots<'_, IS_FEW> {
    #[inline(always)]
    unsafe fn run<V: Vector, const TYPE: u8>(&self) {
        let Dots { left, sums, ahead, .. } = self.dots;
        let tallest = if V::MANY_REGISTERS { 6 } else { 3 };
        let tiles = sums.rows().div_ceil(tallest) * self.outputs.div_ceil(OUTPUTS);
        let lines = (ahead.end.addr() - ahead.start.addr()).div_ceil(4 * LINE * tiles);
        let kept = (KEPT_BYTES / (left.cols() * left.dtype().bytes()) / OUTPUTS).max(1) * OUTPUTS;
        let mut next = ahead.start;
        for outputs in runs(self.outputs, kept) {
            let mut row = 0;
            while row < sums.rows() {
                // With fewer than 3 rows, a tile waits for its own sums.
                let height = match sums.rows() - row {
                    4 | 7 | 8 | 11 if V::MANY_REGISTERS => 4,
                    left if left < tallest => left.min(3),
                    _ => tallest,
                };
                let mut output = outputs.start;
                while output < outputs.end {
                    for _ in 0..lines {
                        prefetch_to_l2(next);
                        next = next.wrapping_add(4 * LINE);
                    }
                    // SAFETY: the tile's rows and its first output exist.
                    unsafe {
                        match height {
                            1 => Tile::<V, 1>::run::<TYPE, IS_FEW>(self, row, output),
                            2 => Tile::<V, 2>::run::<TYPE, IS_FEW>(self, row, output),
                            4 if const { V::MANY_REGISTERS && !IS_FEW } => {
                                Tile::<V, 4>::run::<TYPE, IS_FEW>(self, row, output)
                            }
                            6 if const { V::MANY_REGISTERS && !IS_FEW } => {
                                Tile::<V, 6>::run::<TYPE, IS_FEW>(self, row, output)
                            }
                            _ => Tile::<V, 3>::run::<TYPE, IS_FEW>(self, row, output),
                        }
                    }
                    output += OUTPUTS;
                }
                row += height;
            }
        }
    }
}

/// Sums in registers.
///
/// # Safety
/// For every method: the processor has the instructions, and the tile's rows and outputs exist in
/// operands that have been checked.
struct Tile<V, const ROWS: usize> {
    sums: [[V; OUTPUTS]; ROWS],
    row: usize,
    /// The last one stands in for those beyond it.
    outputs: [usize; OUTPUTS],
}

#[allow(clippy::needless_range_loop, reason = "iterators would keep the sums out of the registers")]
#[allow(clippy::undocumented_unsafe_blocks, reason = "the type's comment covers them all")]
impl<V: Vector, const ROWS: usize> Tile<V, ROWS> {
    #[inline(always)]
    unsafe fn run<const TYPE: u8, const IS_FEW: bool>(
        checked: &CheckedDots<'_, IS_FEW>,
        row: usize,
        first: usize,
    ) {
        let &Dots { left, right, low_rank, sums, .. } = checked.dots;
        let last = checked.outputs - 1;
        let outputs = [first, last.min(first + 1), last.min(first + 2), last.min(first + 3)];
        unsafe {
            let zeros = [[V::splat(0.0); OUTPUTS]; ROWS];
            let mut tile = Self { sums: zeros, row, outputs };
            match right {
                Right::Operands(right) if const { !V::PAIRS && TYPE != F32 } => {
                    tile.add::<F32, false>(left, right)
                }
                Right::Stored(right) if const { IS_FEW } => tile.add::<TYPE, true>(left, right),
                Right::Operands(right) | Right::Stored(right) => {
                    tile.add::<TYPE, false>(left, right)
                }
                Right::Codes(right) if const { IS_FEW } => tile.add_codes::<TYPE>(left, right),
                Right::Codes(_) => {}
            }
            if let Some([hidden, b]) = low_rank {
                tile.add::<TYPE, false>(hidden, b);
            }
            unrolled!(r < ROWS => {
                let to = sums.address(row + r).cast::<f32>().add(first);
                to.cast::<[f32; OUTPUTS]>().write(V::totals(tile.sums[r]));
            }; 0 1 2 3 4 5);
        }
    }

    /// The left rows are loaded first, which leaves AVX2 one register for each weight in turn.
    #[inline(always)]
    unsafe fn add<const TYPE: u8, const FETCHES: bool>(&mut self, left: View<'_>, right: View<'_>) {
        let rest = left.cols() % V::LANES;
        let mut col = 0;
        unsafe {
            let mut x = [V::splat(0.0); ROWS];
            while col < left.cols() - rest {
                if FETCHES {
                    fetch(right.address(self.outputs[0]), left.cols() + col, V::LANES, bytes(TYPE));
                }
                for r in 0..ROWS {
                    x[r] = V::load::<TYPE>(left.address(self.row + r).add(col * bytes(TYPE)));
                }
                for o in 0..OUTPUTS {
                    let weights = right.address(self.outputs[o]).add(col * bytes(TYPE));
                    self.add_output(o, x, V::load::<TYPE>(weights));
                }
                col += V::LANES;
            }
            if rest > 0 {
                // Padding may call `memcpy`, whose spills belong here and not in the loop above.
                std::hint::cold_path();
                for r in 0..ROWS {
                    x[r] = V::load_first::<TYPE>(
                        left.address(self.row + r).add(col * bytes(TYPE)),
                        rest,
                    );
                }
                unrolled!(o < OUTPUTS => {
                    let weights = right.address(self.outputs[o]).add(col * bytes(TYPE));
                    self.add_output(o, x, V::load_first::<TYPE>(weights, rest));
                }; 0 1 2 3);
            }
        }
    }

    #[inline(always)]
    unsafe fn add_output(&mut self, o: usize, x: [V; ROWS], weights: V) {
        for r in 0..ROWS {
            self.sums[r][o] = unsafe { self.sums[r][o].multiply_add(x[r], weights) };
        }
    }

    #[inline(always)]
    unsafe fn add_codes<const TYPE: u8>(&mut self, left: View<'_>, right: Nf4Rows<'_>) {
        let (blocks, runs) = (right.blocks_per_row(), BLOCK / 2 / V::RUN_BYTES);
        let first = right.bytes().as_ptr().wrapping_add(self.outputs[0] * blocks * BLOCK / 2);
        for block in 0..blocks {
            fetch(first, blocks + block, 1, BLOCK / 2);
            let (codes, scale) = unsafe { right.block(self.outputs[0] * blocks + block) };
            let mut tables = [(codes, unsafe { V::table::<TYPE>(scale) }); OUTPUTS];
            unrolled!(o < OUTPUTS => unsafe {
                let (codes, scale) = right.block(self.outputs[o] * blocks + block);
                tables[o] = (codes, V::table::<TYPE>(scale));
            }; 1 2 3);
            for run in 0..runs {
                unrolled!(o < OUTPUTS => unsafe {
                    let (codes, table) = tables[o];
                    let weights = V::look_up::<TYPE>(table, codes.add(run * V::RUN_BYTES));
                    for v in 0..V::RUN_VECTORS {
                        let at = (block * runs + run) * V::RUN_VECTORS + v;
                        let mut x = [V::splat(0.0); ROWS];
                        for r in 0..ROWS {
                            x[r] = left.address(self.row + r).cast::<V>().add(at).read_unaligned();
                        }
                        self.add_output(o, x, weights[v]);
                    }
                }; 0 1 2 3);
            }
        }
    }
}

/// Fetches as many bytes as a tile reads for `count` items of each of its rows. Asked for all at once
/// before the tile, they would keep it waiting.
#[inline(always)]
fn fetch(tile: *const u8, item: usize, count: usize, item_bytes: usize) {
    let from = tile.wrapping_add(FETCH_DISTANCE + OUTPUTS * item * item_bytes);
    for line in 0..(OUTPUTS * count * item_bytes).div_ceil(4 * LINE) {
        prefetch(from.wrapping_add(line * 4 * LINE));
    }
}
