//! A base model cannot learn to stop on a token that it has never seen, unless its rows are trained.

use anyhow::Result;

use super::setup::Setup;
use super::shape::RunShape;
use crate::model::{BaseWeights, Trained};
use crate::objective::ExampleKind;
use crate::store::adapter::serving_note;

/// A template's stop tokens are in nearly every example.
const EXAMPLES_SEARCHED: usize = 1000;

impl Setup {
    /// Adds the untrained stop tokens that the data teaches to what the adapter trains, and says so.
    /// The weights must have been fetched, and memory is planned afterwards.
    pub fn train_stop_tokens(&mut self) -> Result<Option<String>> {
        let teaches = self.plan.run.train && self.plan.task.examples != ExampleKind::Document;
        let Some(template) = self.template.as_ref().filter(|_| teaches) else { return Ok(None) };
        let Some(train) = &self.data.train else { return Ok(None) };
        let RunShape { architecture, spec, .. } = &mut self.job;
        let resolved = spec.resolve(&mut architecture.clone())?;
        let Trained::Adapter(lora) = &mut spec.trained else { return Ok(None) };
        let head = architecture.tensors().pop();
        // A head that is trained whole needs no help, and PEFT cannot change rows of a normalised one.
        if architecture.normalized_head || head.is_none_or(|head| resolved.trains(&head)) {
            return Ok(None);
        }
        let is_wanted = self.plan.adapter.train_stop_tokens;
        let is_taught = |token: u32| {
            let examples = (0..train.len().min(EXAMPLES_SEARCHED)).map(|at| train.example(at));
            (examples.flat_map(|example| example.sequences()))
                .any(|sequence| sequence.targets().any(|(_, target)| target == token))
        };
        let base = BaseWeights::open(self.base.folder(), architecture)?;
        let mut names = Vec::new();
        for &token in template.stop_tokens() {
            if is_taught(token) && base.is_untrained(architecture, token)? {
                if is_wanted {
                    lora.train_token(architecture, token);
                }
                names.push(format!("{} ({token})", template.tokenizer().decode(&[token])?));
            }
        }
        let outcome = if is_wanted {
            "So that it can learn to stop, that token's rows of the embedding and head are trained, \
             and saved with the adapter."
        } else {
            "With train_stop_tokens off, it may never learn to stop."
        };
        let names = Some(names.join(" or ")).filter(|names| !names.is_empty());
        Ok(names
            .map(|it| format!("The model has not been trained on the stop token {it}. {outcome}")))
    }

    /// What it takes to serve the run's adapter, if it is more than usual.
    pub fn serving_note(&self) -> Result<Option<String>> {
        let mut architecture = self.job.architecture.clone();
        let spec = self.job.spec.resolve(&mut architecture)?;
        let lora = spec.lora().filter(|_| self.plan.run.train);
        Ok(lora.and_then(|lora| serving_note(lora, &architecture)))
    }
}
