mod trellis;

use fastrand::Rng;

use crate::blocks::{Block, decode};
use crate::{Cpu, DType, Matrix, Reference, Regularization, Search, Solver};

fn grid_types() -> impl Iterator<Item = DType> {
    DType::made().filter(|dtype| dtype.grid().is_some())
}

/// Roughly normal, with unit variance.
fn noise(random: &mut Rng, rows: usize, columns: usize) -> Matrix {
    let values = (0..rows * columns).map(|_| (0..3).map(|_| 2.0 * random.f32() - 1.0).sum());
    Matrix::on_host(rows, columns, values.collect())
}

fn copy(matrix: &Matrix) -> Matrix {
    Matrix::on_host(matrix.rows(), matrix.columns(), matrix.host().to_vec())
}

/// The Hessians of two samples of inputs that have a few strong directions and uneven columns.
fn correlated_hessians(cpu: &Cpu, random: &mut Rng, columns: usize) -> [Matrix; 2] {
    let directions = noise(random, columns, 24);
    let sizes: Vec<f32> = (0..columns).map(|_| (2.0 * random.f32()).exp()).collect();
    [0; 2].map(|_| {
        let mut inputs = cpu.product(&noise(random, 600, 24), &directions);
        cpu.add_scaled(&mut inputs, 1.5, &noise(random, 600, columns));
        cpu.scale_columns(&mut inputs, &sizes);
        hessian_of(cpu, &inputs)
    })
}

fn hessian_of(solver: &dyn Solver, inputs: &Matrix) -> Matrix {
    let mut hessian = Matrix::host_zeros(inputs.columns(), inputs.columns());
    solver.add_hessian(&mut hessian, inputs);
    hessian
}

/// The bound is for `f32` sums of some hundred terms.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let error: f64 = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    assert!(error <= 1e-10 * size, "squared error {error} against {size}");
}

fn relative_error(weights: &Matrix, dtype: DType, bytes: &[u8], importance: Option<&Matrix>) -> f64 {
    let size = |matrix| Reference.sum_of_squares(matrix, importance).unwrap();
    size(&Reference.rounding_error(weights, dtype, bytes)) / size(weights)
}

#[test]
fn statistics_match_the_reference() {
    let run = |solver: &dyn Solver, rows, columns| {
        let random = &mut Rng::with_seed(1);
        let inputs = noise(random, rows, columns);
        let other = noise(random, rows, 7);
        let mut sums = noise(random, 1, columns);
        let mut hessian = noise(random, columns, columns);
        let mut cross = noise(random, 7, columns);
        let mut scaled = noise(random, rows, columns);
        solver.add_column_squares(&mut sums, &inputs);
        solver.add_hessian(&mut hessian, &inputs);
        solver.add_cross(&mut cross, &other, &inputs);
        solver.add_scaled(&mut scaled, -0.5, &inputs);
        solver.scale_rows(&mut scaled, noise(random, 1, rows).host());
        solver.scale_columns(&mut scaled, sums.host());
        let bytes = crate::blocks::encode_bf16(inputs.host());
        let totals = [
            solver.sum_of_squares(&cross, None),
            solver.sum_of_squares(&cross, Some(&solver.diagonal(&hessian))),
            solver.quadratic_form(&cross, &hessian),
        ];
        let derived = [solver.product(&inputs, &cross), solver.row_rms(&inputs), solver.diagonal(&hessian)];
        let totals = totals.map(|total| Matrix::on_host(1, 1, vec![total.unwrap() as f32]));
        let error = solver.rounding_error(&inputs, DType::Bf16, &bytes);
        [sums, hessian, cross, scaled, error].into_iter().chain(derived).chain(totals).collect::<Vec<_>>()
    };
    for (rows, columns) in [(0, 5), (1, 1), (130, 37), (70, 1001)] {
        let expected = run(&Reference, rows, columns);
        for cpu in Cpu::every_variant(2) {
            for (found, expected) in run(&cpu, rows, columns).iter().zip(&expected) {
                assert_close(found.host(), expected.host());
            }
        }
    }
}

