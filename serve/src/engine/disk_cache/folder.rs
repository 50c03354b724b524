//! A bounded folder of checked files, which any number of engines and processes share.
//!
//! A file is its contents and then the SHA-256 of its name and contents. It appears by renaming, and is never synced:
//! after a power cut the hash tells. Its time of modification is its latest use. Writers take turns by a lock on the
//! ledger, which counts the folder's bytes. Readers take no lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use qconv_error::{Result, error};
use qconv_format::{busy, private};
use sha2::{Digest, Sha256};

use super::access::claim;
use super::names::{Name, is_entry};

const LEDGER: &str = "qconv-cache.lock";
/// Only the holder of the lock writes it, so one that the next holder finds was left by a kill.
const PARTIAL: &str = "qconv-cache.partial";
const DIGEST_BYTES: usize = 32;
/// Files take whole blocks of the disk.
const BLOCK_BYTES: u64 = 4096;
/// Making room lists the whole folder, so it frees this part of the bound beyond what is needed.
const SPARE_SHARE: u64 = 16;
const LOCK_PATIENCE: Duration = Duration::from_secs(20);
const LOCK_POLL: Duration = Duration::from_millis(2);
/// A use that is further in the future comes from a wrong clock.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

/// A folder that has been found fit for the prompt cache.
#[derive(Clone, Debug)]
pub struct CacheFolder {
    path: PathBuf,
    bound: u64,
}

fn is_own_file(name: &str) -> bool {
    is_entry(name) || [LEDGER, PARTIAL].contains(&name)
}

fn digest(name: &Name, contents: &[u8]) -> [u8; DIGEST_BYTES] {
    Sha256::new().chain_update(&name.file).chain_update(contents).finalize().into()
}

/// What a file with contents of this length counts for.
pub(super) fn cost(bytes: usize) -> u64 {
    ((bytes + DIGEST_BYTES) as u64).next_multiple_of(BLOCK_BYTES)
}

