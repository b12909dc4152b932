//! Linear attention by the gated delta rule: `output(rule(input(x)))`.
//!
//! As in attention, the linears work on rows and the rule on tokens.

use anyhow::Result;

use super::Passes;
use super::attention::attended;
use super::block::{BlockPass, Body};
use super::linear::{Input, Output};
use super::memory::Lifetime;
use crate::backend::op::{DeltaLayout, DeltaParameters, DeltaRule, Sequences};
use crate::backend::{DType, Device, Matrix, Op};
use crate::model::{LinearModule, ParameterTensor};

#[derive(Clone, Debug, PartialEq)]
pub struct GatedDeltaNet {
    pub layout: DeltaLayout,
    inputs: Vec<LinearModule>,
    output: LinearModule,
}

impl Body for GatedDeltaNet {
    fn linears(&self) -> Vec<&[LinearModule]> {
        vec![&self.inputs, std::slice::from_ref(&self.output)]
    }

    fn norms(&self) -> Vec<(&'static str, usize)> {
        vec![("linear_attn.norm", self.layout.value_size)]
    }

    fn parameters(&self) -> Vec<ParameterTensor> {
        let DeltaLayout { value_heads, taps, .. } = self.layout;
        vec![
            ParameterTensor::new("linear_attn.conv1d.weight", &[self.layout.channels(), 1, taps]),
            ParameterTensor::new("linear_attn.A_log", &[value_heads]),
            ParameterTensor::new("linear_attn.dt_bias", &[value_heads]),
        ]
    }

    /// Of the recurrence, and twice as many backward. What chunks add to it does not count.
    fn flops(&self, length: usize) -> f64 {
        3.0 * self.layout.flops() * length as f64
    }

    fn forward(
        &self,
        device: &mut Device,
        block: &BlockPass<'_>,
        input: Input,
        output: Option<Output>,
    ) -> Result<()> {
        let [inputs, projection] = block.linears();
        let tokens = block.layer.pass.tokens();
        let rule = self.rule(block);
        let of_tokens = rule.projected.slice_rows(rule.earlier_rows()..rule.projected.rows);
        let prefixes = block.layer.pass.prefixes;
        let of_rows =
            prefixes.map_or(of_tokens, |_| block.scratch("rows", block.rows(), of_tokens.cols));
        let out = projection.input_buffer(Lifetime::Saved, "out", tokens);

        inputs.forward(device, input, Output::to(of_rows))?;
        if let Some(prefixes) = prefixes {
            device.run(prefixes.to_tokens(of_rows, of_tokens))?;
        }
        if let Sequences::Continued { state } = rule.sequences {
            resume(device, block, &rule, state)?;
        }
        device.run(Op::DeltaRule { rule, out })?;
        projection.forward(device, attended(block, &projection, out), output)
    }

    fn backward(
        &self,
        device: &mut Device,
        block: &BlockPass<'_>,
        input: Input,
        dy: Matrix,
        dx: Option<Matrix>,
    ) -> Result<()> {
        let [inputs, projection] = block.linears();
        let rule = self.rule(block);
        let (tokens, width) = rule.projected.shape();
        let prefixes = block.layer.pass.prefixes;
        let out = projection.input_buffer(Lifetime::Saved, "out", tokens);
        let d_out = block.scratch("d_out", tokens, out.cols);
        let d_attended = prefixes.map_or(d_out, |_| block.scratch("d_attended", dy.rows, out.cols));
        let d_projected = block.scratch("d_projected", tokens, width);
        let d_rows = prefixes.map_or(d_projected, |_| block.scratch("d_rows", dy.rows, width));

        projection.backward(device, attended(block, &projection, out), dy, Some(d_attended))?;
        if let Some(prefixes) = prefixes {
            device.run(prefixes.to_rows_backward(d_attended, d_out))?;
        }
        device.run(Op::DeltaRuleBackward { rule, d_out, d_projected })?;
        if let Some(prefixes) = prefixes {
            device.run(prefixes.to_tokens_backward(d_projected, d_rows))?;
        }
        inputs.backward(device, input, d_rows, dx)
    }
}

impl GatedDeltaNet {
    /// With the modules of Qwen3-Next if the layout is interleaved, else with those of Qwen3.5.
    pub fn new(hidden: usize, layout: DeltaLayout) -> Result<Self> {
        layout.check()?;
        let input = |name, outputs| LinearModule::new(name, outputs, hidden, false);
        let inputs = if layout.interleaved {
            vec![
                input("linear_attn.in_proj_qkvz", layout.channels() + layout.out_width()),
                input("linear_attn.in_proj_ba", 2 * layout.value_heads),
            ]
        } else {
            vec![
                input("linear_attn.in_proj_qkv", layout.channels()),
                input("linear_attn.in_proj_z", layout.out_width()),
                input("linear_attn.in_proj_b", layout.value_heads),
                input("linear_attn.in_proj_a", layout.value_heads),
            ]
        };
        let output = LinearModule::new("linear_attn.out_proj", hidden, layout.out_width(), false);
        Ok(Self { layout, inputs, output })
    }

    fn rule<'a>(&self, block: &BlockPass<'a>) -> DeltaRule<'a> {
        let layout = self.layout;
        let buffers = block.layer.buffers;
        let tokens = block.layer.pass.tokens();
        let (projected, sequences) = if buffers.capacity.passes == Passes::Generation {
            let state = block.buffer(Lifetime::Cache, "state", (1, layout.state_len()), DType::F32);
            let rows = layout.taps - 1 + tokens;
            (block.scratch("projected", rows, layout.width()), Sequences::Continued { state })
        } else {
            let spans = &buffers.inputs.spans;
            (block.saved("projected", tokens, layout.width()), Sequences::Packed(spans))
        };
        // This norm scales by its weight as it is, also where the model's others add 1 to theirs.
        let norm = block.weights.norms[0];
        let [convolution, a_log, dt_bias] = std::array::from_fn(|at| block.weights.parameters[at]);
        let parameters = DeltaParameters { convolution, a_log, dt_bias, norm: norm.weight };
        DeltaRule { projected, layout, sequences, parameters, epsilon: norm.epsilon }
    }
}

/// Puts the last rows of the earlier pieces before this piece's, and keeps its own for the next.
fn resume(
    device: &mut Device,
    block: &BlockPass<'_>,
    rule: &DeltaRule<'_>,
    state: Matrix,
) -> Result<()> {
    let is_first = block.layer.pass.cached == 0;
    if is_first {
        device.run(Op::Zero(state))?;
    }
    let (projected, count) = (rule.projected, rule.earlier_rows());
    if count == 0 {
        return Ok(());
    }
    let kept = block.buffer(Lifetime::Cache, "last rows", (count, projected.cols), projected.dtype);
    let y = projected.top(count);
    device.run(if is_first { Op::Zero(y) } else { Op::Convert { x: kept, y } })?;
    let last = projected.slice_rows(projected.rows - count..projected.rows);
    device.run(Op::Convert { x: last, y: kept })
}
