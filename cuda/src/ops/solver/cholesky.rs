//! The Hessian's Cholesky factor and triangular solves, halved recursively so that most of the work is matrix products.

use std::ops::Range;

use qconv_kernels::solver::{ActOrder, Result, least_damping, not_finite};
use qconv_kernels::{DType, Factor, Inference, Matrix, Opaque, Regularization, Solver};

use super::gemm::Operand::{AlongRows, DownColumns};
use super::gemm::{Gemm, Update, View};
use crate::compile::{LEAF, PANEL_COLUMNS};
use crate::ops::rotation::Lines;
use crate::ops::values::floats;
use crate::runtime::{Buffer, arguments};
use crate::{Cuda, Program};

/// What a [`Factor`] holds on a GPU: `Hd = scale * Fᵀ diag(pivots) F`, in the order of rounding.
pub(super) struct Cholesky {
    pub order: ActOrder,
    /// The order's columns.
    pub originals: Buffer,
    /// `F`, which is unit lower triangular. What is above the diagonal means nothing.
    pub feedback: Matrix,
    /// The transpose of each panel's own part of `F`, without the diagonal.
    pub corners: Matrix,
    /// The same for each run of 32 columns, not transposed.
    pub shares: Matrix,
    pub pivots: Matrix,
    inverse_pivots: Matrix,
}

fn halves(rows: Range<usize>) -> (Range<usize>, Range<usize>) {
    let middle = rows.start + (rows.len() / 2).next_multiple_of(LEAF);
    (rows.start..middle, middle..rows.end)
}

impl Cuda {
    pub(super) fn cholesky(
        &self,
        hessian: &Matrix,
        dtypes: &[DType],
        regularization: Regularization,
    ) -> Result<Factor> {
        let size = hessian.rows();
        let diagonal = self.diagonal(hessian);
        let is_not_finite = self.zeros(1, 1);
        self.launch_per_row((Program::Factor, "check_triangle"), size, arguments![hessian, is_not_finite, size]);
        let found = self.download_all(&[&diagonal, &is_not_finite])?;
        if found[1] != [0.0] {
            return Err(not_finite("input statistics"));
        }
        let order = ActOrder::new(&found[0], dtypes);
        let originals = self.gpu.filled(&order.columns.iter().map(|&column| column as u32).collect::<Vec<_>>());
        let feedback = self.matrix(size, size);
        let scale = order.inverse_scale().to_bits();
        let damping = least_damping(regularization, |damping, floor| {
            let has_failed = self.zeros(1, 1);
            let trust = 1.0 - regularization.shrink;
            let arguments = arguments![hessian, originals, feedback, scale, size, trust, damping];
            self.launch_per_row((Program::Factor, "regularize"), size, arguments);
            if order.is_rotated {
                self.rotate_lower_triangle(&feedback);
            }
            self.eliminate(&feedback, 0..size, floor, &has_failed);
            Ok(self.download(&has_failed)? == [0.0])
        })?;

        let corners = self.zeros(size, PANEL_COLUMNS);
        let shares = self.zeros(size, 32);
        let pivots = self.matrix(1, size);
        let inverse_pivots = self.matrix(1, size);
        let arguments = arguments![feedback, pivots, inverse_pivots, corners, shares, size];
        self.launch_per_row((Program::Factor, "extract_pivots"), size, arguments);
        let cholesky = Cholesky { order, originals, feedback, corners, shares, pivots, inverse_pivots };
        self.unless_failed(Factor { columns: size, damping, data: Opaque::new(cholesky) })
    }

    /// Turns `rows` of a lower triangle `A` into those of `G` with `A = GᵀG`. The rows after them must have been
    /// subtracted already.
    fn eliminate(&self, square: &Matrix, rows: Range<usize>, floor: f32, has_failed: &Matrix) {
        let at = |row, column| View::at(square, row, column);
        if rows.len() <= LEAF {
            let corner = at(rows.start, rows.start);
            let arguments = arguments![corner.address, has_failed, corner.stride, rows.len(), floor];
            self.gpu.launch((Program::Factor, "eliminate_corner"), [1; 3], [LEAF, 1, 1], arguments);
            return self.substitute_leaf(corner, at(rows.start, 0), [rows.len(), rows.start], true);
        }
        let (pending, done) = halves(rows);
        self.eliminate(square, done.clone(), floor, has_failed);
        let [left, right] = [pending.start, 0].map(|column| DownColumns(at(done.start, column)));
        let product = Gemm::new(at(pending.start, 0), left, right, [pending.len(), pending.end, done.len()]);
        self.gemm(Gemm { diagonal: Some(pending.start), update: Update::Subtract, ..product });
        self.eliminate(square, pending, floor, has_failed);
    }

    pub(super) fn solve_rows(&self, input: &Matrix, cholesky: &Cholesky) -> Matrix {
        let rows = input.rows();
        let size = input.columns();
        let turned = self.matrix(size, rows);
        let output = self.matrix(rows, size);
        let turn = |plain: &Matrix, is_back: bool| {
            let scale = cholesky.order.inverse_scale().to_bits();
            let arguments = arguments![plain, turned, cholesky.originals, scale, rows, size, is_back];
            self.launch_per_row((Program::Factor, "turn"), size, arguments);
        };
        if cholesky.order.is_rotated {
            self.gpu.copy(floats(&output).address(), floats(input).address(), floats(input).bytes);
            self.rotate(&output, Lines::Rows);
        }
        turn(if cholesky.order.is_rotated { &output } else { input }, false);
        self.substitute(&cholesky.feedback, &turned, 0..size, true);
        self.scale(&turned, &cholesky.inverse_pivots, true);
        self.substitute(&cholesky.feedback, &turned, 0..size, false);
        turn(&output, true);
        if cholesky.order.is_rotated {
            self.rotate(&output, Lines::RowsBack);
        }
        output
    }

    /// Multiplies some `rows` of `values` by the inverse of that corner of the triangle, or of its transpose.
    fn substitute(&self, cholesky: &Matrix, values: &Matrix, rows: Range<usize>, is_transposed: bool) {
        let from = |rows: &Range<usize>| View::at(values, rows.start, 0);
        if rows.len() <= LEAF {
            let corner = View::at(cholesky, rows.start, rows.start);
            return self.substitute_leaf(corner, from(&rows), [rows.len(), values.columns()], is_transposed);
        }
        let (upper, lower) = halves(rows);
        let link = View::at(cholesky, lower.start, upper.start);
        let (first, second, link) =
            if is_transposed { (lower, upper, DownColumns(link)) } else { (upper, lower, AlongRows(link)) };
        self.substitute(cholesky, values, first.clone(), is_transposed);
        let sizes = [second.len(), values.columns(), first.len()];
        let product = Gemm::new(from(&second), link, DownColumns(from(&first)), sizes);
        self.gemm(Gemm { update: Update::Subtract, ..product });
        self.substitute(cholesky, values, second, is_transposed);
    }

    fn substitute_leaf(&self, corner: View, values: View, [rows, columns]: [usize; 2], is_transposed: bool) {
        let arguments =
            arguments![corner.address, values.address, corner.stride, rows, values.stride, columns, is_transposed];
        self.gpu.launch((Program::Factor, "substitute"), [columns.div_ceil(128), 1, 1], [128, 1, 1], arguments);
    }
}
