//! A model's Markdown as HTML that is safe to show: its own HTML is text, and nothing in it loads or runs.

mod highlight;
mod links;
mod literal;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Instant;

use ammonia::UrlRelative;
use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, TextMergeWithOffset, html};
use serde::Serialize;

pub(super) use self::highlight::Highlighter;
use self::highlight::escape;
use self::literal::Masked;

/// A block that nests deeper is shown as it was written. The sanitizer's time grows with the square of the depth.
const MAX_DEPTH: usize = 32;
/// The parser fills up short rows, so a small text can make a huge table.
const MAX_TABLE_CELLS: usize = 1 << 18;
const MAX_LANGUAGE_BYTES: usize = 24;
const TAGS: &str = "a blockquote br code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong sup table tbody td th \
                    thead tr ul";

/// The HTML in two parts, so that the page need not send the start of a growing text again.
#[derive(Debug, Serialize)]
pub(super) struct Rendered {
    /// The blocks that more text would not change.
    settled: String,
    /// How much of the text they took, in UTF-16 units as JavaScript counts.
    settled_length: usize,
    rest: String,
    /// False if asking again would highlight more.
    highlighted: bool,
}

type Spanned<'a> = (Event<'a>, Range<usize>);

pub(super) fn render(text: &str, highlighter: &mut Highlighter, deadline: Instant) -> Rendered {
    let source = Masked::new(text);
    let mut options = Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS | Options::ENABLE_FOOTNOTES;
    options.set(Options::ENABLE_TABLES, most_table_cells(text) <= MAX_TABLE_CELLS);
    let events: Vec<Spanned> =
        TextMergeWithOffset::new(Parser::new_ext(&source.text, options).into_offset_iter()).collect();
    let blocks = top_level_blocks(&events);

    // What a block is, and so where the one before it ends, is certain once two of its lines are whole.
    let certain = text.rmatch_indices('\n').nth(1).map_or(0, |(at, _)| at);
    let open = blocks.iter().rposition(|block| block.start < certain).unwrap_or(0);
    let settled_bytes =
        if open == 0 { 0 } else { text[..blocks[open].start].rfind(['\n', '\r']).map_or(0, |at| at + 1) };

    let mut writer = Writer { source: &source, highlighter, deadline, highlighted: true };
    let [settled, rest] = [&blocks[..open], &blocks[open..]].map(|blocks| writer.html(blocks));
    let settled_length = text[..settled_bytes].encode_utf16().count();
    Rendered { settled, settled_length, rest, highlighted: writer.highlighted }
}

/// An upper bound: no table is wider than its row of dashes, or goes past an empty line.
fn most_table_cells(text: &str) -> usize {
    let (mut width, mut cells) = (0, 0);
    for line in text.lines().flat_map(|line| line.split('\r')) {
        if line.is_empty() {
            width = 0;
        } else if line.contains('-') {
            width = width.max(line.matches('|').count() + 1);
        }
        cells += width;
    }
    cells
}

struct Block<'a> {
    events: &'a [Spanned<'a>],
    start: usize,
    depth: usize,
}

fn top_level_blocks<'a>(events: &'a [Spanned<'a>]) -> Vec<Block<'a>> {
    let mut blocks = Vec::new();
    let (mut first, mut depth, mut deepest) = (0, 0, 0);
    for (at, (event, _)) in events.iter().enumerate() {
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
        if depth == 0 {
            blocks.push(Block { events: &events[first..=at], start: events[first].1.start, depth: deepest });
            (first, deepest) = (at + 1, 0);
        }
    }
    blocks
}

/// Takes the events up to the end of the element that has just started, and gives their text.
fn inner_text<'a>(events: &mut impl Iterator<Item = &'a Spanned<'a>>) -> String {
    let mut text = String::new();
    let mut depth = 0;
    for (event, _) in events {
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) if depth == 0 => break,
            Event::End(_) => depth -= 1,
            Event::Text(part) | Event::Code(part) | Event::Html(part) | Event::InlineHtml(part) => text.push_str(part),
            _ => {}
        }
    }
    text
}

struct Writer<'a> {
    source: &'a Masked,
    highlighter: &'a mut Highlighter,
    deadline: Instant,
    highlighted: bool,
}

