//! `qconv convert`, `calibrate`, `quantize` and `generate`.

use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use qconv_convert::synthetic::Synthetic;
use qconv_error::{Result, bail, invalid};
use qconv_format::{Free, Provenance, TensorSource, size};
use qconv_model::{ChatTemplate, Tokenizer};
use qconv_quantize::{
    Codec, Effort, GpuBytes, Job, Quantization, Recipe, Report, ResourceEstimate, Target, TextSource, trellis_advice,
};
use qconv_runtime::{
    Location, OpenedModel, destination, fitting_bits, free_host_memory, parse_text, prepare_text, store,
};
use serde_json::json;

use super::{Common, summary};
use crate::arguments::{Calibrate, CalibrationText, CompanionFlags, Convert, Generate, Quantize};
use crate::output::{Table, note, warn};
use crate::recipe::{self, RecipeFile};
use crate::settings::{self, Previous};
use crate::{own_program, progress, units};

/// Enough to tell how well a borrowed MTP head drafts.
const BORROWED_HEAD_CHUNKS: usize = 8;

pub(super) fn convert(common: &Common, arguments: Convert) -> Result<()> {
    let evaluation_chunks = arguments.companions.mtp_from.as_ref().map(|_| BORROWED_HEAD_CHUNKS);
    let source = open_source(common, &arguments, false)?;
    let recipe = Recipe { evaluation_chunks, ..Recipe::default() };
    let job = job_from(common, &source, source.tensors.clone(), arguments, "exact", recipe)?;
    note(format_args!("converting on {}", job.device.name()));
    finish(common, &source, &job, qconv_quantize::convert(&job)?)
}

pub(super) fn generate(common: &Common, Generate { shape, layers, output, force }: Generate) -> Result<()> {
    store::record_output(&output);
    destination::check(&output, &[], Some(force))?;
    let path = output.to_string_lossy().into_owned();
    let job = cpu_job(common, Arc::new(Synthetic::new(shape.architecture(Some(layers)), 0)), output, force);
    common.print(json!({"path": path}), summary::of_artifact(&path, &qconv_quantize::convert(&job)?.manifest))
}

pub(super) fn calibrate(
    common: &Common,
    Calibrate { source, adapter, mut text, output, force }: Calibrate,
) -> Result<()> {
    recipe::announce(RecipeFile::for_source(source.as_deref())?.complete_text(&mut text));
    let path = output.to_string_lossy().into_owned();
    let companions = CompanionFlags { adapter, ..CompanionFlags::default() };
    let arguments = Convert { source, output: Some(output), companions, force };
    let (source, mut job) =
        open_job(common, arguments, false, "imatrix", Recipe { effort: Effort::Fast, ..recipe_for(text) })?;
    let bytes = GpuBytes::to_calibrate(&*job.source, &job.recipe);
    let text = prepare_text(slice::from_mut(&mut job), &common.hardware, bytes, false, common)?;
    job.device = common.hardware.for_job(bytes, false, common)?.remove(0);
    note(format_args!("calibrating on {}", job.device.name()));
    let imatrix = qconv_quantize::calibrate(&job)?;
    text.discard()?;
    settings::remember_source(&source.location);
    let tensors = imatrix.entries.len();
    let tokens =
        imatrix.entries.values().filter(|entry| entry.counts.len() == 1).map(|entry| entry.counts[0] as u64).max();
    let fields = json!({"path": path, "tensors": tensors, "tokens": tokens});
    common.print(fields, Table::default().add("path", path).add("tensors", tensors).add("tokens", tokens.unwrap_or(0)))
}