fn remove(path: &Path) -> io::Result<()> {
    busy::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl CacheFolder {
    /// Creates the folder if need be. The cache's files in it, of all models, will take at most `bound` bytes.
    pub fn open(path: &Path, bound: u64) -> Result<Self> {
        let is_full = |error: &io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let claimed = std::path::absolute(path).and_then(|path| match claim(&path, is_own_file) {
            // There may be room later, and the writer warns until then.
            Err(error) if !is_full(&error) => Err(error),
            _ => Ok(path),
        });
        let path = claimed.map_err(|error| {
            error!(
                "cannot keep the prompt cache in `{}`: {error}",
                path.display(),
                hint = "give --prompt-cache-dir a new or empty folder, in a place where you can write"
            )
        })?;
        Ok(Self { path, bound })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// How much of the most recently used files is sure to stay.
    pub(super) fn capacity(&self) -> u64 {
        (self.bound - self.bound / SPARE_SHARE).saturating_sub(BLOCK_BYTES)
    }

    /// Only an ordinary file counts: opening a pipe could wait for ever.
    pub(super) fn has(&self, name: &Name) -> bool {
        self.path.join(&name.file).symlink_metadata().is_ok_and(|metadata| metadata.is_file())
    }

    /// Records a use. False if there is no such file.
    pub(super) fn touch(&self, name: &Name) -> bool {
        let open = || File::options().write(true).open(self.path.join(&name.file));
        self.has(name) && open().and_then(|file| file.set_modified(name.used)).is_ok()
    }

    /// Contents that must be `bytes` long, whatever the file says. A damaged file is removed.
    pub(super) fn read(&self, name: &Name, bytes: usize) -> Option<Vec<u8>> {
        let path = self.path.join(&name.file);
        let mut file = self.has(name).then(|| File::open(&path).ok())??;
        let mut contents = vec![0; bytes];
        let mut recorded = [0; DIGEST_BYTES];
        let is_whole = file.metadata().is_ok_and(|metadata| metadata.len() == (bytes + DIGEST_BYTES) as u64)
            && file.read_exact(&mut contents).and_then(|()| file.read_exact(&mut recorded)).is_ok();
        if is_whole && recorded == digest(name, &contents) {
            self.touch(name);
            return Some(contents);
        }
        tracing::warn!("removing `{}` from the prompt cache, because it is damaged", path.display());
        remove(&path).ok();
        None
    }

    /// Leaves a sound file of that name as it is.
    pub(super) fn write(&self, name: &Name, contents: &[u8]) -> io::Result<()> {
        if self.read(name, contents.len()).is_some() {
            return Ok(());
        }
        let digest = digest(name, contents);
        let needed = cost(contents.len());
        let mut ledger = self.lock()?;
        let used = match ledger.read().filter(|used| used.saturating_add(needed) <= self.bound) {
            Some(used) => used,
            None => self.evict(needed)?,
        };
        // First, so that a kill leaves the count too high. That only brings the next listing forward.
        ledger.write(used + needed)?;
        let partial = self.path.join(PARTIAL);
        let written = private::open_file().create_new(true).open(&partial).and_then(|mut file| {
            file.write_all(contents)?;
            file.write_all(&digest)?;
            file.set_modified(name.used)
        });
        written
            .and_then(|()| busy::rename(&partial, self.path.join(&name.file)))
            .inspect_err(|_| drop(remove(&partial)))
    }

    /// Counts the folder afresh, and holds it to a bound that may be lower than the last.
    pub(super) fn tidy(&self) -> io::Result<()> {
        let mut ledger = self.lock()?;
        ledger.write(self.evict(0)?)
    }

    /// Makes room for `needed` bytes by removing the least recently used files. Gives how many are then in use.
    fn evict(&self, needed: u64) -> io::Result<u64> {
        let latest = SystemTime::now() + CLOCK_SLACK;
        let mut files = Vec::new();
        for entry in self.path.read_dir()? {
            let entry = entry?;
            let metadata = entry.file_name().to_str().is_some_and(is_entry).then(|| entry.metadata().ok()).flatten();
            if let Some(metadata) = metadata.filter(fs::Metadata::is_file) {
                let used = metadata.modified().ok().filter(|&time| time <= latest);
                files.push((used, metadata.len().next_multiple_of(BLOCK_BYTES), entry.file_name()));
            }
        }
        let mut total = files.iter().map(|&(_, bytes, _)| bytes).fold(0, u64::saturating_add);
        if total.saturating_add(needed + BLOCK_BYTES) > self.bound {
            files.sort_unstable();
            for (_, bytes, name) in files {
                if total.saturating_add(needed) <= self.capacity() {
                    break;
                }
                remove(&self.path.join(name))?;
                total = total.saturating_sub(bytes);
            }
        }
        // The ledger takes a block too.
        Ok(total + BLOCK_BYTES)
    }

    fn lock(&self) -> io::Result<Ledger> {
        // Deleting the folder is a fair way to empty the cache.
        if !self.path.join(LEDGER).exists() {
            claim(&self.path, is_own_file)?;
        }
        if self.path.join(LEDGER).symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(io::Error::other(format!("`{LEDGER}` is not an ordinary file")));
        }
        let file = private::open_file().read(true).create(true).open(self.path.join(LEDGER))?;
        let started = Instant::now();
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_PATIENCE => thread::sleep(LOCK_POLL),
                Err(TryLockError::WouldBlock) => return Err(io::Error::other("another server keeps it locked")),
                // Some network file systems have no locks.
                Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => return Err(error),
                _ => break,
            }
        }
        remove(&self.path.join(PARTIAL))?;
        Ok(Ledger(file))
    }
}

/// The locked file. It holds the bytes in use, and their complement as a check.
struct Ledger(File);

impl Ledger {
    fn read(&mut self) -> Option<u64> {
        let mut words = [[0; 8]; 2];
        self.0.read_exact(words.as_flattened_mut()).ok()?;
        let [used, check] = words.map(u64::from_le_bytes);
        (used == !check).then_some(used)
    }

    fn write(&mut self, used: u64) -> io::Result<()> {
        self.0.rewind()?;
        self.0.write_all([used, !used].map(u64::to_le_bytes).as_flattened())
    }
}
