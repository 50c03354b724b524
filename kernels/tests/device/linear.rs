use fastrand::Rng;
use half::f16;
use qconv_kernels::blocks::{self, Block};
use qconv_kernels::{Cpu, DType, Device, Precision, WeightShape, Weights};

use crate::{EXACT, agree, random_matrix, random_values, rows_of};

/// Block types get random bits everywhere but in their two scales, so every code and extreme appears.
fn random_weights(
    device: &dyn Device,
    random: &mut Rng,
    shape: WeightShape,
    dtype: DType,
    precision: Precision,
) -> Weights {
    let count = shape.experts * shape.rows * shape.columns;
    let bytes = match dtype {
        DType::F32 => blocks::encode_f32(&random_values(random, count)),
        DType::Bf16 => blocks::encode_bf16(&random_values(random, count)),
        _ => {
            let (mut bytes, mut block) = (vec![0; dtype.row_bytes(count)], Block::default());
            random.fill(&mut bytes);
            for bytes in bytes.chunks_mut(dtype.block_bytes()) {
                block.read(dtype, bytes);
                (block.d, block.dmin) = (f16::from_f32(random.f32() - 0.5), f16::from_f32(random.f32()));
                block.write(dtype, bytes);
            }
            bytes
        }
    };
    device.load(shape, dtype, precision, &bytes).unwrap()
}

fn shapes(dtype: DType) -> [WeightShape; 2] {
    let wide = if dtype.is_quantized() { 768 } else { 2306 };
    [WeightShape::dense(3, 3 * dtype.block_len()), WeightShape::dense(101, wide)]
}

#[test]
fn every_type_multiplies_as_its_decoded_weights_do() {
    for (dtype, shape) in DType::ALL.into_iter().flat_map(|dtype| shapes(dtype).map(|shape| (dtype, shape))) {
        // Rounding uniform inputs to 8 bits costs 1 / 254^2 = 1.6e-5.
        let rounded = if dtype.is_quantized() { 4e-5 } else { EXACT };
        for (precision, limit) in [(Precision::Full, EXACT), (Precision::Reduced, rounded)] {
            agree(&format!("{dtype} {shape:?} {precision:?}"), limit, |device| {
                let random = &mut Rng::with_seed(2);
                let weights = random_weights(device, random, shape, dtype, precision);
                device
                    .download(&device.linear(&random_matrix(device, random, 15, shape.columns), &[&weights])[0])
                    .unwrap()
            });
        }
    }
}

#[test]
fn integer_sums_do_not_saturate_on_inputs_that_round_exactly() {
    for dtype in DType::ALL {
        agree(dtype.name(), EXACT, |device| {
            let random = &mut Rng::with_seed(3);
            let weights = random_weights(device, random, WeightShape::dense(64, 256), dtype, Precision::Reduced);
            let signs =
                (0..3 * 256).map(|index| if index < 256 || index >= 512 && random.bool() { 127e3 } else { -127e3 });
            device.download(&device.linear(&device.upload(3, 256, signs.collect()), &[&weights])[0]).unwrap()
        });
    }
}

#[test]
fn embedding_rows_and_row_groups_come_back_from_the_panels() {
    for dtype in DType::ALL {
        let load = |device: &dyn Device, precision| {
            random_weights(device, &mut Rng::with_seed(4), WeightShape::dense(101, 512), dtype, precision)
        };
        agree(dtype.name(), 0.0, |device| {
            device.download(&device.embed(&load(device, Precision::Reduced), &[100, 0, 17, 17, 47])).unwrap()
        });
        agree(dtype.name(), EXACT, |device| {
            let input = random_matrix(device, &mut Rng::with_seed(5), 2, 512);
            device
                .download(&device.linear_groups(&input, &load(device, Precision::Full), &[5, 6, 0, 1, 2, 3, 1]))
                .unwrap()
        });
    }
}

#[test]
fn a_row_is_bit_identical_in_any_batch_and_a_nan_stays_in_its_row() {
    for (cpu, dtype) in Cpu::every_variant(2).iter().flat_map(|cpu| DType::ALL.map(|dtype| (cpu, dtype))) {
        let (random, shape) = (&mut Rng::with_seed(6), shapes(dtype)[1]);
        let weights = random_weights(cpu, random, shape, dtype, Precision::Reduced);
        let mut values = random_values(random, 24 * shape.columns);
        values[23 * shape.columns + 40] = f32::NAN;
        let input = cpu.upload(24, shape.columns, values);
        let run = |rows| cpu.download(&cpu.linear(&rows_of(cpu, &input, rows), &[&weights])[0]).unwrap();
        let together = run(0..24);
        for rows in [0..1, 3..7, 9..18, 0..23] {
            assert_eq!(run(rows.clone()), together[rows.start * shape.rows..rows.end * shape.rows], "{dtype}");
        }
        assert!(together[23 * shape.rows..].iter().all(|value| value.is_nan()), "{dtype} lost a NaN");
    }
}

#[test]
fn experts_are_routed_applied_and_combined() {
    for (dtype, limit) in [(DType::Bf16, EXACT), (DType::Q4K, 1e-4)] {
        agree(dtype.name(), limit, |device| {
            let random = &mut Rng::with_seed(7);
            let up = random_weights(
                device,
                random,
                WeightShape { experts: 5, rows: 256, columns: 256 },
                dtype,
                Precision::Reduced,
            );
            let down = random_weights(
                device,
                random,
                WeightShape { experts: 5, rows: 21, columns: 256 },
                dtype,
                Precision::Reduced,
            );
            let routing = device.route(&random_matrix(device, random, 11, 5), 2, None);
            let hidden = device.expert_linear(&random_matrix(device, random, 11, 256), &routing, &[&up]);
            let outputs = device.expert_linear(&hidden[0], &routing, &[&down]);
            let (shared, gate) = (random_matrix(device, random, 11, 21), random_matrix(device, random, 11, 1));
            device.download(&device.combine(&outputs[0], &routing, &shared, &gate)).unwrap()
        });
    }
}
