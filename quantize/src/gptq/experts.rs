//! Rounds a mixture of experts. The layer's inputs and routes are kept, and each expert's statistics are built from
//! them in turn, on any device, since all experts' at once would take gigabytes.
//!
//! A *visit* is a pair of a token and one of its chosen experts, numbered as in [`Routes`].

use std::collections::BTreeMap;

use qconv_error::{Context, Error, Result, bail};
use qconv_format::{Architecture, FeedForward, Role, TensorSpec};
use qconv_kernels::{Device, Matrix, Routes};
use qconv_model::{Experts, Hidden, Layer, Router, Sublayer};

use super::hessian::{FitTarget, Statistics};
use super::rounder::{Rounder, statistics_for};
use crate::forward::{ActivationStore, Batch, Batches, Input, Place, visits};
use crate::imatrix::RARE_TOKENS;

pub(crate) const VISITS_AT_ONCE: usize = 2048;

/// What one stream's tokens gave on their way through the mixture.
pub(super) struct MixtureActivations {
    input: ActivationStore,
    shared_hidden: ActivationStore,
    /// A row per visit.
    expert_hidden: ActivationStore,
    routes: Routes,
}

impl MixtureActivations {
    pub fn new(batches: &Batches, architecture: &Architecture, tokens: usize) -> Result<Self> {
        let FeedForward::Experts { active, width, shared_width, .. } = architecture.feed_forward else {
            bail!("the model has no experts");
        };
        Ok(Self {
            input: batches.store(tokens, architecture.hidden_size)?,
            shared_hidden: batches.store(tokens, shared_width)?,
            expert_hidden: batches.store(tokens * active, width)?,
            routes: Routes { active, experts: Vec::new(), shares: Vec::new() },
        })
    }

    pub fn keep_input(
        &mut self,
        batch: &Batch,
        input: &Matrix,
        router: Option<&Router>,
        blame: &dyn Fn(Place) -> Error,
    ) -> Result<()> {
        batch.write(&mut self.input, input, || blame(Place::OutputOf(Role::FfnNorm)))?;
        let routes = batch.device.routes(&routed(router)?.routing)?;
        self.routes.experts.extend(routes.experts);
        self.routes.shares.extend(routes.shares);
        Ok(())
    }

    pub fn keep_hidden(&mut self, batch: &Batch, hidden: &Hidden, blame: &dyn Fn(Place) -> Error) -> Result<()> {
        let experts = routed(hidden.experts.as_ref())?;
        batch.write(&mut self.shared_hidden, &hidden.dense, || blame(Place::InputOf(Role::Down)))?;
        batch.write(&mut self.expert_hidden, &experts.hidden, || blame(Place::InputOf(Role::ExpertDown)))
    }
}

/// Which rows the statistics of some expert matrices are built from.
struct Rows<'a> {
    rounded: &'a ActivationStore,
    original: &'a ActivationStore,
    /// A visit's row in `rounded`, and in `original` if it has one.
    of_visit: &'a (dyn Fn(usize) -> (usize, Option<usize>) + Sync),
    weights: &'a [f32],
    /// A Hessian, and the share of it that every expert gets.
    prior: Option<(&'a Matrix, f32)>,
}

