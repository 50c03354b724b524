//! `qconv quantize`, of one size or of a ladder of them.

use std::path::{Path, PathBuf};

use qconv_error::{Result, bail, ensure, invalid};
use qconv_format::{ladder_labels, other_contents, size};
use qconv_hub::Measured;
use qconv_quantize::{
    Codec, Effort, GpuBytes, Job, Quantization, Recipe, Report, ResourceEstimate, Target, trellis_advice,
};
use qconv_runtime::{Location, OpenedModel, fitting_bits, prepare_text};
use serde_json::{Value, json};

use super::make::{announce, check_destination, finish, open_job, recipe_for};
use super::{Common, summary};
use crate::arguments::Quantize;
use crate::output::{Table, note, warn};
use crate::recipe::RecipeFile;
use crate::settings::Previous;
use crate::{comparison, units};

const MOST_SIZES: usize = 32;

pub(super) fn quantize(common: &Common, mut arguments: Quantize) -> Result<()> {
    RecipeFile::for_source(arguments.artifact.source.as_deref())?.complete(&mut arguments)?;
    let (targets, labels): (Vec<_>, Vec<_>) = targets(&arguments)?.into_iter().unzip();
    let Quantize { artifact, fit, set, text, imatrix, eval_chunks, dry_run, server, .. } = arguments;
    if let Some(flag) = server.given_flag().filter(|_| !fit) {
        bail!(invalid!("{flag} describes the server that --fit is for", hint = "add --fit"));
    }
    let codec = arguments.codec.unwrap_or_default();
    let effort = arguments.effort.unwrap_or_default();
    let recipe = Recipe { codec, set, imatrix, effort, evaluation_chunks: eval_chunks, ..recipe_for(text) };
    let recipes = Vec::from_iter(targets.into_iter().map(|target| Recipe { target, ..recipe.clone() }));
    let label = if let [only] = &labels[..] { only } else { "ladder" };
    let (source, mut job) = open_job(common, artifact, dry_run, label, &recipes)?;
    job.free.memory.take_if(|_| arguments.overcommit);
    if fit {
        let options = server.options(&common.hardware);
        job.recipe.target = Target::Bits(fitting_bits(&*job.source, &job.recipe, &options, common)?);
    }
    let output = job.destination.clone();
    if recipes.len() == 1 && !ladder_labels(&output)?.is_empty() {
        let hint = format!("give one size its own subfolder, as in `-o {}`", output.join(label).display());
        bail!("`{}` is not empty and not an artifact, but a ladder", output.display(), hint = hint);
    }
    let mut jobs = if recipes.len() == 1 { vec![job] } else { ladder_jobs(&source, &job, recipes, &labels)? };

    let mut bytes = GpuBytes::to_quantize(&*jobs[0].source, &jobs[0].recipe)?;
    for job in &jobs[1..] {
        bytes = bytes.max(GpuBytes::to_quantize(&*job.source, &job.recipe)?);
    }
    let text = prepare_text(&mut jobs, &common.hardware, bytes, dry_run, common)?;
    let devices = common.hardware.for_job(bytes, dry_run, common)?;
    let names = devices.iter().map(|device| device.name()).collect::<Vec<_>>().join(" + ");
    jobs.iter_mut().for_each(|job| job.device = devices[0].clone());
    let quantization = Quantization::new(&jobs, &devices[1..])?;
    let estimates = quantization.estimate()?;
    let time = units::time(estimates[0].time());
    let missing = estimates.iter().filter(|estimate| !estimate.already_there);
    let missing = Vec::from_iter(missing.map(|estimate| size(estimate.language_bytes)));
    let room = if missing.is_empty() { Ok(()) } else { quantization.require_room() };
    if dry_run {
        room.unwrap_or_else(warn);
        let time = match missing.is_empty() {
            true => "none: the artifact is already there".into(),
            false => format!("about {time} on {names}"),
        };
        return print_estimates(common, &output, &jobs, &estimates, &time, source.missing_bytes());
    }
    room?;
    if !missing.is_empty() {
        note(format_args!("quantizing to {} on {names}, which takes about {time}", missing.join(", ")));
    }
    let reports = quantization.run()?;
    text.discard()?;
    match &reports[..] {
        [report] => finish(common, &source, &jobs[0], report),
        _ => finish_ladder(common, &source, &output, &labels, &reports),
    }
}

