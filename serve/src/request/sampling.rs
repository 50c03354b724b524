//! The sampler's fields and their defaults: OpenAI's names, and llama.cpp's for the samplers that OpenAI lacks.

use qconv_format::{Architecture, Family, TensorSource};
use qconv_model::Tokenizer;
use serde_json::{Value, json};

use super::{Field, Result};
use crate::sampling::{Dry, SamplingParams};

const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
const MAX_BREAKERS: usize = 32;
const MAX_BREAKER_BYTES: usize = 64;
/// Those of Qwen3.5 0.8B and 2B.
const SMALL_LAYERS: usize = 24;

/// Qwen's model cards have a recommendation for each of the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Thinking,
    NonThinking,
    Completion,
}

#[derive(Clone, Copy)]
enum Advice {
    Qwen,
    SmallQwen,
    Other,
}

#[derive(Clone)]
pub(crate) struct SamplingDefaults {
    advice: Advice,
    /// `generation_config.json`, known to be in range.
    file: Value,
}

impl SamplingDefaults {
    /// A file that makes no sense is reported and left aside.
    pub fn new(source: &dyn TensorSource, thinks_by_default: bool) -> anyhow::Result<Self> {
        let architecture = source.architecture();
        let advice = match architecture.family {
            Family::Qwen35 if !thinks_by_default && architecture.layers.len() <= SMALL_LAYERS => Advice::SmallQwen,
            Family::Qwen35 => Advice::Qwen,
            _ => Advice::Other,
        };
        let file = source.file("generation_config.json")?.map_or(Ok(json!({})), |file| checked(&file, architecture));
        let file = file.unwrap_or_else(|error| {
            tracing::warn!("the sampling defaults in `generation_config.json` are not used: {error}");
            json!({})
        });
        Ok(Self { advice, file })
    }

    /// The engine checks the ranges.
    pub fn read(&self, request: &Field, mode: Mode, tokenizer: &Tokenizer) -> Result<SamplingParams> {
        Ok(SamplingParams {
            dry: dry(request, |texts| breaker_tokens(texts, tokenizer))?,
            logit_bias: logit_bias(&request.get("logit_bias"))?,
            seed: seed(&request.get("seed"))?,
            ..self.under(request, mode)?
        })
    }

    /// Each number is the request's, else the file's, else the one that is recommended for the model.
    pub fn under(&self, request: &Field, mode: Mode) -> Result<SamplingParams> {
        let over = |recommended| numbers(request, numbers(&Field::root(&self.file)?, recommended)?);
        let sampling = over(self.recommended(mode))?;
        // Who asks for the best token wants the model's own, with no penalty that nobody named.
        if sampling.temperature == 0.0 { over(SamplingParams::default()) } else { Ok(sampling) }
    }

    fn recommended(&self, mode: Mode) -> SamplingParams {
        let (temperature, top_k, top_p, presence_penalty) = match (self.advice, mode) {
            // llama.cpp's truncation.
            (Advice::Other, _) => (1.0, 40, 0.95, 0.0),
            // The model cards speak of chats. A penalty would spoil the code that fills a gap.
            (_, Mode::Completion) => (1.0, 20, 1.0, 0.0),
            (_, Mode::Thinking) => (1.0, 20, 0.95, 1.5),
            (Advice::Qwen, Mode::NonThinking) => (0.7, 20, 0.8, 1.5),
            (Advice::SmallQwen, Mode::NonThinking) => (1.0, 20, 1.0, 2.0),
        };
        SamplingParams { temperature, top_k, top_p, presence_penalty, ..SamplingParams::default() }
    }
}

/// Checks a request's values as far as that needs no model.
pub(super) fn check(request: &Field) -> Result<()> {
    seed(&request.get("seed"))?;
    let dry = dry(request, |_| Vec::new())?;
    let logit_bias = logit_bias(&request.get("logit_bias"))?;
    numbers(request, SamplingParams { dry, logit_bias, ..SamplingParams::default() })?.validate(usize::MAX)
}

fn checked(file: &[u8], architecture: &Architecture) -> anyhow::Result<Value> {
    let mut config: Value = serde_json::from_slice(file)?;
    if config["do_sample"] == false {
        config["temperature"] = 0.into();
    }
    numbers(&Field::root(&config)?, SamplingParams::default())?.validate(architecture.vocab_size)?;
    Ok(config)
}

fn numbers(request: &Field, mut sampling: SamplingParams) -> Result<SamplingParams> {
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

fn dry(request: &Field, tokens_of: impl FnOnce(&[&str]) -> Vec<u32>) -> Result<Dry> {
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
        breakers: if multiplier > 0.0 { tokens_of(&texts) } else { Vec::new() },
    })
}

/// Every token that contains one of the texts, and the last token of a text that takes several.
fn breaker_tokens(texts: &[&str], tokenizer: &Tokenizer) -> Vec<u32> {
    let contains = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
    let containing = (0..tokenizer.vocab_size() as u32)
        .filter(|&id| tokenizer.token_bytes(id).is_some_and(|bytes| texts.iter().any(|text| contains(bytes, text))));
    let mut ids: Vec<u32> =
        containing.chain(texts.iter().filter_map(|text| tokenizer.encode(text, None).ok()?.pop())).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// llama.cpp's clients send pairs, in which `false` bans a token.
fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>> {
    let bias = |bias: &Value| if bias == false { Some(-100.0) } else { bias.as_f64().map(|bias| bias as f32) };
    let entries: Option<_> = match field.value {
        Value::Array(pairs) => {
            pairs.iter().map(|pair| Some((pair[0].as_u64()?.try_into().ok()?, bias(&pair[1])?))).collect()
        }
        _ => field.object()?.into_iter().flatten().map(|(id, value)| Some((id.parse().ok()?, bias(value)?))).collect(),
    };
    entries.ok_or_else(|| field.invalid(r#"must map token ids to numbers, as in {"42": -100}"#))
}

fn seed(field: &Field) -> Result<Option<u64>> {
    if field.is_absent() || field.is_unlimited() {
        return Ok(None);
    }
    let seed = field.value.as_u64().or(field.value.as_i64().map(i64::cast_unsigned));
    seed.map(Some).ok_or_else(|| field.invalid("must be an integer"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_families_and_raw_text_are_truncated_but_not_penalized() {
        for (advice, mode, top_k) in [(Advice::Other, Mode::NonThinking, 40), (Advice::Qwen, Mode::Completion, 20)] {
            let defaults = SamplingDefaults { advice, file: json!({"temperature": 0.5}) };
            let sampling = defaults.under(&Field::root(&json!({"top_p": 0.25})).unwrap(), mode).unwrap();
            assert_eq!(sampling, SamplingParams { temperature: 0.5, top_k, top_p: 0.25, ..SamplingParams::default() });
        }
    }
}
