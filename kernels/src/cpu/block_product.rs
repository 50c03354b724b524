//! Panels of a block type times rounded inputs. Both ways through add unit by unit, and so give the same bits.

use std::array::from_fn;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;

use super::block_unit::{Form, Panel, Rounded, Staged, UNIT, accumulate};
use super::codebook_panel::CodebookPanel;
use super::grid_panel::GridPanel;
use super::simd::Simd;
use super::task::Output;
use super::tile::{Line, STEP_BYTES};
use super::trellis_panel::TrellisPanel;
use crate::DType;
use crate::dtype::with_block_type;

/// Up to this many rows are multiplied straight from the panel. More share weights that are unpacked once.
pub(super) const DIRECT_ROWS: usize = 8;
/// How far ahead panels are prefetched, over all streams. They are contiguous, so this runs on into the next.
const PREFETCH_BYTES: usize = 4096;

/// The units staged at a time stay in the first-level cache. The rows that pass over them, and the sums of those rows
/// for a task's panels, stay in the second.
const STAGED_UNITS: usize = 16;
const STAGED_ROWS: usize = 128;
pub(super) const STAGED_PANELS: usize = 8;
/// Where registers allow, a tile takes this many panels, because loading the inputs is slower than multiplying by them.
const ROOMY_PANELS: usize = 2;

thread_local! {
    static SUMS: RefCell<Vec<Line>> = RefCell::default();
    static STAGED: RefCell<Vec<Staged>> = RefCell::default();
}

#[inline(always)]
pub(super) fn run<S: Simd>(simd: S, rounded: &[Rounded], output: &Output) {
    with_block_type!(output.task.weights.dtype, TYPE,
        Grid => Product { simd, rounded, output, layout: PhantomData::<GridPanel<TYPE>> }.run(),
        Codebook => Product { simd, rounded, output, layout: PhantomData::<CodebookPanel<TYPE>> }.run(),
        Trellis => Product { simd, rounded, output, layout: PhantomData::<TrellisPanel<TYPE>> }.run()
    );
}

struct Product<'a, S, P> {
    simd: S,
    rounded: &'a [Rounded],
    output: &'a Output<'a>,
    layout: PhantomData<P>,
}

