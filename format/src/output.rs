//! Outputs that appear by rename, whole or not at all.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use qconv_error::{Error, Result, ensure, error};

use crate::lock::{is_named, open_for_update, try_lock};
use crate::{busy, canonical_or_absolute};

/// Ends the hidden name that an output has until it is whole.
pub const PARTIAL_SUFFIX: &str = ".qconv-partial";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written,
    /// The destination already held the same bytes.
    AlreadyThere,
}

/// A file written under a hidden name, which [`commit`](Self::commit) changes to the real one.
pub struct StagedFile {
    destination: PathBuf,
    partial: PathBuf,
    file: File,
    force: bool,
}

impl StagedFile {
    /// A different file in the way needs `force`. Knowing the `length` to come finds most of them at once.
    pub fn create(destination: impl AsRef<Path>, length: u64, force: bool) -> Result<Self> {
        let (destination, partial) = staging_paths(destination.as_ref())?;
        if let Ok(existing) = fs::metadata(&destination) {
            ensure!(existing.is_file(), "`{}` is not an ordinary file", destination.display(), hint = "name a file");
            ensure!(force || existing.len() == length, in_the_way(&destination));
        }
        let file = lock_for(&destination, &partial)?;
        // A killed writer may have left bytes.
        file.set_len(0).map_err(|error| write_error(&destination, error))?;
        Ok(Self { destination, partial, file, force })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| write_error(&self.destination, error))
    }

    pub fn commit(self) -> Result<Outcome> {
        if self.destination.exists() {
            if same_contents(&self.file, &self.destination).unwrap_or(false) {
                return Ok(Outcome::AlreadyThere);
            }
            ensure!(self.force, in_the_way(&self.destination));
        }
        let rename = || {
            self.file.sync_all()?;
            busy::rename(&self.partial, &self.destination)?;
            self.destination.parent().map_or(Ok(()), sync_folder)
        };
        rename().map_err(|error| write_error(&self.destination, error))?;
        Ok(Outcome::Written)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        // After the rename, the hidden name may be another writer's.
        if is_named(&self.file, &self.partial) {
            let _ = fs::remove_file(&self.partial);
        }
    }
}

fn in_the_way(path: &Path) -> Error {
    error!("`{}` holds something else", path.display(), hint = "add --force to replace it, or choose another name")
}

/// On Windows, a locked file can be read only through the handle that locked it.
fn same_contents(mut first: &File, second: &Path) -> io::Result<bool> {
    first.rewind()?;
    let mut first = BufReader::with_capacity(1 << 20, first);
    let mut second = File::open(second)?;
    let mut other = Vec::new();
    loop {
        let piece = first.fill_buf()?;
        other.clear();
        (&mut second).take(piece.len().max(1) as u64).read_to_end(&mut other)?;
        if piece != other || piece.is_empty() {
            return Ok(piece == other);
        }
        first.consume(other.len());
    }
}

/// The real destination, and the hidden name beside it. Through a link, its target is replaced and the link stays.
pub(crate) fn staging_paths(destination: &Path) -> Result<(PathBuf, PathBuf)> {
    let real = canonical_or_absolute(destination).unwrap_or_default();
    let name = real
        .file_name()
        .ok_or_else(|| error!("`{}` does not end in a name", destination.display(), hint = "give the output a name"))?;
    let partial = real.with_file_name(OsString::from_iter([".".as_ref(), name, PARTIAL_SUFFIX.as_ref()]));
    Ok((real, partial))
}

/// Where the unfinished work on an output is, if there is any: a file, or a folder with a `lock` in it.
pub fn partial_path(destination: &Path) -> Option<PathBuf> {
    staging_paths(destination).ok().map(|(_, partial)| partial)
}

/// Opens `path` as the only writer of `destination`.
pub(crate) fn lock_for(destination: &Path, path: &Path) -> Result<File> {
    let lock = open_for_update(path).and_then(|file| try_lock(file, path));
    let busy = error!("another qconv is writing `{}`", destination.display());
    let lock = lock.map_err(|error| write_error(destination, error))?;
    Ok(lock.ok_or(busy.with_hint("wait for it to finish, or choose another output"))?)
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    // Windows does not open a folder as a file, and NTFS journals renames itself.
    if cfg!(windows) {
        return Ok(());
    }
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

pub(crate) fn write_error(path: &Path, error: io::Error) -> anyhow::Error {
    let failure = error!("cannot write `{}`: {error}", path.display());
    failure.with_hint(busy::hint(&error, "check the free disk space and the folder's permissions")).into()
}
