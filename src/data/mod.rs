//! Records in files, turned into tokenised examples.
//!
//! `sources` finds the files, `read` streams their records, `shape` checks each, `encode` and `fit`
//! make its tokens, and `build` runs these on all cores into a `store`, which the `cache` keeps.

mod build;
mod cache;
mod dataset;
mod encode;
mod example;
mod features;
mod file;
mod fit;
mod hold_out;
mod inspect;
mod mix;
mod numbers;
mod order;
mod overlap;
mod pack;
mod packs;
mod progress;
mod prompts;
mod questions;
mod read;
mod records;
mod rendered;
mod shape;
mod sources;
mod split;
mod store;
mod tally;

use anyhow::{Context, Result, ensure};

use crate::args::{EmptyReasoningLoss, Plan, ValSize};
use crate::objective::ExampleKind;
use crate::text::Template;
use build::Preparation;
use cache::TokenCache;
pub use cache::cache_folder;
pub use dataset::Dataset;
use encode::RecordEncoder;
pub use example::Example;
pub use file::Location;
use fit::{Limits, MIN_SEQ_LENGTH};
use hold_out::{Divided, HoldOut};
pub use inspect::{Question, abridged};
use mix::Mixture;
pub use order::epoch_order;
pub use progress::OnProgress;
pub use prompts::PromptRecord;
pub use questions::{QuestionFile, QuestionReader};
pub use read::{MAX_COLUMNS, OwnField, Raw};
use records::Counts;
pub use records::{Records, SkipReason};
pub use shape::Asked;
use sources::{Commits, FileGroup, Role};
pub use tally::{Bin, Histogram, Lengths, Tally};

/// A larger share of skipped records means that the data is not what the user believes.
const MAX_SKIPPED_PERCENT: u64 = 10;
/// If fewer examples than this keep a stop token, the model learns never to stop.
const MIN_STOPPED_PERCENT: usize = 10;

pub struct Prepared {
    /// `None` only when the plan names no training data, as a run that only evaluates may.
    pub train: Option<Dataset>,
    /// Under `packing`, the training examples of each pack.
    pub packs: Option<Vec<Vec<usize>>>,
    /// The evaluation files, or the records that `val_size` holds out.
    pub eval: Option<Dataset>,
    /// Under `do_predict`, the test files or else the evaluation records; see `Dataset::question`.
    pub predict: Option<Dataset>,
    /// Under `predict_with_generate`, the evaluation records that each evaluation answers.
    pub answered: Option<Dataset>,
    /// Under `predict_with_generate`, the longest that a prompt with its answer can get.
    pub generated_tokens: Option<usize>,
    /// The commit of each Hub dataset, for `EarlierData` when the run is started again.
    pub commits: Commits,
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
        data.max_seq_length >= MIN_SEQ_LENGTH,
        "`max_seq_length` must be at least {MIN_SEQ_LENGTH}"
    );
    let encoder = RecordEncoder {
        template,
        vocab_size,
        limits: Limits::new(data, plan.task),
        train_on_prompt: data.train_on_prompt,
        mask_history: data.mask_history,
        skips_overlong: data.skips_overlong,
        trains_empty_reasoning: match data.empty_reasoning_loss {
            EmptyReasoningLoss::Always => true,
            EmptyReasoningLoss::Never => false,
            EmptyReasoningLoss::UnlessHybrid => !template.is_some_and(Template::is_hybrid),
        },
    };
    let cache = TokenCache::new(plan.model.cache_dir.as_deref());
    let mut loader =
        Loader { plan, encoder, cache, progress, commits: Commits::new(), fetched: Vec::new() };

    let groups = loader.find(Role::Training, data.max_train_samples)?;
    let mixture = Mixture::new(&groups, data)?;
    // The first records of a mixture come from all its sets.
    let most = data.max_train_samples.filter(|_| mixture.is_plain());
    let (mut train, mut train_records) = loader.training(&groups, most)?.unzip();
    let (mut eval, eval_records) =
        loader.held_out(Role::Evaluation, data.max_eval_samples)?.unzip();
    if let (Some(size), Some(all), Some(records)) = (data.val_size, &train, &mut train_records) {
        let divided = loader.hold_out(all, size, &mixture)?;
        (records.used, records.held_out) = (records.used - divided.held, divided.held);
        (train, eval) = (Some(divided.train), Some(divided.eval));
    }
    let held_out = eval.as_ref().filter(|_| data.val_size.is_some());
    let mixed = train.as_ref().map(|train| mixture.mix(train, held_out, plan.run.data_seed));
    let (mixed, mixture) = mixed.transpose()?.flatten().unzip();
    let train = mixed.or(train);
    let (mut test, mut test_records) = (None, None);
    if plan.predicts {
        (test, test_records) = loader.held_out(Role::Test, data.max_predict_samples)?.unzip();
    }
    let trained = train.as_ref().filter(|_| plan.run.train);
    let [eval_overlap, test_overlap] =
        [&eval, &test].map(|set| overlap::note(trained?, set.as_ref()?));
    let (train, eval, test) = (loader.packed(train)?, loader.packed(eval)?, loader.packed(test)?);

    let predict = match (test, &eval) {
        (Some(test), _) => Some(test.last_of_each_record(usize::MAX)),
        (None, Some(eval)) if plan.predicts => {
            Some(eval.last_of_each_record(data.max_predict_samples.unwrap_or(usize::MAX)))
        }
        _ => None,
    };
    let generation = plan.generation.as_ref();
    let needs_text = plan.predicts || plan.evaluation.generated_metric().is_some();
    ensure!(
        generation.is_none() || !needs_text || template.is_some(),
        "predict_with_generate writes text, but the model has no tokenizer; set \
         `tokenizer_name_or_path`"
    );
    let answered = answered(plan, eval.as_ref(), template)?;
    let longest_prompt = predict.iter().chain(&answered).map(Dataset::longest_prompt).max();
    let generated_tokens =
        longest_prompt.zip(generation).map(|(prompt, settings)| prompt + settings.max_new_tokens);
    let Loader { commits, fetched, .. } = loader;
    let tally = Tally {
        fetched,
        mixture: mixture.unwrap_or_default(),
        train_records,
        eval_records,
        test_records,
        train: train.as_ref().map(Lengths::of),
        eval: eval.as_ref().map(Lengths::of),
        eval_overlap,
        test_overlap,
    };
    let packs = train.as_ref().filter(|_| data.packs_conversations).map(|set| {
        packs::best_fit((0..set.len()).map(|index| set.tokens(index)), data.max_seq_length)
    });
    Ok(Prepared { train, packs, eval, predict, answered, generated_tokens, commits, tally })
}

