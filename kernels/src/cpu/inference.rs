//! [`Inference`] for the CPU.

use qconv_error::Error;

use super::Cpu;
use super::delta_net::Slots;
use super::kv_pages::KvPages;
use super::panels::Panels;
use super::rowwise::{apply_silu_gate, normalize};
use super::simd::dispatch;
use crate::cache_copies::CacheCopies;
use crate::handles::{HostRoutes, Opaque};
use crate::host::{self, sigmoid};
use crate::vision::VisionOps;
use crate::{
    AttentionInputs, AttentionShape, DType, DeltaInputs, DeltaShape, Inference, KeyInputs, KvCache, KvType, Matrix,
    Precision, RecurrentCache, Routes, Routing, Span, WeightShape, Weights,
};

impl Inference for Cpu {
    fn name(&self) -> String {
        let threads = self.pool.threads();
        format!("cpu ({}, {threads} thread{})", self.instruction_set(), if threads == 1 { "" } else { "s" })
    }

    fn numerics(&self) -> String {
        format!("cpu {} {}", std::env::consts::ARCH, if self.has_fma() { "fused" } else { "unfused" })
    }

    fn cache_copies(&self) -> Option<&dyn CacheCopies> {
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

    fn load(&self, shape: WeightShape, dtype: DType, precision: Precision, bytes: &[u8]) -> Result<Weights, Error> {
        Ok(Weights { shape, dtype, data: Opaque::new(Panels::pack(&self.pool, shape, dtype, precision, bytes)?) })
    }

    fn embed(&self, table: &Weights, tokens: &[u32]) -> Matrix {
        let panels: &Panels = table.data.get();
        self.build_rows(tokens.len(), table.shape.columns, |row, values| panels.read_row(tokens[row] as usize, values))
    }

    fn gather(&self, rows: &[(&Matrix, usize)]) -> Matrix {
        host::gather(rows)
    }

    fn join(&self, left: &Matrix, right: &Matrix) -> Matrix {
        host::join(left, right)
    }

    fn add(&self, sum: &mut Matrix, addend: &Matrix) {
        assert!(sum.columns() == addend.columns() && [1, sum.rows()].contains(&addend.rows()), "shapes of a sum");
        self.each_row(sum, |row, sums| {
            sums.iter_mut().zip(addend.host_row(row % addend.rows())).for_each(|(sum, addend)| *sum += addend);
        });
    }

    fn rms_norm(&self, input: &Matrix, weight: &Matrix, eps: f32) -> Matrix {
        assert_eq!(input.columns(), weight.columns(), "width of a norm");
        self.build_rows(input.rows(), input.columns(), |row, output| {
            dispatch!(self.isa, |simd| normalize(simd, input.host_row(row), weight.host(), eps, output));
        })
    }

    fn swiglu(&self, gate: &Matrix, up: &Matrix) -> Matrix {
        assert_eq!((gate.rows(), gate.columns()), (up.rows(), up.columns()), "shapes of a gated pair");
        self.build_rows(up.rows(), up.columns(), |row, output| {
            output.copy_from_slice(up.host_row(row));
            dispatch!(self.isa, |simd| apply_silu_gate(simd, output, gate.host_row(row)));
        })
    }

    fn linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix> {
        self.dense_linear(input, weights)
    }

    fn linear_groups(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix {
        self.grouped_linear(input, weights, groups)
    }

    fn route(&self, logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing {
        host::route(logits, active, forced)
    }

    fn routes(&self, routing: &Routing) -> Result<Routes, Error> {
        Ok(host::routes(routing))
    }

    fn expert_linear(&self, input: &Matrix, routing: &Routing, weights: &[&Weights]) -> Vec<Matrix> {
        self.routed_linear(input, routing.0.get(), weights)
    }

    fn combine(&self, experts: &Matrix, routing: &Routing, shared: &Matrix, shared_gate: &Matrix) -> Matrix {
        let routes: &HostRoutes = routing.0.get();
        self.build_rows(shared.rows(), shared.columns(), |row, output| {
            let routed = (row * routes.active..(row + 1) * routes.active)
                .map(|choice| (routes.shares[choice], experts.host_row(choice)));
            for (share, values) in routed.chain([(sigmoid(shared_gate.host()[row]), shared.host_row(row))]) {
                output.iter_mut().zip(values).for_each(|(output, value)| *output += share * value);
            }
        })
    }

    fn kv_cache(&self, shape: AttentionShape, kv_type: KvType, pages: usize) -> Result<KvCache, Error> {
        Ok(KvCache(Opaque::new(KvPages::new(shape, kv_type, pages)?)))
    }

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32) {
        cache.0.get_mut::<KvPages>().copy_page(from, to);
    }

    fn attention(&self, inputs: &AttentionInputs, cache: &mut KvCache, spans: &[Span]) -> Matrix {
        self.attend(inputs, cache.0.get_mut(), spans)
    }

    fn store_keys(&self, inputs: &KeyInputs, cache: &mut KvCache, spans: &[Span]) {
        self.store_heads(inputs, cache.0.get_mut(), spans);
    }

    fn recurrent_cache(&self, shape: DeltaShape, slots: usize) -> Result<RecurrentCache, Error> {
        Ok(RecurrentCache(Opaque::new(Slots::new(shape, slots))))
    }

    fn copy_slot(&self, cache: &mut RecurrentCache, from: usize, to: usize) {
        cache.0.get_mut::<Slots>().copy(from, to);
    }

    fn delta_net(&self, inputs: &DeltaInputs, cache: &mut RecurrentCache, spans: &[Span]) -> Matrix {
        self.run_delta_net(inputs, cache.0.get_mut(), spans)
    }

    fn accept(&self, cache: &mut RecurrentCache, slot: usize, rows: usize) {
        cache.0.get_mut::<Slots>().accept(slot, rows);
    }
}

impl CacheCopies for Cpu {
    fn read_page(&self, cache: &KvCache, page: u32, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(cache.0.get::<KvPages>().page(page));
        Ok(())
    }

    fn write_page(&self, cache: &mut KvCache, page: u32, bytes: &[u8]) -> Result<(), Error> {
        cache.0.get_mut::<KvPages>().page_mut(page).copy_from_slice(bytes);
        Ok(())
    }

    fn copied_slot_bytes(&self, shape: DeltaShape) -> usize {
        Slots::copied_bytes(shape)
    }

    fn read_slot(&self, cache: &RecurrentCache, slot: usize, out: &mut [u8]) -> Result<(), Error> {
        cache.0.get::<Slots>().read(slot, out)
    }

    fn write_slot(&self, cache: &mut RecurrentCache, slot: usize, bytes: &[u8]) -> Result<(), Error> {
        cache.0.get_mut::<Slots>().write(slot, bytes)
    }
}
