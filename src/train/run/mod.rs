//! The training loop.
//!
//! Every rank runs the same loop. All see the same losses and norms, so all decide alike; what only
//! one rank knows is broadcast before it decides anything. Only rank 0 touches `output_dir`.

mod answers;
mod base;
mod completions;
mod evaluator;
mod guard;
mod host_copy;
pub(super) mod int8;
mod loader;
mod output_dir;
mod pinning;
mod pissa;
mod ranks;
mod replay;
pub(super) mod replica;
mod result;
mod rollout;
mod saver;
mod start;
pub(super) mod state;
pub(super) mod step;

use anyhow::{Result, bail, ensure};

use super::setup::Setup;
use crate::args::Interval;
use crate::report::Status;
use crate::store::run_folder::RunFolder;
use evaluator::Evaluator;
use guard::{Guard, Health};
use int8::Int8Check;
use loader::DataLoader;
pub use ranks::{compare_arguments, plan_memory};
pub use start::{Run, earlier_commit, earlier_data, keep_global_batch};
use state::Halt;
pub use state::RunEnd;

const STEPS_BETWEEN_DEVICE_CHECKS: u64 = 1000;

impl Run<'_> {
    /// Runs to the end, or until a rank gets a signal.
    pub fn complete(mut self) -> Result<RunEnd> {
        let end = self.train_and_evaluate();
        let Self { setup, mut replica, mut saver, completer, .. } = self;
        drop(completer);
        let end = end.map_err(|error| match error.is::<Halt>() {
            true => error,
            false => saver.name_healthy_checkpoint(&mut replica, error),
        });
        let folder = saver.folder.as_mut();
        match &end {
            Ok(RunEnd::Finished) => replica.reporter.refresh(Status::Finished, folder),
            Ok(RunEnd::Signal(_, why)) => replica.reporter.refresh(Status::Stopped(why), folder),
            Err(error) => replica.reporter.refresh(Status::Failed(&format!("{error:#}")), folder),
        }
        if setup.plan.run.train && matches!(end, Ok(RunEnd::Finished)) {
            saver.folder.iter_mut().try_for_each(RunFolder::finish)?;
            // A script that goes on would take what is in `output_dir` for this run's result.
            if let Some(fallback) = saver.fallback_dir() {
                bail!(
                    "{} was removed, or taken by another run. The result was saved in {} instead",
                    setup.plan.saving.output_dir.display(),
                    fallback.display()
                );
            }
        }
        end
    }

    fn train_and_evaluate(&mut self) -> Result<RunEnd> {
        self.replica.check_device()?;
        let int8 = self.setup.data.train.as_ref().filter(|_| self.setup.job.spec.int8);
        let int8 = int8.map(Int8Check::new);
        int8.iter().try_for_each(|check| check.start(&mut self.replica))?;
        let [train, eval, test] =
            loader::load_splits(self.setup, &mut self.replica, &mut self.saver)?;
        let evaluator = Evaluator::new(self.setup, eval, test);
        if let Some(train) = train {
            let guard = Guard::new(self.setup, &train, int8);
            if let Err(error) = self.train(DataLoader::new(self.setup, train), guard, &evaluator) {
                let halt = error.downcast::<Halt>()?;
                return halt.end(&self.saver.save_and_stop(&mut self.replica)?);
            }
            let updates = self.replica.state.updates;
            ensure!(updates > 0, "every step was skipped, so nothing was trained");
            self.step.report_throughput(&mut self.replica);
            self.saver.save_result(&mut self.replica)?;
        } else {
            evaluator.evaluate(&mut self.replica, self.completer.as_mut())?;
        }
        let Self { setup, replica, saver, completer, .. } = self;
        match evaluator.predict(replica, completer.as_mut(), saver.folder.as_mut()) {
            Err(error) if setup.plan.run.train => error
                .downcast::<Halt>()?
                .end("Stopped while predicting; the trained result is saved."),
            end => end,
        }
    }

    /// After a [`Halt`], the run can be saved as it is.
    fn train(
        &mut self,
        mut loader: DataLoader,
        mut guard: Guard,
        evaluator: &Evaluator,
    ) -> Result<()> {
        if self.replica.state.owes_evaluation {
            self.after_step(&mut guard, evaluator)?;
        }
        while self.replica.state.has_steps_left(self.setup.steps) {
            let replica = &mut self.replica;
            if let Some(signal) = replica.group.signal()? {
                bail!(Halt::Signal(signal));
            }
            if !replica.state.has_baseline {
                if replica.state.rollbacks == 0 {
                    evaluator.evaluate(replica, self.completer.as_mut())?;
                }
                guard.assess(replica, false)?;
                replica.state.has_baseline = true;
            }
            let applied = match self.completer.as_mut().zip(self.setup.rollouts()) {
                Some((completer, rollouts)) => {
                    rollout::train_step(&mut self.step, replica, &mut loader, completer, rollouts)
                }
                None => self.step.run(replica, |step| loader.samples(step)),
            };
            if self.step.replayer.has_given_up() {
                // No doubtful update was applied, so the state before this step is worth keeping.
                self.saver.try_save(replica, replica.state.updates == 0, false)?;
            }
            if !applied? {
                guard::count_skip(replica, &loader.name_records(replica.state.step - 1))?;
            }
            self.after_step(&mut guard, evaluator)?;
        }
        Ok(())
    }

    /// Evaluates, probes and saves, each when it is due.
    fn after_step(&mut self, guard: &mut Guard, evaluator: &Evaluator) -> Result<()> {
        let Self { setup: Setup { plan, steps, .. }, replica, saver, completer, .. } = self;
        let step = replica.state.step;
        let earlier_best = replica.reporter.state().best().cloned();
        replica.state.owes_evaluation = true;
        let improved = evaluator.is_due(step)
            && evaluator.evaluate_and_compare(replica, completer.as_mut())?;
        replica.state.owes_evaluation = false;
        let ends = !replica.state.has_steps_left(*steps);
        let saves = steps.is_due(plan.saving.every, step)
            || (ends && plan.saving.every != Interval::Never)
            || (improved && plan.evaluation.load_best_at_end);
        let skipped = replica.state.skips_in_a_row > 0;
        let probes = saves || ends || skipped || replica.state.wants_probe();
        let health = if probes { guard.assess(replica, ends)? } else { Health::Unknown };
        if saves || ends || step.is_multiple_of(STEPS_BETWEEN_DEVICE_CHECKS) {
            replica.check_device()?;
        }
        if let Health::Diverged(evidence) = health {
            return guard.roll_back(replica, saver, &evidence);
        }
        if saves || saver.should_retry(replica.group)? {
            let saved = saver.try_save(replica, health == Health::Healthy, improved)?;
            // Weights that were not saved cannot be the result.
            if !saved && plan.evaluation.load_best_at_end && !ends {
                replica.reporter.set_best(earlier_best);
            }
        }
        Ok(())
    }
}
