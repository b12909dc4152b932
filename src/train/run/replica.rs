//! This rank's copy of the model, on its device. The step, the guard, the evaluator and the saver
//! all work on it.

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;

use super::base::{ALL_WEIGHTS, load_weights};
use super::host_copy;
use super::ranks::agree_on_plan;
use super::state::RunState;
use crate::args::Plan;
use crate::backend::conformance::Suite;
use crate::backend::{DType, Device, Op};
use crate::dist::{ProcessGroup, RankPhase};
use crate::model::{MatmulPrecision, Spec};
use crate::objective::Score;
use crate::report::{EventKind, Reporter};
use crate::train::batch::{Sample, StepBatch};
use crate::train::checksum::hash_views;
use crate::train::engine::{PendingPass, StepGradients, TrainingEngine};
use crate::train::setup::Setup;

pub const FORWARD_OVERFLOW: &str = "The forward pass overflows in fp16, which no loss scale cures";

pub struct Replica<'a> {
    pub plan: &'a Plan,
    /// `None` in `trainer bench`, whose weights are random.
    setup: Option<&'a Setup>,
    pub group: &'a ProcessGroup,
    pub reporter: &'a mut Reporter,
    pub device: Device,
    pub engine: TrainingEngine,
    pub state: RunState,
    pub check: DeviceCheck,
    /// On a GPU, the forecast for `state.memory`. It is reported in place of the resident memory.
    pub planned_bytes: Option<u64>,
    /// Set inside [`Self::with_starting_weights`].
    has_starting_weights: bool,
}

#[derive(Default)]
pub struct DeviceCheck {
    known_answers: Option<Suite>,
    frozen_weights: Option<u64>,
    /// After a failed check, nothing that the device holds is saved.
    pub has_failed: bool,
}

impl<'a> Replica<'a> {
    /// `engine` has been allocated for `state.memory`. Its model is still to be loaded.
    pub fn new(
        plan: &'a Plan,
        setup: Option<&'a Setup>,
        group: &'a ProcessGroup,
        reporter: &'a mut Reporter,
        device: Device,
        engine: TrainingEngine,
        state: RunState,
    ) -> Self {
        Self {
            plan,
            setup,
            group,
            reporter,
            device,
            engine,
            state,
            check: DeviceCheck::default(),
            planned_bytes: None,
            has_starting_weights: false,
        }
    }

    /// Loads the base model, with adapters that change nothing yet.
    pub fn load_base(&mut self) -> Result<()> {
        self.group.enter(RankPhase::LoadingWeights);
        let model = &mut self.engine.model;
        let Some(setup) = self.setup else {
            return model.randomize(&mut self.device, self.plan.run.seed);
        };
        let found = load_weights(model, &mut self.device, setup, self.group)?;
        ensure!(
            *self.state.identity.0.entry(ALL_WEIGHTS.into()).or_insert(found.clone()) == found,
            "the model's weights in {} have changed since this run began; restore them, or choose \
             another output_dir",
            setup.base.folder().display()
        );
        if let Some(int8) = &self.state.int8 {
            model.configure_int8(&mut self.device, &int8.config)?;
        }
        model.trainable.initialize(&mut self.device, self.plan.run.seed)
    }

    /// Follows [`Self::load_base`].
    pub fn load_continued_adapter(&mut self) -> Result<()> {
        let mut continued = self.setup.iter().flat_map(|setup| &setup.continued);
        continued.try_for_each(|(adapter, _)| adapter.load(&mut self.device, &self.engine.model))
    }

    /// Loads the weights and the optimizer state as they are before step 1.
    pub fn load_start(&mut self) -> Result<()> {
        self.load_stored()?;
        self.start_pissa()
    }

    /// The part of that which needs no computing, and is enough before a checkpoint is restored.
    pub fn load_stored(&mut self) -> Result<()> {
        self.load_base()?;
        self.load_continued_adapter()?;
        self.engine.keep_reference(&mut self.device)?;
        self.engine.moments.iter().try_for_each(|moments| moments.reset(&mut self.device))
    }

