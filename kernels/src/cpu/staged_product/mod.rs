//! Panels of a block type times many rows, which share weights that are unpacked once.

#[cfg(target_arch = "x86_64")]
mod amx;

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Zeroable;

use super::block_product::{DIRECT_ROWS, Operands};
use super::block_unit::{Form, Panel, Staged, accumulate, units_at};
use super::simd::Simd;
use super::tile::{Line, STEP_BYTES};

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

/// Unpacks some blocks of a panel into every so many of the staged units.
type Unpack<S> = fn(S, &[u8], &mut [Staged], usize);
/// Continues the sums of the rows from the given one on.
type Multiply<S> = fn(S, &mut Part, usize, &mut [Line]);

/// The innermost loops for one type.
pub(super) struct Staging<S> {
    unpack: Unpack<S>,
    multiply: Multiply<S>,
    block_bytes: usize,
    block_units: usize,
}

fn unpack<S: Simd, P: Panel>(simd: S, blocks: &[u8], staged: &mut [Staged], step: usize) {
    simd.enter(
        #[inline(always)]
        || {
            let mut decoded = P::Decoded::zeroed();
            for (block, staged) in blocks.chunks_exact(P::BLOCK_BYTES).zip(staged.chunks_mut(P::UNITS * step)) {
                P::decode(simd, block, &mut decoded);
                for (index, staged) in (0..P::UNITS).zip(staged.chunks_mut(step)) {
                    staged[0].fill(simd, const { Form::of::<S>(P::DTYPE) }, &P::unit(simd, block, &decoded, index));
                }
            }
        },
    );
}

/// The weights that are staged next. Tiles fetch them on the way, so that memory works while the processor does.
struct Ahead {
    /// In the first panel.
    bytes: Range<*const u8>,
    panel_bytes: usize,
    /// What is fetched for each row at each unit, so that the first few rows fetch it all.
    row_bytes: usize,
}

impl Ahead {
    /// The cache lines to fetch at each unit of a tile of `rows`.
    #[inline(always)]
    fn lines(&self, rows: usize) -> usize {
        if self.bytes.is_empty() { 0 } else { (self.row_bytes * rows.min(DIRECT_ROWS)).div_ceil(STEP_BYTES) }
    }

    #[inline(always)]
    fn fetch<S: Simd>(&mut self, simd: S, lines: usize, panels: usize) {
        for _ in 0..lines {
            for panel in 0..panels {
                simd.prefetch(self.bytes.start.wrapping_add(panel * self.panel_bytes));
            }
            self.bytes.start = self.bytes.start.wrapping_add(STEP_BYTES);
        }
    }
}

/// Some units of a bundle of panels.
struct Part<'a> {
    operands: &'a Operands<'a>,
    /// By unit and panel.
    staged: &'a [Staged],
    units: Range<usize>,
    ahead: Ahead,
}

impl<S: Simd> Staging<S> {
    /// In a bundle.
    const PANELS: usize = if S::ROOMY { ROOMY_PANELS } else { 1 };

    /// For panels with the layout `P`, and the form of the type `FORM`.
    pub(super) const fn new<P: Panel, const FORM: usize>() -> Self {
        let multiply = if S::ROOMY { multiply_roomy::<S, FORM> } else { multiply::<S, FORM, 1> };
        Self { unpack: unpack::<S, P>, multiply, block_bytes: P::BLOCK_BYTES, block_units: P::UNITS }
    }

    #[inline(always)]
    pub(super) fn run(&self, simd: S, operands: &Operands) {
        let task = operands.output.task;
        let mut sums = SUMS.take();
        let mut staged = STAGED.take();
        staged.resize(STAGED_UNITS * Self::PANELS, Staged::zeroed());
        for first in (0..task.rows.len()).step_by(STAGED_ROWS) {
            let rows = first..task.rows.len().min(first + STAGED_ROWS);
            sums.clear();
            sums.resize(task.panels.len().next_multiple_of(Self::PANELS) * rows.len(), Line::default());
            self.run_rows(simd, operands, rows.clone(), &mut staged, &mut sums);
            for (offset, row) in rows.clone().enumerate() {
                for panel in 0..task.panels.len() {
                    let bundle = panel / Self::PANELS * rows.len() + offset;
                    operands.write(simd, row, panel, &sums[bundle * Self::PANELS + panel % Self::PANELS]);
                }
            }
        }
        SUMS.set(sums);
        STAGED.set(staged);
    }

