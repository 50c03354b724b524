//! GPTQ's act-order: columns are rounded by falling Hessian diagonal, as far as blocks and groups stay together.

use crate::{DType, Matrix, trellis};

/// What a Hessian's diagonal decides about its [`Factor`](crate::Factor).
pub struct ActOrder {
    /// The original index of each column.
    pub columns: Vec<usize>,
    /// The mean of the diagonal.
    scale: f64,
    /// Aligned runs of each of these lengths stay together.
    runs: Vec<usize>,
    /// Whether the factor is that of rotated inputs, for the trellis types.
    pub is_rotated: bool,
}

impl ActOrder {
    /// For rounding to any of `dtypes`. If one is a trellis type, all must be.
    pub fn new(diagonal: &[f32], dtypes: &[DType]) -> Self {
        let diagonal: Vec<f32> = diagonal.iter().map(|value| value.max(0.0)).collect();
        let is_rotated = dtypes.iter().any(|dtype| dtype.is_trellis());
        assert!(dtypes.iter().all(|dtype| dtype.is_trellis() == is_rotated), "one factor for {dtypes:?}");
        // Rotation evens out a block's diagonal, and keeps its sum.
        let runs = if is_rotated { vec![trellis::BLOCK_LEN] } else { run_lengths(dtypes, diagonal.len()) };
        let scale = diagonal.iter().map(|&value| f64::from(value)).sum::<f64>() / diagonal.len() as f64;
        Self { columns: rounding_order(&diagonal, &runs), scale, runs, is_rotated }
    }

    /// Takes a row to the factor's basis.
    pub(crate) fn rotate(&self, row: &mut [f32]) {
        if self.is_rotated {
            trellis::rotate(row);
        }
    }

    pub(crate) fn unrotate(&self, row: &mut [f32]) {
        if self.is_rotated {
            trellis::unrotate(row);
        }
    }

    /// One over the diagonal's mean, or zero for a Hessian of zeros.
    pub fn inverse_scale(&self) -> f64 {
        if self.scale > 0.0 { self.scale.recip() } else { 0.0 }
    }

    /// Panics unless the order was made for rounding these weights to `dtype`.
    pub fn assert_suits(&self, weights: &Matrix, dtype: DType) {
        assert_eq!(weights.columns(), self.columns.len(), "columns of weights and factor");
        let keeps = |len| self.runs.contains(&len);
        let suits = self.is_rotated == dtype.is_trellis() && keeps(dtype.block_len()) && keeps(dtype.group_len());
        assert!(suits, "the factor was made for other types");
    }
}

/// The lengths of the types' groups and blocks, and of a single column, shortest first.
fn run_lengths(dtypes: &[DType], columns: usize) -> Vec<usize> {
    let mut runs = vec![1];
    for &dtype in dtypes {
        assert!(dtype.fits(columns), "{dtype} does not fit {columns} columns");
        runs.extend(dtype.grid().into_iter().flat_map(|grid| [grid.group_len, grid.block_len]));
    }
    runs.sort_unstable();
    runs.dedup();
    runs
}

/// Blocks, the groups in them and the columns in those, each by falling importance: the earlier a column is rounded,
/// the more columns are left to make up for it. A short block stays last.
fn rounding_order(diagonal: &[f32], runs: &[usize]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..diagonal.len()).collect();
    for (level, &len) in runs.iter().enumerate() {
        let parent = runs.get(level + 1).copied().unwrap_or(diagonal.len().max(1));
        for columns in order.chunks_mut(parent) {
            let total = |run: &[usize]| run.iter().map(|&column| f64::from(diagonal[column])).sum::<f64>();
            let mut children: Vec<_> = columns.chunks_exact(len).map(|run| (total(run), run.to_vec())).collect();
            children.sort_by(|a, b| b.0.total_cmp(&a.0));
            columns.iter_mut().zip(children.into_iter().flat_map(|child| child.1)).for_each(|(to, from)| *to = from);
        }
    }
    order
}
