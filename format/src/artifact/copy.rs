//! Publishes one artifact, or GGUF files alone, to a folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use qconv_error::{Result, ensure};
use rayon::prelude::*;

use super::ownership::owned_names;
use super::staging::{Staging, holds_output};
use super::{Changes, Destination, ReleaseFile};
use crate::Free;
use crate::checksums::{has_hash, hash_file};
use crate::files::{EXPORT_FILE, MANIFEST_FILE, cannot_read, read_small};
use crate::output::write_error;
use crate::signing::unsigned_entries;

pub(super) struct Folder<'a>(pub &'a Path);

impl Destination for Folder<'_> {
    fn size(&self, name: &str) -> Option<u64> {
        self.0.join(name).metadata().ok().map(|file| file.len())
    }

    fn sha256(&self, name: &str) -> Result<Option<String>> {
        Ok(hash_file(&self.0.join(name), |_| {}).ok())
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.0.join(name);
        read_small(&path).map_err(cannot_read(&path, "add --force"))
    }
}

/// The file by which a folder is known to hold a release of this kind.
fn marker(files: &[ReleaseFile]) -> &'static str {
    if files.iter().any(|file| file.name == MANIFEST_FILE) { MANIFEST_FILE } else { EXPORT_FILE }
}

pub(super) fn changes(files: &[ReleaseFile], destination: &Path, force: bool) -> Result<Changes> {
    let mut changes = Changes::default();
    if holds_output(destination, marker(files))? {
        let is_published = |name: &str| files.iter().any(|file| file.name == name);
        let failed = |error| write_error(destination, error);
        changes.removed = owned_names(destination, &|name| !is_published(name)).map_err(failed)?;
        let is_known = |name: &str| is_published(name) || changes.removed.iter().any(|removed| removed == name);
        changes.foreign = unsigned_entries(destination, &is_known).map_err(failed)?;
    }
    with_missing(changes, files, destination, force)
}

/// Adds the files that the destination lacks. It takes `force` to [lose anything](Changes::refuse_losses).
pub(super) fn with_missing(
    mut changes: Changes,
    files: &[ReleaseFile],
    destination: &Path,
    force: bool,
) -> Result<Changes> {
    let lacking = files.par_iter().filter(|file| !has_hash(&destination.join(&file.name), &file.sha256));
    changes.missing = lacking.map(|file| file.name.clone()).collect();
    if !force {
        changes.refuse_losses(files, &Folder(destination), &destination.to_string_lossy())?;
    }
    Ok(changes)
}

/// Told a file and its bytes copied so far.
pub type CopyProgress<'a> = &'a (dyn Fn(&ReleaseFile, u64) + Sync);

/// Copies what the destination lacks, reads each copy back, and then puts the whole folder in place by rename.
/// Whole files that a killed run left are used.
pub(super) fn publish(
    files: &[ReleaseFile],
    destination: &Path,
    force: bool,
    progress: CopyProgress,
) -> Result<Changes> {
    let is_reusable = |path: &Path| files.iter().any(|file| path.ends_with(&file.name) && has_hash(path, &file.sha256));
    let staging = Staging::resume(destination, marker(files), &is_reusable)?;
    let changes = changes(files, destination, force)?;
    if changes.is_empty() {
        return Ok(changes);
    }
    let to_copy =
        |file: &&ReleaseFile| changes.missing.contains(&file.name) && !staging.folder().join(&file.name).exists();
    Free::disk_at(destination).require_disk(files.iter().filter(to_copy).map(|file| file.bytes).sum(), destination)?;
    files.par_iter().with_max_len(1).try_for_each(|file| {
        let target = staging.folder().join(&file.name);
        let present = destination.join(&file.name);
        let is_unchanged = !changes.missing.contains(&file.name) && !present.is_symlink();
        if target.exists() || is_unchanged && fs::hard_link(present, &target).is_ok() {
            return anyhow::Ok(());
        }
        copy(file, &target, progress).map_err(|error| write_error(&target, error))?;
        ensure!(
            has_hash(&target, &file.sha256),
            "the copy of `{}` does not read back as it was written, so `{}` stays as it was",
            file.name,
            destination.display(),
            hint = "check that disk, and publish again"
        );
        Ok(())
    })?;
    staging.replace()?;
    // An edited file has been set aside under a new name.
    let foreign = unsigned_entries(destination, &|name| files.iter().any(|file| file.name == name));
    Ok(Changes { foreign: foreign.map_err(|error| write_error(destination, error))?, ..changes })
}

fn copy(file: &ReleaseFile, target: &Path, progress: &dyn Fn(&ReleaseFile, u64)) -> io::Result<()> {
    let mut source = File::open(&file.path)?;
    let mut target = File::create_new(target)?;
    let mut piece = Vec::new();
    let mut done = 0;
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
