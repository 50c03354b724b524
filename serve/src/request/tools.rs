//! The tools that a request offers, and which of them the model may or must call.

use serde_json::{Value, json};

use super::{Field, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct Tool {
    /// What the template shows the model: a function in the form of OpenAI's chat completions.
    pub definition: Value,
    /// Whether the arguments must fit the schema.
    pub strict: bool,
    /// Where the request has the schema.
    pub schema_field: String,
    /// Whether the client wants the one argument as bare text.
    pub is_freeform: bool,
    /// The client's namespace for it, and its name there.
    pub namespace: Option<(String, String)>,
}

impl Tool {
    pub(super) fn read(function: &Field, schema_key: &str) -> Result<Self> {
        let schema = function.get(schema_key);
        let mut definition = json!({"name": function.get("name").required_text()?});
        if let Some(description) = function.value["description"].as_str() {
            definition["description"] = description.into();
        }
        if schema.object()?.is_some() {
            definition["parameters"] = schema.value.clone();
        }
        Ok(Self {
            definition: json!({"type": "function", "function": definition}),
            strict: function.get("strict").flag()?.unwrap_or(false),
            schema_field: schema.path().into(),
            ..Self::default()
        })
    }

    pub fn name(&self) -> &str {
        self.definition["function"]["name"].as_str().unwrap_or_default()
    }

    /// Null for a tool that states none.
    pub fn parameters(&self) -> &Value {
        &self.definition["function"]["parameters"]
    }
}

pub(super) enum Choice {
    Auto,
    None,
    Required,
    Named(String),
    Among { names: Vec<String>, required: bool },
}

#[derive(Debug, Default)]
pub(crate) struct Tools {
    /// All that the model sees. A choice among them leaves the prompt, and so its cache, as it is.
    pub offered: Vec<Tool>,
    /// The names that may be called, unless all may.
    pub only: Option<Vec<String>>,
    pub required: bool,
    pub parallel: bool,
}

impl Tools {
    pub(super) fn new(offered: Vec<Tool>, choice: Choice, field: &Field, parallel: bool) -> Result<Self> {
        let (only, required, parallel) = match choice {
            Choice::None => return Ok(Self::default()),
            Choice::Among { names, required: false } if names.is_empty() => return Ok(Self::default()),
            Choice::Auto => (None, false, parallel),
            Choice::Required => (None, true, parallel),
            Choice::Named(name) => (Some(vec![name]), true, false),
            Choice::Among { names, required } => (Some(names), required, parallel),
        };
        if let Some(name) = only.iter().flatten().find(|name| offered.iter().all(|tool| tool.name() != *name)) {
            return Err(
                field.invalid(format!("names `{name}`, which is not in `tools`\nhint: name an offered function"))
            );
        }
        let tools = Self { offered, only, required, parallel };
        if required && !tools.offered.iter().any(|tool| tools.may_call(tool)) {
            return Err(field.invalid("demands a call, but there is no function to call\nhint: add one to `tools`"));
        }
        Ok(tools)
    }

    pub fn may_call(&self, tool: &Tool) -> bool {
        self.only.as_ref().is_none_or(|names| names.iter().any(|name| name == tool.name()))
    }
}
