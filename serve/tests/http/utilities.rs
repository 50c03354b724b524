//! Tokens, metrics and the OpenAPI document.

use qconv_serve::ServerOptions;
use serde_json::json;

use crate::server::{SHARED, Server, config, fixture};
use crate::{CAPITAL, CHAT, ask, read_json};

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
