//! The methods of Python's `str` that `minijinja_contrib` lacks, or has with fewer arguments or other rules.

use minijinja::value::Tuple;
use minijinja::{Error, State, Value};

use super::arguments::{Argument, bind};
use super::{invalid, is_space, print};
use crate::text::fuel;

/// `None` for any other method.
pub(super) fn call(state: &State, text: &str, name: &str, given: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" => {
            let [characters] = bind(given, ["chars"])?;
            strip(state, text, name, characters.text()?)?.into()
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(given, ["sep", "maxsplit"])?;
            let cuts = most.number()?.and_then(|most| usize::try_from(most).ok()).unwrap_or(text.len());
            split(text, separator.text()?, cuts, name == "rsplit")?.into_iter().map(Value::from).collect()
        }
        "splitlines" => {
            let [keeps_ends] = bind(given, ["keepends"])?;
            lines(text, keeps_ends.flag()).into_iter().map(Value::from).collect()
        }
        "partition" | "rpartition" => {
            let [separator] = bind(given, ["sep"])?;
            let separator = separator.required_text()?;
            let parts = match split(text, Some(separator), 1, name == "rpartition")?[..] {
                [before, after] => [before, separator, after],
                _ if name == "partition" => [text, "", ""],
                _ => ["", "", text],
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = bind(given, ["affix"])?;
            let affix = affix.required_text()?;
            if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) }
                .unwrap_or(text)
                .into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, name, given)?,
        "center" | "ljust" | "rjust" | "zfill" => {
            let [width, fill] = bind(given, ["width", "fillchar"])?;
            pad(state, text, name, width.size(0)?, fill.text()?.unwrap_or(" "))?.into()
        }
        "expandtabs" => {
            let [size] = bind(given, ["tabsize"])?;
            expand_tabs(state, text, size.size(8)?)?.into()
        }
        "title" => title(text).into(),
        "istitle" => (text.contains(is_cased) && title(text) == text).into(),
        "swapcase" => {
            let swap =
                |c: char| if c.is_uppercase() { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() };
            text.chars().map(swap).collect::<String>().into()
        }
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isprintable" => text.chars().all(print::is_printable).into(),
        "isdecimal" => (!text.is_empty() && text.chars().all(|c| c.is_ascii_digit())).into(),
        _ => return Ok(None),
    }))
}

pub(super) fn strip<'a>(state: &State, text: &'a str, name: &str, characters: Option<&str>) -> Result<&'a str, Error> {
    fuel::charge_bytes(state, text.len().saturating_mul(characters.map_or(0, str::len)))?;
    let goes = |c| characters.map_or_else(|| is_space(c), |characters| characters.contains(c));
    Ok(match name {
        "lstrip" => text.trim_start_matches(goes),
        "rstrip" => text.trim_end_matches(goes),
        _ => text.trim_matches(goes),
    })
}

/// Without a separator, any run of white space is one, and the text's ends give no empty parts.
fn split<'a>(text: &'a str, separator: Option<&str>, cuts: usize, from_end: bool) -> Result<Vec<&'a str>, Error> {
    let count = cuts.saturating_add(1);
    let mut parts = match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => {
            let mut words = Vec::new();
            let mut rest = text;
            loop {
                rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let cut = match from_end {
                    _ if words.len() == cuts => None,
                    true => rest.rsplit_once(is_space).map(|(others, word)| (word, others)),
                    false => rest.split_once(is_space),
                };
                let Some((word, others)) = cut else { break };
                words.push(word);
                rest = others;
            }
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            words
        }
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

pub(super) fn lines(text: &str, keeps_ends: bool) -> Vec<&str> {
    let ends_line = |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    let mut rest = text;
    while let Some((at, end)) = rest.match_indices(ends_line).next() {
        let next = at + if rest[at..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(&rest[..if keeps_ends { next } else { at }]);
        rest = &rest[next..];
    }
    lines.extend(Some(rest).filter(|rest| !rest.is_empty()));
    lines
}

fn search(text: &str, name: &str, given: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(given, ["sub", "start", "end"])?;
    let part = slice(text, &start, &end)?;
    if name.ends_with("with") {
        let choices = match wanted.value {
            Some(tuple) if tuple.as_str().is_none() => tuple.try_iter()?.collect(),
            one => Vec::from_iter(one),
        };
        let has =
            |part: &str, affix| if name == "startswith" { part.starts_with(affix) } else { part.ends_with(affix) };
        let mut affixes = choices.iter().filter_map(Value::as_str);
        return Ok(part.is_some_and(|(_, part)| affixes.any(|affix| has(part, affix))).into());
    }
    let wanted = wanted.required_text()?;
    if name == "count" {
        return Ok(part.map_or(0, |(_, part)| part.matches(wanted).count()).into());
    }
    let found = part.and_then(|(skipped, part)| {
        let at = if name.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) }?;
        Some(skipped + part[..at].chars().count())
    });
    match found {
        Some(index) => Ok(index.into()),
        None if name.ends_with("find") => Ok((-1).into()),
        None => Err(invalid(format!("`{name}` does not find its text"))),
    }
}

/// `text[start:end]`, after the number of characters before it. `None` if it would start past its end.
fn slice<'a>(text: &'a str, start: &Argument, end: &Argument) -> Result<Option<(usize, &'a str)>, Error> {
    if start.value.is_none() && end.value.is_none() {
        return Ok(Some((0, text)));
    }
    let length = text.chars().count();
    let place = |index: i64| usize::try_from(index).unwrap_or(length.saturating_sub(index.unsigned_abs() as usize));
    let start = start.number()?.map_or(0, place);
    let end = end.number()?.map_or(length, place).min(length);
    let byte = |index| text.char_indices().nth(index).map_or(text.len(), |(at, _)| at);
    Ok((start <= end).then(|| (start, &text[byte(start)..byte(end)])))
}

pub(super) fn pad(state: &State, text: &str, name: &str, width: usize, fill: &str) -> Result<String, Error> {
    let missing = width.saturating_sub(text.chars().count());
    fuel::charge_bytes(state, missing.saturating_mul(fill.len()))?;
    let before = match name {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "center" => missing / 2 + (missing & width & 1),
        "rjust" => missing,
        _ => 0,
    };
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)].concat())
}

fn expand_tabs(state: &State, text: &str, size: usize) -> Result<String, Error> {
    fuel::charge_bytes(state, text.matches('\t').count().saturating_mul(size))?;
    let mut expanded = String::new();
    let mut column = 0;
    for c in text.chars() {
        let width = if c == '\t' { size - usize::checked_rem(column, size).unwrap_or(0) } else { 1 };
        expanded.extend(std::iter::repeat_n(if c == '\t' { ' ' } else { c }, width));
        column = if matches!(c, '\n' | '\r') { 0 } else { column + width };
    }
    Ok(expanded)
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

/// Unlike the filter of that name, this begins a word after any character that has no case.
fn title(text: &str) -> String {
    let mut titled = String::new();
    for word in text.split_inclusive(|c| !is_cased(c)) {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        titled += &(first.to_uppercase() + &rest.to_lowercase());
    }
    titled
}
