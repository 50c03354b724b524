//! The artifact: a folder with a manifest, safetensors shards, the model's small files and their checksums.

mod changes;
mod checks;
mod checksums;
mod copy;
mod export_folder;
mod ownership;
mod reader;
mod release;
mod shard;
mod staging;
mod verify;
mod writer;

pub use changes::{Changes, Destination, Vacant};
pub(crate) use checks::read_small;
pub(crate) use checksums::{Checksums, is_hash};
pub use checksums::{hash_bytes, hash_reader};
pub use copy::{folder_changes, publish_folder};
pub use export_folder::{EXPORT_FILE, ExportFolder, Sink};
pub use ownership::{remove_artifact, replaced_files};
pub use reader::Artifact;
pub use release::{ReleaseFile, is_export, listed_names, release_files};
pub use staging::{check_destination, discard_partial_folder};
pub use verify::{Scope, Verification, verify_artifact};
pub use writer::{ArtifactWriter, Description, TensorNote, write_artifact};

pub const MANIFEST_FILE: &str = "qconv.json";
pub const CHECKSUMS_FILE: &str = "SHA256SUMS";
pub const SIGNATURE_FILE: &str = "model.sig";

/// Ends every report of damage.
pub const RESTORE_HINT: &str = "hint: copy or download the artifact again, or repeat the command that made it";

/// Told the bytes done so far and the bytes in all, possibly from several threads.
pub type ByteProgress<'a> = &'a (dyn Fn(u64, u64) + Sync);
