//! Projections with no backward pass, which read each weight from memory once and pack none.

use std::ops::Range;

use anyhow::Result;

use crate::backend::DType::{self, F32};
use crate::backend::Matrix;
use crate::backend::cpu::linear::stored;
use crate::backend::cpu::pack::Packable;
use crate::backend::cpu::simd::{Dots, FEW_ROWS, Nf4Rows, Right, Simd};
use crate::backend::cpu::view::{Arena, LINE, View, run, runs};
use crate::backend::cpu::{CpuEngine, CpuScratch, Memory, Needs};
use crate::backend::nf4::BLOCK;
use crate::backend::op::{Adapter, Linear};

const TASK_OUTPUTS: usize = 64;
/// So many rows of a usual width stay in L2 while the weights pass by.
const TASK_ROWS: usize = 132;
/// The weight rows that stay in L1 while many rows pass by.
const GROUP: usize = LINE;

/// `output = scale · (x · weightᵀ + low_rank[0] · low_rank[1]ᵀ) + bias + addend`, for some of the rows.
pub struct RowProduct<'a> {
    pub rows: Range<usize>,
    /// Dense or NF4.
    pub weight: Packable<'a>,
    pub low_rank: Option<[View<'a>; 2]>,
    pub scale: f32,
    pub bias: Option<View<'a>>,
    /// Float32; it may be the output.
    pub addend: Option<View<'a>>,
    pub output: View<'a>,
}

impl<'a> RowProduct<'a> {
    pub fn new(rows: Range<usize>, weight: Packable<'a>, output: View<'a>) -> Self {
        Self { rows, weight, low_rank: None, scale: 1.0, bias: None, addend: None, output }
    }

    fn tasks(&self, outputs: usize) -> usize {
        self.rows.len().div_ceil(TASK_ROWS) * self.output.cols().div_ceil(outputs)
    }
}

/// A task's sums, its weights' scales, and a group of decoded weights.
fn pieces(dtype: DType, inputs: usize) -> [usize; 3] {
    let scales = Nf4Rows::buffer_words(TASK_OUTPUTS, inputs);
    [TASK_ROWS * TASK_OUTPUTS, scales, View::padded_words(GROUP, inputs, dtype)]
}

pub fn needs(dtype: DType, rows: usize, inputs: usize) -> Needs {
    let shared = View::padded_words(rows, inputs, dtype);
    Needs { arena: Arena::words(&pieces(dtype, inputs)), partials: 0, shared }
}

pub fn linear(
    engine: &mut CpuEngine,
    memory: &Memory,
    shared: &mut CpuScratch,
    linear: Linear<'_>,
    y: Option<Matrix>,
    residual: Option<Matrix>,
) -> Result<()> {
    let Some(y) = y else { return Ok(()) };
    let x = memory.view(linear.x);
    let (mut down, mut outputs) = (Vec::new(), Vec::with_capacity(linear.parts.len()));
    let (mut col, mut saved_col) = (0, 0);
    for part in linear.parts {
        let cols = col..col + part.weight.shape().0;
        col = cols.end;
        let own = |whole: Matrix| memory.view(whole.slice_cols(cols.clone()));
        let low_rank = part.adapter.zip(linear.saved).map(|(adapter, saved)| {
            let hidden = memory.view(saved.slice_cols(saved_col..saved_col + adapter.rank()));
            saved_col += Adapter::saved_cols(adapter.rank());
            let a = Packable::Dense(memory.view(adapter.a.value));
            down.push(RowProduct {
                scale: adapter.scale,
                ..RowProduct::new(0..x.rows(), a, hidden)
            });
            [hidden, memory.view(adapter.b.value)]
        });
        outputs.push(RowProduct {
            low_rank,
            bias: part.bias.map(|bias| memory.view(bias.value)),
            addend: residual.map(own),
            ..RowProduct::new(0..x.rows(), stored(memory, part.weight, x.dtype()), own(y))
        });
    }
    engine.project(shared, x, &down)?;
    engine.project(shared, x, &outputs)
}

