//! What an artifact records of the model that it was made from.

use std::path::Path;

use qconv_convert::GgufModel;
use qconv_error::Result;
use qconv_format::{
    ADAPTER, Artifact, MTP_FROM, Provenance, SOURCE_GGUF, Section, TensorSource, VISION_FROM, hash_inputs,
};
use qconv_hub::Snapshot;
use serde_json::{Value, json};

use super::{Contents, OpenedModel};
use crate::observer::Observer;

impl OpenedModel {
    /// It hashes the files that no hub vouches for; a plan does so only to tell whether the artifact at `destination`
    /// was made from this.
    pub fn provenance(&self, destination: Option<&Path>, observer: &dyn Observer) -> Result<Provenance> {
        let known = self.snapshot.as_ref().map(Snapshot::sha256_hashes).unwrap_or_default();
        let commit = self.snapshot.as_ref().map(|snapshot| snapshot.commit.clone());
        let pulled =
            |source_files| Provenance { repository: self.repository(), commit, source_files, ..Provenance::default() };
        let hashing = || observer.byte_progress("hashing the source");
        let is_needless = self.is_for_planning && !destination.is_some_and(Artifact::is_artifact);
        let mut provenance = match &self.contents {
            _ if is_needless => Provenance::default(),
            Contents::Artifact(artifact) => {
                let Provenance { repository, commit, source_files, mut recipe, .. } =
                    artifact.manifest().provenance.clone();
                let is_of_a_part = |option: &str| [ADAPTER, MTP_FROM, VISION_FROM].contains(&option);
                recipe.retain(|option, _| is_of_a_part(option) || option == SOURCE_GGUF && self.holds_gguf_weights());
                Provenance { repository, commit, source_files, recipe, ..Provenance::default() }
            }
            Contents::Outline(_) => Provenance { repository: self.repository(), ..Provenance::default() },
            Contents::Checkpoint(checkpoint) => pulled(checkpoint.hashes(&known, &hashing())?),
            Contents::Gguf(model) => {
                let mut provenance = pulled(hash_inputs(&model.files(), &self.folder, &known, &hashing())?);
                provenance.recipe.insert(SOURCE_GGUF.into(), self.describe(model));
                provenance
            }
        };
        if let Some(adapter) = self.adapter.as_ref().filter(|_| !is_needless) {
            provenance.recipe.insert(ADAPTER.into(), entry(adapter.provenance(observer)?));
            if destination.is_some() && !self.is_for_planning {
                adapter.remember_folder();
            }
        }
        for (part, donor) in [(MTP_FROM, &self.mtp_donor), (VISION_FROM, &self.vision_donor)] {
            if let Some(donor) = donor {
                provenance.recipe.insert(part.into(), entry(donor.provenance(destination, observer)?));
            }
        }
        Ok(provenance)
    }

    fn describe(&self, model: &GgufModel) -> Value {
        let file = model.first_part();
        let name = file.strip_prefix(&self.folder).unwrap_or(&file).iter().map(|part| part.to_string_lossy());
        let mut specs = model.architecture().tensors();
        specs.retain(|spec| spec.section != Section::Vision && model.has(spec));
        json!({"file": Vec::from_iter(name).join("/"), "type": model.main_type(&specs)})
    }
}

/// Where a part came from, as a recipe has it.
fn entry(Provenance { repository, commit, source_files, recipe, .. }: Provenance) -> Value {
    let mut origin = json!({"repository": repository, "commit": commit, "source_files": source_files});
    for (key, value) in
        recipe.into_iter().filter(|(key, _)| [SOURCE_GGUF, ADAPTER, VISION_FROM].contains(&key.as_str()))
    {
        origin[key] = value;
    }
    origin
}
