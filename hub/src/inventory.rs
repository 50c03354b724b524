//! What the cache holds, and freeing it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use qconv_error::{Result, ensure};
use qconv_format::lock::is_locked;
use qconv_format::{busy, bytes_in, is_gguf_name, labels_among};

use crate::cache::{RepoCache, disk_error, remove_file};
use crate::pull::files_in;
use crate::select::INDEX_FILES;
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
            let cache = RepoCache::new(config, &repo);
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

    /// The labels of a ladder's sizes that any snapshot has.
    pub fn labels(&self) -> BTreeSet<String> {
        let names = Vec::from_iter(self.snapshots().iter().flat_map(|folder| files_in(folder).into_keys()));
        labels_among(names.iter().map(String::as_str)).into_iter().map(str::to_owned).collect()
    }

    /// The blobs that nothing uses but these sizes.
    fn blobs_only_of(&self, labels: &[&str]) -> Vec<PathBuf> {
        let mut is_theirs = BTreeMap::new();
        for snapshot in self.snapshots() {
            for name in files_in(&snapshot).into_keys() {
                let link = fs::read_link(snapshot.join(&name)).unwrap_or_default();
                let is_inside = name.split_once('/').is_some_and(|(folder, _)| labels.contains(&folder));
                *is_theirs.entry(link.file_name().map(ToOwned::to_owned)).or_insert(true) &= is_inside;
            }
        }
        let mut blobs = self.own_blobs();
        blobs.retain(|blob| is_theirs.get(&blob.file_name().map(ToOwned::to_owned)) == Some(&true));
        blobs
    }

    /// In the repository's own folder, the bytes that nothing uses but these sizes.
    pub fn bytes_only_of(&self, labels: &[&str]) -> u64 {
        // A cache without links has the bytes in its snapshots.
        let folders =
            self.snapshots().into_iter().flat_map(|folder| labels.iter().map(move |label| folder.join(label)));
        self.blobs_only_of(labels).into_iter().chain(folders).map(|path| bytes_in(&path)).sum()
    }

    /// Removes one size from every snapshot, and the repository with its last size. Gives the bytes that this freed in
    /// the shared store.
    pub fn remove_size(&self, label: &str) -> Result<u64> {
        self.ensure_idle()?;
        let mut freed = 0;
        // The blobs go first: once the links are gone, nothing says whose they were.
        for blob in self.blobs_only_of(&[label]) {
            freed += self.store.as_ref().map_or(Ok(0), |store| store.release(&blob))?;
            blob.symlink_metadata().map_or(Ok(()), |_| remove_file(&blob))?;
        }
        for folder in self.snapshots().iter().map(|snapshot| snapshot.join(label)).filter(|folder| folder.exists()) {
            busy::remove_dir_all(&folder).map_err(|error| disk_error("remove", &folder, &error))?;
        }
        // Listing a ladder fetches every size's manifest.
        let is_index = |name: String| INDEX_FILES.iter().any(|index| name.rsplit('/').next() == Some(index));
        let is_empty = self.snapshots().iter().all(|snapshot| files_in(snapshot).into_keys().all(is_index));
        Ok(freed + if is_empty && self.folder().exists() { self.remove()? } else { 0 })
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
        busy::remove_dir_all(self.folder()).map_err(|error| disk_error("remove", &self.folder(), &error))?;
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