#[test]
fn solving_undoes_the_regularized_hessian() {
    let random = &mut Rng::with_seed(2);
    let cpus = Cpu::every_variant(2);
    let regularization = Regularization { shrink: 0.3, damping: 0.05 };
    let plain = [(1, &[][..]), (43, &[]), (96, &[DType::Q4_0]), (512, &[DType::Q3K, DType::Iq4Nl])];
    for (size, dtypes) in plain.into_iter().chain([(640, &[DType::Trellis3][..])]) {
        let [hessian, _] = correlated_hessians(&cpus[0], random, size);
        let mean = Reference.diagonal(&hessian).host().iter().sum::<f32>() / size as f32;
        let entry = |i: usize, j: usize| {
            let value = hessian.host_row(i.max(j))[i.min(j)];
            if i == j { value + 0.05 * mean } else { 0.7 * value }
        };
        let regularized = Matrix::on_host(size, size, (0..size * size).map(|at| entry(at / size, at % size)).collect());
        let unknown = noise(random, 37, size);
        let known = Reference.product(&unknown, &regularized);
        for solver in cpus.iter().map(|cpu| cpu as &dyn Solver).chain([&Reference as &dyn Solver]) {
            let factor = solver.factorize(&hessian, dtypes, regularization).unwrap();
            assert_eq!(factor.damping(), 0.05);
            assert_close(solver.solve(&known, &factor).host(), unknown.host());
        }
    }
}

#[test]
fn rounding_is_as_good_as_the_bits_allow_and_improves_with_effort() {
    let weights = noise(&mut Rng::with_seed(3), 19, 512);
    for cpu in Cpu::every_variant(1) {
        for dtype in grid_types() {
            let [quick, normal, thorough] = [Search::Quick, Search::Normal, Search::Thorough].map(|search| {
                relative_error(&weights, dtype, &cpu.round(&weights, dtype, None, search).unwrap(), None)
            });
            // Levels spread evenly over the ±2.3 that 32 such values span leave this much.
            let even = (4.6 / f64::from(1 << dtype.grid().unwrap().code_bits)).powi(2) / 12.0;
            assert!(thorough < normal && normal < quick && quick < even, "{dtype}: {thorough} {normal} {quick} {even}");
        }
    }
}

#[test]
fn importance_moves_the_error_to_unimportant_columns() {
    let cpu = Cpu::new(1);
    let random = &mut Rng::with_seed(4);
    let weights = noise(random, 16, 512);
    let importance = Matrix::on_host(1, 512, (0..512).map(|_| (8.0 * random.f32()).exp()).collect());
    for dtype in grid_types() {
        let [blind, informed] = [None, Some(&importance)].map(|given| {
            relative_error(
                &weights,
                dtype,
                &cpu.round(&weights, dtype, given, Search::Normal).unwrap(),
                Some(&importance),
            )
        });
        assert!(informed < 0.85 * blind, "{dtype}: {informed} against {blind}");
    }
}

#[test]
fn feedback_beats_plain_rounding_on_inputs_it_has_not_seen() {
    let random = &mut Rng::with_seed(5);
    let cpus = Cpu::every_variant(2);
    for columns in [352, 512] {
        let [hessian, unseen] = correlated_hessians(&cpus[0], random, columns);
        let weights = noise(random, 21, columns);
        let dtypes: Vec<DType> = grid_types().filter(|dtype| dtype.fits(columns)).collect();
        let output_error = |dtype, bytes: Vec<u8>| {
            cpus[0].quadratic_form(&cpus[0].rounding_error(&weights, dtype, &bytes), &unseen).unwrap()
        };
        for solver in cpus.iter().map(|cpu| cpu as &dyn Solver).chain([&Reference as &dyn Solver]) {
            let factor = solver.factorize(&hessian, &dtypes, Regularization::default()).unwrap();
            for &dtype in &dtypes {
                let plain = cpus[0].round(&weights, dtype, Some(&solver.diagonal(&hessian)), Search::Normal).unwrap();
                let fed = solver.round_gptq(&weights, dtype, &factor, Search::Normal).unwrap();
                let ratio = output_error(dtype, fed) / output_error(dtype, plain);
                assert!(ratio < 0.4, "{dtype} at {columns} columns: {ratio}");
            }
        }
    }
}

