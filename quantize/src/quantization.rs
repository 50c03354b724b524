//! Quantization from start to finish, of one size or of a ladder of them.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::Arc;

use qconv_error::Result;
use qconv_format::{Calibration, Description, Provenance, Quality, Role, TensorNote, TensorSource, TensorSpec};
use qconv_kernels::Device;
use qconv_model::streaming::language_sections;

use crate::estimate::HostBytes;
use crate::eval::Evaluation;
use crate::gptq::{Size, Stored};
use crate::ladder::Ladder;
use crate::nearest::Nearest;
use crate::pipeline::{Found, calibrating_devices, clean_up, copy, find, record_fingerprint, start, warn, write};
use crate::setup::Setup;
use crate::types::Types;
use crate::work::Work;
use crate::{Job, Report, ResourceEstimate, allocation, gptq};

/// Makes a quantized artifact and measures it. An interrupted job goes on from its last finished layer.
pub fn quantize(job: &Job) -> Result<Report> {
    Ok(Quantization::new(slice::from_ref(job), &[])?.run()?.remove(0))
}

/// Jobs whose options are checked and whose text is tokenized, to be estimated and then run.
pub struct Quantization<'a> {
    helpers: &'a [Arc<dyn Device>],
    method: Method<'a>,
}

enum Method<'a> {
    Nearest(&'a Job, Box<Nearest<'a>>),
    Calibrated(Ladder<'a>),
}

impl<'a> Quantization<'a> {
    /// Several `jobs` are a ladder: they differ only in their targets, which are sizes, and in their destinations. Each
    /// gets the bytes that it would get alone.
    ///
    /// The `helpers` round some of each layer's slabs and experts. Those like the jobs' own device change no byte.
    pub fn new(jobs: &'a [Job], helpers: &'a [Arc<dyn Device>]) -> Result<Self> {
        let method = match jobs {
            [job] if job.recipe.rounds_to_nearest() => Method::Nearest(job, Nearest::new(job)?.into()),
            _ => Method::Calibrated(Ladder::new(jobs)?),
        };
        Ok(Self { helpers, method })
    }

    /// What [`run`](Self::run) would make for each job, and need for them all. Writes nothing.
    pub fn estimate(&self) -> Result<Vec<ResourceEstimate>> {
        match &self.method {
            Method::Nearest(job, model) => Ok(vec![ResourceEstimate::without_calibration(job, model)?]),
            Method::Calibrated(ladder) => ResourceEstimate::of_ladder(ladder, 1 + self.helpers.len()),
        }
    }

    /// Fails as [`run`](Self::run) would for lack of memory or disk space.
    pub fn require_room(&self) -> Result<()> {
        let ladder = match &self.method {
            Method::Nearest(job, model) => return HostBytes::to_copy(job, &**model).require(job),
            Method::Calibrated(ladder) => ladder,
        };
        let HostBytes { memory, disk } = HostBytes::to_quantize(ladder)?;
        let hint = "close other programs, lower it with --effort fast or fewer --calibration-tokens, \
                    or add --overcommit to try all the same";
        let job = &ladder.jobs[0];
        job.free.require_memory(memory, hint)?;
        job.free.require_disk(disk, &job.destination)
    }

    /// A report for each job. See [`quantize`].
    pub fn run(&self) -> Result<Vec<Report>> {
        match &self.method {
            Method::Nearest(job, model) => {
                model.budget.warnings.iter().for_each(|warning| warn(job, warning.clone()));
                Ok(vec![copy(job, &**model, model.provenance.clone(), model.notes())?])
            }
            Method::Calibrated(ladder) => self.run_ladder(ladder),
        }
    }

