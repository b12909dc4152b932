//! One transformer block, forward and backward.
//!
//! The norms' and the activation's outputs are cheap to make and as large as anything kept, so
//! unless memory is plentiful the backward pass makes them again. An operation that makes a
//! linear's input or gradient is run as a pair with it, so that a backend can fuse the two.

use anyhow::Result;

use super::buffers::{Buffers, Saved};
use super::dora::DoraLinear;
use super::sharing::Maps;
use crate::backend::op::{
    Attention, Linear, Norm, NormBackward, Projection, Rotary, Skip, saved_cols,
};
use crate::backend::{Device, Dropout, Matrix, Op, mix};
use crate::model::{Architecture, Layer, Residual};

/// A layer, bound to the batch that is on the device.
pub(super) struct LayerPass<'a> {
    pub architecture: &'a Architecture,
    pub weights: &'a Layer,
    pub index: usize,
    pub buffers: &'a Buffers,
    pub saved: Saved,
    pub rows: usize,
    pub sharing: Option<Maps>,
    /// Earlier tokens, whose keys and values are in the cache.
    pub cached: usize,
    pub dropout_rate: f32,
}

/// The four linears of a layer, in the order of [`Layer::linears`].
#[derive(Clone, Copy)]
enum Site {
    Qkv,
    AttentionOutput,
    MlpInput,
    MlpOutput,
}

