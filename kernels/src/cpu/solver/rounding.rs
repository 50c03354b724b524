//! Which rounding a type takes.

use super::cholesky::Cholesky;
use super::gptq::{Carry, GridRounding};
use super::trellis::TrellisRounding;
use crate::blocks::encode;
use crate::cpu::simd::Simd;
use crate::solver::{Objective, Result, ScaleSearch, TrellisSearch, all_finite, not_finite};
use crate::{DType, Matrix, Search, WeightShape};

/// A tensor to round, and all that its slabs share.
pub(crate) enum Rounding<'a> {
    Grid(GridRounding<'a>),
    Trellis(TrellisRounding<'a>),
}

impl<'a> Rounding<'a> {
    /// Checks the inputs and converts float types. For a block type, `round_slabs` has to fill the bytes.
    pub(crate) fn run(
        weights: &'a Matrix,
        dtype: DType,
        objective: Objective<'a>,
        search: Search,
        round_slabs: impl FnOnce(&Self, &mut [u8]),
    ) -> Result<Vec<u8>> {
        let shape = WeightShape::dense(weights.rows(), weights.columns());
        assert!(shape.takes(dtype), "{dtype} does not fit {shape:?}");
        if !all_finite(weights.host()) {
            return Err(not_finite("weights"));
        }
        let rounding = match (ScaleSearch::new(dtype, search), TrellisSearch::new(dtype, search)) {
            (Some(search), _) => Self::Grid(GridRounding::new(weights, search, objective)?),
            (_, Some(search)) => Self::Trellis(TrellisRounding::new(weights, search, objective)?),
            _ => return Ok(encode(dtype, weights.host())),
        };
        if let Objective::Gptq(factor) = objective {
            factor.data.get::<Cholesky>().order.assert_suits(weights, dtype);
        }
        let mut bytes = vec![0; shape.rows * dtype.row_bytes(shape.columns)];
        if !bytes.is_empty() {
            round_slabs(&rounding, &mut bytes);
        }
        Ok(bytes)
    }

    /// Rounds the rows from `first_row` on that fill `bytes`.
    pub(crate) fn round_slab<S: Simd>(&self, simd: S, first_row: usize, bytes: &mut [u8], carry: &Carry) {
        match self {
            Self::Grid(rounding) => rounding.round_slab(simd, first_row, bytes, carry),
            Self::Trellis(rounding) => rounding.round_slab(simd, first_row, bytes, carry),
        }
    }
}
