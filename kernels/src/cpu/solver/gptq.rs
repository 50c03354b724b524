//! GPTQ (Frantar et al. 2022, arXiv:2210.17323) in its LDLQ form (Chee et al. 2023, arXiv:2307.13304), which needs no
//! inverse of the Hessian: each column is rounded after the errors of earlier ones are fed back through the Cholesky
//! factor. A slab of rows goes panel by panel. With only an imatrix, the same code runs without the error feedback.

use std::ops::Range;

use super::block::{ColumnPanel, PANEL_COLUMNS, PANEL_STRIDE, Tile};
use super::cholesky::Cholesky;
use super::lanes::Lanes;
use crate::Matrix;
use crate::cpu::simd::{LANES, Simd};
use crate::solver::{FARTHEST, NEGLIGIBLE, Objective, Result, ScaleSearch, costs};

/// `carry(sums, feedback, columns, errors)` sets `sums` to those rows of the feedback triangle times the errors of all
/// earlier columns. Both `sums` and `errors` have a row per column.
pub(super) type Carry<'a> = dyn Fn(&mut [f32], &[f32], Range<usize>, &[f32]) + 'a;

pub(crate) struct GridRounding<'a> {
    scale_search: ScaleSearch,
    weights: &'a Matrix,
    order: Vec<usize>,
    costs: Vec<f32>,
    feedback: Option<&'a [f32]>,
}

impl<'a> GridRounding<'a> {
    pub(super) fn new(weights: &'a Matrix, scale_search: ScaleSearch, objective: Objective<'a>) -> Result<Self> {
        let columns = weights.columns();
        let (order, costs, feedback) = match objective {
            Objective::Importance(importance) => {
                ((0..columns).collect(), costs(importance.map(Matrix::host), columns)?, None)
            }
            Objective::Gptq(factor) => {
                let cholesky: &Cholesky = factor.data.get();
                (cholesky.order.columns.clone(), cholesky.pivots.clone(), Some(&cholesky.feedback[..]))
            }
        };
        Ok(Self { scale_search, weights, order, costs, feedback })
    }

    pub(super) fn round_slab<S: Simd>(&self, simd: S, first_row: usize, bytes: &mut [u8], carry: &Carry) {
        let columns = self.order.len();
        let row_bytes = self.scale_search.dtype.row_bytes(columns);
        let tiles = (bytes.len() / row_bytes).div_ceil(LANES);
        let buffer = |rows| vec![[0.0; LANES]; if self.feedback.is_some() { rows * tiles } else { 0 }];
        let mut errors = buffer(columns);
        let mut carried = buffer(PANEL_COLUMNS);
        let mut tile = Tile::new(simd, &self.scale_search);
        for start in (0..columns).step_by(PANEL_COLUMNS) {
            let span = start..columns.min(start + PANEL_COLUMNS);
            let corner = self.feedback.map(|feedback| {
                let sums = carried[..span.len() * tiles].as_flattened_mut();
                carry(sums, feedback, span.clone(), errors[..start * tiles].as_flattened());
                corner(feedback, columns, span.clone())
            });
            let order = &self.order[span.clone()];
            let panel = ColumnPanel {
                scale_search: &self.scale_search,
                order,
                costs: &self.costs[span],
                feedback: corner.as_deref(),
            };
            for (index, rows) in bytes.chunks_mut(LANES * row_bytes).enumerate() {
                let carried = carried.iter().skip(index).step_by(tiles);
                self.load(simd, &mut tile, first_row + index * LANES, order, carried);
                tile.round(&panel, rows, row_bytes);
                let stored = errors.iter_mut().skip(start * tiles + index).step_by(tiles);
                stored.zip(&tile.errors).for_each(|(stored, error)| *stored = error.unload());
            }
        }
    }

    fn load<'c, S: Simd>(
        &self,
        simd: S,
        tile: &mut Tile<S>,
        first_row: usize,
        order: &[usize],
        mut carried: impl Iterator<Item = &'c [f32; LANES]>,
    ) {
        // Lanes past the last row repeat it, and are never written.
        let rows: [&[f32]; LANES] =
            std::array::from_fn(|lane| self.weights.host_row((first_row + lane).min(self.weights.rows() - 1)));
        simd.enter(
            #[inline(always)]
            || {
                for (index, &column) in order.iter().enumerate() {
                    let weights = Lanes::load(simd, &rows.map(|row| row[column])).clamp(-FARTHEST, FARTHEST);
                    let weights = weights.abs().if_less(weights.all(NEGLIGIBLE), weights.all(0.0), weights);
                    tile.weights[index] = weights;
                    tile.targets[index] = weights + Lanes::load(simd, carried.next().unwrap_or(&[0.0; LANES]));
                }
            },
        );
    }
}

/// A panel's part of the triangle, laid out as [`ColumnPanel::feedback`] wants it.
fn corner(feedback: &[f32], columns: usize, span: Range<usize>) -> Vec<f32> {
    let mut corner = vec![0.0; PANEL_COLUMNS * PANEL_STRIDE];
    for (index, row) in span.clone().enumerate() {
        corner[index * PANEL_STRIDE..][..index].copy_from_slice(&feedback[row * columns + span.start..][..index]);
    }
    corner
}
