//! The rules for one tool call, from after `<tool_call>` and its line break.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::rules::{Rules, check_size, literal};
use crate::reply::Spelling;
use crate::request::Tool;

/// Keywords that tie arguments to one another, which a list of separate parameters cannot follow.
const JOINT_KEYWORDS: [&str; 13] = [
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "dependentRequired",
    "dependentSchemas",
];
const VALUE_END: &str = "\n</parameter>\n";

/// How the model's template writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallForm {
    Xml,
    Json,
}

impl CallForm {
    /// Unless `exact`, any arguments will do.
    pub(super) fn call(self, rules: &mut Rules, tool: &Tool, exact: bool) -> Result<String> {
        let (head, arguments, tail) = match self {
            Self::Xml => {
                let any = r#"("<parameter=" /[^<>\s]+/ ">\n" VALUE)*"#;
                let arguments = if exact { parameters(rules, tool)? } else { any.into() };
                (format!("<function={}>\n", tool.name()), arguments, "</function>\n</tool_call>")
            }
            Self::Json => {
                let mut schema = match tool.parameters() {
                    _ if !exact => json!({}),
                    Value::Null => json!({"additionalProperties": false}),
                    parameters => parameters.clone(),
                };
                schema["type"] = "object".into();
                let head = format!(r#"{{"name": {}, "arguments": "#, Value::from(tool.name()));
                (head, rules.json(schema, tool.strict)?, "}\n</tool_call>")
            }
        };
        Ok(format!("{} {arguments} {}", literal(&head), literal(tail)))
    }
}

/// The parameters in the schema's order.
fn parameters(rules: &mut Rules, tool: &Tool) -> Result<String> {
    let schema = tool.parameters();
    check_size(schema)?;
    if let Some(keyword) = JOINT_KEYWORDS.iter().find(|&keyword| schema.get(keyword).is_some()) {
        bail!("`{keyword}` is not supported at the top of a tool's schema");
    }
    let required: Vec<&str> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let listed = schema["properties"].as_object().into_iter().flatten().map(|(name, schema)| (name.as_str(), schema));
    let other = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
    let unlisted = required.iter().filter(|&name| schema["properties"].get(name).is_none()).map(|&name| (name, other));
    let mut sequence = Vec::new();
    for (name, property) in listed.chain(unlisted) {
        let words =
            |words: &[&str]| words.iter().map(|word| literal(&format!("{word}{VALUE_END}"))).collect::<Vec<_>>();
        let values = match Spelling::of(schema, name) {
            Spelling::Text => vec!["VALUE".into()],
            Spelling::Words(choices) => words(&choices),
            Spelling::Json => {
                let json = rules.json(standalone(property, schema), tool.strict)?;
                vec![format!("{json} {}", literal(VALUE_END))]
            }
        };
        let optional = if required.contains(&name) { "" } else { "?" };
        sequence.push(format!("({} ({})){optional}", literal(&format!("<parameter={name}>\n")), values.join(" | ")));
    }
    Ok(sequence.join(" "))
}

/// The schema of one property, with all that its references point to.
fn standalone(property: &Value, whole: &Value) -> Value {
    fn redirect(schema: &mut Value) -> bool {
        if let Some(Value::String(target)) = schema.get_mut("$ref")
            && (target == "#" || target.starts_with("#/"))
        {
            target.replace_range(..1, "#/$defs/tool");
        }
        let has_reference = schema["$ref"].is_string();
        match schema {
            Value::Object(fields) => fields.values_mut().map(redirect).fold(has_reference, |any, one| any | one),
            Value::Array(items) => items.iter_mut().map(redirect).fold(false, |any, one| any | one),
            _ => false,
        }
    }
    let mut property = property.clone();
    if !redirect(&mut property) {
        return property;
    }
    let mut whole = whole.clone();
    redirect(&mut whole);
    whole.as_object_mut().map(|fields| fields.remove("$id"));
    json!({"allOf": [property], "$defs": {"tool": whole}})
}
