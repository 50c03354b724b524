//! The source's weights on a device. They reach a GPU as they are stored, and those of a loaded layer only once.

use std::ops::Range;

use qconv_error::Result;
use qconv_format::{TensorSource, TensorSpec};
use qconv_kernels::{Device, Matrix, Precision, WeightShape, Weights};
use qconv_model::Layer;

use crate::tensors::finite_rows;

#[derive(Clone, Copy)]
pub(crate) struct SourceWeights<'a> {
    pub source: &'a dyn TensorSource,
    /// The source's layer that the matrices belong to, if it is loaded.
    pub layer: Option<&'a Layer>,
}

impl<'a> SourceWeights<'a> {
    /// A matrix as `device` has loaded it, if it has.
    pub fn loaded(&self, device: &dyn Device, spec: &TensorSpec) -> Option<&'a Weights> {
        Some(self.layer.filter(|layer| std::ptr::addr_eq(layer.device(), device))?.weights(spec.role))
    }

    /// Some rows of one expert, counted over all experts. Only on a CPU are they checked to be finite.
    pub fn rows(&self, device: &dyn Device, spec: &TensorSpec, rows: Range<usize>) -> Result<Matrix> {
        let Some(resident) = device.resident() else {
            return Ok(device.upload(rows.len(), spec.columns(), finite_rows(self.source, spec, rows)?));
        };
        if let Some(weights) = self.loaded(device, spec) {
            let height = spec.weight_shape().rows;
            let first = rows.start % height;
            return Ok(resident.weight_rows(weights, rows.start / height, first..first + rows.len()));
        }
        let shape = WeightShape::dense(rows.len(), spec.columns());
        let slab =
            device.load(shape, self.source.dtype(spec), Precision::Reduced, &self.source.read_rows(spec, rows)?)?;
        Ok(resident.weight_rows(&slab, 0, 0..shape.rows))
    }
}
