//! The memory and the disk space that a job takes on the host, from shapes alone.

use qconv_error::Result;
use qconv_format::{Architecture, FeedForward, Free, Section, TensorSource, TensorSpec, bytes_in, partial_path};
use qconv_kernels::{DType, Device};

use crate::forward::{BATCH_TOKENS, MAX_BYTES_IN_MEMORY};
use crate::ladder::Ladder;
use crate::setup::{Setup, count, existing, widest};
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
        let activations = Activations::new(job, setup, Effort::Fast, 1);
        let memory = (weights_held(job) + activations.held) as u64;
        let saved = Work::bytes(&job.destination, &setup.identity(job))?;
        Ok(Self { memory, disk: still_to_write(job, activations.on_disk as u64, saved) })
    }

    /// Sizes that are already there count as if they were not, apart from their own bytes.
    pub fn to_quantize(ladder: &Ladder) -> Result<Self> {
        let job = &ladder.jobs[0];
        let setup = &ladder.setups[0];
        let architecture = job.source.architecture();
        let effort = job.recipe.effort;
        let activations = Activations::new(job, setup, effort, ladder.jobs.len());
        let hidden = architecture.hidden_size;
        let widest = widest(architecture);
        let budgets = ladder.setups.iter().map(|setup| setup.budget.bytes);
        let largest = budgets.clone().max().unwrap_or(0);
        // Beside the source's layer there is one size's, or a trial's.
        let bits = setup.budget.bits(largest).max(8.5);
        let weights = weights_held(job) as f64 * if job.is_on_gpu() { 1.0 } else { 1.0 + bits / 16.0 };
        let statistics = if effort == Effort::Fast || job.is_on_gpu() { 0 } else { 4 * widest * (2 * widest + hidden) };
        let longest = setup.sequences.iter().map(Vec::len).max().unwrap_or(0);
        let batch = 4 * longest.max(BATCH_TOKENS) * (3 * widest + 6 * hidden);
        // A size's part of the work goes once its artifact is written.
        let towers = ladder.jobs.len() as u64 * vision_bytes(&*job.source);
        let disk = budgets.sum::<u64>() + (largest + towers).max(activations.on_disk as u64);
        let mut saved = Work::bytes(&job.destination, &ladder.identity())?;
        for (job, setup) in ladder.jobs.iter().zip(&ladder.setups) {
            let found = existing(job, &setup.provenance, Some(&setup.calibration))?;
            saved += found.map_or(0, |found| found.language_bytes() + found.vision_bytes());
        }
        Ok(Self {
            memory: (BASE_MEMORY + weights as usize + statistics + batch + activations.held) as u64,
            disk: still_to_write(job, disk, saved),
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

/// The source's weights that a pass over the calibration text holds. For a GPU, the next layer is read ahead.
fn weights_held(job: &Job) -> usize {
    let layer = layer_bytes(job.source.architecture(), false, |spec| job.source.dtype(spec));
    if job.is_on_gpu() { 2 * layer } else { layer }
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
    /// As if no GPU had memory to spare for them.
    fn new(job: &Job, setup: &Setup, effort: Effort, sizes: usize) -> Self {
        let architecture = job.source.architecture();
        let tokens = count(&setup.sequences);
        let hidden = architecture.hidden_size;
        let streams = if effort == Effort::Fast { 1 } else { 1 + sizes };
        let mut widths = vec![hidden; streams];
        if effort != Effort::Fast {
            widths.extend(match architecture.feed_forward {
                // The input of the MTP head's projection.
                FeedForward::Dense { .. } if job.is_on_gpu() => vec![2 * hidden],
                FeedForward::Dense { .. } => vec![widest(architecture)],
                FeedForward::Experts { active, width, shared_width, .. } => {
                    [hidden, shared_width, active * width].repeat(2)
                }
            });
        }
        let (spilled, held): (Vec<usize>, Vec<usize>) =
            widths.iter().map(|width| 4 * tokens * width).partition(|&bytes| bytes > MAX_BYTES_IN_MEMORY);
        // Measuring sensitivity comes first, and ends with a short stream for each layer.
        let is_surveyed = effort != Effort::Fast && !setup.budget.open.is_empty();
        let surveyed =
            if is_surveyed { 4 * (2 + architecture.layers.len()) * count(&setup.survey) * hidden } else { 0 };
        let snapshots = 3 * surveyed.max(streams * 4 * tokens * hidden);
        Self { held: surveyed.max(held.iter().sum()), on_disk: snapshots + spilled.iter().sum::<usize>() }
    }
}
