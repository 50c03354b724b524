//! Measures the importance matrix, by running the source on the calibration text.

use std::collections::BTreeMap;

use qconv_error::{Result, ensure};
use qconv_format::TensorSpec;
use qconv_kernels::{Device, Matrix};
use qconv_model::streaming::Trace;
use qconv_model::{Activations, Sublayer};

use super::{Entry, SectionImatrix, record_name};
use crate::Stage;
use crate::forward::{Batches, Input, visits};
use crate::run::Run;
use crate::tensors::{all_finite, matrices, pick_rows};

/// Sums of squares on the device, for each input of a section: a vector and a count per expert.
struct SumsOfSquares<'a> {
    device: &'a dyn Device,
    inputs: BTreeMap<Input, Vec<(Matrix, usize)>>,
}

impl SumsOfSquares<'_> {
    fn add(&mut self, kind: Input, expert: usize, input: &Matrix) {
        let experts = self.inputs.entry(kind).or_default();
        while experts.len() <= expert {
            experts.push((self.device.zeros(1, input.columns()), 0));
        }
        self.device.add_column_squares(&mut experts[expert].0, input);
        experts[expert].1 += input.rows();
    }

    fn add_trace(&mut self, trace: &Trace) -> Result<()> {
        trace.joined.iter().for_each(|joined| self.add(Input::Joined, 0, joined));
        trace.states.iter().for_each(|states| self.add(Input::Final, 0, states));
        for (sublayer, Activations { input, hidden, .. }) in Sublayer::ALL.into_iter().zip(&trace.sublayers) {
            let (first, last) = Input::of_sublayer(sublayer);
            self.add(first, 0, input);
            self.add(last, 0, &hidden.dense);
            let Some(experts) = &hidden.experts else { continue };
            let routes = self.device.routes(&experts.router.routing)?;
            for (expert, visits) in visits(&routes) {
                let tokens = visits.iter().map(|visit| visit / routes.active);
                self.add(Input::Routed, expert, &pick_rows(self.device, input, tokens));
                self.add(Input::ExpertHidden, expert, &pick_rows(self.device, &experts.hidden, visits));
            }
        }
        Ok(())
    }

    fn finish(self, specs: Vec<TensorSpec>) -> Result<SectionImatrix> {
        let mut all = BTreeMap::new();
        for spec in specs {
            let Some(experts) = Input::of(spec.role).and_then(|input| self.inputs.get(&input)) else { continue };
            let mut entry = Entry { sums: Vec::new(), counts: Vec::new() };
            for (sums, count) in experts {
                entry.sums.extend(self.device.download(sums)?);
                entry.counts.push(*count as f32);
            }
            entry.counts.resize(spec.weight_shape().experts, 0.0);
            entry.sums.resize(entry.counts.len() * spec.columns(), 0.0);
            ensure!(all_finite(&entry.sums), "the input of `{}` overflows", spec.name, hint = "check the source model");
            all.insert(spec.name, entry);
        }
        Ok(SectionImatrix(all))
    }
}

/// Runs the source on `sequences` and saves every section's importance in the work folder.
pub(crate) fn measure(run: &Run, sequences: &[Vec<u32>]) -> Result<()> {
    let batches = Batches::new(run.device, sequences, run.work.folder());
    let is_finished = |section| run.work.sealed(&record_name(section)).is_some();
    run.sweep(Stage::Importance, "", is_finished, |source, section, streams| {
        let mut squares = SumsOfSquares { device: &**run.device, inputs: BTreeMap::new() };
        let mut stream = streams.pop().map_or_else(|| batches.store(0, 0), Ok)?;
        batches.advance_observed(&batches.load(source, section)?, &mut stream, |_, trace| squares.add_trace(trace))?;
        streams.push(stream);
        run.work.save(&record_name(section), &squares.finish(matrices(run.architecture(), section))?)
    })
}
