//! Panels of a block type times rounded inputs. A few rows are multiplied straight from the panel, here, and more by
//! [`staged_product`](super::staged_product). Both add unit by unit, and so give the same bits.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::Zeroable;

use super::block_unit::{Form, Panel, Rounded, UNIT, accumulate, units_at};
use super::codebook_panel::CodebookPanel;
use super::grid_panel::GridPanel;
use super::simd::{Isa, Simd, dispatch_dots};
use super::staged_product::Staging;
use super::task::Output;
use super::tile::{Line, STEP_BYTES};
use super::trellis_panel::TrellisPanel;
use crate::DType;
use crate::dtype::with_block_type;

/// The most rows that are multiplied straight from the panel, and the most of them that go at once.
pub(super) const DIRECT_ROWS: usize = 8;
const TILE_ROWS: usize = 4;
/// The most panels that are read side by side.
const STREAMS: usize = 4;
/// How far ahead panels are prefetched, over all streams. They are contiguous, so this runs on into the next.
const PREFETCH_BYTES: usize = 4096;

pub(super) fn run(isa: Isa, rounded: &[Rounded], output: &Output) {
    let operands = Operands { isa, rounded, output };
    dispatch_dots!(isa, |simd| Kernels::of(output.task.weights.dtype).run(simd, &operands));
}

/// What one task reads and writes.
pub(super) struct Operands<'a> {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AMX is chosen by it"))]
    pub(super) isa: Isa,
    rounded: &'a [Rounded],
    pub(super) output: &'a Output<'a>,
}

impl<'a> Operands<'a> {
    pub(super) fn units(&self) -> usize {
        self.output.task.weights.shape.columns / UNIT
    }

    /// Some units of the task's rows from `first` on.
    #[inline(always)]
    pub(super) fn inputs<const ROWS: usize>(&self, first: usize, units: Range<usize>) -> [&'a [Rounded]; ROWS] {
        let rows = &self.output.task.rows[first..][..ROWS];
        from_fn(|row| &self.rounded[rows[row].0 * self.units() + units.start..][..units.len()])
    }

    #[inline(always)]
    pub(super) fn write<S: Simd>(&self, simd: S, row: usize, panel: usize, sum: &Line) {
        self.output.with(
            row,
            panel,
            #[inline(always)]
            |values| simd.store_some(simd.load(&sum.0), values),
        );
    }
}

/// Multiplies one tile of rows by some panels, which are given from their starts on, into `sums[panel][row]`.
type Direct<S> = fn(S, &[&[Rounded]], &[&[u8]], &mut [[Line; TILE_ROWS]]);

/// The innermost loops for one type. They are all that is compiled for each type and instruction set.
struct Kernels<S: Simd> {
    /// For one row, two and so on: the panels that it reads side by side, and the kernel.
    direct: &'static [(usize, Direct<S>)],
    staging: Staging<S>,
}

impl<S: Simd> Kernels<S> {
    fn of(dtype: DType) -> Self {
        with_block_type!(dtype, TYPE,
            Grid => const { Self::new::<GridPanel<TYPE>, { Form::first_like(TYPE) }>() },
            Codebook => const { Self::new::<CodebookPanel<TYPE>, { Form::first_like(TYPE) }>() },
            Trellis => const { Self::new::<TrellisPanel<TYPE>, { Form::first_like(TYPE) }>() }
        )
    }

    /// For panels with the layout `P`, and the form of the type `FORM`. Only the kernels that it gives are compiled.
    const fn new<P: Panel, const FORM: usize>() -> Self {
        let direct: &[(usize, Direct<S>)] = const {
            match (S::INTEGER_ROWS, P::DECODES_SLOWLY, S::SEVERAL_STREAMS) {
                _ if !S::VECTORIZED => &[],
                // Beside slow decoding, staging costs next to nothing.
                (1, true, _) => &[],
                (_, true, _) | (1, _, false) => &[(1, direct::<S, P, FORM, 1, 1>)],
                (1, _, true) => &[(STREAMS, direct::<S, P, FORM, 1, STREAMS>)],
                (_, _, true) => &[
                    (STREAMS, direct::<S, P, FORM, 1, STREAMS>),
                    (STREAMS, direct::<S, P, FORM, 2, STREAMS>),
                    (1, direct::<S, P, FORM, 3, 1>),
                    (1, direct::<S, P, FORM, 4, 1>),
                ],
                (_, _, false) => &[
                    (1, direct::<S, P, FORM, 1, 1>),
                    (1, direct::<S, P, FORM, 2, 1>),
                    (1, direct::<S, P, FORM, 3, 1>),
                    (1, direct::<S, P, FORM, 4, 1>),
                ],
            }
        };
        Self { direct, staging: Staging::new::<P, FORM>() }
    }

