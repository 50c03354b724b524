//! The forward pass against transformers' outputs.

mod fingerprint;
mod invariance;
mod peft;
mod transformers;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_format::TensorSource;
use qconv_kernels::{Cpu, Inference, KvType, Matrix, PAGE_TOKENS, Precision};
use qconv_model::{Cache, CacheSize, LoadOptions, Model, Segment};

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-dense")
}

fn cpu() -> Arc<dyn Inference> {
    Arc::new(Cpu::new(2))
}

fn load(device: Arc<dyn Inference>, source: &dyn TensorSource, precision: Precision) -> Model {
    Model::load(device, source, LoadOptions { precision, ..LoadOptions::default() }).unwrap()
}

fn rows_of(device: &dyn Inference, matrix: &Matrix, rows: impl IntoIterator<Item = usize>) -> Matrix {
    device.gather(&rows.into_iter().map(|row| (matrix, row)).collect::<Vec<_>>())
}

/// A cache with room for one sequence, and that sequence's pages.
fn cache_for(model: &Model, tokens: usize, kv_type: KvType) -> (Cache, Vec<u32>) {
    let pages = tokens.div_ceil(PAGE_TOKENS);
    (model.new_cache(CacheSize { pages, slots: 1, kv_type }).unwrap(), (0..pages as u32).collect())
}

fn segment<'a>(tokens: &'a [u32], rows: std::ops::Range<usize>, pages: &'a [u32]) -> Segment<'a> {
    Segment { start: rows.start, tokens: &tokens[rows], pages, slot: 0, tentative: 0 }
}
