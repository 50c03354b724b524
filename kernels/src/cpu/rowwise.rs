//! Operations that treat each row on its own.

use super::Cpu;
use super::simd::{LANES, Simd, dispatch};
use crate::{Matrix, Routes};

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

pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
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
    pub(super) fn each_row(&self, matrix: &mut Matrix, work: impl Fn(usize, &mut [f32]) + Sync) {
        let (task_len, work) = by_rows(matrix.columns(), work);
        self.pool.chunks_mut(matrix.host_mut(), task_len, work);
    }

    pub(super) fn build_rows(&self, rows: usize, columns: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
        let (task_len, work) = by_rows(columns, work);
        Matrix::on_host(rows, columns, self.pool.build(rows * columns, task_len, work))
    }

    /// For outputs whose tasks do not go by rows.
    pub(super) fn zero_rows(&self, rows: usize, columns: usize) -> Matrix {
        Matrix::on_host(rows, columns, self.pool.build(rows * columns, 8 * TASK_VALUES, |_, _| {}))
    }

    pub(super) fn combine_experts(&self, experts: &Matrix, routes: &Routes, shared: &Matrix, gate: &Matrix) -> Matrix {
        self.build_rows(shared.rows(), shared.columns(), |row, output| {
            let routed = (row * routes.active..(row + 1) * routes.active)
                .map(|choice| (routes.shares[choice], experts.host_row(choice)));
            for (share, values) in routed.chain([(sigmoid(gate.host()[row]), shared.host_row(row))]) {
                output.iter_mut().zip(values).for_each(|(output, value)| *output += share * value);
            }
        })
    }

    pub(super) fn normalize_rows(&self, input: &Matrix, weight: &Matrix, eps: f32) -> Matrix {
        assert_eq!(input.columns(), weight.columns(), "width of a norm");
        self.build_rows(input.rows(), input.columns(), |row, output| {
            dispatch!(self.isa, |simd| normalize(simd, input.host_row(row), weight.host(), eps, output));
        })
    }

    pub(super) fn gate_rows(&self, gate: &Matrix, up: &Matrix) -> Matrix {
        assert_eq!((gate.rows(), gate.columns()), (up.rows(), up.columns()), "shapes of a gated pair");
        self.build_rows(up.rows(), up.columns(), |row, output| {
            output.copy_from_slice(up.host_row(row));
            dispatch!(self.isa, |simd| apply_silu_gate(simd, output, gate.host_row(row)));
        })
    }
}
