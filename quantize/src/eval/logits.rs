//! Compares next-token distributions a slab of the vocabulary at a time, so that no row of logits is ever whole.

use std::ops::Range;

use qconv_error::{Result, ensure};
use qconv_format::TensorSource;
use qconv_kernels::solver::LogitSums;
use qconv_kernels::{Device, Matrix, Precision, WeightShape, Weights};

use crate::forward::ActivationStore;
use crate::tensors::runs;

pub(crate) const SLAB_ROWS: usize = 2048;
pub(crate) const TOKENS_AT_ONCE: usize = 512;
/// Models that have a slab of their heads on the device, beside the base's.
pub(crate) const HEADS_AT_ONCE: usize = 4;
/// All tokens with logits this far below the best are together too unlikely to matter.
const NEGLIGIBLE: f32 = -26.0;

/// A model's output head, and the final states to put through it.
#[derive(Clone, Copy)]
pub(crate) struct Predictor<'a> {
    pub source: &'a dyn TensorSource,
    pub states: &'a ActivationStore,
}

/// One position's distribution, as far as it has been seen.
#[derive(Clone, Copy)]
pub(crate) struct Distribution {
    pub best: u32,
    max: f32,
    /// Of `exp(logit - max)`.
    sum: f64,
    /// Of `exp(logit - max)` times the lead over the other model's logit.
    lead: f64,
    label_logit: f32,
}

#[derive(Clone, Copy)]
pub(crate) struct Comparison {
    pub base: Distribution,
    pub model: Distribution,
}

impl Distribution {
    const EMPTY: Self = Self { best: 0, max: f32::NEG_INFINITY, sum: 0.0, lead: 0.0, label_logit: 0.0 };

    fn add(&mut self, first_token: usize, logits: &[f32], others: &[f32], label: Option<u32>) {
        let max = logits.iter().copied().fold(self.max, f32::max);
        if max > self.max {
            self.best = (first_token + logits.iter().take_while(|&&logit| logit != max).count()) as u32;
            let rescale = (f64::from(self.max) - f64::from(max)).exp();
            self.max = max;
            self.sum *= rescale;
            self.lead *= rescale;
        }
        let mut sum = 0.0;
        let mut lead = 0.0;
        for (logit, other) in logits.iter().zip(others).filter(|&(logit, _)| logit - max > NEGLIGIBLE) {
            let weight = f64::from((logit - max).exp());
            sum += weight;
            lead += weight * f64::from(logit - other);
        }
        self.sum += sum;
        self.lead += lead;
        if let Some(&logit) = label.and_then(|label| logits.get((label as usize).checked_sub(first_token)?)) {
            self.label_logit = logit;
        }
    }

    /// [`add`](Self::add) for a slab that a device has summed.
    fn merge(&mut self, first_token: usize, slab: &LogitSums) {
        if slab.max > self.max {
            self.best = first_token as u32 + slab.best;
        }
        let max = self.max.max(slab.max);
        let [own, other] = [self.max, slab.max].map(|own| (f64::from(own) - f64::from(max)).exp());
        self.sum = own * self.sum + other * slab.sum;
        self.lead = own * self.lead + other * slab.lead;
        self.max = max;
        self.label_logit += slab.label_logit;
    }

    fn log_sum(&self) -> f64 {
        f64::from(self.max) + self.sum.ln()
    }

    /// The negative logarithm of the label's probability.
    pub fn surprise(&self) -> f64 {
        self.log_sum() - f64::from(self.label_logit)
    }
}

impl Comparison {
    const EMPTY: Self = Self { base: Distribution::EMPTY, model: Distribution::EMPTY };

    fn add(&mut self, first_token: usize, base: &[f32], model: &[f32], label: Option<u32>) {
        self.base.add(first_token, base, model, label);
        self.model.add(first_token, model, base, label);
    }

    pub fn kld(&self) -> f64 {
        (self.base.lead / self.base.sum - self.base.log_sum() + self.model.log_sum()).max(0.0)
    }
}

impl Predictor<'_> {
    fn slab(&self, device: &dyn Device, rows: Range<usize>) -> Result<Weights> {
        let head = self.source.architecture().head();
        let shape = WeightShape::dense(rows.len(), head.columns());
        Ok(device.load(shape, self.source.dtype(&head), Precision::Reduced, &self.source.read_rows(&head, rows)?)?)
    }

    fn logits(&self, device: &dyn Device, slab: &Weights, rows: Range<usize>) -> Result<Matrix> {
        let logits = device.linear(&self.states.read(rows)?, &[slab]).remove(0);
        ensure!(
            device.sum_of_squares(&logits, None)?.is_finite(),
            "a NaN or an infinity first appeared in the output of `{}`",
            self.source.architecture().head().name,
            hint = "check the model that it belongs to"
        );
        Ok(logits)
    }
}