#[test]
fn threads_and_slabs_do_not_change_the_bytes() {
    let random = &mut Rng::with_seed(6);
    let [hessian, _] = correlated_hessians(&Cpu::new(1), random, 768);
    let weights = noise(random, 50, 768);
    let run = |threads, slab_rows: usize, in_fixed_point| {
        let cpu = Cpu { in_fixed_point, ..Cpu::new(threads) };
        let mut results = Vec::new();
        let factor = cpu.factorize(&hessian, &Vec::from_iter(grid_types()), Regularization::default()).unwrap();
        for dtype in DType::made().filter(|dtype| !dtype.is_trellis()) {
            let [mut plain, mut fed] = [Vec::new(), Vec::new()];
            for slab in weights.host().chunks(slab_rows * 768) {
                let mut slab = Matrix::on_host(slab.len() / 768, 768, slab.to_vec());
                let correction = cpu.solve(&slab, &factor);
                cpu.add_scaled(&mut slab, 1e4, &correction);
                plain.extend(cpu.round(&slab, dtype, Some(&cpu.diagonal(&hessian)), Search::Normal).unwrap());
                fed.extend(cpu.round_gptq(&slab, dtype, &factor, Search::Normal).unwrap());
            }
            results.extend([plain, fed]);
        }
        (results, cpu.quadratic_form(&weights, &hessian).unwrap(), cpu.sum_of_squares(&weights, None).unwrap())
    };
    for in_fixed_point in [false, true] {
        let expected = run(1, 50, in_fixed_point);
        assert!(run(2, 50, in_fixed_point) == expected && run(3, 23, in_fixed_point) == expected);
    }
}

/// Rows 0 and 1 are zero or too small for any type; row 2 is ordinary, and the others are extreme.
fn awkward_weights(random: &mut Rng) -> Matrix {
    let mut weights = noise(random, 12, 512);
    Reference.scale_rows(&mut weights, &[0.0, 1e-12, 1.0, 1e-42, 1e-7, 1e-5, 1e6, 1e30, 1.0, 0.0, 0.0, 0.0]);
    let values = weights.host_mut();
    (values[8 * 512 + 3], values[8 * 512 + 300], values[9 * 512 + 77]) = (f32::MAX, -1e12, 0.5);
    values[10 * 512..].fill(0.25);
    values[11 * 512..].fill(-0.25);
    weights
}

#[test]
fn awkward_weights_and_inputs_give_finite_blocks() {
    let cpu = Cpu::new(1);
    let random = &mut Rng::with_seed(7);
    let weights = awkward_weights(random);
    let scaled = |random: &mut Rng, rows, factor: fn(usize) -> f32| {
        let mut inputs = noise(random, rows, 512);
        cpu.scale_columns(&mut inputs, &(0..512).map(factor).collect::<Vec<_>>());
        hessian_of(&cpu, &inputs)
    };
    let hessians = [
        scaled(random, 0, |_| 1.0),
        scaled(random, 1, |_| 1.0),
        scaled(random, 40, |_| 1e-21),
        scaled(random, 40, |column| if column % 50 == 0 { 1e15 } else { 1e5 }),
        scaled(random, 40, |column| if column < 300 { 0.0 } else { 1.0 }),
    ];
    for (hessian, shrink, damping) in hessians.iter().flat_map(|hessian| [(hessian, 0.25, 0.01), (hessian, 0.0, 0.0)]) {
        let factor = cpu.factorize(hessian, &Vec::from_iter(grid_types()), Regularization { shrink, damping }).unwrap();
        for dtype in grid_types() {
            let plain = cpu.round(&weights, dtype, Some(&cpu.diagonal(hessian)), Search::Normal).unwrap();
            for bytes in [plain, cpu.round_gptq(&weights, dtype, &factor, Search::Normal).unwrap()] {
                let values = decode(dtype, &bytes);
                assert!(values.iter().all(|value| value.is_finite()), "{dtype}");
                assert!(values[..2 * 512].iter().all(|&value| value == 0.0), "{dtype}");
            }
        }
    }
}

