//! Where a text comes from.

use std::path::PathBuf;
use std::sync::Arc;

use qconv_error::{Result, bail, ensure, invalid};

use super::files::{Amount, TextFile};

/// One value of `--calibration`, or that of `eval --text`.
#[derive(Clone, Debug, PartialEq)]
pub enum TextSource {
    /// The calibration text in the binary, or for an evaluation the held-out one.
    BuiltIn,
    File(PathBuf),
    /// Once it has been fetched, `name` has the commit and the part, and `files` are the part's first.
    Dataset {
        name: String,
        files: Vec<PathBuf>,
    },
    /// Written by the source model, with the help of [`Draft`](crate::Draft).
    Generated(Generated),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generated {
    /// How many tokens it supplies.
    pub amount: usize,
    /// A job without them can be estimated, or found to be finished, but not run.
    pub tokens: Option<Arc<[u32]>>,
}

impl From<PathBuf> for TextSource {
    fn from(path: PathBuf) -> Self {
        Self::File(path)
    }
}

impl TextSource {
    pub const BUILT_IN: &str = "built-in";
    pub const GENERATED: &str = "generated";

    /// The files that it is read from.
    pub fn paths(&self) -> &[PathBuf] {
        match self {
            Self::File(path) => std::slice::from_ref(path),
            Self::Dataset { files, .. } => files,
            Self::BuiltIn | Self::Generated(_) => &[],
        }
    }

    /// As the command line has it, but a file without its folder.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::BuiltIn => Self::BUILT_IN.into(),
            Self::File(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            Self::Dataset { name, .. } => name.clone(),
            Self::Generated(_) => Self::GENERATED.into(),
        }
    }

    /// A file, or enough of a dataset's files.
    pub(super) fn read(&self, amount: Amount) -> Result<TextFile> {
        match self {
            Self::File(path) => TextFile::read(path, amount),
            Self::Dataset { name, files } => TextFile::read_parts(name, files, amount),
            _ => bail!(invalid!("`{}` text is only for calibration", self.name(), hint = "give a file or a dataset")),
        }
    }
}

/// Text is never repeated.
pub(super) fn check_distinct(sources: &[TextSource]) -> Result<()> {
    for (index, source) in sources.iter().enumerate().filter(|(_, source)| !matches!(source, TextSource::File(_))) {
        let twice = invalid!("--calibration names `{}` twice", source.name(), hint = "name it once");
        ensure!(!sources[..index].contains(source), twice);
    }
    Ok(())
}
