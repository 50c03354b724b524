//! [`ResidentOps`] on a GPU.

use std::ops::Range;

use qconv_kernels::solver::{LogitSums, Objective, ResidentOps, Result};
use qconv_kernels::{DType, Inference, Matrix, Opaque, Precision, ROW_GROUP, Search, WeightShape, Weights};

use crate::ops::values::{changed, floats, matrix_of};
use crate::ops::weights::Panels;
use crate::runtime::arguments;
use crate::{Cuda, Program};

/// Weights that are in `f32` at once while they are rounded.
const SLAB_VALUES: usize = 1 << 23;

impl ResidentOps for Cuda {
    fn spare_rows(&self, rows: usize, columns: usize) -> Option<Matrix> {
        let buffer = self.gpu.allocate_spare(rows, 4 * columns)?;
        Some(matrix_of(buffer.bytes / (4 * columns), columns, buffer))
    }

    fn copy_rows(&self, to: &mut Matrix, first: usize, from: &Matrix, rows: Range<usize>) {
        let is_within = rows.end <= from.rows() && first + rows.len() <= to.rows();
        assert!(is_within && to.columns() == from.columns(), "rows to copy");
        let row_bytes = 4 * from.columns();
        let source = floats(from).at(rows.start * row_bytes);
        self.gpu.copy(floats(changed(to)).at(first * row_bytes), source, rows.len() * row_bytes);
    }

    fn weight_rows(&self, weights: &Weights, expert: usize, rows: Range<usize>) -> Matrix {
        let shape = weights.shape();
        assert!(expert < shape.experts && rows.end <= shape.rows, "rows of weights");
        let panels: &Panels = weights.data.get();
        let expert_bytes = WeightShape { experts: 1, ..shape }.padded_bytes(panels.dtype);
        let indices = self.upload(rows.len(), 1, rows.map(|row| row as f32).collect());
        self.unpack_rows(panels.buffer.at(expert * expert_bytes), panels.dtype, shape, &indices)
    }

    fn round_weights(&self, weights: &Weights, dtype: DType, importance: &[Option<Vec<f32>>]) -> Result<Weights> {
        let shape = weights.shape();
        assert!(shape.takes(dtype) && importance.len() == shape.experts, "{dtype} and the importance of {shape:?}");
        let panels = self.room_for_panels(shape, dtype, Precision::Reduced);
        let padded_rows = shape.rows.next_multiple_of(ROW_GROUP);
        let slab_rows = SLAB_VALUES.div_ceil(shape.columns).next_multiple_of(ROW_GROUP);
        for (expert, importance) in importance.iter().enumerate() {
            let importance = importance.clone().map(|columns| self.upload(1, shape.columns, columns));
            let objective = Objective::Importance(importance.as_ref());
            for first in (0..shape.rows).step_by(slab_rows) {
                let slab = self.weight_rows(weights, expert, first..shape.rows.min(first + slab_rows));
                let (blocks, _) = self.round_to_blocks(&slab, dtype, objective, Search::Quick)?;
                let start = expert * padded_rows;
                self.pack_slab(&panels, shape, &blocks, start + first..start + padded_rows.min(first + slab_rows));
            }
        }
        self.unless_failed(Weights { shape, dtype, data: Opaque::new(panels) })
    }

    fn logit_sums(&self, logits: &Matrix, others: &Matrix, labels: &[u32]) -> Result<Vec<LogitSums>> {
        let rows = labels.len();
        assert_eq!(
            [logits.rows(), others.rows(), others.columns()],
            [rows, rows, logits.columns()],
            "shapes of logits"
        );
        let mut sums = vec![LogitSums::default(); rows];
        let found = self.gpu.allocate(size_of_val(&sums[..]), "sums");
        let labels = self.gpu.filled(labels);
        let arguments = arguments![logits, others, labels, found, logits.columns()];
        self.launch_per_row((Program::Statistics, "logit_sums"), rows, arguments);
        self.read(&mut [(found.address(), bytemuck::cast_slice_mut(&mut sums))])?;
        Ok(sums)
    }
}
