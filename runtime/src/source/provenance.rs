//! What an artifact records of the model that it was made from.

use std::path::Path;

use qconv_convert::GgufModel;
use qconv_error::Result;
use qconv_format::{Artifact, MTP_FROM, Provenance, SOURCE_GGUF, Section, TensorSource, hash_inputs};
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
        let mut provenance = match &self.contents {
            _ if self.is_for_planning && !destination.is_some_and(Artifact::is_artifact) => Provenance::default(),
            Contents::Artifact(artifact) => {
                let Provenance { repository, commit, source_files, mut recipe, .. } =
                    artifact.manifest().provenance.clone();
                recipe.retain(|option, _| option == MTP_FROM || option == SOURCE_GGUF && self.holds_gguf_weights());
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
        if let Some(donor) = &self.mtp_donor {
            let Provenance { repository, commit, source_files, recipe, .. } =
                donor.provenance(destination, observer)?;
            let mut origin = json!({"repository": repository, "commit": commit, "source_files": source_files});
            recipe.get(SOURCE_GGUF).into_iter().for_each(|gguf| origin[SOURCE_GGUF] = gguf.clone());
            provenance.recipe.insert(MTP_FROM.into(), origin);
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
