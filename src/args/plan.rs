//! The checked, typed description of a run. Nothing here has opened a model or a data file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::grpo::Grpo;
use super::optimizer::{LossScale, Optimizer, Schedule};
use super::pattern::ModulePattern;
use super::{FormatString, MixStrategy, Source};
use crate::objective::Task;

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub model: ModelArgs,
    /// Unused when `model.mode` is `Mode::Full`.
    pub adapter: AdapterArgs,
    pub data: Data,
    pub task: &'static Task,
    pub neftune: Option<Neftune>,
    pub run: RunArgs,
    pub optimizer: Optimizer,
    pub schedule: Schedule,
    /// `None` leaves the choice to the device: its fastest safe type.
    pub precision: Option<Precision>,
    /// Whether training multiplies by frozen weights in int8.
    pub int8: bool,
    pub loss_scale: LossScale,
    pub device: DeviceChoice,
    pub memory: MemoryArgs,
    pub logging: Logging,
    pub saving: Saving,
    /// `Some` with `push_to_hub`.
    pub push: Option<PushArgs>,
    pub evaluation: Evaluation,
    /// `do_predict`.
    pub predicts: bool,
    /// `Some` when evaluation and prediction generate answers, and do not only take the loss.
    pub generation: Option<Generation>,
    /// `Some` when the task is GRPO.
    pub grpo: Option<Grpo>,
    pub launch: Launch,
    pub notices: Vec<String>,
    /// The value of every key that has an effect, from which the fields above were built.
    pub(super) resolved: serde_json::Map<String, serde_json::Value>,
}

/// Each entry of a training embedding moves by up to `alpha / √(length · hidden size)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neftune {
    pub alpha: f64,
    /// That of a pack. `None` is each sequence's own.
    pub length: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelArgs {
    pub name_or_path: String,
    pub revision: Option<String>,
    /// A folder or a Hub name, when the tokenizer is not the model's own.
    pub tokenizer: Option<String>,
    pub special_tokens: Vec<String>,
    /// In place of the tokenizer's own.
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// In place of the entries of `config.json` that decide the experts' auxiliary loss.
    pub balancing: serde_json::Map<String, serde_json::Value>,
    pub cache_dir: Option<PathBuf>,
    pub hub_token: Option<Secret>,
    pub mode: Mode,
    pub double_quant: bool,
    /// Whether `mode` and `double_quant` come from the adapter that is being evaluated.
    pub follows_adapter: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Qlora,
    Lora,
    Full,
}

/// Text that must never be printed or saved.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(super) String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

/// A value that a continued adapter replaces, unless the user stated it.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting<T> {
    pub value: T,
    pub stated: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdapterArgs {
    /// A PEFT adapter to continue: a folder or a Hub name.
    pub continue_from: Option<String>,
    pub rank: Setting<usize>,
    pub alpha: Setting<f64>,
    pub targets: Setting<Targets>,
    /// Picks the modules in place of `targets`.
    pub target_pattern: Option<ModulePattern>,
    /// Experts that are adapted beside the modules.
    pub target_parameters: Vec<String>,
    pub dropout: Setting<f64>,
    pub dora: Setting<bool>,
    pub rslora: Setting<bool>,
    /// Only for a new adapter.
    pub pissa: Option<Pissa>,
    /// Modules that are trained in full and saved with the adapter.
    pub modules_to_save: Vec<String>,
    /// Whether the rows of a stop token that the model has never learnt are trained too.
    pub train_stop_tokens: bool,
}

/// How PiSSA finds a weight's largest singular values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pissa {
    Iterations(usize),
    /// Stands for PEFT's full decomposition.
    Converged,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Targets {
    AllLinear,
    /// Module names as the checkpoint spells them, matched as PEFT does: by their ending.
    Named(Vec<String>),
}

/// Where records come from. They are read in the order of these fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    pub files: Vec<PathBuf>,
    /// Entries of `dataset_info.json` in `Data::dataset_dir`.
    pub datasets: Vec<String>,
    /// The items of `datasets` or `eval_datasets`.
    pub listed: Vec<Source>,
}

