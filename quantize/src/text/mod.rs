//! Calibration and evaluation text, as token sequences.

mod encoder;
mod files;
mod mix;
mod records;
mod replies;
mod scored;
mod source;

use std::path::PathBuf;

use qconv_error::{Result, ensure};
use qconv_format::TensorSource;
use qconv_model::Tokenizer;
use sha2::{Digest, Sha256};

use encoder::Encoder;
use files::TextFile;
pub use files::read_text;
pub(crate) use mix::longest_sequence;
pub(crate) use replies::LONGEST_CHAT;
pub(crate) use scored::ScoredText;
pub use source::TextSource;

use crate::tensors::spread;

const BUILT_IN: [(&str, &str); 5] = [
    ("prose.jsonl", include_str!("../../text/calibration/prose.jsonl")),
    ("code.jsonl", include_str!("../../text/calibration/code.jsonl")),
    ("chats.jsonl", include_str!("../../text/calibration/chats.jsonl")),
    ("languages.jsonl", include_str!("../../text/calibration/languages.jsonl")),
    ("maths.jsonl", include_str!("../../text/calibration/maths.jsonl")),
];
const HELD_OUT: &str = include_str!("../../text/evaluation.jsonl");

/// Unless a length is asked for, only what is left at the end of a text is shorter.
pub(crate) const SHORTEST_SEQUENCE: usize = 64;

/// The `calibration_sha256` in the recipe of an artifact that was calibrated on the built-in text.
pub fn built_in_calibration_sha256() -> String {
    hex::encode(BUILT_IN.iter().fold(Sha256::new(), |hash, (_, text)| hash.chain_update(text)).finalize())
}

/// Whether two models give ordinary text the same tokens.
pub(crate) fn same_tokens(one: &dyn TensorSource, other: &dyn TensorSource) -> Result<bool> {
    if one.file("tokenizer.json")? == other.file("tokenizer.json")? {
        return Ok(true);
    }
    Ok(Tokenizer::from_source(one)?.encode(HELD_OUT, None)? == Tokenizer::from_source(other)?.encode(HELD_OUT, None)?)
}

/// The calibration texts, tokenized.
pub(crate) struct Corpus {
    encoder: Encoder,
    texts: Vec<Vec<u32>>,
    context: usize,
    /// Of all the texts in a row.
    pub sha256: String,
    /// The bytes of each text.
    pub lengths: Vec<usize>,
    pub warnings: Vec<String>,
}

impl Corpus {
    /// Tokenizes enough of each file, or of the built-in text, to take `amount` tokens from.
    pub fn load(source: &dyn TensorSource, paths: &[PathBuf], amount: usize) -> Result<Self> {
        let files: Vec<TextFile> = if paths.is_empty() {
            BUILT_IN.iter().map(|&(name, text)| TextFile::parse(name.into(), text.into())).collect::<Result<_>>()?
        } else {
            paths.iter().map(|path| TextFile::read(path)).collect::<Result<_>>()?
        };
        let encoder = Encoder::new(source)?;
        let mut texts = Vec::new();
        let mut warnings = Vec::new();
        let mut hash = Sha256::new();
        for file in &files {
            let (tokens, refused) = encoder.encode_enough(file, amount, spread)?;
            if refused > 0 && !paths.is_empty() {
                let name = &file.name;
                warnings
                    .push(format!("the chat template refuses {refused} chats of `{name}`; they count as plain text"));
            }
            hash.update(&file.text);
            texts.push(tokens);
        }
        let context = source.architecture().context_length.max(2);
        let lengths = files.iter().map(|file| file.text.len()).collect();
        // One token predicts nothing.
        texts.retain(|tokens| tokens.len() > 1);
        ensure!(
            !texts.is_empty(),
            "the calibration text is a single token",
            hint = "give more text, or leave out --calibration"
        );
        Ok(Self { encoder, texts, context, sha256: hex::encode(hash.finalize()), lengths, warnings })
    }

    /// Up to `amount` tokens in sequences of `length`, or else in short sequences and a few long ones.
    pub fn sequences(&self, amount: usize, length: Option<usize>) -> Vec<Vec<u32>> {
        let mut texts = self.texts.clone();
        let long = if length.is_some() { Vec::new() } else { mix::take_long(&mut texts, amount, self.context) };
        // A small amount is cut finer, so that it still takes from every text.
        let short = (amount / texts.len()).clamp(SHORTEST_SEQUENCE, mix::SHORT);
        let rest = amount - long.iter().map(Vec::len).sum::<usize>();
        self.encoder.finish([mix::pieces(&texts, rest, length.unwrap_or(short).min(self.context)), long].concat())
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

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use qconv_convert::Checkpoint;

    use super::*;

    pub(super) fn tiny() -> Checkpoint {
        Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tiny-dense")).unwrap()
    }

    #[test]
    fn a_long_sequence_is_unbroken_and_ends_with_the_context() {
        let texts = vec![(0..50).collect(), (100..200).collect()];
        let corpus = Corpus { texts, context: 120, ..Corpus::load(&tiny(), &[], 2).unwrap() };
        assert_eq!(corpus.long_sequence(80), Vec::from_iter(100..180));
        assert_eq!(corpus.long_sequence(999), Vec::from_iter((100..200).chain(0..20)));
    }

    #[test]
    fn the_held_out_text_shares_no_passage_with_the_calibration_text() {
        let passages = |text: &'static str| -> HashSet<Vec<&str>> {
            text.split_whitespace().collect::<Vec<_>>().windows(16).map(<[&str]>::to_vec).collect()
        };
        let held_out = passages(HELD_OUT);
        for (name, text) in BUILT_IN {
            assert_eq!(passages(text).intersection(&held_out).next(), None, "{name}");
        }
    }
}
