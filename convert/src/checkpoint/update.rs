//! The arithmetic of merging an adapter, for any rows of a tensor in Hugging Face's layout.
//!
//! Each value is summed in one order, without fused operations, so it is the same on every machine and in any range.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use qconv_error::{Result, ensure};

use super::matrix::StoredMatrix;

/// Values that are held together while the norms of all columns are summed.
const SUMMED_AT_ONCE: usize = 1 << 20;

/// Gives rows of a matrix as it is before an update.
type Rows<'a> = &'a dyn Fn(Range<usize>) -> Result<Vec<f32>>;

/// All that an adapter does to one tensor.
#[derive(Clone, Default)]
pub(super) struct Edit {
    pub replacement: Option<StoredMatrix>,
    /// In PEFT's order. Only a tied embedding has more than one.
    pub updates: Vec<Arc<Update>>,
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.replacement.is_none() && self.updates.is_empty()
    }

    /// The merged tensor's `rows`, each of `columns` values. They must not be none, nor of several experts.
    pub fn rows(&self, rows: Range<usize>, columns: usize, base: Rows) -> Result<Vec<f32>> {
        match &self.replacement {
            Some(saved) => after(&self.updates, rows, columns, &|rows| read(saved, rows, columns)),
            None => after(&self.updates, rows, columns, base),
        }
    }

    /// The length of the rows that it works on, where that is more than the tensor's last axis, as in a convolution.
    pub fn columns(&self) -> Option<usize> {
        self.updates.iter().find_map(|update| match &**update {
            Update::LowRank { product, .. } => Some(product.columns),
            _ => None,
        })
    }
}

fn after(updates: &[Arc<Update>], rows: Range<usize>, columns: usize, start: Rows) -> Result<Vec<f32>> {
    match updates.split_last() {
        Some((last, earlier)) => last.apply(rows, columns, &|rows| after(earlier, rows, columns, start)),
        None => start(rows),
    }
}

pub(super) enum Update {
    LowRank {
        product: Box<LowRank>,
        /// DoRA's: the length of each output's weights. Those are a row, or in an embedding a column.
        magnitudes: Option<StoredMatrix>,
        /// Found at the first read, since they take a pass over the whole matrix.
        column_norms: Mutex<Option<Vec<f64>>>,
    },
    Bias {
        values: StoredMatrix,
        scale: f32,
    },
    /// Trainable tokens, whose rows replace the matrix's.
    Rows {
        ids: Vec<usize>,
        values: StoredMatrix,
    },
}

impl Update {
    pub fn lora(product: LowRank, magnitudes: Option<StoredMatrix>) -> Self {
        Self::LowRank { product: product.into(), magnitudes, column_norms: Mutex::default() }
    }

    pub fn replaced_rows(&self) -> &[usize] {
        if let Self::Rows { ids, .. } = self { ids } else { &[] }
    }

    fn apply(&self, rows: Range<usize>, columns: usize, before: Rows) -> Result<Vec<f32>> {
        let mut matrix = before(rows.clone())?;
        match self {
            Self::LowRank { product, magnitudes, column_norms } => {
                product.add_to(&mut matrix, rows.clone())?;
                match (magnitudes, product.layout) {
                    (None, _) => {}
                    (Some(magnitudes), Factors::Embedding) => {
                        let mut known = column_norms.lock().unwrap_or_else(PoisonError::into_inner);
                        let norms = known.take().map_or_else(|| product.column_norms(before), Ok)?;
                        let norms = known.insert(norms).clone();
                        drop(known);
                        scale_columns(&mut matrix, &read(magnitudes, 0..1, columns)?, &norms);
                    }
                    (Some(magnitudes), _) => scale_rows(&mut matrix, &read(magnitudes, rows, 1)?),
                }
            }
            Self::Bias { values, scale } => add_scaled(&mut matrix, *scale, &read(values, rows, columns)?),
            Self::Rows { ids, values } => {
                for (index, id) in ids.iter().enumerate().filter(|(_, id)| rows.contains(id)) {
                    let row = &mut matrix[(id - rows.start) * columns..][..columns];
                    row.copy_from_slice(&read(values, index..index + 1, columns)?);
                }
            }
        }
        Ok(matrix)
    }
}

