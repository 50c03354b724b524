//! What each path does. A client that disconnects drops its handler or its stream, which cancels the request.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::auth;
use super::error::HttpError;
use super::response::{Endpoint, Responder, unix_time};
use crate::request::Field;
use crate::{Delta, Generation, RequestError, Service, Update};

const MAX_BODY_MIB: usize = 16;

type Body = Result<Bytes, BytesRejection>;

pub(super) fn router(service: Arc<Service>, api_key: Option<String>) -> Router {
    let card = json!({
        "id": service.name(),
        "object": "model",
        "created": unix_time(),
        "owned_by": "qconv",
        "max_model_len": service.engine().context(),
    });
    let list = json!({"object": "list", "data": [card]});
    let mut guarded = Router::new()
        .route("/v1/chat/completions", post(|State(service), body: Body| generate(service, Endpoint::Chat, body)))
        .route("/v1/completions", post(|State(service), body: Body| generate(service, Endpoint::Completion, body)))
        .route("/v1/models", get(Json(list)))
        .route("/v1/models/{*name}", get(Json(card)))
        .method_not_allowed_fallback(wrong_method)
        .fallback(unknown_path)
        .layer(DefaultBodyLimit::max(MAX_BODY_MIB << 20));
    if let Some(key) = api_key {
        guarded = guarded.layer(middleware::from_fn_with_state(Arc::<str>::from(key), auth::require_key));
    }
    guarded.route("/health", get(health)).with_state(service)
}

async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>, HttpError> {
    if !service.engine().is_healthy() {
        return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "the engine is not taking work"));
    }
    Ok(Json(json!({"status": "ok"})))
}

async fn unknown_path(uri: Uri) -> HttpError {
    let routes = "/v1/chat/completions, /v1/completions, /v1/models and /health";
    let message = format!("there is nothing at {}\nhint: the routes are {routes}", uri.path());
    HttpError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn wrong_method(method: Method, uri: Uri) -> HttpError {
    let message = format!("{} does not take {method} requests", uri.path());
    HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

enum Delivery {
    Whole,
    Streamed { include_usage: bool },
}

async fn generate(service: Arc<Service>, endpoint: Endpoint, body: Body) -> Result<Response, HttpError> {
    let body = body.map_err(unreadable_body)?;
    let responder = Responder::new(endpoint, service.name());
    let started = tokio::task::spawn_blocking(move || start(&service, endpoint, &body)).await;
    let crashed = |_| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "cannot prepare the prompt");
    match started.map_err(crashed)?? {
        (generation, Delivery::Whole) => whole(generation, responder).await,
        (generation, Delivery::Streamed { include_usage }) => Ok(streamed(generation, responder, include_usage)),
    }
}

fn unreadable_body(rejection: BytesRejection) -> HttpError {
    match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            let message = format!("the request is larger than {MAX_BODY_MIB} MiB\nhint: shorten the prompt");
            HttpError::new(status, "request_too_large", message)
        }
        status => HttpError::new(status, "unreadable_body", rejection.body_text()),
    }
}

fn start(service: &Service, endpoint: Endpoint, body: &[u8]) -> Result<(Generation, Delivery), HttpError> {
    let request: Value = serde_json::from_slice(body).map_err(|error| {
        HttpError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the request is not valid JSON: {error}"))
    })?;
    let fields = Field::root(&request)?;
    let include_usage = fields.get("stream_options").get("include_usage").flag()?.unwrap_or(false);
    let is_streamed = fields.get("stream").flag()?.unwrap_or(false);
    let generation = match endpoint {
        Endpoint::Chat => service.chat(&request)?,
        Endpoint::Completion => service.complete(&request)?,
    };
    Ok((generation, if is_streamed { Delivery::Streamed { include_usage } } else { Delivery::Whole }))
}

async fn whole(mut generation: Generation, mut responder: Responder) -> Result<Response, HttpError> {
    let mut replies = vec![Delta::default(); generation.choices()];
    while let Some(Update { choice, delta }) = next_update(&mut generation, &responder).await? {
        replies[choice].append(delta);
    }
    Ok(Json(responder.whole(&replies, generation.usage())).into_response())
}

fn streamed(generation: Generation, responder: Responder, include_usage: bool) -> Response {
    let opening = responder.opening_chunks(generation.choices());
    let rest = stream::unfold(Some((generation, responder)), move |state| async move {
        let (mut generation, mut responder) = state?;
        match next_update(&mut generation, &responder).await {
            Ok(Some(update)) => Some((responder.chunk(&update), Some((generation, responder)))),
            Ok(None) => include_usage.then(|| (responder.usage_chunk(generation.usage()), None)),
            Err(error) => Some((HttpError::from(error).to_json(), None)),
        }
    });
    let lines = stream::iter(opening).chain(rest).map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
    // The comments keep proxies and clients from giving up during a long prompt.
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}

/// Logs how the request ends: counts only, never text.
async fn next_update(generation: &mut Generation, responder: &Responder) -> Result<Option<Update>, RequestError> {
    let update = poll_fn(|context| generation.poll_update(context)).await.transpose();
    match &update {
        Ok(Some(_)) => {}
        Ok(None) => {
            let usage = generation.usage();
            let (prompt, cached, generated, drafted) = (usage.prompt, usage.cached, usage.completion, usage.accepted);
            let id = responder.id();
            tracing::info!("{id}: {prompt} prompt tokens ({cached} cached), {generated} generated ({drafted} drafted)");
        }
        Err(error) => tracing::warn!("{}: {error}", responder.id()),
    }
    update
}
