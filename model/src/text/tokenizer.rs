//! Text to token ids and back. The `tokenizers` crate is used here and in `vocabulary` only.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail};
use qconv_format::TensorSource;
use serde_json::Value;
use tokenizers::normalizer::Range::Normalized;
use tokenizers::{
    AddedToken, Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Token,
};

use super::{named_token, read_json, vocabulary};

/// Longer texts are split into words a piece at a time. That bounds memory, and keeps the regex engine below the
/// depth at which it silently stops splitting.
const PIECE_BYTES: usize = 1 << 17;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bytes: Vec<Option<Box<[u8]>>>,
    /// The text of the tokens that give a chat its structure.
    special: Vec<String>,
    bos: Option<u32>,
    stop_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn from_source(source: &dyn TensorSource) -> Result<Self> {
        let file = source.file("tokenizer.json")?.context(
            "the model has no `tokenizer.json`\nhint: copy that file from its base model into the checkpoint's folder",
        )?;
        let mut inner = tokenizers::Tokenizer::from_bytes(file).map_err(|error| {
            anyhow!("the model's `tokenizer.json` cannot be read: {error}\nhint: download the model again")
        })?;
        let config = read_json(source, "tokenizer_config.json")?;
        add_configured_tokens(&mut inner, &config)?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder().values();
        Ok(Self {
            bytes: vocabulary::token_bytes(&inner, source.architecture().vocab_size)?,
            special: added.filter(|token| token.special).map(|token| token.content.clone()).collect(),
            bos: leading_token(&inner, &config),
            stop_tokens: stop_tokens(source, &inner, &config)?,
            inner,
        })
    }

    /// Recognises special tokens in the text, and adds nothing.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_marked(text, None)
    }

    /// Like [`encode`](Self::encode), with the beginning-of-sequence token first if the model wants one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// Recognises no added token, so that their names are text like any other.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let mut run = NormalizedString::from(text);
        let normalized = self.inner.get_normalizer().map_or(Ok(()), |normalizer| normalizer.normalize(&mut run));
        let tokens =
            normalized.and_then(|()| if run.is_empty() { Ok(Vec::new()) } else { self.encode_run(&run, None) });
        let tokens = tokens.map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        Ok(tokens.into_iter().map(|token| token.id).collect())
    }

    /// Whether the token gives a chat its structure, as `<|im_end|>` does, and is never part of a text.
    pub fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    /// `None` for an id that has no token. The bytes may begin or end inside a character.
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.bytes.get(id as usize)?.as_deref()
    }

    /// How many ids the model has, those without a token included.
    pub fn vocab_size(&self) -> usize {
        self.bytes.len()
    }

    /// The id of an added token, such as `<think>`.
    pub fn added_token(&self, text: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(text).copied()
    }

    /// Ids without a token give no text, and broken characters give U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().filter_map(|&id| self.token_bytes(id)).flatten().copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The tokens that end a reply, in ascending order.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    pub(super) fn special_texts(&self) -> &[String] {
        &self.special
    }

    /// Encodes the text without `mark`, which is removed only after the added tokens have been found.
    pub(super) fn encode_marked(&self, text: &str, mark: Option<char>) -> Result<Vec<u32>> {
        let mut runs = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        runs.tokenize(|run| self.encode_run(run, mark))
            .map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        let ids = ids_of(&runs);
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= self.bytes.len()) {
            bail!(
                "the tokenizer gives `{}` the id {id}, but the model has only {} embeddings\n\
                 hint: use the tokenizer that the model was trained with",
                self.inner.id_to_token(id).unwrap_or_default(),
                self.bytes.len()
            );
        }
        Ok(ids)
    }

    /// The tokens of a stretch of normalized text between added tokens.
    fn encode_run(&self, run: &NormalizedString, mark: Option<char>) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for range in pieces(run.get()) {
            let mut piece = run.slice(Normalized(range)).ok_or("a piece of it has no position in the original")?;
            if let Some(mark) = mark {
                piece.filter(|c| c != mark);
            }
            let mut words = PreTokenizedString::from(piece);
            if let Some(splitter) = self.inner.get_pre_tokenizer() {
                splitter.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| self.inner.get_model().tokenize(word.get()))?;
            tokens.extend(ids_of(&words).into_iter().map(|id| Token::new(id, String::new(), (0, 0))));
        }
        Ok(tokens)
    }
}

fn ids_of(text: &PreTokenizedString) -> Vec<u32> {
    let splits = text.get_splits(OffsetReferential::Normalized, OffsetType::None);
    splits.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|token| token.id).collect()
}

/// Cuts where a word ends, which changes no token. Only a piece without any such place is cut elsewhere.
fn pieces(text: &str) -> Vec<Range<usize>> {
    let ends_word = |before: &str| before.chars().next_back().is_some_and(char::is_alphanumeric);
    let mut pieces = Vec::new();
    let mut start = 0;
    while text.len() - start > PIECE_BYTES {
        let window = &text[start..text.floor_char_boundary(start + PIECE_BYTES)];
        let mut breaks = window.rmatch_indices([' ', '\n', '▁', '。']).map(|(at, _)| at);
        let end = start + breaks.find(|&at| ends_word(&window[..at])).unwrap_or(window.len());
        pieces.push(start..end);
        start = end;
    }
    pieces.push(start..text.len());
    pieces
}

/// Adds the tokens that only `tokenizer_config.json` lists, in the order of their ids as transformers does.
fn add_configured_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &Value) -> Result<()> {
    let mut missing = Vec::new();
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let (Ok(id), Some(content)) = (id.parse::<u32>(), token["content"].as_str()) else {
            bail!("added token `{id}` in `tokenizer_config.json` is malformed\nhint: download the model again");
        };
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(content) {
            let flag = |name: &str| token[name] == true;
            let added = AddedToken::from(content, flag("special")).normalized(flag("normalized"));
            missing.push((id, added.lstrip(flag("lstrip")).rstrip(flag("rstrip")).single_word(flag("single_word"))));
        }
    }
    missing.sort_by_key(|(id, _)| *id);
    let added = tokenizer.add_tokens(missing.into_iter().map(|(_, token)| token));
    added.map(drop).map_err(|error| anyhow!("cannot add the tokens of `tokenizer_config.json`: {error}"))
}

/// The token that opens a raw prompt: the config decides, and otherwise the tokenizer's post-processor.
fn leading_token(tokenizer: &tokenizers::Tokenizer, config: &Value) -> Option<u32> {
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
fn stop_tokens(source: &dyn TensorSource, tokenizer: &tokenizers::Tokenizer, config: &Value) -> Result<Vec<u32>> {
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
