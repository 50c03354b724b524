//! A piece of a reply. The pieces appended to one another are the whole reply.

use serde_json::{Value, json};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    pub reasoning: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
    /// One entry for each token, if the request asked for them.
    pub logprobs: Vec<TokenLogprobs>,
    /// Set in the last piece only.
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its reply, or wrote a stop string.
    Stop,
    /// The reply reached `max_tokens` or the end of the context.
    Length,
    ToolCalls,
}

/// A call, or a piece of one. Only its first piece has the `id` and the `name`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    pub index: usize,
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprob {
    pub bytes: Vec<u8>,
    /// `None` for the first token of a prompt, which nothing predicts.
    pub logprob: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: TokenLogprob,
    /// The likeliest tokens, best first.
    pub top: Vec<TokenLogprob>,
}

impl Finish {
    /// OpenAI's `finish_reason`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

impl Delta {
    pub fn append(&mut self, next: Delta) {
        self.reasoning += &next.reasoning;
        self.content += &next.content;
        for piece in next.tool_calls {
            piece.append_to(&mut self.tool_calls);
        }
        self.logprobs.extend(next.logprobs);
        self.finish = next.finish;
    }

    /// A whole reply as the assistant's message, which can go into the next request.
    pub fn to_message(&self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.content});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        message
    }
}

impl ToolCall {
    pub(super) fn append_to(self, calls: &mut Vec<ToolCall>) {
        match calls.last_mut() {
            Some(call) if call.index == self.index => call.arguments += &self.arguments,
            _ => calls.push(self),
        }
    }

    pub(crate) fn to_json(&self) -> Value {
        if self.id.is_empty() {
            return json!({"function": {"arguments": self.arguments}});
        }
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}
