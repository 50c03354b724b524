//! Data that lives on a device. Only the device that made a handle can look inside it.

use std::any::Any;
use std::sync::OnceLock;

use crate::DType;

/// Output rows in one group of [`linear_groups`](crate::Inference::linear_groups).
pub const ROW_GROUP: usize = 16;

/// A device's own form of some data. Asking for another type than it holds is a bug, and panics.
pub struct Opaque(Box<dyn Any + Send + Sync>);

impl Opaque {
    pub fn new(contents: impl Any + Send + Sync) -> Self {
        Self(Box::new(contents))
    }

    pub fn get<T: Any>(&self) -> &T {
        self.0.downcast_ref().expect("the handle belongs to another device")
    }

    pub fn try_get<T: Any>(&self) -> Option<&T> {
        self.0.downcast_ref()
    }

    pub fn get_mut<T: Any>(&mut self) -> &mut T {
        self.0.downcast_mut().expect("the handle belongs to another device")
    }
}

/// Row-major `f32` values: activations, with a row per token, and small parameters.
pub struct Matrix {
    rows: usize,
    columns: usize,
    pub data: Opaque,
}

impl Matrix {
    /// For implementing a device.
    pub fn new(rows: usize, columns: usize, data: Opaque) -> Self {
        Self { rows, columns, data }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub(crate) fn on_host(rows: usize, columns: usize, values: Vec<f32>) -> Self {
        assert_eq!(values.len(), rows * columns, "values of a {rows} x {columns} matrix");
        Self { rows, columns, data: Opaque::new(values) }
    }

    pub(crate) fn host_zeros(rows: usize, columns: usize) -> Self {
        Self::on_host(rows, columns, vec![0.0; rows * columns])
    }

    pub(crate) fn host(&self) -> &[f32] {
        self.data.get::<Vec<f32>>()
    }

    pub(crate) fn host_mut(&mut self) -> &mut [f32] {
        self.data.get_mut::<Vec<f32>>()
    }

    pub(crate) fn host_row(&self, row: usize) -> &[f32] {
        &self.host()[row * self.columns..][..self.columns]
    }
}

/// `experts` matrices of `rows` outputs by `columns` inputs; a dense layer is one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightShape {
    pub experts: usize,
    pub rows: usize,
    pub columns: usize,
}

impl WeightShape {
    pub fn dense(rows: usize, columns: usize) -> Self {
        Self { experts: 1, rows, columns }
    }

    /// Whether weights of this shape can be stored in a type.
    pub fn takes(&self, dtype: DType) -> bool {
        dtype.fits(self.columns) && self.rows.is_multiple_of(dtype.tile_rows())
    }

    /// Panics unless `bytes` are weights of this shape, as they are stored.
    pub fn assert_holds(&self, dtype: DType, bytes: &[u8]) {
        let expected = self.experts * self.rows * dtype.row_bytes(self.columns);
        assert!(self.takes(dtype) && bytes.len() == expected, "{dtype} bytes for {self:?}");
    }

    /// Bytes on a device that pads each expert to whole groups of rows, and each row to whole blocks and runs of 32.
    pub fn padded_bytes(&self, dtype: DType) -> usize {
        let blocks = self.columns.next_multiple_of(32).div_ceil(dtype.block_len());
        self.experts * self.rows.next_multiple_of(ROW_GROUP) * blocks * dtype.padded_block_bytes()
    }
}

/// The weights of a linear layer, in whatever layout the device multiplies fastest.
pub struct Weights {
    pub shape: WeightShape,
    pub dtype: DType,
    pub data: Opaque,
}

impl Weights {
    pub fn shape(&self) -> WeightShape {
        self.shape
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

/// The experts chosen for each token, and their shares of its output.
pub struct Routing(pub Opaque);

/// One attention layer's pool of key and value pages.
pub struct KvCache(pub Opaque);

/// One DeltaNet layer's pool of state slots, each with its convolution history.
pub struct RecurrentCache(pub Opaque);

/// What one device remembers of one piece of work, for [`Inference::repeat`](crate::Inference::repeat).
#[derive(Default)]
pub struct Memo(pub OnceLock<Opaque>);
