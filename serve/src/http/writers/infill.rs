//! llama.cpp's `/infill`.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{Header, Writer, timings};
use crate::http::error::HttpError;
use crate::request::{Dialect, Field};
use crate::{Delta, Finish, Generation, RequestError, Update};

const MAX_FIELDS: usize = 64;

pub(super) struct Infill {
    header: Header,
    /// The only fields to send, as paths such as `timings/prompt_n`. Empty for all.
    wanted: Vec<String>,
    finish: Option<Finish>,
}

fn event(data: Value) -> Event {
    Event::default().data(data.to_string())
}

impl Infill {
    pub fn new(header: Header, request: &Field) -> Result<Self, RequestError> {
        let wanted = request.get("response_fields").short_texts(MAX_FIELDS, MAX_FIELDS)?;
        Ok(Self { header, wanted: wanted.into_iter().map(String::from).collect(), finish: None })
    }

    fn last(&self, content: &str, generation: &Generation) -> Value {
        let usage = generation.usage();
        let word = generation.stop_string(0);
        let stop_type = match (self.finish, word) {
            (Some(Finish::Length), _) => "limit",
            (_, Some(_)) => "word",
            _ => "eos",
        };
        let all = json!({
            "content": content,
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": word.unwrap_or_default(),
            "model": self.header.model,
            "tokens_evaluated": usage.prompt,
            "tokens_cached": usage.cached,
            "tokens_predicted": usage.completion,
            "truncated": false,
            "timings": timings(generation),
        });
        let pick = |path: &String| Some((path.clone(), all.pointer(&format!("/{path}"))?.clone()));
        if self.wanted.is_empty() { all } else { self.wanted.iter().filter_map(pick).collect() }
    }
}

impl Writer for Infill {
    fn whole(&mut self, replies: Vec<Delta>, generation: &Generation) -> Response {
        self.finish = replies[0].finish;
        Json(self.last(&replies[0].content, generation)).into_response()
    }

    fn opening(&mut self, _: &Generation) -> Vec<Event> {
        Vec::new()
    }

    fn update(&mut self, Update { delta, .. }: Update, _: &Generation) -> Vec<Event> {
        self.finish = delta.finish;
        Vec::from_iter((!delta.content.is_empty()).then(|| event(json!({"content": delta.content, "stop": false}))))
    }

    fn closing(&mut self, generation: &Generation) -> Vec<Event> {
        vec![event(self.last("", generation))]
    }

    fn failure(&mut self, error: RequestError) -> Vec<Event> {
        vec![event(HttpError::from(error).to_json(Dialect::Infill))]
    }

    fn keep_alive(&mut self) -> Event {
        Event::default().comment("")
    }
}
