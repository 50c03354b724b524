//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{ErrorKind, RequestError};

const RETRY_AFTER_SECONDS: &str = "1";

pub(super) struct HttpError {
    status: StatusCode,
    code: &'static str,
    field: Option<String>,
    message: String,
}

impl HttpError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, field: None, message: message.into() }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}})
    }
}

impl From<RequestError> for HttpError {
    fn from(error: RequestError) -> Self {
        let (status, code) = match error.kind {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "invalid_value"),
            ErrorKind::Unsupported => (StatusCode::BAD_REQUEST, "unsupported_value"),
            ErrorKind::ContextExceeded => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            ErrorKind::Busy => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            ErrorKind::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            ErrorKind::Failed => (StatusCode::INTERNAL_SERVER_ERROR, "engine_failure"),
        };
        Self { status, code, field: error.field, message: error.message }
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let retry =
            (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        (self.status, retry, Json(self.to_json())).into_response()
    }
}
