//! What the model is asked, so that it writes calibration text: model-written templates, filled in at random.

use std::collections::BTreeMap;

use qconv_error::Result;
use qconv_model::Conversation;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::encoder::Encoder;

pub(super) const TEMPLATES: &str = include_str!("../../text/prompts.json");

const REPLY_TOKENS: usize = 512;
const REASONED_REPLY_TOKENS: usize = 1024;
const SHORTEST_REPLY: usize = 32;
/// Replies are cut shorter for a small amount, so that it still has about this many.
const FEWEST_REPLIES: usize = 32;

/// A document's beginning, for the model to continue.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub max_tokens: usize,
    pub seed: u64,
}

#[derive(Deserialize)]
pub(super) struct Prompts {
    questions: Vec<String>,
    /// Continued as they stand, without a chat template.
    openings: Vec<String>,
    systems: Vec<String>,
    tools: Vec<Tool>,
    /// What may stand for each `{name}`.
    words: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
struct Tool {
    name: String,
    description: String,
    /// Of a call that answers the question.
    arguments: Map<String, Value>,
    question: String,
    result: String,
}

/// Draws from a hash, which no library's release can change.
struct Dice([u8; 32]);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = Sha256::digest(self.0).into();
        u32::from_le_bytes([self.0[0], self.0[1], self.0[2], self.0[3]]) as usize % sides
    }

    fn pick<'a>(&mut self, items: &'a [String]) -> &'a str {
        &items[self.roll(items.len())]
    }
}

impl Prompts {
    pub fn new() -> Self {
        serde_json::from_str(TEMPLATES).expect("a test reads the templates")
    }

    /// The prompt of one document in a text of `amount` tokens. With its reply it fits in `context`.
    pub fn get(&self, encoder: &Encoder, index: usize, amount: usize, context: usize) -> Result<Prompt> {
        let dice = &mut Dice(Sha256::digest((index as u64).to_le_bytes()).into());
        // Kinds take turns, so that a short text has them all. The periods share no factor.
        let is_chat = index % 5 != 4;
        let has_tools = index % 7 == 3;
        let reasons = index % 3 == 1;
        let template = encoder.template.as_ref().filter(|_| is_chat);
        let as_chat = template.and_then(|template| {
            let chat = self.chat(dice, has_tools && template.mentions("tools"), reasons);
            template.encode(&chat, &encoder.tokenizer, None).ok()
        });
        let is_reasoned = reasons && as_chat.is_some() && template.is_some_and(|template| template.mentions("think"));
        // So does a base model, or one whose template refuses the chat.
        let opening = || encoder.tokenizer.encode_prompt(&self.fill(dice.pick(&self.openings), dice), None);
        let mut tokens = as_chat.filter(|tokens| !tokens.is_empty()).map_or_else(opening, Ok)?;
        tokens.truncate(context / 2);
        let limit = (amount / FEWEST_REPLIES).clamp(SHORTEST_REPLY, REPLY_TOKENS);
        let limit = if is_reasoned { limit * REASONED_REPLY_TOKENS / REPLY_TOKENS } else { limit };
        Ok(Prompt { max_tokens: limit.min(context - tokens.len()), tokens, seed: index as u64 })
    }

    fn chat(&self, dice: &mut Dice, has_tools: bool, reasons: bool) -> Conversation {
        let turn = |role: &str, content: String| json!({"role": role, "content": content});
        let mut messages = Vec::new();
        let mut tools = Vec::new();
        if dice.roll(4) == 0 {
            messages.push(turn("system", self.fill(dice.pick(&self.systems), dice)));
        }
        if has_tools {
            let index = dice.roll(self.tools.len());
            let tool = &self.tools[index];
            let other = &self.tools[(index + 1 + dice.roll(self.tools.len() - 1)) % self.tools.len()];
            tools = vec![tool.schema(), other.schema()];
            tools.rotate_left(dice.roll(2));
            // The same draws give the question and the call the same first word.
            let same = dice.0;
            messages.push(turn("user", self.fill(&tool.question, dice)));
            // Half the time the model is to make the call, and otherwise to use its result.
            if dice.roll(2) == 0 {
                let filled =
                    |value: &Value| value.as_str().map_or(value.clone(), |it| self.fill(it, &mut Dice(same)).into());
                let arguments: Value =
                    tool.arguments.iter().map(|(name, value)| (name.clone(), filled(value))).collect();
                let call = json!({"type": "function", "function": {"name": tool.name, "arguments": arguments}});
                messages.push(json!({"role": "assistant", "content": "", "tool_calls": [call]}));
                messages.push(turn("tool", self.fill(&tool.result, dice)));
            }
        } else {
            messages.push(turn("user", self.fill(dice.pick(&self.questions), dice)));
        }
        let options = Map::from_iter([("enable_thinking".into(), reasons.into())]);
        Conversation { messages, tools, add_generation_prompt: true, options }
    }

    /// Braces around anything but a known name stay as they are.
    fn fill(&self, template: &str, dice: &mut Dice) -> String {
        let mut parts = template.split('{');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (name, rest) = part.split_once('}').unwrap_or_default();
            text += &match (name, self.words.get(name)) {
                ("small", _) => format!("{}{rest}", 2 + dice.roll(28)),
                ("number", _) => format!("{}{rest}", 100 + dice.roll(900)),
                (_, Some(words)) => self.fill(dice.pick(words), dice) + rest,
                _ => format!("{{{part}"),
            };
        }
        text
    }
}

impl Tool {
    fn schema(&self) -> Value {
        let kind = |value: &Value| match value {
            Value::Bool(_) => "boolean",
            Value::Number(_) => "integer",
            _ => "string",
        };
        let properties: Value =
            self.arguments.iter().map(|(name, it)| (name.clone(), json!({"type": kind(it)}))).collect();
        let required = Vec::from_iter(self.arguments.keys().take(1));
        let parameters = json!({"type": "object", "properties": properties, "required": required});
        json!({"type": "function", "function": {"name": self.name, "description": self.description, "parameters": parameters}})
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::text::tests::tiny;

    #[test]
    fn prompts_are_varied_filled_in_and_of_every_kind() {
        let mut encoder = Encoder::new(&tiny()).unwrap();
        let prompts = Prompts::new();
        let get = |encoder: &Encoder, index| prompts.get(encoder, index, 1 << 18, 2048).unwrap();
        let texts: Vec<String> = (0..300).map(|index| encoder.tokenizer.decode(&get(&encoder, index).tokens)).collect();
        assert!(texts.iter().collect::<HashSet<_>>().len() > 270);
        let unfilled = regex::Regex::new(r"\{[a-z]+\}").unwrap();
        assert_eq!(texts.iter().find(|text| unfilled.is_match(text)), None);
        for ending in
            ["assistant\n<think>\n", "</think>\n\n", "</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"]
        {
            assert!(texts.iter().any(|text| text.ends_with(ending)), "{ending}");
        }
        assert!(texts.iter().any(|text| text.contains("Available: ") && !text.contains("<tool_call>")));
        assert_eq!(texts.iter().filter(|text| !text.contains("<|im_start|>")).count(), 60);

        encoder.template = None;
        assert!(!encoder.tokenizer.decode(&get(&encoder, 0).tokens).contains("<|im_start|>"));
        let cramped = prompts.get(&encoder, 0, 1 << 18, 8).unwrap();
        assert_eq!((cramped.tokens.len(), cramped.max_tokens), (4, 4));
    }
}
