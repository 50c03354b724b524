//! What a request gets for the settings that it leaves out.

use std::fs;

use qconv_convert::Checkpoint;
use qconv_serve::{RequestDefaults, ServerOptions};
use serde_json::{Value, json};

use crate::server::{SHARED, Server, config, fixture, service};
use crate::{CHAT, MESSAGES, RESPONSES, ask, with};

/// Serves a copy of the fixture that is unsure of every token, so that each setting shows in its replies.
fn serve(generation_config: Value, template_opening: &str) -> Server {
    let copy = tempfile::tempdir().unwrap();
    for file in fixture().read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        fs::write(copy.path().join(file.file_name().unwrap()), fs::read(file).unwrap()).unwrap();
    }
    let edit = |name: &str, change: &dyn Fn(String) -> String| {
        let path = copy.path().join(name);
        fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
    };
    edit("config.json", &|text| text.replace("1e-06", "0.01"));
    edit("generation_config.json", &|_| generation_config.to_string());
    edit("chat_template.jinja", &|text| format!("{template_opening}{text}"));
    Server::start(service(&Checkpoint::open(copy.path()).unwrap(), config()), Default::default())
}

fn sampled(server: &Server, thinks: bool, settings: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hello!"}]);
    let request =
        json!({"messages": messages, "enable_thinking": thinks, "seed": 1, "max_tokens": 48, "ignore_eos": true});
    server.post(CHAT, &with(request, settings)).json(200)["choices"].take()
}

#[track_caller]
fn assert_defaults(server: &Server, thinks: bool, expected: Value) {
    let by_default = sampled(server, thinks, json!({}));
    assert_eq!(by_default, sampled(server, thinks, expected));
    for other in [json!({"presence_penalty": 0}), json!({"top_k": 0}), json!({"top_p": 0.6}), json!({"temperature": 2})]
    {
        assert_ne!(by_default, sampled(server, thinks, other.clone()), "{other}");
    }
}

#[test]
fn what_the_generation_config_lacks_comes_from_qwens_cards() {
    let bare = serve(json!({"eos_token_id": 1982, "transformers_version": "5.2.0"}), "");
    assert_defaults(&bare, true, json!({"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}));
    assert_defaults(&bare, false, json!({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}));
    let partial = serve(json!({"temperature": 0.5}), "");
    assert_defaults(&partial, false, json!({"temperature": 0.5, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}));
}

#[test]
fn a_greedy_reply_has_no_penalty_unless_it_asks() {
    let server = serve(json!({"do_sample": false}), "");
    let greedy = sampled(&server, false, json!({}));
    assert_eq!(greedy, sampled(&server, false, json!({"temperature": 0, "presence_penalty": 0})));
    assert_ne!(greedy, sampled(&server, false, json!({"presence_penalty": 1.5})));
}

#[test]
fn a_small_model_whose_template_does_not_think_is_followed() {
    let small = serve(json!({}), "{%- set enable_thinking = enable_thinking is true %}");
    assert_defaults(&small, false, json!({"temperature": 1, "top_k": 20, "top_p": 1, "presence_penalty": 2}));
    let thinks = |server: &Server| server.get("/v1/models").json(200)["data"][0]["thinks_by_default"].take();
    assert_eq!([thinks(&small), thinks(&SHARED)], [false, true]);
}

#[test]
fn the_servers_defaults_yield_to_the_request_in_every_dialect() {
    let with_defaults = |fields: Value| {
        let defaults = RequestDefaults::new(serde_json::from_value(fields).unwrap()).unwrap();
        Server::with(config(), ServerOptions { defaults, ..Default::default() })
    };
    let fields = json!({"temperature": 2, "top_k": 0, "seed": 3, "max_tokens": 9, "enable_thinking": false});
    let server = with_defaults(fields.clone());
    let bare = json!({"messages": [{"role": "user", "content": "Hello!"}]});
    let choices = |server: &Server, request: Value| server.post(CHAT, &request).json(200)["choices"].take();
    assert_eq!(choices(&server, bare.clone()), choices(&SHARED, with(bare.clone(), fields)));
    let own = ask("Hello!", json!({"max_completion_tokens": 12, "thinking": {"type": "enabled"}}));
    assert_eq!(choices(&server, own.clone()), choices(&SHARED, own));
    let response = server.post(RESPONSES, &json!({"input": "Hello!", "ignore_eos": true})).json(200);
    assert_eq!((&response["usage"]["output_tokens"], &response["output"][0]["type"]), (&json!(9), &json!("message")));

    let thinker = with_defaults(json!({"reasoning": {"effort": "low"}, "temperature": 0, "max_tokens": 4}));
    let kind = |request: Value| thinker.post(MESSAGES, &request).json(200)["content"][0]["type"].take();
    assert_eq!([kind(bare.clone()), kind(with(bare, json!({"thinking": {"type": "disabled"}})))], ["thinking", "text"]);
}
