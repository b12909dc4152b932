//! Fills an allocated model, from a checkpoint or at random.

mod base;
mod bitsandbytes;
mod prefix;
mod random;
mod scales;
mod shared;
mod stacks;
mod stream;

use std::path::Path;

use anyhow::Result;

pub use base::BaseWeights;
pub use prefix::TextPrefix;
pub(super) use shared::FirstLoad;
pub use shared::{Exchange, SharedFacts};
pub use stacks::{ExpertLayout, MIXTRAL_BLOCK};

use super::arena::DeviceArena;
use super::trainable::unit_row_norm;
use super::weights::Destination;
use super::{Architecture, BaseTensor, Model, Role};
use crate::backend::nf4::Nf4Weight;
use crate::backend::{BufferId, DType, Device, Op, Purpose};
use stacks::placed_matrices;
use stream::Job;

impl Model {
    /// Loads the base weights, and tells `progress` how many are done of how many. Adapters are
    /// left zero: `Trainable::initialize` or a saved adapter comes next. Returns a hash of every
    /// stored byte that was used, which is the same however the model is held.
    pub fn load(
        &mut self,
        device: &mut Device,
        folder: &Path,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<blake3::Hash> {
        self.load_with_ranks(device, folder, progress, None)
    }

    /// The same, for one of several ranks, which may share weights on the host.
    pub fn load_with_ranks(
        &mut self,
        device: &mut Device,
        folder: &Path,
        progress: &mut dyn FnMut(u64, u64),
        exchange: Option<Exchange>,
    ) -> Result<blake3::Hash> {
        let stored =
            Architecture { vocabulary: self.stored_vocabulary, ..self.architecture.clone() };
        let base = BaseWeights::open(folder, &stored)?;
        let skipped = self.left_to_others(device);
        let mut placements = self.placements.clone();
        placements.retain(|(_, placement)| !skipped.contains(&placement.buffer()));
        self.clear(device, &skipped)?;
        let needs_norm = |(tensor, placement): &(BaseTensor, Destination)| {
            stored.normalized_head
                && tensor.role == Role::Head
                && matches!(placement, Destination::Frozen(_))
        };
        let norm = self.placements.iter().any(needs_norm);
        let norm =
            norm.then(|| unit_row_norm(device, Purpose::Staging, stored.hidden)).transpose()?;
        let job = |placed: (BaseTensor, Destination)| Job {
            norm: norm.filter(|_| needs_norm(&placed)),
            tensor: placed.0,
            placement: placed.1,
        };
        let jobs: Vec<_> = placements.iter().flat_map(placed_matrices).map(job).collect();
        let loaded = stream::run(device, &base, &jobs, progress)?;
        self.store_offsets(device, &placements, &loaded.quantized)?;
        if let Some(norm) = norm {
            device.free(norm.weight.value)?;
        }
        let hash = match exchange.filter(|_| !device.buffers(Purpose::SharedWeights).is_empty()) {
            Some(exchange) => self.join_ranks(device, loaded, exchange)?,
            None => loaded.hash(),
        };
        self.finish_loading(device)?;
        Ok(hash)
    }

    /// Works out all that follows from the base weights.
    fn finish_loading(&mut self, device: &mut Device) -> Result<()> {
        self.expand(device)?;
        (0..self.weights.layers.len()).try_for_each(|layer| self.read_scales(device, layer))?;
        if let Some(lengths) = &mut self.trainable.lengths {
            lengths.measure(device, &self.weights)?;
        }
        self.trainable.token_rows.iter().try_for_each(|rows| rows.read_table(device))?;
        self.trainable.refresh(device)
    }

    /// The sizes of the buffers that [`Model::load`] takes on the device while it runs.
    pub fn staging_bytes(&self) -> [usize; 2] {
        // A stack's matrices are all alike.
        let firsts = self.placements.iter().flat_map(|placed| placed_matrices(placed).take(1));
        let jobs = firsts.map(|(tensor, placement)| Job { tensor, placement, norm: None });
        stream::staging_floats(&jobs.collect::<Vec<_>>()).map(|floats| 4 * floats)
    }

    /// Zeroes what no tensor will fill, so that a checksum of whole buffers is repeatable. The
    /// gradients stay: each step zeroes them, and a reload keeps the trained values there.
    ///
    /// The device's own weights are zeroed whole. A CPU then takes their pages on all its threads,
    /// where the loading would wait for one page after another.
    fn clear(&self, device: &mut Device, skipped: &[BufferId]) -> Result<()> {
        let mut whole = device.buffers(Purpose::Weights);
        whole.retain(|all| self.placements.iter().any(|(_, it)| it.buffer() == all.buffer));
        whole.extend(device.buffers(Purpose::Expanded));
        let gaps = self.padding.iter().copied().chain(whole);
        [self.trainable.values]
            .into_iter()
            .chain(gaps.filter(|gap| !skipped.contains(&gap.buffer)))
            .try_for_each(|view| device.run(Op::Zero(view)))
    }
}

impl BaseWeights {
    /// Reads a projection's matrix as it comes back out of NF4.
    pub fn read_dequantized(
        &self,
        device: &mut Device,
        tensor: &BaseTensor,
        double: bool,
        values: &mut [f32],
    ) -> Result<()> {
        let (rows, cols) = (tensor.rows, tensor.cols);
        let ((weight, staging), _) = DeviceArena::carve(device, Purpose::Staging, |arena| {
            let weight = arena.quantized(rows, cols, double);
            (weight, arena.matrix(weight.piece_rows(), cols, DType::F32))
        })?;
        let job =
            Job { tensor: tensor.clone(), placement: Destination::Quantized(weight), norm: None };
        let loaded = stream::run(device, self, &[job], &mut |_, _| {})?;
        for (rows, weight) in loaded.quantized.into_iter().flat_map(Nf4Weight::pieces) {
            let y = staging.top(rows.len());
            device.run(Op::Dequantize { weight, y })?;
            device.download_into(y, &mut values[rows.start * cols..rows.end * cols])?;
        }
        device.free(staging)
    }
}
