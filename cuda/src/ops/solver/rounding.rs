//! What rounding to any block type begins and ends with, and the feedback from one panel to the later ones.

use qconv_kernels::blocks::encode;
use qconv_kernels::solver::{
    FARTHEST, NEGLIGIBLE, Objective, Result, ScaleSearch, TrellisSearch, all_finite, not_finite,
};
use qconv_kernels::{DType, Inference, Matrix, Search, WeightShape};

use super::cholesky::Cholesky;
use super::gemm::Operand::AlongRows;
use super::gemm::{Accuracy, Gemm, Update, View};
use crate::compile::PANEL_COLUMNS;
use crate::ops::values::floats;
use crate::runtime::{Buffer, arguments};
use crate::{Cuda, Program};

impl Cuda {
    pub(super) fn round_to(
        &self,
        weights: &Matrix,
        dtype: DType,
        objective: Objective,
        search: Search,
    ) -> Result<Vec<u8>> {
        let rows = weights.rows();
        let columns = weights.columns();
        assert!(WeightShape::dense(rows, columns).takes(dtype), "{dtype} does not fit {rows} x {columns} weights");
        if !dtype.is_quantized() {
            let values = self.download(weights)?;
            return all_finite(&values).then(|| encode(dtype, &values)).ok_or_else(|| not_finite("weights"));
        }
        let (blocks, is_not_finite) = self.round_to_blocks(weights, dtype, objective, search)?;
        let mut bytes = vec![0; blocks.bytes];
        let mut flag = [0; 4];
        self.read(&mut [(blocks.address(), &mut bytes), (floats(&is_not_finite).address(), &mut flag)])?;
        if flag == [0; 4] { Ok(bytes) } else { Err(not_finite("weights")) }
    }

    /// The blocks as they are stored, and a value that stays zero if all weights are finite.
    pub(super) fn round_to_blocks(
        &self,
        weights: &Matrix,
        dtype: DType,
        objective: Objective,
        search: Search,
    ) -> Result<(Buffer, Matrix)> {
        let rows = weights.rows();
        let columns = weights.columns();
        let mut originals = None;
        if let Objective::Gptq(factor) = objective {
            let cholesky: &Cholesky = factor.data.get();
            cholesky.order.assert_suits(weights, dtype);
            originals = Some(&cholesky.originals);
        }
        let prepared = self.matrix(rows, columns);
        let is_not_finite = self.zeros(1, 1);
        let arguments = arguments![weights, originals, prepared, is_not_finite, columns, NEGLIGIBLE, FARTHEST];
        self.launch_per_row((Program::Statistics, "prepare_weights"), rows, arguments);

        let blocks = self.gpu.allocate(rows * dtype.row_bytes(columns), "rounded weights");
        match (ScaleSearch::new(dtype, search), TrellisSearch::new(dtype, search)) {
            (Some(search), _) => self.round_to_grid(prepared, search, objective, &blocks)?,
            (_, Some(search)) => self.round_to_trellis(&prepared, &search, objective, &blocks)?,
            _ => unreachable!("a block type that can be made has a search"),
        }
        Ok((blocks, is_not_finite))
    }

    /// Adds to all later columns of `targets` their shares of the `errors` of the panel at `start`.
    pub(super) fn feed_forward(&self, targets: &Matrix, errors: &Matrix, cholesky: &Cholesky, start: usize) {
        let end = targets.columns().min(start + PANEL_COLUMNS);
        let [left, right] = [View::of(errors), View::at(&cholesky.feedback, end, start)].map(AlongRows);
        let sizes = [targets.rows(), targets.columns() - end, PANEL_COLUMNS];
        let product = Gemm::new(View::at(targets, 0, end), left, right, sizes);
        self.gemm(Gemm { update: Update::Add, accuracy: Accuracy::Tf32, ..product });
    }
}
