//! Tensor files, read piece by piece. Positioned reads keep a 14 GB shard out of resident memory,
//! and turn a file that shrinks or a disk that fails into an error rather than a signal.

mod pickle;
mod safetensors;
mod torch;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde::Deserialize;

use super::config::read_json_within;
use crate::backend::DType;
pub use safetensors::read_header;

/// A model's weights, in order of preference. Each may instead be shards listed in an index.
pub const WEIGHT_FILES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// The most that a list of tensors may take, in any format: enough for 100,000 of them.
const MAX_CONTENTS_BYTES: u64 = 16 << 20;

pub fn index_name(weight_file: &str) -> String {
    format!("{weight_file}.index.json")
}

/// The files that an index lists.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let shards: BTreeSet<_> =
        read_json_within::<Index>(index, MAX_CONTENTS_BYTES)?.weight_map.into_values().collect();
    for shard in &shards {
        let beside = Path::new(shard).file_name().is_some_and(|name| name == shard.as_str());
        ensure!(beside, "{} lists \"{shard}\", which is not a file name", index.display());
    }
    Ok(shards)
}

/// Where a tensor lies in its file.
struct TensorEntry {
    /// The name of a type that no operation takes, if it is one.
    dtype: Result<DType, String>,
    shape: Vec<usize>,
    /// In elements; `None` when the tensor is contiguous.
    strides: Option<Vec<usize>>,
    bytes: Range<u64>,
}

struct TensorFile {
    path: PathBuf,
    file: File,
    entries: BTreeMap<String, TensorEntry>,
    metadata: BTreeMap<String, String>,
}

impl TensorFile {
    fn open(path: PathBuf) -> Result<Self> {
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let contents = || {
            let mut start = [0; 32];
            file.read_at(&mut start, 0)?;
            crate::bounded::refuse_lfs_pointer(&start)?;
            match path.extension().is_some_and(|extension| extension == "safetensors") {
                true => safetensors::contents(&file),
                false => Ok((torch::contents(&file, &start)?, BTreeMap::new())),
            }
        };
        let (entries, metadata) = contents().with_context(|| path.display().to_string())?;
        Ok(Self { path, file, entries, metadata })
    }
}

/// The tensors of one file, or of a model's shards.
pub struct TensorFiles {
    files: Vec<TensorFile>,
}

