//! The answers that a loaded model is held to. A GGUF file has none, so the CPU records them at its first load on GPUs.

use std::fs;

use qconv_convert::GgufModel;
use qconv_error::{Error, Result, ensure};
use qconv_format::{Fingerprint, hash_bytes, hash_inputs};
use qconv_hub::Snapshot;
use qconv_model::fingerprint::record;

use super::{Contents, OpenedModel};
use crate::devices::Hardware;
use crate::observer::Observer;
use crate::store;

const FOLDER: &str = "fingerprints";

impl OpenedModel {
    /// `None` for a checkpoint, and for a GGUF model on the CPU, which would only be compared with itself.
    pub(crate) fn fingerprint(
        &self,
        hardware: &Hardware,
        is_on_gpus: bool,
        observer: &dyn Observer,
    ) -> Result<Option<Fingerprint>> {
        let own = match &self.contents {
            Contents::Gguf(model) if is_on_gpus => Some(self.remembered_fingerprint(model, hardware, observer)?),
            _ => self.manifest().map(|manifest| manifest.fingerprint.clone()),
        };
        let has_own_head = self.mtp_donor.is_none() && self.tensors.architecture().mtp.is_some();
        ensure!(
            !has_own_head || own.as_ref().is_none_or(|own| own.mtp_layer.is_some()),
            "the model's fingerprint has no record of its MTP head",
            hint = "make the artifact again, or add --skip-check to run it unchecked"
        );
        // A borrowed head goes unchecked. It cannot change a reply.
        let without_head = |own| Fingerprint { mtp_layer: None, mtp_logits: Vec::new(), ..own };
        let own = if self.mtp_donor.is_some() { own.map(without_head) } else { own };
        // Nor does the record hold for a borrowed tower.
        Ok(if self.vision_donor.is_some() { own.map(|own| Fingerprint { vision: Vec::new(), ..own }) } else { own })
    }

    fn remembered_fingerprint(
        &self,
        model: &GgufModel,
        hardware: &Hardware,
        observer: &dyn Observer,
    ) -> Result<Fingerprint> {
        let known = self.snapshot.as_ref().map(Snapshot::sha256_hashes).unwrap_or_default();
        let hashes = hash_inputs(&model.files(), &self.folder, &known, &observer.byte_progress("hashing the model"))?;
        // Another release may read the same file otherwise.
        let identity = (Vec::from_iter(hashes.values()), env!("CARGO_PKG_VERSION"));
        let name = format!("{FOLDER}/{}.json", hash_bytes(&serde_json::to_vec(&identity)?));
        let remembered =
            store::home().ok().and_then(|home| serde_json::from_slice(&fs::read(home.join(&name)).ok()?).ok());
        if let Some(fingerprint) = remembered {
            return Ok(fingerprint);
        }
        observer.note(&"recording the CPU's answers to check the GPUs against; that is done once for each file");
        let fingerprint = record(hardware.cpu(), model, |_| {})?;
        if let Err(error) = store::save(&name, &fingerprint) {
            observer.warn(
                &Error::from(error).context("the next load will record them again, as QCONV_HOME cannot be written"),
            );
        }
        Ok(fingerprint)
    }
}
