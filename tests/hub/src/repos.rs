//! The repositories that the hub holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use axum::body::Bytes;
use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub(crate) struct Blob {
    pub bytes: Bytes,
    git_oid: String,
    lfs_oid: Option<String>,
}

impl Blob {
    fn new(name: &str, bytes: Vec<u8>) -> Self {
        let lfs_oid = name.ends_with(".safetensors").then(|| hex::encode(Sha256::digest(&bytes)));
        // Git holds only a pointer to a file in LFS.
        let in_git = lfs_oid.as_ref().map_or(bytes.as_slice(), |oid| oid.as_bytes());
        let git_oid = Sha1::new_with_prefix(format!("blob {}\0", in_git.len())).chain_update(in_git).finalize();
        Self { bytes: bytes.into(), git_oid: hex::encode(git_oid), lfs_oid }
    }

    pub(crate) fn etag(&self) -> String {
        format!("\"{}\"", self.lfs_oid.as_ref().unwrap_or(&self.git_oid))
    }
}

pub(crate) struct Commit {
    pub id: String,
    pub files: BTreeMap<String, Blob>,
}

impl Commit {
    /// The entries of a recursive listing: folders, then files.
    pub(crate) fn listing(&self, mask_hashes: bool) -> Vec<Value> {
        let folders: BTreeSet<&str> = self.files.keys().filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
        let folders = folders.iter().map(|path| json!({"type": "directory", "oid": self.id, "size": 0, "path": path}));
        let files = self.files.iter().map(|(path, blob)| {
            let size = blob.bytes.len();
            let mut entry = json!({"type": "file", "oid": blob.git_oid, "size": size, "path": path});
            if let Some(oid) = &blob.lfs_oid {
                let oid = if mask_hashes { "*".repeat(64) } else { oid.clone() };
                entry["lfs"] = json!({"oid": oid, "size": size, "pointerSize": 64});
            }
            entry
        });
        folders.chain(files).collect()
    }
}

#[derive(Default)]
struct Repo {
    commits: HashMap<String, Commit>,
    revisions: HashMap<String, String>,
}

#[derive(Default)]
pub(crate) struct Repos(HashMap<String, Repo>);

impl Repos {
    pub(crate) fn commit(&mut self, repo: &str, files: impl Iterator<Item = (String, Vec<u8>)>) -> String {
        let files: BTreeMap<_, _> = files.map(|(name, bytes)| (name.clone(), Blob::new(&name, bytes))).collect();
        let contents: Vec<String> = files.iter().map(|(name, blob)| format!("{name} {}", blob.git_oid)).collect();
        let id = hex::encode(Sha1::digest(contents.join("\n")));
        self.0.entry(repo.to_owned()).or_default().commits.insert(id.clone(), Commit { id: id.clone(), files });
        self.set_revision(repo, "main", &id);
        id
    }

    pub(crate) fn set_revision(&mut self, repo: &str, revision: &str, commit: &str) {
        self.0
            .get_mut(repo)
            .expect("the repository was added")
            .revisions
            .insert(revision.to_owned(), commit.to_owned());
    }

    /// The error is the hub's `X-Error-Code`.
    pub(crate) fn find(&self, repo: &str, revision: &str) -> Result<&Commit, &'static str> {
        let repo = self.0.get(repo).ok_or("RepoNotFound")?;
        repo.commits.get(repo.revisions.get(revision).map_or(revision, String::as_str)).ok_or("RevisionNotFound")
    }
}
