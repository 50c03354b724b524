//! The work on one section of one size: rounding its matrices into the work folder.

use qconv_error::{Context, Result};
use qconv_format::{Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{Device, Matrix};
use qconv_model::Layer;

use super::Size;
use super::heads::HeadHessians;
use super::hessian::{FactoredHessian, FitTarget, Statistics};
use super::matrix::{Output, Rounding};
use super::stored::{Outcome, Outcomes, Stored};
use crate::Event;
use crate::device_pool::side_by_side;
use crate::forward::{ActivationStore, Batch, Batches, Input, Place, not_finite};
use crate::imatrix::RARE_TOKENS;
use crate::run::Run;
use crate::tensors::{matrices, mean, vector};
use crate::transform::Prepared;

pub(super) struct Rounder<'a> {
    pub device: &'a dyn Device,
    pub run: &'a Run<'a>,
    pub batches: &'a Batches<'a>,
    pub size: &'a Size<'a>,
    pub section: Section,
    pub prepared: &'a Prepared<'a>,
    stored: Stored<'a>,
}

/// Empty statistics of the input that these matrices share.
pub(super) fn statistics_for<'a>(device: &'a dyn Device, specs: &[TensorSpec], tokens: usize) -> Statistics<'a> {
    let outputs = specs.iter().map(|spec| spec.weight_shape().rows).sum();
    Statistics::new(device, tokens, specs[0].columns(), outputs)
}

impl<'a> Rounder<'a> {
    /// Stores the small tensors that hold scales.
    pub fn new(run: &'a Run, batches: &'a Batches, size: &'a Size, prepared: &'a Prepared) -> Result<Self> {
        let section = prepared.examined.section;
        let weights = &prepared.weights;
        let mut stored = Stored::new(weights, size.work, Outcomes::new());
        for spec in run.architecture().section_tensors(section) {
            if !spec.role.is_quantizable() && weights.changes(&spec) {
                let mut file = size.work.create(&spec.name)?;
                file.write(&weights.read(&spec)?)?;
                file.seal()?;
                stored.outcomes.insert(spec.name.clone(), Outcome::new(weights.dtype(&spec)));
            }
        }
        Ok(Self { device: &**run.device, run, batches, size, section, prepared, stored })
    }

    pub fn specs(&self, input: Input) -> Vec<TensorSpec> {
        input.matrices(self.run.architecture(), self.section)
    }

    /// The source's layer with this size's small tensors. Each large matrix must be [replaced](Self::replace) before
    /// it runs.
    pub fn own_layer(&self, exact: &Layer) -> Result<Layer> {
        let mut specs = self.run.architecture().section_tensors(self.section);
        specs.retain(|spec| !spec.role.is_quantizable() && self.prepared.weights.changes(spec));
        let mut layer = exact.clone();
        self.replace(&mut layer, &specs).map(|()| layer)
    }

    pub fn replace(&self, layer: &mut Layer, specs: &[TensorSpec]) -> Result<()> {
        specs.iter().try_for_each(|spec| layer.reload(&self.stored, spec))
    }

    pub fn begin(&self, specs: &[TensorSpec]) -> Result<(Vec<Rounding<'a>>, Vec<Output>)> {
        let search = self.run.effort.search();
        let begin = |spec: &TensorSpec| {
            let dtype = self.size.types[&spec.name].dtype;
            let rounding = Rounding { prepared: self.prepared, spec: spec.clone(), dtype, search, heads: None };
            let output = Output::new(&rounding, self.size.work.create(&spec.name)?);
            Ok((rounding, output))
        };
        specs.iter().map(begin).collect()
    }

    pub fn end(&mut self, outputs: Vec<Output>) -> Result<()> {
        for Output { spec, file, outcome, .. } in outputs {
            file.seal()?;
            self.stored.outcomes.insert(spec.name, outcome);
        }
        Ok(())
    }

