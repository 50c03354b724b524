//! One request for a reply, from its JSON to its last event. A client that disconnects drops its handler or its
//! stream, which cancels the request.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::Request;
use axum::response::sse::Sse;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::body;
use super::metrics::Metrics;
use super::routes::Shared;
use super::writers::{self, Header, Writer};
use crate::engine::Usage;
use crate::request::Dialect;
use crate::{Delta, Generation, RequestError, Update};

struct Exchange {
    id: String,
    generation: Generation,
    writer: Box<dyn Writer>,
    metrics: Arc<Metrics>,
    began: Instant,
    has_output: bool,
    /// The part of the usage that is in the metrics.
    counted: Usage,
}

pub(super) async fn generate(Shared { service, metrics }: Shared, dialect: Dialect, request: Request) -> Response {
    let began = Instant::now();
    let started = body::handle(request, move |request| {
        let is_streamed = request.get("stream").flag()?.unwrap_or(false);
        let header = Header::new(dialect, service.name());
        let (id, writer) = (header.id.clone(), writers::writer(header, dialect, request)?);
        let generation = service.start(request, dialect)?;
        Ok((
            Exchange { id, generation, writer, metrics, began, has_output: false, counted: Usage::default() },
            is_streamed,
        ))
    });
    let response = match started.await {
        Ok((exchange, true)) => Ok(exchange.streamed()),
        Ok((exchange, false)) => exchange.whole().await.map_err(Into::into),
        Err(error) => Err(error),
    };
    response.unwrap_or_else(|error| error.response(dialect))
}

impl Exchange {
    async fn whole(mut self) -> Result<Response, RequestError> {
        let mut replies = vec![Delta::default(); self.generation.choices()];
        while let Some(Update { choice, delta }) = self.next_update().await? {
            replies[choice].append(delta);
        }
        Ok(Json(self.writer.whole(replies, &self.generation)).into_response())
    }

    fn streamed(mut self) -> Response {
        let (opening, keep_alive) = (self.writer.opening(&self.generation), self.writer.keep_alive());
        let rest = stream::unfold(Some(self), |exchange| async move {
            let mut exchange = exchange?;
            Some(match exchange.next_update().await {
                Ok(Some(update)) => (exchange.writer.update(update, &exchange.generation), Some(exchange)),
                Ok(None) => (exchange.writer.closing(&exchange.generation), None),
                Err(error) => (exchange.writer.failure(&error.into()), None),
            })
        });
        let events = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(Ok::<_, Infallible>);
        // Proxies such as nginx would otherwise collect the events.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response()
    }

    async fn next_update(&mut self) -> Result<Option<Update>, RequestError> {
        let update = poll_fn(|context| self.generation.poll_update(context)).await.transpose();
        match &update {
            Ok(Some(_)) if !std::mem::replace(&mut self.has_output, true) => {
                self.metrics.first_output.observe(self.began.elapsed().as_secs_f64());
            }
            Ok(_) => {}
            // The others may quote the request.
            Err(error) if error.field.is_none() => tracing::warn!("{}: {error}", self.id),
            Err(_) => tracing::warn!("{}: its grammar gave up", self.id),
        }
        let usage = self.generation.usage();
        self.metrics.count_tokens(std::mem::replace(&mut self.counted, usage), usage);
        update
    }
}

impl Drop for Exchange {
    /// Logs how the request ends: counts only, never text.
    fn drop(&mut self) {
        let Usage { prompt, cached, completion, accepted, .. } = self.generation.usage();
        tracing::info!(
            "{}: {prompt} prompt tokens ({cached} cached), {completion} generated ({accepted} drafted)",
            self.id
        );
        self.metrics.duration.observe(self.began.elapsed().as_secs_f64());
    }
}
