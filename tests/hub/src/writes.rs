//! The hub's write API and its large file storage. It refuses whatever departs from the protocol.

use std::collections::{BTreeMap, HashMap};
use std::time::UNIX_EPOCH;

use axum::body::Bytes;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::repos::Blob;
use crate::routes::Answer;
use crate::{Access, Fault, Request, Shared, State, XET_GRANT};

/// Larger files go into LFS whatever their name. The real hub's limit is 10 MB.
const MAX_INLINE_BYTES: u64 = 1 << 20;
const LFS_JSON: &str = "application/vnd.git-lfs+json";

#[derive(Default)]
pub(crate) struct Storage {
    objects: HashMap<String, Bytes>,
    parts: HashMap<(String, u64), Bytes>,
    pub part_size: Option<u64>,
    pub xet_grant_seconds: Option<u64>,
    /// The hub takes an upload's size and hash on trust.
    pub credulous: bool,
}

fn refuse(status: u16, message: &str) -> Answer {
    Answer::new(status, json!({"error": message}).to_string()).with("content-type", "application/json")
}

fn etag(bytes: &[u8]) -> String {
    format!("\"{}\"", hex::encode(&Sha256::digest(bytes)[..16]))
}

pub(crate) fn is_write(request: &Request) -> bool {
    matches!(request.method.as_str(), "POST" | "PUT")
        || ["/whoami-v2", "/auth-check/write"].iter().any(|end| request.path.ends_with(end))
        || request.path.contains("/xet-write-token/")
}

pub(crate) fn route(
    shared: &Shared,
    state: &mut State,
    request: &Request,
    segments: &[&str],
    fault: Option<&Fault>,
) -> Answer {
    if let ["storage", oid, rest @ ..] = segments {
        return state.storage.receive(request, oid, rest, fault).unwrap_or_else(|| refuse(400, "bad upload"));
    }
    let Some(access) = request.token.as_ref().and_then(|token| state.accounts.get(token)).copied() else {
        return refuse(401, "Invalid credentials in Authorization header");
    };
    if segments == ["api", "whoami-v2"] {
        let role = match access {
            Access::Write => "write",
            Access::Read => "read",
            Access::OtherRepos => "fineGrained",
        };
        return Answer::json(&json!({"type": "user", "name": "tester", "auth": {"accessToken": {"role": role}}}));
    }
    if let ["api", "models", owner, name, "auth-check", "write"] = segments
        && state.repos.find(&format!("{owner}/{name}"), "main").is_err()
    {
        return Answer::error(404, "RepoNotFound");
    }
    if access != Access::Write {
        return refuse(403, "You don't have the rights to write here");
    }
    let body = request.json();
    let answer = match segments {
        ["api", "models", _, _, "auth-check", "write"] | ["api", "validate-yaml"] => Some(Answer::json(&json!({}))),
        ["api", "repos", "create"] => create(shared, state, &body),
        ["api", "verify"] => state.storage.verify(&body),
        ["api", "models", owner, name, "branch", branch] => {
            let repo = format!("{owner}/{name}");
            let head = state.repos.find(&repo, "main").ok().map(|commit| commit.id.clone());
            head.map(|head| state.repos.set_revision(&repo, branch, &head)).map(|()| Answer::json(&json!({})))
        }
        ["api", "models", owner, name, kind, revision] => {
            let repo = format!("{owner}/{name}");
            match (state.repos.find(&repo, revision), *kind) {
                (Err(code), _) => Some(Answer::error(404, code)),
                (_, "xet-write-token") => state.storage.xet_grant(shared),
                (_, "preupload") => preupload(&body),
                (_, "commit") => commit(shared, state, &repo, revision, request),
                _ => None,
            }
        }
        [_, name, "info", "lfs", "objects", "batch"] if name.ends_with(".git") => {
            state.storage.batch(shared, &body).filter(|_| request.content_type.as_deref() == Some(LFS_JSON))
        }
        _ => Some(refuse(404, "no such route")),
    };
    answer.unwrap_or_else(|| refuse(400, "malformed request"))
}

fn create(shared: &Shared, state: &mut State, body: &Value) -> Option<Answer> {
    let repo = format!("{}/{}", body["organization"].as_str()?, body["name"].as_str()?);
    if state.repos.find(&repo, "main").is_ok() {
        return Some(refuse(409, "You already created this model repo"));
    }
    state.repos.commit(&repo, [(".gitattributes".to_owned(), b"*.safetensors filter=lfs\n".to_vec())].into_iter());
    let asked = body["private"].as_bool().or(body["visibility"].as_str().map(|visibility| visibility == "private"));
    if asked.unwrap_or(state.private_by_default) {
        state.private.insert(repo.clone());
    }
    Some(Answer::json(&json!({"url": format!("{}/{repo}", shared.url)})))
}

fn belongs_in_lfs(path: &str, size: u64) -> bool {
    size > MAX_INLINE_BYTES || size > 0 && [".safetensors", ".gguf"].iter().any(|end| path.ends_with(end))
}

fn preupload(body: &Value) -> Option<Answer> {
    let decide = |file: &Value| {
        let path = file["path"].as_str()?;
        let size = file["size"].as_u64()?;
        let mode = if belongs_in_lfs(path, size) { "lfs" } else { "regular" };
        let sample = BASE64_STANDARD.decode(file["sample"].as_str()?).ok()?;
        (sample.len() as u64 == size.min(512)).then(|| json!({"path": path, "uploadMode": mode, "shouldIgnore": false}))
    };
    let files: Option<Vec<_>> = body["files"].as_array()?.iter().map(decide).collect();
    Some(Answer::json(&json!({"files": files?})))
}

