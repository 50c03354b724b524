//! What a [`Matrix`] holds on a GPU.

use std::cell::OnceCell;
use std::sync::OnceLock;

use qconv_kernels::trellis::BLOCK_LEN;
use qconv_kernels::{InputTransform, Matrix, Opaque};

use super::rotation::threads_to_rotate;
use crate::runtime::{Argument, Arguments, Buffer, Key, arguments};
use crate::{Cuda, Program};

/// Values that are rounded to 8 bits together.
pub(super) const UNIT: usize = 32;
/// As in `activations.cuh`.
pub(super) const RECORD_UNITS: usize = 4;
const RECORD_BYTES: usize = 176;

pub(super) struct Values {
    pub floats: Buffer,
    rounded: OnceLock<Rounded>,
}

/// As in `activations.cuh`.
pub(super) struct Rounded {
    records: Buffer,
    rows: usize,
    units: usize,
}

impl Argument for Rounded {
    #[inline(always)]
    fn append_to(&self, arguments: &mut Arguments) {
        arguments![self.records, self.rows, self.units].append_to(arguments);
    }
}

impl Argument for Matrix {
    #[inline(always)]
    fn append_to(&self, arguments: &mut Arguments) {
        floats(self).append_to(arguments);
    }
}

pub(super) fn floats(matrix: &Matrix) -> &Buffer {
    &matrix.data.get::<Values>().floats
}

/// The matrix, for a kernel to change. What was derived from its values is dropped.
pub(super) fn changed(matrix: &mut Matrix) -> &Matrix {
    matrix.data.get_mut::<Values>().rounded.take();
    matrix
}

/// Everything about two matrices of as many rows that a launch can depend on.
pub(super) fn places(sum: &Matrix, input: &Matrix) -> Key {
    let rounded = input.data.get::<Values>().rounded.get().map_or(0, |rounded| rounded.records.address());
    let [rows, outputs, inputs] = [sum.rows(), sum.columns(), input.columns()].map(|size| size as u64);
    [rows, outputs, inputs, floats(sum).address(), floats(input).address(), rounded]
}

pub(super) fn count(matrix: &Matrix) -> usize {
    matrix.rows() * matrix.columns()
}

pub(super) fn matrix_of(rows: usize, columns: usize, floats: Buffer) -> Matrix {
    assert_eq!(floats.bytes, 4 * rows * columns, "bytes of a {rows} x {columns} matrix");
    Matrix::new(rows, columns, Opaque::new(Values { floats, rounded: OnceLock::new() }))
}

impl Cuda {
    /// For a kernel to fill.
    pub(super) fn matrix(&self, rows: usize, columns: usize) -> Matrix {
        matrix_of(rows, columns, self.gpu.allocate(4 * rows * columns, "activations"))
    }

    /// A matrix, and the `Activations` through which a kernel fills it together with its rounded form.
    pub(super) fn activations(&self, rows: usize, columns: usize) -> (Matrix, Arguments) {
        if !columns.is_multiple_of(UNIT) {
            return self.unrounded(rows, columns);
        }
        let matrix = self.matrix(rows, columns);
        let fields =
            arguments![matrix, matrix.data.get::<Values>().rounded.get_or_init(|| self.room_to_round(rows, columns))];
        (matrix, fields)
    }

    /// A matrix, and `Activations` that fill only its floats.
    pub(super) fn unrounded(&self, rows: usize, columns: usize) -> (Matrix, Arguments) {
        let matrix = self.matrix(rows, columns);
        let fields = arguments![matrix, 0u64, 0u64];
        (matrix, fields)
    }

    /// The `Rounded` and the floats of `linear.cuh`, of which a kernel reads one. The matrix keeps its plain rounding,
    /// which the kernel that filled it may have done on the way. The rotated one lasts only as long as `rotated`.
    pub(super) fn prepare_input(
        &self,
        input: &Matrix,
        transform: InputTransform,
        rotated: &OnceCell<Rounded>,
    ) -> Arguments {
        match transform {
            InputTransform::Identity => arguments![0u64, 0u64, input],
            InputTransform::Int8 => {
                let rounded = input.data.get::<Values>().rounded.get_or_init(|| {
                    let rounded = self.room_to_round(input.rows(), input.columns());
                    let arguments = arguments![input, rounded, count(input) as u64];
                    self.gpu.launch_for_each((Program::Rows, "round_inputs"), count(input), arguments);
                    rounded
                });
                arguments![rounded, 0u64]
            }
            InputTransform::RotatedInt8 => arguments![rotated.get_or_init(|| self.round_rotated(input)), 0u64],
        }
    }

    fn round_rotated(&self, input: &Matrix) -> Rounded {
        let rounded = self.room_to_round(input.rows(), input.columns().next_multiple_of(BLOCK_LEN));
        let threads = threads_to_rotate(input.rows(), input.columns());
        self.gpu.launch_for_each(
            (Program::Trellis, "rotate_inputs"),
            threads,
            arguments![input, rounded, input.columns()],
        );
        rounded
    }

    fn room_to_round(&self, rows: usize, columns: usize) -> Rounded {
        let units = columns / UNIT;
        let records = self.gpu.allocate(rows * units.div_ceil(RECORD_UNITS) * RECORD_BYTES, "activations");
        Rounded { records, rows, units }
    }
}
