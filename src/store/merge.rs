//! Folds an adapter into its base, one tensor at a time, and checks the result.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use rayon::prelude::*;

use super::adapter::{SavedAdapter, TokenRow};
use super::plain;
use crate::backend::{DType, Device, mix};
use crate::model::layerwise::{self, Tensors};
use crate::model::{
    Architecture, BaseTensor, BaseWeights, Lora, Part, Role, Spec, Storage, Trained,
};

const PROBE_TOKENS: u32 = 32;

pub struct Merge {
    pub architecture: Architecture,
    /// `architecture` is untied where the adapter changes only one of the two.
    pub(super) base_is_tied: bool,
    lora: Lora,
    /// How the base weights are stored when the adapter is added to them.
    pub storage: Storage,
    /// Neither the adapter nor the user has said how they were stored in training.
    pub storage_is_assumed: bool,
    adapter: SavedAdapter,
    /// The trained tokens of the embedding and of the head, each with its row.
    token_rows: HashMap<Role, Vec<TokenRow>>,
    base: BaseWeights,
    base_folder: PathBuf,
    /// The factors of the stack that was read last, of which each expert takes a part.
    stack_factors: Mutex<(String, Option<[Vec<f32>; 2]>)>,
}

/// How far the merged model's logits are from those of base plus adapter.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    pub tokens: u32,
    pub largest: f32,
    /// The L2 norm of the difference over that of the logits.
    pub relative: f64,
}

impl Merge {
    /// Checks that the adapter fits the base. `storage` replaces the one that it was trained with.
    pub fn prepare(adapter: SavedAdapter, folder: &Path, storage: Option<Storage>) -> Result<Self> {
        let mut architecture = Architecture::read(folder)?;
        let base = BaseWeights::open(folder, &architecture)?;
        ensure_form(folder, &architecture, storage)?;
        let spec = adapter.spec(&architecture, DType::F32)?;
        let spec = Spec { storage: storage.unwrap_or(spec.storage), ..spec };
        let spec = spec.resolve(&mut architecture)?;
        let lora = spec.lora().context("the adapter has no settings")?.clone();
        let base_is_tied = architecture.tied;
        // A saved embedding or head no longer equals the other.
        let tables = architecture.tables();
        let rows_of =
            |table: &BaseTensor| Ok((table.role, adapter.token_rows(&architecture, table)?));
        let token_rows = tables.iter().map(rows_of).collect::<Result<_>>()?;
        architecture.tied =
            lora.tokens.are_shared(&architecture) && !tables.iter().any(|table| lora.saves(table));
        Ok(Self {
            architecture,
            base_is_tied,
            lora,
            storage: spec.storage,
            storage_is_assumed: storage.or(adapter.storage()).is_none(),
            adapter,
            token_rows,
            base,
            base_folder: folder.to_owned(),
            stack_factors: Mutex::default(),
        })
    }

    /// The base's own 16-bit type, or bf16 if it has none.
    pub fn default_dtype(&self) -> Result<DType> {
        let stored = self.base.dtype(&self.architecture)?;
        Ok(if stored == DType::F16 { stored } else { DType::Bf16 })
    }

    /// Writes the weights and config, and tells `progress` the size of each finished piece.
    pub fn write(
        &self,
        device: &mut Device,
        folder: &Path,
        dtype: DType,
        mut progress: impl FnMut(usize),
    ) -> Result<()> {
        plain::write(
            folder,
            &self.base_folder,
            &self.architecture,
            dtype,
            |tensor, rows, values| {
                self.read_merged(device, tensor, rows, values).map(|()| progress(values.len()))
            },
        )
    }