/// How PEFT stores the two factors of a matrix with `columns`, for a LoRA of `rank`.
#[derive(Clone, Copy)]
pub(super) enum Factors {
    /// `B A`, where A is `[rank, columns]`.
    Linear,
    /// The transpose of `B A`, where B is `[columns, rank]`.
    Embedding,
    /// A product for each expert of `rows`. A's rows are grouped by expert, and B's columns take turns between them.
    Experts { count: usize, rows: usize },
}

pub(super) struct LowRank {
    pub a: StoredMatrix,
    pub b: StoredMatrix,
    pub layout: Factors,
    pub rank: usize,
    pub scale: f32,
    pub columns: usize,
}

impl LowRank {
    /// A `[rows, rank]` and a `[rank, columns]` matrix, whose product is what these rows gain.
    fn factors(&self, rows: Range<usize>) -> Result<(Vec<f32>, Vec<f32>)> {
        let Self { a, b, rank, columns, .. } = self;
        let (rank, columns) = (*rank, *columns);
        Ok(match self.layout {
            Factors::Linear => (read(b, rows, rank)?, read(a, 0..rank, columns)?),
            Factors::Embedding => {
                let starts = (0..rank).map(|row| row * a.columns());
                let pieces = starts.map(|start| read(a, start + rows.start..start + rows.end, 1));
                let left = transposed(&pieces.collect::<Result<Vec<_>>>()?.concat(), rows.len());
                (left, transposed(&read(b, 0..columns, rank)?, rank))
            }
            Factors::Experts { count, rows: height } => {
                let expert = rows.start / height;
                let of_all = read(b, rows.start - expert * height..rows.end - expert * height, count * rank)?;
                let left = of_all.into_iter().skip(expert).step_by(count).collect();
                (left, read(a, expert * rank..(expert + 1) * rank, columns)?)
            }
        })
    }

    fn add_to(&self, matrix: &mut [f32], rows: Range<usize>) -> Result<()> {
        let (left, right) = self.factors(rows)?;
        let mut gain = vec![0.0; self.columns];
        for (row, weights) in matrix.chunks_exact_mut(self.columns).zip(left.chunks_exact(self.rank)) {
            gain.fill(0.0);
            for (&weight, direction) in weights.iter().zip(right.chunks_exact(self.columns)) {
                add_scaled(&mut gain, weight, direction);
            }
            add_scaled(row, self.scale, &gain);
        }
        Ok(())
    }

    /// Of an embedding with the product added.
    fn column_norms(&self, before: Rows) -> Result<Vec<f64>> {
        let (height, step) = (self.a.columns(), SUMMED_AT_ONCE.div_ceil(self.columns));
        let mut sums = vec![0.0; self.columns];
        for rows in (0..height).step_by(step).map(|first| first..height.min(first + step)) {
            let mut matrix = before(rows.clone())?;
            self.add_to(&mut matrix, rows)?;
            for row in matrix.chunks_exact(self.columns) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += square(value));
            }
        }
        Ok(sums.into_iter().map(f64::sqrt).collect())
    }
}

fn read(matrix: &StoredMatrix, rows: Range<usize>, columns: usize) -> Result<Vec<f32>> {
    let values = matrix.decode(rows, columns)?;
    ensure!(
        values.iter().fold(true, |all, value| all & value.is_finite()),
        "`{}` in {} has a NaN or infinite weight",
        matrix.stored.name,
        matrix.stored.shard.path().display(),
        hint = "download the adapter again; if it is intact, its training diverged, so take an earlier checkpoint"
    );
    Ok(values)
}

fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

fn square(value: f32) -> f64 {
    f64::from(value) * f64::from(value)
}

fn scale_rows(matrix: &mut [f32], lengths: &[f32]) {
    for (row, &length) in matrix.chunks_exact_mut(matrix.len() / lengths.len()).zip(lengths) {
        let factor = (f64::from(length) / row.iter().copied().map(square).sum::<f64>().sqrt()) as f32;
        row.iter_mut().for_each(|value| *value *= factor);
    }
}

fn scale_columns(matrix: &mut [f32], lengths: &[f32], norms: &[f64]) {
    let factors = Vec::from_iter(lengths.iter().zip(norms).map(|(&length, norm)| (f64::from(length) / norm) as f32));
    matrix.iter_mut().zip(factors.iter().cycle()).for_each(|(value, factor)| *value *= factor);
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
