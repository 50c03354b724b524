//! Conversion and calibration from start to finish, and the steps that they share with quantization.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use qconv_convert::Imatrix;
use qconv_error::{Result, bail};
use qconv_format::{
    Calibration, Description, Fingerprint, MTP_FROM, Manifest, Provenance, SIGNATURE_FILE, SOURCE_GGUF, Section,
    TensorNote, TensorSource, advise_on_damage, verify_artifact, write_artifact,
};
use qconv_kernels::Device;
use qconv_model::fingerprint;

use crate::device_pool::DevicePool;
use crate::estimate::HostBytes;
use crate::run::Run;
use crate::setup::{Setup, check_source, count, existing};
use crate::work::Work;
use crate::{Effort, Event, Job, Recipe, Report, Stage, TextSource, eval, imatrix};

/// Makes an artifact that holds the source's tensors as they are. Of the recipe, only `evaluation_chunks` counts.
pub fn convert(job: &Job) -> Result<Report> {
    // A GGUF file's blocks are kept. A quantized artifact would only lose the record of how it was made.
    let recipe = &job.provenance.recipe;
    let has_gguf_head = recipe.get(MTP_FROM).is_some_and(|origin| origin.get(SOURCE_GGUF).is_some());
    let is_from_gguf = |section| recipe.contains_key(SOURCE_GGUF) || section == Section::Mtp && has_gguf_head;
    check_source(&*job.source, |section| !is_from_gguf(section))?;
    copy(job, &*job.source, job.provenance.clone(), BTreeMap::new())
}

/// Writes a model that needs no calibration, and measures it against the source if the recipe asks for that.
pub(crate) fn copy(
    job: &Job,
    model: &dyn TensorSource,
    provenance: Provenance,
    notes: BTreeMap<String, TensorNote>,
) -> Result<Report> {
    let force = match find(job, &provenance, None)? {
        Found::Finished(report) => return Ok(*report),
        Found::Nothing { force } => force,
    };
    HostBytes::to_copy(job, model).require(job)?;
    let evaluate = |_| eval::evaluate(&job.device, &[model], &*job.source, &job.recipe.evaluation(), &job.progress);
    let quality = job.recipe.evaluation_chunks.map(evaluate).transpose()?.and_then(|mut all| all.pop());
    let fingerprint = record_fingerprint(job, model)?;
    write(job, model, Description { provenance, notes, quality, fingerprint }, force)
}

/// Measures the importance of every input of every large matrix, and writes it to the destination as llama.cpp would.
/// Of the recipe, only the calibration options count.
pub fn calibrate(job: &Job) -> Result<Imatrix> {
    let Recipe { calibration, calibration_tokens, sequence_length, .. } = job.recipe.clone();
    let recipe = Recipe { calibration, calibration_tokens, sequence_length, effort: Effort::Fast, ..Recipe::default() };
    let job = &Job { recipe, ..job.clone() };
    let setup = Setup::new(job)?;
    let shown = job.destination.display();
    // Listed after the texts, this lets a repeated job know its own file.
    let mark = format!("qconv job {}", Work::name(&(&setup.provenance, job.source.architecture()))?);
    match Imatrix::read(&job.destination) {
        Ok(finished) if finished.datasets.last() == Some(&mark) && !job.force => return Ok(finished),
        _ if job.destination.is_dir() => bail!("`{shown}` is a folder", hint = "name a file, such as imatrix.gguf"),
        _ if job.destination.exists() && !job.force => {
            bail!("`{shown}` is a different file", hint = "add --force to replace it, or choose another output")
        }
        _ => setup.warnings.iter().for_each(|warning| warn(job, warning.clone())),
    }
    setup.require_text()?;
    HostBytes::to_calibrate(job, &setup)?.require(job)?;
    let work = Work::open(&job.destination, &setup.identity(job))?;
    let devices = calibrating_devices(job, &[]);
    let run = start(job, &devices, &setup, &work)?;

    let entries = imatrix::all_entries(&run)?;
    let names = job.recipe.calibration.iter().map(TextSource::name);
    let mut datasets =
        if job.recipe.calibration.is_empty() { vec![TextSource::BUILT_IN.into()] } else { names.collect() };
    datasets.push(mark);
    let chunk_size = setup.sequences.first().map_or(1, Vec::len);
    let chunk_count = count(&setup.sequences).div_ceil(chunk_size) as u32;
    let imatrix = Imatrix { entries, datasets, chunk_count, chunk_size: chunk_size as u32 };
    imatrix.write(&job.destination, job.force)?;
    clean_up(job, work)?;
    Ok(imatrix)
}

