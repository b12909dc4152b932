//! The adapter or model that a run ends with, and that each checkpoint holds.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use super::replica::Replica;
use crate::model::Model;
use crate::model::checkpoint::{WEIGHT_FILES, index_name};
use crate::model::hub::{
    ADAPTER_CONFIG, ADAPTER_FILES, ADDED_TOKENS, CHAT_TEMPLATE, GENERATION_CONFIG, SPECIAL_TOKENS,
    TEMPLATE_RECORD, TOKENIZER_CONFIG, VOCABULARIES,
};
use crate::store::adapter::{self, Origin};
use crate::store::checkpoint::Checkpoint;
use crate::store::durable::{file_names, free_space};
use crate::store::{plain, text_files};
use crate::train::engine::TrainingEngine;
use crate::train::setup::Setup;

/// What another program needs to use the weights: the adapter or model, its tokenizer and template.
pub(super) fn write(folder: &Path, setup: &Setup, replica: &mut Replica) -> Result<()> {
    let Replica { device, engine: TrainingEngine { model, .. }, .. } = replica;
    let full = model.spec.lora().is_none();
    if full {
        plain::write_trained(folder, setup.base.folder(), device, model)?;
    } else {
        let revision = setup.base.commit().map(str::to_owned);
        let origin = Origin { name_or_path: setup.plan.model.name_or_path.clone(), revision };
        adapter::write(folder, device, model, &origin)?;
    }
    let Some(template) = &setup.template else { return Ok(()) };
    text_files::write(folder, template.tokenizer(), Some(template))?;
    if full { plain::add_stop_tokens(folder, template.stop_tokens()) } else { Ok(()) }
}

/// The files that [`write`] makes, and those that a loader would take for part of the result.
pub(super) fn names(setup: &Setup) -> Vec<PathBuf> {
    let mut names = vec![ADAPTER_CONFIG.to_owned()];
    if setup.job.spec.lora().is_some() {
        names.push(ADAPTER_FILES[0].into());
    } else {
        names.extend([WEIGHT_FILES[0], "config.json", GENERATION_CONFIG].map(Into::into));
        names.push(index_name(WEIGHT_FILES[0]));
        let present = file_names(&setup.plan.saving.output_dir);
        names.extend(present.into_iter().flatten().filter(|name| plain::is_shard(name)));
        names.extend(plain::copied_files(setup.base.folder()).into_iter().flatten());
    }
    if let Some(template) = &setup.template {
        let settings = [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS];
        let all = settings.into_iter().chain([CHAT_TEMPLATE, TEMPLATE_RECORD]).chain(VOCABULARIES);
        names.extend(all.map(Into::into));
        let files = template.tokenizer().files().iter().filter_map(|file| file.file_name());
        names.extend(files.map(|name| name.to_string_lossy().into_owned()));
    }
    names.sort();
    names.dedup();
    names.into_iter().map(PathBuf::from).collect()
}

/// Refuses a run whose result and checkpoints would not fit on the disk.
pub(super) fn check_disk_space(setup: &Setup, model: &Model) -> Result<()> {
    let saving = &setup.plan.saving;
    let Some(free) = free_space(&saving.output_dir) else { return Ok(()) };
    let tokenizer = setup.template.iter().flat_map(|template| template.tokenizer().files());
    let tokenizer: u64 = tokenizer.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    let weights = model.trainable.count() as u64;
    let result = tokenizer
        + match model.spec.lora() {
            Some(lora) => adapter::saved_bytes(model, lora),
            None => {
                plain::weight_bytes(setup.base.folder(), &model.architecture, model.spec.compute)?
            }
        };
    let checkpoint = result + 12 * weights;
    // Even a run that saves none of its own needs one when it is stopped.
    let saves = setup.steps.occurrences(saving.every).max(1);
    // A new checkpoint is written before an old one goes.
    let most_at_once = saving.total_limit.map_or(saves, |limit| saves.min(limit as u64 + 1));
    let needed = result.saturating_add(checkpoint.saturating_mul(most_at_once));
    let replaced: u64 = Checkpoint::all_in(&saving.output_dir)?.iter().map(Checkpoint::bytes).sum();
    ensure!(
        needed <= free + replaced,
        "{} has room for {}, and the run needs {}: its result, and {most_at_once} checkpoints of {} \
         at a time. Free some space, choose another output_dir, or lower save_total_limit",
        saving.output_dir.display(),
        ByteSize(free + replaced),
        ByteSize(needed),
        ByteSize(checkpoint)
    );
    Ok(())
}
