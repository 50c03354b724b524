//! Which path does what, and what guards it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router, middleware};
use qconv_error::error;
use serde_json::json;

use super::dispatch::{ServerState, dispatch};
use super::error::{HttpError, log_refusal};
use super::metrics::{self, Metrics};
use super::{ServerOptions, auth, body, embeddings, exchange, listing, origin, page, tokens};
use crate::Models;
use crate::error::Result;
use crate::request::Dialect;
use crate::service::{Preparation, Purpose};

const OPENAPI: &str = include_str!("../../../schemas/openapi.json");

pub(super) fn router(models: Arc<Models>, options: &ServerOptions, origins: origin::Policy) -> Router {
    let defaults = Arc::new(options.defaults.clone());
    let state = ServerState { models, defaults, metrics: Arc::new(Metrics::new()), keep_alive: options.keep_alive };
    let generate = |dialect| post(move |State(state), request| exchange::generate(state, dialect, request));
    // Clients disagree on whether the base URL has the /v1.
    let versioned = Router::new()
        .route("/chat/completions", generate(Dialect::Chat))
        .route("/completions", generate(Dialect::Completion))
        .route("/responses", generate(Dialect::Responses))
        .route("/responses/input_tokens", compute(Dialect::Responses, tokens::count))
        .route("/messages", generate(Dialect::Anthropic))
        .route("/messages/count_tokens", compute(Dialect::Anthropic, tokens::count))
        .route("/embeddings", post(embeddings::embed))
        .route("/models", get(listing::all))
        .route("/models/{*name}", get(listing::one));
    let mut guarded = Router::new()
        .nest("/v1", versioned.clone())
        .merge(versioned)
        .route("/infill", generate(Dialect::Infill))
        .route("/tokenize", compute(Dialect::Chat, tokens::tokenize))
        .route("/detokenize", compute(Dialect::Chat, tokens::detokenize))
        .route("/props", get(listing::properties))
        .route("/metrics", get(metrics))
        .merge(page::guarded_router())
        .route("/openapi.json", get(([(header::CONTENT_TYPE, "application/json")], OPENAPI)))
        .method_not_allowed_fallback(wrong_method)
        .fallback(unknown_path);
    if let Some(key) = options.api_key.as_deref() {
        guarded = guarded.layer(middleware::from_fn_with_state(Arc::<str>::from(key), auth::require_key));
    }
    let open = page::router().route("/health", get(health)).method_not_allowed_fallback(wrong_method);
    guarded
        .merge(open)
        .layer(middleware::from_fn_with_state(Arc::new(origins), origin::check))
        .layer(middleware::from_fn_with_state(state.metrics.clone(), metrics::count_request))
        .layer(middleware::from_fn(log_refusal))
        .with_state(state)
}

/// A route that needs no engine, and answers with JSON text.
fn compute(dialect: Dialect, work: fn(&Preparation) -> Result<String>) -> MethodRouter<ServerState> {
    post(move |State(state): State<ServerState>, request| async move {
        match async { dispatch(&state, request, Purpose::Tokens).await?.handle(dialect, work).await }.await {
            Ok((json, _)) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
            Err(error) => error.response(dialect),
        }
    })
}

async fn metrics(State(state): State<ServerState>) -> Response {
    state.metrics.report(state.models.stats())
}

async fn health(State(state): State<ServerState>) -> Response {
    if !state.models.is_healthy() {
        let error = error!("the engine is not taking work");
        return HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", error).response(Dialect::Chat);
    }
    Json(json!({"status": "ok"})).into_response()
}

async fn unknown_path(request: Request) -> Response {
    let routes = "/v1/chat/completions, /v1/completions, /v1/responses and /v1/messages; /openapi.json lists them all";
    let error = error!("there is nothing at {}", request.uri().path(), hint = "the main routes are {routes}");
    body::refuse(request, HttpError::new(StatusCode::NOT_FOUND, "not_found", error)).await
}

async fn wrong_method(request: Request) -> Response {
    let error = error!("{} does not take {} requests", request.uri().path(), request.method());
    body::refuse(request, HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", error)).await
}
