//! Writes checkpoints and the result, and reads checkpoints back.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::Run;
use super::loader::REFERENCE_FILE;
use super::ranks::compare_weights;
use super::replica::Replica;
use super::result;
use super::state::{self, RunState};
use crate::backend::{Collective, DType, Matrix, Op};
use crate::dist::{ProcessGroup, RankPhase};
use crate::model::checkpoint::TensorFiles;
use crate::model::read_json;
use crate::report::{Best, CheckpointLog, EventKind, STATE_FILE, Status, TrainerState};
use crate::store::checkpoint::Checkpoint;
use crate::store::durable::{parent_of, write_json};
use crate::store::ownership::private_folder;
use crate::store::plain::copy_into;
use crate::store::run_folder::RunFolder;
use crate::store::tensor_file::TensorWriter;
use crate::train::setup::Setup;

const TENSORS: &str = "optimizer.safetensors";
/// What the names of the tensors begin with, for each of `TrainingEngine::state_vectors`.
const PREFIXES: [&str; 3] = ["value", "exp_avg", "exp_avg_sq"];
const BETWEEN_RETRIES: Duration = Duration::from_secs(30);

pub struct Saver<'a> {
    setup: &'a Setup,
    /// On rank 0.
    pub folder: Option<RunFolder>,
    /// On rank 0, the checkpoint that it resumed from, which may lie outside the folder.
    pub resumed: Option<Checkpoint>,
    log: CheckpointLog,
    /// When a save last failed, until one succeeds.
    failed_at: Option<Instant>,
    on_checkpoint: Option<Box<dyn Fn(PathBuf)>>,
}

impl Run<'_> {
    /// Has `listener` told of each healthy checkpoint, once it is saved.
    pub fn on_checkpoint(&mut self, listener: impl Fn(PathBuf) + 'static) {
        self.saver.on_checkpoint = Some(Box::new(listener));
    }
}

impl<'a> Saver<'a> {
    pub fn new(setup: &'a Setup, folder: Option<RunFolder>, resumed: Option<Checkpoint>) -> Self {
        let log = CheckpointLog::default();
        Self { setup, folder, resumed, log, failed_at: None, on_checkpoint: None }
    }

    /// Where the run writes: `output_dir`, unless it has lost that.
    pub fn output_dir(&self) -> &Path {
        self.folder.as_ref().map_or(&self.setup.plan.saving.output_dir, RunFolder::path)
    }

    /// The folder that the run has moved to, if it has.
    pub fn fallback_dir(&self) -> Option<&Path> {
        Some(self.output_dir()).filter(|&folder| folder != self.setup.plan.saving.output_dir)
    }

    /// Comes before anything is written or removed. If the folder is gone or is another run's now, this
    /// run goes on in a new one; if none can be made, each write fails by itself.
    pub fn ensure_folder(&mut self, replica: &mut Replica) {
        if let Some(folder) = self.folder.as_mut().filter(|_| self.setup.plan.run.train)
            && let Err(cause) = folder.check_held()
            && let Ok(fallback) = folder.fallback()
        {
            *folder = fallback;
            replica.reporter.move_to(folder);
            let message = format!("{cause}. This run goes on in {}.", folder.path().display());
            replica.reporter.event(replica.state.step, EventKind::FailedSave, message);
        }
    }

