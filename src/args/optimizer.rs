//! The part of the plan that says how weights are updated.

/// AdamW. Weight decay never applies to norms or biases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    /// `None` turns clipping off.
    pub max_grad_norm: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    pub learning_rate: f64,
    pub warmup: Warmup,
    pub curve: Curve,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warmup {
    Steps(u64),
    /// A share of all the steps, rounded up.
    Share(f64),
}

/// The shape of the learning rate over the run, with transformers' names and meanings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Curve {
    Linear,
    /// Also `cosine_with_min_lr`: `floor` is the last rate as a share of the peak.
    Cosine {
        cycles: f64,
        floor: f64,
    },
    CosineWithRestarts {
        cycles: f64,
    },
    Polynomial {
        power: f64,
        end_rate: f64,
    },
    Constant,
    ConstantWithWarmup,
    InverseSqrt {
        timescale: Option<f64>,
    },
    /// DeepSpeed's `WarmupLR`, and with `decay` its `WarmupDecayLR`.
    DeepSpeed {
        start_rate: f64,
        logarithmic: bool,
        decay: bool,
    },
}

/// fp16 loss scaling, with DeepSpeed's meanings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossScale {
    pub initial: f64,
    /// False keeps `initial` for the whole run.
    pub dynamic: bool,
    pub window: u64,
    pub minimum: f64,
}
