//! `list` and `rm`.

use qconv_test_hub::TestHub;

use crate::publish::{contents, online};
use crate::*;

/// Each item's kind, and the last part of its name.
fn listed(user: &User) -> Vec<String> {
    let describe = |item: &Value| {
        format!("{} {}", item["kind"].as_str().unwrap(), item["name"].as_str().unwrap().rsplit('/').next().unwrap())
    };
    user.json("list")["items"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn models_and_downloads_are_shown_and_freed_and_nothing_else_is() {
    let hub = TestHub::start();
    let user = online(&hub, User::new());
    assert!(listed(&user).is_empty());
    hub.add_folder("test/tiny", in_tests("fixtures/tiny-dense"));
    user.run("convert test/tiny -o mine");
    user.run("export -o ported --format compressed-tensors");
    user.run("convert test/tiny");
    let foreign = user.path("cache/hub/models--other--bert/snapshots/a");
    fs::create_dir_all(&foreign).unwrap();
    fs::write(foreign.join("config.json"), r#"{"model_type": "bert"}"#).unwrap();
    assert_eq!(listed(&user), ["model mine", "model ported", "model test--tiny-exact", "download tiny"]);

    user.refused("rm mine test--tiny-exakt", 2, "did you mean `test--tiny-exact`?");
    user.refused("rm other/bert", 2, "keeps nothing named");
    user.refused("rm cache", 2, "keeps nothing named");
    user.refused("rm", 2, "NAME");
    let bytes: usize = contents(user.path("mine")).values().map(Vec::len).sum();
    assert_eq!(user.json("rm mine --dry-run")["bytes"], bytes);
    fs::write(user.path("mine/notes.txt"), "Mine.").unwrap();
    assert_eq!(user.json("rm mine")["bytes"], bytes);
    assert!(contents(user.path("mine")).keys().eq(["notes.txt"]));

    user.run("rm test/tiny test--tiny-exact ./ported");
    assert!(listed(&user).is_empty() && foreign.exists() && !user.path("ported").exists());
    assert!(!user.path("cache/hub/models--test--tiny").exists() && contents(user.path("home/models")).is_empty());
    user.refused("serve --port 0", 2, "no MODEL");
}

#[cfg(unix)]
#[test]
fn unfinished_work_is_found_wherever_it_is_and_freed_unless_it_is_running() {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    use qconv_test_hub::Fault;

    use crate::publish::wait_until;

    let hub = TestHub::start();
    let user = online(&hub, User::with_checkpoint());
    hub.add_folder("test/tiny", user.path("tiny"));
    hub.inject("model.safetensors", Fault::Stall { after: 100_000 }, 1);
    let start = |arguments| user.qconv(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut jobs = [start("pull test/tiny"), start("quantize tiny -o slow --effort max")];
    // Both have their locks before anything looks at them, and neither can end: one is stopped, the other stalled.
    let mut log = BufReader::new(jobs[1].stderr.as_mut().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("measuring importance")));
    finish(user.program("sh", "-c").arg(format!("kill -STOP {}", jobs[1].id())), 0);
    wait_until(|| !hub.requests("model.safetensors").is_empty());
    let is_running = |item: &Value| item["in_use"] == true && item["bytes"] != 0 || item["name"] != "test/tiny";
    wait_until(|| listed(&user).len() == 3 && user.json("list")["items"].as_array().unwrap().iter().all(is_running));
    assert_eq!(user.json("list")["items"][1]["in_use"], true);
    user.refused("rm test/tiny", 1, "in use");
    user.refused("rm slow", 1, "in use");
    assert_eq!(user.json("rm --unfinished")["bytes"], 0);
    for mut job in jobs {
        job.kill().unwrap();
        job.wait().unwrap();
    }
    // As a kill leaves it between the two renames of a replacement.
    fs::create_dir_all(user.path("home/models/.swapped.qconv-partial")).unwrap();
    user.copy(&in_tests("fixtures/format-1"), "home/models/.swapped.qconv-partial/old");
    assert_eq!(listed(&user), ["download tiny", "unfinished slow", "unfinished swapped", "unfinished tiny"]);
    user.run("rm --unfinished");
    assert_eq!(listed(&user), ["model swapped", "download tiny"]);
    assert!(!user.path("slow.qconv-work").exists());
    user.run("verify home/models/swapped");
}

#[test]
fn both_files_of_a_killed_export_are_freed() {
    let user = User::with_checkpoint();
    user.run("export tiny -o out.gguf");
    for name in ["out.gguf", "mmproj-out.gguf"] {
        fs::write(user.path(&format!(".{name}.qconv-partial")), "Half.").unwrap();
    }
    assert_eq!(user.json("rm --unfinished")["bytes"], 10);
    assert!(user.path("mmproj-out.gguf").exists());
}
