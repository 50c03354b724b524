//! Panels of a trellis type. A panel is sixteen rows, so its tiles are whole, and the row above is the lane before.
//!
//! A block holds the rows' scales, then a vector for each bit of each unit; a short block is padded. Each of a lane's
//! four bytes is a tile, and each of its bits a column. So quad `q` is column `q` of four tiles, and the inputs are put
//! in that order too. The rest is held as a sign and the bits of a magnitude, as tables of those are half as long.

use std::array::from_fn;

use super::block_unit::{Form, Panel, UNIT, Unit};
use super::simd::{LANES, Simd, unrolled};
use super::tile::STEP_BYTES;
use crate::DType;
use crate::trellis::{BLOCK_LEN, Code, MOST_BITS, SCALE_FACTOR, TILE_COLUMNS, row_subsets, scale_of, unrotate};

const PAIRS: usize = TILE_COLUMNS / 2;

/// The subsets of two columns, a nibble each, are the xor of three of these lookups, of consecutive nibbles of the
/// path bits. The first index is whether those are the later two of four columns.
const SUBSET_PAIRS: [[[u8; 16]; 3]; 2] = {
    let mut tables = [[[0; 16]; 3]; 2];
    let mut at = 0;
    while at < 3 * 16 {
        let [first, second, ..] = row_subsets((at as u16 % 16) << (at / 16 * 4)).to_le_bytes();
        (tables[0][at / 16][at % 16], tables[1][at / 16][at % 16]) = (first, second);
        at += 1;
    }
    tables
};

/// `TYPE` indexes [`DType::ALL`].
pub(super) struct TrellisPanel<const TYPE: usize>;

impl<const TYPE: usize> TrellisPanel<TYPE> {
    const CODE: Code = Self::DTYPE.trellis().expect("a trellis type");
    const BITS: usize = Self::CODE.bits;

    pub(super) fn pack(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
            for (stored, block) in row.chunks(Self::DTYPE.block_bytes()).zip(panel.chunks_exact_mut(Self::BLOCK_BYTES))
            {
                block[lane] = stored[0];
                let units = block[LANES..].chunks_exact_mut(Self::BITS * STEP_BYTES);
                for (stored, unit) in stored[1..].as_chunks().0.chunks_exact(Self::BITS).zip(units) {
                    let words = Self::held(from_fn(|plane| stored.get(plane).copied().map_or(0, u32::from_le_bytes)));
                    for (vector, word) in unit.chunks_exact_mut(STEP_BYTES).zip(words) {
                        vector[4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
                    }
                }
            }
        }
    }

    /// From three bits on: the path bits; two words whose nibbles each have two columns' signs and then their lowest
    /// bits of the magnitude; and its other bits.
    fn held(planes: [u32; MOST_BITS]) -> [u32; MOST_BITS] {
        if Self::BITS < 3 {
            return planes;
        }
        let signs = !planes[Self::BITS - 1];
        let [first, second] = swap_pairs(signs, planes[1] ^ signs);
        [planes[0], first, second, planes[2] ^ signs, planes[3] ^ signs, planes[4] ^ signs]
    }

    fn stored(words: [u32; MOST_BITS]) -> [u32; MOST_BITS] {
        if Self::BITS < 3 {
            return words;
        }
        let [signs, lowest] = swap_pairs(words[1], words[2]);
        let mut planes = [words[0], lowest ^ signs, words[3] ^ signs, words[4] ^ signs, words[5] ^ signs, 0];
        planes[Self::BITS - 1] = !signs;
        planes
    }

    pub(super) fn read_row(panel: &[u8], lane: usize, values: &mut [f32]) {
        for (block, values) in panel.chunks_exact(Self::BLOCK_BYTES).zip(values.chunks_mut(BLOCK_LEN)) {
            let units = block[LANES..].as_chunks().0.chunks_exact(Self::BITS * LANES);
            for (unit, values) in units.zip(values.chunks_exact_mut(UNIT)) {
                let word = |index: usize| unit.get(index).copied().map_or(0, u32::from_le_bytes);
                let planes = Self::stored(from_fn(|vector| word(vector * LANES + lane)));
                let above = word((lane + LANES - 1) % LANES);
                Self::CODE.decode_unit(&planes[..Self::BITS], above, scale_of(block[lane]), values);
            }
        }
        unrotate(values);
    }
}

/// Swaps the upper half of each nibble of `first` with the lower half of that of `second`.
fn swap_pairs(first: u32, second: u32) -> [u32; 2] {
    let differences = (first >> 2 ^ second) & 0x3333_3333;
    [first ^ differences << 2, second ^ differences]
}

impl<const TYPE: usize> Panel for TrellisPanel<TYPE> {
    const DTYPE: DType = DType::ALL[TYPE];
    const BLOCK_BYTES: usize = LANES * Self::DTYPE.block_bytes();
    const DECODES_SLOWLY: bool = true;

    type Decoded = [f32; LANES];

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8], scales: &mut [f32; LANES]) {
        let bytes = simd.shift_left(simd.widen_bytes(&block.as_chunks().0[0]), 24);
        *scales = simd.unload(simd.mul(simd.with_bits(simd.shift_right(bytes, 4)), simd.splat(SCALE_FACTOR)));
    }

    #[inline(always)]
    fn unit<S: Simd>(simd: S, block: &[u8], scales: &[f32; LANES], index: usize) -> impl Unit {
        Unpacked::<TYPE>::new(simd, &block[LANES..].as_chunks().0[index * Self::BITS..][..Self::BITS], *scales)
    }
}

/// A unit, with what each pair of columns shares worked out.
struct Unpacked<'a, const TYPE: usize> {
    vectors: &'a [[u8; STEP_BYTES]],
    /// A nibble for each column: its subset, and above that one bit of the rest.
    indices: [[u8; STEP_BYTES]; PAIRS],
    rests: [[u8; STEP_BYTES]; PAIRS],
    scales: [f32; LANES],
}

