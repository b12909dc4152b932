//! Starts a run: finds an earlier start of it in `output_dir`, and loads the weights or a checkpoint.
//!
//! Nothing in `output_dir` is changed until the weights have loaded, so bad input costs no results.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::base::{ALL_WEIGHTS, short, sum_weights};
use super::completions::Completer;
use super::output_dir::Cleanup;
use super::pinning;
use super::ranks::{agree_on_plan, compare_loaded_model};
use super::replica::Replica;
use super::result::check_disk_space;
use super::saver::{Saver, restore};
use super::state::{self, RunState};
use super::step::TrainStep;
use crate::args::{EarlierData, Plan, Resume};
use crate::backend::Device;
use crate::dist::{ProcessGroup, RankPhase};
use crate::model::checkpoint::TensorFiles;
use crate::model::read_json;
use crate::report::{CheckpointLog, PREDICTION_FILE, Reporter, STATE_FILE, TrainerState};
use crate::store::checkpoint::Checkpoint;
use crate::store::durable::parent_of;
use crate::store::ownership::set_aside;
use crate::store::run_folder::{Identity, RunFolder};
use crate::train::setup::Setup;
use crate::train::shape::MemoryPlan;

const TRAINING_DATA: &str = "the training data";
const CONTINUED: &str = "the checksum of the continued adapter";
const WEIGHTS: &str = "the model's weights";

/// What rank 0 finds in `output_dir`.
#[derive(Default)]
struct EarlierRun {
    folder: Option<RunFolder>,
    is_finished: bool,
    resumed: Option<(Checkpoint, RunState)>,
    cleanup: Cleanup,
}

impl EarlierRun {
    fn find(
        setup: &Setup,
        identity: &mut Identity,
        group: &ProcessGroup,
        reporter: &mut Reporter,
    ) -> Result<Self> {
        let plan @ Plan { saving, .. } = &setup.plan;
        let mut folder = RunFolder::lock(&saving.output_dir)?;
        let mut resumed = None;
        if plan.run.train {
            // Otherwise an edited base shows as it loads, and the run is refused then.
            let is_known = folder.identity().is_some_and(|it| it.0.contains_key(ALL_WEIGHTS));
            if is_known && folder.may_hold(identity) && (folder.is_finished() || saving.overwrite) {
                identity.0.insert(ALL_WEIGHTS.into(), sum_weights(setup, group)?);
            }
            let predicted = !plan.predicts
                || folder.path().join(PREDICTION_FILE).exists()
                    && !folder.describes_another(PREDICTION_FILE.as_ref());
            let goes_back = newly_named(&folder, identity, &saving.resume).is_some();
            if folder.holds_finished(identity) && predicted && !goes_back {
                let shown = saving.output_dir.display();
                reporter.say(format!("{shown} holds this run, finished; nothing was changed."));
                return Ok(Self { is_finished: true, ..Self::default() });
            }
            resumed = find_checkpoint(&folder, identity, &saving.resume, reporter)?;
        } else if !measures_result(&folder, setup, identity) {
            let sums = [WEIGHTS, CONTINUED].iter().filter_map(|&key| identity.0.get(key).cloned());
            folder.measure(sums.collect());
        }
        let checkpoint = resumed.as_ref().map(|(checkpoint, _)| checkpoint);
        let cleanup = Cleanup::find(&mut folder, setup, identity, checkpoint, reporter)?;
        Ok(Self { folder: Some(folder), is_finished: false, resumed, cleanup })
    }
}

/// Whether a run that only evaluates has the adapter or model that was trained in its folder.
fn measures_result(folder: &RunFolder, setup: &Setup, identity: &Identity) -> bool {
    let is_here = |path: &Path| path.canonicalize().ok() == folder.path().canonicalize().ok();
    folder.identity().is_some_and(|trained| match &setup.continued {
        Some((_, adapter)) => is_here(adapter) && trained.0.get(WEIGHTS) == identity.0.get(WEIGHTS),
        None => is_here(setup.base.folder()),
    })
}

