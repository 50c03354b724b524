//! An artifact of each released format version, which every later qconv must open whole. Never make them again.

use qconv_kernels::DType;
use serde_json::json;

use crate::server::Server;
use crate::*;

/// llama.cpp, which rounds activations in other places, is within 0.17 of the record.
const LOGPROB_LIMIT: f64 = 0.2;

#[test]
fn version_1_opens_and_gives_its_recorded_answers() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1"), "old");
    user.run("verify old");
    let stored: Value = serde_json::from_slice(&fs::read(user.path("old/qconv.json")).unwrap()).unwrap();
    let read = user.json("inspect");
    for (field, value) in stored.as_object().unwrap().iter().filter(|(field, _)| *field != "format_version") {
        assert_eq!(&read[field], value, "{field}");
    }
    let types = DType::ALL
        .map(|dtype| stored["tensors"].as_array().unwrap().iter().any(|tensor| tensor["type"] == dtype.name()));
    assert_eq!(types.into_iter().filter(|&is_used| is_used).count(), 12);
    // Loading checks the fingerprint, which every tensor has a part in.
    assert_eq!(user.json("run --prompt Hi --max-tokens 2 --temperature 0")["usage"]["completion_tokens"], 2);
    user.run("export -o old.gguf");
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn a_reader_written_from_the_manual_gives_the_fingerprint() {
    let user = User::with_checkpoint();
    user.run("convert tiny -o exact");
    for artifact in [in_tests("fixtures/format-1"), user.path("exact")] {
        let mut python = user.program(setting("QCONV_PYTHON"), "");
        print!("{}", finish(python.args([in_tests("peers/numpy_reader.py"), artifact]), 0)[0]);
    }
}

#[test]
fn version_1_gives_its_recorded_replies_with_and_without_drafts() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1"), "old");
    let recorded: [Value; 3] = serde_json::from_str(include_str!("../fixtures/format-1-replies.json")).unwrap();
    for draft in [0, 2] {
        let server = Server::start(&user, &format!("old --draft {draft}"));
        for expected in &recorded {
            let messages = json!([{"role": "user", "content": expected["question"]}]);
            let request = json!({"messages": messages, "temperature": 0, "max_tokens": 8, "logprobs": true});
            let reply = server.post("chat/completions", &request);
            let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
            assert_eq!(tokens.iter().map(|token| token["bytes"][0].clone()).collect::<Value>(), expected["bytes"]);
            for (token, logprob) in tokens.iter().zip(expected["logprobs"].as_array().unwrap()) {
                assert!((token["logprob"].as_f64().unwrap() - logprob.as_f64().unwrap()).abs() < LOGPROB_LIMIT);
            }
        }
    }
}

#[test]
fn the_types_that_only_gguf_files_bring_keep_opening() {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1-gguf-types"), "old");
    user.run("verify old");
    assert_eq!(user.json("inspect")["requires"].as_array().unwrap().len(), 12);
    // Loading checks the fingerprint.
    assert_eq!(user.json("run --prompt Hi --max-tokens 2 --temperature 0")["usage"]["completion_tokens"], 2);
}
