//! The routes that describe the models. None of them loads one.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use reqwest::Url;
use serde_json::{Value, json};

use super::dispatch::ServerState;
use super::error::{HttpError, dialect_of};
use super::writers::unix_time;
use crate::models::Listed;
use crate::request::Mode;
use crate::service::Purpose;
use crate::{Description, RequestDefaults};

pub(super) async fn all(State(state): State<ServerState>) -> Json<Value> {
    let models = Vec::from_iter((0..state.models.count()).map(|model| entry(&state, model)));
    let [first, last] = [models.first(), models.last()].map(|model| model.map(|model| &model["id"]));
    Json(json!({"object": "list", "data": models, "has_more": false, "first_id": first, "last_id": last}))
}

pub(super) async fn one(State(state): State<ServerState>, Path(name): Path<String>, request: Request) -> Response {
    describe(&state, Some(&name), &request, entry)
}

/// llama-server's `/props`, of the model in `?model=`.
pub(super) async fn properties(State(state): State<ServerState>, request: Request) -> Response {
    let url = Url::parse(&format!("http://localhost/?{}", request.uri().query().unwrap_or_default())).ok();
    let name = url.iter().flat_map(Url::query_pairs).find(|(key, _)| key == "model").map(|(_, name)| name);
    describe(&state, name.as_deref(), &request, |state, model| {
        let Listed { name, description, is_loaded } = state.models.listed(model);
        let description = description.as_ref();
        json!({
            "default_generation_settings": {
                "n_ctx": description.and_then(|it| it.context),
                "params": description.and_then(|it| settings(it, &state.defaults)),
            },
            "total_slots": description.and_then(|it| it.parallel),
            "model_alias": name,
            // Clients show this as the model's name, and have no need of the server's paths.
            "model_path": name,
            "modalities": {"vision": description.is_some_and(|it| it.takes_images), "audio": false},
            "chat_template": description.and_then(|it| it.template.as_deref()).unwrap_or_default(),
            "build_info": concat!("qconv ", env!("CARGO_PKG_VERSION")),
            "is_sleeping": !is_loaded,
        })
    })
}

fn describe(
    state: &ServerState,
    name: Option<&str>,
    request: &Request,
    json: fn(&ServerState, usize) -> Value,
) -> Response {
    match state.models.find(name, Purpose::Text) {
        Ok(model) => Json(json(state, model)).into_response(),
        Err(error) => HttpError::from(error).response(dialect_of(request)),
    }
}

/// With the fields of both OpenAI and Anthropic.
fn entry(state: &ServerState, model: usize) -> Value {
    let Listed { name, description, is_loaded } = state.models.listed(model);
    let description = description.as_ref();
    let context = description.and_then(|it| it.context);
    json!({
        "id": name,
        "object": "model",
        "created": unix_time(),
        "owned_by": "qconv",
        "max_model_len": context,
        "loaded": is_loaded,
        "features": description.map(Description::features).unwrap_or_default(),
        "thinks_by_default": description.is_some_and(|it| thinks(it, &state.defaults)),
        "default_settings": description.and_then(|it| settings(it, &state.defaults)),
        "type": "model",
        "display_name": name,
        "max_input_tokens": context,
        // Anthropic's value for a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    })
}

fn thinks(description: &Description, defaults: &RequestDefaults) -> bool {
    defaults.reasoning.switch().filter(|_| description.can_switch_reasoning()).unwrap_or(description.thinks_by_default)
}

/// What a chat gets that sets none of them.
fn settings(description: &Description, defaults: &RequestDefaults) -> Option<Value> {
    let mode = if thinks(description, defaults) { Mode::Thinking } else { Mode::NonThinking };
    let sampling = defaults.sampling(&description.sampling, mode).ok()?;
    // As an f64, the f32 nearest to 0.7 would be written 0.699999988079071.
    let short = |number: f32| number.to_string().parse::<f64>().ok();
    Some(json!({
        "temperature": short(sampling.temperature),
        "top_k": sampling.top_k,
        "top_p": short(sampling.top_p),
        "min_p": short(sampling.min_p),
        "presence_penalty": short(sampling.presence_penalty),
    }))
}
