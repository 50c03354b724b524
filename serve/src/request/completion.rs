//! The fields of a request to continue raw text, or to fill a gap in it (fill-in-the-middle).

use qconv_model::Tokenizer;
use serde_json::Value;

use super::infill::around_prefix;
use super::{Field, MAX_CHOICES, MAX_TOP_LOGPROBS, Result};

pub(super) fn suffix<'a>(request: &Field<'a>) -> Result<Option<&'a str>> {
    Ok(request.get("suffix").text()?.filter(|suffix| !suffix.is_empty()))
}

/// A prompt is a string or an array of token ids, and a request has one or an array of them.
pub(crate) fn prompts(request: &Field, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Vec<u32>>> {
    let around =
        suffix(request)?.map(|text| around_prefix(&request.get("suffix"), text, tokenizer, context)).transpose()?;
    let prompt = |field: &Field| {
        let ids = match (field.value.as_str(), &around) {
            (Some(text), None) => tokenizer.encode_prompt(text, Some(context)),
            // Source code may well mention the markers.
            (Some(text), Some(_)) => tokenizer.encode_plain(text, Some(context)),
            (None, _) => {
                Ok(token_ids(field).ok_or_else(|| field.invalid("must be a string or an array of token ids"))?)
            }
        };
        let ids = ids.map_err(|error| field.untokenized(error, context))?;
        Ok(if let Some((before, after)) = &around { [&before[..], &ids, after].concat() } else { ids })
    };
    let field = request.get("prompt");
    match field.value.as_array().map(Vec::as_slice) {
        Some(several @ [Value::String(_) | Value::Array(_), ..]) if several.len() > MAX_CHOICES => {
            Err(field.invalid(format!("may hold at most {MAX_CHOICES} prompts")))
        }
        Some([Value::String(_) | Value::Array(_), ..]) => field.items()?.map(|item| prompt(&item)).collect(),
        _ => Ok(vec![prompt(&field)?]),
    }
}

pub(super) fn echo(request: &Field) -> Result<bool> {
    let field = request.get("echo");
    match field.flag()? {
        Some(true) if suffix(request)?.is_some() => {
            Err(field.unsupported("a gap's context to be repeated", "leave it out"))
        }
        echo => Ok(echo == Some(true)),
    }
}

pub(crate) fn token_ids(field: &Field) -> Option<Vec<u32>> {
    field.value.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}

pub(super) fn logprobs(request: &Field) -> Result<Option<usize>> {
    let field = request.get("logprobs");
    match field.value.as_bool() {
        Some(wanted) => Ok(wanted.then_some(0)),
        None => field.count(0..=MAX_TOP_LOGPROBS),
    }
}
