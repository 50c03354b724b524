//! Errors, in the shape of each dialect.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use qconv_error::{Error, Kind};
use serde_json::{Value, json};

use crate::RequestError;
use crate::request::Dialect;

const RETRY_AFTER_SECONDS: &str = "1";

/// A status and a code come from the error's [`Kind`], unless the fault is one of HTTP itself.
pub(super) struct HttpError {
    status: StatusCode,
    code: &'static str,
    cause: RequestError,
}

impl HttpError {
    pub fn new(status: StatusCode, code: &'static str, error: Error) -> Self {
        Self { status, code, cause: error.into() }
    }

    pub fn to_json(&self, dialect: Dialect) -> Value {
        if dialect == Dialect::Anthropic { self.to_anthropic() } else { self.to_openai() }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let retry =
            (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        let cause = Cause(format!("{}: {}", self.code, self.cause.for_log()));
        (self.status, retry, Extension(cause), Json(self.to_json(dialect))).into_response()
    }

    fn to_anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // This shape has no code, so clients look for these words when they decide to shorten a conversation.
        let opening = if self.cause.kind == Kind::ContextExceeded { "prompt is too long: " } else { "" };
        json!({"type": "error", "error": {"type": kind, "message": format!("{opening}{}", self.cause)}})
    }

    fn to_openai(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let RequestError { error, field } = &self.cause;
        json!({"error": {"message": error.to_string(), "type": kind, "param": field, "code": self.code}})
    }
}

impl From<RequestError> for HttpError {
    fn from(cause: RequestError) -> Self {
        let (status, code) = cause.kind.http_status();
        Self { status: StatusCode::from_u16(status).expect("a valid status"), code, cause }
    }
}

/// Why a request was refused, on its way to the log.
#[derive(Clone)]
struct Cause(String);

pub(super) async fn log_refusal(request: Request, next: Next) -> Response {
    let target = format!("{} {:.200}", request.method(), request.uri().path());
    let response = next.run(request).await;
    if let Some(Cause(cause)) = response.extensions().get() {
        tracing::warn!("{target} refused with {} {cause}", response.status().as_u16());
    }
    response
}

/// The dialect in which to refuse a request that has not reached a dialect's route.
pub(super) fn dialect_of(request: &Request) -> Dialect {
    let path = request.uri().path();
    let path = path.strip_prefix("/v1").unwrap_or(path);
    let is_anthropic = path.starts_with("/messages")
        || (request.headers().contains_key("anthropic-version") && path.starts_with("/models"));
    if is_anthropic { Dialect::Anthropic } else { Dialect::Chat }
}
