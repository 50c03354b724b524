//! Describes a byte-level BPE tokenizer to llama.cpp, which knows ways of splitting text only by name.

use std::collections::HashMap;

use qconv_error::{Result, bail, ensure};
use qconv_format::{QWEN2_WORDS, QWEN35_WORDS, Splitting, TensorSource, embedding};
use serde_json::Value as Json;

use super::{json_file, prefixed, unsupported};
use crate::gguf::{Metadata, Value};

pub const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// llama.cpp stops at these without being told.
pub const WELL_KNOWN_STOPS: [&str; 5] = ["<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"];

#[derive(Clone, Copy)]
pub enum TokenType {
    Normal = 1,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
}

pub fn keys(source: &dyn TensorSource, end_of_turn: Option<u32>) -> Result<Metadata> {
    let mut tokenizer = json_file(source, "tokenizer.json")?;
    let config = json_file(source, "tokenizer_config.json")?;
    ensure!(!tokenizer.is_null(), "the model has no `tokenizer.json`", hint = "add it to the checkpoint's folder");
    if let Some(splitting) = Splitting::prescribed(source.architecture().family, &config, &tokenizer["pre_tokenizer"]) {
        tokenizer["normalizer"] = splitting.normalizer;
        tokenizer["pre_tokenizer"] = splitting.pre_tokenizer;
    }
    let pre = splitting_name(&tokenizer)?;
    let vocabulary = Vocabulary::read(&tokenizer, &config, source.architecture().vocab_size)?;
    let mut keys = vec![("ggml.model", "gpt2".into()), ("ggml.pre", pre.into())];
    keys.extend(vocabulary.keys());
    keys.push(("ggml.merges", Value::Strings(merges(&tokenizer["model"]["merges"])?)));
    keys.extend(special_tokens(source, &tokenizer, &config, &vocabulary, end_of_turn)?);
    keys.extend(templates(source, &config)?);
    Ok(prefixed("tokenizer", keys))
}

fn items(list: &Json) -> &[Json] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The steps of one stage of a tokenizer, with sequences flattened.
fn steps<'a>(stage: &'a Json, field: &str) -> Vec<&'a Json> {
    match stage {
        Json::Null => Vec::new(),
        _ if stage["type"] == "Sequence" => items(&stage[field]).iter().flat_map(|step| steps(step, field)).collect(),
        _ => vec![stage],
    }
}

/// A wrong name would load and then split text differently from the model's training, so only exact matches get one.
fn splitting_name(tokenizer: &Json) -> Result<&'static str> {
    let model = &tokenizer["model"];
    let has_affixes = ["continuing_subword_prefix", "end_of_word_suffix"]
        .iter()
        .any(|field| model[field].as_str().is_some_and(|affix| !affix.is_empty()));
    let is_bpe = model["merges"].is_array() && model["byte_fallback"] != true && !has_affixes;
    ensure!(is_bpe, unsupported("its tokenizer is not byte-level BPE"));
    // llama.cpp skips NFC, which changes nothing in text that is already composed.
    if let Some(step) = steps(&tokenizer["normalizer"], "normalizers").iter().find(|step| step["type"] != "NFC") {
        bail!(unsupported(format!("llama.cpp does not have its tokenizer's normalizer {}", step["type"])));
    }
    let is_bytes = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel" && step["add_prefix_space"] == false && (step["use_regex"] != false) == splits
    };
    let is_split = |step: &Json| step["type"] == "Split" && step["behavior"] == "Isolated" && step["invert"] != true;
    let is_digits = |step: &Json| step["type"] == "Digits" && step["individual_digits"] == true;
    let name = match (&steps(&tokenizer["pre_tokenizer"], "pretokenizers")[..], model["ignore_merges"] == true) {
        ([bytes], false) if is_bytes(bytes, true) => Some("gpt-2"),
        ([digits, bytes], false) if is_digits(digits) && is_bytes(bytes, true) => Some("smollm"),
        ([split, bytes], ignores_merges) if is_split(split) && is_bytes(bytes, false) => {
            match (split["pattern"]["Regex"].as_str(), ignores_merges) {
                (Some(QWEN35_WORDS), false) => Some("qwen35"),
                (Some(QWEN2_WORDS), false) => Some("qwen2"),
                (Some(LLAMA3_WORDS), true) => Some("llama-bpe"),
                (Some(LLAMA3_WORDS), false) => Some("smaug-bpe"),
                _ => None,
            }
        }
        _ => None,
    };
    name.ok_or_else(|| unsupported("its pre-tokenizer is not that of Qwen, Llama 3, SmolLM or GPT-2"))
}

