//! Operations that only move values: clearing, converting, gathering and scattering.

use anyhow::{Result, bail};

use super::view::{Arena, View, runs};
use super::workers::TASK_ELEMENTS;
use super::{CpuEngine, Memory};
use crate::backend::op::{SplitHeads, SumRows};
use crate::backend::{DType, Matrix};

/// The columns that one task scatters. Tasks take columns because rows may repeat.
const SCATTER_COLS: usize = 128;

/// The numbers in `matrix`, which must be rows of a table.
pub fn indices(memory: &Memory, matrix: Matrix, rows: usize) -> Result<&[u32]> {
    let indices = memory.view(matrix).elements::<u32>();
    match indices.iter().find(|&&index| index as usize >= rows) {
        Some(index) => bail!("row {index} is outside a table of {rows}"),
        None => Ok(indices),
    }
}

pub fn zero(engine: &mut CpuEngine, x: View<'_>) -> Result<()> {
    let x = x.flat().expect("the view is contiguous");
    engine.workers.runs((x.cols(), 4 * TASK_ELEMENTS), 0, &|_, cols| x.slice_cols(cols).clear())
}

pub fn convert(engine: &mut CpuEngine, x: View<'_>, y: View<'_>) -> Result<()> {
    let simd = engine.simd.exact();
    match x.flat().zip(y.flat()) {
        Some((x, y)) => engine.workers.runs((x.cols(), TASK_ELEMENTS), 0, &|_, cols| {
            simd.convert(x.slice_cols(cols.clone()), y.slice_cols(cols));
        }),
        None => engine.workers.rows(x.shape(), 0, &|_, rows| {
            simd.convert(x.slice_rows(rows.clone()), y.slice_rows(rows));
        }),
    }
}

pub fn split_heads(engine: &mut CpuEngine, memory: &Memory, op: SplitHeads) -> Result<()> {
    let simd = engine.simd;
    let fused = memory.view(op.fused);
    let halves = op.halves.map(|half| memory.view(half));
    engine.workers.rows(fused.shape(), 0, &|_, rows| {
        for (head, cols) in runs(fused.cols(), op.size).enumerate() {
            let first = head / 2 * op.size;
            let own = halves[head % 2].block(rows.clone(), first..first + op.size);
            let fused = fused.block(rows.clone(), cols);
            if op.inverse { simd.convert(own, fused) } else { simd.convert(fused, own) }
        }
    })
}

pub fn gather(
    engine: &mut CpuEngine,
    memory: &Memory,
    [table, rows, y]: [Matrix; 3],
) -> Result<()> {
    let simd = engine.simd;
    let (table, y) = (memory.view(table), memory.view(y));
    let indices = indices(memory, rows, table.rows())?;
    engine.workers.rows(y.shape(), 0, &|_, rows| {
        rows.for_each(|row| simd.convert(table.row(indices[row] as usize), y.row(row)));
    })
}

pub fn scatter_add(
    engine: &mut CpuEngine,
    memory: &Memory,
    [x, rows, table]: [Matrix; 3],
) -> Result<()> {
    let simd = engine.simd;
    let (x, table) = (memory.view(x), memory.view(table));
    let indices = indices(memory, rows, table.rows())?;
    engine.workers.runs((x.cols(), SCATTER_COLS), 0, &|_, cols| {
        let (x, table) = (x.slice_cols(cols.clone()), table.slice_cols(cols));
        for (row, &index) in indices.iter().enumerate() {
            simd.add(x.row(row), table.row(index as usize));
        }
    })
}

pub fn sum_rows(engine: &mut CpuEngine, memory: &Memory, op: SumRows) -> Result<()> {
    let simd = engine.simd.exact();
    let (x, y) = (memory.view(op.x), memory.view(op.y));
    let firsts = memory.view(op.firsts).elements::<u32>();
    let nexts = op.nexts.map_or(&[][..], |nexts| memory.view(nexts).elements());
    engine.workers.rows(y.shape(), Arena::words(&[y.cols(); 2]), &|mut arena, rows| {
        let [sum, term] = [(); 2].map(|()| arena.matrix(1, y.cols(), DType::F32));
        for row in rows {
            let mut chain = op.chain(firsts[row], nexts).map(|from| x.row(from)).peekable();
            match chain.next() {
                None => y.row(row).clear(),
                Some(only) if chain.peek().is_none() => simd.convert(only, y.row(row)),
                Some(first) => {
                    simd.convert(first, sum);
                    for next in chain {
                        simd.convert(next, term);
                        simd.add(term, sum);
                    }
                    simd.convert(sum, y.row(row));
                }
            }
        }
    })
}
