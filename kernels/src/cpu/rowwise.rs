//! Operations that treat each row on its own.

use bytemuck::Pod;

use super::Cpu;
use super::simd::{LANES, Simd};
use crate::{Matrix, Recycled};

/// Values per task; less is not worth another thread.
const TASK_VALUES: usize = 8192;

/// `output = rms(input) * weight`.
#[inline(always)]
pub(super) fn normalize<S: Simd>(simd: S, input: &[f32], weight: &[f32], eps: f32, output: &mut [f32]) {
    let factor = 1.0 / (simd.sum_of_squares(input) / input.len() as f32 + eps).sqrt();
    for ((output, input), weight) in output.iter_mut().zip(input).zip(weight) {
        *output = input * factor * weight;
    }
}

/// `values *= silu(gates)`.
#[inline(always)]
pub(super) fn apply_silu_gate<S: Simd>(simd: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(LANES).zip(gates.chunks(LANES)) {
        let gates = simd.load_some(gates);
        simd.store_some(simd.gated(simd.mul(simd.load_some(values), gates), gates), values);
    }
}

/// The values in a task of whole rows, and the task that does `work` on each of them.
fn by_rows(columns: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> (usize, impl Fn(usize, &mut [f32]) + Sync) {
    let columns = columns.max(1);
    let rows_per_task = TASK_VALUES.div_ceil(columns);
    (rows_per_task * columns, move |task: usize, rows: &mut [f32]| {
        (task * rows_per_task..).zip(rows.chunks_exact_mut(columns)).for_each(|(row, values)| work(row, values));
    })
}

impl Cpu {
    /// [`Pool::build`](super::pool::Pool::build) in a recycled buffer.
    pub(super) fn build<T: Pod + Send>(
        &self,
        len: usize,
        chunk_len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) -> Recycled<T> {
        self.pool.build_in(Recycled::with_capacity(len).into(), len, chunk_len, work).into()
    }

    pub(super) fn each_row(&self, matrix: &mut Matrix, work: impl Fn(usize, &mut [f32]) + Sync) {
        let (task_len, work) = by_rows(matrix.columns(), work);
        self.pool.chunks_mut(matrix.host_mut(), task_len, work);
    }

    pub(super) fn build_rows(&self, rows: usize, columns: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
        let (task_len, work) = by_rows(columns, work);
        Matrix::on_host(rows, columns, self.build(rows * columns, task_len, work).into())
    }

    pub(super) fn zeroed<T: Pod + Send>(&self, len: usize) -> Recycled<T> {
        self.build(len, 8 * TASK_VALUES * size_of::<f32>() / size_of::<T>(), |_, _| {})
    }

    /// For outputs whose tasks do not go by rows.
    pub(super) fn zero_rows(&self, rows: usize, columns: usize) -> Matrix {
        Matrix::on_host(rows, columns, self.zeroed(rows * columns).into())
    }
}
