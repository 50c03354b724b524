//! The search for one group's scale and minimum, and GPTQ's innermost loop, [`Group::round`].
//!
//! The error of a group varies by some 16% between candidates that look equally good, so much of a type's quality is
//! in trying many. All are scored without GPTQ's error feedback, which is cheap, and the best few again with it.

use super::lanes::Lanes;
use crate::cpu::simd::{LANES, ROUNDER, Simd};
use crate::grid::{IQ4_LEVELS, Levels};
use crate::solver::{BATCH, MAX_FINALISTS, SHIFT_STRIDE, ScaleSearch};

pub(super) const MAX_GROUP_LEN: usize = 32;

/// A block's `d` and `dmin`, which scale its groups' integer scales and minima.
#[derive(Clone, Copy)]
pub(super) struct SuperScales<S: Simd> {
    pub(super) d: Lanes<S>,
    pub(super) dmin: Lanes<S>,
}

/// A group's values are `step * level - offset`.
#[derive(Clone, Copy)]
pub(super) struct Candidate<S: Simd> {
    pub(super) step: Lanes<S>,
    pub(super) offset: Lanes<S>,
}

impl<S: Simd> Candidate<S> {
    #[inline(always)]
    fn if_less(a: Lanes<S>, b: Lanes<S>, then: Self, otherwise: Self) -> Self {
        Self { step: a.if_less(b, then.step, otherwise.step), offset: a.if_less(b, then.offset, otherwise.offset) }
    }
}

/// The range of some values, widened to include zero.
#[derive(Clone, Copy)]
pub(super) struct Extent<S: Simd> {
    pub(super) low: Lanes<S>,
    high: Lanes<S>,
}

impl<S: Simd> Extent<S> {
    #[inline(always)]
    pub(super) fn of(values: &[Lanes<S>]) -> Self {
        let mut extent = Self { low: values[0].all(0.0), high: values[0].all(0.0) };
        for &value in values {
            extent = Self { low: extent.low.min(value), high: extent.high.max(value) };
        }
        extent
    }

    /// The sizes of the positive and the negative step whose levels just cover the range.
    #[inline(always)]
    pub(super) fn natural_steps(self, scale_search: &ScaleSearch) -> [Lanes<S>; 2] {
        if scale_search.grid.has_mins() {
            return [(self.high - self.low) / scale_search.highest; 2];
        }
        [
            (self.high / scale_search.highest).max(self.low / scale_search.lowest),
            (self.low / -scale_search.highest).max(self.high / -scale_search.lowest),
        ]
    }
}

/// The best candidates so far, best first.
struct Shortlist<S: Simd> {
    entries: [(Lanes<S>, Candidate<S>); MAX_FINALISTS],
    len: usize,
}

impl<S: Simd> Shortlist<S> {
    #[inline(always)]
    fn offer(&mut self, mut loss: Lanes<S>, mut candidate: Candidate<S>) {
        for (kept_loss, kept) in &mut self.entries[..self.len] {
            let better = loss.min(*kept_loss);
            let worse = loss.max(*kept_loss);
            (*kept, candidate) = (
                Candidate::if_less(loss, *kept_loss, candidate, *kept),
                Candidate::if_less(loss, *kept_loss, *kept, candidate),
            );
            // An equal loss is the same candidate again, met at the end of the range of scales.
            (*kept_loss, loss) = (better, better.if_less(worse, worse, loss.all(f32::INFINITY)));
        }
    }
}

/// One group of sixteen rows, in the order of rounding.
pub(super) struct Group<'a, S: Simd> {
    pub(super) scale_search: &'a ScaleSearch,
    pub(super) weights: &'a [Lanes<S>],
    /// The weights plus the feedback from earlier groups.
    pub(super) targets: &'a [Lanes<S>],
    /// What a unit of squared residual costs in each column.
    pub(super) costs: &'a [f32],
    /// The group's own corner of the feedback triangle, and the distance between its rows.
    pub(super) feedback: Option<(&'a [f32], usize)>,
}

/// Where a rounded group goes.
pub(super) struct Rounded<'a, S: Simd> {
    pub(super) levels: &'a mut [Lanes<S>],
    /// Weight minus value.
    pub(super) errors: &'a mut [Lanes<S>],
    /// Target, with all its feedback, minus value.
    pub(super) residuals: &'a mut [Lanes<S>],
}

