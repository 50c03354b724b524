//! A server's own values for the fields that a request leaves out.

use qconv_error::{Error, Kind, bail, ensure, invalid};
use serde_json::{Map, Value, json};

use super::reasoning::{self, Reasoning};
use super::{Dialect, Field, LENGTHS, Mode, ReplyOptions, SamplingDefaults, format, sampling};
use crate::sampling::SamplingParams;

/// Each row is one setting, under all of its names. A request that has any of them gets none of the row's defaults.
const SETTINGS: [&[&str]; 29] = [
    &["temperature"],
    &["top_k"],
    &["top_p"],
    &["min_p"],
    &["presence_penalty"],
    &["frequency_penalty"],
    &["repetition_penalty", "repeat_penalty"],
    &["dry_multiplier"],
    &["dry_base"],
    &["dry_allowed_length"],
    &["dry_penalty_last_n"],
    &["dry_sequence_breakers"],
    &["xtc_probability"],
    &["xtc_threshold"],
    &["logit_bias"],
    &["seed"],
    &LENGTHS,
    &["stop", "stop_sequences"],
    &["stop_token_ids"],
    &["ignore_eos", "ban_eos_token"],
    &["n"],
    &LOGPROBS,
    &["echo"],
    &["stream_options"],
    &["return_progress"],
    &["system"],
    &["instructions"],
    &["parallel_tool_calls"],
    &TOOLS,
];
/// Their shapes differ between the dialects. A default has that of chat completions, and is only for those.
const TOOLS: [&str; 2] = ["tools", "tool_choice"];
const LOGPROBS: [&str; 2] = ["logprobs", "top_logprobs"];
const STREAM_OPTIONS: [&str; 2] = ["stream_options.include_usage", "stream_options.continuous_usage_stats"];
/// What only the client can know.
const OWN_FIELDS: [&str; 7] = ["model", "messages", "prompt", "suffix", "input", "stream", "continue_final_message"];

#[derive(Clone, Default)]
pub struct RequestDefaults {
    /// All but those of the reasoning.
    fields: Map<String, Value>,
    pub(crate) reasoning: Reasoning,
}

impl RequestDefaults {
    /// Refuses a field that no request has, and a value that no request may have.
    pub fn new(mut fields: Map<String, Value>) -> Result<Self, Error> {
        fields.retain(|_, value| !value.is_null());
        fields.iter().try_for_each(|(name, value)| check_name(name, value))?;
        let mut defaults = Self { fields, reasoning: Reasoning::default() };
        defaults.reasoning = defaults.check_values().map_err(|error| error.error.with_kind(Kind::Invalid))?;
        defaults.fields.retain(|name, _| !reasoning::FIELDS.iter().any(|path| top_level(path) == name));
        Ok(defaults)
    }

    /// Reads a request in each dialect that has only these fields, as far as that needs no model.
    fn check_values(&self) -> super::Result<Reasoning> {
        let fields = Value::from(self.fields.clone());
        let fields = Field::root(&fields)?;
        sampling::check(&fields)?;
        STREAM_OPTIONS.iter().chain(&["return_progress"]).try_for_each(|path| fields.at(path).flag().map(drop))?;
        for dialect in [Dialect::Chat, Dialect::Completion, Dialect::Responses, Dialect::Anthropic, Dialect::Infill] {
            let mut request = json!({"messages": [{"role": "user", "content": "Hello"}], "input": "Hello"});
            self.complete(&mut request, dialect);
            let request = Field::root(&request)?;
            ReplyOptions::read(&request, dialect, u32::MAX as usize)?;
            dialect.read_chat(&request)?;
        }
        Reasoning::read(&fields, None, None)
    }

