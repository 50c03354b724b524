//! The sampler's fields: OpenAI's names, and llama.cpp's for the samplers that OpenAI lacks.

use qconv_model::Tokenizer;
use serde_json::Value;

use super::{Field, Mode, SamplingDefaults};
use crate::RequestError;
use crate::sampling::{Dry, SamplingParams};

const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
const MAX_BREAKERS: usize = 32;
const MAX_BREAKER_BYTES: usize = 64;

/// The engine checks the ranges.
pub(crate) fn read(
    request: &Field,
    defaults: &SamplingDefaults,
    mode: Mode,
    tokenizer: &Tokenizer,
) -> Result<SamplingParams, RequestError> {
    Ok(SamplingParams {
        dry: dry(request, tokenizer)?,
        logit_bias: logit_bias(&request.get("logit_bias"))?,
        seed: seed(&request.get("seed"))?,
        ..defaults.under(request, mode)?
    })
}

pub(super) fn numbers(request: &Field, mut sampling: SamplingParams) -> Result<SamplingParams, RequestError> {
    for (field, value) in [
        (request.get("temperature"), &mut sampling.temperature),
        (request.get("top_p"), &mut sampling.top_p),
        (request.get("min_p"), &mut sampling.min_p),
        (request.get("presence_penalty"), &mut sampling.presence_penalty),
        (request.get("frequency_penalty"), &mut sampling.frequency_penalty),
        (request.either("repetition_penalty", "repeat_penalty"), &mut sampling.repetition_penalty),
        (request.get("xtc_probability"), &mut sampling.xtc.probability),
        (request.get("xtc_threshold"), &mut sampling.xtc.threshold),
    ] {
        *value = field.number()?.unwrap_or(*value);
    }
    let top_k = request.get("top_k");
    sampling.top_k = if top_k.is_unlimited() { 0 } else { top_k.count(0..=usize::MAX)?.unwrap_or(sampling.top_k) };
    Ok(sampling)
}

fn dry(request: &Field, tokenizer: &Tokenizer) -> Result<Dry, RequestError> {
    let defaults = Dry::default();
    let window = request.get("dry_penalty_last_n");
    let breakers = request.get("dry_sequence_breakers");
    let texts = if breakers.is_absent() {
        DEFAULT_BREAKERS.into()
    } else {
        breakers.short_texts(MAX_BREAKERS, MAX_BREAKER_BYTES)?
    };
    let multiplier = request.get("dry_multiplier").number()?.unwrap_or(defaults.multiplier);
    Ok(Dry {
        multiplier,
        base: request.get("dry_base").number()?.unwrap_or(defaults.base),
        allowed_length: request.get("dry_allowed_length").count(0..=usize::MAX)?.unwrap_or(defaults.allowed_length),
        window: if window.is_unlimited() { None } else { window.count(0..=usize::MAX)? },
        breakers: if multiplier > 0.0 { breaker_tokens(&texts, tokenizer) } else { Vec::new() },
    })
}

/// Every token that contains one of the texts, and the last token of a text that takes several.
fn breaker_tokens(texts: &[&str], tokenizer: &Tokenizer) -> Vec<u32> {
    let contains = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
    let containing = (0..tokenizer.vocab_size() as u32)
        .filter(|&id| tokenizer.token_bytes(id).is_some_and(|bytes| texts.iter().any(|text| contains(bytes, text))));
    let mut ids: Vec<u32> =
        containing.chain(texts.iter().filter_map(|text| tokenizer.encode(text).ok()?.pop())).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// llama.cpp's clients send pairs, in which `false` bans a token.
fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>, RequestError> {
    let bias = |bias: &Value| if bias == false { Some(-100.0) } else { bias.as_f64().map(|bias| bias as f32) };
    let entries: Option<_> = match field.value {
        Value::Array(pairs) => {
            pairs.iter().map(|pair| Some((pair[0].as_u64()?.try_into().ok()?, bias(&pair[1])?))).collect()
        }
        _ => field.object()?.into_iter().flatten().map(|(id, value)| Some((id.parse().ok()?, bias(value)?))).collect(),
    };
    entries.ok_or_else(|| field.invalid(r#"must map token ids to numbers, as in {"42": -100}"#))
}

fn seed(field: &Field) -> Result<Option<u64>, RequestError> {
    if field.is_absent() || field.is_unlimited() {
        return Ok(None);
    }
    let seed = field.value.as_u64().or(field.value.as_i64().map(i64::cast_unsigned));
    seed.map(Some).ok_or_else(|| field.invalid("must be an integer"))
}
