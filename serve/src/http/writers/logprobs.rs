//! Log-probabilities in the shapes of OpenAI's chat and text completions.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::{TokenLogprob, TokenLogprobs};

/// OpenAI's stand-in for minus infinity, which JSON lacks.
const LOWEST: f32 = -9999.0;

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Logprobs<'a> {
    Chat { content: Each<'a> },
    Completion { tokens: Each<'a>, token_logprobs: Each<'a>, top_logprobs: Each<'a>, text_offset: Vec<usize> },
}

/// An array that is written a token at a time. As one `Value` it would take twenty times the memory of its text.
pub(super) struct Each<'a>(&'a [TokenLogprobs], fn(&TokenLogprobs) -> Value);

impl Serialize for Each<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(self.1))
    }
}

impl<'a> Logprobs<'a> {
    pub fn of_chat(tokens: &'a [TokenLogprobs]) -> Self {
        let with_top = |token: &TokenLogprobs| {
            let mut chosen = entry(&token.chosen);
            chosen["top_logprobs"] = token.top.iter().map(entry).collect();
            chosen
        };
        Self::Chat { content: Each(tokens, with_top) }
    }

    /// `offset` counts the reply's characters so far.
    pub fn of_completion(tokens: &'a [TokenLogprobs], offset: &mut usize) -> Self {
        let advance = |token: &TokenLogprobs| {
            let characters = token.chosen.bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
            std::mem::replace(offset, *offset + characters)
        };
        let top = |token: &TokenLogprobs| match token.chosen.logprob {
            Some(_) => token.top.iter().map(|token| (name(token), logprob(token))).collect(),
            None => Value::Null,
        };
        Self::Completion {
            tokens: Each(tokens, |token| name(&token.chosen).into()),
            token_logprobs: Each(tokens, |token| logprob(&token.chosen)),
            top_logprobs: Each(tokens, top),
            text_offset: tokens.iter().map(advance).collect(),
        }
    }
}

fn logprob(token: &TokenLogprob) -> Value {
    token.logprob.map(|logprob| logprob.max(LOWEST)).into()
}

fn entry(token: &TokenLogprob) -> Value {
    json!({"token": String::from_utf8_lossy(&token.bytes), "logprob": logprob(token), "bytes": token.bytes})
}

/// Tokens are keys in a text completion, so those that hold part of a character need distinct names. These are
/// OpenAI's.
fn name(token: &TokenLogprob) -> String {
    match std::str::from_utf8(&token.bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => token.bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}
