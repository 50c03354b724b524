//! `POST /page/markdown`. One thread of its own does the work, so it takes no thread that prepares prompts, and at most
//! one core from the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use qconv_error::error;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::markdown::{self, Highlighter, Rendered};
use crate::http::body;
use crate::http::client::Client;
use crate::http::error::HttpError;
use crate::request::Dialect;

const MAX_BODY_KIB: usize = 512;
/// Requests that are being read, wait or are rendered. A tab sends one at a time.
const MAX_REQUESTS: usize = 32;
/// Code that is not highlighted by then stays plain, and the next request goes on from there.
const HIGHLIGHT_TIME: Duration = Duration::from_millis(200);
/// The compiled grammars are freed after this long without work.
const IDLE_TIME: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(super) struct Renderer {
    jobs: Sender<Job>,
    places: Arc<Semaphore>,
}

#[derive(Deserialize)]
struct Input {
    text: String,
}

struct Job {
    text: String,
    result: oneshot::Sender<Rendered>,
    _place: OwnedSemaphorePermit,
}

impl Renderer {
    /// The thread ends with the last clone.
    pub fn start() -> Self {
        let (jobs, queue) = mpsc::channel();
        if let Err(error) = thread::Builder::new().name("markdown".into()).spawn(move || work(&queue)) {
            tracing::warn!("the chat page will show plain text, as no thread could be started: {error}");
        }
        Self { jobs, places: Arc::new(Semaphore::new(MAX_REQUESTS)) }
    }

    async fn render(&self, request: Request, place: OwnedSemaphorePermit) -> Result<Rendered, HttpError> {
        let Input { text } = read(request).await?;
        let (result, rendered) = oneshot::channel();
        // If this fails, it drops `result`.
        let _ = self.jobs.send(Job { text, result, _place: place });
        let failed = error!("cannot render this Markdown");
        rendered.await.map_err(|_| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", failed))
    }
}

pub(super) async fn answer(State(renderer): State<Renderer>, request: Request) -> Response {
    if request.body().size_hint().lower() > (MAX_BODY_KIB << 10) as u64 {
        let error = error!("the request is larger than {MAX_BODY_KIB} KiB", hint = "render the text in parts");
        return body::refuse(request, HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", error)).await;
    }
    let Ok(place) = renderer.places.clone().try_acquire_owned() else {
        let error = error!("{MAX_REQUESTS} texts are waiting to be rendered", hint = "try again in a second");
        return body::refuse(request, HttpError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", error)).await;
    };
    match renderer.render(request, place).await {
        Ok(rendered) => Json(rendered).into_response(),
        Err(error) => error.response(Dialect::Chat),
    }
}

async fn read(request: Request) -> Result<Input, HttpError> {
    let _waiting = Client::of(&request).waiting();
    let bytes = axum::body::to_bytes(request.into_body(), MAX_BODY_KIB << 10).await.map_err(|error| {
        HttpError::new(StatusCode::BAD_REQUEST, "unreadable_body", error!("cannot read the request: {error}"))
    })?;
    serde_json::from_slice(&bytes).map_err(|_| {
        let error = error!("the request has no text", hint = "send a JSON object with the string `text`");
        HttpError::new(StatusCode::BAD_REQUEST, "invalid_json", error)
    })
}

fn work(queue: &Receiver<Job>) {
    let mut highlighter = Highlighter::default();
    loop {
        match queue.recv_timeout(IDLE_TIME) {
            Ok(job) if job.result.is_closed() => {}
            Ok(job) => {
                let deadline = Instant::now() + HIGHLIGHT_TIME;
                match catch_unwind(AssertUnwindSafe(|| markdown::render(&job.text, &mut highlighter, deadline))) {
                    // Nobody reads it if the client has left.
                    Ok(rendered) => drop(job.result.send(rendered)),
                    // A library's panic fails one request.
                    Err(_) => highlighter = Highlighter::default(),
                }
            }
            Err(RecvTimeoutError::Timeout) => highlighter = Highlighter::default(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::extract::ConnectInfo;

    use super::*;

    #[tokio::test]
    async fn requests_past_a_limit_are_refused_and_give_their_place_back() {
        let renderer = Renderer::start();
        let status = async |body: &str| {
            let mut request = Request::new(body.to_owned().into());
            request.extensions_mut().insert(ConnectInfo(Client::new(Duration::MAX)));
            answer(State(renderer.clone()), request).await.status().as_u16()
        };
        let text = r#"{"text": "a"}"#;
        let all = renderer.places.acquire_many(MAX_REQUESTS as u32).await.unwrap();
        assert_eq!(status(text).await, 429);
        drop(all);
        assert_eq!(status(&format!("{text}{}", " ".repeat(MAX_BODY_KIB << 10))).await, 413);
        for _ in 0..=MAX_REQUESTS {
            assert_eq!([status("{}").await, status(text).await], [400, 200]);
        }
    }
}
