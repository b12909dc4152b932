//! The object through which a run reports. It keeps the state and updates every output from it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use super::console::{Console, Throughput};
use super::curves::History;
use super::format::{clock, listed};
use super::logs::{self, Logs};
use super::mlflow::{self, Tracker};
use super::results::Results;
use super::state::numbers;
use super::{
    Best, Event, EventKind, GeneratedAnswer, LogEntry, Mark, Status, StepReport, TrainerState,
    card, page, results, steps, tensorboard,
};
use crate::args::{Plan, SAVED_FILE as ARGUMENTS};
use crate::data::Tally;
use crate::store::durable::{parent_of, pretty};
use crate::store::run_folder::RunFolder;

pub const STATE: &str = "trainer_state.json";
/// From so many log entries on, the state takes long to write. A save then rewrites it only if the
/// run has gone on for `PAUSE_FACTOR` times as long as the last writing took.
const LONG_LOG: usize = 1000;
const PAUSE_FACTOR: u32 = 50;

/// Until `open` it only prints. After that, an output that cannot be written gives one warning and
/// never ends the run.
pub struct Reporter {
    plan: Plan,
    state: TrainerState,
    info: page::RunInfo,
    /// `None` on the ranks that do not report.
    console: Option<Console>,
    logs: Option<Logs>,
    tracker: Option<Tracker>,
    /// Relative if it lies in `output_dir`.
    events_path: Option<PathBuf>,
    unusual_places: BTreeSet<PathBuf>,
    /// Lines printed before `train.log` was opened.
    unlogged: Vec<String>,
    throughput: Throughput,
    clock: Instant,
    next_refresh: Instant,
    has_warned: bool,
    last_note: Option<String>,
    /// Further entries of `train_results.json`.
    added_results: Vec<(&'static str, f64)>,
}

impl Reporter {
    pub fn new(plan: &Plan) -> Self {
        Self { console: Some(Console::default()), ..Self::silent(plan) }
    }

    /// Keeps the state as `new` does, and neither prints nor writes.
    pub fn silent(plan: &Plan) -> Self {
        let events = plan.logging.tensorboard.as_ref().and_then(|folder| {
            let inside = folder.strip_prefix(&plan.saving.output_dir).map(Path::to_owned);
            inside.or_else(|_| std::path::absolute(folder)).ok()
        });
        Self {
            plan: plan.clone(),
            state: TrainerState::default(),
            info: page::RunInfo::default(),
            console: None,
            logs: None,
            tracker: None,
            events_path: events.map(|folder| folder.join(tensorboard::file_name())),
            unusual_places: BTreeSet::new(),
            unlogged: Vec::new(),
            throughput: Throughput::default(),
            clock: Instant::now(),
            next_refresh: Instant::now(),
            has_warned: false,
            last_note: None,
            added_results: Vec::new(),
        }
    }

    /// The files that it will write in `output_dir`, except TensorBoard's, whose name is unique.
    pub fn files(&self) -> Vec<PathBuf> {
        let of_training =
            [logs::ENTRIES, steps::FILE, STATE, ARGUMENTS, page::FILE, card::FILE, results::TRAIN];
        let mut names = vec![logs::TEXT, results::ALL];
        names.extend(of_training.into_iter().filter(|_| self.plan.run.train));
        names.extend(self.plan.evaluation.enabled.then_some(results::EVAL));
        names.extend(self.plan.predicts.then_some(results::PREDICT));
        names.into_iter().map(PathBuf::from).collect()
    }

    /// The path of `train.log` within the folder, once it is open.
    pub fn log_name(&self) -> Option<&Path> {
        self.logs.as_ref().map(|logs| logs.text_name.as_path())
    }

    pub fn state(&self) -> &TrainerState {
        &self.state
    }

    /// Prints the text, and keeps it in `train.log`.
    pub fn say(&mut self, text: impl AsRef<str>) {
        let text = text.as_ref();
        let Some(console) = &self.console else { return };
        console.line(text);
        match self.logs {
            Some(_) => self.log(|logs, _| logs.line(text)),
            None => self.unlogged.push(text.into()),
        }
    }

