//! A repository's files and their hashes.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use qconv_format::is_file_name;
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// The hub's hash of a file, in lowercase hex, which is also the file's name among the cache's blobs. For a file in LFS
/// it is the SHA-256 of the contents, and for one in git the SHA-1 of `blob SIZE\0` and the contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hash(pub(crate) String);

impl Hash {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        hex::decode(text).ok().filter(|bytes| matches!(bytes.len(), 20 | 32)).map(|bytes| Self(hex::encode(bytes)))
    }

    pub(crate) fn is_sha256(&self) -> bool {
        self.0.len() == 64
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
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
        match self.hash.is_sha256() {
            true => Hasher(Box::new(Sha256::new())),
            false => Hasher(Box::new(Sha1::new_with_prefix(format!("blob {}\0", self.size)))),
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

pub(crate) struct Hasher(Box<dyn sha2::digest::DynDigest>);

impl Hasher {
    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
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
        Hash(hex::encode(self.0.box_clone().finalize()))
    }
}

/// Whether `path` stays inside any folder that it is joined to, on any system, and names a file on this one.
pub(crate) fn is_contained(path: &str) -> bool {
    !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !matches!(part, "" | "." | "..") && is_file_name(part))
}

pub(crate) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
