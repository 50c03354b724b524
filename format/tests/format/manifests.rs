use std::fs;
use std::path::Path;

use anyhow::Result;
use qconv_format::*;
use serde_json::{Value, json};

use crate::model::*;

fn read_json(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join(MANIFEST_FILE)).unwrap()).unwrap()
}

fn open_with(folder: &Path, manifest: &Value) -> Result<Artifact> {
    fs::write(folder.join(MANIFEST_FILE), manifest.to_string()).unwrap();
    Artifact::open(folder)
}

#[test]
fn the_schema_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../schemas/qconv.schema.json");
    let generated = serde_json::to_string_pretty(&schemars::schema_for!(Manifest)).unwrap() + "\n";
    if std::env::var_os("QCONV_UPDATE_SCHEMAS").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap() == generated;
    assert!(is_current, "the schema is stale; run `QCONV_UPDATE_SCHEMAS=1 cargo test -p qconv-format schema`");
}

#[test]
fn versions_and_features_are_refused_before_anything_else_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    assert!(!Artifact::is_artifact(folder));
    refused(Artifact::open(folder), &["qconv.json"]);
    let newer = json!({ "format_version": 2, "requires": { "new": "shape" }, "tensors": 7 });
    refused(open_with(folder, &newer), &["format version 2", "newer qconv"]);
    let featured = json!({ "format_version": 1, "requires": ["lattice"], "tensors": 7 });
    refused(open_with(folder, &featured), &["lattice", "newer qconv"]);
    assert!(Artifact::is_artifact(folder));
}

#[test]
fn unknown_fields_are_ignored() {
    let (_parent, folder) = written(1);
    let original = Manifest::read(&folder).unwrap();
    let mut manifest = read_json(&folder);
    for place in ["", "/architecture", "/tensors/0", "/provenance"] {
        manifest.pointer_mut(place).unwrap()["added_later"] = json!([1]);
    }
    assert_eq!(*open_with(&folder, &manifest).unwrap().manifest(), original);
}

#[test]
fn each_inconsistency_is_named() {
    let (_parent, folder) = written(1);
    let original = read_json(&folder);
    let tensors = original["tensors"].as_array().unwrap();
    for (place, value, cause) in [
        ("/format_version", json!(0), "version 0"),
        ("/architecture/hidden_size", json!(0), "hidden size"),
        ("/architecture/mtp", json!(null), "needs the tensor `v.patch_embd.weight`"),
        ("/architecture/vision", json!(null), "no place for the tensor \"v.patch_embd.weight\""),
        ("/tensors", json!(tensors[..3]), "needs the tensor `blk.0.attn_gate.weight`"),
        ("/tensors/0/shape", json!([256, 34]), "`token_embd.weight` has shape [256, 34]"),
        ("/tensors/0/role", json!("up"), "wrong section or role"),
        ("/tensors/0/type", json!("q1_z"), "q1_z"),
        ("/tensors/1/type", json!("bf16"), "must be f32"),
        ("/tensors/4/type", json!("q8_0"), "`requires` lacks \"ssm_blocks\""),
        ("/tensors/10/type", json!("q4_k"), "rows of 32 values"),
        ("/tensors/1/offset", json!(u64::MAX), "does not start where"),
        ("/tensors/0/shard", json!("../other"), "unlisted shard"),
        ("/shards/0/bytes", json!(1), "do not fill it"),
        ("/shards/0/name", json!("../model.safetensors"), "inside the artifact's folder"),
        ("/files/0/name", json!("/absolute"), "inside the artifact's folder"),
        ("/files/0/name", json!("a\\..\\b"), "inside the artifact's folder"),
        ("/files/0/name", json!(".."), "inside the artifact's folder"),
        ("/files/0/name", json!("qconv.json"), "used twice"),
        ("/files/0/sha256", json!("abc"), "not a SHA-256"),
    ] {
        let mut manifest = original.clone();
        *manifest.pointer_mut(place).unwrap() = value;
        refused(open_with(&folder, &manifest), &["qconv.json", cause]);
    }
}

fn random_leaf<'a>(value: &'a mut Value, random: &mut fastrand::Rng) -> &'a mut Value {
    let children = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len())).unwrap_or(0);
    match value {
        _ if children == 0 => value,
        Value::Array(items) => random_leaf(&mut items[random.usize(..children)], random),
        Value::Object(map) => random_leaf(map.values_mut().nth(random.usize(..children)).unwrap(), random),
        _ => unreachable!(),
    }
}

#[test]
fn a_mangled_manifest_is_refused_or_still_gives_the_right_bytes() {
    let model = RandomModel::new(1);
    let (_parent, folder) = written(1);
    let original = read_json(&folder);
    let mut random = fastrand::Rng::with_seed(7);
    let values = [json!(0), json!(1), json!(-1), json!(1u64 << 32), json!(u64::MAX), json!(""), json!(null), json!([])];
    for _ in 0..150 {
        let mut manifest = original.clone();
        let part = random.choice(["architecture", "shards", "files", "tensors"]).unwrap();
        *random_leaf(&mut manifest[part], &mut random) = random.choice(&values).unwrap().clone();
        let Ok(artifact) = open_with(&folder, &manifest) else { continue };
        for spec in artifact.architecture().tensors() {
            assert!(artifact.read(&spec).unwrap() == model.read(&spec).unwrap());
        }
    }
}
