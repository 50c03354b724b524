//! A ladder: several sizes of one model, each an artifact in a subfolder that is named by its label.

use std::fs;
use std::path::{Path, PathBuf};

use qconv_error::Result;

use crate::checksums::is_plain_name;
use crate::{ADAPTER_CONFIG, Artifact, EXPORT_FILE, MANIFEST_FILE, Manifest, cannot_read};

/// The label and the folder of each size, the smallest first. Empty if `folder` is no ladder.
pub fn ladder_sizes(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut sizes = Vec::new();
    for label in ladder_labels(folder)? {
        let path = folder.join(&label);
        sizes.push((Manifest::read(&path)?.language_bytes(), label, path));
    }
    sizes.sort();
    Ok(sizes.into_iter().map(|(_, label, path)| (label, path)).collect())
}

/// What keeps a folder from being a ladder, whatever is written into it.
pub fn other_contents(folder: &Path) -> Option<&'static str> {
    let kinds = [
        (MANIFEST_FILE, "an artifact"),
        ("config.json", "a checkpoint"),
        (ADAPTER_CONFIG, "an adapter"),
        (EXPORT_FILE, "an export"),
    ];
    kinds.into_iter().find(|(name, _)| folder.join(name).exists()).map(|(_, kind)| kind)
}

/// In alphabetical order. It reads no manifest, so it finds a damaged size too.
pub fn ladder_labels(folder: &Path) -> Result<Vec<String>> {
    if !folder.is_dir() || other_contents(folder).is_some() {
        return Ok(Vec::new());
    }
    let unreadable = cannot_read(folder, "check the folder's permissions");
    let mut labels = Vec::new();
    for entry in fs::read_dir(folder).map_err(&unreadable)? {
        let entry = entry.map_err(&unreadable)?;
        let label = entry.file_name().to_string_lossy().into_owned();
        if !label.starts_with('.') && Artifact::is_artifact(entry.path()) {
            labels.push(label);
        }
    }
    labels.sort();
    Ok(labels)
}

/// The labels of the sizes among a repository's files.
pub fn labels_among<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let label = |name: &'a str| name.strip_suffix(MANIFEST_FILE)?.strip_suffix('/');
    names.into_iter().filter_map(label).filter(|label| is_plain_name(label)).collect()
}

/// Whether a label states a size, as `4.5bit` and `2.5GiB-fast` do and `q4_k` does not.
pub fn states_a_size(label: &str) -> bool {
    let label = label.to_ascii_lowercase();
    let mut words = label.split('-');
    let first = words.next().unwrap_or_default();
    let unit = first.trim_start_matches(|character: char| character.is_ascii_digit() || character == '.');
    first.starts_with(|character: char| character.is_ascii_digit())
        && ["bit", "kib", "mib", "gib"].contains(&unit)
        && words.all(|word| ["trellis", "fast", "max"].contains(&word))
}