    /// Returns whether it succeeded. A failed save leaves the earlier ones alone and is tried again.
    pub fn try_save(
        &mut self,
        replica: &mut Replica,
        healthy: bool,
        is_best: bool,
    ) -> Result<bool> {
        self.ensure_folder(replica);
        let best = replica.reporter.state().best().cloned();
        if let Some(best) = best.clone().filter(|_| is_best) {
            let path = Checkpoint::path_in(self.output_dir(), replica.state.step);
            replica
                .reporter
                .set_best(Best { checkpoint: Some(path.display().to_string()), ..best });
        }
        self.failed_at = None;
        if let Some(error) = self.save(replica, healthy)? {
            replica.reporter.set_best(best);
            self.failed_at = Some(Instant::now());
            let message = format!(
                "The checkpoint could not be saved: {error}. Earlier ones are intact; training goes \
                 on, and the save will be tried again."
            );
            replica.reporter.event(replica.state.step, EventKind::FailedSave, message);
        } else if let Some(listener) = self.on_checkpoint.as_ref().filter(|_| healthy) {
            listener(Checkpoint::path_in(self.output_dir(), replica.state.step));
        }
        replica.reporter.refresh(Status::Running, self.folder.as_mut());
        Ok(self.failed_at.is_none())
    }

    /// By rank 0's clock.
    pub fn should_retry(&self, group: &ProcessGroup) -> Result<bool> {
        self.failed_at.map_or(Ok(false), |at| group.on_main(|| Ok(at.elapsed() >= BETWEEN_RETRIES)))
    }

    /// Saves without a probe, so that the guard decides later as if the run had never stopped.
    pub fn save_and_stop(&mut self, replica: &mut Replica) -> Result<String> {
        replica.group.enter(RankPhase::Saving);
        self.ensure_folder(replica);
        let RunState { step, rollbacks, .. } = replica.state;
        let path = Checkpoint::path_in(self.output_dir(), step);
        let wanted_health = replica.group.on_main(|| {
            Ok(match Checkpoint::open(&path).and_then(state::read) {
                Ok((_, earlier)) if earlier.rollbacks == rollbacks => None,
                // Just rolled back to this very checkpoint, whose weights were found healthy.
                Ok((checkpoint, _)) => Some(checkpoint.is_healthy()),
                Err(_) => Some(step == 0),
            })
        })?;
        if let Some(healthy) = wanted_health
            && let Some(error) = self.save(replica, healthy)?
        {
            bail!(error);
        }
        let path = path.display();
        let flag =
            self.fallback_dir().map(|folder| format!(" with --output_dir {}", folder.display()));
        let flag = flag.unwrap_or_default();
        Ok(format!(
            "Stopped after step {step} and saved {path}. Run the same command{flag} to go on."
        ))
    }

    /// Rank 0 writes, and asks the others for each vector that it needs, so it can give up at any
    /// point. Returns its error if it did.
    fn save(&mut self, replica: &mut Replica, healthy: bool) -> Result<Option<String>> {
        let group = replica.group;
        group.enter(RankPhase::Saving);
        compare_weights(replica)?;
        let written = group.is_main().then(|| self.write_and_rotate(replica, healthy));
        while let Some(number) = group.broadcast(Some(None))? {
            replica.engine.whole_vector(&mut replica.device, group, number)?;
        }
        group.broadcast(written.map(|written| written.err().map(|error| format!("{error:#}"))))
    }

    fn write_and_rotate(&mut self, replica: &mut Replica, healthy: bool) -> Result<()> {
        let step = replica.state.step;
        self.write_checkpoint(replica, healthy, None, |replica, number| {
            replica.group.broadcast(Some(Some(number)))?;
            replica.engine.whole_vector(&mut replica.device, replica.group, number)
        })?;
        let Some(limit) = self.setup.plan.saving.total_limit else { return Ok(()) };
        // A rollback brings back the best checkpoint of its time, so that one is kept too.
        let all = Checkpoint::all_in(self.output_dir())?;
        let target = all.iter().find(|it| it.is_healthy() && it.step() < step && !healthy);
        let then = target.and_then(|it| read_json::<TrainerState>(&it.path.join(STATE_FILE)).ok());
        let logs = [replica.reporter.state()].into_iter().chain(&then);
        let kept = Vec::from_iter(logs.filter_map(|it| Some(it.best()?.step)));
        self.folder.iter().try_for_each(RunFolder::check_held)?;
        Checkpoint::rotate(self.output_dir(), limit, step, &kept)
    }

