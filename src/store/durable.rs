//! File operations after which a crash leaves the old contents or the new, never a mixture.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use rustix::fs::{Advice, fadvise};
use serde::Serialize;
use tempfile::TempDir;

const STAGING_PREFIX: &str = ".trainer-partial-";
/// The disk gets a large file in pieces of this size, so that the final sync has little to wait for.
const WRITEBACK_BYTES: u64 = 8 << 20;

/// The folder that holds a path, which for a bare name is the current one.
pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A hidden folder inside `folder`, from which files can be renamed into place.
pub fn stage(folder: &Path) -> Result<TempDir> {
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(folder);
    staging.with_context(|| format!("cannot write in {}", folder.display()))
}

/// The unfinished files and folders in `folder`.
pub fn staged_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = file_names(folder)?.into_iter().filter(|name| name.starts_with(STAGING_PREFIX));
    Ok(names.map(|name| folder.join(name)).collect())
}

/// Removes the unfinished files and folders that a killed process left.
pub fn clear_staging(folder: &Path) -> Result<()> {
    for path in staged_in(folder)? {
        if path.is_dir() { fs::remove_dir_all(path)? } else { fs::remove_file(path)? }
    }
    Ok(())
}

/// Flushes a file, or a folder's list of names, to the disk.
pub fn sync(path: &Path) -> Result<()> {
    let synced = File::open(path).and_then(|file| file.sync_all());
    synced.with_context(|| format!("cannot sync {}", path.display()))
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The entries of a folder, sorted.
pub fn file_names(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let names =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| entry.map(name)).collect());
    let mut names: Vec<String> =
        names.with_context(|| format!("cannot list {}", folder.display()))?;
    names.sort();
    Ok(names)
}

/// A file that gets its final name only once `finish` has synced it.
pub struct PendingFile {
    path: PathBuf,
    file: BufWriter<tempfile::NamedTempFile>,
    /// Whether what has reached the disk stays in the page cache, for a reader that comes soon.
    pub is_cached: bool,
    written: u64,
    /// How much of that the disk has been given.
    sent: u64,
}

impl PendingFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = tempfile::Builder::new()
            .prefix(STAGING_PREFIX)
            .make_in(parent_of(path), |path| File::create_new(path))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self {
            path: path.to_owned(),
            file: BufWriter::new(file),
            is_cached: true,
            written: 0,
            sent: 0,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.file.write_all(bytes);
        written.with_context(|| format!("cannot write {}", self.path.display()))?;
        self.written += bytes.len() as u64;
        if self.written - self.sent >= WRITEBACK_BYTES {
            // This hint starts writing the dirty pages, and frees the clean ones.
            let from = if self.is_cached { self.sent } else { 0 };
            fadvise(self.file.get_ref(), from, None, Advice::DontNeed).ok();
            self.sent = self.written;
        }
        Ok(())
    }

    pub fn rewrite(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = self
            .file
            .flush()
            .and_then(|()| self.file.get_ref().as_file().write_all_at(bytes, offset));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn finish(self) -> Result<()> {
        let Self { path, file, .. } = self;
        let persist = || -> std::io::Result<()> {
            let file = file.into_inner()?;
            file.as_file().sync_all()?;
            let folder = File::open(file.path().with_file_name("."))?;
            file.persist(&path)?;
            folder.sync_all()
        };
        persist().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = PendingFile::create(path)?;
    file.write(bytes)?;
    file.finish()
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, &pretty(value)?)
}

pub fn pretty(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value)? + "\n").into_bytes())
}

/// The bytes that this user can still write where `path` lies.
pub fn free_space(path: &Path) -> Option<u64> {
    let volume = rustix::fs::statvfs(path).ok().filter(|volume| volume.f_blocks > 0)?;
    Some(volume.f_bavail.saturating_mul(volume.f_frsize))
}

/// Fails if `what`, which takes `needed` bytes, is known not to fit in `folder`.
pub fn require_space(folder: &Path, needed: u64, what: &str) -> Result<()> {
    let Some(free) = free_space(folder).filter(|&free| free < needed) else { return Ok(()) };
    let [needed, free] = [needed, free].map(ByteSize);
    bail!("{what} takes {needed}, but {} has {free} free", folder.display())
}
