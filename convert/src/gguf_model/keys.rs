//! Typed access to a file's metadata, with errors that name the key.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use qconv_error::{Context, Result, bail, error};

use crate::gguf::{Metadata, Value};

#[derive(Default)]
pub(super) struct Keys {
    /// `None` for a value of a kind that the reader steps over.
    values: BTreeMap<String, Option<Value>>,
    asked: Mutex<BTreeSet<String>>,
}

impl Keys {
    pub fn new(metadata: Metadata, skipped: Vec<String>) -> Self {
        let known = metadata.into_iter().map(|(key, value)| (key, Some(value)));
        Self { values: known.chain(skipped.into_iter().map(|key| (key, None))).collect(), asked: Mutex::default() }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.asked.lock().unwrap_or_else(PoisonError::into_inner).insert(key.to_owned());
        self.values.get(key)?.as_ref()
    }

    /// The first key that passes and that nothing has asked for.
    pub fn first_unread(&self, passes: impl Fn(&str) -> bool) -> Option<&str> {
        let asked = self.asked.lock().unwrap_or_else(PoisonError::into_inner);
        self.values.keys().map(String::as_str).find(|key| passes(key) && !asked.contains(*key))
    }

    fn typed<'a, T>(&'a self, key: &str, kind: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let value = self.get(key);
        if !self.values.contains_key(key) {
            return Ok(None);
        }
        value.and_then(read).map(Some).with_context(|| format!("its `{key}` is {}, not {kind}", shown(value)))
    }

    /// A list with the same number for each layer counts as that number.
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "one whole number", |value| match value {
            Value::U32(number) => usize::try_from(*number).ok(),
            Value::I32(number) => usize::try_from(*number).ok(),
            Value::I32s(all) => usize::try_from(*all.first().filter(|first| all.iter().all(|it| it == *first))?).ok(),
            _ => None,
        })
    }

    pub fn required_count(&self, key: &str) -> Result<usize> {
        self.count(key)?.with_context(|| format!("it has no `{key}`"))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", number)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None })
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", |value| if let Value::String(text) = value { Some(&text[..]) } else { None })
    }

    pub fn texts(&self, key: &str) -> Result<Option<&[String]>> {
        self.typed(
            key,
            "a list of strings",
            |value| if let Value::Strings(all) = value { Some(&all[..]) } else { None },
        )
    }

    /// True and false count as 1 and 0.
    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        self.typed(key, "a list of numbers", |value| match value {
            Value::I32s(all) => Some(all.iter().map(|&number| number.into()).collect()),
            Value::F32s(all) => Some(all.iter().map(|&number| decimal(number)).collect()),
            Value::Bools(all) => Some(all.iter().map(|&flag| flag.into()).collect()),
            _ => None,
        })
    }

    /// Refuses a key unless it has one of the values at which it changes nothing. True and false count as 1 and 0.
    pub fn only(&self, key: &str, neutral: &[f64]) -> Result<()> {
        let found = self.get(key).and_then(number);
        let is_neutral =
            found.is_some_and(|found| neutral.iter().any(|value| (found - value).abs() <= 1e-5 * value.abs()));
        if self.values.contains_key(key) && !is_neutral {
            bail!(self.unsupported(key));
        }
        Ok(())
    }

    pub fn only_text(&self, key: &str, neutral: &[&str]) -> Result<()> {
        match self.text(key)? {
            Some(text) if !neutral.contains(&text) => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str) -> anyhow::Error {
        error!(
            "its `{}` is {}, which changes what the model computes, and which qconv does not apply",
            key.escape_debug(),
            shown(self.get(key)),
            hint = "take a file without this setting, or quantize the model's checkpoint with `qconv quantize`"
        )
        .into()
    }
}

fn number(value: &Value) -> Option<f64> {
    match *value {
        Value::F32(number) => Some(decimal(number)),
        Value::U32(number) => Some(number.into()),
        Value::I32(number) => Some(number.into()),
        Value::Bool(flag) => Some(flag.into()),
        _ => None,
    }
}

/// The number as a config spelled it: 0.95, not 0.949999988.
fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

pub(super) fn shown(value: Option<&Value>) -> String {
    match value {
        Some(Value::U32(number)) => number.to_string(),
        Some(Value::I32(number)) => number.to_string(),
        Some(Value::F32(number)) => number.to_string(),
        Some(Value::Bool(flag)) => flag.to_string(),
        Some(Value::String(text)) => format!("{:?}", String::from_iter(text.chars().take(80))),
        Some(_) => "a list".into(),
        None => "of an unusual kind".into(),
    }
}
