//! How a model is to be planned, loaded and served.

use std::path::PathBuf;

use qconv_error::{Error, Kind, Result};
use qconv_format::{Architecture, PublicKey};
use qconv_kernels::KvType;
use qconv_model::plan::{ServingNeeds, Split};
use qconv_model::vision;
use qconv_serve::engine::{Draft, EngineConfig};

use crate::devices::Hardware;
use crate::source::Companions;

/// What is `None` gets a default that suits the model and its devices. [`EngineConfig`] explains the engine's settings.
#[derive(Clone, Default)]
pub struct ModelOptions {
    pub hardware: Hardware,
    /// Refuses a model that this key did not sign.
    pub key: Option<PublicKey>,
    pub companions: Companions,
    /// Skips comparing the loaded model with its fingerprint. Files that have recorded hashes are still held to them.
    pub skip_check: bool,
    /// Pipeline parallel or tensor parallel, over several GPUs.
    pub split: Split,
    /// The most bytes to use of each GPU. Empty for what is free.
    pub gpu_memory: Vec<u64>,
    /// The bytes of each GPU that are left to its driver.
    pub gpu_margin: Option<u64>,
    /// The factor by which YaRN extends the model's context.
    pub yarn: Option<f64>,
    /// The most tokens of one image. 0 leaves out the vision tower.
    pub image_tokens: Option<usize>,
    pub context: Option<usize>,
    pub kv_type: KvType,
    pub draft: Draft,
    pub full_draft_vocabulary: bool,
    pub parallel: Option<usize>,
    pub queue_limit: Option<usize>,
    pub prefill_chunk: Option<usize>,
    pub kv_memory: Option<u64>,
    pub prompt_cache: Option<u64>,
    /// Where the prompt cache is kept across restarts.
    pub prompt_cache_dir: Option<PathBuf>,
    /// The most bytes in that folder.
    pub prompt_cache_disk: Option<u64>,
    /// The text of a chat template that replaces the model's own.
    pub chat_template: Option<String>,
    /// Flags that the user cannot set here, which no hint may name.
    pub absent_flags: &'static [&'static str],
}

impl ModelOptions {
    /// The stored architecture, with any longer context.
    pub(crate) fn architecture(&self, stored: &Architecture) -> Architecture {
        let mut architecture = stored.clone();
        self.yarn.into_iter().for_each(|factor| architecture.scale_rope(stored.yarn(factor)));
        architecture
    }

    /// Refuses settings that the model cannot be served with.
    pub(crate) fn engine_config(&self, stored: &Architecture) -> Result<EngineConfig> {
        let defaults = EngineConfig::default();
        let config = EngineConfig {
            context: self.context,
            kv_type: self.kv_type,
            draft: self.draft,
            full_draft_vocabulary: self.full_draft_vocabulary,
            parallel: self.parallel.unwrap_or(defaults.parallel),
            queue_limit: self.queue_limit.unwrap_or(defaults.queue_limit),
            prefill_chunk: self.prefill_chunk.unwrap_or(defaults.prefill_chunk),
            kv_memory: self.kv_memory.map(|bytes| bytes as usize),
            prompt_cache_memory: self.prompt_cache.map(|bytes| bytes as usize),
            ..defaults
        };
        let limit = self.architecture(stored).context_length;
        config.check(limit).map_err(|error| Error::from(error).with_kind(Kind::Invalid))?;
        Ok(config)
    }

    /// What the planner must find room for.
    pub(crate) fn needs(&self, architecture: &Architecture) -> ServingNeeds {
        let defaults = ServingNeeds::default();
        ServingNeeds {
            context: self.context,
            parallel: self.parallel,
            kv_type: self.kv_type,
            mtp: architecture.mtp.is_some() && self.draft != Draft::Fixed(0),
            image_tokens: self.image_tokens.unwrap_or(default_image_tokens(self.context.unwrap_or(usize::MAX))),
            split: self.split,
            prefill_rows: self.prefill_chunk,
            prompt_cache: self.prompt_cache.map_or(defaults.prompt_cache, |bytes| bytes as usize),
            margin: self.gpu_margin.map(|bytes| bytes as usize),
            absent_flags: self.absent_flags,
            ..defaults
        }
    }
}

pub(crate) fn default_image_tokens(context: usize) -> usize {
    vision::DEFAULT_TOKENS.min(context / 2)
}