fn merges(list: &Json) -> Result<Vec<String>> {
    let merge = |merge: &Json| {
        let text = match items(merge) {
            [Json::String(left), Json::String(right)] => format!("{left} {right}"),
            _ => merge.as_str().unwrap_or_default().to_owned(),
        };
        ensure!(
            text.matches(' ').count() == 1,
            unsupported(format!("its tokenizer's merge {merge} is not two tokens"))
        );
        Ok(text)
    };
    items(list).iter().map(merge).collect()
}

struct Vocabulary<'a> {
    /// One for each row of the embedding.
    tokens: Vec<Option<(&'a str, TokenType)>>,
    ids: HashMap<&'a str, u32>,
}

impl<'a> Vocabulary<'a> {
    fn read(tokenizer: &'a Json, config: &'a Json, size: usize) -> Result<Self> {
        let mut vocabulary = Self { tokens: vec![None; size], ids: HashMap::new() };
        for (text, id) in tokenizer["model"]["vocab"].as_object().into_iter().flatten() {
            vocabulary.insert(id.as_u64(), text, TokenType::Normal)?;
        }
        for token in items(&tokenizer["added_tokens"]) {
            vocabulary.insert_added(token["id"].as_u64(), token)?;
        }
        // Qwen3.5 lists its audio tokens only here.
        for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
            let free_id = id.parse().ok().filter(|&id: &usize| matches!(vocabulary.tokens.get(id), Some(None)));
            if let Some(id) = free_id.filter(|_| vocabulary.id_of(token).is_none()) {
                vocabulary.insert_added(Some(id as u64), token)?;
            }
        }
        Ok(vocabulary)
    }

    fn insert_added(&mut self, id: Option<u64>, token: &'a Json) -> Result<()> {
        let text = token["content"].as_str().unwrap_or_default();
        if let Some(option) = ["lstrip", "rstrip", "single_word"].into_iter().find(|option| token[option] == true) {
            bail!(unsupported(format!("its token {text:?} has the option `{option}`")));
        }
        let is_control = token["special"] == true || text.starts_with("<|") && text.ends_with("|>");
        self.insert(id, text, if is_control { TokenType::Control } else { TokenType::UserDefined })
    }

    fn insert(&mut self, id: Option<u64>, text: &'a str, kind: TokenType) -> Result<()> {
        let size = self.tokens.len();
        let Some(id) = id.filter(|&id| id < size as u64) else {
            bail!(unsupported(format!("its token {text:?} has no id below the embedding's {size} rows")));
        };
        let earlier_text = self.tokens[id as usize].replace((text, kind)).map(|(text, _)| text);
        let earlier_id = self.ids.insert(text, id as u32);
        let is_unique =
            earlier_text.is_none_or(|other| other == text) && earlier_id.is_none_or(|other| other == id as u32);
        ensure!(is_unique, unsupported(format!("its tokenizer uses the token {text:?} or the id {id} twice")));
        Ok(())
    }

    /// A config spells a token as its text, or as an object that holds the text.
    fn id_of(&self, token: &Json) -> Option<u32> {
        self.ids.get(token.as_str().or(token["content"].as_str())?).copied()
    }

    fn text(&self, id: u32) -> Option<&str> {
        self.tokens.get(id as usize)?.map(|(text, _)| text)
    }

    fn keys(&self) -> [(&'static str, Value); 2] {
        let entry = |(id, token): (usize, &Option<(&str, TokenType)>)| match token {
            Some((text, kind)) => (text.to_string(), *kind as i32),
            None => (format!("[PAD{id}]"), TokenType::Unused as i32),
        };
        let (texts, types) = self.tokens.iter().enumerate().map(entry).unzip();
        [("ggml.tokens", Value::Strings(texts)), ("ggml.token_type", Value::I32s(types))]
    }
}

