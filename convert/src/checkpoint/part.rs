//! One of a checkpoint's tensors, with what an adapter does to it.

use std::ops::Range;
use std::sync::Arc;

use qconv_error::Result;

use super::matrix::StoredMatrix;
use super::update::Edit;

pub(super) struct Part {
    pub base: StoredMatrix,
    pub edit: Option<Arc<Edit>>,
    /// Where it starts in the tensor that the edit is for. That has all experts, even if they are stored one by one.
    pub first_row: usize,
}

impl Part {
    /// The rows must not be none.
    pub fn decode(&self, rows: Range<usize>, columns: usize) -> Result<Vec<f32>> {
        let Some(edit) = &self.edit else { return self.base.decode(rows, columns) };
        let width = edit.columns().unwrap_or(columns);
        let per_row = width / columns;
        let (first, end) = (rows.start / per_row, rows.end.div_ceil(per_row));
        let base = |rows: Range<usize>| self.base_rows(rows.start - self.first_row..rows.end - self.first_row, width);
        let mut values = Vec::with_capacity((end - first) * width);
        let height = self.rows_per_expert();
        for expert in first / height..end.div_ceil(height) {
            let rows = first.max(expert * height)..end.min((expert + 1).saturating_mul(height));
            values.append(&mut edit.rows(self.first_row + rows.start..self.first_row + rows.end, width, &base)?);
        }
        values.drain(..rows.start % per_row * columns);
        values.truncate(rows.len() * columns);
        Ok(values)
    }

    fn rows_per_expert(&self) -> usize {
        if let [_, rows, _] = self.base.stored.shape[..] { rows } else { usize::MAX }
    }

    /// Zeros past the end, where an adapter's new tokens go.
    fn base_rows(&self, rows: Range<usize>, columns: usize) -> Result<Vec<f32>> {
        let stored = rows.start..rows.end.min(self.base.stored.shape.iter().product::<usize>() / columns);
        let mut values = if stored.is_empty() { Vec::new() } else { self.base.decode(stored, columns)? };
        values.resize(rows.len() * columns, 0.0);
        Ok(values)
    }
}
