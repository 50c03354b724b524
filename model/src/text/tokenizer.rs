//! Text to token ids and back.

use aho_corasick::AhoCorasick;
use qconv_error::{Result, bail, ensure, error};
use qconv_format::TensorSource;
use tokenizers::normalizer::Range::Normalized;
use tokenizers::{
    AddedToken, Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Token,
};

use super::pieces::pieces;
use super::settings::{add_configured_tokens, leading_token, parse, prescribe_splitting, stop_tokens};
use super::{read_json, vocabulary};

/// Stands for the text before a piece, so that the piece does not get the space that SentencePiece puts at a start.
const EARLIER_TEXT: char = '\u{FFFF}';

/// A text has more tokens than the limit that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", error!("the text has at least {at_least} tokens, which is more than the limit", hint = "shorten it"))]
pub struct TooManyTokens {
    /// How many it had where tokenizing stopped.
    pub at_least: usize,
}

/// What becomes of the names of added tokens in a text.
#[derive(Clone, Copy)]
enum Names {
    Tokens,
    /// The mark is removed only after the added tokens have been found.
    TokensUnlessMarked(char),
    Text,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bytes: Vec<Option<Box<[u8]>>>,
    added: Vec<AddedToken>,
    /// Finds the names of `added`.
    finder: AhoCorasick,
    bos: Option<u32>,
    pub(super) stop_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn from_source(source: &dyn TensorSource) -> Result<Self> {
        let file = source.file("tokenizer.json")?.ok_or_else(|| {
            error!(
                "the model has no `tokenizer.json`",
                hint = "copy that file from its base model into the checkpoint's folder"
            )
        })?;
        let mut inner = parse(&file).map_err(|error| {
            error!("the model's `tokenizer.json` cannot be read: {error}", hint = "download the model again")
        })?;
        let config = read_json(source, "tokenizer_config.json")?;
        // A trainer leaves its padding in the file.
        inner.with_padding(None);
        prescribe_splitting(&mut inner, source.architecture().family, &config)?;
        add_configured_tokens(&mut inner, &config)?;
        let added: Vec<_> = inner.get_added_vocabulary().get_added_tokens_decoder().values().cloned().collect();
        Ok(Self {
            bytes: vocabulary::token_bytes(&inner, source.architecture().vocab_size)?,
            finder: AhoCorasick::new(added.iter().map(|token| &token.content))?,
            added,
            bos: leading_token(&inner, &config),
            stop_tokens: stop_tokens(source, &inner, &config)?,
            inner,
        })
    }

    /// Recognises special tokens in the text, and adds nothing. Stops with [`TooManyTokens`] past a `limit`.
    pub fn encode(&self, text: &str, limit: Option<usize>) -> Result<Vec<u32>> {
        self.encode_pieces(text, Names::Tokens, limit)
    }

    /// Like [`encode`](Self::encode), with the beginning-of-sequence token first if the model wants one.
    pub fn encode_prompt(&self, text: &str, limit: Option<usize>) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, limit)?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ensure!(limit.is_none_or(|limit| ids.len() <= limit), TooManyTokens { at_least: ids.len() });
        Ok(ids)
    }

    /// Like [`encode`](Self::encode), but the names of added tokens are text like any other.
    pub fn encode_plain(&self, text: &str, limit: Option<usize>) -> Result<Vec<u32>> {
        self.encode_pieces(text, Names::Text, limit)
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

    /// The added tokens, and what finds their names.
    pub(super) fn added_tokens(&self) -> (&AhoCorasick, &[AddedToken]) {
        (&self.finder, &self.added)
    }

    /// The longest added token that the text begins with, if the model can generate it.
    pub(super) fn added_token_at_start(&self, text: &str) -> Option<u32> {
        let names = self.added.iter().map(|token| &token.content).filter(|&name| text.starts_with(name));
        self.added_token(names.max_by_key(|name| name.len())?).filter(|&id| self.token_bytes(id).is_some())
    }

    /// Encodes the text without `mark`, which keeps the name of an added token from being recognised.
    pub(super) fn encode_marked(&self, text: &str, mark: char, limit: Option<usize>) -> Result<Vec<u32>> {
        self.encode_pieces(text, Names::TokensUnlessMarked(mark), limit)
    }

    fn encode_pieces(&self, text: &str, names: Names, limit: Option<usize>) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (index, piece) in pieces(text, &self.finder).enumerate() {
            let encoded = self.encode_piece(piece, index > 0, names);
            ids.extend(encoded.map_err(|error| error!("cannot tokenize the text: {error}"))?);
            ensure!(limit.is_none_or(|limit| ids.len() <= limit), TooManyTokens { at_least: ids.len() });
        }
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= self.bytes.len()) {
            bail!(
                "the tokenizer gives `{}` the id {id}, but the model has only {} embeddings",
                self.inner.id_to_token(id).unwrap_or_default(),
                self.bytes.len(),
                hint = "use the tokenizer that the model was trained with"
            );
        }
        Ok(ids)
    }

    fn encode_piece(&self, piece: &str, continues: bool, names: Names) -> tokenizers::Result<Vec<u32>> {
        let text = if continues { &format!("{EARLIER_TEXT}{piece}") } else { piece };
        let normalizer = self.inner.get_normalizer();
        let mut runs = match names {
            Names::Text => {
                let mut whole = PreTokenizedString::from(text);
                whole.normalize(|run| normalizer.map_or(Ok(()), |normalizer| normalizer.normalize(run)))?;
                whole
            }
            _ => self.inner.get_added_vocabulary().extract_and_normalize(normalizer, text),
        };
        runs.tokenize(|run| {
            let is_continuation = continues && run.offsets_original().0 == 0;
            let earlier = run.get().find(EARLIER_TEXT).filter(|_| is_continuation);
            let start = earlier.map_or(0, |at| at + EARLIER_TEXT.len_utf8());
            if start == run.len() {
                return Ok(Vec::new());
            }
            let mut run = run.slice(Normalized(start..)).ok_or("a piece of it has no position in the original")?;
            if let Names::TokensUnlessMarked(mark) = names
                && run.get().contains(mark)
            {
                run.filter(|c| c != mark);
            }
            self.encode_run(run)
        })?;
        Ok(ids_of(&runs))
    }

    /// The tokens of a run of normalized text between added tokens.
    fn encode_run(&self, run: NormalizedString) -> tokenizers::Result<Vec<Token>> {
        let mut words = PreTokenizedString::from(run);
        if let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.inner.get_model().tokenize(word.get()))?;
        Ok(ids_of(&words).into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect())
    }
}

fn ids_of(text: &PreTokenizedString) -> Vec<u32> {
    let splits = text.get_splits(OffsetReferential::Normalized, OffsetType::None);
    splits.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|token| token.id).collect()
}
