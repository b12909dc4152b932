//! Models, tokenizers and adapters by name, with a download's progress shown.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::dist::ProcessGroup;
use crate::model::hub::{FolderKind, HubAccess, Pretrained};
use crate::store::adapter::SavedAdapter;
use crate::store::checksum::verify_model;
use crate::text::Template;

pub fn fetch(
    name: &str,
    kind: FolderKind,
    access: &HubAccess,
    group: &ProcessGroup,
) -> Result<Pretrained> {
    let progress = group.progress();
    Pretrained::open(name, kind, access, &mut |name, done, total| progress.show(name, done, total))
}

/// The base called `name` is taken at the commit that `adapter` was trained on, unless `access`
/// names another.
pub fn base_access(name: &str, access: HubAccess, adapter: Option<&SavedAdapter>) -> HubAccess {
    let origin = adapter.and_then(SavedAdapter::origin);
    let recorded = origin.filter(|origin| origin.name_or_path.eq_ignore_ascii_case(name));
    // Other tools' files spell out the default.
    let stated = access.revision.filter(|revision| revision != "main");
    HubAccess { revision: stated.or_else(|| recorded?.revision), ..access }
}

/// Whether `template` was taken only because none was stated, saved with the adapter or fetched.
pub fn falls_back(template: &Template, stated: Option<&str>, adapter: Option<&Path>) -> bool {
    stated.is_none() && template.name() == "plain" && !adapter.is_some_and(Template::is_saved_in)
}

pub fn fetch_weights(source: &mut Pretrained, group: &ProcessGroup) -> Result<()> {
    let progress = group.progress();
    source.fetch_weights(&mut |name, done, total| progress.show(name, done, total))?;
    verify_model(source.folder())
}

pub fn open_adapter(
    name: &str,
    access: &HubAccess,
    group: &ProcessGroup,
) -> Result<(SavedAdapter, PathBuf)> {
    let mut source = fetch(name, FolderKind::Adapter, access, group)?;
    fetch_weights(&mut source, group)?;
    Ok((SavedAdapter::open(source.folder())?, source.folder().to_owned()))
}
