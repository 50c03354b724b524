//! Whether a folder is a ladder that is ready to be published.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use qconv_error::{Result, bail, ensure};
use qconv_format::{Artifact, CHECKSUMS_FILE, MANIFEST_FILE, Manifest, is_plain_name, ladder_sizes, listed_names};
use qconv_quantize::WORK_SUFFIX;

use crate::store::{entries, output_of};

/// The entries of a recipe that change the weights before they are quantized.
const SOURCE_OPTIONS: [&str; 1] = ["adapter"];

/// The label and folder of each size, the smallest first. Empty if `folder` is no ladder.
pub fn sizes_to_publish(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    if Artifact::is_artifact(folder) {
        return Ok(Vec::new());
    }
    refuse_unfinished(folder)?;
    let sizes = ladder_sizes(folder)?;
    let Some((first_label, first)) = sizes.first() else { return Ok(sizes) };
    let first = Manifest::read(first)?;
    for (label, path) in &sizes {
        ensure!(
            is_plain_name(label) && !label.contains(".."),
            "the folder {label:?} cannot be the name of a published size",
            hint = "rename it, with only letters, digits and single inner `.`, `-` or `_`"
        );
        if let Some((twin, _)) = sizes.iter().find(|(other, _)| other != label && other.eq_ignore_ascii_case(label)) {
            bail!("the sizes `{label}` and `{twin}` differ only in case", hint = "rename one of them");
        }
        ensure!(
            have_one_source(&first, &Manifest::read(path)?),
            "the sizes `{first_label}` and `{label}` were made from different sources",
            hint = "a ladder is one model; move the other one out of the folder, and publish it by itself"
        );
    }
    Ok(sizes)
}

fn refuse_unfinished(folder: &Path) -> Result<()> {
    let shared_work = PathBuf::from(OsString::from_iter([folder.as_os_str(), WORK_SUFFIX.as_ref()]));
    for path in entries(folder).chain(shared_work.exists().then_some(shared_work)) {
        let output = output_of(path.clone());
        ensure!(
            output == path || !path.is_dir(),
            "`{}` is unfinished",
            output.display(),
            hint = format!("let its command finish or repeat it, or delete `{}`", path.display())
        );
        let listed = listed_names(&std::fs::read(path.join(CHECKSUMS_FILE)).unwrap_or_default());
        ensure!(
            Artifact::is_artifact(&path) || listed.iter().all(|name| name != MANIFEST_FILE),
            "the size `{}` has lost its `{MANIFEST_FILE}`",
            path.display(),
            hint = "make it again, or move it out of the folder"
        );
    }
    Ok(())
}

fn have_one_source(first: &Manifest, second: &Manifest) -> bool {
    let recipes = [first, second].map(|manifest| &manifest.provenance.recipe);
    first.provenance.source_files == second.provenance.source_files
        && SOURCE_OPTIONS.iter().all(|option| recipes[0].get(*option) == recipes[1].get(*option))
        && first.architecture.layers == second.architecture.layers
        && first.architecture.hidden_size == second.architecture.hidden_size
}
