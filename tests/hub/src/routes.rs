//! The hub's read API, and the faults applied to every answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::repos::Commit;
use crate::xet::{XetServer, is_for_xet};
use crate::{Fault, Request, Shared, State, writes};

pub(crate) struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    pub fn json(value: &Value) -> Self {
        Self::new(200, value.to_string()).with("content-type", "application/json")
    }

    pub fn error(status: u16, code: &str) -> Self {
        Self::new(status, json!({"error": code}).to_string()).with("x-error-code", code)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

pub(crate) fn router(shared: Arc<Shared>, to_storage: bool) -> Router {
    Router::new().fallback(move |request: extract::Request| async move {
        let (head, body) = request.into_parts();
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let mut request = Request {
            method: head.method.to_string(),
            path: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            range_start: header("range")
                .and_then(|range| range.strip_prefix("bytes=")?.split('-').next()?.parse().ok()),
            range_end: header("range").and_then(|range| range.split_once('-')?.1.parse().ok()),
            token: header("authorization").map(|value| value.trim_start_matches("Bearer ").to_owned()),
            to_storage,
            content_type: header("content-type").map(str::to_owned),
            body: Bytes::new(),
        };
        let write_fault = writes::is_write(&request).then(|| take_fault(&mut shared.state(), &request.path)).flatten();
        if let Some(Fault::Ignore) = write_fault {
            shared.state().requests.push(request);
            return std::future::pending().await;
        }
        match axum::body::to_bytes(body, usize::MAX).await {
            Ok(body) => request.body = body,
            Err(_) => return Response::builder().status(400).body(Body::empty()).expect("no headers"),
        }
        if to_storage && is_for_xet(&request.path) && write_fault.is_none() {
            return through_xet(&shared, head, request).await;
        }
        respond(&shared, request, write_fault)
    })
}

async fn through_xet(shared: &Shared, head: Parts, request: Request) -> Response {
    let server = shared.xet.get_or_init(XetServer::start).await;
    let response = server.forward(head, request.body.clone()).await;
    // A shard is what registers files.
    let files = if request.path.ends_with("/shards") { server.files().await } else { Vec::new() };
    let mut state = shared.state();
    files.into_iter().for_each(|file| state.storage.add(file));
    state.requests.push(request);
    response
}

fn respond(shared: &Shared, mut request: Request, write_fault: Option<Fault>) -> Response {
    let mut state = shared.state();
    state.requests.push(request.clone());
    if let Some((_, repo, commit)) = state.pending_move.take_if(|(part, ..)| request.path.contains(&*part)) {
        state.repos.set_revision(&repo, "main", &commit);
    }
    let (mut answer, fault) = match write_fault {
        // These take the place of the write. The others spoil it or its answer.
        Some(Fault::Status(_) | Fault::RateLimit { .. } | Fault::Redirect(_)) => (Answer::new(200, ""), write_fault),
        _ if writes::is_write(&request) => {
            let segments = segments(&request.path);
            let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
            (writes::route(shared, &mut state, &request, &segments, write_fault.as_ref()), write_fault)
        }
        _ => {
            let answer = route(shared, &state, &request);
            // A redirect passes its fault on to the request that follows it.
            let fault = if answer.status == 302 { None } else { take_fault(&mut state, &request.path) };
            (answer, fault)
        }
    };
    match &fault {
        Some(Fault::Status(status)) => {
            let message = format!("injected fault, token {}", request.token.as_deref().unwrap_or("absent"));
            answer = Answer::new(*status, "injected fault").with("x-error-message", message);
        }
        Some(Fault::RateLimit { seconds }) => answer = Answer::new(429, "slow down").with("retry-after", seconds),
        Some(Fault::Body(body)) => answer = Answer::new(200, body.clone()),
        Some(Fault::WebPage) => answer = Answer::new(200, "<html>Busy</html>").with("content-type", "text/html"),
        Some(Fault::Redirect(location)) => answer = Answer::new(302, "").with("location", location),
        Some(Fault::WrongRange) => {
            request.range_start = Some(0);
            answer = route(shared, &state, &request);
        }
        Some(Fault::SliceAs200 { content_range, .. }) if answer.status == 206 => {
            answer.status = 200;
            answer.headers.retain(|(name, _)| *content_range || *name != "content-range");
        }
        Some(Fault::ContentRange(range)) if answer.status == 206 => {
            answer.headers.retain(|(name, _)| *name != "content-range");
            answer = answer.with("content-range", range);
        }
        Some(Fault::SliceAs200 { .. } | Fault::ContentRange(_)) => {}
        Some(Fault::Corrupt) => {
            let mut bytes = answer.body.to_vec();
            if let Some(byte) = bytes.get_mut(answer.body.len() / 2) {
                *byte ^= 1;
            }
            answer.body = bytes.into();
        }
        Some(Fault::Cut { .. } | Fault::Stall { .. } | Fault::StoreShort | Fault::Ignore) | None => {}
    }
    let mut head = Response::builder().status(answer.status);
    if !matches!(fault, Some(Fault::SliceAs200 { content_length: false, .. } | Fault::WebPage)) {
        head = head.header("content-length", answer.body.len());
    }
    let head = answer.headers.into_iter().fold(head, |head, (name, value)| head.header(name, value));
    head.body(deliver(shared, answer.body, fault)).expect("valid headers")
}

fn take_fault(state: &mut State, path: &str) -> Option<Fault> {
    let (_, fault, times) = state.faults.iter_mut().find(|(part, _, times)| *times > 0 && path.contains(part))?;
    *times -= 1;
    Some(fault.clone())
}

fn deliver(shared: &Shared, mut body: Bytes, fault: Option<Fault>) -> Body {
    let (after, cut) = match fault {
        Some(Fault::Cut { after }) => (after, true),
        Some(Fault::Stall { after }) => (after, false),
        Some(Fault::SliceAs200 { .. }) => return Body::from_stream(stream::iter([io::Result::Ok(body)])),
        _ => return body.into(),
    };
    let first = body.split_to(after.min(body.len()));
    let mut release = shared.release.subscribe();
    let rest = async move {
        if cut {
            // The pause makes the server flush the first part before it drops the connection.
            tokio::time::sleep(Duration::from_millis(5)).await;
            return Err(io::Error::other("injected cut"));
        }
        let _ = release.changed().await;
        Ok(body)
    };
    Body::from_stream(stream::iter([Ok(first)]).chain(stream::once(rest)))
}

fn route(shared: &Shared, state: &State, request: &Request) -> Answer {
    if request.token.as_ref().is_some_and(|token| state.expired_tokens.contains(token)) {
        return Answer::new(401, "").with("x-error-message", "this token has expired");
    }
    if !request.to_storage && state.token.is_some() && request.token != state.token {
        return Answer::new(401, "Invalid credentials");
    }
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let segments = segments(path);
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    // A dataset is a repository that was added as `datasets/owner/name`.
    let (prefix, segments) = match segments.as_slice() {
        ["api", "datasets", rest @ ..] => ("datasets/", [&["api", "models"], rest].concat()),
        ["datasets", rest @ ..] => ("datasets/", rest.to_vec()),
        all => ("", all.to_vec()),
    };
    let (owner, name, kind, revision, file) = match segments.as_slice() {
        ["api", "models", owner, name] => (owner, name, "revision", "main", String::new()),
        ["api", "models", owner, name, "refs"] => (owner, name, "refs", "main", String::new()),
        ["api", "models", owner, name, kind, revision] => (owner, name, *kind, *revision, String::new()),
        [owner, name, "resolve", revision, file @ ..] => (owner, name, "resolve", *revision, file.join("/")),
        _ => return Answer::new(404, "no such route"),
    };
    let repo = format!("{prefix}{owner}/{name}");
    let commit = match state.repos.find(&repo, revision) {
        Ok(commit) => commit,
        Err(code) => return Answer::error(404, code),
    };
    if revision == commit.id && state.hidden_commits.contains(&kind) {
        return Answer::new(404, "not in this mirror");
    }
    match kind {
        "revision" => {
            let siblings: Vec<Value> = commit.files.keys().map(|name| json!({"rfilename": name})).collect();
            let private = state.private.contains(&repo);
            // Of YAML, this hub reads only front matter that is JSON.
            let readme = commit.files.get("README.md").and_then(|blob| str::from_utf8(&blob.bytes).ok());
            let card = readme.and_then(|text| text.split("---").nth(1)?.parse::<Value>().ok());
            Answer::json(
                &json!({"id": repo, "sha": commit.id, "private": private, "siblings": siblings, "cardData": card}),
            )
        }
        "refs" => Answer::json(&json!({"branches": [{"name": "main", "targetCommit": commit.id}], "tags": []})),
        "tree" => tree(state, commit, &format!("{}{path}", shared.url), query),
        // The storage knows nothing of commits.
        "resolve" if state.omit_commit_header || request.to_storage => resolve(shared, state, commit, &file, request),
        "resolve" => resolve(shared, state, commit, &file, request).with("x-repo-commit", &commit.id),
        _ => Answer::new(404, "no such route"),
    }
}

fn tree(state: &State, commit: &Commit, url: &str, query: &str) -> Answer {
    let mut entries = commit.listing(state.gated);
    if let Some(edit) = &state.edit_listing {
        edit(&mut entries);
    }
    let start = query.split('&').find_map(|pair| pair.strip_prefix("cursor=")?.parse().ok()).unwrap_or(0);
    let page: Vec<&Value> = entries.iter().skip(start).take(state.page_size.unwrap_or(1000)).collect();
    let answer = Answer::json(&json!(page));
    let end = start + page.len();
    if end < entries.len() { answer.with("link", format!("<{url}?cursor={end}>; rel=\"next\"")) } else { answer }
}

fn resolve(shared: &Shared, state: &State, commit: &Commit, file: &str, request: &Request) -> Answer {
    if state.gated {
        return Answer::error(if request.token.is_some() { 403 } else { 401 }, "GatedRepo");
    }
    let Some(blob) = commit.files.get(file) else { return Answer::error(404, "EntryNotFound") };
    let size = blob.bytes.len();
    if state.redirect_files && !request.to_storage {
        let redirect = Answer::new(302, "").with("location", format!("{}{}", shared.storage_url, request.path));
        return redirect.with("x-linked-etag", blob.etag()).with("x-linked-size", size);
    }
    let answer = match request.range_start.filter(|_| !state.ignore_range).map(|start| start as usize) {
        None => Answer::new(200, blob.bytes.clone()),
        Some(start) if start >= size => Answer::new(416, "").with("content-range", format!("bytes */{size}")),
        Some(start) => {
            let last = request.range_end.map_or(size - 1, |last| (last as usize).min(size - 1));
            Answer::new(206, blob.bytes.slice(start..=last))
                .with("content-range", format!("bytes {start}-{last}/{size}"))
        }
    };
    answer.with("etag", blob.etag())
}

fn segments(path: &str) -> Vec<String> {
    path.split('?').next().unwrap_or_default().split('/').skip(1).map(percent_decode).collect()
}

fn percent_decode(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let (escape, rest) = part.split_at_checked(2).unwrap_or(("", part));
        bytes.extend(hex::decode(escape).unwrap_or_default());
        bytes.extend(rest.bytes());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