#[test]
fn extreme_rows_come_as_close_as_the_type_reaches() {
    let weights = awkward_weights(&mut Rng::with_seed(8));
    for (cpu, dtype) in Cpu::every_variant(1).iter().flat_map(|cpu| grid_types().map(move |dtype| (cpu, dtype))) {
        let values = decode(dtype, &cpu.round(&weights, dtype, None, Search::Thorough).unwrap());
        for (row, limit) in [(2, 0.1), (5, 0.1), (9, 1e-3), (10, 1e-5), (11, 1e-5)] {
            let found = &values[row * 512..][..512];
            let expected = weights.host_row(row);
            let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let size: f32 = expected.iter().map(|value| value * value).sum();
            // `iq4` has no level for zero, so a lone weight takes its group with it.
            let limit = if row == 9 && dtype.name().starts_with("iq4") { 3e-3 } else { limit };
            assert!(error < limit * size, "{dtype}, row {row}: {}", error / size);
        }
        assert!(values[8 * 512 + 3] >= 65_504.0 && values[8 * 512 + 300] <= -65_504.0, "{dtype}");
    }
}

#[test]
fn values_that_the_type_can_hold_come_back_exactly() {
    let cpu = Cpu::new(1);
    let random = &mut Rng::with_seed(9);
    for dtype in [DType::Q8_0, DType::Q5_0, DType::Q4_0, DType::Iq4Nl] {
        let grid = dtype.grid().unwrap();
        let mut values = vec![0.0; 640];
        for values in values.chunks_exact_mut(32) {
            let mut block = Block { d: half::f16::from_f32(random.f32() - 0.5), ..Block::default() };
            block.codes[1..].fill_with(|| random.u8(..) >> (8 - grid.code_bits));
            block.decode(&grid, values);
        }
        let weights = Matrix::on_host(5, 128, values);
        assert_eq!(decode(dtype, &cpu.round(&weights, dtype, None, Search::Normal).unwrap()), weights.host());
    }
}

#[test]
fn a_hessian_of_zeros_means_no_feedback_and_solves_to_zero() {
    let cpu = Cpu::new(1);
    let weights = noise(&mut Rng::with_seed(10), 16, 256);
    let factor = cpu.factorize(&Matrix::host_zeros(256, 256), &[DType::Q4K], Regularization::default()).unwrap();
    assert!(cpu.solve(&weights, &factor).host().iter().all(|&value| value == 0.0));
    let fed = cpu.round_gptq(&weights, DType::Q4K, &factor, Search::Normal).unwrap();
    let plain = cpu.round(&weights, DType::Q4K, None, Search::Normal).unwrap();
    let ratio = relative_error(&weights, DType::Q4K, &fed, None) / relative_error(&weights, DType::Q4K, &plain, None);
    assert!((ratio - 1.0).abs() < 1e-3, "{ratio}");
}

#[test]
fn damping_grows_until_the_factorization_succeeds() {
    // Its eigenvalues are 2.5 and -0.5.
    let indefinite = Matrix::on_host(2, 2, vec![1.0, 0.0, 1.5, 1.0]);
    for solver in [&Cpu::new(1) as &dyn Solver, &Reference] {
        let factor = solver.factorize(&indefinite, &[], Regularization { shrink: 0.0, damping: 0.01 }).unwrap();
        assert!((factor.damping() - 1.0).abs() < 1e-5, "{}", factor.damping());
    }
}

#[test]
fn a_nan_is_an_error_that_says_where() {
    let cpu = Cpu::new(1);
    let good = noise(&mut Rng::with_seed(11), 32, 32);
    let mut bad = copy(&good);
    bad.host_mut()[33] = f32::NAN;
    let place =
        |error: Option<qconv_error::Error>| error.unwrap().message.replace("a NaN or an infinity appeared in the ", "");
    assert_eq!(place(cpu.round(&bad, DType::Q8_0, None, Search::Quick).err()), "weights");
    assert_eq!(place(cpu.round(&good, DType::Q8_0, Some(&cpu.diagonal(&bad)), Search::Quick).err()), "importance");
    assert_eq!(place(cpu.factorize(&bad, &[], Regularization::default()).err()), "input statistics");
}

#[test]
#[should_panic(expected = "made for other types")]
fn a_factor_refuses_a_type_whose_groups_it_may_have_split() {
    let cpu = Cpu::new(1);
    let zeros = Matrix::host_zeros(256, 256);
    let factor = cpu.factorize(&zeros, &[DType::Q4K], Regularization::default()).unwrap();
    let _ = cpu.round_gptq(&zeros, DType::Q6K, &factor, Search::Quick);
}
