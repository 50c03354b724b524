use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use qconv_convert::Checkpoint;
use qconv_format::{Architecture, Role, TensorSource, TensorSpec};
use qconv_kernels::DType;
use qconv_serve::ServerOptions;
use qconv_serve::engine::EngineConfig;
use serde_json::json;

use crate::client::{Response, send};
use crate::server::{SHARED, Server, config, fixture, service};
use crate::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, ask, with};

#[test]
fn a_wrong_field_is_named() {
    let nameless = json!([{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]);
    let many: Vec<_> = (0..2049).map(|index| json!({"name": index.to_string()})).collect();
    for (path, extra, field) in [
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"messages": "Hello"}), "messages"),
        (CHAT, json!({"messages": [{"role": "robot", "content": ""}]}), "messages[0].role"),
        (CHAT, json!({"messages": [{"role": "user", "content": 5}]}), "messages[0].content"),
        (CHAT, json!({"messages": nameless}), "messages[0].tool_calls[0].function.name"),
        (RESPONSES, json!({"input": "a", "tools": many}), "tools[2048]"),
        (CHAT, json!({"tools": [{"type": "function"}]}), "tools[0].function.name"),
        (CHAT, json!({"temperature": "hot"}), "temperature"),
        (CHAT, json!({"top_p": 1.5}), "top_p"),
        (CHAT, json!({"max_tokens": 0}), "max_tokens"),
        (CHAT, json!({"n": 1000}), "n"),
        (CHAT, json!({"seed": 0.5}), "seed"),
        (CHAT, json!({"stop": [true]}), "stop[0]"),
        (CHAT, json!({"stop": ["a", 2048]}), "stop[1]"),
        (CHAT, json!({"stream": "yes"}), "stream"),
        (CHAT, json!({"top_logprobs": 2}), "top_logprobs"),
        (CHAT, json!({"logit_bias": {"word": 1}}), "logit_bias"),
        (CHAT, json!({"logit_bias": {"99999": 1}}), "logit_bias"),
        (CHAT, json!({"chat_template_kwargs": {"enable_thinking": "false"}}), "chat_template_kwargs.enable_thinking"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice"),
        (CHAT, json!({"tool_choice": {"type": "function", "function": {"name": "f"}}}), "tool_choice"),
        (CHAT, json!({"response_format": {"type": "json_schema"}}), "response_format.schema"),
        (CHAT, json!({"response_format": {"type": "json_object", "schema": {"type": 5}}}), "response_format.schema"),
        (CHAT, json!({"thinking_budget": -2}), "thinking_budget"),
        (CHAT, json!({"continue_final_message": true}), "continue_final_message"),
        (RESPONSES, json!({}), "input"),
        (RESPONSES, json!({"input": [{"type": "function_call"}]}), "input[0].name"),
        (COMPLETIONS, json!({}), "prompt"),
        (COMPLETIONS, json!({"prompt": [1, -1]}), "prompt"),
    ] {
        let error = &SHARED.post(path, &ask("Hello!", extra.clone())).json(400)["error"];
        assert_eq!((&error["param"], &error["type"]), (&json!(field), &json!("invalid_request_error")), "{extra}");
        assert!(error["message"].as_str().unwrap().starts_with(&format!("`{field}` ")), "{error}");
    }
    for prompt in [json!(""), json!([]), json!([99999])] {
        assert_eq!(SHARED.post(COMPLETIONS, &json!({"prompt": prompt})).json(400)["error"]["param"], "prompt");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    let audio = json!([{"role": "user", "content": [{"type": "input_audio"}]}]);
    for (path, extra, field) in [
        (CHAT, json!({"messages": audio}), "messages[0].content[0]"),
        (CHAT, json!({"regex_pattern": "a", "response_format": {"type": "json_object"}}), "response_format"),
        (CHAT, json!({"structured_outputs": {"structural_tag": "{}"}}), "structured_outputs.structural_tag"),
        (CHAT, json!({"banned_strings": ["a"]}), "banned_strings"),
        (COMPLETIONS, json!({"prompt": "a", "min_tokens": 5}), "min_tokens"),
        (RESPONSES, json!({"input": "a", "tools": [{"type": "computer"}]}), "tools[0]"),
        (RESPONSES, json!({"input": "a", "tool_choice": {"type": "file_search"}}), "tool_choice"),
        (CHAT, json!({"functions": [{"name": "f"}]}), "functions"),
        (CHAT, json!({"modalities": ["text", "audio"]}), "modalities[1]"),
        (CHAT, json!({"add_generation_prompt": false}), "add_generation_prompt"),
        (RESPONSES, json!({"input": audio}), "input[0].content[0]"),
        (RESPONSES, json!({"input": "a", "previous_response_id": "resp_1"}), "previous_response_id"),
        (RESPONSES, json!({"input": [{"type": "item_reference", "id": "1"}]}), "input[0]"),
        (COMPLETIONS, json!({"prompt": "a", "suffix": "b", "echo": true}), "echo"),
        (COMPLETIONS, json!({"prompt": "a", "best_of": 2}), "best_of"),
    ] {
        let error = &SHARED.post(path, &ask("Hello!", extra)).json(400)["error"];
        assert_eq!((&error["param"], &error["code"]), (&json!(field), &json!("unsupported_value")));
        assert!(error["message"].as_str().unwrap().contains("\nhint: "), "{error}");
    }
}

