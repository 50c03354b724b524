//! A model's tokenizer, chat template and sampling defaults, as the files in which a checkpoint has them.

use std::collections::HashSet;

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::embedding::{PIPELINE_FILE, Pipeline};
use qconv_format::{QWEN2_WORDS, QWEN35_WORDS, Splitting};
use serde_json::{Map, Value, json};

use super::architecture::is_for_embeddings;
use super::keys::Keys;
use crate::export::{LLAMA3_WORDS, SAMPLING_FIELDS, TokenType, WELL_KNOWN_STOPS};

const HINT: &str = "run the model's checkpoint instead, or quantize that with `qconv quantize`";
const TEMPLATE: &str = "tokenizer.chat_template";
const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";

/// One of the files, if the metadata has what it would hold.
pub(super) fn file(keys: &Keys, name: &str) -> Result<Option<Vec<u8>>> {
    let json = match name {
        "tokenizer.json" => Vocabulary::read(keys)?.tokenizer()?,
        "tokenizer_config.json" => Vocabulary::read(keys)?.config()?,
        "generation_config.json" => Vocabulary::read(keys)?.generation_config()?,
        // It would win over the config, which then holds both templates.
        "chat_template.jinja" if keys.text(TOOL_TEMPLATE)?.is_none() => return Ok(keys.text(TEMPLATE)?.map(Vec::from)),
        PIPELINE_FILE if is_for_embeddings(keys)? => return Pipeline::last_token().to_file().map(Some),
        _ => return Ok(None),
    };
    Ok(Some(serde_json::to_vec(&json)?))
}

/// Refuses a tokenizer that would split text otherwise than in training.
pub(super) fn check(keys: &Keys) -> Result<()> {
    Vocabulary::read(keys).map(drop)
}

/// A way of splitting text into words, which GGUF knows only by name.
#[derive(Clone, Copy, PartialEq)]
enum Words {
    Qwen35,
    Qwen2,
    /// A word that is a token is taken whole.
    Llama3,
    Smaug,
    SmolLm,
    Gpt2,
}

struct Vocabulary<'a> {
    keys: &'a Keys,
    words: Words,
    tokens: &'a [String],
    types: Vec<f64>,
}

impl<'a> Vocabulary<'a> {
    fn read(keys: &'a Keys) -> Result<Self> {
        let model = keys.text("tokenizer.ggml.model")?.unwrap_or("none");
        ensure!(model == "gpt2", "its tokenizer is `{}`, not byte-level BPE", model.escape_debug(), hint = HINT);
        let words = match keys.text("tokenizer.ggml.pre")?.unwrap_or("default") {
            "qwen35" => Words::Qwen35,
            "qwen2" | "deepseek-r1-qwen" => Words::Qwen2,
            "llama-bpe" | "llama3" | "llama-v3" => Words::Llama3,
            "smaug-bpe" => Words::Smaug,
            "smollm" => Words::SmolLm,
            "gpt-2" => Words::Gpt2,
            other => bail!("its pre-tokenizer `{}` is not one that qconv knows", other.escape_debug(), hint = HINT),
        };
        for flag in ["add_space_prefix", "normalizer.lowercase", "normalizer.strip_accents"] {
            keys.only(&format!("tokenizer.ggml.{flag}"), &[0.0])?;
        }
        let tokens = keys.texts("tokenizer.ggml.tokens")?.context("it has no `tokenizer.ggml.tokens`")?;
        let types = keys.numbers("tokenizer.ggml.token_type")?.context("it has no `tokenizer.ggml.token_type`")?;
        ensure!(types.len() == tokens.len(), "it has {} tokens and the types of {}", tokens.len(), types.len());
        Ok(Self { keys, words, tokens, types })
    }

    fn is(&self, id: usize, kind: TokenType) -> bool {
        self.types[id] == f64::from(kind as i32)
    }

    /// The ids that have a token.
    fn ids(&self) -> impl Iterator<Item = usize> {
        (0..self.tokens.len()).filter(|&id| !self.is(id, TokenType::Unused) && !self.tokens[id].is_empty())
    }

    /// The id that a key gives a role, such as `eos`, if that has a token.
    fn named(&self, role: &str) -> Result<Option<usize>> {
        Ok(self.keys.count(&format!("tokenizer.ggml.{role}_token_id"))?.filter(|&id| id < self.tokens.len()))
    }