impl TensorFiles {
    /// Opens the first weight format of which `folder` has every file.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut lacking = None;
        for name in WEIGHT_FILES {
            if folder.join(name).exists() {
                return Self::open_file(&folder.join(name));
            }
            let index = folder.join(index_name(name));
            if !index.exists() {
                continue;
            }
            let shards: Vec<_> = shard_names(&index)?.iter().map(|one| folder.join(one)).collect();
            if let Some(absent) = shards.iter().find(|shard| !shard.exists()) {
                lacking.get_or_insert((absent.clone(), index));
                continue;
            }
            let files = shards.into_iter().map(TensorFile::open).collect::<Result<_>>()?;
            return Ok(Self { files });
        }
        if let Some((shard, index)) = lacking {
            bail!("{} is missing, though {} lists it", shard.display(), index.display());
        }
        bail!(
            "{} has no weights: expected {}, or shards with their index",
            folder.display(),
            WEIGHT_FILES.join(" or ")
        )
    }

    pub fn open_file(path: &Path) -> Result<Self> {
        Ok(Self { files: vec![TensorFile::open(path.to_owned())?] })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().flat_map(|file| file.entries.keys().map(String::as_str))
    }

    /// Shows the tensors under other names.
    pub fn rename(&mut self, renamed: impl Fn(&str) -> String) {
        for TensorFile { entries, .. } in &mut self.files {
            let old = std::mem::take(entries).into_iter();
            entries.extend(old.map(|(name, entry)| (renamed(&name), entry)));
        }
    }

    /// Shows a tensor as its consecutive parts, each with a name and a shape.
    pub fn split(
        &mut self,
        name: &str,
        parts: impl Iterator<Item = (String, Vec<usize>)>,
    ) -> Result<()> {
        let whole = self.get(name)?;
        ensure!(whole.entry.strides.is_none(), "{whole} is not contiguous; save a copy");
        let dtype = whole.dtype()?;
        let mut end = whole.entry.bytes.start;
        let entries: Vec<_> = (parts.map(|(name, shape)| {
            let start = end;
            end += (shape.iter().product::<usize>() * dtype.bytes()) as u64;
            (name, TensorEntry { dtype: Ok(dtype), shape, strides: None, bytes: start..end })
        }))
        .collect();
        ensure!(end <= whole.entry.bytes.end, "{whole} has more values than its storage");
        if let Some(file) = self.files.iter_mut().find(|file| file.entries.contains_key(name)) {
            file.entries.remove(name);
            file.entries.extend(entries);
        }
        Ok(())
    }

    /// Tells checkpoints apart by each tensor's name, shape and middle, without reading them whole.
    pub fn fingerprint(&self) -> Result<blake3::Hash> {
        const SAMPLE_BYTES: u64 = 1024;
        let mut hasher = blake3::Hasher::new();
        for TensorFile { path, file, entries, .. } in &self.files {
            for (name, TensorEntry { shape, bytes, .. }) in entries {
                let start =
                    bytes.start + (bytes.end - bytes.start).saturating_sub(SAMPLE_BYTES) / 2;
                let mut sample = vec![0; SAMPLE_BYTES.min(bytes.end - start) as usize];
                let read = file.read_exact_at(&mut sample, start);
                read.with_context(|| format!("cannot read {name} in {}", path.display()))?;
                hasher.update(format!("{name}{shape:?}").as_bytes()).update(&sample);
            }
        }
        Ok(hasher.finalize())
    }

    /// A hash of every tensor's name, shape and bytes, on all cores.
    pub fn content_hash(&self) -> Result<blake3::Hash> {
        let hash = |(file, (name, entry)): (&TensorFile, (&String, &TensorEntry))| {
            let stored = StoredTensor { name, entry, file, gathered: OnceLock::new() };
            let mut hasher = blake3::Hasher::new();
            hasher.update(format!("{name}{:?}{:?}", entry.shape, entry.strides).as_bytes());
            let length = (entry.bytes.end - entry.bytes.start) as usize;
            stored.read_pieces(length, |piece| Ok(hasher.write_all(piece)?))?;
            Ok(*hasher.finalize().as_bytes())
        };
        let files = self.files.par_iter();
        let tensors = files.flat_map(|file| file.entries.par_iter().map(move |it| (file, it)));
        Ok(blake3::hash(tensors.map(hash).collect::<Result<Vec<_>>>()?.as_flattened()))
    }

    /// A note in a safetensors header.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.files.iter().find_map(|file| file.metadata.get(key)).map(String::as_str)
    }

    pub fn find(&self, name: &str) -> Option<StoredTensor<'_>> {
        self.files.iter().find_map(|file| {
            let (name, entry) = file.entries.get_key_value(name)?;
            Some(StoredTensor { name, entry, file, gathered: OnceLock::new() })
        })
    }

    pub fn get(&self, name: &str) -> Result<StoredTensor<'_>> {
        self.find(name).with_context(|| format!("the tensor {name} is missing"))
    }
}

/// One tensor of a checkpoint. It prints as its name and file.
#[derive(Clone)]
pub struct StoredTensor<'a> {
    name: &'a str,
    entry: &'a TensorEntry,
    file: &'a TensorFile,
    /// A strided tensor in row order, for as long as this handle lives.
    gathered: OnceLock<Vec<u8>>,
}

impl std::fmt::Display for StoredTensor<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the tensor {} in {}", self.name, self.file.path.display())
    }
}

