//! The small files of a merged model: the adapter's where it has them, and otherwise the base's.

use qconv_error::{Context, Result};
use qconv_format::Architecture;
use serde_json::{Map, Value};

use crate::checkpoint::small_files::{CONFIG, SmallFiles};
use crate::checkpoint::templates::{CONFIG as TOKENIZER_CONFIG, KEY as TEMPLATE_KEY, TEMPLATE};
use crate::config::{parse_config, parse_object};

type Source<'a> = &'a dyn Fn(&str) -> Result<Option<Vec<u8>>>;

/// A trainer may leave a config that describes its own quantized copy of the base.
pub(super) fn is_taken(name: &str) -> bool {
    name != CONFIG
}

pub(super) fn file(name: &str, merged: &Architecture, own: &SmallFiles, base: Source) -> Result<Option<Vec<u8>>> {
    let own: Source = &|name| own.read(name);
    let has = |file: &str, key: &str| anyhow::Ok(object(own, file)?.get(key).is_some_and(|value| !value.is_null()));
    match name {
        CONFIG => base(name)?.map(|config| corrected(config, merged)).transpose(),
        // The base's file would win over what the adapter keeps in another.
        TEMPLATE if has(TOKENIZER_CONFIG, TEMPLATE_KEY)? => own(name),
        "preprocessor_config.json" if has("processor_config.json", "image_processor")? => own(name),
        TOKENIZER_CONFIG if own(name)?.is_some() && own(TEMPLATE)?.is_none() && !has(name, TEMPLATE_KEY)? => {
            let Some(template) = object(base, name)?.remove(TEMPLATE_KEY) else { return own(name) };
            let mut config = object(own, name)?;
            config.insert(TEMPLATE_KEY.into(), template);
            Ok(Some(serde_json::to_vec_pretty(&config)?))
        }
        // The base's terms hold for the merged weights too.
        "LICENSE" | "NOTICE" => Ok(base(name)?.or(own(name)?)),
        _ => own(name)?.map_or_else(|| base(name), |file| Ok(Some(file))),
    }
}

/// Empty if there is no such file.
fn object(source: Source, name: &str) -> Result<Map<String, Value>> {
    let object = source(name)?.map(|bytes| parse_object(&bytes)).transpose();
    Ok(object.with_context(|| format!("cannot use the model's `{name}`"))?.unwrap_or_default())
}

fn corrected(config: Vec<u8>, merged: &Architecture) -> Result<Vec<u8>> {
    let declared = parse_config(&config)?;
    if (declared.vocab_size, declared.tied_embeddings) == (merged.vocab_size, merged.tied_embeddings) {
        return Ok(config);
    }
    let mut config = Value::Object(parse_object(&config)?);
    config["tie_word_embeddings"] = merged.tied_embeddings.into();
    let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    text["tie_word_embeddings"] = merged.tied_embeddings.into();
    text["vocab_size"] = merged.vocab_size.into();
    Ok(format!("{config:#}\n").into_bytes())
}
