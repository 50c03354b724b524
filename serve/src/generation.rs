//! The replies to one request, as they are being written.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use qconv_model::Tokenizer;

use crate::engine::{Event, FinishReason, Progress, Record, Reply, Token, Usage};
use crate::error::{RequestError, Result};
use crate::reply::ReplyParser;
use crate::sampling::{Constraint, Logprobs};
use crate::{Delta, Finish, TokenLogprob, TokenLogprobs, grammar};

/// A piece of one of the request's replies.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// Which reply; 0 unless the request asked for several.
    pub choice: usize,
    pub delta: Delta,
}

/// Yields [`Update`]s until every reply has finished or one fails. As an iterator it blocks; async code uses
/// [`poll_update`](Self::poll_update). Dropping it cancels the request.
pub struct Generation {
    tokenizer: Arc<Tokenizer>,
    choices: Vec<Choice>,
    choices_per_prompt: usize,
    /// Where the next poll starts, so that no choice waits for another.
    turn: usize,
    constraint: Option<Arc<Constraint>>,
}

struct Choice {
    /// `None` once it has ended.
    reply: Option<Reply>,
    record: Arc<Mutex<Record>>,
    /// The prompt, until it has been repeated.
    echo: Option<Vec<u32>>,
    is_echoed: bool,
    parser: ReplyParser,
    usage: Usage,
    reasoning_tokens: usize,
}

impl Generation {
    /// Each reply comes with the length of its prompt, and with the prompt itself if it is to begin with that.
    pub(crate) fn new(
        replies: impl Iterator<Item = (Reply, (usize, Option<Vec<u32>>))>,
        choices_per_prompt: usize,
        parser: &ReplyParser,
        tokenizer: &Arc<Tokenizer>,
        constraint: Option<Arc<Constraint>>,
    ) -> Self {
        let choice = |(reply, (prompt, echo)): (Reply, (usize, Option<Vec<u32>>))| Choice {
            record: reply.record.clone(),
            reply: Some(reply),
            is_echoed: echo.is_some(),
            echo,
            parser: parser.clone(),
            usage: Usage { prompt, ..Usage::default() },
            reasoning_tokens: 0,
        };
        let choices = replies.map(choice).collect();
        Self { tokenizer: tokenizer.clone(), choices, choices_per_prompt, turn: 0, constraint }
    }

    /// How many replies there are.
    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    /// The counts so far, over all replies. A prompt counts once, however many replies it has.
    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for replies in self.choices.chunks(self.choices_per_prompt) {
            total.prompt += replies[0].usage.prompt;
            total.cached += replies[0].usage.cached;
            for Choice { usage, .. } in replies {
                total.completion += usage.completion;
                total.accepted += usage.accepted;
                total.rejected += usage.rejected;
            }
        }
        total
    }

    /// Over all replies, as the [`usage`](Self::usage) is.
    pub fn progress(&self) -> Progress {
        let each = self.choices.iter().enumerate().map(|(index, choice)| {
            let progress = choice.record.lock().progress;
            if index.is_multiple_of(self.choices_per_prompt) { progress } else { progress.of_reply_alone() }
        });
        each.fold(Progress::default(), Progress::beside)
    }

    /// The counts and the rates, in words.
    pub fn summary(&self) -> String {
        let Usage { prompt, completion, accepted, rejected, .. } = self.usage();
        let progress = self.progress();
        let cached = progress.cached;
        let at = |rate: Option<f64>| rate.map(|rate| format!(" at {rate:.1} tokens/s")).unwrap_or_default();
        let prefill = format!("{prompt} prompt tokens ({cached} cached){}", at(progress.prefill_rate()));
        let decode = format!("{completion} generated{}", at(progress.decode_rate()));
        format!("{prefill}, {decode}, {accepted} of {} drafts accepted", accepted + rejected)
    }

    /// How many of the generated tokens were reasoning, over all replies.
    pub fn reasoning_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.reasoning_tokens).sum()
    }

    /// The stop string that ended a reply, if one did.
    pub fn stop_string(&self, choice: usize) -> Option<&str> {
        self.choices.get(choice)?.parser.stop_string()
    }

    pub fn poll_update(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Update>>> {
        for choice in (self.turn..self.choices.len()).chain(0..self.turn) {
            let Some(result) = self.choices[choice].ready_delta(context, &self.tokenizer) else { continue };
            self.turn = choice + 1;
            if result.is_err() {
                self.choices.iter_mut().for_each(|choice| choice.reply = None);
            }
            let result = result.map_err(|error| self.grammar_error().unwrap_or(error));
            return Poll::Ready(Some(result.map(|delta| Update { choice, delta })));
        }
        if self.choices.iter().any(|choice| choice.reply.is_some()) { Poll::Pending } else { Poll::Ready(None) }
    }

    /// The engine knows only that it got no token.
    fn grammar_error(&self) -> Option<RequestError> {
        let Constraint { grammar, failure, .. } = self.constraint.as_deref()?;
        Some(grammar::refusal(&grammar.as_ref()?.1, failure.get()?))
    }
}

