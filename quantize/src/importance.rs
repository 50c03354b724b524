//! The importance of each input column: its mean square over the calibration tokens.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use qconv_convert::{Imatrix, ImatrixEntry};
use qconv_format::{Architecture, Role, Section, TensorSpec};
use qconv_kernels::{Device, Matrix, Routes};
use serde::{Deserialize, Serialize};

use crate::Stage;
use crate::batches::Batches;
use crate::inputs::Input;
use crate::run::Run;
use crate::stages::{Stages, Trace};
use crate::tape::Tape;
use crate::tensors::{all_finite, matrices, pick_rows, section_name};

/// An expert with fewer tokens counts as rare.
pub(crate) const RARE_TOKENS: usize = 256;
/// What all experts saw counts for this many tokens in each one's importance.
const POOLED_TOKENS: f32 = 32.0;
/// A tied embedding is also looked up, where every column matters alike: this share of the mean goes to each.
const TIED_DAMPING: f32 = 0.1;

/// What one section's matrices saw.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Importance(BTreeMap<String, Seen>);

#[derive(Serialize, Deserialize)]
struct Seen {
    /// Of squares, a run of columns per expert.
    sums: Vec<f32>,
    /// Of tokens, per expert.
    counts: Vec<f32>,
}

fn record_name(section: Section) -> String {
    format!("importance of {}", section_name(section))
}

/// llama.cpp calls the head `output.weight` even when it is tied.
fn given<'a>(imatrix: &'a Imatrix, architecture: &Architecture, spec: &TensorSpec) -> Option<&'a ImatrixEntry> {
    let as_head = || imatrix.entries.get("output.weight").filter(|_| *spec == architecture.head());
    imatrix.entries.get(&spec.name).or_else(as_head)
}

/// A warning if some entries are for no tensor of the model. llama.cpp fuses a few, so that is no error.
pub(crate) fn stray_entries(imatrix: &Imatrix, architecture: &Architecture) -> Option<String> {
    let known: BTreeSet<_> =
        architecture.tensors().into_iter().map(|spec| spec.name).chain(["output.weight".into()]).collect();
    let strays: Vec<_> = imatrix.entries.keys().filter(|name| !known.contains(*name)).collect();
    let first = strays.first()?;
    Some(format!(
        "{} entries of the imatrix, such as `{first}`, match no tensor; it may be for another model",
        strays.len()
    ))
}

pub(crate) fn check_imatrix(imatrix: &Imatrix, architecture: &Architecture) -> Result<()> {
    let mut used = 0;
    for spec in architecture.tensors().iter().filter(|spec| spec.role.is_quantizable()) {
        let Some(entry) = given(imatrix, architecture, spec) else { continue };
        let (found, wanted) = ([entry.counts.len(), entry.columns()], [spec.weight_shape().experts, spec.columns()]);
        ensure!(
            found == wanted,
            "its entry for `{}` has the shape {found:?}, and the model needs {wanted:?}",
            spec.name
        );
        used += 1;
    }
    ensure!(used > 0, "it has no entry for any of the model's tensors");
    Ok(())
}

impl Importance {
    /// What was measured, if anything was, and over it what the user's imatrix holds.
    pub fn of(run: &Run, section: Section) -> Result<Self> {
        let mut importance: Self =
            if run.measures_importance { run.work.load(&record_name(section))? } else { Self::default() };
        for spec in matrices(run.architecture(), section) {
            if let Some(entry) = run.imatrix.and_then(|imatrix| given(imatrix, run.architecture(), &spec)) {
                importance.0.insert(spec.name, Seen { sums: entry.sums.clone(), counts: entry.counts.clone() });
            }
        }
        Ok(importance)
    }

    pub fn into_entries(self) -> impl Iterator<Item = (String, ImatrixEntry)> {
        self.0.into_iter().map(|(name, Seen { sums, counts })| (name, ImatrixEntry { sums, counts }))
    }

    /// Over all experts.
    pub fn pooled(&self, spec: &TensorSpec) -> Option<Vec<f32>> {
        let seen = self.0.get(&spec.name)?;
        let tokens = Some(seen.counts.iter().sum::<f32>()).filter(|&tokens| tokens > 0.0)?;
        let mut means = vec![0.0; spec.columns()];
        for sums in seen.sums.chunks(spec.columns()) {
            means.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += sum / tokens);
        }
        Some(means)
    }

    /// A run of columns per expert, each leaning on the pooled estimate as far as it lacks tokens of its own.
    pub fn per_expert(&self, spec: &TensorSpec) -> Option<Vec<f32>> {
        let (seen, mut pooled) = (self.0.get(&spec.name)?, self.pooled(spec)?);
        let mean = pooled.iter().map(|value| value / spec.columns() as f32).sum::<f32>();
        match spec.role {
            Role::Embedding => return Some(pooled.iter().map(|value| value + TIED_DAMPING * mean).collect()),
            // Experts share their input, but not the meaning of their inner channels.
            Role::ExpertDown => pooled.fill(mean),
            Role::ExpertGate | Role::ExpertUp => {}
            _ => return Some(pooled),
        }
        let experts = seen.sums.chunks(spec.columns()).zip(&seen.counts);
        let blend = |sum: f32, count: f32, pooled: f32| pooled + (sum - count * pooled) / (count + POOLED_TOKENS);
        let columns = experts.flat_map(|(sums, &count)| {
            sums.iter().zip(&pooled).map(move |(&sum, &pooled)| blend(sum, count, pooled).max(0.0))
        });
        Some(columns.collect())
    }

    pub fn tokens(&self, spec: &TensorSpec, expert: usize) -> usize {
        self.0.get(&spec.name).map_or(0, |seen| seen.counts[expert] as usize)
    }
}

