//! Replies in OpenAI's shapes, whole and as the chunks of a stream.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Map, Value, json};

use crate::engine::Usage;
use crate::{Delta, Finish, TokenLogprob, TokenLogprobs, ToolCall, Update};

/// OpenAI's stand-in for minus infinity, which JSON lacks.
const LOWEST_LOGPROB: f32 = -9999.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Completion,
}

/// Writes the response to one request.
pub(super) struct Responder {
    endpoint: Endpoint,
    id: String,
    created: u64,
    model: String,
    /// For each choice, how many characters its tokens have had so far.
    text_offsets: HashMap<usize, usize>,
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

impl Responder {
    pub fn new(endpoint: Endpoint, model: &str) -> Self {
        let prefix = if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{prefix}-{:016x}", fastrand::u64(..));
        Self { endpoint, id, created: unix_time(), model: model.into(), text_offsets: HashMap::new() }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn whole(&mut self, replies: &[Delta], usage: Usage) -> Value {
        let choices = replies.iter().enumerate();
        let choices = choices.map(|(index, reply)| self.choice(index, reply, "message", Delta::to_message)).collect();
        self.envelope("chat.completion", choices, Some(usage))
    }

    /// A chat's stream names the role first.
    pub fn opening_chunks(&self, choices: usize) -> Vec<Value> {
        let delta = json!({"role": "assistant", "content": ""});
        let choice = |index| json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
        let indices = (0..choices).filter(|_| self.endpoint == Endpoint::Chat);
        indices.map(|index| self.envelope("chat.completion.chunk", vec![choice(index)], None)).collect()
    }

    pub fn chunk(&mut self, update: &Update) -> Value {
        let choice = self.choice(update.choice, &update.delta, "delta", chat_delta);
        self.envelope("chat.completion.chunk", vec![choice], None)
    }

    pub fn usage_chunk(&self, usage: Usage) -> Value {
        self.envelope("chat.completion.chunk", Vec::new(), Some(usage))
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        json!({
            "id": self.id,
            "object": if self.endpoint == Endpoint::Chat { chat_object } else { "text_completion" },
            "created": self.created,
            "model": self.model,
            "choices": choices,
            "usage": usage.map(usage_json),
        })
    }

    fn choice(&mut self, index: usize, delta: &Delta, chat_key: &str, chat_value: fn(&Delta) -> Value) -> Value {
        let tokens = Some(delta.logprobs.as_slice()).filter(|tokens| !tokens.is_empty());
        let (key, value, logprobs) = match self.endpoint {
            Endpoint::Chat => (chat_key, chat_value(delta), tokens.map(chat_logprobs)),
            Endpoint::Completion => {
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

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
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
