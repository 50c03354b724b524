//! How far a request has come, and how long that took.

use std::time::{Duration, Instant};

/// The engine writes it as the request runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Prompt tokens that came from the prompt cache.
    pub cached: usize,
    /// Prompt tokens that have been computed.
    pub prefilled: usize,
    /// From when it left the queue to the latest step of its prompt, which gives the first token.
    pub(super) prefill: Option<(Instant, Instant)>,
    /// Tokens after the first.
    pub(super) decoded: usize,
    /// From the first token to the latest.
    pub(super) decode: Option<(Instant, Instant)>,
}

fn union(first: Option<(Instant, Instant)>, second: Option<(Instant, Instant)>) -> Option<(Instant, Instant)> {
    first.into_iter().chain(second).reduce(|first, second| (first.0.min(second.0), first.1.max(second.1)))
}

fn until_now(span: Option<(Instant, Instant)>) -> Option<(Instant, Instant)> {
    let now = Instant::now();
    union(span, Some((now, now)))
}

fn length(span: Option<(Instant, Instant)>) -> Duration {
    span.map_or(Duration::ZERO, |(start, end)| end - start)
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0 && !time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}

impl Progress {
    pub(super) fn record_prefill(&mut self, cached: usize, computed: usize) {
        self.cached = cached;
        self.prefilled = computed.saturating_sub(cached);
        self.prefill = until_now(self.prefill);
    }

    pub(super) fn record_token(&mut self) {
        self.decoded += usize::from(self.decode.is_some());
        self.decode = until_now(self.decode);
    }

    /// Of two replies that run side by side.
    pub fn beside(self, other: Self) -> Self {
        Self {
            cached: self.cached + other.cached,
            prefilled: self.prefilled + other.prefilled,
            prefill: union(self.prefill, other.prefill),
            decoded: self.decoded + other.decoded,
            decode: union(self.decode, other.decode),
        }
    }

    /// Without its prompt, which another reply has too.
    pub fn of_reply_alone(self) -> Self {
        Self { decoded: self.decoded, decode: self.decode, ..Self::default() }
    }

    pub fn prefill_time(&self) -> Duration {
        length(self.prefill)
    }

    pub fn decode_time(&self) -> Duration {
        length(self.decode)
    }

    /// In tokens a second.
    pub fn prefill_rate(&self) -> Option<f64> {
        rate(self.prefilled, self.prefill_time())
    }

    /// The first token costs no step of its own, so a reply of one token has no rate.
    pub fn decode_rate(&self) -> Option<f64> {
        rate(self.decoded, self.decode_time())
    }
}
