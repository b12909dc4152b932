//! `trainer merge`: an adapter and its base as one plain 16-bit model.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgMatches, Command, value_parser};

use super::flags::{flag, text};
use super::{Outcome, Phase, base, factory_file};
use crate::args::DeviceChoice;
use crate::backend::DType;
use crate::dist::ProcessGroup;
use crate::model::hub::HubAccess;
use crate::report::Transfer;
use crate::store::durable::require_space;
use crate::store::merge::{Difference, Merge};
use crate::store::ownership::{FolderDraft, is_free_for_folder};
use crate::store::plain::{add_stop_tokens, weight_bytes};
use crate::store::text_files;
use crate::text::{Template, Tokenizer};
use crate::train::fetch::{fetch_weights, open_adapter};
use crate::train::hardware::Hardware;

/// Rounding the weights to bf16 moves the logits by up to a few hundredths; a wrong merge, by far more.
const MAX_RELATIVE_DIFFERENCE: f64 = 0.15;

pub fn command() -> Command {
    Command::new("merge")
        .about("Merge an adapter and its base into one plain 16-bit model")
        .args([
            flag("adapter", "DIR", "The adapter: a folder or a Hub name").required(true),
            flag("output", "DIR", "A new or empty folder for the merged model")
                .value_parser(value_parser!(PathBuf))
                .required(true),
            flag("dtype", "TYPE", "The type of the merged weights [default: the base's]")
                .value_parser(["bf16", "fp16"]),
            flag("template", "NAME", "The chat template to save with it [default: as in training]"),
        ])
        .args(base::flags())
        .after_help(factory_file::HELP)
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let output = matches.get_one::<PathBuf>("output").expect("it is required");
    let job = MergeJob::prepare(matches, output).preparing()?;
    let Difference { tokens, largest, relative } = job.run().running()?;
    println!(
        "Logits against base plus adapter on {tokens} tokens: largest difference {largest:.2e}, \
         relative {relative:.2e}."
    );
    println!("Wrote the merged model to {}.", output.display());
    Ok(())
}

struct MergeJob {
    merge: Merge,
    dtype: DType,
    stop_tokens: Vec<u32>,
    /// Renamed to the output folder once the model in it has been checked.
    staging: FolderDraft,
    output: PathBuf,
}

impl MergeJob {
    fn prepare(matches: &ArgMatches, output: &Path) -> Result<Self> {
        ensure!(
            is_free_for_folder(output),
            "{} exists and is not an empty folder; merge overwrites nothing, so name another --output",
            output.display()
        );
        let name = text(matches, "adapter").expect("it is required");
        let (adapter, adapter_folder) =
            open_adapter(name, &HubAccess::default(), &ProcessGroup::single())?;
        let (base_name, mut base) = base::fetch(text(matches, "model"), Some(&adapter))?;
        fetch_weights(&mut base, &ProcessGroup::single())?;

        let storage = base::stated_storage(matches, Some(&adapter));
        let merge = Merge::prepare(adapter, base.folder(), storage)?;
        let dtype = match text(matches, "dtype") {
            Some("bf16") => DType::Bf16,
            Some(_) => DType::F16,
            None => merge.default_dtype()?,
        };
        base::announce(&merge, &base_name, dtype.name());

        let cannot_write = || format!("cannot write {}", output.display());
        let output = output.canonicalize().or_else(|_| std::path::absolute(output))?;
        let parent = output.parent().with_context(cannot_write)?;
        fs::create_dir_all(parent).with_context(cannot_write)?;
        let needed = weight_bytes(base.folder(), &merge.architecture, dtype)?;
        require_space(parent, needed, "the merged model")?;
        let staging = FolderDraft::new(parent).with_context(cannot_write)?;
        let template = text(matches, "template");
        let stop_tokens = copy_text(staging.path(), &adapter_folder, base.folder(), template)?;
        Ok(Self { merge, dtype, stop_tokens, staging, output })
    }

    fn run(self) -> Result<Difference> {
        let device = &mut Hardware::find(DeviceChoice::Cpu)?.open()?;
        let folder = self.staging.path();
        let transfer = Transfer::default();
        let total = self.merge.architecture.parameters();
        let mut done = 0;
        self.merge.write(device, folder, self.dtype, |weights| {
            done += weights;
            transfer.show("Merging", done as u64, total as u64);
        })?;
        drop(transfer);
        add_stop_tokens(folder, &self.stop_tokens)?;
        println!("Checking the merged model.");
        let difference = self.merge.verify(device, folder)?;
        ensure!(
            difference.relative <= MAX_RELATIVE_DIFFERENCE,
            "the merged logits differ from those of base plus adapter by {:.2e} (relative), so \
             nothing was kept; --dtype fp16 rounds more finely",
            difference.relative
        );
        // This fails if anything has appeared in the output since the start.
        if let Err(error) = fs::rename(folder, &self.output) {
            let output = self.output.display();
            let kept = self.staging.keep();
            bail!(
                "cannot write {output}: {error}. The merged model is in {} instead",
                kept.display()
            );
        }
        Ok(difference)
    }
}

/// Copies the adapter's tokenizer, else the base's, with the template called `name`, else the one
/// that was trained with. Returns that template's stop tokens.
fn copy_text(folder: &Path, adapter: &Path, base: &Path, name: Option<&str>) -> Result<Vec<u32>> {
    let Some(tokenizer) = Tokenizer::of_adapter(adapter, base)? else { return Ok(Vec::new()) };
    if name.is_none() && !Template::is_saved_in(adapter) {
        return text_files::write(folder, &tokenizer, None).map(|()| Vec::new());
    }
    let template = Template::of_adapter(adapter, name, Arc::new(tokenizer))?;
    text_files::write(folder, template.tokenizer(), Some(&template))?;
    Ok(template.stop_tokens().to_vec())
}
