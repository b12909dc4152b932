//! Rotary positions.

use anyhow::Result;
use candle_nn::rotary_emb::{rope_i_slow, rope_slow};

use super::memory::ReferenceMemory;
use crate::backend::op::{Pairing, Rotary};

pub fn rotate(memory: &mut ReferenceMemory, op: Rotary) -> Result<()> {
    let Rotary { qkv, layout, pairing, table, positions, inverse } = op;
    let (width, pairs) = (table.cols, table.cols / 2);
    let rope = match pairing {
        Pairing::Halves => rope_slow,
        Pairing::Adjacent => rope_i_slow,
    };
    for axis in 0..positions.cols {
        let angles = memory.load_rows(table, positions.slice_cols(axis..axis + 1))?;
        let (cos, sin) = (angles.narrow(1, 0, pairs)?, angles.narrow(1, pairs, pairs)?);
        let sin = if inverse { sin.neg()? } else { sin };
        let queries = (0..layout.heads).map(|head| layout.query_col(head));
        for head_col in queries.chain((0..layout.kv_heads).map(|head| layout.key_col(head))) {
            let run = qkv.slice_cols(head_col + axis * width..head_col + (axis + 1) * width);
            let x = memory.load(run)?.reshape((1, 1, qkv.rows, width))?;
            memory.store(run, &rope(&x, &cos, &sin)?)?;
        }
    }
    Ok(())
}
