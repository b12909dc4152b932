//! The experts' projections: the sums of products of [`linear`](super::super::linear), once for
//! each expert that has rows.

use std::ops::Range;

use anyhow::Result;

use super::busy_experts;
use crate::backend::cpu::gradient::{self, WeightGradient};
use crate::backend::cpu::memory::{CpuScratch, Memory};
use crate::backend::cpu::pack::{Packable, Packable::Dense};
use crate::backend::cpu::product::{Product, Term, grouped};
use crate::backend::cpu::simd::Nf4View;
use crate::backend::cpu::view::View;
use crate::backend::cpu::{CpuEngine, Needs};
use crate::backend::op::{ExpertWeights, GroupedLinear};
use crate::backend::{DType, ExpertsShape, Matrix};

pub fn needs(dtype: DType, tokens: usize, shape: ExpertsShape) -> Needs {
    let shared = View::padded_words(tokens * shape.per_token, shape.rank, dtype);
    // The most terms: gate, up and their adapter.
    grouped::needs(dtype, 3).max(Needs { shared, ..gradient::needs(dtype) })
}

/// One expert's share of an operation.
struct OneExpert<'a> {
    memory: &'a Memory,
    op: &'a GroupedLinear,
    index: usize,
    rows: Range<usize>,
}

impl<'a> OneExpert<'a> {
    fn all(memory: &'a Memory, op: &'a GroupedLinear) -> Result<Vec<Self>> {
        let busy = busy_experts(memory, op.offsets, op.x.rows)?.into_iter();
        Ok(busy.map(|(index, rows)| Self { memory, op, index, rows }).collect())
    }

    /// Its sorted rows of an activation.
    fn rows(&self, all: Matrix) -> View<'a> {
        self.memory.view(all.slice_rows(self.rows.clone()))
    }

    /// Its matrix in a stack.
    fn own(&self, stack: Matrix) -> View<'a> {
        let rows = stack.rows / self.op.experts();
        self.memory.view(stack.slice_rows(self.index * rows..(self.index + 1) * rows))
    }

    /// Its weights, each with the outputs that it makes.
    fn weights(&self) -> Vec<(Packable<'a>, Range<usize>)> {
        match self.op.weights {
            ExpertWeights::Dense(all) => vec![(Dense(self.own(all.value)), 0..self.op.outputs())],
            ExpertWeights::Nf4(stack) => {
                let offsets = self.own(stack.offsets).elements::<f32>();
                let rows = stack.matrices.rows;
                let part = |(part, &offset): (usize, &f32)| {
                    let matrix = stack.matrix(self.index * offsets.len() + part, offset);
                    let codes = Nf4View::new(self.memory, matrix, self.op.x.dtype);
                    (Packable::Nf4(codes), part * rows..(part + 1) * rows)
                };
                offsets.iter().enumerate().map(part).collect()
            }
        }
    }
}

pub fn forward(
    engine: &mut CpuEngine,
    memory: &Memory,
    op: GroupedLinear,
    y: Option<Matrix>,
) -> Result<()> {
    let dtype = engine.simd.operand_type(op.x.dtype);
    let experts = OneExpert::all(memory, &op)?;
    if let Some((adapter, saved)) = op.adapter {
        let down = experts.iter().map(|expert| {
            let a = Dense(expert.own(adapter.a.value));
            let term = Term::transposed(Dense(expert.rows(op.x)), a);
            Product { scale: adapter.scale, ..Product::new(vec![term], expert.rows(saved)) }
        });
        engine.multiply_each(dtype, &down.collect::<Vec<_>>())?;
    }
    let Some(y) = y else { return Ok(()) };
    let mut products = Vec::new();
    for expert in &experts {
        for (weight, cols) in expert.weights() {
            let mut terms = vec![Term::transposed(Dense(expert.rows(op.x)), weight)];
            terms.extend(op.adapter.map(|(adapter, saved)| {
                let b = expert.own(adapter.b.value).slice_rows(cols.clone());
                Term::transposed(Dense(expert.rows(saved)), Dense(b))
            }));
            products.push(Product::new(terms, expert.rows(y).slice_cols(cols)));
        }
    }
    engine.multiply_each(dtype, &products)
}

pub fn backward(
    engine: &mut CpuEngine,
    memory: &Memory,
    shared: &mut CpuScratch,
    op: GroupedLinear,
    [dy, dx]: [Matrix; 2],
) -> Result<()> {
    let dtype = engine.simd.operand_type(op.x.dtype);
    let rank = op.adapter.map_or(0, |(adapter, _)| adapter.rank());
    let d_saved = shared.get(View::padded_words(op.x.rows, rank, dtype))?;
    let d_saved = View::padded(d_saved, op.x.rows, rank, dtype);

    let mut down = Vec::new();
    let mut gradients = Vec::new();
    let mut inputs = Vec::new();
    for expert in OneExpert::all(memory, &op)? {
        let [x, dy] = [op.x, dy].map(|all| expert.rows(all));
        let mut add_gradient = |all: Option<Matrix>, outputs, inputs| {
            gradients.extend(all.map(|it| WeightGradient {
                outputs,
                inputs,
                gradient: expert.own(it),
            }));
        };
        add_gradient(op.weights.gradient(), Dense(dy), Dense(x));
        let term = |(weight, cols)| Term::plain(Dense(dy.slice_cols(cols)), weight);
        let mut terms: Vec<_> = expert.weights().into_iter().map(term).collect();
        if let Some((adapter, saved)) = op.adapter {
            let dh = d_saved.slice_rows(expert.rows.clone());
            let term = Term::plain(Dense(dy), Dense(expert.own(adapter.b.value)));
            down.push(Product { scale: adapter.scale, ..Product::new(vec![term], dh) });
            add_gradient(adapter.b.gradient, Dense(dy), Dense(expert.rows(saved)));
            add_gradient(adapter.a.gradient, Dense(dh), Dense(x));
            terms.push(Term::plain(Dense(dh), Dense(expert.own(adapter.a.value))));
        }
        inputs.push(Product::new(terms, expert.rows(dx)));
    }
    engine.multiply_each(dtype, &down)?;
    engine.add_gradients(dtype, &gradients)?;
    engine.multiply_each(dtype, &inputs)
}