/// The records that evaluations answer. They must allow the metric that picks the best model.
fn answered(
    plan: &Plan,
    eval: Option<&Dataset>,
    template: Option<&Template>,
) -> Result<Option<Dataset>> {
    let has_answers = matches!(plan.task.examples, ExampleKind::Conversation | ExampleKind::Pair);
    let generates = has_answers && plan.generation.is_some() && plan.evaluation.enabled;
    let Some((eval, template)) = eval.zip(template).filter(|_| generates) else { return Ok(None) };
    let answered = eval.last_of_each_record(usize::MAX);
    if let Some(name) = plan.evaluation.generated_metric() {
        answered.references(template)?.require(name).with_context(|| {
            format!("metric_for_best_model {name} cannot be measured on the held-out records")
        })?;
    }
    Ok(Some(answered))
}

struct Loader<'a> {
    plan: &'a Plan,
    encoder: RecordEncoder<'a>,
    cache: TokenCache,
    progress: OnProgress<'a>,
    commits: Commits,
    fetched: Vec<String>,
}

impl Loader<'_> {
    fn find(&mut self, role: Role, most: Option<usize>) -> Result<Vec<FileGroup>> {
        let groups = sources::find(role, most, self.plan, &mut self.commits, self.progress)?;
        let line =
            |it: &FileGroup| Some(format!("{} at commit {:.12}", it.name, it.commit.as_ref()?));
        self.fetched.extend(groups.iter().filter_map(line));
        Ok(groups)
    }

    fn held_out(&mut self, role: Role, most: Option<usize>) -> Result<Option<(Dataset, Records)>> {
        let groups = self.find(role, most)?;
        self.load(&groups, most)
    }

    /// A run that began with a row on both sides goes on so, or its checkpoints would not fit.
    fn hold_out(&mut self, all: &Dataset, size: ValSize, mixture: &Mixture) -> Result<Divided> {
        let plan = self.plan;
        let by_row = HoldOut::by_row(all);
        if let Some(earlier) = &plan.data.earlier.fingerprint
            && let Some(Ok(old)) = by_row.by_record().map(|it| it.divide(size, plan))
            && let Ok(mixed) = mixture.mix(&old.train, Some(&old.eval), plan.run.data_seed)
            && let Some(train) = self.packed(Some(mixed.map_or(old.train.clone(), |it| it.0)))?
            && train.fingerprint().starts_with(earlier)
        {
            eprintln!(
                "note: The run keeps its checkpoint's split, in which a row that one set holds out \
                 may be trained on in another. A run in a new `output_dir` holds it out of all."
            );
            return Ok(old);
        }
        by_row.divide(size, plan)
    }

    /// Loads the training data, and fails if too few examples keep a stop token.
    fn training(
        &mut self,
        groups: &[FileGroup],
        most: Option<usize>,
    ) -> Result<Option<(Dataset, Records)>> {
        loop {
            let Some((train, mut records)) = self.load(groups, most)? else {
                return Ok(None);
            };
            let all = train.len();
            let lost_stop = train.lost_stop();
            let limits = &mut self.encoder.limits;
            if !self.plan.run.train || 100 * (all - lost_stop) >= MIN_STOPPED_PERCENT * all {
                records.keeps_stop = limits.keeps_stop;
                return Ok(Some((train, records)));
            }
            let target = limits.answer.map(|most| format!("`max_target_length` ({most}) and "));
            ensure!(
                !limits.keeps_stop,
                "{lost_stop} of {all} training examples are cut before their stop token, so the model \
                 would learn never to stop; raise {}`max_seq_length` ({}) until at least \
                 {MIN_STOPPED_PERCENT}% of the answers fit, or shorten the answers",
                target.unwrap_or_default(),
                limits.total
            );
            limits.keeps_stop = true;
        }
    }

    /// The examples of the usable records; nothing if there are no `sources`.
    fn load(
        &mut self,
        sources: &[FileGroup],
        most: Option<usize>,
    ) -> Result<Option<(Dataset, Records)>> {
        if sources.is_empty() {
            return Ok(None);
        }
        let job = Preparation {
            sources,
            encoding: self.plan.data.encoding.unwrap_or(encoding_rs::UTF_8),
            task: self.plan.task,
            encoder: &self.encoder,
            max_per_source: self.plan.data.max_samples,
            max_total: most,
            deduplicates: self.plan.data.deduplicates,
        };
        let stamps = job.stamps()?;
        let key = job.key(&stamps, self.progress)?;
        let (store, cached) = self
            .cache
            .get(key, self.progress, |writer, progress| job.run(&stamps, writer, progress))?;

        let files: Vec<_> = job.files().cloned().collect();
        let records = store.counts.resolve(&files, cached);
        let Records { read, skipped, overlong, duplicates, .. } = records;
        let skipped = skipped - overlong - duplicates;
        ensure!(read > 0, "{}: there are no records", files[0].path.display());
        ensure!(
            overlong == 0 || records.used > 0,
            "no record fits in {} tokens; raise the limit, or set overlong_records to cut",
            self.plan.data.max_seq_length
        );
        ensure!(
            100 * skipped <= MAX_SKIPPED_PERCENT * read,
            "{skipped} of {read} records give nothing to learn, which is above the limit of \
             {MAX_SKIPPED_PERCENT}%; correct or remove them:{}",
            records.skipped_lines
        );
        Ok(Some((Dataset::new(store, files.into()), records)))
    }

    /// Joins documents into blocks. It follows the split, so no document is on both sides of it.
    fn packed(&mut self, records: Option<Dataset>) -> Result<Option<Dataset>> {
        let has_documents = |set: &&Dataset| set.entries().any(store::IndexEntry::is_document);
        let Some(documents) = records.as_ref().filter(has_documents) else { return Ok(records) };
        let block_size = self.plan.data.max_seq_length;
        let mut key = blake3::Hasher::new();
        let joins = self.plan.data.joins_documents;
        key.update(format!("{:?} {block_size} {joins}", build::program()).as_bytes());
        for entry in documents.entries() {
            key.update(bytemuck::bytes_of(entry));
        }
        let (store, _) = self.cache.get(key.finalize(), self.progress, |writer, progress| {
            pack::pack(documents, block_size, joins, writer, progress).map(|()| Counts::default())
        })?;
        Ok(Some(Dataset::new(store, documents.files().clone())))
    }
}
