//! What lets a job keep its weights, activations and logits on a device that has memory of its own.

use std::ops::Range;

use super::Result;
use crate::{DType, Matrix, Weights};

/// A softmax over some of one position's logits, as sums that can be merged with those over the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct LogitSums {
    /// Of `exp(logit - max)`.
    pub sum: f64,
    /// Of `exp(logit - max)` times the logit's lead over the other model's.
    pub lead: f64,
    pub max: f32,
    /// The first column that holds `max`.
    pub best: u32,
    /// In the label's column, or zero if there is none.
    pub label_logit: f32,
    pub padding: u32,
}

pub trait ResidentOps {
    /// Room for as many of these rows as fit in the memory that is neither reserved nor needed by the driver. Without a
    /// [reservation](crate::Inference::reserve) there is none, as the job's other needs are unknown.
    fn spare_rows(&self, rows: usize, columns: usize) -> Option<Matrix>;

    /// Copies some rows of `from` to those of `to` that begin at `first`.
    fn copy_rows(&self, to: &mut Matrix, first: usize, from: &Matrix, rows: Range<usize>);

    /// The values of some rows of one expert.
    fn weight_rows(&self, weights: &Weights, expert: usize, rows: Range<usize>) -> Matrix;

    /// What [`round`](super::Solver::round) with the quick search and then [`load`](crate::Inference::load) would make
    /// of finite weights. `dtype` is a block type, and `importance` has an entry for each expert.
    fn round_weights(&self, weights: &Weights, dtype: DType, importance: &[Option<Vec<f32>>]) -> Result<Weights>;

    /// For each row of `logits`, against the same row of `others`. A label is a column, or past the last for none.
    fn logit_sums(&self, logits: &Matrix, others: &Matrix, labels: &[u32]) -> Result<Vec<LogitSums>>;
}