#[test]
fn requests_that_are_not_understood_get_json_errors() {
    let post = |body: &str| Response::read(send(SHARED.address, &format!("POST {CHAT}"), "", body));
    assert_eq!(post("{\"messages\": ").json(400)["error"]["code"], "invalid_json");
    assert_eq!(post("[]").json(400)["error"]["message"], "the request must be a JSON object");
    assert_eq!(post(&" ".repeat((32 << 20) + 1)).json(413)["error"]["code"], "request_too_large");
    assert_eq!(post(&format!("[{}0]", "{},".repeat(1 << 20))).json(413)["error"]["code"], "request_too_large");
    assert!(post(&"[".repeat(128)).json(400)["error"]["message"].as_str().unwrap().contains("127 levels"));
    let deepest = (5..127).fold(json!([]), |inner, _| json!([inner]));
    let tools = json!([{"function": {"name": "f", "parameters": {"const": deepest[0]}}}]);
    SHARED.post(CHAT, &ask("Hello!", json!({"tools": tools, "max_tokens": 1}))).json(200);
    assert_eq!(SHARED.get(CHAT).json(405)["error"]["code"], "method_not_allowed");
    assert_eq!(SHARED.get("/v1/moderations").json(404)["error"]["code"], "not_found");
}

#[test]
fn a_prompt_past_the_context_is_told_both_lengths() {
    let server = Server::with(EngineConfig { context: Some(64), ..config() }, ServerOptions::default());
    let error = &server.post(COMPLETIONS, &json!({"prompt": vec![39; 70], "stream": true})).json(400)["error"];
    let message = error["message"].as_str().unwrap();
    assert!(error["code"] == "context_length_exceeded" && message.contains("70") && message.contains("64"), "{error}");
    let error = &server.post(MESSAGES, &ask(&"a ".repeat(70), json!({}))).json(400)["error"];
    assert!(error["message"].as_str().unwrap().starts_with("prompt is too long"), "{error}");
    for (path, request) in
        [(COMPLETIONS, json!({"prompt": "a ".repeat(1 << 20)})), (CHAT, ask(&"a ".repeat(1 << 20), json!({})))]
    {
        let error = &server.post(path, &request).json(400)["error"];
        let counted =
            error["message"].as_str().unwrap().split(' ').find_map(|word| word.parse::<usize>().ok()).unwrap();
        assert!(error["code"] == "context_length_exceeded" && counted < 1 << 17, "tokenizing went on: {error}");
    }
    let cut =
        server.post(COMPLETIONS, &json!({"prompt": vec![39; 60], "max_tokens": 99, "ignore_eos": true})).json(200);
    assert_eq!((&cut["choices"][0]["finish_reason"], &cut["usage"]["total_tokens"]), (&json!("length"), &json!(64)));
    assert_eq!(server.get("/v1/models").json(200)["data"][0]["max_model_len"], 64);
}

