//! Writes a safetensors file one piece at a time. The same tensors give the same bytes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, json};

use super::checksum;
use super::durable::PendingFile;
use crate::backend::{DType, Device, Matrix};
use crate::model::TrainedTensor;
use crate::model::checkpoint::{StoredTensor, all_finite, safetensors_name};

/// The values that are rounded and written at a time.
pub(super) const PIECE: usize = 1 << 18;

/// What a file says of one tensor.
#[derive(Clone)]
pub(super) struct TensorHeader {
    pub name: String,
    shape: Vec<usize>,
    type_name: String,
    /// The bytes of a value.
    pub width: usize,
}

impl TensorHeader {
    pub fn new(name: String, shape: Vec<usize>, dtype: DType) -> Result<Self> {
        ensure!(dtype.is_float(), "weights cannot be saved as {}", dtype.name());
        Ok(Self { name, shape, type_name: safetensors_name(dtype).into(), width: dtype.bytes() })
    }

    pub fn of_copy(name: &str, stored: &StoredTensor<'_>) -> Self {
        let (type_name, width) = stored.raw_type();
        Self { name: name.into(), shape: stored.shape().into(), type_name: type_name.into(), width }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.width
    }
}

pub struct TensorWriter {
    file: PendingFile,
    header: Vec<u8>,
    values: blake3::Hasher,
    /// Of [`TensorWriter::write`].
    dtype: DType,
    bytes_left: usize,
}

impl TensorWriter {
    /// Takes each tensor's name and shape, in the order in which its values will come.
    pub fn create(
        path: &Path,
        dtype: DType,
        tensors: &[(String, Vec<usize>)],
        notes: &[(&str, String)],
    ) -> Result<Self> {
        let headers =
            tensors.iter().cloned().map(|(name, shape)| TensorHeader::new(name, shape, dtype));
        Ok(Self { dtype, ..Self::mixed(path, &headers.collect::<Result<Vec<_>>>()?, notes)? })
    }

    /// The same for tensors of several types.
    pub(super) fn mixed(
        path: &Path,
        tensors: &[TensorHeader],
        notes: &[(&str, String)],
    ) -> Result<Self> {
        let mut metadata = Map::from_iter([("format".to_owned(), json!("pt"))]);
        metadata.extend(notes.iter().map(|(key, note)| (key.to_string(), json!(note))));
        metadata.insert(checksum::NOTE.into(), json!("0".repeat(checksum::NOTE_LENGTH)));
        let mut header = Map::from_iter([("__metadata__".to_owned(), metadata.into())]);
        let mut end = 0;
        for tensor in tensors {
            let offsets = [end, end + tensor.bytes()];
            end = offsets[1];
            let entry = json!({ "dtype": tensor.type_name, "shape": tensor.shape, "data_offsets": offsets });
            header.insert(tensor.name.clone(), entry);
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = PendingFile::create(path)?;
        file.write(&(header.len() as u64).to_le_bytes())?;
        file.write(&header)?;
        Ok(Self { file, header, values: blake3::Hasher::new(), dtype: DType::F32, bytes_left: end })
    }

    /// Appends values of the tensor `name`, which must be finite once rounded.
    pub fn write(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.write_as(self.dtype, name, values)
    }

    pub(super) fn write_as(&mut self, dtype: DType, name: &str, values: &[f32]) -> Result<()> {
        for piece in values.chunks(PIECE) {
            let bytes = dtype.encode(piece);
            ensure!(
                all_finite(dtype, &bytes),
                "{name} is not finite as {}, so it was not saved",
                dtype.name()
            );
            self.write_bytes(&bytes)?;
        }
        Ok(())
    }

    pub(super) fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes_left =
            self.bytes_left.checked_sub(bytes.len()).context("more values than tensors")?;
        self.values.update(bytes);
        self.file.write(bytes)
    }

    /// Appends a tensor's part of a flat vector on the device.
    pub fn write_from(
        &mut self,
        device: &mut Device,
        name: &str,
        tensor: &TrainedTensor,
        flat: Matrix,
    ) -> Result<()> {
        tensor.pieces(flat).try_for_each(|(_, piece)| self.write(name, &device.download(piece)?))
    }

    pub fn finish(mut self) -> Result<()> {
        ensure!(self.bytes_left == 0, "{} bytes were never written", self.bytes_left);
        checksum::write_checksum(&mut self.header, self.values.finalize());
        self.file.rewrite(size_of::<u64>() as u64, &self.header)?;
        self.file.finish()
    }
}
