//! Publishes a ladder to a folder: each size by a rename of its own, and then the files that they share.

use std::path::Path;

use qconv_error::{Result, ensure};

use super::copy::{self, CopyProgress, Folder, with_missing};
use super::ownership::{entry_names, owned_names, remove_artifact};
use super::staging::{check_destination, free_path};
use super::{CARD_FILE, Changes, ReleaseFile};
use crate::checksums::checksums_in;
use crate::files::{CHECKSUMS_FILE, SIGNATURE_FILE, cannot_read, read_small};
use crate::output::{PARTIAL_SUFFIX, StagedFile, write_error};
use crate::signing::unsigned_entries;
use crate::{Artifact, busy, ladder_labels};

/// Any folder with an artifact in it is a ladder. Only one that `publish` wrote may lose its sizes, even by force.
pub(super) fn check(labels: &[String], destination: &Path) -> Result<()> {
    if destination.symlink_metadata().is_err() {
        return Ok(());
    }
    let hint = "choose another output folder";
    let names = entry_names(destination).map_err(cannot_read(destination, hint))?;
    let has = |name| destination.join(name).is_file();
    let is_published = has(CARD_FILE) && has(CHECKSUMS_FILE) && !ladder_labels(destination)?.is_empty();
    // A first publish that was killed left some of its sizes, or all of them and some other files.
    let is_a_size = |name: &str| name.ends_with(PARTIAL_SUFFIX) || labels.iter().any(|label| label == name);
    let has_only_sizes = names.iter().all(|name| is_a_size(&name.to_string_lossy()));
    let has_all_sizes = ladder_labels(destination)?.iter().all(|label| labels.contains(label))
        && labels.iter().all(|label| Artifact::is_artifact(destination.join(label)));
    ensure!(
        !Artifact::is_artifact(destination) && (is_published || has_only_sizes || has_all_sizes),
        "`{}` is not empty and not a published ladder, so it stays as it is",
        destination.display(),
        hint = hint
    );
    labels.iter().try_for_each(|label| check_destination(destination.join(label)))
}

pub(super) fn changes(files: &[ReleaseFile], destination: &Path, force: bool) -> Result<Changes> {
    let mut changes = Changes::default();
    if destination.exists() {
        let failed = |error| write_error(destination, error);
        let is_published = |name: &str| files.iter().any(|file| file.name == name);
        let shared = checksums_in(destination).into_keys().chain([SIGNATURE_FILE.to_owned()]);
        changes.removed.extend(shared.filter(|name| !is_published(name) && destination.join(name).is_file()));
        for label in ladder_labels(destination)? {
            let inside = |name: &str| format!("{label}/{name}");
            let owned = owned_names(&destination.join(&label), &|name| !is_published(&inside(name))).map_err(failed)?;
            changes.removed.extend(owned.iter().map(|name| inside(name)));
        }
        let is_known = |name: &str| {
            is_published(name) || name.ends_with(PARTIAL_SUFFIX) || changes.removed.iter().any(|other| other == name)
        };
        changes.foreign = unsigned_entries(destination, &is_known).map_err(failed)?;
    }
    with_missing(changes, files, destination, force)
}

pub(super) fn publish(
    labels: &[String],
    files: &[ReleaseFile],
    destination: &Path,
    force: bool,
    progress: CopyProgress,
) -> Result<Changes> {
    let changes = changes(files, destination, force)?;
    let failed = |error| write_error(destination, error);
    let edited = changes.edited_files(files, &Folder(destination))?;
    for label in labels {
        let prefix = format!("{label}/");
        let own =
            |file: &ReleaseFile| Some(ReleaseFile { name: file.name.strip_prefix(&prefix)?.into(), ..file.clone() });
        copy::publish(&Vec::from_iter(files.iter().filter_map(own)), &destination.join(label), force, progress)?;
    }
    for label in ladder_labels(destination)?.iter().filter(|label| !labels.contains(label)) {
        remove_artifact(&destination.join(label)).map_err(failed)?;
    }
    let is_shared = |name: &&String| !name.contains('/');
    for name in edited.iter().copied().filter(is_shared) {
        busy::rename(destination.join(name), free_path(destination, name.into())).map_err(failed)?;
    }
    for name in changes.removed.iter().filter(is_shared).filter(|name| !edited.contains(name)) {
        busy::remove_file(destination.join(name)).map_err(failed)?;
    }
    let mut shared = Vec::from_iter(files.iter().filter(|file| is_shared(&&file.name)));
    // Until the new list is there, the old one tells the next run which files are ours.
    shared.sort_by_key(|file| file.name == CHECKSUMS_FILE);
    for file in shared.into_iter().filter(|file| changes.missing.contains(&file.name)) {
        let mut copy = StagedFile::create(destination.join(&file.name), file.bytes, true)?;
        copy.write(&read_small(&file.path).map_err(cannot_read(&file.path, "publish again"))?)?;
        copy.commit()?;
    }
    let foreign = unsigned_entries(destination, &|name| files.iter().any(|file| file.name == name));
    Ok(Changes { foreign: foreign.map_err(failed)?, ..changes.clone() })
}
