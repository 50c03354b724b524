//! A request inside the engine.

use std::sync::Arc;

use parking_lot::Mutex;
use qconv_error::{Error, error};
use qconv_model::Segment;
use tokio::sync::mpsc::{self, UnboundedSender};

use super::images::PendingImages;
use super::memory::{Lease, Prefix};
use super::prompt_cache::SavePoint;
use super::{Event, FinishReason, Readout, Record, Reply, Request, Token, Usage};
use crate::sampling::{Columns, Logprobs, Sampler};

/// `computed < tokens.len()` always holds: the newest token is the next step's input.
pub(super) struct Sequence {
    /// Ascends with arrival.
    pub id: u64,
    /// The prompt and the reply so far.
    pub tokens: Vec<u32>,
    /// What the prompt cache compares: the tokens, but with each image's digest in place of its placeholders.
    pub cache_ids: Vec<u32>,
    pub pending_images: PendingImages,
    /// How many tokens the lease's pages and slot hold.
    pub computed: usize,
    pub lease: Lease,
    /// The lengths at which to save the state, ascending.
    pub save_points: Vec<(usize, SavePoint)>,
    /// The main model's outputs for the last computed tokens, which the MTP head has not read yet.
    pub unread_states: Vec<f32>,
    /// Whether the lease's contents cannot be trusted.
    pub tainted: bool,
    /// After a panic in a step that it was part of: the length up to which it runs alone, to see if it was the cause.
    pub suspect_until: Option<usize>,
    pub output: ReplyState,
}

/// The reply's side of a sequence, which a preemption does not touch.
pub(super) struct ReplyState {
    pub sampler: Sampler,
    pub usage: Usage,
    max_tokens: usize,
    stop_tokens: Vec<u32>,
    logprobs: Option<usize>,
    pub readout: Readout,
    pub record: Arc<Mutex<Record>>,
    events: UnboundedSender<Event>,
    pub ending: Option<Result<FinishReason, Error>>,
}

/// The request's save points, and one before the prompt's last token, from which the same prompt can start again.
fn save_points(mut offsets: Vec<usize>, prompt: usize) -> Vec<(usize, SavePoint)> {
    offsets.retain(|&offset| offset <= prompt);
    offsets.sort_unstable();
    let header = offsets.pop().map(|offset| (offset, SavePoint::Header));
    let places =
        offsets.into_iter().map(|offset| (offset, SavePoint::Boundary)).chain(header).chain([(prompt, SavePoint::End)]);
    let mut places: Vec<_> = places.map(|(offset, place)| (offset.min(prompt - 1), place)).collect();
    places.dedup_by(|later, earlier| {
        if later.0 == earlier.0 && earlier.1 == SavePoint::Boundary {
            earlier.1 = later.1;
        }
        later.0 == earlier.0
    });
    places
}

impl Sequence {
    /// The request has been checked: its prompt is neither empty nor as long as the context.
    pub(super) fn new(id: u64, request: Request, context: usize, ids_without_token: Arc<[u32]>) -> (Self, Reply) {
        let prompt = request.prompt.len();
        let max_tokens = request.max_tokens.unwrap_or(usize::MAX).min(context - prompt);
        let (events, receiver) = mpsc::unbounded_channel();
        let output = ReplyState {
            sampler: Sampler::new(request.sampling, &request.prompt, ids_without_token, request.constraint),
            usage: Usage { prompt, ..Usage::default() },
            max_tokens,
            stop_tokens: request.stop_tokens,
            logprobs: request.logprobs,
            readout: request.readout,
            record: Arc::default(),
            events,
            ending: None,
        };
        let reply = Reply { events: Some(receiver), record: output.record.clone() };
        let sequence = Self {
            id,
            cache_ids: request.images.keys(&request.prompt),
            pending_images: PendingImages::new(request.images),
            tokens: request.prompt,
            computed: 0,
            lease: Lease::default(),
            save_points: save_points(request.save_points, prompt),
            unread_states: Vec::new(),
            tainted: false,
            suspect_until: None,
            output,
        };
        (sequence, reply)
    }

    /// Whether it may start from a prefix that the prompt cache holds.
    pub(super) fn may_reuse_cache(&self) -> bool {
        !matches!(self.output.readout, Readout::Logprobs(_)) || self.output.usage.completion > 0
    }

