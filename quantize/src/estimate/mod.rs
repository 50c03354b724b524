//! Estimates what a job needs, from shapes alone.

mod gpu;
mod host;
mod rates;
mod time;

use std::collections::BTreeMap;
use std::time::Duration;

use qconv_error::Result;
use qconv_kernels::DType;
use serde::Serialize;

use crate::Job;
use crate::allocation::Budget;
use crate::ladder::Ladder;
use crate::nearest::Nearest;
use crate::setup::existing;
pub use gpu::GpuBytes;
pub(crate) use host::HostBytes;
pub use host::require_room_to_evaluate;
use host::vision_bytes;
use time::Workload;

/// What [`quantize`](crate::quantize) would make and need. Memory, disk and time are estimates, and in a ladder
/// they are those of all its sizes together.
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
    /// The time on the job's devices, whichever they are.
    pub seconds: f64,
}

impl ResourceEstimate {
    pub fn time(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    pub(crate) fn of_ladder(ladder: &Ladder, devices: usize) -> Result<Vec<Self>> {
        let mut missing = Vec::new();
        let mut gpu_bytes = 0;
        for (job, setup) in ladder.jobs.iter().zip(&ladder.setups) {
            missing.push(existing(job, &setup.provenance, Some(&setup.calibration))?.is_none());
            gpu_bytes = GpuBytes::to_quantize(&*job.source, &job.recipe)?.lead.max(gpu_bytes);
        }
        let job = &ladder.jobs[0];
        let to_make = ladder.setups.iter().zip(&missing).filter(|&(_, &is_missing)| is_missing);
        let workload = Workload::of_ladder(job, &Vec::from_iter(to_make.map(|(setup, _)| setup)), devices)?;
        let whole = Self::of_job(job, &ladder.setups[0].budget, &HostBytes::to_quantize(ladder)?, gpu_bytes, &workload);
        let of_size = |(setup, is_missing): (&crate::setup::Setup, bool)| Self {
            language_bytes: setup.budget.bytes,
            bits_per_weight: setup.budget.bits(setup.budget.bytes),
            types: type_counts(&setup.budget),
            calibration_tokens: setup.calibration.tokens,
            tokens_per_column: setup.calibration.tokens_per_column,
            already_there: !is_missing,
            warnings: setup.warnings.clone(),
            ..whole.clone()
        };
        Ok(ladder.setups.iter().zip(missing).map(of_size).collect())
    }

    pub(crate) fn without_calibration(job: &Job, model: &Nearest) -> Result<Self> {
        let gpu_bytes = GpuBytes::to_quantize(&*job.source, &job.recipe)?.lead;
        let workload = Workload::without_calibration(job)?;
        let estimate = Self::of_job(job, &model.budget, &HostBytes::to_copy(job, model), gpu_bytes, &workload);
        Ok(Self { already_there: existing(job, &model.provenance, None)?.is_some(), ..estimate })
    }

    /// With no calibration, and no artifact in place.
    fn of_job(job: &Job, budget: &Budget, needs: &HostBytes, gpu_bytes: usize, workload: &Workload) -> Self {
        let (seconds, core_seconds) = workload.time(job);
        Self {
            language_bytes: budget.bytes,
            vision_bytes: vision_bytes(&*job.source),
            bits_per_weight: budget.bits(budget.bytes),
            types: type_counts(budget),
            calibration_tokens: 0,
            tokens_per_column: 0.0,
            memory_bytes: needs.memory,
            disk_bytes: needs.disk,
            core_seconds,
            already_there: false,
            warnings: budget.warnings.clone(),
            gpu_bytes: gpu_bytes as u64,
            gpu_seconds: job.is_on_gpu().then_some(seconds),
            seconds,
        }
    }
}

fn type_counts(budget: &Budget) -> BTreeMap<DType, usize> {
    let mut types = BTreeMap::new();
    if budget.open.is_empty() {
        budget.settled.values().for_each(|choice| *types.entry(choice.dtype).or_default() += 1);
    }
    types
}
