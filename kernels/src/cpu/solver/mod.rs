//! [`Solver`] on the CPU. Products go through `gemm`; rounding takes sixteen rows at a time, one in each lane.

mod block;
mod cholesky;
mod gptq;
mod group;
mod lanes;
mod rounding;
#[cfg(test)]
mod tests;
mod trellis;
mod viterbi;

pub(crate) use cholesky::Cholesky;
pub(crate) use rounding::Rounding;

use qconv_error::Error;

use super::Cpu;
use super::gemm::{Update, View, ViewMut, view, view_mut};
use super::simd::{LANES, dispatch};
use crate::blocks::decode_rows_into;
use crate::solver::{Objective, Result};
use crate::{DType, Factor, Matrix, Regularization, Search, Solver};

/// The most rows that share one pass over a triangle.
const MAX_SLAB_ROWS: usize = 16 * LANES;
/// Values in one task of an operation that only streams through memory.
const STREAM_VALUES: usize = 1 << 16;

/// The sum of `a * b * c` in `f64`, in several chains so that it vectorizes.
fn sum_of_products(a: &[f32], b: &[f32], c: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    for ((a, b), c) in a.chunks(8).zip(b.chunks(8)).zip(c.chunks(8)) {
        for (((sum, &a), &b), &c) in sums.iter_mut().zip(a).zip(b).zip(c) {
            *sum += f64::from(a) * f64::from(b) * f64::from(c);
        }
    }
    sums.iter().sum()
}

impl Cpu {
    /// Each row's sum of squares, weighted by column.
    fn row_squares(&self, matrix: &Matrix, importance: Option<&Matrix>) -> Vec<f64> {
        let ones = vec![1.0; matrix.columns()];
        let importance = importance.map_or(&ones[..], Matrix::host);
        assert_eq!(importance.len(), matrix.columns(), "importance of each column");
        let mut sums = vec![0.0; matrix.rows()];
        let rows = STREAM_VALUES.div_ceil(matrix.columns().max(1));
        self.pool.chunks_mut(&mut sums, rows, |task, sums| {
            for (row, sum) in (task * rows..).zip(sums) {
                *sum = sum_of_products(matrix.host_row(row), matrix.host_row(row), importance);
            }
        });
        sums
    }

    /// Rows per task: as many as allowed, in tasks that come out even among the threads.
    fn slab_rows(&self, rows: usize, most: usize) -> usize {
        let tasks = rows.div_ceil(most).max(1).next_multiple_of(self.pool.threads());
        rows.div_ceil(tasks).max(1).next_multiple_of(LANES)
    }

    fn round_slabs(&self, rounding: &Rounding, bytes: &mut [u8], weights: &Matrix, most_rows: usize) {
        let columns = weights.columns();
        let row_bytes = bytes.len() / weights.rows();
        let rows = self.slab_rows(weights.rows(), most_rows);
        let carry = |sums: &mut [f32], feedback: &[f32], span: std::ops::Range<usize>, errors: &[f32]| {
            let width = sums.len() / span.len();
            let shares = View::new(feedback, columns, columns).block(span.clone(), 0..span.start);
            let errors = View::new(errors, span.start, width);
            sums.fill(0.0);
            self.add_product(ViewMut::new(sums, span.len(), width), shares, errors, false);
        };
        self.pool.chunks_mut(bytes, rows * row_bytes, |task, bytes| {
            dispatch!(self.isa, |simd| rounding.round_slab(simd, task * rows, bytes, &carry));
        });
    }
}

impl Solver for Cpu {
    fn for_calibration(&self) -> Option<std::sync::Arc<dyn crate::Device>> {
        let twin = Self { isa: self.isa, pool: std::sync::Arc::clone(&self.pool), in_fixed_point: true };
        self.isa.has_fast_pairs().then(|| std::sync::Arc::new(twin) as _)
    }

    fn add_column_squares(&self, sums: &mut Matrix, input: &Matrix) {
        const STRIP: usize = 512;
        assert_eq!((sums.rows(), sums.columns()), (1, input.columns()), "a sum for each column");
        self.pool.chunks_mut(sums.host_mut(), STRIP, |strip, sums| {
            // Summed apart first, so that a long calibration does not swamp its last tokens.
            let mut batch = [0.0; STRIP];
            for row in 0..input.rows() {
                let values = &input.host_row(row)[strip * STRIP..];
                batch.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
            }
            sums.iter_mut().zip(batch).for_each(|(sum, batch)| *sum += batch);
        });
    }

    fn add_hessian(&self, hessian: &mut Matrix, input: &Matrix) {
        self.add_product(view_mut(hessian), view(input).t(), view(input), true);
    }

    fn add_cross(&self, sum: &mut Matrix, left: &Matrix, right: &Matrix) {
        self.add_product(view_mut(sum), view(left).t(), view(right), false);
    }

    fn product(&self, input: &Matrix, weights: &Matrix) -> Matrix {
        let mut output = Matrix::host_zeros(input.rows(), weights.rows());
        self.add_product(view_mut(&mut output), view(input), view(weights).t(), false);
        output
    }

