//! `/v1/embeddings`.

use std::time::Instant;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

use super::dispatch::{ServerState, dispatch};
use super::error::HttpError;
use crate::engine::Usage;
use crate::request::Dialect;
use crate::service::Purpose;

/// A `Value` for each number would take twenty times the memory.
#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

pub(super) async fn embed(State(state): State<ServerState>, request: Request) -> Response {
    answer(state, request).await.unwrap_or_else(|error| error.response(Dialect::Chat))
}

async fn answer(state: ServerState, request: Request) -> Result<Response, HttpError> {
    let call = dispatch(&state, request, Purpose::Embeddings).await?;
    let _admission = call.service.admit_embeddings()?;
    let (request, service) = call.handle(Dialect::Chat, |preparation| preparation.embedding_request()).await?;
    let began = Instant::now();
    let vectors = service.embed(&request).await?;

    let model = service.name();
    let tokens = request.inputs.iter().map(|(_, input)| input.len()).sum();
    tracing::info!(
        "{model}: embedded {tokens} tokens in {:.2} s, as a batch of {}",
        began.elapsed().as_secs_f64(),
        vectors.len()
    );
    state.metrics.count_tokens(Usage::default(), Usage { prompt: tokens, ..Usage::default() });
    let encode = |vector: Vec<f32>| match request.is_base64 {
        true => Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|it| it.to_le_bytes())))),
        false => Vector::Floats(vector),
    };
    let item = |(index, vector)| Item { object: "embedding", index, embedding: encode(vector) };
    let data = vectors.into_iter().enumerate().map(item).collect();
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(List { object: "list", data, model, usage }).into_response())
}