/// Sums of squares on the device, for each input of a section: a vector and a count per expert.
struct Tally<'a> {
    device: &'a dyn Device,
    inputs: BTreeMap<Input, Vec<(Matrix, usize)>>,
}

impl Tally<'_> {
    fn add(&mut self, kind: Input, expert: usize, input: &Matrix) {
        let experts = self.inputs.entry(kind).or_default();
        while experts.len() <= expert {
            experts.push((self.device.zeros(1, input.columns()), 0));
        }
        self.device.add_column_squares(&mut experts[expert].0, input);
        experts[expert].1 += input.rows();
    }

    fn add_trace(&mut self, trace: &Trace) -> Result<()> {
        self.add(Input::Mixer, 0, &trace.mixer_input);
        self.add(Input::Mixed, 0, &trace.mixed);
        self.add(Input::Ffn, 0, &trace.ffn_input);
        self.add(Input::Hidden, 0, &trace.hidden);
        let Some((routing, inner)) = &trace.experts else { return Ok(()) };
        let routes = self.device.routes(routing)?;
        for (expert, visits) in visits(&routes) {
            let tokens = visits.iter().map(|visit| visit / routes.active);
            self.add(Input::Routed, expert, &pick_rows(self.device, &trace.ffn_input, tokens));
            self.add(Input::ExpertHidden, expert, &pick_rows(self.device, inner, visits));
        }
        Ok(())
    }

    fn finish(self, specs: Vec<TensorSpec>) -> Result<Importance> {
        let mut importance = Importance::default();
        for spec in specs {
            let Some(experts) = Input::of(spec.role).and_then(|input| self.inputs.get(&input)) else { continue };
            let mut seen = Seen { sums: Vec::new(), counts: Vec::new() };
            for (sums, count) in experts {
                seen.sums.extend(self.device.download(sums)?);
                seen.counts.push(*count as f32);
            }
            seen.counts.resize(spec.weight_shape().experts, 0.0);
            seen.sums.resize(seen.counts.len() * spec.columns(), 0.0);
            ensure!(all_finite(&seen.sums), "the input of `{}` overflows\nhint: check the source model", spec.name);
            importance.0.insert(spec.name, seen);
        }
        Ok(importance)
    }
}

/// For each expert that was chosen, the indices in `routes` where it was.
pub(crate) fn visits(routes: &Routes) -> BTreeMap<usize, Vec<usize>> {
    let mut visits: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    routes
        .experts
        .iter()
        .enumerate()
        .for_each(|(visit, &expert)| visits.entry(expert as usize).or_default().push(visit));
    visits
}

/// Runs the source on `sequences` and saves every section's importance in the work folder.
pub(crate) fn measure(run: &Run, sequences: &[Vec<u32>]) -> Result<()> {
    let batches = Batches::new(run.device, sequences, run.work.folder());
    let is_finished = |section| run.work.sealed(&record_name(section)).is_some();
    run.sweep(Stage::Importance, "", is_finished, |section, tapes| {
        let mut tally = Tally { device: &**run.device, inputs: BTreeMap::new() };
        observe(run, &batches, section, tapes, &mut tally)?;
        run.work.save(&record_name(section), &tally.finish(matrices(run.architecture(), section))?)
    })
}

fn observe(run: &Run, batches: &Batches, section: Section, tapes: &mut Vec<Tape>, tally: &mut Tally) -> Result<()> {
    match section {
        Section::Embedding => tapes.push(batches.embed(run.source)?),
        Section::Output => {
            batches.normalize(run.source, &mut tapes[0])?;
            for batch in batches.of(section) {
                tally.add(Input::Final, 0, &batch.read(&tapes[0])?);
            }
        }
        _ => {
            let stages = Stages::load(run.device, run.source, section)?;
            if section == Section::Mtp {
                let joined = batches.join_for_mtp(&stages, run.source, &tapes[0])?;
                for batch in batches.of(section) {
                    tally.add(Input::Joined, 0, &batch.read(&joined)?);
                }
                tapes[0] = batches.project(&stages, &joined)?;
            }
            for batch in batches.of(section) {
                let trace = stages.trace(batch.read(&tapes[0])?, &batch)?;
                stages.keep(&trace, &batch, &mut tapes[0])?;
                tally.add_trace(&trace)?;
            }
        }
    }
    Ok(())
}