    /// Reads one of [`BaseTensor::pieces`], with the adapter folded in.
    pub(super) fn read_merged(
        &self,
        device: &mut Device,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<()> {
        if let Some(factors) = self.read_unmerged(device, tensor, rows, values)? {
            self.add_product(values, &factors, tensor)?;
        }
        if let Some(gains) = self.gains(tensor, values)? {
            scale_rows(values, &gains);
        }
        Ok(())
    }

    pub(super) fn lora(&self) -> &Lora {
        &self.lora
    }

    /// The trained tokens of an embedding or head, each with what training added to its row.
    pub(super) fn token_changes(&self, table: &BaseTensor) -> Result<Vec<(usize, Vec<f32>)>> {
        let change = |row: &TokenRow| {
            let mut before = vec![0.0; table.cols];
            self.base.read_rows(table, row.token..row.token + 1, &mut before)?;
            let mut values = before.clone();
            row.apply(&mut values);
            values.iter_mut().zip(before).for_each(|(value, before)| *value -= before);
            Ok((row.token, values))
        };
        self.token_rows[&table.role].iter().map(change).collect()
    }

    /// Runs both the model that was written to `folder` and the base with the adapter beside it.
    pub fn verify(&self, device: &mut Device, folder: &Path) -> Result<Difference> {
        let architecture = Architecture::read(folder)?;
        let written = BaseWeights::open(folder, &architecture)?;
        let vocabulary = self.architecture.vocabulary as u32;
        let ids: Vec<u32> = (1..=PROBE_TOKENS).map(|index| mix(index) % vocabulary).collect();
        let expected = layerwise::logits(device, &self.architecture, self, &ids)?;
        let found = layerwise::logits(device, &architecture, &written, &ids)?;
        let errors: Vec<f32> = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).collect();
        Ok(Difference {
            tokens: PROBE_TOKENS,
            largest: errors.iter().copied().fold(0.0, f32::max),
            relative: length(&errors) / length(&expected),
        })
    }

    /// Returns the factors that are still to be added.
    fn read_unmerged(
        &self,
        device: &mut Device,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<Option<[Vec<f32>; 2]>> {
        let Self { base, architecture, storage, .. } = self;
        match self.adapter.find(Part::Base, tensor) {
            Some(trained) => trained.read_floats(rows.start * tensor.cols, values),
            None => read_base(device, base, architecture, *storage, tensor, rows.clone(), values),
        }?;
        let trained = self.token_rows.get(&tensor.role).into_iter().flatten();
        for row in trained.filter(|row| rows.contains(&row.token)) {
            row.apply(&mut values[(row.token - rows.start) * tensor.cols..][..tensor.cols]);
        }
        self.factors(tensor, rows)
    }

    /// `A` and `B` for one of [`BaseTensor::pieces`].
    pub(super) fn factors(
        &self,
        tensor: &BaseTensor,
        rows: Range<usize>,
    ) -> Result<Option<[Vec<f32>; 2]>> {
        let saved = |part| self.adapter.find(part, tensor);
        match saved(Part::LoraA).zip(saved(Part::LoraB)) {
            Some((a, b)) if self.lora.adapts(tensor) => {
                Ok(Some([a.all_floats()?, b.all_floats()?]))
            }
            _ => self.expert_factors(tensor, rows),
        }
    }

    /// Those of the expert that has these rows, if the tensor is an adapted stack.
    fn expert_factors(
        &self,
        tensor: &BaseTensor,
        rows: Range<usize>,
    ) -> Result<Option<[Vec<f32>; 2]>> {
        let Some(stack) = tensor.stack() else { return Ok(None) };
        let mut held = self.stack_factors.lock().expect("no thread panics while it reads them");
        if held.0 != tensor.module {
            *held = (tensor.module.clone(), self.adapter.expert_factors(tensor)?);
        }
        let own = |all: &Vec<f32>| {
            let each = all.len() / stack.experts;
            all[rows.start / stack.outputs * each..][..each].to_vec()
        };
        Ok(held.1.as_ref().map(|both| both.each_ref().map(own)))
    }

    /// `weight += scale · B A`
    fn add_product(
        &self,
        weight: &mut [f32],
        [a, b]: &[Vec<f32>; 2],
        tensor: &BaseTensor,
    ) -> Result<()> {
        /// Their product stays in a core's cache.
        const ROWS: usize = 32;
        let (rank, _) = self.lora.size_on(tensor);
        let scale = self.lora.scale_on(tensor);
        let host = &candle_core::Device::Cpu;
        let a = Tensor::from_slice(a, (rank, tensor.cols), host)?;
        let chunks = weight.par_chunks_mut(ROWS * tensor.cols).zip(b.par_chunks(ROWS * rank));
        chunks.try_for_each(|(weight, b)| {
            let product = Tensor::from_slice(b, (b.len() / rank, rank), host)?.matmul(&a)?;
            let product = product.flatten_all()?.to_vec1::<f32>()?;
            weight.iter_mut().zip(product).for_each(|(weight, term)| *weight += scale * term);
            Ok(())
        })
    }

    /// DoRA's factor for each row: its magnitude over its length in `summed = W + scale · B A`.
    fn gains(&self, tensor: &BaseTensor, summed: &[f32]) -> Result<Option<Vec<f32>>> {
        let stored =
            self.adapter.find(Part::Magnitude, tensor).filter(|_| self.lora.adapts(tensor));
        let Some(stored) = stored else { return Ok(None) };
        let rows = summed.par_chunks(tensor.cols).map(length).zip(stored.all_floats()?);
        let gain = |(length, magnitude)| if length > 0.0 { magnitude / length as f32 } else { 0.0 };
        Ok(Some(rows.map(gain).collect()))
    }
}

impl Tensors for Merge {
    fn trained(&self) -> Trained {
        Trained::Adapter(Lora { dora: false, tokens: Default::default(), ..self.lora.clone() })
    }

