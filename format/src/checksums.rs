//! SHA-256 of bytes and files, and the `SHA256SUMS` list.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use qconv_error::Result;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::files::{CHECKSUMS_FILE, file_length, read_small};
use crate::{InputFile, is_file_name};

pub fn hash_bytes(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Hashes all that `reader` gives, telling `advance` each piece's length.
pub fn hash_reader(mut reader: impl Read, advance: impl Fn(u64)) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(hex::encode(hasher.finalize())),
            Ok(length) => {
                hasher.update(&buffer[..length]);
                advance(length as u64);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// The SHA-256 of each file by its name in `folder`, read only where `known` lacks it. A file from elsewhere goes by
/// its own name.
pub fn hash_inputs(
    files: &[Arc<InputFile>],
    folder: &Path,
    known: &Checksums,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Checksums> {
    let total = files.iter().map(|file| file.size() as u64).sum();
    let done = AtomicU64::new(0);
    let advance = |bytes| progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
    let entry = |file: &Arc<InputFile>| {
        let inside = file.path().strip_prefix(folder).ok().filter(|rest| !rest.starts_with(".."));
        let parts = inside.or(file.path().file_name().map(Path::new)).into_iter().flatten();
        let name = Vec::from_iter(parts.map(|part| part.to_string_lossy())).join("/");
        let hash = inside.and(known.get(&name)).cloned().map_or_else(|| file.sha256(advance), Ok)?;
        Ok((name, hash))
    };
    files.par_iter().map(entry).collect()
}

/// Whether `path` is an ordinary file with this SHA-256.
pub fn has_hash(path: &Path, hash: &str) -> bool {
    hash_file(path, |_| {}).is_ok_and(|found| found == hash)
}

pub(crate) fn hash_file(path: &Path, advance: impl Fn(u64)) -> io::Result<String> {
    file_length(path)?;
    hash_reader(File::open(path)?, advance)
}

pub fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `name` stays inside a folder on every system, and needs no escaping in `SHA256SUMS`.
pub fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && is_file_name(name)
}

/// Hashes by file name.
pub type Checksums = BTreeMap<String, String>;

pub fn format(checksums: &Checksums) -> String {
    checksums.iter().map(|(name, hash)| format!("{hash}  {name}\n")).collect()
}

/// `None` unless every line is a hash and a plain name, each name once.
pub fn parse(list: &[u8]) -> Option<Checksums> {
    let mut checksums = Checksums::new();
    for line in String::from_utf8_lossy(list).lines() {
        let (hash, name) = line.split_once("  ").filter(|(hash, name)| is_hash(hash) && is_plain_name(name))?;
        if checksums.insert(name.to_owned(), hash.to_owned()).is_some() {
            return None;
        }
    }
    Some(checksums)
}

/// The names in a checksum list; none if it is damaged.
pub fn listed_names(list: &[u8]) -> Vec<String> {
    parse(list).unwrap_or_default().into_keys().collect()
}

/// The checksum list in `folder`; empty if it is missing or damaged.
pub(crate) fn checksums_in(folder: &Path) -> Checksums {
    parse(&read_small(&folder.join(CHECKSUMS_FILE)).unwrap_or_default()).unwrap_or_default()
}
