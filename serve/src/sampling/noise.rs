//! Gumbel noise that is a function of seed, position and token.
//!
//! A token's noise is `-ln(t)` for an exponential waiting time `t`. The times of a block of tokens are made earliest
//! first: the earliest of `n` is exponential with rate `n` and falls on any of them, and the others, having no memory,
//! each wait another exponential time. They are independent all the same, and the earliest bounds the whole block's
//! noise, so tokens that cannot win are never hashed.

use std::ops::RangeInclusive;

use qconv_kernels::ROW_GROUP;

use super::columns::Columns;
use super::filters::Ranked;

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
pub(super) struct Noise {
    key: u64,
}

struct Block {
    index: u32,
    /// The token with the earliest time, that time, and its noise.
    first: u32,
    time: f64,
    bound: f64,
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
    pub(super) fn new(seed: u64, position: usize) -> Self {
        Self { key: mix(mix(seed, 0), position as u64) }
    }

    fn bits(&self, purpose: Purpose, index: u32) -> u64 {
        mix(self.key, (purpose as u64) << 32 | u64::from(index))
    }

    /// A uniform number that is independent of the tokens' noise.
    pub(super) fn coin(&self) -> f64 {
        uniform(self.bits(Purpose::Coin, 0))
    }

    fn block(&self, index: u32) -> Block {
        let bits = self.bits(Purpose::Block, index);
        let time = -uniform(bits).ln() / f64::from(BLOCK);
        Block { index, first: index * BLOCK + bits as u32 % BLOCK, time, bound: -time.ln() }
    }

    fn in_block(&self, block: &Block, id: u32) -> f64 {
        if id == block.first { block.bound } else { -(block.time - uniform(self.bits(Purpose::Token, id)).ln()).ln() }
    }

    pub(super) fn of(&self, id: u32) -> f64 {
        self.in_block(&self.block(id / BLOCK), id)
    }

    /// The token with the largest noisy logit among those `kept`.
    pub(super) fn winner(
        &self,
        ranked: &Ranked,
        kept: RangeInclusive<f32>,
        columns: &Columns,
        temperature: f32,
    ) -> Option<u32> {
        // Starting from the favourite rules out most groups at once.
        let (column, logit) = ranked.above(*kept.end()).find(|(_, logit)| kept.contains(logit))?;
        let mut winner = columns.id(column);
        let mut record = ranked.log_weight(logit, temperature) + self.of(winner);
        let mut block = self.block(0);
        for (column, peak, logits) in ranked.groups_above(*kept.start()) {
            let first = columns.id(column);
            if block.index != first / BLOCK {
                block = self.block(first / BLOCK);
            }
            if ranked.log_weight(peak, temperature) + block.bound <= record {
                continue;
            }
            for (id, &logit) in (first..).zip(logits).filter(|(_, logit)| kept.contains(logit)) {
                let log_weight = ranked.log_weight(logit, temperature);
                if log_weight + block.bound > record {
                    let score = log_weight + self.in_block(&block, id);
                    if score > record {
                        (winner, record) = (id, score);
                    }
                }
            }
        }
        Some(winner)
    }
}
