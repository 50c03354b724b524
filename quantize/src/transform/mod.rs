//! Changes to a section's weights that leave what it computes as it is, and make the weights easier to round.

mod scaling;

use std::ops::Range;

use qconv_error::Result;
use qconv_format::{Section, TensorSpec};
use qconv_kernels::{Device, Matrix};

use crate::Effort;
use crate::imatrix::SectionImatrix;
use crate::run::Run;
use crate::types::Types;
use crate::weights::SourceWeights;
use scaling::{ColumnSquares, Scaled};

/// One section's weights, and what is known of them whatever their types will be.
pub(crate) struct Examined<'a> {
    pub section: Section,
    pub weights: SourceWeights<'a>,
    pub importance: SectionImatrix,
    /// `None` at the effort that scales nothing.
    squares: Option<ColumnSquares>,
}

impl<'a> Examined<'a> {
    pub fn new(run: &Run, section: Section, weights: SourceWeights<'a>) -> Result<Self> {
        let squares = (run.effort != Effort::Fast).then(|| ColumnSquares::new(&**run.device, weights, section));
        Ok(Self { section, weights, importance: SectionImatrix::of(run, section)?, squares: squares.transpose()? })
    }

    pub fn prepare(&'a self, types: &Types) -> Prepared<'a> {
        let source = self.weights.source;
        let weights = match &self.squares {
            None => Scaled::unchanged(source, self.section),
            Some(squares) => Scaled::new(source, self.section, &self.importance, squares, types),
        };
        Prepared { weights, examined: self }
    }
}

/// One section's weights as they are to be rounded.
pub(crate) struct Prepared<'a> {
    pub weights: Scaled<'a>,
    pub examined: &'a Examined<'a>,
}

impl Prepared<'_> {
    /// For each expert, the importance of its scaled columns if that is known.
    pub fn importance_of(&self, spec: &TensorSpec) -> Vec<Option<Vec<f32>>> {
        let mut all = self.examined.importance.of_experts(spec);
        for (expert, importance) in all.iter_mut().enumerate() {
            if let Some((importance, scales)) = importance.as_mut().zip(self.weights.column_factors(spec, expert)) {
                importance.iter_mut().zip(scales).for_each(|(value, scale)| *value /= scale * scale);
            }
        }
        all
    }

    /// Some rows of one expert, scaled on the device.
    pub fn rows(&self, device: &dyn Device, spec: &TensorSpec, rows: Range<usize>) -> Result<Matrix> {
        let mut matrix = self.examined.weights.rows(device, spec, rows.clone())?;
        let expert = rows.start / spec.weight_shape().rows;
        self.weights.column_factors(spec, expert).inspect(|factors| device.scale_columns(&mut matrix, factors));
        self.weights.row_factors(spec).inspect(|factors| device.scale_rows(&mut matrix, &factors[rows]));
        Ok(matrix)
    }

    /// Turns the input that a matrix has in the source into the one that it has once it is scaled.
    pub fn scale_input(&self, device: &dyn Device, spec: &TensorSpec, expert: usize, mut input: Matrix) -> Matrix {
        if let Some(factors) = self.weights.column_factors(spec, expert) {
            device.scale_columns(&mut input, &Vec::from_iter(factors.iter().map(|factor| factor.recip())));
        }
        input
    }
}
