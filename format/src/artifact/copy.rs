//! Publishes to a folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::checks::read_small;
use super::checksums::{has_hash, hash_bytes};
use super::ownership::owned_names;
use super::staging::{Staging, check_destination};
use super::{Artifact, MANIFEST_FILE, ReleaseFile};
use crate::output::write_error;
use crate::signing::unsigned_entries;

/// How a destination differs from the files to publish.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Files that it lacks, or has with other contents.
    pub missing: Vec<String>,
    /// Files of an earlier release that this one does not have.
    pub removed: Vec<String>,
    /// Files that qconv did not write, which stay.
    pub foreign: Vec<String>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.removed.is_empty()
    }
}

/// What [`publish_folder`] would do. A different artifact in the way needs `force`.
pub fn folder_changes(files: &[ReleaseFile], destination: &Path, force: bool) -> Result<Changes> {
    check_destination(destination)?;
    let mut changes = Changes::default();
    if Artifact::is_artifact(destination) {
        let manifest = hash_bytes(&read_small(&destination.join(MANIFEST_FILE)).unwrap_or_default());
        ensure!(
            force || files.iter().any(|file| file.name == MANIFEST_FILE && file.sha256 == manifest),
            "`{}` holds a different artifact\nhint: add --force to replace it, or choose another folder",
            destination.display()
        );
        let is_published = |name: &str| files.iter().any(|file| file.name == name);
        let failed = |error| write_error(destination, error);
        changes.removed = owned_names(destination, &|name| !is_published(name)).map_err(failed)?;
        let is_known = |name: &str| is_published(name) || changes.removed.iter().any(|removed| removed == name);
        changes.foreign = unsigned_entries(destination, &is_known).map_err(failed)?;
    }
    let lacking = files.par_iter().filter(|file| !has_hash(&destination.join(&file.name), &file.sha256));
    changes.missing = lacking.map(|file| file.name.clone()).collect();
    Ok(changes)
}

/// Copies what the destination lacks, reads each copy back, and then puts the whole folder in place by rename.
/// Whole files that a killed run left are used. `progress` gets a file and its bytes copied so far.
pub fn publish_folder(
    files: &[ReleaseFile],
    destination: &Path,
    force: bool,
    progress: &(dyn Fn(&ReleaseFile, u64) + Sync),
) -> Result<Changes> {
    let is_reusable = |path: &Path| files.iter().any(|file| path.ends_with(&file.name) && has_hash(path, &file.sha256));
    let staging = Staging::resume(destination, MANIFEST_FILE, &is_reusable)?;
    let changes = folder_changes(files, destination, force)?;
    if changes.is_empty() {
        return Ok(changes);
    }
    files.par_iter().with_max_len(1).try_for_each(|file| {
        let (target, present) = (staging.folder().join(&file.name), destination.join(&file.name));
        let is_unchanged = !changes.missing.contains(&file.name) && !present.is_symlink();
        if target.exists() || is_unchanged && fs::hard_link(present, &target).is_ok() {
            return Ok(());
        }
        copy(file, &target, progress).map_err(|error| write_error(&target, error))?;
        ensure!(
            has_hash(&target, &file.sha256),
            "the copy of `{}` does not read back as it was written, so `{}` stays as it was\n\
             hint: check that disk, and publish again",
            file.name,
            destination.display()
        );
        Ok(())
    })?;
    staging.replace()?;
    // An edited file has been set aside under a new name.
    let foreign = unsigned_entries(destination, &|name| files.iter().any(|file| file.name == name));
    Ok(Changes { foreign: foreign.map_err(|error| write_error(destination, error))?, ..changes })
}

fn copy(file: &ReleaseFile, target: &Path, progress: &dyn Fn(&ReleaseFile, u64)) -> io::Result<()> {
    let (mut source, mut target) = (File::open(&file.path)?, File::create_new(target)?);
    let (mut piece, mut done) = (Vec::new(), 0);
    loop {
        piece.clear();
        done += (&mut source).take(1 << 20).read_to_end(&mut piece)? as u64;
        if piece.is_empty() {
            return target.sync_all();
        }
        target.write_all(&piece)?;
        progress(file, done);
    }
}
