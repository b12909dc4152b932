//! The row lengths of `W + s · B A`, by which DoRA divides.
//!
//! That sum is never formed. A row's squared length exceeds that in `W` by `2s · b · A (w + s/2 · b A)ᵀ`,
//! so an update costs one pass of the rows of `A` through the projection, at half its scale.

use std::collections::HashMap;

use anyhow::Result;

use super::{BlockWeights, Part, TrainedTensor, WeightSlots, Weights};
use crate::backend::op::{Adapter, Gains, Growth, Linear, Projection, RowLengths, Weight};
use crate::backend::{DType, Device, Matrix, Op, Purpose};

/// What DoRA adds to an adapted projection.
#[derive(Clone, Copy, Debug)]
pub struct Dora {
    pub gains: Gains,
    /// Of the rows of `W` alone.
    base_lengths: Matrix,
}

#[derive(Debug)]
pub(super) struct DoraLengths {
    /// By the name of the module.
    pub modules: HashMap<String, Dora>,
    /// Those of each layer. Both are empty until the weights are loaded.
    measured: Vec<Vec<(Projection, Dora)>>,
    slots: WeightSlots,
    /// The output of the pass, and its rank-sized activations.
    across: Matrix,
    saved: Matrix,
}

impl DoraLengths {
    /// `None` if no tensor is a magnitude.
    pub fn allocate(
        device: &mut Device,
        tensors: &[TrainedTensor],
        (values, gradients): (Matrix, Option<Matrix>),
        (rank, compute): (usize, DType),
    ) -> Result<Option<Self>> {
        let magnitudes = || tensors.iter().filter(|tensor| tensor.part == Part::Magnitude);
        let pitches = || magnitudes().map(|tensor| tensor.base.rows.next_multiple_of(64));
        let Some(widest) = pitches().max() else { return Ok(None) };
        let mut allocate =
            |rows, cols, dtype| device.allocate(Purpose::Trainable, rows, cols, dtype);
        let across = allocate(rank, widest, DType::F32)?;
        let saved = allocate(rank, Adapter::saved_cols(rank), compute)?;
        let both = allocate(2, pitches().sum(), DType::F32)?;
        let mut modules = HashMap::new();
        let mut start = 0;
        for (tensor, pitch) in magnitudes().zip(pitches()) {
            let own = both.slice_cols(start..start + tensor.base.rows);
            let [lengths, base_lengths] = [0..1, 1..2].map(|row| own.slice_rows(row));
            let gains = Gains { magnitudes: tensor.parameter(values, gradients), lengths };
            modules.insert(tensor.base.module.clone(), Dora { gains, base_lengths });
            start += pitch;
        }
        Ok(Some(Self {
            modules,
            measured: Vec::new(),
            slots: WeightSlots::default(),
            across,
            saved,
        }))
    }

    /// Measures the base weights as they are held.
    pub fn measure(&mut self, device: &mut Device, weights: &Weights) -> Result<()> {
        let of_layer = |blocks: &Vec<BlockWeights>| {
            let linears = blocks.iter().flat_map(|block| &block.linears);
            let parts = linears.flat_map(|linear| linear.parts.iter().zip(&linear.dora));
            parts.filter_map(|(&part, &dora)| Some((part, dora?))).collect()
        };
        self.measured = weights.layers.iter().map(of_layer).collect();
        self.slots = weights.slots.clone();
        self.visit(device, |device, part, dora| {
            self.measure_rows(device, part.weight, dora.base_lengths)
        })
    }

    /// Runs `work` on each projection, with its layer on the device.
    fn visit(
        &self,
        device: &mut Device,
        work: impl Fn(&mut Device, Projection, Dora) -> Result<()>,
    ) -> Result<()> {
        self.slots.visit(device, |device, layer| {
            self.measured[layer].iter().try_for_each(|&(part, dora)| work(device, part, dora))
        })
    }

    fn measure_rows(&self, device: &mut Device, weight: Weight, lengths: Matrix) -> Result<()> {
        let measure = |device: &mut Device, x, lengths| {
            device.run(Op::RowLengths(RowLengths { x, growth: None, lengths }))
        };
        let whole = match weight {
            Weight::Dense(dense) => return measure(device, dense.value, lengths),
            Weight::Nf4(whole) => whole,
        };
        let step = whole.piece_rows();
        let staging = device.allocate(Purpose::Staging, step, whole.cols, self.saved.dtype)?;
        for (rows, weight) in whole.pieces() {
            let y = staging.top(rows.len());
            device.run(Op::Dequantize { weight, y })?;
            measure(device, y, lengths.slice_cols(rows))?;
        }
        device.synchronize()?;
        device.free(staging)
    }

    /// Sets the magnitudes so that every gain is 1 while `B` is zero.
    pub fn start_magnitudes(&self, device: &mut Device) -> Result<()> {
        self.measured.iter().flatten().try_for_each(|(_, Dora { gains, base_lengths })| {
            device.run(Op::Convert { x: *base_lengths, y: gains.magnitudes.value })
        })
    }

    /// Follows each change of the adapters.
    pub fn refresh(&self, device: &mut Device) -> Result<()> {
        self.visit(device, |device, Projection { weight, adapter, .. }, dora| {
            let Some(adapter @ Adapter { a, b, scale, .. }) = adapter else { return Ok(()) };
            let adapter = Some(Adapter { scale: scale / 2.0, ..adapter });
            let parts = [Projection { weight, bias: None, adapter }];
            let linear = Linear { saved: Some(self.saved), ..Linear::bare(a.value, &parts) };
            let across = self.across.slice_cols(0..b.value.rows);
            device.run(Op::Linear { linear, y: Some(across), residual: None })?;
            let growth = Some(Growth { start: dora.base_lengths, across, scale: 2.0 * scale });
            let lengths = dora.gains.lengths;
            device.run(Op::RowLengths(RowLengths { x: b.value, growth, lengths }))
        })
    }
}
