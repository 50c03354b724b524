//! An [`Error`] carries its [`Kind`] and the user's next move as data.
//!
//! Most functions return it inside [`anyhow::Error`], so that callers can add context. The macros work as anyhow's do,
//! and take the hint last: `bail!("`{name}` is unfinished", hint = "repeat the command")`.

use std::fmt;

pub use anyhow::{Context, Result};

/// What went wrong, as far as a caller acts on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The command line or the request is wrong.
    Invalid,
    /// A well-formed request for something that qconv, the model or the device does not do.
    Unsupported,
    ContextExceeded,
    /// The queue is full. The same request can succeed later.
    Busy,
    ShuttingDown,
    /// A request names none of the server's models.
    UnknownModel,
    /// The model that a request names failed to load.
    NotLoaded,
    /// An artifact's files do not match its manifest.
    Damaged,
    /// The machine has neither an NVIDIA GPU nor a driver.
    NoDriver,
    OutOfMemory,
    /// The device can do nothing more in this process.
    DeviceLost,
    Failed,
}

impl Kind {
    /// Whether an operation of a `Device` can fail in this way.
    pub fn is_of_a_device(self) -> bool {
        matches!(self, Self::Unsupported | Self::OutOfMemory | Self::DeviceLost)
    }

    pub fn exit_status(self) -> u8 {
        if self == Self::Invalid { 2 } else { 1 }
    }

    /// The HTTP status, and the `code` in the body.
    pub fn http_status(self) -> (u16, &'static str) {
        match self {
            Self::Invalid => (400, "invalid_value"),
            Self::Unsupported => (400, "unsupported_value"),
            Self::ContextExceeded => (400, "context_length_exceeded"),
            Self::UnknownModel => (404, "model_not_found"),
            Self::NotLoaded => (500, "model_load_failed"),
            Self::Busy => (429, "queue_full"),
            Self::ShuttingDown => (503, "shutting_down"),
            _ => (500, "engine_failure"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    pub hint: Option<String>,
}

impl Error {
    pub fn new(message: impl ToString) -> Self {
        Self { kind: Kind::Failed, message: message.to_string(), hint: None }
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn with_hint(self, hint: impl ToString) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Puts `context` and a colon before the message.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

/// The one place that lays out a hint, for a terminal and for an HTTP body alike.
impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(formatter, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Joins a chain of causes into one message, with the kind and the hint of the [`Error`] at its root.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let mut causes = error.chain().rev();
        let root = causes.next().expect("an error is in its own chain");
        causes.fold(root.downcast_ref().cloned().unwrap_or_else(|| Self::new(root)), Self::context)
    }
}

/// Makes an [`Error`] from a format string and its arguments, and then `hint = ...` if there is a next move.
#[macro_export]
macro_rules! error {
    (@[$($message:tt)*] hint = $hint:literal $(,)?) => { $crate::error!(@[$($message)*]).with_hint(format!($hint)) };
    (@[$($message:tt)*] hint = $hint:expr $(,)?) => { $crate::error!(@[$($message)*]).with_hint($hint) };
    (@[$($message:tt)*] $argument:expr $(, $($rest:tt)*)?) => { $crate::error!(@[$($message)* $argument,] $($($rest)*)?) };
    (@[$($message:tt)*]) => { $crate::Error::new(format!($($message)*)) };
    ($format:literal $(, $($rest:tt)*)?) => { $crate::error!(@[$format,] $($($rest)*)?) };
}

/// [`error!`] of the kind [`Kind::Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($arguments:tt)*) => { $crate::error!($($arguments)*).with_kind($crate::Kind::Invalid) };
}

/// Returns an [`error!`], or an error that is already made.
#[macro_export]
macro_rules! bail {
    ($format:literal $($rest:tt)*) => { return Err($crate::error!($format $($rest)*).into()) };
    ($error:expr) => { return Err($error.into()) };
}

#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        match $condition {
            true => {}
            false => $crate::bail!($($error)*),
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_keeps_the_kind_and_the_hint() {
        let flag = "--bits";
        let root = invalid!("{flag} is {}", 99, hint = "lower {flag}");
        let error = Error::from(anyhow::Error::from(root).context("in qconv.toml").context("cannot start"));
        assert_eq!((error.kind.exit_status(), error.hint.as_deref()), (2, Some("lower --bits")));
        assert_eq!(error.to_string(), "cannot start: in qconv.toml: --bits is 99\nhint: lower --bits");
    }

    #[test]
    fn another_library_s_error_is_a_plain_failure() {
        let error = Error::from("x".parse::<u8>().context("`x`").unwrap_err());
        assert_eq!(error, error!("`x`: invalid digit found in string"));
        assert_eq!((error.kind.exit_status(), error.kind.http_status().0), (1, 500));
    }
}
