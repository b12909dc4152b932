//! One projection of all of a layer's experts, held as a single tensor.
//!
//! This is how transformers holds them and how PEFT adapts them. Each expert's gate, up and down is
//! still quantised on its own, as it is in a checkpoint that has a tensor for each.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::{Architecture, BaseTensor, Lora, Role, picks, short_name};
use crate::args::Targets;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertStack {
    /// Inside a layer, such as `mlp.experts.gate_up_proj`.
    pub name: &'static str,
    pub experts: usize,
    /// Of one expert.
    pub outputs: usize,
    pub inputs: usize,
    /// What an expert's matrices are called where each is a tensor.
    pub projections: &'static [&'static str],
    /// Whether they once were modules, whose names PEFT therefore takes to mean this stack.
    pub were_modules: bool,
}

impl ExpertStack {
    pub fn is_gate_up(&self) -> bool {
        self.projections.len() > 1
    }

    pub fn matrix_rows(&self) -> usize {
        self.outputs / self.projections.len()
    }
}

/// What comes before the last dot.
pub fn parent_name(module: &str) -> &str {
    module.rsplit_once('.').map_or("", |(parent, _)| parent)
}

impl BaseTensor {
    pub fn stack(&self) -> Option<ExpertStack> {
        if let Role::Experts(stack) = self.role { Some(stack) } else { None }
    }

    /// A stack's matrices from top to bottom, or any other tensor itself.
    pub fn matrices(&self) -> impl Iterator<Item = Self> {
        self.matrices_in(0..self.rows)
    }

    /// Those of [`Self::matrices`] that make up these rows.
    fn matrices_in(&self, rows: Range<usize>) -> impl Iterator<Item = Self> {
        let of_stack = self.stack().into_iter().flat_map(move |stack| {
            let each = stack.matrix_rows();
            (rows.start / each..rows.end / each).map(move |index| self.matrix(stack, index))
        });
        of_stack.chain(self.stack().is_none().then(|| self.clone()))
    }

    /// The same, each with its part of the rows' `values`.
    pub fn matrices_with<'a>(
        &self,
        rows: Range<usize>,
        values: &'a mut [f32],
    ) -> impl Iterator<Item = (Self, &'a mut [f32])> {
        let each = self.stack().map_or(self.rows, |stack| stack.matrix_rows());
        self.matrices_in(rows).zip(values.chunks_mut(each * self.cols))
    }

    fn matrix(&self, stack: ExpertStack, index: usize) -> Self {
        let count = stack.projections.len();
        let parent = parent_name(&self.module);
        let module = format!("{parent}.{}.{}", index / count, stack.projections[index % count]);
        Self { module, role: Role::Linear, rows: stack.matrix_rows(), ..*self }
    }

    /// Whether a target names it. A stack is named as a parameter, by its parent or by a projection.
    pub(super) fn is_target(&self, name: &str) -> bool {
        let stack = match self.role {
            Role::Experts(stack) => stack,
            Role::Router => return name == "router" || picks(name, &self.module),
            role => return role == Role::Linear && picks(name, &self.module),
        };
        // Where PEFT converts no names, a bare `down_proj` means the dense MLP's alone.
        let is_own = stack.were_modules || !stack.projections.contains(&name);
        picks(name, parent_name(&self.module))
            || is_own && picks(name, &self.module)
            || stack.projections.iter().any(|projection| self.is_named_by(projection, name))
    }

    fn is_named_by(&self, projection: &str, name: &str) -> bool {
        self.stack().is_some_and(|stack| stack.were_modules)
            && short_name(name) == projection
            && picks(name, &format!("{}.{projection}", parent_name(&self.module)))
    }
}

impl Architecture {
    /// The layers' weights over those that one token meets, which is 1 without experts.
    pub fn sparsity(&self) -> f64 {
        let stacks = self.routed().flat_map(|routed| routed.stacks());
        let all: usize = stacks.map(|stack| stack.experts * stack.outputs * stack.inputs).sum();
        (self.dense_weights() + all) as f64 / self.active_weights() as f64
    }

