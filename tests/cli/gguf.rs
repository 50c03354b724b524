//! GGUF files on this machine as models and as sources, and other tools' quantized folders.

use qconv_test_gpus::emulated;
use serde_json::json;

use crate::server::Server;
use crate::*;

pub const GREEDY: &str = "--prompt Hello! --no-think --temperature 0 --max-tokens 12 --context 256";

/// With the artifact `made`, and its export as `files/tiny-Q8_0.gguf` and a projector.
pub fn with_gguf() -> User {
    let user = User::with_checkpoint();
    user.run("quantize tiny -o made --type q8_0");
    fs::create_dir(user.path("files")).unwrap();
    user.run("export made -o files/tiny-Q8_0.gguf");
    user
}

fn accepted_drafts(user: &User, model: &str) -> u64 {
    let mut run = user.qconv(&format!("run {model} --temperature 0 --max-tokens 12 --draft 2 --json"));
    let reply: Value = serde_json::from_str(&finish(run.args(["--prompt", "Hello!"]), 0)[0]).unwrap();
    reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64().unwrap_or(0)
}

#[test]
fn a_file_alone_gives_what_its_artifact_gives() {
    let user = with_gguf();
    fs::remove_dir_all(user.path("tiny")).unwrap();
    let [expected, _] = user.run(&format!("run made {GREEDY}"));
    // A cache may name a file after its hash.
    fs::copy(user.path("files/tiny-Q8_0.gguf"), user.path("sha256-1f")).unwrap();
    for model in ["files/tiny-Q8_0.gguf", "files", "sha256-1f"] {
        assert_eq!(user.run(&format!("run {model} {GREEDY}"))[0], expected);
    }
    let weights =
        |model| user.json(&format!("plan {model} --gpu-memory 1GiB"))["devices"][0]["weights"].as_f64().unwrap();
    // A few small tensors are wider in the file.
    assert!((1.0..1.02).contains(&(weights("files") / weights("made"))));
    assert_eq!(user.json("inspect files")["architecture"], user.json("inspect made")["architecture"]);
    assert!(user.run("inspect files --html")[0].contains("q8_0, "));
    assert!(user.json("bench files --rows 1")["token_bytes"].as_u64().unwrap() > 5_000_000);
    fs::write(user.path("sums"), &user.run("verify files")[0]).unwrap();
    let checked = finish(user.program("sha256sum", "-c ../sums").current_dir(user.path("files")), 0);
    assert_eq!(checked[0].matches(": OK").count(), 2);
    assert_eq!(Server::start(&user, "files").greeting["model"], "tiny-Q8_0");

    user.run("keygen -o keys");
    user.refused("run files --key keys/public.pem", 2, "no signature");
    user.refused("publish files --to ./out", 2, "qconv convert");
    user.refused("run files/absent.gguf", 2, "there is no file");
    fs::rename(user.path("sha256-1f"), user.path("files/other-Q8_0.gguf")).unwrap();
    user.refused("run files", 2, "several GGUF models");
}

#[test]
fn the_projector_and_the_head_are_found_or_named() {
    let user = with_gguf();
    user.copy(&in_tests("fixtures/tiny-dense/expected"), "images");
    let see = |model: &str, code| {
        let mut run = user.qconv(&format!("run {model} --image images/image_other.png --no-think --temperature 0"));
        finish(run.args(["--prompt", "What is in this picture?"]), code)
    };
    assert_eq!(see("files/tiny-Q8_0.gguf", 0)[0], "Green and yellow stripes.\n");
    fs::rename(user.path("files/mmproj-tiny-Q8_0.gguf"), user.path("eyes")).unwrap();
    assert!(see("files", 2)[1].contains("vision tower"));
    assert_eq!(see("files --mmproj eyes", 0)[0], "Green and yellow stripes.\n");
    user.refused("run made --mmproj eyes", 2, "for a GGUF model");
    fs::write(user.path("files/mmproj-F16.gguf"), "GGUF").unwrap();
    user.refused("run files --mmproj files/mmproj-F16.gguf", 1, "truncated");
    assert!(user.run(&format!("run files {GREEDY}"))[1].contains("going on without the vision tower"));

    let with_head = accepted_drafts(&user, "files");
    user.run("export made -o bare.gguf --no-mtp");
    assert!(user.run(&format!("run bare.gguf {GREEDY}"))[1].contains("--mtp-from"));
    assert!(accepted_drafts(&user, "bare.gguf") < with_head);
    for donor in ["files", "made", "tiny"] {
        assert_eq!(accepted_drafts(&user, &format!("bare.gguf --mtp-from {donor}")), with_head, "{donor}");
    }
    // A file's own head comes before one beside it.
    fs::write(user.path("files/mtp-tiny-Q8_0.gguf"), "GGUF").unwrap();
    assert_eq!(accepted_drafts(&user, "bare.gguf --mtp-from files"), with_head);
    fs::create_dir(user.path("MTP")).unwrap();
    fs::rename(user.path("files/tiny-Q8_0.gguf"), user.path("MTP/mtp-bare-Q8_0.gguf")).unwrap();
    assert_eq!(accepted_drafts(&user, "bare.gguf"), with_head);
    user.run("convert bare.gguf -o joined");
    assert_eq!(accepted_drafts(&user, "joined"), with_head);
}

