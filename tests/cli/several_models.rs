//! `qconv serve` with several models, and with defaults of its own.

use qconv_test_gpus::emulated;
use qconv_test_hub::TestHub;
use serde_json::json;

use crate::publish::{SHARD, online, publisher, wait_until};
use crate::server::Server;
use crate::*;

fn chat(server: &Server, model: &str) -> (u16, Value) {
    let messages = json!([{"role": "user", "content": "A private question"}]);
    let response = server.send("chat/completions", &json!({"model": model, "messages": messages, "max_tokens": 3}));
    (response.status().as_u16(), response.json().unwrap())
}

fn loaded(server: &Server) -> Vec<Value> {
    server.get("models")["data"].as_array().unwrap().iter().map(|model| model["loaded"].clone()).collect()
}

#[test]
fn models_load_on_demand_and_a_damaged_one_fails_alone() {
    let user = publisher();
    user.copy(&user.path("made"), "damaged");
    user.edit(&format!("damaged/{SHARD}"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    user.copy(&in_tests("fixtures/tiny-dense"), "tiny");
    fs::create_dir(user.path("empty")).unwrap();
    let script = "exec $0 serve empty tiny made damaged --context 512 --image-tokens 0 --port 0 --json 2>log";
    let server = Server::spawn(user.shell(script));
    assert_eq!(server.greeting["models"], json!(["empty", "tiny", "made", "damaged"]));
    let tiny = server.get("models/tiny");
    assert_eq!((&tiny["loaded"], &tiny["max_model_len"]), (&json!(false), &json!(512)));
    assert_eq!(tiny["features"], json!(["completion", "chat", "reasoning", "tools", "infill"]));

    let statuses = ["tiny", "damaged", "empty", "other", "made"].map(|model| chat(&server, model).0);
    assert_eq!(statuses, [200, 500, 500, 404, 200]);
    assert_eq!(loaded(&server), [false, true, true, false]);
    let grammar = json!({"prompt": "A private question", "regex": "(private"});
    assert_eq!(server.send("completions", &grammar).status(), 400);

    let log = fs::read_to_string(user.path("log")).unwrap();
    for part in [
        "loaded tiny in ",
        " prompt tokens (0 cached) at ",
        ", 3 generated at ",
        " drafts accepted",
        "cannot load `damaged`",
        "POST /v1/chat/completions refused with 404 model_not_found: this server has no model `other`",
        "POST /v1/completions refused with 400 invalid_value: `regex` cannot be enforced\n",
    ] {
        assert!(log.contains(part), "{part} is not in {log}");
    }
    assert!(!log.contains("private"), "{log}");
    user.refused("serve tiny made --name one", 2, "2 models and 1 names");
    user.refused("serve tiny tiny --port 0", 2, "two models have the name `tiny`");
    user.refused("serve tiny nothing --port 0", 2, "there is no folder `nothing`");
}

#[test]
fn all_that_is_listed_is_served_without_the_hub() {
    let hub = TestHub::start();
    let user = online(&hub, publisher());
    user.refused("serve --all --port 0", 1, "no model to serve");
    hub.add_folder("test/tiny", in_tests("fixtures/tiny-dense"));
    user.run("publish made --to test/small");
    user.run("pull test/small");
    user.run("convert test/tiny -o home/models/own");
    hub.clear_requests();
    let server = Server::start(&user, "--all --max-loaded 1 --image-tokens 0");
    assert_eq!(server.greeting["models"], json!(["own", "test/small", "test/tiny"]));
    assert_eq!(["test/small", "test/tiny"].map(|model| chat(&server, model).0), [200, 200]);
    assert_eq!(loaded(&server), [false, false, true]);
    let embedding = server.send("embeddings", &json!({"model": "own", "input": "a"}));
    assert_eq!((embedding.status().as_u16(), loaded(&server)), (400, vec![json!(false), json!(false), json!(true)]));
    user.run("rm test/small");
    let (status, refusal) = chat(&server, "test/small");
    assert!(status == 500 && refusal.to_string().contains("not in the cache"), "{refusal}");
    assert_eq!(hub.requests("").len(), 0);
}

#[test]
fn loading_again_asks_the_hub_for_no_borrowed_part() {
    let hub = TestHub::start();
    let user = online(&hub, User::with_checkpoint());
    hub.add_folder("test/tiny", user.path("tiny"));
    let server = Server::start(&user, "tiny --mtp-from test/tiny --idle-unload 1 --image-tokens 0");
    hub.clear_requests();
    wait_until(|| loaded(&server) == [false]);
    assert_eq!((chat(&server, "tiny").0, hub.requests("").len()), (200, 0));
}

#[test]
fn flags_overrule_the_file_and_replace_the_name_and_the_template() {
    let user = User::with_checkpoint();
    let file = "[serve.defaults]\ntemperature = 2\ntop_k = 7\nenable_thinking = true\n";
    fs::write(user.path("qconv.toml"), file).unwrap();
    let template = "\u{FEFF}{{ messages[0].content }}\r\n{{ enable_thinking }}";
    fs::write(user.path("own.jinja"), template).unwrap();
    let flags = "tiny --image-tokens 0 --name mine --chat-template own.jinja --temperature 0.3 --reasoning off";
    let server = Server::start(&user, flags);
    let model = server.get("models/any");
    assert_eq!((&model["id"], &model["thinks_by_default"]), (&json!("mine"), &json!(false)));
    assert_eq!([&model["default_settings"]["temperature"], &model["default_settings"]["top_k"]], [0.3, 7.0]);
    let tokens = server.post("../tokenize", &json!({"messages": [{"role": "user", "content": "Hi"}]}));
    assert_eq!(server.post("../detokenize", &tokens)["prompt"], "Hi\nFalse");

    fs::write(user.path("qconv.toml"), "[serve.defaults]\ntemprature = 2\n").unwrap();
    user.refused("serve tiny --port 0", 2, "did you mean `temperature`?");
}

#[test]
#[ignore = "needs QCONV_NVRTC"]
fn a_gpu_holds_two_models_only_if_each_gets_its_whole_context() {
    let user = User::with_model();
    user.copy(&user.path("small"), "other");
    let options = "--context 256 --parallel 1 --prompt-cache 0 --skip-check --draft 0 --image-tokens 0";
    let gpu = user.json(&format!("plan small --gpu-memory 1GiB {}", options.replace("--skip-check", "")))["devices"][0]
        .take();
    let parts = ["weights", "mtp_head", "vision", "kv_pages", "states", "scratch"];
    let needed: u64 = parts.iter().map(|part| gpu[part].as_u64().unwrap()).sum();
    let mut user = user;
    let limited = format!("--gpu-memory {}", needed * 3 / 2);
    for (halves, limit, expected) in [(3, "", [false, true]), (6, "", [true, true]), (6, &limited, [false, true])] {
        user = user.on(emulated(&format!("86:{}", (needed * halves / 2) >> 20)));
        let server = Server::start(&user, &format!("small other --device cuda {options} {limit}"));
        let request = |model| json!({"model": model, "prompt": [1], "max_tokens": 1, "temperature": 0});
        let [first, second] = ["small", "other"].map(|model| server.post("completions", &request(model)));
        assert_eq!(first["choices"], second["choices"]);
        assert_eq!(loaded(&server), expected);
    }
}
