//! Tells a file of ours that was cut or garbled from one that was edited or replaced.

use std::fs;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Identity, RunFolder, record};
use crate::model::hub::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use crate::model::read_json;
use crate::store::checkpoint::Checkpoint;
use crate::store::checksum::{self, is_tensors};
use crate::store::ownership::{Owner, Written};

impl RunFolder {
    /// Whether this run finished here, and its result is as it was saved or has only been edited.
    pub fn holds_finished(&self, identity: &Identity) -> bool {
        let is_whole = |name: &PathBuf| match self.owner(name) {
            Owner::Us => self.record.files[name] != Written::Unchecked || !self.is_damaged(name),
            Owner::Another if is_tensors(name) => false,
            Owner::Another => reads_as_edited(&self.path, name),
            Owner::Nobody => false,
        };
        self.record.finished && self.may_hold(identity) && self.record.results.iter().all(is_whole)
    }

    pub fn is_damaged(&self, name: &Path) -> bool {
        let path = self.path.join(name);
        self.record.files.contains_key(name)
            && path.is_file()
            && match is_tensors(name) {
                true => checksum::verify(&path).is_err(),
                false if self.record.files[name] == Written::Unchecked => is_cut(&self.path, name),
                false => self.owner(name) == Owner::Another && !reads_as_edited(&self.path, name),
            }
    }
}

/// Whether a file holds only the start of what another copy of it holds.
pub fn is_cut(folder: &Path, name: &Path) -> bool {
    let Ok(bytes) = fs::read(folder.join(name)) else { return false };
    let checkpoints = Checkpoint::all_in(folder).unwrap_or_default();
    let copy = checkpoints.iter().find_map(|checkpoint| {
        let copy = fs::read(checkpoint.path.join(name)).ok()?;
        (blake3::hash(&copy).to_hex().as_str() == checkpoint.hash_of(name)?).then_some(copy)
    });
    let template = |file: &str, key: &str| {
        let object: Value = read_json(&folder.join(file)).ok()?;
        Some(object[key].as_str()?.as_bytes().to_vec())
    };
    let templates = [(record::FILE, "template"), (TOKENIZER_CONFIG, "chat_template")].into_iter();
    let templates = templates.filter(|_| name.ends_with(CHAT_TEMPLATE));
    let mut copies =
        copy.into_iter().chain(templates.filter_map(|(file, key)| template(file, key)));
    copies.any(|whole| whole.strip_prefix(&*bytes).is_some_and(|end| !end.trim_ascii().is_empty()))
}

/// Edited JSON still parses, and edited text has no NUL and is not a cut-off copy.
fn reads_as_edited(folder: &Path, name: &Path) -> bool {
    let Ok(text) = fs::read_to_string(folder.join(name)) else { return false };
    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    match name.extension().and_then(|extension| extension.to_str()) {
        Some("json") => is_json(text.trim_start_matches('\u{feff}')),
        Some("jsonl") => text.lines().all(is_json),
        _ => !text.contains('\0') && !is_cut(folder, name),
    }
}
