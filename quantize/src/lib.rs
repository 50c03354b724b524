//! The pipeline that makes an artifact: calibration, bit allocation, rounding and evaluation.
#![allow(unused)]

mod job;
mod progress;
mod recipe;

use std::sync::Arc;

use anyhow::{Result, bail};
use qconv_format::{Quality, TensorSource};
use qconv_kernels::Device;

pub use job::{EvaluationText, Job, Plan, Report};
pub use progress::{Event, Progress, Stage};
pub use recipe::{Effort, Recipe, SetRule, Target, WrongCall};

// `calibrate(job: &Job) -> Result<qconv_convert::Imatrix>` follows with that type.

pub fn convert(job: &Job) -> Result<Report> {
    bail!("not built yet")
}

pub fn plan(job: &Job) -> Result<Plan> {
    bail!("not built yet")
}

pub fn quantize(job: &Job) -> Result<Report> {
    bail!("not built yet")
}

pub fn evaluate(
    device: &Arc<dyn Device>,
    model: &dyn TensorSource,
    base: &dyn TensorSource,
    text: &EvaluationText,
    progress: &Progress,
) -> Result<Quality> {
    bail!("not built yet")
}
