//! The artifact: a folder with a manifest, safetensors shards, the model's small files and their checksums.

mod checks;
mod checksums;
mod reader;
mod shard;
mod staging;
mod verify;
mod writer;

pub use checksums::hash_reader;
pub use reader::Artifact;
pub use staging::check_destination;
pub use verify::verify_artifact;
pub use writer::{ArtifactWriter, Description, TensorNote, write_artifact};

pub const MANIFEST_FILE: &str = "qconv.json";
const CHECKSUMS_FILE: &str = "SHA256SUMS";
const SIGNATURE_FILE: &str = "model.sig";

const RESTORE_HINT: &str = "hint: copy or download the artifact again, or repeat the command that made it";

/// Told the bytes done so far and the bytes in all, possibly from several threads.
pub type ByteProgress<'a> = &'a (dyn Fn(u64, u64) + Sync);
