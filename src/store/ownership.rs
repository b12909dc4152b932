//! The one rule for every file that a command writes: a path may be written only if it is new, or
//! holds what we wrote there, unchanged.

use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::durable::{file_names, parent_of, stage, staged_in, sync, write_json};
use crate::model::read_json;

/// What [`write_alone`] calls its file in the staging folder.
const DRAFT: &str = "draft";
const FOLDER_DRAFT_PREFIX: &str = ".trainer-draft-";

/// What we know of a file that we wrote.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Written {
    /// Its possible hashes. The new hash is recorded before the file is replaced, so after a crash
    /// both versions count as ours.
    Blake3(Vec<String>),
    /// Ours whatever it holds: a log that was still growing, or a report of the first release.
    Unchecked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// There is no such file, or an empty one.
    Nobody,
    Us,
    Another,
}

/// A link or an unreadable file is never ours.
pub fn owner(path: &Path, written: Option<&Written>) -> Owner {
    let Ok(found) = path.symlink_metadata() else { return Owner::Nobody };
    match written {
        _ if !found.is_file() => Owner::Another,
        _ if found.len() == 0 => Owner::Nobody,
        Some(Written::Unchecked) => Owner::Us,
        Some(Written::Blake3(known)) if hash(path).is_ok_and(|it| known.contains(&it)) => Owner::Us,
        _ => Owner::Another,
    }
}

/// Whether a whole new folder may take this name. Renaming it there fails if that has changed.
pub fn is_free_for_folder(path: &Path) -> bool {
    !path.exists() || path.read_dir().is_ok_and(|mut files| files.next().is_none())
}

impl Written {
    /// The record for a path that is about to be replaced by contents with this hash.
    pub(super) fn next(path: &Path, hash_to_come: String) -> Self {
        Self::Blake3(hash(path).into_iter().chain([hash_to_come]).collect())
    }
}

pub fn hash(path: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    let read = File::open(path).and_then(|file| hasher.update_reader(file).map(drop));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hasher.finalize().to_string())
}

/// Frees a name by renaming its file to end in `.old1`, or the next free number.
pub fn set_aside(path: &Path) -> Result<Option<PathBuf>> {
    let exists = |path: &Path| path.symlink_metadata().is_ok();
    let mut asides = (1..).map(|number| path.with_added_extension(format!("old{number}")));
    let Some(aside) = asides.find(|aside| !exists(aside)).filter(|_| exists(path)) else {
        return Ok(None);
    };
    fs::rename(path, &aside).with_context(|| format!("cannot move {} aside", path.display()))?;
    Ok(Some(aside))
}

/// Has `fill` write a file that belongs to no run. What we wrote there is noted in `notes`, a
/// folder; without it, only the same contents may be written again.
pub fn write_alone(
    path: &Path,
    notes: Option<&Path>,
    fill: impl FnOnce(&File) -> Result<()>,
) -> Result<()> {
    if is_stream(path) {
        return fill(&File::options().append(true).open(path)?);
    }
    let path = resolved(path)?;
    let staging = stage(parent_of(&path))?;
    let draft = staging.path().join(DRAFT);
    let file = File::create(&draft)?;
    // Where the disk has no locks, `remove_abandoned_drafts` gets none either.
    file.try_lock().ok();
    fill(&file)?;
    sync(&draft)?;

    let note = notes.map(|folder| note_for(&path, folder));
    let new = hash(&draft)?;
    let earlier = note.as_ref().and_then(|note| read_json(note).ok());
    let known = [earlier, Some(Written::Blake3(vec![new.clone()]))];
    ensure!(
        known.iter().any(|written| owner(&path, written.as_ref()) != Owner::Another),
        "it exists, and is not as trainer wrote it; remove it, or name another file"
    );
    if let Some((folder, note)) = notes.zip(note) {
        // If the record cannot be saved, a later command only refuses to overwrite the file.
        fs::create_dir_all(folder).ok();
        write_json(&note, &Written::next(&path, new)).ok();
    }
    Ok(fs::rename(draft, path)?)
}