    pub fn forward_backward<'b>(&mut self, batch: &'b StepBatch) -> Result<PendingPass<'b>> {
        self.group.enter(RankPhase::Training(self.state.step + 1));
        let is_scaled = self.engine.model.spec.compute == DType::F16;
        let loss_scale = if is_scaled { self.state.scaler.scale } else { 1.0 };
        self.engine.forward_backward(&mut self.device, self.group, batch, loss_scale)
    }

    pub fn reduce(&mut self, pending: PendingPass, hashes: bool) -> Result<StepGradients> {
        self.engine.reduce(&mut self.device, self.group, pending, hashes)
    }

    /// The forward pass alone. As in training, an overflow widens an fp16 run.
    pub fn score(&mut self, samples: &[Sample], precision: MatmulPrecision) -> Result<Vec<Score>> {
        self.group.enter(RankPhase::Evaluating);
        let scores = self.engine.score(&mut self.device, self.group, samples, precision)?;
        let finite = scores.iter().flat_map(|score| score.cross_entropy).all(f64::is_finite);
        if finite || self.engine.model.spec.compute != DType::F16 {
            return Ok(scores);
        }
        self.widen(self.state.step, FORWARD_OVERFLOW)?;
        self.engine.score(&mut self.device, self.group, samples, precision)
    }

    /// Does `work` on the weights as they were before step 1, then brings the trained ones back.
    pub fn with_starting_weights<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.stash_weights()?;
        self.load_base()?;
        self.load_continued_adapter()?;
        self.has_starting_weights = true;
        let outcome = work(self);
        self.has_starting_weights = false;
        self.unstash_weights()?;
        outcome
    }

    /// Moves an fp16 run to bf16, or to float32 where there is none, with its weights and optimizer
    /// state as they are.
    pub fn widen(&mut self, step: u64, cause: &str) -> Result<()> {
        let setup = self.setup.context(cause.to_owned())?;
        let job = setup.widened_job();
        let planner = setup.planner_for(&job);
        let mut message = format!("{cause}. The run continues in {}.", job.spec.compute.name());
        let forecast = if setup.widens_to_float32() {
            let advice = || format!("{cause}, and this card has no bf16. In float32");
            let forecast = agree_on_plan(planner, self.group).with_context(advice)?;
            message += &format!(
                " That is several times slower, and takes {}.",
                ByteSize(forecast.total())
            );
            forecast
        } else {
            planner.forecast(self.state.memory)?
        };
        self.reporter.event(step, EventKind::PrecisionChange, message);
        let has_trained_weights = self.plan.run.train && !self.has_starting_weights;
        if has_trained_weights {
            self.stash_weights()?;
        }
        self.state.widened = true;
        self.state.memory = forecast.plan;
        self.planned_bytes = self.planned_bytes.and(Some(forecast.total()));
        host_copy::share(&mut self.device, self.group, &planner, &forecast)?;
        self.engine.reallocate(&mut self.device, &job, forecast.plan)?;
        self.load_base()?;
        if has_trained_weights { self.unstash_weights() } else { self.load_continued_adapter() }?;
        self.check = DeviceCheck::default();
        self.check_device()
    }

    /// The gradients are unused between steps, so the trained weights can wait in their buffer.
    fn stash_weights(&mut self) -> Result<()> {
        let values = self.engine.model.trainable.values;
        self.device.run(Op::Convert { x: values, y: self.engine.gradients()? })
    }

    fn unstash_weights(&mut self) -> Result<()> {
        let trainable = &self.engine.model.trainable;
        self.device.run(Op::Convert { x: self.engine.gradients()?, y: trainable.values })?;
        trainable.refresh(&mut self.device)
    }

    /// Runs the known-answer tests, and compares the frozen weights' checksum with the first one.
    pub fn check_device(&mut self) -> Result<()> {
        if !self.plan.run.divergence_guard {
            return Ok(());
        }
        self.group.enter(RankPhase::CheckingDevice);
        let name = self.device_name();
        let Self { device, check, engine, .. } = self;
        // A GPU would compile the delta rule's kernels only to test them.
        let has_delta_rule = engine.model.architecture.delta_layout().is_some();
        let Spec { compute, int8, .. } = engine.model.spec;
        let is_used = |operation: &str| {
            (has_delta_rule || operation != "delta rule")
                && (int8 || !operation.starts_with("int8"))
        };
        let self_test =
            || Suite::self_test(compute).and(Suite::int8_self_test(compute)).only(is_used);
        let answers = check.known_answers.get_or_insert_with(self_test).verify(device);
        let frozen = hash_views(device, &engine.model.frozen_bytes(device))?;
        let intact = *check.frozen_weights.get_or_insert(frozen) == frozen
            && engine.expanded_are_intact(device)?;
        let fault = match answers {
            Err(error) => Some(format!("{error:#}")),
            Ok(()) if intact => None,
            Ok(()) => Some(format!("The frozen weights have changed in the memory of {name}")),
        };
        let faults = self.group.all_gather(fault.map(|fault| (fault, name)))?;
        let Some((fault, name)) = faults.into_iter().flatten().next() else { return Ok(()) };
        self.reporter.event(self.state.step, EventKind::DeviceFault, format!("{fault}."));
        self.check.has_failed = true;
        Err(faulty_device_error(&name))
    }

    pub fn device_name(&self) -> String {
        match self.setup.filter(|_| self.group.world.size > 1) {
            Some(setup) => format!("{} of {}", setup.hardware.name(), self.group.name()),
            None => self.device.name(),
        }
    }
}

pub fn faulty_device_error(device: &str) -> anyhow::Error {
    anyhow!(
        "{device} gives wrong answers, so the run was stopped. Test it with `trainer doctor`, and run \
         the same command on another device"
    )
}
