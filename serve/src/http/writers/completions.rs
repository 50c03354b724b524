//! OpenAI's chat and text completions.

use std::collections::HashMap;

use axum::response::sse::Event;
use serde_json::{Map, Value, json};

use super::{Header, Writer};
use crate::http::error::HttpError;
use crate::request::{Dialect, Field};
use crate::{Delta, Finish, Generation, RequestError, TokenLogprob, TokenLogprobs, ToolCall, Update};

/// OpenAI's stand-in for minus infinity, which JSON lacks.
const LOWEST_LOGPROB: f32 = -9999.0;
const CHUNK: &str = "chat.completion.chunk";

pub(super) struct Completions {
    header: Header,
    is_chat: bool,
    usage_at_end: bool,
    usage_in_every_chunk: bool,
    /// For each choice, how many characters its tokens have had so far.
    text_offsets: HashMap<usize, usize>,
}

fn event(chunk: Value) -> Event {
    Event::default().data(chunk.to_string())
}

fn done() -> Event {
    Event::default().data("[DONE]")
}

impl Writer for Completions {
    fn whole(&mut self, replies: Vec<Delta>, generation: &Generation) -> Value {
        let choices = replies.iter().enumerate();
        let choices = choices.map(|(index, reply)| self.choice(index, reply, "message", Delta::to_message)).collect();
        self.envelope("chat.completion", choices, Some(generation))
    }

    /// A chat's stream names the role first.
    fn opening(&mut self, generation: &Generation) -> Vec<Event> {
        let delta = json!({"role": "assistant", "content": ""});
        let choice = |index| json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
        let indices = (0..generation.choices()).filter(|_| self.is_chat);
        indices.map(|index| event(self.envelope(CHUNK, vec![choice(index)], None))).collect()
    }

    fn update(&mut self, update: Update, generation: &Generation) -> Vec<Event> {
        let choice = self.choice(update.choice, &update.delta, "delta", chat_delta);
        vec![event(self.envelope(CHUNK, vec![choice], self.usage_in_every_chunk.then_some(generation)))]
    }

    fn closing(&mut self, generation: &Generation) -> Vec<Event> {
        let usage = self.usage_at_end.then(|| event(self.envelope(CHUNK, Vec::new(), Some(generation))));
        usage.into_iter().chain([done()]).collect()
    }

    fn failure(&mut self, error: &HttpError) -> Vec<Event> {
        vec![event(error.to_json(Dialect::Chat)), done()]
    }
}

impl Completions {
    pub fn new(header: Header, dialect: Dialect, request: &Field) -> Result<Self, RequestError> {
        let option = |name| request.get("stream_options").get(name).flag().map(|flag| flag == Some(true));
        Ok(Self {
            header,
            is_chat: dialect == Dialect::Chat,
            usage_at_end: option("include_usage")?,
            usage_in_every_chunk: option("continuous_usage_stats")?,
            text_offsets: HashMap::new(),
        })
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, counted: Option<&Generation>) -> Value {
        json!({
            "id": self.header.id,
            "object": if self.is_chat { chat_object } else { "text_completion" },
            "created": self.header.created,
            "model": self.header.model,
            "choices": choices,
            "usage": counted.map(usage_json),
        })
    }

    fn choice(&mut self, index: usize, delta: &Delta, chat_key: &str, chat_value: fn(&Delta) -> Value) -> Value {
        let tokens = Some(delta.logprobs.as_slice()).filter(|tokens| !tokens.is_empty());
        let (key, value, logprobs) = match self.is_chat {
            true => (chat_key, chat_value(delta), tokens.map(chat_logprobs)),
            false => {
                let offset = self.text_offsets.entry(index).or_default();
                ("text", delta.content.as_str().into(), tokens.map(|tokens| completion_logprobs(tokens, offset)))
            }
        };
        json!({"index": index, key: value, "logprobs": logprobs, "finish_reason": delta.finish.map(Finish::name)})
    }
}

fn chat_delta(delta: &Delta) -> Value {
    let mut fields = Map::new();
    for (key, text) in [("reasoning_content", &delta.reasoning), ("content", &delta.content)] {
        if !text.is_empty() {
            fields.insert(key.into(), text.as_str().into());
        }
    }
    let indexed = |call: &ToolCall| {
        let mut piece = call.to_json();
        piece["index"] = call.index.into();
        piece
    };
    if !delta.tool_calls.is_empty() {
        fields.insert("tool_calls".into(), delta.tool_calls.iter().map(indexed).collect());
    }
    fields.into()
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

fn logprob(token: &TokenLogprob) -> Value {
    token.logprob.max(LOWEST_LOGPROB).into()
}

fn chat_logprobs(tokens: &[TokenLogprobs]) -> Value {
    let entry = |token: &TokenLogprob| json!({"token": String::from_utf8_lossy(&token.bytes), "logprob": logprob(token), "bytes": token.bytes});
    let with_top = |token: &TokenLogprobs| {
        let mut chosen = entry(&token.chosen);
        chosen["top_logprobs"] = token.top.iter().map(entry).collect();
        chosen
    };
    json!({"content": tokens.iter().map(with_top).collect::<Value>()})
}

fn completion_logprobs(tokens: &[TokenLogprobs], offset: &mut usize) -> Value {
    // Tokens are keys here, so those that hold part of a character need distinct names. These are OpenAI's.
    let name = |token: &TokenLogprob| match std::str::from_utf8(&token.bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => token.bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
    };
    let top = |token: &TokenLogprobs| token.top.iter().map(|token| (name(token), logprob(token))).collect::<Value>();
    let advance = |token: &TokenLogprobs| {
        let characters = token.chosen.bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
        std::mem::replace(offset, *offset + characters)
    };
    json!({
        "tokens": tokens.iter().map(|token| name(&token.chosen)).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|token| logprob(&token.chosen)).collect::<Value>(),
        "top_logprobs": tokens.iter().map(top).collect::<Value>(),
        "text_offset": tokens.iter().map(advance).collect::<Value>(),
    })
}
