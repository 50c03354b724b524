//! [`Solver`] by the definitions, in `f64`. The search within a panel is the CPU's, without SIMD.

use std::ops::Range;

use qconv_error::Error;

use crate::blocks::decode_matrix;
use crate::cpu::simd::Portable;
use crate::cpu::solver::{Cholesky, Rounding};
use crate::solver::{Objective, ResidentOps, Result};
use crate::{DType, Factor, Matrix, Reference, Regularization, Search, Solver};

fn at(matrix: &Matrix, row: usize, column: usize) -> f64 {
    f64::from(matrix.host_row(row)[column])
}

fn sum(terms: Range<usize>, term: impl Fn(usize) -> f64) -> f64 {
    terms.map(term).sum()
}

/// Replaces each entry by a function of its row, column and value.
fn update(matrix: &mut Matrix, entry: impl Fn(usize, usize, f64) -> f64) {
    let columns = matrix.columns();
    for (index, value) in matrix.host_mut().iter_mut().enumerate() {
        *value = entry(index / columns, index % columns, f64::from(*value)) as f32;
    }
}

fn tabulate(rows: usize, columns: usize, entry: impl Fn(usize, usize) -> f64) -> Matrix {
    super::matrix_of(rows, columns, |row, column| entry(row, column) as f32)
}

fn eliminate(square: &mut [f32], size: usize, floor: f32) -> bool {
    for row in (0..size).rev() {
        let rest = |column: usize| {
            let entry = |row: usize, column: usize| f64::from(square[row * size + column]);
            entry(row, column) - sum(row + 1..size, |later| entry(later, row) * entry(later, column))
        };
        let rests: Vec<f64> = (0..=row).map(rest).collect();
        if !(f64::from(floor)..f64::INFINITY).contains(&rests[row]) {
            return false;
        }
        for (column, rest) in rests.iter().enumerate() {
            square[row * size + column] = (rest / rests[row].sqrt()) as f32;
        }
    }
    true
}

fn round(weights: &Matrix, dtype: DType, objective: Objective, search: Search) -> Result<Vec<u8>> {
    let carry = |sums: &mut [f32], feedback: &[f32], span: Range<usize>, errors: &[f32]| {
        let width = sums.len() / span.len();
        for (index, carried) in sums.iter_mut().enumerate() {
            let shares = &feedback[(span.start + index / width) * weights.columns()..];
            let row = index % width;
            *carried = sum(0..span.start, |k| f64::from(shares[k]) * f64::from(errors[k * width + row])) as f32;
        }
    };
    Rounding::run(weights, dtype, objective, search, |rounding, bytes| rounding.round_slab(Portable, 0, bytes, &carry))
}

impl Solver for Reference {
    fn resident(&self) -> Option<&dyn ResidentOps> {
        Some(self)
    }

    fn add_column_squares(&self, sums: &mut Matrix, input: &Matrix) {
        update(sums, |_, column, old| old + sum(0..input.rows(), |row| at(input, row, column).powi(2)));
    }

    fn add_hessian(&self, hessian: &mut Matrix, input: &Matrix) {
        update(hessian, |i, j, old| {
            if j > i { old } else { old + sum(0..input.rows(), |row| at(input, row, i) * at(input, row, j)) }
        });
    }

    fn add_cross(&self, total: &mut Matrix, left: &Matrix, right: &Matrix) {
        update(total, |i, j, old| old + sum(0..left.rows(), |row| at(left, row, i) * at(right, row, j)));
    }

    fn product(&self, input: &Matrix, weights: &Matrix) -> Matrix {
        tabulate(input.rows(), weights.rows(), |i, j| sum(0..input.columns(), |k| at(input, i, k) * at(weights, j, k)))
    }

    fn add_scaled(&self, total: &mut Matrix, factor: f32, addend: &Matrix) {
        update(total, |row, column, old| old + f64::from(factor) * at(addend, row, column));
    }

    fn scale_rows(&self, matrix: &mut Matrix, factors: &[f32]) {
        update(matrix, |row, _, old| old * f64::from(factors[row]));
    }

    fn scale_columns(&self, matrix: &mut Matrix, factors: &[f32]) {
        update(matrix, |_, column, old| old * f64::from(factors[column]));
    }

    fn row_rms(&self, matrix: &Matrix) -> Matrix {
        let columns = matrix.columns();
        tabulate(1, matrix.rows(), |_, row| (sum(0..columns, |k| at(matrix, row, k).powi(2)) / columns as f64).sqrt())
    }

    fn diagonal(&self, matrix: &Matrix) -> Matrix {
        tabulate(1, matrix.rows(), |_, index| at(matrix, index, index))
    }

    fn factorize(&self, hessian: &Matrix, dtypes: &[DType], regularization: Regularization) -> Result<Factor> {
        Cholesky::factorize(hessian, dtypes, regularization, eliminate)
    }

    fn solve(&self, rows: &Matrix, factor: &Factor) -> Matrix {
        let cholesky: &Cholesky = factor.data.get();
        let size = factor.columns;
        let share = |row: usize, column: usize| f64::from(cholesky.feedback[row * size + column]);
        let mut solved = Matrix::host_zeros(rows.rows(), size);
        for (row, solved) in solved.host_mut().chunks_exact_mut(size).enumerate() {
            solved.copy_from_slice(rows.host_row(row));
            cholesky.order.rotate(solved);
            let mut x: Vec<f64> = cholesky.order.columns.iter().map(|&column| f64::from(solved[column])).collect();
            for j in (0..size).rev() {
                x[j] -= sum(j + 1..size, |k| share(k, j) * x[k]);
            }
            for j in 0..size {
                x[j] = x[j] / f64::from(cholesky.pivots[j]) - sum(0..j, |k| share(j, k) * x[k]);
                solved[cholesky.order.columns[j]] = (x[j] * cholesky.order.inverse_scale()) as f32;
            }
            cholesky.order.unrotate(solved);
        }
        solved
    }

    fn round(&self, weights: &Matrix, dtype: DType, importance: Option<&Matrix>, search: Search) -> Result<Vec<u8>> {
        round(weights, dtype, Objective::Importance(importance), search)
    }

    fn round_gptq(&self, weights: &Matrix, dtype: DType, factor: &Factor, search: Search) -> Result<Vec<u8>> {
        round(weights, dtype, Objective::Gptq(factor), search)
    }

    fn rounding_error(&self, weights: &Matrix, dtype: DType, bytes: &[u8]) -> Matrix {
        let mut errors =
            Matrix::on_host(weights.rows(), weights.columns(), decode_matrix(dtype, weights.columns(), bytes));
        self.add_scaled(&mut errors, -1.0, weights);
        errors
    }

    fn sum_of_squares(&self, matrix: &Matrix, importance: Option<&Matrix>) -> Result<f64, Error> {
        let weight = |column| importance.map_or(1.0, |importance| at(importance, 0, column));
        Ok(sum(0..matrix.rows(), |row| sum(0..matrix.columns(), |k| weight(k) * at(matrix, row, k).powi(2))))
    }

    fn quadratic_form(&self, rows: &Matrix, hessian: &Matrix) -> Result<f64, Error> {
        let size = rows.columns();
        let term = |row, i: usize, j: usize| at(rows, row, i) * at(hessian, i.max(j), i.min(j)) * at(rows, row, j);
        Ok(sum(0..rows.rows(), |row| sum(0..size, |i| sum(0..size, |j| term(row, i, j)))))
    }
}
