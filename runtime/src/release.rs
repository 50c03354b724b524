//! What `publish` sends beside an artifact's own files, and the keys that sign it.

use std::path::Path;

use qconv_convert::{ExportOptions, export_gguf};
use qconv_error::{Error, Result, ensure};
use qconv_format::{Artifact, CARD_FILE, PrivateKey, PublicKey, ReleaseFile, StagedFile, TensorSource, release_files};
use qconv_hub::{HubConfig, Licence, ModelCard, RepoId};
use qconv_quantize::built_in_calibration_sha256;

use crate::destination;
use crate::fetch::pinned;
use crate::observer::Observer;

pub struct ReleaseOptions<'a> {
    /// Where it goes, unless that is a folder.
    pub repo: Option<&'a RepoId>,
    /// For the model card, in place of what the artifact and its source say.
    pub base_model: Option<RepoId>,
    pub licence: Option<Licence>,
    /// Whether to add a GGUF export.
    pub gguf: bool,
    pub key: Option<&'a PrivateKey>,
}

/// Every file of a release. New ones are made in `scratch`.
pub fn assemble(
    artifact: &Artifact,
    options: ReleaseOptions,
    config: &HubConfig,
    scratch: &Path,
    observer: &dyn Observer,
) -> Result<Vec<ReleaseFile>> {
    let ReleaseOptions { repo, key, .. } = options;
    let manifest = artifact.manifest();
    let provenance = &manifest.provenance;
    let source =
        provenance.repository.as_ref().and_then(|name| pinned(config, name, provenance.commit.as_deref()).ok());
    let base_model = options.base_model.or(source);
    if base_model.is_none() {
        observer.warn(&"the card names no base model, as the source was local; --base-model names it");
    }
    let licence =
        options.licence.map_or_else(|| licence(artifact, config, base_model.as_ref(), observer), |id| Ok(Some(id)))?;

    let mut companions = Vec::new();
    if options.gguf {
        ensure!(
            manifest.tensors.iter().all(|tensor| !tensor.dtype.is_trellis()),
            "this model cannot be published as GGUF, which has no trellis-coded types",
            hint = "leave out --gguf"
        );
        let name = repo.or(base_model.as_ref()).map_or("model", RepoId::name);
        let path = scratch.join(format!("{}.gguf", if name.starts_with('_') { "model" } else { name }));
        let name = provenance.repository.clone();
        let progress = &*observer.byte_progress("exporting");
        let end_of_turn = qconv_model::end_of_turn(artifact);
        let options = ExportOptions { name, end_of_turn, progress, ..ExportOptions::default() };
        for file in export_gguf(artifact, path, options)? {
            companions.push(ReleaseFile::read(&file.path)?);
        }
    }
    let card = ModelCard {
        manifest,
        repo,
        base_model: base_model.as_ref(),
        licence: licence.as_ref(),
        signer: key.map(|key| key.public_key().fingerprint()),
        exports: companions.iter().map(|file| file.name.clone()).collect(),
        built_in_calibration: &built_in_calibration_sha256(),
    };
    companions.push(ReleaseFile::create(scratch, CARD_FILE, card.render().as_bytes())?);
    release_files(artifact, companions, key, scratch)
}

/// What the base model's card declares, or else what the licence file is.
fn licence(
    artifact: &Artifact,
    config: &HubConfig,
    base_model: Option<&RepoId>,
    observer: &dyn Observer,
) -> Result<Option<Licence>> {
    let of_repo = |repo| Licence::of_repo(config, repo, &*observer.download_progress());
    let declared = base_model.map_or(Ok(None), of_repo).unwrap_or_else(|error| {
        observer
            .warn(&format_args!("cannot read the licence in the base model's card: {}", Error::from(error).message));
        None
    });
    let licence = declared.or(artifact.file("LICENSE")?.map(|text| Licence::of_text(&text)));
    if licence.is_none() {
        observer.warn(&"the card names no licence, as none was found for the source; --license names it");
    }
    Ok(licence)
}

/// Gives the public key, and whether the private one was already there. A key is never replaced, since whatever it
/// signed could then never be signed again.
pub fn make_keys(private: &Path, public: &Path) -> Result<(PublicKey, bool)> {
    // A key that is there is read, not written.
    destination::check(if private.exists() { public } else { private }, &[], None)?;
    let existing = private.symlink_metadata().is_ok().then(|| PrivateKey::read(private)).transpose()?;
    let already_there = existing.is_some();
    let key = existing.map_or_else(PrivateKey::generate, Ok)?;
    ensure!(
        !public.exists() || PublicKey::read(public).is_ok_and(|found| found == key.public_key()),
        "`{}` belongs to another key",
        public.display(),
        hint = "choose another folder with -o"
    );
    if !already_there {
        key.write(private)?;
    }
    if !public.exists() {
        let pem = key.public_key().to_pem();
        let mut file = StagedFile::create(public, pem.len() as u64, false)?;
        file.write(pem.as_bytes())?;
        file.commit()?;
    }
    Ok((key.public_key(), already_there))
}