    fn add_scaled(&self, sum: &mut Matrix, factor: f32, addend: &Matrix) {
        assert_eq!((sum.rows(), sum.columns()), (addend.rows(), addend.columns()), "shapes of a sum");
        self.each_row(sum, |row, sums| {
            sums.iter_mut().zip(addend.host_row(row)).for_each(|(sum, value)| *sum += factor * value);
        });
    }

    fn scale_rows(&self, matrix: &mut Matrix, factors: &[f32]) {
        assert_eq!(factors.len(), matrix.rows(), "a factor for each row");
        self.each_row(matrix, |row, values| values.iter_mut().for_each(|value| *value *= factors[row]));
    }

    fn scale_columns(&self, matrix: &mut Matrix, factors: &[f32]) {
        assert_eq!(factors.len(), matrix.columns(), "a factor for each column");
        self.each_row(matrix, |_, values| values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor));
    }

    fn row_rms(&self, matrix: &Matrix) -> Matrix {
        let sums = self.row_squares(matrix, None).into_iter();
        Matrix::on_host(1, matrix.rows(), sums.map(|sum| (sum / matrix.columns() as f64).sqrt() as f32).collect())
    }

    fn diagonal(&self, matrix: &Matrix) -> Matrix {
        assert_eq!(matrix.rows(), matrix.columns(), "only a square has a diagonal");
        Matrix::on_host(1, matrix.rows(), matrix.host().iter().step_by(matrix.rows() + 1).copied().collect())
    }

    fn factorize(&self, hessian: &Matrix, dtypes: &[DType], regularization: Regularization) -> Result<Factor> {
        Cholesky::factorize(hessian, dtypes, regularization, |square, size, floor| {
            self.eliminate(square, size, 0..size, floor)
        })
    }

    fn solve(&self, rows: &Matrix, factor: &Factor) -> Matrix {
        assert_eq!(rows.columns(), factor.columns, "columns of rows and factor");
        let mut values = rows.host().to_vec();
        let slab = self.slab_rows(rows.rows(), MAX_SLAB_ROWS);
        self.pool.chunks_mut(&mut values, slab * rows.columns(), |_, slab| self.solve_slab(factor.data.get(), slab));
        Matrix::on_host(rows.rows(), rows.columns(), values)
    }

    fn round(&self, weights: &Matrix, dtype: DType, importance: Option<&Matrix>, search: Search) -> Result<Vec<u8>> {
        Rounding::run(weights, dtype, Objective::Importance(importance), search, |rounding, bytes| {
            self.round_slabs(rounding, bytes, weights, 2 * LANES);
        })
    }

    fn round_gptq(&self, weights: &Matrix, dtype: DType, factor: &Factor, search: Search) -> Result<Vec<u8>> {
        Rounding::run(weights, dtype, Objective::Gptq(factor), search, |rounding, bytes| {
            self.round_slabs(rounding, bytes, weights, MAX_SLAB_ROWS);
        })
    }

    fn rounding_error(&self, weights: &Matrix, dtype: DType, bytes: &[u8]) -> Matrix {
        let row_bytes = dtype.row_bytes(weights.columns());
        assert_eq!(bytes.len(), weights.rows() * row_bytes, "{dtype} bytes of the weights");
        let mut errors = Matrix::host_zeros(weights.rows(), weights.columns());
        self.each_row(&mut errors, |row, errors| {
            decode_rows_into(dtype, weights.columns(), bytes, row..row + 1, errors);
            errors.iter_mut().zip(weights.host_row(row)).for_each(|(error, weight)| *error -= weight);
        });
        errors
    }

    fn sum_of_squares(&self, matrix: &Matrix, importance: Option<&Matrix>) -> Result<f64, Error> {
        Ok(self.row_squares(matrix, importance).iter().sum())
    }

    fn quadratic_form(&self, rows: &Matrix, hessian: &Matrix) -> Result<f64, Error> {
        const STRIP: usize = 960;
        let size = rows.columns();
        assert_eq!((hessian.rows(), hessian.columns()), (size, size), "a Hessian of the columns");
        // The trace is the sum of `rowsᵀ rows` times `hessian`, entry by entry; both are symmetric.
        let mut strip = vec![0.0; STRIP.min(size) * size];
        let twice = vec![2.0; size];
        let mut total = 0.0;
        for start in (0..size).step_by(STRIP) {
            let end = size.min(start + STRIP);
            let strip = &mut strip[..(end - start) * end];
            let columns = |span| view(rows).block(0..rows.rows(), span);
            self.gemm(ViewMut::new(strip, end - start, end), columns(start..end).t(), columns(0..end), Update::Set);
            for (row, products) in (start..).zip(strip.chunks_exact(end)) {
                let hessian = hessian.host_row(row);
                total += sum_of_products(&products[..row], hessian, &twice)
                    + f64::from(products[row]) * f64::from(hessian[row]);
            }
        }
        Ok(total)
    }
}