impl Writer<'_> {
    fn html(&mut self, blocks: &[Block]) -> String {
        let mut html = String::new();
        for block in blocks {
            if block.depth > MAX_DEPTH {
                html.push_str(&self.plain_block(&self.source.text[block.events[0].1.clone()]));
            } else {
                html::push_html(&mut html, self.safe_events(block).into_iter());
            }
        }
        // The page's policy allows no style attribute. Text cannot match, as its `>` is escaped.
        for side in ["left", "center", "right"] {
            html = html.replace(&format!(r#"style="text-align: {side}">"#), &format!(r#"class="{side}">"#));
        }
        sanitize(&html)
    }

    fn safe_events(&mut self, block: &Block) -> Vec<Event<'static>> {
        let source = self.source;
        let text = |part: &str| Event::Text(source.reveal(part).into());
        let mut safe = Vec::new();
        let mut is_in_link = false;
        let mut events = block.events.iter();
        while let Some((event, span)) = events.next() {
            if let Some(signs) = self.plain_signs(event, span) {
                safe.push(text(signs));
                continue;
            }
            match event {
                Event::Text(part) if !is_in_link => links::push_linked(&mut safe, &source.reveal(part)),
                Event::Text(part) | Event::Html(part) | Event::InlineHtml(part) => safe.push(text(part)),
                Event::Code(code) => safe.push(Event::Code(source.reveal(code).into())),
                Event::SoftBreak => safe.push(Event::HardBreak),
                Event::TaskListMarker(is_done) => safe.push(text(if *is_done { "☑ " } else { "☐ " })),
                Event::FootnoteReference(name) => safe.extend([markup("<sup>"), text(name), markup("</sup>")]),
                Event::Start(Tag::FootnoteDefinition(name)) => {
                    safe.extend([markup(r#"<div class="footnote"><sup>"#), text(name), markup("</sup>")]);
                }
                Event::Start(Tag::HtmlBlock) => safe.push(markup(self.plain_block(&inner_text(&mut events)))),
                Event::Start(Tag::CodeBlock(kind)) => {
                    safe.push(markup(self.code_block(kind, &inner_text(&mut events))))
                }
                Event::Start(Tag::Link { link_type: LinkType::Email, dest_url, .. }) => {
                    is_in_link = true;
                    safe.push(links::start(&format!("mailto:{}", source.reveal(dest_url)), ""));
                }
                Event::Start(Tag::Link { dest_url, title, .. }) if links::is_safe(dest_url) => {
                    is_in_link = true;
                    safe.push(links::start(&source.reveal(dest_url), &source.reveal(title)));
                }
                Event::End(TagEnd::Link) => {
                    is_in_link = false;
                    safe.push(Event::End(TagEnd::Link));
                }
                // Loading an image would tell its host what the model put in the address.
                Event::Start(Tag::Image { dest_url, .. }) if links::is_safe(dest_url) && !is_in_link => {
                    let name = inner_text(&mut events);
                    let name = text(if name.is_empty() { dest_url } else { &name });
                    safe.extend([links::start(&source.reveal(dest_url), ""), name, Event::End(TagEnd::Link)]);
                }
                // Such as `handlers[i](event)`.
                Event::Start(Tag::Link { .. } | Tag::Image { .. }) => {
                    inner_text(&mut events);
                    safe.push(text(&source.text[span.clone()]));
                }
                other => safe.push(other.clone().into_static()),
            }
        }
        safe
    }

    /// The signs to show in place of the start or the end of emphasis that is none.
    fn plain_signs(&self, event: &Event, span: &Range<usize>) -> Option<&str> {
        let text = &self.source.text;
        let width = match event {
            Event::Start(Tag::Emphasis | Tag::Strikethrough) | Event::End(TagEnd::Emphasis | TagEnd::Strikethrough) => {
                1
            }
            Event::Start(Tag::Strong) | Event::End(TagEnd::Strong) => 2,
            _ => return None,
        };
        text.get(span.start..span.start + width).filter(|_| literal::are_plain_signs(text, span.clone(), width))
    }

    fn plain_block(&self, text: &str) -> String {
        let mut html = String::from(r#"<p class="plain">"#);
        escape(&mut html, self.source.reveal(text).trim_end());
        html + "</p>"
    }

    fn code_block(&mut self, kind: &CodeBlockKind, code: &str) -> String {
        let info = if let CodeBlockKind::Fenced(info) = kind { info.trim() } else { "" };
        let is_past_name = |character: char| !character.is_ascii_alphanumeric() && !"+#-".contains(character);
        let language = info.split(is_past_name).next().filter(|name| name.len() <= MAX_LANGUAGE_BYTES).unwrap_or("");
        let mut html = format!(r#"<pre data-language="{language}"><code>"#);
        self.highlighted &= self.highlighter.write(&mut html, language, &self.source.reveal(code), self.deadline);
        html + "</code></pre>"
    }
}

fn markup(html: impl Into<String>) -> Event<'static> {
    Event::Html(html.into().into())
}

/// The second line of defense, should the writer let anything through.
fn sanitize(html: &str) -> String {
    let sides = HashSet::from(["left", "center", "right"]);
    let classes = [
        ("span", highlight::CLASSES.iter().map(|&(_, class)| class).collect()),
        ("p", ["plain"].into()),
        ("div", ["footnote"].into()),
        ("td", sides.clone()),
        ("th", sides),
    ];
    let attributes = [("a", ["href", "title"].into()), ("ol", ["start"].into()), ("pre", ["data-language"].into())];
    ammonia::Builder::empty()
        .tags(TAGS.split_whitespace().collect())
        .generic_attributes(HashSet::new())
        .tag_attributes(HashMap::from(attributes))
        .allowed_classes(HashMap::from(classes))
        .url_schemes(links::SCHEMES.into())
        .url_relative(UrlRelative::Deny)
        .set_tag_attribute_value("a", "target", "_blank")
        .clean(html)
        .to_string()
}
