//! What a run tells the reporter.

/// One optimizer step, summed over all ranks.
#[derive(Clone, Debug, Default)]
pub struct StepReport {
    /// From 1.
    pub step: u64,
    pub epoch: f64,
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub clipped_norm: Option<f64>,
    pub learning_rate: f64,
    /// Further values, such as `rewards/margins`. Like the loss, they are logged as their mean
    /// since the last entry.
    pub metrics: Vec<(&'static str, f64)>,
    pub examples: u64,
    pub tokens: u64,
    pub seconds: f64,
    /// From 0 to 1.
    pub share_of_peak: Option<f64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Status<'a> {
    Running,
    Finished,
    /// Ended early on request; the sentence says how to go on.
    Stopped(&'a str),
    Failed(&'a str),
}