    pub fn say_plan(&mut self) {
        self.say(self.plan.to_string());
        for notice in self.plan.notices.clone() {
            self.say(format!("note: {notice}"));
        }
        if self.plan.logging.mlflow_run.is_some() {
            self.say(match mlflow::Settings::from_environment() {
                Ok(settings) => format!("note: {}", settings.notice()),
                Err(error) => format!("warning: Nothing is sent to MLflow: {error}."),
            });
        }
    }

    /// Prints a note now and again as the run's last line, and adds it to the model card.
    pub fn say_result_note(&mut self, note: String) {
        self.say(format!("note: {note}"));
        self.last_note = Some(note);
    }

    pub fn say_tally(&mut self, tally: &Tally) {
        self.say(tally.to_string());
        self.info.tally = Some(tally.clone());
    }

    /// Prints the text, such as the memory plan, and adds it to the HTML report under `title`.
    pub fn say_section(&mut self, title: &str, text: String) {
        self.say(&text);
        self.info.sections.retain(|(earlier, _)| earlier != title);
        self.info.sections.push((title.into(), text));
    }

    /// Starts the progress bar and the clock from `state`. The rank that has the folder also opens
    /// the log files.
    pub fn open(&mut self, state: TrainerState, folder: Option<&mut RunFolder>) -> Result<()> {
        (self.state, self.clock) = (state, Instant::now());
        let (Some(console), Some(folder)) = (&mut self.console, folder) else { return Ok(()) };
        if self.plan.run.train && self.plan.logging.progress_bar {
            console.show_bar(self.state.global_step(), self.state.max_steps);
        }
        let beside_checkpoint =
            self.plan.saving.resume.path().map(|it| parent_of(it).join(steps::FILE));
        let earlier_steps =
            beside_checkpoint.filter(|it| it.is_file()).and_then(|it| File::open(it).ok());
        self.start_files(folder, earlier_steps)?;
        self.read_history();
        if let Some(name) = &self.plan.logging.mlflow_run
            && let Ok(settings) = mlflow::Settings::from_environment()
        {
            self.tracker = Some(Tracker::start(settings, name, &self.plan, &mut self.state));
        }
        Ok(())
    }

    pub fn move_to(&mut self, folder: &mut RunFolder) {
        let earlier_steps =
            self.logs.as_ref().and_then(|logs| logs.steps.as_ref()?.try_clone().ok());
        self.write(Some(folder), |this, folder| this.start_files(folder, earlier_steps));
    }

    fn read_history(&mut self) {
        let file = self.logs.as_ref().and_then(|logs| logs.steps.as_ref());
        let read =
            file.and_then(|it| History::read(it, &self.state, self.state.global_step()).ok());
        self.info.history = read.unwrap_or_else(|| History::of_log(&self.state));
    }

    fn start_files(&mut self, folder: &mut RunFolder, earlier_steps: Option<File>) -> Result<()> {
        let trains = self.plan.run.train;
        let mut logs = Logs::open(folder, self.events_path.as_deref(), trains)?;
        logs.restart(&self.state)?;
        if let Some(file) = &logs.steps {
            steps::resume(file, earlier_steps.as_ref(), &self.state)?;
        }
        self.unlogged.drain(..).try_for_each(|text| logs.line(&text))?;
        let place = logs.text_name.clone();
        self.logs = Some(logs);
        self.note_places(&[place]);
        if trains {
            self.put(folder, &[(ARGUMENTS, self.plan.to_json().as_bytes())])?;
        }
        Ok(())
    }

