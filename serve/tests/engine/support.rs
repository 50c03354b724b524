//! Models to test on, and replies read to their end.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use qconv_convert::synthetic::{Synthetic, tiny};
use qconv_convert::{Checkpoint, Outline};
use qconv_error::{Error, Kind};
use qconv_format::{Architecture, Attention, DeltaNet, Family, FeedForward, Role, TensorSource, TensorSpec};
use qconv_kernels::{Cpu, DType, Inference, Precision, Search, Solver};
use qconv_model::{LoadOptions, Model};
use qconv_serve::RequestError;
use qconv_serve::engine::{Draft, Engine, EngineConfig, Event, FinishReason, Reply, Request, Stats, Usage};
use qconv_serve::sampling::{Dry, Logprobs, SamplingParams, Xtc};
use serde::Deserialize;

pub fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-dense")
}

pub fn shared(model: &str) -> PathBuf {
    Path::new(&std::env::var("QCONV_SHARED").expect("QCONV_SHARED names the shared folder")).join("models").join(model)
}

pub fn real_configs() -> PathBuf {
    shared("../reference/qwen35")
}

pub fn real(name: &str) -> Architecture {
    Outline::open(real_configs().join(name)).unwrap().architecture().clone()
}

#[derive(Deserialize)]
pub struct Case {
    pub prompt_ids: Vec<u32>,
    pub completion_ids: Vec<u32>,
    pub mtp: serde_json::Value,
}

pub fn expected<T: serde::de::DeserializeOwned>(folder: &Path, name: &str) -> T {
    serde_json::from_slice(&std::fs::read(folder.join("expected").join(name)).unwrap()).unwrap()
}

/// A source with its large matrices rounded to a mix of block types.
pub struct Quantized<S> {
    source: S,
    type_for: fn(Role) -> DType,
}

impl<S> Quantized<S> {
    pub fn gguf(source: S) -> Self {
        let type_for = |role| match role {
            Role::Embedding | Role::OutputHead => DType::Q6K,
            Role::DeltaOutput | Role::AttentionOutput => DType::Q8_0,
            Role::Down | Role::ExpertDown => DType::Iq4Xs,
            _ => DType::Q4K,
        };
        Self { source, type_for }
    }

    pub fn trellis(source: S) -> Self {
        let type_for = |role| match role {
            Role::Key | Role::Up | Role::ExpertUp => DType::Trellis5,
            _ => DType::Trellis4,
        };
        Self { source, type_for }
    }
}

impl<S: TensorSource> TensorSource for Quantized<S> {
    fn architecture(&self) -> &Architecture {
        self.source.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        let dtype = (self.type_for)(spec.role);
        // A trellis type gets no substitute, which would leave it untested.
        let fitting = [dtype, DType::Q4_0].into_iter().find(|&dtype| dtype.is_trellis() || spec.fits(dtype));
        fitting.filter(|_| spec.role.is_quantizable()).unwrap_or_else(|| self.source.dtype(spec))
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        if !self.dtype(spec).is_quantized() {
            return self.source.read_rows(spec, rows);
        }
        let cpu = Cpu::new(1);
        let weights = cpu.upload(rows.len(), spec.columns(), self.source.read_rows_f32(spec, rows)?);
        Ok(cpu.round(&weights, self.dtype(spec), None, Search::Quick)?.into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.source.file(name)
    }
}

/// A source that has been read once, for loading many times.
pub struct Cached(Architecture, HashMap<String, (DType, Vec<u8>)>);

impl Cached {
    pub fn new(source: impl TensorSource) -> Self {
        let specs = source.architecture().tensors().into_iter();
        let tensors = specs.map(|spec| (spec.name.clone(), (source.dtype(&spec), source.read(&spec).unwrap().into())));
        Self(source.architecture().clone(), tensors.collect())
    }
}

impl TensorSource for Cached {
    fn architecture(&self) -> &Architecture {
        &self.0
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.1[&spec.name].0
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let row_bytes = self.dtype(spec).row_bytes(spec.columns());
        Ok(self.1[&spec.name].1[rows.start * row_bytes..rows.end * row_bytes].into())
    }

