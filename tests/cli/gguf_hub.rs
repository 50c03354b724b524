//! GGUF files in hub repositories.

use qconv_test_hub::{Fault, TestHub};
use serde_json::json;

use crate::gguf::{GREEDY, requantize, with_gguf};
use crate::*;

const FILE: &str = "tiny-UD-Q8_K_XL.gguf";

/// `test/gguf` has that file, one in bf16 inside a folder, a projector, and a config without weights.
fn hub_and_user() -> (TestHub, User) {
    let mut user = with_gguf();
    user.run("export tiny -o wide.gguf");
    let names = [
        (FILE, "files/tiny-Q8_0.gguf"),
        ("BF16/tiny-BF16.gguf", "wide.gguf"),
        ("mmproj-BF16.gguf", "mmproj-wide.gguf"),
        ("mmproj-F32.gguf", "mmproj-wide.gguf"),
        ("config.json", "tiny/config.json"),
    ];
    let hub = TestHub::start();
    hub.add_repo("test/gguf", names.map(|(name, path)| (name, fs::read(user.path(path)).unwrap())));
    user.variables = vec![("HF_ENDPOINT", hub.url().into())];
    (hub, user)
}

/// The files of which more than the first megabyte was asked for.
fn downloads(hub: &TestHub) -> Vec<String> {
    let whole =
        hub.requests("/resolve/").into_iter().filter(|request| request.range_end.is_none_or(|last| last > 1 << 20));
    let mut names = Vec::from_iter(whole.map(|request| request.path.rsplit('/').next().unwrap().to_owned()));
    names.retain(|name| name.ends_with(".gguf"));
    names.sort();
    names.dedup();
    names
}

#[test]
fn without_a_quant_the_files_are_listed_with_what_fits() {
    let (hub, user) = hub_and_user();
    let [printed, logged] = finish(&mut user.qconv("serve test/gguf --port 0"), 2);
    assert!(printed.starts_with("UD-Q8_K_XL ") && printed.matches("fits in main memory").count() == 2, "{printed}");
    assert!(logged.contains("as in `test/gguf:"), "{logged}");

    let server = "--context 128 --parallel 1 --prompt-cache 0";
    let gpu = user.json(&format!("plan test/gguf:ud-q8_k_xl --gpu-memory 1GiB {server}"))["devices"][0].clone();
    let parts = ["weights", "mtp_head", "vision", "kv_pages", "states", "scratch"];
    let needed: u64 = parts.iter().map(|part| gpu[part].as_u64().unwrap()).sum();
    let memory = (needed + (2 << 20)) * 8 / 7;
    let [printed, logged] =
        finish(&mut user.qconv(&format!("plan test/gguf:Q5 --gpu-memory {memory} {server} --json")), 2);
    let listed: Value = serde_json::from_str(&printed).unwrap();
    let bytes = fs::metadata(user.path("files/tiny-Q8_0.gguf")).unwrap().len();
    assert_eq!(listed["quants"][0], json!({"quant": "UD-Q8_K_XL", "bytes": bytes, "fit": "gpus"}));
    assert_eq!(listed["quants"][1]["fit"], "gpus_and_cpu");
    assert!(logged.contains("`Q5` does not pick") && logged.contains("`test/gguf:UD-Q8_K_XL`"), "{logged}");
    assert_eq!(user.json("inspect test/gguf:BF16")["architecture"], user.json("inspect made")["architecture"]);
    assert_ne!(user.json("quantize test/gguf:BF16 --type q8_0 --dry-run")["download_bytes"], 0);
    assert_eq!(downloads(&hub), [""; 0]);
}

