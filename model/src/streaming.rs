//! The forward pass with one section of the model in memory at a time, for models that do not fit a device whole.
//!
//! Calibration, evaluation and the recording of a fingerprint take their tokens through
//! [`language_sections`], with a [`LoadedSection`] for each.

use std::sync::Arc;

use qconv_error::{Context, Result, ensure};
use qconv_format::{Architecture, Role, Section, TensorSource};
use qconv_kernels::{Inference, Matrix, Precision, WeightShape};

use crate::section::one_each;
use crate::{Activations, Layer, Sublayer};

/// Weights of the output head that are on the device at once.
pub const SLAB_WEIGHTS: usize = 32 << 20;

/// The sections of the language model, in the order in which tokens pass through them.
pub fn language_sections(architecture: &Architecture) -> Vec<Section> {
    architecture.sections().into_iter().filter(|&section| section != Section::Vision).collect()
}

/// The embedding, a layer, the final norm or the MTP head, ready to run.
pub struct LoadedSection<'a> {
    device: Arc<dyn Inference>,
    pub source: &'a dyn TensorSource,
    pub section: Section,
    /// `None` at the two ends, whose weights are read as they are needed.
    pub layer: Option<Layer>,
}

/// All that a section computed for a batch.
pub struct Trace {
    /// In the MTP head, the input of `MtpProjection`.
    pub joined: Option<Matrix>,
    /// The residual stream before the first sublayer.
    pub input: Matrix,
    /// In the order of [`Sublayer::ALL`].
    pub sublayers: Vec<Activations>,
    /// In a section that ends with a norm, what goes to the output head.
    pub states: Option<Matrix>,
}

impl Trace {
    /// The residual stream after so many sublayers.
    pub fn residual(&self, sublayers: usize) -> &Matrix {
        self.sublayers[..sublayers].last().map_or(&self.input, |last| &last.residual)
    }

    pub fn last_residual(&self) -> &Matrix {
        self.residual(self.sublayers.len())
    }

    /// What the next section reads.
    pub fn output(&self) -> &Matrix {
        self.states.as_ref().unwrap_or(self.last_residual())
    }
}

impl<'a> LoadedSection<'a> {
    pub fn load(
        device: Arc<dyn Inference>,
        source: &'a dyn TensorSource,
        section: Section,
        precision: Precision,
    ) -> Result<Self> {
        let kind = source.architecture().layer_kind(section);
        let layer = kind.map(|_| Layer::load(device.clone(), source, section, precision)).transpose()?;
        Ok(Self { device, source, section, layer })
    }

    pub fn with_layer(&self, layer: Layer) -> Self {
        Self { layer: Some(layer), device: self.device.clone(), ..*self }
    }

    /// Runs whole sequences, given the [output](Trace::output) of the section before. The embedding has none before it.
    pub fn forward(&self, sequences: &[Vec<u32>], previous: Option<Matrix>) -> Result<Trace> {
        let input = previous.map_or_else(|| embed(&*self.device, self.source, &sequences.concat()), Ok)?;
        let mut trace = Trace { joined: None, input, sublayers: Vec::new(), states: None };
        if self.section == Section::Output {
            trace.states = Some(final_norm(&*self.device, self.source, &trace.input)?);
        }
        let Some(layer) = &self.layer else { return Ok(trace) };
        if self.section == Section::Mtp {
            let joined = mtp_input(layer, self.source, sequences, &trace.input)?;
            trace.input = layer.mtp_residual(trace.joined.insert(joined));
        }
        let lengths: Vec<usize> = sequences.iter().map(Vec::len).collect();
        for sublayer in Sublayer::ALL {
            trace.sublayers.push(layer.trace(sublayer, trace.last_residual(), &lengths, None)?);
        }
        trace.states = (self.section == Section::Mtp).then(|| layer.mtp_output(trace.last_residual()));
        Ok(trace)
    }
}

/// The input of `MtpProjection`: each token but a sequence's first, with the main model's final state before it.
pub fn mtp_input(head: &Layer, table: &dyn TensorSource, sequences: &[Vec<u32>], states: &Matrix) -> Result<Matrix> {
    let tokens: Vec<u32> = sequences.iter().flat_map(|sequence| &sequence[1..]).copied().collect();
    let has_next = sequences.iter().flat_map(|sequence| (1..=sequence.len()).map(|next| next < sequence.len()));
    let rows: Vec<_> = has_next.enumerate().filter(|&(_, has_next)| has_next).map(|(row, _)| (states, row)).collect();
    Ok(head.mtp_input(&embed(head.device(), table, &tokens)?, &head.device().gather(&rows)))
}

fn embed(device: &dyn Inference, source: &dyn TensorSource, tokens: &[u32]) -> Result<Matrix> {
    let spec = source.architecture().tensor(Section::Embedding, Role::Embedding).context("no embedding")?;
    let mut values = Vec::with_capacity(tokens.len() * spec.columns());
    for token in tokens.iter().map(|&token| token as usize) {
        ensure!(token < spec.rows(), "the tokenizer gave id {token}, but the embedding has {} rows", spec.rows());
        values.extend(source.read_rows_f32(&spec, token..token + 1)?);
    }
    Ok(device.upload(tokens.len(), spec.columns(), values))
}

pub(crate) fn final_norm(device: &dyn Inference, source: &dyn TensorSource, residual: &Matrix) -> Result<Matrix> {
    let spec = source.architecture().tensor(Section::Output, Role::OutputNorm).context("no final norm")?;
    let weight = device.upload(1, spec.columns(), source.read_f32(&spec)?);
    Ok(device.rms_norm(residual, &weight, source.architecture().norm_eps))
}

/// Every state's logits, row after row on the host.
pub fn logits(device: &dyn Inference, source: &dyn TensorSource, states: &Matrix) -> Result<Vec<f32>> {
    let spec = source.architecture().head();
    let vocabulary = spec.rows();
    let slab_rows = SLAB_WEIGHTS.div_ceil(spec.columns()).next_multiple_of(source.dtype(&spec).tile_rows());
    let mut logits = vec![0.0; states.rows() * vocabulary];
    for first in (0..vocabulary).step_by(slab_rows) {
        let rows = first..vocabulary.min(first + slab_rows);
        let shape = WeightShape::dense(rows.len(), spec.columns());
        let bytes = source.read_rows(&spec, rows.clone())?;
        let [slab] =
            one_each(device.linear(states, &[&device.load(shape, source.dtype(&spec), Precision::Reduced, &bytes)?]));
        for (logits, slab) in logits.chunks_exact_mut(vocabulary).zip(device.download(&slab)?.chunks_exact(rows.len()))
        {
            logits[rows.clone()].copy_from_slice(slab);
        }
    }
    Ok(logits)
}