pub(super) fn quantize(common: &Common, mut arguments: Quantize) -> Result<()> {
    RecipeFile::for_source(arguments.artifact.source.as_deref())?.complete(&mut arguments)?;
    let Quantize { artifact, fit, set, text, imatrix, eval_chunks, dry_run, server, .. } = arguments;
    if let Some(flag) = server.given_flag().filter(|_| !fit) {
        bail!(invalid!("{flag} describes the server that --fit is for", hint = "add --fit"));
    }
    let (target, mut label) = match (arguments.bits, arguments.size, arguments.dtype) {
        (Some(bits), ..) => (Target::Bits(bits), format!("{bits}bit")),
        (_, Some(bytes), _) => (Target::Size(bytes), size(bytes).replace(' ', "")),
        (.., Some(dtype)) => (Target::Type(dtype), dtype.to_string()),
        _ => (Target::Default, if fit { "fit" } else { "default" }.into()),
    };
    if let (Some(codec), Some(dtype)) = (arguments.codec, arguments.dtype) {
        codec.check_type(dtype)?;
    }
    let codec = arguments.codec.unwrap_or_default();
    if codec != Codec::default() && arguments.dtype.is_none() {
        label += &format!("-{codec}");
    }
    let effort = arguments.effort.unwrap_or_default();
    if effort != Effort::default() {
        label += &format!("-{effort}");
    }
    let recipe = Recipe { target, codec, set, imatrix, effort, evaluation_chunks: eval_chunks, ..recipe_for(text) };
    let (source, mut job) = open_job(common, artifact, dry_run, &label, recipe)?;
    job.free.memory.take_if(|_| arguments.overcommit);
    if fit {
        let options = server.options(&common.hardware);
        job.recipe.target = Target::Bits(fitting_bits(&*job.source, &job.recipe, &options, common)?);
    }
    let bytes = GpuBytes::to_quantize(&*job.source, &job.recipe)?;
    let text = prepare_text(slice::from_mut(&mut job), &common.hardware, bytes, dry_run, common)?;
    let devices = common.hardware.for_job(bytes, dry_run, common)?;
    let names = devices.iter().map(|device| device.name()).collect::<Vec<_>>().join(" + ");
    job.device = devices[0].clone();
    let quantization = Quantization::new(std::slice::from_ref(&job), &devices[1..])?;
    let estimate = quantization.estimate()?.remove(0);
    let time = units::time(estimate.time());
    let room = if estimate.already_there { Ok(()) } else { quantization.require_room() };
    if dry_run {
        room.unwrap_or_else(warn);
        return print_estimate(common, &job, &estimate, format!("about {time} on {names}"), source.missing_bytes());
    }
    room?;
    if !estimate.already_there {
        note(format_args!("quantizing to {} on {names}, which takes about {time}", size(estimate.language_bytes)));
    }
    let report = quantization.run()?;
    text.discard()?;
    finish(common, &source, &job, report)
}

fn recipe_for(CalibrationText { calibration, calibration_tokens, calibration_length }: CalibrationText) -> Recipe {
    let calibration = calibration.into_iter().map(parse_text).collect();
    Recipe { calibration, calibration_tokens, sequence_length: calibration_length, ..Recipe::default() }
}

/// With the default recipe and no provenance.
fn cpu_job(common: &Common, source: Arc<dyn TensorSource>, destination: PathBuf, force: bool) -> Job {
    let device = common.hardware.cpu();
    let free = Free { memory: free_host_memory(), ..Free::disk_at(&destination) };
    let provenance = Provenance::default();
    Job { device, source, provenance, destination, force, free, recipe: Recipe::default(), progress: progress::job() }
}

fn open_source(common: &Common, arguments: &Convert, dry_run: bool) -> Result<OpenedModel> {
    arguments.output.iter().filter(|_| !dry_run).for_each(|output| store::record_output(output));
    let location = settings::source(arguments.source.as_deref())?;
    let companions = &arguments.companions.read();
    if dry_run {
        OpenedModel::open_for_planning(location, companions, common)
    } else {
        OpenedModel::open(location, None, companions, common)
    }
}

