//! `trainer`: the run itself.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use clap::{ArgMatches, Command};

use super::flags::{plan, training_keys};
use super::{Failure, Outcome, Phase, push};
use crate::args::{Plan, PushArgs};
use crate::backend::Device;
use crate::dist::{self, ProcessGroup, ProcessRole, RankConfig};
use crate::report::Reporter;
use crate::train::fetch::fetch_weights;
use crate::train::hardware::Hardware;
use crate::train::run::{self, Run, RunEnd};
use crate::train::setup::Setup;
use crate::train::shape::MemoryPlan;

pub fn command() -> Command {
    Command::new("train").about("Train; the command when none is named").arg(training_keys())
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let began = Instant::now();
    let plan = plan(matches)?;
    let role = ProcessRole::find(&plan.launch, || Ok(Hardware::gpus(plan.device)?.len()));
    match role.preparing()? {
        ProcessRole::Single => train(plan, &ProcessGroup::single(), began),
        ProcessRole::Launcher(machine) => {
            std::process::exit(dist::launch(&machine).running()?.into())
        }
        ProcessRole::Rank(config) => {
            let output_dir = plan.saving.output_dir.clone();
            // SAFETY: only arguments have been read so far, which starts no thread.
            unsafe { as_rank(&config, &output_dir, |group| train(plan, group, began)) }
        }
    }
}

/// Joins the other ranks, does `work` and ends the process with them.
///
/// # Safety
/// As for [`ProcessGroup::join`].
pub unsafe fn as_rank(
    config: &RankConfig,
    folder: &Path,
    work: impl FnOnce(&ProcessGroup) -> Outcome,
) -> Outcome {
    // SAFETY: promised by the caller.
    let group = unsafe { ProcessGroup::join(config, folder, Failure::announce) }.preparing()?;
    let outcome = work(&group);
    match &outcome {
        Ok(()) => group.leave(0, String::new()),
        Err(Failure { status, error }) => group.leave(*status, format!("{error:#}")),
    }
    outcome
}

fn train(plan: Plan, group: &ProcessGroup, began: Instant) -> Outcome {
    let mut reporter = if group.is_main() { Reporter::new(&plan) } else { Reporter::silent(&plan) };
    let pusher = push::open_for_run(&plan, group).preparing()?;
    let (setup, memory, device) = prepare(plan, group, &mut reporter).preparing()?;
    let mut run = Run::start(&setup, memory, device, group, &mut reporter, began).preparing()?;
    let pushing = pusher.zip(setup.plan.push.as_ref());
    if let (Some(run), Some((pusher, PushArgs { every_save: true, .. }))) = (&mut run, &pushing) {
        run.on_checkpoint(pusher.on_checkpoint());
    }
    // Until here a signal simply ends the run, since there is nothing to save.
    if setup.plan.run.train {
        group.defer_signals().running()?;
    }
    match run.map(Run::complete).transpose().running()? {
        None | Some(RunEnd::Finished) => pushing.map_or(Ok(()), |(pusher, args)| {
            push::finish_run(pusher, args, &setup.plan.saving.output_dir, group)
        }),
        Some(RunEnd::Signal(number, advice)) => Err(Failure::signal(number, advice)),
    }
}

/// The quick checks come first: the arguments, then the links, the data, the memory and the weights.
fn prepare(
    mut plan: Plan,
    group: &ProcessGroup,
    reporter: &mut Reporter,
) -> Result<(Setup, MemoryPlan, Device)> {
    let mut hardware = Hardware::find_share(plan.device, group.share_of_machine()?)?;
    let mut device = hardware.open()?;
    run::compare_arguments(&plan, &hardware, group)?;
    if group.world.size > 1 {
        group.connect(&mut device)?.into_iter().for_each(|warning| reporter.say(warning));
        hardware.measure_again()?;
    }
    let commit = group.on_main(|| Ok(run::earlier_commit(&plan)))?;
    plan.data.earlier = group.on_main(|| Ok(run::earlier_data(&plan)))?;
    let new_setup = || Setup::new(commit, plan, hardware, group.world, group, reporter);
    let mut setup = group.local_main_first(dist::RankPhase::PreparingData, new_setup)?;
    run::keep_global_batch(&mut setup, group, reporter)?;
    setup.check_rollouts()?;
    let mut forecast = run::plan_memory(&setup, group)?;
    reporter.say_section("Device and memory", setup.describe(&forecast));
    group
        .local_main_first(dist::RankPhase::Downloading, || fetch_weights(&mut setup.base, group))?;
    if let Some(note) = setup.train_stop_tokens()? {
        forecast = run::plan_memory(&setup, group)?;
        reporter.say(format!("note: {note}"));
        reporter.say_section("Device and memory", setup.describe(&forecast));
    }
    setup.serving_note()?.into_iter().for_each(|note| reporter.say_result_note(note));
    Ok((setup, forecast.plan, device))
}
