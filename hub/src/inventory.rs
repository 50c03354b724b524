//! What the cache holds, and freeing it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use qconv_error::{Result, ensure};
use qconv_format::is_gguf_name;
use qconv_format::lock::is_locked;

use crate::cache::{RepoCache, disk_error, remove_file};
use crate::pull::files_in;
use crate::store::Store;
use crate::{HubConfig, RepoId};

/// One repository's part of the cache, with all its revisions.
#[derive(Clone)]
pub struct CachedRepo {
    pub repo: RepoId,
    cache: RepoCache,
    store: Option<Store>,
}

fn entries(folder: impl AsRef<std::path::Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl CachedRepo {
    pub fn all(config: &HubConfig) -> Vec<Self> {
        let store = Store::open(&config.cache);
        let open = |path: PathBuf| {
            let repo = path.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1).parse().ok()?;
            let cache = RepoCache::new(&config.cache, &repo);
            (cache.folder == path).then(|| Self { repo, cache, store: store.clone() })
        };
        entries(&config.cache).filter_map(open).collect()
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.folder.clone()
    }

    pub fn snapshots(&self) -> Vec<PathBuf> {
        entries(self.folder().join("snapshots")).collect()
    }

    /// The files of all snapshots that have a GGUF file's name.
    pub fn gguf_files(&self) -> Vec<PathBuf> {
        let of_snapshot = |folder: PathBuf| {
            files_in(&folder).into_keys().filter(|name| is_gguf_name(name)).map(move |name| folder.join(name))
        };
        self.snapshots().into_iter().flat_map(of_snapshot).collect()
    }

    /// The beginnings of files whose download was interrupted, or is under way.
    pub fn partial_files(&self) -> Vec<PathBuf> {
        let is_partial = |path: &PathBuf| path.extension().is_some_and(|end| end == "incomplete");
        entries(self.folder().join("blobs")).filter(is_partial).collect()
    }

    /// The files that it has outside its folder, in the store that repositories share, with their sizes.
    pub fn shared_blobs(&self) -> BTreeMap<PathBuf, u64> {
        let sized = |link: PathBuf| Some((self.store.as_ref()?.blob_of(&link)?, link.metadata().ok()?.len()));
        self.own_blobs().into_iter().filter_map(sized).collect()
    }

    /// What [`remove`](Self::remove) would free in the shared store, were the repositories `gone` removed first.
    pub fn shared_bytes_to_free(&self, gone: &[&Self]) -> u64 {
        let except: Vec<_> = gone.iter().chain([&self]).map(|repo| &*repo.cache.folder).collect();
        let Some(Ok(used)) = self.store.as_ref().map(|store| store.blobs_in_use(&except)) else { return 0 };
        self.shared_blobs().into_iter().filter(|(blob, _)| !used.contains(blob)).map(|(_, bytes)| bytes).sum()
    }

    /// None if they are reached through a link, as removing that leaves what it leads to.
    fn own_blobs(&self) -> Vec<PathBuf> {
        let blobs = self.folder().join("blobs");
        if self.cache.folder.is_symlink() || blobs.is_symlink() { Vec::new() } else { entries(blobs).collect() }
    }

    /// Whether some process is downloading into it now.
    pub fn is_busy(&self) -> bool {
        entries(&self.cache.locks).any(|path| is_locked(&path))
    }

    /// Gives the bytes that this freed in the shared store.
    pub fn remove(&self) -> Result<u64> {
        self.ensure_idle()?;
        // The store goes first: once the folder is gone, nothing leads to its blobs.
        let release = |store: &Store| self.own_blobs().iter().map(|link| store.release(link)).sum();
        let freed = self.store.as_ref().map_or(Ok(0), release)?;
        fs::remove_dir_all(self.folder()).map_err(|error| disk_error("remove", &self.folder(), &error))?;
        Ok(freed)
    }

    pub fn remove_partial_files(&self) -> Result<()> {
        self.ensure_idle()?;
        self.partial_files().iter().try_for_each(|path| remove_file(path))
    }

    fn ensure_idle(&self) -> Result<()> {
        ensure!(!self.is_busy(), "`{}` is being downloaded", self.repo, hint = "wait for that to finish, or stop it");
        Ok(())
    }
}
