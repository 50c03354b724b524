//! A PEFT LoRA adapter, and what merging it changes in its base.

mod config;
mod edits;
mod entries;
mod files;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Architecture, ByteProgress, InputFile, hash_inputs};

use super::shards::{cannot_use, has_weights, is_present, open_file, read_header};
use super::small_files::SmallFiles;
use config::AdapterConfig;
pub(crate) use edits::Edits;
use entries::Entry;

/// An adapter's open files. Reading one that has changed since is an error.
pub struct Adapter {
    dir: PathBuf,
    config: AdapterConfig,
    /// In the order of the model's layers.
    entries: Vec<Entry>,
    own_files: [Arc<InputFile>; 2],
    small_files: SmallFiles,
}

impl Adapter {
    /// Whether a folder holds an adapter, and no whole model beside it.
    pub fn is_alone_in(dir: &Path) -> bool {
        is_present(&dir.join(ADAPTER_CONFIG)) && !has_weights(dir)
    }

    /// Refuses what cannot be merged exactly into any base.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let shown = dir.display();
        ensure!(
            is_present(&dir.join(ADAPTER_CONFIG)),
            "{shown} is not a PEFT adapter: it has no {ADAPTER_CONFIG}",
            hint = "give the folder that holds {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
        );
        let config_file = Arc::new(open_file(&dir.join(ADAPTER_CONFIG))?);
        let config = AdapterConfig::parse(&config_file.read_all()?).with_context(|| cannot_use(config_file.path()))?;
        if !is_present(&dir.join(ADAPTER_WEIGHTS)) && is_present(&dir.join("adapter_model.bin")) {
            bail!(
                "{shown} has only adapter_model.bin, and qconv does not read pickled PyTorch files",
                hint = "load the adapter with PEFT and save it again, which writes {ADAPTER_WEIGHTS}"
            );
        }
        let weights = Arc::new(open_file(&dir.join(ADAPTER_WEIGHTS))?);
        let entries =
            read_header(&weights, &[]).and_then(entries::sorted).with_context(|| cannot_use(weights.path()))?;
        let small_files = SmallFiles::open(dir, files::is_taken)?;
        Ok(Self { dir: dir.to_owned(), config, entries, own_files: [config_file, weights], small_files })
    }

    /// The folder or repository that it was trained on, as its config spells it.
    pub fn base(&self) -> Option<&str> {
        self.config.base.as_deref()
    }

    pub fn base_revision(&self) -> Option<&str> {
        self.config.revision.as_deref()
    }

    fn inputs(&self) -> Vec<Arc<InputFile>> {
        self.own_files.iter().chain(&self.small_files.files).cloned().collect()
    }

    /// Every file that it is read from.
    pub fn files(&self) -> Vec<PathBuf> {
        self.inputs().iter().map(|file| file.path().to_owned()).collect()
    }

    /// The SHA-256 of each of those files by its name in the folder, read only where `known` lacks it.
    pub fn hashes(&self, known: &BTreeMap<String, String>, progress: ByteProgress) -> Result<BTreeMap<String, String>> {
        hash_inputs(&self.inputs(), &self.dir, known, progress)
    }

    /// Fails at the first tensor that does not fit the base. It needs none of the base's weights.
    pub(crate) fn edits(&self, base: &Architecture) -> Result<Edits> {
        Edits::new(&self.config, &self.entries, base)
            .with_context(|| format!("cannot merge the adapter {}", self.dir.display()))
    }

    /// A small file of the merged model, given a way to those of the base.
    pub(crate) fn file(
        &self,
        name: &str,
        merged: &Architecture,
        of_base: impl Fn(&str) -> Result<Option<Vec<u8>>>,
    ) -> Result<Option<Vec<u8>>> {
        files::file(name, merged, &self.small_files, &of_base)
    }
}
