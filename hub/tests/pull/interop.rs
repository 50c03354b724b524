use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use qconv_hub::{CachedRepo, HubConfig, HubFile, Stage, Weights, pull};

use crate::support::*;

fn python(world: &World, action: &str) -> Command {
    python_on(world, action, REPO)
}

fn python_on(world: &World, action: &str, repo: &str) -> Command {
    let mut command = Command::new(env::var("QCONV_PYTHON").expect("QCONV_PYTHON names a python with huggingface_hub"));
    command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pull/python_client.py"), action, repo]);
    command.env("HF_HOME", world.home.path()).env("HF_HUB_CACHE", &world.config.cache);
    command.env("HF_ENDPOINT", world.hub.url()).env("HF_HUB_DISABLE_TELEMETRY", "1").env("HF_HUB_DISABLE_XET", "1");
    command.env_remove("HF_TOKEN").env_remove("HF_TOKEN_PATH").env_remove("HF_HUB_OFFLINE");
    command
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn python_reads_our_cache_offline() {
    [true, false].into_iter().for_each(read_with_python);
}

fn read_with_python(symlinks: bool) {
    let mut world = World::new();
    world.config.symlinks = symlinks;
    let snapshot = world.pull();
    let seen: serde_json::Value =
        serde_json::from_str(&output(python(&world, "describe").env("HF_HUB_OFFLINE", "1"))).unwrap();
    let blob =
        |file: &HubFile| if symlinks { file.hash.to_string() } else { file.name.rsplit('/').next().unwrap().into() };
    let files: Vec<_> = snapshot.files.iter().map(|file| (&file.name, file.size, blob(file))).collect();
    let expected = serde_json::json!({
        "folder": snapshot.folder, "refs": ["main"], "files": files, "warnings": [], "knows_notice_is_absent": true,
    });
    assert_eq!(seen, expected);
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn we_read_pythons_cache_without_downloading() {
    let mut world = World::new();
    let folder = output(&mut python(&world, "download"));
    world.hub.clear_requests();
    for offline in [true, false] {
        world.config.offline = offline;
        assert_eq!(world.pull().folder.to_str(), Some(folder.trim()));
    }
    assert!(world.hub.requests("/resolve/").is_empty());
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn we_wait_for_pythons_download_and_use_it() {
    let world = World::new();
    let mut child =
        python(&world, "download-slowly").arg(FIRST).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line.trim(), "locked");
    thread::scope(|scope| {
        scope.spawn(|| world.pull());
        let waited = wait_until(|| world.progress.saw(FIRST, Stage::Waiting, 0));
        drop(child.stdin.take());
        assert!(child.wait().unwrap().success() && waited);
    });
    assert_eq!(world.hub.requests(FIRST).iter().filter(|request| request.method == "GET").count(), 1);
}

#[cfg(unix)]
#[test]
#[ignore = "needs QCONV_PYTHON"]
fn pythons_shared_store_is_counted_and_freed_with_its_last_user() {
    let world = World::new();
    let mut twin = checkpoint(2);
    twin.insert(FIRST, world.files[FIRST].clone());
    world.hub.add_repo("acme/twin", twin);
    let download = |repo| {
        let mut python = python_on(&world, "download-shared", repo);
        output(python.env_remove("HF_HUB_DISABLE_XET").env_remove("HF_HUB_DISABLE_SHARED_BLOBS"));
        CachedRepo::all(&world.config).into_iter().find(|cached| cached.repo.full_name() == repo).unwrap()
    };
    let shard = SHARD_BYTES as u64;
    let [tiny, twin] = [REPO, "acme/twin"].map(download);
    let blobs = tiny.shared_blobs();
    assert_eq!(blobs.values().sum::<u64>(), 2 * shard);
    assert_eq!(twin.remove().unwrap(), shard);

    world.hub.clear_requests();
    world.pull();
    assert!(world.hub.requests("/resolve/").is_empty());
    let seen: serde_json::Value = serde_json::from_str(&output(&mut python(&world, "describe"))).unwrap();
    assert_eq!(seen["warnings"], serde_json::json!([]));

    assert_eq!(tiny.remove().unwrap(), 2 * shard);
    assert!(blobs.keys().all(|blob| !blob.exists() && !blob.with_extension("refs").exists()));
    assert_eq!(download(REPO).shared_blobs(), blobs, "Python goes on using its store");
}

#[test]
#[ignore = "needs huggingface.co"]
fn a_real_model_is_pulled_and_resumed() {
    let cache = tempfile::tempdir().unwrap();
    let config = HubConfig { cache: cache.path().into(), ..HubConfig::from_env().unwrap() };
    let repo = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct".parse().unwrap();
    let snapshot = pull(&config, &repo, &MODEL_FILES, Weights::All, &|_| Ok(()), &Recorder::default()).unwrap();
    let weights = snapshot.files.iter().find(|file| file.name == "model.safetensors").unwrap();
    assert_eq!(weights.hash.to_string(), "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c");
    assert!(snapshot.folder.join("tokenizer.json").is_file());

    let blob = fs::canonicalize(snapshot.folder.join(&weights.name)).unwrap();
    assert_eq!(blob.metadata().unwrap().len(), 269_060_552);
    let partial = blob.with_extension("incomplete");
    let progress = Recorder::default();
    fs::rename(&blob, &partial).unwrap();
    fs::File::options().write(true).open(&partial).unwrap().set_len(260_000_000).unwrap();
    assert_eq!(pull(&config, &repo, &MODEL_FILES, Weights::All, &|_| Ok(()), &progress).unwrap(), snapshot);
    let updates = progress.updates.lock().unwrap();
    let downloaded = updates.iter().filter(|(_, stage, _)| *stage == Stage::Downloading).map(|(_, _, bytes)| *bytes);
    assert_eq!(downloaded.min(), Some(260_000_000));
}
