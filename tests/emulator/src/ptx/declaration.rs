//! Literals and variable declarations.

use super::Type;

/// The bits of an integer or floating-point literal.
pub fn literal(text: &str) -> Option<u64> {
    let text = text.trim().trim_end_matches('U');
    if let Some(magnitude) = text.strip_prefix('-') {
        return literal(magnitude).filter(|_| !magnitude.starts_with("0f")).map(u64::wrapping_neg);
    }
    match text.get(..2) {
        Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&text[2..], 16).ok(),
        _ => text.parse().ok(),
    }
}

/// Such as `.const .align 4 .b8 table[8] = {1, 2}`.
pub struct Variable<'a> {
    pub name: &'a str,
    pub alignment: usize,
    /// Zero for the dynamic shared array.
    pub bytes: usize,
    element_bytes: usize,
    initializer: Option<&'a str>,
}

impl<'a> Variable<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (declaration, initializer) = text.split_once('=').map_or((text, None), |(left, right)| (left, Some(right)));
        let words: Vec<&str> = declaration.split_whitespace().collect();
        let typed_at = words.iter().position(|word| Type::parse(word.trim_start_matches('.')).is_some())?;
        let element_bytes = Type::parse(words[typed_at].trim_start_matches('.'))?.bytes();
        // An alignment after the type describes what a pointer points to.
        let alignment = words[..typed_at].windows(2).find(|pair| pair[0] == ".align").and_then(|pair| literal(pair[1]));
        let (name, count) = match words.last()?.split_once('[') {
            None => (*words.last()?, 1),
            Some((name, "]")) => (name, 0),
            Some((name, count)) => (name, literal(count.strip_suffix(']')?)? as usize),
        };
        let alignment = alignment.map_or(element_bytes, |alignment| alignment as usize);
        Some(Self { name, alignment, bytes: element_bytes * count, element_bytes, initializer })
    }

    pub fn initial_bytes(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.bytes);
        for value in self.initializer.iter().flat_map(|list| list.split(',')) {
            bytes.extend(&literal(value.trim().trim_matches(['{', '}']))?.to_le_bytes()[..self.element_bytes]);
        }
        bytes.resize(self.bytes, 0);
        Some(bytes)
    }
}
