//! `qconv convert`, `calibrate` and `quantize`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use qconv_convert::WithMtpFrom;
use qconv_format::Provenance;
use qconv_quantize::{CardBytes, CardPlan, Effort, Job, Plan, Quantization, Recipe, Report, Target, WrongCall};
use serde_json::json;

use super::{Common, summary};
use crate::arguments::{Calibrate, CalibrationText, Convert, Quantize};
use crate::location::Location;
use crate::output::{Table, note, print_json, warn};
use crate::settings::{self, Previous};
use crate::source::{MTP_FROM, Source};
use crate::{devices, machine, progress, units};

/// Enough to tell how well a borrowed MTP head drafts.
const BORROWED_HEAD_CHUNKS: usize = 8;

pub(super) fn convert(common: &Common, arguments: Convert) -> Result<()> {
    let evaluation_chunks = arguments.mtp_from.as_ref().map(|_| BORROWED_HEAD_CHUNKS);
    let (source, job) =
        job(common, arguments, Source::open, "exact", Recipe { evaluation_chunks, ..Recipe::default() })?;
    note(format_args!("converting on {}", job.device.name()));
    finish(common, &source, &job, qconv_quantize::convert(&job)?)
}

pub(super) fn calibrate(common: &Common, Calibrate { source, text, output, force }: Calibrate) -> Result<()> {
    let path = output.to_string_lossy().into_owned();
    let arguments = Convert { source, output: Some(output), mtp_from: None, force };
    let (source, mut job) = job(common, arguments, Source::open, "imatrix", recipe_for(text))?;
    job.device = common.worker(CardBytes::to_calibrate(&*job.source, &job.recipe))?;
    note(format_args!("calibrating on {}", job.device.name()));
    let imatrix = qconv_quantize::calibrate(&job)?;
    Previous { source: Some(source.location), model: None }.save();
    let tensors = imatrix.entries.len();
    let tokens =
        imatrix.entries.values().filter(|entry| entry.counts.len() == 1).map(|entry| entry.counts[0] as u64).max();
    if common.json {
        return print_json(&json!({"path": path, "tensors": tensors, "tokens": tokens}));
    }
    Table::default().add("path", path).add("tensors", tensors).add("tokens", tokens.unwrap_or(0)).print()
}

pub(super) fn quantize(common: &Common, arguments: Quantize) -> Result<()> {
    let Quantize { artifact, bits, size, dtype, fit, set, text, imatrix, effort, eval_chunks, dry_run, serving } =
        arguments;
    if !fit && (serving.context.is_some() || !serving.cards.gpu_memory.is_empty()) {
        bail!(WrongCall("--gpu-memory and --context describe the server that --fit is for\nhint: add --fit".into()));
    }
    let (target, mut label) = match (bits, size, dtype) {
        (Some(bits), ..) => (Target::Bits(bits), format!("{bits}bit")),
        (_, Some(bytes), _) => (Target::Size(bytes), units::size(bytes).replace(' ', "")),
        (.., Some(dtype)) => (Target::Type(dtype), dtype.to_string()),
        _ => (Target::Default, if fit { "fit" } else { "default" }.into()),
    };
    if effort != Effort::default() {
        label += &format!("-{effort}");
    }
    let recipe = Recipe { target, set, imatrix, effort, evaluation_chunks: eval_chunks, ..recipe_for(text) };
    let (source, mut job) =
        job(common, artifact, if dry_run { Source::open_outline } else { Source::open }, &label, recipe)?;
    if fit {
        job.recipe.target = Target::Bits(super::plan::fitting_bits(common, &serving, job.source.architecture())?);
    }
    let workers = common.workers(CardBytes::to_quantize(&*job.source, &job.recipe)?, dry_run)?;
    let names = workers.iter().map(|device| device.name()).collect::<Vec<_>>().join(" + ");
    job.device = workers[0].clone();
    let quantization = Quantization::new(&job, &workers[1..])?;
    let estimate = quantization.plan()?;
    let plan = &estimate.plan;
    warn_of_shortages(&job, plan);
    if dry_run {
        return print_plan(common, &job, &estimate, &names, source.missing_bytes());
    }
    if !plan.already_there {
        let (size, time) = (units::size(plan.language_bytes), units::time(estimate.time(common.threads)));
        note(format_args!("quantizing to {size} on {names}, which takes about {time}"));
    }
    finish(common, &source, &job, quantization.run()?)
}

fn recipe_for(CalibrationText { calibration, calibration_tokens, calibration_length }: CalibrationText) -> Recipe {
    Recipe { calibration, calibration_tokens, sequence_length: calibration_length, ..Recipe::default() }
}

