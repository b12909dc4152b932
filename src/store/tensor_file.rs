//! Writes a safetensors file one piece at a time. The same tensors give the same bytes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde_json::{Map, json};

use super::checksum;
use super::durable::PendingFile;
use crate::backend::{DType, Device, Matrix};
use crate::model::TrainedTensor;
use crate::model::checkpoint::{StoredTensor, all_finite, safetensors_name};

/// The values that a core rounds at a time.
pub(super) const PIECE: usize = 1 << 18;
const PIECES_AT_ONCE: usize = 16;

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

fn headers(tensors: &[(String, Vec<usize>)], dtype: DType) -> Result<Vec<TensorHeader>> {
    tensors.iter().cloned().map(|(name, shape)| TensorHeader::new(name, shape, dtype)).collect()
}

pub struct TensorWriter {
    file: PendingFile,
    header: Vec<u8>,
    /// Of the values, or of all bytes in a file that has no checksum.
    hasher: blake3::Hasher,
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
        Ok(Self { dtype, ..Self::mixed(path, &headers(tensors, dtype)?, notes)? })
    }

    /// For float32 tensors whose [hash](Self::hash) a checkpoint's manifest keeps in place of a
    /// checksum. They are seldom read, so they stay out of the page cache.
    pub fn for_checkpoint(path: &Path, tensors: &[(String, Vec<usize>)]) -> Result<Self> {
        let mut writer = Self::start(path, &headers(tensors, DType::F32)?, &[])?;
        writer.file.is_cached = false;
        writer.hasher.update(&(writer.header.len() as u64).to_le_bytes()).update(&writer.header);
        Ok(writer)
    }

    /// As [`Self::create`], for tensors of several types.
    pub(super) fn mixed(
        path: &Path,
        tensors: &[TensorHeader],
        notes: &[(&str, String)],
    ) -> Result<Self> {
        let blank = (checksum::NOTE, "0".repeat(checksum::NOTE_LENGTH));
        Self::start(path, tensors, &[notes, &[blank]].concat())
    }

    fn start(path: &Path, tensors: &[TensorHeader], notes: &[(&str, String)]) -> Result<Self> {
        let mut metadata = Map::from_iter([("format".to_owned(), json!("pt"))]);
        metadata.extend(notes.iter().map(|(key, note)| (key.to_string(), json!(note))));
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
        Ok(Self { file, header, hasher: blake3::Hasher::new(), dtype: DType::F32, bytes_left: end })
    }

    /// Appends values of the tensor `name`, which must be finite once rounded.
    pub fn write(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.write_as(self.dtype, name, values)
    }

    pub(super) fn write_as(&mut self, dtype: DType, name: &str, values: &[f32]) -> Result<()> {
        let encode = |piece| Some(dtype.encode(piece)).filter(|bytes| all_finite(dtype, bytes));
        for some in values.chunks(PIECES_AT_ONCE * PIECE) {
            let pieces: Option<Vec<_>> = some.par_chunks(PIECE).map(encode).collect();
            let infinite =
                || format!("{name} is not finite as {}, so it was not saved", dtype.name());
            self.append(&pieces.with_context(infinite)?)?;
        }
        Ok(())
    }

    pub(super) fn append(&mut self, pieces: &[impl AsRef<[u8]> + Sync]) -> Result<()> {
        let pieces = || pieces.iter().map(AsRef::as_ref);
        let bytes = pieces().map(<[u8]>::len).sum();
        self.bytes_left = self.bytes_left.checked_sub(bytes).context("more values than tensors")?;
        let mut hash = || pieces().for_each(|piece| _ = self.hasher.update(piece));
        let mut write = || pieces().try_for_each(|piece| self.file.write(piece));
        // Waking another core takes longer than a small hash.
        if bytes < PIECE {
            hash();
            return write();
        }
        rayon::join(write, hash).0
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

    pub fn hash(&self) -> blake3::Hash {
        self.hasher.finalize()
    }

    pub fn finish(mut self) -> Result<()> {
        ensure!(self.bytes_left == 0, "{} bytes were never written", self.bytes_left);
        checksum::write_checksum(&mut self.header, self.hasher.finalize());
        self.file.rewrite(size_of::<u64>() as u64, &self.header)?;
        self.file.finish()
    }
}
