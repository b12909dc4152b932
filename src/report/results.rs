//! `train_results.json`, `eval_results.json`, `predict_results.json` and their union.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Map, Value};

use super::state::numbers;
use super::{LogEntry, TrainerState};
use crate::args::Plan;
use crate::model::read_json;
use crate::store::durable::pretty;
use crate::store::run_folder::RunFolder;

pub(super) const TRAIN: &str = "train_results.json";
pub const EVAL: &str = "eval_results.json";
pub const PREDICT: &str = "predict_results.json";
pub const ALL: &str = "all_results.json";

pub(super) type Results = Map<String, Value>;

pub(super) fn of_training(state: &TrainerState) -> Results {
    let per_second = |count: u64| count as f64 / state.train_runtime;
    let mark = &state.mark;
    let mut results = numbers(&[
        ("epoch", mark.epoch),
        ("train_loss", state.train_loss()),
        ("train_runtime", state.train_runtime),
        ("train_samples_per_second", per_second(mark.num_examples_seen)),
        ("train_steps_per_second", per_second(mark.global_step)),
        ("train_tokens_per_second", per_second(mark.num_input_tokens_seen)),
    ]);
    results.insert("num_input_tokens_seen".into(), mark.num_input_tokens_seen.into());
    results
}

/// The evaluation of the weights that the run ends with.
pub(super) fn final_evaluation<'a>(plan: &Plan, state: &'a TrainerState) -> Option<&'a LogEntry> {
    let best = state.best().filter(|_| plan.evaluation.load_best_at_end);
    state.evaluations().rfind(|entry| best.is_none_or(|best| best.step == entry.step))
}

pub(super) fn of_evaluation(entry: &LogEntry) -> Results {
    let mut results = entry.values.clone();
    // The name that transformers' language-model scripts use.
    if let Some(perplexity) = entry.values.get("eval_perplexity") {
        results.insert("perplexity".into(), perplexity.clone());
    }
    results.insert("epoch".into(), entry.epoch.into());
    results
}

/// The union takes only figures of one model, and in a run's folder that is the run's result.
pub(super) fn write(folder: &mut RunFolder, name: &str, results: &Results) -> Result<Vec<PathBuf>> {
    if folder.evaluates_other_model() {
        return folder.write(&[(name, &pretty(results)?)]);
    }
    let part = |part: &str| match folder.place_for(part.as_ref()) {
        _ if part == name => results.clone(),
        place if folder.describes_another(&place) => Results::new(),
        place => read_json(&folder.path().join(place)).unwrap_or_default(),
    };
    let all: Results = [PREDICT, EVAL, TRAIN].into_iter().flat_map(part).collect();
    folder.write(&[(name, &pretty(results)?), (ALL, &pretty(&all)?)])
}
