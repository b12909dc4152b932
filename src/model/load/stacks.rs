//! Experts in a checkpoint, which has either a tensor for each matrix or a stack for each layer.

use anyhow::Result;

use crate::backend::Device;
use crate::backend::nf4::{Nf4Weight, Scales};
use crate::model::checkpoint::TensorFiles;
use crate::model::weights::Destination;
use crate::model::{BaseTensor, Model, Role};

/// What Mixtral's files call the module that transformers now calls `mlp`, and that name.
pub const MIXTRAL_BLOCK: [&str; 2] = [".block_sparse_moe.", ".mlp."];

/// How a checkpoint holds its experts.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertLayout {
    stacked: bool,
    mixtral_names: bool,
}

impl ExpertLayout {
    /// Makes the checkpoint show a tensor for each matrix, under the names of today's modules.
    pub(super) fn normalize(checkpoint: &mut TensorFiles, tensors: &[BaseTensor]) -> Result<Self> {
        let [old, new] = MIXTRAL_BLOCK;
        let mixtral_names = checkpoint.names().any(|name| name.contains(old));
        if mixtral_names {
            checkpoint.rename(|name| name.replace(old, new));
        }
        let mut stacked = false;
        for tensor in tensors.iter().filter(|tensor| tensor.stack().is_some()) {
            if let Some(stored) = checkpoint.find(&tensor.name()) {
                stored.expect(&tensor.shape())?;
                let matrices = tensor.matrices().map(|matrix| (matrix.name(), matrix.shape()));
                checkpoint.split(&tensor.name(), matrices)?;
                stacked = true;
            }
        }
        Ok(Self { stacked, mixtral_names })
    }

    /// The name and shape of each tensor that holds a part of this one, from top to bottom.
    pub fn entries(self, tensor: &BaseTensor) -> Vec<(String, Vec<usize>)> {
        let [old, new] = MIXTRAL_BLOCK;
        let renamed = self.mixtral_names && matches!(tensor.role, Role::Router | Role::Experts(_));
        let entry = |part: BaseTensor| match renamed {
            true => (part.name().replace(new, old), part.shape()),
            false => (part.name(), part.shape()),
        };
        match self.stacked {
            true => vec![entry(tensor.clone())],
            false => tensor.matrices().map(entry).collect(),
        }
    }
}

/// Each matrix of a stack with its own place, or any other tensor with its place.
pub(super) fn placed_matrices(
    (tensor, whole): &(BaseTensor, Destination),
) -> impl Iterator<Item = (BaseTensor, Destination)> {
    tensor.matrices().enumerate().map(move |(index, matrix)| {
        let rows = index * matrix.rows..(index + 1) * matrix.rows;
        let placement = match *whole {
            _ if matrix.role != Role::Linear => *whole,
            Destination::Frozen(view) => Destination::Frozen(view.slice_rows(rows)),
            Destination::Trained(view) => Destination::Trained(view.slice_rows(rows)),
            Destination::Stacked(stack) => Destination::Quantized(stack.matrix(index, 0.0)),
            Destination::Quantized(_) => *whole,
        };
        (matrix, placement)
    })
}

impl Model {
    /// Takes the offsets of all quantised matrices, which come in the order of the placements.
    pub(super) fn set_offsets(&mut self, device: &mut Device, loaded: &[Nf4Weight]) -> Result<()> {
        let mut loaded = loaded.iter().copied();
        for placement in Vec::from_iter(self.placements.iter().map(|&(_, placement)| placement)) {
            match placement {
                Destination::Quantized(_) => {
                    loaded.next().into_iter().for_each(|it| self.update_quantized(it))
                }
                Destination::Stacked(stack) => {
                    let offset = |weight: Nf4Weight| match weight.scales {
                        Scales::Plain(_) => 0.0,
                        Scales::Nested { offset, .. } => offset,
                    };
                    let offsets: Vec<f32> =
                        loaded.by_ref().take(stack.count()).map(offset).collect();
                    device.upload(stack.offsets, &offsets)?;
                }
                Destination::Frozen(_) | Destination::Trained(_) => {}
            }
        }
        Ok(())
    }
}
