//! The heavy steps of quantization: sums for the imatrix and the Hessian, its Cholesky factor, and rounding.
//!
//! This folder has the [`Solver`] trait and what every device shares: the act-order, the search for scales, and the
//! damping. `cpu/solver/` and `cuda/src/ops/solver/` each make the factor in `cholesky.rs`.
//!
//! GPTQ feeds errors forward through that factor at three levels. On the CPU, `gptq.rs` does it from one panel of 256
//! columns to the next with a matrix product, `receive` in `block.rs` from group to group, and `Group::round` in
//! `group.rs` from column to column. On a GPU the first is in `gptq.rs`, and the others in `cuda/kernels/rounding.cu`.
//! The trellis types go from tile to tile, in each device's `trellis.rs`.

mod act_order;
mod resident;
mod safeguards;
mod scale_search;
mod trellis_search;

use std::sync::Arc;

use qconv_error::{Error, error};

pub use act_order::ActOrder;
pub use resident::{LogitSums, ResidentOps};
pub use safeguards::*;
pub use scale_search::*;
pub use trellis_search::*;

use crate::handles::Opaque;
use crate::{DType, Device, Matrix};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The caller knows the tensor, and adds its name.
pub fn not_finite(place: &str) -> Error {
    error!("a NaN or an infinity appeared in the {place}")
}

/// What a rounding minimizes.
#[derive(Clone, Copy)]
pub enum Objective<'a> {
    /// The squared error, weighted by the columns' imatrix entries if there are any.
    Importance(Option<&'a Matrix>),
    /// The error of the layer's output, by GPTQ's error feedback.
    Gptq(&'a Factor),
}

/// How hard rounding looks for good scales and codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Search {
    /// Some 4% more error than `Normal` in half the time: for comparing tensors and types.
    Quick,
    #[default]
    Normal,
    /// Several times the work of `Normal`, for up to 3% less error.
    Thorough,
}

/// How a Hessian `H` of few tokens becomes the `Hd` that rounding can trust.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Regularization {
    /// Entries off the diagonal are multiplied by `1 - shrink`.
    pub shrink: f32,
    /// This fraction of the diagonal's mean is added to the diagonal.
    pub damping: f32,
}

impl Default for Regularization {
    fn default() -> Self {
        Self { shrink: 0.25, damping: 0.01 }
    }
}

/// The Cholesky factor of a regularized Hessian `Hd`, with its columns in [`ActOrder`].
pub struct Factor {
    pub columns: usize,
    pub damping: f32,
    pub data: Opaque,
}

impl Factor {
    /// The damping used, which is more than was asked for if the factorization failed with that.
    pub fn damping(&self) -> f32 {
        self.damping
    }
}

/// The heavy steps of quantization.
///
/// Weights have a row per output, inputs a row per token, and a vector is a matrix of one row. A *Hessian* is
/// `XᵀX`, of which only the lower triangle and the diagonal mean anything. No result depends on the number of threads.
/// A large tensor can be passed in slabs of whole [tiles](DType::tile_rows) and gives the same bytes. Shapes that
/// disagree, or a type that does not fit the shape or cannot be made, are a caller's bug and panic.
pub trait Solver: Send + Sync {
    /// A faster twin for gathering statistics, if there is one. Its float products may keep only eleven bits, and
    /// a row's result may depend on how many rows there are.
    fn for_calibration(&self) -> Option<Arc<dyn Device>> {
        None
    }

    /// `None` for a device that uses the host's memory.
    fn resident(&self) -> Option<&dyn ResidentOps> {
        None
    }

    /// Adds each column's sum of squares to the vector `sums`: a tensor's entry in the imatrix.
    fn add_column_squares(&self, sums: &mut Matrix, input: &Matrix);

    /// `hessian += inputᵀ input`. Fastest with some hundreds of rows or more at a time.
    fn add_hessian(&self, hessian: &mut Matrix, input: &Matrix);

    /// `sum += leftᵀ right`, for matrices with the same rows.
    fn add_cross(&self, sum: &mut Matrix, left: &Matrix, right: &Matrix);

    /// `input weightsᵀ`: a linear layer whose weights are a matrix.
    fn product(&self, input: &Matrix, weights: &Matrix) -> Matrix;

    /// `sum += factor * addend`, for matrices of one shape.
    fn add_scaled(&self, sum: &mut Matrix, factor: f32, addend: &Matrix);

    /// Multiplies row `i` by `factors[i]`.
    fn scale_rows(&self, matrix: &mut Matrix, factors: &[f32]);

    /// Multiplies column `j` by `factors[j]`.
    fn scale_columns(&self, matrix: &mut Matrix, factors: &[f32]);

    /// A vector of each row's root mean square.
    fn row_rms(&self, matrix: &Matrix) -> Matrix;

    /// A square matrix's diagonal as a vector. That of a Hessian is the columns' importance.
    fn diagonal(&self, matrix: &Matrix) -> Matrix;

    /// Regularizes a Hessian and takes its Cholesky factor, for rounding to any of `dtypes`: the types of all the
    /// tensors that read this input. Each further block or group length constrains the act-order a little. The
    /// trellis types need a factor of their own.
    ///
    /// A singular matrix is fine, as damping grows tenfold until the factorization succeeds. A matrix of zeros gives
    /// a factor that rounds without feedback and solves to zero.
    fn factorize(&self, hessian: &Matrix, dtypes: &[DType], regularization: Regularization) -> Result<Factor>;

    /// `rows Hd⁻¹`, with the columns in their original order.
    fn solve(&self, rows: &Matrix, factor: &Factor) -> Matrix;

    /// Stores `weights` as `dtype`, seeking the least squared error, weighted by column if there is an `importance`.
    ///
    /// The vector's scale does not matter, and it may hold zeros. Float types are simply converted. Every block is
    /// finite: weights beyond the type's reach are clipped, and those too small for it become zero.
    fn round(&self, weights: &Matrix, dtype: DType, importance: Option<&Matrix>, search: Search) -> Result<Vec<u8>>;

    /// GPTQ: like [`round`](Self::round), but seeks the least `tr(E Hd Eᵀ)`. By error feedback, columns not yet rounded
    /// make up for the error `E` of those before them. `dtype` is a float type or one that the factor was made for.
    fn round_gptq(&self, weights: &Matrix, dtype: DType, factor: &Factor, search: Search) -> Result<Vec<u8>>;

    /// The error `E` of storing `weights` as `bytes`: the decoded values minus `weights`.
    fn rounding_error(&self, weights: &Matrix, dtype: DType, bytes: &[u8]) -> Matrix;

    /// The sum of all squares, each times its column's `importance` if there is one.
    ///
    /// Of `E`, this is what [`round`](Self::round) minimizes; of `product(inputs, E)`, the error of the layer's output.
    fn sum_of_squares(&self, matrix: &Matrix, importance: Option<&Matrix>) -> Result<f64, Error>;

    /// `tr(rows hessian rowsᵀ)`. Of `E`, this is the error of the layer's output on the tokens behind `hessian`.
    fn quadratic_form(&self, rows: &Matrix, hessian: &Matrix) -> Result<f64, Error>;
}
