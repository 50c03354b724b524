use super::*;
use crate::blocks::decode_matrix;

fn trellis_types() -> impl Iterator<Item = DType> {
    DType::ALL.into_iter().filter(|dtype| dtype.is_trellis())
}

fn normal(random: &mut Rng, rows: usize, columns: usize) -> Matrix {
    let sample = |_| (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
    Matrix::on_host(rows, columns, (0..rows * columns).map(sample).collect())
}

#[test]
fn every_rate_comes_within_one_and_a_half_decibels_of_the_bound_and_improves_with_effort() {
    let cpu = Cpu::new(2);
    let weights = normal(&mut Rng::with_seed(1), 32, 832);
    for dtype in trellis_types() {
        let [quick, normal, thorough] = [Search::Quick, Search::Normal, Search::Thorough]
            .map(|search| relative_error(&weights, dtype, &cpu.round(&weights, dtype, None, search).unwrap(), None));
        let bound = 0.25f64.powi(dtype.trellis().unwrap().bits as i32);
        assert!(thorough < normal && normal < quick && normal < 1.41 * bound, "{dtype}: {thorough} {normal} {quick}");
        assert!((normal / dtype.usual_error() - 1.0).abs() < 0.05, "{dtype}: {normal}");
    }
}

#[test]
fn outliers_and_uneven_rows_cost_little() {
    let cpu = Cpu::new(1);
    let random = &mut Rng::with_seed(2);
    let mut weights = normal(random, 32, 576);
    cpu.scale_rows(&mut weights, &Vec::from_iter((0..32).map(|_| 1e-3 * (2.0 * random.f32()).exp())));
    cpu.scale_columns(&mut weights, &Vec::from_iter((0..576).map(|column| if column % 100 == 7 { 12.0 } else { 1.0 })));
    let dtype = DType::Trellis4;
    let error = relative_error(&weights, dtype, &cpu.round(&weights, dtype, None, Search::Normal).unwrap(), None);
    assert!(error < 1.05 * dtype.usual_error(), "{error}");
}

#[test]
fn an_imatrix_helps_and_a_hessian_helps_more_on_inputs_it_has_not_seen() {
    let cpu = Cpu::new(2);
    let random = &mut Rng::with_seed(3);
    for (columns, dtype) in [(192, DType::Trellis2), (576, DType::Trellis4)] {
        let [hessian, unseen] = correlated_hessians(&cpu, random, columns);
        let weights = normal(random, 32, columns);
        let factor = cpu.factorize(&hessian, &[dtype], Regularization::default()).unwrap();
        let [blind, informed, fed] = [
            cpu.round(&weights, dtype, None, Search::Normal),
            cpu.round(&weights, dtype, Some(&cpu.diagonal(&hessian)), Search::Normal),
            cpu.round_gptq(&weights, dtype, &factor, Search::Normal),
        ]
        .map(|bytes| cpu.quadratic_form(&cpu.rounding_error(&weights, dtype, &bytes.unwrap()), &unseen).unwrap());
        assert!(informed < 0.8 * blind && fed < 0.5 * informed, "{dtype}: {blind} {informed} {fed}");
    }
}

#[test]
fn threads_slabs_and_instruction_sets_do_not_change_the_bytes() {
    let random = &mut Rng::with_seed(4);
    let [hessian, _] = correlated_hessians(&Cpu::new(1), random, 320);
    let weights = normal(random, 48, 320);
    let dtype = DType::Trellis3;
    let run = |cpu: &Cpu, slab_rows: usize| {
        let factor = cpu.factorize(&hessian, &[dtype], Regularization::default()).unwrap();
        let slabs =
            || weights.host().chunks(slab_rows * 320).map(|slab| Matrix::on_host(slab.len() / 320, 320, slab.to_vec()));
        let plain =
            slabs().flat_map(|slab| cpu.round(&slab, dtype, Some(&cpu.diagonal(&hessian)), Search::Normal).unwrap());
        let fed = slabs().flat_map(|slab| cpu.round_gptq(&slab, dtype, &factor, Search::Normal).unwrap());
        Vec::from_iter(plain.chain(fed))
    };
    for alike in Cpu::every_variant(3).chunk_by(|a, b| a.has_fma() == b.has_fma()) {
        let expected = run(&Cpu::on(alike[0].isa, 1), 48);
        assert!(alike.iter().all(|cpu| run(cpu, 32) == expected));
    }
    let [one, several] = [1, 3].map(|threads| Cpu { in_fixed_point: true, ..Cpu::new(threads) });
    assert!(run(&one, 48) == run(&several, 16));
}

#[test]
fn awkward_weights_and_inputs_give_finite_values_and_spare_the_rows_beside_them() {
    let cpu = Cpu::new(1);
    let random = &mut Rng::with_seed(5);
    let weights = Matrix::on_host(16, 512, [awkward_weights(random).host(), normal(random, 4, 512).host()].concat());
    for size in [0.0, 1e-21, 1e15] {
        let mut inputs = noise(random, 40, 512);
        cpu.scale_columns(
            &mut inputs,
            &Vec::from_iter((0..512).map(|column| if column % 50 == 0 { size } else { size / 1e10 })),
        );
        let hessian = hessian_of(&cpu, &inputs);
        for dtype in [DType::Trellis1, DType::Trellis6] {
            let factor = cpu.factorize(&hessian, &[dtype], Regularization { shrink: 0.0, damping: 0.0 }).unwrap();
            let plain = cpu.round(&weights, dtype, Some(&cpu.diagonal(&hessian)), Search::Normal).unwrap();
            for bytes in [plain, cpu.round_gptq(&weights, dtype, &factor, Search::Normal).unwrap()] {
                let values = decode_matrix(dtype, 512, &bytes);
                assert!(values.iter().all(|value| value.is_finite()), "{dtype}");
                assert!(values[..2 * 512].iter().all(|&value| value == 0.0), "{dtype}");
            }
        }
    }
    let dtype = DType::Trellis4;
    let errors = cpu.rounding_error(&weights, dtype, &cpu.round(&weights, dtype, None, Search::Normal).unwrap());
    let [errors, sizes] = [&errors, &weights].map(|matrix| cpu.row_rms(matrix));
    for row in [2, 5, 9, 10, 15] {
        assert!(errors.host()[row] < 0.15 * sizes.host()[row], "row {row}");
    }
}
