//! OpenAI's embeddings.

use qconv_error::{Kind, ensure, error};
use qconv_model::{Tokenizer, TooManyTokens};
use serde_json::Value;

use super::{Field, Result, token_ids};
use crate::RequestError;

/// OpenAI's limit.
const MAX_INPUTS: usize = 2048;

pub(crate) struct EmbeddingRequest {
    /// Each with the field that it came from.
    pub inputs: Vec<(String, Vec<u32>)>,
    /// How many of a vector's first values are kept.
    pub dimensions: usize,
    pub is_base64: bool,
}

impl EmbeddingRequest {
    /// An input has at most `limit` tokens. `width` is the model's, and `end` the token whose state it was trained to give.
    pub fn read(request: &Field, tokenizer: &Tokenizer, limit: usize, width: usize, end: Option<u32>) -> Result<Self> {
        let encoding = request.get("encoding_format");
        let is_base64 = match encoding.text()? {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(encoding.invalid("must be float or base64")),
        };
        let dimensions = request.get("dimensions").count(1..=width)?.unwrap_or(width);
        let too_long = |field: &Field| {
            let problem = error!("has more than {limit} tokens", hint = "split the text into shorter ones");
            RequestError::about(&field.path, Kind::ContextExceeded, problem)
        };
        let tokens = |field: Field| {
            let ids: Vec<u32> = match field.value.as_str() {
                Some(text) => match tokenizer.encode_prompt(text, Some(limit)) {
                    Ok(ids) => ids.into_iter().chain(end).collect(),
                    Err(error) if error.is::<TooManyTokens>() => return Err(too_long(&field)),
                    Err(error) => return Err(field.untokenized(error, limit)),
                },
                None => {
                    let ids = token_ids(&field).filter(|ids| !ids.is_empty());
                    let mut ids = ids.ok_or_else(|| field.invalid("must be a string or an array of token ids"))?;
                    ids.extend(end.filter(|end| ids.last() != Some(end)));
                    ids
                }
            };
            ensure!(ids.len() <= limit, too_long(&field));
            Ok((field.path, ids))
        };
        let input = request.get("input");
        let inputs = match input.value.as_array().map(Vec::as_slice) {
            Some(several @ [Value::String(_) | Value::Array(_), ..]) => {
                ensure!(several.len() <= MAX_INPUTS, input.invalid(format!("may hold at most {MAX_INPUTS} texts")));
                input.items()?.map(tokens).collect::<Result<_>>()?
            }
            _ => vec![tokens(input)?],
        };
        Ok(Self { inputs, dimensions, is_base64 })
    }
}
