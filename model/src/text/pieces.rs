//! Cuts a long text into pieces that are tokenized one by one.
//!
//! That bounds memory, lets tokenizing stop at a limit, and keeps the regex engine below the depth at which it silently
//! stops splitting.

use aho_corasick::AhoCorasick;

const PIECE_BYTES: usize = 1 << 17;

/// Cuts where a word ends, which changes no token. Only a piece without any such place is cut elsewhere.
pub(super) fn pieces<'a>(text: &'a str, added_tokens: &'a AhoCorasick) -> impl Iterator<Item = &'a str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let (piece, after) = rest.split_at(first_cut(rest, added_tokens));
        rest = after;
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

fn first_cut(text: &str, added_tokens: &AhoCorasick) -> usize {
    if text.len() <= PIECE_BYTES {
        return text.len();
    }
    let window = &text[..text.floor_char_boundary(PIECE_BYTES)];
    let reach = &text[..text.floor_char_boundary(PIECE_BYTES + added_tokens.max_pattern_len())];
    let mut is_inside_token = vec![false; reach.len()];
    for token in added_tokens.find_overlapping_iter(reach) {
        is_inside_token[token.start() + 1..token.end()].fill(true);
    }
    let places = || window.char_indices().rev().filter(|&(at, _)| at > 0 && !is_inside_token[at]);
    let word_ends = || places().filter(|&(at, _)| window[..at].ends_with(char::is_alphanumeric));
    // A SentencePiece token may hold a word and the punctuation after it.
    let cut = (word_ends().find(|(_, next)| [' ', '\n', '。'].contains(next)))
        .or_else(|| word_ends().find(|(_, next)| next.is_ascii_punctuation()))
        .or_else(|| places().next());
    cut.map_or(window.len(), |(at, _)| at)
}
