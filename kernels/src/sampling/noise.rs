//! Gumbel noise that is a function of seed, position and token.
//!
//! A token's noise is `-ln(t)` for an exponential waiting time `t`. The times of a block of tokens are made earliest
//! first: the earliest of `n` is exponential with rate `n` and falls on any of them, and the others, having no memory,
//! each wait another exponential time. They are independent all the same, and the earliest bounds the whole block's
//! noise, so tokens that cannot win are never hashed.

use crate::ROW_GROUP;

const BLOCK: u32 = 256;
const _: () = assert!((BLOCK as usize).is_multiple_of(ROW_GROUP));

/// What a random number is for. The values are part of what a seed means.
#[derive(Clone, Copy)]
enum Purpose {
    Token = 0,
    Block = 1,
    Coin = 2,
}

/// The noise of one position.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    key: u64,
}

/// What the noise of some consecutive tokens has in common.
pub struct NoiseBlock {
    /// The token with the earliest time, and that time.
    first: u32,
    time: f64,
    /// That token's noise, which no other exceeds.
    pub bound: f64,
}

impl NoiseBlock {
    pub fn holds(&self, id: u32) -> bool {
        id / BLOCK == self.first / BLOCK
    }
}

/// Output number `index` of the SplitMix64 generator.
fn mix(state: u64, index: u64) -> u64 {
    let mut bits = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Strictly between 0 and 1, from the upper 52 bits.
fn uniform(bits: u64) -> f64 {
    ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

impl Noise {
    pub fn new(seed: u64, position: usize) -> Self {
        Self { key: mix(mix(seed, 0), position as u64) }
    }

    /// All that a device needs to make the same noise.
    pub fn key(&self) -> u64 {
        self.key
    }

    fn bits(&self, purpose: Purpose, index: u32) -> u64 {
        mix(self.key, (purpose as u64) << 32 | u64::from(index))
    }

    /// A uniform number that is independent of the tokens' noise.
    pub fn coin(&self) -> f64 {
        uniform(self.bits(Purpose::Coin, 0))
    }

    pub fn block_of(&self, id: u32) -> NoiseBlock {
        let bits = self.bits(Purpose::Block, id / BLOCK);
        let time = -uniform(bits).ln() / f64::from(BLOCK);
        NoiseBlock { first: id - id % BLOCK + bits as u32 % BLOCK, time, bound: -time.ln() }
    }

    pub fn in_block(&self, block: &NoiseBlock, id: u32) -> f64 {
        if id == block.first { block.bound } else { -(block.time - uniform(self.bits(Purpose::Token, id)).ln()).ln() }
    }

    pub fn of(&self, id: u32) -> f64 {
        self.in_block(&self.block_of(id), id)
    }
}
