//! Which addresses become links.

use pulldown_cmark::{Event, LinkType, Tag, TagEnd};

pub(super) const SCHEMES: [&str; 3] = ["http", "https", "mailto"];

pub(super) fn is_safe(address: &str) -> bool {
    address.split_once(':').is_some_and(|(scheme, _)| SCHEMES.iter().any(|safe| safe.eq_ignore_ascii_case(scheme)))
}

pub(super) fn start(address: &str, title: &str) -> Event<'static> {
    let (dest_url, title) = (address.to_owned().into(), title.to_owned().into());
    Event::Start(Tag::Link { link_type: LinkType::Inline, dest_url, title, id: "".into() })
}

/// Adds `text` to `events`, with its bare web addresses as links.
pub(super) fn push_linked(events: &mut Vec<Event<'static>>, mut text: &str) {
    let plain = |text: &str| Event::Text(text.to_owned().into());
    let is_address = |text: &str| text.starts_with("http://") || text.starts_with("https://");
    while let Some((at, _)) = text.match_indices("http").find(|&(at, _)| is_address(&text[at..])) {
        let address = leading_address(&text[at..]);
        events.extend([plain(&text[..at]), start(address, ""), plain(address), Event::End(TagEnd::Link)]);
        text = &text[at + address.len()..];
    }
    events.push(plain(text));
}

/// Without the punctuation of the sentence around it.
fn leading_address(text: &str) -> &str {
    let is_past =
        |character: char| !(character.is_ascii_graphic() || character.is_alphanumeric()) || "<>\"".contains(character);
    let word = &text[..text.find(is_past).unwrap_or(text.len())];
    let has_own_brackets = word.contains('(');
    word.trim_end_matches(|character| ".,:;!?'*]".contains(character) || (character == ')' && !has_own_brackets))
}
