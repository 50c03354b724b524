//! Opens a [`Location`], pulling it first if need be.

mod adapter;
mod companions;
mod donor;
mod fingerprint;
mod gguf;
mod identity;
mod origin;
mod provenance;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_convert::{Checkpoint, GgufModel, NO_MTP_HEAD, NO_VISION_TOWER, Outline, Widened};
use qconv_error::{Error, Result, ensure, invalid};
use qconv_format::{
    Artifact, CHECKSUMS_FILE, MANIFEST_FILE, Manifest, PublicKey, Quality, SOURCE_GGUF, TensorSource, gguf_title,
};
use qconv_hub::Snapshot;

use crate::artifact;
use crate::fetch::{Download, Part, fetch, is_gguf};
use crate::location::Location;
use crate::observer::Observer;
use crate::prequantized::advise_on_folder;
use adapter::OpenedAdapter;
pub(crate) use adapter::is_adapter;
pub use companions::Companions;

/// Parts of a checkpoint that only other programs need.
const READ_BY_OTHERS: [&str; 6] =
    ["vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "special_tokens_map.json", "README.md"];

/// A model whose files have passed every hash that there is for them, unless it is only for planning.
pub struct OpenedModel {
    /// With the commit, for a repository. Of an adapter that was given alone, it is the adapter's.
    pub location: Location,
    pub tensors: Arc<dyn TensorSource>,
    folder: PathBuf,
    snapshot: Option<Snapshot>,
    contents: Contents,
    /// The model that lends this one its MTP head.
    mtp_donor: Option<Box<Self>>,
    /// The same for its vision tower.
    vision_donor: Option<Box<Self>>,
    /// It is merged into the `contents`.
    adapter: Option<Box<OpenedAdapter>>,
    is_for_planning: bool,
}

enum Contents {
    Artifact(Arc<Artifact>),
    Checkpoint(Arc<Checkpoint>),
    Gguf(Arc<GgufModel>),
    /// A checkpoint whose weights are still on the hub.
    Outline(Arc<Outline>),
}

impl OpenedModel {
    fn new(location: Location, folder: PathBuf, snapshot: Option<Snapshot>, contents: Contents) -> Self {
        let tensors: Arc<dyn TensorSource> = match &contents {
            Contents::Artifact(artifact) => artifact.clone(),
            Contents::Checkpoint(checkpoint) => checkpoint.clone(),
            Contents::Gguf(model) => model.clone(),
            Contents::Outline(outline) => outline.clone(),
        };
        let (mtp_donor, vision_donor, adapter) = (None, None, None);
        Self { location, tensors, folder, snapshot, contents, mtp_donor, vision_donor, adapter, is_for_planning: false }
    }

    /// With a key, it opens only an artifact that the key signed.
    pub fn open(
        location: Location,
        key: Option<&PublicKey>,
        companions: &Companions,
        observer: &dyn Observer,
    ) -> Result<Self> {
        companions.check(&location, key.is_some(), observer)?;
        let adapter = named_adapter(companions, observer)?;
        Self::whole(location, key, companions, adapter, observer)?.complete(companions, observer)
    }

    /// Neither fetches nor hashes weights, but for an adapter's.
    pub fn open_for_planning(location: Location, companions: &Companions, observer: &dyn Observer) -> Result<Self> {
        companions.check(&location, false, observer)?;
        let adapter = named_adapter(companions, observer)?;
        Self::outline(location, companions, adapter, observer)?.complete(companions, observer)
    }

    fn complete(mut self, companions: &Companions, observer: &dyn Observer) -> Result<Self> {
        let is_heeded = |warning: &String| match warning.as_str() {
            NO_MTP_HEAD => companions.mtp_from.is_some(),
            NO_VISION_TOWER => companions.vision_from.is_some(),
            _ => false,
        };
        self.warnings().iter().filter(|warning| !is_heeded(warning)).for_each(|warning| observer.warn(warning));
        let is_for_planning = self.is_for_planning;
        let open = |donor: &str, part| Self::donor(Location::parse(donor)?, part, is_for_planning, observer);
        if let Some(donor) = &companions.mtp_from {
            self.take_mtp_head(open(donor, Part::MtpHead)?)?;
        }
        if let Some(donor) = &companions.vision_from {
            self.take_vision_tower(open(donor, Part::VisionTower)?)?;
        }
        Ok(self)
    }

    fn whole(
        location: Location,
        key: Option<&PublicKey>,
        companions: &Companions,
        adapter: Option<OpenedAdapter>,
        observer: &dyn Observer,
    ) -> Result<Self> {
        if let Some(adapter) = &adapter {
            check_base(&location, adapter, observer)?;
        }
        let (folder, snapshot) = fetch(&location, Download::Everything(key), observer)?;
        let location = location.at_commit_of(snapshot.as_ref());
        if let Some(files) = gguf::files(&location, snapshot.as_ref()) {
            return Self::of_gguf(location, folder, snapshot, files, companions, observer);
        }
        if snapshot.as_ref().map_or_else(|| is_artifact_or_remains(&folder), Snapshot::is_artifact) {
            let check = || artifact::check(&folder, key, snapshot.as_ref(), observer);
            let contents = Contents::Artifact(artifact::open(&folder, check)?.into());
            return Ok(Self::new(location, folder, snapshot, contents));
        }
        ensure!(key.is_none(), "`{location}` is not a signed artifact", hint = "leave out --key");
        if is_adapter(&folder, snapshot.as_ref()) {
            let adapter = OpenedAdapter::fetched(location.clone(), folder, snapshot)?;
            let open = |base, adapter| Self::whole(base, None, companions, Some(adapter), observer);
            return Ok(Self { location, ..adapter.with_base(observer, open)? });
        }
        let checkpoint = Checkpoint::open_with(&folder, adapter.as_ref().map(|adapter| adapter.contents.clone()));
        let contents = Contents::Checkpoint(checkpoint.map_err(|error| advise_on_folder(error, &folder))?.into());
        Ok(Self { adapter: adapter.map(Box::new), ..Self::new(location, folder, snapshot, contents) })
    }

    fn outline(
        location: Location,
        companions: &Companions,
        adapter: Option<OpenedAdapter>,
        observer: &dyn Observer,
    ) -> Result<Self> {
        if let Some(adapter) = &adapter {
            check_base(&location, adapter, observer)?;
        }
        let (folder, snapshot) = fetch(&location, Download::Outline, observer)?;
        if let Some(files) = gguf::files(&location, snapshot.as_ref()) {
            let opened = Self::of_gguf(location, folder, snapshot, files, companions, observer)?;
            return Ok(Self { is_for_planning: true, ..opened });
        }
        if is_adapter(&folder, snapshot.as_ref()) {
            let adapter = OpenedAdapter::open(location, observer)?;
            let location = adapter.location.clone();
            let open = |base, adapter| Self::outline(base, companions, Some(adapter), observer);
            return Ok(Self { location, ..adapter.with_base(observer, open)? });
        }
        let merged = adapter.as_ref().map(|adapter| adapter.contents.clone());
        let contents = match &snapshot {
            _ if Artifact::is_artifact(&folder) => Artifact::open(&folder).map(Arc::new).map(Contents::Artifact),
            Some(snapshot) if snapshot.missing_bytes > 0 => {
                Ok(Contents::Outline(Outline::open(&folder)?.with(merged)?.into()))
            }
            _ => Checkpoint::open_with(&folder, merged).map(Arc::new).map(Contents::Checkpoint),
        };
        match contents {
            Ok(contents) => {
                let opened = Self::new(location, folder, snapshot, contents);
                Ok(Self { is_for_planning: true, adapter: adapter.map(Box::new), ..opened })
            }
            // That completes a snapshot, or says what is wrong with the folder.
            Err(_) => Self::whole(location, None, companions, adapter, observer),
        }
    }

    fn warnings(&self) -> Vec<String> {
        if let Contents::Checkpoint(checkpoint) = &self.contents {
            let doubt =
                self.adapter.as_ref().zip(self.snapshot.as_ref()).and_then(|(adapter, base)| adapter.doubt(base));
            return checkpoint.warnings().iter().cloned().chain(doubt).collect();
        }
        let report = self.manifest().and_then(|manifest| manifest.quality.as_ref()).and_then(Quality::damage_report);
        Vec::from_iter(report.map(|report| format!("`{}` was damaged by quantizing. {report}", self.location)))
    }

    /// The folders and the files that make up the model.
    pub fn paths(&self) -> Vec<PathBuf> {
        let other_files = [self.folder.clone()].into_iter().chain(READ_BY_OTHERS.map(|name| self.folder.join(name)));
        let mut paths = match &self.contents {
            Contents::Artifact(artifact) => artifact::paths(artifact.folder(), artifact.manifest()),
            Contents::Checkpoint(checkpoint) => checkpoint.files().into_iter().chain(other_files).collect(),
            Contents::Gguf(model) => model.files().iter().map(|file| file.path().to_owned()).collect(),
            Contents::Outline(_) => other_files.collect(),
        };
        paths.extend(self.mtp_donor.iter().chain(&self.vision_donor).flat_map(|donor| donor.paths()));
        paths.extend(self.adapter.iter().flat_map(|adapter| adapter.paths()));
        paths
    }

    /// Bytes of weights that are still on the hub.
    pub fn missing_bytes(&self) -> u64 {
        let is_outline = matches!(self.contents, Contents::Outline(_) | Contents::Gguf(_));
        self.snapshot.as_ref().filter(|_| is_outline).map_or(0, |snapshot| snapshot.missing_bytes)
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        if let Contents::Artifact(artifact) = &self.contents { Some(artifact.manifest()) } else { None }
    }

    pub fn gguf(&self) -> Option<&GgufModel> {
        if let Contents::Gguf(model) = &self.contents { Some(model) } else { None }
    }

    /// Whether it is a GGUF model, or was converted from one.
    fn holds_gguf_weights(&self) -> bool {
        let is_converted = |Manifest { provenance, .. }: &Manifest| {
            provenance.recipe.contains_key(SOURCE_GGUF) && !provenance.is_quantized()
        };
        self.gguf().is_some() || self.manifest().is_some_and(is_converted)
    }

    /// Its tensors, with a GGUF file's `f16` and `q8_0` standing for the original weights.
    pub fn tensors_to_quantize(&self) -> Arc<dyn TensorSource> {
        let head_is_gguf = self.mtp_donor.as_ref().is_some_and(|donor| donor.holds_gguf_weights());
        match (self.holds_gguf_weights(), head_is_gguf) {
            (false, false) => self.tensors.clone(),
            (is_whole, _) => Arc::new(Widened { model: self.tensors.clone(), only_head: !is_whole }),
        }
    }

    /// The `owner/name` that the weights came from.
    pub fn repository(&self) -> Option<String> {
        match self.manifest() {
            Some(manifest) => manifest.provenance.repository.clone(),
            None => self.snapshot.as_ref().map(|snapshot| snapshot.repo.full_name()),
        }
    }

    /// The adapter that was named beside its location.
    pub fn named_adapter(&self) -> Option<&Location> {
        self.adapter.as_ref().map(|adapter| &adapter.location).filter(|&adapter| *adapter != self.location)
    }

    /// The `owner/name` that the model goes by, which for a fine-tune is its adapter's.
    pub fn own_repository(&self) -> Option<String> {
        match (self.manifest(), &self.adapter) {
            (Some(manifest), _) => manifest.provenance.own_repository().map(String::from),
            (_, Some(adapter)) => matches!(adapter.location, Location::Repository { .. }).then(|| adapter.name()),
            _ => self.repository(),
        }
    }

    /// The repository that it is in or came from, or else the folder's or the file's own name. A fine-tune does not
    /// pass for its base.
    pub fn name(&self) -> String {
        let own_name = |path: &Path| path.file_name().unwrap_or("model".as_ref()).to_string_lossy().into_owned();
        let origin = self.manifest().and_then(|_| self.own_repository());
        let name = match &self.location {
            Location::Folder(path) => origin.unwrap_or_else(|| own_name(path)),
            Location::File(path) => gguf_title(&own_name(path)).into(),
            Location::Repository { .. } => self.location.without_revision(),
        };
        match &self.adapter {
            Some(adapter) if adapter.location == self.location => adapter.name(),
            Some(adapter) => format!("{name}-{}", adapter.name().rsplit('/').next().unwrap_or_default()),
            None => name,
        }
    }
}

fn named_adapter(companions: &Companions, observer: &dyn Observer) -> Result<Option<OpenedAdapter>> {
    companions.adapter.as_deref().map(|name| OpenedAdapter::open(Location::parse(name)?, observer)).transpose()
}

/// Refuses a base that the adapter cannot be merged into, before any of the base's weights are fetched.
fn check_base(base: &Location, adapter: &OpenedAdapter, observer: &dyn Observer) -> Result<()> {
    let wrong = |kind: &str| -> Error {
        let hint = "give the checkpoint that the adapter was trained on";
        invalid!("an adapter is merged into a checkpoint, and `{base}` is {kind}", hint = hint)
    };
    ensure!(!is_gguf(base, observer)?, wrong("a GGUF model"));
    let (folder, snapshot) = fetch(base, Download::Outline, observer)?;
    ensure!(!is_artifact_or_remains(&folder), wrong("an artifact"));
    ensure!(!is_adapter(&folder, snapshot.as_ref()), wrong("an adapter itself"));
    if snapshot.is_some_and(|snapshot| snapshot.missing_bytes > 0) {
        Outline::open(&folder)?.with(Some(adapter.contents.clone()))?;
    }
    Ok(())
}

/// An artifact that lost its manifest should be reported as that, not as a strange checkpoint.
fn is_artifact_or_remains(folder: &Path) -> bool {
    let lists_manifest = |sums: String| sums.lines().any(|line| line.ends_with(&format!("  {MANIFEST_FILE}")));
    Artifact::is_artifact(folder) || std::fs::read_to_string(folder.join(CHECKSUMS_FILE)).is_ok_and(lists_manifest)
}
