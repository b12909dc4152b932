//! Where an export's weights come from, and their way into the file on all cores.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::file::TensorInfo;
use super::tensors::Cut;
use crate::backend::Device;
use crate::backend::cpu::{Cpu, Isa};
use crate::model::{Architecture, BaseTensor, BaseWeights, Storage};
use crate::store::merge::{Merge, ensure_form, read_base};

/// The memory for the pieces that are held at once. One piece is held however large it is.
const BUDGET_BYTES: usize = 1 << 30;
/// While it is read, a piece takes up to twice its size in float32.
const BYTES_PER_WEIGHT: usize = 8;
/// The weights that one task encodes, which fit a core's cache.
const TASK: usize = 1 << 16;

pub enum Weights {
    Merged(Box<Merge>),
    Plain { architecture: Box<Architecture>, base: BaseWeights, storage: Storage },
}

impl Weights {
    /// A whole model. With NF4 as its `storage`, the weights are those that QLoRA trains on.
    pub fn plain(folder: &Path, storage: Option<Storage>) -> Result<Self> {
        let architecture = Box::new(Architecture::read(folder)?);
        let base = BaseWeights::open(folder, &architecture)?;
        ensure_form(folder, &architecture, storage)?;
        let own = architecture.prequantized.as_ref().map(|it| Storage::Nf4 { double: it.double });
        Ok(Self::Plain { architecture, base, storage: own.or(storage).unwrap_or(Storage::Dense) })
    }

    pub fn architecture(&self) -> &Architecture {
        match self {
            Self::Merged(merge) => &merge.architecture,
            Self::Plain { architecture, .. } => architecture,
        }
    }

    fn read(
        &self,
        device: &mut Device,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<()> {
        match self {
            Self::Merged(merge) => merge.read_merged(device, tensor, rows, values),
            Self::Plain { architecture, base, storage } => {
                read_base(device, base, architecture, *storage, tensor, rows, values)
            }
        }
    }
}

/// A tensor's place in the file.
pub struct Slot<'a> {
    pub file: &'a File,
    pub info: &'a TensorInfo,
    pub start: u64,
    pub isa: Isa,
}

impl Slot<'_> {
    /// Encodes and writes whole rows, from row `first` on.
    pub fn write(&self, first: usize, values: &[f32]) -> Result<()> {
        let TensorInfo { name, stored, .. } = self.info;
        let bytes =
            stored.encode(self.isa, values).with_context(|| format!("the tensor {name}"))?;
        let offset = stored.bytes(first * self.info.cols()) as u64;
        Ok(self.file.write_all_at(&bytes, self.start + offset)?)
    }

    /// Writes what `cut` takes from a piece of its source, which starts at row `first`.
    fn write_cut(&self, cut: &Cut, first: usize, piece: &[f32]) -> Result<()> {
        let width = cut.source.cols;
        let held = piece.len() / width;
        let taken = cut.rows.as_ref().map_or(held, Vec::len);
        let first = if cut.rows.is_some() { first / held * taken } else { first };
        let step = TASK.div_ceil(width);
        (0..taken).into_par_iter().step_by(step).try_for_each(|start| {
            let mut values = Vec::with_capacity(step.min(taken) * self.info.cols());
            for row in start..taken.min(start + step) {
                let row =
                    &piece[cut.rows.as_ref().map_or(row, |rows| rows[row]) * width..][..width];
                let end = values.len();
                match &cut.cols {
                    Some(cols) => values.extend(cols.iter().map(|&col| row[col])),
                    None => values.extend_from_slice(row),
                }
                cut.change.apply(&mut values[end..]);
            }
            self.write(first + start, &values)
        })
    }
}

/// Reads each source once, a piece at a time, and writes all that is cut from it. Several threads
/// read, so that the cores that encode do not wait. `progress` gets the weights that are done and
/// their total, and can stop the work with an error.
pub fn write(
    weights: &Weights,
    cuts: &[(&Cut, Slot<'_>)],
    threads: usize,
    progress: &(dyn Fn(u64, u64) -> Result<()> + Sync),
) -> Result<()> {
    let sources = cuts.chunk_by(|(one, _), (next, _)| one.source == next.source);
    let pieces = sources.flat_map(|cuts| cuts[0].0.source.pieces().map(move |rows| (cuts, rows)));
    let pieces = Vec::from_iter(pieces);
    let sizes = pieces.iter().map(|(cuts, rows)| rows.len() * cuts[0].0.source.cols);
    let total = sizes.clone().sum::<usize>() as u64;
    let readers = (BUDGET_BYTES / (BYTES_PER_WEIGHT * sizes.max().unwrap_or(1))).clamp(1, threads);
    let waiting = Mutex::new(pieces.into_iter());
    let waiting = || waiting.lock().expect("no thread panics while it holds the list");
    let done = Mutex::new(0);
    let read = || -> Result<()> {
        let device = &mut Device::new(Box::new(Cpu::new(threads / readers, cuts[0].1.isa)?));
        let mut buffer = Vec::new();
        while let Some((cuts, rows)) = { waiting().next() } {
            let source = &cuts[0].0.source;
            let piece = source.room_for(&rows, &mut buffer);
            weights.read(device, source, rows.clone(), piece)?;
            cuts.iter().try_for_each(|(cut, slot)| slot.write_cut(cut, rows.start, piece))?;
            let mut done = done.lock().expect("no thread panics while it counts");
            *done += piece.len() as u64;
            progress(*done, total)?;
        }
        Ok(())
    };
    // After an error the other readers find nothing left to do.
    let read = || read().inspect_err(|_| *waiting() = Default::default());
    std::thread::scope(|scope| {
        let readers = Vec::from_iter((0..readers).map(|_| scope.spawn(read)));
        let join = |reader: std::thread::ScopedJoinHandle<_>| {
            reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        readers.into_iter().try_for_each(join)
    })
}
