//! Speed of each kernel beside this processor's limits: `cargo bench -p qconv-kernels [-- THREADS TYPE...]`.
//!
//! It times the best instruction set, which `QCONV_MAX_ISA` lowers.

mod limits;
/// The limits are measured with the kernels' own vectors and threads, which the crate keeps private.
#[allow(unused, reason = "the limits need only a part")]
#[path = "../../src/cpu"]
mod cpu {
    pub(crate) mod pool;
    pub(crate) mod simd;
}

use std::time::Instant;

use qconv_error::Error;
use qconv_kernels::{
    AttentionInputs, AttentionShape, Cpu, DType, DeltaInputs, DeltaShape, Inference, KvType, Matrix, PAGE_TOKENS,
    Precision, Span, WeightShape,
};

/// Larger than any cache, as a model is.
const STREAMED_BYTES: usize = 128 << 20;
const PREFILL_ROWS: usize = 256;

/// Billions a second of something that one run does `count` of, in the best of several runs.
fn rate(count: usize, mut run: impl FnMut()) -> f64 {
    let once = |_| {
        let began = Instant::now();
        run();
        began.elapsed().as_secs_f64()
    };
    count as f64 / (0..5).map(once).fold(f64::INFINITY, f64::min) / 1e9
}

fn matrix(cpu: &Cpu, rows: usize, columns: usize) -> Matrix {
    let mut random = fastrand::Rng::with_seed(0);
    cpu.upload(rows, columns, (0..rows * columns).map(|_| random.f32() - 0.5).collect())
}

/// Each kernel gives GB/s for one row and for four, and GOP/s for a prefill.
fn linear(cpu: &Cpu, dtype: DType) -> Result<[f64; 3], Error> {
    const COLUMNS: usize = 2048;
    let row_bytes = dtype.row_bytes(COLUMNS);
    let load =
        |rows| cpu.load(WeightShape::dense(rows, COLUMNS), dtype, Precision::Reduced, &vec![0x33; rows * row_bytes]);
    let large = load((STREAMED_BYTES / row_bytes).next_multiple_of(dtype.tile_rows()))?;
    let square = load(COLUMNS)?;
    let prefill = (PREFILL_ROWS, &square, 2 * PREFILL_ROWS * COLUMNS * COLUMNS);
    Ok([(1, &large, STREAMED_BYTES), (4, &large, STREAMED_BYTES), prefill].map(|(rows, weights, count)| {
        let input = matrix(cpu, rows, COLUMNS);
        rate(count, || drop(cpu.linear(&input, &[weights])))
    }))
}

fn attention(cpu: &Cpu) -> Result<[f64; 3], Error> {
    let shape = AttentionShape { heads: 8, kv_heads: 2, head_size: 256, gated: false };
    let pages: Vec<u32> = (0..(STREAMED_BYTES / shape.page_bytes(KvType::Bf16)) as u32).collect();
    let mut cache = cpu.kv_cache(shape, KvType::Bf16, pages.len())?;
    let width = shape.heads * shape.head_size;
    // Untouched memory would all be one page of zeros.
    pages.iter().for_each(|&page| cpu.copy_page(&mut cache, 0, page));
    let all = pages.len() * PAGE_TOKENS;
    let cases =
        [(1, all, STREAMED_BYTES), (4, all, STREAMED_BYTES), (PREFILL_ROWS, 4096, 4 * PREFILL_ROWS * 4096 * width)];
    Ok(cases.map(|(rows, end, count)| {
        let [query, key, rotary] = &[width, shape.kv_heads * shape.head_size, 64].map(|width| matrix(cpu, rows, width));
        let inputs = AttentionInputs {
            query,
            key,
            value: key,
            norms: None,
            eps: 0.0,
            rotary,
            adjacent_pairs: false,
            first_key: 0,
        };
        let span = Span { rows, start: end - rows, pages: &pages, slot: 0, tentative: 0 };
        rate(count, || drop(cpu.attention(&inputs, &mut cache, &[span])))
    }))
}

fn delta_net(cpu: &Cpu) -> Result<[f64; 3], Error> {
    let shape = DeltaShape { key_heads: 16, value_heads: 16, head_size: 128, conv_kernel: 4 };
    let slots = STREAMED_BYTES / shape.slot_bytes();
    let width = shape.value_heads * shape.head_size;
    let mut cache = cpu.recurrent_cache(shape, slots)?;
    let conv = &matrix(cpu, shape.conv_kernel, shape.channels());
    let norm = &matrix(cpu, 1, shape.head_size);
    let decay_rate = &cpu.upload(1, shape.value_heads, vec![-0.1; shape.value_heads]);
    let bytes = slots * shape.slot_bytes();
    let operations = 7 * PREFILL_ROWS * width * shape.head_size;
    Ok([(1, slots, bytes), (4, slots, bytes), (PREFILL_ROWS, 1, operations)].map(|(rows, slots, count)| {
        let [qkv, gate, alpha] = &[shape.channels(), width, shape.value_heads].map(|width| matrix(cpu, rows, width));
        let inputs =
            DeltaInputs { qkv, gate, alpha, beta: alpha, conv, decay_rate, dt_bias: decay_rate, norm, eps: 1e-6 };
        let span = |slot| Span { rows, start: 1, pages: &[], slot, tentative: 0 };
        rate(count, || (0..slots).for_each(|slot| drop(cpu.delta_net(&inputs, &mut cache, &[span(slot)]))))
    }))
}

fn main() -> Result<(), Error> {
    let threads = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1);
    let named: Vec<DType> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    qconv_kernels::check_isa_cap()?;
    let cpu = &Cpu::new(threads);
    let isa = cpu::simd::Isa::available()[0];
    let processor = limits::Processor { isa, pool: cpu::pool::Pool::new(threads) };
    let bandwidth = processor.read_bandwidth().map_err(Error::new)? / 1e9;
    let [floats, bytes] = processor.arithmetic_limits().map(|rate| rate / 1e9);
    println!("{} reads {bandwidth:.1} GB/s, and does {floats:.0} GOP/s in f32 and {bytes:.0} in bytes", cpu.name());
    println!("  {:10} {:>15} {:>15} {:>15}", "kernel", "1 row, GB/s", "4 rows, GB/s", "256 rows, GOP/s");
    let print = |name: &str, rates: [f64; 3], arithmetic: f64| {
        let cell = |(rate, limit): (&f64, f64)| format!(" {rate:8.1} ({:3.0}%)", 100.0 * rate / limit);
        println!("  {name:10}{}", rates.iter().zip([bandwidth, bandwidth, arithmetic]).map(cell).collect::<String>());
    };
    for dtype in DType::ALL.into_iter().filter(|dtype| named.is_empty() || named.contains(dtype)) {
        print(&dtype.to_string(), linear(cpu, dtype)?, if dtype.is_quantized() { bytes } else { floats });
    }
    print("attention", attention(cpu)?, floats);
    print("DeltaNet", delta_net(cpu)?, floats);
    Ok(())
}
