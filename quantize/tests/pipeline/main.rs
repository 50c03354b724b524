//! Whole jobs on small models.

mod budgets;
mod changes;
mod damage;
mod evaluation;
mod extremes;
mod gpus;
mod idle;
mod imatrix;
mod ladders;
mod pruned;
mod quality;
mod resume;
mod room;
mod traffic;
mod trellis;

use std::borrow::Cow;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use qconv_convert::Checkpoint;
use qconv_convert::synthetic::{Synthetic, tiny_moe};
use qconv_format::{Architecture, LayerKind, Manifest, Provenance, Quality, TensorSource, TensorSpec};
use qconv_kernels::{Cpu, DType, blocks};
use qconv_quantize::{Codec, Effort, EvaluationText, Event, Job, Quantization, Recipe, Target, evaluate, quantize};
use tempfile::TempDir;

type Source = Arc<dyn TensorSource>;

fn checkpoint(folder: &Path) -> Source {
    Arc::new(Checkpoint::open(folder).unwrap())
}

fn fixture() -> Source {
    checkpoint(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-dense"))
}

fn shared(model: &str) -> Source {
    checkpoint(&PathBuf::from(std::env::var_os("QCONV_SHARED").expect("set QCONV_SHARED")).join("models").join(model))
}

fn random(architecture: Architecture) -> Source {
    Arc::new(Synthetic::new(architecture, 1))
}

/// A model with one of every kind of layer and tensor.
fn everything() -> Source {
    random(Architecture { layers: vec![LayerKind::DeltaNet, LayerKind::Attention], ..tiny_moe() })
}

/// A job with little text, in a folder of its own, that keeps its events.
struct Trial {
    job: Job,
    events: Arc<Mutex<Vec<Event>>>,
    folder: TempDir,
}

impl Trial {
    fn new(source: Source, target: Target, effort: Effort) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let events = Arc::new(Mutex::new(Vec::new()));
        let log = events.clone();
        let job = Job {
            device: Arc::new(Cpu::new(1)),
            source,
            provenance: Provenance::default(),
            destination: folder.path().join("out"),
            force: false,
            free: Default::default(),
            recipe: Recipe {
                target,
                effort,
                calibration_tokens: Some(320),
                evaluation_chunks: Some(1),
                ..Recipe::default()
            },
            progress: Arc::new(move |event| log.lock().unwrap().push(event)),
        };
        Self { job, events, folder }
    }

    fn run(&self) -> Manifest {
        quantize(&self.job).unwrap().manifest
    }

    fn estimate(&self) -> anyhow::Result<qconv_quantize::ResourceEstimate> {
        Ok(Quantization::new(slice::from_ref(&self.job), &[])?.estimate()?.remove(0))
    }

    /// A model against this job's source, on so many chunks and no long sequence.
    fn measure(&self, model: &dyn TensorSource, chunks: Option<usize>) -> Quality {
        let Job { device, source, progress, .. } = &self.job;
        let text = EvaluationText { chunks, long_context: Some(0), ..EvaluationText::default() };
        evaluate(device, &[model], &**source, &text, progress).unwrap().remove(0)
    }

    fn error(&self) -> String {
        let message = format!("{:#}", quantize(&self.job).map(drop).unwrap_err());
        assert!(message.contains("\nhint: ") && !self.job.destination.exists(), "{message}");
        message
    }

    fn warnings(&self) -> String {
        let events = self.events.lock().unwrap();
        events
            .iter()
            .map(|event| if let Event::Warning(text) = event { format!("{text}\n") } else { String::new() })
            .collect()
    }
}

fn type_of(manifest: &Manifest, name: &str) -> DType {
    manifest.tensors.iter().find(|tensor| tensor.name == name).unwrap().dtype
}

/// A source in which a function changes each row, given its tensor and its number.
struct Edited<F>(Source, F);

impl<F: Fn(&TensorSpec, usize, &mut [f32]) + Send + Sync> TensorSource for Edited<F> {
    fn architecture(&self) -> &Architecture {
        self.0.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.0.dtype(spec)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let mut values = self.0.read_rows_f32(spec, rows.clone())?;
        rows.zip(values.chunks_mut(spec.columns())).for_each(|(row, values)| (self.1)(spec, row, values));
        let encode = if self.dtype(spec) == DType::F32 { blocks::encode_f32 } else { blocks::encode_bf16 };
        Ok(encode(&values).into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.0.file(name)
    }
}

fn edited(source: Source, edit: impl Fn(&TensorSpec, usize, &mut [f32]) + Send + Sync + 'static) -> Source {
    Arc::new(Edited(source, edit))
}
