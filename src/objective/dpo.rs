//! Direct preference optimisation with the sigmoid loss.

use super::{
    ExampleKind, Metric, Objective, ReferenceModel, Score, StepScale, Summary, Task, from_keys, sum,
};

pub const DPO: Task = Task {
    spellings: "dpo|dpo_multi|dpo_single",
    examples: ExampleKind::Pair,
    keys: &["beta", "dpo_reference", "max_prompt_length"],
    metrics: &[
        Metric {
            name: "rewards/accuracies",
            greater_is_better: true,
            plot: Some("Preference accuracy"),
        },
        Metric { name: "rewards/margins", greater_is_better: true, plot: Some("Reward margin") },
    ],
    objective: from_keys::<Dpo>,
};

#[derive(Debug, serde::Deserialize)]
struct Dpo {
    beta: f64,
    dpo_reference: ReferenceModel,
}

impl Dpo {
    fn reward(&self, score: &Score, side: usize) -> f64 {
        self.beta * (score.reference[side] - score.cross_entropy[side])
    }

    fn margin(&self, score: &Score) -> f64 {
        self.reward(score, 0) - self.reward(score, 1)
    }
}

impl Objective for Dpo {
    fn summarize(&self, scores: &[Score]) -> Summary {
        let mean = |term: &dyn Fn(&Score) -> f64| sum(scores, term) / scores.len() as f64;
        let metrics = vec![
            ("rewards/chosen", mean(&|score| self.reward(score, 0))),
            ("rewards/rejected", mean(&|score| self.reward(score, 1))),
            ("rewards/margins", mean(&|score| self.margin(score))),
            ("rewards/accuracies", mean(&|score| f64::from(self.margin(score) > 0.0))),
            ("logps/chosen", mean(&|score| -score.cross_entropy[0])),
            ("logps/rejected", mean(&|score| -score.cross_entropy[1])),
        ];
        Summary { loss: mean(&|score| softplus(-self.margin(score))), metrics }
    }

    fn weights(&self, score: &Score, scale: StepScale) -> [f64; 2] {
        let weight = self.beta / (1.0 + self.margin(score).exp()) * scale.per_example;
        [weight, -weight]
    }

    fn reference(&self) -> Option<ReferenceModel> {
        Some(self.dpo_reference)
    }

    fn describe(&self) -> String {
        format!(" (beta {})", self.beta)
    }
}

/// `ln(1 + eˣ)` without overflow.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
