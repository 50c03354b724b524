use std::time::Duration;

use super::*;

fn rendered(text: &str) -> Rendered {
    render(text, &mut Highlighter::default(), Instant::now() + Duration::from_secs(600))
}

fn html(text: &str) -> String {
    let Rendered { settled, rest, .. } = rendered(text);
    (settled + &rest).replace(r#" target="_blank" rel="noopener noreferrer""#, "").trim_end().into()
}

#[test]
fn arithmetic_formulas_and_names_keep_their_signs() {
    for text in [
        "2**3 + 4**2",
        "x**2 + y**2",
        "a*b*c and α*β*γ",
        "(a+b)*(c+d)*(e+f)",
        "2***3***4",
        "**it is 2**3**",
        "__init__.py",
        "about ~5~ or 20~30",
        "handlers[i](event)",
        r"$a^*_{i} \{b\}^*_{j}$",
        r"\(x^*\) and \[ \{y^*\} \\ z \]",
        r"$$ *a* \, _b_ $$",
        "\u{2} $a$",
    ] {
        assert_eq!(html(text), format!("<p>{text}</p>"));
    }
}

#[test]
fn emphasis_is_still_emphasis() {
    for (text, expected) in [
        ("*a* **b** _c_ __d e__ ~~f~~", "<em>a</em> <strong>b</strong> <em>c</em> <strong>d e</strong> <del>f</del>"),
        ("**H**yper (**8**)", "<strong>H</strong>yper (<strong>8</strong>)"),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
        ("**$5** or **$10**", "<strong>$5</strong> or <strong>$10</strong>"),
        ("**$x_1$** `$a` *b* `c*$`", "<strong>$x_1$</strong> <code>$a</code> <em>b</em> <code>c*$</code>"),
        (r"`$a*b$` \*c\*", "<code>$a*b$</code> *c*"),
    ] {
        assert_eq!(html(text), format!("<p>{expected}</p>"));
    }
}

#[test]
fn the_sign_of_a_currency_opens_no_formula() {
    assert_eq!(html("**Price ($)** and **Tax ($)**"), "<p><strong>Price ($)</strong> and <strong>Tax ($)</strong></p>");
    assert_eq!(html("5$. **Really** only 5$."), "<p>5$. <strong>Really</strong> only 5$.</p>");
    let table = html("| Price ($) | Tax ($) |\n|---|---|\n| $$ | $|x|$ |\n| $$$ | $$ |");
    let cells = ["<th>Tax ($)</th>", "<td>$$</td>", "<td>$|x|$</td>", "<td>$$$</td>"];
    assert!(cells.iter().all(|cell| table.contains(cell)), "{table}");
}

#[test]
fn html_is_text_and_only_web_addresses_are_links() {
    for (text, expected) in [
        ("a <b onclick=x>b</b>", "<p>a &lt;b onclick=x&gt;b&lt;/b&gt;</p>"),
        ("<script>\n1\n</script>", "<p class=\"plain\">&lt;script&gt;\n1\n&lt;/script&gt;</p>"),
        ("[a](javascript:1) [b](/v1) ![c](data:,1)", "<p>[a](javascript:1) [b](/v1) ![c](data:,1)</p>"),
        ("![a](https://a.example/b)", r#"<p><a href="https://a.example/b">a</a></p>"#),
        ("(see http://a.example/b_c).", r#"<p>(see <a href="http://a.example/b_c">http://a.example/b_c</a>).</p>"#),
        ("<a@b.example>", r#"<p><a href="mailto:a@b.example">a@b.example</a></p>"#),
        ("```\"><i>\n<i>$a*b$\n", "<pre data-language=\"\"><code>&lt;i&gt;$a*b$\n</code></pre>"),
    ] {
        assert_eq!(html(text), expected);
    }
    let sanitized = sanitize(r#"<img src=x><p onclick=x><a href="javascript:1">a"#);
    assert_eq!(sanitized, r#"<p><a target="_blank" rel="noopener noreferrer">a</a></p>"#);
}

#[test]
fn texts_that_would_explode_are_shown_as_written() {
    assert!(html(&">".repeat(10_000)).starts_with(r#"<p class="plain">&gt;&gt;"#));
    let table = |size| format!("{}\n{}\n{}", "|a".repeat(size), "|-".repeat(size), "b\n".repeat(size));
    assert!(html(&table(10)).contains("<table>"));
    assert!(!html(&table(600)).contains("<table>"));
}

#[test]
fn a_text_that_is_rendered_as_it_grows_ends_as_if_it_had_come_whole() {
    let pieces = [
        "\n",
        "\n",
        "\n\n",
        "\n\n",
        "word ",
        "👋",
        "# ",
        "#",
        "- ",
        "1. ",
        "2",
        "  ",
        "    ",
        "> ",
        "```\n",
        "**",
        "`",
        "| a | b |\n",
        "|-|-|",
        "---",
        "===",
        "<div>",
        "$x*y$",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut splits = 0;
    for _ in 0..150 {
        let (mut whole, mut open, mut shown) = (String::new(), Vec::new(), String::new());
        for piece in (0..24).map(|_| pieces[random.usize(..pieces.len())]) {
            whole.push_str(piece);
            open.extend(piece.encode_utf16());
            let part = rendered(&String::from_utf16(&open).unwrap());
            open.drain(..part.settled_length);
            shown.push_str(&part.settled);
            splits += usize::from(part.settled_length > 0);
        }
        shown.push_str(&html(&String::from_utf16(&open).unwrap()));
        assert_eq!(shown.trim_end(), html(&whole), "{whole:?}");
    }
    assert!(splits > 100, "{splits}");
}