    fn file(&self, _: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

pub fn load(source: &dyn TensorSource) -> Arc<Model> {
    load_on(Arc::new(Cpu::new(1)), source)
}

pub fn load_on(device: Arc<dyn Inference>, source: &dyn TensorSource) -> Arc<Model> {
    Arc::new(Model::load(device, source, LoadOptions::default()).unwrap())
}

pub fn load_exact(folder: &Path) -> Arc<Model> {
    let options = LoadOptions { precision: Precision::Full, ..LoadOptions::default() };
    Arc::new(Model::load(Arc::new(Cpu::new(1)), &Checkpoint::open(folder).unwrap(), options).unwrap())
}

/// A random model small enough for thousands of requests.
pub fn miniature(family: Family, vocab_size: usize) -> Synthetic {
    let base = tiny(family);
    let architecture = Architecture {
        hidden_size: 64,
        vocab_size,
        attention: Attention { heads: 2, kv_heads: 1, ..base.attention },
        delta_net: base.delta_net.map(|delta| DeltaNet { key_heads: 1, value_heads: 3, head_size: 32, ..delta }),
        feed_forward: FeedForward::Dense { width: 64 },
        tied_embeddings: false,
        ..base
    };
    Synthetic::new(architecture, 7)
}

pub fn config(draft: Draft) -> EngineConfig {
    EngineConfig { context: Some(2048), draft, prompt_cache_memory: Some(64 << 20), ..EngineConfig::default() }
}

pub fn start(model: &Arc<Model>, config: EngineConfig) -> Engine {
    Engine::start(model.clone(), config).unwrap()
}

/// An engine with nothing that could change a reply.
pub fn plain_engine(model: &Arc<Model>) -> Engine {
    start(model, EngineConfig { parallel: 1, prompt_cache_memory: Some(0), ..config(Draft::Fixed(0)) })
}

pub fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    let sampling = SamplingParams::greedy();
    Request { prompt: prompt.to_vec(), max_tokens: Some(max_tokens), sampling, ..Request::default() }
}

pub fn random_ids(rng: &mut Rng, length: usize) -> Vec<u32> {
    (0..length).map(|_| rng.u32(..30)).collect()
}

/// Greedy, or seeded with some of the penalties and filters.
pub fn random_sampling(rng: &mut Rng) -> SamplingParams {
    let mut sometimes = |on: f32, off: f32| if rng.bool() { on } else { off };
    let seeded = SamplingParams {
        temperature: sometimes(0.6, 1.0),
        top_k: sometimes(20.0, 0.0) as usize,
        top_p: sometimes(0.9, 1.0),
        presence_penalty: sometimes(1.5, 0.0),
        frequency_penalty: sometimes(0.2, 0.0),
        repetition_penalty: sometimes(1.1, 1.0),
        dry: Dry { multiplier: sometimes(0.8, 0.0), ..Dry::default() },
        xtc: Xtc { probability: sometimes(0.3, 0.0), ..Xtc::default() },
        seed: Some(rng.u64(..)),
        ..SamplingParams::default()
    };
    if rng.usize(..3) == 0 { SamplingParams::greedy() } else { seeded }
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    pub usage: Usage,
    pub reason: Option<FinishReason>,
    pub failure: Option<Error>,
}

impl Outcome {
    /// Reads one event; false after the last.
    pub fn advance(&mut self, reply: &mut Reply) -> bool {
        match reply.blocking_recv() {
            Some(Event::Token(token)) => {
                self.tokens.push(token.id);
                self.logprobs.extend(token.logprobs);
                self.usage = token.usage;
            }
            Some(Event::Finished { reason, usage }) => (self.reason, self.usage) = (Some(reason), usage),
            Some(Event::Failed(failure)) => self.failure = Some(failure),
            None => return false,
        }
        true
    }

    pub fn finish(mut self, mut reply: Reply) -> Self {
        while self.advance(&mut reply) {}
        self
    }

    /// Everything that must not depend on how the reply was computed. Log-probabilities show a difference of one bit.
    pub fn content(&self) -> (&[u32], &[Logprobs], Option<FinishReason>, &Option<Error>) {
        (&self.tokens, &self.logprobs, self.reason, &self.failure)
    }
}

pub fn read(reply: Reply) -> Outcome {
    Outcome::default().finish(reply)
}

pub fn run(engine: &Engine, request: &Request) -> Outcome {
    read(engine.submit_one(request.clone()).unwrap())
}

/// Waits until the engine has nothing to do, and checks that only the cache holds memory.
pub fn settle(engine: &Engine) -> Stats {
    loop {
        assert!(engine.is_healthy());
        let stats = engine.stats();
        if stats.running + stats.waiting == 0 {
            for pool in [stats.pages, stats.slots] {
                assert_eq!((pool.running, pool.free + pool.cached), (0, pool.total), "{stats:?}");
            }
            return stats;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub trait SubmitOne {
    fn submit_one(&self, request: Request) -> Result<Reply, RequestError>;
}

impl SubmitOne for Engine {
    fn submit_one(&self, request: Request) -> Result<Reply, RequestError> {
        Ok(self.submit(vec![request])?.remove(0))
    }
}

pub fn error_of(kind: Kind, message: &str, hint: Option<&str>) -> Error {
    Error { kind, message: message.into(), hint: hint.map(String::from) }
}

pub fn non_finite(position: usize) -> Error {
    let message = format!("the model gave non-finite logits at position {position}");
    error_of(Kind::Failed, &message, Some("check the model with `qconv verify`"))
}
