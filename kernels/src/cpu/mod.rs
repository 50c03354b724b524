//! The CPU device: SIMD kernels chosen at run time, on a pool of threads.

mod attention;
mod block_product;
mod block_unit;
mod codebook_panel;
mod delta_net;
mod fixed_product;
mod float_product;
pub(crate) mod gemm;
mod grid_panel;
mod inference;
mod kv_pages;
mod linear;
mod memory;
mod panels;
pub(crate) mod pool;
mod rowwise;
mod sharing;
pub(crate) mod simd;
pub(crate) mod solver;
mod staged_product;
mod task;
#[cfg(test)]
mod tests;
mod tile;
mod trellis_panel;
mod vision;

use std::sync::Arc;

use pool::Pool;
use simd::Isa;
pub use simd::check_isa_cap;

pub struct Cpu {
    isa: Isa,
    pool: Arc<Pool>,
    /// Whether large float products are those of [`fixed_product`].
    in_fixed_point: bool,
}

impl Cpu {
    /// Uses the fastest instruction set that the processor has, up to the one that `QCONV_MAX_ISA` names.
    pub fn new(threads: usize) -> Self {
        Self::on(Isa::available()[0], threads)
    }

    fn on(isa: Isa, threads: usize) -> Self {
        Self { isa, pool: Arc::new(Pool::new(threads)), in_fixed_point: false }
    }

    /// A device for each instruction set that the processor has, fastest first.
    pub fn every_variant(threads: usize) -> Vec<Self> {
        Isa::available().into_iter().map(|isa| Self::on(isa, threads)).collect()
    }

    /// Its name for `QCONV_MAX_ISA`, such as `avx2`.
    pub fn instruction_set(&self) -> &'static str {
        self.isa.into()
    }

    /// Whether it rounds a multiply-add once. Devices that agree in this give the same bits.
    fn has_fma(&self) -> bool {
        self.isa.has_fma()
    }
}
