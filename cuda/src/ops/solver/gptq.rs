//! GPTQ (Frantar et al. 2022, arXiv:2210.17323), as on the CPU: panels are rounded one after another, and a product
//! with the Cholesky factor feeds each one's errors to the rest. With only an imatrix, all panels are rounded at once.

use std::ops::Range;

use qconv_kernels::solver::{Objective, Result, ScaleSearch, costs};
use qconv_kernels::{Inference, Matrix};

use super::MOST_WORK;
use super::cholesky::Cholesky;
use crate::compile::{MOST_CANDIDATES, PANEL_COLUMNS};
use crate::ops::values::floats;
use crate::runtime::{Arguments, Buffer, arguments};
use crate::{Cuda, Program};

/// As in `rounding.cu`.
const WARPS: usize = 4;
/// Instructions for each weight: to try one candidate, and for the rest of a trial.
const CANDIDATE_WORK: usize = 16;
const TRIAL_WORK: usize = 2048;

struct Rounding<'a> {
    cuda: &'a Cuda,
    scale_search: ScaleSearch,
    /// The search's steps, shifts and super-scales.
    table: Buffer,
    /// In the order of rounding.
    weights: Matrix,
    blocks: &'a Buffer,
}

impl Cuda {
    /// `weights` are in the order of rounding.
    pub(super) fn round_to_grid(
        &self,
        weights: Matrix,
        scale_search: ScaleSearch,
        objective: Objective,
        blocks: &Buffer,
    ) -> Result<()> {
        let table = self.gpu.filled(&[&scale_search.steps, &scale_search.shifts, scale_search.super_scales].concat());
        let rounding = Rounding { cuda: self, scale_search, table, weights, blocks };
        match objective {
            Objective::Importance(importance) => rounding.by_importance(importance)?,
            Objective::Gptq(factor) => rounding.with_feedback(factor.data.get()),
        }
        Ok(())
    }
}

impl Rounding<'_> {
    fn by_importance(&self, importance: Option<&Matrix>) -> Result<()> {
        let cuda = self.cuda;
        let columns = self.weights.columns();
        let importance = importance.map(|importance| cuda.download(importance)).transpose()?;
        let costs = cuda.upload(1, columns, costs(importance.as_deref(), columns)?);
        self.launch(&self.weights, &costs, arguments![0u64, 0u64, 0u64, 0u64], 0..columns.div_ceil(PANEL_COLUMNS));
        Ok(())
    }

    /// A panel's errors go to all later columns at once, which keeps the GPU busy however few rows there are.
    fn with_feedback(&self, cholesky: &Cholesky) {
        let cuda = self.cuda;
        let rows = self.weights.rows();
        let columns = self.weights.columns();
        let targets = cuda.matrix(rows, columns);
        let errors = cuda.matrix(rows, PANEL_COLUMNS);
        cuda.gpu.copy(floats(&targets).address(), floats(&self.weights).address(), floats(&targets).bytes);
        let feedback = arguments![cholesky.originals, cholesky.corners, cholesky.shares, errors];
        for (panel, start) in (0..columns).step_by(PANEL_COLUMNS).enumerate() {
            self.launch(&targets, &cholesky.pivots, feedback, panel..panel + 1);
            cuda.feed_forward(&targets, &errors, cholesky, start);
        }
    }

    fn launch(&self, targets: &Matrix, costs: &Matrix, feedback: Arguments, panels: Range<usize>) {
        let ScaleSearch { dtype, grid, steps, step_stride, shifts, finalists, super_scales, .. } = &self.scale_search;
        let candidates = 1 + steps.len() * if grid.has_mins() { shifts.len() } else { 2 };
        assert!(candidates <= MOST_CANDIDATES && *finalists <= 32, "the scale_search for {dtype} fits a warp");
        let scale_search =
            arguments![self.table, steps.len(), shifts.len(), super_scales.len(), finalists, step_stride];
        let row_work = panels.len() * PANEL_COLUMNS * super_scales.len() * (candidates * CANDIDATE_WORK + TRIAL_WORK);
        let rows = self.weights.rows();
        let at_once = (MOST_WORK / row_work.max(1)).max(1);
        for first in (0..rows).step_by(at_once) {
            let count = at_once.min(rows - first);
            let sizes = arguments![first, count, self.weights.columns(), panels.start, panels.len()];
            self.cuda.gpu.launch(
                (Program::Rounding(*dtype), "round_panels"),
                [(count * panels.len()).div_ceil(WARPS), 1, 1],
                [32 * WARPS, 1, 1],
                arguments![self.weights, targets, costs, self.blocks, feedback, scale_search, sizes],
            );
        }
    }
}
