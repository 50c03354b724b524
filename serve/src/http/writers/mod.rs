//! Replies in each dialect's shapes, whole and as the events of a stream.

mod anthropic;
mod blocks;
mod completions;
mod custom_calls;
mod infill;
mod logprobs;
mod responses;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};

use crate::request::{Dialect, Field};
use crate::{Delta, Generation, RequestError, Update};

/// Writes the response to one request: either `whole`, or `opening`, any `update`s, and `closing` or `failure`.
pub(super) trait Writer: Send {
    fn whole(&mut self, replies: Vec<Delta>, generation: &Generation) -> Response;
    fn opening(&mut self, generation: &Generation) -> Vec<Event>;
    fn update(&mut self, update: Update, generation: &Generation) -> Vec<Event>;
    fn closing(&mut self, generation: &Generation) -> Vec<Event>;
    fn failure(&mut self, error: RequestError) -> Vec<Event>;

    /// How far the prompt has been computed, if the dialect can say so and the request asked.
    fn progress(&mut self, _: &Generation) -> Option<Event> {
        None
    }

    /// What keeps proxies and clients from giving up during a long prompt. Some clients count only events, and no
    /// comment.
    fn keep_alive(&mut self) -> Event;
}

pub(super) struct Header {
    pub id: String,
    created: u64,
    model: String,
}

impl Header {
    pub fn new(dialect: Dialect, model: &str) -> Self {
        let prefix = match dialect {
            Dialect::Chat => "chatcmpl-",
            Dialect::Completion | Dialect::Infill => "cmpl-",
            Dialect::Responses => "resp_",
            Dialect::Anthropic => "msg_",
        };
        Self { id: format!("{prefix}{:016x}", fastrand::u64(..)), created: unix_time(), model: model.into() }
    }
}

pub(super) fn writer(header: Header, dialect: Dialect, request: &Field) -> Result<Box<dyn Writer>, RequestError> {
    Ok(match dialect {
        Dialect::Chat | Dialect::Completion => Box::new(completions::Completions::new(header, dialect, request)?),
        Dialect::Responses => Box::new(responses::Responses::new(header, request)?),
        Dialect::Anthropic => Box::new(anthropic::Messages::new(header, request)),
        Dialect::Infill => Box::new(infill::Infill::new(header, request)?),
    })
}

/// llama-server's `timings`.
fn timings(generation: &Generation) -> Value {
    let usage = generation.usage();
    let progress = generation.progress();
    let per_token = |rate: Option<f64>| rate.map(|rate| 1000.0 / rate);
    json!({
        "cache_n": progress.cached,
        "prompt_n": progress.prefilled,
        "prompt_ms": milliseconds(progress.prefill_time()),
        "prompt_per_token_ms": per_token(progress.prefill_rate()),
        "prompt_per_second": progress.prefill_rate(),
        "predicted_n": usage.completion,
        "predicted_ms": milliseconds(progress.decode_time()),
        "predicted_per_token_ms": per_token(progress.decode_rate()),
        "predicted_per_second": progress.decode_rate(),
        "draft_n": usage.accepted + usage.rejected,
        "draft_n_accepted": usage.accepted,
    })
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// An event that is named after its `type`.
fn typed(data: Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
