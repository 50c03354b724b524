//! [`Solver`] on a GPU. Every sum has a fixed order, so results repeat bit for bit.

mod cholesky;
mod gemm;
mod gptq;
mod resident;
mod rounding;
mod trellis;

use std::sync::Arc;

use gemm::Operand::{AlongRows, DownColumns};
use gemm::{Accuracy, Gemm, Update, View};
use qconv_error::Error;
use qconv_kernels::solver::{Objective, ResidentOps, Result};
use qconv_kernels::{DType, Device, Factor, Inference, Matrix, Regularization, Search, Solver, blocks};

use super::values::{changed, count};
use crate::runtime::{Arguments, Kernel, Tables, arguments};
use crate::{Cuda, Program};

/// Multiply-adds or like instructions in one launch: about a tenth of a second on a P100.
const MOST_WORK: usize = 1 << 37;

impl Cuda {
    /// Launches a kernel that gives each row a block of 256 threads.
    fn launch_per_row(&self, kernel: Kernel, rows: usize, arguments: Arguments) {
        self.gpu.launch(kernel, [rows, 1, 1], [256, 1, 1], arguments);
    }

    fn scale(&self, matrix: &Matrix, factors: &Matrix, by_row: bool) {
        let arguments = arguments![matrix, factors, matrix.columns(), by_row];
        self.launch_per_row((Program::Statistics, "scale"), matrix.rows(), arguments);
    }

    /// `sum += leftᵀ right`.
    fn add_products(&self, sum: &Matrix, [left, right]: [&Matrix; 2], diagonal: Option<usize>, accuracy: Accuracy) {
        let sizes = [left.columns(), right.columns(), left.rows()];
        assert_eq!([sum.rows(), sum.columns(), right.rows()], sizes, "shapes of a sum of products");
        let [left, right] = [left, right].map(|factor| DownColumns(View::of(factor)));
        self.gemm(Gemm { output: View::of(sum), left, right, sizes, diagonal, update: Update::Add, accuracy });
    }

    fn launch_row_products(&self, rows: usize, arguments: Arguments) {
        self.gpu.launch((Program::Statistics, "row_products"), [rows, 1, 1], [128, 1, 1], arguments);
    }

    /// The sum of the products of two matrices' entries.
    fn total(&self, pair: [&Matrix; 2], weights: Option<&Matrix>, are_triangles: bool) -> Result<f64, Error> {
        let rows = pair[0].rows();
        let sums = self.gpu.allocate(8 * rows, "sums");
        let mut found = vec![0f64; rows];
        self.launch_row_products(
            rows,
            arguments![pair[0], pair[1], weights, sums, 0u64, pair[0].columns(), are_triangles],
        );
        self.read(&mut [(sums.address(), bytemuck::cast_slice_mut(&mut found))])?;
        Ok(found.iter().sum())
    }
}

impl Solver for Cuda {
    fn for_calibration(&self) -> Option<Arc<dyn Device>> {
        let twin =
            Self { gpu: self.gpu.clone(), tables: Tables::default(), tuning: self.tuning.clone(), in_tf32: true };
        (self.gpu.info.capability >= 80).then(|| Arc::new(twin) as _)
    }

    fn resident(&self) -> Option<&dyn ResidentOps> {
        Some(self)
    }

    fn add_column_squares(&self, sums: &mut Matrix, input: &Matrix) {
        assert_eq!((sums.rows(), sums.columns()), (1, input.columns()), "a sum for each column");
        let arguments = arguments![changed(sums), input, input.rows(), input.columns()];
        let grid = [input.columns().div_ceil(32), 1, 1];
        self.gpu.launch((Program::Statistics, "add_column_squares"), grid, [512, 1, 1], arguments);
    }

    fn add_hessian(&self, hessian: &mut Matrix, input: &Matrix) {
        self.add_products(changed(hessian), [input, input], Some(0), Accuracy::Tf32);
    }

    fn add_cross(&self, sum: &mut Matrix, left: &Matrix, right: &Matrix) {
        self.add_products(changed(sum), [left, right], None, Accuracy::Tf32);
    }

