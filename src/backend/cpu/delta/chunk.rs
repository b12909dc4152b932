//! One chunk's forward pass, for a key head and then for each of its value heads in turn.

use std::ops::Range;

use super::convolution::{Convolution, Mixed};
use super::rows::{Allocator, scale_rows, times, transpose, transposed_times};
use super::{CHUNK, PerToken, Rule, padded_sizes};
use crate::backend::cpu::simd::math::{multiply_add, sigmoid};
use crate::backend::cpu::simd::{Simd, vectorized};
use crate::backend::cpu::view::{LINE, View};
use crate::backend::op::DeltaLayout;

/// A smaller decay counts as 0. Products of such are subnormal, which many processors are slow with.
const NEGLIGIBLE: f32 = 1e-12;

/// What follows from `b` and `a`, for each token.
pub struct Gates {
    pub beta: PerToken,
    /// `g`, and its derivative by `a`.
    pub log_decay: PerToken,
    pub slope: PerToken,
    /// The decay from the chunk's start to a token (`e`), and from a token to the end (`f`).
    pub from_start: PerToken,
    pub to_end: PerToken,
}

/// The letters are those of the manual. A square matrix has a row and a column for each token.
pub struct DeltaChunk<'a> {
    pub convolution: Convolution<'a>,
    pub len: usize,
    pub gates: Gates,
    /// Holds one transposed operand at a time.
    pub transposed: View<'a>,
    /// `K Kᵀ` and `Q Kᵀ`
    pub key_products: View<'a>,
    pub query_products: View<'a>,
    /// `D`, `T` and `P`
    pub decays: View<'a>,
    pub inverse: View<'a>,
    pub scores: View<'a>,
    /// `K S` and `e ∘ Q S`
    pub predicted: View<'a>,
    pub recalled: View<'a>,
    /// `U` and `O`
    pub updates: View<'a>,
    out: View<'a>,
    spare: View<'a>,
}

impl<'a> DeltaChunk<'a> {
    pub fn new(allocator: &mut Allocator<'a>, layout: DeltaLayout) -> Self {
        let (keys, values) = padded_sizes(layout);
        let zeros = [0.0; CHUNK];
        Self {
            convolution: Convolution::new(allocator, layout),
            len: 0,
            gates: Gates {
                beta: zeros,
                log_decay: zeros,
                slope: zeros,
                from_start: zeros,
                to_end: zeros,
            },
            transposed: allocator.matrix(keys.max(values), CHUNK),
            key_products: allocator.zeros(CHUNK, CHUNK),
            query_products: allocator.zeros(CHUNK, CHUNK),
            decays: allocator.matrix(CHUNK, CHUNK),
            inverse: allocator.matrix(CHUNK, CHUNK),
            scores: allocator.matrix(CHUNK, CHUNK),
            predicted: allocator.matrix(CHUNK, values),
            recalled: allocator.matrix(CHUNK, values),
            updates: allocator.matrix(CHUNK, values),
            out: allocator.matrix(CHUNK, values),
            spare: allocator.matrix(CHUNK, values),
        }
    }

    /// This chunk's rows of a matrix.
    pub fn top(&self, of: View<'a>) -> View<'a> {
        of.slice_rows(0..self.len)
    }

    /// The part of a square matrix that a product writes.
    pub fn square(&self, of: View<'a>) -> View<'a> {
        of.block(0..self.len, 0..self.len.next_multiple_of(LINE))
    }

    /// Shaped like the values, and free between calls.
    pub fn spare(&self) -> View<'a> {
        self.top(self.spare)
    }

    pub fn mixed(&self) -> Mixed<'a> {
        self.convolution.outputs(self.len)
    }

    /// The decay over the whole chunk.
    pub fn decay(&self) -> f32 {
        self.gates.from_start[self.len - 1]
    }

    /// Makes what the value heads of a key head share.
    pub fn read(
        &mut self,
        rule: &Rule<'_>,
        key_head: usize,
        sequence: &Range<usize>,
        rows: &Range<usize>,
    ) {
        self.len = rows.len();
        let mixed = self.convolution.forward(rule, key_head, sequence, rows);
        let keys = transpose(rule.simd, mixed.keys(), self.transposed);
        for (left, to) in
            [(mixed.keys(), self.key_products), (mixed.queries(), self.query_products)]
        {
            rule.simd.add_products(&[times(left, keys)], None, self.square(to));
        }
    }

    /// `U = T (β ∘ (V − e ∘ K S))`
    pub fn solve(
        &mut self,
        rule: &Rule<'_>,
        head: usize,
        member: usize,
        rows: &Range<usize>,
        state: View<'a>,
    ) {
        let simd = rule.simd;
        self.read_gates(rule, head, rows);
        rule.head(rule.projected, rows, rule.layout.z_col(head)).prefetch();
        decay_within(simd, &mut self.gates, self.decays.slice_rows(0..self.len));
        invert(simd, self);
        let predicted = self.top(self.predicted);
        simd.add_products(&[times(self.mixed().keys(), state)], None, predicted);
        errors(simd, &self.gates, self.mixed().values(member), predicted, self.spare());
        simd.add_products(
            &[times(self.top(self.inverse), self.spare())],
            None,
            self.top(self.updates),
        );
    }

