//! The JSON that an answer must be.

use serde_json::{Value, json};

use super::{Field, Result};

/// How other servers are asked for output that follows something other than a JSON schema.
const OTHER_GRAMMARS: [&str; 5] = ["grammar", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"];

#[derive(Debug)]
pub(crate) struct Format {
    pub schema: Value,
    /// Whether a keyword that cannot be enforced is an error.
    pub strict: bool,
    /// Where the request has the schema.
    pub field: String,
}

impl Format {
    /// `response_format`, or llama.cpp's and vLLM's fields for a bare schema.
    pub fn of_completion(request: &Field) -> Result<Option<Self>> {
        let mut others = OTHER_GRAMMARS.into_iter().map(|name| request.get(name));
        if let Some(field) = others.find(|field| !field.is_absent() && field.value != "") {
            return Err(field.unsupported("a grammar", "give a JSON schema in `response_format`"));
        }
        let bare = request.either("json_schema", "guided_json");
        if bare.is_absent() || bare.value == "" {
            return Self::read(&request.get("response_format"));
        }
        Self::of_schema(&bare, false).map(Some)
    }

    /// An object with a `type`. Only chat completions put the schema one level down.
    pub(super) fn read(format: &Field) -> Result<Option<Self>> {
        if format.object()?.is_none() {
            return Ok(None);
        }
        let settings = format.inner("json_schema");
        let (schema, strict) = (settings.get("schema"), settings.get("strict").flag()?.unwrap_or(false));
        match format.get("type").required_text()? {
            "text" => Ok(None),
            "json_object" if schema.is_absent() => {
                Ok(Some(Self { schema: json!({"type": "object"}), strict, field: format.path().into() }))
            }
            "json_object" | "json_schema" => Self::of_schema(&schema, strict).map(Some),
            _ => Err(format.get("type").invalid("must be text, json_object or json_schema")),
        }
    }

    fn of_schema(field: &Field, strict: bool) -> Result<Self> {
        let schema = field.object()?.ok_or_else(|| field.invalid("is required"))?;
        Ok(Self { schema: schema.clone().into(), strict, field: field.path().into() })
    }
}
