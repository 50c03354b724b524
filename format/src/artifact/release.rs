//! The files of a release: an artifact's own, any that accompany it, their checksums and a signature.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use qconv_error::{Result, ensure};

use super::Artifact;
use crate::checksums::{self, Checksums, hash_bytes, hash_reader, is_plain_name};
use crate::files::{CHECKSUMS_FILE, MANIFEST_FILE, SIGNATURE_FILE, cannot_read};
use crate::output::write_error;
use crate::signing::{self, PrivateKey, holds_private_key};
use crate::{FileEntry, TensorSource};

/// A file to publish, and where its bytes are now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReleaseFile {
    /// In a ladder, a size's files have its label and a `/` before their names.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
    pub sha256: String,
}

impl ReleaseFile {
    /// Hashes the file, which keeps its name.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let read = || -> io::Result<_> { Ok((fs::metadata(path)?.len(), hash_reader(File::open(path)?, |_| {})?)) };
        let (bytes, sha256) = read().map_err(cannot_read(path, "check its permissions"))?;
        Ok(Self { name, path: path.to_owned(), bytes, sha256 })
    }

    pub fn create(folder: &Path, name: &str, contents: &[u8]) -> Result<Self> {
        let path = folder.join(name);
        fs::write(&path, contents).map_err(|error| write_error(&path, error))?;
        Ok(Self { name: name.to_owned(), path, bytes: contents.len() as u64, sha256: hash_bytes(contents) })
    }
}

/// Everything to publish of one artifact, [sealed](seal).
///
/// Of the artifact's folder, only what its manifest lists is taken, whatever else lies there.
pub fn release_files(
    artifact: &Artifact,
    companions: Vec<ReleaseFile>,
    key: Option<&PrivateKey>,
    scratch: &Path,
) -> Result<Vec<ReleaseFile>> {
    let folder = artifact.folder();
    let manifest = artifact.manifest();
    refuse_private_keys(artifact)?;
    let listed = |FileEntry { name, bytes, sha256 }| ReleaseFile { path: folder.join(&name), name, bytes, sha256 };
    let mut files: Vec<_> = manifest.shards.iter().chain(&manifest.files).cloned().map(listed).collect();
    files.push(ReleaseFile::read(&folder.join(MANIFEST_FILE))?);
    files.extend(companions);
    seal(files, key, scratch)
}

pub fn refuse_private_keys(artifact: &Artifact) -> Result<()> {
    for FileEntry { name, .. } in &artifact.manifest().files {
        ensure!(
            !holds_private_key(&artifact.file(name)?.unwrap_or_default()),
            "the artifact's `{name}` holds a private key",
            hint = "correct that file in the source, and make the artifact again"
        );
    }
    Ok(())
}

/// Adds a checksum list and a signature, which are written into `scratch`, and sorts the files by name.
///
/// The signature covers them all. The list leaves out a ladder's sizes, which have their own.
pub fn seal(mut files: Vec<ReleaseFile>, key: Option<&PrivateKey>, scratch: &Path) -> Result<Vec<ReleaseFile>> {
    let mut hashes = Checksums::new();
    for ReleaseFile { name, sha256, .. } in &files {
        ensure!(
            name.split('/').all(is_plain_name) && hashes.insert(name.clone(), sha256.clone()).is_none(),
            "{name:?} cannot be added to the artifact's files",
            hint = "make the artifact again with `qconv quantize`"
        );
    }
    let mut listed = hashes.clone();
    listed.retain(|name, _| !name.contains('/'));
    let list = ReleaseFile::create(scratch, CHECKSUMS_FILE, checksums::format(&listed).as_bytes())?;
    hashes.insert(list.name.clone(), list.sha256.clone());
    files.push(list);
    if let Some(key) = key {
        files.push(ReleaseFile::create(scratch, SIGNATURE_FILE, &signing::sign(key, &hashes))?);
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}
