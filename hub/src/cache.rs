//! One repository's part of the cache, in the layout of Python's `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH                 the bytes; HASH.incomplete while they arrive
//! models--OWNER--NAME/snapshots/COMMIT/PATH      a relative link to the blob
//! models--OWNER--NAME/refs/REVISION              the commit
//! models--OWNER--NAME/.no_exist/COMMIT/PATH      empty: the commit has no such file
//! .locks/models--OWNER--NAME/HASH.lock           held while the blob is written
//! ```
//!
//! A dataset's folder begins with `datasets`, and also has `.qconv-listings/COMMIT`, which Python ignores.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use qconv_error::{Result, error};
use qconv_format::lock::{open_for_update, try_lock};

use crate::file::is_commit;
use crate::{Hash, HubFile, RepoId};

#[derive(Clone)]
pub(crate) struct RepoCache {
    pub folder: PathBuf,
    pub locks: PathBuf,
}

impl RepoCache {
    pub(crate) fn new(root: &Path, repo: &RepoId) -> Self {
        let name = format!("{}--{}--{}", repo.kind(), repo.owner(), repo.name());
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(crate) fn blob(&self, file: &HubFile) -> PathBuf {
        self.folder.join("blobs").join(&file.hash.0)
    }

    pub(crate) fn partial_blob(&self, file: &HubFile) -> PathBuf {
        self.blob(file).with_extension("incomplete")
    }

    /// The commit that `revision` named when it was last pulled.
    pub(crate) fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().to_owned())
    }

    pub(crate) fn set_commit_of(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.replace(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))
    }

    pub(crate) fn listing(&self, commit: &str) -> PathBuf {
        self.folder.join(".qconv-listings").join(commit)
    }

    pub(crate) fn keep_listing(&self, commit: &str, listing: &[u8]) -> Result<()> {
        self.replace(&self.listing(commit), |path| fs::write(path, listing))
    }

    /// Lets Python, when offline, tell a file that the repository lacks from one that was never fetched.
    pub(crate) fn mark_absent(&self, commit: &str, name: &str) {
        let marker = self.absence_marker(commit, name);
        // No pull needs the marker, and the cache may be read-only.
        let _ = create_parent(&marker).and_then(|()| File::create(&marker));
    }

    pub(crate) fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Whether the cache has other bytes for a file of a commit, or knows the commit to lack it.
    pub(crate) fn contradicts(&self, commit: &str, file: &HubFile) -> bool {
        let entry = self.snapshot(commit).join(&file.name);
        match self.linked_hash(commit, &file.name) {
            Some(hash) => hash != file.hash,
            None if entry.exists() => file.matches(&entry, &|_| ()).is_ok_and(|matches| !matches),
            None => self.absence_marker(commit, &file.name).exists(),
        }
    }

    /// The hash that a snapshot has for a file, which is the name of the blob that it links to.
    pub(crate) fn linked_hash(&self, commit: &str, name: &str) -> Option<Hash> {
        Hash::parse(fs::read_link(self.snapshot(commit).join(name)).ok()?.file_name()?.to_str()?)
    }

    /// Gives a checked blob its name in the snapshot.
    pub(crate) fn link(&self, commit: &str, file: &HubFile) -> Result<()> {
        let entry = self.snapshot(commit).join(&file.name);
        let up: PathBuf = std::iter::repeat_n("..", file.name.matches('/').count() + 2).collect();
        let target = up.join("blobs").join(&file.hash.0);
        if fs::read_link(&entry).is_ok_and(|current| current == target) {
            return Ok(());
        }
        // Without symbolic links the snapshot holds the bytes themselves, as it does for Python.
        self.replace(&entry, |path| symlink(&target, path).or_else(|_| fs::rename(self.blob(file), path)))
    }

    /// Makes `path` appear by rename, so that no reader sees it half made.
    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        // Random, as containers that share a cache also share process ids.
        let unique = RandomState::new().hash_one(path);
        // Python takes everything under `refs` and `snapshots` for a revision or a file, so stage outside them.
        let staged = self.folder.join(format!(".qconv-{unique:016x}"));
        create_parent(path).and_then(|()| create(&staged)).and_then(|()| fs::rename(&staged, path)).map_err(|error| {
            let _ = fs::remove_file(&staged);
            disk_error("write", path, &error)
        })
    }

    /// The right to write a blob, until the result is dropped or the process ends. `None` while another has it.
    pub(crate) fn try_lock(&self, file: &HubFile) -> Result<Option<File>> {
        let path = self.locks.join(format!("{}.lock", file.hash));
        // Another user's lock file may be read-only to us, and can be locked all the same.
        let lock = open_for_update(&path)
            .or_else(|error| File::open(&path).map_err(|_| error))
            .map_err(|error| disk_error("create", &path, &error))?;
        try_lock(lock, &path).map_err(|error| disk_error("lock", &path, &error))
    }

    /// How much more disk a file will take. A damaged copy counts as present, as it is deleted first.
    pub(crate) fn missing_bytes(&self, commit: &str, file: &HubFile) -> u64 {
        let copies = [self.blob(file), self.partial_blob(file), self.snapshot(commit).join(&file.name)];
        let present = copies.iter().filter_map(|path| Some(fs::metadata(path).ok()?.len())).max();
        file.size.saturating_sub(present.unwrap_or(0))
    }
}

pub(crate) fn disk_error(action: &str, path: &Path, error: &io::Error) -> anyhow::Error {
    let hint = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space and pull again to resume",
        _ => "check that path and its permissions",
    };
    error!("cannot {action} `{}`: {error}", path.display(), hint = "{hint}, or set HF_HUB_CACHE to another folder")
        .into()
}

pub(crate) fn remove_file(path: &Path) -> Result<()> {
    fs::remove_file(path).map_err(|error| disk_error("remove", path, &error))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
