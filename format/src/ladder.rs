//! A ladder: several sizes of one model, each an artifact in a subfolder that is named by its label.

use std::fs;
use std::path::{Path, PathBuf};

use qconv_error::Result;

use crate::{Artifact, Manifest, cannot_read};

/// The label and the folder of each size, the smallest first. Empty if `folder` is no ladder.
pub fn ladder_sizes(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    if !folder.is_dir() || Artifact::is_artifact(folder) {
        return Ok(Vec::new());
    }
    let unreadable = cannot_read(folder, "check the folder's permissions");
    let mut sizes = Vec::new();
    for entry in fs::read_dir(folder).map_err(&unreadable)? {
        let entry = entry.map_err(&unreadable)?;
        let label = entry.file_name().to_string_lossy().into_owned();
        if !label.starts_with('.') && Artifact::is_artifact(entry.path()) {
            sizes.push((Manifest::read(entry.path())?.language_bytes(), label, entry.path()));
        }
    }
    sizes.sort();
    Ok(sizes.into_iter().map(|(_, label, path)| (label, path)).collect())
}
