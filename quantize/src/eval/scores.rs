//! What is kept of each scored position, and the figures that follow from many.

use qconv_format::{LongContext, Quality};
use serde::{Deserialize, Serialize};

use super::logits::Comparison;
use crate::tensors::mean;

/// Neighbouring tokens are alike, so standard errors come from the means of runs of this many.
const RUN: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Score {
    kld: f64,
    agrees: bool,
    surprise: f64,
    base_surprise: f64,
    /// Whether each one's MTP head drafts its best token. Without a head, that means nothing.
    drafts: bool,
    base_drafts: bool,
}

impl Score {
    pub fn new(main: &Comparison, draft: Option<&Comparison>) -> Self {
        Self {
            kld: main.kld(),
            agrees: main.base.best == main.model.best,
            surprise: main.model.surprise(),
            base_surprise: main.base.surprise(),
            drafts: draft.is_some_and(|draft| draft.model.best == main.model.best),
            base_drafts: draft.is_some_and(|draft| draft.base.best == main.base.best),
        }
    }
}

/// A mean and its standard error, by the method of batch means.
fn estimate(scores: &[Score], value: impl Fn(&Score) -> f64) -> (f64, Option<f64>) {
    let overall = mean(scores.iter().map(&value));
    let runs = scores.chunks(RUN);
    let count = runs.len() as f64;
    let squares: f64 = runs.map(|run| run.iter().map(|score| value(score) - overall).sum::<f64>().powi(2)).sum();
    (overall, (count > 1.0).then(|| (squares * count / (count - 1.0)).sqrt() / scores.len() as f64))
}

/// `heads` says whether the model and the base have MTP heads.
pub(super) fn summarize(scores: &[Score], [has_head, base_has_head]: [bool; 2]) -> Quality {
    let mut klds: Vec<f64> = scores.iter().map(|score| score.kld).collect();
    klds.sort_by(f64::total_cmp);
    let rank = 0.99 * (klds.len() - 1) as f64;
    let below = klds[rank.floor() as usize];
    let above = klds[rank.ceil() as usize];
    let average = |value: fn(&Score) -> f64| mean(scores.iter().map(value));
    let (kld, kld_error) = estimate(scores, |score| score.kld);
    let (top1, top1_error) = estimate(scores, |score| f64::from(score.agrees));
    Quality {
        kld,
        kld_error,
        kld_p99: below + rank.fract() * (above - below),
        top1,
        top1_error,
        // JSON has no infinity.
        perplexity: average(|score| score.surprise).exp().min(f64::MAX),
        base_perplexity: average(|score| score.base_surprise).exp().min(f64::MAX),
        mtp_acceptance: has_head.then(|| average(|score| f64::from(score.drafts))),
        base_mtp_acceptance: base_has_head.then(|| average(|score| f64::from(score.base_drafts))),
        tokens: scores.len(),
        long_context: None,
        damage: None,
    }
}

pub(super) fn summarize_long(scores: &[Score], context: usize) -> LongContext {
    let Quality { kld, kld_error, top1, tokens, .. } = summarize(scores, [false; 2]);
    LongContext { context, kld, kld_error, top1, tokens }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_error_is_the_spread_of_the_mean_even_if_neighbours_are_alike() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sample = || {
            let klds = Vec::from_iter((0..128).map(|_| random.f64())).into_iter().flat_map(|kld| [kld; 16]);
            let score =
                |kld| Score { kld, agrees: true, surprise: 0.0, base_surprise: 0.0, drafts: true, base_drafts: true };
            summarize(&Vec::from_iter(klds.map(score)), [false; 2])
        };
        let samples = Vec::from_iter((0..200).map(|_| sample()));
        let spread = mean(samples.iter().map(|sample| (sample.kld - 0.5).powi(2))).sqrt();
        let reported = mean(samples.iter().map(|sample| sample.kld_error.unwrap()));
        assert!((reported / spread - 1.0).abs() < 0.15, "{reported} against {spread}");
        assert_eq!(samples[0].top1_error, Some(0.0));
    }
}
