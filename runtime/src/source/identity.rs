//! A hash that tells a model's weights from all others, wherever its files lie.

use qconv_error::{Result, bail};
use qconv_format::{hash_bytes, hash_inputs};
use qconv_hub::Snapshot;

use super::{Contents, OpenedModel};
use crate::observer::Observer;

impl OpenedModel {
    /// It covers the adapter and the borrowed parts, and reads the files that no manifest or hub vouches for.
    pub(crate) fn weights_hash(&self, observer: &dyn Observer) -> Result<String> {
        let known = self.snapshot.as_ref().map(Snapshot::sha256_hashes).unwrap_or_default();
        let hashing = || observer.byte_progress("hashing the model");
        let own: Vec<String> = match &self.contents {
            Contents::Artifact(artifact) => {
                let tensors = artifact.manifest().tensors.iter();
                tensors.map(|tensor| format!("{} {} {}", tensor.name, tensor.dtype, tensor.sha256)).collect()
            }
            Contents::Checkpoint(checkpoint) => checkpoint.hashes(&known, &hashing())?.into_values().collect(),
            Contents::Gguf(model) => {
                hash_inputs(&model.files(), &self.folder, &known, &hashing())?.into_values().collect()
            }
            Contents::Outline(_) => bail!("the weights of `{}` have not been fetched", self.location),
        };
        let adapter = self.adapter.as_ref().map(|adapter| adapter.provenance(observer)).transpose()?;
        let of_donor = |donor: &Option<Box<Self>>| donor.as_ref().map(|donor| donor.weights_hash(observer)).transpose();
        let adapter = adapter.map(|provenance| provenance.source_files);
        Ok(hash_bytes(&serde_json::to_vec(&(own, adapter, of_donor(&self.mtp_donor)?, of_donor(&self.vision_donor)?))?))
    }
}
