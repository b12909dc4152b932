//! The folder of token stores, shared by runs and by the ranks of one run.
//!
//! An entry is `KEY.tokens`. Whoever holds `KEY.lock` builds it as `KEY.*.partial`, renames it, and
//! meanwhile keeps its progress in the lock file for those who wait. A run maps only a copy that
//! has no name, so nothing that happens to the folder can reach its tokens.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Seek};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::progress::{CHECKING, OnProgress, meter};
use super::records::Counts;
use super::store::{Store, StoreWriter};

const MAX_BYTES: u64 = 20 << 30;
const MAX_ENTRIES: usize = 100;
const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 3600);
const POLL: Duration = Duration::from_millis(100);
const WAITING: &str = "waiting for another process to prepare the data";
pub const WRITING: &str = "writing the token cache; free some space or point `cache_dir` elsewhere";

/// The folder for data that can be rebuilt, unless `cache_dir` names another.
pub fn cache_folder() -> Option<PathBuf> {
    let stated = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let stated = stated.filter(|folder| folder.is_absolute());
    Some(stated.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("trainer"))
}

pub struct TokenCache {
    folder: Option<PathBuf>,
    /// The entries of this run, which stay whatever their size.
    in_use: Vec<PathBuf>,
}

impl TokenCache {
    pub fn new(cache_dir: Option<&Path>) -> Self {
        let folder = cache_dir.map(Path::to_owned).or_else(cache_folder);
        Self { folder: folder.map(|folder| folder.join("tokenised")), in_use: Vec::new() }
    }

    /// The store under `key`, made by `build` if it is missing or damaged, and whether it was there.
    pub fn get(
        &mut self,
        key: blake3::Hash,
        progress: OnProgress,
        build: impl FnOnce(&mut StoreWriter, OnProgress) -> Result<Counts>,
    ) -> Result<(Store, bool)> {
        let Some(folder) = &self.folder else {
            return Ok((Store::open(&fill(None, progress, build)?)?, false));
        };
        let path = folder.join(format!("{key}.tokens"));
        self.in_use.push(path.clone());
        if let Some(store) = reuse(&path, progress) {
            return Ok((store, true));
        }
        let Ok(lock) = lock(folder, &path, progress) else {
            return Ok((Store::open(&fill(None, progress, build)?)?, false));
        };
        if let Some(store) = reuse(&path, progress) {
            return Ok((store, true));
        }
        self.tidy(folder);
        let shared = |stage, done: u64, total| {
            // Progress is only informative, so a failure to write it is ignored.
            let _ = lock.write_all_at(bytemuck::bytes_of(&[done, total]), 0);
            progress(stage, done, total);
        };
        let own = fill(Some(folder), &shared, build)?;
        // Without the entry, the next run merely builds it again.
        let _ = publish(&own, folder, key, &path);
        let store = Store::open(&own)?;
        self.tidy(folder);
        Ok((store, false))
    }

    /// Removes what crashed runs left, and the least recently used entries past the limits.
    /// A failure only leaves a file for the next run to remove.
    fn tidy(&self, folder: &Path) {
        let mut stores = Vec::new();
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let Some((key, ending)) = key_and_ending(&path) else { continue };
            let store = folder.join(format!("{key}.tokens"));
            let abandoned = || {
                File::open(store.with_extension("lock"))
                    .map_or(true, |lock| lock.try_lock().is_ok())
            };
            if ending == "tokens" {
                let Ok(metadata) = entry.metadata() else { continue };
                let idle = metadata.modified().ok().and_then(|used| used.elapsed().ok());
                stores.push((!self.in_use.contains(&path), idle, metadata.len(), path));
            } else if (ending == "lock" || ending.ends_with(".partial")) && abandoned() {
                let _ = fs::remove_file(&path);
            }
        }
        stores.sort();
        let mut total = 0;
        for (rank, (removable, idle, bytes, path)) in stores.into_iter().enumerate() {
            total += bytes;
            if removable && (total > MAX_BYTES || rank >= MAX_ENTRIES || idle > Some(MAX_IDLE)) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// `None` for a file that this cache did not write.
fn key_and_ending(path: &Path) -> Option<(blake3::Hash, &str)> {
    let (key, ending) = path.file_name()?.to_str()?.split_once('.')?;
    Some((blake3::Hash::from_hex(key).ok()?, ending))
}

fn reuse(path: &Path, progress: OnProgress) -> Option<Store> {
    let file = File::open(path).ok()?;
    let advance = meter(CHECKING, file.metadata().ok()?.len(), progress);
    let own = unnamed(path.parent()).ok()?;
    copy(&file, &own).ok()?;
    let store = Store::verified(&own, &advance).ok()?;
    // Updates the time of last use, if the folder is writable.
    let _ = file.set_modified(SystemTime::now());
    Some(store)
}

/// Waits, however long it takes, for whoever is building the same entry. The system drops the lock
/// of a process that dies.
fn lock(folder: &Path, store: &Path, progress: OnProgress) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    let lock = options.open(store.with_extension("lock"))?;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => {}
        }
        let mut theirs = [0u64; 2];
        lock.read_at(bytemuck::bytes_of_mut(&mut theirs), 0)?;
        progress(WAITING, theirs[0], theirs[1]);
        std::thread::sleep(POLL);
    }
}

/// A file that no other process can open: in `folder`, unless that cannot be written.
fn unnamed(folder: Option<&Path>) -> Result<File> {
    let beside = folder.and_then(|folder| tempfile::tempfile_in(folder).ok());
    beside.map_or_else(tempfile::tempfile, Ok).context(WRITING)
}

/// The kernel does the copying, and shares the blocks where the file system can.
fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    from.rewind()?;
    io::copy(&mut from, &mut to).map(drop)
}

