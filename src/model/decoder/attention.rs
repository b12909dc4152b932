//! Self-attention: `output(attend(rotate(head_norms(qkv(x)))))`.
//!
//! The linears and norms work on rows. Rotation and attention work on tokens, of which there are
//! more when prefixes are shared.

use anyhow::{Result, ensure};

use super::Passes;
use super::block::{BlockPass, Body, norm_backward};
use super::linear::{Input, LinearPass, Output};
use super::memory::Lifetime;
use super::positions::Positions;
use crate::backend::op::{Attention, HeadLayout, Norm, Rotary};
use crate::backend::{DType, Device, Matrix, Op};
use crate::model::LinearModule;

#[derive(Clone, Debug, PartialEq)]
pub struct SelfAttention {
    pub heads: HeadLayout,
    pub positions: Positions,
    pub window: Option<usize>,
    pub qkv: Vec<LinearModule>,
    /// The norms over each query head and each key head.
    pub head_norms: Option<[&'static str; 2]>,
    pub output: LinearModule,
}

impl Body for SelfAttention {
    fn linears(&self) -> Vec<&[LinearModule]> {
        vec![&self.qkv, std::slice::from_ref(&self.output)]
    }

    fn norms(&self) -> Vec<(&'static str, usize)> {
        self.head_norms.into_iter().flatten().map(|name| (name, self.heads.size)).collect()
    }

    /// Two products forward and four backward, for each query and key that meet.
    fn flops(&self, length: usize) -> f64 {
        12.0 * self.output.inputs as f64 * Attention::pairs(length, self.window)
    }

    fn forward(
        &self,
        device: &mut Device,
        block: &BlockPass<'_>,
        input: Input,
        output: Option<Output>,
    ) -> Result<()> {
        let [qkv, projection] = block.linears();
        let attention = self.attention(block, &projection);
        let cached = block.layer.pass.cached;
        let of_tokens = attention.qkv.slice_rows(cached..attention.qkv.rows);
        let prefixes = block.layer.pass.prefixes;
        let of_rows = prefixes.map_or(of_tokens, |_| self.like_qkv(block, "qkv", block.rows()));

        qkv.forward(device, input, Output::to(of_rows))?;
        for (norm, raw, heads) in self.head_norms(block, of_rows) {
            device.run(Op::Convert { x: heads, y: raw })?;
            device.run(Op::Norm { norm, x: raw, y: heads, skip: None })?;
        }
        if let Some(prefixes) = prefixes {
            device.run(prefixes.to_tokens(of_rows, of_tokens))?;
        }
        let rotation = self.rotation(block, of_tokens, false);
        device.run_pair(rotation, Op::Attention { attention, cached })?;
        projection.forward(device, attended(block, &projection, attention.out), output)
    }

    fn backward(
        &self,
        device: &mut Device,
        block: &BlockPass<'_>,
        input: Input,
        dy: Matrix,
        dx: Option<Matrix>,
    ) -> Result<()> {
        let [qkv, projection] = block.linears();
        let attention = self.attention(block, &projection);
        let (tokens, width) = attention.out.shape();
        let prefixes = block.layer.pass.prefixes;
        let d_out = block.scratch("d_out", tokens, width);
        let d_attended = prefixes.map_or(d_out, |_| block.scratch("d_attended", dy.rows, width));
        let d_qkv = self.like_qkv(block, "d_qkv", tokens);
        let d_rows = prefixes.map_or(d_qkv, |_| self.like_qkv(block, "d_qkv of rows", dy.rows));

        let attended = attended(block, &projection, attention.out);
        projection.backward(device, attended, dy, Some(d_attended))?;
        if let Some(prefixes) = prefixes {
            device.run(prefixes.to_rows_backward(d_attended, d_out))?;
        }
        let backward = Op::AttentionBackward { attention, d_out, d_qkv };
        match self.rotation(block, d_qkv, true) {
            Some(rotation) => device.run_pair(backward, rotation)?,
            None => device.run(backward)?,
        }
        if let Some(prefixes) = prefixes {
            device.run(prefixes.to_tokens_backward(d_qkv, d_rows))?;
        }
        for (norm, raw, d_heads) in self.head_norms(block, d_rows) {
            device.run(norm_backward(norm, raw, d_heads, d_heads))?;
        }
        qkv.backward(device, input, d_rows, dx)
    }
}

impl SelfAttention {
    pub fn new(
        heads: HeadLayout,
        positions: Positions,
        qkv: Vec<LinearModule>,
        output: LinearModule,
    ) -> Self {
        Self { heads, positions, window: None, qkv, head_norms: None, output }
    }

