use std::ops::Range;

use fastrand::Rng;
use qconv_kernels::{
    AttentionInputs, AttentionShape, Cpu, DeltaInputs, DeltaShape, Device, KvCache, KvType, Matrix, RecurrentCache,
    Span,
};

use crate::{EXACT, agree, random_matrix, rows_of};

const TOKENS: usize = 300;

/// A sequence's projections, from which any stretch can be run.
struct Attention {
    shape: AttentionShape,
    /// Query, key, value, rotary table.
    rows: [Matrix; 4],
    norm: Matrix,
    pages: Vec<u32>,
    first_key: usize,
}

impl Attention {
    fn new(device: &dyn Device, shape: AttentionShape, first_key: usize) -> Self {
        let (random, kv) = (&mut Rng::with_seed(1), shape.kv_heads * shape.head_size);
        let query = shape.heads * shape.head_size * if shape.gated { 2 } else { 1 };
        let rows = [query, kv, kv, 16].map(|columns| random_matrix(device, random, TOKENS, columns));
        Self {
            shape,
            rows,
            norm: random_matrix(device, random, 1, shape.head_size),
            pages: (0..19).rev().collect(),
            first_key,
        }
    }

    fn run(&self, device: &dyn Device, cache: &mut KvCache, range: Range<usize>) -> Vec<f32> {
        let [query, key, value, rotary] = &self.rows.each_ref().map(|matrix| rows_of(device, matrix, range.clone()));
        let (norms, adjacent_pairs) = (self.shape.gated.then_some((&self.norm, &self.norm)), !self.shape.gated);
        let inputs =
            AttentionInputs { query, key, value, norms, eps: 1e-6, rotary, adjacent_pairs, first_key: self.first_key };
        let span = Span { rows: range.len(), start: range.start, pages: &self.pages, slot: 0, tentative: 0 };
        device.download(&device.attention(&inputs, cache, &[span])).unwrap()
    }
}

const ATTENTION_SHAPES: [(AttentionShape, usize); 2] = [
    (AttentionShape { heads: 3, kv_heads: 1, head_size: 80, gated: true }, 1),
    (AttentionShape { heads: 2, kv_heads: 2, head_size: 16, gated: false }, 0),
];

#[test]
fn attention_matches_for_every_cache_type() {
    // The two devices' keys differ in the last bit, which now and then flips the rounding of a stored value.
    for (kv_type, limit) in [(KvType::F32, EXACT), (KvType::Bf16, 1e-8), (KvType::Q8, 1e-8)] {
        for (shape, first) in ATTENTION_SHAPES {
            agree(&format!("{kv_type:?} {shape:?}"), limit, |device| {
                let mut cache = device.kv_cache(shape, kv_type, 19).unwrap();
                Attention::new(device, shape, first).run(device, &mut cache, first..TOKENS)
            });
        }
    }
}

#[test]
fn attention_is_bit_identical_however_it_is_chunked_and_whatever_the_pages_held() {
    let cases = [KvType::F32, KvType::Bf16, KvType::Q8].map(|kv_type| ATTENTION_SHAPES.map(|shape| (kv_type, shape)));
    for cpu in &Cpu::every_variant(2) {
        for &(kv_type, (shape, first)) in cases.as_flattened() {
            let (case, mut poison) = (Attention::new(cpu, shape, first), Attention::new(cpu, shape, 0));
            let mut cache = cpu.kv_cache(shape, kv_type, 19).unwrap();
            let whole = case.run(cpu, &mut cache, first..TOKENS);
            let width = poison.rows[2].columns();
            poison.rows[2] = cpu.upload(TOKENS, width, vec![f32::INFINITY; TOKENS * width]);
            assert!(poison.run(cpu, &mut cache, 0..TOKENS).iter().all(|value| value.is_nan()));
            let cuts = [first, 2, 11, 254, 258, 259, 290, 299, TOKENS];
            let chunked: Vec<f32> = cuts.windows(2).flat_map(|cut| case.run(cpu, &mut cache, cut[0]..cut[1])).collect();
            assert!(chunked == whole, "{kv_type:?} {shape:?} on {}", cpu.name());
        }
    }
}

const DELTA: DeltaShape = DeltaShape { key_heads: 2, value_heads: 6, head_size: 64, conv_kernel: 4 };

/// Runs rows of one fixed random sequence. Each span is its slot, its rows and its tentative count.
fn delta_net(device: &dyn Device, cache: &mut RecurrentCache, spans: &[(usize, Range<usize>, usize)]) -> Vec<f32> {
    let (random, heads) = (&mut Rng::with_seed(2), DELTA.value_heads);
    let rows = [DELTA.channels(), heads * DELTA.head_size, heads, heads].map(|columns| {
        rows_of(device, &random_matrix(device, random, 30, columns), spans.iter().flat_map(|span| span.1.clone()))
    });
    let [qkv, gate, alpha, beta] = &rows;
    let inputs = DeltaInputs {
        qkv,
        gate,
        alpha,
        beta,
        conv: &random_matrix(device, random, 4, DELTA.channels()),
        decay_rate: &device.upload(1, heads, vec![-0.01, -0.1, -0.5, -1.0, -4.0, -200.0]),
        dt_bias: &random_matrix(device, random, 1, heads),
        norm: &random_matrix(device, random, 1, DELTA.head_size),
        eps: 1e-6,
    };
    let span = |(slot, rows, tentative): &(usize, Range<usize>, usize)| Span {
        rows: rows.len(),
        start: rows.start,
        pages: &[],
        slot: *slot,
        tentative: *tentative,
    };
    device.download(&device.delta_net(&inputs, cache, &spans.iter().map(span).collect::<Vec<_>>())).unwrap()
}

#[test]
fn delta_net_matches_and_rolls_back_exactly() {
    agree("delta net", EXACT, |device| {
        let (cache, width) = (&mut device.recurrent_cache(DELTA, 3).unwrap(), DELTA.value_heads * DELTA.head_size);
        let whole = delta_net(device, cache, &[(1, 0..30, 0)]);
        let (random, mut slot, mut done) = (&mut Rng::with_seed(3), 1, 0);
        while done < 24 {
            let (rows, beside) = (random.usize(1..6), random.usize(1..4));
            let tentative = random.usize(0..rows);
            let found = delta_net(device, cache, &[(0, 0..beside, 0), (slot, done..done + rows, tentative)]);
            assert!(
                found[beside * width..] == whole[done * width..][..rows * width],
                "after {done} on {}",
                device.name()
            );
            let accepted = random.usize(0..=tentative);
            if accepted > 0 {
                device.accept(cache, slot, accepted);
            }
            device.copy_slot(cache, slot, 3 - slot);
            (slot, done) = (3 - slot, done + rows - tentative + accepted);
        }
        whole
    });
}