fn commit(shared: &Shared, state: &mut State, repo: &str, revision: &str, request: &Request) -> Option<Answer> {
    request.content_type.as_deref().filter(|kind| *kind == "application/x-ndjson")?;
    let head = state.repos.find(repo, revision).ok()?;
    let lines = request.json();
    let mut files = head.files.clone();
    let (header, changes) = lines.as_array()?.split_first()?;
    header["value"]["summary"].as_str().filter(|_| header["key"] == "header")?;
    if header["value"].get("parentCommit").is_some_and(|parent| *parent != head.id) {
        return Some(refuse(412, "A commit has happened since"));
    }
    for line in changes {
        let value = &line["value"];
        let path = line["value"]["path"].as_str()?.to_owned();
        match line["key"].as_str()? {
            "deletedFile" => drop(files.remove(&path)?),
            "file" if value["encoding"] == "base64" => {
                let bytes = BASE64_STANDARD.decode(value["content"].as_str()?).ok()?;
                files.insert(path.clone(), (!belongs_in_lfs(&path, bytes.len() as u64)).then(|| Blob::in_git(bytes))?);
            }
            "lfsFile" if value["algo"] == "sha256" && state.storage.has(value) => {
                let oid = value["oid"].as_str()?;
                files.insert(path, Blob::in_lfs(state.storage.objects[oid].clone(), oid, value["size"].as_u64()?));
            }
            _ => return None,
        }
    }
    let id = state.repos.commit_blobs(repo, revision, files);
    Some(Answer::json(
        &json!({"success": true, "commitOid": id, "commitUrl": format!("{}/{repo}/commit/{id}", shared.url)}),
    ))
}

impl Storage {
    /// Of an object described by its `oid` and `size`.
    fn has(&self, object: &Value) -> bool {
        let stored = object["oid"].as_str().and_then(|oid| self.objects.get(oid));
        stored.is_some_and(|bytes| {
            self.credulous || object["size"] == bytes.len() && object["oid"] == hex::encode(Sha256::digest(bytes))
        })
    }

    /// As the real hub does, it finds a file in Xet's storage by its SHA-256.
    pub fn add(&mut self, bytes: Bytes) {
        self.objects.insert(hex::encode(Sha256::digest(&bytes)), bytes);
    }

    fn xet_grant(&self, shared: &Shared) -> Option<Answer> {
        let end = UNIX_EPOCH.elapsed().ok()?.as_secs() + self.xet_grant_seconds?;
        Some(Answer::json(&json!({"casUrl": shared.storage_url, "accessToken": XET_GRANT, "exp": end})))
    }

    fn verify(&self, object: &Value) -> Option<Answer> {
        Some(if self.has(object) { Answer::json(&json!({})) } else { refuse(422, "the size does not match") })
    }

    fn batch(&self, shared: &Shared, body: &Value) -> Option<Answer> {
        let offered = |transfer: &str| body["transfers"].as_array().is_some_and(|all| all.contains(&transfer.into()));
        (body["operation"] == "upload" && body["hash_algo"] == "sha256" && offered("basic")).then_some(())?;
        let instruct = |object: &Value| {
            let oid = object["oid"].as_str()?;
            let size = object["size"].as_u64()?;
            if self.has(object) {
                return Some(json!({"oid": oid, "size": size}));
            }
            let address = format!("{}/storage/{oid}", shared.storage_url);
            let upload = match self.part_size.filter(|&part_size| size > part_size && offered("multipart")) {
                None => json!({"href": format!("{address}/whole")}),
                Some(part_size) => {
                    let part = |number| (format!("{number}"), format!("{address}/part/{number}"));
                    let mut header: BTreeMap<_, _> = (1..=size.div_ceil(part_size)).map(part).collect();
                    header.insert("chunk_size".into(), part_size.to_string());
                    json!({"href": format!("{}/storage/{oid}/complete", shared.url), "header": header})
                }
            };
            let verify = json!({"href": format!("{}/api/verify", shared.url)});
            Some(json!({"oid": oid, "size": size, "actions": {"upload": upload, "verify": verify}}))
        };
        let objects: Option<Vec<_>> = body["objects"].as_array()?.iter().map(instruct).collect();
        let transfer = match self.part_size {
            _ if self.xet_grant_seconds.is_some() && offered("xet") => "xet",
            Some(_) => "multipart",
            None => "basic",
        };
        Some(Answer::json(&json!({"transfer": transfer, "objects": objects?})))
    }

    fn receive(&mut self, request: &Request, oid: &str, action: &[&str], fault: Option<&Fault>) -> Option<Answer> {
        let mut bytes = request.body.to_vec();
        match fault {
            Some(Fault::StoreShort) => bytes.truncate(bytes.len() / 2),
            Some(Fault::Corrupt) => *bytes.last_mut()? ^= 1,
            _ => {}
        }
        let answer = Answer::new(200, "").with("etag", etag(&bytes));
        // As S3 does, it refuses a second kind of authorization beside the signed address.
        match (request.method.as_str(), action) {
            ("PUT", ["whole"]) if request.token.is_none() => self.objects.insert(oid.into(), bytes.into()),
            ("PUT", ["part", number]) if request.token.is_none() => {
                self.parts.insert((oid.into(), number.parse().ok()?), bytes.into())
            }
            ("POST", ["complete"]) => {
                let body = request.json();
                let mut whole = Vec::new();
                for part in body["parts"].as_array().filter(|_| body["oid"] == oid)? {
                    let stored = self.parts.get(&(oid.into(), part["partNumber"].as_u64()?));
                    whole.extend_from_slice(stored.filter(|stored| part["etag"] == etag(stored))?);
                }
                self.objects.insert(oid.into(), whole.into())
            }
            _ => return None,
        };
        Some(answer)
    }
}
