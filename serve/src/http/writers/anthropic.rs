//! Anthropic's Messages.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::blocks::{BlockKind, Blocks, Change};
use super::{Header, Writer, timings, typed};
use crate::http::error::HttpError;
use crate::request::{Dialect, Field, length_limit};
use crate::{Delta, Finish, Generation, RequestError, Update};

/// Clients keep a thinking block only if it has a signature. Nothing checks it here.
const SIGNATURE: &str = "qconv";

pub(super) struct Messages {
    header: Header,
    blocks: Blocks,
    max_tokens: usize,
}

impl Messages {
    pub fn new(header: Header, request: &Field) -> Self {
        let max_tokens = length_limit(request, Dialect::Anthropic).value.as_f64().filter(|&count| count >= 0.0);
        Self { header, blocks: Blocks::default(), max_tokens: max_tokens.map_or(usize::MAX, |count| count as usize) }
    }

    /// A request that only fills the prompt cache gets no block, not even an empty one.
    fn push(&mut self, delta: Delta) -> Vec<Change> {
        if self.max_tokens > 0 {
            return self.blocks.push(delta);
        }
        self.blocks.finish = delta.finish;
        Vec::new()
    }

    fn usage(&self, generation: &Generation) -> Value {
        let usage = generation.usage();
        json!({
            "input_tokens": usage.prompt.saturating_sub(usage.cached),
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        })
    }

    fn message(&self, content: Vec<Value>, generation: &Generation) -> Value {
        let (reason, sequence) = self.stop(generation);
        json!({
            "id": self.header.id,
            "type": "message",
            "role": "assistant",
            "model": self.header.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": self.usage(generation),
        })
    }

    fn stop<'a>(&self, generation: &'a Generation) -> (Option<&'static str>, Option<&'a str>) {
        match (self.blocks.finish, generation.stop_string(0)) {
            (None, _) => (None, None),
            (Some(Finish::Length), _) if generation.usage().completion < self.max_tokens => {
                (Some("model_context_window_exceeded"), None)
            }
            (Some(Finish::Length), _) => (Some("max_tokens"), None),
            (Some(Finish::ToolCalls), _) => (Some("tool_use"), None),
            (Some(Finish::Stop), None) => (Some("end_turn"), None),
            (Some(Finish::Stop), sequence) => (Some("stop_sequence"), sequence),
        }
    }

    fn events(&self, change: Change) -> Vec<Value> {
        let grown = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match change {
            Change::Opened(index) => {
                let block = block(&self.blocks.all[index].kind, None);
                vec![json!({"type": "content_block_start", "index": index, "content_block": block})]
            }
            Change::Grew(index, text) => {
                let delta = match self.blocks.all[index].kind {
                    BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    BlockKind::Text => json!({"type": "text_delta", "text": text}),
                    BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                vec![grown(index, delta)]
            }
            Change::Closed(index) => {
                let is_signed = self.blocks.all[index].kind == BlockKind::Reasoning;
                let signature =
                    is_signed.then(|| grown(index, json!({"type": "signature_delta", "signature": SIGNATURE})));
                signature.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
            }
        }
    }
}

/// Without `text`, the block as it opens.
fn block(kind: &BlockKind, text: Option<&str>) -> Value {
    let (signature, text) = text.map_or(("", ""), |text| (SIGNATURE, text));
    match kind {
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature}),
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call { id, name } => {
            let input = serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or_else(|| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

impl Writer for Messages {
    fn whole(&mut self, replies: Vec<Delta>, generation: &Generation) -> Response {
        replies.into_iter().for_each(|reply| drop(self.push(reply)));
        // `input` is an object, so a call that was cut off would look like one that can be run.
        let finished = self.blocks.all.iter().filter(|block| !block.is_unfinished());
        let content = finished.map(|finished| block(&finished.kind, Some(&finished.text))).collect();
        let mut message = self.message(content, generation);
        message["timings"] = timings(generation);
        Json(message).into_response()
    }

    fn opening(&mut self, generation: &Generation) -> Vec<Event> {
        vec![typed(json!({"type": "message_start", "message": self.message(Vec::new(), generation)}))]
    }

    fn update(&mut self, update: Update, _: &Generation) -> Vec<Event> {
        self.push(update.delta).into_iter().flat_map(|change| self.events(change)).map(typed).collect()
    }

    fn closing(&mut self, generation: &Generation) -> Vec<Event> {
        let (reason, sequence) = self.stop(generation);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        let usage = self.usage(generation);
        let last = json!({"type": "message_delta", "delta": delta, "usage": usage, "timings": timings(generation)});
        vec![typed(last), typed(json!({"type": "message_stop"}))]
    }

    fn failure(&mut self, error: RequestError) -> Vec<Event> {
        vec![typed(HttpError::from(error).to_json(Dialect::Anthropic))]
    }

    fn keep_alive(&mut self) -> Event {
        typed(json!({"type": "ping"}))
    }
}