    /// Records a step. It gets a log entry if `is_due`, if it is the first and the plan asks for
    /// that, if it is the last, or if one of its values is not finite.
    pub fn step(&mut self, report: &StepReport, is_due: bool) {
        let total = self.state.max_steps;
        let is_due =
            is_due || report.step == total || report.step == 1 && self.plan.logging.first_step;
        self.state.train_runtime +=
            std::mem::replace(&mut self.clock, Instant::now()).elapsed().as_secs_f64();
        self.throughput.add(report);
        let entry = self.state.count(report, is_due);
        let record = steps::entry(report, &self.state);
        self.log(|logs, _| logs.step(&record));
        self.info.history.kept.add(&record);
        let console = self.console.as_mut();
        if let Some(line) =
            console.and_then(|it| it.step(report, entry.as_ref(), &self.throughput, total))
        {
            self.say(line);
        }
        if let Some(entry) = entry {
            let speed = self.throughput.tokens_per_second();
            let left = self.throughput.seconds_left(total.saturating_sub(report.step));
            self.log(|logs, state| logs.entry(state, &entry, Some((speed, left))));
            self.state.speeds.push((report.step, speed));
            self.keep(entry);
        }
        for line in self.tracker.as_mut().map(Tracker::lines).unwrap_or_default() {
            self.say(line);
        }
    }

    /// Logs an evaluation at the current step. Names are given in full: `eval_loss`.
    pub fn evaluation(&mut self, metrics: &[(impl AsRef<str>, f64)]) {
        let Mark { global_step: step, epoch, .. } = self.state.mark;
        let when = match self.plan.run.train {
            true => format!("step {step}/{}", self.state.max_steps),
            false => "evaluation".into(),
        };
        self.say(when + &listed(metrics));
        let entry = LogEntry { step, epoch, values: numbers(metrics) };
        self.log(|logs, state| logs.entry(state, &entry, None));
        self.info.history.kept.add(&entry);
        self.keep(entry);
    }

    fn keep(&mut self, entry: LogEntry) {
        self.tracker.iter().for_each(|tracker| tracker.entry(&entry));
        self.state.log_history.push(entry);
    }

    /// Keeps these answers of the current step for the HTML report.
    pub fn sample_answers(&mut self, answers: &[GeneratedAnswer]) {
        let best_step = self.state.best().map(|best| best.step);
        self.state.sample_answers.add(self.state.mark.global_step, best_step, answers);
    }

    pub fn add_result(&mut self, name: &'static str, value: f64) {
        self.added_results.push((name, value));
    }

    pub fn set_best(&mut self, best: impl Into<Option<Best>>) {
        self.state.mark.best = best.into().filter(|best| best.metric.is_finite());
    }

    pub fn event(&mut self, step: u64, kind: EventKind, message: String) {
        self.say(format!("step {step}: {message}"));
        let event = Event { step, kind, message };
        self.log(|logs, _| logs.event(&event));
        self.state.events.push(event);
    }

    /// Returns to an earlier `state().mark()`. Events stay, and later entries move to `rolled_back`.
    pub fn rewind(&mut self, mark: Mark) {
        self.state.rewind(mark);
        self.tracker.iter_mut().for_each(Tracker::count_rollback);
        self.log(Logs::restart);
        self.read_history();
    }

    /// Writes `predict_results.json`. Names are given in full: `predict_loss`.
    pub fn prediction(
        &mut self,
        metrics: &[(impl AsRef<str>, f64)],
        folder: Option<&mut RunFolder>,
    ) {
        self.say(format!("prediction{}", listed(metrics)));
        self.write(folder, |this, folder| {
            this.put_results(folder, results::PREDICT, &numbers(metrics))
        });
    }

