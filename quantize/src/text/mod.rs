//! Calibration and evaluation text, as token sequences.

mod corpus;
mod draft;
mod encoder;
mod files;
mod mix;
mod parquet;
mod prompts;
mod records;
mod replies;
mod scored;
mod source;

use qconv_error::Result;
use qconv_format::TensorSource;
use qconv_model::Tokenizer;
use sha2::{Digest, Sha256};

pub(crate) use corpus::Corpus;
pub use corpus::available_tokens;
pub use draft::{Draft, KeptText};
pub use files::{Amount as TextAmount, read_text};
pub(crate) use mix::longest_sequence;
pub use prompts::Prompt;
pub(crate) use replies::LONGEST_CHAT;
pub(crate) use scored::ScoredText;
pub use source::{Generated, TextSource};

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

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use qconv_convert::Checkpoint;

    use super::*;

    pub(super) fn tiny() -> Checkpoint {
        Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tiny-dense")).unwrap()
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