impl<S: Simd> Group<'_, S> {
    /// A block that is a single group has no `super_scales`: its step is any `f16`.
    #[inline(always)]
    pub(super) fn search(&self, super_scales: Option<SuperScales<S>>) -> Candidate<S> {
        let zero = self.targets[0].all(0.0);
        let mut best = (zero.all(f32::INFINITY), Candidate { step: zero, offset: zero });
        let len = if self.feedback.is_some() { self.scale_search.finalists } else { 1 };
        let mut shortlist = Shortlist { entries: [best; MAX_FINALISTS], len };
        self.screen(super_scales, &mut shortlist);
        let (Some((feedback, stride)), 2..) = (self.feedback, len) else { return shortlist.entries[0].1 };
        for batch in shortlist.entries[..len].as_chunks::<BATCH>().0 {
            let candidates = batch.map(|entry| entry.1);
            for (loss, candidate) in
                self.losses_with_feedback(&candidates, feedback, stride).into_iter().zip(candidates)
            {
                best = (loss.min(best.0), Candidate::if_less(loss, best.0, candidate, best.1));
            }
        }
        best.1
    }

    /// Offers a window of steps around the natural ones, each with a window of offsets if the type has minima.
    #[inline(always)]
    fn screen(&self, super_scales: Option<SuperScales<S>>, shortlist: &mut Shortlist<S>) {
        let scale_search = self.scale_search;
        let extent = Extent::of(self.targets);
        let zero = extent.low.all(0.0);
        let one = extent.low.all(1.0);
        let SuperScales { d, dmin } = super_scales.unwrap_or(SuperScales { d: zero, dmin: zero });
        let per_d = d.inverse();
        let per_dmin = dmin.inverse();
        let middle = (extent.low + extent.high) * 0.5;
        let (lowest_scale, highest_scale) = scale_search.grid.scale_range;
        // Weights far below the smallest step are best left at zero, which `iq4_nl` has no level for.
        let nothing = Candidate { step: zero, offset: zero };
        shortlist.offer(self.loss(nothing, zero), nothing);
        let signs: &[f32] = if scale_search.grid.has_mins() { &[1.0] } else { &[1.0, -1.0] };
        for (&sign, natural) in signs.iter().zip(extent.natural_steps(scale_search)) {
            let stride = (natural * scale_search.step_stride).max(d.abs());
            for &strides in &scale_search.steps {
                let step = (natural + stride * strides) * sign;
                let step = match super_scales {
                    Some(_) => (step * per_d).round_within(lowest_scale.into(), highest_scale.into()) * d,
                    None => step.nearest_f16(),
                };
                let inverse = step.inverse();
                let centered = (step * (scale_search.highest / 2.0) - middle) * per_dmin;
                let shift_stride = (step * per_dmin * SHIFT_STRIDE).max(one);
                for &shift in &scale_search.shifts {
                    let min = (centered + shift_stride * shift).round_within(0.0, scale_search.grid.max_min.into());
                    let candidate = Candidate { step, offset: min * dmin };
                    shortlist.offer(self.loss(candidate, inverse), candidate);
                }
            }
        }
    }

    #[inline(always)]
    fn loss(&self, candidate: Candidate<S>, inverse: Lanes<S>) -> Lanes<S> {
        let mut sums = [inverse.all(0.0); 2];
        let back = candidate.step * -1.0;
        for (targets, costs) in self.targets.as_chunks::<2>().0.iter().zip(self.costs.as_chunks::<2>().0) {
            for index in 0..2 {
                let shifted = targets[index] + candidate.offset;
                let residual = nearest_level(self.scale_search, shifted, inverse).mul_add(back, shifted);
                sums[index] = (residual * costs[index]).mul_add(residual, sums[index]);
            }
        }
        sums[0] + sums[1]
    }

    #[inline(always)]
    fn losses_with_feedback(
        &self,
        batch: &[Candidate<S>; BATCH],
        feedback: &[f32],
        stride: usize,
    ) -> [Lanes<S>; BATCH] {
        let zero = self.targets[0].all(0.0);
        let mut losses = [zero; BATCH];
        let mut inverses = [zero; BATCH];
        for index in 0..BATCH {
            inverses[index] = batch[index].step.inverse();
        }
        let mut errors = [[zero; BATCH]; MAX_GROUP_LEN];
        for (column, &target) in self.targets.iter().enumerate() {
            let mut targets = [target; BATCH];
            for (errors, &share) in errors.iter().zip(&feedback[column * stride..][..column]) {
                for index in 0..BATCH {
                    targets[index] = errors[index].mul_add(zero.all(share), targets[index]);
                }
            }
            for (index, Candidate { step, offset }) in batch.iter().copied().enumerate() {
                let value = nearest_level(self.scale_search, targets[index] + offset, inverses[index]) * step - offset;
                let residual = targets[index] - value;
                errors[column][index] = self.weights[column] - value;
                losses[index] = (residual * self.costs[column]).mul_add(residual, losses[index]);
            }
        }
        losses
    }

    /// GPTQ's error feedback: rounds a column, and adds its error times the Cholesky factor to the later ones.
    #[inline(always)]
    pub(super) fn round(&self, Candidate { step, offset }: Candidate<S>, rounded: Rounded<S>) {
        let inverse = step.inverse();
        rounded.residuals.copy_from_slice(self.targets);
        for column in 0..self.targets.len() {
            let target = rounded.residuals[column];
            let level = nearest_level(self.scale_search, target + offset, inverse);
            let value = level * step - offset;
            let error = self.weights[column] - value;
            rounded.levels[column] = level;
            rounded.errors[column] = error;
            rounded.residuals[column] = target - value;
            if let Some((feedback, stride)) = self.feedback {
                for (later, target) in rounded.residuals.iter_mut().enumerate().skip(column + 1) {
                    *target = error.mul_add(error.all(feedback[later * stride + column]), *target);
                }
            }
        }
    }
}

