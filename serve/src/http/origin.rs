//! Which web pages may use the server.
//!
//! A browser asks first before it lets a page send JSON to another origin, so such a request that does arrive is from
//! a program or has been through a proxy. It sends forms and plain text unasked, and those are refused.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::body;
use super::error::HttpError;

const ANY: &str = "*";

pub(super) struct Policy {
    pub origins: Vec<String>,
    /// Whether listening on loopback is all that protects the server.
    pub is_private: bool,
    pub port: u16,
}

/// An origin as browsers write it.
pub(super) fn parse(text: &str) -> Result<String> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin =
        origin.split_once("://").is_some_and(|(scheme, host)| !scheme.is_empty() && !host.contains(['/', '*']));
    ensure!(
        is_origin || origin == ANY || origin == "null",
        "`{text}` is not a web origin\nhint: give --allow-origin a scheme and a host, such as http://localhost:3000, or `*`"
    );
    Ok(origin)
}

impl Policy {
    /// For a page that no flag names.
    fn lets_in(&self, origin: &str, request: &Request) -> bool {
        let given = |name| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (scheme, authority) = origin.split_once("://").unwrap_or_default();
        let is_same_host = !authority.is_empty() && given("host") == authority;
        // Anyone can point a name of theirs at 127.0.0.1, but gets neither HTTPS nor another port that way.
        let named = authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map(|(host, _)| host);
        let is_direct = is_same_host && scheme == "http" && (named.is_some() || self.port == 80);
        if self.is_private && is_direct && !is_address_or_localhost(named.unwrap_or(authority)) {
            return false;
        }
        let was_asked_for = given("content-type").to_ascii_lowercase().starts_with("application/json");
        // Behind a proxy that rewrites `Host`, only the browser knows.
        request.method() != Method::POST || was_asked_for || is_same_host || given("sec-fetch-site") == "same-origin"
    }
}

fn is_address_or_localhost(host: &str) -> bool {
    host == "localhost" || host.ends_with(".localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

pub(super) async fn check(State(policy): State<Arc<Policy>>, request: Request, next: Next) -> Response {
    let Some(given) = request.headers().get(header::ORIGIN).cloned() else { return next.run(request).await };
    let origin = String::from_utf8_lossy(given.as_bytes()).to_ascii_lowercase();
    let is_preflight =
        request.method() == Method::OPTIONS && request.headers().contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    if policy.origins.iter().any(|allowed| allowed == ANY || *allowed == origin) {
        let mut response = if is_preflight { preflight(request.headers()) } else { next.run(request).await };
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, given);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after"));
        headers.append(header::VARY, HeaderValue::from_static("origin"));
        return response;
    }
    // Browser extensions and desktop programs name origins that no web page can claim.
    let is_page = origin == "null" || origin.starts_with("http://") || origin.starts_with("https://");
    if !is_preflight && (!is_page || policy.lets_in(&origin, &request)) {
        return next.run(request).await;
    }
    let message = format!("pages from {origin} may not use this server\nhint: start it with `--allow-origin {origin}`");
    body::refuse(request, HttpError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message)).await
}

/// A preflight never has the key.
fn preflight(headers: &HeaderMap) -> Response {
    let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let allowed = [
        ("access-control-allow-methods", "GET, POST"),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "600"),
    ];
    (StatusCode::NO_CONTENT, allowed, asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]), ())
        .into_response()
}
