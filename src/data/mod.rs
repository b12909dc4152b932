//! Records in files, turned into tokenised examples.
//!
//! `sources` finds the files, `read` streams their records, `shape` checks each, `encode` and `fit`
//! make its tokens, and `build` runs these on all cores into a `store`, which the `cache` keeps.

mod build;
mod cache;
mod dataset;
mod encode;
mod example;
mod file;
mod fit;
mod inspect;
mod order;
mod pack;
mod progress;
mod read;
mod records;
mod shape;
mod sources;
mod store;
mod tally;

use anyhow::{Result, ensure};

use crate::args::{Data, Objective, Plan, Sources, ValSize};
use crate::text::Template;
use build::Job;
use cache::Cache;
pub use dataset::Dataset;
use encode::Encoder;
pub use example::Example;
pub use file::Origin;
use fit::{Limits, SHORTEST_LIMIT};
pub use inspect::Question;
pub use order::epoch_order;
pub use progress::{OnProgress, Progress, Stage};
use records::Counts;
pub use records::{Records, Skip, Skipped};
pub use tally::{Bin, Histogram, Lengths, Tally};

/// A larger share of skipped records means that the data is not what the user believes.
const MOST_SKIPPED_PERCENT: u64 = 10;

pub struct Prepared {
    /// `None` only when the plan names no training data, as a run that only evaluates may.
    pub train: Option<Dataset>,
    /// The evaluation files, or the records that `val_size` holds out.
    pub eval: Option<Dataset>,
    /// Under `do_predict`, the test files or else the evaluation records; see `Dataset::question`.
    pub predict: Option<Dataset>,
    /// Under `predict_with_generate`, the longest that a prompt with its answer can get.
    pub generated_tokens: Option<usize>,
    pub tally: Tally,
}

/// Checks and tokenises all the data of `plan`. `template` is from `Template::for_run`, and
/// pre-tokenised records need none. `vocab_size` is the number of rows in the model's embedding.
pub fn prepare(
    plan: &Plan,
    template: Option<&Template>,
    vocab_size: usize,
    progress: OnProgress,
) -> Result<Prepared> {
    let data = &plan.data;
    ensure!(
        data.max_seq_length >= SHORTEST_LIMIT,
        "`max_seq_length` must be at least {SHORTEST_LIMIT}"
    );
    let encoder = Encoder {
        template,
        vocab_size,
        limits: Limits::new(data, plan.objective),
        train_on_prompt: data.train_on_prompt,
        mask_history: data.mask_history,
    };
    let cache = Cache::new(plan.model.cache_dir.as_deref());
    let mut loader = Loader { data, objective: plan.objective, encoder, cache, progress };

    let (mut train, mut train_records) = loader.load(&data.train, data.max_train_samples)?.unzip();
    let (mut eval, eval_records) = loader.load(&data.eval, data.max_eval_samples)?.unzip();
    if let (Some(size), Some(all), Some(records)) = (data.val_size, &train, &mut train_records) {
        let held_out = held_out(size, all.len())?.min(data.max_eval_samples.unwrap_or(usize::MAX));
        let (kept, held) = order::split(all.len(), held_out, plan.run.data_seed);
        (records.used, records.held_out) = (kept.len() as u64, held.len() as u64);
        (train, eval) = (Some(all.select(kept)), Some(all.select(held)));
    }
    let (train, eval) = (loader.packed(train)?, loader.packed(eval)?);

    let (mut predict, mut test_records) = (None, None);
    if plan.prediction.is_some() {
        (predict, test_records) = loader.load(&data.test, data.max_predict_samples)?.unzip();
        let most = data.max_predict_samples.unwrap_or(usize::MAX);
        predict = loader
            .packed(predict)?
            .or(eval.as_ref().map(|eval| eval.select(0..most.min(eval.len()))));
    }
    let generation = plan.prediction.as_ref().filter(|prediction| prediction.generate);
    ensure!(
        generation.is_none() || template.is_some(),
        "predict_with_generate writes text, but the model has no tokenizer; set \
         `tokenizer_name_or_path`"
    );
    let generated_tokens = (predict.as_ref().zip(generation))
        .map(|(set, settings)| set.longest_prompt() + settings.max_new_tokens);
    let [train_lengths, eval_lengths] = [&train, &eval].map(|set| set.as_ref().map(Lengths::of));
    let tally = Tally {
        train_records,
        eval_records,
        test_records,
        train: train_lengths,
        eval: eval_lengths,
    };
    Ok(Prepared { train, eval, predict, generated_tokens, tally })
}

fn held_out(size: ValSize, records: usize) -> Result<usize> {
    let count = match size {
        // Rounded up as in transformers, but not because 0.07 × 100 comes out just above 7.
        ValSize::Share(share) => (share * records as f64 - 1e-9).ceil().max(1.0) as usize,
        ValSize::Count(count) => count,
    };
    ensure!(
        count < records,
        "`val_size` holds out {count} of the {records} usable records, which leaves none to train on"
    );
    Ok(count)
}

struct Loader<'a> {
    data: &'a Data,
    objective: Objective,
    encoder: Encoder<'a>,
    cache: Cache,
    progress: OnProgress<'a>,
}

impl Loader<'_> {
    /// One example for each usable record; nothing if there are no `sources`.
    fn load(
        &mut self,
        sources: &Sources,
        most: Option<usize>,
    ) -> Result<Option<(Dataset, Records)>> {
        if sources.is_empty() {
            return Ok(None);
        }
        let job = Job {
            sources: &sources::resolve(sources, self.data, self.objective)?,
            encoding: self.data.encoding.unwrap_or(encoding_rs::UTF_8),
            objective: self.objective,
            encoder: &self.encoder,
            most_per_source: self.data.max_samples,
            most_in_all: most,
        };
        let stamps = job.stamps()?;
        let key = job.key(&stamps, self.progress)?;
        let (store, cached) = self
            .cache
            .get(key, self.progress, |writer, progress| job.run(&stamps, writer, progress))?;

        let files: Vec<_> = job.files().cloned().collect();
        let records = store.counts.resolve(&files, cached);
        let Records { read, skipped, .. } = records;
        ensure!(read > 0, "{}: there are no records", files[0].path.display());
        ensure!(
            100 * skipped <= MOST_SKIPPED_PERCENT * read,
            "{skipped} of {read} records give nothing to learn, which is above the limit of \
             {MOST_SKIPPED_PERCENT}%; correct or remove them:{}",
            records.skipped_lines()
        );
        Ok(Some((Dataset::new(store, files.into()), records)))
    }

    /// Joins documents into blocks. It follows the split, so no document is on both sides of it.
    fn packed(&mut self, records: Option<Dataset>) -> Result<Option<Dataset>> {
        let has_documents = |set: &&Dataset| set.entries().any(store::Entry::is_document);
        let Some(documents) = records.as_ref().filter(has_documents) else { return Ok(records) };
        let block_size = self.data.max_seq_length;
        let mut key = blake3::Hasher::new();
        key.update(format!("{:?} {block_size}", build::program()).as_bytes());
        for entry in documents.entries() {
            key.update(bytemuck::bytes_of(entry));
        }
        let (store, _) = self.cache.get(key.finalize(), self.progress, |writer, progress| {
            pack::pack(documents, block_size, writer, progress).map(|()| Counts::default())
        })?;
        Ok(Some(Dataset::new(store, documents.files().clone())))
    }
}