/// A run that is ready for its next step.
pub struct Run<'a> {
    pub(super) setup: &'a Setup,
    pub(super) replica: Replica<'a>,
    pub(super) step: TrainStep,
    pub(super) saver: Saver<'a>,
    pub(super) completer: Option<Completer<'a>>,
}

impl<'a> Run<'a> {
    /// `None` when the folder holds this run already, finished. `began` is when the command started.
    pub fn start(
        setup: &'a Setup,
        memory: MemoryPlan,
        mut device: Device,
        group: &'a ProcessGroup,
        reporter: &'a mut Reporter,
        began: Instant,
    ) -> Result<Option<Self>> {
        group.enter(RankPhase::Starting);
        let plan = &setup.plan;
        let mut identity = identify(setup, group)?;
        let found =
            group.is_main().then(|| EarlierRun::find(setup, &mut identity, group, reporter));
        let EarlierRun { mut folder, is_finished, resumed, cleanup } =
            found.transpose()?.unwrap_or_default();
        let (resumed, earlier) = resumed.unzip();
        let (is_finished, earlier) = group.on_main(|| Ok((is_finished, earlier)))?;
        if is_finished {
            return Ok(None);
        }

        let completer = Completer::start(setup, group)?;
        let resumes = earlier.is_some();
        let mut state = earlier.unwrap_or_else(|| RunState::new(setup, identity.clone(), memory));
        state.process_batch = plan.run.global_batch(1);
        state.base_commit = setup.base.commit().map(str::to_owned);
        // An earlier release knew fewer keys.
        let known = std::mem::replace(&mut state.identity, identity.clone());
        state.identity.0.extend(known.0);
        let job = setup.planned_job(state.widened);
        let planner = setup.planner_for(&job);
        let memory = if state.widened { agree_on_plan(planner, group)?.plan } else { memory };
        // The earlier plan gives the earlier bits.
        if state.memory != memory
            && group.all_gather(planner.allows(state.memory)?)?.contains(&false)
        {
            state.memory = memory;
        }
        let forecast = planner.forecast(state.memory)?;
        if state.memory != memory {
            reporter.say(format!("note: The run keeps its checkpoint's memory plan, {forecast}"));
        }
        let job = if state.widened { setup.widened_job() } else { setup.job.clone() };
        let (engine, forecast) =
            pinning::allocate(&mut device, group, reporter, planner, &job, forecast)?;
        state.memory = forecast.plan;
        let mut replica = Replica::new(plan, Some(setup), group, reporter, device, engine, state);
        replica.planned_bytes = setup.hardware.is_gpu().then_some(forecast.total());
        if plan.run.train && group.is_main() {
            check_disk_space(setup, &replica.engine.model)?;
        }
        if resumes { replica.load_stored() } else { replica.load_start() }?;
        compare_loaded_model(&mut replica)?;
        let mut log = TrainerState::new(setup.steps.total);
        resumed
            .iter()
            .for_each(|it| replica.reporter.say(format!("Resuming from {}.", it.path.display())));
        if resumes {
            log = restore(&mut replica, resumed.as_ref())?;
        }
        if resumed.as_ref().is_some_and(|it| !complete_log(&mut log, it, &plan.saving.output_dir)) {
            replica.reporter.say(
                "note: The start of the log stayed in the folder that this checkpoint came from, so \
                 the reports begin later. Training is not affected.",
            );
        }

        group.barrier()?;
        if let Some(folder) = &mut folder {
            cleanup.apply(folder, replica.reporter)?;
            if plan.run.train {
                let resume = &plan.saving.resume;
                // Otherwise the same command again would continue from what the user went back on.
                if newly_named(folder, &identity, resume).is_some() {
                    let all = Checkpoint::all_in(folder.path())?;
                    let mut later = all.iter().filter(|it| it.step() > replica.state.step);
                    later.try_for_each(|it| set_aside(&it.path).map(drop))?;
                }
                folder.begin(&replica.state.identity, setup.base.commit(), resume.path())?;
            }
        }
        replica.reporter.open(log, folder.as_mut())?;
        let saver = Saver::new(setup, folder, resumed);
        if let Some(name) = replica.reporter.log_name() {
            group.log_ending_in(saver.output_dir().join(name));
        }
        let step = TrainStep::new(setup.steps, Some(began));
        Ok(Some(Self { setup, replica, step, saver, completer }))
    }
}