    /// `log` replaces the reporter's.
    fn write_checkpoint(
        &mut self,
        replica: &mut Replica,
        healthy: bool,
        log: Option<&TrainerState>,
        whole_vector: impl Fn(&mut Replica, usize) -> Result<Matrix>,
    ) -> Result<Checkpoint> {
        let tensors = replica.engine.model.trainable.tensors.clone();
        let contents = Vec::from_iter(PREFIXES.iter().flat_map(|prefix| {
            tensors.iter().map(move |it| (format!("{prefix}.{}", it.name), it.shape.clone()))
        }));
        // It comes back only if the save succeeds.
        let mut log_writer = std::mem::take(&mut self.log);
        let checkpoint =
            Checkpoint::write(self.output_dir(), replica.state.step, healthy, |into| {
                result::write(into, self.setup, replica)?;
                let mut writer = TensorWriter::for_checkpoint(&into.join(TENSORS), &contents)?;
                for (number, of_vector) in contents.chunks(tensors.len().max(1)).enumerate() {
                    let whole = whole_vector(replica, number)?;
                    for (tensor, (name, _)) in tensors.iter().zip(of_vector) {
                        writer.write_from(&mut replica.device, name, tensor, whole)?;
                    }
                }
                let hash = writer.hash().to_string();
                writer.finish()?;
                log_writer.write(log.unwrap_or(replica.reporter.state()), into)?;
                // A run that has left fp16 cannot compute these scores again.
                let reference = self.output_dir().join(REFERENCE_FILE);
                if replica.state.widened && reference.exists() {
                    copy_into(into, &reference)?;
                }
                write_json(&into.join(state::FILE), &replica.state)?;
                self.folder.iter().try_for_each(RunFolder::check_held)?;
                Ok([(TENSORS.into(), hash)].into())
            })?;
        log_writer.hand_over(&checkpoint)?;
        self.log = log_writer;
        Ok(checkpoint)
    }

    /// The newest intact checkpoint of this run that passed a probe, up to step `latest`.
    pub fn last_healthy(
        &self,
        run: &RunState,
        latest: u64,
    ) -> Result<Option<(Checkpoint, RunState)>> {
        let all = Checkpoint::all_in(self.output_dir())?.into_iter().chain(self.resumed.clone());
        Ok(all.filter(|it| it.is_healthy() && it.step() <= latest).find_map(|it| run.read_own(it)))
    }

    /// Adds to a run's error where its last healthy state is, saving the starting one if need be.
    pub fn name_healthy_checkpoint(
        &mut self,
        replica: &mut Replica,
        error: anyhow::Error,
    ) -> anyhow::Error {
        self.ensure_folder(replica);
        if !(replica.group.fail() && replica.group.is_main() && self.setup.plan.run.train) {
            return error;
        }
        let healthy = match self.last_healthy(&replica.state, replica.state.step) {
            Ok(None) if !replica.check.has_failed => self.save_starting_state(replica).ok(),
            found => found.ok().flatten().map(|(checkpoint, _)| checkpoint),
        };
        let Some(healthy) = healthy else { return error };
        anyhow!("{error:#}. The last healthy checkpoint is {}", healthy.path.display())
    }

    /// Needs no other rank, since the moments start as zeros.
    fn save_starting_state(&mut self, replica: &mut Replica) -> Result<Checkpoint> {
        replica.load_start()?;
        replica.state = replica.state.restarted(self.setup);
        let zeros = replica.engine.gradients()?;
        replica.device.run(Op::Zero(zeros))?;
        let vectors = [replica.engine.model.trainable.values, zeros, zeros];
        let log = TrainerState::new(self.setup.steps.total);
        self.write_checkpoint(replica, true, Some(&log), |_, number| Ok(vectors[number]))
    }