    /// `O = e ∘ Q S + P U`
    pub fn attend(&self, simd: Simd, state: View<'a>) -> View<'a> {
        let [scores, updates, recalled, out] =
            [self.scores, self.updates, self.recalled, self.out].map(|it| self.top(it));
        simd.add_products(&[times(self.mixed().queries(), state)], None, self.spare());
        scale_rows(simd, self.spare(), &self.gates.from_start, recalled);
        simd.add_products(&[times(scores, updates)], Some(recalled), out);
        out
    }

    /// `S = γ S + Kᵀ (f ∘ U)`
    pub fn advance(&self, simd: Simd, state: View<'a>) {
        scale_rows(simd, self.updates, &self.gates.to_end, self.spare());
        simd.scale(state, self.decay());
        let written = transposed_times(self.mixed().keys(), state.rows(), self.spare());
        simd.add_products(&[written], Some(state), state);
    }

    fn read_gates(&mut self, rule: &Rule<'_>, head: usize, rows: &Range<usize>) {
        let [b, a] = [rule.layout.b_col(head), rule.layout.a_col(head)].map(|col| {
            let mut values = [0.0; CHUNK];
            let column = rule.projected.block(rows.clone(), col..col + 1);
            rule.simd.convert(column, View::vector(&mut values[..rows.len()]).reshape(1));
            values
        });
        let rate = rule.a_log[head].exp();
        for token in 0..rows.len() {
            let x = a[token] + rule.dt_bias[head];
            let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
            self.gates.beta[token] = sigmoid::<false>(b[token]);
            self.gates.log_decay[token] = -rate * softplus;
            self.gates.slope[token] = -rate * sigmoid::<false>(x);
        }
    }
}

/// A row of a square matrix.
#[inline(always)]
pub fn square_row(of: View<'_>, row: usize) -> &PerToken {
    of.values(row).try_into().expect("the matrix is as wide as a chunk")
}

#[inline(always)]
pub fn set_square_row(of: View<'_>, row: usize, values: &PerToken) {
    of.update(row, |row: &mut [f32]| row.copy_from_slice(values));
}

vectorized! {
    /// Each row of `D` is the last times a token's decay. Differences of summed logarithms would
    /// lose a weak decay that follows a strong one.
    fn decay_within(gates: &mut Gates, decays: View<'_>) {
        let flushed = |decay: f32| if decay < NEGLIGIBLE { 0.0 } else { decay };
        let steps = gates.log_decay.map(f32::exp);
        let mut row = [0.0; CHUNK];
        let mut from_start = 1.0;
        for (token, &step) in steps[..decays.rows()].iter().enumerate() {
            let step = flushed(step);
            for (lane, decay) in row.iter_mut().enumerate() {
                *decay = if lane as i32 == token as i32 { 1.0 } else { flushed(*decay * step) };
            }
            set_square_row(decays, token, &row);
            from_start = flushed(from_start * step);
            gates.from_start[token] = from_start;
        }
        gates.to_end = row;
    }

    /// Makes `T` and `P`. The inverse is taken without the decays, which then only scale it.
    fn invert(chunk: &DeltaChunk<'_>) {
        let mut plain = [[0.0; CHUNK]; CHUNK];
        for token in 0..chunk.len {
            let mut row = [0.0; CHUNK];
            for (earlier, &product) in plain[..token].iter().zip(square_row(chunk.key_products, token)) {
                for lane in 0..CHUNK {
                    row[lane] = multiply_add::<FUSED>(product, earlier[lane], row[lane]);
                }
            }
            let beta = chunk.gates.beta[token];
            for (lane, value) in plain[token].iter_mut().enumerate() {
                *value = if lane as i32 == token as i32 { 1.0 } else { -beta * row[lane] };
            }
            let decays = square_row(chunk.decays, token);
            let products = square_row(chunk.query_products, token);
            for (from, to) in [(&plain[token], chunk.inverse), (products, chunk.scores)] {
                let mut row = *from;
                row.iter_mut().zip(decays).for_each(|(value, decay)| *value *= decay);
                set_square_row(to, token, &row);
            }
        }
    }

    /// `to = β ∘ (V − e ∘ predicted)`
    fn errors(gates: &Gates, values: View<'_>, predicted: View<'_>, to: View<'_>) {
        for token in 0..to.rows() {
            let (beta, decay) = (gates.beta[token], gates.from_start[token]);
            let pairs = values.values::<f32>(token).iter().zip(predicted.values::<f32>(token));
            to.update(token, |to: &mut [f32]| {
                for (to, (value, predicted)) in to.iter_mut().zip(pairs) {
                    *to = beta * (value - decay * predicted);
                }
            });
        }
    }
}
