//! The binary on emulated CUDA GPUs, and without any.

use std::fs;
use std::path::Path;

use qconv_test_gpus::{emulated, is_exhaustive};
use qconv_test_hub::TestHub;
use serde_json::{Value, json};

use crate::publish::{SHARD, online, publisher, reader};
use crate::server::Server;
use crate::{QUICKLY, User, setting};

impl User {
    pub(crate) fn on(self, gpus: qconv_test_gpus::Gpus) -> Self {
        Self { gpus: Some(gpus), ..self }
    }

    /// With a small quantized mixture of experts in `small`.
    pub(crate) fn with_model() -> Self {
        let user = Self::new();
        user.run("generate tiny-moe --layers 4 -o source");
        user.run(&format!("quantize source -o small --type q4_k {QUICKLY}"));
        user
    }
}

pub(crate) const REPLY: &str = "run small --prompt a --temperature 0 --max-tokens 3 --context 256";

#[test]
fn a_plan_needs_only_a_config_and_fit_follows_it() {
    let user = User::with_checkpoint();
    fs::create_dir(user.path("bare")).unwrap();
    fs::copy(user.path("tiny/config.json"), user.path("bare/config.json")).unwrap();
    let plan = user.json("plan bare --gpu-memory 1GiB,0.5GiB --context 1000");
    assert_eq!((&plan["context"], &plan["devices"][1]["memory"]), (&json!(1000), &json!(1 << 29)));
    assert!(user.run("plan bare --gpu-memory 1GiB")[0].contains("embedding, output, layers 0-3"));
    let plan = user.json("plan bare --gpu-memory 1GiB --gpu-margin 16MiB --kv-cache q4");
    assert_eq!(plan["devices"][0]["margin"], 16 << 20);
    user.refused("plan bare --gpu-memory 1GiB --gpu-margin 2GiB", 1, "1.00 GiB is free");
    user.refused("plan bare --device cpu", 2, "no GPU to plan for");
    user.refused("plan bare --gpu-memory 1MiB", 1, "1.0 MiB is free");
    user.refused("run tiny --device cpu --gpu-memory 1GiB", 2, "1 sizes for 0 GPUs");

    let server = "--context 256 --parallel 1";
    let gpu =
        user.json(&format!("plan tiny --bits 5 --gpu-memory 1GiB --prompt-cache 0 {server}"))["devices"][0].clone();
    let needed: u64 = ["weights", "mtp_head", "vision", "kv_pages", "states", "scratch"]
        .iter()
        .map(|part| gpu[part].as_u64().unwrap())
        .sum();
    let server = format!("--gpu-memory {} --prompt-cache 0 {server}", needed * 8 / 7);
    let bits =
        user.json(&format!("quantize tiny -o fitted --fit {server} {QUICKLY}"))["bits_per_weight"].as_f64().unwrap();
    assert!((4.5..5.0).contains(&bits), "{bits}");
    assert_eq!(user.json(&format!("plan fitted {server}"))["devices"].as_array().unwrap().len(), 1);
}

#[test]
fn a_published_model_is_planned_from_its_manifest() {
    let hub = TestHub::start();
    let user = online(&hub, publisher());
    let [pinned, _] = user.run("publish made --to test/small");
    let expected = user.json("plan made --gpu-memory 1GiB");
    let other = reader(&hub, &user);
    hub.clear_requests();
    for name in ["test/small", pinned.trim()] {
        assert_eq!(other.json(&format!("plan {name} --gpu-memory 1GiB")), expected);
    }
    assert!(hub.requests(SHARD).is_empty());
    assert_ne!(user.json("plan made --gpu-memory 1GiB --bits 16"), expected);
}

#[test]
#[ignore = "needs NVRTC"]
fn wrong_gpus_are_explained() {
    let user = User::with_model().on(emulated("86:256,70:128"));
    user.refused(&format!("{REPLY} --device cuda:2"), 1, "the GPUs are cuda:0 (");
    let cramped = format!("{REPLY} --device cuda:0 --gpu-memory 2MiB");
    user.refused(&cramped, 1, "2.0 MiB is free");
    user.refused(&cramped, 1, "would fit: --draft 0");
    user.run(&format!("{cramped} --draft 0 --skip-check"));
    user.refused(&format!("{REPLY} --split tensor"), 1, "use --split layer");
}

