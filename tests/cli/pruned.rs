//! The frozen artifact of a mixture whose MTP head has more experts than its layers. Never make it again.

use serde_json::json;

use crate::server::Server;
use crate::*;

const FROZEN: &str = "fixtures/format-1-mtp-experts";

fn user() -> User {
    let user = User::new();
    user.copy(&in_tests(FROZEN), "pruned");
    user
}

#[test]
fn a_head_with_its_own_experts_opens_and_drafts() {
    let user = user();
    user.run("verify pruned");
    let manifest = user.json("inspect pruned");
    assert_eq!(manifest["requires"], json!(["mtp_experts"]));
    // Loading replays these choices, so it reaches the experts that only the head has.
    let chosen = manifest["fingerprint"]["mtp_layer"]["experts"].as_array().unwrap();
    assert!(manifest["architecture"]["feed_forward"]["count"] == 3 && chosen.contains(&json!(5)));

    let request = json!({"prompt": "Hello", "temperature": 0, "max_tokens": 12, "ignore_eos": true});
    let [plain, drafted] =
        [0, 2].map(|draft| Server::start(&user, &format!("pruned --draft {draft}")).post("completions", &request));
    assert_eq!(plain["choices"], drafted["choices"]);
    let details = &drafted["usage"]["completion_tokens_details"];
    let drafts = ["accepted", "rejected"].map(|fate| details[format!("{fate}_prediction_tokens")].as_u64().unwrap());
    assert!(drafts[0] + drafts[1] >= 6, "{details}");
}

#[test]
fn a_head_with_its_own_experts_is_not_exported() {
    let user = user();
    for format in ["gguf", "compressed-tensors"] {
        user.refused(&format!("export pruned --format {format} -o out"), 1, "its MTP head has 6 experts");
        assert!(!user.path("out").exists());
    }
    user.run("export pruned --no-mtp -o out");
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn a_reader_written_from_the_manual_agrees_on_a_head_with_its_own_experts() {
    let mut python = User::new().program(setting("QCONV_PYTHON"), "");
    finish(python.current_dir(in_tests("")).args(["peers/numpy_reader.py", FROZEN]), 0);
}
