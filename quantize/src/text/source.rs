//! Where a text comes from.

use std::path::PathBuf;

/// One value of `--calibration`, or that of `eval --text`.
#[derive(Clone, Debug, PartialEq)]
pub enum TextSource {
    /// The calibration text in the binary, or for an evaluation the held-out one.
    BuiltIn,
    File(PathBuf),
}

impl From<PathBuf> for TextSource {
    fn from(path: PathBuf) -> Self {
        Self::File(path)
    }
}
