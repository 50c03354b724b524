//! Finds and verifies artifacts: in a folder or in a hub repository, signed or not.

use std::path::{Path, PathBuf};

use qconv_error::{Error, Result, bail, ensure, invalid};
use qconv_format::{
    Artifact, CARD_FILE, CHECKSUMS_FILE, MANIFEST_FILE, MODEL_FILES, Manifest, PublicKey, SIGNATURE_FILE, Scope,
    Verification, advise_on_damage,
};
use qconv_hub::{HubConfig, Snapshot};

use crate::fetch::{Download, is_gguf, pinned, pull, refuse_ladder};
use crate::location::Location;
use crate::observer::Observer;

fn not_an_artifact(location: &impl std::fmt::Display) -> Error {
    invalid!(
        "`{location}` is not an artifact: it has no qconv.json",
        hint = "make one with `qconv quantize` or `qconv convert`"
    )
}

/// The folder, and the files without which the artifact in it does not run or verify.
pub fn paths(folder: &Path, manifest: &Manifest) -> Vec<PathBuf> {
    let names = manifest.shards.iter().chain(&manifest.files).map(|file| file.name.as_str());
    let files = names.chain([MANIFEST_FILE, CHECKSUMS_FILE, SIGNATURE_FILE, CARD_FILE]).map(|name| folder.join(name));
    [folder.to_owned()].into_iter().chain(files).collect()
}

/// Opens the files before `check` hashes them, so that no change falls between the two.
pub fn open(folder: &Path, check: impl FnOnce() -> Result<Manifest>) -> Result<Artifact> {
    let opened = Artifact::open(folder);
    // Of the two, the check says more about what is wrong.
    let checked = check()?;
    let artifact = opened?;
    let hint = "let whatever writes to it finish, and repeat the command";
    ensure!(*artifact.manifest() == checked, "`{}` changed while qconv was reading it", folder.display(), hint = hint);
    Ok(artifact)
}

/// Checks an artifact before use. With a key that means every file, since the signature covers them all.
pub fn check(
    folder: &Path,
    key: Option<&PublicKey>,
    just_pulled: Option<&Snapshot>,
    observer: &dyn Observer,
) -> Result<Manifest> {
    let scope = if key.is_some() { full_scope(folder) } else { Scope::Model };
    let known = just_pulled.map(Snapshot::sha256_hashes).unwrap_or_default();
    Verification { scope, key, known }.run(folder, &observer.byte_progress("checking hashes")).map_err(|error| {
        // The files are as the hub has them, so pulling again would not help.
        let hint = "the repository was changed after it was published; try an earlier revision, or tell its owner";
        if just_pulled.is_some() { advise_on_damage(error, hint) } else { error }
    })
}

/// Checks every file, and repairs nothing.
pub fn verify(
    location: &Location,
    folder: &Path,
    key: Option<&PublicKey>,
    observer: &dyn Observer,
) -> Result<Manifest> {
    let verification = Verification { scope: full_scope(folder), key, ..Verification::default() };
    verification.run(folder, &observer.byte_progress("checking hashes")).map_err(|error| match location {
        Location::Repository { name, .. } => {
            advise_on_damage(error, &format!("`qconv pull {name}` fetches the files that differ from the hub's"))
        }
        Location::Folder(_) | Location::File(_) => error,
    })
}

fn full_scope(folder: &Path) -> Scope {
    if qconv_hub::is_snapshot(folder) { Scope::Pulled } else { Scope::Everything }
}

/// The folder of an artifact as it is now; `part` is fetched only if the cache has no copy. Pins a repository's commit.
pub fn folder(location: &mut Location, part: Download, observer: &dyn Observer) -> Result<PathBuf> {
    let hint = "`qconv convert` makes an artifact of the same blocks";
    ensure!(!is_gguf(location, observer)?, invalid!("`{location}` is a GGUF model, not an artifact", hint = hint));
    let (name, commit) = match location {
        Location::Folder(folder) if Artifact::is_artifact(&folder) => return Ok(folder.clone()),
        Location::Folder(path) | Location::File(path) => {
            refuse_ladder(path)?;
            bail!(not_an_artifact(location))
        }
        Location::Repository { name, commit } => (name, commit),
    };
    let config = HubConfig::from_env()?;
    let repo = pinned(&config, name, commit.as_deref())?;
    let (found, folder) = match qconv_hub::cached_artifact(&config, &repo) {
        Some(cached) => cached,
        None if repo.quant().is_some() => {
            pull(name, commit.as_deref(), part, observer).map(|snapshot| (snapshot.commit, snapshot.folder))?
        }
        None if qconv_hub::has_cached_checkpoint(&config, &repo) => bail!(not_an_artifact(name)),
        None => {
            let refuse = |_: &[u8]| Err(not_an_artifact(name).into());
            let outline = qconv_hub::pull(
                &config,
                &repo,
                &MODEL_FILES,
                qconv_hub::Weights::Unfetched,
                &refuse,
                &*observer.download_progress(),
            )?;
            let is_enough = matches!(part, Download::Outline);
            let snapshot = if is_enough { outline } else { pull(name, commit.as_deref(), part, observer)? };
            (snapshot.commit, snapshot.folder)
        }
    };
    *commit = Some(found);
    Ok(folder)
}