    #[inline(always)]
    fn run(&self, simd: S, operands: &Operands) {
        let task = operands.output.task;
        let rows = task.rows.len();
        let panels = task.panels.len();
        if rows > if self.direct.len() == TILE_ROWS { DIRECT_ROWS } else { self.direct.len() } {
            return self.staging.run(simd, operands);
        }
        // A second tile of rows finds a single panel still in the cache.
        let together = if rows > TILE_ROWS { 1 } else { panels };
        for first in (0..panels).step_by(together) {
            for row in (0..rows).step_by(TILE_ROWS) {
                self.run_tile(simd, operands, row..rows.min(row + TILE_ROWS), first..first + together);
            }
        }
    }

    /// `rows` and `panels` are counted from the task's first.
    #[inline(always)]
    fn run_tile(&self, simd: S, operands: &Operands, rows: Range<usize>, panels: Range<usize>) {
        let task = operands.output.task;
        let (streams, multiply) = self.direct[rows.len() - 1];
        let mut inputs = [&[][..]; TILE_ROWS];
        for (input, row) in inputs.iter_mut().zip(rows.clone()) {
            [*input] = operands.inputs(row, 0..operands.units());
        }
        let all = task.weights.panels(task.expert, task.panels.clone());
        let run = panels.len().div_ceil(streams);
        for first in panels.start..panels.start + run {
            let side_by_side = (first..panels.end).step_by(run);
            let count = side_by_side.len();
            let mut weights = [&[][..]; STREAMS];
            for (weights, panel) in weights.iter_mut().zip(side_by_side.clone()) {
                *weights = &all[panel * task.weights.panel_bytes..];
            }
            let mut sums = [[Line::default(); TILE_ROWS]; STREAMS];
            multiply(simd, &inputs[..rows.len()], &weights[..count], &mut sums[..count]);
            for (panel, sums) in side_by_side.zip(&sums) {
                for (row, sum) in rows.clone().zip(sums) {
                    operands.write(simd, row, panel, sum);
                }
            }
        }
    }
}

/// A [`Direct`] kernel for up to `PANELS` panels.
fn direct<S: Simd, P: Panel, const FORM: usize, const ROWS: usize, const PANELS: usize>(
    simd: S,
    inputs: &[&[Rounded]],
    panels: &[&[u8]],
    sums: &mut [[Line; TILE_ROWS]],
) {
    simd.enter(
        #[inline(always)]
        move || {
            let rows: [_; ROWS] = *inputs.first_chunk().expect("a kernel is chosen by its rows");
            let units = rows[0].len();
            let blocks = units.div_ceil(P::UNITS);
            let panels = &panels[..if PANELS == 1 { 1 } else { panels.len().min(PANELS) }];
            assert!(
                rows.iter().all(|row| row.len() == units)
                    && (const { P::DTYPE.is_trellis() } || units.is_multiple_of(P::UNITS))
            );
            assert!(panels.iter().all(|panel| panel.len() >= blocks * P::BLOCK_BYTES));
            let unit_bytes = P::BLOCK_BYTES / P::UNITS;
            let mut decoded: [P::Decoded; PANELS] = from_fn(|_| Zeroable::zeroed());
            let mut running = [[[Line::default()]; ROWS]; PANELS];
            for block in 0..blocks {
                let start = block * P::BLOCK_BYTES;
                // SAFETY: every panel has this block, as asserted.
                let block_of = |panel: usize| unsafe { panels[panel].get_unchecked(start..start + P::BLOCK_BYTES) };
                // A block of one unit is decoded where it is used, so that its scales stay in registers.
                if const { P::UNITS > 1 } {
                    for (panel, decoded) in decoded[..panels.len()].iter_mut().enumerate() {
                        P::decode(simd, block_of(panel), decoded);
                    }
                }
                let left = units - block * P::UNITS;
                for index in 0..if const { P::DTYPE.is_trellis() } { left.min(P::UNITS) } else { P::UNITS } {
                    // SAFETY: the rows are equally long, and only a trellis type's last block can be short.
                    let inputs = unsafe { units_at(&rows, block * P::UNITS + index) };
                    for (panel, running) in running[..panels.len()].iter_mut().enumerate() {
                        let bytes = block_of(panel);
                        let decoded = &mut decoded[if P::UNITS > 1 { panel } else { 0 }];
                        if const { P::UNITS == 1 } {
                            P::decode(simd, bytes, decoded);
                        }
                        let ahead = bytes.as_ptr().wrapping_add(PREFETCH_BYTES / PANELS + index * unit_bytes);
                        for offset in (0..unit_bytes).step_by(STEP_BYTES) {
                            simd.prefetch(ahead.wrapping_add(offset));
                        }
                        accumulate::<S, FORM, ROWS, 1>(simd, &[P::unit(simd, bytes, decoded, index)], inputs, running);
                    }
                }
            }
            for (sums, running) in sums.iter_mut().zip(&running) {
                sums[..ROWS].copy_from_slice(running.as_flattened());
            }
        },
    );
}
