//! The fields of a request to continue raw text.

use qconv_model::Tokenizer;
use serde_json::Value;

use super::{Field, MAX_CHOICES, MAX_TOP_LOGPROBS};
use crate::RequestError;

/// OpenAI's default. Raw text seldom ends by itself.
pub(crate) const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// A prompt is a string or an array of token ids, and a request has one or an array of them.
pub(crate) fn prompts(request: &Field, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>, RequestError> {
    if request.get("suffix").text()?.is_some_and(|suffix| !suffix.is_empty()) {
        let hint = "write the model's fill-in-the-middle tokens into `prompt`";
        return Err(request.get("suffix").unsupported("text to be inserted", hint));
    }
    if request.get("echo").flag()? == Some(true) {
        return Err(request.get("echo").unsupported("the prompt to be repeated", "leave it out"));
    }
    let field = request.get("prompt");
    match field.value.as_array().map(Vec::as_slice) {
        Some(several @ [Value::String(_) | Value::Array(_), ..]) if several.len() > MAX_CHOICES => {
            Err(field.invalid(format!("may hold at most {MAX_CHOICES} prompts")))
        }
        Some([Value::String(_) | Value::Array(_), ..]) => field.items()?.map(|item| prompt(&item, tokenizer)).collect(),
        _ => Ok(vec![prompt(&field, tokenizer)?]),
    }
}

fn prompt(field: &Field, tokenizer: &Tokenizer) -> Result<Vec<u32>, RequestError> {
    if let Some(text) = field.value.as_str() {
        return tokenizer.encode_prompt(text).map_err(|error| field.invalid(format!("cannot be used: {error}")));
    }
    let ids = field.value.as_array().and_then(|ids| ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect());
    ids.ok_or_else(|| field.invalid("must be a string or an array of token ids"))
}

pub(crate) fn completion_logprobs(request: &Field) -> Result<Option<usize>, RequestError> {
    let field = request.get("logprobs");
    match field.value.as_bool() {
        Some(wanted) => Ok(wanted.then_some(0)),
        None => field.count(0..=MAX_TOP_LOGPROBS),
    }
}
