//! Weights in the panels that `linear.cuh` describes. The GPU rearranges them itself.

use std::ops::Range;

use qconv_kernels::{DType, InputTransform, Matrix, Precision, ROW_GROUP, WeightShape};

use super::rotation::threads_to_rotate;
use super::values::{UNIT, floats};
use crate::runtime::{Buffer, arguments};
use crate::{Cuda, Program};

/// Stored weights are on the GPU this many bytes at a time.
const SLAB_BYTES: usize = 8 << 20;

pub(super) struct Panels {
    pub buffer: Buffer,
    /// `f32` for a block type at full precision.
    pub dtype: DType,
    pub input: InputTransform,
}

/// The stored row that a padded one is, or would be.
fn stored_row(shape: WeightShape, padded: usize) -> usize {
    let padded_rows = shape.rows.next_multiple_of(ROW_GROUP);
    padded / padded_rows * shape.rows + padded % padded_rows
}

impl Cuda {
    pub(super) fn pack(&self, panels: Panels, shape: WeightShape, stored: DType, bytes: &[u8]) -> Panels {
        shape.assert_holds(stored, bytes);
        let row_bytes = stored.row_bytes(shape.columns);
        let all_rows = shape.experts * shape.rows.next_multiple_of(ROW_GROUP);
        let slab_rows = (SLAB_BYTES / panels.dtype.row_bytes(shape.columns).max(1)).max(1).next_multiple_of(ROW_GROUP);
        for first in (0..all_rows).step_by(slab_rows) {
            let end = all_rows.min(first + slab_rows);
            let slab =
                self.gpu.filled(&bytes[stored_row(shape, first) * row_bytes..stored_row(shape, end) * row_bytes]);
            let decoded = (panels.dtype != stored).then(|| self.decode(stored, &slab, shape.columns));
            self.pack_slab(&panels, shape, decoded.as_ref().map_or(&slab, floats), first..end);
        }
        panels
    }

    pub(super) fn room_for_panels(&self, shape: WeightShape, stored: DType, precision: Precision) -> Panels {
        let (dtype, input) = stored.loaded(precision);
        Panels { buffer: self.gpu.allocate(shape.padded_bytes(dtype), "weights"), dtype, input }
    }

    /// Fills whole panels from a `slab` of stored rows. `padded` counts each expert's padding too.
    pub(super) fn pack_slab(&self, panels: &Panels, shape: WeightShape, slab: &Buffer, padded: Range<usize>) {
        let WeightShape { rows, columns, .. } = shape;
        let count = padded.len() * columns.next_multiple_of(panels.dtype.block_len()).div_ceil(UNIT);
        let firsts = arguments![stored_row(shape, padded.start) as u64, padded.start as u64];
        let padded_rows = rows.next_multiple_of(ROW_GROUP);
        let arguments = arguments![slab, panels.buffer, firsts, count as u64, rows, padded_rows, columns];
        self.gpu.launch_for_each((Program::Linear(panels.dtype), "pack"), count, arguments);
    }

    /// The values of the rows that `indices` name, of the one expert whose panels begin at `address`.
    pub(super) fn unpack_rows(&self, address: u64, dtype: DType, shape: WeightShape, indices: &Matrix) -> Matrix {
        let WeightShape { rows, columns, .. } = shape;
        let output = self.matrix(indices.rows(), columns);
        let count =
            if dtype.is_trellis() { threads_to_rotate(indices.rows(), columns) } else { indices.rows() * columns };
        let arguments = arguments![address, indices, output, count as u64, rows, columns];
        self.gpu.launch_for_each((Program::Linear(dtype), "embed"), count, arguments);
        output
    }

    /// The values of whole rows of a block type, as they are stored.
    pub(super) fn decode(&self, dtype: DType, blocks: &Buffer, columns: usize) -> Matrix {
        let rows = blocks.bytes / dtype.row_bytes(columns);
        let output = self.matrix(rows, columns);
        let count = rows * columns;
        match dtype.trellis() {
            Some(code) => self.decode_trellis(code, blocks, &output),
            None => self.gpu.launch_for_each(
                (Program::Linear(dtype), "decode"),
                count,
                arguments![blocks, output, count as u64],
            ),
        }
        output
    }
}