    /// Notes that the prompt is computed up to `length`, unless that was done before a preemption.
    pub(super) fn record_prefill(&self, length: usize) {
        let Usage { cached, completion, .. } = self.output.usage;
        if completion == 0 {
            self.output.record.lock().progress.record_prefill(cached, length);
        }
    }

    /// Whether it cannot go on before an image has been through the tower.
    pub(super) fn waits_for_image(&self) -> bool {
        self.next_stop() == self.computed
    }

    /// Whether all that is left to compute is a generated token.
    pub(super) fn is_decoding(&self) -> bool {
        self.computed + 1 == self.tokens.len() && self.output.usage.completion > 0
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.suspect_until.is_some_and(|length| self.computed < length)
    }

    /// How far the next step may compute: to the next save point or unencoded image, or to the end.
    pub(super) fn next_stop(&self) -> usize {
        let mut lengths = self.save_points.iter().map(|&(length, _)| length);
        let stop = lengths.find(|&length| length > self.computed).unwrap_or(self.tokens.len());
        self.pending_images.next_unencoded(self.computed).map_or(stop, |(_, start)| start.clamp(self.computed, stop))
    }

    /// The save point that it has just reached, if any.
    pub(super) fn save_point(&self) -> Option<SavePoint> {
        let found = self.save_points.binary_search_by_key(&self.computed, |&(length, _)| length);
        found.ok().map(|index| self.save_points[index].1)
    }

    pub(super) fn segment<'a>(&'a self, tokens: &'a [u32], start: usize, tentative: usize) -> Segment<'a> {
        Segment { tokens, start, pages: &self.lease.pages, slot: self.lease.slot, tentative }
    }

    /// What is computed. The MTP head must have caught up.
    pub(super) fn prefix(&self) -> Prefix<'_> {
        let tokens = &self.cache_ids[..self.computed];
        Prefix { tokens, lease: &self.lease, last_state: &self.unread_states, owner: self.id }
    }

    pub(super) fn fail(&mut self, failure: Error) {
        self.tainted = true;
        self.output.ending.get_or_insert(Err(failure));
    }

    pub(super) fn fail_as_non_finite(&mut self, position: usize) {
        let error = error!("the model gave non-finite logits at position {position}");
        self.fail(error.with_hint("check the model with `qconv verify`"));
    }
}

impl ReplyState {
    /// Whether the device may choose its tokens.
    pub(super) fn needs_only_tokens(&self) -> bool {
        self.logprobs.is_none() && self.sampler.fits_device()
    }

    /// The token after `context`.
    pub(super) fn choose(&self, logits: &mut [f32], context: &[u32]) -> Option<(u32, Option<Logprobs>)> {
        let untouched = self.logprobs.map(|top| (top, logits.to_vec()));
        let id = self.sampler.choose(logits, &Columns::all(logits.len()), context, &[])?;
        Some((id, untouched.map(|(top, mut logits)| self.sampler.logprobs(&mut logits, id, top))))
    }

    /// Sends the next token, for which the first of `drafts` was a guess.
    pub(super) fn emit(&mut self, id: u32, logprobs: Option<Logprobs>, drafts: &[u32]) {
        if self.max_tokens == 0 {
            self.ending = Some(Ok(FinishReason::Length));
            return;
        }
        self.record.lock().progress.record_token();
        self.sampler.record(id);
        self.usage.completion += 1;
        if drafts.first() == Some(&id) {
            self.usage.accepted += 1;
        } else {
            self.usage.rejected += drafts.len();
        }
        if self.is_stop(id) {
            self.record.lock().stop_logprobs = logprobs;
            self.ending = Some(Ok(FinishReason::Stop(id)));
            return;
        }
        if self.remaining() == 0 {
            self.ending = Some(Ok(FinishReason::Length));
        }
        // A reader that has left is noticed after the step.
        let _ = self.events.send(Event::Token(Token { id, logprobs, usage: self.usage }));
    }

    pub(super) fn is_stop(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
    }

    pub(super) fn remaining(&self) -> usize {
        self.max_tokens - self.usage.completion
    }

    /// Whether the reply has ended, or its reader has left.
    pub(super) fn is_over(&self) -> bool {
        self.ending.is_some() || self.events.is_closed()
    }

    /// Sends the last event.
    pub(super) fn close(self) {
        let Some(ending) = self.ending else { return };
        let event = ending.map_or_else(Event::Failed, |reason| Event::Finished { reason, usage: self.usage });
        let _ = self.events.send(event);
    }
}
