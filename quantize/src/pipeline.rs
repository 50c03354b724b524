//! The jobs, from start to finish.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use qconv_convert::Imatrix;
use qconv_error::{Result, bail};
use qconv_format::{
    Calibration, Description, Fingerprint, MTP_FROM, Manifest, Provenance, Role, SIGNATURE_FILE, SOURCE_GGUF, Section,
    TensorNote, TensorSource, TensorSpec, advise_on_damage, verify_artifact, write_artifact,
};
use qconv_kernels::Device;
use qconv_model::fingerprint;
use qconv_model::streaming::language_sections;

use crate::device_pool::DevicePool;
use crate::estimate::HostBytes;
use crate::gptq::Stored;
use crate::nearest::Nearest;
use crate::run::Run;
use crate::setup::{Setup, check_source, count, existing};
use crate::text::ScoredText;
use crate::types::Types;
use crate::work::Work;
use crate::{
    Effort, EvaluationText, Event, Job, Recipe, Report, ResourceEstimate, Stage, allocation, eval, gptq, imatrix,
};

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
fn copy(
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
    let text = job.recipe.evaluation_chunks.map(|chunks| EvaluationText { file: None, chunks: Some(chunks) });
    let quality =
        text.map(|text| eval::evaluate(&job.device, model, &*job.source, &text, &job.progress)).transpose()?;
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
    HostBytes::to_calibrate(job, &setup)?.require(job)?;
    let work = Work::open(&job.destination, &setup.identity(job))?;
    let devices = calibrating_devices(job, &[]);
    let run = start(job, &devices, &setup, &work)?;

    let entries = imatrix::all_entries(&run)?;
    let files = job.recipe.calibration.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
    let mut datasets = if job.recipe.calibration.is_empty() { vec!["built-in".into()] } else { files.collect() };
    datasets.push(mark);
    let chunk_size = setup.sequences.first().map_or(1, Vec::len);
    let chunk_count = count(&setup.sequences).div_ceil(chunk_size) as u32;
    let imatrix = Imatrix { entries, datasets, chunk_count, chunk_size: chunk_size as u32 };
    imatrix.write(&job.destination, job.force)?;
    clean_up(job, work)?;
    Ok(imatrix)
}

/// Makes a quantized artifact and measures it. An interrupted job goes on from its last finished layer.
pub fn quantize(job: &Job) -> Result<Report> {
    Quantization::new(job, &[])?.run()
}

/// A job whose options are checked and whose text is tokenized, to be estimated and then run.
pub struct Quantization<'a> {
    job: &'a Job,
    helpers: &'a [Arc<dyn Device>],
    method: Method<'a>,
}

enum Method<'a> {
    Nearest(Box<Nearest<'a>>),
    Calibrated(Box<Setup>),
}

impl<'a> Quantization<'a> {
    /// The `helpers` round some of each layer's slabs and experts. Those like the job's own device change no byte.
    pub fn new(job: &'a Job, helpers: &'a [Arc<dyn Device>]) -> Result<Self> {
        let method = match job.recipe.rounds_to_nearest() {
            true => Method::Nearest(Nearest::new(job)?.into()),
            false => Method::Calibrated(Setup::new(job)?.into()),
        };
        Ok(Self { job, helpers, method })
    }

    /// What [`run`](Self::run) would make and need. Writes nothing.
    pub fn estimate(&self) -> Result<ResourceEstimate> {
        match &self.method {
            Method::Nearest(model) => ResourceEstimate::without_calibration(self.job, model),
            Method::Calibrated(setup) => ResourceEstimate::new(self.job, setup, 1 + self.helpers.len()),
        }
    }

    /// Fails as [`run`](Self::run) would for lack of memory or disk space.
    pub fn require_room(&self) -> Result<()> {
        let HostBytes { memory, disk } = match &self.method {
            Method::Nearest(model) => return HostBytes::to_copy(self.job, &**model).require(self.job),
            Method::Calibrated(setup) => HostBytes::to_quantize(self.job, setup)?,
        };
        let hint = "close other programs, lower it with --effort fast or fewer --calibration-tokens, \
                    or add --overcommit to try all the same";
        self.job.free.require_memory(memory, hint)?;
        self.job.free.require_disk(disk, &self.job.destination)
    }

    /// See [`quantize`].
    pub fn run(&self) -> Result<Report> {
        match &self.method {
            Method::Nearest(model) => {
                model.budget.warnings.iter().for_each(|warning| warn(self.job, warning.clone()));
                copy(self.job, &**model, model.provenance.clone(), model.notes())
            }
            Method::Calibrated(setup) => self.run_calibrated(setup),
        }
    }