/// A job on the CPU. `label` tells the default output from others of the same source.
fn job(
    common: &Common,
    arguments: Convert,
    open: fn(Location) -> Result<Source>,
    label: &str,
    recipe: Recipe,
) -> Result<(Source, Job)> {
    let source = open(settings::source(arguments.source.as_deref())?)?;
    let donor = arguments.mtp_from.map(|donor| source.open_donor(Location::parse(&donor)?)).transpose()?;
    let mut tensors = source.tensors();
    if let Some(donor) = &donor {
        tensors = Arc::new(WithMtpFrom::new(tensors, donor.tensors())?);
    }
    // Before the hashing, which takes minutes for a large folder.
    recipe.check(&*tensors)?;
    let default_output = || -> Result<PathBuf> {
        Ok(settings::home()?.join("models").join(format!("{}-{label}", source.name().replace('/', "--"))))
    };
    let destination = arguments.output.map_or_else(default_output, Ok)?;
    let is_destination = |input: &Source| Location::folder(&destination).is_ok_and(|output| output == input.location);
    if is_destination(&source) || donor.as_ref().is_some_and(is_destination) {
        let shown = destination.display();
        bail!(WrongCall(format!("`{shown}` is an input of this command\nhint: choose another output")));
    }
    let mut provenance = source.provenance_for(&destination)?;
    if let Some(Provenance { repository, commit, source_files, .. }) =
        donor.map(|donor| donor.provenance_for(&destination)).transpose()?
    {
        let origin = json!({"repository": repository, "commit": commit, "source_files": source_files});
        provenance.recipe.insert(MTP_FROM.into(), origin);
    }
    let (device, force, progress) = (common.cpu(), arguments.force, progress::job());
    Ok((source, Job { device, source: tensors, provenance, destination, force, recipe, progress }))
}

fn finish(common: &Common, source: &Source, job: &Job, Report { manifest, already_there }: Report) -> Result<()> {
    let model = Location::folder(&job.destination)?;
    if already_there {
        note(format_args!("{model} is already there, and whole"));
    }
    devices::repeat_fallback_warning();
    let path = model.to_string();
    Previous { source: Some(source.location.clone()), model: Some(model) }.save();
    if !common.json {
        return summary::of_artifact(&path, &manifest).print();
    }
    print_json(&json!({
        "path": path,
        "already_there": already_there,
        "language_bytes": manifest.language_bytes(),
        "vision_bytes": manifest.vision_bytes(),
        "bits_per_weight": manifest.bits_per_weight(),
        "calibration": manifest.provenance.calibration,
        "quality": manifest.quality,
    }))
}

/// Only a warning: the needs are estimates, and a job that fails keeps its finished layers.
fn warn_of_shortages(job: &Job, plan: &Plan) {
    let disk = ("disk space", plan.disk_bytes, machine::free_disk(&job.destination));
    for (what, needed, free) in [("memory", plan.memory_bytes, machine::free_memory()), disk] {
        if let Some(free) = free.filter(|&free| free < needed && !plan.already_there) {
            warn(format_args!("this needs about {} of {what}, and {} is free", units::size(needed), units::size(free)));
        }
    }
}

fn print_plan(common: &Common, job: &Job, estimate: &CardPlan, devices: &str, download_bytes: u64) -> Result<()> {
    let plan = &estimate.plan;
    plan.warnings.iter().for_each(warn);
    if common.json {
        let mut fields = serde_json::to_value(estimate)?;
        fields["download_bytes"] = download_bytes.into();
        return print_json(&fields);
    }
    let mut table = Table::default();
    table.add("path", job.destination.display());
    summary::add_sizes(&mut table, plan.language_bytes, plan.bits_per_weight, plan.vision_bytes);
    let types = summary::type_counts(&plan.types);
    table
        .add("types", if types.is_empty() { "chosen by measured sensitivity" } else { &types })
        .add("calibration", summary::calibration_amount(plan.calibration_tokens, plan.tokens_per_column))
        .add("memory", format_args!("about {}", units::size(plan.memory_bytes)))
        .add("card memory", format_args!("about {}", units::size(estimate.card_bytes)))
        .add("disk", format_args!("about {}", units::size(plan.disk_bytes)));
    if download_bytes > 0 {
        table.add("download", units::size(download_bytes));
    }
    match plan.already_there {
        true => table.add("time", "none: the artifact is already there"),
        false => table.add("time", format_args!("about {} on {devices}", units::time(estimate.time(common.threads)))),
    }
    .print()
}
