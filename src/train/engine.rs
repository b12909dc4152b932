//! A model with all the memory to train it: turns packed examples into losses and gradients.

mod int8;
mod policy;

use std::time::Instant;

use anyhow::{Context, Result};

use super::batch::{MicroBatch, Sample, StepBatch};
use super::checksum::hash_views;
use super::optimizer::{Moments, Update};
use super::shape::{MemoryPlan, RunShape};
use super::shards::Shards;
use crate::args;
use crate::backend::{DType, Device, Extents, Matrix, Op, Purpose};
use crate::dist::{ProcessGroup, World};
use crate::generation::Generator;
use crate::model::decoder::{self, Capacity, Decoder, FlopCounter, LossWeights, Passes};
use crate::model::{MatmulPrecision, Model, Trained};
use crate::objective::{Completion, Objective, Score, StepScale, Summary};
pub use int8::Comparison;
pub use policy::PolicyWeights;

/// The most rows of losses that wait on the device; a step with more reads them in several trips.
const MOST_WAITING_ROWS: usize = 1 << 20;

pub struct TrainingEngine {
    pub model: Model,
    /// `None` when the job only scores.
    pub moments: Option<Moments>,
    pub extents: Extents,
    pub generator: Option<Generator>,
    /// The trained weights as the run began, under GRPO with a KL term.
    reference: Option<Matrix>,
    decoder: Decoder,
    job: RunShape,
    memory: MemoryPlan,
    flops: FlopCounter,
    /// Row 0 takes the gradients' sum of squares and the rest the losses, so one read brings both.
    results: Matrix,
}

/// Passes that the device has been given and may still be running.
#[must_use]
pub struct PendingPass<'a> {
    scores: Vec<Score>,
    /// Under GRPO, each example's completion, and what this rank has found for its tokens.
    completions: &'a [Completion],
    log_probabilities: Vec<Vec<f32>>,
    /// The micro-batches whose losses wait in `results`, and the rows that are taken there.
    waiting: Vec<&'a MicroBatch>,
    rows: usize,
    /// Of this rank's own gradients.
    sum_of_squares: f32,
    /// The routers' auxiliary loss, of the whole step.
    balance_loss: f64,
    flops: f64,
    loss_scale: f64,
    started: Instant,
}

/// Describes the gradients that are on the device, summed over all ranks.
pub struct StepGradients {
    pub summary: Summary,
    /// See [`Objective::for_guard`].
    pub guard_loss: f64,
    /// Before clipping, with the loss scale taken out.
    pub norm: f64,
    pub loss_scale: f64,
    /// The useful arithmetic of all ranks.
    pub flops: f64,
    pub seconds: f64,
    /// The bits of this rank's loss and squared norm, and its gradients' hash, all from before the
    /// sum. They tell whose replay differs.
    pub local: ([u64; 2], Option<u64>),
}

impl StepGradients {
    pub fn is_finite(&self) -> bool {
        self.summary.loss.is_finite() && self.norm.is_finite()
    }
}

impl TrainingEngine {
    /// Takes all the memory that the job will ever need. The model is still to be loaded.
    pub fn allocate(device: &mut Device, job: &RunShape, memory: MemoryPlan) -> Result<Self> {
        Self::allocate_around(device, job, memory, None, None, None)
    }

    /// Frees all but the gradients, the moments and the reference, which keep their contents wherever
    /// `memory` puts them, and takes the rest again for another compute type. The model is still to be
    /// loaded.
    pub fn reallocate(
        &mut self,
        device: &mut Device,
        job: &RunShape,
        memory: MemoryPlan,
    ) -> Result<()> {
        let moments = self.moments;
        let gradients = self.model.trainable.gradients;
        let kept = moments.iter().flat_map(|it| [it.first, it.second]).chain(gradients);
        let kept: Vec<_> = kept.chain(self.reference).map(|vector| vector.buffer).collect();
        let all = device.memory().into_keys().flat_map(|purpose| device.buffers(purpose));
        let others: Vec<_> = all.filter(|it| !kept.contains(&it.buffer)).collect();
        others.into_iter().try_for_each(|buffer| device.free(buffer))?;
        let purpose =
            if memory.trained_on_host { Purpose::HostTrainable } else { Purpose::Gradients };
        let gradients = gradients.map(|vector| device.relocate(vector, purpose)).transpose()?;
        let moments = moments.map(|it| it.relocate(device, memory.paged)).transpose()?;
        let reference = self.reference.map(|it| device.relocate(it, reference_purpose(memory)));
        *self =
            Self::allocate_around(device, job, memory, gradients, moments, reference.transpose()?)?;
        Ok(())
    }

