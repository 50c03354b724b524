//! Every CPU instruction set against the reference, and each row against itself in other batches.

mod linear;
mod mixers;

use fastrand::Rng;
use qconv_kernels::{Cpu, Device, Matrix, Reference};

fn random_values(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn random_matrix(device: &dyn Device, random: &mut Rng, rows: usize, columns: usize) -> Matrix {
    device.upload(rows, columns, random_values(random, rows * columns))
}

fn rows_of(device: &dyn Device, matrix: &Matrix, rows: impl IntoIterator<Item = usize>) -> Matrix {
    device.gather(&rows.into_iter().map(|row| (matrix, row)).collect::<Vec<_>>())
}

/// Runs `case` everywhere. The limit is on squared error over the reference's squared size, so a NaN fails.
fn agree(name: &str, limit: f64, case: impl Fn(&dyn Device) -> Vec<f32>) {
    let expected = case(&Reference);
    let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    for (cpu, single) in Cpu::every_variant(3).iter().zip(&Cpu::every_variant(1)) {
        let found = case(cpu);
        assert_eq!(found.len(), expected.len(), "{name} on {}", cpu.name());
        let error: f64 = found.iter().zip(&expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
        assert!(error / size <= limit, "{name} on {}: error {:e}", cpu.name(), error / size);
        assert!(found == case(single), "{name} on {} depends on the threads", cpu.name());
    }
}

/// A few roundings of `f32`.
const EXACT: f64 = 1e-11;

#[test]
fn row_operations_match_at_ragged_widths() {
    for (rows, columns) in [(1, 1), (3, 37), (70, 576)] {
        agree("row operations", EXACT, |device| {
            let random = &mut Rng::with_seed(1);
            let (mut a, b) =
                (random_matrix(device, random, rows, columns), random_matrix(device, random, rows, columns));
            let weight = random_matrix(device, random, 1, columns);
            device.add(&mut a, &b);
            device.add(&mut a, &weight);
            device.download(&device.join(&device.rms_norm(&a, &weight, 1e-6), &device.swiglu(&a, &b))).unwrap()
        });
    }
}

#[test]
fn gates_stay_right_past_the_range_of_f16() {
    agree("swiglu", EXACT, |device| {
        let gate = device.upload(1, 6, vec![-1e6, -100.0, -20.0, 0.0, 100.0, 1e6]);
        device.download(&device.swiglu(&gate, &device.upload(1, 6, vec![1e5, 1e5, 1e5, 1.0, 1.0, 1e-4]))).unwrap()
    });
}
