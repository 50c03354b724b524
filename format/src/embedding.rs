//! Models that turn a text into one vector, such as Qwen3-Embedding.

use qconv_error::{Result, bail, ensure, error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::TensorSource;

/// The one of the [`MODEL_FILES`](crate::MODEL_FILES) that holds a [`Pipeline`]. Only an embedding model has it.
pub const PIPELINE_FILE: &str = "qconv-embedding.json";

/// Where sentence-transformers keeps the same. An artifact has no folders, so these two are not among its files.
pub const MODULES_FILE: &str = "modules.json";
pub const POOLING_FILE: &str = "1_Pooling/config.json";

const LAST_TOKEN: &str = "lasttoken";
const HINT: &str = "use a model that takes its vector from the last token, such as Qwen/Qwen3-Embedding-0.6B";

/// How the outputs for a text's tokens become its vector, which is then scaled to length 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The last token's hidden state, after the final norm.
    LastToken,
}

/// What a model says it does with a text, in sentence-transformers' words, whether or not qconv can do it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pipeline {
    /// The classes that a text passes through.
    pub modules: Vec<String>,
    /// The modes of pooling, whose results are joined.
    pub pooling: Vec<String>,
}

impl Pipeline {
    pub fn last_token() -> Self {
        Self {
            modules: ["Transformer", "Pooling", "Normalize"].map(String::from).into(),
            pooling: vec![LAST_TOKEN.into()],
        }
    }

    pub fn to_file(&self) -> Result<Vec<u8>> {
        Ok(format!("{:#}\n", serde_json::to_value(self)?).into_bytes())
    }
}

/// `None` for a model that is no embedding model. One whose vectors qconv cannot compute is an error.
pub fn pooling(source: &dyn TensorSource) -> Result<Option<Pooling>> {
    let Some(Pipeline { modules, pooling }) = read(source, PIPELINE_FILE)? else { return Ok(None) };
    let expected = Pipeline::last_token().modules;
    if let Some((_, other)) = modules.iter().enumerate().find(|&(index, name)| expected.get(index) != Some(name)) {
        bail!("the embedding model has the module `{}`, which qconv does not run", other.escape_debug(), hint = HINT);
    }
    ensure!(
        !pooling.is_empty(),
        "the embedding model does not say how it pools",
        hint = format!("copy `{POOLING_FILE}` from the model's repository into the checkpoint's folder")
    );
    ensure!(
        pooling == [LAST_TOKEN],
        "the embedding model pools by `{}`, and qconv only by `{LAST_TOKEN}`",
        pooling.join("` and `").escape_debug(),
        hint = HINT
    );
    let config: Value = read(source, "config.json")?.unwrap_or_default();
    ensure!(
        config["is_causal"] != false && config["use_bidirectional_attention"] != true,
        "the embedding model attends in both directions, and qconv's attention is causal",
        hint = HINT
    );
    // Such code has changed the attention of well-known models, and nothing else in their files shows it.
    ensure!(
        config["auto_map"]["AutoModel"].is_null(),
        "the embedding model comes with code of its own (`auto_map`), which qconv does not run",
        hint = HINT
    );
    Ok(Some(Pooling::LastToken))
}

/// The token that the tokenizer's post-processor puts after a text: `<|endoftext|>` in Qwen3-Embedding.
///
/// `Tokenizer::encode_prompt` does not add it. It goes after every text, even one that ends in that token already.
pub fn appended_token(source: &dyn TensorSource) -> Result<Option<u32>> {
    #[derive(Deserialize)]
    struct Tokenizer {
        #[serde(default)]
        post_processor: Value,
    }
    let Some(Tokenizer { post_processor }) = read(source, "tokenizer.json")? else { return Ok(None) };
    let ids = appended_ids(&post_processor);
    let Some(first) = ids.first() else { return Ok(None) };
    let id = first.as_u64().filter(|&id| ids.len() == 1 && id < source.architecture().vocab_size as u64);
    ensure!(
        id.is_some(),
        "the model's `tokenizer.json` appends {} to a text, which is not one of its tokens",
        serde_json::to_string(&ids)?,
        hint = "use the tokenizer that the model was trained with"
    );
    Ok(id.map(|id| id as u32))
}

fn appended_ids(processor: &Value) -> Vec<&Value> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let after_text = items(&processor["single"]).skip_while(|piece| piece["Sequence"].is_null());
    let names = after_text.filter_map(|piece| piece["SpecialToken"]["id"].as_str());
    let own = names.flat_map(|name| items(&processor["special_tokens"][name]["ids"]));
    own.chain(items(&processor["processors"]).flat_map(appended_ids)).collect()
}

fn read<T: DeserializeOwned>(source: &dyn TensorSource, name: &str) -> Result<Option<T>> {
    let parsed = source.file(name)?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
    Ok(parsed.map_err(|error| error!("cannot use the model's `{name}`: {error}", hint = "download the model again"))?)
}
