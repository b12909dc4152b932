//! The decoder's memory, allocated once for the largest pass.

use anyhow::Result;

use super::sharing::Maps;
use super::tokens::HeadTokens;
use crate::backend::op::{Linear, Pairing, Projection, Spans, saved_cols};
use crate::backend::{DType, Device, Matrix, Purpose};
use crate::model::{Architecture, Model, Positions};

/// The largest pass that a decoder can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub tokens: usize,
    pub longest_sequence: usize,
    pub passes: Passes,
}

impl Capacity {
    /// Grown to take the sizes of `other` too.
    pub fn covering(self, other: Self) -> Self {
        let longest_sequence = self.longest_sequence.max(other.longest_sequence);
        Self { tokens: self.tokens.max(other.tokens), longest_sequence, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passes {
    /// Forward and backward. The first `recomputed` layers keep only their input. With
    /// `keeps_outputs`, the others also keep what their norms and activation made.
    Training {
        recomputed: usize,
        keeps_outputs: bool,
    },
    Scoring,
    /// Forward on one growing sequence, whose keys and values are kept. It may be longer than a pass.
    Generation,
}

/// What a layer's forward pass leaves for its backward pass.
#[derive(Clone, Copy)]
pub(super) struct Saved {
    pub qkv: Matrix,
    /// Queries and keys before their per-head norms.
    pub raw_qk: Option<Matrix>,
    pub attended: Matrix,
    pub log_sums: Matrix,
    /// The residual stream between attention and the MLP.
    pub middle: Matrix,
    pub mlp_hidden: Matrix,
    /// The outputs of the two norms and of the activation, unless the backward pass makes them again.
    pub outputs: Option<[Matrix; 3]>,
    /// The adapters' activations, for the four linears in order.
    pub ranks: [Option<Matrix>; 4],
    /// Their outputs before DoRA's gains.
    pub unscaled: [Option<Matrix>; 4],
}

/// The gradient of the residual stream, and memory that no layer needs once it is done.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    pub d_stream: Matrix,
    /// `d_stream` in the compute type; `None` in float32.
    pub d_stream_copy: Option<Matrix>,
    pub normed: Matrix,
    /// Two buffers as wide as anything that passes through them.
    pub wide: [Matrix; 2],
    /// Two more for DoRA with dropout, as wide as any linear's input.
    pub spare: Option<[Matrix; 2]>,
}

/// The device's copy of a [`Batch`](super::Batch).
pub(super) struct Inputs {
    pub ids: Matrix,
    pub positions: Matrix,
    pub row_keys: Matrix,
    pub spans: Spans,
    pub sharing: Maps,
    pub scored_rows: Matrix,
    pub targets: Matrix,
    pub weights: Matrix,
}

pub(super) struct Buffers {
    pub inputs: Inputs,
    /// Layer `i` reads stream `i` and writes the next, both modulo their number.
    pub streams: Vec<Matrix>,
    pub saved: Vec<Saved>,
    pub scratch: Scratch,
    /// The [`Linear::extra_cols`] after the input of each of the four linears.
    pub rooms: [usize; 4],
    /// Each layer's queries, keys and values, for generation.
    pub cache: Vec<Matrix>,
    pub rotary: Option<(Pairing, Matrix)>,
    pub slopes: Option<Matrix>,
    pub head_tokens: Option<HeadTokens>,
}

impl Buffers {
    pub fn allocate(device: &mut Device, model: &Model, capacity: Capacity) -> Result<Self> {
        let Architecture { layers, hidden, mlp_width, heads, .. } = model.architecture;
        let (tokens, compute) = (capacity.tokens, model.weights.head.value.dtype);
        let (streams, slots) = match capacity.passes {
            Passes::Training { recomputed, .. } => {
                (layers + 1, layers.saturating_sub(recomputed).max(1))
            }
            Passes::Scoring | Passes::Generation => (2, 1),
        };
        let (rotary, slopes) = position_tables(device, &model.architecture, capacity)?;
        let spans = Spans::allocate(device, tokens)?;
        let sharing = Maps::allocate(device, tokens)?;
        let head_tokens = HeadTokens::allocate(device, model, tokens)?;
        let mut rows = |cols, dtype| device.allocate(Purpose::Activations, tokens, cols, dtype);
        let axes = 1 + matches!(model.architecture.positions, Positions::TwoAxes { .. }) as usize;
        let inputs = Inputs {
            ids: rows(1, DType::U32)?,
            positions: rows(axes, DType::U32)?,
            row_keys: rows(1, DType::U32)?,
            spans,
            sharing,
            scored_rows: rows(1, DType::U32)?,
            targets: rows(1, DType::U32)?,
            weights: rows(1, DType::F32)?,
        };
        let query_width = heads.heads * heads.size;
        let widest_input = mlp_width.max(query_width).max(hidden);
        let rooms: [usize; 4] = std::array::from_fn(|linear| {
            let parts = model.weights.layers.iter().map(|layer| layer.linears()[linear]);
            parts.map(Linear::useful_extra_cols).fold(0, usize::max)
        });
        let spare = match model.spec.lora() {
            Some(lora) if lora.dora && lora.dropout > 0.0 && model.spec.gradients => {
                let cols = widest_input + rooms.into_iter().fold(0, usize::max);
                Some([rows(cols, compute)?, rows(cols, compute)?])
            }
            _ => None,
        };
        let norm_room = rooms[0].max(rooms[2]);
        let scratch = Scratch {
            spare,
            d_stream: rows(hidden, DType::F32)?,
            d_stream_copy: (compute != DType::F32).then(|| rows(hidden, compute)).transpose()?,
            normed: rows(hidden + norm_room, compute)?.slice_cols(0..hidden),
            wide: [
                rows((mlp_width + rooms[3]).max(heads.width()), compute)?,
                rows(widest_input.max(query_width + rooms[1]), compute)?,
            ],
        };
        let cached_layers = if capacity.passes == Passes::Generation { layers } else { 0 };
        let cache = (0..cached_layers).map(|_| {
            device.allocate(Purpose::Activations, capacity.longest_sequence, heads.width(), compute)
        });
        let cache = cache.collect::<Result<_>>()?;

        // One buffer for each kind of activation, cut into a matrix for each layer: a GPU rounds
        // every allocation up, and its kernels want each matrix aligned.
        let pitch = tokens.next_multiple_of(64);
        let mut per_layer = |count: usize, cols: usize, dtype| -> Result<Vec<Matrix>> {
            if cols == 0 {
                return Ok(Vec::new());
            }
            let all = device.allocate(Purpose::Activations, count * pitch, cols, dtype)?;
            Ok((0..count).map(|at| all.slice_rows(at * pitch..at * pitch + tokens)).collect())
        };
        let streams = per_layer(streams, hidden, DType::F32)?;
        let qkv = per_layer(slots, heads.width(), compute)?;
        let has_head_norms = model.architecture.modules.head_norms.is_some();
        let raw_qk =
            per_layer(slots, if has_head_norms { heads.value_col(0) } else { 0 }, compute)?;
        let attended = per_layer(slots, query_width + rooms[1], compute)?;
        let log_sums = per_layer(slots, heads.heads, DType::F32)?;
        let middle = per_layer(slots, hidden, DType::F32)?;
        let mlp_hidden =
            per_layer(slots, mlp_width * model.architecture.activation.fan_in(), compute)?;
        let keeps = matches!(capacity.passes, Passes::Training { keeps_outputs: true, .. });
        let mut outputs_of = |width: usize, room: usize| -> Result<Vec<Matrix>> {
            let all = per_layer(slots, if keeps { width + room } else { 0 }, compute)?;
            Ok(all.into_iter().map(|output| output.slice_cols(0..width)).collect())
        };
        // With the strides of the scratch buffers, so that products take the same algorithms either way.
        let kept = [
            outputs_of(hidden, norm_room)?,
            outputs_of(hidden, norm_room)?,
            outputs_of(mlp_width, rooms[3])?,
        ];
        let (mut ranks, mut unscaled) = (Vec::new(), Vec::new());
        for linear in 0..4 {
            let widths =
                model.weights.layers.iter().map(|layer| saved_cols(layer.linears()[linear]));
            ranks.push(per_layer(slots, widths.max().unwrap_or(0), compute)?);
            let mut layers = model.weights.layers.iter();
            let scaled = layers.find(|layer| super::dora_of(layer, linear).is_some());
            let width = scaled.map_or(0, |layer| outputs(layer.linears()[linear]));
            unscaled.push(per_layer(slots, width, compute)?);
        }
        let slot = |at: usize| Saved {
            qkv: qkv[at],
            raw_qk: raw_qk.get(at).copied(),
            attended: attended[at].slice_cols(0..query_width),
            log_sums: log_sums[at],
            middle: middle[at],
            mlp_hidden: mlp_hidden[at],
            outputs: keeps.then(|| kept.each_ref().map(|of_slots| of_slots[at])),
            ranks: std::array::from_fn(|linear| ranks[linear].get(at).copied()),
            unscaled: std::array::from_fn(|linear| unscaled[linear].get(at).copied()),
        };
        let saved = (0..slots).map(slot).collect();
        Ok(Self { inputs, streams, saved, scratch, rooms, cache, rotary, slopes, head_tokens })
    }

    pub fn stream(&self, layer: usize) -> Matrix {
        self.streams[layer % self.streams.len()]
    }
}

pub(super) fn outputs(parts: &[Projection]) -> usize {
    parts.iter().map(|part| part.weight.shape().0).sum()
}

/// The rotary table with its pairing, or ALiBi's slopes.
type PositionTables = (Option<(Pairing, Matrix)>, Option<Matrix>);

fn position_tables(
    device: &mut Device,
    architecture: &Architecture,
    capacity: Capacity,
) -> Result<PositionTables> {
    let (pairing, frequencies) = match &architecture.positions {
        Positions::Rotary { pairing, frequencies } => (*pairing, frequencies),
        Positions::TwoAxes { frequencies, .. } => (Pairing::Halves, frequencies),
        Positions::Alibi { slopes } => {
            let on_device = device.allocate(Purpose::Activations, 1, slopes.len(), DType::F32)?;
            device.upload(on_device, slopes)?;
            return Ok((None, Some(on_device)));
        }
    };
    // ChatGLM-6B's second axis counts from 1.
    let positions = capacity.longest_sequence + 1;
    let table =
        device.allocate(Purpose::Activations, positions, 2 * frequencies.len(), DType::F32)?;
    if !device.is_dry() {
        // The angles are float32 whatever the compute type: in 16 bits, positions above 256 collide.
        let row = |position: usize| {
            let angles = frequencies.iter().map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        };
        device.upload(table, &(0..positions).flat_map(row).collect::<Vec<f32>>())?;
    }
    Ok((Some((pairing, table)), None))
}
