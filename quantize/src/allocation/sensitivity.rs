//! Chooses types from the harm that rounding each tensor does, and checks the choice against a baseline, whose
//! types come from a rule of thumb.
//!
//! Each tensor is rounded alone, to its type in the baseline, and the error is read off its layer's output. A
//! second stream runs through the whole baseline. Its KL divergence turns layer errors into nats, the unit in which
//! the output head is measured, and is the figure that the allocation has to beat. Further streams, each rounded in one
//! group of layers only, tell how that rate changes with depth.
//!
//! A trellis type is too slow to round the whole model to for that, so [`STAND_IN`] takes its place. A sample of rows
//! then tells what each trellis type's error is beside that one's.

use std::collections::BTreeMap;

use qconv_error::{Context, Result};
use qconv_format::{Section, TensorSource, TensorSpec};
use qconv_kernels::{DType, Matrix, Precision};
use qconv_model::streaming::language_sections;
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::depth;
use super::trial::Trial;
use crate::eval::logits::{Predictor, compare};
use crate::forward::{ActivationStore, Batches, Input, Rerun};
use crate::run::Run;
use crate::tensors::{matrices, mean};
use crate::transform::Prepared;
use crate::types::Types;
use crate::{Codec, Effort, Stage};

/// The MTP head's errors cost speed but never change a reply, so they count for less.
const MTP_WEIGHT: f64 = 0.25;
/// The check sees few tokens, so the baseline has to win by this factor.
const CLEAR_WIN: f64 = 1.05;
/// From this many bits on, 8-bit activations would add noticeably to a tensor's own error.
const FINE_BITS: f64 = 5.0;
const STAND_IN: DType = DType::Iq4Nl;

/// The tokens on which each tensor is probed. The end-to-end figures use all of the survey's.
pub(crate) fn probe_tokens(effort: Effort) -> usize {
    if effort == Effort::Max { 2048 } else { 512 }
}

#[derive(Default, Serialize, Deserialize)]
struct Findings {
    /// By tensor: the mean squared relative error in its layer's output.
    layer_errors: BTreeMap<String, f64>,
    /// By tensor: the weighted squared error of some rows in each type.
    type_errors: BTreeMap<String, BTreeMap<DType, f64>>,
    ending: Option<Ending>,
}

#[derive(Serialize, Deserialize)]
struct Ending {
    head_kld: f64,
    recipe_kld: f64,
    /// With each of [`depth::layer_groups`] rounded alone. Empty at the lowest effort.
    #[serde(default, rename = "stretch_klds")]
    group_klds: Vec<f64>,
    /// The source's final states at the scored positions.
    states: Vec<f32>,
}

fn record_name(section: Section) -> String {
    format!("sensitivity of {section}")
}

fn scored(length: usize) -> impl Iterator<Item = usize> {
    (1..length).step_by(2)
}

pub(crate) fn choose_types(run: &Run, budget: &Budget, sequences: &[Vec<u32>]) -> Result<Types> {
    let baseline = budget.baseline(run.architecture());
    let mut probed = with_stand_ins(&baseline);
    for spec in budget.open.iter().filter(|spec| DType::Q8_0.fits(spec.columns())) {
        probed.entry(spec.name.clone()).and_modify(|choice| choice.dtype = choice.dtype.max(DType::Q8_0));
    }
    let batches = Batches::new(run.device, sequences, run.work.folder()).of_size(probe_tokens(run.effort));
    let Findings { layer_errors, type_errors, ending } =
        Survey { run, codec: budget.codec, batches: &batches, types: &probed }.findings()?;
    let ending = ending.context("the output head was not measured")?;

    let head = run.architecture().head();
    let tensors = run.architecture().tensors();
    let in_main_model = tensors.iter().filter(|spec| spec.section != Section::Mtp);
    let all_errors: f64 = in_main_model.filter_map(|spec| layer_errors.get(&spec.name)).sum();
    let layers_kld = (ending.recipe_kld - ending.head_kld).max(0.1 * ending.recipe_kld);
    let nats_per_error = if all_errors > 0.0 && layers_kld > 0.0 { layers_kld / all_errors } else { 1.0 };
    let error_of_layer = |index| {
        let specs = matrices(run.architecture(), Section::Layer(index));
        specs.iter().filter_map(|spec| layer_errors.get(&spec.name)).sum()
    };
    let errors: Vec<f64> = (0..run.architecture().layers.len()).map(error_of_layer).collect();
    let rates = depth::relative_rates(&errors, &ending.group_klds);
    let cost = |spec: &TensorSpec, dtype: DType| {
        let error = |dtype| type_errors.get(&spec.name).and_then(|errors| errors.get(&dtype)).copied().unwrap_or(0.0);
        let weight = match spec.section {
            Section::Mtp => MTP_WEIGHT,
            Section::Layer(index) => rates[index],
            _ => rates[0],
        };
        let in_layer = weight * nats_per_error * layer_errors.get(&spec.name).unwrap_or(&0.0);
        let probed_kld = in_layer + if *spec == head { ending.head_kld } else { 0.0 };
        probed_kld * error(dtype) / error(probed[&spec.name].dtype).max(f64::MIN_POSITIVE)
    };
    let reason =
        |spec: &TensorSpec, dtype| format!("by measured sensitivity, for about {:.1e} nats", cost(spec, dtype));
    let measured = budget.allocated(cost, reason);

    let same = |one: &Types, other: &Types| one.values().zip(other.values()).all(|(a, b)| a.dtype == b.dtype);
    // With stand-ins, the two choices would look alike.
    if budget.codec == Codec::Trellis || same(&measured, &baseline) {
        return Ok(measured);
    }
    let kld = |name, types| {
        Survey { run, codec: budget.codec, batches: &batches, types: &with_stand_ins(types) }.kld(name, &ending.states)
    };
    let baseline_kld =
        if same(&probed, &with_stand_ins(&baseline)) { ending.recipe_kld } else { kld("fixed", &baseline)? };
    Ok(if kld("measured", &measured)? > CLEAR_WIN * baseline_kld { baseline } else { measured })
}

