//! The Hessian's Cholesky factor on the host, and triangular solves with it. Both are halved recursively, so that
//! nearly all the work is matrix products.

use std::ops::Range;

use crate::cpu::gemm::{Update, View, ViewMut};
use crate::handles::Opaque;
use crate::solver::{ActOrder, Result, all_finite, least_damping, not_finite};
use crate::trellis::rotate_lower_triangle;
use crate::{Cpu, DType, Factor, Matrix, Regularization};

/// What a [`Factor`] holds on the host.
///
/// `Hd = scale * Fᵀ diag(pivots) F`, with the columns in the order of rounding and `F` unit lower triangular.
///
/// So a row of errors `e` costs `Σ pivots[j] * (e[j] + Σ F[j][k] * e[k])²` over `k < j`, and column `j` is best
/// rounded after adding that inner sum to it. Nothing needs inverting. Elsewhere in the solver, `F` is called the
/// feedback, an entry of it a share, and a pivot a column's cost.
pub(crate) struct Cholesky {
    pub(crate) order: ActOrder,
    /// `F` below the diagonal, as a square, row by row.
    pub(crate) feedback: Vec<f32>,
    pub(crate) pivots: Vec<f32>,
}

impl Cholesky {
    /// `eliminate` turns the lower triangle of a square `A` of the given size into `G` with `A = GᵀG`, or says that
    /// it met a pivot below the given floor.
    pub(crate) fn factorize(
        hessian: &Matrix,
        dtypes: &[DType],
        regularization: Regularization,
        eliminate: impl Fn(&mut [f32], usize, f32) -> bool,
    ) -> Result<Factor> {
        let size = hessian.columns();
        assert_eq!(hessian.rows(), size, "a Hessian is square");
        if !(0..size).all(|row| all_finite(&hessian.host_row(row)[..=row])) {
            return Err(not_finite("input statistics"));
        }
        let diagonal: Vec<f32> = (0..size).map(|row| hessian.host_row(row)[row]).collect();
        let mut cholesky =
            Self { order: ActOrder::new(&diagonal, dtypes), feedback: vec![0.0; size * size], pivots: Vec::new() };
        let damping = least_damping(regularization, |damping, floor| {
            cholesky.fill(hessian, regularization.shrink, damping);
            if cholesky.order.is_rotated {
                rotate_lower_triangle(&mut cholesky.feedback, size);
            }
            Ok(eliminate(&mut cholesky.feedback, size, floor))
        })?;
        cholesky.extract_pivots();
        Ok(Factor { columns: size, damping, data: Opaque::new(cholesky) })
    }

    /// Sets the lower triangle to `Hd / scale`, reordered.
    fn fill(&mut self, hessian: &Matrix, shrink: f32, damping: f32) {
        let size = self.order.columns.len();
        let inverse = self.order.inverse_scale();
        let hessian = hessian.host();
        let shrunk = inverse * f64::from(1.0 - shrink);
        // Tile by tile, because half of the entries are read down a column.
        const TILE: usize = 32;
        for first in (0..size).step_by(TILE) {
            for start in (0..=first).step_by(TILE) {
                for row in first..size.min(first + TILE) {
                    for column in start..row.min(start + TILE) {
                        let a = self.order.columns[row];
                        let b = self.order.columns[column];
                        let entry = f64::from(hessian[a.max(b) * size + a.min(b)]);
                        self.feedback[row * size + column] = (entry * shrunk) as f32;
                    }
                }
            }
        }
        for (row, &original) in self.order.columns.iter().enumerate() {
            let entry = f64::from(hessian[original * (size + 1)].max(0.0));
            self.feedback[row * (size + 1)] = (entry * inverse) as f32 + damping;
        }
    }

    fn extract_pivots(&mut self) {
        let size = self.order.columns.len();
        for row in 0..size {
            let root = self.feedback[row * (size + 1)];
            self.feedback[row * size..][..row].iter_mut().for_each(|value| *value /= root);
            self.pivots.push(root * root);
        }
    }
}

/// Up to this many rows are eliminated one by one.
const LEAF: usize = 8;

fn middle(rows: &Range<usize>) -> usize {
    rows.start + (rows.len() / 2).next_multiple_of(LEAF)
}