    fn product(&self, input: &Matrix, weights: &Matrix) -> Matrix {
        assert_eq!(input.columns(), weights.columns(), "columns of input and weights");
        let output = self.matrix(input.rows(), weights.rows());
        let [left, right] = [input, weights].map(|factor| AlongRows(View::of(factor)));
        let sizes = [input.rows(), weights.rows(), input.columns()];
        self.gemm(Gemm { accuracy: Accuracy::Tf32, ..Gemm::new(View::of(&output), left, right, sizes) });
        output
    }

    fn add_scaled(&self, sum: &mut Matrix, factor: f32, addend: &Matrix) {
        assert_eq!((sum.rows(), sum.columns()), (addend.rows(), addend.columns()), "shapes of a sum");
        let arguments = arguments![changed(sum), addend, count(addend) as u64, factor];
        self.gpu.launch_for_each((Program::Statistics, "add_scaled"), count(addend), arguments);
    }

    fn scale_rows(&self, matrix: &mut Matrix, factors: &[f32]) {
        let factors = self.upload(1, matrix.rows(), factors.to_vec());
        self.scale(changed(matrix), &factors, true);
    }

    fn scale_columns(&self, matrix: &mut Matrix, factors: &[f32]) {
        let factors = self.upload(1, matrix.columns(), factors.to_vec());
        self.scale(changed(matrix), &factors, false);
    }

    fn row_rms(&self, matrix: &Matrix) -> Matrix {
        let output = self.matrix(1, matrix.rows());
        let arguments = arguments![matrix, matrix, 0u64, 0u64, output, matrix.columns(), false];
        self.launch_row_products(matrix.rows(), arguments);
        output
    }

    fn diagonal(&self, matrix: &Matrix) -> Matrix {
        let size = matrix.rows();
        let output = self.matrix(1, matrix.rows());
        assert_eq!(size, matrix.columns(), "only a square has a diagonal");
        self.gpu.launch_for_each((Program::Statistics, "diagonal"), size, arguments![matrix, output, size]);
        output
    }

    fn factorize(&self, hessian: &Matrix, dtypes: &[DType], regularization: Regularization) -> Result<Factor> {
        self.cholesky(hessian, dtypes, regularization)
    }

    fn solve(&self, rows: &Matrix, factor: &Factor) -> Matrix {
        assert_eq!(rows.columns(), factor.columns, "columns of rows and factor");
        self.solve_rows(rows, factor.data.get())
    }

    fn round(&self, weights: &Matrix, dtype: DType, importance: Option<&Matrix>, search: Search) -> Result<Vec<u8>> {
        self.round_to(weights, dtype, Objective::Importance(importance), search)
    }

    fn round_gptq(&self, weights: &Matrix, dtype: DType, factor: &Factor, search: Search) -> Result<Vec<u8>> {
        self.round_to(weights, dtype, Objective::Gptq(factor), search)
    }

    fn rounding_error(&self, weights: &Matrix, dtype: DType, bytes: &[u8]) -> Matrix {
        let rows = weights.rows();
        let columns = weights.columns();
        let count = count(weights);
        assert_eq!(bytes.len(), rows * dtype.row_bytes(columns), "{dtype} bytes of the weights");
        if dtype.grid().is_none() {
            let mut errors = match dtype.is_quantized() {
                true => self.decode(dtype, &self.gpu.filled(bytes), columns),
                false => self.upload(rows, columns, blocks::decode(dtype, bytes)),
            };
            self.add_scaled(&mut errors, -1.0, weights);
            return errors;
        }
        let blocks = self.gpu.filled(bytes);
        let errors = self.matrix(rows, columns);
        let arguments = arguments![blocks, weights, errors, count as u64];
        self.gpu.launch_for_each((Program::Rounding(dtype), "rounding_error"), count, arguments);
        errors
    }

    fn sum_of_squares(&self, matrix: &Matrix, importance: Option<&Matrix>) -> Result<f64, Error> {
        assert!(importance.is_none_or(|importance| count(importance) == matrix.columns()), "importance of each column");
        self.total([matrix, matrix], importance, false)
    }

    fn quadratic_form(&self, rows: &Matrix, hessian: &Matrix) -> Result<f64, Error> {
        // The trace is the sum of `rowsᵀ rows` times `hessian`, entry by entry. Its terms cancel, so it needs all of
        // `f32`.
        let products = self.zeros(hessian.rows(), hessian.columns());
        self.add_products(&products, [rows, rows], Some(0), Accuracy::F32);
        self.total([&products, hessian], None, true)
    }
}
