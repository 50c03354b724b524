//! Requests in every dialect, checked and brought into the one form that the template and the engine take.

mod anthropic;
mod builtin;
mod chat;
mod completion;
mod defaults;
mod embeddings;
mod field;
mod format;
mod infill;
mod message;
mod openai;
mod reasoning;
mod response_tools;
mod responses;
mod sampling;
mod stop;
#[cfg(test)]
mod tests;
mod tools;

pub(crate) use chat::Chat;
pub(crate) use completion::{prompts, token_ids};
pub use defaults::RequestDefaults;
pub(crate) use embeddings::EmbeddingRequest;
pub(crate) use field::Field;
pub(crate) use format::{Format, Language};
pub(crate) use infill::{can_fill_gaps, filling_stop_tokens, infill_prompt};
pub(crate) use message::Image;
pub(crate) use openai::chat_tools;
pub(crate) use reasoning::SWITCH as REASONING_SWITCH;
pub(crate) use response_tools::response_tools;
pub(crate) use sampling::{Mode, SamplingDefaults};
use stop::Stops;
pub(crate) use tools::{CUSTOM_PARAMETER, ItemShape, Tool, ToolKind, Tools};

use crate::error::Result;

/// The most replies to one request.
pub(crate) const MAX_CHOICES: usize = 128;
const LENGTHS: [&str; 4] = ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"];
const MAX_TOP_LOGPROBS: usize = 20;
/// OpenAI's default. Raw text seldom ends by itself.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// OpenAI's chat completions.
    Chat,
    /// OpenAI's text completions.
    Completion,
    /// OpenAI's Responses.
    Responses,
    /// Anthropic's Messages.
    Anthropic,
    /// llama.cpp's fill-in-the-middle.
    Infill,
}

impl Dialect {
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat | Self::Anthropic => "messages",
            Self::Completion => "prompt",
            Self::Responses => "input",
            Self::Infill => "input_prefix",
        }
    }

    pub fn read_chat(self, request: &Field) -> Result<Chat> {
        let chat = match self {
            Self::Chat | Self::Completion | Self::Infill => openai::read(request),
            Self::Responses => responses::read(request),
            Self::Anthropic => anthropic::read(request),
        };
        chat?.checked(&request.get(self.prompt_field()))
    }
}

/// What chat and completion requests have in common.
pub(crate) struct ReplyOptions {
    pub max_tokens: Option<usize>,
    pub choices: usize,
    pub stop: Stops,
    pub ignore_eos: bool,
    pub logprobs: Option<usize>,
    /// Whether a reply begins with its prompt.
    pub echo: bool,
}

impl ReplyOptions {
    pub fn read(request: &Field, dialect: Dialect, vocabulary: usize) -> Result<Self> {
        let limit = length_limit(request, dialect);
        let default_limit = (dialect == Dialect::Completion).then_some(DEFAULT_COMPLETION_TOKENS);
        let (choices, logprobs) = match dialect {
            Dialect::Chat => (choices(request)?, openai::logprobs(request)?),
            Dialect::Completion => (choices(request)?, completion::logprobs(request)?),
            Dialect::Responses | Dialect::Anthropic | Dialect::Infill => (1, None),
        };
        // 0 asks only for the prompt to be read, to score it or to fill the prompt cache.
        let takes_zero = !matches!(dialect, Dialect::Chat | Dialect::Responses) || limit.path == "n_predict";
        let least = usize::from(!takes_zero);
        let max_tokens = if limit.is_unlimited() { None } else { limit.count(least..=usize::MAX)?.or(default_limit) };
        Ok(Self {
            max_tokens,
            choices,
            stop: Stops::read(request, dialect, vocabulary)?,
            ignore_eos: request.either("ignore_eos", "ban_eos_token").flag()?.unwrap_or(false),
            logprobs,
            echo: dialect == Dialect::Completion && completion::echo(request)?,
        })
    }
}

/// The field that limits a reply's tokens: the dialect's own, or else another's.
pub(crate) fn length_limit<'a>(request: &Field<'a>, dialect: Dialect) -> Field<'a> {
    let own = match dialect {
        Dialect::Responses => "max_output_tokens",
        Dialect::Infill => "n_predict",
        _ => LENGTHS[0],
    };
    let given = [own].into_iter().chain(LENGTHS).map(|name| request.get(name)).find(|field| !field.is_absent());
    given.unwrap_or_else(|| request.get(own))
}

fn choices(request: &Field) -> Result<usize> {
    let choices = request.get("n").count(1..=MAX_CHOICES)?.unwrap_or(1);
    if request.get("best_of").count(1..=usize::MAX)?.is_some_and(|best_of| best_of > choices) {
        return Err(request.get("best_of").unsupported("a choice among replies", "ask for them all with `n`"));
    }
    Ok(choices)
}
