//! Weights regrouped at load into panels of sixteen rows, one row per vector lane.
//!
//! A lane sums its own row from left to right, so no kernel adds across lanes and a result cannot depend on how many
//! tokens are multiplied at once.
//!
//! A float panel is a run of steps, as `tile.rs` describes. [`GridPanel`], [`CodebookPanel`] and
//! [`TrellisPanel`] lay out the block types.

use std::ops::Range;

use qconv_error::Error;

use super::block_unit::Panel;
use super::codebook_panel::CodebookPanel;
use super::grid_panel::GridPanel;
use super::memory::{Buffer, HUGE_PAGE};
use super::pool::Pool;
use super::simd::LANES;
use super::trellis_panel::TrellisPanel;
use crate::dtype::with_block_type;
use crate::{DType, Encoding, InputTransform, Precision, WeightShape, blocks};

pub(super) struct Panels {
    /// The type of the panels, which is `f32` where the stored type had to be expanded.
    pub(super) dtype: DType,
    pub(super) input: InputTransform,
    pub(super) shape: WeightShape,
    pub(super) panel_bytes: usize,
    memory: Buffer,
}

impl Panels {
    pub(super) fn pack(
        pool: &Pool,
        shape: WeightShape,
        stored: DType,
        precision: Precision,
        bytes: &[u8],
    ) -> Result<Self, Error> {
        let row_bytes = stored.row_bytes(shape.columns);
        shape.assert_holds(stored, bytes);
        // A step of a 16-bit type is two columns.
        let (dtype, input) = if shape.columns % 2 == 1 { DType::F32 } else { stored }.loaded(precision);
        let block_bytes = match dtype.encoding() {
            Encoding::F32 | Encoding::Bf16 | Encoding::F16 => LANES * dtype.block_bytes(),
            Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => with_block_type!(dtype, TYPE,
                Grid => GridPanel::<TYPE>::BLOCK_BYTES,
                Codebook => CodebookPanel::<TYPE>::BLOCK_BYTES,
                Trellis => TrellisPanel::<TYPE>::BLOCK_BYTES
            ),
        };
        let panel_bytes = shape.columns.div_ceil(dtype.block_len()) * block_bytes;
        let per_expert = shape.rows.div_ceil(LANES);
        let mut memory = Buffer::new(shape.experts * per_expert * panel_bytes, "weights")?;
        // Tasks of a huge page each keep two threads from faulting on the same one.
        let per_task = HUGE_PAGE.min(memory.len().div_ceil(pool.threads())).div_ceil(panel_bytes);
        pool.chunks_mut(&mut memory, per_task * panel_bytes, |task, panels| {
            for (index, panel) in (task * per_task..).zip(panels.chunks_exact_mut(panel_bytes)) {
                let expert = index / per_expert;
                let first = index % per_expert * LANES;
                let rows =
                    &bytes[(expert * shape.rows + first) * row_bytes..][..LANES.min(shape.rows - first) * row_bytes];
                match dtype.encoding() {
                    Encoding::F32 if dtype != stored => {
                        let values = blocks::decode_matrix(stored, shape.columns, rows);
                        interleave::<4>(&blocks::encode_f32(&values), 4 * shape.columns, panel)
                    }
                    Encoding::F32 | Encoding::Bf16 => interleave::<4>(rows, row_bytes, panel),
                    Encoding::F16 => interleave::<2>(rows, row_bytes, panel),
                    Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => with_block_type!(dtype, TYPE,
                        Grid => GridPanel::<TYPE>::pack(rows, row_bytes, panel),
                        Codebook => CodebookPanel::<TYPE>::pack(rows, row_bytes, panel),
                        Trellis => TrellisPanel::<TYPE>::pack(rows, row_bytes, panel)
                    ),
                }
            }
        });
        Ok(Self { dtype, input, shape, panel_bytes, memory })
    }

    /// Panels per expert.
    pub(super) fn count(&self) -> usize {
        self.shape.rows.div_ceil(LANES)
    }

    #[inline(always)]
    pub(super) fn panels(&self, expert: usize, range: Range<usize>) -> &[u8] {
        &self.memory[(expert * self.count() + range.start) * self.panel_bytes..][..range.len() * self.panel_bytes]
    }

    /// Decodes one row of a dense matrix, so that a tied embedding needs no second copy.
    pub(super) fn read_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.shape.rows, "row {row} of {}", self.shape.rows);
        let panel = self.panels(0, row / LANES..row / LANES + 1);
        let lane = row % LANES;
        let mut read_floats = |word: usize| {
            let bytes: Vec<u8> = panel.chunks_exact(word).skip(lane).step_by(LANES).flatten().copied().collect();
            blocks::decode_into(self.dtype, &bytes, values);
        };
        match self.dtype.encoding() {
            Encoding::F32 | Encoding::Bf16 => read_floats(4),
            Encoding::F16 => read_floats(2),
            Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => with_block_type!(self.dtype, TYPE,
                Grid => GridPanel::<TYPE>::read_row(panel, lane, values),
                Codebook => CodebookPanel::<TYPE>::read_row(panel, lane, values),
                Trellis => TrellisPanel::<TYPE>::read_row(panel, lane, values)
            ),
        }
    }
}

/// Gives each lane `WORD` bytes of its row in turn.
fn interleave<const WORD: usize>(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    // A piece of the panel at a time, so that it stays in the first-level cache.
    const STEPS: usize = 128;
    for (piece, steps) in panel.as_chunks_mut::<WORD>().0.as_chunks_mut::<LANES>().0.chunks_mut(STEPS).enumerate() {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
            for (step, word) in steps.iter_mut().zip(&row.as_chunks().0[piece * STEPS..]) {
                step[lane % LANES] = *word;
            }
        }
    }
}
