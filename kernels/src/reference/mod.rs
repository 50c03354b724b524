//! Every operation written as plainly as it can be, on one thread, to check the fast devices against.

mod attention;
mod delta_net;
mod resident;
mod sampling;
mod solver;
mod vision;

use qconv_error::Error;

use crate::handles::{HostRoutes, Opaque};
use crate::host::{self, sigmoid, softmax};
use crate::sampling::Sampling;
use crate::vision::VisionOps;
use crate::{
    AttentionInputs, AttentionShape, DType, DeltaInputs, DeltaShape, Inference, KeyInputs, KvCache, KvType, Matrix,
    Precision, ROW_GROUP, RecurrentCache, Routes, Routing, Span, WeightShape, Weights, blocks,
};

/// The plain device. It decodes weights to `f32` and never rounds a linear layer's input.
pub struct Reference;

fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

fn rms_norm(values: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let rms = (dot(values, values) / values.len() as f32 + eps).sqrt();
    values.iter().zip(weight).map(|(value, weight)| value / rms * weight).collect()
}

fn matrix_of(rows: usize, columns: usize, entry: impl Fn(usize, usize) -> f32) -> Matrix {
    Matrix::on_host(rows, columns, (0..rows * columns).map(|index| entry(index / columns, index % columns)).collect())
}

fn weight_row(weights: &Weights, expert: usize, row: usize) -> &[f32] {
    let WeightShape { rows, columns, .. } = weights.shape;
    &weights.data.get::<Vec<f32>>()[(expert * rows + row) * columns..][..columns]
}

impl Inference for Reference {
    fn name(&self) -> String {
        "reference".to_owned()
    }

    fn sampling(&self) -> Option<&dyn Sampling> {
        Some(self)
    }

    fn vision(&self) -> Option<&dyn VisionOps> {
        Some(self)
    }

    fn upload(&self, rows: usize, columns: usize, values: Vec<f32>) -> Matrix {
        Matrix::on_host(rows, columns, values)
    }

    fn download(&self, matrix: &Matrix) -> Result<Vec<f32>, Error> {
        Ok(matrix.host().to_vec())
    }

    fn load(&self, shape: WeightShape, dtype: DType, _: Precision, bytes: &[u8]) -> Result<Weights, Error> {
        Ok(Weights { shape, dtype, data: Opaque::new(blocks::decode_matrix(dtype, shape.columns, bytes)) })
    }

    fn embed(&self, table: &Weights, tokens: &[u32]) -> Matrix {
        matrix_of(tokens.len(), table.shape.columns, |row, column| weight_row(table, 0, tokens[row] as usize)[column])
    }

    fn gather(&self, rows: &[(&Matrix, usize)]) -> Matrix {
        host::gather(rows)
    }

    fn join(&self, left: &Matrix, right: &Matrix) -> Matrix {
        host::join(left, right)
    }

    fn add(&self, sum: &mut Matrix, addend: &Matrix) {
        sum.host_mut().iter_mut().zip(addend.host().iter().cycle()).for_each(|(sum, addend)| *sum += addend);
    }

    fn rms_norm(&self, input: &Matrix, weight: &Matrix, eps: f32) -> Matrix {
        let rows = (0..input.rows()).flat_map(|row| rms_norm(input.host_row(row), weight.host(), eps));
        Matrix::on_host(input.rows(), input.columns(), rows.collect())
    }

    fn swiglu(&self, gate: &Matrix, up: &Matrix) -> Matrix {
        matrix_of(up.rows(), up.columns(), |row, column| silu(gate.host_row(row)[column]) * up.host_row(row)[column])
    }

    fn linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix> {
        let apply = |weights: &&Weights| {
            matrix_of(input.rows(), weights.shape.rows, |row, output| {
                dot(input.host_row(row), weight_row(weights, 0, output))
            })
        };
        weights.iter().map(apply).collect()
    }

    fn linear_groups(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix {
        matrix_of(input.rows(), groups.len() * ROW_GROUP, |row, column| {
            let output = groups[column / ROW_GROUP] as usize * ROW_GROUP + column % ROW_GROUP;
            if output < weights.shape.rows { dot(input.host_row(row), weight_row(weights, 0, output)) } else { 0.0 }
        })
    }

    fn route(&self, logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing {
        host::route(logits, active, forced)
    }

    fn routes(&self, routing: &Routing) -> Result<Routes, Error> {
        Ok(host::routes(routing))
    }

    fn expert_linear(&self, input: &Matrix, routing: &Routing, weights: &[&Weights]) -> Vec<Matrix> {
        let HostRoutes { active, experts, .. } = routing.0.get();
        let apply = |weights: &&Weights| {
            matrix_of(experts.len(), weights.shape.rows, |choice, output| {
                let row = if input.rows() == experts.len() { choice } else { choice / active };
                dot(input.host_row(row), weight_row(weights, experts[choice] as usize, output))
            })
        };
        weights.iter().map(apply).collect()
    }

    fn combine(&self, experts: &Matrix, routing: &Routing, shared: &Matrix, shared_gate: &Matrix) -> Matrix {
        let HostRoutes { active, shares, .. } = routing.0.get();
        matrix_of(shared.rows(), shared.columns(), |row, column| {
            let routed: f32 = (row * active..(row + 1) * active)
                .map(|choice| shares[choice] * experts.host_row(choice)[column])
                .sum();
            routed + sigmoid(shared_gate.host()[row]) * shared.host_row(row)[column]
        })
    }

    fn kv_cache(&self, shape: AttentionShape, kv_type: KvType, pages: usize) -> Result<KvCache, Error> {
        Ok(KvCache(Opaque::new(attention::Pages { shape, kv_type, pages: vec![Default::default(); pages] })))
    }

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32) {
        let attention::Pages { pages, .. } = cache.0.get_mut();
        pages[to as usize] = pages[from as usize].clone();
    }

    fn attention(&self, inputs: &AttentionInputs, cache: &mut KvCache, spans: &[Span]) -> Matrix {
        cache.0.get_mut::<attention::Pages>().attend(inputs, spans)
    }

    fn store_keys(&self, inputs: &KeyInputs, cache: &mut KvCache, spans: &[Span]) {
        cache.0.get_mut::<attention::Pages>().store(inputs, spans);
    }

    fn recurrent_cache(&self, shape: DeltaShape, slots: usize) -> Result<RecurrentCache, Error> {
        Ok(RecurrentCache(Opaque::new(delta_net::Slots { shape, slots: vec![Default::default(); slots] })))
    }

    fn copy_slot(&self, cache: &mut RecurrentCache, from: usize, to: usize) {
        let delta_net::Slots { slots, .. } = cache.0.get_mut();
        slots[to] = slots[from].clone();
    }

    fn delta_net(&self, inputs: &DeltaInputs, cache: &mut RecurrentCache, spans: &[Span]) -> Matrix {
        cache.0.get_mut::<delta_net::Slots>().run(inputs, spans)
    }

    fn accept(&self, cache: &mut RecurrentCache, slot: usize, rows: usize) {
        cache.0.get_mut::<delta_net::Slots>().slots[slot].accepted = rows;
    }
}
