//! The one object through which a run reports. It keeps the state, and every output in step with it.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use super::console::{Console, Pace};
use super::format::{clock, figure};
use super::logs::{self, Logs};
use super::state::numbers;
use super::{
    Best, Event, EventKind, LogEntry, Mark, Status, StepReport, TrainerState, card, page, results,
    tensorboard,
};
use crate::args::{Plan, SAVED_FILE as ARGUMENTS};
use crate::data::Tally;
use crate::store::durable;

pub const STATE: &str = "trainer_state.json";

/// Until `open`, it prints and writes no file. After it, an output that cannot be written costs one
/// warning and never the run.
pub struct Reporter {
    plan: Plan,
    state: TrainerState,
    facts: page::Facts,
    /// `None` on the ranks that do not report.
    console: Option<Console>,
    logs: Option<Logs>,
    events_path: Option<PathBuf>,
    /// What was said before there was a `train.log` to put it in.
    unlogged: Vec<String>,
    pace: Pace,
    clock: Instant,
    has_warned: bool,
    /// Further entries of `train_results.json`.
    added_results: Vec<(&'static str, f64)>,
}

impl Reporter {
    pub fn new(plan: &Plan) -> Self {
        Self { console: Some(Console::new()), ..Self::silent(plan) }
    }

    /// Keeps the state as `new` does, and neither prints nor writes.
    pub fn silent(plan: &Plan) -> Self {
        let events = plan.logging.tensorboard.as_ref();
        Self {
            plan: plan.clone(),
            state: TrainerState::default(),
            facts: page::Facts::default(),
            console: None,
            logs: None,
            events_path: events.map(|folder| folder.join(tensorboard::file_name())),
            unlogged: Vec::new(),
            pace: Pace::default(),
            clock: Instant::now(),
            has_warned: false,
            added_results: Vec::new(),
        }
    }

    /// Every file that it may write in `output_dir`, relative to that folder.
    pub fn files(&self) -> Vec<PathBuf> {
        let names = [logs::TEXT, logs::ENTRIES, STATE, ARGUMENTS, page::FILE].into_iter();
        let names = names.chain([results::TRAIN, results::EVAL, results::PREDICT, results::ALL]);
        let names = names.chain(card::may_write(self.folder()).then_some(card::FILE));
        let events =
            self.events_path.iter().filter_map(|path| path.strip_prefix(self.folder()).ok());
        names.map(Path::new).chain(events).map(PathBuf::from).collect()
    }

    pub fn state(&self) -> &TrainerState {
        &self.state
    }