    /// Without dropout, DoRA is LoRA with the rows of `W` and `B` scaled by its gains.
    fn read(
        &self,
        device: &mut Device,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<Option<[Vec<f32>; 2]>> {
        let mut factors = self.read_unmerged(device, tensor, rows, values)?;
        if let Some(factors) = factors.as_mut().filter(|_| self.lora.dora) {
            let mut summed = values.to_vec();
            self.add_product(&mut summed, factors, tensor)?;
            let gains = self.gains(tensor, &summed)?.context("a magnitude is missing")?;
            scale_rows(values, &gains);
            scale_rows(&mut factors[1], &gains);
        }
        Ok(factors)
    }
}

/// A plain model, such as the merged one.
impl Tensors for BaseWeights {
    fn trained(&self) -> Trained {
        Trained::Nothing
    }

    fn read(
        &self,
        _: &mut Device,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<Option<[Vec<f32>; 2]>> {
        self.read_rows(tensor, rows, values).map(|()| None)
    }
}

/// Checks that the model in `folder` can be had in the `stated` form.
pub(super) fn ensure_form(
    folder: &Path,
    architecture: &Architecture,
    stated: Option<Storage>,
) -> Result<()> {
    ensure!(
        stated != Some(Storage::Dense) || architecture.prequantized.is_none(),
        "{} holds only 4-bit weights; name the 16-bit model with --model",
        folder.display()
    );
    Ok(())
}

/// Reads one of [`BaseTensor::pieces`] of a base, as a run with this `storage` holds it.
pub(super) fn read_base(
    device: &mut Device,
    base: &BaseWeights,
    architecture: &Architecture,
    storage: Storage,
    tensor: &BaseTensor,
    rows: Range<usize>,
    values: &mut [f32],
) -> Result<()> {
    // Only a router can be in 4 bits in the file and not in training.
    let storage =
        if base.is_quantized(tensor) { storage } else { storage.of(tensor, architecture) };
    let Storage::Nf4 { double } = storage else { return base.read_rows(tensor, rows, values) };
    let mut matrices = tensor.matrices_with(rows, values);
    matrices.try_for_each(|(matrix, values)| base.read_dequantized(device, &matrix, double, values))
}

pub(super) fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn scale_rows(matrix: &mut [f32], gains: &[f32]) {
    for (row, gain) in matrix.chunks_mut(matrix.len() / gains.len()).zip(gains) {
        row.iter_mut().for_each(|value| *value *= gain);
    }
}
