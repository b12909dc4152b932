//! Chooses the fastest way to run a job within a memory budget.
//!
//! A forecast is the real allocation code run on a device that only counts.

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use bytesize::ByteSize;

use super::engine::TrainingEngine;
use super::hardware::Hardware;
use super::shape::{MemoryPlan, RunShape};
use crate::args::{self, OptimizerState, Recompute};
use crate::backend::{DType, Matrix, Purpose};
use crate::model::Storage;

/// A recomputed layer repeats its forward pass, all but its last product.
const RECOMPUTE_COST: f64 = 0.38;
/// Small beside a step, but enough that paging is chosen only when it saves something.
const PAGING_COST: f64 = 0.03;

#[derive(Clone, Debug, PartialEq)]
pub struct Forecast {
    pub plan: MemoryPlan,
    /// Bytes on the device, by purpose.
    pub parts: Vec<(&'static str, u64)>,
    /// Pinned host memory for a paged optimizer.
    pub paged_bytes: u64,
    pub trainable_weights: usize,
    budget: Option<u64>,
    layers: usize,
}

impl Forecast {
    pub fn total(&self) -> u64 {
        self.parts.iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn fits(&self) -> bool {
        self.budget.is_none_or(|budget| self.total() <= budget)
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |(name, bytes): &(&str, u64)| format!("\n  {name:<16}{:>10}", ByteSize(*bytes));
        let parts: Vec<String> = self.parts.iter().map(part).collect();
        let budget = self.budget.map(|budget| format!(" of {}", ByteSize(budget)));
        write!(f, "{}{}:{}", ByteSize(self.total()), budget.unwrap_or_default(), parts.concat())?;
        let MemoryPlan { micro_batch_tokens, recomputed_layers, expanded_layers, .. } = self.plan;
        write!(f, "\npasses of up to {micro_batch_tokens} tokens, ")?;
        write!(f, "{recomputed_layers} of {} layers recomputed", self.layers)?;
        if self.plan.keeps_outputs {
            write!(f, ", norm and activation outputs kept")?;
        }
        if expanded_layers > 0 {
            write!(f, ", {expanded_layers} layers' weights kept expanded")?;
        }
        if self.plan.paged {
            let bytes = ByteSize(self.paged_bytes);
            write!(f, ", optimizer state paged from {bytes} of host memory")?;
        }
        Ok(())
    }
}

pub struct Planner<'a> {
    pub job: &'a RunShape,
    pub hardware: &'a Hardware,
    pub settings: &'a args::MemoryArgs,
    /// `None` is no limit.
    pub budget: Option<u64>,
}

impl<'a> Planner<'a> {
    /// Within `max_memory`, and within what the hardware has.
    pub fn new(job: &'a RunShape, hardware: &'a Hardware, settings: &'a args::MemoryArgs) -> Self {
        let budget = settings.max_bytes.into_iter().chain(hardware.available()).min();
        Self { job, hardware, settings, budget }
    }

    /// Whether an earlier plan still fits, and agrees with what the arguments now demand.
    pub fn allows(&self, plan: MemoryPlan) -> Result<bool> {
        let stated_tokens = self.settings.micro_batch_tokens.is_some();
        Ok(self.paging_choices().contains(&plan.paged)
            && self.recompute_choices().contains(&plan.recomputed_layers)
            && (!stated_tokens || self.token_choices() == [plan.micro_batch_tokens])
            && self.forecast(plan)?.fits())
    }

