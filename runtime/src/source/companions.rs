//! The parts of a model that the user names apart from it.

use std::path::PathBuf;

use qconv_error::{Result, ensure, invalid};

use crate::fetch::is_gguf;
use crate::location::Location;
use crate::observer::Observer;

/// Parts that the user names to go with a model.
#[derive(Clone, Default, PartialEq)]
pub struct Companions {
    /// A GGUF model's vision tower, in place of one that is found beside it.
    pub projector: Option<PathBuf>,
    /// The model to take the MTP head from.
    pub mtp_from: Option<String>,
    /// The model to take the vision tower from.
    pub vision_from: Option<String>,
    /// The LoRA adapter to merge into a checkpoint.
    pub adapter: Option<String>,
}

impl Companions {
    pub(super) fn check(&self, model: &Location, has_key: bool, observer: &dyn Observer) -> Result<()> {
        let misplaced = invalid!("--mmproj is for a GGUF model, and `{model}` is none", hint = "leave it out");
        ensure!(self.projector.is_none() || is_gguf(model, observer)?, misplaced);
        let two_towers = invalid!("--mmproj and --vision-from both name a tower", hint = "leave out one of them");
        ensure!(self.projector.is_none() || self.vision_from.is_none(), two_towers);
        for (flag, value) in [("--adapter", &self.adapter), ("--vision-from", &self.vision_from)] {
            let hint = "a signature does not cover weights from elsewhere, so leave out one of them";
            ensure!(!has_key || value.is_none(), invalid!("--key and {flag} conflict", hint = hint));
        }
        Ok(())
    }
}