    /// The layers' weights that one token meets.
    pub fn active_weights(&self) -> usize {
        self.dense_weights() + self.routed().map(|routed| routed.active_weights()).sum::<usize>()
    }

    fn dense_weights(&self) -> usize {
        let linears = (0..self.layers.len()).flat_map(|layer| self.linear_modules(layer));
        linears.map(|module| module.outputs * module.inputs).sum()
    }
}

impl Lora {
    /// Those of a stack's projections that the targets name.
    pub(super) fn named_projections(&self, tensor: &BaseTensor) -> Vec<&'static str> {
        let (Targets::Named(names), Some(stack)) = (&self.targets, tensor.stack()) else {
            return Vec::new();
        };
        let is_named = |it: &&str| names.iter().any(|name| tensor.is_named_by(it, name));
        stack.projections.iter().copied().filter(is_named).collect()
    }

    /// The rank and alpha of a tensor's adapter. PEFT makes adapters on gate and on up into one
    /// adapter with twice of both.
    pub fn size_on(&self, tensor: &BaseTensor) -> (usize, f64) {
        let stated = tensor.stack().and_then(|stack| self.stack_sizes.get(stack.name));
        let fused = self.named_projections(tensor).len().max(1);
        stated.copied().unwrap_or((fused * self.rank, fused as f64 * self.alpha))
    }

    /// Of the experts and routers, those that it adapts. PEFT adapts them as bare parameters, which
    /// take neither dropout nor DoRA.
    pub fn adapted_parameters(&self, architecture: &Architecture) -> Vec<BaseTensor> {
        let mut tensors = architecture.tensors();
        tensors.retain(|tensor| tensor.role != Role::Linear && self.adapts(tensor));
        tensors
    }

    /// Refuses what PEFT could not load.
    pub(super) fn check_experts(&self, architecture: &Architecture) -> Result<()> {
        for tensor in self.adapted_parameters(architecture) {
            let module = architecture.inside_layer(&tensor);
            ensure!(
                !self.dora,
                "DoRA cannot adapt {module}, because PEFT has no DoRA for experts or routers; \
                 leave them out of lora_target, or set use_dora to false"
            );
            ensure!(
                !self.saves(&tensor),
                "{module} is both in lora_target and in modules_to_save; choose one"
            );
            let rank = self.size_on(&tensor).0;
            ensure!((1..=1 << 15).contains(&rank), "the rank on {module} is {rank}");
            let all = tensor.stack().map_or(&[][..], |stack| stack.projections);
            if let ([one], [gate, up]) = (&self.named_projections(&tensor)[..], all) {
                bail!(
                    "lora_target has {one} alone, but the experts' {gate} and {up} are one matrix \
                     and share an adapter; name both, or name a dense module with its parent, \
                     as in mlp.{one}"
                );
            }
        }
        Ok(())
    }

    /// Tells the plan what is adapted in a model with experts.
    pub fn describe_targets(&self, architecture: &Architecture) -> Option<String> {
        architecture.routed().next()?;
        let tensors = architecture.tensors();
        let adapted = || tensors.iter().filter(|tensor| self.adapts(tensor));
        let experts = adapted().any(|tensor| tensor.stack().is_some());
        let mut routers = tensors.iter().filter(|tensor| tensor.role == Role::Router);
        let router = routers.any(|tensor| self.adapts(tensor) || self.saves(tensor));
        let describe = |tensor| match (architecture.inside_layer(tensor), tensor.stack()) {
            (name, Some(_)) => format!("{name} (rank {} for each expert)", self.size_on(tensor).0),
            (name, None) => name.to_owned(),
        };
        let mut text = adapted().map(describe).unique().join(", ");
        match (experts, router) {
            (false, false) => text += "\nThe experts and the router are frozen.",
            (false, true) => text += "\nThe experts are frozen.",
            (true, false) => text += "\nThe router is frozen.",
            (true, true) => {}
        }
        if !(experts && router) {
            text += " lora_target can name experts and router.";
        }
        if self.dropout > 0.0 && !self.adapted_parameters(architecture).is_empty() {
            text += "\nAdapters on experts and routers have no dropout, as in PEFT.";
        }
        Some(text)
    }
}
