//! The flags that name parts of a model which lie in other files.

use std::path::PathBuf;

use clap::Args;
use qconv_runtime::Companions;

#[derive(Args, Default)]
pub struct CompanionFlags {
    /// A GGUF model's vision tower [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Take the MTP head from this model, for a fine-tune or a GGUF file that lost its own
    #[arg(long, value_name = "SOURCE")]
    pub mtp_from: Option<String>,
    /// Take the vision tower and its processor from this model, for a fine-tune that lost its own
    #[arg(long, value_name = "SOURCE")]
    pub vision_from: Option<String>,
    /// Merge this PEFT LoRA adapter into the checkpoint as it is read
    #[arg(long, value_name = "DIR|REPO")]
    pub adapter: Option<String>,
}

impl CompanionFlags {
    pub fn read(&self) -> Companions {
        Companions {
            projector: self.mmproj.clone(),
            mtp_from: self.mtp_from.clone(),
            vision_from: self.vision_from.clone(),
            adapter: self.adapter.clone(),
        }
    }
}
