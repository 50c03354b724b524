//! The folder beside the destination that holds unfinished work.
//!
//! Every file ends in the SHA-256 of the rest, so one that was torn or damaged counts as never written.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Result, bail, error};
use qconv_format::lock::{open_for_update, remove_locked_folder, try_lock};
use qconv_format::{busy, canonical_or_absolute};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// The folder of a job's unfinished work has the name of its destination, and then this.
pub const WORK_SUFFIX: &str = ".qconv-work";
/// A folder in the root that has this file holds generated text, which outlasts each of the jobs that share it.
pub(crate) const TEXT_MARK: &str = "generated text";
const SEAL_BYTES: u64 = 32;

pub(crate) struct Work {
    root: PathBuf,
    /// One job's own folder in the root, so that a run with other options neither uses nor destroys its work.
    folder: PathBuf,
    lock: Arc<File>,
}

pub(crate) fn disk_error(path: &Path, error: io::Error) -> anyhow::Error {
    let hint = "check the free disk space and the permissions, then repeat the command; finished layers are kept";
    error!("cannot use `{}`: {error}", path.display(), hint = busy::hint(&error, hint)).into()
}

impl Work {
    /// Opens the folder of the job that `identity` describes.
    pub fn open(destination: &Path, identity: &impl Serialize) -> Result<Self> {
        let root = Self::root(destination)?;
        let folder = root.join(Self::name(identity)?);
        let path = root.join("lock");
        let failed = |error| disk_error(&root, error);
        // Before anything else is made: the holder would take a refused job's folder for unfinished work.
        let Some(lock) = open_for_update(&path).and_then(|file| try_lock(file, &path)).map_err(failed)? else {
            bail!(
                "another qconv is making `{}`",
                destination.display(),
                hint = "wait for it, or choose another output"
            );
        };
        fs::create_dir_all(&folder).map_err(failed)?;
        Ok(Self { root, folder, lock: lock.into() })
    }

    /// A folder within this one, for one size of a ladder.
    pub fn part(&self, index: usize) -> Result<Self> {
        let folder = self.folder.join(format!("size {index}"));
        fs::create_dir_all(&folder).map_err(|error| disk_error(&folder, error))?;
        Ok(Self { root: self.root.clone(), folder, lock: self.lock.clone() })
    }

    pub fn empty(&self) -> Result<()> {
        busy::remove_dir_all(&self.folder).map_err(|error| disk_error(&self.folder, error))
    }

    pub fn name(identity: &impl Serialize) -> Result<String> {
        Ok(hex::encode(&Sha256::digest(serde_json::to_vec(identity)?)[..8]))
    }

    /// What earlier runs of the job have saved.
    pub fn bytes(destination: &Path, identity: &impl Serialize) -> Result<u64> {
        Ok(qconv_format::bytes_in(&Self::root(destination)?.join(Self::name(identity)?)))
    }

    fn root(destination: &Path) -> Result<PathBuf> {
        let path = canonical_or_absolute(destination).map_err(|error| disk_error(destination, error))?;
        let name = path.file_name().ok_or_else(|| {
            error!("`{}` does not end in a name", destination.display(), hint = "choose another output")
        })?;
        Ok(path.with_file_name(OsString::from_iter([name, WORK_SUFFIX.as_ref()])))
    }

    /// Clears away what a run left that was killed just after its artifact appeared.
    pub fn clear_leftovers(destination: &Path, identity: &impl Serialize) -> Result<()> {
        if Self::root(destination)?.exists()
            && let Ok(work) = Self::open(destination, identity)
        {
            work.remove()?;
        }
        Ok(())
    }

    /// Removes this job's work. Gives the root if it still holds that of other jobs.
    pub fn remove(self) -> Result<Option<PathBuf>> {
        self.empty()?;
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten().map(|entry| entry.path());
        let others: Vec<PathBuf> = entries.filter(|path| !path.ends_with("lock")).collect();
        if !others.is_empty() {
            return Ok(others.iter().any(|folder| !folder.join(TEXT_MARK).exists()).then_some(self.root));
        }
        // The job is done, and another may have moved in already. `qconv list` shows whatever stays.
        let _ = remove_locked_folder(&self.root, self.lock);
        Ok(None)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn create(&self, name: &str) -> Result<Unsealed> {
        let path = self.folder.join(name);
        let file = File::create(&path).map_err(|error| disk_error(&path, error))?;
        Ok(Unsealed { path, file, hash: Sha256::new() })
    }

    /// The contents of a file that is whole.
    pub fn sealed(&self, name: &str) -> Option<io::Take<File>> {
        let mut file = File::open(self.folder.join(name)).ok()?;
        let length = file.metadata().ok()?.len().checked_sub(SEAL_BYTES)?;
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 16];
        let mut left = length;
        while left > 0 {
            let piece = &mut buffer[..left.min(1 << 16) as usize];
            file.read_exact(piece).ok()?;
            hash.update(&*piece);
            left -= piece.len() as u64;
        }
        let mut seal = [0; SEAL_BYTES as usize];
        file.read_exact(&mut seal).and_then(|()| file.rewind()).ok()?;
        (hash.finalize()[..] == seal).then(|| file.take(length))
    }

    pub fn discard(&self, name: &str) {
        // At worst the file stays until the folder goes.
        let _ = fs::remove_file(self.folder.join(name));
    }

    pub fn save(&self, name: &str, record: &impl Serialize) -> Result<()> {
        let mut file = self.create(name)?;
        file.write(&serde_json::to_vec(record)?)?;
        file.seal()
    }

    pub fn find<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let mut bytes = Vec::new();
        self.sealed(name)?.read_to_end(&mut bytes).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    /// A record that this run saved or has already found.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.folder.join(name);
        Ok(self
            .find(name)
            .ok_or_else(|| error!("`{}` changed during the job", path.display(), hint = "repeat the command"))?)
    }

    /// Computes a record unless an earlier run did.
    pub fn remember<T: Serialize + DeserializeOwned>(&self, name: &str, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(record) = self.find(name) {
            return Ok(record);
        }
        let record = make()?;
        self.save(name, &record)?;
        Ok(record)
    }
}

/// A file being written, which counts only once it is sealed.
pub(crate) struct Unsealed {
    path: PathBuf,
    file: File,
    hash: Sha256,
}

impl Unsealed {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        self.file.write_all(bytes).map_err(|error| disk_error(&self.path, error))
    }

    pub fn seal(mut self) -> Result<()> {
        self.file.write_all(&self.hash.finalize()).map_err(|error| disk_error(&self.path, error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_is_refused_leaves_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        let destination = folder.path().join("out");
        let work = Work::open(&destination, &"one recipe").unwrap();
        let error = Work::open(&destination, &"another").err().unwrap();
        assert!(error.to_string().contains("another qconv is making"), "{error}");
        assert_eq!(work.remove().unwrap(), None);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
