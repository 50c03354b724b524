//! One commit of a repository in the cache.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use qconv_format::{ADAPTER_CONFIG, FileStart, GgufFiles, MANIFEST_FILE, ladder_labels};

use crate::cache::RepoCache;
use crate::repo::label_named;
use crate::select::{INDEX, INDEX_FILES, SINGLE_WEIGHTS};
use crate::{HubConfig, HubFile, RepoId};

/// A checkpoint, a GGUF model or an artifact in the cache, every file of which has just passed its hash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Of a ladder, the folder of the size that was pulled.
    pub folder: PathBuf,
    pub repo: RepoId,
    pub commit: String,
    /// Sorted by name.
    pub files: Vec<HubFile>,
    /// With [`Weights::Unfetched`](crate::Weights::Unfetched), the bytes of weights that the cache still lacks.
    pub missing_bytes: u64,
    /// For a GGUF model, the paths of its files.
    pub gguf: Option<GgufFiles<PathBuf>>,
    /// The headers of those that the cache still lacks.
    pub unfetched: BTreeMap<PathBuf, FileStart>,
}

impl Snapshot {
    pub fn is_artifact(&self) -> bool {
        self.files.iter().any(|file| file.name == MANIFEST_FILE)
    }

    pub fn is_adapter(&self) -> bool {
        self.files.iter().any(|file| file.name == ADAPTER_CONFIG)
    }

    /// By name, of the files that were checked by SHA-256.
    pub fn sha256_hashes(&self) -> BTreeMap<String, String> {
        let files = self.files.iter().filter(|file| file.hash.is_sha256());
        files.map(|file| (file.name.clone(), file.hash.to_string())).collect()
    }
}

/// The commit and folder of an artifact that a pull has brought into the cache, whatever state it is in now.
pub fn cached_artifact(config: &HubConfig, repo: &RepoId) -> Option<(String, PathBuf)> {
    let cache = RepoCache::new(config, repo);
    let commit = cache.commit_of(repo.revision())?;
    let mut folder = cache.snapshot(&commit);
    if let Some(wanted) = repo.quant() {
        let labels = ladder_labels(&folder).ok()?;
        folder.push(label_named(wanted, labels.iter().map(String::as_str))?);
    }
    let names: Vec<_> = fs::read_dir(&folder).ok()?.flatten().map(|entry| entry.file_name()).collect();
    let is_artifact = names.iter().any(|name| name == MANIFEST_FILE);
    (is_artifact && names.iter().any(|name| INDEX_FILES.iter().all(|index| name != index))).then_some((commit, folder))
}

/// Whether the cache shows, without asking the hub, that this revision is a checkpoint.
pub fn has_cached_checkpoint(config: &HubConfig, repo: &RepoId) -> bool {
    let cache = RepoCache::new(config, repo);
    let has_weights =
        |commit: String| [INDEX, SINGLE_WEIGHTS].iter().any(|name| cache.snapshot(&commit).join(name).exists());
    cache.commit_of(repo.revision()).is_some_and(has_weights)
}

/// Whether `folder` is a snapshot in a Hugging Face cache, or a size's folder in one.
pub fn is_snapshot(folder: &Path) -> bool {
    let holds_snapshots = |above: &Path| above.ends_with("snapshots") && above.with_file_name("blobs").is_dir();
    folder.ancestors().skip(1).take(2).any(holds_snapshots)
}
