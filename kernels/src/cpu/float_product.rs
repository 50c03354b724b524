//! Panels of a float type times `f32` inputs. Both ways through sum column by column, and so give the same bits.

use std::array::from_fn;
use std::cell::RefCell;

use super::simd::{LANES, Simd};
use super::task::Output;
use super::tile::{self, F32, Line, STEP_BYTES, TILE_ROWS, Tiled};

/// From this many rows on, it pays to stage the weights as `f32` once instead of widening them for every tile.
pub(super) const MANY_ROWS: usize = 32;
/// What is staged at a time stays in the second-level cache.
pub(super) const STAGED_PANELS: usize = 8;
const STAGED_COLUMNS: usize = 512;
/// Few rows walk a panel this many steps at a time, for the same reason.
const STREAMED_STEPS: usize = 1024;
const PREFETCH_BYTES: usize = 1024;

thread_local! {
    static STAGED: RefCell<Vec<Line>> = RefCell::default();
}

#[inline(always)]
pub(super) fn run<S: Simd, const TYPE: usize>(simd: S, input: &[f32], output: &Output) {
    let task = output.task;
    let per_step = tile::per_step(TYPE);
    let rows = task.rows.len();
    let panels = task.panels.len();
    let panel_bytes = task.weights.panel_bytes;
    let weights = task.weights.panels(task.expert, task.panels.clone());
    let steps = panel_bytes / STEP_BYTES;
    if rows < MANY_ROWS {
        for first in (0..steps).step_by(STREAMED_STEPS) {
            let weights = &weights[first * STEP_BYTES..];
            let length = STREAMED_STEPS.min(steps - first) * STEP_BYTES;
            let origin = Origin { row: 0, panel: 0, column: first * per_step };
            let mut product = Product::<TYPE> { input, output, origin, weights, stride: panel_bytes, length };
            tile::cover(simd, rows, panels, &mut product);
        }
        return;
    }
    let mut staged = STAGED.take();
    staged.resize(STAGED_PANELS * STAGED_COLUMNS, Line::default());
    for panel in (0..panels).step_by(STAGED_PANELS) {
        let count = STAGED_PANELS.min(panels - panel);
        for column in (0..steps * per_step).step_by(STAGED_COLUMNS) {
            let columns = STAGED_COLUMNS.min(steps * per_step - column);
            for (index, lines) in staged.chunks_exact_mut(STAGED_COLUMNS).take(count).enumerate() {
                let start = (panel + index) * panel_bytes + column / per_step * STEP_BYTES;
                tile::widen::<S, TYPE>(simd, &weights[start..], &mut lines[..columns]);
            }
            let weights = bytemuck::cast_slice(&staged);
            let stride = STAGED_COLUMNS * STEP_BYTES;
            let length = columns * STEP_BYTES;
            for row in (0..rows).step_by(TILE_ROWS) {
                let mut product =
                    Product::<F32> { input, output, origin: Origin { row, panel, column }, weights, stride, length };
                tile::cover(simd, TILE_ROWS.min(rows - row), count, &mut product);
            }
        }
    }
    STAGED.set(staged);
}

/// Where in a task a product starts.
#[derive(Clone, Copy)]
struct Origin {
    row: usize,
    panel: usize,
    column: usize,
}

/// Continues the sums in the output over some of the columns.
struct Product<'a, const TYPE: usize> {
    input: &'a [f32],
    output: &'a Output<'a>,
    origin: Origin,
    /// Runs of `length` bytes, `stride` apart, one for each panel.
    weights: &'a [u8],
    stride: usize,
    length: usize,
}

impl<const TYPE: usize> Tiled for Product<'_, TYPE> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(&mut self, simd: S, row: usize, panel: usize) {
        let panels = from_fn(|index| &self.weights[(panel + index) * self.stride..][..self.length]);
        let task = self.output.task;
        let row = self.origin.row + row;
        let panel = self.origin.panel + panel;
        let rows =
            from_fn(|index| &self.input[task.rows[row + index].0 * task.weights.shape.columns + self.origin.column..]);
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        if self.origin.column > 0 {
            let mut earlier = [[[0.0; LANES]; PANELS]; ROWS];
            for (index, earlier) in earlier.as_flattened_mut().iter_mut().enumerate() {
                *earlier = self.output.with(
                    row + index / PANELS,
                    panel + index % PANELS,
                    #[inline(always)]
                    |values| simd.unload(simd.load_some(values)),
                );
            }
            for (sum, earlier) in sums.as_flattened_mut().iter_mut().zip(earlier.as_flattened()) {
                *sum = simd.load(earlier);
            }
        }
        // Staged weights are in the cache already, and full tiles are slow enough for the processor's own prefetching.
        let ahead = panels.map(|panel: &[u8]| panel.as_ptr().wrapping_add(PREFETCH_BYTES));
        let ahead = if ROWS < TILE_ROWS { &ahead[..] } else { &[] };
        tile::accumulate::<S, TYPE, ROWS, PANELS>(simd, rows, 1, panels, ahead, &mut sums);
        // A copy, so that indexing it does not force the running sums out of registers.
        let finished = sums;
        for (index, &sum) in finished.as_flattened().iter().enumerate() {
            self.output.with(
                row + index / PANELS,
                panel + index % PANELS,
                #[inline(always)]
                |values| simd.store_some(sum, values),
            );
        }
    }
}
