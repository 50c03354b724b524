//! sentence-transformers' files about an embedding model, as the one file that travels with its weights.

use qconv_error::{Context, Result, error};
use qconv_format::embedding::{MODULES_FILE, PIPELINE_FILE, POOLING_FILE, Pipeline};
use serde_json::{Map, Value};

use crate::config::{RESTORE_HINT, parse_object};

/// Before `pooling_mode`, each mode had a switch named `pooling_mode_` and one of these.
const SWITCHES: [(&str, &str); 6] = [
    ("cls_token", "cls"),
    ("max_tokens", "max"),
    ("mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weightedmean_tokens", "weightedmean"),
    ("lasttoken", "lasttoken"),
];

/// The [`PIPELINE_FILE`], given the files that are `saved`. An export of qconv's has it ready.
pub(crate) fn file(saved: impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Option<Vec<u8>>> {
    let Some(list) = saved(MODULES_FILE)? else { return saved(PIPELINE_FILE) };
    let list: Vec<Map<String, Value>> = serde_json::from_slice(&list)
        .map_err(|error| error!("the model's `{MODULES_FILE}` is no list of modules: {error}", hint = RESTORE_HINT))?;
    let config = saved(POOLING_FILE)?.map(|bytes| parse_object(&bytes)).transpose();
    let config = config.with_context(|| format!("cannot use the model's `{POOLING_FILE}`"))?;
    let pooling = config.map(|config| modes(&config.into())).unwrap_or_default();
    Pipeline { modules: list.iter().map(class).collect(), pooling }.to_file().map(Some)
}

/// The library's own classes have moved between its packages. Any other keeps its whole name.
fn class(module: &Map<String, Value>) -> String {
    let name = module.get("type").and_then(Value::as_str).unwrap_or_default();
    let own = name.rsplit_once('.').filter(|_| name.starts_with("sentence_transformers."));
    own.map_or(name, |(_, class)| class).into()
}

fn modes(config: &Value) -> Vec<String> {
    let name = |mode: &Value| mode.as_str().map_or_else(|| mode.to_string(), String::from);
    match &config["pooling_mode"] {
        Value::Null => {
            let is_on = |(switch, _): &(&str, &str)| config[format!("pooling_mode_{switch}")] == true;
            let modes = Vec::from_iter(SWITCHES.into_iter().filter(is_on).map(|(_, mode)| mode.to_owned()));
            if modes.is_empty() { vec!["mean".into()] } else { modes }
        }
        Value::Array(modes) => modes.iter().map(name).collect(),
        mode => vec![name(mode)],
    }
}