/// A finished store in a file with no name.
fn fill(
    folder: Option<&Path>,
    progress: OnProgress,
    build: impl FnOnce(&mut StoreWriter, OnProgress) -> Result<Counts>,
) -> Result<File> {
    let file = unnamed(folder)?;
    let mut writer = StoreWriter::new(&file, unnamed(folder)?);
    let counts = build(&mut writer, progress)?;
    writer.finish(&counts).context(WRITING)?;
    Ok(file)
}

/// No sync: after a crash the checksum tells, and the entry is built again.
fn publish(store: &File, folder: &Path, key: blake3::Hash, path: &Path) -> io::Result<()> {
    let prefix = format!("{key}.");
    let partial =
        tempfile::Builder::new().prefix(&prefix).suffix(".partial").tempfile_in(folder)?;
    copy(store, partial.as_file())?;
    partial.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::mpsc;

    use super::*;
    use crate::data::store::Stored;

    fn fetch(cache_dir: &Path, name: &str) -> bool {
        let build = |writer: &mut StoreWriter, _: OnProgress| {
            writer.push(&Stored::document(&[5, 6, 7]), Default::default())?;
            Ok(Counts::default())
        };
        let mut cache = TokenCache::new(Some(cache_dir));
        let (store, reused) =
            cache.get(blake3::hash(name.as_bytes()), &|_, _, _| {}, build).unwrap();
        assert_eq!(store.example(&store.entries()[0]).sequences().next().unwrap().ids, [5, 6, 7]);
        reused
    }

    fn entry(cache_dir: &Path, name: &str, ending: &str) -> PathBuf {
        cache_dir.join(format!("tokenised/{}.{ending}", blake3::hash(name.as_bytes())))
    }

    #[test]
    fn an_entry_is_private_reused_and_rebuilt_after_any_damage() {
        let folder = tempfile::tempdir().unwrap();
        assert!(!fetch(folder.path(), "a") && fetch(folder.path(), "a"));
        let path = entry(folder.path(), "a", "tokens");
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&path), mode(path.parent().unwrap())), (0o600, 0o700));
        let whole = fs::read(&path).unwrap();
        for position in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped, &whole[..position]] {
                fs::write(&path, damaged).unwrap();
                assert!(!fetch(folder.path(), "a"), "byte {position}");
            }
        }
        assert!(fetch(folder.path(), "a"));
    }

    #[test]
    fn an_open_store_outlives_any_damage_to_its_entry() {
        let folder = tempfile::tempdir().unwrap();
        let build = |writer: &mut StoreWriter, _: OnProgress| {
            writer.push(&Stored::document(&[5, 6, 7]), Default::default())?;
            Ok(Counts::default())
        };
        let open =
            || TokenCache::new(Some(folder.path())).get(blake3::hash(b"a"), &|_, _, _| {}, build);
        let [(built, false), (reused, true)] = [open().unwrap(), open().unwrap()] else { panic!() };
        let path = entry(folder.path(), "a", "tokens");
        let file = File::options().write(true).open(path).unwrap();
        for damage in [|file: &File| file.write_all_at(&[9; 8], 0), |file: &File| file.set_len(0)] {
            damage(&file).unwrap();
            for store in [&built, &reused] {
                let example = store.example(&store.entries()[0]);
                assert_eq!(example.sequences().next().unwrap().ids, [5, 6, 7]);
            }
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_gives_a_temporary_store() {
        // Permissions do not bind root, but nobody can make a folder inside a file.
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(!fetch(file.path(), "a") && !fetch(file.path(), "a"));
    }

    #[test]
    fn a_second_rank_waits_sees_the_progress_and_builds_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let key = blake3::hash(b"a");
        let (seen, watched) = mpsc::channel();
        let wait = || {
            let report = |stage, done, total| seen.send((stage, done, total)).unwrap();
            let build = |_: &mut StoreWriter, _: OnProgress| anyhow::bail!("built twice");
            TokenCache::new(Some(folder.path())).get(key, &report, build).unwrap().1
        };
        std::thread::scope(|scope| {
            let mut waiter = None;
            let build = |_: &mut StoreWriter, progress: OnProgress| {
                progress("tokenising", 3, 9);
                waiter = Some(scope.spawn(wait));
                assert_eq!(watched.recv().unwrap(), (WAITING, 3, 9));
                Ok(Counts::default())
            };
            TokenCache::new(Some(folder.path())).get(key, &|_, _, _| {}, build).unwrap();
            assert!(waiter.unwrap().join().unwrap());
        });
    }

    #[test]
    fn old_surplus_and_abandoned_files_go_and_others_stay() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fetch(folder, "recent");
        let plant = |path: PathBuf, bytes: u64, idle: Duration| {
            let file = File::create(&path).unwrap();
            file.set_len(bytes).unwrap();
            file.set_modified(SystemTime::now() - idle).unwrap();
            path
        };
        let doomed = [
            plant(entry(folder, "old", "tokens"), 1, 2 * MAX_IDLE),
            plant(entry(folder, "crashed", "x1.partial"), 1, Duration::ZERO),
            plant(entry(folder, "crashed", "lock"), 0, Duration::ZERO),
        ];
        let foreign = plant(folder.join("tokenised/notes.tokens"), 1, 2 * MAX_IDLE);
        fetch(folder, "new");
        assert!(doomed.iter().all(|path| !path.exists()));
        let large = plant(entry(folder, "large", "tokens"), MAX_BYTES, MAX_IDLE / 2);
        fetch(folder, "newer");
        assert!(!large.exists() && foreign.exists() && fetch(folder, "recent"));
    }
}
