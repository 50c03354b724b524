//! A row's logits do not depend on its batch.

use qconv_convert::synthetic::{Synthetic, tiny, tiny_moe};
use qconv_format::{Artifact, Family};
use qconv_kernels::{KvType, PAGE_TOKENS, Precision};
use qconv_model::{CacheSize, Model, Segment};

use crate::{cpu, load, rows_of};

/// After `context` tokens, takes the next token's logits in batches of several sizes: as the first row of a chunk,
/// and as one of many sequences.
fn check(model: &Model, context: usize, kv_type: KvType) {
    const SIZES: [usize; 4] = [1, 4, 9, 512];
    let device = model.device();
    let mut random = fastrand::Rng::with_seed(1);
    let tokens: Vec<u32> = (0..context + 512).map(|_| random.u32(..model.architecture().vocab_size as u32)).collect();
    let pages: Vec<u32> = (8..).take(tokens.len().div_ceil(PAGE_TOKENS)).collect();
    let mut cache = model.new_cache(CacheSize { pages: 8 + pages.len(), slots: 10, kv_type }).unwrap();
    let ours = |start: usize, rows: usize, slot| Segment {
        tokens: &tokens[start..][..rows],
        start,
        pages: &pages,
        slot,
        tentative: 0,
    };
    for start in (0..context).step_by(512) {
        model
            .forward(
                &mut cache,
                &[ours(start, 512.min(context - start), 9)],
                model.inputs(&[ours(start, 512.min(context - start), 9)]),
            )
            .unwrap();
    }
    let other_pages: Vec<[u32; 1]> = (0..8).map(|page| [page]).collect();
    let other =
        |slot: usize| Segment { tokens: &tokens[slot..=slot], start: 0, pages: &other_pages[slot], slot, tentative: 0 };
    let batches = SIZES.map(|rows| (0, rows)).into_iter().chain([(3, 1), (8, 1)]);
    let logits: Vec<Vec<u32>> = batches
        .map(|(others, rows)| {
            cache.copy_slot(9, 8);
            let segments: Vec<_> = (0..others).map(other).chain([ours(context, rows, 8)]).collect();
            let logits = model.logits(&model.forward(&mut cache, &segments, model.inputs(&segments)).unwrap());
            let row = device.download(&rows_of(device, &logits, [others])).unwrap();
            assert!(row.iter().all(|logit| logit.is_finite()));
            row.into_iter().map(f32::to_bits).collect()
        })
        .collect();
    assert!(logits.iter().all(|row| *row == logits[0]), "at a context of {context} with {kv_type:?}");
}

#[test]
fn in_small_models() {
    for (architecture, kv_type) in
        [(tiny_moe(), KvType::Bf16), (tiny(Family::Llama), KvType::Q8), (tiny(Family::Qwen35), KvType::Q4)]
    {
        check(&load(cpu(), &Synthetic::new(architecture, 1), Precision::Reduced), 300, kv_type);
    }
}

#[test]
#[ignore = "needs QCONV_SHAPED, a quantized artifact of the 0.8B shape"]
fn at_real_widths_and_a_long_context() {
    let folder = std::env::var_os("QCONV_SHAPED").expect("set QCONV_SHAPED, or use tests/run-all");
    let model = load(cpu(), &Artifact::open(folder).unwrap(), Precision::Reduced);
    check(&model, 5, KvType::Bf16);
    check(&model, 4096, KvType::Bf16);
}
