//! Rounds a layer's matrices in the order in which tokens meet them, each making up for the errors before it.
//!
//! In each sublayer, every size first rounds the matrices that read the norm. Then the source's stream goes through the
//! sublayer, once. Last, every size rounds the matrix that adds to the residual stream, and takes its own stream along.

use qconv_error::Result;
use qconv_format::{Role, Section, TensorSource};
use qconv_kernels::Matrix;
use qconv_model::{Activations, Hidden, Layer, Sublayer, streaming};

use super::experts::MixtureActivations;
use super::heads::HeadHessians;
use super::hessian::{FitTarget, Statistics};
use super::rounder::{Rounder, statistics_for};
use super::stored::Stored;
use crate::forward::{ActivationStore, Batch, Batches, Input, Place, not_finite, place_in_sublayer};

/// The source's layer, and its stream.
pub(super) struct Original<'a> {
    pub batches: &'a Batches<'a>,
    pub source: &'a dyn TensorSource,
    pub section: Section,
    pub layer: &'a Layer,
    pub stream: &'a mut ActivationStore,
}

impl Original<'_> {
    pub fn round_layer(mut self, sizes: &mut [(Rounder, &mut ActivationStore)]) -> Result<()> {
        let architecture = self.source.architecture();
        if self.section == Section::Mtp {
            sizes.iter_mut().try_for_each(|(rounder, stream)| rounder.mtp_projection(&self, stream))?;
            self.enter_mtp_head()?;
        }
        for sublayer in Sublayer::ALL {
            if sublayer == Sublayer::FeedForward && architecture.tensor(self.section, Role::Router).is_some() {
                let mut kept = MixtureActivations::new(self.batches, architecture, self.stream.rows())?;
                let Self { source, section, .. } = self;
                let blame = |place| not_finite(source, section, place);
                let weights = self.advance(sublayer, |batch, Activations { input, hidden, .. }| {
                    kept.keep_input(batch, input, hidden.experts.as_ref().map(|experts| &experts.router), &blame)?;
                    kept.keep_hidden(batch, hidden, &blame)
                })?;
                sizes
                    .iter_mut()
                    .try_for_each(|(rounder, stream)| rounder.mixture(self.layer, &kept, &weights, stream))?;
                continue;
            }
            let has_heads = sublayer == Sublayer::Mixer && architecture.tensor(self.section, Role::Key).is_some();
            let heads = has_heads.then(|| HeadHessians::measure(&self)).transpose()?;
            for (rounder, stream) in sizes.iter_mut() {
                rounder.first_matrices(&self, sublayer, heads.as_ref(), stream)?;
            }
            let weights = self.advance(sublayer, |_, _| Ok(()))?;
            sizes
                .iter_mut()
                .try_for_each(|(rounder, stream)| rounder.last_matrix(&self, sublayer, &weights, stream))?;
        }
        Ok(())
    }

    /// Takes the stream through a sublayer, and gives each token's weight.
    ///
    /// An error counts relative to its token's residual. Unweighted, the few tokens that attention sinks into, which
    /// are hundreds of times as large, would own the statistics.
    fn advance(
        &mut self,
        sublayer: Sublayer,
        mut observe: impl FnMut(&Batch, &Activations) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let Self { batches, source, section, layer, .. } = *self;
        let mut sizes = Vec::new();
        for batch in batches.of(section) {
            let traced = layer.trace(sublayer, &batch.read(self.stream)?, &batch.lengths(), None)?;
            let blame = || not_finite(source, section, place_in_sublayer(layer, sublayer, &traced));
            batch.write(self.stream, &traced.residual, blame)?;
            sizes.extend(batches.device.download(&batches.device.row_rms(&traced.residual))?);
            observe(&batch, &traced)?;
        }
        let median = *sizes.clone().select_nth_unstable_by(sizes.len() / 2, f32::total_cmp).1;
        Ok(sizes.iter().map(|size| if median.is_normal() { (median / size).min(4.0) } else { 1.0 }).collect())
    }

    /// The input of `MtpProjection`, from the final states of the same sequences.
    fn joined(&self, before: &Batch) -> Result<Matrix> {
        streaming::mtp_input(self.layer, self.source, before.sequences, &before.read(self.stream)?)
    }

    fn enter_mtp_head(&mut self) -> Result<()> {
        let Self { batches, source, section, .. } = *self;
        let mut stream = batches.store(batches.rows(section), self.stream.columns())?;
        for (before, batch) in batches.of(Section::Output).iter().zip(batches.of(section)) {
            let blame = || not_finite(source, section, Place::OutputOf(Role::MtpProjection));
            batch.write(&mut stream, &self.layer.mtp_residual(&self.joined(before)?), blame)?;
        }
        *self.stream = stream;
        Ok(())
    }
}