    /// The fastest plan that fits, or an error that says what would.
    pub fn plan(&self) -> Result<Forecast> {
        let recomputed = self.recompute_choices();
        let mut best: Option<Forecast> = None;
        let mut leanest = None;
        for &paged in self.paging_choices() {
            for micro_batch_tokens in self.token_choices() {
                let with = |recomputed_layers| MemoryPlan {
                    micro_batch_tokens,
                    recomputed_layers,
                    paged,
                    ..MemoryPlan::default()
                };
                let beats =
                    |plan| best.as_ref().is_none_or(|best| self.cost(plan) < self.cost(best.plan));
                if !beats(with(*recomputed.start())) {
                    continue;
                }
                let mut found = self.forecast(with(*recomputed.start()))?;
                if !found.fits() {
                    let lean = self.forecast(with(*recomputed.end()))?;
                    if !lean.fits() {
                        leanest = Some(lean);
                        continue;
                    }
                    found = self.fewest_recomputed(found.plan.recomputed_layers, lean)?;
                }
                if beats(found.plan) {
                    best = Some(found);
                }
            }
        }
        match (best, leanest) {
            (Some(best), _) => self.with_spare_memory(best),
            (None, Some(leanest)) => bail!("{}", self.refusal(&leanest)?),
            (None, None) => unreachable!("there is always a choice to try"),
        }
    }

    /// Bisects, because layers differ in what they save. `best` fits.
    fn fewest_recomputed(&self, mut too_few: usize, mut best: Forecast) -> Result<Forecast> {
        while too_few + 1 < best.plan.recomputed_layers {
            let recomputed_layers = too_few.midpoint(best.plan.recomputed_layers);
            let found = self.forecast(MemoryPlan { recomputed_layers, ..best.plan })?;
            if found.fits() {
                best = found;
            } else {
                too_few = recomputed_layers;
            }
        }
        Ok(best)
    }

    /// Spends what is left of the budget on speed: on keeping outputs, then on expanded weights.
    /// Neither changes a bit of the result. The host's memory is shared with other programs, so
    /// there this needs `max_memory`.
    fn with_spare_memory(&self, mut best: Forecast) -> Result<Forecast> {
        if self.budget.is_none()
            || self.hardware.uses_host_memory() && self.settings.max_bytes.is_none()
        {
            return Ok(best);
        }
        let keeping = self.forecast(MemoryPlan { keeps_outputs: true, ..best.plan })?;
        if keeping.fits() {
            best = keeping;
        }
        let mut too_many = self.job.architecture.layers.len() + 1;
        while best.plan.expanded_layers + 1 < too_many {
            let expanded_layers = best.plan.expanded_layers.midpoint(too_many);
            let found = self.forecast(MemoryPlan { expanded_layers, ..best.plan })?;
            // A plan that takes no more memory has found nothing to expand.
            if found.fits() && found.total() > best.total() {
                best = found;
            } else {
                too_many = expanded_layers;
            }
        }
        Ok(best)
    }

    /// An fp16 run may have to go on in bf16, so it reserves memory for that.
    pub fn forecast(&self, plan: MemoryPlan) -> Result<Forecast> {
        let mut device = self.hardware.dry();
        let engine = TrainingEngine::allocate(&mut device, self.job, plan)?;
        let footprint = |buffer: &Matrix| self.hardware.footprint(buffer.cols);
        let of = |purpose| device.buffers(purpose).iter().map(footprint).sum();
        let staging = engine.model.staging_bytes().map(|bytes| self.hardware.footprint(bytes));
        let working = self.hardware.scratch_bytes(&engine.extents) + staging.iter().sum::<u64>();
        let mut parts = vec![
            ("frozen weights", of(Purpose::Weights)),
            ("expanded copies", of(Purpose::Expanded)),
            ("trained weights", of(Purpose::Trainable)),
            ("gradients", of(Purpose::Gradients)),
            ("optimizer", of(Purpose::Optimizer)),
            ("activations", of(Purpose::Activations)),
            ("working memory", working),
            self.hardware.overhead(),
        ];
        let total: u64 = parts.iter().map(|(_, bytes)| bytes).sum();
        if self.job.spec.compute == DType::F16 {
            let in_bf16 = Planner { job: &self.job.in_bf16(), ..*self }.forecast(plan)?;
            parts.push(("bf16 reserve", in_bf16.total().saturating_sub(total)));
        }
        parts.retain(|&(_, bytes)| bytes > 0);
        Ok(Forecast {
            plan,
            parts,
            paged_bytes: of(Purpose::PagedOptimizer),
            trainable_weights: engine.model.trainable.count(),
            budget: self.budget,
            layers: self.job.architecture.layers.len(),
        })
    }

