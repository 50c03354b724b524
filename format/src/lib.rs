//! What a model is: its architecture, its canonical tensors, and the artifact that stores them.

mod architecture;
mod artifact;
pub mod busy;
mod checksums;
pub mod embedding;
mod files;
mod fingerprint;
mod gguf_files;
mod input;
mod ladder;
pub mod lock;
mod manifest;
mod output;
mod paths;
pub mod private;
mod quality;
mod room;
mod signing;
mod source;
mod splitting;
mod tensors;

pub use architecture::*;
pub use artifact::*;
pub use checksums::{hash_bytes, hash_inputs, hash_reader, is_plain_name, listed_names};
pub use files::{CHECKSUMS_FILE, EXPORT_FILE, MANIFEST_FILE, SIGNATURE_FILE, cannot_read, is_export};
pub use fingerprint::{Fingerprint, LayerSummary, TopLogits};
pub use gguf_files::{FileStart, GgufFiles, GgufListing, gguf_parts, gguf_title, is_gguf_name};
pub use input::{InputFile, SafetensorsHeader};
pub use ladder::{labels_among, ladder_labels, ladder_sizes, other_contents, states_a_size};
pub use manifest::{
    ADAPTER, Calibration, FORMAT_VERSION, FileEntry, MTP_FROM, Manifest, Provenance, SOURCE_GGUF, TensorEntry,
    VISION_FROM,
};
pub use output::{Outcome, PARTIAL_SUFFIX, StagedFile, partial_path};
pub use paths::{canonical, canonical_or_absolute, is_file_name, is_spelled_as_a_path, open_running_program};
pub use quality::{Damage, LongContext, Quality, SectionError};
pub use room::{Free, bytes_in, free_bytes, size};
pub use signing::{MAX_KEY_BYTES, PrivateKey, PublicKey, check_signature, check_signed_files, holds_private_key};
pub use source::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_FILES, OTHER_LICENCE_FILES, PROCESSOR_FILES, TensorSource};
pub use splitting::{QWEN2_WORDS, QWEN35_WORDS, Splitting};
pub use tensors::{Role, TensorSpec};