#[test]
fn the_key_guards_everything_but_health_and_the_page() {
    let server = Server::with(config(), ServerOptions { api_key: Some("secret".into()), ..ServerOptions::default() });
    let call = |target: &str, header: &str| {
        Response::read(send(server.address, target, header, &json!({"prompt": "a", "max_tokens": 1}).to_string()))
    };
    for target in
        ["GET /v1/models", "GET /v1/models/a/b", "POST /v1/completions", "POST /v1/chat/completions", "GET /other"]
            .into_iter()
            .chain(["POST /v1/responses", "POST /tokenize", "GET /metrics", "GET /openapi.json"])
    {
        assert_eq!(call(target, "").json(401)["error"]["code"], "invalid_api_key");
    }
    for wrong in ["Bearer", "Bearer secre", "Bearer secreT", "Bearer secretsecret", "Basic secret"] {
        assert_eq!(call("GET /v1/models", &format!("Authorization: {wrong}\r\n")).status, 401, "{wrong}");
    }
    assert_eq!(call("GET /v1/models", "Authorization: Bearer secret\r\n").json(200)["data"][0]["id"], "tiny");
    assert_eq!(call("POST /v1/completions", "authorization: bearer secret\r\n").status, 200);
    assert_eq!(call("GET /v1/models", "x-api-key: secret\r\n").status, 200);
    let large =
        Response::read(send(server.address, &format!("POST {MESSAGES}"), "x-api-key: no\r\n", &" ".repeat(20 << 20)));
    let error = large.json(401);
    assert_eq!((&error["type"], &error["error"]["type"]), (&json!("error"), &json!("authentication_error")));
    assert_eq!(server.get("/health").json(200), json!({"status": "ok"}));
    assert_eq!([server.get("/").status, server.get("/page/chat.js").status], [200; 2]);

    let mut keyless =
        Server::with(config(), ServerOptions { api_key: Some(String::new()), ..ServerOptions::default() });
    assert!(keyless.join().unwrap_err().to_string().contains("API key is empty"));
}

const BAD_TOKEN: usize = 1990;

/// The fixture without its template, and with an infinite embedding for one token. The output head stays sound.
struct Damaged {
    checkpoint: Checkpoint,
    architecture: Architecture,
}

impl Damaged {
    fn new() -> Self {
        let checkpoint = Checkpoint::open(fixture()).unwrap();
        Self { architecture: Architecture { tied_embeddings: false, ..checkpoint.architecture().clone() }, checkpoint }
    }

    fn stored(&self, spec: &TensorSpec) -> TensorSpec {
        let embedding = || self.architecture.tensors().into_iter().find(|spec| spec.role == Role::Embedding).unwrap();
        if spec.role == Role::OutputHead { embedding() } else { spec.clone() }
    }
}

impl TensorSource for Damaged {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.checkpoint.dtype(&self.stored(spec))
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let mut bytes = self.checkpoint.read_rows(&self.stored(spec), rows.clone())?;
        if spec.role == Role::Embedding && rows.contains(&BAD_TOKEN) {
            let at = (BAD_TOKEN - rows.start) * DType::Bf16.row_bytes(spec.columns());
            bytes.to_mut()[at..at + 2].copy_from_slice(&f32::INFINITY.to_le_bytes()[2..]);
        }
        Ok(bytes)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if name == "chat_template.jinja" { Ok(None) } else { self.checkpoint.file(name) }
    }
}

#[test]
fn an_engine_failure_is_an_error_for_that_request_alone() {
    let server = Server::start(service(&Damaged::new(), config()), ServerOptions::default());
    let failing = json!({"prompt": [39, BAD_TOKEN, 68]});
    let whole = server.post(COMPLETIONS, &failing).json(500);
    assert!(whole["error"]["message"].as_str().unwrap().contains("non-finite"), "{whole}");
    assert_eq!(server.post(COMPLETIONS, &with(failing, json!({"stream": true}))).chunks(), [whole]);

    assert_eq!(server.get("/health").status, 200);
    let sound = json!({"prompt": [39, 68], "temperature": 0});
    assert_eq!(
        server.post(COMPLETIONS, &sound).json(200)["choices"],
        SHARED.post(COMPLETIONS, &sound).json(200)["choices"]
    );
    let error = &server.post(CHAT, &ask("Hello!", json!({}))).json(400)["error"];
    assert!(error["message"].as_str().unwrap().contains("no chat template"), "{error}");
}