fn with_stand_ins(types: &Types) -> Types {
    let mut types = types.clone();
    types.values_mut().filter(|choice| choice.dtype.is_trellis()).for_each(|choice| choice.dtype = STAND_IN);
    types
}

/// A look at one choice of types, with few tokens and careless rounding.
struct Survey<'a> {
    run: &'a Run<'a>,
    codec: Codec,
    batches: &'a Batches<'a>,
    types: &'a Types,
}

impl Survey<'_> {
    fn trial(&self, section: Section) -> Result<Trial<'_>> {
        let is_head = section == Section::Embedding && self.run.architecture().tied_embeddings;
        let prepared = Prepared::new(self.run, if is_head { Section::Output } else { section }, self.types)?;
        Ok(Trial { run: self.run, prepared, types: self.types })
    }

    fn findings(&self) -> Result<Findings> {
        let work = self.run.work;
        let is_finished = |section| work.sealed(&record_name(section)).is_some();
        self.run.sweep(Stage::Sensitivity, "", is_finished, |section, streams| {
            work.save(&record_name(section), &self.examine(section, streams)?)
        })?;
        let mut all = Findings::default();
        for section in language_sections(self.run.architecture()) {
            let Findings { layer_errors, type_errors, ending } = work.load(&record_name(section))?;
            all.layer_errors.extend(layer_errors);
            all.type_errors.extend(type_errors);
            all.ending = ending.or(all.ending);
        }
        Ok(all)
    }

    /// The streams are the source's stream, the rounded model's, and one for each group that has begun.
    fn examine(&self, section: Section, streams: &mut Vec<ActivationStore>) -> Result<Findings> {
        let trial = self.trial(section)?;
        let mut findings = Findings::default();
        for spec in matrices(self.run.architecture(), section) {
            findings.type_errors.insert(spec.name.clone(), trial.type_errors(&spec, self.codec)?);
        }
        let groups = depth::layer_groups(self.run.architecture().layers.len());
        if self.run.effort != Effort::Fast && groups.iter().any(|group| section == Section::Layer(group.start)) {
            streams.push(streams[0].duplicate(self.run.work.folder())?);
        }
        match (section, &mut streams[..]) {
            (Section::Output, [original, rounded, partly @ ..]) => {
                findings.ending = Some(self.ending(&trial, original, rounded, partly)?);
            }
            (_, [original, rounded, partly @ ..]) => {
                findings.layer_errors = self.probe(section, &trial, original, rounded, partly)?;
            }
            _ => *streams = vec![self.batches.embed(self.run.source)?, self.batches.embed(&trial)?],
        }
        Ok(findings)
    }

    /// Advances every stream, and gives the error of rounding each matrix alone, which the first batch shows.
    fn probe(
        &self,
        section: Section,
        trial: &Trial,
        original: &mut ActivationStore,
        rounded: &mut ActivationStore,
        partly_rounded: &mut [ActivationStore],
    ) -> Result<BTreeMap<String, f64>> {
        let Self { run, batches, .. } = *self;
        let exact = batches.load(&trial.prepared.weights, section)?;
        let layer = exact.layer.as_ref().context("the section has no layer")?;
        let mut all_rounded = layer.clone();
        let mut errors = BTreeMap::new();
        batches.advance_observed(&exact, original, |batch, trace| {
            if batch.rows.start > 0 {
                return Ok(());
            }
            let rerun = Rerun::new(layer, trace, batch.lengths())?;
            let error = |output| self.relative_error(output, trace.last_residual());
            if section == Section::Layer(0) {
                let table = &run.architecture().section_tensors(Section::Embedding)[0];
                errors.insert(table.name.clone(), error(rerun.with_residual(layer, 0, &batch.read(rounded)?)?)?);
            }
            for spec in matrices(run.architecture(), section).iter().filter(|spec| trial.dtype(spec).is_quantized()) {
                let dtype = trial.dtype(spec);
                let bytes = trial.read(spec)?;
                let load = |precision| run.device.load(spec.weight_shape(), dtype, precision, &bytes);
                let precision = if dtype.bits_per_weight() < FINE_BITS { Precision::Reduced } else { Precision::Full };
                let mut one_rounded = layer.clone();
                one_rounded.replace(spec.role, load(precision)?);
                all_rounded.replace(spec.role, load(Precision::Reduced)?);
                let input = Input::of(spec.role).context("a matrix has no input")?;
                errors.insert(spec.name.clone(), error(rerun.with_reader_of(&one_rounded, input)?)?);
            }
            Ok(())
        })?;
        if section != Section::Mtp {
            let all_rounded = exact.with_layer(all_rounded);
            batches.advance(&all_rounded, rounded)?;
            if let Some((current, earlier)) = partly_rounded.split_last_mut() {
                batches.advance(&all_rounded, current)?;
                earlier.iter_mut().try_for_each(|stream| batches.advance(&exact, stream))?;
            }
        }
        Ok(errors)
    }

    /// Relative to each token's own size, or the few tokens with huge activations would decide alone.
    fn relative_error(&self, mut output: Matrix, exact: &Matrix) -> Result<f64> {
        let device = self.run.device;
        device.add_scaled(&mut output, -1.0, exact);
        let errors = device.download(&device.row_rms(&output))?;
        let sizes = device.download(&device.row_rms(exact))?;
        let relative = errors.iter().zip(sizes).map(|(error, size)| f64::from(error / size).powi(2));
        Ok(mean(relative.map(|error| if error.is_finite() { error } else { 0.0 })))
    }

    fn scored_states(&self, stream: &mut ActivationStore) -> Result<ActivationStore> {
        self.batches.advance(&self.batches.load(self.run.source, Section::Output)?, stream)?;
        self.batches.select(Section::Output, stream, scored)
    }

    fn head_kld(&self, original: &ActivationStore, head: &dyn TensorSource, states: &ActivationStore) -> Result<f64> {
        let base = Predictor { source: self.run.source, states: original };
        let comparisons = compare(&**self.run.device, base, Predictor { source: head, states }, &[])?;
        Ok(mean(comparisons.iter().map(|comparison| comparison.kld())))
    }

    fn ending(
        &self,
        trial: &Trial,
        original: &mut ActivationStore,
        rounded: &mut ActivationStore,
        partly: &mut [ActivationStore],
    ) -> Result<Ending> {
        let original = self.scored_states(original)?;
        let rounded = self.scored_states(rounded)?;
        let group_kld = |stream| self.head_kld(&original, self.run.source, &self.scored_states(stream)?);
        Ok(Ending {
            group_klds: partly.iter_mut().map(group_kld).collect::<Result<_>>()?,
            head_kld: self.head_kld(&original, trial, &original)?,
            recipe_kld: self.head_kld(&original, trial, &rounded)?,
            states: original.read(0..original.rows())?,
        })
    }

    /// The whole rounded model's divergence from the source, whose final `states` are known.
    fn kld(&self, name: &str, states: &[f32]) -> Result<f64> {
        let Self { run, batches, .. } = *self;
        let record = |section: Section| format!("{name} types up to {section}");
        let step = |section, streams: &mut Vec<ActivationStore>| {
            let mut kld = 0.0;
            match section {
                Section::Embedding => streams.push(batches.embed(&self.trial(section)?)?),
                Section::Layer(_) => {
                    batches.advance(&batches.load(&self.trial(section)?, section)?, &mut streams[0])?
                }
                Section::Output => {
                    let rounded = self.scored_states(&mut streams[0])?;
                    let mut original = batches.store(rounded.rows(), rounded.columns())?;
                    original.write(0, states)?;
                    kld = self.head_kld(&original, &self.trial(section)?, &rounded)?;
                }
                Section::Mtp | Section::Vision => {}
            }
            run.work.save(&record(section), &kld)
        };
        run.sweep(Stage::AllocationCheck, name, |section| run.work.sealed(&record(section)).is_some(), step)?;
        run.work.load(&record(Section::Output))
    }
}
