//! Models, tokenizers and adapters by name, with a download's progress shown.

use std::path::PathBuf;

use anyhow::Result;

use crate::dist::Group;
use crate::model::hub::{Access, Kind, Source};
use crate::store::adapter::SavedAdapter;

pub fn fetch(name: &str, kind: Kind, access: &Access, group: &Group) -> Result<Source> {
    let transfer = group.meter();
    Source::open(name, kind, access, &mut |name, done, total| transfer.show(name, done, total))
}

pub fn fetch_weights(source: &mut Source, group: &Group) -> Result<()> {
    let transfer = group.meter();
    source.fetch_weights(&mut |name, done, total| transfer.show(name, done, total))
}

pub fn open_adapter(name: &str, access: &Access, group: &Group) -> Result<(SavedAdapter, PathBuf)> {
    let mut source = fetch(name, Kind::Adapter, access, group)?;
    fetch_weights(&mut source, group)?;
    Ok((SavedAdapter::open(source.folder())?, source.folder().to_owned()))
}
