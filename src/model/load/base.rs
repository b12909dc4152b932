//! A checkpoint that has been checked against its architecture, without reading its weights.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::bitsandbytes::{self, state_name};
use super::{ExpertLayout, TextPrefix};
use crate::backend::DType;
use crate::model::checkpoint::{StoredTensor, TensorFiles};
use crate::model::{Architecture, BaseTensor, Role, parent_name};

/// Buffers that older code saved beside the weights, and that follow from the config.
const DERIVED: [&str; 6] =
    ["inv_freq", "cos_cached", "sin_cached", "attn.bias", "masked_bias", "future_mask"];

pub struct BaseWeights {
    pub(super) checkpoint: TensorFiles,
    /// The one stored matrix of a tied embedding and head.
    tied: Option<String>,
    pub experts: ExpertLayout,
    pub prefix: TextPrefix,
    /// The tensors of a vision tower or of unused layers, by their names in the files.
    others: Vec<String>,
}

impl BaseWeights {
    /// `architecture` is as the folder's config gives it, before any growth.
    pub fn open(folder: &Path, architecture: &Architecture) -> Result<Self> {
        let unusable = || format!("the weights in {} cannot be used", folder.display());
        let mut checkpoint = TensorFiles::open(folder)?;
        let prefix = TextPrefix::find(&checkpoint, &architecture.modules);
        let is_other = |name: &&str| is_other(architecture, &prefix.module_name(name));
        let others = checkpoint.names().filter(is_other).map(str::to_owned).collect();
        checkpoint.rename(|name| prefix.module_name(name));
        let tensors = architecture.tensors();
        let experts = ExpertLayout::normalize(&mut checkpoint, &tensors).with_context(unusable)?;
        let tensors: Vec<_> = tensors.iter().flat_map(BaseTensor::matrices).collect();
        let tables: Vec<_> =
            tensors.iter().filter(|tensor| tensor.is_table()).map(BaseTensor::name).collect();
        let stored = tables.iter().find(|name| checkpoint.find(name).is_some());
        let base = Self {
            tied: stored.filter(|_| architecture.tied).cloned(),
            checkpoint,
            experts,
            prefix,
            others,
        };
        let checked = base.check(architecture, &tensors).and_then(|()| base.check_tie(&tables));
        checked.with_context(unusable)?;
        Ok(base)
    }

    pub fn stored(&self, tensor: &BaseTensor) -> Result<StoredTensor<'_>> {
        match self.tied.as_ref().filter(|_| tensor.is_table()) {
            Some(name) => self.checkpoint.get(name),
            None => self.checkpoint.get(&tensor.name()),
        }
    }

    /// Reads some rows of a tensor, which of a stack must be whole matrices.
    pub fn read_rows(
        &self,
        tensor: &BaseTensor,
        rows: Range<usize>,
        values: &mut [f32],
    ) -> Result<()> {
        if tensor.stack().is_none() {
            return self.stored(tensor)?.read_floats(rows.start * tensor.cols, values);
        }
        let mut matrices = tensor.matrices_with(rows, values);
        matrices.try_for_each(|(matrix, values)| self.stored(&matrix)?.read_floats(0, values))
    }

    /// The tensors that a saved model carries over, each under its name in the files. One in 4 bits
    /// comes with the matrix that it stands for, and without the tensors of its scales.
    pub fn others(&self) -> Result<Vec<(&str, StoredTensor<'_>, Option<BaseTensor>)>> {
        let mut others = Vec::new();
        for stored_name in &self.others {
            let name = self.prefix.module_name(stored_name);
            let weight = weight_name(&name);
            let quantized = bitsandbytes::matrix(&self.checkpoint, weight)?;
            if quantized.is_none() || name == weight {
                others.push((stored_name.as_str(), self.checkpoint.get(&name)?, quantized));
            }
        }
        Ok(others)
    }

    pub fn is_quantized(&self, tensor: &BaseTensor) -> bool {
        self.checkpoint.find(&state_name(&tensor.name())).is_some()
    }

    /// The type of the embedding, which no checkpoint quantises.
    pub fn dtype(&self, architecture: &Architecture) -> Result<DType> {
        self.stored(&architecture.tensors()[0])?.dtype()
    }

    fn check(&self, architecture: &Architecture, tensors: &[BaseTensor]) -> Result<()> {
        for tensor in tensors {
            let stored = self.stored(tensor)?;
            if self.is_quantized(tensor) {
                let how = architecture.prequantized.as_ref();
                ensure!(
                    matches!(tensor.role, Role::Linear | Role::Router)
                        && how.is_some_and(|how| !how.skips(&tensor.module)),
                    "{stored} is quantised, but only projections inside the layers may be, and \
                     only if quantization_config says so"
                );
            } else {
                stored.expect(&tensor.shape())?;
            }
        }
        // A tensor that belongs to the decoder and has no place in it means a wrong config.
        let names: HashSet<_> = tensors.iter().map(BaseTensor::name).collect();
        let modules: HashSet<_> = tensors.iter().map(|tensor| tensor.module.as_str()).collect();
        for name in self.checkpoint.names() {
            let in_decoder = name.starts_with(architecture.modules.layers)
                || name.rsplit_once('.').is_some_and(|(module, _)| modules.contains(module));
            ensure!(
                !in_decoder
                    || names.contains(weight_name(name))
                    || is_other(architecture, name)
                    || DERIVED.iter().any(|ending| name.ends_with(ending)),
                "the tensor {name} has no place in the model that config.json describes"
            );
        }
        Ok(())
    }

    /// A model whose head was trained apart is often saved with its old, tied config.
    fn check_tie(&self, tables: &[String]) -> Result<()> {
        const SAMPLE: usize = 1 << 16;
        let stored: Vec<_> = tables.iter().filter_map(|name| self.checkpoint.find(name)).collect();
        let (Some(_), [embedding, head]) = (&self.tied, stored.as_slice()) else { return Ok(()) };
        head.expect(embedding.shape())?;
        let length = SAMPLE.min(head.elements());
        for start in [0, head.elements() - length] {
            ensure!(
                head.floats(start..start + length)? == embedding.floats(start..start + length)?,
                "{head} differs from the embedding, although config.json ties them; set \
                 \"tie_word_embeddings\" to false to use both"
            );
        }
        Ok(())
    }
}

/// bitsandbytes names a matrix's scales after it.
fn weight_name(name: &str) -> &str {
    name.split_inclusive(".weight").next().unwrap_or(name)
}

/// Whether a tensor belongs to the published model, but is not trained or run here.
fn is_other(architecture: &Architecture, name: &str) -> bool {
    let Architecture { modules, unused, .. } = architecture;
    let is_below =
        |name: &str, module: &str| name.strip_prefix(module).is_some_and(|it| it.starts_with('.'));
    let is_text = is_below(name, parent_name(modules.layers)) || is_below(name, modules.head);
    let in_layers = name.strip_prefix(modules.layers).and_then(|rest| rest.strip_prefix('.'));
    // Qwen keeps the layers that predict further tokens in `mtp`.
    architecture.is_wrapped() && !is_text
        || is_below(name, "mtp")
        || in_layers.is_some_and(|rest| unused.iter().any(|module| is_below(rest, module)))
}
