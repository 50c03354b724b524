//! The rotation of the trellis types, and decoding them.

use qconv_kernels::Matrix;
use qconv_kernels::trellis::{BLOCK_LEN, Code, TILE_COLUMNS};

use crate::runtime::{Buffer, arguments};
use crate::{Cuda, Program};

/// As in `trellis.cu`.
#[derive(Clone, Copy)]
pub(super) enum Lines {
    Rows,
    RowsBack,
    TriangleRows,
    TriangleColumns,
}

/// Of a kernel that gives each block of each row a warp.
pub(super) fn threads_to_rotate(rows: usize, columns: usize) -> usize {
    rows * columns.next_multiple_of(BLOCK_LEN) / TILE_COLUMNS
}

impl Cuda {
    pub(super) fn rotate(&self, matrix: &Matrix, lines: Lines) {
        let threads = threads_to_rotate(matrix.rows(), matrix.columns());
        let arguments = arguments![matrix, matrix.rows(), matrix.columns(), lines as usize];
        self.gpu.launch_for_each((Program::Trellis, "rotate"), threads, arguments);
    }

    /// Turns the lower triangle of a Hessian into that of the rotated inputs.
    pub(super) fn rotate_lower_triangle(&self, square: &Matrix) {
        let size = square.rows();
        self.gpu.launch((Program::Trellis, "mirror"), [size, 1, 1], [BLOCK_LEN, 1, 1], arguments![square, size]);
        self.rotate(square, Lines::TriangleRows);
        self.rotate(square, Lines::TriangleColumns);
    }

    pub(super) fn decode_trellis(&self, code: Code, bytes: &Buffer, output: &Matrix) {
        let levels = self.gpu.filled(&code.levels());
        let arguments = arguments![bytes, levels, output, output.rows(), output.columns(), code.bits];
        let threads = threads_to_rotate(output.rows(), output.columns());
        self.gpu.launch_for_each((Program::Trellis, "decode"), threads, arguments);
    }
}
