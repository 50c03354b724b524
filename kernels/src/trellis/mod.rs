//! The trellis types: trellis-coded quantization (Marcellin and Fischer 1990) of rotated weights, as in QTIP (Tseng et
//! al. 2024, arXiv:2406.11235), but with few enough states to search on a processor. `docs/format.md` has the format.
//!
//! A weight has one *path* bit and some *rest* bits. The latest nine path bits of its sequence choose one of eight
//! subsets of the levels, and the rest chooses within it. A sequence is a *tile* of 16 rows by 8 columns, row after
//! row, and bites its tail. Tiles are narrow because GPTQ can feed errors forward only from one to the next.

mod codes;
mod rotation;

use std::ops::Range;

pub use codes::*;
pub use rotation::{SIGNS, rotate, unrotate};
pub(crate) use rotation::{butterfly, hadamard, rotate_lower_triangle};

/// Columns that are rotated together and share a scale. A row's last block may be shorter.
pub const BLOCK_LEN: usize = 256;
/// A short block is a multiple of this, and is rotated in runs of it.
pub const SHORT_RUN: usize = 64;
pub const TILE_ROWS: usize = 16;
pub const TILE_COLUMNS: usize = 8;
/// Weights in a sequence.
pub const STEPS: usize = TILE_ROWS * TILE_COLUMNS;
/// Columns whose bits of one plane make a word.
pub(crate) const UNIT: usize = 32;
pub(crate) const MOST_BITS: usize = 6;

/// For each bit of a subset, the path bits whose parity it is. The latest is lowest.
pub const TAPS: [u16; 3] = [0o344, 0o176, 0o403];

/// Of the latest nine path bits. It is linear: the subset of `a ^ b` is that of `a` xor that of `b`.
pub(crate) const fn subset(register: usize) -> u8 {
    const fn parity(register: usize, bit: usize) -> u8 {
        ((register as u16 & TAPS[bit]).count_ones() as u8 & 1) << bit
    }
    parity(register, 0) | parity(register, 1) | parity(register, 2)
}

/// The subsets of one row of a tile, a nibble each. The low byte of `paths` is the row above, and the high its own.
pub(crate) const fn row_subsets(paths: u16) -> u32 {
    let mut subsets = 0;
    let mut column = 0;
    while column < TILE_COLUMNS {
        subsets |= (subset((paths >> column).reverse_bits() as usize >> 7) as u32) << (4 * column);
        column += 1;
    }
    subsets
}

/// [`row_subsets`] of each byte alone.
static SUBSETS_BY_BYTE: [[u32; 256]; 2] = {
    let mut table = [[0; 256]; 2];
    let mut byte = 0;
    while byte < 256 {
        (table[0][byte], table[1][byte]) = (row_subsets(byte as u16), row_subsets((byte as u16) << 8));
        byte += 1;
    }
    table
};

/// A scale is a float of five exponent bits and three of mantissa. Placed in an `f32`, it is too small by this factor.
pub(crate) const SCALE_FACTOR: f32 = (1u128 << 99) as f32;

pub(crate) fn scale_of(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 20) * SCALE_FACTOR
}

/// The nearest scale, or zero in place of a subnormal one.
pub(crate) fn scale_byte(scale: f32) -> u8 {
    let byte = ((scale.abs().to_bits() + (1 << 19)) >> 20).saturating_sub(99 << 3);
    if byte < 8 { 0 } else { byte.min(255) as u8 }
}

impl Code {
    pub const fn row_bytes(&self, columns: usize) -> usize {
        columns.div_ceil(BLOCK_LEN) + columns / 8 * self.bits
    }

    /// Where in a row the byte lies that has one plane's bits of the tile at `column`.
    pub(crate) const fn byte_of(&self, column: usize, plane: usize) -> usize {
        column / BLOCK_LEN + 1 + (column / UNIT * self.bits + plane) * 4 + column % UNIT / TILE_COLUMNS
    }

    /// The levels ascend. Each negative one mirrors a magnitude around -0.5, so that a sign is one xor.
    pub const fn level(&self, index: usize) -> i8 {
        let half = self.magnitudes.len();
        if index >= half { self.magnitudes[index - half] } else { !self.magnitudes[half - 1 - index] }
    }

    pub fn levels(&self) -> Vec<i8> {
        (0..2 * self.magnitudes.len()).map(|index| self.level(index)).collect()
    }

    /// A unit's weights, still rotated, from its planes and the path bits of the row above.
    pub(crate) fn decode_unit(&self, planes: &[u32], above: u32, scale: f32, values: &mut [f32]) {
        for (tile, values) in values.chunks_exact_mut(TILE_COLUMNS).enumerate() {
            let byte = |word: u32| usize::from(word.to_le_bytes()[tile]);
            let mut subsets = SUBSETS_BY_BYTE[0][byte(above)] ^ SUBSETS_BY_BYTE[1][byte(planes[0])];
            for (column, value) in (tile * TILE_COLUMNS..).zip(values) {
                let rest = planes[1..].iter().rev().fold(0, |rest, plane| rest << 1 | plane >> column & 1);
                *value = scale * f32::from(self.level((rest << 3 | subsets & 7) as usize));
                subsets >>= 4;
            }
        }
    }

    /// Decodes some `rows` of `bytes`, which start with a tile's first row and end with one's last.
    pub(crate) fn decode(&self, bytes: &[u8], columns: usize, rows: Range<usize>, values: &mut [f32]) {
        let row_bytes = self.row_bytes(columns);
        for (row, values) in rows.zip(values.chunks_exact_mut(columns)) {
            let above = if row % TILE_ROWS == 0 { row + TILE_ROWS - 1 } else { row - 1 };
            let [own, above] = [row, above].map(|row| &bytes[row * row_bytes..][..row_bytes]);
            for (column, values) in (0..).step_by(UNIT).zip(values.chunks_exact_mut(UNIT)) {
                let word = |row: &[u8], plane| u32::from_le_bytes(row[self.byte_of(column, plane)..].as_chunks().0[0]);
                let mut planes = [0; MOST_BITS];
                (0..self.bits).for_each(|plane| planes[plane] = word(own, plane));
                let scale = scale_of(own[self.row_bytes(column - column % BLOCK_LEN)]);
                self.decode_unit(&planes[..self.bits], word(above, 0), scale, values);
            }
            unrotate(values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_normal_scale_is_its_own_nearest_and_others_are_within_a_sixteenth() {
        for byte in (8..=255).chain([0]) {
            assert_eq!(scale_byte(scale_of(byte)), byte);
        }
        for scale in (-2600..390).map(|step| (step as f32 / 100.0).exp2()) {
            assert!((scale_of(scale_byte(scale)) / scale - 1.0).abs() <= 1.0 / 16.0, "{scale}");
        }
        assert_eq!([1e-9, 1e9, f32::INFINITY].map(scale_byte), [0, 255, 255]);
    }
}
