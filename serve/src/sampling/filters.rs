//! Top-k (Fan et al., 2018, arXiv:1805.04833), top-p (Holtzman et al., 2019, arXiv:1904.09751), min-p (Nguyen et al.,
//! 2024, arXiv:2407.01082) and XTC. Each only moves a bound on the logits, so none sorts the vocabulary, and tokens
//! with equal logits stay or go together.

use std::ops::RangeInclusive;

use qconv_kernels::{ROW_GROUP, Recycled};

use super::SamplingParams;

/// Top-p sums probabilities in bins of log-probability, and sorts only the bin in which it reaches its share.
const BINS_PER_UNIT: f64 = 16.0;
const BINS: usize = 512;

/// A row of logits with the largest of each group, by which a search skips most groups.
pub(super) struct Ranked<'a> {
    logits: &'a [f32],
    peaks: Recycled<f32>,
    pub best: f32,
}

fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn nth_largest(mut values: Recycled<f32>, rank: usize) -> f32 {
    if rank > values.len() {
        return f32::MIN;
    }
    values.select_nth_unstable_by(rank - 1, |left, right| right.total_cmp(left)).1.max(f32::MIN)
}

impl<'a> Ranked<'a> {
    pub(super) fn new(logits: &'a [f32]) -> Self {
        let peaks: Recycled<f32> = logits.chunks(ROW_GROUP).map(largest).collect();
        Self { logits, best: largest(&peaks).max(f32::MIN), peaks }
    }

    /// The groups that reach `floor`: first column, largest logit and logits.
    pub(super) fn groups_above(&self, floor: f32) -> impl Iterator<Item = (usize, f32, &[f32])> {
        let groups = self.peaks.iter().zip(self.logits.chunks(ROW_GROUP)).enumerate();
        groups.filter(move |(_, (peak, _))| **peak >= floor).map(|(at, (&peak, group))| (at * ROW_GROUP, peak, group))
    }

    /// The columns and logits at or above `floor`, in order.
    pub(super) fn above(&self, floor: f32) -> impl Iterator<Item = (usize, f32)> {
        let columns = self.groups_above(floor).flat_map(|(first, _, group)| (first..).zip(group.iter().copied()));
        columns.filter(move |&(_, logit)| logit >= floor)
    }

    /// The logit of this rank, counted from 1; the lowest finite number if there are fewer tokens.
    pub(super) fn nth_best(&self, rank: usize) -> f32 {
        let floor = nth_largest(self.peaks.iter().copied().collect(), rank);
        nth_largest(self.list(self.above(floor).map(|(_, logit)| logit)), rank)
    }

    /// The list has room for the whole row, so that one buffer serves however many of the logits there are.
    fn list(&self, logits: impl Iterator<Item = f32>) -> Recycled<f32> {
        let mut list = Recycled::with_capacity(self.logits.len());
        list.extend(logits);
        list
    }

    /// The logarithm of a token's probability over the best token's.
    pub(super) fn log_weight(&self, logit: f32, temperature: f32) -> f64 {
        (f64::from(logit) - f64::from(self.best)) / f64::from(temperature)
    }

    fn weight(&self, logit: f32, temperature: f32) -> f64 {
        f64::from((self.log_weight(logit, temperature) as f32).exp())
    }

    /// The logit that has this weight.
    fn logit_of(&self, weight: f64, temperature: f32) -> f32 {
        ((f64::from(self.best) + weight.ln() * f64::from(temperature)) as f32).max(f32::MIN)
    }

    /// The probability of the tokens at or above `floor`, over the best token's.
    pub(super) fn mass(&self, floor: f32, temperature: f32) -> f64 {
        self.above(floor).map(|(_, logit)| self.weight(logit, temperature)).sum()
    }

    /// The logits that the filters leave. Both ends are finite, and the upper one is a token's logit.
    pub(super) fn filter(&self, params: &SamplingParams, coin: f64) -> RangeInclusive<f32> {
        let temperature = params.temperature;
        let mut floor = if params.top_k > 0 { self.nth_best(params.top_k) } else { f32::MIN };
        if params.top_p < 1.0 {
            floor = self.nucleus(floor, params.top_p, temperature);
        }
        floor = floor.max(self.logit_of(params.min_p.into(), temperature));
        let mut ceiling = self.best;
        if coin < f64::from(params.xtc.probability) {
            let likely = self.logit_of(f64::from(params.xtc.threshold) * self.mass(floor, temperature), temperature);
            ceiling = self.above(likely.max(floor)).map(|(_, logit)| logit).fold(ceiling, f32::min);
        }
        floor..=ceiling
    }

    /// The least logit of the fewest best tokens that hold `share` of the mass above `floor`.
    fn nucleus(&self, floor: f32, share: f32, temperature: f32) -> f32 {
        let bin = |logit| ((-self.log_weight(logit, temperature) * BINS_PER_UNIT) as usize).min(BINS - 1);
        let mut masses = [0.0; BINS];
        self.above(floor).for_each(|(_, logit)| masses[bin(logit)] += self.weight(logit, temperature));
        let mut missing = f64::from(share) * masses.iter().sum::<f64>();
        let mut last = 0;
        while last < BINS - 1 && masses[last] < missing {
            missing -= masses[last];
            last += 1;
        }
        let below_bin = self.logit_of((-(last as f64 + 2.0) / BINS_PER_UNIT).exp(), temperature);
        let nearby = self.above(floor.max(below_bin)).map(|(_, logit)| logit);
        let mut edge = self.list(nearby.filter(|&logit| bin(logit) == last));
        edge.sort_unstable_by(|left, right| right.total_cmp(left));
        let reached = edge.iter().find(|&&logit| {
            missing -= self.weight(logit, temperature);
            missing <= 0.0
        });
        reached.or(edge.last()).copied().unwrap_or(floor)
    }
}