/// Gives a checkpoint's log its start, from whichever file near it has that. False if none has.
fn complete_log(log: &mut TrainerState, checkpoint: &Checkpoint, output_dir: &Path) -> bool {
    let folders = [parent_of(&checkpoint.path), output_dir];
    let siblings = folders.iter().flat_map(|it| Checkpoint::paths_in(it).unwrap_or_default());
    let checkpoints = [checkpoint.path.clone()].into_iter().chain(siblings);
    let of_runs = folders.iter().filter_map(|folder| read_json(&folder.join(STATE_FILE)).ok());
    log.complete(checkpoints.filter_map(|it| CheckpointLog::read(&it)).chain(of_runs))
}

/// A run that goes on with another number of ranks keeps the batch that it began with, as long as
/// the batch of one process is still what it was. `trainer check` passes a group of one.
pub fn keep_global_batch(
    setup: &mut Setup,
    group: &ProcessGroup,
    reporter: &mut Reporter,
) -> Result<()> {
    let earlier = group.on_main(|| Ok(earlier_global_batch(setup)))?;
    let Some(batch) = earlier.filter(|&batch| batch != setup.global_batch) else { return Ok(()) };
    reporter.say(format!(
        "note: The run began with another number of ranks, and keeps its global batch of {batch} \
         examples instead of {}.",
        setup.global_batch
    ));
    setup.set_global_batch(batch);
    Ok(())
}

/// The commit that an earlier start of this run took its base from. The Hub's `main` may have moved.
pub fn earlier_commit(plan: &Plan) -> Option<String> {
    earlier_start(plan)?.1
}

/// The same for its data. Hub datasets' commits are among the entries of its identity.
pub fn earlier_data(plan: &Plan) -> EarlierData {
    let entries = earlier_start(plan).map(|(identity, _)| identity.0).unwrap_or_default();
    let fingerprint = entries.get(TRAINING_DATA).map(|it| it.trim_start_matches('#').to_owned());
    EarlierData { commits: entries, fingerprint }
}

fn earlier_start(plan: &Plan) -> Option<(Identity, Option<String>)> {
    let named = plan.saving.resume.path().map(|path| path.join(state::FILE));
    let named = named.and_then(|file| read_json::<RunState>(&file).ok());
    let named = named.map(|state| (state.identity, state.base_commit));
    let earlier = named.or_else(|| RunFolder::peek(&plan.saving.output_dir));
    earlier.filter(|(earlier, _)| Identity(plan.identity()).difference(earlier).is_none())
}

fn earlier_global_batch(setup: &Setup) -> Option<usize> {
    let plan @ Plan { saving, .. } = &setup.plan;
    let train = setup.data.train.as_ref().filter(|_| plan.run.train)?;
    let mut paths = Vec::from_iter(saving.resume.path().map(Path::to_owned));
    paths.extend(Checkpoint::paths_in(&saving.output_dir).unwrap_or_default());
    let earlier: RunState = paths.iter().find_map(|it| read_json(&it.join(state::FILE)).ok())?;
    let mut identity = Identity(plan.identity());
    identity.0.insert(TRAINING_DATA.into(), short(train.fingerprint()));
    let goes_on = identity.difference(&earlier.identity).is_none()
        && earlier.process_batch == plan.run.global_batch(1);
    goes_on.then_some(earlier.global_batch.max(1))
}