    fn bytes_before(&self, unit: usize) -> usize {
        unit.div_ceil(self.block_units) * self.block_bytes
    }

    /// Takes the task's panels in bundles. The last is filled up with whatever was staged before.
    fn run_rows(&self, simd: S, operands: &Operands, rows: Range<usize>, staged: &mut [Staged], sums: &mut [Line]) {
        let task = operands.output.task;
        let panels = task.weights.panels(task.expert, task.panels.clone());
        let panel_bytes = task.weights.panel_bytes;
        let bundle_bytes = Self::PANELS * panel_bytes;
        let row_bytes = (self.block_bytes / self.block_units).div_ceil(rows.len().min(DIRECT_ROWS));
        for first in (0..operands.units()).step_by(STAGED_UNITS) {
            let units = first..operands.units().min(first + STAGED_UNITS);
            let staged = &mut staged[..units.len() * Self::PANELS];
            let bytes = self.bytes_before(units.start)..self.bytes_before(units.end);
            let bundles = panels.chunks(bundle_bytes).zip(sums.chunks_exact_mut(rows.len() * Self::PANELS));
            for (index, (bundle, sums)) in bundles.enumerate() {
                for (place, panel) in bundle.chunks_exact(panel_bytes).enumerate() {
                    (self.unpack)(simd, &panel[bytes.clone()], &mut staged[place..], Self::PANELS);
                }
                let next = match ((index + 1) * bundle_bytes < panels.len(), units.end < operands.units()) {
                    (true, _) => (index + 1) * bundle_bytes + bytes.start,
                    (false, true) => bytes.end,
                    (false, false) => panels.len(),
                };
                let next = panels.as_ptr().wrapping_add(next);
                let ahead =
                    Ahead { bytes: next..next.wrapping_add(self.bytes_before(STAGED_UNITS)), panel_bytes, row_bytes };
                (self.multiply)(simd, &mut Part { operands, staged, units: units.clone(), ahead }, rows.start, sums);
            }
        }
    }
}

fn multiply_roomy<S: Simd, const FORM: usize>(simd: S, part: &mut Part, first: usize, sums: &mut [Line]) {
    #[cfg(target_arch = "x86_64")]
    let done = amx::multiply::<FORM>(part, first, sums.as_chunks_mut().0);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    multiply::<S, FORM, ROOMY_PANELS>(simd, part, first + done, &mut sums[done * ROOMY_PANELS..]);
}

fn multiply<S: Simd, const FORM: usize, const PANELS: usize>(
    simd: S,
    part: &mut Part,
    first: usize,
    sums: &mut [Line],
) {
    let sums = sums.as_chunks_mut().0;
    let mut done = 0;
    while done < sums.len() {
        let row = first + done;
        let sums = &mut sums[done..];
        done += match sums.len() {
            4.. if const { S::INTEGER_ROWS > 1 } => tile::<S, FORM, 4, PANELS>(simd, part, row, sums),
            2.. if const { S::INTEGER_ROWS > 1 } => tile::<S, FORM, 2, PANELS>(simd, part, row, sums),
            _ => tile::<S, FORM, 1, PANELS>(simd, part, row, sums),
        };
    }
}

/// Continues the first `ROWS` of `sums`, and gives that count.
fn tile<S: Simd, const FORM: usize, const ROWS: usize, const PANELS: usize>(
    simd: S,
    part: &mut Part,
    row: usize,
    sums: &mut [[Line; PANELS]],
) -> usize {
    let rows = part.operands.inputs::<ROWS>(row, part.units.clone());
    let staged = &part.staged.as_chunks::<PANELS>().0[..part.units.len()];
    let sums = sums.first_chunk_mut().expect("a tile is chosen to fit");
    let ahead = &mut part.ahead;
    let lines = ahead.lines(ROWS);
    simd.enter(
        #[inline(always)]
        move || {
            for (index, units) in staged.iter().enumerate() {
                ahead.fetch(simd, lines, PANELS);
                // SAFETY: each row was cut to as many units as are staged.
                accumulate::<S, FORM, ROWS, PANELS>(simd, units, unsafe { units_at(&rows, index) }, sums);
            }
        },
    );
    ROWS
}
