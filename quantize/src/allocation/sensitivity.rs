//! Measures the harm that rounding each tensor does. No budget enters, so the sizes of a ladder share the result.
//!
//! Each tensor is rounded alone, to [`STAND_IN`], and the error is read off its layer's output: on short sequences, and
//! late in a long one. A second stream runs through the model with every layer so rounded. Its KL divergence turns
//! layer errors into nats, the unit in which the output head is measured. Further streams, each rounded in one layer
//! only, tell how that rate changes with depth. A sample of rows then tells what each type's error is beside the
//! stand-in's.

use std::collections::BTreeMap;

use qconv_error::{Context, Result};
use qconv_format::{Architecture, Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{DType, Matrix, Search};
use qconv_model::Layer;
use qconv_model::streaming::{LoadedSection, language_sections};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::depth;
use super::survey::{Survey, probe_tokens};
use super::trial::{self, STAND_IN, Trial};
use crate::eval::logits::Predictor;
use crate::forward::{ActivationStore, Input, Rerun};
use crate::tensors::{Sample, matrices, mean, spread, vector};
use crate::transform::Examined;
use crate::types::{Choice, Types};
use crate::weights::SourceWeights;
use crate::{Codec, Effort, Stage};

/// The MTP head's errors cost speed but never change a reply, so they count for less.
const MTP_WEIGHT: f64 = 0.25;

/// By tensor.
type Errors = BTreeMap<String, f64>;

#[derive(Default, Serialize, Deserialize)]
struct Findings {
    /// The mean squared relative error in the layer's output, on the short sequences and on the long one.
    short_errors: Errors,
    long_errors: Errors,
    /// By tensor: the error in each type that it may get, over that of the trial.
    type_errors: BTreeMap<String, BTreeMap<DType, f64>>,
    ending: Option<Ending>,
}

#[derive(Serialize, Deserialize)]
struct Ending {
    head_kld: f64,
    /// With all but the head rounded.
    layers_kld: f64,
    /// With each layer rounded alone. Empty at the lowest effort.
    klds_by_layer: Vec<f64>,
    /// The source's final states at the scored positions.
    states: Vec<f32>,
}

pub(super) struct Sensitivities {
    /// By tensor: the KL divergence that its trial causes.
    nats: Errors,
    type_errors: BTreeMap<String, BTreeMap<DType, f64>>,
    pub states: Vec<f32>,
}

fn record_name(section: Section) -> String {
    format!("sensitivity of {section}")
}

/// How much of a matrix's error is left after error feedback, beside a feed-forward network's. The trials have none.
fn left_by_feedback(architecture: &Architecture, role: Role) -> f64 {
    let of_heads = match role {
        Role::Query if architecture.attention.gated => 0.75,
        Role::Query | Role::Key => 0.5,
        _ => 1.0,
    };
    of_heads * if matches!(Input::of(role), Some(Input::Mixer | Input::Mixed)) { 0.8 } else { 1.0 }
}

impl Sensitivities {
    /// Only what the budget's rules settle counts, not its size.
    pub fn measure(survey: &Survey, budget: &Budget) -> Result<Self> {
        let run = survey.run;
        let architecture = run.architecture();
        let mut types = budget.settled.clone();
        for spec in budget.open.iter().filter(|spec| spec.fits(STAND_IN)) {
            types.insert(spec.name.clone(), Choice { dtype: STAND_IN, reason: String::new() });
        }
        let probe = Probe { survey, codec: budget.codec, types: &types };
        let Findings { short_errors, long_errors, type_errors, ending } = probe.findings()?;
        let ending = ending.context("the output head was not measured")?;

        let tensors = architecture.tensors();
        let error_of = |specs: &mut dyn Iterator<Item = &TensorSpec>| -> f64 {
            specs.filter_map(|spec| short_errors.get(&spec.name)).sum()
        };
        let all_errors = error_of(&mut tensors.iter().filter(|spec| spec.section != Section::Mtp));
        let nats_per_error = Some(ending.layers_kld / all_errors).filter(|rate| rate.is_normal()).unwrap_or(1.0);
        let of_layer = |index| error_of(&mut tensors.iter().filter(|spec| spec.section == Section::Layer(index)));
        let rates =
            depth::relative_rates(&Vec::from_iter((0..architecture.layers.len()).map(of_layer)), &ending.klds_by_layer);
        let nats = |spec: &TensorSpec| {
            let weight = match spec.section {
                Section::Mtp => MTP_WEIGHT,
                Section::Layer(index) => rates[index],
                _ => rates[0],
            };
            let errors =
                Vec::from_iter([&short_errors, &long_errors].into_iter().filter_map(|all| all.get(&spec.name)));
            let left = if run.effort == Effort::Fast { 1.0 } else { left_by_feedback(architecture, spec.role) };
            let in_layer = weight * left * nats_per_error * mean(errors.into_iter().copied());
            (spec.name.clone(), in_layer + if *spec == architecture.head() { ending.head_kld } else { 0.0 })
        };
        Ok(Self { nats: budget.open.iter().map(nats).collect(), type_errors, states: ending.states })
    }

    /// The KL divergence that an open tensor causes in this type.
    pub fn cost(&self, spec: &TensorSpec, dtype: DType) -> f64 {
        self.nats[&spec.name] * self.type_errors[&spec.name].get(&dtype).unwrap_or(&0.0)
    }
}

struct Probe<'a> {
    survey: &'a Survey<'a>,
    codec: Codec,
    types: &'a Types,
}