impl Sources {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.datasets.is_empty() && self.listed.is_empty()
    }
}

/// What an earlier start of the run recorded of its data.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct EarlierData {
    /// Those of Hub datasets, as `Prepared::commits` had them.
    pub commits: BTreeMap<String, String>,
    /// The start of the training set's fingerprint.
    pub fingerprint: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    pub train: Sources,
    pub eval: Sources,
    /// The records to answer under `do_predict`; when empty, the evaluation records are answered.
    pub test: Sources,
    /// The evaluation and test data as named, even if this run reads neither. It is never trained on.
    pub held_out: Sources,
    pub dataset_dir: PathBuf,
    pub earlier: EarlierData,
    pub mix_strategy: MixStrategy,
    /// One for each training set, or none.
    pub interleave_probs: Vec<f64>,
    /// The part of the training records to hold out. Never set together with `eval`.
    pub val_size: Option<ValSize>,
    pub columns: Columns,
    /// `None` is UTF-8, or what a byte-order mark says.
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// A template's name as the user spelled it, or a Jinja file; `None` takes the model's own.
    pub template: Option<String>,
    /// `None` leaves it to the template whether the model reasons.
    pub enable_thinking: Option<bool>,
    pub default_system: Option<String>,
    pub source_prefix: Option<String>,
    /// Whether special tokens that are no control tokens stay text too where the data spells them.
    pub split_special_tokens: bool,
    /// The most tokens in an example, and the size of a pre-training block.
    pub max_seq_length: usize,
    /// Whether a batch counts packs of conversations, and whether documents are joined into blocks.
    pub packs_conversations: bool,
    pub joins_documents: bool,
    /// Separate limits on the prompt and the answer, as ChatGLM's scripts have.
    pub max_source_length: Option<usize>,
    pub max_target_length: Option<usize>,
    /// The prompt of an overlong preference pair is not cut below this.
    pub max_prompt_length: usize,
    /// Only the first N records of each named set, and of the files together.
    pub max_samples: Option<usize>,
    /// Only the first N of all the training, evaluation or test records.
    pub max_train_samples: Option<usize>,
    pub max_eval_samples: Option<usize>,
    pub max_predict_samples: Option<usize>,
    pub train_on_prompt: bool,
    pub mask_history: bool,
    /// Whether a record that is a list of messages, or a plain text, is trained as a whole.
    pub trains_whole_records: bool,
    /// The field of such a text, if it is not `text`.
    pub text_field: Option<String>,
    pub skips_overlong: bool,
    pub deduplicates: bool,
    pub empty_reasoning_loss: EmptyReasoningLoss,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EmptyReasoningLoss {
    Always,
    Never,
    UnlessHybrid,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValSize {
    /// Above 0 and below 1.
    Share(f64),
    Count(usize),
}

/// Field names that replace the recognition of a record's shape.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Columns {
    #[serde(rename = "prompt_column")]
    pub prompt: Option<String>,
    #[serde(rename = "response_column")]
    pub response: Option<String>,
    #[serde(rename = "history_column")]
    pub history: Option<String>,
    #[serde(flatten)]
    pub formats: Formats,
}

/// Texts that make the parts of an example from any fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Formats {
    #[serde(rename = "prompt_format")]
    pub prompt: Option<FormatString>,
    /// For a record in which a field of `prompt` is blank or missing.
    #[serde(rename = "fallback_prompt_format")]
    pub fallback_prompt: Option<FormatString>,
    #[serde(rename = "response_format")]
    pub response: Option<FormatString>,
    #[serde(rename = "system_format")]
    pub system: Option<FormatString>,
    #[serde(rename = "chosen_format")]
    pub chosen: Option<FormatString>,
    #[serde(rename = "rejected_format")]
    pub rejected: Option<FormatString>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunArgs {
    /// False when the run only evaluates or predicts.
    pub train: bool,
    pub batch_size: usize,
    pub accumulation: usize,
    pub length: Length,
    pub seed: u64,
    pub data_seed: u64,
    pub shuffle: bool,
    pub drop_last: bool,
    pub divergence_guard: bool,
}

