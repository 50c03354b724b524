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
//! Without symbolic links a snapshot holds the bytes themselves, as it does for Python. So that they can be checked
//! offline, `.qconv-hashes/COMMIT/PATH` then has their hash.
//!
//! A dataset's folder begins with `datasets`, and also has `.qconv-listings/COMMIT`. Python ignores both additions.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use qconv_error::{Result, error};
use qconv_format::busy;
use qconv_format::lock::{open_for_update, try_lock};

use crate::file::is_commit;
use crate::{Hash, HubConfig, HubFile, RepoId};

const HASHES: &str = ".qconv-hashes";

#[derive(Clone)]
pub(crate) struct RepoCache {
    pub folder: PathBuf,
    pub locks: PathBuf,
    symlinks: bool,
}

impl RepoCache {
    pub(crate) fn new(config: &HubConfig, repo: &RepoId) -> Self {
        let root = &config.cache;
        let name = format!("{}--{}--{}", repo.kind(), repo.owner(), repo.name());
        Self { folder: root.join(&name), locks: root.join(".locks").join(name), symlinks: config.symlinks }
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
        match self.known_hash(commit, &file.name) {
            Some(hash) => hash != file.hash,
            None if entry.exists() => file.matches(&entry, &|_| ()).is_ok_and(|matches| !matches),
            None => self.absence_marker(commit, &file.name).exists(),
        }
    }

    /// The hash that a snapshot has for a file: the name of the blob that it links to, or else what was noted for it.
    pub(crate) fn known_hash(&self, commit: &str, name: &str) -> Option<Hash> {
        let entry = self.snapshot(commit).join(name);
        match fs::read_link(&entry) {
            Ok(blob) => Hash::parse(blob.file_name()?.to_str()?),
            Err(_) => self.noted_hash(commit, name).filter(|_| entry.is_file()),
        }
    }

    pub(crate) fn noted_hash(&self, commit: &str, name: &str) -> Option<Hash> {
        Hash::parse(&fs::read_to_string(self.folder.join(HASHES).join(commit).join(name)).ok()?)
    }

    /// For a file that the snapshot holds itself.
    pub(crate) fn note_hash(&self, commit: &str, file: &HubFile) -> Result<()> {
        if self.noted_hash(commit, &file.name).as_ref() == Some(&file.hash) {
            return Ok(());
        }
        self.replace(&self.folder.join(HASHES).join(commit).join(&file.name), |path| fs::write(path, &file.hash.0))
    }

    /// Where the cache should have these bytes: as a blob, or in snapshots without links. They are not checked.
    pub(crate) fn copies(&self, file: &HubFile) -> Vec<PathBuf> {
        let noted = fs::read_dir(self.folder.join(HASHES)).into_iter().flatten();
        let commits = noted.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let commits = commits.filter(|commit| self.noted_hash(commit, &file.name).as_ref() == Some(&file.hash));
        let entries = commits.map(|commit| self.snapshot(&commit).join(&file.name)).filter(|path| !path.is_symlink());
        [self.blob(file)].into_iter().chain(entries).filter(|path| path.exists()).collect()
    }

    /// Gives one of a file's [`copies`](Self::copies) its name in the snapshot. Others may be using that, so it stays.
    pub(crate) fn link(&self, commit: &str, file: &HubFile, copy: &Path) -> Result<()> {
        let entry = self.snapshot(commit).join(&file.name);
        let up: PathBuf = std::iter::repeat_n("..", file.name.matches('/').count() + 2).collect();
        let target = up.join("blobs").join(&file.hash.0);
        let is_blob = copy == self.blob(file);
        if copy == entry || is_blob && fs::read_link(&entry).is_ok_and(|current| current == target) {
            return Ok(());
        }
        if is_blob && self.can_link() {
            return self.replace(&entry, |path| symlink(&target, path));
        }
        self.note_hash(commit, file)?;
        // A blob may itself be a relative link, into Python's shared store.
        self.replace(&entry, |path| fs::hard_link(qconv_format::canonical(copy)?, path))
    }

    /// [`link`](Self::link) for a disk without hard links, such as exFAT. It needs the file's [lock](Self::try_lock).
    pub(crate) fn duplicate(&self, commit: &str, file: &HubFile, copy: &Path) -> Result<()> {
        // Were this interrupted, the next pull would take the rest for a download's beginning.
        let partial = self.partial_blob(file);
        let copied = create_parent(&partial).and_then(|()| fs::copy(copy, &partial));
        copied.map_err(|error| disk_error("write", &partial, &error))?;
        self.keep_download(commit, file)
    }

    /// Gives a download that has passed its hash its name in the snapshot.
    pub(crate) fn keep_download(&self, commit: &str, file: &HubFile) -> Result<()> {
        let keep_as = |path: &Path| {
            let moved = create_parent(path).and_then(|()| busy::rename(self.partial_blob(file), path));
            moved.map_err(|error| disk_error("write", path, &error))
        };
        if self.can_link() {
            return keep_as(&self.blob(file)).and_then(|()| self.link(commit, file, &self.blob(file)));
        }
        self.note_hash(commit, file)?;
        keep_as(&self.snapshot(commit).join(&file.name))
    }

    /// Windows allows symbolic links only in Developer Mode or to administrators, and exFAT has none.
    fn can_link(&self) -> bool {
        let trial = self.staging_path();
        // Wine reports success and makes nothing.
        let is_made = self.symlinks && symlink("blobs", &trial).is_ok() && trial.is_symlink();
        let _ = fs::remove_file(&trial);
        is_made
    }

    /// Python takes everything under `refs` and `snapshots` for a revision or a file, so this lies outside them.
    fn staging_path(&self) -> PathBuf {
        // Random, as containers that share a cache also share process ids.
        self.folder.join(format!(".qconv-{:016x}", RandomState::new().hash_one(&self.folder)))
    }

    /// Makes `path` appear by rename, so that no reader sees it half made.
    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let staged = self.staging_path();
        let outcome = create_parent(path).and_then(|()| create(&staged)).and_then(|()| busy::rename(&staged, path));
        // It also stays if both names were hard links to one file.
        let _ = fs::remove_file(&staged);
        outcome.map_err(|error| disk_error("write", path, &error))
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
        let own = [self.partial_blob(file), self.snapshot(commit).join(&file.name)];
        let present =
            self.copies(file).into_iter().chain(own).filter_map(|path| Some(fs::metadata(path).ok()?.len())).max();
        file.size.saturating_sub(present.unwrap_or(0))
    }
}

pub(crate) fn disk_error(action: &str, path: &Path, error: &io::Error) -> anyhow::Error {
    let hint = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space and pull again to resume",
        _ => busy::hint(error, "check that path and its permissions"),
    };
    error!("cannot {action} `{}`: {error}", path.display(), hint = "{hint}, or set HF_HUB_CACHE to another folder")
        .into()
}

pub(crate) fn remove_file(path: &Path) -> Result<()> {
    busy::remove_file(path).map_err(|error| disk_error("remove", path, &error))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