/// A job that calibrates or quantizes.
fn open_job(
    common: &Common,
    arguments: Convert,
    dry_run: bool,
    label: &str,
    recipe: Recipe,
) -> Result<(OpenedModel, Job)> {
    let source = open_source(common, &arguments, dry_run)?;
    let tensors = source.tensors_to_quantize();
    // Before the hashing, which takes minutes for a large folder.
    recipe.check(&*tensors)?;
    let job = job_from(common, &source, tensors, arguments, label, recipe)?;
    Ok((source, job))
}

/// A job on the CPU. `label` tells the default output from others of the same source.
fn job_from(
    common: &Common,
    source: &OpenedModel,
    tensors: Arc<dyn TensorSource>,
    arguments: Convert,
    label: &str,
    recipe: Recipe,
) -> Result<Job> {
    check_text_files(&*tensors)?;
    let name = format!("{}-{label}", source.name().replace(['/', ':'], "--"));
    let destination = arguments.output.map_or_else(|| store::models_folder().map(|models| models.join(name)), Ok)?;
    let mut inputs = source.paths();
    inputs.extend(recipe.calibration.iter().flat_map(TextSource::paths).chain(&recipe.imatrix).cloned());
    destination::check(&destination, &inputs, Some(arguments.force))?;
    let provenance = source.provenance(Some(&destination), common)?;
    Ok(Job { provenance, recipe, ..cpu_job(common, tensors, destination, arguments.force) })
}

/// Refuses a template or a tokenizer that would keep an artifact from being served.
fn check_text_files(source: &dyn TensorSource) -> Result<()> {
    own_program::isolate_templates();
    ChatTemplate::check(source)?;
    source.file("tokenizer.json")?.map_or(Ok(()), |_| Tokenizer::from_source(source).map(drop))
}

fn finish(common: &Common, source: &OpenedModel, job: &Job, Report { manifest, already_there }: Report) -> Result<()> {
    let model = Location::folder(&job.destination)?;
    if already_there {
        note(format_args!("{model} is already there, and whole"));
    }
    common.repeat_fallback_warning();
    summary::warn_of_damage(manifest.quality.as_ref());
    let path = model.to_string();
    Previous { source: Some(source.location.clone()), model: Some(model) }.save();
    let fields = json!({
        "path": path,
        "already_there": already_there,
        "language_bytes": manifest.language_bytes(),
        "vision_bytes": manifest.vision_bytes(),
        "bits_per_weight": manifest.bits_per_weight(),
        "calibration": manifest.provenance.calibration,
        "quality": manifest.quality,
    });
    common.print(fields, summary::of_artifact(&path, &manifest))
}

fn print_estimate(
    common: &Common,
    job: &Job,
    estimate: &ResourceEstimate,
    time: String,
    download_bytes: u64,
) -> Result<()> {
    estimate.warnings.iter().for_each(warn);
    if !job.recipe.has_trellis() {
        trellis_advice(job.source.architecture(), estimate.bits_per_weight).into_iter().for_each(note);
    }
    let mut fields = serde_json::to_value(estimate)?;
    fields["download_bytes"] = download_bytes.into();
    let mut table = Table::default();
    table.add("path", job.destination.display());
    summary::add_sizes(&mut table, estimate.language_bytes, estimate.bits_per_weight, estimate.vision_bytes);
    let types = summary::type_counts(&estimate.types);
    let condition = if estimate.gpu_seconds.is_some() { "" } else { " if it ran on a GPU; on the CPU, none" };
    table
        .add("types", if types.is_empty() { "chosen by measured sensitivity" } else { &types })
        .add("calibration", summary::calibration_amount(estimate.calibration_tokens, estimate.tokens_per_column))
        .add("memory", format_args!("about {}", size(estimate.memory_bytes)))
        .add("GPU memory", format_args!("about {}{condition}", size(estimate.gpu_bytes)))
        .add("disk", format_args!("about {}", size(estimate.disk_bytes)));
    if download_bytes > 0 {
        table.add("download", size(download_bytes));
    }
    common.print(
        fields,
        table.add("time", if estimate.already_there { "none: the artifact is already there" } else { &time }),
    )
}