    fn allocate_around(
        device: &mut Device,
        job: &RunShape,
        memory: MemoryPlan,
        gradients: Option<Matrix>,
        moments: Option<Moments>,
        reference: Option<Matrix>,
    ) -> Result<Self> {
        let mut model = Model::allocate_around(
            device,
            job.architecture.clone(),
            &job.spec,
            memory.offload(),
            gradients,
        )?;
        let expanded_layers = if memory.streamed_layers == 0 { memory.expanded_layers } else { 0 };
        model.keep_expanded(device, expanded_layers)?;
        let training = job.spec.gradients;
        // An adapter's moments are too small to be worth a second collective in each step.
        let sharded = job.spec.trained == Trained::Everything;
        let shards = Shards::new(model.trainable.values.cols, job.world, sharded);
        let moments = (moments.map(Ok))
            .or_else(|| training.then(|| Moments::allocate(device, shards, memory.paged)));
        let has_reference = training && job.objective.policy().is_some_and(|it| it.has_reference());
        let length = model.trainable.values.cols;
        let reference = reference.map(Ok).or_else(|| {
            has_reference.then(|| device.allocate(reference_purpose(memory), 1, length, DType::F32))
        });
        let MemoryPlan { recomputed_layers: recomputed, keeps_outputs, tile_tokens, .. } = memory;
        let passes =
            if training { Passes::Training { recomputed, keeps_outputs } } else { Passes::Scoring };
        let tokens = memory.micro_batch_tokens.max(job.longest_example);
        let capacity =
            Capacity { tokens, longest_sequence: job.longest_sequence, tile_tokens, passes };
        let decoder =
            Decoder::allocate_offloading(device, &model, capacity, memory.offloaded_inputs)?;
        let waiting_rows = job.step_tokens.min(MOST_WAITING_ROWS).max(tokens);
        let results = device.allocate(Purpose::Activations, 1 + waiting_rows, 2, DType::F32)?;
        device.run(Op::Zero(results))?;
        let generator = job.generation.map(|limits| Generator::allocate(device, &model, limits));
        let generator = generator.transpose()?;
        let extents = match &generator {
            Some(generator) => generator.extents(&model, Some(capacity)),
            None => decoder::extents(&model, capacity),
        };
        device.reserve(&extents)?;
        Ok(Self {
            moments: moments.transpose()?,
            extents,
            generator,
            reference: reference.transpose()?,
            decoder,
            job: job.clone(),
            memory,
            flops: FlopCounter::new(&model),
            results,
            model,
        })
    }

