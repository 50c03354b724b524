//! What a [`Factor`] holds on the host, and all that goes into one besides the elimination itself.

use crate::blocks::Grid;
use crate::handles::Opaque;
use crate::{DType, Factor, Matrix, Regularization, SolverError};

/// Less damping than this is lost in the rounding errors of `f32`.
const MIN_DAMPING: f32 = 1e-6;

/// `Hd = scale * Fᵀ diag(pivots) F`, with the columns in the order of rounding and `F` unit lower triangular.
///
/// So a row of errors `e` costs `Σ pivots[j] * (e[j] + Σ F[j][k] * e[k])²` over `k < j`, and column `j` is best
/// rounded after adding that inner sum to it. Nothing needs inverting.
pub(crate) struct Triangle {
    /// The original index of each column.
    pub(crate) order: Vec<usize>,
    /// `F` below the diagonal, as a square, row by row.
    pub(crate) feedback: Vec<f32>,
    pub(crate) pivots: Vec<f32>,
    /// The mean of the Gram matrix's diagonal.
    pub(crate) scale: f64,
    /// Aligned runs of each of these lengths stay together in `order`.
    runs: Vec<usize>,
}

impl Triangle {
    /// `eliminate` turns the lower triangle of a square `A` of the given size into `G` with `A = GᵀG`, or says that
    /// it met a pivot below the given floor.
    pub(crate) fn factorize(
        gram: &Matrix,
        dtypes: &[DType],
        regularization: Regularization,
        eliminate: impl Fn(&mut [f32], usize, f32) -> bool,
    ) -> Result<Factor, SolverError> {
        let size = gram.columns();
        assert_eq!(gram.rows(), size, "a Gram matrix is square");
        if !(0..size).all(|row| all_finite(&gram.host_row(row)[..=row])) {
            return Err(SolverError::NotFinite("input statistics"));
        }
        let diagonal: Vec<f32> = (0..size).map(|row| gram.host_row(row)[row].max(0.0)).collect();
        let runs = run_lengths(dtypes, size);
        let mut triangle = Self {
            order: rounding_order(&diagonal, &runs),
            feedback: vec![0.0; size * size],
            pivots: Vec::new(),
            scale: diagonal.iter().map(|&value| f64::from(value)).sum::<f64>() / size as f64,
            runs,
        };
        let mut damping = regularization.damping.max(MIN_DAMPING);
        while damping.is_finite() {
            triangle.fill(gram, regularization.shrink, damping);
            // In exact arithmetic no pivot is smaller than the damping.
            if eliminate(&mut triangle.feedback, size, damping / 2.0) {
                triangle.extract_pivots();
                return Ok(Factor { columns: size, damping, data: Opaque::new(triangle) });
            }
            damping *= 10.0;
        }
        Err(SolverError::NotFinite("factorization"))
    }

    /// Panics unless the factor was made for rounding these weights to `grid`.
    pub(crate) fn for_rounding<'a>(factor: &'a Factor, weights: &Matrix, grid: &Grid) -> &'a Self {
        let triangle: &Self = factor.data.get();
        assert_eq!(weights.columns(), factor.columns(), "columns of weights and factor");
        let keeps = |len| triangle.runs.contains(&len);
        assert!(keeps(grid.block_len) && keeps(grid.group_len), "the factor was made for other types");
        triangle
    }

    /// `1 / scale`, or zero for a Gram matrix of zeros.
    pub(crate) fn inverse_scale(&self) -> f64 {
        if self.scale > 0.0 { self.scale.recip() } else { 0.0 }
    }

    /// Sets the lower triangle to `Hd / scale`, reordered.
    fn fill(&mut self, gram: &Matrix, shrink: f32, damping: f32) {
        let (size, inverse) = (self.order.len(), self.inverse_scale());
        let (gram, shrunk) = (gram.host(), inverse * f64::from(1.0 - shrink));
        // Tile by tile, because half of the entries are read down a column.
        const TILE: usize = 32;
        for first in (0..size).step_by(TILE) {
            for start in (0..=first).step_by(TILE) {
                for row in first..size.min(first + TILE) {
                    for column in start..row.min(start + TILE) {
                        let (a, b) = (self.order[row], self.order[column]);
                        let entry = f64::from(gram[a.max(b) * size + a.min(b)]);
                        self.feedback[row * size + column] = (entry * shrunk) as f32;
                    }
                }
            }
        }
        for (row, &original) in self.order.iter().enumerate() {
            let entry = f64::from(gram[original * (size + 1)].max(0.0));
            self.feedback[row * (size + 1)] = (entry * inverse) as f32 + damping;
        }
    }

    fn extract_pivots(&mut self) {
        let size = self.order.len();
        for row in 0..size {
            let root = self.feedback[row * (size + 1)];
            self.feedback[row * size..][..row].iter_mut().for_each(|value| *value /= root);
            self.pivots.push(root * root);
        }
    }
}

pub(super) fn all_finite(values: &[f32]) -> bool {
    // No early exit, so that it vectorizes.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// The lengths of the types' groups and blocks, and of a single column, shortest first.
fn run_lengths(dtypes: &[DType], columns: usize) -> Vec<usize> {
    let mut runs = vec![1];
    for &dtype in dtypes {
        assert!(dtype.fits(columns), "{dtype} does not fit {columns} columns");
        runs.extend(Grid::of(dtype).into_iter().flat_map(|grid| [grid.group_len, grid.block_len]));
    }
    runs.sort_unstable();
    runs.dedup();
    runs
}

/// Blocks, the groups in them and the columns in those, each by falling importance: the earlier a column is rounded,
/// the more columns are left to make up for it.
fn rounding_order(diagonal: &[f32], runs: &[usize]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..diagonal.len()).collect();
    for (level, &len) in runs.iter().enumerate() {
        let parent = runs.get(level + 1).copied().unwrap_or(diagonal.len().max(1));
        for columns in order.chunks_mut(parent) {
            let total = |run: &[usize]| run.iter().map(|&column| f64::from(diagonal[column])).sum::<f64>();
            let mut children: Vec<_> = columns.chunks(len).map(|run| (total(run), run.to_vec())).collect();
            children.sort_by(|a, b| b.0.total_cmp(&a.0));
            columns.iter_mut().zip(children.into_iter().flat_map(|child| child.1)).for_each(|(to, from)| *to = from);
        }
    }
    order
}
