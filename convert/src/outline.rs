//! A model whose weights have not been fetched: enough to plan with.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use qconv_error::{Context, Result, bail};
use qconv_format::embedding::PIPELINE_FILE;
use qconv_format::{Architecture, Artifact, MODEL_FILES, Manifest, TensorSource, TensorSpec, cannot_read};
use qconv_kernels::DType;

use crate::Adapter;
use crate::checkpoint::pipeline;
use crate::config::{parse_config, without_bom};

/// Takes a checkpoint's config at its word about the MTP head and the vision tower, and its weights to be `bf16`.
pub struct Outline {
    folder: PathBuf,
    architecture: Architecture,
    /// By name, for an artifact.
    types: HashMap<String, DType>,
    adapter: Option<Arc<Adapter>>,
}

impl Outline {
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        let path = folder.join("config.json");
        let config = std::fs::read(&path).map_err(cannot_read(&path, "give a folder that holds a config.json"))?;
        let architecture = parse_config(&config).with_context(|| format!("cannot use {}", path.display()))?;
        let mut outline = Self { architecture, folder, types: HashMap::new(), adapter: None };
        // An embedding model is saved without its output head.
        outline.architecture.tied_embeddings |= outline.own_file(PIPELINE_FILE)?.is_some();
        Ok(outline)
    }

    /// Reads an artifact's manifest, or else does as [`open`](Self::open).
    pub fn open_any(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        if !Artifact::is_artifact(&folder) {
            return Self::open(folder);
        }
        let Manifest { architecture, tensors, .. } = Manifest::read(&folder)?;
        let types = tensors.into_iter().map(|tensor| (tensor.name, tensor.dtype)).collect();
        Ok(Self { folder, architecture, types, adapter: None })
    }

    /// As it would be with the adapter merged. Fails if that is for another base.
    pub fn with(mut self, adapter: Option<Arc<Adapter>>) -> Result<Self> {
        if let Some(adapter) = &adapter {
            self.architecture = adapter.edits(&self.architecture)?.architecture;
        }
        Ok(Self { adapter, ..self })
    }

    fn own_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let saved = |name: &str| match std::fs::read(self.folder.join(name)) {
            Ok(bytes) => Ok(Some(without_bom(&bytes).to_vec())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => bail!("cannot read `{name}`: {error}", hint = "check its permissions"),
        };
        match name {
            PIPELINE_FILE => pipeline::file(saved),
            _ if MODEL_FILES.contains(&name) => saved(name),
            _ => Ok(None),
        }
    }
}

impl TensorSource for Outline {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        let plain = if spec.role.is_always_f32() { DType::F32 } else { DType::Bf16 };
        self.types.get(&spec.name).copied().unwrap_or(plain)
    }

    fn read_rows(&self, spec: &TensorSpec, _: Range<usize>) -> Result<Cow<'_, [u8]>> {
        bail!("`{}` has not been fetched", spec.name, hint = "run `qconv pull`")
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match &self.adapter {
            Some(adapter) => adapter.file(name, &self.architecture, |name| self.own_file(name)),
            None => self.own_file(name),
        }
    }
}
