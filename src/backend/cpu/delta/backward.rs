//! The backward pass: one sweep makes each chunk's first state again, and a second goes back.

use std::ops::Range;

use anyhow::Result;

use super::chunk::{DeltaChunk, set_square_row, square_row};
use super::convolution::ConvolutionGradients;
use super::output::GatedNorm;
use super::rows::{
    Allocator, inner_product, row_dots, scale_rows, times, transpose, transposed_times,
};
use super::{CHUNK, PerToken, Rule, chunks, padded_sizes, state_at};
use crate::backend::Matrix;
use crate::backend::cpu::CpuEngine;
use crate::backend::cpu::memory::{CpuScratch, Memory};
use crate::backend::cpu::simd::math::sum;
use crate::backend::cpu::simd::vectorized;
use crate::backend::cpu::view::{Arena, View};
use crate::backend::op::{DeltaLayout, DeltaRule};

/// The sequences are cut into at most this many blocks, each with its own sums for the parameters.
const BLOCKS: usize = 16;

pub fn arena_words(layout: DeltaLayout, longest: usize) -> usize {
    Allocator::measure(|allocator| _ = DeltaBackward::new(allocator, layout, longest))
}

pub fn shared_words(layout: DeltaLayout) -> usize {
    Allocator::measure(|allocator| _ = ParameterSums::new(allocator, layout, BLOCKS))
}

/// The parameters' gradients, with a row for each block. The norm's has one for each task.
struct ParameterSums<'a> {
    convolution: View<'a>,
    a_log: View<'a>,
    dt_bias: View<'a>,
    norm: View<'a>,
}

impl<'a> ParameterSums<'a> {
    fn new(allocator: &mut Allocator<'a>, layout: DeltaLayout, blocks: usize) -> Self {
        Self {
            convolution: allocator.matrix(blocks, layout.channels() * layout.taps),
            a_log: allocator.zeros(blocks, layout.value_heads),
            dt_bias: allocator.zeros(blocks, layout.value_heads),
            norm: allocator.zeros(blocks * layout.key_heads, layout.value_size),
        }
    }
}

/// What all tasks share.
struct BackwardOperands<'a> {
    rule: Rule<'a>,
    d_out: View<'a>,
    d_projected: View<'a>,
    sums: ParameterSums<'a>,
}

pub fn backward(
    engine: &mut CpuEngine,
    memory: &Memory,
    shared: &mut CpuScratch,
    op: DeltaRule<'_>,
    d_out: Matrix,
    d_projected: Matrix,
) -> Result<()> {
    let layout = op.layout;
    let rule = Rule::new(engine.simd, memory, op);
    let block_of = |sequence: &Range<usize>| sequence.start * BLOCKS / op.projected.rows;
    let sequences = rule.sequences.clone();
    let blocks: Vec<_> = sequences.chunk_by(|a, b| block_of(a) == block_of(b)).collect();
    let longest = sequences.iter().map(Range::len).max().unwrap_or(0);
    let mut shared = Allocator::of(Arena(shared.get(shared_words(layout))?));
    let sums = ParameterSums::new(&mut shared, layout, blocks.len());
    let operands = &BackwardOperands {
        rule,
        d_out: memory.view(d_out),
        d_projected: memory.view(d_projected),
        sums,
    };

    let words = arena_words(layout, longest);
    engine.workers.run(blocks.len() * layout.key_heads, words, &|arena, tasks| {
        let mut pass = DeltaBackward::new(&mut Allocator::of(arena), layout, longest);
        for task in tasks {
            let (block, key_head) = (task / layout.key_heads, task % layout.key_heads);
            pass.chunk.convolution.take_weights(&operands.rule, key_head);
            for sequence in blocks[block] {
                pass.make_states(&operands.rule, key_head, sequence);
                pass.go_back(operands, block, key_head, sequence);
            }
            if op.parameters.convolution.gradient.is_some() {
                pass.convolution.hand_over(layout, key_head, operands.sums.convolution.row(block));
            }
        }
    })?;

    let ParameterSums { convolution, a_log, dt_bias, norm } = operands.sums;
    for (sums, parameter) in
        [convolution, a_log, dt_bias, norm].into_iter().zip(op.parameters.all())
    {
        if let Some(gradient) = parameter.gradient {
            engine.add_column_sums(sums, memory.view(gradient.reshape(1, sums.cols())))?;
        }
    }
    Ok(())
}