impl Probe<'_> {
    fn findings(&self) -> Result<Findings> {
        let run = self.survey.run;
        let is_finished = |section| run.work.sealed(&record_name(section)).is_some();
        run.sweep(Stage::Sensitivity, "", is_finished, |source, section, streams| {
            run.work.save(&record_name(section), &self.examine(source, section, streams)?)
        })?;
        let mut all = Findings::default();
        for section in language_sections(run.architecture()) {
            let Findings { short_errors, long_errors, type_errors, ending } = run.work.load(&record_name(section))?;
            all.short_errors.extend(short_errors);
            all.long_errors.extend(long_errors);
            all.type_errors.extend(type_errors);
            all.ending = ending.or(all.ending);
        }
        Ok(all)
    }

    /// The streams are the source's on the long sequence and on the short ones, the rounded model's, and one for each
    /// layer so far.
    fn examine(
        &self,
        source: &dyn TensorSource,
        section: Section,
        streams: &mut Vec<ActivationStore>,
    ) -> Result<Findings> {
        let Survey { run, short, long } = self.survey;
        let exact = short.load(source, section)?;
        let importance = &trial::importance(run, section)?;
        let trial = Trial { run, source, importance, types: self.types };
        let examined = Examined::new(run, section, SourceWeights { source, layer: exact.layer.as_ref() })?;
        let mut findings = Findings { type_errors: self.type_errors(&examined, &trial)?, ..Findings::default() };
        if run.effort != Effort::Fast && matches!(section, Section::Layer(_)) {
            streams.push(streams[1].duplicate(run.work.folder())?);
        }
        match (&exact.layer, &mut streams[..]) {
            (Some(layer), [far, original, rounded, partly @ ..]) => {
                let mut all_rounded = layer.clone();
                trial.apply(section, layer, &mut all_rounded)?;
                findings.short_errors = self.probe_short(&exact, &all_rounded, original, rounded)?;
                if section != Section::Mtp {
                    findings.long_errors = self.probe_long(&exact, &all_rounded, far)?;
                    let all_rounded = exact.with_layer(all_rounded);
                    short.advance(&all_rounded, rounded)?;
                    if let Some((current, earlier)) = partly.split_last_mut() {
                        short.advance(&all_rounded, current)?;
                        earlier.iter_mut().try_for_each(|stream| short.advance(&exact, stream))?;
                    }
                }
            }
            (None, [_, original, others @ ..]) => findings.ending = Some(self.ending(&trial, original, others)?),
            _ => *streams = vec![long.embed(source)?, short.embed(source)?, short.embed(&trial)?],
        }
        Ok(findings)
    }

    /// The weighted squared error of some rows in each type, once their columns are scaled, over that of the trial.
    fn type_errors(&self, examined: &Examined, trial: &Trial) -> Result<BTreeMap<String, BTreeMap<DType, f64>>> {
        let device = &**self.survey.run.device;
        let prepared = examined.prepare(self.types);
        let error = |weights: &Matrix, dtype, importance: &Option<Vec<f32>>| -> Result<f64> {
            let importance = importance.clone().map(|columns| vector(device, columns));
            let bytes = device.round(weights, dtype, importance.as_ref(), Search::Quick)?;
            Ok(device.sum_of_squares(&device.rounding_error(weights, dtype, &bytes), importance.as_ref())?.min(1e300))
        };
        let mut all = BTreeMap::new();
        for spec in matrices(trial.architecture(), examined.section) {
            let errors: &mut BTreeMap<DType, f64> = all.entry(spec.name.clone()).or_default();
            if !trial.dtype(&spec).is_quantized() {
                continue;
            }
            let importance = examined.importance.of_experts(&spec);
            let scaled_importance = prepared.importance_of(&spec);
            let mut of_trial = f64::MIN_POSITIVE;
            for expert in spread(4, importance.len()) {
                let mut weights = Sample::new(device, trial.source, &spec, expert)?.weights;
                of_trial += error(&weights, trial.dtype(&spec), &importance[expert])?;
                let factors = prepared.weights.column_factors(&spec, expert);
                factors.inspect(|factors| device.scale_columns(&mut weights, factors));
                for dtype in self.codec.candidates(&spec).filter(|dtype| dtype.is_quantized()) {
                    *errors.entry(dtype).or_default() += error(&weights, dtype, &scaled_importance[expert])?;
                }
            }
            errors.values_mut().for_each(|error| *error = (*error / of_trial).min(1e100));
        }
        Ok(all)
    }

    /// Advances the source's stream. Its first batch shows the errors, and at the first layer the embedding's too.
    fn probe_short(
        &self,
        exact: &LoadedSection,
        all_rounded: &Layer,
        original: &mut ActivationStore,
        rounded: &ActivationStore,
    ) -> Result<Errors> {
        let Survey { run, short, .. } = self.survey;
        let layer = exact.layer.as_ref().context("the section has no layer")?;
        let mut errors = Errors::new();
        short.advance_observed(exact, original, |batch, trace| {
            if batch.rows.start == 0 {
                let rerun = Rerun::new(batch.device, layer, trace, batch.lengths(), batch.rows.clone().collect())?;
                errors = self.errors(exact.section, layer, all_rounded, &rerun)?;
                if exact.section == Section::Layer(0) {
                    let table = &run.architecture().section_tensors(Section::Embedding)[0];
                    let output = rerun.with_input(layer, &batch.read(rounded)?)?;
                    errors.insert(table.name.clone(), self.relative_error(output, rerun.exact())?);
                }
            }
            Ok(())
        })?;
        Ok(errors)
    }

    /// The same for the long sequence, of whose second half some tokens count.
    fn probe_long(&self, exact: &LoadedSection, all_rounded: &Layer, stream: &mut ActivationStore) -> Result<Errors> {
        let Survey { run, long, .. } = self.survey;
        let layer = exact.layer.as_ref().context("the section has no layer")?;
        let mut errors = Errors::new();
        long.advance_observed(exact, stream, |batch, trace| {
            let half = batch.rows.len() / 2;
            let rows = spread(probe_tokens(run.effort), half).map(|row| half + row).collect();
            let rerun = Rerun::new(batch.device, layer, trace, batch.lengths(), rows)?;
            errors = self.errors(exact.section, layer, all_rounded, &rerun)?;
            Ok(())
        })?;
        Ok(errors)
    }

    /// Of rounding each matrix alone.
    fn errors(&self, section: Section, exact: &Layer, all_rounded: &Layer, rerun: &Rerun) -> Result<Errors> {
        let mut errors = Errors::new();
        for spec in matrices(self.survey.run.architecture(), section) {
            let weights = all_rounded.weights(spec.role);
            if weights.dtype().is_quantized() {
                let mut one_rounded = exact.clone();
                one_rounded.replace(spec.role, weights.clone());
                let output =
                    rerun.with_reader_of(&one_rounded, Input::of(spec.role).context("a matrix has no input")?)?;
                errors.insert(spec.name, self.relative_error(output, rerun.exact())?);
            }
        }
        Ok(errors)
    }

    /// Relative to each token's own size, or the few tokens with huge activations would decide alone.
    fn relative_error(&self, mut output: Matrix, exact: &Matrix) -> Result<f64> {
        let device = self.survey.run.device;
        device.add_scaled(&mut output, -1.0, exact);
        let errors = device.download(&device.row_rms(&output))?;
        let sizes = device.download(&device.row_rms(exact))?;
        let relative = errors.iter().zip(sizes).map(|(error, size)| f64::from(error / size).powi(2));
        Ok(mean(relative.map(|error| if error.is_finite() { error } else { 0.0 })))
    }

    /// `others` are the rounded model's stream, and then those with one layer rounded.
    fn ending(&self, trial: &Trial, original: &mut ActivationStore, others: &mut [ActivationStore]) -> Result<Ending> {
        let survey = self.survey;
        let original = survey.scored_states(original)?;
        let others = others.iter_mut().map(|stream| survey.scored_states(stream)).collect::<Result<Vec<_>>>()?;
        let mut models = vec![Predictor { source: trial, states: &original }];
        models.extend(others.iter().map(|states| Predictor { source: survey.run.source, states }));
        let klds = survey.klds(&original, &models)?;
        Ok(Ending {
            head_kld: klds[0],
            layers_kld: klds[1],
            klds_by_layer: klds[2..].to_vec(),
            states: original.values()?,
        })
    }
}
