//! The importance matrix (imatrix), as in llama.cpp: the mean square of each input column over the calibration tokens,
//! which is the diagonal of the Hessian. Rounding weighs each column's error by it.

mod measure;

use std::collections::{BTreeMap, BTreeSet};

use qconv_convert::{Imatrix, ImatrixEntry};
use qconv_error::{Result, ensure};
use qconv_format::{Architecture, Role, Section, TensorSpec};
use qconv_model::streaming::language_sections;
use serde::{Deserialize, Serialize};

use crate::forward::Input;
use crate::run::Run;
use crate::tensors::matrices;
pub(crate) use measure::measure;

/// An expert with fewer tokens counts as rare.
pub(crate) const RARE_TOKENS: usize = 256;
/// What all experts saw counts for this many tokens in each one's importance.
const POOLED_TOKENS: f32 = 32.0;
/// A tied embedding is also looked up, where every column matters alike: this share of the mean goes to each.
const TIED_DAMPING: f32 = 0.1;

/// The entries of one section's matrices, by name.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SectionImatrix(BTreeMap<String, Entry>);

#[derive(Serialize, Deserialize)]
struct Entry {
    /// Of squares, a run of columns per expert.
    sums: Vec<f32>,
    /// Of tokens, per expert.
    counts: Vec<f32>,
}

fn record_name(section: Section) -> String {
    format!("importance of {section}")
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
        let found = [entry.counts.len(), entry.columns()];
        let wanted = [spec.weight_shape().experts, spec.columns()];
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

/// For a file that llama.cpp can use.
pub(crate) fn all_entries(run: &Run) -> Result<BTreeMap<String, ImatrixEntry>> {
    let mut entries = BTreeMap::new();
    for section in language_sections(run.architecture()) {
        let of_section = SectionImatrix::of(run, section)?.0.into_iter();
        entries.extend(of_section.map(|(name, Entry { sums, counts })| (name, ImatrixEntry { sums, counts })));
    }
    // llama.cpp may quantize what qconv keeps exact, and then wants an entry. These read the same input as another.
    for spec in run.architecture().tensors().into_iter().filter(|spec| !spec.role.is_quantizable()) {
        let twins = Input::of(spec.role).map(|input| input.matrices(run.architecture(), spec.section));
        let entry = twins.iter().flatten().find_map(|twin| entries.get(&twin.name).cloned());
        entries.extend(entry.map(|entry| (spec.name, entry)));
    }
    Ok(entries)
}

impl SectionImatrix {
    /// What was measured, if anything was, and over it what the user's imatrix holds.
    pub fn of(run: &Run, section: Section) -> Result<Self> {
        let mut importance: Self =
            if run.measures_importance { run.work.load(&record_name(section))? } else { Self::default() };
        for spec in matrices(run.architecture(), section) {
            if let Some(entry) = run.imatrix.and_then(|imatrix| given(imatrix, run.architecture(), &spec)) {
                importance.0.insert(spec.name, Entry { sums: entry.sums.clone(), counts: entry.counts.clone() });
            }
        }
        Ok(importance)
    }

    /// Over all experts.
    pub fn pooled(&self, spec: &TensorSpec) -> Option<Vec<f32>> {
        let entry = self.0.get(&spec.name)?;
        let tokens = Some(entry.counts.iter().sum::<f32>()).filter(|&tokens| tokens > 0.0)?;
        let mut means = vec![0.0; spec.columns()];
        for sums in entry.sums.chunks(spec.columns()) {
            means.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += sum / tokens);
        }
        Some(means)
    }

    /// A run of columns per expert, each leaning on the pooled estimate as far as it lacks tokens of its own.
    pub fn per_expert(&self, spec: &TensorSpec) -> Option<Vec<f32>> {
        let entry = self.0.get(&spec.name)?;
        let mut pooled = self.pooled(spec)?;
        let mean = pooled.iter().map(|value| value / spec.columns() as f32).sum::<f32>();
        match spec.role {
            Role::Embedding => return Some(pooled.iter().map(|value| value + TIED_DAMPING * mean).collect()),
            // Experts share their input, but not the meaning of their inner channels.
            Role::ExpertDown => pooled.fill(mean),
            Role::ExpertGate | Role::ExpertUp => {}
            _ => return Some(pooled),
        }
        let experts = entry.sums.chunks(spec.columns()).zip(&entry.counts);
        let blend = |sum: f32, count: f32, pooled: f32| pooled + (sum - count * pooled) / (count + POOLED_TOKENS);
        let columns = experts.flat_map(|(sums, &count)| {
            sums.iter().zip(&pooled).map(move |(&sum, &pooled)| blend(sum, count, pooled).max(0.0))
        });
        Some(columns.collect())
    }

    /// [`per_expert`](Self::per_expert), cut up.
    pub fn of_experts(&self, spec: &TensorSpec) -> Vec<Option<Vec<f32>>> {
        match self.per_expert(spec) {
            Some(all) => all.chunks(spec.columns()).map(|columns| Some(columns.to_vec())).collect(),
            None => vec![None; spec.weight_shape().experts],
        }
    }

    pub fn tokens(&self, spec: &TensorSpec, expert: usize) -> usize {
        self.0.get(&spec.name).map_or(0, |entry| entry.counts[expert] as usize)
    }
}
