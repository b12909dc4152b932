//! One update: compute it, make sure of it, apply it, report it.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::Run;
use super::watch::FORWARD_OVERFLOW;
use crate::backend::{DType, cpu};
use crate::dist::Phase;
use crate::report::{EventKind, StepReport};
use crate::train::checksum::hash_views;
use crate::train::guard::MAX_SKIPS_IN_A_ROW;
use crate::train::objective::{Summary, summarize};
use crate::train::optimizer::{Update, clip_factor};
use crate::train::work::{Work, dropout_key};

/// What a suspect step is clipped to when the run has clipping off.
const SUSPECT_NORM_LIMIT: f64 = 1.0;

/// A step whose gradients are on the device.
struct Computed {
    summary: Summary,
    /// Before clipping, with the loss scale taken out.
    norm: f64,
    loss_scale: f64,
    /// Of this computation alone, without replays and redos.
    seconds: f64,
    flops: f64,
    signatures: Vec<[u64; 2]>,
    /// Of this rank's gradients before the sum, when a replay is known to follow.
    own_hash: Option<blake3::Hash>,
}

impl Computed {
    fn is_finite(&self) -> bool {
        self.summary.loss.is_finite() && self.norm.is_finite()
    }
}

impl Run<'_> {
    /// Returns whether the update was applied.
    pub(super) fn step(&mut self) -> Result<bool> {
        let (plan, steps, finished) = (&self.setup.plan, self.setup.steps, self.progress.step);
        let work = match self.upcoming.take() {
            Some((prepared_for, work)) if prepared_for == finished => work,
            _ => self.pack_step(finished)?,
        };
        let (computed, suspect) = self.trusted_gradients(&work)?;
        let Computed { summary: Summary { loss, .. }, norm, loss_scale, seconds, flops, .. } =
            computed;
        let learning_rate = self.progress.learning_rate(self.setup, finished);
        let limit = plan.optimizer.max_grad_norm.or(suspect.then_some(SUSPECT_NORM_LIMIT));
        let clip = clip_factor(norm, limit);

        let (applied, progress) = (computed.is_finite(), &mut self.progress);
        if applied {
            progress.updates += 1;
            let update = Update {
                number: progress.updates,
                learning_rate,
                gradient_scale: clip / loss_scale,
            };
            self.engine.update(&mut self.device, self.group, &plan.optimizer, update)?;
            progress.has_moved |= learning_rate > 0.0 && norm > 0.0;
            progress.skips_in_a_row = 0;
            progress.guard.record(loss, norm);
            progress.scaler.count_clean_step(&plan.loss_scale);
        }
        progress.step += 1;
        let step = progress.step;
        progress.useful_flops += flops;
        if let Some(began) = self.began.take() {
            self.reporter.add_result("seconds_to_first_step", began.elapsed().as_secs_f64());
            // Not sooner, since threads that have just started may still share a core.
            let peak = self.device.peak_flops(self.engine.model.spec.compute);
            self.peak_flops = self.group.gather(peak)?.into_iter().sum();
        }
        let report = StepReport {
            step,
            epoch: steps.epoch(step),
            loss,
            grad_norm: norm,
            clipped_norm: (applied && clip < 1.0).then_some(norm * clip),
            learning_rate,
            metrics: computed.summary.metrics,
            examples: work.blank_scores.len() as u64,
            tokens: work.tokens,
            seconds,
            share_of_peak: self.peak_flops.map(|peak| flops / seconds / peak),
            memory_bytes: self.memory_in_use(),
        };
        self.reporter.step(&report, steps.is_due(plan.logging.every, step));
        if !applied {
            self.count_skip(finished)?;
        }
        Ok(applied)
    }

    /// Computes a step until its result can be believed, and says whether its norm was suspect.
    fn trusted_gradients(&mut self, work: &Work) -> Result<(Computed, bool)> {
        let (plan, step) = (&self.setup.plan, self.progress.step + 1);
        // A device that is wrong from the start defeats any history, so step 1 is always replayed.
        let mut must_replay = step == 1;
        loop {
            let computed = self.compute_without_overflow(work, must_replay)?;
            let guarded = plan.run.divergence_guard;
            let suspect = guarded
                && computed.is_finite()
                && self.progress.guard.suspects(computed.norm, step);
            if !guarded || (computed.is_finite() && !suspect && !must_replay) {
                return Ok((computed, false));
            }
            let first = self.fingerprint(&computed)?;
            let again = self.compute(work, must_replay)?;
            let differs = first != self.fingerprint(&again)?;
            if let Some(culprit) = self.blame(differs, &computed, &again)? {
                self.count_device_fault(step, &culprit, computed.norm, again.norm)?;
                must_replay = true;
                continue;
            }
            if suspect {
                let norm = computed.norm;
                self.progress.guard.confirm(norm, step);
                let message = format!(
                    "The gradient norm of {norm:.4} is unusual. A replay gave the same gradients, so \
                     the step is clipped and applied."
                );
                self.reporter.event(step, EventKind::Replay, message);
            }
            return Ok((computed, suspect));
        }
    }

    /// In fp16, redoes an overflowed step at a lower scale, or in bf16 if no scale cures it.
    fn compute_without_overflow(&mut self, work: &Work, hashes: bool) -> Result<Computed> {
        let (settings, first_scale) = (&self.setup.plan.loss_scale, self.progress.scaler.scale);
        let step = self.progress.step + 1;
        loop {
            let computed = self.compute(work, hashes)?;
            if self.engine.model.spec.compute != DType::F16 {
                return Ok(computed);
            }
            if computed.is_finite() {
                let scale = computed.loss_scale;
                if scale < first_scale {
                    let message = format!(
                        "The step was redone with the loss scale lowered from {first_scale} to \
                         {scale}, as is routine in fp16."
                    );
                    self.reporter.event(step, EventKind::Redo, message);
                }
                return Ok(computed);
            }
            if !computed.summary.loss.is_finite() {
                self.widen(step, FORWARD_OVERFLOW)?;
            } else if !self.progress.scaler.lower(settings) {
                self.widen(step, "The gradients overflow in fp16 even at the lowest loss scale")?;
            }
        }
    }

    fn compute(&mut self, work: &Work, hashes: bool) -> Result<Computed> {
        self.group.enter(Phase::Training(self.progress.step + 1));
        let started = Instant::now();
        let is_scaled = self.engine.model.spec.compute == DType::F16;
        let loss_scale = if is_scaled { self.progress.scaler.scale } else { 1.0 };
        let launched = self.engine.launch(&mut self.device, work, loss_scale)?;
        let next = self.progress.step + 1;
        if self.upcoming.is_none() && next < self.setup.steps.total {
            self.upcoming = Some((next, self.pack_step(next)?));
        }
        let own = [self.engine.gradients()?];
        let own_hash =
            (hashes && self.group.seat.ranks > 1).then(|| hash_views(&mut self.device, &own));
        let gradients = self.engine.finish(&mut self.device, self.group, launched)?;
        Ok(Computed {
            summary: summarize(self.setup.plan.objective, &gradients.scores),
            norm: gradients.scaled_norm / loss_scale,
            loss_scale,
            seconds: started.elapsed().as_secs_f64(),
            flops: gradients.flops,
            signatures: gradients.signatures,
            own_hash: own_hash.transpose()?,
        })
    }

    fn pack_step(&mut self, finished: u64) -> Result<Work> {
        let (train, seed) = (self.setup.training_set()?, self.setup.plan.run.seed);
        let item = |&index: &usize| self.references.train.item(train, index);
        let items: Vec<_> = self.order.step(self.setup, finished).iter().map(item).collect();
        Ok(self.engine.pack(&items, Some(dropout_key(seed, finished))))
    }

    /// Equal for two computations exactly when they gave the same bits.
    fn fingerprint(&mut self, computed: &Computed) -> Result<(blake3::Hash, u64, u64)> {
        let (shards, flat) = (self.engine.moments()?.shards, self.engine.gradients()?);
        let summed: Vec<_> = shards.updated().map(|(range, _)| flat.slice_cols(range)).collect();
        let gradients = hash_views(&mut self.device, &summed)?;
        Ok((gradients, computed.summary.loss.to_bits(), computed.norm.to_bits()))
    }

    /// The device that disagrees with itself, if a replay `differs` on any rank.
    fn blame(&self, differs: bool, first: &Computed, again: &Computed) -> Result<Option<String>> {
        let all =
            self.group.gather((differs, self.device_name(), first.own_hash != again.own_hash))?;
        let ranks = || 0..all.len();
        let differing: Vec<usize> = ranks().filter(|&rank| all[rank].0).collect();
        // One rank's error reaches all through the sum, so what each found alone counts first.
        let mut culprits: Vec<usize> = ranks()
            .filter(|&rank| all[rank].2 || first.signatures[rank] != again.signatures[rank])
            .collect();
        match differing.len() {
            0 => return Ok(None),
            _ if !culprits.is_empty() => {}
            count if count > 1 && count == all.len() => {
                return Ok(Some("One of the ranks' devices or links".into()));
            }
            _ => culprits = differing,
        }
        let names: Vec<&str> = culprits.into_iter().map(|rank| all[rank].1.as_str()).collect();
        Ok(Some(names.join(" and ")))
    }

    fn count_skip(&mut self, finished: u64) -> Result<()> {
        const MOST_NAMED: usize = 16;
        let (train, examples) = (self.setup.training_set()?, self.order.step(self.setup, finished));
        let mut rows: Vec<String> = examples
            .iter()
            .take(MOST_NAMED)
            .map(|&index| train.origin(index).to_string())
            .collect();
        rows.extend(
            (examples.len() > MOST_NAMED).then(|| format!("{} more", examples.len() - MOST_NAMED)),
        );
        let message = format!(
            "The loss or its gradient is not finite, so the step was skipped and the weights are \
             unchanged. Its records: {}.",
            rows.join("; ")
        );
        self.reporter.event(finished + 1, EventKind::Skip, message);
        self.progress.skips_in_a_row += 1;
        ensure!(
            self.progress.skips_in_a_row < MAX_SKIPS_IN_A_ROW,
            "{MAX_SKIPS_IN_A_ROW} steps in a row had a loss or gradient that is not finite. Check the \
             model's weights and the records named in the log, or lower learning_rate"
        );
        Ok(())
    }

    fn memory_in_use(&self) -> Option<u64> {
        if self.setup.hardware.is_gpu() {
            return Some(self.planned_bytes);
        }
        cpu::resident_memory().map(|bytes| bytes as u64)
    }
}