    /// Without a key, there is no dropout.
    pub fn pack(
        &self,
        samples: &[Sample<'_>],
        dropout_key: Option<u64>,
        precision: MatmulPrecision,
    ) -> StepBatch {
        self.pack_for(self.job.world, samples, dropout_key, precision)
    }

    fn pack_for(
        &self,
        world: World,
        samples: &[Sample<'_>],
        dropout_key: Option<u64>,
        precision: MatmulPrecision,
    ) -> StepBatch {
        let most_tokens = self.memory.micro_batch_tokens;
        StepBatch::pack(
            &self.job.architecture,
            world,
            most_tokens,
            samples,
            dropout_key,
            precision,
            self.job.batch_options(),
        )
    }

    /// The forward pass alone.
    pub fn score(
        &mut self,
        device: &mut Device,
        group: &ProcessGroup,
        samples: &[Sample<'_>],
        precision: MatmulPrecision,
    ) -> Result<Vec<Score>> {
        let batch = self.pack_for(group.world, samples, None, precision);
        let mut scores = self.score_own(device, &batch)?.scores;
        all_reduce_scores(group, &mut scores, 0.0)?;
        Ok(scores)
    }

    /// That of this rank's share.
    fn score_own<'a>(
        &mut self,
        device: &mut Device,
        batch: &'a StepBatch,
    ) -> Result<PendingPass<'a>> {
        let mut pending = PendingPass::new(batch, 1.0);
        for micro in &batch.micro_batches {
            let losses = self.forward(device, &mut pending, micro)?;
            self.decoder.score(device, &self.model, losses)?;
        }
        self.collect(device, &mut pending)?;
        Ok(pending)
    }

    /// Starts to compute the gradients of `loss_scale` times the loss of `batch`.
    pub fn forward_backward<'a>(
        &mut self,
        device: &mut Device,
        group: &ProcessGroup,
        batch: &'a StepBatch,
        loss_scale: f64,
    ) -> Result<PendingPass<'a>> {
        let gradients = self.gradients()?;
        device.run(Op::Zero(gradients))?;
        let objective = self.job.objective.clone();
        let pending = self.add_gradients(device, group, batch, &*objective, loss_scale)?;
        self.model.trainable.finish_gradients(device)?;
        device.run(Op::SumSquares { x: gradients, sum: self.results.reshape(1, 1) })?;
        Ok(pending)
    }

    fn add_gradients<'a>(
        &mut self,
        device: &mut Device,
        group: &ProcessGroup,
        batch: &'a StepBatch,
        objective: &dyn Objective,
        loss_scale: f64,
    ) -> Result<PendingPass<'a>> {
        let mut pending = PendingPass::new(batch, loss_scale);
        pending.balance_loss = self.balance_experts(device, group, batch, loss_scale)?;
        let scale = StepScale::new(loss_scale, &batch.blank_scores);
        let policy = objective.policy();
        let needs_scores = policy
            .is_none_or(|policy| batch.completions.iter().any(|it| policy.slopes_need_scores(it)));
        for micro in &batch.micro_batches {
            let losses = self.forward(device, &mut pending, micro)?;
            let mut z = 0.0;
            if objective.is_cross_entropy() {
                z = self.z_loss_weight() * scale.per_scored_row as f32;
            } else if needs_scores {
                // The weights depend on the scores, so those have to come back first.
                self.decoder.score(device, &self.model, losses)?;
                self.collect(device, &mut pending)?;
            }
            let rows = match policy {
                Some(policy) => pending.policy_weights(policy, micro),
                None => pending.sequence_weights(objective, scale, micro),
            };
            self.decoder.backward(device, &self.model, LossWeights { rows: &rows, z }, losses)?;
            pending.flops += self.flops.count(&micro.batch);
        }
        Ok(pending)
    }

    pub fn balances_experts(&self) -> bool {
        self.decoder.balances_experts()
    }

    /// The routers' auxiliary loss, if the model has one. Its gradient depends on how the whole step
    /// is routed, so a forward pass counts that first.
    fn balance_experts(
        &mut self,
        device: &mut Device,
        group: &ProcessGroup,
        batch: &StepBatch,
        loss_scale: f64,
    ) -> Result<f64> {
        if !self.decoder.balances_experts() {
            return Ok(0.0);
        }
        let dropout_rate = self.dropout_rate();
        let batches = batch.micro_batches.iter().map(|micro| &micro.batch);
        let load = self.decoder.count_load(device, &self.model, batches, dropout_rate)?;
        self.decoder.set_load(device, &group.all_reduce(load)?, loss_scale)
    }

    /// With label smoothing, transformers computes the loss outside the model, without its z-loss.
    fn z_loss_weight(&self) -> f32 {
        let is_smoothed = self.job.objective.label_smoothing() > 0.0;
        if is_smoothed { 0.0 } else { self.model.architecture.z_loss_weight }
    }

    fn dropout_rate(&self) -> f32 {
        let lora = self.model.spec.lora().filter(|_| self.job.objective.is_cross_entropy());
        lora.map_or(0.0, |lora| lora.dropout as f32)
    }

    /// Waits for the device and for the other ranks, and sums the gradients of all. If `hashes`, this
    /// rank's own are hashed first.
    pub fn reduce(
        &self,
        device: &mut Device,
        group: &ProcessGroup,
        mut pending: PendingPass<'_>,
        hashes: bool,
    ) -> Result<StepGradients> {
        let gradients = self.gradients()?;
        let is_distributed = group.world.size > 1;
        let local_hash = (hashes && is_distributed).then(|| hash_views(device, &[gradients]));
        self.collect(device, &mut pending)?;
        self.job.objective.policy().into_iter().for_each(|policy| pending.score_policy(policy));
        let PendingPass { mut scores, sum_of_squares, flops, loss_scale, started, .. } = pending;
        let mut squares = f64::from(sum_of_squares);
        let local_loss = scores.iter().flat_map(|score| score.cross_entropy).sum();
        let local_bits = [local_loss, squares].map(f64::to_bits);
        // The ranks meet here first, so none waits for a slow one inside the collective.
        let flops = all_reduce_scores(group, &mut scores, flops)?;
        if is_distributed {
            let shards = self.moments()?.shards;
            shards.reduce(device, group, gradients)?;
            let sum = self.results.reshape(1, 1);
            let of_range = |range| {
                device.run(Op::SumSquares { x: gradients.slice_cols(range), sum })?;
                Ok(f64::from(device.download::<f32>(sum)?[0]))
            };
            squares =
                group.all_reduce(vec![shards.counted().map(of_range).sum::<Result<f64>>()?])?[0];
        }
        let mut summary = self.job.objective.summarize(&scores);
        summary.loss += pending.balance_loss;
        Ok(StepGradients {
            guard_loss: self.loss_for_guard(summary.loss),
            summary,
            norm: squares.sqrt() / loss_scale,
            loss_scale,
            flops,
            seconds: started.elapsed().as_secs_f64(),
            local: (local_bits, local_hash.transpose()?),
        })
    }

    pub fn loss_for_guard(&self, loss: f64) -> f64 {
        self.job.objective.for_guard(loss, self.model.architecture.vocabulary)
    }

    pub fn update(
        &self,
        device: &mut Device,
        group: &ProcessGroup,
        settings: &args::Optimizer,
        update: Update,
    ) -> Result<()> {
        self.moments()?.update(device, group, &self.model.trainable, settings, update)
    }

    /// Between steps: whether the expanded weights still are what the frozen ones give.
    pub fn expanded_are_intact(&self, device: &mut Device) -> Result<bool> {
        self.model.expanded_are_intact(device, self.results)
    }

    pub fn moments(&self) -> Result<&Moments> {
        self.moments.as_ref().context("the model is not being trained")
    }

    pub fn gradients(&self) -> Result<Matrix> {
        self.model.trainable.gradients.context("the model is not being trained")
    }

    /// The trained weights and this rank's share of their two moments.
    pub fn state_vectors(&self) -> Result<[Matrix; 3]> {
        self.moments().map(|moments| [self.model.trainable.values, moments.first, moments.second])
    }

    /// One of those vectors, whole. All ranks gather a sharded one into the gradients' buffer, which
    /// is unused between steps.
    pub fn whole_vector(
        &self,
        device: &mut Device,
        group: &ProcessGroup,
        number: usize,
    ) -> Result<Matrix> {
        let held = self.state_vectors()?[number];
        let whole = self.gradients()?;
        if held.cols == whole.cols {
            return Ok(held);
        }
        let shards = self.moments()?.shards;
        shards.insert(device, held, whole)?;
        shards.gather(device, group, whole).map(|()| whole)
    }

    /// Runs the layers, and returns the place for the micro-batch's losses.
    fn forward<'a>(
        &mut self,
        device: &mut Device,
        pending: &mut PendingPass<'a>,
        micro: &'a MicroBatch,
    ) -> Result<Matrix> {
        if pending.rows + micro.batch.scored() > self.results.rows {
            self.collect(device, pending)?;
        }
        let dropout_rate = self.dropout_rate();
        self.decoder.forward(device, &self.model, &micro.batch, dropout_rate)?;
        let start = pending.rows;
        pending.rows += micro.batch.scored();
        pending.waiting.push(micro);
        Ok(self.results.slice_rows(start..pending.rows))
    }

    fn collect(&self, device: &mut Device, pending: &mut PendingPass<'_>) -> Result<()> {
        let results: Vec<[f32; 2]> = device.download(self.results.top(pending.rows))?;
        let z_weight = f64::from(self.z_loss_weight());
        let smoothing = self.job.objective.label_smoothing();
        let mut unread = &results[1..];
        for micro in pending.waiting.drain(..) {
            for (&(owner, side), rows) in micro.owners.iter().zip(micro.batch.scored_ranges()) {
                let score = &mut pending.scores[owner];
                let (prompt, answer) = unread[rows].split_at(score.prompt_rows(side));
                score.prompt_cross_entropy += prompt.iter().map(|it| f64::from(it[0])).sum::<f64>();
                if let Some(tokens) = pending.log_probabilities.get_mut(owner) {
                    let completion = &answer[answer.len() - score.targets[side]..];
                    *tokens = completion.iter().map(|it| -it[0]).collect();
                }
                for &[cross_entropy, largest_or_gap] in answer {
                    score.cross_entropy[side] += f64::from(cross_entropy);
                    score.z_loss += z_weight * f64::from(largest_or_gap).powi(2);
                    score.smoothing += smoothing * f64::from(largest_or_gap);
                }
            }
            unread = &unread[micro.batch.scored()..];
        }
        pending.rows = 1;
        pending.sum_of_squares = results[0][0];
        Ok(())
    }
}