pub(crate) fn warn(job: &Job, warning: String) {
    (job.progress)(Event::Warning(warning));
}

pub(crate) fn clean_up(job: &Job, work: Work) -> Result<()> {
    if let Some(root) = work.remove()? {
        let root = root.display();
        warn(
            job,
            format!("`{root}` holds unfinished work of a run with other options; delete it unless you resume that"),
        );
    }
    Ok(())
}

pub(crate) fn record_fingerprint(job: &Job, model: &dyn TensorSource) -> Result<Fingerprint> {
    let stage = Stage::Fingerprint;
    let total = model.architecture().layers.len();
    (job.progress)(Event::Started { stage, done: 0, total });
    fingerprint::record(job.device.clone(), model, |done| (job.progress)(Event::Advanced { stage, done, total }))
}

/// The job's device and then its helpers, each as its faster twin. Evaluation and the fingerprint keep the exact one.
pub(crate) fn calibrating_devices(job: &Job, helpers: &[Arc<dyn Device>]) -> Vec<Arc<dyn Device>> {
    let devices = [&job.device].into_iter().chain(helpers);
    devices.map(|device| device.for_calibration().unwrap_or_else(|| device.clone())).collect()
}

/// Measures the imatrix, which every later stage builds on.
pub(crate) fn start<'a>(
    job: &'a Job,
    devices: &'a [Arc<dyn Device>],
    setup: &'a Setup,
    work: &'a Work,
) -> Result<Run<'a>> {
    let effort = job.recipe.effort;
    let imatrix = setup.imatrix.as_ref();
    let text = setup.importance_text(effort);
    let Job { source, progress, .. } = job;
    let device = &devices[0];
    let pool = DevicePool::new(&**device, &devices[1..])?;
    let run =
        Run { device, pool, source: &**source, work, progress, effort, imatrix, measures_importance: text.is_some() };
    text.map_or(Ok(()), |text| imatrix::measure(&run, text))?;
    Ok(run)
}

pub(crate) enum Found {
    Finished(Box<Report>),
    Nothing { force: bool },
}

pub(crate) fn find(job: &Job, provenance: &Provenance, calibration: Option<&Calibration>) -> Result<Found> {
    if existing(job, provenance, calibration)?.is_none() {
        return Ok(Found::Nothing { force: job.force });
    }
    // A run that was killed just after its artifact appeared may have left the user's files in the one it replaced.
    let _ = qconv_format::discard_partial_folder(&job.destination);
    Ok(match verify_artifact(&job.destination, &|_, _| {}) {
        Ok(manifest) => Found::Finished(Box::new(Report { manifest, already_there: true })),
        Err(error) if !job.force && job.destination.join(SIGNATURE_FILE).exists() => {
            return Err(advise_on_damage(
                error,
                "making it again would drop its signature; publish it again, or add --force",
            ));
        }
        Err(_) => {
            warn(job, format!("`{}` is damaged, and is made again", job.destination.display()));
            Found::Nothing { force: true }
        }
    })
}

pub(crate) fn write(job: &Job, model: &dyn TensorSource, description: Description, force: bool) -> Result<Report> {
    let stage = Stage::Writing;
    let total = 100;
    let percent = Mutex::new(0);
    (job.progress)(Event::Started { stage, done: 0, total });
    write_artifact(model, &job.destination, description, force, &|bytes, all| {
        let done = (bytes * total as u64 / all.max(1)) as usize;
        if percent.lock().is_ok_and(|mut percent| std::mem::replace(&mut *percent, done) != done) {
            (job.progress)(Event::Advanced { stage, done, total });
        }
    })?;
    Ok(Report { manifest: Manifest::read(&job.destination)?, already_there: false })
}
