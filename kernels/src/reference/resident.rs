//! [`ResidentOps`] by the definitions.

use std::ops::Range;

use super::{matrix_of, weight_row};
use crate::solver::{LogitSums, ResidentOps, Result};
use crate::{DType, Inference, Matrix, Precision, Reference, Search, Solver, Weights};

impl ResidentOps for Reference {
    fn spare_rows(&self, rows: usize, columns: usize) -> Option<Matrix> {
        Some(Matrix::host_zeros(rows, columns))
    }

    fn copy_rows(&self, to: &mut Matrix, first: usize, from: &Matrix, rows: Range<usize>) {
        let columns = from.columns();
        let values = &from.host()[rows.start * columns..rows.end * columns];
        to.host_mut()[first * columns..][..values.len()].copy_from_slice(values);
    }

    fn weight_rows(&self, weights: &Weights, expert: usize, rows: Range<usize>) -> Matrix {
        let value = |row, column: usize| weight_row(weights, expert, rows.start + row)[column];
        matrix_of(rows.len(), weights.shape.columns, value)
    }

    fn round_weights(&self, weights: &Weights, dtype: DType, importance: &[Option<Vec<f32>>]) -> Result<Weights> {
        let mut bytes = Vec::new();
        for (expert, importance) in importance.iter().enumerate() {
            let values = self.weight_rows(weights, expert, 0..weights.shape.rows);
            let importance = importance.clone().map(|columns| self.upload(1, columns.len(), columns));
            bytes.extend(self.round(&values, dtype, importance.as_ref(), Search::Quick)?);
        }
        self.load(weights.shape, dtype, Precision::Reduced, &bytes)
    }

    fn logit_sums(&self, logits: &Matrix, others: &Matrix, labels: &[u32]) -> Result<Vec<LogitSums>> {
        let of_row = |(row, &label): (usize, &u32)| {
            let logits = logits.host_row(row);
            let max = logits.iter().copied().fold(f32::MIN, f32::max);
            let weights = logits.iter().map(|&logit| (f64::from(logit) - f64::from(max)).exp());
            let leads = logits.iter().zip(others.host_row(row)).map(|(logit, other)| f64::from(logit - other));
            LogitSums {
                sum: weights.clone().sum(),
                lead: weights.zip(leads).map(|(weight, lead)| weight * lead).sum(),
                max,
                best: logits.iter().take_while(|&&logit| logit != max).count() as u32,
                label_logit: logits.get(label as usize).copied().unwrap_or(0.0),
                padding: 0,
            }
        };
        Ok(labels.iter().enumerate().map(of_row).collect())
    }
}