impl LayerPass<'_> {
    /// `output` is `None` when only the saved activations are wanted.
    pub fn forward(
        &self,
        device: &mut Device,
        input: Matrix,
        output: Option<Matrix>,
    ) -> Result<()> {
        let (middle, attention) = (self.middle(), self.attention());
        let new_qkv = attention.qkv.slice_rows(self.cached..attention.qkv.rows);
        let qkv = self.sharing.map_or(new_qkv, |_| self.wide(0, new_qkv.cols));

        let (norm, residual) = self.norm(Site::Qkv, input, Some(middle));
        self.linear(device, Some(norm), Site::Qkv, Some(qkv), None)?;
        for (norm, raw, heads) in self.head_norms(qkv) {
            device.run(Op::Convert { x: heads, y: raw })?;
            device.run(Op::Norm { norm, x: raw, y: heads, skip: None })?;
        }
        if let Some(sharing) = self.sharing {
            device.run(sharing.spread(qkv, new_qkv))?;
        }
        let attend = Op::Attention { attention, cached: self.cached };
        device.run_pair(self.rotation(new_qkv, false), attend)?;
        self.linear(device, self.pick(), Site::AttentionOutput, Some(middle), Some(residual))?;

        let (norm, residual) = self.norm(Site::MlpInput, middle, output);
        self.linear(device, Some(norm), Site::MlpInput, Some(self.mlp_hidden()), None)?;
        let site = Site::MlpOutput;
        let is_kept = self.saved.outputs.is_some() && self.reads_input(site);
        if output.is_some() || is_kept || saved_cols(&self.weights.mlp_output) > 0 {
            self.linear(device, Some(self.activation()), site, output, output.and(Some(residual)))?;
        }
        Ok(())
    }

    /// Turns the stream's gradient at this layer's output into that at its `input`. With
    /// `to_input` false, it stops as soon as this layer's own gradients are complete.
    pub fn backward(&self, device: &mut Device, input: Matrix, to_input: bool) -> Result<()> {
        let scratch = &self.buffers.scratch;
        let d_stream = scratch.d_stream_copy.unwrap_or(scratch.d_stream).top(self.rows);
        let d_normed = self.wide(1, input.cols);

        self.mlp_backward(device, d_stream, d_normed)?;
        self.norm_backward(device, self.weights.mlp_norm, self.middle(), d_normed)?;

        let d_qkv = self.attention_backward(device, d_stream)?;
        for (norm, x, dy) in self.head_norms(d_qkv) {
            let backward = NormBackward { norm, x, dy, skip: Skip::None, dx: dy, dx_copy: None };
            device.run(Op::NormBackward(backward))?;
        }
        let norm = self.weights.attention_norm;
        let d_normed = (to_input || norm.is_trained()).then_some(d_normed);
        let again = self.lacks_input(Site::Qkv).then(|| self.norm(Site::Qkv, input, None).0);
        self.linear_backward(device, again, Site::Qkv, d_qkv, d_normed)?;
        d_normed.map_or(Ok(()), |dy| self.norm_backward(device, norm, input, dy))
    }

    /// The norm of `x` that is the input of `site`, and what the sub-block's result is added to. A
    /// scaled skip is written to `sum`, where that addition will happen.
    fn norm(&self, site: Site, x: Matrix, sum: Option<Matrix>) -> (Op<'static>, Matrix) {
        let norm = match site {
            Site::Qkv | Site::AttentionOutput => self.weights.attention_norm,
            Site::MlpInput | Site::MlpOutput => self.weights.mlp_norm,
        };
        let skip = match self.architecture.residual {
            Residual::PreNorm => None,
            Residual::ScaledNorm(alpha) => sum.map(|sum| (sum, alpha)),
        };
        (Op::Norm { norm, x, y: self.input(site), skip }, skip.map_or(x, |(sum, _)| sum))
    }

    fn norm_backward(&self, device: &mut Device, norm: Norm, x: Matrix, dy: Matrix) -> Result<()> {
        let skip = match self.architecture.residual {
            Residual::PreNorm => Skip::Around,
            Residual::ScaledNorm(alpha) => Skip::Through(alpha),
        };
        let scratch = &self.buffers.scratch;
        let dx = scratch.d_stream.top(self.rows);
        let dx_copy = scratch.d_stream_copy.map(|copy| copy.top(self.rows));
        device.run(Op::NormBackward(NormBackward { norm, x, dy, skip, dx, dx_copy }))
    }

    /// Takes attention's output from tokens to rows, where those differ.
    fn pick(&self) -> Option<Op<'static>> {
        Some(self.sharing?.pick(self.attention().out, self.input(Site::AttentionOutput)))
    }

    /// Goes back through attention's output, attention and the rotation, and returns the gradient
    /// before that.
    fn attention_backward(&self, device: &mut Device, dy: Matrix) -> Result<Matrix> {
        let (site, attention) = (Site::AttentionOutput, self.attention());
        let like =
            |which: usize, it: Matrix| self.buffers.scratch.wide[which].reshape(it.rows, it.cols);
        let (d_out, d_qkv) = (like(1, attention.out), like(0, attention.qkv));
        let d_attended = self.sharing.map_or(d_out, |_| like(0, self.input(site)));
        let again = self.pick().filter(|_| self.reads_input(site));
        self.linear_backward(device, again, site, dy, Some(d_attended))?;
        if let Some(sharing) = self.sharing {
            device.run(sharing.pick_backward(d_attended, d_out))?;
        }
        let backward = Op::AttentionBackward { attention, d_out, d_qkv };
        match self.rotation(d_qkv, true) {
            Some(rotation) => device.run_pair(backward, rotation)?,
            None => device.run(backward)?,
        }
        let Some(sharing) = self.sharing else { return Ok(d_qkv) };
        // Nothing reads the saved queries, keys and values any more.
        let d_rows = attention.qkv.top(self.rows);
        device.run(sharing.spread_backward(d_qkv, d_rows)).map(|()| d_rows)
    }

    /// Goes back through the MLP, as far as its norm's output.
    ///
    /// The last linear's own gradients need the activation's output. If that was not kept, the
    /// activation's backward pass makes it at the cost of writing it, so those gradients come last,
    /// unless DoRA ties them to the input's.
    fn mlp_backward(&self, device: &mut Device, dy: Matrix, d_normed: Matrix) -> Result<()> {
        let (site, hidden) = (Site::MlpOutput, self.mlp_hidden());
        let parts = self.projections(site);
        let last = self.bind(site, &parts);
        let d_activated = self.wide(1, last.x.cols);
        let deferred = self.lacks_input(site) && self.with_dora(site, last).is_none();
        if deferred {
            let frozen: Vec<_> = parts.iter().map(Projection::without_gradients).collect();
            let linear = Linear { parts: &frozen, ..last };
            device.run(Op::LinearBackward { linear, dy, dx: Some(d_activated) })?;
        } else {
            let again = self.lacks_input(site).then(|| self.activation());
            self.linear_backward(device, again, site, dy, Some(d_activated))?;
        }

        if self.lacks_input(Site::MlpInput) {
            device.run(self.norm(Site::MlpInput, self.middle(), None).0)?;
        }
        let (kind, y) = (self.architecture.activation, deferred.then_some(last.x));
        let backward = Op::ActivationBackward { kind, x: hidden, dy: d_activated, dx: hidden, y };
        self.linear_backward(device, Some(backward), Site::MlpInput, hidden, Some(d_normed))?;
        if deferred {
            device.run(Op::LinearBackward { linear: last, dy, dx: None })?;
        }
        Ok(())
    }

    fn activation(&self) -> Op<'static> {
        let kind = self.architecture.activation;
        Op::Activation { kind, x: self.mlp_hidden(), y: self.input(Site::MlpOutput) }
    }

    /// `qkv` has a row for each token.
    fn rotation(&self, qkv: Matrix, inverse: bool) -> Option<Op<'static>> {
        let (pairing, table) = self.buffers.rotary?;
        let (layout, positions) =
            (self.architecture.heads, self.buffers.inputs.positions.top(qkv.rows));
        Some(Op::Rotary(Rotary { qkv, layout, pairing, table, positions, inverse }))
    }

    /// Each per-head norm, with its saved input and its columns of `qkv`.
    fn head_norms(&self, qkv: Matrix) -> impl Iterator<Item = (Norm, Matrix, Matrix)> {
        let (layout, rows) = (self.architecture.heads, self.rows);
        let columns = [0..layout.key_col(0), layout.key_col(0)..layout.value_col(0)];
        let norms = self.weights.head_norms.into_iter().flatten().zip(columns);
        norms.filter_map(move |(norm, columns)| {
            let raw = self.saved.raw_qk?.top(rows).slice_cols(columns.clone());
            Some((norm, raw, qkv.slice_cols(columns)))
        })
    }

    fn attention(&self) -> Attention<'_> {
        let qkv = self.buffers.cache.get(self.index).unwrap_or(&self.saved.qkv);
        let tokens = self.sharing.map_or(self.rows, Maps::tokens);
        Attention {
            qkv: qkv.top(self.cached + tokens),
            layout: self.architecture.heads,
            spans: &self.buffers.inputs.spans,
            window: self.architecture.windows[self.index],
            slopes: self.buffers.slopes,
            out: self.saved.attended.top(tokens),
            log_sums: self.saved.log_sums.top(tokens),
        }
    }

    /// Runs `before`, then the linear.
    fn linear(
        &self,
        device: &mut Device,
        before: Option<Op<'_>>,
        site: Site,
        y: Option<Matrix>,
        residual: Option<Matrix>,
    ) -> Result<()> {
        let parts = self.projections(site);
        let linear = self.bind(site, &parts);
        let Some(dora) = self.with_dora(site, linear) else {
            return device.run_pair(before, Op::Linear { linear, y, residual });
        };
        before.into_iter().try_for_each(|op| device.run(op))?;
        dora.forward(device, y, residual)
    }

    fn linear_backward(
        &self,
        device: &mut Device,
        before: Option<Op<'_>>,
        site: Site,
        dy: Matrix,
        dx: Option<Matrix>,
    ) -> Result<()> {
        let parts = self.projections(site);
        let linear = self.bind(site, &parts);
        let Some(dora) = self.with_dora(site, linear) else {
            return device.run_pair(before, Op::LinearBackward { linear, dy, dx });
        };
        before.into_iter().try_for_each(|op| device.run(op))?;
        dora.backward(device, dy, dx)
    }

    fn with_dora<'a>(&'a self, site: Site, linear: Linear<'a>) -> Option<DoraLinear<'a>> {
        let unscaled = self.saved.unscaled[site as usize]?.top(self.rows);
        let dora = super::dora_of(self.weights, site as usize)?;
        Some(DoraLinear { linear, dora, unscaled, spare: self.buffers.scratch.spare })
    }

    /// A linear's parts with this pass's dropout.
    fn projections(&self, site: Site) -> Vec<Projection> {
        let mut parts = self.weights.linears()[site as usize].to_vec();
        let row_keys = self.buffers.inputs.row_keys.top(self.rows);
        for (number, part) in parts.iter_mut().enumerate() {
            if let Some(adapter) = part.adapter.as_mut().filter(|_| self.dropout_rate > 0.0) {
                let module_key = mix(((self.index * 4 + site as usize) * 4 + number + 1) as u32);
                adapter.dropout = Some(Dropout { rate: self.dropout_rate, row_keys, module_key });
            }
        }
        parts
    }

    /// Gives a linear's `parts` their buffers.
    fn bind<'p>(&self, site: Site, parts: &'p [Projection]) -> Linear<'p> {
        let cols = saved_cols(parts);
        let saved = self.saved.ranks[site as usize].filter(|_| cols > 0);
        Linear {
            x: self.input(site),
            parts,
            saved: saved.map(|saved| saved.reshape(self.rows, cols)),
            extra_cols: self.room(site),
            expanded: self.weights.expanded[site as usize],
        }
    }

    /// Whether a linear's backward pass needs its input: frozen weights alone do not.
    fn reads_input(&self, site: Site) -> bool {
        let parts = self.weights.linears()[site as usize];
        parts.iter().any(|part| part.adapter.is_some() || part.weight.is_trained())
    }

    /// Whether the backward pass must make the norm's or the activation's output again.
    fn lacks_input(&self, site: Site) -> bool {
        self.saved.outputs.is_none() && self.reads_input(site)
    }

    fn input(&self, site: Site) -> Matrix {
        let in_wide =
            |which, cols: usize| self.wide(which, cols + self.room(site)).slice_cols(0..cols);
        let input = match (site, self.saved.outputs) {
            (Site::AttentionOutput, _) if self.sharing.is_none() => self.saved.attended,
            (Site::AttentionOutput, _) => in_wide(1, self.saved.attended.cols),
            (Site::Qkv, Some([kept, _, _]))
            | (Site::MlpInput, Some([_, kept, _]))
            | (Site::MlpOutput, Some([_, _, kept])) => kept,
            (Site::Qkv | Site::MlpInput, None) => self.buffers.scratch.normed,
            (Site::MlpOutput, None) => in_wide(0, self.architecture.mlp_width),
        };
        input.top(self.rows)
    }

    fn room(&self, site: Site) -> usize {
        self.buffers.rooms[site as usize]
    }

    fn middle(&self) -> Matrix {
        self.saved.middle.top(self.rows)
    }

    fn mlp_hidden(&self) -> Matrix {
        self.saved.mlp_hidden.top(self.rows)
    }

    fn wide(&self, which: usize, cols: usize) -> Matrix {
        self.buffers.scratch.wide[which].reshape(self.rows, cols)
    }
}