impl Iterator for Generation {
    type Item = Result<Update>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(poll_fn(|context| self.poll_update(context)))
    }
}

impl Choice {
    /// The next piece that says something, if its tokens have arrived.
    fn ready_delta(&mut self, context: &mut Context<'_>, tokenizer: &Tokenizer) -> Option<Result<Delta>> {
        loop {
            let Poll::Ready(event) = self.reply.as_mut()?.poll_recv(context) else { return None };
            let delta = match event? {
                Event::Token(token) => self.token(token, tokenizer),
                Event::Finished { reason, usage } => {
                    self.usage = usage;
                    self.finish(reason, tokenizer)
                }
                Event::Failed(failure) => return Some(Err(failure.into())),
            };
            let delta = self.after_echo(delta, tokenizer);
            if delta.finish.is_some() {
                // After a stop string, this is what ends the engine's work.
                self.reply = None;
            }
            if delta != Delta::default() {
                return Some(Ok(delta));
            }
        }
    }

    fn token(&mut self, token: Token, tokenizer: &Tokenizer) -> Delta {
        self.usage = token.usage;
        self.reasoning_tokens += usize::from(self.parser.is_reasoning());
        let logprobs = token.logprobs.map(|logprobs| with_texts(token.id, Some(logprobs), tokenizer));
        let bytes = tokenizer.token_bytes(token.id).unwrap_or_default();
        Delta { logprobs: Vec::from_iter(logprobs), ..self.parser.push(bytes) }
    }

    fn finish(&mut self, reason: FinishReason, tokenizer: &Tokenizer) -> Delta {
        let FinishReason::Stop(id) = reason else { return self.parser.finish(Finish::Length) };
        // lm-evaluation-harness takes the last entry for the generated token, and would drop one of the prompt's.
        let logprobs = self.record.lock().stop_logprobs.take().filter(|_| self.is_echoed);
        let logprobs = logprobs.map(|logprobs| with_texts(id, Some(logprobs), tokenizer));
        Delta { logprobs: Vec::from_iter(logprobs), ..self.parser.finish(Finish::Stop) }
    }

    /// Puts the prompt before the first piece, if the request asked for that.
    fn after_echo(&mut self, delta: Delta, tokenizer: &Tokenizer) -> Delta {
        let Some(prompt) = self.echo.take() else { return delta };
        let mut echo = Delta { content: tokenizer.decode(&prompt), ..Delta::default() };
        if let Some(scores) = self.record.lock().prompt_logprobs.take() {
            let scores = [None].into_iter().chain(scores.into_iter().map(Some));
            echo.logprobs =
                prompt.into_iter().zip(scores).map(|(id, score)| with_texts(id, score, tokenizer)).collect();
        }
        echo.append(delta);
        echo
    }
}

fn with_texts(id: u32, logprobs: Option<Logprobs>, tokenizer: &Tokenizer) -> TokenLogprobs {
    let entry = |id, logprob| TokenLogprob { bytes: tokenizer.token_bytes(id).unwrap_or_default().to_vec(), logprob };
    TokenLogprobs {
        chosen: entry(id, logprobs.as_ref().map(|logprobs| logprobs.logprob)),
        top: logprobs.into_iter().flat_map(|it| it.top).map(|(id, logprob)| entry(id, Some(logprob))).collect(),
    }
}
