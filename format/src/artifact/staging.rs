//! Puts a finished artifact in place by rename, and deletes nothing that qconv did not write.
//!
//! Beside the destination `NAME` is a work folder `.NAME.qconv-partial`, with a `lock`, the `new` artifact and, while
//! one is being replaced, the `old` one. A kill can leave it at any step, and the next writer picks it up from there.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::checks::read_small;
use super::checksums::hash_bytes;
use super::shard::is_shard_name;
use super::{Artifact, CHECKSUMS_FILE, MANIFEST_FILE, SIGNATURE_FILE, verify_artifact};
use crate::MODEL_FILES;
use crate::output::{Outcome, is_same_file, lock_for, staging_paths, sync_folder, write_error};

/// Fails if no artifact can go to `destination`, even by force. Call it before a long job.
pub fn check_destination(destination: impl AsRef<Path>) -> Result<()> {
    holds_artifact(destination.as_ref()).map(drop)
}

/// False for a free name or an empty folder, and an error for anything else that is not an artifact.
fn holds_artifact(destination: &Path) -> Result<bool> {
    let shown = destination.display();
    let hint = "hint: choose another output folder";
    let unusable = |error: io::Error| anyhow!("`{shown}` cannot be used as a folder: {error}\n{hint}");
    if fs::symlink_metadata(destination).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return Ok(false);
    }
    let names = entry_names(destination).map_err(unusable)?;
    // A manifest alone may be the saved output of `qconv inspect`.
    let has_more =
        names.iter().filter_map(|name| name.to_str()).any(is_shard_name) || destination.join(CHECKSUMS_FILE).is_file();
    let is_artifact = Artifact::is_artifact(destination) && has_more;
    ensure!(
        is_artifact || names.is_empty(),
        "`{shown}` is not empty and not an artifact, so it stays as it is\n{hint}"
    );
    let folder = fs::metadata(destination).map_err(unusable)?;
    let is_mount_point = fs::metadata(destination.join("..")).is_ok_and(|parent| parent.dev() != folder.dev());
    let is_current = fs::metadata(".").is_ok_and(|current| is_same_file(&current, &folder));
    ensure!(
        !is_mount_point && !is_current,
        "`{shown}` is the current folder or a mount point, and an artifact arrives by renaming its folder\n\
         hint: name a new folder inside it"
    );
    Ok(is_artifact)
}

fn entry_names(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

pub struct Staging {
    destination: PathBuf,
    work: PathBuf,
    _lock: File,
}

impl Staging {
    pub fn begin(destination: &Path) -> Result<Self> {
        check_destination(destination)?;
        let failed = |error| write_error(destination, error);
        let (destination, work) = staging_paths(destination)?;
        fs::create_dir_all(&work).map_err(failed)?;
        let lock = lock_for(&destination, &work.join("lock"))?;
        let staging = Self { destination, work, _lock: lock };
        staging.recover().map_err(failed)?;
        fs::create_dir(staging.folder()).map_err(failed)?;
        Ok(staging)
    }

    /// Where the new artifact's files go.
    pub fn folder(&self) -> PathBuf {
        self.work.join("new")
    }

    fn old(&self) -> PathBuf {
        self.work.join("old")
    }

    /// Undoes or completes an interrupted replacement, and drops unfinished files.
    fn recover(&self) -> io::Result<()> {
        if self.old().exists() {
            if Artifact::is_artifact(&self.destination) {
                self.retire_old()?;
            } else {
                fs::rename(self.old(), &self.destination)?;
            }
        }
        if self.folder().exists() { fs::remove_dir_all(self.folder()) } else { Ok(()) }
    }

    /// A damaged copy of the same artifact is repaired without `force`.
    pub fn commit(self, manifest: &[u8], force: bool) -> Result<Outcome> {
        let replaces = holds_artifact(&self.destination)?;
        if replaces {
            let same = read_small(&self.destination.join(MANIFEST_FILE)).is_ok_and(|existing| existing == manifest);
            if same && verify_artifact(&self.destination, &|_, _| {}).is_ok() {
                return Ok(Outcome::AlreadyThere);
            }
            let hint = "hint: add --force to replace it, or choose another output folder";
            ensure!(same || force, "`{}` holds a different artifact\n{hint}", self.destination.display());
        }
        self.swap(replaces).map_err(|error| write_error(&self.destination, error))?;
        Ok(Outcome::Written)
    }

    fn swap(&self, replaces: bool) -> io::Result<()> {
        sync_folder(&self.folder())?;
        if replaces {
            fs::rename(&self.destination, self.old())?;
        }
        fs::rename(self.folder(), &self.destination)?;
        sync_folder(&self.destination.join(".."))?;
        if replaces { self.retire_old() } else { Ok(()) }
    }

    /// Moves the user's files from the old artifact into the new one, then deletes what is left.
    fn retire_old(&self) -> io::Result<()> {
        let old = self.old();
        // Searched as text, so that a damaged or newer manifest serves too.
        let manifest = read_small(&old.join(MANIFEST_FILE)).unwrap_or_default();
        let manifest = String::from_utf8_lossy(&manifest);
        for name in entry_names(&old)? {
            if !is_ours(&old, &name, &manifest) {
                fs::rename(old.join(&name), free_path(&self.destination, name))?;
            }
        }
        sync_folder(&self.destination)?;
        // The manifest goes last, since it tells the next writer which files are ours.
        for name in entry_names(&old)?.iter().filter(|name| *name != MANIFEST_FILE) {
            fs::remove_file(old.join(name))?;
        }
        fs::remove_dir_all(old)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What fails here is left for the next writer. `remove_dir` spares a work folder that still holds `old`.
        let _ = self.recover();
        let _ = fs::remove_file(self.work.join("lock"));
        let _ = fs::remove_dir(&self.work);
    }
}

/// A template or config that was edited since qconv wrote it is the user's.
fn is_ours(folder: &Path, name: &OsStr, manifest: &str) -> bool {
    let path = folder.join(name);
    let Some(name) = name.to_str().filter(|_| path.is_file()) else { return false };
    [MANIFEST_FILE, CHECKSUMS_FILE, SIGNATURE_FILE].contains(&name)
        || is_shard_name(name)
        || MODEL_FILES.contains(&name) && read_small(&path).is_ok_and(|bytes| manifest.contains(&hash_bytes(&bytes)))
}

fn free_path(folder: &Path, mut name: OsString) -> PathBuf {
    while fs::symlink_metadata(folder.join(&name)).is_ok() {
        name.push(".kept");
    }
    folder.join(name)
}
