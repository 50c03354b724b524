#![allow(unused_variables)]
use qconv_kernels::*;
impl Solver for crate::Cuda {
    fn add_column_squares(&self, sums: &mut Matrix, input: &Matrix) {
        todo!()
    }
    fn add_gram(&self, gram: &mut Matrix, input: &Matrix) {
        todo!()
    }
    fn add_cross(&self, sum: &mut Matrix, left: &Matrix, right: &Matrix) {
        todo!()
    }
    fn product(&self, input: &Matrix, weights: &Matrix) -> Matrix {
        todo!()
    }
    fn add_scaled(&self, sum: &mut Matrix, factor: f32, addend: &Matrix) {
        todo!()
    }
    fn scale_rows(&self, matrix: &mut Matrix, factors: &[f32]) {
        todo!()
    }
    fn scale_columns(&self, matrix: &mut Matrix, factors: &[f32]) {
        todo!()
    }
    fn row_rms(&self, matrix: &Matrix) -> Matrix {
        todo!()
    }
    fn diagonal(&self, matrix: &Matrix) -> Matrix {
        todo!()
    }
    fn factorize(
        &self,
        gram: &Matrix,
        dtypes: &[DType],
        regularization: Regularization,
    ) -> Result<Factor, SolverError> {
        todo!()
    }
    fn solve(&self, rows: &Matrix, factor: &Factor) -> Matrix {
        todo!()
    }
    fn round(
        &self,
        weights: &Matrix,
        dtype: DType,
        importance: Option<&Matrix>,
        search: Search,
    ) -> Result<Vec<u8>, SolverError> {
        todo!()
    }
    fn round_with_feedback(
        &self,
        weights: &Matrix,
        dtype: DType,
        factor: &Factor,
        search: Search,
    ) -> Result<Vec<u8>, SolverError> {
        todo!()
    }
    fn rounding_error(&self, weights: &Matrix, dtype: DType, bytes: &[u8]) -> Matrix {
        todo!()
    }
    fn sum_of_squares(&self, matrix: &Matrix, importance: Option<&Matrix>) -> Result<f64, DeviceError> {
        todo!()
    }
    fn quadratic_form(&self, rows: &Matrix, gram: &Matrix) -> Result<f64, DeviceError> {
        todo!()
    }
}