    /// The names that [`new`](Self::new) takes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        SETTINGS.into_iter().flatten().copied().chain(format::paths().chain(reasoning::FIELDS).map(top_level))
    }

    /// These, and those of `others` that these leave out.
    pub fn over(mut self, others: &Self) -> Self {
        let more = others.lacking_in(&Field { value: &self.fields.clone().into(), path: String::new() });
        self.fields.extend(more);
        self.reasoning.complete(&others.reasoning);
        self
    }

    /// The numbers that a request gets if it has none.
    pub(crate) fn sampling(&self, model: &SamplingDefaults, mode: Mode) -> super::Result<SamplingParams> {
        model.under(&Field::root(&self.fields.clone().into())?, mode)
    }

    fn lacking_in(&self, request: &Field) -> Map<String, Value> {
        let is_lacking = |name: &str| match SETTINGS.iter().find(|names| names.contains(&name)) {
            Some(names) => names.iter().all(|name| request.get(name).is_absent()),
            None => format::paths().chain(format::DIALECT_PATHS).all(|path| request.at(path).is_blank()),
        };
        self.fields.iter().filter(|(name, _)| is_lacking(name)).map(|(name, it)| (name.clone(), it.clone())).collect()
    }

    /// Adds what the request leaves out, apart from the [`reasoning`](Self::reasoning).
    pub(crate) fn complete(&self, request: &mut Value, dialect: Dialect) {
        let Ok(lacking) = Field::root(request).map(|request| self.lacking_in(&request)) else { return };
        for (name, value) in lacking {
            let is_foreign = match dialect {
                Dialect::Chat => false,
                Dialect::Completion => TOOLS.contains(&name.as_str()),
                _ => TOOLS.contains(&name.as_str()) || LOGPROBS.contains(&name.as_str()),
            };
            if !is_foreign {
                request[name] = value;
            }
        }
    }
}

fn top_level(path: &str) -> &str {
    path.split_once('.').map_or(path, |(name, _)| name)
}

fn check_name(name: &str, value: &Value) -> Result<(), Error> {
    let hint = "leave it out";
    ensure!(!OWN_FIELDS.contains(&name), invalid!("`{name}` is for each request to give", hint = hint));
    if !RequestDefaults::names().any(|known| known == name) {
        bail!(invalid!("`{name}` is not a field of a request", hint = "docs/api.md lists the fields"));
    }
    let inner = |path: &'static str| path.strip_prefix(name)?.strip_prefix('.');
    let known = Vec::from_iter(format::paths().chain(reasoning::FIELDS).chain(STREAM_OPTIONS).filter_map(inner));
    if known.is_empty() {
        return Ok(());
    }
    let hint = format!("its keys are {}", known.join(", "));
    let Some(given) = value.as_object() else { bail!(invalid!("`{name}` must be a table", hint = hint)) };
    match given.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(invalid!("`{name}.{key}` is not understood", hint = hint)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn defaults(fields: Value) -> Result<RequestDefaults, Error> {
        RequestDefaults::new(fields.as_object().unwrap().clone())
    }

    #[test]
    fn a_request_wins_under_any_name_of_a_setting() {
        let flags = defaults(json!({"temperature": 0.25})).unwrap();
        let file = json!({"temperature": 2, "top_k": 3, "repetition_penalty": 1.5, "n_predict": 7, "regex": "a+", "logprobs": true});
        let server = flags.over(&defaults(file).unwrap());
        let mut request = json!({"top_k": null, "repeat_penalty": 1, "text": {"format": {"type": "text"}}});
        server.complete(&mut request, Dialect::Responses);
        let expected = json!({
            "top_k": 3, "repeat_penalty": 1, "text": {"format": {"type": "text"}},
            "temperature": 0.25, "n_predict": 7,
        });
        assert_eq!(request, expected);
    }

    #[test]
    fn what_is_not_understood_is_refused_by_name() {
        for (fields, cause) in [
            (json!({"temprature": 1}), "`temprature` is not a field"),
            (json!({"stream": true}), "`stream` is for each request"),
            (json!({"reasoning": {"efort": "low"}}), "`reasoning.efort` is not understood"),
            (json!({"reasoning": "off"}), "`reasoning` must be a table"),
            (json!({"stream_options": {"include_usge": true}}), "`stream_options.include_usge` is not understood"),
            (json!({"system": 5}), "`system`"),
            (json!({"echo": "yes"}), "`echo` must be"),
            (json!({"max_tokens": 5, "n_predict": "x"}), "`n_predict` must be"),
            (json!({"top_p": 2}), "`top_p`"),
            (json!({"dry_base": "high"}), "`dry_base` must be a number"),
            (json!({"max_tokens": -5}), "`max_tokens` must be"),
            (json!({"enable_thinking": "no"}), "`enable_thinking` must be true or false"),
        ] {
            let error = defaults(fields).err().unwrap();
            assert!(error.kind == Kind::Invalid && error.message.contains(cause), "{error}");
        }
    }
}
