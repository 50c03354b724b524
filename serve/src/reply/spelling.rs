//! How a grammar has the model write an argument in the XML form, so that what is read back fits the schema.

use serde_json::Value;

use super::schema::resolve;

/// The keywords that say nothing about a value, and `type`.
const PLAIN_KEYWORDS: [&str; 7] = ["type", "title", "description", "default", "examples", "deprecated", "$comment"];
const MAX_DEPTH: usize = 4;
const MAX_BRANCHES: usize = 4;
const NULL_WORDS: [&str; 2] = ["null", "None"];
const BOOLEAN_WORDS: [&str; 4] = ["true", "false", "True", "False"];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Spelling<'a> {
    /// Any bare text, which is how the model has learnt to write a string.
    Text,
    /// One of these, bare.
    Words(Vec<&'a str>),
    /// JSON, in which a string has quotes. This is for all that bare text could get wrong.
    Json,
}

impl<'a> Spelling<'a> {
    /// `property` is the argument's own schema, and `parameters` that of all the function's arguments.
    pub fn of(parameters: &'a Value, property: &'a Value) -> Self {
        let mut bare = Bare::default();
        match bare.add(property, parameters, MAX_DEPTH) {
            Some(()) if bare.any_text => Self::Text,
            Some(()) if !bare.words.is_empty() => Self::Words(bare.words),
            _ => Self::Json,
        }
    }
}

/// The values of a schema that allows only strings, booleans and null.
#[derive(Default)]
struct Bare<'a> {
    any_text: bool,
    words: Vec<&'a str>,
}

impl<'a> Bare<'a> {
    /// `None` for any other schema.
    fn add(&mut self, schema: &'a Value, root: &'a Value, depth: usize) -> Option<()> {
        let keywords = schema.as_object()?.iter().filter(|(key, _)| !PLAIN_KEYWORDS.contains(&key.as_str()));
        let keywords: Vec<_> = keywords.map(|(key, value)| (key.as_str(), value)).collect();
        let kind = &schema["type"];
        let types = kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice);
        let allows = |name: &str| kind.is_null() || types.iter().any(|kind| kind == name);
        let depth = depth.checked_sub(1)?;
        match keywords[..] {
            [] => types.iter().try_for_each(|kind| {
                match kind.as_str()? {
                    "string" => self.any_text = true,
                    "null" => self.words.extend(NULL_WORDS),
                    "boolean" => self.words.extend(BOOLEAN_WORDS),
                    _ => return None,
                }
                Some(())
            }),
            [("enum", Value::Array(values))] => values.iter().try_for_each(|value| {
                match value {
                    Value::String(word) if allows("string") && !word.contains("</") => self.words.push(word),
                    Value::Null if allows("null") => self.words.extend(NULL_WORDS),
                    _ => return None,
                }
                Some(())
            }),
            [("anyOf", Value::Array(branches))] if kind.is_null() && branches.len() <= MAX_BRANCHES => {
                branches.iter().try_for_each(|branch| self.add(branch, root, depth))
            }
            [("$ref", reference)] if kind.is_null() => self.add(resolve(reference, root)?, root, depth),
            _ => None,
        }
    }
}
