//! The sampler's fields: OpenAI's names, and llama.cpp's for the samplers that OpenAI lacks.

use anyhow::Result;
use qconv_format::{Family, TensorSource};
use qconv_model::Tokenizer;
use serde_json::Value;

use super::Field;
use crate::RequestError;
use crate::sampling::{Dry, SamplingParams};

const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
const MAX_BREAKERS: usize = 32;
const MAX_BREAKER_BYTES: usize = 64;

/// What `generation_config.json` recommends. A file that makes no sense is reported and left aside.
pub(crate) fn model_defaults(source: &dyn TensorSource) -> Result<SamplingParams> {
    let Some(file) = source.file("generation_config.json")? else {
        // The smaller Qwen3.5 models ship no such file, and every recommendation for them has this.
        let top_k = if source.architecture().family == Family::Qwen35 { 20 } else { 0 };
        return Ok(SamplingParams { top_k, ..SamplingParams::default() });
    };
    let read = || -> Result<SamplingParams> {
        let config: Value = serde_json::from_slice(&file)?;
        let mut sampling = numbers(&Field::root(&config)?, SamplingParams::default())?;
        if config["do_sample"] == false {
            sampling.temperature = 0.0;
        }
        sampling.validate(source.architecture().vocab_size)?;
        Ok(sampling)
    };
    Ok(read().unwrap_or_else(|error| {
        tracing::warn!("the sampling defaults in `generation_config.json` are not used: {error}");
        SamplingParams::default()
    }))
}

/// The engine checks the ranges.
pub(super) fn read(
    request: &Field,
    defaults: &SamplingParams,
    tokenizer: &Tokenizer,
) -> Result<SamplingParams, RequestError> {
    Ok(SamplingParams {
        dry: dry(request, tokenizer)?,
        logit_bias: logit_bias(&request.get("logit_bias"))?,
        seed: seed(&request.get("seed"))?,
        ..numbers(request, defaults.clone())?
    })
}

fn numbers(request: &Field, mut sampling: SamplingParams) -> Result<SamplingParams, RequestError> {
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

fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>, RequestError> {
    let entry = |(id, bias): (&String, &Value)| Some((id.parse().ok()?, bias.as_f64()? as f32));
    let entries: Option<_> = field.object()?.into_iter().flatten().map(entry).collect();
    entries.ok_or_else(|| field.invalid(r#"must map token ids to numbers, as in {"42": -100}"#))
}

fn seed(field: &Field) -> Result<Option<u64>, RequestError> {
    if field.is_absent() || field.is_unlimited() {
        return Ok(None);
    }
    let seed = field.value.as_u64().or(field.value.as_i64().map(i64::cast_unsigned));
    seed.map(Some).ok_or_else(|| field.invalid("must be an integer"))
}
