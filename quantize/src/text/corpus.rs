//! The calibration texts, tokenized.

use std::ops::Range;

use qconv_error::{Result, ensure};
use qconv_format::TensorSource;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::encoder::Encoder;
use super::files::{Amount, TextFile};
use super::prompts::TEMPLATES;
use super::source::check_distinct;
use super::{BUILT_IN, Generated, SHORTEST_SEQUENCE, TextSource, mix};
use crate::tensors::spread;

pub(crate) struct Corpus {
    encoder: Encoder,
    texts: Vec<Vec<u32>>,
    /// The texts of each source. Only the built-in one has several.
    shares: Vec<Range<usize>>,
    context: usize,
    /// Of all the texts in a row. A generated one counts by its templates, so that this is known before it is written.
    pub sha256: String,
    /// What the recipe records of the texts.
    pub recorded: Vec<(&'static str, Value)>,
    /// Whether other tokens stand in for a generated text that is yet to be written.
    pub is_unwritten: bool,
    pub warnings: Vec<String>,
}

impl Corpus {
    /// Tokenizes enough of each source to take `amount` tokens from. No source means the built-in text.
    pub fn load(model: &dyn TensorSource, sources: &[TextSource], amount: usize) -> Result<Self> {
        check_distinct(sources)?;
        let sources = if sources.is_empty() { &[TextSource::BuiltIn] } else { sources };
        let encoder = Encoder::new(model)?;
        let mut texts = Vec::new();
        let mut shares = Vec::new();
        let mut warnings = Vec::new();
        let mut hash = Sha256::new();
        let mut lengths = Vec::new();
        for source in sources {
            let first = texts.len();
            let mut bytes = Vec::new();
            if let TextSource::Generated(Generated { amount, tokens }) = source {
                hash.update(TEMPLATES);
                texts.push(tokens.as_deref().map_or_else(|| vec![0; *amount], Vec::from));
            }
            for file in files(source, amount)? {
                let (tokens, refused) = encoder.encode_enough(&file, amount, spread)?;
                if refused > 0 && *source != TextSource::BuiltIn {
                    let name = &file.name;
                    warnings.push(format!(
                        "the chat template refuses {refused} chats of `{name}`; they count as plain text"
                    ));
                }
                hash.update(&file.text);
                bytes.push(file.text.len());
                texts.push(tokens);
            }
            lengths.push(bytes);
            // One token predicts nothing.
            texts.retain(|tokens| tokens.len() > 1);
            shares.push(first..texts.len());
        }
        ensure!(
            !texts.is_empty(),
            "the calibration text is a single token",
            hint = "give more text, or leave out --calibration"
        );
        let sha256 = hex::encode(hash.finalize());
        let recorded = [vec![("calibration_sha256", json!(sha256))], record(sources, &lengths)].concat();
        let is_unwritten =
            sources.iter().any(|source| matches!(source, TextSource::Generated(it) if it.tokens.is_none()));
        let context = model.architecture().context_length.max(2);
        Ok(Self { encoder, texts, shares, context, sha256, recorded, is_unwritten, warnings })
    }

    /// Up to `amount` tokens in sequences of `length`, or else in short sequences and a few long ones.
    pub fn sequences(&self, amount: usize, length: Option<usize>) -> Vec<Vec<u32>> {
        let mut texts = self.texts.clone();
        // Each text of the built-in share is short, so in a mix the other sources would supply every long sequence.
        let turns = if self.shares.iter().any(|share| share.len() > 1) { &self.shares[..] } else { &[] };
        let long = if length.is_some() { Vec::new() } else { mix::take_long(&mut texts, turns, amount, self.context) };
        // A small amount is cut finer, so that it still takes from every text.
        let rounds = self.shares.iter().map(Range::len).max().unwrap_or(1);
        let pieces = rounds * self.shares.iter().filter(|share| !share.is_empty()).count();
        let short = (amount / pieces).clamp(SHORTEST_SEQUENCE, mix::SHORT);
        let rest = amount - long.iter().map(Vec::len).sum::<usize>();
        let short = mix::shared_pieces(&texts, &self.shares, rest, length.unwrap_or(short).min(self.context));
        self.encoder.finish([short, long].concat())
    }

