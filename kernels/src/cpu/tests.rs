//! The test of equal bits: every instruction set gives the same as plain arrays that round a multiply-add as it does.
//! It needs no other crate, so it is quick to run on an emulated processor. The doctor's checks hold the kernels
//! against the reference.

use fastrand::Rng;

use super::simd::portable::IMITATES_FMA;
use super::simd::{Isa, Simd, dispatch};
use crate::{
    AttentionInputs, AttentionShape, Cpu, DType, DeltaInputs, DeltaShape, Inference, KvType, Matrix, Precision, Solver,
    Span, WeightShape,
};
use crate::{blocks, trellis};

fn assert_same_bits(name: &str, compute: impl Fn(&Cpu, &mut Rng) -> Vec<Matrix>) {
    let bits = |cpu: &Cpu| -> Vec<u32> {
        let outputs = compute(cpu, &mut Rng::with_seed(1));
        assert!(outputs.iter().flat_map(Matrix::host).all(|value| value.is_finite()), "{name} on {}", cpu.name());
        outputs.iter().flat_map(Matrix::host).map(|value| value.to_bits()).collect()
    };
    let mut variants = Cpu::every_variant(1);
    let plain = variants.pop().unwrap();
    for alike in variants.chunk_by(|a, b| a.has_fma() == b.has_fma()) {
        IMITATES_FMA.set(alike[0].has_fma());
        let expected = bits(&plain);
        for cpu in alike {
            assert!(bits(cpu) == expected, "{name} on {}", cpu.name());
            println!("{name} agrees on {}", cpu.instruction_set());
        }
    }
}

fn random_matrix(random: &mut Rng, rows: usize, columns: usize) -> Matrix {
    Matrix::on_host(rows, columns, (0..rows * columns).map(|_| random.f32() * 2.0 - 1.0).collect())
}

/// Half of the blocks repeat one byte, which gives the extreme codes in long runs.
fn random_weights(random: &mut Rng, dtype: DType, rows: usize, columns: usize) -> Vec<u8> {
    if !dtype.is_quantized() {
        return blocks::encode(dtype, random_matrix(random, rows, columns).host());
    }
    let mut bytes = vec![0; rows * dtype.row_bytes(columns)];
    for bytes in bytes.chunks_exact_mut(dtype.block_bytes()) {
        // A trellis type's lowest level takes zeros in the row above too.
        match random.choice([0, 0, 0xff, 0x7f, 0x80]).filter(|_| random.bool()) {
            Some(byte) => bytes.fill(byte),
            None => random.fill(bytes),
        }
        blocks::set_scales(dtype, bytes, random.f32(), random.f32());
    }
    bytes
}

#[test]
fn linear_layers_agree_even_where_integer_sums_are_largest() {
    for dtype in DType::ALL {
        let shape = WeightShape::dense(70usize.next_multiple_of(dtype.tile_rows()), 768);
        assert_same_bits(&dtype.to_string(), |cpu, random| {
            let bytes = random_weights(random, dtype, shape.rows, shape.columns);
            let weights = cpu.load(shape, dtype, Precision::Reduced, &bytes).unwrap();
            let product = |rows| {
                let mut input = random_matrix(random, rows, shape.columns);
                input.host_mut()[..256].fill(1.0);
                input.host_mut()[256..512].fill(-1.0);
                if dtype.is_trellis() {
                    trellis::unrotate(&mut input.host_mut()[..512]);
                }
                cpu.linear(&input, &[&weights])
            };
            [1, 2, 7, 15, 36].into_iter().flat_map(product).collect()
        });
    }
}

#[test]
fn attention_agrees() {
    let shape = AttentionShape { heads: 2, kv_heads: 1, head_size: 64, gated: true };
    let pages = Vec::from_iter(0..17);
    for kv_type in KvType::ALL {
        assert_same_bits(&format!("attention in {kv_type:?}"), |cpu, random| {
            let mut cache = cpu.kv_cache(shape, kv_type, pages.len()).unwrap();
            let attend = |(start, rows)| {
                let [query, key, value, rotary] = &[256, 64, 64, 32].map(|width| random_matrix(random, rows, width));
                let norms = None;
                let adjacent_pairs = false;
                let inputs =
                    AttentionInputs { query, key, value, norms, eps: 0.0, rotary, adjacent_pairs, first_key: 0 };
                cpu.attention(&inputs, &mut cache, &[Span { rows, start, pages: &pages, slot: 0, tentative: 0 }])
            };
            [(0, 260), (260, 1), (261, 4)].map(attend).into()
        });
    }
}

#[test]
fn delta_net_agrees() {
    let shape = DeltaShape { key_heads: 1, value_heads: 2, head_size: 64, conv_kernel: 4 };
    assert_same_bits("DeltaNet", |cpu, random| {
        let [conv, norm] = &[(4, shape.channels()), (1, 64)].map(|(rows, width)| random_matrix(random, rows, width));
        let [qkv, gate, alpha, beta] = &[shape.channels(), 128, 2, 2].map(|width| random_matrix(random, 9, width));
        let rates = &Matrix::on_host(1, 2, vec![-0.1, -1.0]);
        let inputs = DeltaInputs { qkv, gate, alpha, beta, conv, decay_rate: rates, dt_bias: rates, norm, eps: 1e-6 };
        let span = Span { rows: 9, start: 0, pages: &[], slot: 0, tentative: 3 };
        vec![cpu.delta_net(&inputs, &mut cpu.recurrent_cache(shape, 1).unwrap(), &[span])]
    });
}

#[test]
fn fixed_point_products_agree_even_where_integer_sums_are_largest() {
    assert_same_bits("a fixed-point product", |cpu, random| {
        let cpu = Cpu { in_fixed_point: true, ..Cpu::on(cpu.isa, 1) };
        let [left, right] = &[81, 70].map(|width| {
            let mut factor = random_matrix(random, 300, width);
            factor.host_mut()[..128 * width].fill(-1.0);
            factor
        });
        let mut sums = random_matrix(random, 81, 70);
        cpu.add_cross(&mut sums, left, right);
        vec![sums]
    });
}

#[test]
fn every_f16_widens_exactly() {
    let all = Vec::from_iter(0..=u16::MAX);
    for isa in Isa::available() {
        for halves in all.as_chunks::<16>().0 {
            let found = dispatch!(isa, |simd| simd.unload(simd.widen_f16(bytemuck::cast_ref(halves))));
            for (found, expected) in found.iter().zip(halves.map(|bits| half::f16::from_bits(bits).to_f32())) {
                let are_nan = found.is_nan() && expected.is_nan();
                assert!(are_nan || found.to_bits() == expected.to_bits(), "{expected} on {isa:?}");
            }
        }
    }
}
