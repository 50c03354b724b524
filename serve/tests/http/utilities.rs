//! Tokens, metrics, timings, properties and the OpenAPI document.

use qconv_serve::ServerOptions;
use qconv_serve::engine::EngineConfig;
use serde_json::json;

use crate::client::Response;
use crate::server::{SHARED, Server, config, fixture};
use crate::{CAPITAL, CHAT, MESSAGES, RESPONSES, ask, read_json};

#[test]
fn texts_get_the_reference_ids_and_come_back() {
    for case in read_json(fixture().join("expected/tokens.json")) {
        for field in ["prompt", "content"] {
            assert_eq!(SHARED.post("/tokenize", &json!({field: case["text"]})).json(200)["tokens"], case["ids"]);
        }
    }
    let chat = SHARED.post("/tokenize", &ask("世界", json!({}))).json(200);
    let text = &SHARED.post("/detokenize", &chat).json(200)["prompt"];
    assert_eq!(text, "<|im_start|>user\n世界<|im_end|>\n<|im_start|>assistant\n<think>\n");
    assert_eq!(
        SHARED.post("/v1/responses/input_tokens", &json!({"input": "世界"})).json(200)["input_tokens"],
        chat["count"]
    );
    assert_eq!(SHARED.post("/detokenize", &json!({"tokens": [2048]})).json(400)["error"]["param"], "tokens");
}

#[test]
fn metrics_count_what_the_replies_report() {
    let server = Server::with(config(), ServerOptions::default());
    let usage = &server.post(CHAT, &ask(CAPITAL, json!({}))).json(200)["usage"];
    server.get("/a-path-of-the-clients-choice");
    let report = server.get("/metrics").body();
    for line in [
        format!("qconv_prompt_tokens_total {}", usage["prompt_tokens"]),
        format!("qconv_generated_tokens_total {}", usage["completion_tokens"]),
        format!(
            "qconv_accepted_draft_tokens_total {}",
            usage["completion_tokens_details"]["accepted_prediction_tokens"]
        ),
        format!(r#"qconv_http_requests_total{{route="{CHAT}",status="200"}} 1"#),
        r#"qconv_http_requests_total{route="other",status="404"} 1"#.into(),
        "qconv_time_to_first_token_seconds_count 1".into(),
        "qconv_requests_running 0".into(),
    ] {
        assert!(report.lines().any(|reported| reported == line), "{line} is not in {report}");
    }
}

#[test]
fn every_documented_operation_has_a_route() {
    let document = SHARED.get("/openapi.json").json(200);
    assert_eq!(document["info"]["version"], env!("CARGO_PKG_VERSION"));
    for (path, operations) in document["paths"].as_object().unwrap() {
        match operations.get("post") {
            Some(_) => assert_eq!(SHARED.post(path, &json!({})).status, 400, "{path}"),
            None => assert_eq!(SHARED.get(&path.replace("{name}", "a")).status, 200, "{path}"),
        }
    }
}

#[test]
fn timings_agree_with_the_usage_and_give_no_rate_for_one_token() {
    let server = Server::with(config(), ServerOptions::default());
    let single = server.post(CHAT, &ask(CAPITAL, json!({"max_tokens": 1}))).json(200);
    assert!(single["timings"]["predicted_per_second"].is_null(), "{single}");
    let last = server.post("/chat/completions", &ask(CAPITAL, json!({"stream": true}))).chunks().pop().unwrap();
    let number = |name: &str| last["timings"][name].as_f64().unwrap();
    assert_eq!(
        [number("cache_n") + 1.0, number("prompt_n")],
        [single["usage"]["prompt_tokens"].as_f64().unwrap(), 1.0]
    );
    let decoded = number("predicted_per_second") * number("predicted_ms") / 1000.0;
    assert_eq!(decoded.round(), number("predicted_n") - 1.0);
    assert!(number("draft_n_accepted") > 0.0 && number("draft_n") >= number("draft_n_accepted"));
    for path in [RESPONSES, MESSAGES] {
        let request = ask(CAPITAL, json!({"input": CAPITAL, "max_tokens": 2, "max_output_tokens": 2}));
        assert_eq!(server.post(path, &request).json(200)["timings"]["predicted_n"], 2);
    }
}

#[test]
fn a_long_prompt_reports_its_progress_when_asked() {
    let (server, turnstile) = Server::held(0, EngineConfig { prefill_chunk: 4, ..config() }, Default::default());
    let mut stream =
        Response::read(server.begin(CHAT, &ask(CAPITAL, json!({"stream": true, "return_progress": true}))));
    turnstile.held();
    turnstile.next();
    let progress = std::iter::from_fn(|| stream.chunk()).find_map(|mut it| Some(it.get_mut("prompt_progress")?.take()));
    let progress = progress.unwrap();
    drop(turnstile);
    assert!(progress["processed"] == 4 && progress["total"].as_u64() > Some(4), "{progress}");
}

#[test]
fn props_describe_the_model_as_llama_server_does() {
    let props = SHARED.get("/props").json(200);
    assert_eq!(props["default_generation_settings"]["n_ctx"], SHARED.service.engine().context());
    assert_eq!(props["default_generation_settings"]["params"]["top_p"], 0.95);
    assert_eq!((&props["total_slots"], &props["modalities"]["vision"]), (&json!(8), &json!(true)));
    assert_eq!(props["chat_template"], std::fs::read_to_string(fixture().join("chat_template.jinja")).unwrap());
    assert_eq!(SHARED.get("/models").json(200)["data"][0]["id"], "tiny");
    assert_eq!(SHARED.post("/embeddings", &json!({"input": "a"})).json(400)["error"]["code"], "unsupported_value");
}
