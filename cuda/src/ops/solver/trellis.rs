//! Rounding to a trellis type. With a factor, blocks go one after another; with only an imatrix, all at once.

use std::ops::Range;

use qconv_kernels::solver::{Objective, Result, TrellisSearch, importance_feedback};
use qconv_kernels::trellis::{BLOCK_LEN, TILE_ROWS};
use qconv_kernels::{Inference, Matrix};

use super::cholesky::Cholesky;
use crate::compile::PANEL_COLUMNS;
use crate::ops::rotation::Lines;
use crate::runtime::{Arguments, Buffer, arguments};
use crate::{Cuda, Program};

const _: () = assert!(BLOCK_LEN == PANEL_COLUMNS);
/// Searches of a block of sixteen rows in one launch. Each is about half a million instructions of a warp.
const MOST_SEARCHES: usize = super::MOST_WORK >> 24;

impl Cuda {
    /// `weights` are in the order of rounding, and are rotated here.
    pub(super) fn round_to_trellis(
        &self,
        weights: &Matrix,
        search: &TrellisSearch,
        objective: Objective,
        bytes: &Buffer,
    ) -> Result<()> {
        let &TrellisSearch { code, branches, overlap, seams } = search;
        let rows = weights.rows();
        let columns = weights.columns();
        self.rotate(weights, Lines::Rows);
        let distances = self.gpu.filled(branches.distances.as_flattened());
        let rests = self.gpu.filled(branches.rests.as_flattened());
        let levels = self.gpu.filled(&code.levels());
        let launch = |feedback: Arguments, blocks: Range<usize>| {
            let at_once = TILE_ROWS * (MOST_SEARCHES / (blocks.len() * seams)).max(1);
            for first in (0..rows).step_by(at_once) {
                let sizes = arguments![first, blocks.start, columns, code.bits, overlap, seams];
                let tables = arguments![distances, rests, levels];
                let arguments =
                    arguments![weights, feedback, tables, bytes, sizes, code.rms, branches.targets_per_level];
                let grid = [at_once.min(rows - first) / TILE_ROWS, blocks.len(), 1];
                self.gpu.launch((Program::Trellis, "round_tiles"), grid, [32, 1, 1], arguments);
            }
        };
        let blocks = 0..columns.div_ceil(BLOCK_LEN);
        match objective {
            Objective::Importance(importance) => {
                let importance = importance.map(|importance| self.download(importance)).transpose()?;
                let shares = self.gpu.filled(&importance_feedback(importance.as_deref(), columns)?);
                launch(arguments![0u64, 0u64, 0u64, shares], blocks);
            }
            Objective::Gptq(factor) => {
                let cholesky: &Cholesky = factor.data.get();
                let carried = self.zeros(rows, columns);
                let errors = self.matrix(rows, BLOCK_LEN);
                for block in blocks {
                    launch(arguments![carried, cholesky.originals, errors, cholesky.feedback], block..block + 1);
                    self.feed_forward(&carried, &errors, cholesky, block * BLOCK_LEN);
                }
            }
        }
        Ok(())
    }
}
