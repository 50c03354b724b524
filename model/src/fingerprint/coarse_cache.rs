//! Checks attention with a cache whose rounding is too coarse for comparing a whole model with its record.
//!
//! Four bits move a key or a value by a tenth of its size, and a model's logits by however much it amplifies that.
//! The reference rounds to the same codes, so against it a sound device is off only by what tensor cores round.

use std::collections::HashSet;

use qconv_error::Result;
use qconv_kernels::{AttentionInputs, AttentionShape, Inference, KvType, PAGE_TOKENS, Reference, Span};

use super::TOKENS;
use super::check::{TOLERANCE, distance, mismatch};
use crate::Model;
use crate::cache::Mixer;

/// Tries each device with each shape of heads that it has.
pub(super) fn check(model: &Model, kv_type: KvType) -> Result<()> {
    let mut tried = HashSet::new();
    for (device, mixer) in model.mixers() {
        let Mixer::Attention(shape) = mixer else { continue };
        if tried.insert((device.name(), shape.heads, shape.kv_heads)) {
            let expected = attend(&Reference, shape, kv_type)?;
            let off = distance(&attend(&**device, shape, kv_type)?, &expected, &expected);
            if off > TOLERANCE {
                return Err(mismatch(&device.name(), "attention with a 4-bit cache", "of the reference", off).into());
            }
        }
    }
    Ok(())
}

/// On seeded inputs, whose scores differ enough for a wrong key to matter.
fn attend(device: &dyn Inference, shape: AttentionShape, kv_type: KvType) -> Result<Vec<f32>> {
    let mut random = fastrand::Rng::with_seed(1);
    let stored = shape.kv_heads * shape.head_size;
    let widths = [shape.heads * shape.head_size * (1 + usize::from(shape.gated)), stored, stored, 2];
    let [query, key, value, rotary] = &widths
        .map(|width| device.upload(TOKENS, width, (0..TOKENS * width).map(|_| 4.0 * random.f32() - 2.0).collect()));
    let inputs =
        AttentionInputs { query, key, value, norms: None, eps: 0.0, rotary, adjacent_pairs: false, first_key: 0 };
    let pages = Vec::from_iter((0..).take(TOKENS.div_ceil(PAGE_TOKENS)));
    let cache = &mut device.kv_cache(shape, kv_type, pages.len())?;
    let span = Span { rows: TOKENS, start: 0, pages: &pages, slot: 0, tentative: 0 };
    Ok(device.download(&device.attention(&inputs, cache, &[span]))?)
}
