//! Weights in the panels that `linear.cuh` describes. The GPU rearranges them itself.

use qconv_kernels::{DType, InputTransform, Matrix, Precision, ROW_GROUP, WeightShape};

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

impl Cuda {
    pub(super) fn pack(&self, shape: WeightShape, stored: DType, precision: Precision, bytes: &[u8]) -> Panels {
        let WeightShape { experts, rows, columns } = shape;
        let row_bytes = stored.row_bytes(columns);
        shape.assert_holds(stored, bytes);
        let (dtype, input) = stored.loaded(precision);
        let padded_rows = rows.next_multiple_of(ROW_GROUP);
        let units = columns.next_multiple_of(dtype.block_len()).div_ceil(UNIT);
        let buffer = self.gpu.allocate(shape.padded_bytes(dtype), "weights");

        let slab_rows = (SLAB_BYTES / dtype.row_bytes(columns).max(1)).max(1).next_multiple_of(ROW_GROUP);
        let stored_row = |padded: usize| padded / padded_rows * rows + padded % padded_rows;
        for first in (0..experts * padded_rows).step_by(slab_rows) {
            let end = (first + slab_rows).min(experts * padded_rows);
            let slab = self.gpu.filled(&bytes[stored_row(first) * row_bytes..stored_row(end) * row_bytes]);
            let decoded = (dtype != stored).then(|| self.decode(stored, &slab, columns));
            let slab = decoded.as_ref().map_or(&slab, floats);
            let count = (end - first) * units;
            let firsts = arguments![stored_row(first) as u64, first as u64];
            let arguments = arguments![slab, buffer, firsts, count as u64, rows, padded_rows, columns];
            self.gpu.launch_for_each((Program::Linear(dtype), "pack"), count, arguments);
        }
        Panels { buffer, dtype, input }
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
