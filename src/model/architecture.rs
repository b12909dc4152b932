//! What a family's `config.json` says about the decoder, in one vocabulary for all families.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};

use super::config::Config;
use super::decoder::{AnyBody, Block, SelfAttention};
use super::families;
use crate::backend::op::NormKind;

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// The family's name, for people to read.
    pub family: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    /// Each layer's blocks.
    pub layers: Vec<Vec<Block>>,
    pub norm: NormKind,
    pub epsilon: f32,
    pub residual: Residual,
    pub two_axes: Option<TwoAxes>,
    /// Whether the head's rows have unit length. `Weights::head` holds them that way already.
    pub normalized_head: bool,
    pub z_loss_weight: f32,
    /// Whether the head is the embedding matrix.
    pub tied: bool,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub modules: Modules,
    /// Set when the checkpoint is already in NF4.
    pub prequantized: Option<Prequantized>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    /// `x + f(norm(x))`
    PreNorm,
    /// `α · norm(x) + f(norm(x))`
    ScaledNorm(f32),
}

/// ChatGLM-6B: two position axes, and a prompt that sees all of itself. The prompt ends before the
/// first `sop`; the answer's first axis stays at the first `gmask`, else `mask`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TwoAxes {
    pub mask: u32,
    pub gmask: u32,
    pub sop: u32,
}

/// The checkpoint's module names. Those of a block follow `{layers}.{index}.`
#[derive(Clone, Debug, PartialEq)]
pub struct Modules {
    pub embedding: &'static str,
    pub layers: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearModule {
    pub name: &'static str,
    pub outputs: usize,
    pub inputs: usize,
    pub bias: bool,
}

impl LinearModule {
    pub(super) fn new(name: &'static str, outputs: usize, inputs: usize, bias: bool) -> Self {
        Self { name, outputs, inputs, bias }
    }
}

/// How bitsandbytes quantised a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Prequantized {
    pub double: bool,
    /// Modules, or their parents, that were left in 16 bits.
    pub skipped: Vec<String>,
}

impl Prequantized {
    pub(super) fn skips(&self, module: &str) -> bool {
        self.skipped.iter().any(|part| format!(".{module}.").contains(&format!(".{part}.")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    Head,
    /// The matrix of a projection inside a layer.
    Linear,
    Bias,
    NormWeight,
    NormBias,
}

/// One tensor of the base model. A vector is one row.
#[derive(Clone, Debug, PartialEq)]
pub struct BaseTensor {
    pub module: String,
    pub role: Role,
    pub layer: Option<usize>,
    pub rows: usize,
    pub cols: usize,
}

impl BaseTensor {
    /// Its name in a checkpoint.
    pub fn name(&self) -> String {
        let bias = matches!(self.role, Role::Bias | Role::NormBias);
        format!("{}.{}", self.module, if bias { "bias" } else { "weight" })
    }

    pub fn is_vector(&self) -> bool {
        matches!(self.role, Role::Bias | Role::NormWeight | Role::NormBias)
    }

    /// Whether it has a row for each token.
    pub fn is_table(&self) -> bool {
        matches!(self.role, Role::Embedding | Role::Head)
    }

    /// Its rows in pieces that are small enough to hold: an embedding or head can take gigabytes.
    /// Any other tensor is one piece.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        const PIECE: usize = 1 << 22;
        let step = if self.is_table() { PIECE.div_ceil(self.cols) } else { self.rows };
        (0..self.rows).step_by(step).map(move |start| start..self.rows.min(start + step))
    }

    /// Its shape in a checkpoint.
    pub fn shape(&self) -> Vec<usize> {
        if self.is_vector() { vec![self.cols] } else { vec![self.rows, self.cols] }
    }
}

impl Architecture {
    /// With RMS norms, plain residual sums and a head of its own.
    pub(super) fn new(
        family: &'static str,
        vocabulary: usize,
        hidden: usize,
        layers: Vec<Vec<Block>>,
        modules: Modules,
    ) -> Self {
        Self {
            family,
            vocabulary,
            hidden,
            layers,
            norm: NormKind::Rms,
            epsilon: 1e-6,
            residual: Residual::PreNorm,
            two_axes: None,
            normalized_head: false,
            z_loss_weight: 0.0,
            tied: false,
            context: 2048,
            modules,
            prequantized: None,
        }
    }

    /// Reads a `config.json`, or the one in a folder.
    pub fn read(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
        let config = Config::read(&file)?;
        Self::from_config(&config).with_context(|| file.display().to_string())
    }

    pub(super) fn from_config(config: &Config) -> Result<Self> {
        let architecture = families::describe(config)?;
        architecture.attentions().try_for_each(SelfAttention::check)?;
        config.refuse_unread_features()?;
        Ok(architecture)
    }

    pub fn attentions(&self) -> impl Iterator<Item = &SelfAttention> {
        self.layers.iter().flatten().filter_map(|block| match &block.body {
            AnyBody::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub(super) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut SelfAttention> {
        self.layers.iter_mut().flatten().filter_map(|block| match &mut block.body {
            AnyBody::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// A layer's projections in the order of the forward pass.
    pub fn linear_modules(&self, layer: usize) -> impl Iterator<Item = &LinearModule> {
        self.layers[layer].iter().flat_map(|block| block.body.linears()).flatten()
    }

    /// The full name of a module inside a layer.
    pub fn in_layer(&self, layer: usize, module: &str) -> String {
        format!("{}.{layer}.{module}", self.modules.layers)
    }

    /// Every tensor, from the embedding to the head, which is listed even when it is tied.
    pub fn tensors(&self) -> Vec<BaseTensor> {
        let Self { modules, hidden, .. } = self;
        let table = |module: &str, role| BaseTensor {
            module: module.to_owned(),
            role,
            layer: None,
            rows: self.vocabulary,
            cols: *hidden,
        };
        let norm = |module: String, layer, cols| {
            let bias = (self.norm == NormKind::Layer).then_some(Role::NormBias);
            let tensor =
                move |role| BaseTensor { module: module.clone(), role, layer, rows: 1, cols };
            [Role::NormWeight].into_iter().chain(bias).map(tensor)
        };
        let mut tensors = vec![table(modules.embedding, Role::Embedding)];
        for (index, blocks) in self.layers.iter().enumerate() {
            let layer = Some(index);
            // Checkpoints hold the trained values in this order.
            let outer =
                blocks.iter().flat_map(|block| [block.norm].into_iter().chain(block.post_norm));
            let inner = blocks.iter().flat_map(|block| block.body.norms());
            for (name, width) in outer.map(|name| (name, *hidden)).chain(inner) {
                tensors.extend(norm(self.in_layer(index, name), layer, width));
            }
            for &LinearModule { name, outputs, inputs, bias } in self.linear_modules(index) {
                let module = self.in_layer(index, name);
                let tensor = |role, rows, cols| BaseTensor {
                    module: module.clone(),
                    role,
                    layer,
                    rows,
                    cols,
                };
                tensors.push(tensor(Role::Linear, outputs, inputs));
                tensors.extend(bias.then(|| tensor(Role::Bias, 1, outputs)));
            }
        }
        tensors.extend(norm(modules.final_norm.to_owned(), None, *hidden));
        tensors.push(table(modules.head, Role::Head));
        tensors
    }

    /// The number of weights, a tied head counted once.
    pub fn parameters(&self) -> usize {
        let own = |tensor: &BaseTensor| !(self.tied && tensor.role == Role::Head);
        self.tensors().into_iter().filter(own).map(|tensor| tensor.rows * tensor.cols).sum()
    }
}
