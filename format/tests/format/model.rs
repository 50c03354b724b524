//! A small model of random bytes, and ways to look at what was written.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use qconv_format::*;
use qconv_kernels::DType;
use tempfile::TempDir;

pub const SHARD: &str = "qconv-00001-of-00001.safetensors";

pub struct RandomModel {
    architecture: Architecture,
    tensors: BTreeMap<String, (DType, Vec<u8>)>,
    pub files: BTreeMap<String, Vec<u8>>,
}

fn architecture() -> Architecture {
    Architecture {
        family: Family::Qwen35,
        hidden_size: 256,
        vocab_size: 34,
        context_length: 64,
        norm_eps: 1e-6,
        tied_embeddings: true,
        layers: vec![LayerKind::DeltaNet, LayerKind::Attention],
        attention: Attention { heads: 2, kv_heads: 1, head_size: 16, gated: true, qk_norm: true, qkv_bias: false },
        rope: Rope { dims: 8, theta: 1e4, sections: Some([2, 1, 1]), scaling: None },
        delta_net: Some(DeltaNet { key_heads: 1, value_heads: 1, head_size: 32, conv_kernel: 4 }),
        feed_forward: FeedForward::Experts { count: 2, active: 1, width: 32, shared_width: 32 },
        mtp: Some(Mtp { layer: LayerKind::Attention, experts: None }),
        vision: Some(Vision {
            depth: 1,
            width: 8,
            heads: 1,
            ffn_width: 8,
            channels: 3,
            patch_size: 2,
            temporal_patch_size: 2,
            merge_size: 2,
            positions: 4,
        }),
    }
}

impl RandomModel {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let architecture = architecture();
        let mut tensors = BTreeMap::new();
        for spec in architecture.tensors() {
            let fitting: Vec<_> = DType::ALL.into_iter().filter(|&dtype| spec.fits(dtype)).collect();
            let dtype = match spec.role {
                role if role.is_quantizable() => random.choice(fitting).unwrap(),
                role if role.is_always_f32() => DType::F32,
                _ => DType::Bf16,
            };
            let mut bytes = vec![0; spec.bytes(dtype)];
            random.fill(&mut bytes);
            tensors.insert(spec.name, (dtype, bytes));
        }
        let files = [("tokenizer.json", "{}"), ("chat_template.jinja", "{{ messages }}")];
        Self { architecture, tensors, files: files.map(|(name, text)| (name.into(), text.into())).into() }
    }

    pub fn write(&self, folder: &Path, force: bool) -> Result<Outcome> {
        write_artifact(self, folder, description(), force, &|_, _| {})
    }

    pub fn writer(&self, folder: &Path, shard_bytes: u64) -> Result<ArtifactWriter> {
        ArtifactWriter::create(folder, &self.architecture, |spec| self.dtype(spec), shard_bytes)
    }

    pub fn write_sharded(&self, folder: &Path) -> Manifest {
        let mut writer = self.writer(folder, 100_000).unwrap();
        for spec in self.architecture.tensors() {
            writer.write_rows(&spec, &self.read(&spec).unwrap()).unwrap();
        }
        writer.finish(description(), &self.files, false).unwrap();
        Manifest::read(folder).unwrap()
    }
}

impl TensorSource for RandomModel {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.tensors[&spec.name].0
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let (dtype, bytes) = &self.tensors[&spec.name];
        let row_bytes = dtype.row_bytes(spec.columns());
        Ok(Cow::Borrowed(&bytes[rows.start * row_bytes..rows.end * row_bytes]))
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.files.get(name).cloned())
    }
}

pub fn description() -> Description {
    let logits = vec![TopLogits { tokens: vec![3], logits: vec![0.1] }];
    let fingerprint = Fingerprint { tokens: vec![1], logits, ..Fingerprint::default() };
    Description { provenance: Provenance::default(), notes: BTreeMap::new(), quality: None, fingerprint }
}

/// A temporary folder, and a free name in it.
pub fn scratch() -> (TempDir, PathBuf) {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("model");
    (parent, folder)
}

pub fn written(seed: u64) -> (TempDir, PathBuf) {
    let (parent, folder) = scratch();
    assert_eq!(RandomModel::new(seed).write(&folder, false).unwrap(), Outcome::Written);
    (parent, folder)
}

pub fn names(folder: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(name).collect();
    names.sort();
    names
}

pub fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    names(folder).into_iter().map(|name| (name.clone(), fs::read(folder.join(name)).unwrap())).collect()
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Checks that the call failed with every one of `parts` and a closing hint, and gives the message.
#[track_caller]
pub fn refused<T>(result: Result<T>, parts: &[&str]) -> String {
    let message = format!("{:#}", result.err().expect("the call succeeded"));
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
    assert!(message.lines().last().unwrap().starts_with("hint: "), "no hint in: {message}");
    message
}