#[test]
#[ignore = "needs NVRTC"]
fn faulty_links_and_gpus_are_caught_at_start_up() {
    let user = User::with_model();
    let two = format!("{REPLY} --device cuda:0,1");
    let expected = user.run(REPLY)[0].clone();
    let gpus = emulated("86:64,70:128").with("EMULATED_PEERS", "1");
    let user = user.on(gpus.clone().with("EMULATED_FAULT", "link-zeros"));
    let [printed, logged] = user.run(&two);
    assert!(printed == expected && logged.contains("from cuda:0 to cuda:1 arrive damaged"), "{logged}");
    user.on(gpus.with("EMULATED_FAULT", "miscompute:1:matvec")).refused(&two, 1, "error: on cuda:1 (");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_graph_that_cannot_be_made_costs_one_warning_and_no_result() {
    let user = User::with_model();
    let reply = "run small --prompt a --temperature 0 --max-tokens 6 --context 256 --draft 0";
    let expected = user.run(reply)[0].clone();
    let [printed, logged] =
        user.on(emulated("86:256").with("EMULATED_FAULT", "capture")).run(&format!("{reply} --skip-check"));
    assert!(printed == expected && logged.matches("cannot make a CUDA graph").count() == 1, "{logged}");
}

#[test]
#[ignore = "needs NVRTC"]
fn after_a_sticky_error_health_fails_and_the_server_exits() {
    let user = User::with_model().on(emulated("86:256").with("EMULATED_FAULT", "sticky:300"));
    let mut server = Server::start(&user, "small --device cuda:0 --context 256 --skip-check");
    let reply = server.send("completions", &json!({"prompt": "a", "max_tokens": 100, "ignore_eos": true}));
    assert!(reply.status().is_server_error() && reply.text().unwrap().contains("ILLEGAL_ADDRESS"));
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    assert!(client.get(server.url.replace("/v1", "/health")).send().map_or(true, |health| health.status() == 503));
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
}

/// Two short ones, or all without images.
pub(crate) fn recorded_chats(path: &Path) -> Vec<Value> {
    let mut chats: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    chats.retain(|chat| match chat["name"].as_str().unwrap() {
        "thinking_off" | "multi_turn_first" => true,
        name => is_exhaustive() && !name.starts_with("image"),
    });
    chats
}

/// Gives the drafts that were accepted. The prompts are the recorded ids, so that the template plays no part.
#[track_caller]
pub(crate) fn check_chats(server: &Server, chats: &[Value]) -> u64 {
    let prompts: Vec<&Value> = chats.iter().map(|chat| &chat["prompt_ids"]).collect();
    let reply = server.post("completions", &json!({"prompt": prompts, "temperature": 0, "max_tokens": 200}));
    for (chat, choice) in chats.iter().zip(reply["choices"].as_array().unwrap()) {
        assert_eq!(choice["text"], chat["completion"].as_str().unwrap().trim_end_matches("<|im_end|>"));
    }
    reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64().unwrap()
}

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn the_tiny_models_chats_are_reproduced_with_and_without_drafts_alone_and_batched() {
    for name in ["tiny-dense", "tiny-moe"] {
        let user = User::new();
        let folder = setting("QCONV_SHARED").join("models").join(name);
        user.run(&format!("quantize {} -o small --type q8_0 {QUICKLY}", folder.display()));
        let chats = recorded_chats(&folder.join("expected/chats.json"));
        let user = user.on(emulated("86:512"));
        let options = "small --device cuda:0 --context 1024";
        let server = Server::start(&user, &format!("{options} --draft 3 --parallel 8"));
        assert!(chats.len() >= 2 && check_chats(&server, &chats) > 0);
        check_chats(&server, &chats[..1]);
        let server = Server::start(&user, &format!("{options} --draft 0 --skip-check"));
        assert_eq!(check_chats(&server, &chats[..1]) + check_chats(&server, &chats[..2]), 0);
    }
}
