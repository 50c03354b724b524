//! Mixed and generated calibration text, and the evaluation of chats.

use qconv_test_gpus::emulated;
use serde_json::json;

use crate::peers::with_shared;
use crate::*;

pub fn with_small_source() -> User {
    let user = User::with_checkpoint();
    user.run("generate tiny --layers 1 -o source");
    user
}

pub fn provenance(user: &User, folder: &str) -> Value {
    let manifest: Value = serde_json::from_slice(&fs::read(user.path(folder).join("qconv.json")).unwrap()).unwrap();
    manifest["provenance"].clone()
}

fn checksums(user: &User, folder: &str) -> String {
    fs::read_to_string(user.path(folder).join("SHA256SUMS")).unwrap()
}

#[test]
fn the_built_in_text_mixes_with_a_file_by_flag_or_by_recipe() {
    let user = with_small_source();
    fs::write(user.path("mine.txt"), "My own words. ".repeat(100)).unwrap();
    let quantize = format!("quantize source --type q8_0 {QUICKLY}");
    user.run(&format!("{quantize} -o mixed --calibration built-in --calibration mine.txt"));
    let recipe = &provenance(&user, "mixed")["recipe"];
    assert_eq!(
        (&recipe["calibration_sources"], &recipe["calibration_bytes"][1]),
        (&json!(["built-in", "file"]), &json!(1400))
    );
    user.run("publish mixed --to out");
    assert!(
        fs::read_to_string(user.path("out/README.md")).unwrap().contains("--calibration built-in --calibration TEXT1")
    );
    user.refused(&format!("{quantize} --calibration built-in --calibration built-in"), 2, "`built-in` twice");
    user.refused("eval mixed --base source --text generated", 2, "only for calibration");

    fs::write(user.path("qconv.toml"), r#"calibration = ["built-in", "mine.txt"]"#).unwrap();
    assert_eq!(user.json(&format!("{quantize} -o mixed --dry-run"))["already_there"], true);
}

#[test]
fn generated_text_is_counted_kept_and_the_same_after_an_interruption() {
    const WRITES: &str = "writing calibration text";
    let user = with_small_source();
    let quantize = format!("quantize source --type q8_0 {QUICKLY} --calibration built-in --calibration generated");
    let [printed, logged] = user.run(&format!("{quantize} -o whole --dry-run"));
    assert!(printed.contains("256 tokens") && logged.contains("first write 128"), "{printed}{logged}");
    assert!(!logged.contains(WRITES) && !user.path("whole.qconv-work").exists());

    let [_, logged] = user.run(&format!("{quantize} -o whole --threads 1"));
    assert!(logged.contains(WRITES) && !logged.contains("unfinished work"), "{logged}");
    let recipe = &provenance(&user, "whole")["recipe"];
    assert_eq!(recipe["calibration_generated"], json!({"text": "model-written", "tokens": 128}));
    let [_, logged] = user.run(&format!("{quantize} -o whole"));
    assert!(logged.contains("already there") && !logged.contains(WRITES), "{logged}");

    // The missing imatrix stops the job once its text is written. With `fast`, it would stand in for the text.
    let failing = format!("{} -o resumed --imatrix missing", quantize.replace("fast", "normal"));
    let interrupted = || finish(&mut user.qconv(&failing), 1)[1].clone();
    assert!(interrupted().contains(WRITES) && !interrupted().contains(WRITES));
    let kept = user.path("resumed.qconv-work").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let torn = kept.map(|folder| folder.join("document 1")).find(|path| path.exists()).unwrap();
    fs::write(torn, "[1,").unwrap();
    assert!(user.run(&format!("{quantize} -o resumed --threads 2"))[1].contains(&format!("{WRITES}: going on")));
    assert_eq!(checksums(&user, "resumed"), checksums(&user, "whole"));
    assert!(!user.path("whole.qconv-work").exists() && !user.path("resumed.qconv-work").exists());
}

#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_writes_text_and_tops_up_the_built_in_one_only_if_the_source_fits() {
    let user = User::new();
    user.run("generate tiny --layers 1 -o source");
    let user = user.on(emulated("86:256"));
    let few = "--effort fast --calibration-tokens 16 --eval-chunks 1 --calibration generated";
    let [_, logged] = user.run(&format!("quantize source -o small --type q8_0 {few}"));
    assert!(logged.contains("loading the source on cuda:0") && logged.contains("quantizing"), "{logged}");

    user.run("generate tiny --layers 48 -o deep");
    let many = "--type q4_0 --calibration-tokens 400000 --calibration-length 512 --eval-chunks 1";
    assert_eq!(user.json(&format!("quantize source {many} --dry-run"))["calibration_tokens"], 400_000);
    let user = user.on(emulated("86:96"));
    let [printed, logged] = user.run(&format!("quantize deep {many} --dry-run"));
    assert!(logged.contains("does not fit on the GPUs") && !printed.contains("400000"), "{printed}{logged}");

    // A run that stops at once has still made the choice, which a larger GPU does not change.
    finish(&mut user.qconv(&format!("quantize deep {many} -o out --imatrix missing")), 1);
    let user = user.on(emulated("86:1024"));
    assert!(user.run(&format!("quantize deep {many} -o out --dry-run"))[1].contains("began without more"));
    assert_eq!(user.json(&format!("quantize deep {many} -o other --dry-run"))["calibration_tokens"], 400_000);
}

#[test]
#[ignore = "needs the reference folder"]
fn the_scored_tokens_of_a_chat_are_those_that_transformers_generates() {
    let (user, chats) = with_shared("tiny-dense");
    let chats: Vec<Value> = serde_json::from_slice(&fs::read(chats).unwrap()).unwrap();
    let mut lines = String::new();
    let mut generated = 0;
    for chat in &chats {
        let mut messages = chat["request"]["messages"].as_array().unwrap().clone();
        if messages.iter().all(|message| message["role"] != "assistant" && message["content"].is_string()) {
            messages.push(chat["message"].clone());
            lines += &format!("{}\n", json!({"messages": messages, "tools": chat["request"]["tools"]}));
            generated += chat["completion_ids"].as_array().unwrap().len();
        }
    }
    assert!(lines.lines().count() >= 10 && lines.contains("tool_calls"));
    fs::write(user.path("chats.jsonl"), lines).unwrap();
    let quality = user.json("eval tiny --text chats.jsonl");
    assert_eq!(quality["tokens"], generated);
    // The model knows these replies by heart, and its MTP head too, so one misplaced position would show.
    assert!(
        quality["perplexity"].as_f64().unwrap() < 1.01 && quality["mtp_acceptance"].as_f64().unwrap() > 0.95,
        "{quality}"
    );
}
