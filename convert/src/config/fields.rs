//! Typed access to a JSON object, with errors that name the key.

use qconv_error::{Result, bail, error};
use serde_json::{Map, Value};

pub(crate) const RESTORE_HINT: &str = "restore the file from the model's repository";

/// What `git clone` leaves in place of a large file when Git LFS is not installed.
pub(crate) fn refuse_lfs_pointer(bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        bail!("it is a Git LFS pointer, not the file itself", hint = "run `git lfs pull` there, or use `qconv pull`");
    }
    Ok(())
}

/// Windows editors put a byte order mark before UTF-8, and JSON parsers reject it.
pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

pub fn parse_object(bytes: &[u8]) -> Result<Map<String, Value>> {
    refuse_lfs_pointer(bytes)?;
    if bytes.iter().take(4).any(|&byte| byte == 0) && bytes.iter().any(|&byte| byte != 0) {
        bail!("it is UTF-16 or binary, not UTF-8 text", hint = "save it as UTF-8");
    }
    match serde_json::from_slice(without_bom(bytes)) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => bail!("it is not a JSON object", hint = RESTORE_HINT),
        Err(error) => bail!("it is not valid JSON: {error}", hint = RESTORE_HINT),
    }
}

pub(crate) trait FromJson<'a>: Sized {
    const EXPECTED: &'static str;

    fn from_json(value: &'a Value) -> Option<Self>;
}

macro_rules! from_json {
    ($type:ty, $expected:literal, $convert:expr) => {
        impl<'a> FromJson<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_json(value: &'a Value) -> Option<Self> {
                $convert(value)
            }
        }
    };
}

from_json!(bool, "true or false", Value::as_bool);
from_json!(f64, "a number", Value::as_f64);
from_json!(usize, "a whole number", whole_number);
from_json!(&'a str, "a string", Value::as_str);
from_json!(&'a Map<String, Value>, "an object", Value::as_object);
from_json!(&'a Value, "anything", Some);
from_json!(Vec<usize>, "a list of whole numbers", list);
from_json!(Vec<&'a str>, "a list of strings", list);

/// Python writes `8192.0` for a size that went through a division.
fn whole_number(value: &Value) -> Option<usize> {
    let number = value.as_f64()?;
    (number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&number)).then_some(number as usize)
}

fn list<'a, T: FromJson<'a>>(value: &'a Value) -> Option<Vec<T>> {
    value.as_array()?.iter().map(T::from_json).collect()
}

/// One or more objects, searched in order. A null counts as absent.
#[derive(Clone)]
pub(crate) struct Fields<'a>(Vec<(String, &'a Map<String, Value>)>);

impl<'a> Fields<'a> {
    pub fn new(object: &'a Map<String, Value>) -> Self {
        Self(vec![(String::new(), object)])
    }

    /// These fields, then those of `fallback`.
    pub fn or(&self, fallback: &Self) -> Self {
        Self([&self.0[..], &fallback.0].concat())
    }

    fn find(&self, key: &str) -> Option<(String, &'a Value)> {
        self.0.iter().find_map(|(prefix, object)| {
            object.get(key).filter(|value| !value.is_null()).map(|value| (format!("{prefix}{key}"), value))
        })
    }

    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    pub fn optional<T: FromJson<'a>>(&self, key: &str) -> Result<Option<T>> {
        let Some((path, value)) = self.find(key) else { return Ok(None) };
        let wrong_type = || error!("`{path}` is {value}, but must be {}", T::EXPECTED, hint = RESTORE_HINT);
        Ok(T::from_json(value).map(Some).ok_or_else(wrong_type)?)
    }

    pub fn required<T: FromJson<'a>>(&self, key: &str) -> Result<T> {
        Ok(self.optional(key)?.ok_or_else(|| error!("`{}{key}` is missing", self.0[0].0, hint = RESTORE_HINT))?)
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let object = self.optional(key)?;
        Ok(self.find(key).zip(object).map(|((path, _), object)| Self(vec![(format!("{path}."), object)])))
    }

    /// Refuses a setting that asks for a computation other than ours.
    pub fn only<T: FromJson<'a> + PartialEq>(&self, key: &str, supported: &[T]) -> Result<()> {
        match self.optional::<T>(key)? {
            Some(value) if !supported.contains(&value) => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str) -> anyhow::Error {
        let (path, value) = self.find(key).unwrap_or((key.to_owned(), &Value::Null));
        error!("`{path}` is {value}, which qconv does not support", hint = "use a model without this setting").into()
    }
}
