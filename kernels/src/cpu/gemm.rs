//! General `f32` matrix products, for the solver.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::Cpu;
use super::pool::Disjoint;
use super::simd::{Isa, LANES, Simd, dispatch};
use super::tile::{self, F32, Line, TILE_ROWS, Tiled};
use crate::Matrix;

/// One task's share of the result, sized for the second-level cache.
const BLOCK_ROWS: usize = 40 * TILE_ROWS;
const BLOCK_COLUMNS: usize = 24 * LANES;
/// Terms summed per pass, so that a tile's panels stay in the first-level cache.
const DEPTH: usize = 128;

/// Part of a row-major matrix, or its transpose.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(super) values: &'a [f32],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
    pub(super) transposed: bool,
}

impl<'a> View<'a> {
    pub(crate) fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        assert_eq!(values.len(), rows * columns);
        Self { values, rows, columns, stride: columns, transposed: false }
    }

    pub(crate) fn t(self) -> Self {
        Self { rows: self.columns, columns: self.rows, transposed: !self.transposed, ..self }
    }

    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let (major, minor) = if self.transposed { (columns.start, rows.start) } else { (rows.start, columns.start) };
        let values = self.values.get(major * self.stride + minor..).unwrap_or_default();
        Self { values, rows: rows.len(), columns: columns.len(), ..self }
    }
}

/// Part of a row-major matrix, to be written.
pub(crate) struct ViewMut<'a> {
    pub(super) values: &'a mut [f32],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
}

impl<'a> ViewMut<'a> {
    pub(crate) fn new(values: &'a mut [f32], rows: usize, columns: usize) -> Self {
        assert_eq!(values.len(), rows * columns);
        Self { values, rows, columns, stride: columns }
    }

    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let values = self.values.get_mut(rows.start * self.stride + columns.start..).unwrap_or_default();
        Self { values, rows: rows.len(), columns: columns.len(), stride: self.stride }
    }
}

pub(super) fn view(matrix: &Matrix) -> View<'_> {
    View::new(matrix.host(), matrix.rows(), matrix.columns())
}

pub(super) fn view_mut(matrix: &mut Matrix) -> ViewMut<'_> {
    ViewMut { rows: matrix.rows(), columns: matrix.columns(), stride: matrix.columns(), values: matrix.host_mut() }
}

/// What a product does to the matrix that receives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Update {
    Set,
    Add,
    Subtract,
}

impl Cpu {
    /// Updates `c` with `a * b`. Each entry's terms are summed in order, so threads do not change the result.
    pub(crate) fn gemm(&self, c: ViewMut, a: View, b: View, update: Update) {
        self.gemm_part(c, a, b, update, false);
    }

    /// With `lower`, only the entries on and below the diagonal of `c` change.
    pub(crate) fn gemm_part(&self, c: ViewMut, a: View, b: View, update: Update, lower: bool) {
        assert_eq!((c.rows, c.columns, a.columns), (a.rows, b.columns, b.rows), "shapes of a product");
        let across = c.columns.div_ceil(BLOCK_COLUMNS);
        let output = Disjoint::new(c.values);
        self.pool.run(c.rows.div_ceil(BLOCK_ROWS) * across, |task| {
            let top = task / across * BLOCK_ROWS;
            let left = task % across * BLOCK_COLUMNS;
            let rows = (if lower { top.max(left) } else { top })..c.rows.min(top + BLOCK_ROWS);
            let columns = left..c.columns.min(left + BLOCK_COLUMNS).min(if lower { rows.end } else { usize::MAX });
            if rows.is_empty() || columns.is_empty() {
                return;
            }
            SCRATCH.with_borrow_mut(|scratch| {
                scratch.multiply(self.isa, a.block(rows.clone(), 0..a.columns), b.block(0..b.rows, columns.clone()));
                let sums: &[f32] = bytemuck::cast_slice(&scratch.sums);
                for (row, sums) in rows.zip(sums.chunks_exact(columns.len().next_multiple_of(LANES))) {
                    let end = if lower { columns.end.min(row + 1) } else { columns.end };
                    // SAFETY: blocks do not overlap, and each belongs to one task.
                    let entries = unsafe { output.slice(row * c.stride + left, end - left) }.iter_mut().zip(sums);
                    match update {
                        Update::Set => entries.for_each(|(entry, sum)| *entry = *sum),
                        Update::Add => entries.for_each(|(entry, sum)| *entry += sum),
                        Update::Subtract => entries.for_each(|(entry, sum)| *entry -= sum),
                    }
                }
            });
        });
    }
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Values that `left` holds per term: a tile's rows, and two more so that they copy as one vector.
const LEFT_WIDTH: usize = 8;
/// Distance between rows copied from an untransposed left factor; the excess spreads them over the cache's sets.
const LEFT_STRIDE: usize = DEPTH + LANES;

#[derive(Default)]
struct Scratch {
    /// Row by row, or for a transposed factor by tile, term and row.
    left: Vec<f32>,
    left_transposed: bool,
    /// By panel and term.
    right: Vec<Line>,
    /// By row and panel.
    sums: Vec<Line>,
    panels: usize,
    depth: usize,
}

impl Scratch {
    fn multiply(&mut self, isa: Isa, a: View, b: View) {
        self.panels = b.columns.div_ceil(LANES);
        self.left_transposed = a.transposed;
        self.left.resize(BLOCK_ROWS / TILE_ROWS * DEPTH * LEFT_WIDTH + LEFT_WIDTH, 0.0);
        self.right.resize(BLOCK_COLUMNS / LANES * DEPTH, Line::default());
        self.sums.clear();
        self.sums.resize(a.rows * self.panels, Line::default());
        for start in (0..a.columns).step_by(DEPTH) {
            let terms = start..a.columns.min(start + DEPTH);
            self.depth = terms.len();
            dispatch!(isa, |simd| {
                self.pack_left(a.block(0..a.rows, terms.clone()));
                self.pack_right(simd, b.block(terms, 0..b.columns));
                tile::cover(simd, a.rows, self.panels, self);
            });
        }
    }

