//! How an engine is set up.

use std::fmt;
use std::str::FromStr;

use qconv_kernels::KvType;

use super::DiskCacheConfig;

/// The most drafts that one step verifies for one reply.
pub const MAX_DRAFTS: usize = 8;

/// How many tokens are drafted ahead. No setting changes a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Draft {
    /// Whatever is fastest by measured acceptance and cost, down to none.
    #[default]
    Auto,
    /// Always this many, up to [`MAX_DRAFTS`].
    Fixed(usize),
}

impl FromStr for Draft {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(depth) if depth <= MAX_DRAFTS => Ok(Self::Fixed(depth)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(format!("expected `auto` or a number from 0 to {MAX_DRAFTS}")),
        }
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.pad("auto"),
            Self::Fixed(depth) => depth.fmt(formatter),
        }
    }
}

/// The settings of an [`Engine`](super::Engine). Of these, only `kv_type` can change a reply's tokens.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// The most tokens of a prompt and its reply together. `None` is the model's limit, or what memory holds.
    pub context: Option<usize>,
    /// How many requests run at once.
    pub parallel: usize,
    /// How many more may wait.
    pub queue_limit: usize,
    pub draft: Draft,
    pub kv_type: KvType,
    /// The most prompt tokens in one step, which bounds how long a new prompt holds up running replies.
    pub prefill_chunk: usize,
    /// Bytes of keys and values for running requests. `None` is what the context needs, or a share of `host_memory`.
    pub kv_memory: Option<usize>,
    /// Bytes of keys, values and recurrent states kept for later prompts. 0 turns the prompt cache off, and
    /// `None` is a share of `host_memory`.
    pub prompt_cache_memory: Option<usize>,
    /// Keeps the prompt cache on disk too. It is written from the one in memory, which must be on.
    pub disk_cache: Option<DiskCacheConfig>,
    /// The free bytes that the defaults come from on the CPU. `None` is what the machine has when the engine starts.
    pub host_memory: Option<usize>,
    /// Whether the MTP head chooses among all tokens, not only the common ones and those of the context.
    pub full_draft_vocabulary: bool,
    /// Rows of the output head that the tokenizer has no token for. They are never sampled.
    pub ids_without_token: Vec<u32>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            context: None,
            parallel: 8,
            queue_limit: 64,
            draft: Draft::Auto,
            kv_type: KvType::default(),
            prefill_chunk: 256,
            kv_memory: None,
            prompt_cache_memory: None,
            disk_cache: None,
            host_memory: None,
            full_draft_vocabulary: false,
            ids_without_token: Vec::new(),
        }
    }
}
