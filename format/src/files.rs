//! The names in an output's folder, and reading what is found under them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use qconv_error::error;

pub const MANIFEST_FILE: &str = "qconv.json";
pub const CHECKSUMS_FILE: &str = "SHA256SUMS";
pub const SIGNATURE_FILE: &str = "model.sig";
/// Says what an export is, and marks its folder as one that qconv may replace.
pub const EXPORT_FILE: &str = "qconv-export.json";

const MAX_SMALL_FILE_BYTES: u64 = 256 << 20;

/// Whether a file is an export that is published beside an artifact, and which qconv itself never needs.
pub fn is_export(name: &str) -> bool {
    name.ends_with(".gguf")
}

/// Reads a file that has to fit in memory.
pub(crate) fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > MAX_SMALL_FILE_BYTES {
        return Err(io::Error::other("it is not an ordinary file of at most 256 MiB"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SMALL_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Opening a pipe or a device in a file's place could wait for ever.
pub(crate) fn file_length(path: &Path) -> io::Result<u64> {
    let metadata = fs::metadata(path)?;
    metadata.is_file().then_some(metadata.len()).ok_or_else(|| io::Error::other("it is not an ordinary file"))
}

pub fn cannot_read(path: &Path, hint: &str) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| error!("cannot read `{}`: {error}", path.display(), hint = crate::busy::hint(&error, hint)).into()
}
