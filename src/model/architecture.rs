//! What a family's `config.json` says about the decoder, in one vocabulary for all families.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::decoder::{AnyBody, Block, RoutedExperts, SelfAttention};
use super::{Config, ExpertStack, families, read_json, short_name};
use crate::backend::op::{DeltaLayout, NormKind};
use crate::backend::runs;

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
    /// Multiplies each token's embedding.
    pub embedding_scale: f32,
    /// `pad_token_id`, whose row of an embedding gets no gradient from being looked up.
    pub padding_token: Option<usize>,
    /// Makes each logit `cap · tanh(logit / cap)`.
    pub logit_soft_cap: Option<f32>,
    /// Whether the head is the embedding matrix.
    pub tied: bool,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub modules: Modules,
    /// Modules below `modules.layers` that a checkpoint may hold although the model does not use them.
    pub unused: Vec<String>,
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

/// A small tensor of a body that is no projection or norm. It is always held in float32.
#[derive(Clone, Debug, PartialEq)]
pub struct ParameterTensor {
    /// Its whole name inside a layer, such as `linear_attn.A_log` or `mlp.gate.weight`.
    pub name: &'static str,
    /// As stored: `[cols]`, `[rows, cols]` or `[rows, 1, cols]`.
    pub shape: Vec<usize>,
    /// A buffer is never trained.
    pub is_buffer: bool,
}

impl ParameterTensor {
    pub(super) fn new(name: &'static str, shape: &[usize]) -> Self {
        Self { name, shape: shape.to_vec(), is_buffer: false }
    }
}

