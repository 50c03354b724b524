//! Wrong calls, damaged files and refusals.

use std::net::TcpListener;

use qconv_test_hub::TestHub;

use crate::*;

const SHARD: &str = "exact/qconv-00001-of-00001.safetensors";

#[test]
fn wrong_calls_exit_with_2() {
    let user = User::with_checkpoint();
    for (arguments, cause) in [
        ("quantize tiny --bits 4 --type q4_k", "cannot be used with"),
        ("quantize tiny --bits 1", "smallest possible file"),
        ("quantize tiny --bits NaN", "no size"),
        ("quantize tiny --size 4furlongs", "such as 16GiB"),
        ("quantize tiny --type q7", "q4_k"),
        ("quantize tiny --set nothing=q8_0", "matches no tensor"),
        ("quantize tiny --set (=q8_0", "REGEX=TYPE"),
        ("quantize tiny --calibration-length 1", "1 tokens long"),
        ("quantize ./absent", "no folder `./absent`"),
        ("pull a/b/c", "does not name a model"),
        ("run tiny --threads 0", "--threads"),
        ("run tiny --device tpu", "not a device"),
        ("run tiny --draft 99", "0 to 8"),
        ("run tiny --temperature=-1 --prompt Hi", "temperature"),
        ("serve tiny --port 0 --allow-origin chat.example", "not a web origin"),
        ("inspect tiny", "not an artifact"),
    ] {
        user.refused(arguments, 2, cause);
    }
    assert!(!user.path("home/models").exists());
}

#[test]
fn what_is_in_the_way_stays_unless_forced() {
    let user = User::with_checkpoint();
    user.run("convert tiny -o exact");
    let quantize = format!("quantize tiny --type q8_0 {QUICKLY} -o");
    user.refused(&format!("{quantize} exact"), 1, "a different artifact");
    user.refused(&format!("{quantize} tiny --force"), 2, "is an input");
    user.refused("quantize exact -o exact --force", 2, "is an input");
    assert_eq!(user.json("eval exact --base tiny --chunks 1")["kld"], 0.0);
    assert!(user.json(&format!("{quantize} exact --force"))["bits_per_weight"].as_f64() < Some(9.0));

    fs::write(user.path("notes"), "mine").unwrap();
    for command in ["inspect --html", "export -o", "calibrate --calibration-tokens 64 -o"] {
        user.refused(&format!("{command} notes"), 1, "--force");
    }
    assert_eq!(fs::read_to_string(user.path("notes")).unwrap(), "mine");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    user.refused(&format!("serve --port {}", taken.local_addr().unwrap().port()), 1, "cannot listen");
}

#[test]
fn one_flipped_bit_is_named_and_repeating_the_command_repairs_it() {
    let user = User::with_checkpoint();
    user.run("convert tiny -o exact");
    let tensor = user.json("inspect")["tensors"][7].clone();
    user.edit(SHARD, |bytes| bytes[tensor["offset"].as_u64().unwrap() as usize] ^= 1);
    for command in ["verify", "serve --port 0 --skip-check", "export -o out.gguf", "quantize exact -o out", "eval"] {
        user.refused(command, 1, tensor["name"].as_str().unwrap());
    }
    user.run("convert tiny -o exact");
    user.run("verify");
}

/// Changes the manifest as a writer would, with its hash.
fn rewrite_manifest(user: &User, change: impl FnOnce(&mut Value)) {
    let hash = |bytes: &[u8]| qconv_format::hash_reader(bytes, |_| {}).unwrap();
    user.edit("exact/qconv.json", |bytes| {
        let old = hash(bytes);
        let mut manifest = serde_json::from_slice(bytes).unwrap();
        change(&mut manifest);
        *bytes = manifest.to_string().into();
        user.edit("exact/SHA256SUMS", |sums| *sums = String::from_utf8_lossy(sums).replace(&old, &hash(bytes)).into());
    });
}

#[test]
fn a_model_that_gives_other_answers_than_recorded_or_needs_a_newer_reader_is_refused() {
    let user = User::with_checkpoint();
    user.run("convert tiny -o exact");
    rewrite_manifest(&user, |manifest| manifest["fingerprint"]["layers"].as_array_mut().unwrap().swap(1, 3));
    user.refused("serve --port 0", 1, "layer 1");
    rewrite_manifest(&user, |manifest| manifest["fingerprint"]["mtp_layer"] = Value::Null);
    user.refused("serve --port 0", 1, "no record of its MTP head");
    user.run("run --skip-check --prompt Hi --max-tokens 1");
    rewrite_manifest(&user, |manifest| manifest["requires"] = ["lattice"].into());
    user.refused("serve --port 0", 1, "lattice");
    rewrite_manifest(&user, |manifest| manifest["format_version"] = 2.into());
    user.refused("inspect", 1, "version 2");
}

#[test]
fn a_hub_is_not_asked_for_weights_that_cannot_be_used_and_the_token_stays_secret() {
    let hub = TestHub::start();
    let mut user = User::new();
    hub.add_repo("test/other", [("config.json", r#"{"model_type": "mamba"}"#), ("model.safetensors", "weights")]);
    user.variables = vec![("HF_ENDPOINT", hub.url().into()), ("HF_TOKEN", "hf_secret".into())];
    user.refused("pull test/other", 1, "mamba");
    assert!(hub.requests("model.safetensors").is_empty());
    hub.require_token("hf_another");
    let [_, logged] = finish(&mut user.qconv("quantize test/other"), 1);
    assert!(logged.contains("401") && !logged.contains("hf_secret"), "{logged}");
}

#[test]
fn a_nan_weight_is_named_and_leaves_no_artifact() {
    let user = User::with_checkpoint();
    user.edit("tiny/model.safetensors", |bytes| {
        let tensors = safetensors::SafeTensors::deserialize(bytes).unwrap();
        let tensor = tensors.tensor("model.language_model.layers.2.mlp.up_proj.weight").unwrap();
        let start = tensor.data().as_ptr().addr() - bytes.as_ptr().addr();
        bytes[start..][..2].fill(0xff);
    });
    for command in ["convert tiny -o out", &format!("quantize tiny -o out {QUICKLY}"), "run tiny --prompt Hi"] {
        user.refused(command, 1, "layers.2.mlp.up_proj");
    }
    assert!(!user.path("out").exists());
}