    fn tokenizer(&self) -> Result<Value> {
        let mut known = HashSet::new();
        if let Some(id) = self.ids().find(|&id| !known.insert(self.tokens[id].as_str())) {
            bail!("it has the token {:?} twice", self.tokens[id], hint = HINT);
        }
        let merges = self.keys.texts("tokenizer.ggml.merges")?.context("it has no `tokenizer.ggml.merges`")?;
        let is_sound = |merge: &&String| {
            let halves = merge.split_once(' ').filter(|(_, right)| !right.contains(' '));
            halves
                .is_some_and(|(left, right)| [left, right, &[left, right].concat()].iter().all(|it| known.contains(it)))
        };
        if let Some(merge) = merges.iter().find(|merge| !is_sound(merge)) {
            bail!("its merge {merge:?} does not join two of its tokens into a third", hint = HINT);
        }
        let added = self.ids().filter(|&id| !self.is(id, TokenType::Normal)).map(|id| {
            let special = !self.is(id, TokenType::UserDefined);
            json!({
                "id": id, "content": self.tokens[id], "special": special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
        let Splitting { normalizer: composed, pre_tokenizer } = match self.words {
            Words::Qwen35 => Splitting::by_pattern(QWEN35_WORDS, false),
            Words::Qwen2 => Splitting::by_pattern(QWEN2_WORDS, false),
            Words::Llama3 | Words::Smaug | Words::SmolLm | Words::Gpt2 => Splitting::by_pattern(LLAMA3_WORDS, false),
        };
        let digits = json!({"type": "Digits", "individual_digits": true});
        let is_qwen = matches!(self.words, Words::Qwen35 | Words::Qwen2);
        // The added tokens are in the vocabulary too, which keeps their ids whatever gaps lie before them.
        let vocab: Map<_, _> = self.ids().map(|id| (self.tokens[id].clone(), id.into())).collect();
        let mut tokenizer = json!({
            "version": "1.0",
            "added_tokens": Value::from_iter(added),
            "normalizer": self.keys.flag("tokenizer.ggml.normalizer.nfc")?.unwrap_or(is_qwen).then_some(composed),
            "pre_tokenizer": match self.words {
                Words::SmolLm => json!({"type": "Sequence", "pretokenizers": [digits, bytes]}),
                Words::Gpt2 => bytes.clone(),
                _ => pre_tokenizer,
            },
            "decoder": bytes,
            "model": {"type": "BPE", "ignore_merges": self.words == Words::Llama3, "merges": merges},
        });
        tokenizer["model"]["vocab"] = vocab.into();
        if let Some(eos) = self.named("eos")?
            && self.keys.flag("tokenizer.ggml.add_eos_token")? == Some(true)
        {
            tokenizer["post_processor"] = self.appending(eos);
        }
        Ok(tokenizer)
    }

    /// The post-processor that puts one token after a text.
    fn appending(&self, id: usize) -> Value {
        let name = &self.tokens[id];
        let [first, second] = ["A", "B"].map(|text| json!({"Sequence": {"id": text, "type_id": 0}}));
        let token = json!({"SpecialToken": {"id": name, "type_id": 0}});
        json!({
            "type": "TemplateProcessing", "single": [first, token], "pair": [first, second, token],
            "special_tokens": {name: {"id": name, "ids": [id], "tokens": [name]}},
        })
    }

    fn config(&self) -> Result<Value> {
        let class = match self.words {
            Words::Qwen35 => "Qwen3_5Tokenizer",
            Words::Qwen2 => "Qwen2Tokenizer",
            _ => "PreTrainedTokenizerFast",
        };
        let adds_bos = self.keys.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(self.words == Words::Llama3);
        let mut config = json!({"tokenizer_class": class, "add_bos_token": adds_bos});
        for (field, role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            config[format!("{field}_token")] = self.named(role)?.map(|id| self.tokens[id].as_str()).into();
        }
        if let Some(for_tools) = self.keys.text(TOOL_TEMPLATE)? {
            let default = self.keys.text(TEMPLATE)?;
            config["chat_template"] =
                json!([{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]);
        }
        Ok(config)
    }

    fn generation_config(&self) -> Result<Value> {
        let is_stop = |&id: &usize| self.is(id, TokenType::Control) && WELL_KNOWN_STOPS.contains(&&*self.tokens[id]);
        let named = [self.named("eos")?, self.named("eot")?, self.named("eom")?];
        let mut stops = Vec::from_iter(named.into_iter().flatten().chain(self.ids().filter(is_stop)));
        stops.sort_unstable();
        stops.dedup();
        let mut config = json!({"eos_token_id": stops});
        for (key, field) in SAMPLING_FIELDS {
            if let Some(value) = self.keys.number(&format!("general.sampling.{key}"))? {
                config[field] = value.into();
            }
        }
        // llama.cpp takes any number below 1 for no limit.
        if let Some(top_k) = self.keys.number("general.sampling.top_k")? {
            config["top_k"] = (top_k as u32).into();
        }
        Ok(config)
    }
}