/// The tokens that the post-processor puts before and after a text.
fn surrounding_tokens(tokenizer: &Json) -> [&Json; 2] {
    let steps = steps(&tokenizer["post_processor"], "processors");
    let template = steps.into_iter().find(|step| step["type"] == "TemplateProcessing");
    let pieces = template.map_or(&[][..], |template| items(&template["single"]));
    [pieces.first(), pieces.last()].map(|piece| &piece.unwrap_or(&Json::Null)["SpecialToken"]["id"])
}

fn special_tokens(
    source: &dyn TensorSource,
    tokenizer: &Json,
    config: &Json,
    vocabulary: &Vocabulary,
    end_of_turn: Option<u32>,
) -> Result<Vec<(&'static str, Value)>> {
    let generation = json_file(source, "generation_config.json")?;
    let model = json_file(source, "config.json")?;
    // Every id that the model's files give a role, the tokenizer's own first.
    let ids = |role: &str| -> Vec<u32> {
        let listed = [&generation, &model, &model["text_config"]].map(|file| &file[format!("{role}_token_id")]);
        let listed = listed.into_iter().flat_map(|ids| items(ids).iter().chain([ids]));
        let listed = listed.filter_map(|id| id.as_u64()?.try_into().ok()).filter(|&id| vocabulary.text(id).is_some());
        vocabulary.id_of(&config[format!("{role}_token")]).into_iter().chain(listed).collect()
    };
    let [before, after] = surrounding_tokens(tokenizer).map(|token| vocabulary.id_of(token));

    let bos = before.or(ids("bos").first().copied());
    let mut stops = ids("eos");
    let is_for_embeddings = embedding::pooling(source)?.is_some();
    // llama.cpp can append only this token to a text, and Qwen3-Embedding's config names another than it appends.
    let eos = after.filter(|_| is_for_embeddings).or(stops.first().copied());
    // llama.cpp would take token 11 as the end of a reply.
    let eos = eos.or(end_of_turn);
    let eos = eos.ok_or_else(|| unsupported("none of its files names an end-of-text token"))?;
    stops.retain(|&id| id != eos && !WELL_KNOWN_STOPS.contains(&vocabulary.text(id).unwrap_or_default()));
    stops.sort_unstable();
    stops.dedup();
    if let Some(end_of_turn) = end_of_turn.filter(|&id| id != eos) {
        stops.retain(|&id| id != end_of_turn);
        stops.insert(0, end_of_turn);
    }
    let named = [
        ("ggml.bos_token_id", bos),
        ("ggml.eos_token_id", Some(eos)),
        ("ggml.eot_token_id", stops.first().copied()),
        ("ggml.eom_token_id", stops.get(1).copied()),
        ("ggml.unknown_token_id", ids("unk").first().copied()),
        ("ggml.padding_token_id", ids("pad").first().copied()),
    ];
    let adds_bos = before.is_some() || bos.is_some() && config["add_bos_token"] == true;
    let flags = [
        ("ggml.add_bos_token", adds_bos),
        ("ggml.add_eos_token", after == Some(eos)),
        ("ggml.add_space_prefix", false),
        ("ggml.clean_spaces", false),
    ];
    let named = named.into_iter().filter_map(|(key, id)| Some((key, Value::U32(id?))));
    Ok(named.chain(flags.map(|(key, flag)| (key, Value::Bool(flag)))).collect())
}

/// The template's own file comes before the tokenizer's config, which may hold one template or several with names.
fn templates(source: &dyn TensorSource, config: &Json) -> Result<Vec<(&'static str, Value)>> {
    let given = &config["chat_template"];
    let named = |name: &str| items(given).iter().find(|entry| entry["name"] == name)?["template"].as_str();
    let file = source.file("chat_template.jinja")?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let templates = match &file {
        Some(text) => [Some(text.trim_start_matches('\u{feff}')), None],
        None => [given.as_str().or(named("default")), named("tool_use")],
    };
    let keys = ["chat_template", "chat_template.tool_use"].into_iter().zip(templates);
    Ok(keys.filter_map(|(key, text)| Some((key, Value::String(text?.replace("\r\n", "\n"))))).collect())
}
