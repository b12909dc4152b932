//! A run's reports: the terminal, log files, TensorBoard, MLflow, a web page and a model card.

mod abridged;
mod answers;
pub mod card;
mod compare;
mod console;
mod curves;
mod format;
mod html;
mod inputs;
mod logs;
mod mlflow;
mod page;
mod plot;
mod reporter;
mod results;
mod state;
mod steps;
mod tensorboard;
mod transfer;

pub use abridged::CheckpointLog;
pub use answers::{GeneratedAnswer, SHOWN_ANSWERS};
pub use compare::Comparison;
pub use format::first_few;
pub use inputs::{Status, StepReport};
pub use logs::TEXT as LOG_FILE;
pub use reporter::{Reporter, STATE as STATE_FILE};
pub use results::{ALL as ALL_RESULTS_FILE, EVAL as EVALUATION_FILE, PREDICT as PREDICTION_FILE};
pub use state::{Best, Event, EventKind, LogEntry, Mark, TrainerState};
pub use transfer::Transfer;
