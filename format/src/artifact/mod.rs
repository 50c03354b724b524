//! The artifact: a folder with a manifest, safetensors shards, the model's small files and their checksums.

use qconv_error::{Error, Kind};

mod card;
mod changes;
mod checks;
mod copy;
mod copy_ladder;
mod export_folder;
mod layout;
mod ownership;
mod reader;
mod release;
mod shard;
mod staging;
mod verify;
mod writer;

pub use card::{CARD_FILE, with_own_hash};
pub use changes::{Changes, Destination};
pub use export_folder::{ExportFolder, Sink};
pub use layout::Layout;
pub use ownership::{remove_artifact, remove_empty_ladder, replaced_files};
pub use reader::Artifact;
pub use release::{ReleaseFile, refuse_private_keys, release_files, seal};
pub use shard::safetensors_header;
pub use staging::{check_destination, discard_partial_folder};
pub use verify::{Scope, Verification, verify_artifact};
pub use writer::{ArtifactWriter, Description, TensorNote, write_artifact};

/// Marks what is wrong with an artifact's files.
fn damaged(findings: Error) -> Error {
    findings
        .with_kind(Kind::Damaged)
        .with_hint("copy or download the artifact again, or repeat the command that made it")
}

/// Gives a report of damage the hint that the caller knows to be better. Any other error stays as it is.
pub fn advise_on_damage(error: anyhow::Error, hint: &str) -> anyhow::Error {
    let error = Error::from(error);
    if error.kind == Kind::Damaged { error.with_hint(hint) } else { error }.into()
}

/// Told the bytes done so far and the bytes in all, possibly from several threads.
pub type ByteProgress<'a> = &'a (dyn Fn(u64, u64) + Sync);
