//! Rotary positions.

use anyhow::Result;

use super::copy::indices;
use super::simd::vectorized;
use super::view::{LINE, View};
use super::{CpuEngine, Memory};
use crate::backend::op::{Pairing, Rotary};

pub fn run(engine: &mut CpuEngine, memory: &Memory, op: Rotary) -> Result<()> {
    let Rotary { layout, pairing, inverse, .. } = op;
    let simd = engine.simd;
    let (qkv, table) = (memory.view(op.qkv), memory.view(op.table));
    let positions = indices(memory, op.positions, table.rows())?;
    let axes = op.positions.cols;
    // Queries and keys lie in runs of heads that end where values begin.
    let (runs, width) = if layout.interleaved {
        (layout.heads, 2 * layout.size)
    } else {
        (1, (layout.heads + layout.kv_heads) * layout.size)
    };
    let sign = if inverse { -1.0 } else { 1.0 };
    engine.workers.rows(qkv.shape(), width, &|mut arena, rows| {
        let heads = arena.take(width);
        for row in rows {
            let positions = &positions[row * axes..][..axes];
            for col in (0..runs).map(|run| layout.query_col(run)) {
                let view = qkv.block(row..row + 1, col..col + width);
                simd.read(view, heads);
                rotate(simd, heads, layout.size, pairing, table, positions, sign);
                simd.write(heads, view);
            }
        }
    })
}

vectorized! {
    fn rotate(
        heads: &mut [f32],
        size: usize,
        pairing: Pairing,
        table: View<'_>,
        positions: &[u32],
        sign: f32,
    ) {
        let rotated = |a: f32, b: f32, cos: f32, sin: f32| {
            (a * cos - b * (sign * sin), b * cos + a * (sign * sin))
        };
        let width = table.cols();
        for (axis, &position) in positions.iter().enumerate() {
            let (cos, sin) = table.values::<f32>(position as usize).split_at(width / 2);
            for head in heads.chunks_exact_mut(size) {
                let run = &mut head[axis * width..][..width];
                if pairing == Pairing::Adjacent {
                    for (([a, b], &cos), &sin) in run.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
                        (*a, *b) = rotated(*a, *b, cos, sin);
                    }
                    continue;
                }
                // Half a head is too short for the loop that the compiler would make of it.
                let (a, b) = run.split_at_mut(width / 2);
                let whole = width / 2 / LINE * LINE;
                let lines = a.as_chunks_mut::<LINE>().0.iter_mut().zip(b.as_chunks_mut::<LINE>().0);
                let angles = cos.as_chunks::<LINE>().0.iter().zip(sin.as_chunks::<LINE>().0);
                for ((a, b), (&cos, &sin)) in lines.zip(angles) {
                    let (mut new_a, mut new_b) = (*a, *b);
                    for i in 0..LINE {
                        (new_a[i], new_b[i]) = rotated(new_a[i], new_b[i], cos[i], sin[i]);
                    }
                    (*a, *b) = (new_a, new_b);
                }
                for i in whole..width / 2 {
                    (a[i], b[i]) = rotated(a[i], b[i], cos[i], sin[i]);
                }
            }
        }
    }
}
