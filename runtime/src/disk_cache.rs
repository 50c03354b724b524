//! The folder that `--prompt-cache-dir` names, and what tells one model's files in it from another's.

use std::io;
use std::sync::OnceLock;

use qconv_error::{Context, Result, ensure, invalid};
use qconv_format::{PROCESSOR_FILES, hash_bytes, hash_reader, open_running_program};
use qconv_serve::engine::{CacheFolder, DiskCacheConfig};

use crate::observer::Observer;
use crate::options::ModelOptions;
use crate::source::OpenedModel;

const DEFAULT_BOUND: u64 = 16 << 30;

impl ModelOptions {
    /// Creates the folder for the prompt cache, if one is named, or refuses it. That is quick, and needs no model.
    pub fn cache_folder(&self) -> Result<Option<CacheFolder>> {
        let Some(path) = &self.prompt_cache_dir else { return Ok(None) };
        let conflict = invalid!(
            "--prompt-cache-dir is written from the prompt cache in memory, which `--prompt-cache 0` turns off",
            hint = "leave out one of them"
        );
        ensure!(self.prompt_cache != Some(0), conflict);
        CacheFolder::open(path, self.prompt_cache_disk.unwrap_or(DEFAULT_BOUND)).map(Some)
    }

    pub(crate) fn disk_cache(&self, source: &OpenedModel, observer: &dyn Observer) -> Result<Option<DiskCacheConfig>> {
        let Some(folder) = self.cache_folder()? else { return Ok(None) };
        let program = program_hash().context("--prompt-cache-dir needs the hash of qconv's own file")?;
        let hash_of = |name: &&str| Ok(source.tensors.file(name)?.as_deref().map(hash_bytes));
        let image_processor = PROCESSOR_FILES.iter().map(hash_of).collect::<Result<Vec<_>>>()?;
        let parts = (env!("CARGO_PKG_VERSION"), program, source.weights_hash(observer)?, image_processor);
        Ok(Some(DiskCacheConfig { folder, identity: hash_bytes(&serde_json::to_vec(&parts)?) }))
    }
}

/// Another build may round otherwise, whatever its version says.
fn program_hash() -> io::Result<&'static str> {
    static HASH: OnceLock<String> = OnceLock::new();
    if let Some(hash) = HASH.get() {
        return Ok(hash);
    }
    let hash = hash_reader(open_running_program()?, |_| {})?;
    Ok(HASH.get_or_init(|| hash))
}
