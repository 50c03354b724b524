//! How Qwen's tokenizers split text into words.

use serde_json::{Value, json};

use crate::Family;

pub const QWEN35_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Two stages of a tokenizer, as `tokenizer.json` spells them.
pub struct Splitting {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
}

impl Splitting {
    /// What transformers puts in place of the stages in the `tokenizer.json` of a Qwen tokenizer, given its config and
    /// the file's own pre-tokenizer.
    ///
    /// The file cannot be trusted: Qwen3.5's config names Qwen2's class, so some tools save it with Qwen2's pattern.
    pub fn prescribed(family: Family, config: &Value, in_file: &Value) -> Option<Self> {
        let class = config["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast"));
        let words = match (family, class) {
            // Another kind of vocabulary was put into the model, and Qwen's stages would make nonsense of it.
            _ if !in_file.to_string().contains(r#""ByteLevel""#) => return None,
            (Family::Qwen35, _) => QWEN35_WORDS,
            (Family::Qwen2, _) | (Family::Qwen3, None) | (_, Some("Qwen2Tokenizer")) => QWEN2_WORDS,
            (_, Some("Qwen3_5Tokenizer")) => QWEN35_WORDS,
            _ => return None,
        };
        Some(Self::by_pattern(words, config["add_prefix_space"] == true))
    }

    /// Unicode's NFC, and then words as a regular expression finds them.
    pub fn by_pattern(words: &str, adds_space: bool) -> Self {
        let steps = json!([
            {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false},
            {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": false, "use_regex": false},
        ]);
        Self { normalizer: json!({"type": "NFC"}), pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}) }
    }
}