    /// Writes `trainer_state.json` and `report.html`: at each save, and however the run ends. A
    /// finished run also gets its results and model card.
    pub fn refresh(&mut self, status: Status, mut folder: Option<&mut RunFolder>) {
        let has_ended = !matches!(status, Status::Running);
        if has_ended && let Some(console) = &mut self.console {
            console.hide_bar();
        }
        // The command prints this sentence as it exits.
        if let Status::Stopped(why) | Status::Failed(why) = status {
            self.log(|logs, _| logs.line(why));
        }
        let started = Instant::now();
        let pauses = self.state.log_history.len() > LONG_LOG && started < self.next_refresh;
        if self.plan.run.train && (has_ended || !pauses) {
            self.write(folder.as_deref_mut(), |this, folder| {
                let page = page::render(&this.plan, &this.state, &this.info, status);
                this.put(folder, &[(STATE, &pretty(&this.state)?), (page::FILE, page.as_bytes())])
            });
            self.next_refresh = Instant::now() + PAUSE_FACTOR * started.elapsed();
        }
        if let Status::Finished = status {
            self.write(folder.as_deref_mut(), Self::write_results);
        }
        if let Some(tracker) = self.tracker.take_if(|_| has_ended) {
            tracker.end(status).into_iter().for_each(|line| self.say(line));
        }
        if let (Status::Finished, Some(folder), true) = (status, &folder, self.plan.run.train) {
            self.say(self.closing_line(folder));
            if let Some(note) = &self.last_note {
                self.say(format!("note: {note}"));
            }
        }
        if has_ended {
            self.write(folder, |_, folder| folder.close_logs());
        }
    }

    fn write_results(&mut self, folder: &mut RunFolder) -> Result<()> {
        if let Some(entry) = results::final_evaluation(&self.plan, &self.state) {
            self.put_results(folder, results::EVAL, &results::of_evaluation(entry))?;
        }
        if self.plan.run.train {
            let mut figures = results::of_training(&self.state);
            figures.extend(numbers(&self.added_results));
            self.put_results(folder, results::TRAIN, &figures)?;
            let card = card::render(&self.plan, &self.state, self.last_note.as_deref());
            self.put(folder, &[(card::FILE, card.as_bytes())])?;
        }
        Ok(())
    }

    fn closing_line(&self, folder: &RunFolder) -> String {
        let tokens = self.state.mark.num_input_tokens_seen;
        let seconds = self.state.train_runtime;
        format!(
            "Trained {} steps on {tokens} tokens in {} ({:.0} tok/s). The plots are in {}",
            self.state.global_step(),
            clock(seconds),
            tokens as f64 / seconds,
            folder.path().join(folder.place_for(page::FILE.as_ref())).display()
        )
    }

    fn put(&mut self, folder: &mut RunFolder, files: &[(&str, &[u8])]) -> Result<()> {
        folder.write(files).map(|places| self.note_places(&places))
    }

    fn put_results(&mut self, folder: &mut RunFolder, name: &str, figures: &Results) -> Result<()> {
        // The evaluation is in the log already.
        if let Some(tracker) = self.tracker.as_ref().filter(|_| name != results::EVAL) {
            tracker.results(self.state.global_step(), figures.clone());
        }
        results::write(folder, name, figures).map(|places| self.note_places(&places))
    }

    /// Notes, once, where a report was written if its usual name was taken.
    fn note_places(&mut self, places: &[PathBuf]) {
        for place in places {
            if !self.files().contains(place) && self.unusual_places.insert(place.clone()) {
                let usual =
                    place.with_extension("").with_extension(place.extension().unwrap_or_default());
                self.say(format!(
                    "note: {} is not as trainer wrote it, and is left alone. The run's own is {}.",
                    usual.display(),
                    place.display()
                ));
            }
        }
    }

    fn log(&mut self, append: impl FnOnce(&mut Logs, &TrainerState) -> std::io::Result<()>) {
        if let Some(Err(error)) = self.logs.as_mut().map(|logs| append(logs, &self.state)) {
            self.warn(anyhow::Error::from(error).context("cannot write the logs"));
        }
    }

    fn write(
        &mut self,
        folder: Option<&mut RunFolder>,
        write: impl FnOnce(&mut Self, &mut RunFolder) -> Result<()>,
    ) {
        if let Some(folder) = folder.filter(|_| self.logs.is_some())
            && let Err(error) = write(self, folder)
        {
            self.warn(error);
        }
    }

    fn warn(&mut self, error: anyhow::Error) {
        if let Some(console) = self.console.as_ref().filter(|_| !self.has_warned) {
            console.line(&format!("warning: {error:#}; the reports will have gaps"));
            self.has_warned = true;
        }
    }
}