#[test]
fn converting_keeps_the_blocks_and_makes_something_to_sign() {
    let user = with_gguf();
    user.run("convert files/tiny-Q8_0.gguf -o back");
    let [made, back] = ["made", "back"].map(|name| user.json(&format!("inspect {name}")));
    let blocks = |manifest: &Value| {
        let tensors = manifest["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["type"] == "q8_0");
        Vec::from_iter(tensors.map(|tensor| tensor["sha256"].clone()))
    };
    assert!(blocks(&made).len() > 30 && blocks(&made) == blocks(&back));
    assert_eq!(back["provenance"]["recipe"]["source_gguf"], json!({"file": "tiny-Q8_0.gguf", "type": "q8_0"}));
    assert!(user.run("convert files -o back")[1].contains("already there"));
    user.refused("convert files -o files/tiny-Q8_0.gguf --force", 2, "is an input");
    user.run("keygen -o keys");
    user.run("publish back --to ./out --sign keys/private.pem --license mit");
    assert!(
        fs::read_to_string(user.path("out/README.md"))
            .unwrap()
            .contains("`tiny-Q8_0.gguf`, which is mostly `q8_0`, repacked")
    );
    assert_eq!(
        user.run(&format!("run out --key keys/public.pem {GREEDY}"))[0],
        user.run(&format!("run made {GREEDY}"))[0]
    );
}

#[test]
fn a_wide_file_is_a_source_to_quantize_and_a_narrow_one_is_not() {
    let user = with_gguf();
    let made = user.json(&format!("quantize files -o small --type q4_k {QUICKLY}"));
    assert!((1e-4..0.5).contains(&made["quality"]["kld"].as_f64().unwrap()), "{made}");
    assert!(user.run("inspect small")[0].contains("tiny-Q8_0.gguf, mostly q8_0"));
    // It finds its source again.
    assert!(
        (user.json("eval --chunks 1")["kld"].as_f64().unwrap() / made["quality"]["kld"].as_f64().unwrap() - 1.0).abs()
            < 0.2
    );
    user.run("export small -o small.gguf");
    for command in ["quantize small.gguf", "quantize small", "quantize made", "convert small"] {
        user.refused(command, 1, "already quantized");
    }
    user.run("export tiny -o wide.gguf --no-mtp");
    user.run("quantize wide.gguf --mtp-from small.gguf --type q8_0");
    // The base is the source of the previous command.
    assert!(user.json("eval small.gguf --chunks 1")["kld"].as_f64().unwrap() > 1e-4);
    user.edit("wide.gguf", |bytes| {
        let middle = bytes.len() / 64 * 32;
        bytes[middle..][..4].fill(0xff);
    });
    for command in ["convert wide.gguf", "quantize wide.gguf --type q8_0 -o new"] {
        user.refused(command, 1, "holds a NaN");
    }
}

#[test]
fn q8_0_needs_no_calibration_unless_some_is_asked_for() {
    let user = User::with_checkpoint();
    let planned = user.json("quantize tiny --type q8_0 --set ^output|token_embd=bf16 --dry-run");
    let made = user.json("quantize tiny --type q8_0 --set ^output|token_embd=bf16");
    assert_eq!((&planned["calibration_tokens"], &planned["language_bytes"]), (&json!(0), &made["language_bytes"]));
    assert!(made["calibration"].is_null() && made["quality"].is_null());
    let measured = user.json("quantize tiny --type q8_0 --eval-chunks 1 -o measured");
    assert!(measured["calibration"].is_null() && (1e-7..5e-3).contains(&measured["quality"]["kld"].as_f64().unwrap()));
    for asking in ["--calibration-tokens 300", "--set attn_v=q4_k", "--effort max"] {
        assert_ne!(user.json(&format!("quantize tiny --type q8_0 {asking} -o new --dry-run"))["calibration_tokens"], 0);
    }
}

/// Makes the checkpoint in `tiny` look like the work of another quantizer.
pub fn requantize(user: &User, method: &str) {
    user.edit("tiny/config.json", |bytes| {
        let mut config: Value = serde_json::from_slice(bytes).unwrap();
        config["quantization_config"] = json!({"quant_method": method, "bits": 4});
        *bytes = config.to_string().into();
    });
}

#[test]
fn another_quantizers_folder_gets_the_command_for_its_size() {
    let user = User::with_checkpoint();
    let language_bytes = user.json("quantize tiny --type bf16 --dry-run")["language_bytes"].as_f64().unwrap();
    fs::write(user.path("tiny/quantize_config.json"), "{}").unwrap();
    fs::rename(user.path("tiny/model.safetensors"), user.path("tiny/gptq_model-4bit-128g.safetensors")).unwrap();
    user.refused("serve tiny --port 0", 1, "`qconv quantize BASE --size 12.");
    fs::write(user.path("tiny/README.md"), "\u{feff}---\r\nbase_model:\r\n- test/base\r\n---\r\n").unwrap();
    for (method, command) in [("exl2", "run"), ("exl3", "plan"), ("gptq", "quantize"), ("awq", "convert")] {
        fs::copy(in_tests("fixtures/tiny-dense/config.json"), user.path("tiny/config.json")).unwrap();
        requantize(&user, method);
        user.edit("tiny/config.json", |bytes| drop(bytes.splice(..0, "\u{feff}".bytes())));
        let [_, logged] = finish(&mut user.qconv(&format!("{command} tiny")), 1);
        let size = logged.split_once("`qconv quantize test/base --size ").unwrap_or_else(|| panic!("{logged}")).1;
        let mebibytes: f64 = size.split_once("MiB").unwrap().0.parse().unwrap();
        assert_eq!(size.contains("--codec trellis"), method == "exl3", "{logged}");
        assert!(logged.contains(method) && (mebibytes * 1048576.0 / language_bytes - 1.0).abs() < 0.02, "{logged}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn gpus_are_held_to_the_cpus_answers_which_are_recorded_once_for_a_file() {
    const RECORDING: &str = "recording the CPU's answers";
    let user = User::with_model();
    user.run("export small -o a.gguf");
    let reply = |model: &str| format!("run {model} --prompt a --temperature 0 --max-tokens 2 --context 256");
    assert!(!user.run(&reply("a.gguf"))[1].contains(RECORDING));
    let user = user.on(emulated("86:512"));
    assert!(user.run(&reply("a.gguf"))[1].contains(RECORDING));
    fs::rename(user.path("a.gguf"), user.path("b.gguf")).unwrap();

    // A record that the GPU cannot match stands for a GPU that cannot match the record.
    let record = user.path("home/fingerprints").read_dir().unwrap().next().unwrap().unwrap().path();
    let mut answers: Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    answers["layers"][2]["rms"].as_array_mut().unwrap().fill(json!(1e3));
    fs::write(record, answers.to_string()).unwrap();
    let [_, logged] = finish(&mut user.qconv(&reply("b.gguf")), 1);
    assert!(logged.contains("layer 2 does not give the answer") && !logged.contains(RECORDING), "{logged}");
    user.edit("b.gguf", |bytes| bytes.extend([0; 32]));
    assert!(user.run(&reply("b.gguf"))[1].contains(RECORDING));
}
