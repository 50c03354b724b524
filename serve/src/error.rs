//! Why a request got no reply.

use std::fmt;
use std::ops::Deref;

use qconv_error::{Error, Kind};

pub(crate) type Result<T, E = RequestError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestError {
    pub error: Error,
    /// The field at fault, such as `messages[2].content`.
    pub field: Option<String>,
}

impl RequestError {
    pub(crate) fn new(field: &str, error: Error) -> Self {
        Self { error, field: Some(field.into()) }
    }

    /// The message is the field's name, and then that of `problem`.
    pub(crate) fn about(field: &str, kind: Kind, problem: Error) -> Self {
        Self::new(field, Error { kind, message: format!("`{field}` {}", problem.message), ..problem })
    }

    /// One line, without any of the prompt. What a template, a grammar's compiler or a decoder says of a field follows
    /// a colon, and may quote that field.
    pub(crate) fn for_log(&self) -> String {
        let own_words = self.message.split_once(": ").filter(|_| self.field.is_some()).map(|(own, _)| own);
        format!("{:.400}", own_words.unwrap_or(&self.message)).replace(char::is_control, " ")
    }

    pub(crate) fn with_hint(self, hint: &str) -> Self {
        Self { error: self.error.with_hint(hint), ..self }
    }
}

impl Deref for RequestError {
    type Target = Error;

    fn deref(&self) -> &Error {
        &self.error
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self { error, field: None }
    }
}

/// So `?` passes up the kind and the hint as data.
impl From<RequestError> for anyhow::Error {
    fn from(error: RequestError) -> Self {
        error.error.into()
    }
}
