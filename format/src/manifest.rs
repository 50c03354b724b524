//! `qconv.json`: what an artifact holds, where it came from and how good it is.

use std::collections::BTreeMap;

use qconv_kernels::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Architecture, Fingerprint, Quality, Role, Section, TensorSource, TensorSpec};

/// The newest format that this version reads, and the one it writes.
pub const FORMAT_VERSION: u32 = 1;

/// The entry of a recipe that says where a borrowed MTP head came from.
pub const MTP_FROM: &str = "mtp_from";
/// The same for a borrowed vision tower.
pub const VISION_FROM: &str = "vision_from";
/// The entry of a recipe that says which adapter was merged into the source.
pub const ADAPTER: &str = "adapter";
/// The entry of a recipe that names the GGUF `file` which was the source, and the `type` of most of its weights.
pub const SOURCE_GGUF: &str = "source_gguf";

/// The contents of an artifact's `qconv.json`. Readers ignore fields they do not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Manifest {
    /// A reader refuses a version newer than its own.
    pub format_version: u32,
    /// Features without which the weights cannot be read. A reader refuses any it does not know.
    pub requires: Vec<String>,
    pub architecture: Architecture,
    pub provenance: Provenance,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quality: Option<Quality>,
    /// The safetensors files.
    pub shards: Vec<FileEntry>,
    /// The tokenizer, template and processor files.
    pub files: Vec<FileEntry>,
    /// Exactly the architecture's tensors, in storage order.
    pub tensors: Vec<TensorEntry>,
    pub fingerprint: Fingerprint,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileEntry {
    /// A file in the artifact's folder, never a path.
    pub name: String,
    pub bytes: u64,
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TensorEntry {
    /// The tensor's name in GGUF.
    pub name: String,
    pub section: Section,
    pub role: Role,
    /// In values, row-major.
    pub shape: Vec<usize>,
    #[serde(rename = "type")]
    pub dtype: DType,
    pub shard: String,
    /// Where the tensor starts, in bytes from the start of the shard file.
    pub offset: u64,
    pub sha256: String,
    /// Why the tensor has its type.
    pub reason: String,
    /// The relative error that rounding left, where it was measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
}

/// Everything that decides the artifact's bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Provenance {
    /// The source's hub repository, as `owner/name`; absent for a local folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The SHA-256 of each source file, by name.
    pub source_files: BTreeMap<String, String>,
    /// The options that made the artifact.
    pub recipe: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    pub qconv_version: String,
}

impl Default for Provenance {
    fn default() -> Self {
        Self {
            repository: None,
            commit: None,
            source_files: BTreeMap::new(),
            recipe: Map::new(),
            calibration: None,
            qconv_version: env!("CARGO_PKG_VERSION").to_owned(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Calibration {
    /// The hash of the calibration text, or of the imatrix file.
    pub sha256: String,
    /// The hash of the token sequences that were made from the text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequences_sha256: Option<String>,
    pub tokens: usize,
    /// Calibration tokens for each column of the widest matrix.
    pub tokens_per_column: f64,
    /// The quantized tensors that saw no calibration data.
    pub uncalibrated: Vec<String>,
    /// Experts routed to so rarely that they got a pooled estimate.
    pub pooled_experts: usize,
}

impl TensorEntry {
    pub fn spec(&self) -> TensorSpec {
        TensorSpec { name: self.name.clone(), section: self.section, role: self.role, shape: self.shape.clone() }
    }

    /// The KL divergence that rounding it was predicted to cause, where that chose its type. The `reason` says so.
    pub fn predicted_kld(&self) -> Option<f64> {
        let (before, _) = self.reason.split_once(" nats")?;
        before.rsplit(' ').next()?.parse().ok().filter(|kld: &f64| kld.is_finite())
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product::<usize>() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.spec().bytes(self.dtype) as u64
    }
}

impl Provenance {
    /// Whether `quantize` made the artifact. Only that records an effort.
    pub fn is_quantized(&self) -> bool {
        self.recipe.contains_key("effort")
    }

    /// The repository that the model goes by. A fine-tune does not pass for its base.
    pub fn own_repository(&self) -> Option<&str> {
        match self.recipe.contains_key(ADAPTER) {
            true => self.adapter_repository().map(|(name, _)| name),
            false => self.repository.as_deref(),
        }
    }

    /// The repository and the commit of the adapter that was merged, unless there was none or it was a local folder.
    pub fn adapter_repository(&self) -> Option<(&str, &str)> {
        let adapter = self.recipe.get(ADAPTER)?;
        adapter["repository"].as_str().zip(adapter["commit"].as_str())
    }

    /// The name of the GGUF file that was the source, and its main type.
    pub fn source_gguf(&self) -> Option<(&str, &str)> {
        let gguf = self.recipe.get(SOURCE_GGUF)?;
        gguf["file"].as_str().zip(gguf["type"].as_str())
    }
}

impl Manifest {
    /// Describes a model that is no artifact. It has no shards, files, hashes or fingerprint.
    pub fn outline(source: &dyn TensorSource, provenance: Provenance) -> Self {
        let entry = |spec: TensorSpec| TensorEntry {
            dtype: source.dtype(&spec),
            name: spec.name,
            section: spec.section,
            role: spec.role,
            shape: spec.shape,
            shard: String::new(),
            offset: 0,
            sha256: String::new(),
            reason: String::new(),
            error: None,
        };
        Self {
            format_version: FORMAT_VERSION,
            requires: Vec::new(),
            architecture: source.architecture().clone(),
            provenance,
            quality: None,
            shards: Vec::new(),
            files: Vec::new(),
            tensors: source.architecture().tensors().into_iter().map(entry).collect(),
            fingerprint: Fingerprint::default(),
        }
    }

    fn language_tensors(&self) -> impl Iterator<Item = &TensorEntry> {
        self.tensors.iter().filter(|tensor| tensor.section != Section::Vision)
    }

    /// Weights in the language model, MTP head included.
    pub fn language_weights(&self) -> u64 {
        self.language_tensors().map(TensorEntry::elements).sum()
    }

    /// Tensor bytes of the language model, MTP head included.
    pub fn language_bytes(&self) -> u64 {
        self.language_tensors().map(TensorEntry::bytes).sum()
    }

    pub fn vision_bytes(&self) -> u64 {
        self.tensors.iter().filter(|tensor| tensor.section == Section::Vision).map(TensorEntry::bytes).sum()
    }

    /// Over the language model.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.language_bytes() as f64 / self.language_weights() as f64
    }
}
