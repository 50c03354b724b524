//! The YAML header of someone else's model card.

use crate::RepoId;

/// A key's value, or the first of its list.
pub(super) fn header_value(card: &str, key: &str) -> Option<String> {
    let mut lines = card.trim_start_matches('\u{feff}').trim_start().lines().map(str::trim_end);
    lines.next().filter(|line| *line == "---")?;
    let header = lines.take_while(|line| *line != "---");
    let mut rest = header.skip_while(|line| line.split_once(':').is_none_or(|(name, _)| name != key));
    let mut value = rest.next()?.split_once(':')?.1.split(" #").next()?.trim();
    if matches!(value, "" | ">" | ">-") {
        value = rest.next()?.trim().trim_start_matches("- ");
    }
    Some(value.trim_matches(['[', ']', '"', '\'']).to_owned())
}

/// The repository that a card names as its model's base.
pub fn base_model_of(card: &str) -> Option<RepoId> {
    header_value(card, "base_model")?.parse().ok()
}