/// A name as the text model's own class has it, from either form that it takes in a wrapper.
pub fn without_wrapper(name: &str) -> String {
    name.replacen("language_model.", "", 1)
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
        let dotted = |name: &str| format!(".{}.", without_wrapper(name));
        self.skipped.iter().any(|part| dotted(module).contains(&dotted(part)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    Head,
    /// An embedding that belongs to a body.
    Lookup,
    /// The matrix of a projection inside a layer.
    Linear,
    /// The matrix that chooses experts. It is never quantised, and adapted only by name.
    Router,
    Experts(ExpertStack),
    Bias,
    NormWeight,
    NormBias,
    /// A [`ParameterTensor`], with the last part of its name and the length of its shape.
    Parameter {
        name: &'static str,
        axes: usize,
        is_buffer: bool,
    },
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
        if self.stack().is_some() {
            return self.module.clone();
        }
        format!("{}.{}", self.module, self.attribute())
    }

    /// The last part of its name.
    pub fn attribute(&self) -> &'static str {
        match self.role {
            Role::Bias | Role::NormBias => "bias",
            Role::Parameter { name, .. } => name,
            _ => "weight",
        }
    }

    /// Whether the operations take it in float32 rather than in the compute type.
    pub fn is_float32(&self) -> bool {
        matches!(self.role, Role::Bias | Role::NormWeight | Role::NormBias | Role::Parameter { .. })
    }

    /// Whether it lies loose in a module that holds other modules too, so that no module's name
    /// stands for it alone.
    pub fn is_loose(&self) -> bool {
        matches!(self.role, Role::Parameter { name, .. } if name != "weight")
    }

    /// Whether it has a row for each token.
    pub fn is_table(&self) -> bool {
        matches!(self.role, Role::Embedding | Role::Head)
    }

    /// Its rows in pieces that are small enough to hold: an embedding or head can take gigabytes.
    /// A stack comes an expert at a time, and any other tensor is one piece.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        const PIECE: usize = 1 << 22;
        let step = if self.is_table() || self.role == Role::Lookup {
            PIECE.div_ceil(self.cols)
        } else {
            self.stack().map_or(self.rows, |stack| stack.outputs)
        };
        runs(self.rows, step)
    }

    /// Room for some of its rows. One buffer serves many pieces, since new memory takes longer to
    /// get than to fill.
    pub fn room_for<'a>(&self, rows: &Range<usize>, buffer: &'a mut Vec<f32>) -> &'a mut [f32] {
        let length = rows.len() * self.cols;
        if buffer.len() < length {
            *buffer = vec![0.0; length];
        }
        &mut buffer[..length]
    }

    /// Its shape in a checkpoint.
    pub fn shape(&self) -> Vec<usize> {
        match self.role {
            Role::Bias | Role::NormWeight | Role::NormBias | Role::Parameter { axes: 1, .. } => {
                vec![self.cols]
            }
            Role::Parameter { axes: 3, .. } => vec![self.rows, 1, self.cols],
            Role::Experts(stack) => vec![stack.experts, stack.outputs, stack.inputs],
            _ => vec![self.rows, self.cols],
        }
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
            embedding_scale: 1.0,
            padding_token: None,
            logit_soft_cap: None,
            tied: false,
            context: 2048,
            modules,
            unused: Vec::new(),
            prequantized: None,
        }
    }

    /// Reads a `config.json`, or the one in a folder.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(path, &Map::new())
    }

    /// The same, with `overrides` in place of the text model's entries.
    pub fn read_with(path: &Path, overrides: &Map<String, Value>) -> Result<Self> {
        let file = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
        let mut entries: Map<String, Value> = read_json(&file)?;
        match entries.get_mut("text_config").and_then(Value::as_object_mut) {
            Some(text_model) => text_model.extend(overrides.clone()),
            None => entries.extend(overrides.clone()),
        }
        let config = Config::new(entries);
        let checked = families::describe(&config).and_then(|architecture| {
            architecture.attentions().try_for_each(SelfAttention::check)?;
            config.refuse_unread_features().map(|()| architecture)
        });
        checked.with_context(|| file.display().to_string())
    }

    /// Whether it is the text model of an image-and-text model.
    pub fn is_wrapped(&self) -> bool {
        without_wrapper(self.modules.layers) != self.modules.layers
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

    /// That of the layers with linear attention, if there are any.
    pub fn delta_layout(&self) -> Option<DeltaLayout> {
        self.layers.iter().flatten().find_map(|block| match &block.body {
            AnyBody::Delta(body) => Some(body.layout),
            _ => None,
        })
    }

    pub fn routed(&self) -> impl Iterator<Item = &RoutedExperts> {
        self.layers.iter().flatten().filter_map(|block| block.body.routed())
    }

    /// A layer's projections in the order of the forward pass.
    pub fn linear_modules(&self, layer: usize) -> impl Iterator<Item = &LinearModule> {
        self.layers[layer].iter().flat_map(|block| block.body.linears()).flatten()
    }

    /// The full name of a layer's module. One whose name starts with a dot lies beside the layers.
    pub fn in_layer(&self, layer: usize, module: &str) -> String {
        let layers = self.modules.layers;
        match layers.rsplit_once('.').filter(|_| module.starts_with('.')) {
            Some((parent, _)) => format!("{parent}{module}"),
            None => format!("{layers}.{layer}.{module}"),
        }
    }

    pub(super) fn parameter_tensor(&self, layer: usize, tensor: &ParameterTensor) -> BaseTensor {
        let ParameterTensor { name: path, ref shape, is_buffer } = *tensor;
        let name = short_name(path);
        let mut module = self.in_layer(layer, path);
        module.truncate(module.len() - name.len() - 1);
        let cols = shape[shape.len() - 1];
        let role = Role::Parameter { name, axes: shape.len(), is_buffer };
        let rows = shape.iter().product::<usize>() / cols;
        BaseTensor { module, role, layer: Some(layer), rows, cols }
    }

    /// The name of a tensor's module without that of its layer.
    pub fn inside_layer<'t>(&self, tensor: &'t BaseTensor) -> &'t str {
        let layer = tensor.layer.map_or(String::new(), |layer| self.in_layer(layer, ""));
        tensor.module.strip_prefix(&layer).unwrap_or_default()
    }

    /// The embedding and the head.
    pub fn tables(&self) -> [BaseTensor; 2] {
        let tables = [(self.modules.embedding, Role::Embedding), (self.modules.head, Role::Head)];
        tables.map(|(module, role)| self.outer_tensor(module, role, self.vocabulary))
    }

    fn outer_tensor(&self, module: &str, role: Role, rows: usize) -> BaseTensor {
        BaseTensor { module: module.to_owned(), role, layer: None, rows, cols: self.hidden }
    }

    /// Every tensor, from the embedding to the head, which is listed even when it is tied.
    pub fn tensors(&self) -> Vec<BaseTensor> {
        let [embedding, head] = self.tables();
        let layers = (0..self.layers.len()).flat_map(|index| self.layer_tensors(index));
        let norm =
            self.norm_roles().map(|role| self.outer_tensor(self.modules.final_norm, role, 1));
        [embedding].into_iter().chain(layers).chain(norm).chain([head]).collect()
    }

    fn norm_roles(&self) -> impl Iterator<Item = Role> {
        [Role::NormWeight]
            .into_iter()
            .chain((self.norm == NormKind::Layer).then_some(Role::NormBias))
    }

    /// Checkpoints hold the trained values in this order.
    fn layer_tensors(&self, index: usize) -> Vec<BaseTensor> {
        let blocks = &self.layers[index];
        let tensor = |name, role, rows, cols| BaseTensor {
            module: self.in_layer(index, name),
            role,
            layer: Some(index),
            rows,
            cols,
        };
        let mut tensors = Vec::new();
        let outer = blocks.iter().flat_map(|block| block.norm.into_iter().chain(block.post_norm));
        let inner = blocks.iter().flat_map(|block| block.body.norms());
        for (name, width) in outer.map(|name| (name, self.hidden)).chain(inner) {
            tensors.extend(self.norm_roles().map(|role| tensor(name, role, 1, width)));
        }
        let routed = || blocks.iter().filter_map(|block| block.body.routed());
        for &LinearModule { name, outputs, inputs, bias } in self.linear_modules(index) {
            let routes = routed().any(|routed| routed.router.name == name);
            let role = if routes { Role::Router } else { Role::Linear };
            tensors.push(tensor(name, role, outputs, inputs));
            tensors.extend(bias.then(|| tensor(name, Role::Bias, 1, outputs)));
        }
        let tables = blocks.iter().flat_map(|block| block.body.tables());
        tensors.extend(tables.map(|(name, rows, cols)| tensor(name, Role::Lookup, rows, cols)));
        let parameters = blocks.iter().flat_map(Block::parameters);
        tensors.extend(parameters.map(|tensor| self.parameter_tensor(index, &tensor)));
        for stack in routed().flat_map(RoutedExperts::stacks) {
            let rows = stack.experts * stack.outputs;
            tensors.push(tensor(stack.name, Role::Experts(stack), rows, stack.inputs));
        }
        tensors
    }

    /// The number of weights, a tied head counted once.
    pub fn parameters(&self) -> usize {
        let own = |tensor: &BaseTensor| !(self.tied && tensor.role == Role::Head);
        self.tensors().into_iter().filter(own).map(|tensor| tensor.rows * tensor.cols).sum()
    }
}