    pub fn check(&self) -> Result<()> {
        let HeadLayout { heads, kv_heads, size, .. } = self.heads;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} attention heads cannot share {kv_heads} key and value heads evenly"
        );
        ensure!(
            size.is_multiple_of(2) && (2..=256).contains(&size),
            "attention heads of {size} channels are not supported: they must be even and at most 256"
        );
        Ok(())
    }

    fn attention<'a>(&self, block: &BlockPass<'a>, projection: &LinearPass<'_>) -> Attention<'a> {
        let buffers = block.layer.buffers;
        let tokens = block.layer.pass.tokens();
        let qkv = if buffers.capacity.passes == Passes::Generation {
            let shape = (buffers.capacity.longest_sequence, self.heads.width());
            let cache = block.buffer(Lifetime::Cache, "qkv", shape, block.layer.model.spec.compute);
            cache.top(block.layer.pass.cached + tokens)
        } else {
            block.saved("qkv", tokens, self.heads.width())
        };
        let has_slopes = matches!(self.positions, Positions::Alibi { .. });
        Attention {
            qkv,
            layout: self.heads,
            spans: &buffers.inputs.spans,
            window: self.window,
            slopes: has_slopes.then(|| buffers.position_tables.of(&self.positions)),
            out: projection.input_buffer(Lifetime::Saved, "out", tokens),
            log_sums: block.buffer(
                Lifetime::Saved,
                "log_sums",
                (tokens, self.heads.heads),
                DType::F32,
            ),
        }
    }

    /// `qkv` has a row for each token.
    fn rotation(&self, block: &BlockPass<'_>, qkv: Matrix, inverse: bool) -> Option<Op<'static>> {
        let Positions::Rotary { pairing, .. } = self.positions else { return None };
        let table = block.layer.buffers.position_tables.of(&self.positions);
        let positions = block.layer.buffers.inputs.positions.top(qkv.rows);
        Some(Op::Rotary(Rotary { qkv, layout: self.heads, pairing, table, positions, inverse }))
    }

    /// Each norm over heads, with its saved input and its columns of `qkv`.
    fn head_norms(
        &self,
        block: &BlockPass<'_>,
        qkv: Matrix,
    ) -> impl Iterator<Item = (Norm, Matrix, Matrix)> {
        let keys = self.heads.key_col(0)..self.heads.value_col(0);
        let raw = block.saved("qk before their norms", qkv.rows, keys.end);
        let norms = block.weights.norms.iter().zip([0..keys.start, keys]);
        norms.map(move |(&norm, cols)| (norm, raw.slice_cols(cols.clone()), qkv.slice_cols(cols)))
    }

    fn like_qkv(&self, block: &BlockPass<'_>, name: &'static str, rows: usize) -> Matrix {
        block.scratch(name, rows, self.heads.width())
    }
}

/// Attention's output `out`, as the rows that the projection takes.
pub(super) fn attended(block: &BlockPass<'_>, projection: &LinearPass<'_>, out: Matrix) -> Input {
    let Some(prefixes) = block.layer.pass.prefixes else {
        return Input { x: out, producer: None, saved: true };
    };
    let x = projection.input_buffer(Lifetime::Scratch, "input", block.rows());
    Input { x, producer: Some(prefixes.to_rows(out, x)), saved: false }
}