/// The level nearest to `value * inverse`.
#[inline(always)]
fn nearest_level<S: Simd>(scale_search: &ScaleSearch, value: Lanes<S>, inverse: Lanes<S>) -> Lanes<S> {
    let scaled = value * inverse;
    if scale_search.grid.levels != Levels::Iq4 {
        return scaled.round_within(scale_search.lowest, scale_search.highest);
    }
    let cell = scaled.mul_add(scaled.all(1.0 / CELL_WIDTH), scaled.all(-FIRST_CELL / CELL_WIDTH - 0.5));
    let cell = cell.clamp(0.0, 15.0) + ROUNDER;
    let below = cell.pick(&IQ4_CELLS[0]);
    let above = cell.pick(&IQ4_CELLS[1]);
    (scaled - below).if_less(above - scaled, below, above)
}

/// Sixteen even cells, placed so that at most two of the uneven levels are nearest to anything within one.
const FIRST_CELL: f32 = -107.5;
const CELL_WIDTH: f32 = 12.5;

/// For each cell, the lower of those levels and the higher.
static IQ4_CELLS: [[f32; LANES]; 2] = {
    let mut cells = [[0.0; LANES]; 2];
    let mut cell = 0;
    let mut code = 0;
    while cell < LANES {
        let start = FIRST_CELL + CELL_WIDTH * cell as f32;
        while cell > 0 && IQ4_LEVELS[code] as f32 + IQ4_LEVELS[code + 1] as f32 <= 2.0 * start {
            code += 1;
        }
        (cells[0][cell], cells[1][cell]) = (IQ4_LEVELS[code] as f32, IQ4_LEVELS[code + 1] as f32);
        cell += 1;
    }
    cells
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::{Isa, dispatch};
    use crate::{DType, Search};

    #[test]
    fn no_level_is_nearer_than_the_one_chosen() {
        let made = DType::made();
        for scale_search in made.filter_map(|dtype| ScaleSearch::new(dtype, Search::Normal)) {
            let levels: Vec<f32> =
                (0..1 << scale_search.grid.code_bits).map(|code| scale_search.grid.level(code as u8) as f32).collect();
            for (isa, value) in Isa::available().into_iter().flat_map(|isa| (-1400..1400).map(move |x| (isa, x))) {
                let value = value as f32 / 8.0;
                let chosen = dispatch!(isa, |simd| {
                    let value = Lanes::load(simd, &[value; LANES]);
                    nearest_level(&scale_search, value, value.all(1.0)).unload()[5]
                });
                assert!(levels.contains(&chosen));
                assert!(levels.iter().all(|level| (level - value).abs() >= (chosen - value).abs()), "{value}");
            }
        }
    }
}
