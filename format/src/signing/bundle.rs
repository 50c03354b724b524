//! `model.sig`: a Sigstore bundle, around a DSSE envelope, around an in-toto statement that lists each file's hash.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use qconv_error::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{PrivateKey, PublicKey};
use crate::checksums::{Checksums, hash_bytes, is_hash};
use crate::files::SIGNATURE_FILE;

const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
const PREDICATE_TYPE: &str = "https://model_signing/signature/v1.0";

/// What git, the hub and `hf download --local-dir` put into a model's folder.
pub(super) const NEVER_SIGNED: [&str; 6] =
    [SIGNATURE_FILE, ".git", ".gitattributes", ".github", ".gitignore", ".cache/huggingface"];

/// What a valid signature says.
pub(crate) struct Signed {
    pub files: Checksums,
    /// Files and folders that the signer left out on purpose.
    pub ignored: Vec<PathBuf>,
}

/// DSSE's pre-authentication encoding, which is what the key signs.
fn signed_message(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

/// The hash of the files' raw hashes, in the statement's order.
fn root_hash<'a>(hashes: impl Iterator<Item = &'a str>) -> String {
    hash_bytes(&hashes.flat_map(|hash| hex::decode(hash).unwrap_or_default()).collect::<Vec<_>>())
}

pub(crate) fn sign(key: &PrivateKey, files: &Checksums) -> Vec<u8> {
    let resource = |(name, hash)| json!({"name": name, "algorithm": "sha256", "digest": hash});
    let serialization =
        json!({"method": "files", "hash_type": "sha256", "allow_symlinks": true, "ignore_paths": NEVER_SIGNED});
    let statement = json!({
        "_type": STATEMENT_TYPE,
        "subject": [{"name": "model", "digest": {"sha256": root_hash(files.values().map(String::as_str))}}],
        "predicateType": PREDICATE_TYPE,
        "predicate": {"serialization": serialization, "resources": files.iter().map(resource).collect::<Vec<_>>()},
    });
    let payload = statement.to_string().into_bytes();
    let bundle = json!({
        "mediaType": BUNDLE_TYPE,
        "verificationMaterial": {"publicKey": {"hint": key.public_key().fingerprint()}, "tlogEntries": []},
        "dsseEnvelope": {
            "payload": BASE64_STANDARD.encode(&payload),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{"sig": BASE64_STANDARD.encode(key.sign(&signed_message(&payload))), "keyid": ""}],
        },
    });
    bundle.to_string().into_bytes()
}

fn named_key(bundle: &Value) -> Option<&str> {
    bundle["verificationMaterial"]["publicKey"]["hint"].as_str().filter(|hint| is_hash(hint))
}

/// The fingerprint of the key that a bundle claims to be by.
pub(crate) fn signer_of(bundle: &[u8]) -> Option<String> {
    named_key(&serde_json::from_slice(bundle).ok()?).map(str::to_owned)
}

/// What `key` vouches for. An error completes the sentence "the signature ...".
pub(super) fn open(bundle: &[u8], key: &PublicKey) -> Result<Signed> {
    let bundle: Value = serde_json::from_slice(bundle).ok().context("is damaged: it is not JSON")?;
    let envelope = &bundle["dsseEnvelope"];
    let material = &bundle["verificationMaterial"];
    ensure!(
        bundle["mediaType"] == BUNDLE_TYPE && envelope["payloadType"] == PAYLOAD_TYPE,
        "is damaged: it is not a Sigstore bundle with an in-toto statement"
    );
    ensure!(
        material.get("certificate").or(material.get("x509CertificateChain")).is_none(),
        "rests on a certificate, which only `model_signing verify` checks"
    );
    let signer = named_key(&bundle).context("is damaged: it does not name its key")?;
    ensure!(signer == key.fingerprint(), "is by another key: {signer}, not {}", key.fingerprint());
    let decode = |field: &Value| BASE64_STANDARD.decode(field.as_str()?).ok();
    match decode(&envelope["payload"]).zip(decode(&envelope["signatures"][0]["sig"])) {
        Some((payload, signature)) if key.accepts(&signed_message(&payload), &signature) => read_statement(&payload),
        _ => bail!("is damaged or forged: the key did not sign its contents"),
    }
}

fn read_statement(payload: &[u8]) -> Result<Signed> {
    let statement: Value = serde_json::from_slice(payload).unwrap_or_default();
    ensure!(
        statement["_type"] == STATEMENT_TYPE && statement["predicateType"] == PREDICATE_TYPE,
        "is not in version 1.0 of the Model Signing format"
    );
    let predicate = &statement["predicate"];
    let serialization = &statement["predicate"]["serialization"];
    ensure!(
        serialization["method"] == "files" && serialization["hash_type"] == "sha256",
        "does not use the SHA-256 of whole files, so only `model_signing verify` checks it"
    );
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let file = |resource: Value| {
        let is_inside = |part: &str| !["", ".."].contains(&part) && crate::is_file_name(part);
        let name = resource["name"].as_str().filter(|name| name.split('/').all(is_inside))?;
        Some((name.to_owned(), resource["digest"].as_str().filter(|hash| is_hash(hash))?.to_owned()))
    };
    let files: Option<Vec<_>> = items(&predicate["resources"]).into_iter().map(file).collect();
    let files = files.context("lists something other than a file in the folder and its hash")?;
    ensure!(
        statement["subject"][0]["digest"]["sha256"] == root_hash(files.iter().map(|(_, hash)| hash.as_str())),
        "contradicts itself: its subject is not the hash of its files"
    );
    let ignored = items(&serialization["ignore_paths"]).iter().filter_map(|path| Some(path.as_str()?.into())).collect();
    Ok(Signed { files: files.into_iter().collect(), ignored })
}
