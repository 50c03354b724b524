//! Tells the files that qconv wrote into an output's folder from the user's.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::card::{CARD_FILE, matches_own_hash};
use super::shard::is_shard_name;
use crate::checksums::{checksums_in, has_hash, hash_bytes};
use crate::files::{CHECKSUMS_FILE, EXPORT_FILE, MANIFEST_FILE, SIGNATURE_FILE, is_export, read_small};
use crate::{MODEL_FILES, busy};

/// Deletes the files that qconv wrote into an artifact's folder, and the folder unless that leaves some.
pub fn remove_artifact(folder: &Path) -> io::Result<()> {
    remove_files(folder, owned_names(folder, &|_| true)?)?;
    if entry_names(folder)?.is_empty() { fs::remove_dir(folder) } else { Ok(()) }
}

/// Once a ladder has no size left, deletes what `publish` wrote beside them, and the folder unless that leaves some.
pub fn remove_empty_ladder(folder: &Path) -> io::Result<()> {
    if entry_names(folder)?.iter().any(|name| folder.join(name).is_dir()) {
        return Ok(());
    }
    let listed = checksums_in(folder);
    if listed.contains_key(CARD_FILE) {
        let is_shared = |name: &str| [CARD_FILE, "kld.svg"].contains(&name) || MODEL_FILES.contains(&name);
        let unedited = listed.into_iter().filter(|(name, hash)| is_shared(name) && has_hash(&folder.join(name), hash));
        let indexes = [SIGNATURE_FILE, CHECKSUMS_FILE].into_iter().filter(|name| folder.join(name).is_file());
        remove_files(folder, unedited.map(|(name, _)| name).chain(indexes.map(String::from)).collect())?;
    }
    if entry_names(folder)?.is_empty() { fs::remove_dir(folder) } else { Ok(()) }
}

/// The files that go when the artifact or export in `folder` is replaced. The user's own move into the new one.
pub fn replaced_files(folder: &Path) -> Vec<PathBuf> {
    owned_names(folder, &|_| true).unwrap_or_default().iter().map(|name| folder.join(name)).collect()
}

/// The files in `folder` that qconv wrote, among the `candidates`. A text that was edited since is the user's.
pub(super) fn owned_names(folder: &Path, candidates: &dyn Fn(&str) -> bool) -> io::Result<Vec<String>> {
    // Searched as text, so that a damaged or newer manifest serves too.
    let manifest = read_small(&folder.join(MANIFEST_FILE)).unwrap_or_default();
    let manifest = String::from_utf8_lossy(&manifest);
    let listed = checksums_in(folder);
    let is_ours = |name: &String| {
        let path = folder.join(name);
        let is_in_manifest = || read_small(&path).is_ok_and(|bytes| manifest.contains(&hash_bytes(&bytes)));
        let is_card =
            || name == CARD_FILE && read_small(&path).is_ok_and(|card| matches_own_hash(&card) != Some(false));
        // Anyone can add lines to the list, so it vouches only for the kinds of file that qconv adds.
        let is_companion = is_card() || is_export(name) || name != CARD_FILE && listed.contains_key(EXPORT_FILE);
        let is_weights = is_export(name) || name.ends_with(".safetensors");
        path.is_file()
            && ([MANIFEST_FILE, CHECKSUMS_FILE, SIGNATURE_FILE].contains(&name.as_str())
                || is_shard_name(name)
                || MODEL_FILES.contains(&name.as_str()) && is_in_manifest()
                || is_companion && listed.get(name).is_some_and(|hash| is_weights || has_hash(&path, hash)))
    };
    let names = entry_names(folder)?.into_iter().filter_map(|name| name.into_string().ok());
    Ok(names.filter(|name| candidates(name)).filter(is_ours).collect())
}

/// The two lists go last, since after a kill they tell the next writer which files are ours.
pub(super) fn remove_files(folder: &Path, mut names: Vec<String>) -> io::Result<()> {
    names.sort_by_key(|name| [CHECKSUMS_FILE, MANIFEST_FILE].iter().position(|last| last == name));
    names.iter().try_for_each(|name| busy::remove_file(folder.join(name)))
}

pub(super) fn entry_names(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
