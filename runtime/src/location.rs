//! What a SOURCE or MODEL argument points at.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use qconv_convert::ggufs_in;
use qconv_error::{Error, Kind, Result, bail, error, invalid};
use qconv_format::{Artifact, gguf_parts, is_gguf_name, is_spelled_as_a_path, ladder_labels};
use qconv_hub::{HubConfig, Snapshot};
use serde::{Deserialize, Serialize};

use crate::store;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    /// An absolute path.
    Folder(PathBuf),
    /// A GGUF file, or any part of one, by an absolute path.
    File(PathBuf),
    /// `owner/name[@revision][:QUANT]`, and the commit that this meant when it was last opened.
    Repository { name: String, commit: Option<String> },
}

/// Reads a leading `~` as a shell would, for a path that no shell has seen.
pub fn expand_home(path: impl AsRef<Path>) -> PathBuf {
    match (path.as_ref().strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.as_ref().into(),
    }
}

/// Whether `text` is spelled as no repository is.
pub fn is_only_a_path(text: &str) -> bool {
    is_spelled_as_a_path(text) || expand_home(text).is_absolute() || text.starts_with('.') || !text.contains('/')
}

/// `owner/name[@revision][:QUANT]`, from that or from the URL of a model's page or of a GGUF file.
pub fn parse_repository(text: &str) -> Result<String, Error> {
    let repo = HubConfig::from_env()?.parse_repo(text).map_err(|error| Error::from(error).with_kind(Kind::Invalid))?;
    Ok(repo.to_string())
}

impl Location {
    /// A path that exists wins over a repository, or a model in the home, of the same name.
    pub fn parse(text: &str) -> Result<Self> {
        let path = expand_home(text);
        if path.exists() {
            return Self::on_disk(&path);
        }
        if let Some(size) = store::size_named(text) {
            return Self::folder(&size);
        }
        // A repository's file follows a colon.
        if is_gguf_name(text) && (is_only_a_path(text) || !text.contains(':')) {
            let hint = "check the path; for a file on the hub, write `owner/name:QUANT`";
            bail!(invalid!("there is no file `{text}`", hint = hint));
        }
        if is_only_a_path(text) {
            return Self::folder(&store::model_named(text)?);
        }
        let no_folder = |error: Error| match error.kind {
            Kind::Invalid => Error { message: format!("there is no such folder, and {}", error.message), ..error },
            _ => error,
        };
        Ok(Self::Repository { name: parse_repository(text).map_err(no_folder)?, commit: None })
    }

    /// A folder with no other weights stands for the one GGUF model in it.
    fn on_disk(path: &Path) -> Result<Self> {
        if is_gguf(path) {
            return Self::file(path);
        }
        match &ggufs_in(path)[..] {
            [_, ..] if Artifact::is_artifact(path) || safetensors_bytes(path).is_some() => Self::folder(path),
            [] => Self::folder(path),
            [only] if ladder_labels(path)?.len() < 2 => Self::file(only),
            _ if !ladder_labels(path)?.is_empty() => Self::folder(path),
            several => {
                let lines = String::from_iter(several.iter().map(|file| format!("\n  {}", file.display())));
                bail!(invalid!("`{}` holds several GGUF models:{lines}", path.display(), hint = "name one of them"))
            }
        }
    }

    /// A split model's other parts are found by name. So a link keeps its own, unless only its target's is a part's.
    fn file(path: &Path) -> Result<Self> {
        let is_part = |path: &Path| gguf_parts(&path.to_string_lossy()).len() > 1;
        let target = canonical(path)?;
        let path = if is_part(&target) && !is_part(path) { target } else { std::path::absolute(path)? };
        let folder = canonical(path.parent().unwrap_or(&path))?;
        Ok(Self::File(folder.join(path.file_name().unwrap_or_default())))
    }

    /// A repository at the commit that was fetched.
    pub(crate) fn at_commit_of(self, snapshot: Option<&Snapshot>) -> Self {
        let Self::Repository { name, .. } = self else { return self };
        Self::Repository { name, commit: snapshot.map(|snapshot| snapshot.commit.clone()) }
    }

    /// A whole path, or a repository's `owner/name[:QUANT]`.
    pub fn without_revision(&self) -> String {
        let Self::Repository { name, .. } = self else { return self.to_string() };
        let (repository, quant) = name.split_at(name.find(':').unwrap_or(name.len()));
        repository.split_once('@').map_or(repository, |(name, _)| name).to_owned() + quant
    }

    pub fn folder(path: &Path) -> Result<Self> {
        Ok(Self::Folder(canonical(path)?))
    }
}

fn canonical(path: &Path) -> Result<PathBuf, Error> {
    qconv_format::canonical(path)
        .map_err(|error| error!("cannot use `{}`: {error}", path.display(), hint = "check the path"))
}

/// Caches, such as Ollama's, name a file after its hash.
fn is_gguf(path: &Path) -> bool {
    let has_magic = || {
        let mut magic = [0; 4];
        fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF"
    };
    path.is_file() && (is_gguf_name(&path.to_string_lossy()) || has_magic())
}

/// `None` if the folder has no such file.
pub(crate) fn safetensors_bytes(folder: &Path) -> Option<u64> {
    let paths = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let shards = paths.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    shards.map(|path| path.metadata().map_or(0, |file| file.len())).reduce(u64::saturating_add)
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) | Self::File(path) => path.display().fmt(formatter),
            Self::Repository { name, .. } => name.fmt(formatter),
        }
    }
}