/// Data and weights count by their contents, wherever they lie, and all ranks must have the same.
fn identify(setup: &Setup, group: &ProcessGroup) -> Result<Identity> {
    let mut contents = BTreeMap::new();
    let mut add = |key: &str, hash: String| contents.insert(key.to_owned(), short(hash));
    let base = setup.base.folder();
    add("the model's config", blake3::hash(&std::fs::read(base.join("config.json"))?).to_string());
    add(WEIGHTS, TensorFiles::open(base)?.fingerprint()?.to_string());
    if let Some(train) = &setup.data.train {
        add(TRAINING_DATA, train.fingerprint());
    }
    if let Some((adapter, _)) = &setup.continued {
        add("the continued adapter", adapter.fingerprint()?.to_string());
        add(CONTINUED, adapter.content_hash()?.to_string());
    }
    // Losses on other held-out records cannot be compared with the best so far.
    let evaluation = &setup.plan.evaluation;
    let decides = evaluation.load_best_at_end || evaluation.early_stopping.is_some();
    if let Some(eval) = setup.data.eval.as_ref().filter(|_| decides) {
        add("the evaluation data", eval.fingerprint());
    }
    let mut identity = Identity(setup.plan.identity());
    identity.0.insert("the global batch".into(), setup.global_batch.to_string());
    identity.0.extend(contents.clone());
    identity.0.extend(setup.data.commits.clone());

    let held_out =
        [("the evaluation data", &setup.data.eval), ("the test data", &setup.data.predict)];
    for (key, set) in held_out {
        contents.extend(set.iter().map(|set| (key.into(), short(set.fingerprint()))));
    }
    group.require_same(contents)?;
    Ok(identity)
}

/// The checkpoint that the arguments name, unless the same command has already gone on from it.
fn newly_named<'a>(
    folder: &RunFolder,
    identity: &Identity,
    resume: &'a Resume,
) -> Option<&'a Path> {
    resume.path().filter(|path| !folder.has_resumed_from(identity, path))
}

fn read_named(path: &Path, identity: &Identity) -> Result<(Checkpoint, RunState)> {
    let hint = "to train on from its weights alone, give it as adapter_name_or_path instead";
    let unusable = || format!("cannot resume from {}; {hint}", path.display());
    let found = Checkpoint::open(path).and_then(state::read).with_context(unusable)?;
    if let Some(difference) = identity.difference(&found.1.identity) {
        bail!("{} belongs to a different run: {difference}; {hint}", path.display());
    }
    Ok(found)
}

/// The checkpoint to continue from: the one asked for, or else the newest that is intact.
fn find_checkpoint(
    folder: &RunFolder,
    identity: &Identity,
    resume: &Resume,
    reporter: &mut Reporter,
) -> Result<Option<(Checkpoint, RunState)>> {
    if newly_named(folder, identity, resume).is_none() && folder.may_hold(identity) {
        for path in Checkpoint::paths_in(folder.path())? {
            let opened = Checkpoint::open(&path);
            opened.iter().try_for_each(Checkpoint::check_version)?;
            match opened.and_then(state::read) {
                Ok(found) if identity.difference(&found.1.identity).is_none() => {
                    return Ok(Some(found));
                }
                Ok(_) => {}
                // With no record of ours in the folder, it is another program's checkpoint.
                Err(_) if folder.identity().is_none() => {}
                Err(error) => reporter
                    .say(format!("{} is damaged and is passed over: {error:#}", path.display())),
            }
        }
    }
    if let Some(path) = resume.path() {
        return read_named(path, identity).map(Some);
    }
    ensure!(
        *resume == Resume::Auto,
        "resume_from_checkpoint is set, but {} holds no intact checkpoint of this run{}",
        folder.path().display(),
        (folder.identity().and_then(|earlier| identity.difference(earlier)))
            .map_or(String::new(), |difference| format!(": {difference}"))
    );
    Ok(None)
}