/// One thread's working memory.
struct DeltaBackward<'a> {
    chunk: DeltaChunk<'a>,
    convolution: ConvolutionGradients<'a>,
    /// For each chunk, the group's states at its start.
    states: View<'a>,
    /// The gradients of the group's states at the chunk's end.
    d_states: View<'a>,
    transposed_state: View<'a>,
    /// `dO`, whose padding stays zero.
    d_out: View<'a>,
    /// More matrices that are shaped like the values.
    values: [View<'a>; 3],
    /// `dO Uᵀ` and `dV Uᵀ`
    out_products: View<'a>,
    value_products: View<'a>,
    /// The gradients of `Q Kᵀ` and `K Kᵀ`, summed over the group.
    d_query_products: View<'a>,
    d_key_products: View<'a>,
}

impl<'a> DeltaBackward<'a> {
    fn new(allocator: &mut Allocator<'a>, layout: DeltaLayout, longest: usize) -> Self {
        let (keys, values) = padded_sizes(layout);
        Self {
            chunk: DeltaChunk::new(allocator, layout),
            convolution: ConvolutionGradients::new(allocator, layout),
            d_states: allocator.matrix(layout.group() * keys, values),
            transposed_state: allocator.matrix(values, keys),
            d_out: allocator.zeros(CHUNK, values),
            values: [(); 3].map(|()| allocator.matrix(CHUNK, values)),
            out_products: allocator.zeros(CHUNK, CHUNK),
            value_products: allocator.zeros(CHUNK, CHUNK),
            d_query_products: allocator.matrix(CHUNK, CHUNK),
            d_key_products: allocator.matrix(CHUNK, CHUNK),
            states: allocator.matrix(longest.div_ceil(CHUNK) * layout.group() * keys, values),
        }
    }

