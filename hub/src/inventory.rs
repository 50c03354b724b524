//! What the cache holds, and freeing it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use qconv_format::lock::is_locked;

use crate::cache::{RepoCache, disk_error};
use crate::{HubConfig, RepoId};

/// One repository's part of the cache, with all its revisions.
#[derive(Clone)]
pub struct CachedRepo {
    pub repo: RepoId,
    cache: RepoCache,
}

fn entries(folder: impl AsRef<std::path::Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl CachedRepo {
    pub fn all(config: &HubConfig) -> Vec<Self> {
        let open = |path: PathBuf| {
            let repo = path.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1).parse().ok()?;
            let cache = RepoCache::new(&config.cache, &repo);
            (cache.folder() == path).then_some(Self { repo, cache })
        };
        entries(&config.cache).filter_map(open).collect()
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.folder().to_owned()
    }

    pub fn snapshots(&self) -> Vec<PathBuf> {
        entries(self.folder().join("snapshots")).collect()
    }

    /// The beginnings of files whose download was interrupted, or is under way.
    pub fn partial_files(&self) -> Vec<PathBuf> {
        entries(self.folder().join("blobs"))
            .filter(|path| path.extension().is_some_and(|end| end == "incomplete"))
            .collect()
    }

    /// Whether some process is downloading into it now.
    pub fn is_busy(&self) -> bool {
        entries(self.cache.locks()).any(|path| is_locked(&path))
    }

    pub fn remove(&self) -> Result<()> {
        self.ensure_idle()?;
        fs::remove_dir_all(self.folder()).map_err(|error| disk_error("remove", &self.folder(), &error))
    }

    pub fn remove_partial_files(&self) -> Result<()> {
        self.ensure_idle()?;
        let remove = |path: &PathBuf| fs::remove_file(path).map_err(|error| disk_error("remove", path, &error));
        self.partial_files().iter().try_for_each(remove)
    }

    fn ensure_idle(&self) -> Result<()> {
        ensure!(!self.is_busy(), "`{}` is being downloaded\nhint: wait for that to finish, or stop it", self.repo);
        Ok(())
    }
}
