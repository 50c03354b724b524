//! Where we depart from CommonMark, because it would swallow the signs of arithmetic, TeX or a name in code.

use std::ops::Range;

/// The signs that Markdown reads within a line. While hidden, each is the control character of its place, from 1.
const SIGNS: [u8; 8] = *b"\\*_~<[&|";
/// How far the end of a formula is looked for.
const MAX_FORMULA_BYTES: usize = 1000;
const FORMULAS: [(&[u8], &[u8]); 4] = [(b"$$", b"$$"), (b"\\[", b"\\]"), (b"\\(", b"\\)"), (b"$", b"$")];
/// From Thai on, many scripts put no spaces between words, so emphasis does begin right after a letter.
const FIRST_UNSPACED_LETTER: char = '\u{E00}';

/// A text in whose formulas the parser sees no Markdown. Every offset is as in the original.
pub(super) struct Masked {
    pub text: String,
    has_hidden_signs: bool,
}

impl Masked {
    pub fn new(text: &str) -> Self {
        if text.chars().any(|character| hidden_sign(character).is_some()) {
            return Self { text: text.into(), has_hidden_signs: false };
        }
        let mut bytes = text.as_bytes().to_vec();
        let mut at = 0;
        let mut is_in_row = false;
        while at < bytes.len() {
            let before = at.checked_sub(1).map_or(b'\n', |before| bytes[before]);
            if before == b'\n' {
                is_in_row = bytes[at..].iter().find(|&&byte| byte != b' ') == Some(&b'|');
            }
            let Some(length) = formula_length(&bytes[at..], before, is_in_row) else {
                at += if bytes[at] == b'\\' { 2 } else { 1 };
                continue;
            };
            hide(&mut bytes[at..at + length]);
            at += length;
        }
        Self { text: String::from_utf8(bytes).expect("only ASCII was replaced"), has_hidden_signs: true }
    }

    /// A part of the text, with its signs back.
    pub fn reveal(&self, part: &str) -> String {
        part.chars().map(|shown| hidden_sign(shown).filter(|_| self.has_hidden_signs).unwrap_or(shown)).collect()
    }
}

fn hide(formula: &mut [u8]) {
    for byte in formula {
        if let Some(place) = SIGNS.iter().position(|sign| sign == byte) {
            *byte = place as u8 + 1;
        }
    }
}

fn hidden_sign(character: char) -> Option<char> {
    SIGNS.get((character as usize).checked_sub(1)?).map(|&sign| sign.into())
}

/// Of the formula that `text` starts with. None reaches into code, past a blank line, or out of a cell of a table's row.
fn formula_length(text: &[u8], before: u8, is_in_row: bool) -> Option<usize> {
    let (opening, closing) = FORMULAS.into_iter().find(|(opening, _)| text.starts_with(opening))?;
    let is_inline = opening == b"$";
    // A currency's sign, as in `5$` and `Price ($)`.
    if is_inline && (before.is_ascii_alphanumeric() || text.get(1).is_none_or(|next| b")],.*".contains(next))) {
        return None;
    }
    let limit: &[u8] = if is_inline || is_in_row { b"\n" } else { b"\n\n" };
    let ends_search = |rest: &[u8]| {
        rest.starts_with(closing) || rest[0] == b'`' || rest.starts_with(limit) || is_in_row && rest.starts_with(b" | ")
    };
    let end = (opening.len()..text.len().min(MAX_FORMULA_BYTES)).find(|&at| ends_search(&text[at..]))?;
    // Pandoc's rule, which leaves out prices and shell variables.
    let is_tight = !text[1].is_ascii_whitespace()
        && !text[end - 1].is_ascii_whitespace()
        && !text.get(end + 1).is_some_and(u8::is_ascii_alphanumeric);
    (text[end..].starts_with(closing) && (!is_inline || is_tight)).then_some(end + closing.len())
}

/// Whether the signs around `text[span]`, which are `width` long and which CommonMark takes for emphasis or
/// strikethrough, are meant as they stand.
pub(super) fn are_plain_signs(text: &str, span: Range<usize>, width: usize) -> bool {
    let (before, after) = (&text[..span.start], &text[span.end..]);
    let Some(inner) = text.get(span.start + width..span.end - width) else { return false };
    match text.as_bytes()[span.start] {
        // 2**3 + 4**2, a*b*c, (a+b)*c*d, and **it is 2**3**
        b'*' => {
            let is_digit = |character: char| character.is_ascii_digit();
            before.trim_end_matches('*').ends_with(ends_operand)
                || (inner.ends_with(is_digit) && after.starts_with(is_digit))
        }
        // __init__
        b'_' => width == 2 && inner.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
        // 5~10 or 20~30
        _ => !text[span].starts_with("~~"),
    }
}

fn ends_operand(character: char) -> bool {
    (character.is_alphanumeric() && character < FIRST_UNSPACED_LETTER) || matches!(character, ')' | ']')
}
