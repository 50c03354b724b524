//! `qconv convert`, `calibrate` and `generate`, and the steps that they share with `quantize`.

use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use qconv_convert::synthetic::Synthetic;
use qconv_error::Result;
use qconv_format::{Free, Provenance, TensorSource};
use qconv_model::{ChatTemplate, Tokenizer};
use qconv_quantize::{Effort, GpuBytes, Job, Recipe, Report, TextSource};
use qconv_runtime::{Location, OpenedModel, destination, free_host_memory, parse_text, prepare_text, store};
use serde_json::{Value, json};

use super::{Common, summary};
use crate::arguments::{Calibrate, CalibrationText, CompanionFlags, Convert, Generate};
use crate::output::{Table, note};
use crate::recipe::{self, RecipeFile};
use crate::settings::{self, Previous};
use crate::{own_program, progress};

/// Enough to tell how well a borrowed MTP head drafts.
const BORROWED_HEAD_CHUNKS: usize = 8;

pub(super) fn convert(common: &Common, arguments: Convert) -> Result<()> {
    let evaluation_chunks = arguments.companions.mtp_from.as_ref().map(|_| BORROWED_HEAD_CHUNKS);
    let source = open_source(common, &arguments, false)?;
    let recipe = Recipe { evaluation_chunks, ..Recipe::default() };
    let job = job_from(common, &source, source.tensors.clone(), arguments, "exact", recipe)?;
    note(format_args!("converting on {}", job.device.name()));
    finish(common, &source, &job, &qconv_quantize::convert(&job)?)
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
        open_job(common, arguments, false, "imatrix", &[Recipe { effort: Effort::Fast, ..recipe_for(text) }])?;
    let bytes = GpuBytes::to_calibrate(&*job.source, &job.recipe);
    let text = prepare_text(slice::from_mut(&mut job), &common.hardware, bytes, false, common)?;
    job.device = common.hardware.for_job(bytes, false, common)?.remove(0);
    note(format_args!("calibrating on {}", job.device.name()));
    let imatrix = qconv_quantize::calibrate(&job)?;
    text.discard()?;
    Previous::of(&source, None).save();
    let tensors = imatrix.entries.len();
    let tokens =
        imatrix.entries.values().filter(|entry| entry.counts.len() == 1).map(|entry| entry.counts[0] as u64).max();
    let fields = json!({"path": path, "tensors": tensors, "tokens": tokens});
    common.print(fields, Table::default().add("path", path).add("tensors", tensors).add("tokens", tokens.unwrap_or(0)))
}

pub(super) fn recipe_for(
    CalibrationText { calibration, calibration_tokens, calibration_length }: CalibrationText,
) -> Recipe {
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
    let companions = &mut arguments.companions.read();
    if companions.adapter.is_none() {
        companions.adapter = match arguments.source.as_deref() {
            None => settings::default_adapter()?,
            given => RecipeFile::for_source(given)?.adapter.inspect(|_| recipe::announce(vec![Some("adapter")])),
        };
    }
    if dry_run {
        OpenedModel::open_for_planning(location, companions, common)
    } else {
        OpenedModel::open(location, None, companions, common)
    }
}

/// A job that calibrates or quantizes.
pub(super) fn open_job(
    common: &Common,
    arguments: Convert,
    dry_run: bool,
    label: &str,
    recipes: &[Recipe],
) -> Result<(OpenedModel, Job)> {
    let source = open_source(common, &arguments, dry_run)?;
    let tensors = source.tensors_to_quantize();
    // Before the hashing, which takes minutes for a large folder.
    recipes.iter().try_for_each(|recipe| recipe.check(&*tensors))?;
    let job = job_from(common, &source, tensors, arguments, label, recipes[0].clone())?;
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
    let name = format!("{}-{label}", source.name().replace(['/', '\\', ':'], "--"));
    let destination = arguments.output.map_or_else(|| store::models_folder().map(|models| models.join(name)), Ok)?;
    check_destination(&destination, source, &recipe, arguments.force)?;
    let provenance = source.provenance(Some(&destination), common)?;
    Ok(Job { provenance, recipe, ..cpu_job(common, tensors, destination, arguments.force) })
}

pub(super) fn check_destination(output: &Path, source: &OpenedModel, recipe: &Recipe, force: bool) -> Result<()> {
    let mut inputs = source.paths();
    inputs.extend(recipe.calibration.iter().flat_map(TextSource::paths).chain(&recipe.imatrix).cloned());
    destination::check(output, &inputs, Some(force))
}

/// Refuses a template or a tokenizer that would keep an artifact from being served.
fn check_text_files(source: &dyn TensorSource) -> Result<()> {
    own_program::isolate_templates();
    ChatTemplate::check(source)?;
    source.file("tokenizer.json")?.map_or(Ok(()), |_| Tokenizer::from_source(source).map(drop))
}

pub(super) fn finish(common: &Common, source: &OpenedModel, job: &Job, report: &Report) -> Result<()> {
    let model = Location::folder(&job.destination)?;
    common.repeat_fallback_warning();
    let fields = announce(&model, report);
    let table = summary::of_artifact(&model.to_string(), &report.manifest);
    Previous::of(source, Some(model)).save();
    common.print(fields, table)
}

/// Says what is unusual about a finished artifact, and gives its JSON.
pub(super) fn announce(model: &Location, Report { manifest, already_there }: &Report) -> Value {
    if *already_there {
        note(format_args!("{model} is already there, and whole"));
    }
    summary::warn_of_damage(manifest.quality.as_ref());
    json!({
        "path": model.to_string(),
        "already_there": already_there,
        "language_bytes": manifest.language_bytes(),
        "vision_bytes": manifest.vision_bytes(),
        "bits_per_weight": manifest.bits_per_weight(),
        "calibration": manifest.provenance.calibration,
        "quality": manifest.quality,
    })
}
