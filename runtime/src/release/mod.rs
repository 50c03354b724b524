//! What `publish` sends: artifacts' own files, their GGUF exports and a model card.

mod card_text;
mod gguf;
mod keys;
mod ladder;
mod origin;

use std::fs;
use std::path::Path;

pub use card_text::read_card_text;
use gguf::Exporter;
pub use keys::make_keys;
pub use ladder::sizes_to_publish;
pub use origin::Origin;
use qconv_error::{Result, ensure};
use qconv_format::{
    Artifact, CARD_FILE, EXPORT_FILE, Layout, MANIFEST_FILE, PrivateKey, ReleaseFile, TensorSource,
    refuse_private_keys, release_files, seal,
};
use qconv_hub::{LadderCard, ModelCard, PLOT_FILE, PublishedSize, RepoId};
use qconv_quantize::built_in_calibration_sha256;
use serde_json::{Map, json};

use crate::observer::Observer;

/// The hub and its users look for these at the top of a repository.
const LEGAL_FILES: [&str; 2] = ["LICENSE", "NOTICE"];

pub struct Release<'a> {
    pub layout: &'a Layout,
    /// The smallest first. Those of a ladder have labels.
    pub artifacts: &'a [(Option<String>, Artifact)],
    /// Where it goes, unless that is a folder.
    pub repo: Option<&'a RepoId>,
    pub origin: Origin,
    /// Whether GGUF exports go beside the artifacts.
    pub adds_gguf: bool,
    pub max_gguf_bytes: u64,
    pub card_text: Option<&'a str>,
    pub key: Option<&'a PrivateKey>,
    /// An empty folder for the new files.
    pub scratch: &'a Path,
}

impl Release<'_> {
    /// Every file to publish.
    pub fn assemble(&self, observer: &dyn Observer) -> Result<Vec<ReleaseFile>> {
        if self.origin.base_model.is_none() {
            observer.warn(&"the card names no base model, as the source was local; --base-model names it");
        }
        if self.origin.licence.is_none() {
            observer.warn(&"the card names no licence, as none was found for the source; --license names it");
        }
        let exporter = Exporter::new(self.repo, &self.origin, self.max_gguf_bytes, observer);
        if self.adds_gguf || *self.layout == Layout::Gguf {
            ensure!(
                self.artifacts.iter().any(|(_, artifact)| gguf::can_export(artifact)),
                "this model cannot be published as GGUF, which has no trellis-coded types",
                hint = if self.adds_gguf { "leave out --gguf" } else { "leave out --gguf-only" }
            );
        }
        match self.layout {
            Layout::Artifact => self.single(&exporter),
            Layout::Ladder(_) => self.ladder(&exporter),
            Layout::Gguf => self.gguf_only(&exporter),
        }
    }

    fn card<'c>(&'c self, exports: Vec<String>, built_in_calibration: &'c str) -> ModelCard<'c> {
        ModelCard {
            manifest: self.artifacts[0].1.manifest(),
            repo: self.repo,
            base_model: self.origin.base_model.as_ref(),
            licence: self.origin.licence.as_ref(),
            signer: self.key.map(|key| key.public_key().fingerprint()),
            exports,
            own_text: self.card_text,
            built_in_calibration,
        }
    }

    fn single(&self, exporter: &Exporter) -> Result<Vec<ReleaseFile>> {
        let artifact = &self.artifacts[0].1;
        let gguf = self.adds_gguf.then(|| exporter.whole(artifact, self.scratch)).transpose()?;
        let named = gguf.iter().flat_map(|gguf| gguf.parts.iter().take(1).chain(&gguf.projector));
        let card = self.card(named.map(|file| file.name.clone()).collect(), &built_in_calibration_sha256()).render();
        let mut companions = gguf::all_files(gguf.as_ref());
        companions.push(ReleaseFile::create(self.scratch, CARD_FILE, card.as_bytes())?);
        release_files(artifact, companions, self.key, self.scratch)
    }

    /// Nothing in a size's folder depends on the other sizes, so adding one changes none of them.
    fn ladder(&self, exporter: &Exporter) -> Result<Vec<ReleaseFile>> {
        let mut files = Vec::new();
        let mut sizes = Vec::new();
        for (label, artifact) in self.artifacts {
            let label = label.clone().unwrap_or_default();
            let folder = self.scratch.join(&label);
            fs::create_dir(&folder)?;
            let gguf = if self.adds_gguf { exporter.size(artifact, Some(&label), &folder)? } else { None };
            let gguf = gguf.map(|(_, gguf)| gguf);
            let inside = |file: &ReleaseFile| format!("{label}/{}", file.name);
            let own = release_files(artifact, gguf::all_files(gguf.as_ref()), self.key, &folder)?;
            files.extend(own.into_iter().map(|file| ReleaseFile { name: inside(&file), ..file }));
            let gguf = gguf.map(|gguf| gguf.map(inside));
            sizes.push(PublishedSize { label, manifest: artifact.manifest(), gguf });
        }
        self.with_shared_files(files, sizes)
    }

    /// All in one folder, which is where other programs look.
    fn gguf_only(&self, exporter: &Exporter) -> Result<Vec<ReleaseFile>> {
        let mut files = Vec::new();
        let mut sizes = Vec::new();
        let mut records = Map::new();
        for (label, artifact) in self.artifacts {
            refuse_private_keys(artifact)?;
            let Some((label, gguf)) = exporter.size(artifact, label.as_deref(), self.scratch)? else { continue };
            let manifest = artifact.manifest();
            let record = json!({
                "manifest_sha256": ReleaseFile::read(&artifact.folder().join(MANIFEST_FILE))?.sha256,
                "files": Vec::from_iter(gguf.parts.iter().chain(gguf.companions()).map(|file| &file.name)),
                "provenance": manifest.provenance,
                "quality": manifest.quality,
            });
            ensure!(
                records.insert(label.clone(), record).is_none(),
                "two sizes would both be published as `{label}`",
                hint = "rename the folder of one of them"
            );
            files.extend(gguf::all_files(Some(&gguf)));
            sizes.push(PublishedSize { label, manifest, gguf: Some(gguf.map(|file| file.name.clone())) });
        }
        // The sizes share the vision tower.
        files.sort_by(|a, b| a.name.cmp(&b.name));
        files.dedup();
        let record = format!("{:#}\n", json!({"format": "gguf", "sizes": records}));
        files.push(ReleaseFile::create(self.scratch, EXPORT_FILE, record.as_bytes())?);
        self.with_shared_files(files, sizes)
    }

    fn with_shared_files(&self, mut files: Vec<ReleaseFile>, sizes: Vec<PublishedSize>) -> Result<Vec<ReleaseFile>> {
        let calibration = built_in_calibration_sha256();
        let common = self.card(Vec::new(), &calibration);
        let card = LadderCard { common, sizes, is_gguf_only: *self.layout == Layout::Gguf };
        let mut texts = vec![(CARD_FILE, Some(card.render().into_bytes())), (PLOT_FILE, card.plot().map(Vec::from))];
        for name in LEGAL_FILES {
            texts.push((name, self.artifacts[0].1.file(name)?));
        }
        for (name, text) in texts {
            files.extend(text.map(|text| ReleaseFile::create(self.scratch, name, &text)).transpose()?);
        }
        seal(files, self.key, self.scratch)
    }
}
