//! A grammar in llguidance's Lark syntax, with the JSON schemas that it refers to.

use anyhow::{Result, ensure};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Map, Value, json};

const MAX_SCHEMA_KIB: usize = 256;
/// The time to compile an object grows with the square of this.
pub(super) const MAX_PROPERTIES: usize = 1000;
/// Each parameter with a `$ref` takes a copy of its tool's schema.
const MAX_TOTAL_MIB: usize = 8;
/// Room for a pretty-printer, but not for a model that writes spaces for ever.
const WHITE_SPACE: &str = r"[ ]|\n{1,2}[ \t]{0,32}";

pub(super) struct Rules {
    text: String,
    schemas: Vec<Value>,
    bytes: usize,
}

impl Default for Rules {
    fn default() -> Self {
        // An argument's text may hold anything but what the reply's parser takes for its end.
        let text = r#"TEXT: /(?s:.*)/
BARE: TEXT & ~/(?s:.*)<\/(parameter>|function>\s*<\/tool_call>)(?s:.*)/
VALUE: BARE "\n</parameter>\n"
"#;
        Self { text: text.into(), schemas: Vec::new(), bytes: 0 }
    }
}

impl Rules {
    pub fn define(&mut self, name: &str, expansion: &str) {
        self.text += &format!("{name}: {expansion}\n");
    }

    /// A symbol for the JSON that fits `schema`. Unless `strict`, keywords that cannot be enforced are passed over.
    pub fn json(&mut self, mut schema: Value, strict: bool) -> Result<String> {
        self.bytes += check_size(&schema)?;
        ensure!(self.bytes <= MAX_TOTAL_MIB << 20, "the schemas together expand to more than {MAX_TOTAL_MIB} MiB");
        if !schema.is_object() {
            schema = json!({"allOf": [schema]});
        }
        schema["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE, "lenient": !strict, "coerce_one_of": !strict});
        self.schemas.push(schema);
        Ok(format!("@json{}", self.schemas.len() - 1))
    }

    pub fn into_grammar(self) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(self.text);
        grammar.grammars.extend(self.schemas.into_iter().enumerate().map(|(index, schema)| GrammarWithLexer {
            name: Some(format!("json{index}")),
            ..GrammarWithLexer::from_json_schema(schema)
        }));
        grammar
    }
}

pub(super) fn check_size(schema: &Value) -> Result<usize> {
    let bytes = schema.to_string().len();
    ensure!(bytes <= MAX_SCHEMA_KIB << 10, "it is larger than {MAX_SCHEMA_KIB} KiB");
    ensure!(most_properties(schema) <= MAX_PROPERTIES, "an object in it has more than {MAX_PROPERTIES} properties");
    Ok(bytes)
}

fn most_properties(schema: &Value) -> usize {
    let own =
        schema["properties"].as_object().map_or(0, Map::len).max(schema["required"].as_array().map_or(0, Vec::len));
    let inner = schema.as_object().into_iter().flat_map(Map::values).chain(schema.as_array().into_iter().flatten());
    inner.map(most_properties).fold(own, usize::max)
}

/// Lark's strings are JSON's, except for DEL.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