/// What each artifact is to be, the smallest first, and the label that tells it from others of the same source.
fn targets(arguments: &Quantize) -> Result<Vec<(Target, String)>> {
    let mut bits = arguments.bits.clone().unwrap_or_default();
    bits.sort_by(f64::total_cmp);
    bits.dedup();
    let mut sizes = arguments.size.clone().unwrap_or_default();
    sizes.sort_unstable();
    sizes.dedup();
    let mut targets = Vec::from_iter(bits.into_iter().map(|bits| (Target::Bits(bits), format!("{bits}bit"))));
    targets.extend(sizes.into_iter().map(|bytes| (Target::Size(bytes), size(bytes).replace(' ', ""))));
    targets.extend(arguments.dtype.map(|dtype| (Target::Type(dtype), dtype.to_string())));
    if targets.is_empty() {
        targets.push((Target::Default, if arguments.fit { "fit" } else { "default" }.into()));
    }
    ensure!(
        targets.len() <= MOST_SIZES,
        invalid!("a ladder of {} sizes is too long", targets.len(), hint = "make at most {MOST_SIZES} at a time")
    );
    if let Some([(_, label), _]) = targets.array_windows().find(|[one, next]| one.1 == next.1) {
        bail!(invalid!("two sizes would both be named `{label}`", hint = "leave out one of them"));
    }

    let mut suffix = String::new();
    match (arguments.codec, arguments.dtype) {
        (Some(codec), Some(dtype)) => codec.check_type(dtype)?,
        (Some(codec), None) if codec != Codec::default() => suffix += &format!("-{codec}"),
        _ => {}
    }
    suffix.extend(arguments.effort.filter(|&effort| effort != Effort::default()).map(|effort| format!("-{effort}")));
    Ok(targets.into_iter().map(|(target, label)| (target, label + &suffix)).collect())
}

/// A job for each recipe, in a subfolder of `whole`'s destination.
fn ladder_jobs(source: &OpenedModel, whole: &Job, recipes: Vec<Recipe>, labels: &[String]) -> Result<Vec<Job>> {
    let folder = &whole.destination;
    if let Some(obstacle) = folder.is_file().then_some("a file").or_else(|| other_contents(folder)) {
        let hint = "choose another output, which gets a subfolder for each size";
        bail!(invalid!("`{}` is {obstacle}, and cannot hold a ladder", folder.display(), hint = hint));
    }
    let of_size = |(recipe, label)| {
        let destination: PathBuf = folder.join(label);
        check_destination(&destination, source, &recipe, whole.force)?;
        Ok(Job { recipe, destination, ..whole.clone() })
    };
    recipes.into_iter().zip(labels).map(of_size).collect()
}

fn finish_ladder(
    common: &Common,
    source: &OpenedModel,
    folder: &Path,
    labels: &[String],
    reports: &[Report],
) -> Result<()> {
    common.repeat_fallback_warning();
    let mut sizes = Vec::new();
    let mut measured = Vec::new();
    for (label, report) in labels.iter().zip(reports) {
        sizes.push(announce(&Location::folder(&folder.join(label))?, report));
        measured.push(Measured::of(label.clone(), &report.manifest));
    }
    let ladder = Location::folder(folder)?;
    let path = ladder.to_string();
    Previous::of(source, Some(ladder)).save();
    common.print(json!({"path": path, "sizes": sizes}), format_args!("{path}\n{}", comparison::table(&measured)))
}

fn print_estimates(
    common: &Common,
    output: &Path,
    jobs: &[Job],
    estimates: &[ResourceEstimate],
    time: &str,
    download_bytes: u64,
) -> Result<()> {
    let mut warnings = Vec::from_iter(estimates.iter().flat_map(|estimate| &estimate.warnings));
    warnings.sort();
    warnings.dedup();
    warnings.into_iter().for_each(warn);
    // What is not a matter of one size is the same in each.
    let (job, whole) = (&jobs[0], &estimates[0]);
    if !job.recipe.has_trellis() {
        trellis_advice(job.source.architecture(), whole.bits_per_weight).into_iter().for_each(note);
    }
    let mut table = Table::default();
    table.add("path", output.display());
    let mut sizes = Vec::new();
    for (index, estimate) in estimates.iter().enumerate() {
        let vision_bytes = if index + 1 == estimates.len() { estimate.vision_bytes } else { 0 };
        summary::add_sizes(&mut table, estimate.language_bytes, estimate.bits_per_weight, vision_bytes);
        let mut fields = serde_json::to_value(estimate)?;
        fields["download_bytes"] = download_bytes.into();
        sizes.push(fields);
    }
    let types = if estimates.len() == 1 { summary::type_counts(&whole.types) } else { String::new() };
    let condition = if whole.gpu_seconds.is_some() { "" } else { " if it ran on a GPU; on the CPU, none" };
    table
        .add("types", if types.is_empty() { "chosen by measured sensitivity" } else { &types })
        .add("calibration", summary::calibration_amount(whole.calibration_tokens, whole.tokens_per_column))
        .add("memory", format_args!("about {}", size(whole.memory_bytes)))
        .add("GPU memory", format_args!("about {}{condition}", size(whole.gpu_bytes)))
        .add("disk", format_args!("about {}", size(whole.disk_bytes)));
    if download_bytes > 0 {
        table.add("download", size(download_bytes));
    }
    let fields: Value = match sizes.len() {
        1 => sizes.remove(0),
        _ => json!({"path": output.to_string_lossy(), "sizes": sizes}),
    };
    common.print(fields, table.add("time", time))
}
