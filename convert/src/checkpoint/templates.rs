//! Chat templates that transformers keeps in files of their own, moved to where every reader of a model looks.

use qconv_error::{Context, Result, error};
use serde_json::{Map, Value, json};

use crate::config::parse_object;

pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const KEY: &str = "chat_template";
const OF_PROCESSOR: &str = "chat_template.json";
const FOR_TOOLS: &str = "additional_chat_templates/tool_use.jinja";

/// They are read from a checkpoint, but are not among the files of what is made from it.
pub const OTHER_TEMPLATE_FILES: [&str; 2] = [OF_PROCESSOR, FOR_TOOLS];

/// The file `name`, given those that are `saved`. The other templates become part of the tokenizer's config.
pub(super) fn file(name: &str, saved: impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Option<Vec<u8>>> {
    match name {
        // It would win over the config, which then holds it too.
        TEMPLATE if saved(FOR_TOOLS)?.is_some() => Ok(None),
        CONFIG => config_with_templates(&saved)?.map_or_else(|| saved(name), |config| Ok(Some(config))),
        _ => saved(name),
    }
}

/// `None` if the other files add nothing.
fn config_with_templates(saved: &impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Option<Vec<u8>>> {
    let text = |name: &str| -> Result<Option<Value>> {
        let text = saved(name)?.map(String::from_utf8).transpose();
        Ok(text.map_err(|_| error!("the model's `{name}` is not UTF-8", hint = "save it as UTF-8"))?.map(Value::from))
    };
    let object = |name: &str| -> Result<Map<String, Value>> {
        let object = saved(name)?.map(|bytes| parse_object(&bytes)).transpose();
        Ok(object.with_context(|| format!("cannot use the model's `{name}`"))?.unwrap_or_default())
    };
    let for_tools = text(FOR_TOOLS)?;
    if for_tools.is_none() && (saved(OF_PROCESSOR)?.is_none() || saved(TEMPLATE)?.is_some()) {
        return Ok(None);
    }
    let mut config = object(CONFIG)?;
    let default = match text(TEMPLATE)?.or(config.get(KEY).filter(|own| !own.is_null()).cloned()) {
        Some(_) if for_tools.is_none() => return Ok(None),
        Some(own) => own,
        None => object(OF_PROCESSOR)?.remove(KEY).unwrap_or_default(),
    };
    let templates = match for_tools {
        Some(text) => json!([{"name": "default", "template": default}, {"name": "tool_use", "template": text}]),
        None => default,
    };
    config.insert(KEY.into(), templates);
    Ok(Some(serde_json::to_vec_pretty(&config)?))
}