    pub fn without_gptq(&mut self) -> Result<()> {
        let pool = &self.run.pool;
        let specs = matrices(self.run.architecture(), self.section);
        let (roundings, mut outputs) = self.begin(&specs)?;
        let mut tasks = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            for (expert, importance) in self.prepared.importance_of(spec).into_iter().enumerate() {
                let tokens = self.prepared.examined.importance.tokens(spec, expert);
                let is_rare = spec.role == Role::ExpertGate && tokens < RARE_TOKENS && importance.is_some();
                outputs[index].outcome.pooled += usize::from(is_rare);
                let importance = importance.filter(|_| tokens > 0 || spec.role != Role::ExpertDown);
                tasks.extend(roundings[index].slabs(expert).map(|rows| (index, rows, importance.clone())));
            }
        }
        pool.spread(
            &pool.devices,
            &tasks,
            |&device, (index, rows, importance)| {
                let importance = importance.clone().map(|columns| vector(device, columns));
                roundings[*index].round_to_nearest(device, rows.clone(), importance.as_ref())
            },
            |&(index, ..), slab| outputs[index].add(slab),
        )?;
        self.end(outputs)
    }

    pub fn factorize(&self, specs: &[TensorSpec], statistics: Statistics<'a>) -> Result<Option<FactoredHessian<'a>>> {
        let dtypes = specs.iter().map(|spec| self.size.types[&spec.name].dtype);
        let dtypes: Vec<_> = dtypes.filter(|dtype| dtype.is_quantized()).collect();
        if dtypes.is_empty() {
            return Ok(None);
        }
        let factored = statistics.factorize(&dtypes, Input::of(specs[0].role));
        factored.with_context(|| format!("cannot use the input of `{}`", specs[0].name))
    }

    /// Rounds dense matrices that share an input. Each device that takes some slabs factorizes for itself.
    pub fn round(
        &mut self,
        specs: &[TensorSpec],
        statistics: Statistics<'a>,
        heads: Option<&HeadHessians>,
    ) -> Result<()> {
        let pool = &self.run.pool;
        let (mut roundings, mut outputs) = self.begin(specs)?;
        for rounding in &mut roundings {
            rounding.heads = heads.and_then(|heads| heads.feedback(rounding.spec.role, rounding.dtype));
        }
        let slabs = roundings.iter().enumerate();
        let tasks: Vec<_> = slabs.flat_map(|(index, one)| one.slabs(0).map(move |rows| (index, rows))).collect();
        let devices = pool.needed_for(tasks.len());
        let mut copies = devices[1..].iter().map(|&device| statistics.sent_to(device)).collect::<Result<Vec<_>>>()?;
        copies.insert(0, statistics);
        let factors = side_by_side(copies, |statistics| self.factorize(specs, statistics));
        let factors = factors.into_iter().collect::<Result<Vec<_>>>()?;
        let methods = roundings.iter().map(|rounding| rounding.method(0, factors[0].as_ref()));
        let methods = methods.collect::<Result<Vec<_>>>()?;
        pool.spread(
            &devices.iter().copied().zip(factors).collect::<Vec<_>>(),
            &tasks,
            |(device, factored), (index, rows)| {
                roundings[*index].round_with(methods[*index], *device, factored.as_ref(), rows.clone())
            },
            |&(index, _), slab| outputs[index].add(slab),
        )?;
        self.end(outputs)
    }

    /// Rounds such matrices, and has the layer use them from here on.
    pub fn round_in(&mut self, layer: &mut Layer, specs: &[TensorSpec], statistics: Statistics<'a>) -> Result<()> {
        self.round(specs, statistics, None)?;
        self.replace(layer, specs)
    }

    pub fn blame(&self, place: Place) -> impl FnOnce() -> qconv_error::Error {
        move || not_finite(self.run.source, self.section, place)
    }

    /// Stores a batch's activations, unless one is not finite.
    pub fn write(&self, batch: &Batch, store: &mut ActivationStore, matrix: &Matrix, place: Place) -> Result<()> {
        batch.write(store, matrix, self.blame(place))
    }

    /// Both streams are past the final norm.
    pub fn output_head(&mut self, original: &ActivationStore, rounded: &ActivationStore) -> Result<()> {
        let architecture = self.run.architecture();
        let specs = [architecture.head()];
        let mut statistics = statistics_for(self.device, &specs, rounded.rows());
        for batch in self.batches.of(self.section) {
            // Compensation that suits the head would change what a tied table gives when it is looked up.
            let target = if architecture.tied_embeddings {
                FitTarget::Weights
            } else {
                FitTarget::Inputs(batch.read(original)?)
            };
            statistics.add(batch.read(rounded)?, target, None);
        }
        self.round(&specs, statistics, None)
    }

    pub fn finish(self) -> Result<()> {
        self.stored.finish(self.section)?;
        let specs = matrices(self.run.architecture(), self.section);
        if !specs.is_empty() {
            let bytes: usize = specs.iter().map(|spec| spec.bytes(self.stored.dtype(spec))).sum();
            (self.run.progress)(Event::Rounded {
                name: self.size.label.map_or(self.section.to_string(), |label| format!("{} of {label}", self.section)),
                bits_per_weight: 8.0 * bytes as f64 / specs.iter().map(TensorSpec::elements).sum::<usize>() as f64,
                error: mean(specs.iter().map(|spec| self.stored.outcomes[&spec.name].error().unwrap_or(0.0))),
            });
        }
        Ok(())
    }
}