    fn state(&self, layout: DeltaLayout, chunk: usize, member: usize) -> View<'a> {
        state_at(self.states, layout, chunk * layout.group() + member)
    }

    fn make_states(&mut self, rule: &Rule<'_>, key_head: usize, sequence: &Range<usize>) {
        let layout = rule.layout;
        (0..layout.group()).for_each(|member| self.state(layout, 0, member).clear());
        let chunks = chunks(sequence);
        for (index, rows) in chunks[..chunks.len() - 1].iter().enumerate() {
            self.chunk.read(rule, key_head, sequence, rows);
            for (member, head) in rule.group(key_head) {
                let [state, next] = [index, index + 1].map(|at| self.state(layout, at, member));
                self.chunk.solve(rule, head, member, rows, state);
                rule.simd.convert(state, next);
                self.chunk.advance(rule.simd, next);
            }
        }
    }

    fn go_back(
        &mut self,
        operands: &BackwardOperands<'_>,
        block: usize,
        key_head: usize,
        sequence: &Range<usize>,
    ) {
        let rule = &operands.rule;
        let Rule { simd, layout, .. } = *rule;
        self.d_states.clear();
        for (index, rows) in chunks(sequence).iter().enumerate().rev() {
            self.chunk.read(rule, key_head, sequence, rows);
            self.convolution.begin(simd, rows.len(), rows.end == sequence.end);
            let d_mixed = self.chunk.convolution.mixed(self.convolution.rows, rows.len());
            let [d_queries, d_keys] = [d_mixed.queries(), d_mixed.keys()];
            let [d_qk, d_kk] =
                [self.d_query_products, self.d_key_products].map(|it| self.chunk.top(it));
            [d_queries, d_keys, d_qk, d_kk].into_iter().for_each(View::clear);

            for (member, head) in rule.group(key_head) {
                let d_out = rule.head(operands.d_out, rows, head * layout.value_size);
                d_out.prefetch();
                let state = self.state(layout, index, member);
                self.chunk.solve(rule, head, member, rows, state);
                let out = self.chunk.attend(simd, state);

                let gradients = self.chunk.top(self.d_out);
                simd.convert(d_out, gradients.slice_cols(0..layout.value_size));
                let d_norm = operands.sums.norm.row(block * layout.key_heads + key_head);
                let d_z = rule.head(operands.d_projected, rows, layout.z_col(head));
                GatedNorm::new(rule, head, rows, out, self.chunk.spare())
                    .backward(gradients, d_norm, d_z);

                let (d_b, d_log_decay) = self.rule_backward(rule, member, state);
                self.store_gates(operands, block, head, rows, d_b, &d_log_decay);
            }

            let mixed = self.chunk.mixed();
            let [queries, keys] = [mixed.queries(), mixed.keys()];
            simd.add_products(&[times(d_qk, keys)], Some(d_queries), d_queries);
            let of_keys = [
                transposed_times(d_qk, rows.len(), queries),
                times(d_kk, keys),
                transposed_times(d_kk, rows.len(), keys),
            ];
            simd.add_products(&of_keys, Some(d_keys), d_keys);
            let d_projected = operands.d_projected.slice_rows(rows.clone());
            self.convolution.finish(rule, &self.chunk.convolution, key_head, d_projected);
        }
    }

    /// Takes `dO` and the state's gradient back through one value head's chunk. Returns the
    /// gradients of `b` and `g`.
    fn rule_backward(
        &self,
        rule: &Rule<'_>,
        member: usize,
        state: View<'a>,
    ) -> (PerToken, PerToken) {
        let Self { chunk, .. } = self;
        let (simd, len, gates) = (rule.simd, chunk.len, &chunk.gates);
        let d_state = state_at(self.d_states, rule.layout, member);
        let d_mixed = chunk.convolution.mixed(self.convolution.rows, len);
        let [d_queries, d_keys, d_values] =
            [d_mixed.queries(), d_mixed.keys(), d_mixed.values(member)];
        let [queries, keys] = [chunk.mixed().queries(), chunk.mixed().keys()];
        let [d_out, updates] = [self.d_out, chunk.updates].map(|it| chunk.top(it));

        // dU = Pᵀ dO + f ∘ K dS, and dV = β ∘ Tᵀ dU.
        let [d_written, d_updates, d_errors] = self.values.map(|it| chunk.top(it));
        simd.add_products(&[times(keys, d_state)], None, chunk.spare());
        scale_rows(simd, chunk.spare(), &gates.to_end, d_written);
        let d_attended = transposed_times(chunk.top(chunk.scores), len, d_out);
        simd.add_products(&[d_attended], Some(d_written), d_updates);
        let d_solved = transposed_times(chunk.top(chunk.inverse), len, d_updates);
        simd.add_products(&[d_solved], None, d_errors);
        scale_rows(simd, d_errors, &gates.beta, d_values);
        let mut d_b = row_dots(simd, d_errors, updates);
        d_b.iter_mut().zip(&gates.beta).for_each(|(d_b, beta)| *d_b *= 1.0 - beta);

        let transposed = transpose(simd, updates, chunk.transposed);
        for (left, to) in [(d_out, self.out_products), (d_values, self.value_products)] {
            simd.add_products(&[times(left, transposed)], None, chunk.square(to));
        }
        let mut d_log_decay = pair_gradients(simd, self);

        // A token's decay acts on what is read from the first state at or after it, and on what is
        // written to the last state before it.
        let recalled = row_dots(simd, d_out, chunk.recalled);
        let predicted = row_dots(simd, d_values, chunk.predicted);
        let mut later = 0.0;
        for token in (0..len).rev() {
            later +=
                d_log_decay[token] + recalled[token] - gates.from_start[token] * predicted[token];
            d_log_decay[token] = later;
        }
        let mut earlier = chunk.decay() * inner_product(simd, state, d_state);
        for (d_log_decay, written) in d_log_decay.iter_mut().zip(row_dots(simd, d_written, updates))
        {
            *d_log_decay += earlier;
            earlier += written;
        }

        let [written, d_recalled, d_predicted] = self.values.map(|it| chunk.top(it));
        scale_rows(simd, updates, &gates.to_end, written);
        scale_rows(simd, d_out, &gates.from_start, d_recalled);
        scale_rows(simd, d_values, &gates.from_start.map(|decay| -decay), d_predicted);
        let transposed = transpose(simd, d_state, self.transposed_state);
        simd.add_products(&[times(written, transposed)], Some(d_keys), d_keys);
        let transposed = transpose(simd, state, self.transposed_state);
        simd.add_products(&[times(d_predicted, transposed)], Some(d_keys), d_keys);
        simd.add_products(&[times(d_recalled, transposed)], Some(d_queries), d_queries);
        simd.scale(d_state, chunk.decay());
        let reads = [(queries, d_recalled), (keys, d_predicted)]
            .map(|(left, right)| transposed_times(left, d_state.rows(), right));
        simd.add_products(&reads, Some(d_state), d_state);
        (d_b, d_log_decay)
    }

    fn store_gates(
        &self,
        operands: &BackwardOperands<'_>,
        block: usize,
        head: usize,
        rows: &Range<usize>,
        mut d_b: PerToken,
        d_log_decay: &PerToken,
    ) {
        let Rule { simd, layout, .. } = operands.rule;
        let gates = &self.chunk.gates;
        let [d_a_log, mut d_a] = [&gates.log_decay, &gates.slope]
            .map(|factors| std::array::from_fn(|token| factors[token] * d_log_decay[token]));
        for (terms, sums) in [(&d_a_log, operands.sums.a_log), (&d_a, operands.sums.dt_bias)] {
            let terms: &PerToken = terms;
            let cell = sums.slice_cols(head..head + 1);
            cell.update(block, |cell: &mut [f32]| cell[0] += sum(&terms[..rows.len()]));
        }
        for (values, col) in [(&mut d_b, layout.b_col(head)), (&mut d_a, layout.a_col(head))] {
            let column = View::vector(&mut values[..rows.len()]).reshape(1);
            simd.convert(column, operands.d_projected.block(rows.clone(), col..col + 1));
        }
    }
}

