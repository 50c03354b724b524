//! Estimates what a job needs, from shapes alone.

use std::collections::BTreeMap;

use anyhow::Result;
use qconv_format::{Architecture, FeedForward, Role, Section, TensorSpec};
use qconv_kernels::DType;

use crate::sensitivity::probe_tokens;
use crate::setup::{Setup, count, existing, widest};
use crate::tape::MAX_BYTES_IN_MEMORY;
use crate::tensors::{language_sections, matrices};
use crate::text::ScoredText;
use crate::{Effort, Job, Plan};

// What one core does in a second, all overheads included.
const FLOAT_PRODUCTS: f64 = 24e9;
const BLOCK_PRODUCTS: f64 = 36e9;
const WEIGHTS_ROUNDED: f64 = 15e6;
const WEIGHTS_ROUNDED_QUICKLY: f64 = 50e6;

/// The program, its tokenizer and the slabs of a tensor.
const BASE_MEMORY: usize = 400 << 20;

/// Checks a job as [`quantize`](crate::quantize) would and says what it will make and need. Writes nothing.
pub fn plan(job: &Job) -> Result<Plan> {
    let (setup, source) = (Setup::new(job)?, &*job.source);
    let already_there = existing(job, &setup.provenance)?.is_some();
    let (architecture, layout, effort) = (source.architecture(), &setup.layout, job.recipe.effort);
    let vision = architecture.section_tensors(Section::Vision);
    let vision_bytes = vision.iter().map(|spec| spec.bytes(source.dtype(spec)) as u64).sum();
    let mut types = BTreeMap::new();
    if layout.open.is_empty() {
        layout.settled.values().for_each(|choice| *types.entry(choice.dtype).or_default() += 1);
    }
    let (memory, scratch) = space(architecture, &setup, effort);
    let evaluated = count(&ScoredText::held_out(source, job.recipe.evaluation_chunks)?.sequences);
    let specs = language_sections(architecture).into_iter().flat_map(|section| matrices(architecture, section));
    Ok(Plan {
        language_bytes: layout.bytes,
        vision_bytes,
        bits_per_weight: layout.bits(layout.bytes),
        types,
        calibration_tokens: setup.calibration.tokens,
        tokens_per_column: setup.calibration.tokens_per_column,
        memory_bytes: memory as u64,
        disk_bytes: layout.bytes + (layout.bytes + vision_bytes).max(scratch as u64),
        core_seconds: specs.map(|spec| seconds(architecture, &spec, &setup, effort, evaluated)).sum(),
        already_there,
        warnings: setup.warnings,
    })
}

/// Bytes of memory, and bytes of disk beside the finished tensors.
fn space(architecture: &Architecture, setup: &Setup, effort: Effort) -> (usize, usize) {
    let (tokens, hidden, widest) = (count(&setup.sequences), architecture.hidden_size, widest(architecture));
    let streams = if effort == Effort::Fast { 1 } else { 2 };
    let mut widths = vec![hidden; streams];
    let mut statistics = 0;
    if effort != Effort::Fast {
        statistics = 4 * widest * (2 * widest + hidden);
        widths.extend(match architecture.feed_forward {
            FeedForward::Dense { .. } => vec![widest],
            FeedForward::Experts { active, width, shared_width, .. } => {
                [hidden, shared_width, active * width].repeat(2)
            }
        });
    }
    let (spilled, held): (Vec<usize>, Vec<usize>) =
        widths.iter().map(|width| 4 * tokens * width).partition(|&bytes| bytes > MAX_BYTES_IN_MEMORY);

    let loaded = |spec: &TensorSpec| {
        let stays_narrow = effort == Effort::Fast || spec.weight_shape().experts > 1;
        spec.bytes(if stays_narrow { DType::Bf16 } else { DType::F32 })
    };
    let layer = |index| {
        let sizes: Vec<usize> = matrices(architecture, Section::Layer(index)).iter().map(loaded).collect();
        sizes.iter().sum::<usize>() + sizes.iter().max().unwrap_or(&0)
    };
    let weights = (0..architecture.layers.len()).map(layer).max().unwrap_or(0);
    let batch = 4 * setup.sequences.iter().map(Vec::len).max().unwrap_or(0).max(1024) * (3 * widest + 6 * hidden);
    let snapshots = 3 * streams * 4 * tokens * hidden;
    (BASE_MEMORY + weights + statistics + batch + held.iter().sum::<usize>(), snapshots + spilled.iter().sum::<usize>())
}

fn seconds(architecture: &Architecture, spec: &TensorSpec, setup: &Setup, effort: Effort, evaluated: usize) -> f64 {
    let shape = spec.weight_shape();
    let (experts, rows, columns) = (shape.experts as f64, shape.rows as f64, shape.columns as f64);
    let active = match architecture.feed_forward {
        FeedForward::Experts { active, .. } if shape.experts > 1 => active as f64,
        _ => 1.0,
    };
    let (weights, is_head) = (experts * rows * columns, *spec == architecture.head());
    let rounding = weights / WEIGHTS_ROUNDED * if effort == Effort::Max { 4.0 } else { 1.0 };
    if spec.role == Role::Embedding && !is_head {
        return rounding;
    }
    let [float, block] = [FLOAT_PRODUCTS, BLOCK_PRODUCTS].map(|rate| active * rows * columns / rate);
    let mut total = rounding + evaluated as f64 * (float + block);
    if !setup.layout.open.is_empty() {
        let surveyed = count(&setup.survey) as f64 * (float + 2.0 * block);
        total += 2.0 * weights / WEIGHTS_ROUNDED_QUICKLY + surveyed + 6.0 * probe_tokens(effort) as f64 * float;
    }
    if !is_head {
        total += setup.importance_text(effort).map_or(0, count) as f64 * float;
    }
    if effort != Effort::Fast {
        let tokens = count(&setup.sequences) as f64;
        let shares_input = matches!(spec.role, Role::Key | Role::Value | Role::DeltaGate | Role::Up | Role::ExpertUp);
        let statistics =
            tokens * active * columns * (columns / 2.0 + rows.min(columns)) + experts * columns.powi(3) / 3.0;
        total += (if shares_input { 0.0 } else { statistics } + 2.0 * weights * columns) / FLOAT_PRODUCTS;
        total += if is_head { 0.0 } else { tokens * (float + block) };
    }
    total
}
