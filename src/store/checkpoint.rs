//! `checkpoint-N` folders, which appear whole or not at all and can prove that they are intact.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::durable::{self, file_names, stage, sync, write_json};
use super::ownership::{Owner, Written, hash, owner, set_aside};
use crate::model::read_json;

/// Raised whenever an older release could misread a checkpoint.
pub const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "checkpoint.json";
/// Only the newest checkpoint has this file, and none needs it, so the manifest leaves it out.
pub const EARLIER_LOG: &str = "earlier_log.jsonl";
/// Only tensor files are larger.
const LARGE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct CheckpointManifest {
    format_version: u32,
    step: u64,
    /// Whether the guard's probe found these weights healthy.
    healthy: bool,
    /// The BLAKE3 hash of every other file.
    files: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub path: PathBuf,
    manifest: CheckpointManifest,
}

impl Checkpoint {
    pub fn path_in(folder: &Path, step: u64) -> PathBuf {
        folder.join(format!("checkpoint-{step}"))
    }

    /// The folders in `folder` that are named like checkpoints, newest first.
    pub fn paths_in(folder: &Path) -> Result<Vec<PathBuf>> {
        let step = |name: &String| name.strip_prefix("checkpoint-")?.parse().ok();
        let steps: BTreeSet<u64> = file_names(folder)?.iter().filter_map(step).collect();
        Ok(steps.into_iter().rev().map(|step| Self::path_in(folder, step)).collect())
    }

    /// The checkpoints in `folder` whose manifest can be read, newest first.
    pub fn all_in(folder: &Path) -> Result<Vec<Self>> {
        Ok(Self::paths_in(folder)?.iter().filter_map(|path| Self::open(path).ok()).collect())
    }

