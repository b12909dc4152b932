//! Computes a step again when its gradients overflowed, or may come from a faulty device.

use anyhow::Result;

use super::replica::{FORWARD_OVERFLOW, Replica, faulty_device_error};
use crate::backend::DType;
use crate::report::EventKind;
use crate::train::checksum::hash_views;
use crate::train::engine::StepGradients;

/// Computes the step's gradients again. The flag asks for the hash of this rank's own.
pub type Recompute<'a> = &'a mut dyn FnMut(&mut Replica, bool) -> Result<StepGradients>;

#[derive(Default)]
pub struct Replayer {
    mismatches: u32,
}

impl Replayer {
    /// One mismatch may be a stray bit. The second ends the run.
    pub fn has_given_up(&self) -> bool {
        self.mismatches >= 2
    }

    /// Recomputes `gradients` until they can be trusted. Returns whether their norm is suspect.
    pub fn judge(
        &mut self,
        replica: &mut Replica,
        recompute: Recompute,
        gradients: &mut StepGradients,
        mut must_replay: bool,
    ) -> Result<bool> {
        let step = replica.state.step + 1;
        loop {
            redo_overflow(replica, recompute, gradients, must_replay)?;
            let norm = gradients.norm;
            let suspect = gradients.is_finite() && replica.state.detector.suspects(norm, step);
            let doubtful = must_replay || suspect || !gradients.is_finite();
            if !(doubtful && replica.plan.run.divergence_guard) {
                return Ok(false);
            }
            let first = fingerprint(replica, gradients)?;
            let again = recompute(replica, must_replay)?;
            let differs = first != fingerprint(replica, &again)?;
            let locally = gradients.local != again.local;
            let Some(device) = find_faulty_device(replica, differs, locally)? else {
                if suspect {
                    replica.state.detector.confirm(norm, step);
                }
                // GRPO's gradients are as large as its rewards, so once they repeat nothing is amiss.
                let suspect = suspect && replica.plan.grpo.is_none();
                if suspect {
                    let message = format!(
                        "The gradient norm of {norm:.4} is unusual. A replay gave the same \
                         gradients, so the step is clipped and applied."
                    );
                    replica.reporter.event(step, EventKind::Replay, message);
                }
                return Ok(suspect);
            };
            let message = format!(
                "{device} gave different gradients for the same step, with norms of {norm:.4} and \
                 {:.4}. Neither is applied.",
                again.norm
            );
            replica.reporter.event(step, EventKind::DeviceFault, message);
            self.mismatches += 1;
            if self.has_given_up() {
                return Err(faulty_device_error(&device));
            }
            must_replay = true;
            *gradients = recompute(replica, must_replay)?;
        }
    }
}

/// In fp16, redoes an overflowed step at a lower loss scale, or in a wider type if no scale helps.
fn redo_overflow(
    replica: &mut Replica,
    recompute: Recompute,
    gradients: &mut StepGradients,
    hashes: bool,
) -> Result<()> {
    let step = replica.state.step + 1;
    let first_scale = gradients.loss_scale;
    let is_fp16 = |replica: &Replica| replica.engine.model.spec.compute == DType::F16;
    while is_fp16(replica) && !gradients.is_finite() {
        if !gradients.summary.loss.is_finite() {
            replica.widen(step, FORWARD_OVERFLOW)?;
        } else if !replica.state.scaler.lower(&replica.plan.loss_scale) {
            let cause = "The gradients overflow in fp16 even at the lowest loss scale";
            replica.widen(step, cause)?;
        }
        *gradients = recompute(replica, hashes)?;
    }
    if is_fp16(replica) && gradients.loss_scale < first_scale {
        let message = format!(
            "The step was redone with the loss scale lowered from {first_scale} to {}, as is \
             routine in fp16.",
            gradients.loss_scale
        );
        replica.reporter.event(step, EventKind::Redo, message);
    }
    Ok(())
}

/// Equal for two computations exactly when they gave the same bits.
fn fingerprint(replica: &mut Replica, of: &StepGradients) -> Result<[u64; 3]> {
    let flat = replica.engine.gradients()?;
    let ranges = replica.engine.moments()?.shards.updated();
    let reduced = Vec::from_iter(ranges.map(|(range, _)| flat.slice_cols(range)));
    Ok([hash_views(&mut replica.device, &reduced)?, of.summary.loss.to_bits(), of.norm.to_bits()])
}

/// Names the device that disagrees with itself, if a replay `differs` on any rank. `locally`: it
/// did so before the sum over the ranks.
fn find_faulty_device(replica: &Replica, differs: bool, locally: bool) -> Result<Option<String>> {
    let all = replica.group.all_gather((replica.device_name(), differs, locally))?;
    let differing = Vec::from_iter(all.iter().filter(|it| it.1).map(|it| it.0.as_str()));
    let locally = Vec::from_iter(all.iter().filter(|it| it.2).map(|it| it.0.as_str()));
    Ok(match differing.len() {
        0 => None,
        // One rank's error reaches all through the sum, so a difference before the sum counts first.
        _ if !locally.is_empty() => Some(locally.join(" and ")),
        count @ 2.. if count == all.len() => Some("One of the ranks' devices or links".into()),
        _ => Some(differing.join(" and ")),
    })
}