    fn run_calibrated(&self, setup: &Setup) -> Result<Report> {
        let Self { job, helpers, .. } = self;
        let source = &*self.job.source;
        let identity = setup.identity(job);
        let force = match find(job, &setup.provenance, Some(&setup.calibration))? {
            Found::Finished(report) => return Work::clear_leftovers(&job.destination, &identity).map(|()| *report),
            Found::Nothing { force } => force,
        };
        self.require_room()?;
        setup.warnings.iter().for_each(|warning| warn(job, warning.clone()));
        let held_out = ScoredText::held_out(source, job.recipe.evaluation_chunks)?;
        let work = Work::open(&job.destination, &identity)?;

        let devices = calibrating_devices(job, helpers);
        let run = start(job, &devices, setup, &work)?;
        let types = work.remember("types", || match setup.budget.open.is_empty() {
            true => Ok(setup.budget.settled.clone()),
            false => allocation::choose_types(&run, &setup.budget, &setup.survey),
        })?;
        gptq::round_model(&run, &types, &setup.sequences)?;
        let model = Stored::of_sections(source, &work, &language_sections(source.architecture()))?;
        let calibration = coverage(job, &model, setup.calibration.clone());
        let quality = work.remember("quality", || {
            eval::measure(&job.device, &model, source, &held_out, work.folder(), &job.progress)
        })?;

        let description = Description {
            provenance: Provenance { calibration: Some(calibration), ..setup.provenance.clone() },
            notes: notes(&model, &types),
            quality: Some(quality),
            fingerprint: record_fingerprint(job, &model)?,
        };
        let report = write(job, &model, description, force)?;
        clean_up(job, work)?;
        Ok(report)
    }
}

fn warn(job: &Job, warning: String) {
    (job.progress)(Event::Warning(warning));
}

fn clean_up(job: &Job, work: Work) -> Result<()> {
    if let Some(root) = work.remove()? {
        let root = root.display();
        warn(
            job,
            format!("`{root}` holds unfinished work of a run with other options; delete it unless you resume that"),
        );
    }
    Ok(())
}

fn record_fingerprint(job: &Job, model: &dyn TensorSource) -> Result<Fingerprint> {
    let stage = Stage::Fingerprint;
    let total = model.architecture().layers.len();
    (job.progress)(Event::Started { stage, done: 0, total });
    fingerprint::record(job.device.clone(), model, |done| (job.progress)(Event::Advanced { stage, done, total }))
}

/// The job's device and then its helpers, each as its faster twin. Evaluation and the fingerprint keep the exact one.
fn calibrating_devices(job: &Job, helpers: &[Arc<dyn Device>]) -> Vec<Arc<dyn Device>> {
    let devices = [&job.device].into_iter().chain(helpers);
    devices.map(|device| device.for_calibration().unwrap_or_else(|| device.clone())).collect()
}

/// Measures the imatrix, which every later stage builds on.
fn start<'a>(job: &'a Job, devices: &'a [Arc<dyn Device>], setup: &'a Setup, work: &'a Work) -> Result<Run<'a>> {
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

enum Found {
    Finished(Box<Report>),
    Nothing { force: bool },
}

fn find(job: &Job, provenance: &Provenance, calibration: Option<&Calibration>) -> Result<Found> {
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

fn write(job: &Job, model: &dyn TensorSource, description: Description, force: bool) -> Result<Report> {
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

/// Adds what calibration did not reach, and warns of it.
fn coverage(job: &Job, model: &Stored, mut calibration: Calibration) -> Calibration {
    let mut unexpected = BTreeSet::new();
    for spec in model.architecture().tensors() {
        let Some(outcome) = model.outcomes.get(&spec.name) else { continue };
        calibration.pooled_experts += outcome.pooled;
        let entry = match (outcome.uncalibrated, spec.weight_shape().experts) {
            (0, _) => continue,
            (missed, experts) if missed < experts => format!("{} ({missed} of {experts} experts)", spec.name),
            _ => spec.name.clone(),
        };
        // A table that is only looked up never has inputs.
        if spec.role != Role::Embedding || model.architecture().tied_embeddings {
            unexpected.insert(entry.clone());
        }
        calibration.uncalibrated.push(entry);
    }
    if !unexpected.is_empty() {
        warn(job, format!("no calibration data reached {}", Vec::from_iter(unexpected).join(", ")));
    }
    calibration
}

fn notes(model: &Stored, types: &Types) -> BTreeMap<String, TensorNote> {
    let note = |spec: TensorSpec| {
        let outcome = model.outcomes.get(&spec.name)?;
        let reason = match (types.get(&spec.name), outcome.fallbacks) {
            (None, _) => "never quantized; holds activation-aware scales".into(),
            (Some(choice), 0) => choice.reason.clone(),
            (Some(choice), _) if spec.weight_shape().experts == 1 => {
                format!("{}; rounded without GPTQ, which did worse", choice.reason)
            }
            (Some(choice), count) => {
                format!("{}; {count} experts rounded without GPTQ, which did worse", choice.reason)
            }
        };
        Some((spec.name, TensorNote { reason, error: outcome.error() }))
    };
    model.architecture().tensors().into_iter().filter_map(note).collect()
}
