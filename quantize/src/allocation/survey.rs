//! The few tokens on which choices of types are tried, and their KL divergence from end to end.

use qconv_error::Result;
use qconv_format::Section;

use super::trial::{self, Trial};
use crate::eval::logits::{Comparison, Predictor, compare};
use crate::forward::{ActivationStore, Batches};
use crate::run::Run;
use crate::tensors::mean;
use crate::types::Types;
use crate::{Effort, Stage};

/// Shorter sequences than this would add nothing to the short ones.
const SHORTEST_LONG: usize = 512;

/// The tokens on which each tensor is probed. The end-to-end figures use all of the survey's.
pub(crate) fn probe_tokens(effort: Effort) -> usize {
    if effort == Effort::Max { 2048 } else { 512 }
}

/// The length of the one long sequence of a job with so many calibration tokens.
pub(crate) fn long_probe_tokens(effort: Effort, tokens: usize) -> Option<usize> {
    Some((tokens / 8).min(4096)).filter(|&length| length >= SHORTEST_LONG && effort != Effort::Fast)
}

pub(super) struct Survey<'a> {
    pub run: &'a Run<'a>,
    pub short: Batches<'a>,
    /// One sequence, or none.
    pub long: Batches<'a>,
}

impl<'a> Survey<'a> {
    pub fn new(run: &'a Run<'a>, short: &'a [Vec<u32>], long: &'a [Vec<u32>]) -> Self {
        let batches = |sequences| Batches::new(run.device, sequences, run.work.folder());
        Self { run, short: batches(short).of_size(probe_tokens(run.effort)), long: batches(long) }
    }

    /// Takes a stream of the short sequences through the final norm, and gives every other position.
    pub fn scored_states(&self, stream: &mut ActivationStore) -> Result<ActivationStore> {
        self.short.advance(&self.short.load(self.run.source, Section::Output)?, stream)?;
        let positions = self.short.sequences.iter().map(|tokens| (1..tokens.len()).step_by(2).collect());
        self.short.select(Section::Output, stream, &positions.collect::<Vec<_>>())
    }

    pub fn klds(&self, original: &ActivationStore, models: &[Predictor]) -> Result<Vec<f64>> {
        let base = Predictor { source: self.run.source, states: original };
        let all = compare(&**self.run.device, base, models, &[])?;
        Ok(all.iter().map(|comparisons| mean(comparisons.iter().map(Comparison::kld))).collect())
    }

    /// The divergence of each of the `choices` from the source, whose final `states` are known. `pass` names them.
    pub fn try_out(&self, pass: &str, choices: &[&Types], states: &[f32]) -> Result<Vec<f64>> {
        let Self { run, short, .. } = self;
        let record = |section: Section| format!("types {pass} up to {section}");
        let is_finished = |section| run.work.sealed(&record(section)).is_some();
        run.sweep(Stage::AllocationCheck, pass, is_finished, |source, section, streams| {
            let importance = &trial::importance(run, section)?;
            let trials = Vec::from_iter(choices.iter().map(|types| Trial { run, source, importance, types }));
            let mut klds = Vec::new();
            match section {
                Section::Embedding => {
                    *streams = trials.iter().map(|trial| short.embed(trial)).collect::<Result<_>>()?
                }
                Section::Layer(_) => {
                    let loaded = short.load(source, section)?;
                    let exact = loaded.layer.as_ref().expect("the section is a layer");
                    // One choice shares many types with the next, which are then rounded once.
                    let mut layer = exact.clone();
                    for (trial, stream) in trials.iter().zip(streams) {
                        trial.apply(section, exact, &mut layer)?;
                        short.advance(&loaded.with_layer(layer.clone()), stream)?;
                    }
                }
                Section::Output => {
                    let rounded =
                        streams.iter_mut().map(|stream| self.scored_states(stream)).collect::<Result<Vec<_>>>()?;
                    let mut original = short.store(rounded[0].rows(), rounded[0].columns())?;
                    original.write_values(0, states)?;
                    let models = trials.iter().zip(&rounded).map(|(source, states)| Predictor { source, states });
                    klds = self.klds(&original, &Vec::from_iter(models))?;
                }
                Section::Mtp | Section::Vision => {}
            }
            run.work.save(&record(section), &klds)
        })?;
        run.work.load(&record(Section::Output))
    }
}
