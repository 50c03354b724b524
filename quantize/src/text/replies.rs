//! Finds the assistant's tokens in a chat, with any template.
//!
//! A reply is what the chat up to its end has beyond the prompt that a server would make for it. So each is scored in
//! the context in which the model would write it.

use qconv_error::{Error, ensure, error};
use qconv_model::Conversation;
use serde_json::{Map, Value};

use super::encoder::Encoder;

/// The most tokens of a chat that an evaluation runs.
pub(crate) const LONGEST_CHAT: usize = 4096;
/// A prompt may end in a few tokens that the finished chat lacks, such as an empty block of reasoning.
const MOST_DROPPED: usize = 16;

#[derive(Default)]
pub(super) struct Replies {
    /// One, unless the template rewrites earlier turns, as Qwen's does to drop their reasoning.
    pub sequences: Vec<Vec<u32>>,
    /// As in [`ScoredText`](super::ScoredText).
    pub scored: Vec<Vec<usize>>,
    pub is_cut: bool,
}

impl Replies {
    /// Fails if there is nothing to score in the first `longest` tokens.
    pub fn find(encoder: &Encoder, mut messages: Vec<Value>, tools: Vec<Value>, longest: usize) -> Result<Self, Error> {
        let has_field = encoder.template.as_ref().is_some_and(|template| template.mentions("reasoning_content"));
        let is_reply = |message: &&mut Value| has_field && message["role"] == "assistant";
        messages.iter_mut().filter(is_reply).for_each(move_reasoning);
        let mut replies = Self::default();
        // What the assistant says before any question is part of the setting.
        let question = messages.iter().position(|message| message["role"] == "user").unwrap_or(messages.len());
        for turn in (question..messages.len()).filter(|&turn| messages[turn]["role"] == "assistant") {
            let (mut tokens, start) = up_to_reply(encoder, &messages[..=turn], &tools)?;
            replies.is_cut |= tokens.len() > longest;
            if start >= longest {
                break;
            }
            tokens.truncate(longest);
            replies.add(tokens, start);
        }
        ensure!(!replies.sequences.is_empty(), "it has no reply to a user in its first {longest} tokens");
        Ok(replies)
    }

    fn add(&mut self, tokens: Vec<u32>, start: usize) {
        let positions = start.max(2) - 1..tokens.len().saturating_sub(1);
        match self.sequences.last_mut().zip(self.scored.last_mut()) {
            _ if positions.is_empty() => {}
            Some((earlier, scored)) if tokens[..start].starts_with(earlier) => {
                *earlier = tokens;
                scored.extend(positions);
            }
            _ => {
                self.sequences.push(tokens);
                self.scored.push(positions.collect());
            }
        }
    }
}

/// A message's reasoning, and its content if that began with the reasoning.
fn reasoning(message: &Value) -> Option<(&str, Option<&str>)> {
    let named = ["reasoning_content", "reasoning", "thinking"]
        .iter()
        .find_map(|key| message[key].as_str().filter(|text| !text.is_empty()));
    named.map(|text| (text, None)).or_else(|| {
        let (text, answer) = message["content"].as_str()?.split_once("</think>")?;
        Some((text.trim().trim_start_matches("<think>").trim_start(), Some(answer.trim_start())))
    })
}

/// Puts it into the field that the template reads.
fn move_reasoning(message: &mut Value) {
    let Some((text, answer)) = reasoning(message) else { return };
    let (text, answer) = (Value::from(text), answer.map(Value::from));
    message["reasoning_content"] = text;
    answer.into_iter().for_each(|answer| message["content"] = answer);
}

/// The tokens of a chat up to the one that ends its last message, and where in them the model's own begin.
fn up_to_reply(encoder: &Encoder, messages: &[Value], tools: &[Value]) -> Result<(Vec<u32>, usize), Error> {
    let template = encoder.template.as_ref().ok_or_else(|| error!("the model has no chat template"))?;
    let last = messages.len() - 1;
    let reasons = reasoning(&messages[last]).is_some_and(|(text, _)| !text.trim().is_empty());
    let options = Map::from_iter([("enable_thinking".into(), reasons.into())]);
    let encode = |messages: &[Value], add_generation_prompt| {
        let options = options.clone();
        let chat = Conversation { messages: messages.into(), tools: tools.into(), add_generation_prompt, options };
        template.encode(&chat, &encoder.tokenizer, None)
    };
    let prompt = encode(&messages[..last], true)?;
    let mut tokens = encode(messages, false)?;
    let start = prompt.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
    ensure!(prompt.len() - start <= MOST_DROPPED, "the template rewrites its question once the reply follows");
    if let Some(end) = tokens[start..].iter().position(|token| encoder.tokenizer.stop_tokens().contains(token)) {
        tokens.truncate(start + end + 1);
    }
    Ok((tokens, start))
}
