//! Estimates what a job needs, from shapes alone.

mod gpu;
mod host;

use std::collections::BTreeMap;
use std::time::Duration;

use qconv_error::Result;
use qconv_format::{Architecture, FeedForward, Role, TensorSpec};
use qconv_kernels::DType;
use qconv_model::streaming::language_sections;
use serde::Serialize;

use crate::allocation::{Budget, probe_tokens};
use crate::forward::Input;
use crate::nearest::Nearest;
use crate::setup::{Setup, count, existing};
use crate::tensors::{host_section, matrices};
use crate::text::ScoredText;
use crate::{Effort, Job};
pub use gpu::GpuBytes;
pub(crate) use host::HostBytes;
pub use host::require_room_to_evaluate;
use host::vision_bytes;

/// What [`quantize`](crate::quantize) would make and need. Memory, disk and time are estimates.
#[derive(Clone, Debug, Serialize)]
pub struct ResourceEstimate {
    /// Tensor bytes of the language model, MTP head included. A budget is met to within 1% below this.
    pub language_bytes: u64,
    pub vision_bytes: u64,
    pub bits_per_weight: f64,
    /// How many large matrices get each type; empty when that is still to be measured.
    pub types: BTreeMap<DType, usize>,
    pub calibration_tokens: usize,
    /// Calibration tokens for each column of the widest matrix.
    pub tokens_per_column: f64,
    pub memory_bytes: u64,
    /// The artifact and the work folder at their largest, less what an interrupted run has already written.
    pub disk_bytes: u64,
    /// The time on one processor core.
    pub core_seconds: f64,
    /// Whether the destination already holds this job's artifact, though it may yet prove damaged.
    pub already_there: bool,
    /// What the job will warn of as it starts.
    pub warnings: Vec<String>,
    /// What the job takes of a GPU, or would if it ran on one. See [`GpuBytes::lead`].
    #[serde(rename = "card_bytes")]
    pub gpu_bytes: u64,
    /// The time on the job's GPUs, if it runs on GPUs.
    #[serde(rename = "card_seconds")]
    pub gpu_seconds: Option<f64>,
}

/// What a device does in a second, all overheads included.
struct Rates {
    float_products: f64,
    block_products: f64,
    weights_rounded: f64,
    weights_rounded_quickly: f64,
    /// Values that the host decodes, checks and hands over, which a processor's other rates already count.
    values_moved: f64,
}

const CORE: Rates = Rates {
    float_products: 24e9,
    block_products: 36e9,
    weights_rounded: 15e6,
    weights_rounded_quickly: 50e6,
    values_moved: f64::INFINITY,
};

/// Assumed, not measured: about half of an RTX 3060's peak in `f32`, and one core to feed it.
const GPU: Rates = Rates {
    float_products: 3e12,
    block_products: 8e12,
    weights_rounded: 300e6,
    weights_rounded_quickly: 1e9,
    values_moved: 400e6,
};

/// Weights that a core reads, rounds to nearest, hashes and writes in a second.
const WEIGHTS_COPIED: f64 = 80e6;

impl ResourceEstimate {
    /// About how long the job takes on its GPUs, or else on a processor with this many threads.
    pub fn time(&self, threads: usize) -> Duration {
        Duration::from_secs_f64(self.gpu_seconds.unwrap_or(self.core_seconds / threads.max(1) as f64))
    }

    pub(crate) fn new(job: &Job, setup: &Setup, devices: usize) -> Result<Self> {
        let source = &*job.source;
        let already_there = existing(job, &setup.provenance, Some(&setup.calibration))?.is_some();
        let architecture = source.architecture();
        let budget = &setup.budget;
        let effort = job.recipe.effort;
        let needs = HostBytes::to_quantize(job, setup)?;
        let evaluated = count(&ScoredText::held_out(source, job.recipe.evaluation_chunks)?.sequences);
        let specs = language_sections(architecture).into_iter().flat_map(|section| matrices(architecture, section));
        let specs: Vec<TensorSpec> = specs.collect();
        let time = |rates, devices| {
            let clock = Clock { architecture, setup, effort, evaluated, rates, devices };
            specs.iter().map(|spec| clock.seconds(spec)).sum()
        };
        Ok(Self {
            language_bytes: budget.bytes,
            vision_bytes: vision_bytes(source),
            bits_per_weight: budget.bits(budget.bytes),
            types: type_counts(budget),
            calibration_tokens: setup.calibration.tokens,
            tokens_per_column: setup.calibration.tokens_per_column,
            memory_bytes: needs.memory,
            disk_bytes: needs.disk,
            core_seconds: time(CORE, 1),
            already_there,
            warnings: setup.warnings.clone(),
            gpu_bytes: GpuBytes::to_quantize(source, &job.recipe)?.lead as u64,
            gpu_seconds: job.is_on_gpu().then(|| time(GPU, devices)),
        })
    }

