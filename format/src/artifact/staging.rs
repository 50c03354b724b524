//! Puts a finished artifact in place by rename, and deletes nothing that qconv did not write.
//!
//! Beside the destination `NAME` is a work folder `.NAME.qconv-partial`, with a `lock`, the `new` artifact and, while
//! one is being replaced, the `old` one. A kill can leave it at any step, and the next writer picks it up from there.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use qconv_error::{Result, ensure, error};

use super::ownership::{entry_names, owned_names, remove_files};
use super::shard::is_shard_name;
use super::verify_artifact;
use crate::busy;
use crate::files::{CHECKSUMS_FILE, EXPORT_FILE, MANIFEST_FILE, read_small};
use crate::lock::remove_locked_folder;
use crate::output::{Outcome, lock_for, staging_paths, sync_folder, write_error};

pub const FORCE_HINT: &str = "add --force to replace it, or choose another output folder";

/// Fails if no artifact can go to `destination`, even by force. Call it before a long job.
pub fn check_destination(destination: impl AsRef<Path>) -> Result<()> {
    holds_output(destination.as_ref(), MANIFEST_FILE).map(drop)
}

/// Clears what a killed writer left beside `destination`. What it was about to replace is put back.
pub fn discard_partial_folder(destination: &Path) -> Result<()> {
    if !staging_paths(destination)?.1.exists() {
        return Ok(());
    }
    let staging = Staging::lock(destination)?;
    staging.recover(&|_| false).map_err(|error| write_error(destination, error))
}

/// Whether the destination is an output of the kind that has the file `marker`. False for a free name or an empty
/// folder, and an error for anything else.
pub(super) fn holds_output(destination: &Path, marker: &str) -> Result<bool> {
    let shown = destination.display();
    let kind = if marker == MANIFEST_FILE { "an artifact" } else { "an export" };
    let hint = "choose another output folder";
    let unusable = |error: io::Error| error!("`{shown}` cannot be used as a folder: {error}", hint = hint);
    if fs::symlink_metadata(destination).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return Ok(false);
    }
    let names = entry_names(destination).map_err(unusable)?;
    // A manifest alone may be the saved output of `qconv inspect`.
    let has_more =
        names.iter().filter_map(|name| name.to_str()).any(is_shard_name) || destination.join(CHECKSUMS_FILE).is_file();
    let is_output = destination.join(marker).is_file() && has_more;
    ensure!(is_output || names.is_empty(), "`{shown}` is not empty and not {kind}, so it stays as it is", hint = hint);
    ensure!(
        !is_mount_point(destination) && !same_file::is_same_file(".", destination).unwrap_or(false),
        "`{shown}` is the current folder or a mount point, and {kind} arrives by renaming its folder",
        hint = "name a new folder inside it"
    );
    Ok(is_output)
}

#[cfg(unix)]
fn is_mount_point(folder: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    matches!((folder.metadata(), folder.join("..").metadata()), (Ok(own), Ok(parent)) if own.dev() != parent.dev())
}

#[cfg(not(unix))]
fn is_mount_point(folder: &Path) -> bool {
    folder.canonicalize().is_ok_and(|real| real.parent().is_none())
}

pub struct Staging {
    destination: PathBuf,
    work: PathBuf,
    marker: &'static str,
    lock: Option<File>,
}

impl Staging {
    /// For an output that has the file `marker`. Of the files that a killed writer left, those to `keep` stay.
    pub fn resume(destination: &Path, marker: &'static str, keep: &dyn Fn(&Path) -> bool) -> Result<Self> {
        holds_output(destination, marker)?;
        let failed = |error| write_error(destination, error);
        let mut staging = Self::lock(destination)?;
        staging.marker = marker;
        staging.recover(keep).map_err(failed)?;
        fs::create_dir_all(staging.folder()).map_err(failed)?;
        Ok(staging)
    }

    fn lock(destination: &Path) -> Result<Self> {
        let (real, work) = staging_paths(destination)?;
        let lock = lock_for(&real, &work.join("lock"))?;
        Ok(Self { destination: real, work, marker: MANIFEST_FILE, lock: Some(lock) })
    }

    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Where the new artifact's files go.
    pub fn folder(&self) -> PathBuf {
        self.work.join("new")
    }

    fn old(&self) -> PathBuf {
        self.work.join("old")
    }

    /// Undoes or completes an interrupted replacement, and drops unfinished files.
    fn recover(&self, keep: &dyn Fn(&Path) -> bool) -> io::Result<()> {
        if self.old().exists() {
            if [MANIFEST_FILE, EXPORT_FILE].iter().any(|marker| self.destination.join(marker).is_file()) {
                self.retire_old()?;
            } else {
                busy::rename(self.old(), &self.destination)?;
            }
        }
        let folder = self.folder();
        if !folder.exists() {
            return Ok(());
        }
        let paths = entry_names(&folder)?.into_iter().map(|name| folder.join(name));
        let (kept, unwanted): (Vec<_>, Vec<_>) = paths.partition(|path| keep(path));
        if kept.is_empty() { busy::remove_dir_all(folder) } else { unwanted.iter().try_for_each(busy::remove_file) }
    }

    /// A damaged copy of the same artifact is repaired without `force`.
    pub fn commit(self, manifest: &[u8], force: bool) -> Result<Outcome> {
        if holds_output(&self.destination, MANIFEST_FILE)? {
            let same = read_small(&self.destination.join(MANIFEST_FILE)).is_ok_and(|existing| existing == manifest);
            if same && verify_artifact(&self.destination, &|_, _| {}).is_ok() {
                return Ok(Outcome::AlreadyThere);
            }
            ensure!(same || force, "`{}` holds a different artifact", self.destination.display(), hint = FORCE_HINT);
        }
        self.replace().map(|()| Outcome::Written)
    }

    /// Puts the new folder in place of whatever output is there.
    pub fn replace(self) -> Result<()> {
        let replaces = holds_output(&self.destination, self.marker)?;
        self.swap(replaces).map_err(|error| write_error(&self.destination, error))
    }

    fn swap(&self, replaces: bool) -> io::Result<()> {
        sync_folder(&self.folder())?;
        if replaces {
            busy::rename(&self.destination, self.old())?;
        }
        busy::rename(self.folder(), &self.destination)?;
        sync_folder(&self.destination.join(".."))?;
        if replaces { self.retire_old() } else { Ok(()) }
    }

    /// Moves the user's files from the old artifact into the new one, then deletes what is left.
    fn retire_old(&self) -> io::Result<()> {
        let old = self.old();
        let owned = owned_names(&old, &|_| true)?;
        for name in entry_names(&old)?.into_iter().filter(|name| !owned.iter().any(|owned| name == owned.as_str())) {
            busy::rename(old.join(&name), free_path(&self.destination, name))?;
        }
        sync_folder(&self.destination)?;
        remove_files(&old, owned)?;
        busy::remove_dir_all(old)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What fails here is left for the next writer. A work folder that still holds `old` stays.
        let _ = self.recover(&|_| false);
        let _ = remove_locked_folder(&self.work, self.lock.take());
    }
}

pub(super) fn free_path(folder: &Path, mut name: OsString) -> PathBuf {
    while fs::symlink_metadata(folder.join(&name)).is_ok() {
        name.push(".kept");
    }
    folder.join(name)
}