/// Compares each model with the base at every position. `labels` are the true next tokens, if their surprise is wanted.
pub(crate) fn compare(
    device: &dyn Device,
    base: Predictor,
    models: &[Predictor],
    labels: &[u32],
) -> Result<Vec<Vec<Comparison>>> {
    let positions = base.states.rows();
    let mut all = vec![vec![Comparison::EMPTY; positions]; models.len()];
    for tokens in runs(0..base.source.architecture().vocab_size, SLAB_ROWS) {
        let base_slab = base.slab(device, tokens.clone())?;
        let own_slab = |model: &Predictor| {
            (!std::ptr::eq(model.source, base.source)).then(|| model.slab(device, tokens.clone())).transpose()
        };
        for (models, all) in models.chunks(HEADS_AT_ONCE).zip(all.chunks_mut(HEADS_AT_ONCE)) {
            let slabs = models.iter().map(own_slab).collect::<Result<Vec<_>>>()?;
            for rows in runs(0..positions, TOKENS_AT_ONCE) {
                let base_logits = base.logits(device, &base_slab, rows.clone())?;
                let labels = Vec::from_iter(rows.clone().map(|row| labels.get(row).copied()));
                for ((model, slab), comparisons) in models.iter().zip(&slabs).zip(all.iter_mut()) {
                    let logits = model.logits(device, slab.as_ref().unwrap_or(&base_slab), rows.clone())?;
                    add_slab(device, &mut comparisons[rows.clone()], tokens.start, [&base_logits, &logits], &labels)?;
                }
            }
        }
    }
    Ok(all)
}

/// On a GPU, only a few sums for each position come back to the host.
fn add_slab(
    device: &dyn Device,
    comparisons: &mut [Comparison],
    first_token: usize,
    [base, model]: [&Matrix; 2],
    labels: &[Option<u32>],
) -> Result<()> {
    let Some(resident) = device.resident() else {
        let [base_values, values] = [device.download(base)?, device.download(model)?];
        let rows = base_values.chunks(base.columns()).zip(values.chunks(base.columns()));
        for ((comparison, (base, model)), &label) in comparisons.iter_mut().zip(rows).zip(labels) {
            comparison.add(first_token, base, model, label);
        }
        return Ok(());
    };
    let column =
        |label: &Option<u32>| label.and_then(|label| label.checked_sub(first_token as u32)).unwrap_or(u32::MAX);
    let columns = Vec::from_iter(labels.iter().map(column));
    let sums = resident.logit_sums(base, model, &columns)?.into_iter().zip(resident.logit_sums(model, base, &columns)?);
    for (comparison, (base, model)) in comparisons.iter_mut().zip(sums) {
        comparison.base.merge(first_token, &base);
        comparison.model.merge(first_token, &model);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use qconv_kernels::{Cpu, Reference};

    use super::*;

    fn log_softmax(logits: &[f32]) -> Vec<f64> {
        let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        logits.iter().map(|&logit| f64::from(logit) - log_sum).collect()
    }

    #[test]
    fn slabs_give_what_whole_rows_give() {
        let mut random = fastrand::Rng::with_seed(6);
        // The reference sums each slab as a GPU does.
        for device in [&Cpu::new(1) as &dyn Device, &Reference].into_iter().cycle().take(100) {
            let base: Vec<f32> = (0..300).map(|_| 60.0 * random.f32() - 30.0).collect();
            let model: Vec<f32> = base.iter().map(|logit| logit + 5.0 + random.f32()).collect();
            let label = random.usize(..300);
            let mut comparison = Comparison::EMPTY;
            for slab in runs(0..300, random.usize(1..200)) {
                let logits = [&base, &model].map(|all| device.upload(1, slab.len(), all[slab.clone()].to_vec()));
                let comparisons = std::slice::from_mut(&mut comparison);
                add_slab(device, comparisons, slab.start, logits.each_ref(), &[Some(label as u32)]).unwrap();
            }
            let p = log_softmax(&base);
            let q = log_softmax(&model);
            let kld: f64 = p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum();
            assert!((comparison.kld() - kld).abs() < 1e-6, "{} is not {kld}", comparison.kld());
            assert!((comparison.model.surprise() + q[label]).abs() < 1e-6);
            assert!(base.iter().all(|&logit| logit <= base[comparison.base.best as usize]));
        }
    }
}
