//! Operations on rows of activations.

use qconv_kernels::Matrix;

use super::values::{count, floats};
use crate::runtime::arguments;
use crate::{Cuda, Program};

/// With more rows than this, a block per row already fills the card.
const FEW_ROWS: usize = 16;

impl Cuda {
    pub(super) fn gather_rows(&self, rows: &[(&Matrix, usize)]) -> Matrix {
        let columns = rows[0].0.columns();
        let address = |&(matrix, row): &(&Matrix, usize)| {
            assert!(matrix.columns() == columns && row < matrix.rows(), "a row to gather");
            floats(matrix).at(4 * row * columns)
        };
        let addresses = self.card.filled(&rows.iter().map(address).collect::<Vec<_>>());
        let (output, count) = (self.matrix(rows.len(), columns), rows.len() * columns);
        self.card.launch_for_each(
            (Program::Rows, "gather"),
            count,
            arguments![addresses, output, count as u64, columns],
        );
        output
    }

    /// Each row followed by `more` columns: those of `right`, or zeros.
    pub(super) fn widen(&self, left: &Matrix, right: Option<&Matrix>, more: usize) -> Matrix {
        let output = self.matrix(left.rows(), left.columns() + more);
        let arguments = arguments![left, right, output, count(&output) as u64, left.columns(), more];
        self.card.launch_for_each((Program::Rows, "join"), count(&output), arguments);
        output
    }

    pub(super) fn add_rows(&self, sum: &Matrix, addend: &Matrix) {
        assert!(sum.columns() == addend.columns() && [1, sum.rows()].contains(&addend.rows()), "shapes of a sum");
        let arguments = arguments![sum, addend, count(sum) as u64, count(addend) as u64];
        self.card.launch_for_each((Program::Rows, "add"), count(sum), arguments);
    }

    pub(super) fn normalize_rows(&self, input: &Matrix, weight: &Matrix, eps: f32) -> Matrix {
        let (rows, columns) = (input.rows(), input.columns());
        assert_eq!(count(weight), columns, "weights of a norm");
        let (output, fields) = self.activations(rows, columns);
        let grid = [rows, if rows <= FEW_ROWS { columns.div_ceil(512) } else { 1 }, 1];
        self.card.launch(
            (Program::Rows, "rms_norm"),
            grid,
            [512, 1, 1],
            arguments![input, weight, fields, columns, eps],
        );
        output
    }

    pub(super) fn gate_rows(&self, gate: &Matrix, up: &Matrix) -> Matrix {
        assert_eq!((gate.rows(), gate.columns()), (up.rows(), up.columns()), "shapes of a gate");
        let (output, fields) = self.activations(up.rows(), up.columns());
        self.card.launch_for_each((Program::Rows, "swiglu"), count(up), arguments![gate, up, fields, count(up) as u64]);
        output
    }
}
