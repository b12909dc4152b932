//! Writes a safetensors file one piece at a time. The same tensors give the same bytes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, json};

use super::checksum;
use super::durable::PendingFile;
use crate::backend::{DType, Device, Matrix};
use crate::model::TrainedTensor;
use crate::model::checkpoint::all_finite;

/// The values that are rounded and written at a time.
pub(super) const PIECE: usize = 1 << 18;

pub struct TensorWriter {
    file: PendingFile,
    header: Vec<u8>,
    values: blake3::Hasher,
    dtype: DType,
    left: usize,
}

impl TensorWriter {
    /// Takes each tensor's name and shape, in the order in which its values will come.
    pub fn create(
        path: &Path,
        dtype: DType,
        tensors: &[(String, Vec<usize>)],
        notes: &[(&str, String)],
    ) -> Result<Self> {
        let type_name = match dtype {
            DType::F32 => "F32",
            DType::Bf16 => "BF16",
            DType::F16 => "F16",
            other => bail!("weights cannot be saved as {}", other.name()),
        };
        let mut metadata = Map::from_iter([("format".to_owned(), json!("pt"))]);
        metadata.extend(notes.iter().map(|(key, note)| (key.to_string(), json!(note))));
        metadata.insert(checksum::NOTE.into(), json!("0".repeat(checksum::NOTE_LENGTH)));
        let mut header = Map::from_iter([("__metadata__".to_owned(), metadata.into())]);
        let mut elements = 0;
        for (name, shape) in tensors {
            let start = elements;
            elements += shape.iter().product::<usize>();
            let offsets = [start, elements].map(|offset| offset * dtype.bytes());
            let entry = json!({ "dtype": type_name, "shape": shape, "data_offsets": offsets });
            header.insert(name.clone(), entry);
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = PendingFile::create(path)?;
        file.write(&(header.len() as u64).to_le_bytes())?;
        file.write(&header)?;
        Ok(Self { file, header, values: blake3::Hasher::new(), dtype, left: elements })
    }

    /// Appends values of the tensor `name`, which must be finite once rounded.
    pub fn write(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.left = self.left.checked_sub(values.len()).context("more values than tensors")?;
        for piece in values.chunks(PIECE) {
            let bytes = self.dtype.encode(piece);
            let dtype = self.dtype.name();
            ensure!(
                all_finite(self.dtype, &bytes),
                "{name} is not finite as {dtype}, so it was not saved"
            );
            self.values.update(&bytes);
            self.file.write(&bytes)?;
        }
        Ok(())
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
        ensure!(self.left == 0, "{} values were never written", self.left);
        checksum::write_checksum(&mut self.header, self.values.finalize());
        self.file.rewrite(size_of::<u64>() as u64, &self.header)?;
        self.file.finish()
    }
}