vectorized! {
    /// Adds to the gradients of `Q Kᵀ` and `K Kᵀ`. Returns what the pairs within the chunk give to
    /// the gradient of each token's summed `g`.
    fn pair_gradients(pass: &DeltaBackward<'_>) -> PerToken {
        let chunk = &pass.chunk;
        let mut as_later = [0.0; CHUNK];
        let mut as_earlier = [0.0; CHUNK];
        for (token, as_later) in as_later[..chunk.len].iter_mut().enumerate() {
            let decays = square_row(chunk.decays, token);
            let (of_out, of_values) = (square_row(pass.out_products, token), square_row(pass.value_products, token));
            let (qk, kk) = (square_row(chunk.query_products, token), square_row(chunk.key_products, token));
            let mut d_qk = *square_row(pass.d_query_products, token);
            let mut d_kk = *square_row(pass.d_key_products, token);
            let mut shares = [0.0; CHUNK];
            for lane in 0..CHUNK {
                let is_earlier = (lane as i32) < token as i32;
                let of_query = decays[lane] * of_out[lane];
                let of_key = -decays[lane] * of_values[lane];
                d_qk[lane] += of_query;
                d_kk[lane] += if is_earlier { of_key } else { 0.0 };
                shares[lane] = if is_earlier { of_query * qk[lane] + of_key * kk[lane] } else { 0.0 };
                as_earlier[lane] += shares[lane];
            }
            set_square_row(pass.d_query_products, token, &d_qk);
            set_square_row(pass.d_key_products, token, &d_kk);
            *as_later = sum(&shares);
        }
        as_later.iter_mut().zip(as_earlier).for_each(|(total, share)| *total -= share);
        as_later
    }
}
