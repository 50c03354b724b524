//! The tokenizer and the chat template, against what transformers gives.

mod habits;
mod limits;
mod tags;
mod template;
mod tokenizer;
mod transformers;

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use qconv_format::{Architecture, MODEL_FILES, TensorSource, TensorSpec};
use qconv_kernels::DType;
use qconv_model::{ChatTemplate, Tokenizer};
use serde_json::{Value, json};

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-dense")
}

fn path_from(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")).into()
}

fn read_json<T: serde::de::DeserializeOwned>(path: PathBuf) -> T {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A model of 2,048 embeddings that has its small files and no tensors.
struct Files {
    architecture: Architecture,
    files: HashMap<&'static str, Vec<u8>>,
}

impl Files {
    fn of(folder: &Path) -> Self {
        let architecture = json!({
            "family": "llama", "hidden_size": 32, "vocab_size": 2048, "context_length": 64, "norm_eps": 1e-6,
            "tied_embeddings": true, "layers": [], "rope": {"dims": 32, "theta": 1e4},
            "attention": {"heads": 1, "kv_heads": 1, "head_size": 32, "gated": false, "qk_norm": false, "qkv_bias": false},
            "feed_forward": {"kind": "dense", "width": 32},
        });
        let files = MODEL_FILES.into_iter().filter_map(|name| Some((name, std::fs::read(folder.join(name)).ok()?)));
        Self { architecture: serde_json::from_value(architecture).unwrap(), files: files.collect() }
    }

    fn with(mut self, name: &'static str, text: impl ToString) -> Self {
        self.files.insert(name, text.to_string().into());
        self
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::from_source(self).unwrap()
    }

    fn template(&self) -> ChatTemplate {
        ChatTemplate::from_source(self).unwrap().unwrap()
    }

    fn without(mut self, name: &str) -> Self {
        self.files.remove(name);
        self
    }
}

impl TensorSource for Files {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, _: &TensorSpec) -> DType {
        DType::F32
    }

    fn read_rows(&self, _: &TensorSpec, _: Range<usize>) -> Result<Cow<'_, [u8]>> {
        bail!("text needs no tensors")
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.files.get(name).cloned())
    }
}

/// The paths of Qwen's own templates.
fn real_templates() -> Vec<PathBuf> {
    let folders = std::fs::read_dir(path_from("QCONV_SHARED").join("reference/qwen35")).unwrap();
    let files = folders.filter_map(|folder| std::fs::read_dir(folder.unwrap().path()).ok()).flatten();
    let mut paths: Vec<PathBuf> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension() == Some("jinja".as_ref()));
    assert!(paths.len() >= 7);
    paths
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}
