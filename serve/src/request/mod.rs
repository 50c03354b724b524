//! OpenAI's requests, checked and brought into the form that the template and the engine take.

mod chat;
mod completion;
mod field;
mod sampling;

use qconv_model::Tokenizer;

pub(crate) use chat::{chat_logprobs, conversation};
pub(crate) use completion::{DEFAULT_COMPLETION_TOKENS, completion_logprobs, prompts};
pub(crate) use field::Field;
pub(crate) use sampling::model_defaults;

use crate::RequestError;
use crate::sampling::SamplingParams;

/// The most replies to one request.
pub(crate) const MAX_CHOICES: usize = 128;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// How other servers are asked for constrained output.
const CONSTRAINTS: [&str; 7] =
    ["grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"];

/// What chat and completion requests have in common.
pub(crate) struct Options {
    pub sampling: SamplingParams,
    pub max_tokens: Option<usize>,
    pub choices: usize,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
}

impl Options {
    pub fn read(
        request: &Field,
        defaults: &SamplingParams,
        default_max_tokens: Option<usize>,
        tokenizer: &Tokenizer,
    ) -> Result<Self, RequestError> {
        refuse_constraints(request)?;
        let limit = request.either("max_completion_tokens", "max_tokens");
        let stop = request.get("stop").short_texts(MAX_STOP_STRINGS, MAX_STOP_BYTES)?;
        let choices = request.get("n").count(1..=MAX_CHOICES)?.unwrap_or(1);
        if request.get("best_of").count(1..=usize::MAX)?.is_some_and(|best_of| best_of > choices) {
            return Err(request.get("best_of").unsupported("a choice among replies", "ask for them all with `n`"));
        }
        Ok(Self {
            sampling: sampling::read(request, defaults, tokenizer)?,
            max_tokens: if limit.is_unlimited() { None } else { limit.count(1..=usize::MAX)?.or(default_max_tokens) },
            choices,
            stop: stop.into_iter().map(str::to_owned).collect(),
            ignore_eos: request.get("ignore_eos").flag()?.unwrap_or(false),
        })
    }
}

fn refuse_constraints(request: &Field) -> Result<(), RequestError> {
    let format = Some(request.get("response_format")).filter(|format| format.value["type"] != "text");
    let mut fields = format.into_iter().chain(CONSTRAINTS.map(|name| request.get(name)));
    match fields.find(|field| !field.is_absent() && field.value != "") {
        Some(field) => Err(field.unsupported("constrained output", "leave it out and describe the format in words")),
        None => Ok(()),
    }
}
