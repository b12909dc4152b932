//! `trainer check`: all that a run would say before it loads a weight, and a look at its examples.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{ArgMatches, Command, value_parser};

use super::flags::{flag, plan_without_inputs, text, training_keys};
use super::{Outcome, Phase, written_notes};
use crate::args::{Data, MemoryArgs, Plan};
use crate::backend::cuda::CardModel;
use crate::data::Dataset;
use crate::dist::{MachineShare, ProcessGroup, ProcessRole, World};
use crate::report::Reporter;
use crate::store::durable::parent_of;
use crate::store::ownership::write_alone;
use crate::text::Template;
use crate::train::assumed::set_absent_data_aside;
use crate::train::hardware::Hardware;
use crate::train::memory::{Forecast, Planner};
use crate::train::run::{earlier_commit, earlier_data, keep_global_batch};
use crate::train::setup::Setup;

const EXAMPLES_SHOWN: usize = 2;

pub fn command() -> Command {
    let dump = flag("dump", "FILE", "Write the examples as pre-tokenised JSON Lines");
    Command::new("check")
        .about("Show the plan, the data and the memory forecast; loads no weights")
        .arg(dump.value_parser(value_parser!(PathBuf)))
        .arg(flag(
            "gpu",
            "NAME",
            "Plan for a card that need not be here, such as T4, 4090 or A100-80GB",
        ))
        .arg(training_keys())
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let plan = plan_without_inputs(matches)?;
    let card = text(matches, "gpu").map(CardModel::named).transpose().preparing()?;
    check(plan, card, matches.get_one::<PathBuf>("dump")).preparing()
}

fn check(
    mut plan: Plan,
    card: Option<&'static CardModel>,
    dump_path: Option<&PathBuf>,
) -> Result<()> {
    let is_assumed = card.is_some() && dump_path.is_none() && set_absent_data_aside(&mut plan);
    if !is_assumed || plan.model.name_or_path.is_empty() {
        plan.require_inputs()?;
    }
    let gpus = || Ok(if card.is_some() { 1 } else { Hardware::gpus(plan.device)?.len() });
    let (ranks, here) = ProcessRole::find(&plan.launch, gpus)?.ranks();
    let hardware = match card {
        Some(card) => Hardware::NamedGpu(card),
        None => Hardware::find_share(plan.device, MachineShare::first_of(here))?,
    };
    let group = ProcessGroup::single();
    let mut reporter = Reporter::new(&plan);
    let world = World { rank: 0, size: ranks };
    plan.data.earlier = earlier_data(&plan);
    let mut setup =
        Setup::new(earlier_commit(&plan), plan, hardware, world, &group, &mut reporter)?;
    keep_global_batch(&mut setup, &group, &mut reporter)?;
    setup.check_rollouts()?;
    if !is_assumed {
        show_examples(&setup, dump_path)?;
    }

    let forecast =
        if card.is_some() { setup.planner().plan() } else { plan_here_or_elsewhere(&setup) };
    forecast.iter().for_each(|forecast| println!("{}", setup.describe(forecast)));
    // These help most when the run does not fit.
    if card.is_some() {
        print_limits(&setup.planner())?;
    }
    forecast?;
    setup.serving_note()?.into_iter().for_each(|note| println!("note: {note}"));
    if !setup.hardware.is_gpu() {
        println!("For a GPU's forecast, add for example --gpu 4090.");
    }
    Ok(())
}

/// The run may be meant for a larger machine, so only a stated limit can fail the check.
fn plan_here_or_elsewhere(setup: &Setup) -> Result<Forecast> {
    let MemoryArgs { max_bytes, max_host_bytes, .. } = setup.plan.memory;
    let here = setup.planner();
    let budget = max_bytes.or(here.budget);
    let host_budget = max_host_bytes.or(here.host_budget.filter(|_| max_bytes.is_none()));
    match (Planner { budget, host_budget, ..here }).plan() {
        Err(error) if max_bytes.is_none() => {
            println!("note: On this machine, {error:#}.");
            Planner { budget: None, host_budget: max_host_bytes, ..here }.plan()
        }
        planned => planned,
    }
}

fn print_limits(planner: &Planner) -> Result<()> {
    let size = |forecast: Forecast| match forecast.host_total() {
        0 => ByteSize(forecast.total()).to_string(),
        host => {
            format!("{}, with {} pinned on the host", ByteSize(forecast.total()), ByteSize(host))
        }
    };
    println!("least      {}", size(planner.leanest()?));
    println!("fastest    {}", size(planner.fastest()?));
    let Some(length) = planner.longest_sequence()? else {
        println!("longest    no sequence fits");
        return Ok(());
    };
    let job = planner.job.with_sequences_of(length);
    println!(
        "longest    {length} tokens, in {}",
        size(Planner { job: &job, ..*planner }.leanest()?)
    );
    Ok(())
}

fn show_examples(setup: &Setup, dump_path: Option<&PathBuf>) -> Result<()> {
    let data = &setup.data;
    let lengths = data.tally.train.as_ref().or(data.tally.eval.as_ref());
    lengths.into_iter().for_each(|lengths| println!("\n{}", lengths.histogram));
    let sets = Vec::from_iter([&data.train, &data.eval, &data.predict].into_iter().flatten());
    let examples = sets.first().context("there are no examples")?;
    println!(
        "\n{}\n",
        examples.preview(EXAMPLES_SHOWN, setup.template.as_ref().map(Template::tokenizer))?
    );
    if let Some(grpo) = &setup.plan.grpo {
        println!("{}\n", crate::reward::preview(&grpo.rewards, examples)?);
    }
    if let Some(path) = dump_path {
        dump(examples, &sets, &setup.plan.data, path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn dump(examples: &Dataset, all_sets: &[&Dataset], data: &Data, path: &Path) -> Result<()> {
    let is = |file: &Path, real: &Path| file.canonicalize().is_ok_and(|file| file == real);
    if let Ok(existing) = path.canonicalize() {
        let mut sources = all_sets.iter().flat_map(|set| set.paths());
        ensure!(!sources.any(|file| is(file, &existing)), "it is one of the data files");
    }
    let folder = parent_of(path).canonicalize()?;
    for source in [&data.train, &data.eval, &data.test].into_iter().flat_map(|it| &it.files) {
        ensure!(
            !folder.ancestors().any(|above| is(source, above)),
            "it lies in the data folder {}, where the next run would read it as data; name a file \
             outside it",
            source.display()
        );
    }
    let notes = written_notes();
    write_alone(path, notes.as_deref(), |file| examples.dump(file))
}
