//! Paged attention.

use std::ops::Range;

use fastrand::Rng;
use qconv_error::{Result, ensure};
use qconv_kernels::{AttentionInputs, AttentionShape, Device, KvCache, KvType, Matrix, PAGE_TOKENS, Span};

use super::{Check, EXACT};
use crate::inputs::{random_matrix, random_values, rows_of};

const fn shape(heads: usize, kv_heads: usize, head_size: usize, gated: bool) -> AttentionShape {
    AttentionShape { heads, kv_heads, head_size, gated }
}

fn limit(device: &dyn Device, shape: AttentionShape, kv_type: KvType) -> f64 {
    match kv_type {
        KvType::F32 => EXACT,
        // Rounding to bf16 costs 2.7e-6. Queries and weights pay that, and so do quantized keys and values once scaled.
        _ if device.rounds_attention(shape, kv_type) => 1e-5,
        // Two devices' keys differ in the last bit, which now and then flips the rounding of a stored value.
        _ => 1e-8,
    }
}

/// Each with a position at which a KV block of keys ends. KV blocks grow with the context, up to a limit.
pub(super) const LONG: [(AttentionShape, usize); 2] = [(shape(2, 1, 256, true), 4096), (shape(1, 1, 64, true), 34_816)];

/// Each with the positions that it fills: odd sizes, and then the published models' groups of heads in every type.
pub(super) fn cases() -> Vec<(AttentionShape, KvType, Range<usize>)> {
    let ragged = shape(3, 1, 80, true);
    let smallest = shape(2, 2, 16, false);
    let mut cases = Vec::from(KvType::ALL.map(|kv_type| (ragged, kv_type, 1..70)));
    cases.extend([(smallest, KvType::F32, 0..300), (smallest, KvType::Q8, 1..40), (smallest, KvType::Q4, 1..40)]);
    cases.extend([KvType::Bf16, KvType::Q4].map(|kv_type| (shape(3, 1, 128, false), kv_type, 1..150)));
    for shape in [shape(9, 3, 64, false), shape(4, 1, 256, true), shape(12, 2, 256, true), shape(16, 1, 256, true)] {
        cases.extend(KvType::ALL.map(|kv_type| (shape, kv_type, usize::from(kv_type == KvType::Q8)..40)));
    }
    cases
}

pub(super) fn checks(device: &dyn Device) -> Vec<Check> {
    let chunked = cases().into_iter().map(|(shape, kv_type, positions)| {
        let name = format!("attention: {} / {} heads of {}, {kv_type:?}", shape.heads, shape.kv_heads, shape.head_size);
        Check::new(name, limit(device, shape, kv_type), move |device| {
            any_chunks(device, shape, kv_type, positions.clone())
        })
    });
    let long = LONG.map(|(shape, position)| {
        let name = format!("attention: the same bits at {position} tokens");
        Check::new(name, limit(device, shape, KvType::Bf16), move |device| long_context(device, shape, position - 32))
    });
    chunked.chain(long).collect()
}

/// Projections, from which any rows can be run at any place.
struct Case<'a> {
    device: &'a dyn Device,
    shape: AttentionShape,
    /// Query, key, value, rotary table.
    rows: [Matrix; 4],
    norm: Matrix,
    first_key: usize,
}

impl<'a> Case<'a> {
    /// The values reach past 65,504.
    fn new(device: &'a dyn Device, shape: AttentionShape, tokens: usize, first_key: usize) -> Self {
        let random = &mut Rng::with_seed(1);
        let kv = shape.kv_heads * shape.head_size;
        let query = shape.heads * shape.head_size * if shape.gated { 2 } else { 1 };
        let rows = [(query, 1.0), (kv, 1.0), (kv, 1e6), (16, 1.0)].map(|(columns, size)| {
            device.upload(tokens, columns, random_values(random, tokens * columns).iter().map(|x| x * size).collect())
        });
        Self { device, shape, rows, norm: random_matrix(device, random, 1, shape.head_size), first_key }
    }

    /// Each span is some of the rows, the position of the first, and the sequence's pages.
    fn run(&self, cache: &mut KvCache, spans: &[(Range<usize>, usize, &[u32])]) -> Result<Vec<f32>> {
        let device = self.device;
        let rows = spans.iter().flat_map(|span| span.0.clone());
        let [query, key, value, rotary] = &self.rows.each_ref().map(|matrix| rows_of(device, matrix, rows.clone()));
        let norms = self.shape.gated.then_some((&self.norm, &self.norm));
        let adjacent_pairs = !self.shape.gated;
        let inputs =
            AttentionInputs { query, key, value, norms, eps: 1e-6, rotary, adjacent_pairs, first_key: self.first_key };
        let spans: Vec<_> = (spans.iter())
            .map(|(rows, start, pages)| Span { rows: rows.len(), start: *start, pages, slot: 0, tentative: 0 })
            .collect();
        Ok(device.download(&device.attention(&inputs, cache, &spans))?)
    }
}

fn any_chunks(device: &dyn Device, shape: AttentionShape, kv_type: KvType, all: Range<usize>) -> Result<Vec<f32>> {
    let case = Case::new(device, shape, all.end, all.start);
    let count = all.end.div_ceil(PAGE_TOKENS) as u32;
    let pages: Vec<u32> = (0..count).rev().collect();
    let spare = [count];
    let cache = &mut device.kv_cache(shape, kv_type, pages.len() + 2)?;
    let whole = case.run(cache, &[(all.clone(), all.start, &pages)])?;

    // One page of infinities is copied over all the others.
    let mut poison = Case::new(device, shape, PAGE_TOKENS, 0);
    let width = poison.rows[2].columns();
    poison.rows[2] = device.upload(PAGE_TOKENS, width, vec![f32::INFINITY; PAGE_TOKENS * width]);
    let poisoned = poison.run(cache, &[(0..PAGE_TOKENS, 0, &[count + 1])])?;
    ensure!(poisoned.iter().all(|value| !value.is_finite()), "an infinity was lost");
    (0..=count).for_each(|page| device.copy_page(cache, count + 1, page));

    let cuts = [all.start, 2, 11, all.end - 14, all.end - 10, all.end - 9, all.end];
    let width = shape.heads * shape.head_size;
    let mut chunked = Vec::new();
    for cut in cuts.windows(2) {
        let spans = [(0..1, all.start, &spare[..]), (cut[0]..cut[1], cut[0], &pages)];
        chunked.extend(case.run(cache, &spans)?.split_off(width));
    }
    ensure!(chunked == whole, "chunks give other bits than the whole, or read what the pages held before");
    Ok(whole)
}

/// The long past is three pages, each in long runs, so that a KV block that is lost or taken twice shifts the mean.
fn long_context(device: &dyn Device, shape: AttentionShape, start: usize) -> Result<Vec<f32>> {
    let case = Case::new(device, shape, 64, 0);
    let cache = &mut device.kv_cache(shape, KvType::Bf16, 7)?;
    case.run(cache, &[(16..64, 0, &[0, 1, 2])])?;
    let pages: Vec<u32> = (0..start / PAGE_TOKENS).map(|page| page as u32 / 50 % 3).chain(3..7).collect();
    let together = case.run(cache, &[(0..64, start, &pages)])?;
    let width = shape.heads * shape.head_size;
    for rows in [32..33, 30..34, 55..64] {
        let alone = case.run(cache, &[(rows.clone(), start + rows.start, &pages)])?;
        let expected = &together[rows.start * width..rows.end * width];
        ensure!(alone == expected, "a batch of {} gives other bits than one of 64", rows.len());
    }
    Ok(together)
}
