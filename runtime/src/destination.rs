//! The one check that every output passes before a command writes to it.

use std::path::{Component, Path, PathBuf};

use qconv_error::{Result, bail, ensure, invalid};
use qconv_format::{
    Artifact, EXPORT_FILE, MAX_KEY_BYTES, PrivateKey, SIGNATURE_FILE, canonical, is_file_name, ladder_labels,
    partial_path, replaced_files,
};
use same_file::is_same_file;

/// The recipe, in the working folder.
pub const RECIPE_FILE: &str = "qconv.toml";

/// Refuses an output that would destroy one of the files and folders in `inputs`, the recipe or a private key.
/// Unless forced, it also refuses one that would break a signature. `force` is `None` for a command without the flag.
pub fn check(output: &Path, inputs: &[PathBuf], force: Option<bool>) -> Result<()> {
    check_names(output)?;
    let real = resolve(output);
    let replaced: Vec<_> = replaced_files(&real).into_iter().chain(partial_path(&real)).collect();
    for input in inputs.iter().map(PathBuf::as_path).chain([Path::new(RECIPE_FILE)]) {
        let Ok(target) = canonical(input) else { continue };
        if is_same_file(&real, input).unwrap_or(false) || replaced.iter().any(|path| target.starts_with(path)) {
            bail!(invalid!(
                "`{}` is an input of this command, and writing `{}` would replace it",
                input.display(),
                output.display(),
                hint = "choose another output"
            ));
        }
    }
    let shown = output.display();
    if real.metadata().is_ok_and(|file| file.len() < MAX_KEY_BYTES) && PrivateKey::read(&real).is_ok() {
        bail!(invalid!("`{shown}` is a private key, which is never replaced", hint = "choose another output"));
    }
    let is_release = |folder: &Path| {
        Artifact::is_artifact(folder)
            || folder.join(EXPORT_FILE).is_file()
            || ladder_labels(folder).is_ok_and(|labels| !labels.is_empty())
    };
    let is_signed = |folder: &&Path| folder.join(SIGNATURE_FILE).is_file() && is_release(folder);
    if let Some(release) = real.ancestors().skip(1).find(is_signed) {
        // An output that is there is left alone if it is the same, and needs force if not.
        let is_there = real.is_file() || Artifact::is_artifact(&real) || real.join(EXPORT_FILE).is_file();
        ensure!(
            force == Some(true) || is_there,
            "`{shown}` is inside the signed release `{}`, which would then fail its signature",
            release.display(),
            hint = format!("choose an output outside it{}", if force.is_some() { ", or add --force" } else { "" })
        );
    }
    Ok(())
}

/// Windows would write `out:4bit` into a hidden stream of `out`, and `nul.gguf` nowhere.
fn check_names(output: &Path) -> Result<()> {
    let is_refused =
        |part: &Component| matches!(part, Component::Normal(name) if !is_file_name(&name.to_string_lossy()));
    let Some(part) = output.components().find(is_refused) else { return Ok(()) };
    bail!(invalid!(
        "Windows does not allow the name `{}`",
        part.as_os_str().display(),
        hint = r#"choose an output without <>:"|?* or a last dot or space, and not named as a device such as NUL"#
    ))
}

/// Where a path leads once the folders that it lacks have been made.
fn resolve(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or_default().components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
            // A drive without its root would stand for the current folder.
            if real.has_root() {
                real = canonical(&real).unwrap_or(real);
            }
        }
    }
    real
}