impl<'a> Rounder<'a> {
    /// The statistics for the dense matrices that read `input`, given a batch's own input and the source's.
    pub(super) fn statistics_of(
        &self,
        input: Input,
        weights: Option<&[f32]>,
        mut inputs: impl FnMut(&Batch) -> Result<(Matrix, Matrix)>,
    ) -> Result<Statistics<'a>> {
        let specs = self.specs(input);
        let mut statistics = statistics_for(self.device, &specs, self.batches.rows(self.section));
        for batch in self.batches.of(self.section) {
            let (own, original) = inputs(&batch)?;
            let target = FitTarget::Inputs(self.prepared.scale_input(self.device, &specs[0], 0, original));
            statistics.add(own, target, weights.map(|weights| &weights[batch.rows.clone()]));
        }
        Ok(statistics)
    }

    /// Both streams are still before the sublayer.
    fn first_matrices(
        &mut self,
        original: &Original,
        sublayer: Sublayer,
        heads: Option<&HeadHessians>,
        stream: &ActivationStore,
    ) -> Result<()> {
        let layer = self.own_layer(original.layer)?;
        let (input, _) = Input::of_sublayer(sublayer);
        let statistics = self.statistics_of(input, None, |batch| {
            let own = layer.norm(sublayer, &batch.read(stream)?);
            Ok((own, original.layer.norm(sublayer, &batch.read(original.stream)?)))
        })?;
        self.round(&self.specs(input), statistics, heads)
    }

    /// Rounds the matrix that adds to the residual stream. Its target is the source's stream, which is already past it,
    /// so it also repairs what earlier layers left.
    fn last_matrix(
        &mut self,
        original: &Original,
        sublayer: Sublayer,
        weights: &[f32],
        stream: &mut ActivationStore,
    ) -> Result<()> {
        let (first, last) = Input::of_sublayer(sublayer);
        let mut layer = self.own_layer(original.layer)?;
        self.replace(&mut layer, &self.specs(first))?;
        let specs = self.specs(last);
        let role = specs[0].role;
        let hidden = |layer: &Layer, batch: &Batch, residual: &Matrix| {
            layer.hidden_of_sequences(sublayer, &layer.norm(sublayer, residual), &batch.lengths(), None)
        };
        let mut statistics = statistics_for(self.device, &specs, stream.rows());
        // A GPU computes these again sooner than it could move them, and needs no room for them.
        let is_worth_keeping = self.device.memory().is_none();
        let mut kept = is_worth_keeping.then(|| self.batches.store(stream.rows(), specs[0].columns())).transpose()?;
        for batch in self.batches.of(self.section) {
            let residual = batch.read(stream)?;
            let input = hidden(&layer, &batch, &residual)?.dense;
            batch.check(&input, self.blame(Place::InputOf(role)))?;
            kept.as_mut().map_or(Ok(()), |kept| kept.write(batch.rows.start, &input))?;
            let mut wanted = batch.read(original.stream)?;
            self.device.add_scaled(&mut wanted, -1.0, &residual);
            statistics.add(input, FitTarget::Outputs(wanted), Some(&weights[batch.rows.clone()]));
        }
        self.round_in(&mut layer, &specs, statistics)?;
        for batch in self.batches.of(self.section) {
            let residual = batch.read(stream)?;
            let hidden = match &kept {
                Some(kept) => Hidden { dense: batch.read(kept)?, experts: None },
                None => hidden(&layer, &batch, &residual)?,
            };
            self.write(&batch, stream, &layer.residual_after(sublayer, &residual, &hidden), Place::OutputOf(role))?;
        }
        Ok(())
    }

    /// Both streams still hold the main model's final states. This size's goes on into the MTP head's layer.
    fn mtp_projection(&mut self, original: &Original, stream: &mut ActivationStore) -> Result<()> {
        let batches = self.batches;
        let table = Stored::of_sections(self.run.source, self.size.work, &[Section::Embedding, Section::Output])?;
        let mut layer = self.own_layer(original.layer)?;
        let mut joined = batches.store(batches.rows(Section::Mtp), 2 * stream.columns())?;
        let mut befores = batches.of(Section::Output).into_iter();
        let statistics = self.statistics_of(Input::Joined, None, |batch| {
            let before = befores.next().expect("every section has the same batches");
            let own = streaming::mtp_input(&layer, &table, batch.sequences, &before.read(stream)?)?;
            self.write(batch, &mut joined, &own, Place::InputOf(Role::MtpProjection))?;
            Ok((own, original.joined(&before)?))
        })?;
        self.round_in(&mut layer, &self.specs(Input::Joined), statistics)?;
        *stream = batches.store(joined.rows(), stream.columns())?;
        for batch in batches.of(Section::Mtp) {
            let residual = layer.mtp_residual(&batch.read(&joined)?);
            self.write(&batch, stream, &residual, Place::OutputOf(Role::MtpProjection))?;
        }
        Ok(())
    }
}
