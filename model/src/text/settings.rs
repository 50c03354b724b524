//! What a model's configs add to its `tokenizer.json`, or change in it.

use qconv_error::{Result, bail, error};
use qconv_format::{Family, Splitting, TensorSource};
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::{named_token, read_json};

/// `tokenizers` comes with this parser compiled. Its other ways in are generic, and would compile it all again here.
pub(super) fn parse(file: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    str::from_utf8(file)?.parse()
}

pub(super) fn prescribe_splitting(tokenizer: &mut tokenizers::Tokenizer, family: Family, config: &Value) -> Result<()> {
    let in_file = serde_json::to_value(tokenizer.get_pre_tokenizer())?;
    let Some(splitting) = Splitting::prescribed(family, config, &in_file) else { return Ok(()) };
    let model = json!({"type": "BPE", "vocab": {}, "merges": []});
    let file = json!({"normalizer": splitting.normalizer, "pre_tokenizer": splitting.pre_tokenizer, "model": model});
    let stages =
        parse(file.to_string().as_bytes()).map_err(|error| error!("cannot split text as Qwen does: {error}"))?;
    tokenizer.with_pre_tokenizer(stages.get_pre_tokenizer().cloned());
    let changed = tokenizer.with_normalizer(stages.get_normalizer().cloned());
    Ok(changed.map(drop).map_err(|error| error!("cannot normalize the tokens of `tokenizer.json`: {error}"))?)
}

/// Adds the tokens that only `tokenizer_config.json` lists, in the order of their ids as transformers does.
pub(super) fn add_configured_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &Value) -> Result<()> {
    let mut missing = Vec::new();
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let (Ok(id), Some(content)) = (id.parse::<u32>(), token["content"].as_str()) else {
            bail!("added token `{id}` in `tokenizer_config.json` is malformed", hint = "download the model again");
        };
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(content) {
            let flag = |name: &str| token[name] == true;
            let added = AddedToken::from(content, flag("special")).normalized(flag("normalized"));
            missing.push((id, added.lstrip(flag("lstrip")).rstrip(flag("rstrip")).single_word(flag("single_word"))));
        }
    }
    missing.sort_by_key(|(id, _)| *id);
    let added = tokenizer.add_tokens(missing.into_iter().map(|(_, token)| token));
    Ok(added.map(drop).map_err(|error| error!("cannot add the tokens of `tokenizer_config.json`: {error}"))?)
}

/// The token that opens a raw prompt: the config decides, and otherwise the tokenizer's post-processor.
pub(super) fn leading_token(tokenizer: &tokenizers::Tokenizer, config: &Value) -> Option<u32> {
    match config["add_bos_token"].as_bool() {
        Some(true) => tokenizer.token_to_id(named_token(config, "bos_token")?),
        Some(false) => None,
        None => {
            let first = |with_added| tokenizer.encode_fast("a", with_added).ok()?.get_ids().first().copied();
            first(true).filter(|&id| Some(id) != first(false))
        }
    }
}

/// No single file is complete: Qwen3.5's config omits the end-of-turn token, and its small models have no
/// generation config.
pub(super) fn stop_tokens(
    source: &dyn TensorSource,
    tokenizer: &tokenizers::Tokenizer,
    config: &Value,
) -> Result<Vec<u32>> {
    let model = read_json(source, "config.json")?;
    let generation = read_json(source, "generation_config.json")?;
    let mut ids: Vec<u32> = [&model, &model["text_config"], &generation]
        .map(|file| &file["eos_token_id"])
        .into_iter()
        .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
        .filter_map(|id| id.as_u64()?.try_into().ok())
        .chain(named_token(config, "eos_token").and_then(|text| tokenizer.token_to_id(text)))
        .collect();
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}
