//! The API as clients meet it: real HTTP on the loopback interface, in front of the tiny models.

mod access;
mod chat;
mod client;
mod completions;
mod connections;
mod constraints;
mod defaults;
mod dialects;
mod errors;
mod history;
mod images;
mod lifecycle;
mod models;
mod peers;
#[path = "../engine/probe.rs"]
mod probe;
mod reference;
mod server;
mod utilities;

use std::path::PathBuf;

use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const CAPITAL: &str = "What is the capital of France?";

fn read_json(path: PathBuf) -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// `request` with the fields of `extra`.
fn with(mut request: Value, extra: Value) -> Value {
    request.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    request
}

/// A greedy chat request.
fn ask(question: &str, extra: Value) -> Value {
    with(json!({"model": "any", "messages": [{"role": "user", "content": question}], "temperature": 0}), extra)
}

/// A request that goes on for far longer than any test.
fn endless(stream: bool) -> Value {
    ask("Hello!", json!({"ignore_eos": true, "stream": stream}))
}
