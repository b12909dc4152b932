//! One file from the Hub into the cache, which it enters only whole and checked.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};

use super::cache::{self, HubCache};
use super::client::{HubClient, RemoteFile};
use super::environment;
use super::retry::{RequestError, RetryPolicy, retry};

const POLL: Duration = Duration::from_millis(100);
const WRITING: &str = "cannot write in the Hub's cache; free some space, or point cache_dir or \
                       HF_HOME elsewhere";

/// The bytes of all downloads so far.
#[derive(Default)]
pub struct ByteCounts {
    pub done: AtomicU64,
    pub total: AtomicU64,
}

pub struct Download<'a> {
    pub client: &'a HubClient,
    pub cache: &'a HubCache,
    pub remote: &'a RemoteFile,
    pub counts: &'a ByteCounts,
    /// This file's part of `counts.done`.
    pub counted: u64,
}

impl Download<'_> {
    pub fn run(mut self) -> Result<()> {
        let blob = self.cache.blob(self.remote);
        cache::make_parent(&blob).context(WRITING)?;
        let lock = self.lock(&blob);
        if !self.cache.has_blob(self.remote) {
            // Resuming an earlier download needs the lock, and a hash to check the result.
            if lock.is_some() && cache::is_hash(&self.remote.etag) {
                self.fill(&blob.with_added_extension("incomplete"), &blob)?;
            } else {
                self.fill(cache::temporary(&blob).context(WRITING)?.path(), &blob)?;
            }
        }
        self.count(self.remote.size.unwrap_or(0));
        self.cache.link(self.remote).context(WRITING)
    }

    /// Waits for another process for as long as its download grows. The lock only saves fetching a
    /// file twice, so one that is stuck, or a file system without locks, gives `None`.
    fn lock(&mut self, blob: &Path) -> Option<File> {
        let lock = self.cache.lock_file(self.remote).ok()?;
        let mut seen = None;
        let mut since = Instant::now();
        while since.elapsed() < 3 * environment::download_timeout() {
            match lock.try_lock() {
                Ok(()) => return Some(lock),
                Err(TryLockError::Error(_)) => return None,
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
            }
            let now = self.newest_temporary(blob);
            if now != seen {
                (seen, since) = (now, Instant::now());
                self.count(now.map_or(0, |(_, bytes)| bytes));
            }
        }
        None
    }

    fn newest_temporary(&self, blob: &Path) -> Option<(SystemTime, u64)> {
        let temporaries = fs::read_dir(blob.parent()?).ok()?.flatten().filter(|entry| {
            entry.file_name().as_encoded_bytes().starts_with(self.remote.etag.as_bytes())
        });
        let temporaries = temporaries.filter_map(|entry| entry.metadata().ok());
        temporaries
            .filter_map(|temporary| Some((temporary.modified().ok()?, temporary.len())))
            .max()
    }

    fn fill(&mut self, temporary: &Path, blob: &Path) -> Result<()> {
        let mut file =
            File::options().create(true).append(true).open(temporary).context(WRITING)?;
        let mut furthest = file.metadata()?.len();
        retry(RetryPolicy::Full, || {
            let received = self.receive(&mut file);
            let length = file.metadata()?.len();
            let advanced = length > furthest;
            furthest = length.max(furthest);
            match received {
                Err(RequestError::Transient(error, None)) if advanced => {
                    Err(RequestError::Interrupted(error))
                }
                Ok(())
                    if self.remote.size.is_some_and(|size| size != length)
                        || !cache::has_hash(temporary, &self.remote.etag)? =>
                {
                    file.set_len(0)?;
                    Err(RequestError::transient(
                        "what the server sent lacks the file's size or hash",
                    ))
                }
                other => other,
            }
        })?;
        file.sync_all().and_then(|()| fs::rename(temporary, blob)).context(WRITING)
    }

    /// Appends the rest of the file, stopping early if there is too much of it.
    fn receive(&mut self, file: &mut File) -> Result<(), RequestError> {
        let size = self.remote.size.unwrap_or(u64::MAX);
        let have = file.metadata()?.len();
        if have >= size {
            return Ok(());
        }
        let (mut response, mut at) = self.client.open(self.remote, have)?;
        file.set_len(at).context(WRITING)?;
        while let Some(chunk) = self.client.chunk(&mut response)?.filter(|_| at <= size) {
            file.write_all(&chunk).context(WRITING)?;
            at += chunk.len() as u64;
            self.count(at);
        }
        // A server that states no length ends a cut answer as it does a whole one.
        if at < self.remote.size.unwrap_or(0) {
            return Err(RequestError::transient("the download was cut short"));
        }
        Ok(())
    }

    fn count(&mut self, bytes: u64) {
        let bytes = bytes.min(self.remote.size.unwrap_or(0));
        self.counts.done.fetch_add(bytes.wrapping_sub(self.counted), Relaxed);
        self.counted = bytes;
    }
}