impl<S: Simd, P: Panel> Product<'_, S, P> {
    const FORM: Form = Form::of::<S>(P::DTYPE);
    const BLOCK_BYTES: usize = P::BLOCK_BYTES;
    const IN_BLOCK: usize = P::UNITS;
    const UNIT_BYTES: usize = Self::BLOCK_BYTES / Self::IN_BLOCK;
    /// A second tile of rows would decode the weights again.
    const MOST_DIRECT_ROWS: usize = if P::DECODES_SLOWLY { 4 } else { DIRECT_ROWS };
    const SEVERAL_STREAMS: bool = S::SEVERAL_STREAMS && !P::DECODES_SLOWLY;

    /// Each choice by a constant is an `if const`, as then the other branch is never compiled.
    fn run(&self) {
        let rows = self.output.task.rows.len();
        if const { S::VECTORIZED } && rows <= Self::MOST_DIRECT_ROWS {
            return self.run_directly(rows);
        }
        for rows in (0..rows).step_by(STAGED_ROWS).map(|first| first..rows.min(first + STAGED_ROWS)) {
            if const { S::ROOMY } { self.staged::<ROOMY_PANELS>(rows) } else { self.staged::<1>(rows) }
        }
    }

    fn run_directly(&self, rows: usize) {
        let panels = self.output.task.panels.len();
        // A second tile of rows finds a single panel still in the cache.
        let together = if rows > 4 { 1 } else { panels };
        for panels in (0..panels).step_by(together).map(|first| first..first + together) {
            for row in (0..rows).step_by(4) {
                match rows - row {
                    1 => self.streamed::<1>(row, panels.clone()),
                    2 => self.streamed::<2>(row, panels.clone()),
                    3 => self.direct::<3, 1>(row, panels.clone()),
                    _ => self.direct::<4, 1>(row, panels.clone()),
                }
            }
        }
    }

    fn streamed<const ROWS: usize>(&self, row: usize, panels: Range<usize>) {
        if const { Self::SEVERAL_STREAMS } {
            self.direct::<ROWS, 4>(row, panels)
        } else {
            self.direct::<ROWS, 1>(row, panels)
        }
    }

    fn units(&self) -> usize {
        self.output.task.weights.shape.columns / UNIT
    }

    /// Some units of the task's rows from `first` on.
    #[inline(always)]
    fn inputs<const ROWS: usize>(&self, first: usize, units: Range<usize>) -> [&[Rounded]; ROWS] {
        let rows = &self.output.task.rows[first..][..ROWS];
        from_fn(|row| &self.rounded[rows[row].0 * self.units() + units.start..][..units.len()])
    }

    #[inline(always)]
    fn write(&self, row: usize, panel: usize, sum: &Line) {
        self.output.with(
            row,
            panel,
            #[inline(always)]
            |values| self.simd.store_some(self.simd.load(&sum.0), values),
        );
    }

    /// Reads `STREAMS` panels side by side. `row` and `panels` are counted from the task's first.
    fn direct<const ROWS: usize, const STREAMS: usize>(&self, row: usize, panels: Range<usize>) {
        let simd = self.simd;
        let task = self.output.task;
        let rows = self.inputs::<ROWS>(row, 0..self.units());
        let all = task.weights.panels(task.expert, task.panels.clone());
        let panel_bytes = task.weights.panel_bytes;
        let run = panels.len().div_ceil(STREAMS);
        let units = rows[0].len();
        simd.enter(
            #[inline(always)]
            || {
                let mut decoded = P::Decoded::zeroed();
                for first in panels.start..panels.start + run {
                    let mut sums = [[[Line::default()]; ROWS]; STREAMS];
                    let sums = &mut sums[..if STREAMS == 1 { 1 } else { (panels.end - first).div_ceil(run) }];
                    for block in 0..units.div_ceil(Self::IN_BLOCK) {
                        // Such a type has a single stream.
                        if P::DECODES_SLOWLY {
                            P::decode(
                                simd,
                                &all[first * panel_bytes + block * Self::BLOCK_BYTES..][..Self::BLOCK_BYTES],
                                &mut decoded,
                            );
                        }
                        let left = units - block * Self::IN_BLOCK;
                        for index in
                            0..if const { P::DTYPE.is_trellis() } { left.min(Self::IN_BLOCK) } else { Self::IN_BLOCK }
                        {
                            // SAFETY: the rows are equally long, and only a trellis type's last block can be short.
                            let inputs = unsafe { units_at(&rows, block * Self::IN_BLOCK + index) };
                            for (stream, sums) in sums.iter_mut().enumerate() {
                                let start = (first + stream * run) * panel_bytes + block * Self::BLOCK_BYTES;
                                let block = &all[start..][..Self::BLOCK_BYTES];
                                let ahead =
                                    block.as_ptr().wrapping_add(PREFETCH_BYTES / STREAMS + index * Self::UNIT_BYTES);
                                for offset in (0..Self::UNIT_BYTES).step_by(STEP_BYTES) {
                                    simd.prefetch(ahead.wrapping_add(offset));
                                }
                                accumulate(simd, Self::FORM, &[P::unit(simd, block, &decoded, index)], inputs, sums);
                            }
                        }
                    }
                    for (stream, sums) in sums.iter().enumerate() {
                        for (row, [sum]) in (row..).zip(sums) {
                            self.write(row, first + stream * run, sum);
                        }
                    }
                }
            },
        );
    }

    /// Takes the task's panels in bundles of `PANELS`. The last is filled up with whatever was staged before.
    fn staged<const PANELS: usize>(&self, rows: Range<usize>) {
        let task = self.output.task;
        let mut all_sums = SUMS.take();
        let mut all_staged = STAGED.take();
        all_sums.clear();
        all_sums.resize(task.panels.len().next_multiple_of(PANELS) * rows.len(), Line::default());
        all_staged.resize(STAGED_UNITS * PANELS, Staged::zeroed());
        let sums = all_sums.as_chunks_mut::<PANELS>().0;
        let staged = all_staged.as_chunks_mut::<PANELS>().0;
        let panels = task.weights.panels(task.expert, task.panels.clone());
        let panel_bytes = task.weights.panel_bytes;
        let bytes_before = |unit: usize| unit.div_ceil(Self::IN_BLOCK) * Self::BLOCK_BYTES;
        for first in (0..self.units()).step_by(STAGED_UNITS) {
            let units = first..self.units().min(first + STAGED_UNITS);
            let staged = &mut staged[..units.len()];
            let bytes = bytes_before(units.start)..bytes_before(units.end);
            for (index, (bundle, sums)) in
                panels.chunks(PANELS * panel_bytes).zip(sums.chunks_exact_mut(rows.len())).enumerate()
            {
                for (place, panel) in bundle.chunks_exact(panel_bytes).enumerate() {
                    self.stage(&panel[bytes.clone()], staged, place);
                }
                let next = match ((index + 1) * PANELS < task.panels.len(), units.end < self.units()) {
                    (true, _) => (index + 1) * PANELS * panel_bytes + bytes.start,
                    (false, true) => bytes.end,
                    (false, false) => panels.len(),
                };
                let next = panels.as_ptr().wrapping_add(next);
                let ahead = &mut (next..next.wrapping_add(bytes_before(STAGED_UNITS)));
                let mut done = 0;
                while done < rows.len() {
                    let row = rows.start + done;
                    let sums = &mut sums[done..];
                    done += match sums.len() {
                        4.. if const { S::VECTORIZED } => self.tile::<4, PANELS>(staged, row, first, sums, ahead),
                        2.. if const { S::VECTORIZED } => self.tile::<2, PANELS>(staged, row, first, sums, ahead),
                        _ => self.tile::<1, PANELS>(staged, row, first, sums, ahead),
                    };
                }
            }
        }
        self.simd.enter(
            #[inline(always)]
            || {
                for (offset, row) in rows.clone().enumerate() {
                    for panel in 0..task.panels.len() {
                        self.write(row, panel, &sums[panel / PANELS * rows.len() + offset][panel % PANELS]);
                    }
                }
            },
        );
        SUMS.set(all_sums);
        STAGED.set(all_staged);
    }

    /// Unpacks some blocks of the panel that has this `place` in its bundle.
    fn stage<const PANELS: usize>(&self, blocks: &[u8], staged: &mut [[Staged; PANELS]], place: usize) {
        self.simd.enter(
            #[inline(always)]
            || {
                let mut decoded = P::Decoded::zeroed();
                for (block, staged) in blocks.chunks_exact(Self::BLOCK_BYTES).zip(staged.chunks_mut(Self::IN_BLOCK)) {
                    P::decode(self.simd, block, &mut decoded);
                    for (index, staged) in staged.iter_mut().enumerate() {
                        staged[place].fill(self.simd, Self::FORM, &P::unit(self.simd, block, &decoded, index));
                    }
                }
            },
        );
    }

    /// What a tile prefetches at each unit, so that the fewest rows that are staged fetch it all.
    const fn lines_ahead(rows: usize) -> usize {
        (Self::UNIT_BYTES * rows).div_ceil(DIRECT_ROWS * STEP_BYTES)
    }

    /// Continues the first `ROWS` of `sums` over the staged units, the first of which is `first`.
    ///
    /// On the way it fetches some of the weights `ahead`, so that memory works while the processor does.
    fn tile<const ROWS: usize, const PANELS: usize>(
        &self,
        staged: &[[Staged; PANELS]],
        row: usize,
        first: usize,
        sums: &mut [[Line; PANELS]],
        ahead: &mut Range<*const u8>,
    ) -> usize {
        let simd = self.simd;
        let rows = self.inputs::<ROWS>(row, first..first + staged.len());
        let sums = sums.first_chunk_mut().expect("a tile is chosen to fit");
        let next = ahead.start;
        let fetching = !ahead.is_empty();
        let panel_bytes = self.output.task.weights.panel_bytes;
        ahead.start = next.wrapping_add(Self::lines_ahead(ROWS) * staged.len() * STEP_BYTES);
        simd.enter(
            #[inline(always)]
            move || {
                let lines = const { Self::lines_ahead(ROWS) };
                for (index, units) in staged.iter().enumerate() {
                    for line in 0..if fetching { lines } else { 0 } {
                        for panel in 0..PANELS {
                            simd.prefetch(next.wrapping_add(panel * panel_bytes + (index * lines + line) * STEP_BYTES));
                        }
                    }
                    // SAFETY: each row was cut to as many units as are staged.
                    accumulate(simd, Self::FORM, units, unsafe { units_at(&rows, index) }, sums);
                }
            },
        );
        ROWS
    }
}

/// # Safety
/// Every row reaches `index`.
#[inline(always)]
unsafe fn units_at<'a, const ROWS: usize>(rows: &[&'a [Rounded]; ROWS], index: usize) -> [&'a Rounded; ROWS] {
    // SAFETY: the caller's promise.
    from_fn(|row| unsafe { rows[row].get_unchecked(index) })
}
