//! The kinds of release, and how each goes into a folder.

use std::path::Path;

use qconv_error::Result;

use super::copy::{self, CopyProgress};
use super::staging::holds_output;
use super::{Changes, ReleaseFile, copy_ladder};
use crate::files::{EXPORT_FILE, MANIFEST_FILE};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    Artifact,
    /// An artifact in a folder for each of these labels.
    Ladder(Vec<String>),
    /// GGUF files, without the artifacts that they were exported from.
    Gguf,
}

impl Layout {
    /// Fails if no such release can go to `destination`, even by force. Call it before long preparations.
    pub fn check(&self, destination: &Path) -> Result<()> {
        match self {
            Self::Artifact => holds_output(destination, MANIFEST_FILE).map(drop),
            Self::Gguf => holds_output(destination, EXPORT_FILE).map(drop),
            Self::Ladder(labels) => copy_ladder::check(labels, destination),
        }
    }

    /// What [`publish`](Self::publish) would do. It takes `force` to [lose anything](Changes::refuse_losses).
    pub fn changes(&self, files: &[ReleaseFile], destination: &Path, force: bool) -> Result<Changes> {
        self.check(destination)?;
        match self {
            Self::Ladder(_) => copy_ladder::changes(files, destination, force),
            Self::Artifact | Self::Gguf => copy::changes(files, destination, force),
        }
    }

    /// No folder of a model gets its name before all its files are there.
    pub fn publish(
        &self,
        files: &[ReleaseFile],
        destination: &Path,
        force: bool,
        progress: CopyProgress,
    ) -> Result<Changes> {
        self.check(destination)?;
        match self {
            Self::Ladder(labels) => copy_ladder::publish(labels, files, destination, force, progress),
            Self::Artifact | Self::Gguf => copy::publish(files, destination, force, progress),
        }
    }
}
