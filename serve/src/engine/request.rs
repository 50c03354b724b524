//! What goes into the engine and what comes out.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use qconv_error::{Error, Kind, error};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Progress, PromptImages};
use crate::sampling::{Constraint, Logprobs, SamplingParams};

/// A prompt to continue.
#[derive(Clone, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub images: PromptImages,
    /// `None` lets the reply run to the end of the context, which also cuts a larger number short. With 0,
    /// only the prompt is computed.
    pub max_tokens: Option<usize>,
    pub sampling: SamplingParams,
    pub constraint: Option<Arc<Constraint>>,
    /// Tokens that end the reply.
    pub stop_tokens: Vec<u32>,
    /// Lengths of the prompt's prefixes that a later prompt may share: message boundaries, and the end of the
    /// assistant header. A recurrent model's state is saved there. Any order; those past the prompt are ignored.
    pub save_points: Vec<usize>,
    /// Report each token's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    pub readout: Readout,
}

/// What to report about the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readout {
    #[default]
    Nothing,
    /// Each token's log-probability, and this many of the likeliest tokens. The whole prompt is then computed, since
    /// the prompt cache keeps no logits.
    Logprobs(usize),
    /// The last token's hidden state, after the final norm.
    LastState,
}

/// What the engine notes about a request besides its events. The readout is whole by the first event.
#[derive(Debug, Default)]
pub(crate) struct Record {
    pub progress: Progress,
    /// From the prompt's second token on, if they were asked for.
    pub prompt_logprobs: Option<Vec<Logprobs>>,
    /// Of the stop token, which is sent as no [`Token`].
    pub stop_logprobs: Option<Logprobs>,
    pub last_state: Vec<f32>,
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

/// A reply is any number of `Token`s, then one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Token(Token),
    Finished { reason: FinishReason, usage: Usage },
    Failed(Error),
}

/// The events of one request. The engine never waits for them to be read, and dropping this cancels the request.
#[derive(Debug)]
pub struct Reply {
    pub(super) events: Option<UnboundedReceiver<Event>>,
    pub(crate) record: Arc<Mutex<Record>>,
}

impl Reply {
    /// The next event, or `None` after the last. There is a last event even if the engine's thread is gone.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let Some(events) = &mut self.events else { return Poll::Ready(None) };
        let event = ready!(events.poll_recv(context));
        let event = event.unwrap_or_else(|| Event::Failed(engine_failure(error!("the engine has stopped"))));
        self.events.take_if(|_| !matches!(event, Event::Token(_)));
        Poll::Ready(Some(event))
    }

    pub fn blocking_recv(&mut self) -> Option<Event> {
        pollster::block_on(poll_fn(|context| self.poll_recv(context)))
    }
}

/// Whatever the kind of its cause, it is not the request's fault.
pub(super) fn engine_failure(cause: Error) -> Error {
    cause.context("the engine failed on this request").with_kind(Kind::Failed)
}
