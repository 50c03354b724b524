//! Quoting for Markdown, YAML and SVG.

/// Replaces line ends, and whatever else steers a reader's software instead of being shown.
fn one_line(text: &str) -> String {
    let is_invisible = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(is_invisible, "\u{fffd}")
}

/// More backticks than the text has in a row.
fn fence(text: &str, least: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(least, usize::max))
}

/// A code span, in which Markdown and HTML mean nothing.
pub(super) fn code(text: &str) -> String {
    let fence = fence(text, 1);
    let pad = if text.is_empty() || text.contains('`') { " " } else { "" };
    format!("{fence}{pad}{}{pad}{fence}", one_line(text))
}

/// One shell command.
pub(super) fn block(line: &str) -> String {
    let fence = fence(line, 3);
    format!("{fence}sh\n{}\n{fence}\n", one_line(line))
}

/// A YAML string, bare where it cannot be taken for anything else.
pub(super) fn quoted(text: &str) -> String {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && !["y", "n", "yes", "no", "on", "off", "true", "false", "null"].contains(&&*text.to_ascii_lowercase());
    if is_word { text.to_owned() } else { serde_json::Value::from(one_line(text)).to_string() }
}

/// The text of an XML element.
pub(super) fn xml(text: &str) -> String {
    let allowed = one_line(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    allowed.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