impl Rounder<'_> {
    /// The source's tokens have been through its layer, `exact`.
    pub(super) fn mixture(
        &mut self,
        exact: &Layer,
        original: &MixtureActivations,
        token_weights: &[f32],
        stream: &mut ActivationStore,
    ) -> Result<()> {
        let tokens = stream.rows();
        let layer = &mut self.own_layer(exact)?;
        let mut rounded = MixtureActivations::new(self.batches, self.run.architecture(), tokens)?;
        // The statistics of all tokens are the shared expert's.
        let statistics = self.statistics_of(Input::Ffn, None, |batch| {
            let input = layer.norm(Sublayer::FeedForward, &batch.read(stream)?);
            rounded.keep_input(batch, &input, layer.route(&input, None).as_ref(), &|place| self.blame(place)())?;
            Ok((input, batch.read(&original.input)?))
        })?;

        let Routes { active, shares, .. } = rounded.routes.clone();
        let visits = visits(&rounded.routes);
        let mean_square = shares.iter().map(|&share| f64::from(share).powi(2)).sum::<f64>() / shares.len() as f64;
        let inputs = Rows {
            rounded: &rounded.input,
            original: &original.input,
            of_visit: &|visit| (visit / active, Some(visit / active)),
            weights: &shares,
            prior: Some((
                statistics.hessian(),
                mean_square as f32 * RARE_TOKENS as f32 / tokens.max(RARE_TOKENS) as f32,
            )),
        };
        self.experts(layer, &self.specs(Input::Routed), &visits, &inputs)?;
        self.round_in(layer, &self.specs(Input::Ffn), statistics)?;

        let statistics = self.statistics_of(Input::Hidden, Some(token_weights), |batch| {
            let hidden = layer.hidden_of_sequences(Sublayer::FeedForward, &batch.read(&rounded.input)?, &[], None)?;
            rounded.keep_hidden(batch, &hidden, &|place| self.blame(place)())?;
            Ok((hidden.dense, batch.read(&original.shared_hidden)?))
        })?;
        self.round_in(layer, &self.specs(Input::Hidden), statistics)?;

        let same_visit = |visit: usize| {
            let first = visit - visit % active;
            (first..first + active).find(|&other| original.routes.experts[other] == rounded.routes.experts[visit])
        };
        let weights: Vec<f32> =
            shares.iter().enumerate().map(|(visit, share)| share * token_weights[visit / active]).collect();
        let hidden = Rows {
            rounded: &rounded.expert_hidden,
            original: &original.expert_hidden,
            of_visit: &|visit| (visit, same_visit(visit)),
            weights: &weights,
            prior: None,
        };
        self.experts(layer, &self.specs(Input::ExpertHidden), &visits, &hidden)?;
        self.leave(layer, &rounded, stream)
    }

    /// Takes the rounded stream through every down matrix.
    fn leave(&self, layer: &Layer, kept: &MixtureActivations, stream: &mut ActivationStore) -> Result<()> {
        let active = kept.routes.active;
        for batch in self.batches.of(self.section) {
            let input = batch.read(&kept.input)?;
            let hidden = kept.expert_hidden.read(batch.rows.start * active..batch.rows.end * active)?;
            let experts = layer.route(&input, None).map(|router| Experts { router, hidden });
            let hidden = Hidden { dense: batch.read(&kept.shared_hidden)?, experts };
            let output = layer.residual_after(Sublayer::FeedForward, &batch.read(stream)?, &hidden);
            self.write(&batch, stream, &output, Place::OutputOf(Role::ExpertDown))?;
        }
        Ok(())
    }

    /// Rounds expert matrices that share an input, and has the layer use them from here on.
    fn experts(
        &mut self,
        layer: &mut Layer,
        specs: &[TensorSpec],
        visits: &BTreeMap<usize, Vec<usize>>,
        rows: &Rows,
    ) -> Result<()> {
        let pool = &self.run.pool;
        let (roundings, mut outputs) = self.begin(specs)?;
        let visits_of = |expert| (expert, visits.get(&expert).map_or(&[][..], Vec::as_slice));
        let tasks: Vec<_> = (0..specs[0].weight_shape().experts).map(visits_of).collect();
        let mut workers = Vec::new();
        for &device in pool.needed_for(tasks.len()) {
            let send = |(hessian, share)| device.receive(self.device, hessian).map(|hessian| (hessian, share));
            workers.push((device, rows.prior.map(send).transpose()?));
        }
        pool.spread(
            &workers,
            &tasks,
            |&(device, ref prior), &(expert, visits)| {
                let mut statistics = statistics_for(device, specs, visits.len());
                for visits in visits.chunks(VISITS_AT_ONCE) {
                    let scale = |input| self.prepared.scale_input(device, &specs[0], expert, input);
                    rows.add_to(&mut statistics, device, visits, scale)?;
                }
                if let Some((hessian, share)) = prior {
                    statistics.add_prior(hessian, *share, RARE_TOKENS);
                }
                let factored = self.factorize(specs, statistics)?;
                let mut slabs = Vec::new();
                for (index, rounding) in roundings.iter().enumerate() {
                    let method = rounding.method(expert, factored.as_ref())?;
                    for rows in rounding.slabs(expert) {
                        slabs.push((index, rounding.round_with(method, device, factored.as_ref(), rows)?));
                    }
                }
                Ok(slabs)
            },
            |(_, visits), slabs| {
                outputs[0].outcome.pooled += usize::from(rows.prior.is_some() && visits.len() < RARE_TOKENS);
                slabs.into_iter().try_for_each(|(index, slab)| outputs[index].add(slab))
            },
        )?;
        drop(workers);
        self.end(outputs)?;
        self.replace(layer, specs)
    }
}

impl Rows<'_> {
    fn add_to(
        &self,
        statistics: &mut Statistics,
        device: &dyn Device,
        visits: &[usize],
        scale: impl Fn(Matrix) -> Matrix,
    ) -> Result<()> {
        let (rows, originals): (Vec<_>, Vec<_>) = visits.iter().map(|&visit| (self.of_visit)(visit)).unzip();
        let rounded = self.rounded.gather(device, &rows)?;
        let target = {
            let found = Vec::from_iter(originals.iter().zip(&rows).map(|(original, &row)| original.unwrap_or(row)));
            let found = scale(self.original.gather(device, &found)?);
            // Where the source went to other experts, there is no drift to make up for.
            let places = originals.iter().map(|original| if original.is_some() { &found } else { &rounded });
            device.gather(&Vec::from_iter(places.zip(0..)))
        };
        let weights: Vec<f32> = visits.iter().map(|&visit| self.weights[visit]).collect();
        statistics.add(rounded, FitTarget::Inputs(target), Some(&weights));
        Ok(())
    }
}

fn routed<T>(result: Option<T>) -> Result<T> {
    result.context("a layer with experts has no router")
}
