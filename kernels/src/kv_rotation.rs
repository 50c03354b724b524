//! The randomized Hadamard transform of a `q4` cache, after QuaRot (Ashkboos et al. 2024, arXiv:2404.00456).
//!
//! It spreads a few large dimensions over all, so that they do not take a run's few levels for themselves. It is
//! orthogonal: queries are rotated like keys, which keeps the scores, and the weighted sum of values is rotated back.

use crate::KvType;
use crate::trellis::butterfly;

/// Dimension `d` is negated if bit `d % 32` is set.
pub const SIGNS: u32 = 0x0444_3166;

/// Of each run of this many dimensions, which is a power of two.
#[derive(Clone, Copy, Debug)]
pub struct KvRotation(pub usize);

impl KvRotation {
    /// Keys have a few very large dimensions, so they are mixed as widely as the head allows.
    pub fn of_keys(kv_type: KvType, head_size: usize) -> Option<Self> {
        (kv_type == KvType::Q4).then_some(Self(1 << head_size.trailing_zeros()))
    }

    /// No wider than a warp, which can then undo it alone.
    pub fn of_values(kv_type: KvType, head_size: usize) -> Option<Self> {
        Self::of_keys(kv_type, head_size).map(|Self(run)| Self(run.min(32)))
    }

    pub(crate) fn rotate(self, head: &mut [f32]) {
        self.flip(head);
        self.hadamard(head);
    }

    pub(crate) fn unrotate(self, head: &mut [f32]) {
        self.hadamard(head);
        self.flip(head);
    }

    fn flip(self, head: &mut [f32]) {
        let factor = 1.0 / (self.0 as f32).sqrt();
        for (dim, value) in head.iter_mut().enumerate() {
            *value *= if SIGNS >> (dim % 32) & 1 == 1 { -factor } else { factor };
        }
    }

    fn hadamard(self, head: &mut [f32]) {
        for distance in (0..self.0.ilog2()).map(|stage| 1 << stage) {
            for pair in head.chunks_exact_mut(2 * distance) {
                let (low, high) = pair.split_at_mut(distance);
                butterfly(low, high);
            }
        }
    }
}
