//! The filters whose output must equal Python's to the character, because the model was trained on it.

use std::borrow::Cow;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::fuel;

const MAX_INDENT: usize = 64;

/// `str.isspace`, which also counts the four ASCII separators.
pub(super) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub(super) fn trim(state: &State, value: &Value, characters: Option<Cow<'_, str>>) -> Result<String, Error> {
    let text = string_filter(state, value)?;
    let Some(characters) = characters else { return Ok(text.trim_matches(is_space).into()) };
    fuel::charge_bytes(state, text.len().saturating_mul(characters.len()))?;
    Ok(text.trim_matches(|c| characters.contains(c)).into())
}

pub(super) fn string_filter(state: &State, value: &Value) -> Result<String, Error> {
    fuel::charge_value(state, value).map(|()| string(value))
}

/// `str(value)`.
fn string(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() && number.is_finite() => float(number),
        _ => value.to_string(),
    }
}

/// `repr` of a finite float: the shortest digits, with an exponent of two or more digits outside 1e-4 to 1e16.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let (sign, exponent) = exponent.strip_prefix('-').map_or(('+', exponent), |exponent| ('-', exponent));
    format!("{digits}e{sign}{exponent:0>2}")
}

/// `json.dumps` as transformers calls it: keys in their order, and neither HTML nor non-ASCII text escaped.
pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    fuel::charge_value(state, value)?;
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut writer = JsonWriter { state, text: String::new(), indent, comma, colon, sort_keys, ensure_ascii };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct JsonWriter<'a, 'template, 'environment> {
    state: &'a State<'template, 'environment>,
    text: String,
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl JsonWriter<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &string(value),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.items(value, depth)?,
            kind => return Err(Error::new(ErrorKind::InvalidOperation, format!("cannot write this {kind} as JSON"))),
        }
        Ok(())
    }

    fn items(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<Value> = container.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            let spacing = 2 * self.indent.unwrap_or(0) * (depth + 1);
            fuel::charge_bytes(self.state, self.comma.len() + self.colon.len() + spacing)?;
            self.text += if index > 0 { self.comma } else { "" };
            self.new_line(depth + 1);
            if is_map {
                self.string(&string(item));
                self.text += self.colon;
                self.value(&container.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text += &" ".repeat(indent * depth);
        }
    }

    fn string(&mut self, text: &str) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && c > '~' {
                self.text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(c);
            }
        }
    }
}
