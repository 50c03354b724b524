//! The memory and the disk space that a job takes on the host, from shapes alone.

use qconv_error::Result;
use qconv_format::{Architecture, FeedForward, Free, Section, TensorSource, TensorSpec, bytes_in, partial_path};
use qconv_kernels::{DType, Device};

use crate::forward::{BATCH_TOKENS, MAX_BYTES_IN_MEMORY};
use crate::setup::{Setup, count, widest};
use crate::tensors::matrices;
use crate::work::Work;
use crate::{Effort, Job};

/// The program, its tokenizer and the slabs of a tensor.
const BASE_MEMORY: usize = 400 << 20;

const ONE_LAYER_HINT: &str = "it holds one layer at a time, so close other programs, or use a larger machine";

/// Bytes at the job's peak.
pub(crate) struct HostBytes {
    pub memory: u64,
    pub disk: u64,
}

impl HostBytes {
    pub fn to_copy(job: &Job, model: &dyn TensorSource) -> Self {
        let artifact = model.architecture().tensors().iter().map(|spec| spec.bytes(model.dtype(spec)) as u64).sum();
        Self { memory: forward_memory(model, job.is_on_gpu()), disk: still_to_write(job, artifact, 0) }
    }

    pub fn to_calibrate(job: &Job, setup: &Setup) -> Result<Self> {
        let activations = Activations::new(job.source.architecture(), setup, Effort::Fast);
        let memory = forward_memory(&*job.source, job.is_on_gpu()) + activations.held as u64;
        Ok(Self { memory, disk: still_to_write(job, activations.on_disk as u64, saved_work(job, setup)?) })
    }

    pub fn to_quantize(job: &Job, setup: &Setup) -> Result<Self> {
        let architecture = job.source.architecture();
        let effort = job.recipe.effort;
        let activations = Activations::new(architecture, setup, effort);
        let hidden = architecture.hidden_size;
        let widest = widest(architecture);
        let stays_narrow = |spec: &TensorSpec| effort == Effort::Fast || spec.weight_shape().experts > 1;
        let dtype = |spec: &TensorSpec| if stays_narrow(spec) { job.source.dtype(spec) } else { DType::F32 };
        let weights = layer_bytes(architecture, job.is_on_gpu(), dtype);
        let statistics = if effort == Effort::Fast || job.is_on_gpu() { 0 } else { 4 * widest * (2 * widest + hidden) };
        let longest = setup.sequences.iter().map(Vec::len).max().unwrap_or(0);
        let batch = 4 * longest.max(BATCH_TOKENS) * (3 * widest + 6 * hidden);
        let rounded = setup.budget.bytes;
        let disk = rounded + (rounded + vision_bytes(&*job.source)).max(activations.on_disk as u64);
        Ok(Self {
            memory: (BASE_MEMORY + weights + statistics + batch + activations.held) as u64,
            disk: still_to_write(job, disk, saved_work(job, setup)?),
        })
    }

    /// For a job that does no more than pass tokens through the model.
    pub fn require(&self, job: &Job) -> Result<()> {
        job.free.require_memory(self.memory, ONE_LAYER_HINT)?;
        job.free.require_disk(self.disk, &job.destination)
    }
}

/// Refuses an evaluation of `base` for whose largest layer there is no memory.
pub fn require_room_to_evaluate(device: &dyn Device, base: &dyn TensorSource, memory: Option<u64>) -> Result<()> {
    Free { memory, disk: None }.require_memory(forward_memory(base, device.memory().is_some()), ONE_LAYER_HINT)
}

pub(super) fn vision_bytes(source: &dyn TensorSource) -> u64 {
    let vision = source.architecture().section_tensors(Section::Vision);
    vision.iter().map(|spec| spec.bytes(source.dtype(spec)) as u64).sum()
}

/// The least with which tokens pass through a model.
fn forward_memory(model: &dyn TensorSource, is_on_gpu: bool) -> u64 {
    layer_bytes(model.architecture(), is_on_gpu, |spec| model.dtype(spec)) as u64
}

/// The largest layer, and one of its matrices on the way there. A GPU takes the layer off the host.
fn layer_bytes(architecture: &Architecture, is_on_gpu: bool, dtype: impl Fn(&TensorSpec) -> DType) -> usize {
    let layer = |index| {
        let specs = matrices(architecture, Section::Layer(index));
        let sizes = specs.iter().map(|spec| spec.bytes(dtype(spec)));
        sizes.clone().max().unwrap_or(0) + if is_on_gpu { 0 } else { sizes.sum() }
    };
    (0..architecture.layers.len()).map(layer).max().unwrap_or(0)
}

fn saved_work(job: &Job, setup: &Setup) -> Result<u64> {
    Work::bytes(&job.destination, &setup.identity(job))
}

/// A half-written output is cleared, and saved work is used.
fn still_to_write(job: &Job, total: u64, saved: u64) -> u64 {
    total.saturating_sub(saved + partial_path(&job.destination).map_or(0, |path| bytes_in(&path)))
}

/// Bytes of the calibration tokens' rows.
struct Activations {
    held: usize,
    on_disk: usize,
}

impl Activations {
    fn new(architecture: &Architecture, setup: &Setup, effort: Effort) -> Self {
        let tokens = count(&setup.sequences);
        let hidden = architecture.hidden_size;
        let streams = if effort == Effort::Fast { 1 } else { 2 };
        let mut widths = vec![hidden; streams];
        if effort != Effort::Fast {
            widths.extend(match architecture.feed_forward {
                FeedForward::Dense { .. } => vec![widest(architecture)],
                FeedForward::Experts { active, width, shared_width, .. } => {
                    [hidden, shared_width, active * width].repeat(2)
                }
            });
        }
        let (spilled, held): (Vec<usize>, Vec<usize>) =
            widths.iter().map(|width| 4 * tokens * width).partition(|&bytes| bytes > MAX_BYTES_IN_MEMORY);
        let snapshots = 3 * streams * 4 * tokens * hidden;
        Self { held: held.iter().sum(), on_disk: snapshots + spilled.iter().sum::<usize>() }
    }
}
