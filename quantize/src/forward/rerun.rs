//! Runs a traced layer again from the point where something has changed.

use qconv_error::Result;
use qconv_kernels::{Device, Matrix};
use qconv_model::streaming::Trace;
use qconv_model::{Activations, Hidden, Layer, Sublayer};

use super::inputs::Input;
use crate::tensors::pick_rows;

/// Only some of the traced rows are followed to the layer's end. The mixer still reads them all.
pub(crate) struct Rerun<'a> {
    device: &'a dyn Device,
    trace: &'a Trace,
    lengths: Vec<usize>,
    rows: Vec<usize>,
    /// The residual stream at those rows before the feed-forward network, and what that makes of it.
    between: Matrix,
    fed: Activations,
    /// The traced choice of experts is kept: a flipped route is chance, not sensitivity.
    experts: Option<Vec<u32>>,
}

impl<'a> Rerun<'a> {
    pub fn new(
        device: &'a dyn Device,
        layer: &Layer,
        trace: &'a Trace,
        lengths: Vec<usize>,
        rows: Vec<usize>,
    ) -> Result<Self> {
        let between = pick_rows(device, trace.residual(1), rows.iter().copied());
        let fed = layer.trace(Sublayer::FeedForward, &between, &[], None)?;
        let routes = fed.hidden.experts.as_ref().map(|experts| device.routes(&experts.router.routing)).transpose()?;
        Ok(Self { device, trace, lengths, rows, between, fed, experts: routes.map(|routes| routes.experts) })
    }

    /// The traced layer's output.
    pub fn exact(&self) -> &Matrix {
        &self.fed.residual
    }

    /// The layer's output for another input.
    pub fn with_input(&self, layer: &Layer, residual: &Matrix) -> Result<Matrix> {
        let input = layer.norm(Sublayer::Mixer, residual);
        self.after_mixer(layer, residual, &layer.hidden_of_sequences(Sublayer::Mixer, &input, &self.lengths, None)?)
    }

    /// The output of a `layer` in which a matrix that reads `input` has been replaced.
    pub fn with_reader_of(&self, layer: &Layer, input: Input) -> Result<Matrix> {
        let Self { trace, .. } = self;
        match (input, &trace.joined) {
            (Input::Joined, Some(joined)) => self.with_input(layer, &layer.mtp_residual(joined)),
            (Input::Mixer, _) => self.with_input(layer, &trace.input),
            (Input::Mixed, _) => self.after_mixer(layer, &trace.input, &trace.sublayers[0].hidden),
            (Input::Hidden | Input::ExpertHidden, _) => {
                Ok(layer.residual_after(Sublayer::FeedForward, &self.between, &self.fed.hidden))
            }
            _ => self.feed_forward(layer, &self.between),
        }
    }

    fn after_mixer(&self, layer: &Layer, residual: &Matrix, mixed: &Hidden) -> Result<Matrix> {
        let pick = |matrix| pick_rows(self.device, matrix, self.rows.iter().copied());
        let mixed = Hidden { dense: pick(&mixed.dense), experts: None };
        self.feed_forward(layer, &layer.residual_after(Sublayer::Mixer, &pick(residual), &mixed))
    }

    fn feed_forward(&self, layer: &Layer, residual: &Matrix) -> Result<Matrix> {
        Ok(layer.trace(Sublayer::FeedForward, residual, &[], self.experts.as_deref())?.residual)
    }
}
