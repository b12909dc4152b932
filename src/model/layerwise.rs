//! A model's logits in float32 with one layer in memory at a time.

use std::ops::Range;

use anyhow::Result;

use super::decoder::{Capacity, Decoder, Passes, project_to_logits};
use super::trainable::unit_row_norm;
use super::weights::Assembler;
use super::{Architecture, BaseTensor, Model, Part, Role, Spec, Storage, Trained};
use crate::backend::op::Parameter;
use crate::backend::{DType, Device, Matrix, Op, Purpose};

/// Where the values come from.
pub trait Tensors {
    /// The adapter's settings, if there is one.
    fn trained(&self) -> Trained;

    /// Fills `values` with some rows of a base tensor, and returns its adapter's `A` and `B` if it
    /// has one. The rows are one of [`BaseTensor::pieces`], or a token's of the embedding.
    fn read(
        &self,
        device: &mut Device,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<Option<[Vec<f32>; 2]>>;
}

/// The logits of every token, row by row. Clears `device`.
pub fn logits(
    device: &mut Device,
    architecture: &Architecture,
    source: &impl Tensors,
    ids: &[u32],
) -> Result<Vec<f32>> {
    let spec = Spec::for_inference(DType::F32, Storage::Dense, source.trained());
    // This gives the decoder its shapes. Each layer gets real memory when its turn comes.
    let mut model = Model::allocate(&mut Device::dry(), architecture.clone(), &spec)?;
    let tokens = ids.len();
    let capacity =
        Capacity { tokens, longest_sequence: tokens, tile_tokens: None, passes: Passes::Scoring };
    let mut decoder = Decoder::allocate(device, &model, capacity)?;
    let tensors = architecture.tensors();
    let (embedding, head) = (&tensors[0], &tensors[tensors.len() - 1]);

    let rows_of = |device: &mut Device, table: &BaseTensor| {
        let mut rows = vec![0.0; tokens * table.cols];
        for (&id, row) in ids.iter().zip(rows.chunks_mut(table.cols)) {
            source.read(device, table, id as usize..id as usize + 1, row)?;
        }
        anyhow::Ok(rows)
    };
    let mut staging = Staging::default();
    let mut stream = rows_of(device, embedding)?;
    stream.iter_mut().for_each(|value| *value *= architecture.embedding_scale);
    let place = |device: &mut Device, staging: &mut Staging, layer| {
        let mut assembler = Assembler::new(architecture, &spec);
        for tensor in tensors.iter().filter(|tensor| tensor.layer == layer && !tensor.is_table()) {
            let staged = match tensor.role {
                Role::Lookup => {
                    let rows = rows_of(device, tensor)?;
                    vec![(Part::Base, staging.upload(device, &rows, tensor.cols)?)]
                }
                _ => staging.tensor(device, source, tensor)?,
            };
            for (part, view) in staged {
                assembler.insert(tensor, part, Parameter::frozen(view));
            }
        }
        anyhow::Ok(assembler)
    };
    for index in 0..architecture.layers.len() {
        model.weights.layers[index] = place(device, &mut staging, Some(index))?.layer(index);
        model.read_scales(device, index)?;
        decoder.apply_layer(device, &model, index, ids, &mut stream)?;
        staging.release();
    }
    let norm = place(device, &mut staging, None)?.norm(architecture.modules.final_norm);
    let x = staging.upload(device, &stream, architecture.hidden)?;
    let normed = device.allocate(Purpose::Activations, tokens, x.cols, DType::F32)?;
    device.run(Op::Norm { norm, x, y: normed, skip: None })?;

    let logits = device.allocate(Purpose::Activations, tokens, head.rows, DType::F32)?;
    let unit_rows =
        architecture.normalized_head.then(|| unit_row_norm(device, Purpose::Staging, head.cols));
    let unit_rows = unit_rows.transpose()?;
    let mut buffer = std::mem::take(&mut staging.host);
    for rows in head.pieces() {
        let values = head.room_for(&rows, &mut buffer);
        source.read(device, head, rows.clone(), values)?;
        let mut piece = staging.upload(device, values, head.cols)?;
        if let Some(norm) = unit_rows {
            let y = staging.take(device, piece.shape())?;
            device.run(Op::Norm { norm, x: piece, y, skip: None })?;
            piece = y;
        }
        project_to_logits(device, architecture, [normed, piece, logits.slice_cols(rows)], false)?;
        staging.release();
    }
    let logits = device.download(logits)?;
    device.clear()?;
    Ok(logits)
}

/// Float32 memory that one layer leaves to the next.
#[derive(Default)]
struct Staging {
    host: Vec<f32>,
    used: Vec<Matrix>,
    spare: Vec<Matrix>,
}

impl Staging {
    fn take(&mut self, device: &mut Device, (rows, cols): (usize, usize)) -> Result<Matrix> {
        let view = match self.spare.iter().position(|view| view.shape() == (rows, cols)) {
            Some(index) => self.spare.swap_remove(index),
            None => {
                // A layer of another kind has begun, and both must not be held together.
                self.spare.drain(..).try_for_each(|view| device.free(view))?;
                device.allocate(Purpose::Staging, rows, cols, DType::F32)?
            }
        };
        self.used.push(view);
        Ok(view)
    }

    fn release(&mut self) {
        self.spare.append(&mut self.used);
    }

    fn upload(&mut self, device: &mut Device, values: &[f32], cols: usize) -> Result<Matrix> {
        let view = self.take(device, (values.len() / cols, cols))?;
        device.upload(view, values).map(|()| view)
    }

    /// Puts a tensor and its factors on the device, one of its equal pieces at a time.
    fn tensor(
        &mut self,
        device: &mut Device,
        source: &impl Tensors,
        tensor: &BaseTensor,
    ) -> Result<Vec<(Part, Matrix)>> {
        let pieces = tensor.pieces().count();
        let mut buffer = std::mem::take(&mut self.host);
        let mut staged = Vec::new();
        for (index, rows) in tensor.pieces().enumerate() {
            let base = tensor.room_for(&rows, &mut buffer);
            let factors = source.read(device, tensor, rows.clone(), base)?;
            let mut parts = vec![(Part::Base, &*base, tensor.cols)];
            if let Some([a, b]) = &factors {
                let rank = b.len() / rows.len();
                parts.extend([(Part::LoraA, &a[..], tensor.cols), (Part::LoraB, &b[..], rank)]);
            }
            for (number, (part, values, cols)) in parts.into_iter().enumerate() {
                let rows = values.len() / cols;
                if index == 0 {
                    staged.push((part, self.take(device, (pieces * rows, cols))?));
                }
                let own = staged[number].1.slice_rows(index * rows..(index + 1) * rows);
                device.upload(own, values)?;
            }
        }
        self.host = buffer;
        Ok(staged)
    }
}