impl RunArgs {
    pub fn global_batch(&self, ranks: usize) -> usize {
        self.batch_size * self.accumulation * ranks
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Epochs(f64),
    Steps(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Float32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemoryArgs {
    /// The budget of one process; `None` is most of what is free.
    pub max_bytes: Option<u64>,
    /// That of all the ranks of a machine on their host.
    pub max_host_bytes: Option<u64>,
    pub micro_batch_tokens: Option<usize>,
    pub recompute: Recompute,
    pub optimizer_state: OptimizerState,
    pub frozen_weights: FrozenWeights,
    pub activation_offload: ActivationOffload,
    /// The `zero_optimization.stage` of a DeepSpeed file, else 0.
    pub zero_stage: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recompute {
    AsNeeded,
    Never,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerState {
    Auto,
    Resident,
    Paged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FrozenWeights {
    Auto,
    Resident,
    Streamed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActivationOffload {
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    Never,
    Epoch,
    Steps(u64),
    /// A share of all the steps, above 0 and below 1.
    Share(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logging {
    pub every: Interval,
    pub first_step: bool,
    /// The folder for TensorBoard's event files, when they are wanted.
    pub tensorboard: Option<PathBuf>,
    /// The run's name in MLflow, when `report_to` asks for that.
    pub mlflow_run: Option<String>,
    pub progress_bar: bool,
    /// Of the diagnostics; `None` for none.
    pub level: Option<tracing::Level>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Saving {
    pub output_dir: PathBuf,
    pub overwrite: bool,
    pub every: Interval,
    pub total_limit: Option<usize>,
    pub resume: Resume,
}

/// Where on the Hub the result goes.
#[derive(Clone, Debug, PartialEq)]
pub struct PushArgs {
    /// `owner/name`, or a name under the token's account.
    pub repository: String,
    /// `None` is `main`.
    pub branch: Option<String>,
    /// Whether the repository may be public, and is made so if it is new.
    pub public: bool,
    /// Whether each healthy checkpoint's adapter or model is uploaded too.
    pub every_save: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Resume {
    /// Continue the run in `output_dir` if there is one.
    Auto,
    /// `resume_from_checkpoint: true`: there must be a checkpoint in `output_dir`.
    Newest,
    From(PathBuf),
}

impl Resume {
    pub fn path(&self) -> Option<&Path> {
        if let Self::From(path) = self { Some(path) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Evaluation {
    /// True when there are held-out records. They are scored before the first step and after the
    /// last, whatever `every` says.
    pub enabled: bool,
    pub every: Interval,
    /// Steps, or epochs under `Interval::Epoch`, before which no periodic evaluation runs.
    pub delay: f64,
    pub load_best_at_end: bool,
    /// The metric that picks the best checkpoint, as it is logged: `eval_loss`.
    pub best_metric: String,
    pub greater_is_better: bool,
    pub early_stopping: Option<EarlyStopping>,
}

impl Evaluation {
    /// The best metric's name without `eval_`, if it scores generated answers.
    pub fn generated_metric(&self) -> Option<&'static str> {
        crate::metrics::of_evaluation(&self.best_metric)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EarlyStopping {
    /// Evaluations in a row without improvement that end the run.
    pub patience: u32,
    pub threshold: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    pub max_new_tokens: usize,
    pub temperature: f64,
    /// 0 is all tokens.
    pub top_k: usize,
    pub top_p: f64,
    pub repetition_penalty: f64,
    pub stop_strings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub nproc: Nproc,
    pub nnodes: usize,
    pub node_rank: usize,
    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
    /// How long a rank may show no progress, if the arguments say.
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nproc {
    Auto,
    Count(usize),
}