    /// One sequence of `length` tokens, or as many as the context and the texts allow. It is the start of the longest
    /// text, and goes on with the next longest only where that ends.
    pub fn long_sequence(&self, length: usize) -> Vec<u32> {
        let mut texts = Vec::from_iter(&self.texts);
        texts.sort_by_key(|text| std::cmp::Reverse(text.len()));
        let tokens = texts.into_iter().flatten().copied().take(length.clamp(2, self.context)).collect();
        self.encoder.finish(vec![tokens]).concat()
    }
}

fn files(source: &TextSource, tokens: usize) -> Result<Vec<TextFile>> {
    match source {
        TextSource::BuiltIn => BUILT_IN.iter().map(|&(name, text)| TextFile::parse(name.into(), text.into())).collect(),
        TextSource::Generated(_) => Ok(Vec::new()),
        _ => Ok(vec![source.read(Amount::to_calibrate(tokens))?]),
    }
}

/// The hash and the lengths alone tell the built-in text, or some files. Any other mix also names its sources.
fn record(sources: &[TextSource], lengths: &[Vec<usize>]) -> Vec<(&'static str, Value)> {
    let is_file = |source: &TextSource| matches!(source, TextSource::File(_));
    if sources == [TextSource::BuiltIn] || sources.iter().all(is_file) {
        return vec![("calibration_bytes", json!(lengths.concat()))];
    }
    let names = sources.iter().map(|source| if is_file(source) { "file".into() } else { source.name() });
    let generated = sources.iter().find_map(|source| match source {
        TextSource::Generated(text) => Some(json!({"text": "model-written", "tokens": text.amount})),
        _ => None,
    });
    vec![
        ("calibration_bytes", lengths.iter().map(|bytes| bytes.iter().sum::<usize>()).collect()),
        ("calibration_sources", names.collect()),
        ("calibration_generated", generated.into()),
    ]
}

/// How many of `amount` tokens each source but a generated one could supply.
pub fn available_tokens(model: &dyn TensorSource, sources: &[TextSource], amount: usize) -> Result<Vec<usize>> {
    check_distinct(sources)?;
    let encoder = Encoder::new(model)?;
    let available = |source: &TextSource| {
        let count = |file: &TextFile| Ok(encoder.encode_enough(file, amount, spread)?.0.len());
        Ok(files(source, amount)?.iter().map(count).sum::<Result<usize>>()?.min(amount))
    };
    sources.iter().filter(|source| !matches!(source, TextSource::Generated(_))).map(available).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::built_in_calibration_sha256;
    use crate::text::tests::tiny;

    #[test]
    fn a_long_sequence_is_unbroken_and_ends_with_the_context() {
        let texts = vec![(0..50).collect(), (100..200).collect()];
        let corpus = Corpus { texts, context: 120, ..Corpus::load(&tiny(), &[], 2).unwrap() };
        assert_eq!(corpus.long_sequence(80), Vec::from_iter(100..180));
        assert_eq!(corpus.long_sequence(999), Vec::from_iter((100..200).chain(0..20)));
    }

    #[test]
    fn the_built_in_text_is_one_share_of_a_mix_and_the_same_as_ever_alone() {
        const OTHER: u32 = 2047;
        let other = TextSource::Generated(Generated { amount: 50_000, tokens: Some(vec![OTHER; 50_000].into()) });
        let corpus = Corpus::load(&tiny(), &[TextSource::BuiltIn, other], 32_768).unwrap();
        for amount in [1280, 32_768] {
            let tokens = corpus.sequences(amount, None).concat();
            assert_eq!((tokens.len(), tokens.iter().filter(|&&token| token == OTHER).count()), (amount, amount / 2));
        }
        let alone = Corpus::load(&tiny(), &[TextSource::BuiltIn], 2).unwrap();
        let bytes = json!(BUILT_IN.map(|(_, text)| text.len()));
        assert_eq!(
            alone.recorded,
            [("calibration_sha256", json!(built_in_calibration_sha256())), ("calibration_bytes", bytes)]
        );
    }
}