/// The reference lies where the trained weights do.
fn reference_purpose(memory: MemoryPlan) -> Purpose {
    if memory.trained_on_host { Purpose::HostTrainable } else { Purpose::Trainable }
}

/// Fills in the scores that other ranks found, and sums `flops` over the ranks on the same trip.
/// Only one rank has scored each example, so its score arrives bit for bit.
fn all_reduce_scores(group: &ProcessGroup, scores: &mut [Score], flops: f64) -> Result<f64> {
    let found = scores.iter_mut().flat_map(Score::measured).map(|value| *value);
    let sums = group.all_reduce(found.chain([flops]).collect())?;
    scores.iter_mut().flat_map(Score::measured).zip(&sums).for_each(|(value, sum)| *value = *sum);
    Ok(sums[sums.len() - 1])
}

impl<'a> PendingPass<'a> {
    fn new(batch: &'a StepBatch, loss_scale: f64) -> Self {
        Self {
            scores: batch.blank_scores.clone(),
            completions: &batch.completions,
            log_probabilities: vec![Vec::new(); batch.completions.len()],
            waiting: Vec::new(),
            rows: 1,
            sum_of_squares: 0.0,
            balance_loss: 0.0,
            flops: 0.0,
            loss_scale,
            started: Instant::now(),
        }
    }

    /// The derivative of the scaled loss by each scored row's cross-entropy.
    fn sequence_weights(
        &self,
        objective: &dyn Objective,
        scale: StepScale,
        micro: &MicroBatch,
    ) -> Vec<f32> {
        let mut rows = Vec::new();
        for (&(owner, side), range) in micro.owners.iter().zip(micro.batch.scored_ranges()) {
            let weight = objective.weights(&self.scores[owner], scale)[side];
            let prompt_end = range.start + self.scores[owner].prompt_rows(side);
            rows.resize(prompt_end, objective.prompt_weight(scale) as f32);
            rows.resize(range.end, weight as f32);
        }
        rows
    }
}