    /// Writes the adapter or model into `output_dir`, or elsewhere rather than lose it.
    pub fn save_result(&mut self, replica: &mut Replica) -> Result<()> {
        if self.setup.plan.evaluation.load_best_at_end {
            self.load_best(replica)?;
        }
        replica.group.enter(RankPhase::Saving);
        compare_weights(replica)?;
        self.ensure_folder(replica);
        let Some(folder) = &mut self.folder else { return Ok(()) };
        if !replica.state.has_moved {
            replica.reporter.say("warning: No step had both a gradient and a learning rate above zero, so nothing was learned.");
        }
        let mut fill = |into: &Path| result::write(into, self.setup, replica);
        let Err(error) = folder.publish(&mut fill) else { return Ok(()) };
        for parent in [&std::env::temp_dir(), parent_of(folder.path())] {
            if let Ok(spare) = private_folder(parent, "trainer-result-")
                && fill(spare.path()).is_ok()
            {
                bail!("{error:#}. The result was saved in {} instead", spare.keep().display());
            }
        }
        Err(error)
    }

    /// Keeps the last weights if the best checkpoint is gone, since they are better than none.
    fn load_best(&self, replica: &mut Replica) -> Result<()> {
        let best = replica.reporter.state().best().filter(|best| best.step != replica.state.step);
        let Some(Best { step, checkpoint: noted, .. }) = best.cloned() else { return Ok(()) };
        let beside_resumed = self.resumed.as_ref().and_then(|resumed| resumed.path.parent());
        let folders = [self.output_dir()].into_iter().chain(beside_resumed);
        let paths = folders.map(|it| Checkpoint::path_in(it, step)).chain(noted.map(Into::into));
        let mut paths = paths.filter(|_| replica.group.is_main());
        let found = paths.find_map(|path| replica.state.read_own(Checkpoint::open(&path).ok()?));
        if replica.group.on_main(|| Ok(found.is_some()))? {
            restore(replica, found.as_ref().map(|(checkpoint, _)| checkpoint))?;
            replica.reporter.say(format!("The result is the best model, of step {step}."));
        } else {
            let message = format!(
                "The best checkpoint, of step {step}, is missing or damaged, so the result is the last \
                 step's model."
            );
            replica.reporter.event(replica.state.step, EventKind::FailedSave, message);
            replica.reporter.set_best(None);
        }
        Ok(())
    }
}

/// Puts the tensors of a verified checkpoint, which only rank 0 has, on every rank's device, and
/// returns its log, or only the end of a long one.
pub fn restore(replica: &mut Replica, checkpoint: Option<&Checkpoint>) -> Result<TrainerState> {
    let Replica { group, device, engine, .. } = replica;
    group.enter(RankPhase::Restoring);
    let stored = checkpoint.map(|it| TensorFiles::open_file(&it.path.join(TENSORS))).transpose()?;
    let trainable = &engine.model.trainable;
    let mut bytes = Vec::new();
    for (prefix, held) in PREFIXES.into_iter().zip(engine.state_vectors()?) {
        // Moments may be paged or sharded, so they arrive in the gradients' buffer.
        let is_moment = held.buffer != trainable.values.buffer;
        let whole = if is_moment { engine.gradients()? } else { held };
        device.run(Op::Zero(whole))?;
        if let Some(stored) = &stored {
            for trained in &trainable.tensors {
                let tensor = stored.get(&format!("{prefix}.{}", trained.name))?;
                ensure!(tensor.expect(&trained.shape)? == DType::F32, "{tensor} is not float32");
                for (elements, piece) in trained.pieces(whole) {
                    tensor.read(elements, &mut bytes)?;
                    device.upload(piece, &bytes)?;
                }
            }
        }
        group.barrier()?;
        group.collective(device, Collective::Broadcast, whole)?;
        if is_moment {
            engine.moments()?.shards.extract(device, whole, held)?;
        }
    }
    trainable.refresh(device)?;
    group.broadcast(checkpoint.map(|it| read_json(&it.path.join(STATE_FILE))).transpose()?)
}