    /// Reads the manifest only.
    pub fn open(path: &Path) -> Result<Self> {
        let manifest: CheckpointManifest = read_json(&path.join(MANIFEST))?;
        let plain = |name: &String| {
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        ensure!(manifest.files.keys().all(plain), "{MANIFEST} names a file outside its folder");
        Ok(Self { path: path.to_owned(), manifest })
    }

    /// Has `fill` write the files, then makes them durable and gives the folder its name. `fill`
    /// returns the hashes that it knows, so that those files are not read again.
    pub fn write(
        folder: &Path,
        step: u64,
        healthy: bool,
        fill: impl FnOnce(&Path) -> Result<BTreeMap<String, String>>,
    ) -> Result<Self> {
        let staging = stage(folder)?;
        let mut files = fill(staging.path())?;
        for name in file_names(staging.path())? {
            let file = staging.path().join(&name);
            sync(&file)?;
            if name != EARLIER_LOG && !files.contains_key(&name) {
                files.insert(name, hash(&file)?);
            }
        }
        let manifest = CheckpointManifest { format_version: FORMAT_VERSION, step, healthy, files };
        write_json(&staging.path().join(MANIFEST), &manifest)?;
        let path = Self::path_in(folder, step);
        free_name(&path)?;
        fs::rename(staging.path(), &path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        sync(folder)?;
        Ok(Self { path, manifest })
    }

    /// The checkpoints of earlier steps that lie beside this one.
    pub fn older(&self) -> Result<Vec<Self>> {
        let mut all = Self::all_in(durable::parent_of(&self.path))?;
        all.retain(|other| other.step() < self.step());
        Ok(all)
    }

    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    pub fn hash_of(&self, name: &Path) -> Option<&str> {
        self.manifest.files.get(name.to_str()?).map(String::as_str)
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        self.path.canonicalize().ok() == Self::path_in(folder, self.step()).canonicalize().ok()
    }

    pub fn is_healthy(&self) -> bool {
        self.manifest.healthy
    }

    pub fn bytes(&self) -> u64 {
        let size = |name| Some(fs::metadata(self.path.join(name)).ok()?.len());
        self.manifest.files.keys().filter_map(size).sum()
    }

    /// Fails for a checkpoint from a later release, which is not damage and must not be passed over.
    pub fn check_version(&self) -> Result<()> {
        let version = self.manifest.format_version;
        let path = self.path.display();
        ensure!(
            version <= FORMAT_VERSION,
            "{path} has format version {version}, and this trainer reads up to {FORMAT_VERSION}; \
             upgrade trainer"
        );
        Ok(())
    }

    pub fn verify(&self) -> Result<()> {
        self.check_version()?;
        for (name, expected) in &self.manifest.files {
            ensure!(hash(&self.path.join(name))? == *expected, "{name} fails its checksum");
        }
        Ok(())
    }

    /// Removes the files that are as we wrote them, and the folder if that empties it. The manifest
    /// goes last, so that an interrupted removal can be finished.
    pub fn remove(self) -> Result<()> {
        let sealed = self.path.join(MANIFEST).metadata().map(|it| (it.mtime(), it.mtime_nsec()));
        // Avoids hashing gigabytes again. A file that is moved here keeps its mtime, but not its
        // ctime.
        let is_large_and_untouched = |file: Metadata| {
            let changed = (file.ctime(), file.ctime_nsec());
            file.len() > LARGE_BYTES && sealed.as_ref().is_ok_and(|&sealed| changed < sealed)
        };
        for (name, hash) in &self.manifest.files {
            let file = self.path.join(name).symlink_metadata();
            let written = match file.is_ok_and(is_large_and_untouched) {
                true => Written::Unchecked,
                false => Written::Blake3(vec![hash.clone()]),
            };
            if owner(&self.path.join(name), Some(&written)) != Owner::Another {
                durable::remove(&self.path.join(name))?;
            }
        }
        [EARLIER_LOG, MANIFEST]
            .iter()
            .try_for_each(|name| durable::remove(&self.path.join(name)))?;
        match fs::remove_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
            other => other.with_context(|| format!("cannot remove {}", self.path.display())),
        }
    }

    /// Removes the oldest checkpoints beyond `limit`, but never the one of `step`, the last healthy
    /// one, or those in `spared`.
    pub fn rotate(folder: &Path, limit: usize, step: u64, spared: &[u64]) -> Result<()> {
        let mut all = Self::all_in(folder)?;
        all.retain(|checkpoint| checkpoint.step() <= step);
        let last_healthy = all.iter().find(|checkpoint| checkpoint.is_healthy()).map(Self::step);
        let keeps = |at: u64| at == step || Some(at) == last_healthy || spared.contains(&at);
        let excess = all.len().saturating_sub(limit);
        all.into_iter()
            .rev()
            .filter(|old| !keeps(old.step()))
            .take(excess)
            .try_for_each(Self::remove)
    }
}

/// Frees a checkpoint's name. Whatever we did not write there is moved aside, never deleted.
fn free_name(path: &Path) -> Result<()> {
    if let Ok(ours) = Checkpoint::open(path) {
        ours.remove()?;
    }
    set_aside(path).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(folder: &Path, step: u64, healthy: bool) -> Checkpoint {
        let fill = |into: &Path| {
            fs::write(into.join("weights"), step.to_le_bytes())?;
            Ok(BTreeMap::new())
        };
        Checkpoint::write(folder, step, healthy, fill).unwrap()
    }

    fn steps(folder: &Path) -> Vec<u64> {
        Checkpoint::all_in(folder).unwrap().iter().map(Checkpoint::step).collect()
    }

    #[test]
    fn rotation_spares_the_newest_the_best_and_the_last_healthy() {
        let folder = tempfile::tempdir().unwrap();
        for step in 1..=10 {
            write(folder.path(), step, step <= 5);
            Checkpoint::rotate(folder.path(), 1, step, &[2]).unwrap();
        }
        assert_eq!(steps(folder.path()), [10, 5, 2]);
    }

    #[test]
    fn a_failed_write_leaves_the_folder_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let old = write(folder.path(), 1, true);
        let failing = |into: &Path| {
            fs::write(into.join("weights"), "half")?;
            anyhow::bail!("no space")
        };
        assert!(Checkpoint::write(folder.path(), 1, true, failing).is_err());
        assert_eq!(file_names(folder.path()).unwrap(), ["checkpoint-1"]);
        old.verify().unwrap();
    }

    #[test]
    fn a_changed_file_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = write(folder.path(), 1, true);
        fs::write(checkpoint.path.join("weights"), 3u64.to_le_bytes()).unwrap();
        assert_eq!(checkpoint.verify().unwrap_err().to_string(), "weights fails its checksum");
    }

    #[test]
    fn an_older_file_that_was_moved_in_outlives_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let mine = folder.path().join("mine");
        let place = write(folder.path(), 1, true).path.join("weights");
        fs::write(&mine, "mine").unwrap();
        fs::File::open(&mine).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::rename(mine, &place).unwrap();
        write(folder.path(), 2, true);
        Checkpoint::rotate(folder.path(), 1, 2, &[]).unwrap();
        assert_eq!((steps(folder.path()), fs::read(place).unwrap()), (vec![2], b"mine".into()));
    }

    #[test]
    fn other_peoples_files_outlive_a_replacement() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(write(folder.path(), 1, true).path.join("notes"), "mine").unwrap();
        write(folder.path(), 1, false).verify().unwrap();
        assert_eq!(file_names(&folder.path().join("checkpoint-1.old1")).unwrap(), ["notes"]);
    }
}
