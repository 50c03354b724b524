//! The store in which Python's `huggingface_hub` keeps large files once for all repositories:
//!
//! ```text
//! blobs/.huggingface-shared-blobs    the layout's version
//! blobs/XX/XET_HASH                  the bytes, which KIND--OWNER--NAME/blobs/HASH links to
//! blobs/XX/XET_HASH.refs             the links that Python made
//! blobs/XX/XET_HASH.lock             held while a link is made or the bytes are deleted
//! ```
//!
//! The links themselves say who uses a blob, since `.refs` misses those of a repository that was copied or renamed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use qconv_error::{Result, ensure, error};
use qconv_format::canonical;
use qconv_format::lock::{open_for_update, try_lock};

use crate::Hash;
use crate::cache::{disk_error, remove_file};

#[derive(Clone)]
pub(crate) struct Store {
    cache: PathBuf,
    /// With links resolved.
    folder: PathBuf,
}

impl Store {
    /// `None` if the cache has no store of the layout above.
    pub(crate) fn open(cache: &Path) -> Option<Self> {
        // A store that is itself a link may serve other caches, whose repositories cannot be seen from here.
        let folder = canonical(cache).ok()?.join("blobs");
        let version = fs::read_to_string(folder.join(".huggingface-shared-blobs")).ok()?;
        (version.trim() == "1" && !folder.is_symlink()).then(|| Self { cache: cache.to_owned(), folder })
    }

    /// The blob of the store that `link` leads to.
    pub(crate) fn blob_of(&self, link: &Path) -> Option<PathBuf> {
        let blob = canonical(link).ok()?;
        let name = blob.file_name()?.to_str().filter(|name| Hash::parse(name).is_some_and(|it| it.is_sha256()))?;
        (blob == self.folder.join(&name[..2]).join(name) && blob.is_file()).then_some(blob)
    }

    /// The blobs that any repository or copy of one uses, apart from those in the folders `except`.
    pub(crate) fn blobs_in_use(&self, except: &[&Path]) -> io::Result<BTreeSet<PathBuf>> {
        let mut blobs = BTreeSet::new();
        for repo in fs::read_dir(&self.cache)? {
            let repo = repo?;
            if repo.file_name() == "blobs" || except.contains(&&*repo.path()) {
                continue;
            }
            let links = match fs::read_dir(repo.path().join("blobs")) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => continue,
                // Such as a volume's `lost+found`.
                Err(_) if !repo.file_name().to_string_lossy().contains("--") => continue,
                links => links?,
            };
            for link in links {
                blobs.extend(self.blob_of(&link?.path()));
            }
        }
        Ok(blobs)
    }

    /// Removes a link into the store, and its blob if that was the last link. Gives the bytes freed.
    ///
    /// Any other path is left alone. So is the blob, while some repository cannot be read and might be using it.
    pub(crate) fn release(&self, link: &Path) -> Result<u64> {
        let Some(blob) = self.blob_of(link) else { return Ok(0) };
        let path = blob.with_extension("lock");
        let lock = open_for_update(&path).and_then(|file| try_lock(file, &path));
        let lock = lock.map_err(|error| disk_error("lock", &path, &error))?;
        let held = || error!("another program holds `{}`", path.display());
        ensure!(lock.is_some(), held().with_hint("wait for its download to finish, and try again"));
        remove_file(link)?;
        if !self.blobs_in_use(&[]).is_ok_and(|used| !used.contains(&blob)) {
            return Ok(0);
        }
        let bytes = blob.metadata().map_or(0, |metadata| metadata.len());
        remove_file(&blob)?;
        // Python checks each line against the links, so a list that stays does no harm.
        let _ = fs::remove_file(blob.with_extension("refs"));
        Ok(bytes)
    }
}