    fn folder(&self) -> &Path {
        &self.plan.saving.output_dir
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

    /// Says the plan and its notices.
    pub fn say_plan(&mut self) {
        self.say(self.plan.to_string());
        for notice in self.plan.notices.clone() {
            self.say(format!("note: {notice}"));
        }
    }

    /// Says the tally, and puts it on the page with the lengths.
    pub fn say_tally(&mut self, tally: &Tally) {
        self.say(tally.to_string());
        self.facts.tally = Some(tally.clone());
    }

    /// Says the text, such as the memory plan, and puts it on the page under the title.
    pub fn say_section(&mut self, title: &str, text: String) {
        self.say(&text);
        self.facts.sections.retain(|(earlier, _)| earlier != title);
        self.facts.sections.push((title.into(), text));
    }

    /// Starts the files, the bar and the run's clock, from a new state or a checkpoint's. It also
    /// writes `train_args.json`.
    pub fn open(&mut self, state: TrainerState) -> Result<()> {
        (self.state, self.clock) = (state, Instant::now());
        let Some(console) = &mut self.console else { return Ok(()) };
        let (folder, trains) = (&self.plan.saving.output_dir, self.plan.run.train);
        let mut logs = Logs::open(folder, self.events_path.as_ref(), trains)?;
        logs.restart(folder, &self.state)?;
        self.unlogged.drain(..).try_for_each(|text| logs.line(&text))?;
        self.logs = Some(logs);
        if trains {
            durable::write(&folder.join(ARGUMENTS), self.plan.to_json().as_bytes())?;
            if self.plan.logging.progress_bar {
                console.show_bar(self.state.global_step(), self.state.max_steps);
            }
        }
        Ok(())
    }

    /// Counts a step. It gets a log entry if `is_due`, if it is the first and the plan asks for
    /// that, if it is the last, or if one of its values is not finite.
    pub fn step(&mut self, report: &StepReport, is_due: bool) {
        let total = self.state.max_steps;
        let is_due =
            is_due || report.step == total || report.step == 1 && self.plan.logging.first_step;
        self.state.train_runtime +=
            std::mem::replace(&mut self.clock, Instant::now()).elapsed().as_secs_f64();
        self.pace.add(report);
        let entry = self.state.count(report, is_due);
        let console = self.console.as_mut();
        if let Some(line) =
            console.and_then(|it| it.step(report, entry.as_ref(), &self.pace, total))
        {
            self.say(line);
        }
        if let Some(entry) = entry {
            let speed = self.pace.tokens_per_second();
            let left = self.pace.seconds_left(total.saturating_sub(report.step));
            self.log(|logs, state| logs.entry(state, &entry, Some((speed, left))));
            self.state.speeds.push((report.step, speed));
            self.state.log_history.push(entry);
        }
    }

    /// Logs an evaluation at the current step. Names are given in full: `eval_loss`.
    pub fn evaluation(&mut self, metrics: &[(&str, f64)]) {
        let Mark { global_step: step, epoch, .. } = self.state.mark;
        let when = match self.plan.run.train {
            true => format!("step {step}/{}", self.state.max_steps),
            false => "evaluation".into(),
        };
        self.say(when + &listed(metrics));
        let entry = LogEntry { step, epoch, values: numbers(metrics) };
        self.log(|logs, state| logs.entry(state, &entry, None));
        self.state.log_history.push(entry);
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
        let folder = self.folder().to_owned();
        self.log(|logs, state| logs.restart(&folder, state));
    }

    /// Writes `predict_results.json`. Names are given in full: `predict_loss`.
    pub fn prediction(&mut self, metrics: &[(&str, f64)]) {
        self.say(format!("prediction{}", listed(metrics)));
        self.write(|this| results::write(this.folder(), results::PREDICT, &numbers(metrics)));
    }

    /// Writes `trainer_state.json` and `report.html`: at each save, and however the run ends. A
    /// finished run also gets its results and model card.
    pub fn refresh(&mut self, status: Status) {
        match (status, &mut self.console) {
            (Status::Running, _) | (_, None) => {}
            (_, Some(console)) => console.hide_bar(),
        }
        // The command prints this sentence as it exits.
        if let Status::Stopped(why) | Status::Failed(why) = status {
            self.log(|logs, _| logs.line(why));
        }
        if self.plan.run.train {
            self.write(|this| durable::write_json(&this.folder().join(STATE), &this.state));
            self.write(|this| {
                let page = page::render(&this.plan, &this.state, &this.facts, status);
                durable::write(&this.folder().join(page::FILE), page.as_bytes())
            });
        }
        if let Status::Finished = status {
            self.write(Self::write_results);
            if self.plan.run.train {
                self.say(self.closing_line());
            }
        }
    }

    fn write_results(&self) -> Result<()> {
        let (plan, state, folder) = (&self.plan, &self.state, self.folder());
        if let Some(entry) = results::final_evaluation(plan, state) {
            results::write(folder, results::EVAL, &results::of_evaluation(entry))?;
        }
        if plan.run.train {
            let mut figures = results::of_training(state);
            figures.extend(numbers(&self.added_results));
            results::write(folder, results::TRAIN, &figures)?;
            if card::may_write(folder) {
                durable::write(&folder.join(card::FILE), card::render(plan, state).as_bytes())?;
            }
        }
        Ok(())
    }

    fn closing_line(&self) -> String {
        let (tokens, seconds) = (self.state.mark.num_input_tokens_seen, self.state.train_runtime);
        format!(
            "Trained {} steps on {tokens} tokens in {} ({:.0} tok/s). The plots are in {}",
            self.state.global_step(),
            clock(seconds),
            tokens as f64 / seconds,
            self.folder().join(page::FILE).display()
        )
    }

    fn log(&mut self, append: impl FnOnce(&mut Logs, &TrainerState) -> std::io::Result<()>) {
        if let Some(Err(error)) = self.logs.as_mut().map(|logs| append(logs, &self.state)) {
            self.warn(anyhow::Error::from(error).context("cannot write the logs"));
        }
    }

    fn write(&mut self, write: impl FnOnce(&Self) -> Result<()>) {
        if self.logs.is_some()
            && let Err(error) = write(self)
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

fn listed(metrics: &[(&str, f64)]) -> String {
    metrics.iter().map(|(name, value)| format!("  {name} {}", figure(*value))).collect()
}