#[test]
fn a_quant_pulls_only_its_own_files_which_then_run_offline() {
    let (hub, mut user) = hub_and_user();
    hub.redirect_files();
    let pulled = user.json("pull test/gguf:UD-Q8_K_XL");
    assert_eq!(downloads(&hub), ["mmproj-BF16.gguf", FILE]);
    assert!(
        fs::read(pulled["path"].as_str().unwrap()).unwrap() == fs::read(user.path("files/tiny-Q8_0.gguf")).unwrap()
    );
    assert!(user.run("verify")[0].contains("is whole: 2 files"));
    let converted = user.json("convert");
    assert!(converted["path"].as_str().unwrap().ends_with("test--gguf--UD-Q8_K_XL-exact"));
    assert_eq!(user.json("eval --chunks 1")["kld"], 0.0);
    user.run("publish --to ./out --license mit");
    let command = format!("qconv convert test/gguf@{}:{FILE}", pulled["commit"].as_str().unwrap());
    assert!(fs::read_to_string(user.path("out/README.md")).unwrap().contains(&command));

    user.run("pull test/gguf:K_XL");

    user.variables.push(("HF_HUB_OFFLINE", "1".into()));
    user.run("pull test/gguf:k_xl");
    // For all that the cache knows, the hub has a file of exactly this quant.
    finish(&mut user.qconv("pull test/gguf:Q8_K_XL"), 2);
    let run = format!("run test/gguf:UD-Q8_K_XL {GREEDY}");
    assert_eq!(user.run(&run)[0], user.run(&format!("run made {GREEDY}"))[0]);
    user.edit(pulled["path"].as_str().unwrap(), |bytes| *bytes.last_mut().unwrap() ^= 1);
    user.refused(&run, 1, FILE);
    assert!(user.run("list")[0].contains("test/gguf\n"));
    user.refused("rm test/gguf:UD-Q8_K_XL", 2, "all of its quants");
    user.run("rm test/gguf");
    assert!(!user.path("cache/hub/models--test--gguf").exists());
}

#[test]
fn without_links_a_damaged_file_of_an_earlier_commit_does_not_get_into_a_new_one() {
    let (hub, mut user) = hub_and_user();
    user.variables.push(("HF_HUB_DISABLE_SYMLINKS", "1".into()));
    let whole = fs::read(user.path("files/tiny-Q8_0.gguf")).unwrap();
    // Several commits, as the order in which a folder lists them is the file system's.
    for commit in 0..4 {
        hub.add_repo("test/gguf", [(FILE, whole.clone()), ("README.md", vec![commit])]);
        let pulled = user.json("pull test/gguf:UD-Q8_K_XL");
        let path = pulled["path"].as_str().unwrap();
        assert!(fs::read(path).unwrap() == whole, "commit {commit}");
        user.edit(path, |bytes| *bytes.last_mut().unwrap() ^= 1);
    }
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let (hub, user) = hub_and_user();
    // The first request is for the header, which ends before the cut.
    hub.inject(FILE, Fault::Cut { after: 2 << 20 }, 2);
    user.run("pull test/gguf:UD-Q8_K_XL");
    assert!(hub.requests(FILE).iter().any(|request| request.range_start.is_some_and(|start| start > 1 << 20)));
}

#[test]
fn what_cannot_run_is_refused_before_its_weights_are_fetched() {
    let (hub, user) = hub_and_user();
    let mut bytes = fs::read(user.path("wide.gguf")).unwrap();
    let name = bytes.windows(6).position(|window| window == b"qwen35").unwrap();
    bytes[name..][..6].copy_from_slice(b"gemma3");
    hub.add_repo("test/other", [("a-Q4_0.gguf", bytes.clone()), ("a-Q8_0-00002-of-00002.gguf", bytes)]);
    user.refused("pull test/other:Q4_0", 1, "`gemma3` is not supported");
    user.refused("pull test/other:Q8_0", 1, "lacks its part `a-Q8_0-00001-of-00002.gguf`");
    assert_eq!(downloads(&hub), [""; 0]);

    requantize(&user, "exl3");
    fs::write(user.path("tiny/README.md"), "---\nbase_model: test/base\n---\n").unwrap();
    hub.add_folder("test/exl3", user.path("tiny"));
    user.refused("run test/exl3", 1, "`qconv quantize test/base --size 12.");
    assert!(hub.requests("test/exl3/resolve").iter().all(|request| !request.path.ends_with(".safetensors")));
    user.refused("pull test/exl3:Q4_0", 1, "has no GGUF model");
}