    /// Time per token, relative to the ideal.
    fn cost(&self, plan: MemoryPlan) -> f64 {
        let recomputed = plan.recomputed_layers as f64 / self.job.architecture.layers.len() as f64;
        let pass_cost = self.hardware.pass_cost_in_tokens() * self.job.architecture.sparsity();
        (1.0 + pass_cost / plan.micro_batch_tokens as f64)
            * (1.0 + RECOMPUTE_COST * recomputed)
            * (1.0 + if plan.paged { PAGING_COST } else { 0.0 })
    }

    fn recompute_choices(&self) -> RangeInclusive<usize> {
        let layers = self.job.architecture.layers.len();
        match self.settings.recompute {
            Recompute::AsNeeded => 0..=layers,
            Recompute::Never => 0..=0,
            Recompute::Always => layers..=layers,
        }
    }

    fn paging_choices(&self) -> &'static [bool] {
        match self.settings.optimizer_state {
            // There is no other memory to page to.
            _ if self.hardware.uses_host_memory() || !self.job.spec.gradients => &[false],
            OptimizerState::Auto => &[false, true],
            OptimizerState::Resident => &[false],
            OptimizerState::Paged => &[true],
        }
    }

    /// From the most that is useful down to the longest example.
    fn token_choices(&self) -> Vec<usize> {
        let RunShape { longest_example, step_tokens, .. } = *self.job;
        if let Some(stated) = self.settings.micro_batch_tokens {
            return vec![stated.min(step_tokens.max(longest_example))];
        }
        let useful = self.hardware.useful_pass_tokens(self.job.architecture.sparsity());
        let most = step_tokens.min(useful).max(longest_example);
        // Space for part of an example is of no use when all have one length.
        let smaller = |&tokens: &usize| {
            (tokens > longest_example)
                .then(|| (tokens * 2 / 3 / longest_example).max(1) * longest_example)
        };
        std::iter::successors(Some(most), smaller).collect()
    }

    fn refusal(&self, leanest: &Forecast) -> Result<String> {
        let mut remedies = vec![format!("{} of memory", ByteSize(leanest.total()))];
        let free = MemoryPlan {
            micro_batch_tokens: self.job.longest_example,
            recomputed_layers: self.job.architecture.layers.len(),
            paged: !self.hardware.uses_host_memory() && self.job.spec.gradients,
            ..MemoryPlan::default()
        };
        if self.forecast(free)?.fits() {
            let keys = "gradient_checkpointing, micro_batch_tokens and optimizer_state";
            remedies.push(format!("leaving out {keys}"));
        } else if let Some(length) = self.longest_that_fits(free)? {
            remedies.push(format!("max_seq_length {length}"));
        }
        if self.job.spec.storage == Storage::Dense {
            remedies.push("perhaps train_mode qlora, which keeps the weights in 4 bits".into());
        } else if remedies.len() == 1 {
            remedies.push("a smaller model or lora_rank".into());
        }
        let stage_3 =
            " ZeRO stage 3 would divide the weights among the ranks; here each holds them all.";
        let stage_3 = if self.settings.zero_stage == 3 { stage_3 } else { "" };
        Ok(format!(
            "the run does not fit in the memory of {}.{stage_3} At its leanest it needs {leanest}.\n\
             What would fit: {}",
            self.hardware.name(),
            remedies.join("; or ")
        ))
    }

    /// The longest sequence, among the powers of two, at which `plan` would fit.
    fn longest_that_fits(&self, plan: MemoryPlan) -> Result<Option<usize>> {
        let sides = self.job.longest_example.div_ceil(self.job.longest_sequence);
        for length in (5..usize::BITS).rev().map(|power| 1 << power) {
            if length < self.job.longest_sequence {
                let longest_example = sides * length;
                let job =
                    RunShape { longest_sequence: length, longest_example, ..self.job.clone() };
                let plan = MemoryPlan { micro_batch_tokens: longest_example, ..plan };
                if (Planner { job: &job, ..*self }).forecast(plan)?.fits() {
                    return Ok(Some(length));
                }
            }
        }
        Ok(None)
    }
}
