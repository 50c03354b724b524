//! What a model is: its architecture, its canonical tensors, and the artifact that stores them.

mod architecture;
mod artifact;
mod damage;
mod fingerprint;
mod input;
pub mod lock;
mod manifest;
mod output;
mod room;
mod signing;
mod source;
mod splitting;
mod tensors;

pub use architecture::*;
pub use artifact::*;
pub use damage::{Damage, SectionError};
pub use fingerprint::{Fingerprint, LayerSummary, TopLogits};
pub use input::{InputFile, SafetensorsHeader};
pub use manifest::{Calibration, FORMAT_VERSION, FileEntry, Manifest, Provenance, Quality, TensorEntry};
pub use output::{Outcome, PARTIAL_SUFFIX, StagedFile, partial_path};
pub use room::{Free, bytes_in, free_bytes, size};
pub use signing::{MAX_KEY_BYTES, PrivateKey, PublicKey, check_signature};
pub use source::{MODEL_FILES, OTHER_LICENCE_FILES, TensorSource};
pub use splitting::{QWEN2_WORDS, QWEN35_WORDS, Splitting};
pub use tensors::{Role, Section, TensorSpec};
