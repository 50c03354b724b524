//! Turns documents into one model's tokens.

use qconv_error::{Result, bail};
use qconv_format::TensorSource;
use qconv_model::{ChatTemplate, Conversation, Tokenizer};
use serde_json::Value;

use super::files::TextFile;
use super::records::Document;

/// What a template that prints the date sees, so that the day of a run does not change its bytes: 2026 begins.
const TEMPLATE_TIME: i64 = 1_767_225_600;

/// No tokenizer averages more bytes per token, so this much of a large file per token wanted is enough.
pub(super) const BYTES_PER_TOKEN: usize = 16;

pub(super) struct Encoder {
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    /// The token that starts every sequence, if the model wants one.
    pub start: Option<u32>,
    vocab_size: usize,
}

impl Encoder {
    pub fn new(source: &dyn TensorSource) -> Result<Self> {
        let tokenizer = Tokenizer::from_source(source)?;
        let start = tokenizer.encode_prompt("", None)?.first().copied();
        let template = ChatTemplate::from_source(source)?.map(|template| template.at_time(TEMPLATE_TIME));
        Ok(Self { tokenizer, template, start, vocab_size: source.architecture().vocab_size })
    }

    /// Adds the token with which the template ends a reply to the tokenizer's stop tokens.
    pub fn knowing_the_end_of_a_turn(self) -> Self {
        Self { tokenizer: self.tokenizer.stopping_at_end_of_turn(self.template.as_ref()), ..self }
    }

    fn render(&self, document: &Document) -> Result<String> {
        match (document, &self.template) {
            (Document::Text(text), _) => Ok(text.clone()),
            (Document::Chat { messages, tools }, Some(template)) => template.render(&Conversation {
                messages: messages.clone(),
                tools: tools.clone(),
                add_generation_prompt: false,
                options: Default::default(),
            }),
            (Document::Chat { messages, .. }, None) => Ok(plain_chat(messages)),
        }
    }

    /// The tokens of the chosen documents. A chat that the template refuses is joined plainly, and counted.
    pub fn encode(&self, file: &TextFile, chosen: impl Iterator<Item = usize>) -> Result<(Vec<u32>, usize)> {
        let mut text = String::new();
        let mut refused = 0;
        for document in chosen.map(|index| file.document(index)) {
            text += &match (self.render(&document), &document) {
                (Err(_), Document::Chat { messages, .. }) => {
                    refused += 1;
                    plain_chat(messages)
                }
                (rendered, _) => rendered?,
            };
        }
        let tokens = self.tokenizer.encode(&text, None)?;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocab_size) {
            bail!(
                "`{}` holds token {token}, but the model has only {} tokens",
                file.name,
                self.vocab_size,
                hint = "use the model's own tokenizer.json"
            );
        }
        Ok((tokens, refused))
    }

    /// At least `amount` tokens if the file has them, from the documents that `choose` picks of so many in all.
    pub fn encode_enough<I: Iterator<Item = usize>>(
        &self,
        file: &TextFile,
        amount: usize,
        choose: impl Fn(usize, usize) -> I,
    ) -> Result<(Vec<u32>, usize)> {
        let count = file.count();
        let mut wanted = amount.saturating_mul(BYTES_PER_TOKEN).saturating_mul(count).div_ceil(file.text.len()).max(16);
        loop {
            let (tokens, refused) = self.encode(file, choose(wanted.min(count), count))?;
            if tokens.len() >= amount || wanted >= count {
                return Ok((tokens, refused));
            }
            wanted *= 4;
        }
    }

    /// Drops sequences too short to predict anything, and puts the start token in place of each one's first.
    pub fn finish(&self, mut sequences: Vec<Vec<u32>>) -> Vec<Vec<u32>> {
        sequences.retain(|sequence| sequence.len() > 1);
        for sequence in &mut sequences {
            sequence[0] = self.start.unwrap_or(sequence[0]);
        }
        sequences
    }
}

fn plain_chat(messages: &[Value]) -> String {
    let mut texts = Vec::new();
    for message in messages {
        texts.extend([&message["reasoning_content"], &message["content"]].map(Value::as_str));
        texts.extend(message["content"].as_array().into_iter().flatten().map(|part| part["text"].as_str()));
    }
    texts.into_iter().flatten().flat_map(|text| [text, "\n\n"]).collect()
}
