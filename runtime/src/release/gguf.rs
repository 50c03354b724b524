//! The GGUF files of a release, under the names by which llama.cpp, Ollama and qconv pick one.

use std::path::Path;

use qconv_convert::{ExportOptions, ExportedFile, export_gguf, export_mtp_head, mmproj_path};
use qconv_error::Result;
use qconv_format::{Artifact, GgufFiles, Manifest, ReleaseFile, Section, TensorSource, is_plain_name, states_a_size};
use qconv_hub::RepoId;

use super::origin::Origin;
use crate::observer::Observer;

/// By these words in its name, programs take a file for something other than a model.
const MISLEADING_WORDS: [&str; 4] = ["gguf", "imatrix", "mmproj", "mtp"];

pub(super) fn can_export(artifact: &Artifact) -> bool {
    artifact.manifest().tensors.iter().all(|tensor| !tensor.dtype.is_trellis())
}

pub(super) fn all_files(gguf: Option<&GgufFiles<ReleaseFile>>) -> Vec<ReleaseFile> {
    gguf.iter().flat_map(|gguf| gguf.parts.iter().chain(gguf.companions())).cloned().collect()
}

pub(super) struct Exporter<'a> {
    /// Of the repository, or else of the base model.
    name: &'a str,
    origin: &'a Origin,
    max_file_bytes: u64,
    observer: &'a dyn Observer,
}

impl<'a> Exporter<'a> {
    pub fn new(repo: Option<&'a RepoId>, origin: &'a Origin, max_file_bytes: u64, observer: &'a dyn Observer) -> Self {
        let name = repo.or(origin.base_model.as_ref()).map(RepoId::name).filter(|name| is_plain_name(name));
        Self { name: name.unwrap_or("model"), origin, max_file_bytes, observer }
    }

    /// What `qconv export` writes, with the MTP head inside.
    pub fn whole(&self, artifact: &Artifact, folder: &Path) -> Result<GgufFiles<ReleaseFile>> {
        let progress = &*self.observer.byte_progress("exporting");
        let options = ExportOptions { progress, ..self.options(artifact) };
        let mut parts = read(export_gguf(artifact, folder.join(format!("{}.gguf", self.name)), options)?)?;
        let projector = artifact.architecture().vision.and_then(|_| parts.pop());
        Ok(GgufFiles { parts, projector, mtp_head: None })
    }

    /// One size, and what picks it. `None` for one that GGUF cannot hold.
    ///
    /// The MTP head has a file of its own, as Ollama does not load a model that has it inside. A vision tower that is
    /// already in `folder` is shared.
    pub fn size(
        &self,
        artifact: &Artifact,
        label: Option<&str>,
        folder: &Path,
    ) -> Result<Option<(String, GgufFiles<ReleaseFile>)>> {
        let shown = label.unwrap_or("the model");
        if !can_export(artifact) {
            self.observer.warn(&format_args!("{shown} gets no GGUF file, as GGUF has no trellis-coded types"));
            return Ok(None);
        }
        let architecture = artifact.architecture();
        let (tower, language): (Vec<_>, Vec<_>) =
            architecture.tensors().into_iter().partition(|spec| spec.section == Section::Vision);
        let [tower_type, main_type] = [tower, language].map(|specs| artifact.main_type(&specs).name().to_uppercase());
        let (variant, tag) = variant_and_tag(label, artifact.manifest(), &main_type);
        let title = [self.stem(), variant, tag.clone(), main_type];
        let title = Vec::from_iter(title.into_iter().filter(|words| !words.is_empty())).join("-");
        let path = folder.join(format!("{title}.gguf"));
        let tower_path = folder.join(format!("mmproj-{tower_type}.gguf"));

        let progress = &*self.observer.byte_progress("exporting");
        let options = ExportOptions { mtp: false, vision: !tower_path.exists(), progress, ..self.options(artifact) };
        let mut exported = export_gguf(artifact, &path, options.clone())?;
        if let Some(tower) = exported.pop_if(|file| file.path == mmproj_path(&path)) {
            qconv_format::busy::rename(tower.path, &tower_path)?;
        }
        let head = match architecture.mtp.map(|head| head.experts) {
            Some(None) => export_mtp_head(artifact, &folder.join(format!("mtp-{title}.gguf")), options)?,
            Some(Some(_)) => {
                self.observer.warn(&format_args!("the GGUF of {shown} lacks the MTP head, which only qconv can run"));
                Vec::new()
            }
            None => Vec::new(),
        };
        let projector = architecture.vision.map(|_| ReleaseFile::read(&tower_path)).transpose()?;
        let files = GgufFiles { parts: read(exported)?, projector, mtp_head: read(head)?.pop() };
        // Two other labels can come to the same bits, so it takes the whole name to pick one of those.
        Ok(Some((if label.is_none_or(states_a_size) { tag } else { title }, files)))
    }

    fn stem(&self) -> String {
        let is_harmless = |word: &&str| !MISLEADING_WORDS.iter().any(|other| word.eq_ignore_ascii_case(other));
        let stem = Vec::from_iter(self.name.split('-').filter(is_harmless)).join("-");
        if is_plain_name(&stem) { stem } else { "model".into() }
    }

    fn options(&self, artifact: &Artifact) -> ExportOptions<'static> {
        ExportOptions {
            name: Some(artifact.manifest().provenance.own_repository().unwrap_or(self.name).into()),
            credits: self.origin.credits(),
            max_file_bytes: Some(self.max_file_bytes),
            end_of_turn: qconv_model::end_of_turn(artifact),
            ..ExportOptions::default()
        }
    }
}

/// What a file's name has between the model and the type. A label that states no size is followed by the bits.
fn variant_and_tag(label: Option<&str>, manifest: &Manifest, main_type: &str) -> (String, String) {
    let asked = manifest.provenance.recipe.get("bits").and_then(|bits| bits.as_f64());
    let bits = format!("{}bit", asked.unwrap_or((10.0 * manifest.bits_per_weight()).round() / 10.0));
    match label {
        Some(label) if states_a_size(label) => (String::new(), label.to_owned()),
        Some(label) if !label.eq_ignore_ascii_case(main_type) => (label.to_owned(), bits),
        _ => (String::new(), bits),
    }
}

fn read(files: Vec<ExportedFile>) -> Result<Vec<ReleaseFile>> {
    files.iter().map(|file| ReleaseFile::read(&file.path)).collect()
}
