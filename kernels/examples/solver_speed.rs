//! Times the steps of quantization on one random matrix.
//!
//! `cargo run --release -p qconv-kernels --example solver_speed -- [ROWS] [COLUMNS] [THREADS]`

use std::error::Error;
use std::time::Instant;

use qconv_kernels::{Cpu, DType, Inference, Matrix, Regularization, Search, Solver, WeightShape};

const TOKENS: usize = 1024;

fn argument(index: usize, default: usize) -> Result<usize, String> {
    let Some(text) = std::env::args().nth(index) else { return Ok(default) };
    text.parse().ok().filter(|&number| number > 0).ok_or(format!("`{text}` is not a positive whole number"))
}

fn noise(cpu: &Cpu, rows: usize, columns: usize) -> Matrix {
    let mut random = fastrand::Rng::with_seed(rows as u64);
    cpu.upload(rows, columns, (0..rows * columns).map(|_| random.f32() + random.f32() - 1.0).collect())
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64())
}

fn main() -> Result<(), Box<dyn Error>> {
    let rows = argument(1, 512)?;
    let columns = argument(2, 2048)?;
    let cpu = Cpu::new(argument(3, 1)?);
    let mut dtypes = Vec::from_iter(DType::made().filter(|dtype| dtype.grid().is_some() && dtype.fits(columns)));
    let weights = noise(&cpu, rows, columns);
    let inputs = noise(&cpu, TOKENS, columns);
    println!("{rows} x {columns} weights on {}", cpu.name());

    let report = |step: &str, operations_per_entry: usize, seconds: f64| {
        let rate = (columns * columns) as f64 * operations_per_entry as f64 / seconds / 1e9;
        println!("{step:<10}{seconds:>8.3} s{rate:>8.1} GFLOP/s");
    };
    let mut hessian = cpu.upload(columns, columns, vec![0.0; columns * columns]);
    report("hessian", TOKENS, timed(|| cpu.add_hessian(&mut hessian, &inputs)).1);
    if let Some(twin) = cpu.for_calibration() {
        report("in 16 bits", TOKENS, timed(|| twin.add_hessian(&mut hessian, &inputs)).1);
    }
    let (factor, seconds) = timed(|| cpu.factorize(&hessian, &dtypes, Regularization::default()));
    let factor = factor?;
    report("factorize", columns / 3, seconds);
    report("solve", 2 * rows, timed(|| cpu.solve(&weights, &factor)).1);

    println!("\nnanoseconds per weight\n{:<8}{:>10}{:>10}{:>10}", "type", "quick", "normal", "feedback");
    let importance = cpu.diagonal(&hessian);
    dtypes.extend(Some(DType::Trellis4).filter(|&dtype| WeightShape::dense(rows, columns).takes(dtype)));
    for dtype in dtypes {
        let rotated =
            dtype.is_trellis().then(|| cpu.factorize(&hessian, &[dtype], Regularization::default())).transpose()?;
        let factor = rotated.as_ref().unwrap_or(&factor);
        print!("{dtype:<8}");
        for (bytes, seconds) in [
            timed(|| cpu.round(&weights, dtype, Some(&importance), Search::Quick)),
            timed(|| cpu.round(&weights, dtype, Some(&importance), Search::Normal)),
            timed(|| cpu.round_gptq(&weights, dtype, factor, Search::Normal)),
        ] {
            bytes?;
            print!("{:>10.1}", seconds * 1e9 / (rows * columns) as f64);
        }
        println!();
    }
    Ok(())
}