/// Removes what [`write_alone`] was writing in `folder` when its process was killed.
pub fn remove_abandoned_drafts(folder: &Path) {
    for staging in staged_in(folder).unwrap_or_default() {
        let draft = staging.join(DRAFT);
        // A writer takes the lock before it writes.
        let is_begun =
            draft.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
        if is_begun && File::open(draft).is_ok_and(|file| file.try_lock().is_ok()) {
            fs::remove_dir_all(staging).ok();
        }
    }
}

/// A hidden folder that is to be renamed once it is whole.
pub struct FolderDraft {
    folder: tempfile::TempDir,
    _lock: File,
}

impl FolderDraft {
    /// Also removes those that killed processes left in `parent`.
    pub fn new(parent: &Path) -> Result<Self> {
        for name in file_names(parent)?.iter().filter(|it| it.starts_with(FOLDER_DRAFT_PREFIX)) {
            let old = parent.join(name);
            // A writer takes the lock before it writes.
            let is_begun = old.read_dir().is_ok_and(|mut files| files.next().is_some());
            if is_begun && File::open(&old).is_ok_and(|folder| folder.try_lock().is_ok()) {
                fs::remove_dir_all(old).ok();
            }
        }
        let folder = tempfile::Builder::new().prefix(FOLDER_DRAFT_PREFIX).tempdir_in(parent)?;
        let lock = File::open(folder.path())?;
        lock.try_lock().ok();
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Leaves it to the user, under a name that is neither hidden nor removed later.
    pub fn keep(self) -> PathBuf {
        let hidden = self.folder.keep();
        let name = hidden.file_name().unwrap_or_default().to_string_lossy();
        let visible = hidden.with_file_name(name.trim_start_matches('.'));
        if fs::rename(&hidden, &visible).is_ok() { visible } else { hidden }
    }
}

/// Whose file [`write_alone`] would find at `path`, for work that is too long to be refused at its end.
pub fn owner_alone(path: &Path, notes: Option<&Path>) -> Result<Owner> {
    if is_stream(path) {
        return Ok(Owner::Nobody);
    }
    let path = resolved(path)?;
    let earlier = notes.and_then(|folder| read_json(&note_for(&path, folder)).ok());
    Ok(owner(&path, earlier.as_ref()))
}

/// The same path before and after the file exists.
fn resolved(path: &Path) -> Result<PathBuf> {
    let folder = parent_of(path).canonicalize().ok();
    let within = folder.zip(path.file_name()).map(|(folder, name)| folder.join(name));
    Ok(path.canonicalize().ok().or(within).map_or_else(|| std::path::absolute(path), Ok)?)
}

fn note_for(path: &Path, notes: &Path) -> PathBuf {
    notes.join(format!("{}.json", blake3::hash(path.as_os_str().as_encoded_bytes())))
}

/// A pipe, a terminal or one of our own descriptors, where writing replaces nothing.
fn is_stream(path: &Path) -> bool {
    let kind = fs::metadata(path).map(|found| found.file_type());
    kind.is_ok_and(|kind| kind.is_fifo() || kind.is_char_device())
        || ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|own| path.starts_with(own))
}

/// A new folder for a result that cannot go where it should. Others may share `parent`, so only
/// this user can enter it.
pub fn private_folder(parent: &Path, prefix: &str) -> Result<tempfile::TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    Ok(tempfile::Builder::new().prefix(prefix).permissions(private).tempdir_in(parent)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_draft_folder_of_a_killed_process_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let [running, killed, kept] = [(); 3].map(|()| {
            let draft = FolderDraft::new(parent.path()).unwrap();
            fs::write(draft.path().join("weights"), "half").unwrap();
            draft
        });
        let FolderDraft { folder, _lock: lock } = killed;
        lock.unlock().unwrap();
        let (killed, kept) = (folder.keep(), kept.keep());
        FolderDraft::new(parent.path()).unwrap();
        assert_eq!([running.path(), &killed, &kept].map(Path::exists), [true, false, true]);
    }
}
