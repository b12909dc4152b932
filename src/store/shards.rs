//! A whole model's tensors, in as many safetensors files as they need.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};

use super::durable::write_json;
use super::tensor_file::{TensorHeader, TensorWriter};
use crate::backend::DType;
use crate::model::checkpoint::{StoredTensor, WEIGHT_FILES, index_name};
use crate::model::{Architecture, BaseTensor, BaseWeights, Role};

pub type Pieces = fn(&BaseTensor) -> Vec<Range<usize>>;

pub struct OutputTensor<'a> {
    content: TensorContent<'a>,
    /// More than one for experts that have a tensor each.
    headers: Vec<TensorHeader>,
}

enum TensorContent<'a> {
    Computed(BaseTensor, DType),
    Copied(StoredTensor<'a>),
}

impl OutputTensor<'_> {
    pub fn bytes(&self) -> usize {
        self.headers.iter().map(TensorHeader::bytes).sum()
    }
}

/// The model's tensors as `base` names and groups them, and then the others that it holds.
pub fn contents<'a>(
    architecture: &Architecture,
    base: Option<&'a BaseWeights>,
    dtype: DType,
) -> Result<Vec<OutputTensor<'a>>> {
    let (prefix, experts) = base.map(|base| (base.prefix, base.experts)).unwrap_or_default();
    let computed = |tensor: BaseTensor| {
        // Authors keep these in float32 where 16 bits would change the routing, decay or scale.
        let is_delicate =
            matches!(tensor.role, Role::Parameter { .. } | Role::Router | Role::NormWeight);
        let stored = base.filter(|_| is_delicate).and_then(|base| base.stored(&tensor).ok());
        let dtype =
            stored.and_then(|it| it.dtype().ok()).filter(|&it| it == DType::F32).unwrap_or(dtype);
        let header =
            |(name, shape): (String, _)| TensorHeader::new(prefix.stored_name(&name), shape, dtype);
        let headers = experts.entries(&tensor).into_iter().map(header).collect::<Result<_>>()?;
        Ok(OutputTensor { content: TensorContent::Computed(tensor, dtype), headers })
    };
    let mut tensors = architecture.tensors();
    tensors.retain(|tensor| !(architecture.tied && tensor.role == Role::Head));
    let mut all = tensors.into_iter().map(computed).collect::<Result<Vec<_>>>()?;
    for (name, stored, quantized) in
        base.map(BaseWeights::others).transpose()?.into_iter().flatten()
    {
        all.push(match quantized {
            Some(matrix) => computed(matrix)?,
            None => OutputTensor {
                headers: vec![TensorHeader::of_copy(name, &stored)],
                content: TensorContent::Copied(stored),
            },
        });
    }
    Ok(all)
}

pub fn write(
    folder: &Path,
    tensors: &[OutputTensor<'_>],
    shard_bytes: usize,
    pieces: Pieces,
    mut fill: impl FnMut(&BaseTensor, Range<usize>, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let mut filled = 0;
    let shards = tensors.chunk_by(|last, next| {
        filled += last.bytes();
        let fits = filled + next.bytes() <= shard_bytes;
        filled = if fits { filled } else { 0 };
        fits
    });
    let shards: Vec<_> = shards.collect();
    let mut buffer = Vec::new();
    let mut weight_map = Map::new();
    for (index, shard) in shards.iter().enumerate() {
        let file = match shards.len() {
            1 => WEIGHT_FILES[0].to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        // With the widest types first, every tensor is aligned.
        let mut shard = Vec::from_iter(shard.iter());
        shard.sort_by_key(|tensor| Reverse(tensor.headers[0].width));
        let headers = Vec::from_iter(shard.iter().flat_map(|tensor| tensor.headers.clone()));
        let mut writer = TensorWriter::mixed(&folder.join(&file), &headers, &[])?;
        for tensor in shard {
            match &tensor.content {
                TensorContent::Computed(tensor, dtype) => {
                    pieces(tensor).into_iter().try_for_each(|rows| {
                        let values = tensor.room_for(&rows, &mut buffer);
                        fill(tensor, rows, values)?;
                        writer.write_as(*dtype, &tensor.name(), values)
                    })?
                }
                TensorContent::Copied(stored) => stored.copy(|bytes| writer.append(&[bytes]))?,
            }
        }
        weight_map.extend(headers.into_iter().map(|header| (header.name, json!(file))));
        writer.finish()?;
    }
    if shards.len() > 1 {
        let total: usize = tensors.iter().map(OutputTensor::bytes).sum();
        let index = json!({ "metadata": { "total_size": total }, "weight_map": weight_map });
        write_json(&folder.join(index_name(WEIGHT_FILES[0])), &index)?;
    }
    Ok(())
}