    fn run_ladder(&self, ladder: &Ladder) -> Result<Vec<Report>> {
        let Ladder { jobs, setups } = ladder;
        let first = &jobs[0];
        let mut reports = BTreeMap::new();
        let mut open = Vec::new();
        for (index, (job, setup)) in jobs.iter().zip(setups).enumerate() {
            match find(job, &setup.provenance, Some(&setup.calibration))? {
                Found::Finished(report) => drop(reports.insert(index, *report)),
                Found::Nothing { force } => open.push((index, force)),
            }
        }
        if open.is_empty() {
            Work::clear_leftovers(&first.destination, &ladder.identity())?;
            return Ok(reports.into_values().collect());
        }
        setups.iter().try_for_each(Setup::require_text)?;
        self.require_room()?;
        ladder.warnings().into_iter().for_each(|warning| warn(first, warning));
        let passages = first.recipe.evaluation().tokenize(&*first.source)?;
        let work = Work::open(&first.destination, &ladder.identity())?;
        let parts = open.iter().map(|&(index, _)| work.part(index)).collect::<Result<Vec<_>>>()?;
        let indices = Vec::from_iter(open.iter().map(|&(index, _)| index));
        let types = self.round(ladder, &indices, &work, &parts)?;

        let source = &*first.source;
        let sections = language_sections(source.architecture());
        let models =
            parts.iter().map(|part| Stored::of_sections(source, part, &sections)).collect::<Result<Vec<_>>>()?;
        let qualities: Vec<Quality> = each_remembered(&parts, "quality", |missing| {
            let models = &Vec::from_iter(missing.iter().map(|&place| &models[place] as &dyn TensorSource));
            let name = Work::name(&Vec::from_iter(missing.iter().map(|&place| indices[place])))?;
            let Job { device, progress, .. } = first;
            Evaluation { device, models, base: source, kv_types: &[], work: Some((&work, &name)), progress }
                .measure(&passages)
        })?;
        let mut unreached = BTreeSet::new();
        for (place, (&(index, force), quality)) in open.iter().zip(qualities).enumerate() {
            let model = &models[place];
            let setup = &setups[index];
            let calibration = Some(coverage(model, setup.calibration.clone(), &mut unreached));
            let description = Description {
                provenance: Provenance { calibration, ..setup.provenance.clone() },
                notes: notes(model, &types[place]),
                quality: Some(quality),
                fingerprint: record_fingerprint(&jobs[index], model)?,
            };
            reports.insert(index, write(&jobs[index], model, description, force)?);
            parts[place].empty()?;
        }
        if !unreached.is_empty() {
            warn(first, format!("no calibration data reached {}", Vec::from_iter(unreached).join(", ")));
        }
        drop(models);
        drop(parts);
        clean_up(first, work)?;
        Ok(reports.into_values().collect())
    }

    /// Rounds the sizes with these `indices` into their `parts` of the work, and gives their types.
    fn round(&self, ladder: &Ladder, indices: &[usize], work: &Work, parts: &[Work]) -> Result<Vec<Types>> {
        let Ladder { jobs, setups } = ladder;
        // A size that leaves nothing to allocate may need less of the text than the others.
        let setup = indices.iter().map(|&index| &setups[index]).max_by_key(|setup| setup.budget.open.len());
        let setup = setup.unwrap_or(&setups[0]);
        let devices = calibrating_devices(&jobs[0], self.helpers);
        let run = start(&jobs[0], &devices, setup, work)?;
        let types = each_remembered(parts, "types", |missing| {
            let budgets = Vec::from_iter(missing.iter().map(|&place| &setups[indices[place]].budget));
            allocation::choose_types(&run, &budgets, &setup.survey, &setup.long_survey)
        })?;
        let size = |((&index, work), types)| Size { index, label: ladder.label(index), work, types };
        let sizes = Vec::from_iter(indices.iter().zip(parts).zip(&types).map(size));
        gptq::round_models(&run, &sizes, &setup.sequences)?;
        Ok(types)
    }
}

/// A record from each folder. `make` gives those that no earlier run has saved, by their places among the folders.
fn each_remembered<T: serde::Serialize + serde::de::DeserializeOwned>(
    parts: &[Work],
    name: &str,
    make: impl FnOnce(&[usize]) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let missing = Vec::from_iter((0..parts.len()).filter(|&place| parts[place].find::<T>(name).is_none()));
    if !missing.is_empty() {
        missing.iter().zip(make(&missing)?).try_for_each(|(&place, record)| parts[place].save(name, &record))?;
    }
    parts.iter().map(|part| part.load(name)).collect()
}

/// Adds what calibration did not reach, and notes which of that is `unexpected`.
fn coverage(model: &Stored, mut calibration: Calibration, unexpected: &mut BTreeSet<String>) -> Calibration {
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