impl CpuEngine {
    /// Computes products with the rows of `x`, which is in the compute type.
    pub fn project(
        &mut self,
        shared: &mut CpuScratch,
        x: View<'_>,
        products: &[RowProduct<'_>],
    ) -> Result<()> {
        let simd = self.simd;
        let dtype = simd.operand_type(x.dtype());
        let has_codes = products.iter().any(|product| matches!(product.weight, Packable::Nf4(_)));
        let mut operands = x;
        if has_codes || (x.dtype() != dtype && x.rows() > FEW_ROWS) {
            let words = shared.get(View::padded_words(x.rows(), x.cols(), dtype))?;
            operands = View::padded(words, x.rows(), x.cols(), dtype);
            self.workers.rows(x.shape(), 0, &|_, rows| {
                simd.convert(x.slice_rows(rows.clone()), operands.slice_rows(rows.clone()));
                if has_codes && x.cols().is_multiple_of(BLOCK) {
                    simd.split_pairs(x.dtype(), operands.slice_rows(rows));
                }
            })?;
        }
        let overhead = if x.rows() <= FEW_ROWS { GROUP } else { 2 };
        let count = |outputs| products.iter().map(|product| product.tasks(outputs)).sum();
        let outputs = self.workers.task_size([TASK_OUTPUTS, 2 * GROUP, GROUP], overhead, count);
        let mut count = 0;
        let ends = Vec::from_iter(products.iter().map(|product| {
            count += product.tasks(outputs);
            count
        }));
        let pieces = pieces(dtype, x.cols());
        self.workers.run(count, Arena::words(&pieces), &|mut arena, tasks| {
            let [sums, scales, decoded] = pieces.map(|words| arena.take(words));
            let sums = View::padded(sums, TASK_ROWS, TASK_OUTPUTS, F32);
            let decoded = View::padded(decoded, GROUP, x.cols(), dtype);
            let mut worker = Worker { simd, x, operands, has_codes, sums, scales, decoded };
            for task in tasks {
                let index = ends.partition_point(|&end| end <= task);
                let product = &products[index];
                let task = task + product.tasks(outputs) - ends[index];
                let across = product.output.cols().div_ceil(outputs);
                let rows = run(product.rows.len(), TASK_ROWS, task / across);
                worker.block(product, rows, run(product.output.cols(), outputs, task % across));
            }
        })
    }
}

struct Worker<'a> {
    simd: Simd,
    x: View<'a>,
    /// `x` in the operand type, where that is needed. With `has_codes` only NF4 weights can take it.
    operands: View<'a>,
    has_codes: bool,
    sums: View<'a>,
    scales: &'a mut [f32],
    decoded: View<'a>,
}

impl Worker<'_> {
    /// `rows` count from the product's first.
    fn block(&mut self, product: &RowProduct<'_>, rows: Range<usize>, cols: Range<usize>) {
        let simd = self.simd;
        let is_ragged = matches!(product.weight, Packable::Nf4(it) if !it.has_whole_blocks());
        let width = if rows.len() <= FEW_ROWS && !is_ragged { TASK_OUTPUTS } else { GROUP };
        let output = product.output.block(rows.clone(), cols.clone());
        let share = rows.len().div_ceil(cols.len().div_ceil(width));
        for (index, group) in runs(cols.len(), width).enumerate() {
            // Stores that miss the cache would hold up the start of the next task.
            output.slice_rows(run(rows.len(), share, index)).prefetch();
            let sums =
                self.sums.block(0..rows.len(), group.start..group.end.next_multiple_of(LINE));
            self.multiply(
                product,
                rows.clone(),
                cols.start + group.start..cols.start + group.end,
                sums,
            );
        }
        let sums = self.sums.block(0..rows.len(), 0..cols.len());
        if product.scale != 1.0 {
            simd.scale(sums, product.scale);
        }
        let bias = product.bias.map(|bias| bias.slice_cols(cols.clone()));
        let addend = product.addend.map(|addend| addend.block(rows.clone(), cols.clone()));
        bias.into_iter().chain(addend).for_each(|term| simd.add(term, sums));
        simd.convert(sums, output);
    }

    fn multiply(
        &mut self,
        product: &RowProduct<'_>,
        rows: Range<usize>,
        outputs: Range<usize>,
        sums: View<'_>,
    ) {
        let (simd, compute) = (self.simd, self.x.dtype());
        let is_few = rows.len() <= FEW_ROWS;
        let of_x = product.rows.start + rows.start..product.rows.start + rows.end;
        let decoded = || self.decoded.slice_rows(0..outputs.len());
        let (left, right, stored) = match product.weight.block(outputs.clone(), 0..self.x.cols()) {
            Packable::Dense(view) => {
                let bytes = view.address(0).cast_const()..view.address(view.rows());
                if is_few || self.has_codes || view.dtype() == self.decoded.dtype() {
                    (self.x, Right::Stored(view), bytes)
                } else {
                    // Once, rather than again for every few rows.
                    simd.convert(view, decoded());
                    (self.operands, Right::Operands(decoded()), bytes)
                }
            }
            Packable::Nf4(codes) if codes.has_whole_blocks() => {
                let blocks = codes.whole_blocks(simd, self.scales);
                let mut right = Right::Codes(blocks);
                if !is_few {
                    simd.decode_split(compute, blocks, decoded());
                    right = Right::Operands(decoded());
                }
                (self.operands, right, blocks.bytes().as_ptr_range())
            }
            ragged => {
                ragged.write(simd, decoded());
                (self.operands, Right::Operands(decoded()), [].as_ptr_range())
            }
        };
        // Many rows take long enough to fetch all of the next group.
        let len = if is_few { 0 } else { stored.end.addr() - stored.start.addr() };
        let ahead = stored.end..stored.end.wrapping_add(len);
        let low_rank = product
            .low_rank
            .map(|[hidden, b]| [hidden.slice_rows(rows), b.slice_rows(outputs.clone())]);
        simd.dots(compute, &Dots { left: left.slice_rows(of_x), right, low_rank, sums, ahead });
    }
}
