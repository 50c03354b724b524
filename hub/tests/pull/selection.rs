use std::fs;

use anyhow::bail;
use qconv_hub::{Stage, Weights, pull};
use qconv_test_hub::Fault;
use serde_json::{Value, json};

use crate::support::*;

fn edit_first_shard(world: &World, edit: impl Fn(&mut Value) + Send + 'static) {
    world.hub.edit_listing(move |entries| edit(entries.iter_mut().find(|entry| entry["path"] == FIRST).unwrap()));
}

#[test]
fn only_the_needed_files_are_fetched_all_from_one_commit() {
    let mut world = World::new();
    world.files.insert("hf_quant_config.json", b"{}".into());
    let mut all = world.files.clone();
    all.extend(["README.md", "other.safetensors", "pytorch_model.bin", "onnx/config.json"].map(|name| (name, vec![1])));
    let commit = world.hub.add_repo(REPO, all);
    world.hub.set_page_size(2);

    let snapshot = world.pull();
    assert_eq!(snapshot.commit, commit);
    assert!(world.hub.requests("/tree/").len() > 4);
    let downloads = world.hub.requests("/resolve/");
    assert_eq!(downloads.len(), world.files.len() - 1, "the empty file needs no request");
    assert!(downloads.iter().all(|request| request.path.contains(&commit)));
    assert!(world.files.iter().all(|(name, bytes)| world.progress.saw(name, Stage::Done, bytes.len())));
    assert_eq!(world.progress.take_warnings(), "");
    // As `git hash-object` gives it.
    assert_eq!(snapshot.files.last().unwrap().hash.to_string(), "ce013625030ba8dba906f756967f9e9ca394464a");
}

#[test]
fn a_folder_with_one_weight_file_is_pulled() {
    let world = World::new();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tiny-dense");
    world.hub.add_folder("acme/dense", folder);
    let files = ["config.json", "model.safetensors", "tokenizer.json"];
    let expected = files.map(|name| (name, fs::read(format!("{folder}/{name}")).unwrap()));
    assert_holds(&world.pull_repo("acme/dense").unwrap(), &expected.into());
}

#[test]
fn one_weight_file_wins_over_an_index_unless_that_names_it() {
    const SINGLE: &str = "model.safetensors";
    for (listed, expected) in [
        (&[FIRST][..], &[SINGLE][..]),
        (&["gone.safetensors"], &[SINGLE]),
        (&[SINGLE, FIRST, "gone.safetensors"], &[FIRST, SINGLE]),
    ] {
        let mut world = World::new();
        let mut files = world.files.clone();
        files.extend([(SINGLE, vec![1]), (INDEX, index(listed))]);
        world.hub.add_repo(REPO, files);
        for offline in [false, true] {
            world.config.offline = offline;
            let files = world.pull_repo(REPO).unwrap().files;
            let names = files.iter().map(|file| &file.name).filter(|name| name.ends_with(".safetensors"));
            assert_eq!(names.collect::<Vec<_>>(), expected);
        }
    }
}

#[test]
fn branches_and_commits_are_pulled_and_found_offline() {
    let mut world = World::new();
    world.hub.set_revision(REPO, "refs/pr/7", &world.commit);
    world.hub.add_repo(REPO, checkpoint(2));
    for offline in [false, true] {
        world.config.offline = offline;
        assert_holds(&world.pull_repo("acme/tiny@refs/pr/7").unwrap(), &world.files);
        assert_holds(&world.pull_repo(&format!("{REPO}@{}", world.commit)).unwrap(), &world.files);
        assert_holds(&world.pull_repo(REPO).unwrap(), &checkpoint(2));
    }
}

#[test]
fn a_refused_config_stops_everything_else() {
    let mut world = World::new();
    let refuse = |config: &[u8]| bail!("unsupported: {}", String::from_utf8_lossy(config));
    let refused = |world: &World| {
        let error = pull(&world.config, &REPO.parse().unwrap(), &MODEL_FILES, Weights::All, &refuse, &world.progress)
            .unwrap_err();
        assert_mentions(&format!("{error:#}"), &[REPO, "unsupported", "llama"]);
    };
    refused(&world);
    assert_eq!(world.hub.requests("/resolve/").len(), 1);
    world.pull();
    world.config.offline = true;
    refused(&world);
}

#[test]
fn a_repository_without_a_checkpoint_is_explained() {
    let world = World::new();
    world.hub.add_repo("acme/onnx", [("tiny.onnx", "x")]);
    world.refuses("acme/onnx", &["no safetensors", "tiny.onnx"]);
    world.hub.add_repo("acme/bare", [("model.safetensors", "x")]);
    world.refuses("acme/bare", &["no `config.json`"]);
    assert!(world.hub.requests("/resolve/").is_empty());
}

#[test]
fn a_bad_index_is_refused_before_any_weights() {
    let world = World::new();
    let absolute = world.home.path().join("out.safetensors").display().to_string();
    let outside = ["../../../../out.safetensors", &absolute, "a/../../out.safetensors", "..\\out.safetensors"];
    let cases = outside.map(|path| (index(&[FIRST, path]), "not a path inside")).into_iter().chain([
        (index(&[FIRST, "gone.safetensors"]), "lacks `gone.safetensors`"),
        (index(&["weights.bin"]), "not a safetensors file"),
        (index(&[]), "names no tensors"),
        (b"{\"weight_map\": [".into(), "is invalid"),
    ]);
    for (index, words) in cases {
        let mut files: Vec<(&str, Vec<u8>)> = world.files.clone().into_iter().collect();
        files.extend(outside.map(|path| (path, vec![1])));
        files.push((INDEX, index));
        world.hub.add_repo(REPO, files);
        world.refuses(REPO, &[words]);
    }
    assert!(world.hub.requests(FIRST).is_empty() && world.hub.requests("out.").is_empty());
    assert_eq!(fs::read_dir(world.home.path()).unwrap().count(), 1);
}

#[test]
fn paths_hashes_and_commits_from_the_hub_lead_nowhere_else() {
    let world = World::new();
    for sha in ["../../../out", &"A".repeat(40)] {
        world.hub.inject("/revision/", Fault::Body(json!({"sha": sha}).to_string()), 1);
        world.refuses(REPO, &["not its commit"]);
    }
    world.hub.inject("/revision/", Fault::Body(json!({"sha": world.commit}).to_string()), 1);
    world.refuses(&format!("{REPO}@{}", "0".repeat(40)), &["not its commit"]);

    edit_first_shard(&world, |entry| entry["lfs"]["oid"] = json!(format!("../../../{}", "a".repeat(55))));
    world.refuses(REPO, &["no valid hash", FIRST]);

    world.hub.edit_listing(|entries| {
        entries.push(json!({"type": "file", "path": "../../../../config.json", "size": 0, "oid": "0".repeat(40)}));
    });
    world.pull();
    assert_eq!(fs::read_dir(world.home.path()).unwrap().count(), 1);
}

#[test]
fn a_listing_without_a_last_page_is_refused() {
    let world = World::new();
    world.hub.set_page_size(0);
    world.refuses(REPO, &["no last page"]);
}

#[cfg(unix)]
#[test]
fn weights_that_do_not_fit_the_disk_are_not_started() {
    let world = World::new();
    edit_first_shard(&world, |entry| entry["lfs"]["size"] = json!(u64::MAX));
    world.refuses(REPO, &["not enough disk space", "HF_HUB_CACHE"]);
    assert!(world.hub.requests(FIRST).is_empty() && world.hub.requests(SECOND_IN_URL).is_empty());
}
