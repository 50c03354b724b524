//! Rounds one matrix into the work folder, expert by expert and slab by slab.

use anyhow::{Context, Result};
use qconv_format::{TensorSource, TensorSpec};
use qconv_kernels::{Device, Matrix, Search, blocks};

use super::statistics::Solution;
use crate::stored::Outcome;
use crate::tensors::{expert_rows, finite_rows, slabs, upload_rows};
use crate::text::spread;
use crate::work::Unsealed;

pub(crate) struct Rounding<'a> {
    pub device: &'a dyn Device,
    pub weights: &'a dyn TensorSource,
    pub spec: TensorSpec,
    pub search: Search,
    pub file: Unsealed,
    pub outcome: Outcome,
}

/// A few rows of a matrix, on which methods and types are compared.
pub(crate) struct Sample {
    pub rows: Vec<usize>,
    pub weights: Matrix,
}

impl Sample {
    pub fn new(device: &dyn Device, source: &dyn TensorSource, spec: &TensorSpec, expert: usize) -> Result<Self> {
        let all = expert_rows(spec, expert);
        let rows: Vec<usize> = spread((all.len() / 512).clamp(2, 4) * 16, all.len()).collect();
        let mut values = Vec::new();
        for row in &rows {
            values.extend(finite_rows(source, spec, all.start + row..all.start + row + 1)?);
        }
        Ok(Self { weights: device.upload(rows.len(), spec.columns(), values), rows })
    }
}

impl Rounding<'_> {
    /// Rounds the next expert to the nearest values, by the importance of its columns if that is known.
    pub fn plainly(&mut self, expert: usize, importance: Option<&Matrix>) -> Result<()> {
        let (device, dtype) = (self.device, self.outcome.dtype);
        let (mut error, mut signal) = (0.0, 0.0);
        for rows in slabs(&self.spec, expert_rows(&self.spec, expert)) {
            let weights = upload_rows(device, self.weights, &self.spec, rows)?;
            let bytes = device.round(&weights, dtype, importance, self.search).with_context(|| self.failed())?;
            self.file.write(&bytes)?;
            error += device.sum_of_squares(&device.rounding_error(&weights, dtype, &bytes), importance)?;
            signal += device.sum_of_squares(&weights, importance)?;
        }
        self.outcome.add_error(error, signal);
        self.outcome.uncalibrated += usize::from(dtype.is_quantized() && importance.is_none());
        Ok(())
    }

    /// Rounds the next expert with correction and feedback, unless that does worse on the held-out tokens.
    pub fn with_feedback(&mut self, expert: usize, solution: Option<&Solution>) -> Result<()> {
        let (device, dtype) = (self.device, self.outcome.dtype);
        let Some(solution) = solution.filter(|_| dtype.is_quantized()) else { return self.plainly(expert, None) };
        if !self.feedback_wins(expert, solution).with_context(|| self.failed())? {
            self.outcome.fallbacks += 1;
            return self.plainly(expert, Some(&solution.importance));
        }
        let all = expert_rows(&self.spec, expert);
        for rows in slabs(&self.spec, all.clone()) {
            let indices: Vec<usize> = rows.clone().map(|row| row - all.start).collect();
            let target = solution.corrected(&upload_rows(device, self.weights, &self.spec, rows)?, &indices);
            let bytes = device.round_with_feedback(&target, dtype, &solution.factor, self.search);
            self.file.write(&bytes.with_context(|| self.failed())?)?;
        }
        Ok(())
    }

    /// Tries both methods on a sample of rows, and records the error of feedback if it wins.
    fn feedback_wins(&mut self, expert: usize, solution: &Solution) -> Result<bool> {
        let (device, dtype, importance) = (self.device, self.outcome.dtype, Some(&solution.importance));
        let Sample { rows, weights } = Sample::new(device, self.weights, &self.spec, expert)?;
        let target = solution.corrected(&weights, &rows);
        let bytes = device.round_with_feedback(&target, dtype, &solution.factor, self.search)?;
        let error = device.rounding_error(&target, dtype, &bytes);
        if !solution.has_held_out() {
            self.outcome
                .add_error(device.sum_of_squares(&error, importance)?, device.sum_of_squares(&target, importance)?);
            return Ok(true);
        }
        let miss = |bytes: &[u8]| {
            solution.miss(&device.upload(rows.len(), weights.columns(), blocks::decode(dtype, bytes)), &weights, &rows)
        };
        let wins = miss(&bytes)? <= miss(&device.round(&weights, dtype, importance, self.search)?)?;
        if wins {
            self.outcome.add_error(solution.energy(&error)?, solution.energy(&target)?);
        }
        Ok(wins)
    }

    fn failed(&self) -> String {
        format!("cannot round `{}`", self.spec.name)
    }
}
