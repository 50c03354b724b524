//! Speed of each type's linear layer on this processor: `cargo bench -p qconv-kernels [-- THREADS]`.

use std::time::Instant;

use qconv_kernels::{Cpu, DType, Device, Precision, WeightShape};

/// The best of several runs, in seconds.
fn time(run: impl Fn()) -> f64 {
    let once = |_| {
        let began = Instant::now();
        run();
        began.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(f64::INFINITY, f64::min)
}

fn main() {
    const COLUMNS: usize = 2048;
    let threads = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1);
    for cpu in Cpu::every_variant(threads).iter().filter(|cpu| cpu.instruction_set() != "portable") {
        println!("{}\n  type   1 row GB/s  4 rows GB/s  256 rows GFLOP/s", cpu.name());
        for dtype in DType::ALL {
            let measure = |rows: usize, tokens: usize| {
                let bytes = vec![0x33; rows * dtype.row_bytes(COLUMNS)];
                let weights = cpu.load(WeightShape::dense(rows, COLUMNS), dtype, Precision::Reduced, &bytes).unwrap();
                let input = cpu.upload(tokens, COLUMNS, vec![0.5; tokens * COLUMNS]);
                time(|| drop(cpu.linear(&input, &[&weights])))
            };
            // Larger than any cache, as a model is.
            let rows = (128 << 20) / dtype.row_bytes(COLUMNS);
            let [one, four] =
                [1, 4].map(|tokens| (rows * dtype.row_bytes(COLUMNS)) as f64 / measure(rows, tokens) / 1e9);
            let prefill = (2 * 2048 * 256 * COLUMNS) as f64 / measure(2048, 256) / 1e9;
            println!("  {dtype:6} {one:10.1} {four:12.1} {prefill:17.0}");
        }
    }
}
