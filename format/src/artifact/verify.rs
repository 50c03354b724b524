//! Finds every damaged file of an artifact, and the tensors inside.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::checks::{read_manifest, read_small};
use super::checksums::{self, hash_bytes, hash_reader};
use super::{ByteProgress, CHECKSUMS_FILE, MANIFEST_FILE, RESTORE_HINT};
use crate::{FileEntry, Manifest, TensorEntry};

/// A missing shard takes hundreds of tensors with it, and their names would bury the other findings.
const MAX_LOST_TENSORS_NAMED: usize = 8;

/// Hashes every file of the artifact in `folder`. The error names all that is wrong, not only the first thing.
pub fn verify_artifact(folder: impl AsRef<Path>, progress: ByteProgress) -> Result<Manifest> {
    let folder = folder.as_ref();
    let (manifest, manifest_bytes) = read_manifest(folder)?;
    verify(folder, &manifest, &hash_bytes(&manifest_bytes), progress)?;
    Ok(manifest)
}

pub fn verify(folder: &Path, manifest: &Manifest, manifest_hash: &str, progress: ByteProgress) -> Result<()> {
    let files: Vec<_> = manifest.shards.iter().chain(&manifest.files).collect();
    let total = files.iter().map(|file| file.bytes).sum();
    let done = Mutex::new(0);
    let advance = |bytes| {
        if let Ok(mut done) = done.lock() {
            *done += bytes;
            progress(*done, total);
        }
    };
    let mut problems = checksum_list_problems(folder, &files, manifest_hash);
    let problem = |file| size_problem(folder, manifest, file).or_else(|| hash_problem(folder, manifest, file, advance));
    problems.par_extend(files.par_iter().with_max_len(1).filter_map(|file| problem(file)));
    report(folder, &problems)
}

/// The part of verification that reads no contents.
pub fn check_sizes(folder: &Path, manifest: &Manifest) -> Result<()> {
    let files = manifest.shards.iter().chain(&manifest.files);
    report(folder, &files.filter_map(|file| size_problem(folder, manifest, file)).collect::<Vec<_>>())
}

pub fn report(folder: &Path, problems: &[String]) -> Result<()> {
    if problems.is_empty() {
        return Ok(());
    }
    bail!("the artifact `{}` is damaged:\n  {}\n{RESTORE_HINT}", folder.display(), problems.join("\n  "))
}

fn unreadable(name: &str, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => format!("`{name}` is missing"),
        _ => format!("`{name}` cannot be read: {error}"),
    }
}

/// The list vouches for the manifest, must agree with it on the other files, and may add files of its own.
fn checksum_list_problems(folder: &Path, files: &[&FileEntry], manifest_hash: &str) -> Vec<String> {
    let text = match read_small(&folder.join(CHECKSUMS_FILE)) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => return vec![unreadable(CHECKSUMS_FILE, &error)],
    };
    let Some(mut listed) = checksums::parse(&text) else {
        return vec![format!("`{CHECKSUMS_FILE}` is not a list of hashes and file names")];
    };
    let mut problems = Vec::new();
    let expected = files.iter().map(|file| (&*file.name, &*file.sha256));
    for (name, hash) in [(MANIFEST_FILE, manifest_hash)].into_iter().chain(expected) {
        match listed.remove(name) {
            Some(found) if found == hash => {}
            None => problems.push(format!("`{CHECKSUMS_FILE}` does not list `{name}`")),
            Some(_) if name == MANIFEST_FILE => problems.push(format!("`{name}` does not match `{CHECKSUMS_FILE}`")),
            Some(_) => problems.push(format!("`{CHECKSUMS_FILE}` and `{MANIFEST_FILE}` disagree about `{name}`")),
        }
    }
    for (name, hash) in listed {
        match hash_file(&folder.join(&name), |_| {}) {
            Ok(found) if found == hash => {}
            Ok(_) => problems.push(format!("`{name}` does not match `{CHECKSUMS_FILE}`")),
            Err(error) => problems.push(unreadable(&name, &error)),
        }
    }
    problems
}

/// Opening a pipe or a device in a file's place could wait for ever.
fn file_length(path: &Path) -> io::Result<u64> {
    let metadata = fs::metadata(path)?;
    metadata.is_file().then_some(metadata.len()).ok_or_else(|| io::Error::other("it is not an ordinary file"))
}

fn hash_file(path: &Path, advance: impl Fn(u64)) -> io::Result<String> {
    file_length(path)?;
    hash_reader(File::open(path)?, advance)
}

fn tensors_in<'a>(manifest: &'a Manifest, file: &'a FileEntry) -> impl Iterator<Item = &'a TensorEntry> {
    manifest.tensors.iter().filter(|tensor| tensor.shard == file.name)
}

fn names(tensors: &[&TensorEntry]) -> String {
    tensors.iter().map(|tensor| format!("`{}`", tensor.name)).collect::<Vec<_>>().join(", ")
}

fn size_problem(folder: &Path, manifest: &Manifest, file: &FileEntry) -> Option<String> {
    let FileEntry { name, bytes, .. } = file;
    let (problem, length) = match file_length(&folder.join(name)) {
        Ok(length) if length == *bytes => return None,
        Ok(length) if length < *bytes => (format!("`{name}` is truncated to {length} of {bytes} bytes"), length),
        Ok(length) => (format!("`{name}` has {length} bytes instead of {bytes}"), length),
        Err(error) => (unreadable(name, &error), 0),
    };
    let lost: Vec<_> = tensors_in(manifest, file).filter(|tensor| tensor.offset + tensor.bytes() > length).collect();
    Some(match lost.split_at_checked(MAX_LOST_TENSORS_NAMED) {
        Some((first, rest @ [_, ..])) => format!("{problem}; lost: {} and {} more", names(first), rest.len()),
        _ if lost.is_empty() => problem,
        _ => format!("{problem}; lost: {}", names(&lost)),
    })
}

fn hash_problem(folder: &Path, manifest: &Manifest, file: &FileEntry, advance: impl Fn(u64)) -> Option<String> {
    let path = folder.join(&file.name);
    let problem = match hash_file(&path, advance) {
        Ok(hash) if hash == file.sha256 => return None,
        Ok(_) => format!("`{}` does not match its hash", file.name),
        Err(error) => return Some(unreadable(&file.name, &error)),
    };
    let is_intact = |tensor: &TensorEntry| hash_tensor(&path, tensor).is_ok_and(|hash| hash == tensor.sha256);
    let damaged: Vec<_> = tensors_in(manifest, file).filter(|tensor| !is_intact(tensor)).collect();
    Some(if damaged.is_empty() { problem } else { format!("{problem}; damaged: {}", names(&damaged)) })
}

fn hash_tensor(path: &Path, tensor: &TensorEntry) -> io::Result<String> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(tensor.offset))?;
    hash_reader(file.take(tensor.bytes()), |_| {})
}
