//! Keeps special-token text that a client typed from becoming special tokens.
//!
//! Before rendering, a mark goes inside each such text, so the tokenizer does not recognise it. The tokenizer removes
//! the marks once it has found the template's own special tokens.

use std::collections::HashSet;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::Conversation;

const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

pub(super) struct Escaper<'a> {
    special: &'a [String],
    first_characters: Vec<char>,
    /// A character that the conversation does not contain.
    pub mark: char,
}

impl<'a> Escaper<'a> {
    pub fn new(special: &'a [String], conversation: &Conversation) -> Result<Self> {
        let text = serde_json::to_string(&(&conversation.messages, &conversation.tools, &conversation.options))?;
        let used: HashSet<char> = text.chars().filter(|c| PRIVATE_USE.contains(c)).collect();
        let mark = PRIVATE_USE.into_iter().find(|c| !used.contains(c));
        let mark = mark.context("the conversation contains every private-use character\nhint: remove one of them")?;
        let first_characters: HashSet<char> = special.iter().filter_map(|text| text.chars().next()).collect();
        Ok(Self { special, first_characters: first_characters.into_iter().collect(), mark })
    }

    pub fn conversation(&self, conversation: &Conversation) -> Conversation {
        Conversation {
            messages: self.list(&conversation.messages),
            tools: self.list(&conversation.tools),
            add_generation_prompt: conversation.add_generation_prompt,
            options: self.object(&conversation.options),
        }
    }

    fn list(&self, items: &[Value]) -> Vec<Value> {
        items.iter().map(|item| self.value(item)).collect()
    }

    fn object(&self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields.iter().map(|(key, value)| (self.text(key), self.value(value))).collect()
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => self.list(items).into(),
            Value::Object(fields) => self.object(fields).into(),
            other => other.clone(),
        }
    }

    /// Also marks the beginning of a special token at the end of the text, which the template might complete.
    fn text(&self, text: &str) -> String {
        let trimmed = text.trim_end_matches(super::python::is_space);
        let mut marked = String::with_capacity(text.len());
        let mut copied = 0;
        for (at, first) in trimmed.match_indices(self.first_characters.as_slice()) {
            let rest = &trimmed[at..];
            if self.special.iter().any(|token| rest.starts_with(token) || token.starts_with(rest)) {
                marked.push_str(&text[copied..at + first.len()]);
                marked.push(self.mark);
                copied = at + first.len();
            }
        }
        marked + &text[copied..]
    }
}