fn subtract_multiple(values: &mut [f32], factor: f32, other: &[f32]) {
    values.iter_mut().zip(other).for_each(|(value, other)| *value -= factor * other);
}

impl Cpu {
    /// Turns `rows` of a lower triangle `A` into those of `G` with `A = GᵀG`, last row first. The rows after them must
    /// have been subtracted already. False if a pivot is below `floor`.
    pub(super) fn eliminate(&self, square: &mut [f32], size: usize, rows: Range<usize>, floor: f32) -> bool {
        if rows.len() <= LEAF {
            return eliminate_leaf(square, size, rows, floor);
        }
        let start = rows.start;
        let middle = middle(&rows);
        if !self.eliminate(square, size, middle..rows.end, floor) {
            return false;
        }
        let (pending, done) = square[start * size..rows.end * size].split_at_mut((middle - start) * size);
        let height = middle - start;
        let depth = rows.end - middle;
        let done = |columns| View::new(done, depth, size).block(0..depth, columns);
        let left = ViewMut::new(pending, height, size).block(0..height, 0..start);
        self.gemm(left, done(start..middle).t(), done(0..start), Update::Subtract);
        let corner = ViewMut::new(pending, height, size).block(0..height, start..middle);
        self.gemm_part(corner, done(start..middle).t(), done(start..middle), Update::Subtract, true);
        self.eliminate(square, size, start..middle, floor)
    }

    /// Replaces each row of `rows` by itself times `Hd⁻¹`.
    pub(super) fn solve_slab(&self, cholesky: &Cholesky, rows: &mut [f32]) {
        let size = cholesky.order.columns.len();
        let width = rows.len() / size;
        rows.chunks_exact_mut(size).for_each(|row| cholesky.order.rotate(row));
        let mut turned = Vec::with_capacity(rows.len());
        for &column in &cholesky.order.columns {
            turned.extend(rows[column..].iter().step_by(size));
        }
        self.substitute(cholesky, &mut turned, 0..size, true);
        for (values, &pivot) in turned.chunks_exact_mut(width).zip(&cholesky.pivots) {
            let factor = cholesky.order.inverse_scale() / f64::from(pivot);
            values.iter_mut().for_each(|value| *value = (f64::from(*value) * factor) as f32);
        }
        self.substitute(cholesky, &mut turned, 0..size, false);
        for (values, &column) in turned.chunks_exact(width).zip(&cholesky.order.columns) {
            rows[column..].iter_mut().step_by(size).zip(values).for_each(|(stored, value)| *stored = *value);
        }
        rows.chunks_exact_mut(size).for_each(|row| cholesky.order.unrotate(row));
    }

    /// Multiplies `values`, which has a row for each of `rows`, by the inverse of that corner of `F`, or of `Fᵀ`.
    fn substitute(&self, cholesky: &Cholesky, values: &mut [f32], rows: Range<usize>, transposed: bool) {
        if rows.len() == 1 {
            return;
        }
        let size = cholesky.order.columns.len();
        let width = values.len() / rows.len();
        let middle = if rows.len() <= LEAF { rows.start + rows.len() / 2 } else { middle(&rows) };
        let (upper, lower) = values.split_at_mut((middle - rows.start) * width);
        let upper = (upper, rows.start..middle);
        let lower = (lower, middle..rows.end);
        let link = View::new(&cholesky.feedback, size, size).block(lower.1.clone(), upper.1.clone());
        let (first, second, link) = if transposed { (lower, upper, link.t()) } else { (upper, lower, link) };
        self.substitute(cholesky, first.0, first.1.clone(), transposed);
        let solved = View::new(first.0, first.1.len(), width);
        self.gemm(ViewMut::new(second.0, second.1.len(), width), link, solved, Update::Subtract);
        self.substitute(cholesky, second.0, second.1, transposed);
    }
}

fn eliminate_leaf(square: &mut [f32], size: usize, rows: Range<usize>, floor: f32) -> bool {
    for row in rows.clone().rev() {
        let (pending, current) = square.split_at_mut(row * size);
        if !(floor..f32::INFINITY).contains(&current[row]) {
            return false;
        }
        let factor = current[row].sqrt().recip();
        current[..=row].iter_mut().for_each(|value| *value *= factor);
        for earlier in rows.start..row {
            subtract_multiple(&mut pending[earlier * size..][..=earlier], current[earlier], current);
        }
    }
    true
}
