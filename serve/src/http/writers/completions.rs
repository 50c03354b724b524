//! OpenAI's chat and text completions.

use std::collections::HashMap;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

use super::custom_calls::ChatCalls;
use super::logprobs::Logprobs;
use super::{Header, Writer, milliseconds, timings};
use crate::http::error::HttpError;
use crate::request::{self, Dialect, Field};
use crate::{Delta, Finish, Generation, RequestError, ToolCall, Update};

const CHUNK: &str = "chat.completion.chunk";

pub(super) struct Completions {
    header: Header,
    is_chat: bool,
    usage_at_end: bool,
    usage_in_every_chunk: bool,
    reports_progress: bool,
    calls: ChatCalls,
    /// For each choice, how many characters its tokens have had so far.
    text_offsets: HashMap<usize, usize>,
    /// The choices that a stream has ended.
    finished: Vec<usize>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Message(Value),
    Delta(Value),
    Text(String),
}

fn event(chunk: &impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(chunk).expect("a chunk has only strings as keys"))
}

fn done() -> Event {
    Event::default().data("[DONE]")
}

impl Writer for Completions {
    fn whole(&mut self, replies: Vec<Delta>, generation: &Generation) -> Response {
        let choices = replies.iter().enumerate().map(|(index, reply)| self.choice(index, reply, Self::message));
        let choices = choices.collect();
        Json(self.envelope("chat.completion", choices, Some(generation))).into_response()
    }

    /// A chat's stream names the role first.
    fn opening(&mut self, generation: &Generation) -> Vec<Event> {
        let indices = (0..generation.choices()).filter(|_| self.is_chat);
        indices.map(|index| self.bare_chunk(index, json!({"role": "assistant", "content": ""}))).collect()
    }

    fn update(&mut self, update: Update, generation: &Generation) -> Vec<Event> {
        self.finished.extend(update.delta.finish.map(|_| update.choice));
        let choice = self.choice(update.choice, &update.delta, Self::delta);
        let mut chunk = self.envelope(CHUNK, vec![choice], self.usage_in_every_chunk.then_some(generation));
        chunk.timings = update.delta.finish.map(|_| timings(generation));
        vec![event(&chunk)]
    }

    fn closing(&mut self, generation: &Generation) -> Vec<Event> {
        let usage = self.usage_at_end.then(|| event(&self.envelope(CHUNK, Vec::new(), Some(generation))));
        usage.into_iter().chain([done()]).collect()
    }

    fn failure(&mut self, error: RequestError) -> Vec<Event> {
        vec![event(&HttpError::from(error).to_json(Dialect::Chat)), done()]
    }

    /// llama-server's `prompt_progress`.
    fn progress(&mut self, generation: &Generation) -> Option<Event> {
        let index = self.first_unfinished().filter(|_| self.reports_progress)?;
        let content = if self.is_chat { Content::Delta(json!({})) } else { Content::Text(String::new()) };
        let choice = Choice { index, content, logprobs: None, finish_reason: None };
        let mut chunk = json!(self.envelope(CHUNK, vec![choice], None));
        let progress = generation.progress();
        chunk["prompt_progress"] = json!({
            "total": generation.usage().prompt,
            "cache": progress.cached,
            "processed": progress.cached + progress.prefilled,
            "time_ms": milliseconds(progress.prefill_time()),
        });
        Some(event(&chunk))
    }

    fn keep_alive(&mut self) -> Event {
        match self.first_unfinished().filter(|_| self.is_chat) {
            Some(index) => self.bare_chunk(index, json!({})),
            // Benchmarks take a text completion's first chunk for its first token.
            None => Event::default().comment(""),
        }
    }
}

impl Completions {
    pub fn new(header: Header, dialect: Dialect, request: &Field) -> Result<Self, RequestError> {
        let option = |name| request.get("stream_options").get(name).flag().map(|flag| flag == Some(true));
        let is_chat = dialect == Dialect::Chat;
        Ok(Self {
            header,
            is_chat,
            usage_at_end: option("include_usage")?,
            usage_in_every_chunk: option("continuous_usage_stats")?,
            reports_progress: request.get("return_progress").flag()? == Some(true),
            calls: ChatCalls::new(&if is_chat { request::chat_tools(request)? } else { Vec::new() }),
            text_offsets: HashMap::new(),
            finished: Vec::new(),
        })
    }

    fn first_unfinished(&self) -> Option<usize> {
        (0..).find(|index| !self.finished.contains(index))
    }

    fn envelope<'a>(
        &'a self,
        chat_object: &'a str,
        choices: Vec<Choice<'a>>,
        counted: Option<&Generation>,
    ) -> Envelope<'a> {
        let Header { id, created, model } = &self.header;
        let object = if self.is_chat { chat_object } else { "text_completion" };
        Envelope {
            id,
            object,
            created: *created,
            model,
            choices,
            usage: counted.map(usage_json),
            timings: counted.map(timings),
        }
    }

    fn bare_chunk(&self, index: usize, delta: Value) -> Event {
        let choice = Choice { index, content: Content::Delta(delta), logprobs: None, finish_reason: None };
        event(&self.envelope(CHUNK, vec![choice], None))
    }

    fn choice<'a>(
        &mut self,
        index: usize,
        delta: &'a Delta,
        chat_content: fn(&mut Self, usize, &Delta) -> Content,
    ) -> Choice<'a> {
        let tokens = Some(delta.logprobs.as_slice()).filter(|tokens| !tokens.is_empty());
        let (content, logprobs) = match self.is_chat {
            true => (chat_content(self, index, delta), tokens.map(Logprobs::of_chat)),
            false => {
                let offset = self.text_offsets.entry(index).or_default();
                (Content::Text(delta.content.clone()), tokens.map(|tokens| Logprobs::of_completion(tokens, offset)))
            }
        };
        Choice { index, content, logprobs, finish_reason: delta.finish.map(Finish::name) }
    }

    fn message(&mut self, index: usize, reply: &Delta) -> Content {
        let mut message = reply.to_message();
        if let Some(calls) = message.get_mut("tool_calls") {
            *calls = reply.tool_calls.iter().filter_map(|call| self.calls.write(index, call)).collect();
        }
        Content::Message(message)
    }

    fn delta(&mut self, index: usize, delta: &Delta) -> Content {
        let mut fields = json!({});
        for (key, text) in [("reasoning_content", &delta.reasoning), ("content", &delta.content)] {
            if !text.is_empty() {
                fields[key] = text.as_str().into();
            }
        }
        let indexed = |call: &ToolCall| {
            let mut piece = self.calls.write(index, call)?;
            piece["index"] = call.index.into();
            Some(piece)
        };
        let pieces: Vec<Value> = delta.tool_calls.iter().filter_map(indexed).collect();
        if !pieces.is_empty() {
            fields["tool_calls"] = pieces.into();
        }
        Content::Delta(fields)
    }
}

fn usage_json(generation: &Generation) -> Value {
    let usage = generation.usage();
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
            "reasoning_tokens": generation.reasoning_tokens(),
            "accepted_prediction_tokens": usage.accepted,
            "rejected_prediction_tokens": usage.rejected,
        },
    })
}
