//! Code as HTML, with a CSS class for each kind of token.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Instant;

use pulldown_cmark::{Event, html};
use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxReference, SyntaxSet};

/// The class of each scope, and of those under it. The first match counts.
pub(super) const CLASSES: [(&str, &str); 18] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("keyword.operator.word", "keyword"),
    ("keyword.operator.logical", "keyword"),
    ("keyword.operator", ""),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("variable.language", "keyword"),
    ("entity.name.tag", "keyword"),
    ("entity.other", "constant"),
    ("entity.name", "name"),
    ("variable.function", "name"),
    ("support.function", "name"),
    ("support", "constant"),
    ("markup.heading", "name"),
    ("markup.inserted", "inserted"),
    ("markup.deleted", "deleted"),
];
/// Names that models write, and the nearest grammar that syntect has.
const ALIASES: [(&[&str], &str); 8] = [
    (&["typescript", "ts", "tsx", "jsx", "mjs"], "js"),
    (&["shell", "console", "dockerfile"], "sh"),
    (&["cuda", "cu"], "cpp"),
    (&["csharp"], "cs"),
    (&["golang"], "go"),
    (&["jsonc", "jsonl", "json5"], "json"),
    (&["vue", "svelte"], "html"),
    (&["php"], "PHP Source"),
];
/// The deadline is checked between lines, so a longer one stays plain.
const MAX_LINE_BYTES: usize = 500;
const KEPT_BLOCKS: usize = 128;
const KEPT_BYTES: usize = 4 << 20;

static SCOPES: LazyLock<Vec<(Scope, &str)>> = LazyLock::new(|| {
    CLASSES.iter().map(|&(scope, class)| (Scope::new(scope).expect("a valid scope"), class)).collect()
});

/// A block that is being written comes again with every few tokens. So the latest blocks are kept, and only their new
/// lines are parsed.
#[derive(Default)]
pub(in crate::http::page) struct Highlighter {
    syntaxes: OnceCell<SyntaxSet>,
    /// The latest is first.
    kept: VecDeque<Block>,
}

/// The whole lines at the start of a code block.
struct Block {
    syntax: Scope,
    code: String,
    html: String,
    state: State,
}

#[derive(Clone)]
struct State {
    parser: ParseState,
    scopes: ScopeStack,
}

impl Highlighter {
    /// Appends `code` to `html`. Gives false if the deadline left some of it plain.
    pub fn write(&mut self, html: &mut String, language: &str, code: &str, deadline: Instant) -> bool {
        let syntaxes = || self.syntaxes.get_or_init(SyntaxSet::load_defaults_newlines);
        let Some(syntax) = (!language.is_empty()).then(|| find_syntax(syntaxes(), language)).flatten() else {
            escape(html, code);
            return true;
        };
        let starts_it = |block: &Block| block.syntax == syntax.scope && code.starts_with(&block.code);
        let longest =
            (0..self.kept.len()).filter(|&at| starts_it(&self.kept[at])).max_by_key(|&at| self.kept[at].code.len());
        let mut block = longest.and_then(|at| self.kept.remove(at)).unwrap_or_else(|| Block::new(syntax));

        let mut lines = code[block.code.len()..].split_inclusive('\n');
        // The parser ends the last line with a newline even if more of it is to come, so its state is not kept.
        let last = lines.next_back().unwrap_or_default();
        for line in lines.take_while(|_| Instant::now() < deadline) {
            block.state.write(&mut block.html, line, syntaxes());
            block.code.push_str(line);
        }
        html.push_str(&block.html);
        let rest = &code[block.code.len()..];
        let is_in_time = rest == last && Instant::now() < deadline;
        if is_in_time {
            block.state.clone().write(html, last, syntaxes());
        } else {
            escape(html, rest);
        }
        self.keep(block);
        is_in_time
    }

    fn keep(&mut self, block: Block) {
        if !block.code.is_empty() {
            self.kept.push_front(block);
        }
        self.kept.truncate(KEPT_BLOCKS);
        while self.kept.iter().map(|block| block.code.len() + block.html.len()).sum::<usize>() > KEPT_BYTES {
            self.kept.pop_back();
        }
    }
}

impl Block {
    fn new(syntax: &SyntaxReference) -> Self {
        let state = State { parser: ParseState::new(syntax), scopes: ScopeStack::new() };
        Self { syntax: syntax.scope, code: String::new(), html: String::new(), state }
    }
}

impl State {
    fn write(&mut self, html: &mut String, line: &str, syntaxes: &SyntaxSet) {
        let changes = (line.len() <= MAX_LINE_BYTES).then(|| self.parser.parse_line(line, syntaxes).ok()).flatten();
        let Some(changes) = changes else { return escape(html, line) };
        let mut tokens: Vec<(&str, String)> = Vec::new();
        for (text, change) in ScopeRegionIterator::new(&changes, line) {
            // A grammar's mistake costs only colors.
            let _ = self.scopes.apply(change);
            match (self.class(), tokens.last_mut()) {
                _ if text.is_empty() => {}
                (class, Some((previous, token))) if class == *previous => token.push_str(text),
                (class, _) => tokens.push((class, text.into())),
            }
        }
        for (class, token) in tokens {
            if class.is_empty() {
                escape(html, &token);
            } else {
                html.extend(["<span class=\"", class, "\">"]);
                escape(html, &token);
                html.push_str("</span>");
            }
        }
    }

    /// Of the innermost scope that has one.
    fn class(&self) -> &'static str {
        let listed = |scope: &Scope| SCOPES.iter().find(|(prefix, _)| prefix.is_prefix_of(*scope));
        self.scopes.as_slice().iter().rev().find_map(listed).map_or("", |&(_, class)| class)
    }
}

fn find_syntax<'a>(syntaxes: &'a SyntaxSet, language: &str) -> Option<&'a SyntaxReference> {
    let alias = ALIASES.iter().find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(language)));
    syntaxes.find_syntax_by_token(alias.map_or(language, |(_, name)| name))
}

pub(super) fn escape(html: &mut String, text: &str) {
    html::push_html(html, [Event::Text(text.into())].into_iter());
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const CODE: &str = "def f(a):\n    \"\"\"One\n    <two>\"\"\"\n    return a + 1  # more\n";

    fn written(highlighter: &mut Highlighter, code: &str, seconds: u64) -> (String, bool) {
        let mut html = String::new();
        let is_in_time = highlighter.write(&mut html, "python", code, Instant::now() + Duration::from_secs(seconds));
        (html, is_in_time)
    }

    #[test]
    fn a_growing_block_ends_as_if_it_had_come_whole_and_lateness_costs_only_colors() {
        let mut highlighter = Highlighter::default();
        assert_eq!(written(&mut highlighter, CODE, 0), (CODE.replace("<two>", "&lt;two&gt;"), false));
        let whole = written(&mut highlighter, CODE, 600);
        assert!(whole.0.contains(r#"<span class="keyword">return</span> a + <span class="constant">1</span>"#));

        highlighter.kept.clear();
        for end in 1..CODE.len() {
            written(&mut highlighter, &format!("{}\n", &CODE[..end]), 600);
        }
        assert_eq!(written(&mut highlighter, CODE, 600), whole);
        // Lines that were parsed before take no time.
        assert!(written(&mut highlighter, CODE, 0).0.starts_with(r#"<span class="keyword">def</span>"#));
    }

    #[test]
    fn every_alias_leads_to_a_grammar() {
        let syntaxes = SyntaxSet::load_defaults_newlines();
        for (names, _) in ALIASES {
            assert!(find_syntax(&syntaxes, names[0]).is_some(), "{names:?}");
        }
    }
}
