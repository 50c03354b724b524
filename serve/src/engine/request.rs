//! What goes into the engine and what comes out.

use std::task::{Context, Poll};

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::sampling::{InvalidParameter, Logprobs, SamplingParams};

/// A prompt to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// `None` lets the reply run to the end of the context, which also cuts a larger number short.
    pub max_tokens: Option<usize>,
    pub sampling: SamplingParams,
    /// Tokens that end the reply.
    pub stop_tokens: Vec<u32>,
    /// Lengths of the prompt's prefixes that a later prompt may share: message boundaries, and the end of the
    /// assistant header. A recurrent model's state is saved there. Any order; those past the prompt are ignored.
    pub checkpoints: Vec<usize>,
    /// Report each token's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

/// Why a request was not taken.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SubmitError {
    #[error("the queue is full\nhint: try again in a moment")]
    QueueFull,
    #[error(
        "the prompt has at least {prompt} tokens, which leaves no room for a reply in the context of {context}\n\
         hint: shorten the prompt, or raise --context"
    )]
    TooLong { prompt: usize, context: usize },
    #[error("the prompt is empty\nhint: send at least one token")]
    Empty,
    #[error("the prompt holds the token id {token}, but the model's ids are below {vocabulary}")]
    BadToken { token: u32, vocabulary: usize },
    #[error(transparent)]
    Invalid(#[from] InvalidParameter),
    #[error("the engine is shutting down")]
    ShuttingDown,
}

/// Token counts of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: usize,
    /// Prompt tokens that came from the prompt cache.
    pub cached: usize,
    /// Tokens generated, a final stop token included.
    pub completion: usize,
    /// Drafts that became part of the reply.
    pub accepted: usize,
    pub rejected: usize,
}

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprobs: Option<Logprobs>,
    /// The counts up to and including this token, for a reader that stops early.
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model chose this stop token. It is not sent as a [`Token`].
    Stop(u32),
    /// `max_tokens` or the end of the context.
    Length,
}

/// Why a request ended without a complete reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the model gave non-finite logits at position {position}\nhint: check the model with `qconv verify`")]
    NonFinite { position: usize },
    #[error("the engine failed on this request: {0}")]
    Internal(String),
    #[error("the engine shut down before the reply was complete")]
    ShutDown,
}

/// A reply is any number of `Token`s, then one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Token(Token),
    Finished { reason: FinishReason, usage: Usage },
    Failed(Failure),
}

/// The events of one request. The engine never waits for them to be read, and dropping this cancels the request.
#[derive(Debug)]
pub struct Reply {
    events: UnboundedReceiver<Event>,
    ended: bool,
}

impl Reply {
    pub(super) fn channel() -> (UnboundedSender<Event>, Self) {
        let (sender, events) = mpsc::unbounded_channel();
        (sender, Self { events, ended: false })
    }

    /// The next event, or `None` after the last. Cancel safe.
    pub async fn recv(&mut self) -> Option<Event> {
        std::future::poll_fn(|context| self.poll_recv(context)).await
    }

    /// [`recv`](Self::recv) for streams.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_recv(context).map(|event| self.note(event))
    }

    /// [`recv`](Self::recv) for code outside an async runtime.
    pub fn blocking_recv(&mut self) -> Option<Event> {
        let event = self.events.blocking_recv();
        self.note(event)
    }

    /// Makes sure that a reply has a last event even if the engine's thread is gone.
    fn note(&mut self, event: Option<Event>) -> Option<Event> {
        if self.ended {
            return None;
        }
        let event = event.unwrap_or_else(|| Event::Failed(Failure::Internal("the engine has stopped".into())));
        self.ended = !matches!(event, Event::Token(_));
        Some(event)
    }
}