impl StoredTensor<'_> {
    pub fn name(&self) -> &str {
        self.name
    }

    pub fn shape(&self) -> &[usize] {
        &self.entry.shape
    }

    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn dtype(&self) -> Result<DType> {
        match &self.entry.dtype {
            Ok(dtype) => Ok(*dtype),
            Err(name) => bail!("{self} is of type {name}; only float32, bf16 and fp16 are read"),
        }
    }

    /// The name of its type in a safetensors file and the bytes of a value, even if no operation
    /// takes that type.
    pub fn raw_type(&self) -> (&str, usize) {
        let bytes = (self.entry.bytes.end - self.entry.bytes.start) as usize;
        match &self.entry.dtype {
            Ok(dtype) => (safetensors_name(*dtype), dtype.bytes()),
            Err(name) => (name, bytes / self.elements().max(1)),
        }
    }

    /// Hands over its bytes as they are, a piece at a time.
    pub fn copy(&self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self.entry.strides {
            Some(_) => take(&self.bytes()?),
            None => self.read_pieces(self.elements() * self.raw_type().1, take),
        }
    }

    fn read_pieces(&self, length: usize, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const PIECE_BYTES: usize = 1 << 20;
        let mut piece = vec![0; PIECE_BYTES.min(length)];
        (0..length).step_by(PIECE_BYTES).try_for_each(|offset| {
            piece.truncate(length - offset);
            self.read_at(offset, &mut piece)?;
            take(&piece)
        })
    }

    /// Checks that it holds floats in this shape, and gives their type.
    pub fn expect(&self, shape: &[usize]) -> Result<DType> {
        let found = self.shape();
        let dtype = self.dtype()?;
        ensure!(dtype.is_float(), "{self} holds {}, not floating-point numbers", dtype.name());
        ensure!(found == shape, "{self} has the shape {found:?}, but the config implies {shape:?}");
        Ok(dtype)
    }

    /// Replaces `bytes` by those of a range of elements, in row order.
    pub fn read(&self, elements: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        ensure!(elements.end <= self.elements(), "{self} is shorter than {}", elements.end);
        let width = self.dtype()?.bytes();
        let stored = (self.entry.bytes.end - self.entry.bytes.start) as usize / width;
        ensure!(self.elements() <= stored, "{self} has more values than its storage; save a copy");
        let range = elements.start * width..elements.end * width;
        bytes.resize(range.len(), 0);
        match &self.entry.strides {
            None => self.read_at(range.start, bytes)?,
            Some(strides) => bytes.copy_from_slice(&self.gather(strides, width)?[range]),
        }
        Ok(())
    }

    /// Like `read`, but refuses NaN and infinity.
    pub fn read_finite(&self, elements: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        self.read(elements, bytes)?;
        ensure!(all_finite(self.dtype()?, bytes), "{self} holds NaN or infinity");
        Ok(())
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(0..self.elements(), &mut bytes)?;
        Ok(bytes)
    }

    /// A range of elements, all of them finite.
    pub fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        ensure!(elements.end <= self.elements(), "{self} is shorter than {}", elements.end);
        // A shape that the file cannot back is refused before its memory is taken.
        self.read(0..0, &mut Vec::new())?;
        let mut values = vec![0.0; elements.len()];
        self.read_floats(elements.start, &mut values).map(|()| values)
    }

    /// The same from element `first` on, into `values` and on all cores.
    pub fn read_floats(&self, first: usize, values: &mut [f32]) -> Result<()> {
        /// Its bytes stay in a core's cache.
        const TASK: usize = 1 << 16;
        let dtype = self.dtype()?;
        // Otherwise every core would gather a strided tensor.
        let tasks = if self.entry.strides.is_some() { usize::MAX } else { 1 };
        let chunks = values.par_chunks_mut(TASK).enumerate().with_min_len(tasks);
        chunks.try_for_each_init(Vec::new, |bytes, (index, values)| {
            let start = first + index * TASK;
            self.read_finite(start..start + values.len(), bytes)?;
            dtype.decode_into(bytes, values);
            Ok(())
        })
    }

    /// Some rows of a matrix; a vector is one row.
    pub fn rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let cols = self.shape().last().copied().unwrap_or(1);
        self.floats(rows.start * cols..rows.end * cols)
    }

    pub fn all_floats(&self) -> Result<Vec<f32>> {
        self.floats(0..self.elements())
    }

    fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let outcome = self.file.file.read_exact_at(bytes, self.entry.bytes.start + offset as u64);
        outcome.with_context(|| format!("cannot read {self}"))
    }

    fn gather(&self, strides: &[usize], width: usize) -> Result<&[u8]> {
        if let Some(gathered) = self.gathered.get() {
            return Ok(gathered);
        }
        let mut span = vec![0; (self.entry.bytes.end - self.entry.bytes.start) as usize];
        self.read_at(0, &mut span)?;
        let mut gathered = Vec::with_capacity(self.elements() * width);
        for index in 0..self.elements() {
            let mut rest = index;
            let mut position = 0;
            for (size, stride) in self.shape().iter().zip(strides).rev() {
                position += rest % size * stride;
                rest /= size;
            }
            gathered.extend_from_slice(&span[position * width..][..width]);
        }
        Ok(self.gathered.get_or_init(|| gathered))
    }
}

pub fn safetensors_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "F32",
        DType::Bf16 => "BF16",
        DType::F16 => "F16",
        DType::U32 => "U32",
        DType::U8 => "U8",
    }
}

/// Tests the exponents as integers and without an early exit, which vectorises.
pub fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    let halves_lack = |exponent: u16| {
        let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        halves.fold(0, |top, half| top.max((half & exponent) as i16)) != exponent as i16
    };
    match dtype {
        DType::Bf16 => halves_lack(0x7f80),
        DType::F16 => halves_lack(0x7c00),
        DType::F32 => {
            let words = bytes.as_chunks().0.iter();
            words.fold(true, |finite, &word| finite & f32::from_le_bytes(word).is_finite())
        }
        DType::U32 | DType::U8 => true,
    }
}

const DOWNLOAD_AGAIN: &str = "download it again";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_16_bit_pattern_is_judged_as_its_value_is() {
        for dtype in [DType::Bf16, DType::F16] {
            for bits in 0..=u16::MAX {
                let bytes = bits.to_le_bytes();
                assert_eq!(all_finite(dtype, &bytes), dtype.decode(&bytes)[0].is_finite());
            }
        }
    }
}
