//! `quantize --codec trellis`, and what the other commands make of its artifacts.

use qconv_test_gpus::{emulated, is_exhaustive};

use crate::gpus::{check_chats, recorded_chats};
use crate::peers::{check_against_llama_perplexity, copy_text, python, record_base, with_shared};
use crate::server::Server;
use crate::*;

fn with_frozen() -> User {
    let user = User::new();
    user.copy(&in_tests("fixtures/format-1-trellis"), "old");
    user
}

#[test]
fn the_frozen_artifact_opens_and_leaves_qconv_only_dequantized() {
    let user = with_frozen();
    user.run("verify old");
    assert_eq!(user.json("inspect")["requires"], serde_json::json!(["trellis"]));
    // Loading checks the fingerprint.
    assert_eq!(user.json("run --prompt Hi --max-tokens 2 --temperature 0")["usage"]["completion_tokens"], 2);
    for command in ["export -o a.gguf", "export --format compressed-tensors -o a", "publish --gguf --to ./a"] {
        user.refused(command, 1, "no trellis-coded types");
    }
    assert!(!user.path("a.gguf").exists() && !user.path("a").exists());
    user.run("export --dequantize --format compressed-tensors -o checkpoint");
    user.run("export --dequantize -o a.gguf");
    for base in ["a.gguf", "checkpoint"] {
        let kld = user.json(&format!("eval old --base {base} --chunks 1"))["kld"].as_f64().unwrap();
        assert!(kld < 0.001, "{base}: {kld}");
    }
}

#[test]
fn the_codec_comes_from_a_flag_or_a_recipe_and_is_advised_where_it_wins() {
    let user = User::with_checkpoint();
    let advises = |command: &str| user.run(command)[1].contains("--codec trellis");
    for command in ["quantize tiny --dry-run", "plan tiny --gpu-memory 1GiB"] {
        assert!(advises(&format!("{command} --bits 4")) && !advises(&format!("{command} --bits 8")), "{command}");
        assert!(!advises(&format!("{command} --bits 2 --codec trellis")), "{command}");
        user.refused(&format!("{command} --bits 2"), 2, "add --codec trellis");
    }
    user.refused("quantize tiny --bits 1.9 --codec trellis", 2, "--bits 2.00");
    user.refused("quantize tiny --codec exl3", 2, "use gguf or trellis");
    user.refused("quantize tiny --codec trellis --type q4_k", 2, "not a type of --codec trellis");
    user.refused("quantize tiny --codec gguf --type trellis4", 2, "not a type of --codec gguf");

    fs::write(user.path("qconv.toml"), "codec = 'Trellis'\nbits = 2").unwrap();
    user.run("quantize tiny --type q4_k --dry-run");
    let made = user.json(&format!("quantize tiny {QUICKLY}"));
    assert!((1.98..=2.0).contains(&made["bits_per_weight"].as_f64().unwrap()), "{made}");
    assert!(made["path"].as_str().unwrap().ends_with("tiny-2bit-trellis-fast"), "{made}");
    user.run("publish --to ./release");
    let card = fs::read_to_string(user.path("release/README.md")).unwrap();
    assert!(card.contains("--codec trellis") && card.contains("only qconv runs"), "{card}");
}

#[test]
fn rules_that_take_the_budget_do_not_push_the_other_matrices_down_to_one_bit() {
    let user = User::with_checkpoint();
    let command = "quantize tiny --set ffn=q8_0";
    let refusal = |options: &str| finish(&mut user.qconv(&format!("{command} {options}")), 2)[1].clone();
    let error = refusal("--bits 2.4 --codec trellis");
    let least = error.rsplit("--bits ").next().unwrap().trim();
    assert!(refusal(&format!("--bits {least}")).contains("add --codec trellis"));
    assert!(!refusal("--bits 2.4").contains("--codec"));

    user.run(&format!("{command} --bits {least} --codec trellis -o small {QUICKLY}"));
    let manifest = user.json("inspect small");
    let (mut bits, mut weights) = (0, 0);
    for tensor in manifest["tensors"].as_array().unwrap() {
        if let Some(width) = tensor["type"].as_str().unwrap().strip_prefix("trellis") {
            let count: u64 = tensor["shape"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap()).product();
            bits += width.parse::<u64>().unwrap() * count;
            weights += count;
        }
    }
    assert!(2 * bits > 3 * weights, "{bits} bits for {weights} weights");
}

#[test]
fn a_plan_allows_for_the_padding_of_short_blocks() {
    let user = with_frozen();
    let weights = |options: &str| {
        user.json(&format!("plan old --gpu-memory 1GiB {options}"))["devices"][0]["weights"].as_f64().unwrap()
    };
    // Its rows of 320, 128 and 64 weights take 512, 256 and 256.
    assert!((1.6..2.0).contains(&(weights("--bits 5 --codec trellis") / weights("--bits 5 --codec gguf"))));
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn a_reader_written_from_the_manual_decodes_the_same_weights() {
    let user = with_frozen();
    user.run("export old --dequantize -o old.gguf");
    print!("{}", finish(python(&user, "peers/numpy_trellis.py").args(["old", "old.gguf"]), 0)[0]);
    finish(python(&user, "peers/numpy_reader.py").arg("old"), 0);
}

#[test]
#[ignore = "needs NVRTC, QCONV_SHARED, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn at_3_5_bits_both_models_give_their_chats_on_the_cpu_and_on_two_gpus() {
    for name in ["tiny-dense", "tiny-moe"] {
        let (user, chats) = with_shared(name);
        let made =
            user.json("quantize tiny -o small --codec trellis --bits 3.5 --calibration-tokens 4096 --eval-chunks 4");
        let [ours, source] =
            ["mtp_acceptance", "base_mtp_acceptance"].map(|field| made["quality"][field].as_f64().unwrap());
        println!("{name}: {}", made["quality"]);
        assert!(ours > source - 0.05, "{name}: {ours} against {source}");
        let server = Server::start(&user, "small --draft 2");
        print!("{}", finish(python(&user, "clients/openai_chats.py").args([&server.url, "--chats"]).arg(&chats), 0)[0]);
        if name == "tiny-dense" {
            copy_text(&user);
            user.run("export tiny -o base.gguf --no-mtp");
            user.run("export small --dequantize -o small.gguf");
            record_base(&user, 2);
            let ours = user.json("eval small --base tiny --text text/evaluation.txt --chunks 2");
            check_against_llama_perplexity(&user, "small.gguf", &ours);
        }
        let chats = recorded_chats(&chats);
        let chats = &chats[..if is_exhaustive() { chats.len() } else { 1 }];
        let on_cpu = check_chats(&server, chats);
        let user = user.on(emulated("86:256,70:256"));
        let server = Server::start(&user, "small --device cuda:0,1 --context 1024 --draft 2 --image-tokens 0");
        let on_gpus = check_chats(&server, chats);
        println!("{name}: {on_gpus} drafts accepted on the GPUs, and {on_cpu} on the CPU");
        assert!(on_cpu > 0 && 100 * on_gpus >= 97 * on_cpu, "{name}");
    }
}
