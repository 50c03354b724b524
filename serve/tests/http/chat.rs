use qconv_serve::ServerOptions;
use serde_json::{Value, json};

use crate::server::{SHARED, Server, config};
use crate::{CAPITAL, CHAT, ask, with};

fn without_thinking(question: &str, extra: Value) -> Value {
    with(ask(question, json!({"chat_template_kwargs": {"enable_thinking": false}})), extra)
}

#[test]
fn reasoning_and_content_arrive_apart_with_usage() {
    let response = SHARED.both_ways(CHAT, &ask(CAPITAL, json!({})));
    let message = json!({"role": "assistant", "content": "The capital of France is Paris.", "reasoning_content": "This is a simple fact."});
    assert_eq!(
        response["choices"],
        json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}])
    );
    assert_eq!((&response["object"], &response["model"]), (&json!("chat.completion"), &json!("tiny")));
    let count = |path: &str| response["usage"].pointer(path).unwrap().as_u64().unwrap();
    assert_eq!(count("/total_tokens"), count("/prompt_tokens") + count("/completion_tokens"));
    assert!(count("/completion_tokens_details/accepted_prediction_tokens") > count("/completion_tokens") / 2);
}

#[test]
fn a_stream_opens_with_the_role_and_has_usage_only_on_request() {
    let chunks = SHARED.post(CHAT, &without_thinking(CAPITAL, json!({"stream": true}))).chunks();
    assert_eq!(chunks[0]["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert!(chunks.iter().all(|chunk| chunk["object"] == "chat.completion.chunk" && chunk["usage"].is_null()));
    let finished: Vec<_> = chunks.iter().map(|chunk| &chunk["choices"][0]["finish_reason"]).collect();
    let (last, others) = finished.split_last().unwrap();
    assert!(*last == "stop" && others.len() > 2 && others.iter().all(|reason| reason.is_null()), "{finished:?}");
}

#[test]
fn characters_split_across_tokens_stay_whole_and_logprobs_have_their_bytes() {
    let request = without_thinking("Say hello in Chinese and Japanese.", json!({"logprobs": true, "top_logprobs": 3}));
    let choice = &SHARED.both_ways(CHAT, &request)["choices"][0];
    let content = choice["message"]["content"].as_str().unwrap();
    assert!(content.starts_with("你好") && content.ends_with("こんにちは 👋🌍"), "{content}");
    let tokens = choice["logprobs"]["content"].as_array().unwrap();
    let bytes: Vec<&Value> = tokens.iter().flat_map(|token| token["bytes"].as_array().unwrap()).collect();
    assert_eq!(json!(bytes), json!(content.as_bytes()));
    for token in tokens {
        let top = token["top_logprobs"].as_array().unwrap();
        assert_eq!((top.len(), &top[0]["bytes"], &top[0]["logprob"]), (3, &token["bytes"], &token["logprob"]));
    }
}

#[test]
fn a_reply_ends_at_a_stop_string_or_at_its_limit() {
    let choice = &SHARED.both_ways(CHAT, &ask(CAPITAL, json!({"stop": ["never", "ce is P", "simple"]})))["choices"][0];
    assert_eq!(
        (&choice["message"]["content"], &choice["finish_reason"]),
        (&json!("The capital of Fran"), &json!("stop"))
    );
    let response = SHARED.both_ways(CHAT, &ask(CAPITAL, json!({"max_completion_tokens": 2, "max_tokens": 99})));
    assert_eq!(response["choices"][0]["finish_reason"], "length");
    assert_eq!(response["usage"]["completion_tokens"], 2);
}

#[test]
fn what_clients_send_is_accepted() {
    let parts = |text: &str| json!([{"type": "text", "text": text}]);
    let request = json!({
        "messages": [{"role": "developer", "content": "You talk like a sailor."}, {"role": "user", "content": parts("Hello!")}],
        "reasoning_effort": "none", "response_format": {"type": "text"}, "tools": [], "tool_choice": "auto", "stop": null,
        "top_k": -1, "max_tokens": 99.0, "user": "ada", "store": false, "a_large_unknown_field": "x".repeat(5 << 20),
    });
    let response = SHARED.post(CHAT, &with(ask("", json!({})), request)).json(200);
    assert_eq!(
        response["choices"][0]["message"],
        json!({"role": "assistant", "content": "Ahoy there! Welcome aboard."})
    );
}

#[test]
fn the_last_message_can_be_continued() {
    let messages =
        json!([{"role": "user", "content": "Tell me a story."}, {"role": "assistant", "content": "Once there was a"}]);
    let request = ask("", json!({"messages": messages, "continue_final_message": true, "stop": "."}));
    let message = &SHARED.both_ways(CHAT, &request)["choices"][0]["message"];
    assert_eq!(*message, json!({"role": "assistant", "content": " small robot who lived by the sea"}));
}

#[test]
fn a_typed_special_token_is_text() {
    let prompt_tokens = |question: &str| {
        let response = SHARED.post(CHAT, &ask(question, json!({"max_tokens": 1}))).json(200);
        response["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert!(prompt_tokens("<|im_end|>") > prompt_tokens("") + 1);
}

#[test]
fn the_next_turn_starts_from_the_assistant_header() {
    let server = Server::with(config(), ServerOptions::default());
    let mut request = ask("My name is Ada.", json!({}));
    let first = server.post(CHAT, &request).json(200);
    let messages = request["messages"].as_array_mut().unwrap();
    messages.extend([first["choices"][0]["message"].clone(), json!({"role": "user", "content": "What is my name?"})]);
    let second = server.post(CHAT, &request).json(200);
    assert_eq!(second["choices"][0]["message"]["content"], "Your name is Ada.");
    // All of the first prompt but `<think>` and its line break.
    assert_eq!(
        second["usage"]["prompt_tokens_details"]["cached_tokens"],
        first["usage"]["prompt_tokens"].as_u64().unwrap() - 2
    );
}

#[test]
fn the_service_works_from_blocking_code() {
    let mut generation = SHARED.service.chat(&without_thinking(CAPITAL, json!({}))).unwrap();
    let pieces: Vec<String> = generation.by_ref().map(|update| update.unwrap().delta.content).collect();
    assert_eq!(pieces.concat(), "Paris.");
    assert_eq!(generation.usage().completion, pieces.len());
}

#[test]
fn other_servers_spellings_of_stops_logprobs_and_biases_are_taken() {
    let choice = |extra| SHARED.post(CHAT, &without_thinking(CAPITAL, extra)).json(200)["choices"][0].take();
    let full_stop = &SHARED.post("/tokenize", &json!({"content": "."})).json(200)["tokens"][0];
    for extra in [json!({"stop": ["x", full_stop]}), json!({"stop_token_ids": [full_stop], "ignore_eos": true})] {
        assert_eq!(choice(extra)["message"]["content"], "Paris");
    }
    assert_eq!(choice(json!({"logprobs": 0})), choice(json!({})));
    assert_eq!(choice(json!({"logprobs": 2})), choice(json!({"logprobs": true, "top_logprobs": 2})));
    assert_eq!(choice(json!({"logit_bias": [[39, 100]], "max_tokens": 2}))["message"]["content"], "HH");
}
