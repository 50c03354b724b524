//! Data that lives on a device. Only the device that made a handle can look inside it.

use std::any::Any;
use std::sync::OnceLock;

use crate::{DType, Recycled};

/// Output rows in one group of [`linear_groups`](crate::Inference::linear_groups).
pub const ROW_GROUP: usize = 16;

/// A device's own form of some data. Asking for another type than it holds is a bug, and panics.
pub struct Opaque(Contents);

/// What the host makes in every step needs no box.
enum Contents {
    Floats(Recycled<f32>),
    Routes(HostRoutes),
    Other(Box<dyn Any + Send + Sync>),
}

impl Opaque {
    pub fn new(contents: impl Any + Send + Sync) -> Self {
        Self(Contents::Other(Box::new(contents)))
    }

    pub fn get<T: Any>(&self) -> &T {
        self.try_get().expect("the handle belongs to another device")
    }

    pub fn try_get<T: Any>(&self) -> Option<&T> {
        match &self.0 {
            Contents::Floats(floats) => <dyn Any>::downcast_ref(floats),
            Contents::Routes(routes) => <dyn Any>::downcast_ref(routes),
            Contents::Other(other) => other.downcast_ref(),
        }
    }

    pub fn get_mut<T: Any>(&mut self) -> &mut T {
        let contents = match &mut self.0 {
            Contents::Floats(floats) => <dyn Any>::downcast_mut(floats),
            Contents::Routes(routes) => <dyn Any>::downcast_mut(routes),
            Contents::Other(other) => other.downcast_mut(),
        };
        contents.expect("the handle belongs to another device")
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

    /// Whether it is in the host's memory.
    pub fn is_on_host(&self) -> bool {
        matches!(self.data.0, Contents::Floats(_))
    }

    /// The values, without a copy, if it [is on the host](Self::is_on_host).
    pub fn into_host(self) -> Result<Recycled<f32>, Self> {
        if let Contents::Floats(values) = self.data.0 { Ok(values) } else { Err(self) }
    }

    pub(crate) fn on_host(rows: usize, columns: usize, values: Vec<f32>) -> Self {
        assert_eq!(values.len(), rows * columns, "values of a {rows} x {columns} matrix");
        Self { rows, columns, data: Opaque(Contents::Floats(values.into())) }
    }

    pub(crate) fn host_zeros(rows: usize, columns: usize) -> Self {
        Self::on_host(rows, columns, vec![0.0; rows * columns])
    }

    pub(crate) fn host(&self) -> &[f32] {
        self.data.get::<Recycled<f32>>()
    }

    pub(crate) fn host_mut(&mut self) -> &mut [f32] {
        self.data.get_mut::<Recycled<f32>>()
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

/// A [`Routing`] of the CPU or the reference, laid out as [`Routes`](crate::Routes) are.
pub(crate) struct HostRoutes {
    pub active: usize,
    pub experts: Recycled<u32>,
    pub shares: Recycled<f32>,
}

impl Routing {
    pub(crate) fn on_host(routes: HostRoutes) -> Self {
        Self(Opaque(Contents::Routes(routes)))
    }
}

/// One attention layer's pool of key and value pages.
pub struct KvCache(pub Opaque);

/// One DeltaNet layer's pool of state slots, each with its convolution history.
pub struct RecurrentCache(pub Opaque);

/// What one device remembers of one piece of work, for [`Inference::repeat`](crate::Inference::repeat).
#[derive(Default)]
pub struct Memo(pub OnceLock<Opaque>);
