//! Regular expressions and grammars, for the answer and for a custom tool's input.

use super::*;

const SUMS: &str = r#"
# A comment, with ::= in it.
root ::= sum ws
sum ::= term (ws [-+] ws term)*
term ::= [0-9]{1,3} |
    "(" sum ")" | "\x41\u00e9\"" | "'" [^'\n\]]* "'"
ws ::= | " "
"#;

fn grammar(request: Value) -> Grammar {
    compile(XML, request).unwrap().unwrap()
}

#[test]
fn every_servers_field_is_enforced() {
    let regex = json!(r"^yes/\d|no$");
    let choice = json!(["yes/1", "no"]);
    let gbnf = json!(r#"root ::= "yes/" [0-9] | "no""#);
    let lark = json!("start: \"yes/\" DIGIT | \"no\"\nDIGIT: /[0-9]/");
    for request in [
        json!({"regex_pattern": regex, "grammar_string": "", "json_schema": null, "banned_strings": []}),
        json!({"regex": regex}),
        json!({"guided_regex": regex}),
        json!({"guided_choice": choice}),
        json!({"grammar": gbnf, "grammar_lazy": false, "min_tokens": 0}),
        json!({"grammar_string": gbnf}),
        json!({"ebnf": gbnf}),
        json!({"grammar": lark}),
        json!({"guided_grammar": lark, "response_format": {"type": "text"}}),
        json!({"structured_outputs": {"regex": regex}}),
        json!({"structured_outputs": {"choice": choice}}),
        json!({"structured_outputs": {"grammar": gbnf}}),
    ] {
        let grammar = grammar(request.clone());
        let texts = ["yes/1", "no", "yes/", "yes/٣", "no!", " no", ""];
        assert_eq!(
            texts.map(|text| accepts(&grammar, text)),
            [true, true, false, false, false, false, false],
            "{request}"
        );
    }
    for request in [json!({"guided_json": r#"{"const": {}}"#}), json!({"structured_outputs": {"json_object": true}})] {
        let grammar = grammar(request);
        assert!(accepts(&grammar, "{}") && !accepts(&grammar, "[]"));
    }
}

#[test]
fn a_recursive_gbnf_grammar_is_enforced() {
    let grammar = grammar(json!({"grammar": SUMS}));
    for text in ["1", "12 ", "(1+(22 - 333))-4", "Aé\" + 'a b' ", "((''))"] {
        assert!(accepts(&grammar, text), "{text}");
    }
    for text in ["", "1234", "(1", "1  + 2", "']'", "1+"] {
        assert!(!accepts(&grammar, text), "{text}");
    }
}

/// The same random expression in GBNF and as a regular expression.
fn expression(random: &mut fastrand::Rng, depth: usize) -> [String; 2] {
    let leaves = [[r#""a""#, "a"], [r#""ab""#, "ab"], [r#""""#, ""], ["[a-]", "[a-]"], ["[^a]", "[^a]"], [".", "."]];
    if depth == 0 {
        return random.choice(leaves).unwrap().map(|leaf| leaf.to_owned());
    }
    let [left, right] = [(); 2].map(|()| expression(random, depth - 1));
    let operator = random.choice(["*", "+", "?", "{2}", "{1,}", "{0,2}", "", ""]).unwrap();
    let [gbnf, regex] = random.choice([[" ", ""], [" | ", "|"]]).unwrap();
    [format!("({}{gbnf}{}){operator}", left[0], right[0]), format!("(?:{}{regex}{}){operator}", left[1], right[1])]
}

#[test]
fn gbnf_without_recursion_means_what_its_regular_expression_does() {
    let mut random = fastrand::Rng::with_seed(1);
    let compiler = Compiler::new(TOKENIZER.clone(), XML);
    for _ in 0..40 {
        let [gbnf, regex] = expression(&mut random, 2);
        let language = Language::Grammar(format!("root ::= it it\nit ::= {gbnf}"));
        let format = Format { language, field: String::new() };
        let grammar = compiler.compile(Some(&format), &Tools::default()).unwrap().unwrap();
        let regex = regex::Regex::new(&format!("^(?:{regex}){{2}}$")).unwrap();
        for _ in 0..20 {
            let text: String = (0..random.usize(..6)).map(|_| random.choice(['a', 'b', '-']).unwrap()).collect();
            assert_eq!(accepts(&grammar, &text), regex.is_match(&text), "{gbnf} on {text:?}");
        }
    }
}

#[test]
fn a_faulty_grammar_is_refused_with_its_cause() {
    let deep = format!("root ::= {}", "(".repeat(100_000));
    for (field, text, cause) in [
        ("regex", "(?=a)b", "look-around"),
        ("regex", "(a", "unclosed group"),
        ("grammar", "root ::= other", "no rule `other`"),
        ("grammar", "main ::= \"a\"", "no rule `root`"),
        ("grammar", "root ::= \"a\"\nb ::= \"\\q\"", "line 2"),
        ("grammar", "root ::= [a", "its end"),
        ("grammar", "root ::= \"a\"{2,1}", "range"),
        ("grammar", &deep, "levels deep"),
        ("grammar", &format!("root ::= .{}", "?".repeat(100_000)), "levels deep"),
        ("grammar_string", "start ::= #\"[0-9]+\";", "not GBNF"),
        ("grammar", "start: missing", "missing"),
        ("grammar", &"#".repeat(300 << 10), "256 KiB"),
    ] {
        let error = compile(XML, json!({field: text})).err().unwrap_or_else(|| panic!("{text}"));
        assert!(error.field.as_deref() == Some(field) && error.message.contains(cause), "{error}");
    }
}

#[test]
fn damaged_gbnf_never_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let outcomes: Vec<bool> = (0..2000)
        .map(|_| {
            let mut text: Vec<char> = SUMS.chars().collect();
            text.truncate(text.len() - random.usize(..30));
            let at = random.usize(..text.len());
            text[at] = random.choice("é\\\"[]-{}()#xu\n".chars().collect::<Vec<_>>()).unwrap();
            gbnf::to_lark(&String::from_iter(text)).is_ok()
        })
        .collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

fn custom(syntax: &str, definition: &str) -> Value {
    let format = json!({"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}});
    json!({"tools": [{"type": "custom", "custom": {"name": "f", "format": format}}]})
}

#[test]
fn a_custom_tools_input_follows_its_grammar() {
    let lines = "start: \"BEGIN\" LF line+ \"END\" LF?\nline: \"+\" /(.*)/ LF\n%import common.LF";
    for (syntax, definition, right, wrong) in [
        ("regex", r"\d+", "42", "x"),
        ("regex", r"\d+\s*", "42", "4 2"),
        ("lark", lines, "BEGIN\n+a <b>\n+\nEND", "BEGIN\na\nEND"),
        ("lark", lines, "BEGIN\n+a\nEND\n", "BEGIN\n+a"),
    ] {
        let grammar = grammar(custom(syntax, definition));
        assert!(accepts(&grammar, &xml("f", &[("input", right)])), "{right}");
        assert!(!accepts(&grammar, &xml("f", &[("input", wrong)])), "{wrong}");
    }
    let error = compile(CallForm::Json, custom("regex", "a")).err().unwrap();
    assert_eq!(error.field.as_deref(), Some("tools[0].custom.format.grammar.definition"));
}

#[test]
fn a_grammar_that_takes_any_text_still_lets_its_call_end() {
    let mut request = custom("lark", r"start: /js [\s\S]+/");
    request["tool_choice"] = json!({"type": "custom", "custom": {"name": "f"}});
    let grammar = grammar(request);
    let call = xml("f", &[("input", "js 1")]);
    assert!(accepts(&grammar, &call) && !accepts(&grammar, &format!("{call} more")));
}
