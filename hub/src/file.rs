//! A repository's files and their hashes.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// The hub's hash of a file. It displays as lowercase hex, which is also the file's name among the cache's blobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// Of the contents, for a file in LFS.
    Sha256([u8; 32]),
    /// Of `blob SIZE\0` and the contents, for a file in git.
    GitSha1([u8; 20]),
}

impl Hash {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text).ok()?;
        match bytes.len() {
            20 => bytes.try_into().ok().map(Self::GitSha1),
            _ => bytes.try_into().ok().map(Self::Sha256),
        }
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match self {
            Self::Sha256(bytes) => hex::encode(bytes),
            Self::GitSha1(bytes) => hex::encode(bytes),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubFile {
    /// The path within the repository.
    pub name: String,
    pub size: u64,
    pub hash: Hash,
}

impl HubFile {
    pub(crate) fn hasher(&self) -> Hasher {
        match self.hash {
            Hash::Sha256(_) => Hasher::Sha256(Sha256::new()),
            Hash::GitSha1(_) => Hasher::GitSha1(Sha1::new_with_prefix(format!("blob {}\0", self.size))),
        }
    }

    pub(crate) fn matches_bytes(&self, bytes: &[u8]) -> bool {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        hasher.hash() == self.hash
    }

    /// Whether the file at `path` has this size and hash. `on_progress` gets the bytes read so far.
    pub(crate) fn matches(&self, path: &Path, on_progress: &dyn Fn(u64)) -> io::Result<bool> {
        let mut file = File::open(path)?;
        if file.metadata()?.len() != self.size {
            return Ok(false);
        }
        let mut hasher = self.hasher();
        hasher.read_all(&mut file, on_progress)?;
        Ok(hasher.hash() == self.hash)
    }
}

#[derive(Clone)]
pub(crate) enum Hasher {
    Sha256(Sha256),
    GitSha1(Sha1),
}

impl Hasher {
    pub(crate) fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(state) => state.update(bytes),
            Self::GitSha1(state) => state.update(bytes),
        }
    }

    /// Takes in the rest of `file`, and returns how many bytes that was.
    pub(crate) fn read_all(&mut self, file: &mut File, on_progress: &dyn Fn(u64)) -> io::Result<u64> {
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut total = 0;
        loop {
            match file.read(&mut buffer) {
                Ok(0) => return Ok(total),
                Ok(count) => {
                    self.update(&buffer[..count]);
                    total += count as u64;
                    on_progress(total);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(crate) fn hash(&self) -> Hash {
        match self.clone() {
            Self::Sha256(state) => Hash::Sha256(state.finalize().into()),
            Self::GitSha1(state) => Hash::GitSha1(state.finalize().into()),
        }
    }
}

/// Whether `path` stays inside any folder that it is joined to, on any system.
pub(crate) fn is_contained(path: &str) -> bool {
    !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

pub(crate) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
