//! Opens a [`Location`], pulling it first if need be.

mod fingerprint;
mod gguf;
mod provenance;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_convert::{Checkpoint, GgufModel, NO_MTP_HEAD, Outline, Widened, WithMtpFrom};
use qconv_error::{Result, ensure, invalid};
use qconv_format::{
    Artifact, CHECKSUMS_FILE, MANIFEST_FILE, Manifest, PublicKey, Quality, SOURCE_GGUF, TensorSource, gguf_title,
};
use qconv_hub::Snapshot;

use crate::artifact;
use crate::fetch::{Download, fetch, is_gguf};
use crate::location::Location;
use crate::observer::Observer;
use crate::prequantized::advise_on_folder;

/// Parts of a checkpoint that only other programs need.
const READ_BY_OTHERS: [&str; 6] =
    ["vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "special_tokens_map.json", "README.md"];

/// Parts that the user names to go with a model.
#[derive(Clone, Default, PartialEq)]
pub struct Companions {
    /// A GGUF model's vision tower, in place of one that is found beside it.
    pub projector: Option<PathBuf>,
    /// The model to take the MTP head from.
    pub mtp_from: Option<String>,
}

impl Companions {
    fn check(&self, model: &Location, observer: &dyn Observer) -> Result<()> {
        let misplaced = invalid!("--mmproj is for a GGUF model, and `{model}` is none", hint = "leave it out");
        ensure!(self.projector.is_none() || is_gguf(model, observer)?, misplaced);
        Ok(())
    }
}

/// A model whose files have passed every hash that there is for them, unless it is only for planning.
pub struct OpenedModel {
    /// With the commit, for a repository.
    pub location: Location,
    pub tensors: Arc<dyn TensorSource>,
    folder: PathBuf,
    snapshot: Option<Snapshot>,
    contents: Contents,
    /// The model that lends this one its MTP head.
    mtp_donor: Option<Box<Self>>,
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
        Self { location, tensors, folder, snapshot, contents, mtp_donor: None, is_for_planning: false }
    }

    /// With a key, it opens only an artifact that the key signed.
    pub fn open(
        location: Location,
        key: Option<&PublicKey>,
        companions: &Companions,
        observer: &dyn Observer,
    ) -> Result<Self> {
        Self::whole(location, key, companions, observer)?.complete(companions, observer)
    }

    /// Neither fetches nor hashes weights.
    pub fn open_for_planning(location: Location, companions: &Companions, observer: &dyn Observer) -> Result<Self> {
        Self::outline(location, companions, observer)?.complete(companions, observer)
    }

    fn complete(mut self, companions: &Companions, observer: &dyn Observer) -> Result<Self> {
        let is_heeded = |warning: &String| companions.mtp_from.is_some() && warning == NO_MTP_HEAD;
        self.warnings().iter().filter(|warning| !is_heeded(warning)).for_each(|warning| observer.warn(warning));
        if let Some(donor) = &companions.mtp_from {
            self.take_mtp_head(Self::mtp_head(Location::parse(donor)?, self.is_for_planning, observer)?)?;
        }
        Ok(self)
    }

    fn whole(
        mut location: Location,
        key: Option<&PublicKey>,
        companions: &Companions,
        observer: &dyn Observer,
    ) -> Result<Self> {
        companions.check(&location, observer)?;
        let (folder, snapshot) = fetch(&location, Download::Everything(key), observer)?;
        if let Location::Repository { commit, .. } = &mut location {
            *commit = snapshot.as_ref().map(|snapshot| snapshot.commit.clone());
        }
        if let Some(files) = gguf::files(&location, snapshot.as_ref()) {
            return Self::of_gguf(location, folder, snapshot, files, companions, observer);
        }
        let contents = if snapshot.as_ref().map_or_else(|| is_artifact_or_remains(&folder), Snapshot::is_artifact) {
            let check = || artifact::check(&folder, key, snapshot.as_ref(), observer);
            Contents::Artifact(artifact::open(&folder, check)?.into())
        } else {
            ensure!(key.is_none(), "`{location}` is not a signed artifact", hint = "leave out --key");
            Contents::Checkpoint(Checkpoint::open(&folder).map_err(|error| advise_on_folder(error, &folder))?.into())
        };
        Ok(Self::new(location, folder, snapshot, contents))
    }

    fn outline(location: Location, companions: &Companions, observer: &dyn Observer) -> Result<Self> {
        companions.check(&location, observer)?;
        let (folder, snapshot) = fetch(&location, Download::Outline, observer)?;
        if let Some(files) = gguf::files(&location, snapshot.as_ref()) {
            let opened = Self::of_gguf(location, folder, snapshot, files, companions, observer)?;
            return Ok(Self { is_for_planning: true, ..opened });
        }
        let contents = match &snapshot {
            _ if Artifact::is_artifact(&folder) => Artifact::open(&folder).map(Arc::new).map(Contents::Artifact),
            Some(snapshot) if snapshot.missing_bytes > 0 => Ok(Contents::Outline(Outline::open(&folder)?.into())),
            _ => Checkpoint::open(&folder).map(Arc::new).map(Contents::Checkpoint),
        };
        match contents {
            Ok(contents) => Ok(Self { is_for_planning: true, ..Self::new(location, folder, snapshot, contents) }),
            // That completes a snapshot, or says what is wrong with the folder.
            Err(_) => Self::whole(location, None, companions, observer),
        }
    }

    /// Opens a model to lend its MTP head. Of a checkpoint, only the head's shards are fetched.
    fn mtp_head(location: Location, is_for_planning: bool, observer: &dyn Observer) -> Result<Self> {
        let (folder, snapshot) = fetch(&location, Download::MtpHead { is_for_planning }, observer)?;
        let head = match gguf::files(&location, snapshot.as_ref()) {
            Some((files, unfetched)) => Ok(Contents::Gguf(
                GgufModel::open_mtp_head(&files.parts[0], files.mtp_head.as_deref(), &unfetched)?.into(),
            )),
            None => Checkpoint::open_mtp_head(&folder).map(Arc::new).map(Contents::Checkpoint),
        };
        match head {
            Ok(head) => Ok(Self { is_for_planning, ..Self::new(location, folder, snapshot, head) }),
            Err(_) if is_for_planning => Self::outline(location, &Companions::default(), observer),
            Err(_) if is_artifact_or_remains(&folder) => Self::open(location, None, &Companions::default(), observer),
            Err(error) => Err(error),
        }
    }

    fn take_mtp_head(&mut self, donor: Self) -> Result<()> {
        self.tensors = Arc::new(WithMtpFrom::new(self.tensors.clone(), donor.tensors.clone())?);
        self.mtp_donor = Some(donor.into());
        Ok(())
    }

    fn warnings(&self) -> Vec<String> {
        if let Contents::Checkpoint(checkpoint) = &self.contents {
            return checkpoint.warnings().to_vec();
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
        paths.extend(self.mtp_donor.iter().flat_map(|donor| donor.paths()));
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

    /// The repository that it is in or came from, or else the folder's or the file's own name.
    pub fn name(&self) -> String {
        let own_name = |path: &Path| path.file_name().unwrap_or("model".as_ref()).to_string_lossy().into_owned();
        match &self.location {
            Location::Folder(path) => self.repository().unwrap_or_else(|| own_name(path)),
            Location::File(path) => gguf_title(&own_name(path)).into(),
            Location::Repository { .. } => self.location.without_revision(),
        }
    }
}

/// An artifact that lost its manifest should be reported as that, not as a strange checkpoint.
fn is_artifact_or_remains(folder: &Path) -> bool {
    let lists_manifest = |sums: String| sums.lines().any(|line| line.ends_with(&format!("  {MANIFEST_FILE}")));
    Artifact::is_artifact(folder) || std::fs::read_to_string(folder.join(CHECKSUMS_FILE)).is_ok_and(lists_manifest)
}