    #[inline(always)]
    fn pack_left(&mut self, a: View) {
        if !a.transposed {
            for row in 0..a.rows {
                self.left[row * LEFT_STRIDE..][..a.columns].copy_from_slice(&a.values[row * a.stride..][..a.columns]);
            }
            return;
        }
        for term in 0..a.columns {
            let values = &a.values[term * a.stride..][..a.rows];
            for tile in 0..a.rows.div_ceil(TILE_ROWS) {
                let from = &values[tile * TILE_ROWS..];
                let to = &mut self.left[(tile * DEPTH + term) * LEFT_WIDTH..];
                match from.first_chunk::<LEFT_WIDTH>() {
                    Some(from) => to[..LEFT_WIDTH].copy_from_slice(from),
                    None => to[..from.len()].copy_from_slice(from),
                }
            }
        }
    }

    #[inline(always)]
    fn pack_right<S: Simd>(&mut self, simd: S, b: View) {
        if b.transposed {
            for (panel, lines) in self.right.chunks_exact_mut(DEPTH).take(self.panels).enumerate() {
                // Lanes past the last column repeat it; their sums are never read.
                let columns: [&[f32]; LANES] =
                    from_fn(|lane| &b.values[(panel * LANES + lane).min(b.columns - 1) * b.stride..][..b.rows]);
                for (term, line) in lines[..b.rows].iter_mut().enumerate() {
                    for (value, column) in line.0.iter_mut().zip(columns) {
                        *value = column[term];
                    }
                }
            }
            return;
        }
        for term in 0..b.rows {
            for (panel, values) in b.values[term * b.stride..][..b.columns].chunks(LANES).enumerate() {
                self.right[panel * DEPTH + term].0 = simd.unload(simd.load_some(values));
            }
        }
    }
}

impl Tiled for Scratch {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(&mut self, simd: S, row: usize, panel: usize) {
        let panels = from_fn(|index| bytemuck::cast_slice(&self.right[(panel + index) * DEPTH..][..self.depth]));
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        for (index, sums) in sums.iter_mut().enumerate() {
            for (sum, line) in sums.iter_mut().zip(&self.sums[(row + index) * self.panels + panel..][..PANELS]) {
                *sum = simd.load(&line.0);
            }
        }
        if self.left_transposed {
            let left = &self.left[row / TILE_ROWS * DEPTH * LEFT_WIDTH + row % TILE_ROWS..];
            let rows = from_fn(|row| &left[row..]);
            tile::accumulate::<S, F32, ROWS, PANELS>(simd, rows, LEFT_WIDTH, panels, &[], &mut sums);
        } else {
            let rows = from_fn(|index| &self.left[(row + index) * LEFT_STRIDE..]);
            tile::accumulate::<S, F32, ROWS, PANELS>(simd, rows, 1, panels, &[], &mut sums);
        }
        tile::store(simd, sums, &mut self.sums[row * self.panels + panel..], self.panels);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_match_the_definition_in_every_orientation() {
        let mut random = fastrand::Rng::with_seed(1);
        for (case, cpu) in Cpu::every_variant(2).iter().flat_map(|cpu| (0..8).map(move |case| (case, cpu))) {
            let rows = random.usize(1..500);
            let columns = random.usize(1..500);
            let depth = random.usize(0..150);
            let a_turned = case & 1 > 0;
            let b_turned = case & 2 > 0;
            let lower = case & 4 > 0;
            let values: Vec<f32> = (0..510 * 510).map(|_| random.i32(-9..9) as f32).collect();
            let view = |turned| if turned { View::new(&values, 510, 510).t() } else { View::new(&values, 510, 510) };
            let at = |turned, row: usize, column: usize| {
                values[if turned { column * 510 + row } else { row * 510 + column }]
            };
            let a = view(a_turned).block(1..1 + rows, 2..2 + depth);
            let b = view(b_turned).block(3..3 + depth, 0..columns);
            let mut c = vec![1.0; rows * columns];
            cpu.gemm_part(ViewMut::new(&mut c, rows, columns), a, b, Update::Subtract, lower);
            for (index, &entry) in c.iter().enumerate() {
                let (row, column) = (index / columns, index % columns);
                let sum: f32 =
                    (0..depth).map(|term| at(a_turned, row + 1, term + 2) * at(b_turned, term + 3, column)).sum();
                assert_eq!(entry, if lower && column > row { 1.0 } else { 1.0 - sum }, "case {case}");
            }
        }
    }
}
