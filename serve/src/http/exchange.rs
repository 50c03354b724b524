//! One request for a reply, from its JSON to its last event. A client that disconnects drops its handler or its
//! stream, which cancels the request.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::body;
use super::dispatch::{ServerState, dispatch};
use super::error::HttpError;
use super::metrics::Metrics;
use super::writers::{self, Header, Writer};
use crate::engine::{Progress, Usage};
use crate::models::Lease;
use crate::request::Dialect;
use crate::service::Purpose;
use crate::{Delta, Generation, RequestError, Update};

/// How often a long prompt's progress is sent to a client that asks for it, and how often it is logged.
const PROGRESS_TIME: Duration = Duration::from_secs(1);
const PROGRESS_LOG_TIME: Duration = Duration::from_secs(10);

struct Exchange {
    id: String,
    generation: Generation,
    writer: Box<dyn Writer>,
    metrics: Arc<Metrics>,
    began: Instant,
    has_output: bool,
    /// The part of the usage that is in the metrics.
    counted: Usage,
    progress_logged: Instant,
    is_finished: bool,
    service: Lease,
}

pub(super) async fn generate(state: ServerState, dialect: Dialect, request: Request) -> Response {
    // A place is taken only once the body has come, so that slow senders hold none.
    if let Err(error) = state.models.check_room() {
        return body::refuse(request, error.into()).await;
    }
    answer(state, dialect, request).await.unwrap_or_else(|error| error.response(dialect))
}

async fn answer(state: ServerState, dialect: Dialect, request: Request) -> Result<Response, HttpError> {
    let began = Instant::now();
    let call = dispatch(&state, request, Purpose::Text).await?;
    let admission = call.service.admit()?;
    let started = call.handle(dialect, move |preparation| {
        let request = &preparation.request;
        let is_streamed = request.get("stream").flag()?.unwrap_or(false);
        let header = Header::new(dialect, preparation.service.name());
        let id = header.id.clone();
        Ok((id, writers::writer(header, dialect, request)?, preparation.start(admission)?, is_streamed))
    });
    let ((id, writer, generation, is_streamed), service) = started.await?;
    let ServerState { metrics, keep_alive, .. } = state;
    let exchange = Exchange {
        id,
        generation,
        writer,
        metrics,
        began,
        has_output: false,
        counted: Usage::default(),
        progress_logged: Instant::now(),
        is_finished: false,
        service,
    };
    Ok(if is_streamed { exchange.streamed(keep_alive) } else { exchange.whole().await? })
}

impl Exchange {
    async fn whole(mut self) -> Result<Response, RequestError> {
        let mut replies = vec![Delta::default(); self.generation.choices()];
        loop {
            match tokio::time::timeout(PROGRESS_TIME, self.next_update()).await {
                Ok(Ok(Some(Update { choice, delta }))) => replies[choice].append(delta),
                Ok(Ok(None)) => return Ok(self.writer.whole(replies, &self.generation)),
                Ok(Err(error)) => return Err(error),
                Err(_) => drop(self.prefill_progress()),
            }
        }
    }

    fn streamed(mut self, keep_alive: Duration) -> Response {
        let opening = self.writer.opening(&self.generation);
        let rest = stream::unfold(Some(self), move |exchange| async move {
            let mut exchange = exchange?;
            let (events, goes_on) = exchange.next_events(keep_alive).await;
            Some((events, goes_on.then_some(exchange)))
        });
        let events = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(Ok::<_, Infallible>);
        // Proxies such as nginx would otherwise collect the events.
        ([("x-accel-buffering", "no")], Sse::new(events)).into_response()
    }

    /// At least one event, within `keep_alive`, and whether more follow.
    async fn next_events(&mut self, keep_alive: Duration) -> (Vec<Event>, bool) {
        let deadline = Instant::now() + keep_alive;
        loop {
            let patience = deadline.saturating_duration_since(Instant::now()).min(PROGRESS_TIME);
            let events = match tokio::time::timeout(patience, self.next_update()).await {
                Ok(Ok(Some(update))) => self.writer.update(update, &self.generation),
                Ok(Ok(None)) => return (self.writer.closing(&self.generation), false),
                Ok(Err(error)) => return (self.writer.failure(error), false),
                Err(_) => {
                    let progress = self.prefill_progress().and_then(|_| self.writer.progress(&self.generation));
                    Vec::from_iter(progress.or_else(|| (Instant::now() >= deadline).then(|| self.writer.keep_alive())))
                }
            };
            if !events.is_empty() {
                return (events, true);
            }
        }
    }

    /// `None` unless the prompt is being computed. It is logged now and then.
    fn prefill_progress(&mut self) -> Option<Progress> {
        let progress = self.generation.progress();
        let done = progress.cached + progress.prefilled;
        let total = self.generation.usage().prompt;
        let rate = progress.prefill_rate().filter(|_| done < total)?;
        if self.progress_logged.elapsed() >= PROGRESS_LOG_TIME {
            self.progress_logged = Instant::now();
            let percent = 100 * done / total;
            tracing::info!("{}: read {done} of {total} prompt tokens ({percent}%), {rate:.1} tokens/s", self.id);
        }
        Some(progress)
    }

    async fn next_update(&mut self) -> Result<Option<Update>, RequestError> {
        let update = poll_fn(|context| self.generation.poll_update(context)).await.transpose();
        match &update {
            Ok(Some(_)) if !std::mem::replace(&mut self.has_output, true) => {
                self.metrics.first_output.observe(self.began.elapsed().as_secs_f64());
            }
            Ok(Some(_)) => {}
            Ok(None) => self.is_finished = true,
            Err(error) => tracing::warn!("{}: {}", self.id, error.for_log()),
        }
        let usage = self.generation.usage();
        self.metrics.count_tokens(std::mem::replace(&mut self.counted, usage), usage);
        update
    }
}

impl Drop for Exchange {
    /// Logs how the request ends: counts only, never text.
    fn drop(&mut self) {
        let name = self.service.name();
        let ending = if self.is_finished { "" } else { "; broken off" };
        tracing::info!("{} {name}: {}{ending}", self.id, self.generation.summary());
        self.metrics.duration.observe(self.began.elapsed().as_secs_f64());
    }
}