macro_rules! table {
    (|$index:ident| $entry:expr) => {
        &const {
            let mut table = [0; 16];
            let mut $index = 0;
            while $index < 16 {
                table[$index] = $entry;
                $index += 1;
            }
            table
        }
    };
}

#[inline(always)]
fn nibble<S: Simd>(simd: S, bytes: S::I, which: usize) -> S::I {
    simd.and(simd.shift_right(bytes, 4 * which as u32), simd.splat_int(0x0f0f_0f0f))
}

impl<'a, const TYPE: usize> Unpacked<'a, TYPE> {
    const CODE: Code = TrellisPanel::<TYPE>::CODE;
    /// Whether the first sixteen magnitudes are their own indices.
    const STARTS_EVENLY: bool =
        matches!(Self::CODE.magnitudes, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, ..]);

    #[inline(always)]
    fn new<S: Simd>(simd: S, vectors: &'a [[u8; STEP_BYTES]], scales: [f32; LANES]) -> Self {
        let own = simd.load_bytes(&vectors[0]);
        let above = simd.previous_lanes(own);
        let paths = [nibble(simd, above, 0), nibble(simd, above, 1), nibble(simd, own, 0), nibble(simd, own, 1)];
        let mut unit = Self { vectors, indices: [[0; STEP_BYTES]; PAIRS], rests: [[0; STEP_BYTES]; PAIRS], scales };
        unrolled!(pair < PAIRS => {
            let [first, second, third] = &SUBSET_PAIRS[pair % 2];
            let mut indices = simd.xor(simd.lookup(first, paths[pair / 2]), simd.lookup(second, paths[pair / 2 + 1]));
            indices = simd.xor(indices, simd.lookup(third, paths[pair / 2 + 2]));
            if const { Self::CODE.bits > 1 } {
                let rests = nibble(simd, simd.load_bytes(&vectors[(1 + pair % 2).min(Self::CODE.bits - 1)]), pair / 2);
                indices = simd.xor(indices, simd.lookup(Self::rests_in_indices(pair), rests));
                unit.rests[pair] = bytemuck::cast(simd.unload(simd.with_bits(rests)));
            }
            unit.indices[pair] = bytemuck::cast(simd.unload(simd.with_bits(indices)));
        });
        unit
    }

    #[inline(always)]
    fn rests_in_indices(pair: usize) -> &'static [u8; 16] {
        match (Self::CODE.bits, pair % 2) {
            (2, 0) => table!(|rests| (rests as u8 & 1) << 3 | (rests as u8 & 2) << 6),
            (2, _) => table!(|rests| (rests as u8 & 4) << 1 | (rests as u8 & 8) << 4),
            // A negative level counts its subset from the other end.
            _ => table!(|rests| (((rests & 1) * 7) | ((rests & 2) * 0x38) | (rests & 4) << 1 | (rests & 8) << 4) as u8),
        }
    }

    /// One of 32 magnitudes from `first` on.
    #[inline(always)]
    fn one_of_32<S: Simd>(&self, simd: S, quad: usize, index: S::I, first: usize) -> S::I {
        let tables = bytemuck::cast_slice(&Self::CODE.magnitudes[first..]).as_chunks().0;
        let lower = if Self::STARTS_EVENLY && first == 0 { index } else { simd.lookup(&tables[0], index) };
        self.select(simd, quad, 3, lower, simd.lookup(&tables[1], index))
    }

    #[inline(always)]
    fn one_of_64<S: Simd>(&self, simd: S, quad: usize, index: S::I, first: usize) -> S::I {
        let lower = self.one_of_32(simd, quad, index, first);
        self.select(simd, quad, 4, lower, self.one_of_32(simd, quad, index, first + 32))
    }

    #[inline(always)]
    fn select<S: Simd>(&self, simd: S, quad: usize, vector: usize, clear: S::I, set: S::I) -> S::I {
        simd.select_bytes(simd.shift_left(simd.load_bytes(&self.vectors[vector]), 7 - quad as u32), clear, set)
    }
}

impl<const TYPE: usize> Unit for Unpacked<'_, TYPE> {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, quad: usize) -> S::I {
        let index = nibble(simd, simd.load_bytes(&self.indices[quad / 2]), quad % 2);
        if const { Self::CODE.bits < 3 } {
            let levels = table!(|index| Form::of::<S>(DType::ALL[TYPE])
                .offset
                .wrapping_add_signed(Self::CODE.level(index % (2 * Self::CODE.magnitudes.len()))));
            return simd.lookup(levels, index);
        }
        let magnitudes = match const { Self::CODE.bits } {
            3 => simd.lookup(&bytemuck::cast_slice(Self::CODE.magnitudes).as_chunks().0[0], index),
            4 => self.one_of_32(simd, quad, index, 0),
            5 => self.one_of_64(simd, quad, index, 0),
            _ => {
                self.select(simd, quad, 5, self.one_of_64(simd, quad, index, 0), self.one_of_64(simd, quad, index, 64))
            }
        };
        let signs = match quad % 2 {
            0 => table!(|rests| Form::of::<S>(DType::ALL[TYPE]).offset.wrapping_sub(rests as u8 & 1)),
            _ => table!(|rests| Form::of::<S>(DType::ALL[TYPE]).offset.wrapping_sub(rests as u8 >> 1 & 1)),
        };
        simd.xor(magnitudes, simd.lookup(signs, simd.load_bytes(&self.rests[quad / 2])))
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, _group: usize) -> (S::F, S::F) {
        (simd.load(&self.scales), simd.splat(0.0))
    }
}