    pub(crate) fn without_calibration(job: &Job, model: &Nearest) -> Result<Self> {
        let source = &*job.source;
        let budget = &model.budget;
        let needs = HostBytes::to_copy(job, model);
        let held_out =
            job.recipe.evaluation_chunks.map(|chunks| ScoredText::held_out(source, Some(chunks))).transpose()?;
        let products = held_out.map_or(0, |text| count(&text.sequences)) as f64 * budget.weights as f64;
        let time = |rates: Rates| {
            budget.weights as f64 / WEIGHTS_COPIED + products / rates.float_products + products / rates.block_products
        };
        Ok(Self {
            language_bytes: budget.bytes,
            vision_bytes: vision_bytes(source),
            bits_per_weight: budget.bits(budget.bytes),
            types: type_counts(budget),
            calibration_tokens: 0,
            tokens_per_column: 0.0,
            memory_bytes: needs.memory,
            disk_bytes: needs.disk,
            core_seconds: time(CORE),
            already_there: existing(job, &model.provenance, None)?.is_some(),
            warnings: budget.warnings.clone(),
            gpu_bytes: GpuBytes::to_quantize(source, &job.recipe)?.lead as u64,
            gpu_seconds: job.is_on_gpu().then(|| time(GPU)),
        })
    }
}

fn type_counts(budget: &Budget) -> BTreeMap<DType, usize> {
    let mut types = BTreeMap::new();
    if budget.open.is_empty() {
        budget.settled.values().for_each(|choice| *types.entry(choice.dtype).or_default() += 1);
    }
    types
}

/// Times one job on one kind of device.
struct Clock<'a> {
    architecture: &'a Architecture,
    setup: &'a Setup,
    effort: Effort,
    /// Tokens of the closing evaluation.
    evaluated: usize,
    rates: Rates,
    devices: usize,
}

impl Clock<'_> {
    fn seconds(&self, spec: &TensorSpec) -> f64 {
        let Self { architecture, setup, effort, evaluated, ref rates, devices } = *self;
        let shape = spec.weight_shape();
        let experts = shape.experts as f64;
        let rows = shape.rows as f64;
        let columns = shape.columns as f64;
        let active = match architecture.feed_forward {
            FeedForward::Experts { active, .. } if shape.experts > 1 => active as f64,
            _ => 1.0,
        };
        let weights = experts * rows * columns;
        let is_head = *spec == architecture.head();
        let shared_weights = weights / devices as f64;
        let handed_over = weights / rates.values_moved;
        let searches = if effort == Effort::Max { 4.0 } else { 1.0 };
        let rounding = searches * shared_weights / rates.weights_rounded + handed_over;
        if spec.role == Role::Embedding && !is_head {
            return rounding;
        }
        let [float, block] = [rates.float_products, rates.block_products].map(|rate| active * rows * columns / rate);
        let mut total = rounding + evaluated as f64 * (float + block) + 2.0 * handed_over;
        if !setup.budget.open.is_empty() {
            let surveyed = count(&setup.survey) as f64 * (float + 2.0 * block);
            total += 2.0 * shared_weights / rates.weights_rounded_quickly + 5.0 * handed_over;
            total += surveyed + 6.0 * probe_tokens(effort) as f64 * float;
        }
        if !is_head {
            total += setup.importance_text(effort).map_or(0, count) as f64 * float;
        }
        if effort != Effort::Fast {
            let tokens = count(&setup.sequences) as f64;
            let readers =
                Input::of(spec.role).map(|input| input.matrices(architecture, host_section(architecture, spec)));
            if readers.is_some_and(|readers| readers.first() == Some(spec)) {
                let sums = tokens * active * columns * (columns / 2.0 + rows.min(columns));
                let statistics = (sums + experts * columns.powi(3) / 3.0) / rates.float_products;
                total +=
                    statistics / experts.min(devices as f64) + 4.0 * tokens * active * columns / rates.values_moved;
            }
            total += 2.0 * shared_weights * columns / rates.float_products + 2.0 * handed_over;
            total += if is_head { 0.0 } else { tokens * (float + block) };
        }
        total
    }
}
