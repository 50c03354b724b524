//! Panels of a grid type.
//!
//! A block holds `d` and `dmin` as sixteen `f16` each, every group's integer scales and minima as sixteen bytes each,
//! then the codes in units of [`UNIT`] columns. A unit is one vector per bit of the code. Each lane of a vector has
//! four consecutive columns (a quad) in its four bytes, with several quads in the bit fields of those bytes.

use half::f16;

use super::block_unit::{Form, Panel, UNIT, Unit};
use super::simd::{LANES, Simd};
use super::tile::{Line, STEP_BYTES};
use crate::DType;
use crate::blocks::Block;
use crate::grid::{Grid, Levels};

/// Offsets within one block of a panel.
#[derive(Clone, Copy)]
struct BlockLayout {
    grid: Grid,
    scales: usize,
    /// Equal to `scales` where a scale and its minimum share a byte, the minimum in the upper half.
    mins: usize,
    codes: usize,
    bytes: usize,
    /// Codes are split into a low and a high field, each a whole fraction of a byte.
    low_bits: usize,
    high_bits: usize,
}

impl BlockLayout {
    const fn of(dtype: DType) -> Self {
        let grid = dtype.grid().expect("a grid type");
        let scales = 2 * LANES * (!grid.has_exponent as usize + grid.has_mins() as usize);
        let table = if grid.groups() > 1 || grid.has_exponent { grid.groups() * LANES } else { 0 };
        let mins = if grid.max_min > 15 { scales + table } else { scales };
        let codes = mins + table;
        let bits = grid.code_bits as usize;
        let low_bits = 1 << bits.ilog2();
        let bytes = codes + grid.block_len / UNIT * bits * STEP_BYTES;
        Self { grid, scales, mins, codes, bytes, low_bits, high_bits: bits - low_bits }
    }

    /// The vector within a unit, and the shift within its bytes, of one quad's low or high field.
    #[inline(always)]
    const fn place(&self, quad: usize, high: bool) -> (usize, u32) {
        let (first, bits) = if high { (self.low_bits, self.high_bits) } else { (0, self.low_bits) };
        (first + quad * bits / 8, (quad * bits % 8) as u32)
    }

    #[inline(always)]
    fn put(&self, block: &Block, lane: usize, bytes: &mut [u8]) {
        if !self.grid.has_exponent {
            bytes[2 * lane..][..2].copy_from_slice(&block.d.to_le_bytes());
        }
        if self.grid.has_mins() {
            bytes[2 * (LANES + lane)..][..2].copy_from_slice(&block.dmin.to_le_bytes());
        }
        for group in 0..self.stored_scales() {
            bytes[self.scales + group * LANES + lane] = block.scales[group] as u8;
            if self.grid.has_mins() {
                bytes[self.mins + group * LANES + lane] |= block.mins[group] << self.min_shift();
            }
        }
        let bits = self.low_bits + self.high_bits;
        let units = bytes[self.codes..].chunks_exact_mut(bits * STEP_BYTES);
        for (unit, codes) in units.zip(block.codes.as_chunks::<UNIT>().0) {
            let mut words = [0; 8];
            for (quad, &codes) in codes.as_chunks().0.iter().enumerate() {
                let codes = u32::from_le_bytes(codes);
                let (vector, shift) = self.place(quad, false);
                words[vector] |= (codes & byte_mask(self.low_bits)) << shift;
                if self.high_bits > 0 {
                    let (vector, shift) = self.place(quad, true);
                    words[vector] |= (codes >> self.low_bits & byte_mask(self.high_bits)) << shift;
                }
            }
            for (vector, word) in words[..bits].iter().enumerate() {
                unit[vector * STEP_BYTES + 4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
            }
        }
    }

    fn take(&self, bytes: &[u8], lane: usize) -> Block {
        let half_at = |index: usize| f16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]);
        let dmin = if self.grid.has_mins() { half_at(LANES + lane) } else { f16::ZERO };
        let mut block = Block { d: half_at(lane), dmin, ..Block::default() };
        // That of a single group, if it has one.
        block.mins[0] = self.grid.max_min;
        for group in 0..self.stored_scales() {
            block.scales[group] = bytes[self.scales + group * LANES + lane] as i8;
            if self.grid.has_mins() {
                block.scales[group] &= self.grid.scale_range.1;
                block.mins[group] = bytes[self.mins + group * LANES + lane] >> self.min_shift();
            }
        }
        let units = bytes[self.codes..].chunks_exact((self.low_bits + self.high_bits) * STEP_BYTES);
        for (unit, codes) in units.zip(block.codes.as_chunks_mut::<UNIT>().0) {
            for (quad, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                let field = |high, bits| {
                    let (vector, shift) = self.place(quad, high);
                    u32::from_le_bytes(unit.as_chunks().0[vector * LANES + lane]) >> shift & byte_mask(bits)
                };
                let high = if self.high_bits > 0 { field(true, self.high_bits) << self.low_bits } else { 0 };
                *codes = (field(false, self.low_bits) | high).to_le_bytes();
            }
        }
        block
    }

    const fn stored_scales(&self) -> usize {
        (self.codes - self.mins) / LANES
    }

    const fn min_shift(&self) -> u32 {
        if self.mins == self.scales { 4 } else { 0 }
    }
}

/// The lowest `bits` bits of each of four bytes.
const fn byte_mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// `TYPE` indexes [`DType::ALL`].
pub(super) struct GridPanel<const TYPE: usize>;

impl<const TYPE: usize> GridPanel<TYPE> {
    const LAYOUT: BlockLayout = BlockLayout::of(Self::DTYPE);

    pub(super) fn pack(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
        let stored_bytes = Self::DTYPE.block_bytes();
        let mut block = Block::default();
        for (index, packed) in panel.chunks_exact_mut(Self::BLOCK_BYTES).enumerate() {
            for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                block.read(Self::DTYPE, &row[index * stored_bytes..][..stored_bytes]);
                Self::LAYOUT.put(&block, lane % LANES, packed);
            }
        }
    }

    pub(super) fn read_row(panel: &[u8], lane: usize, values: &mut [f32]) {
        let grid = &Self::LAYOUT.grid;
        for (bytes, values) in panel.chunks_exact(Self::BLOCK_BYTES).zip(values.chunks_exact_mut(grid.block_len)) {
            Self::LAYOUT.take(bytes, lane).decode(grid, values);
        }
    }
}

impl<const TYPE: usize> Panel for GridPanel<TYPE> {
    const DTYPE: DType = DType::ALL[TYPE];
    const BLOCK_BYTES: usize = Self::LAYOUT.bytes;
    const DECODES_SLOWLY: bool = false;

    /// The block's `d` and `dmin`. In a type without minima, the second is never read.
    type Decoded = [Line; 2];

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8], [d, dmin]: &mut [Line; 2]) {
        let halves = block.as_chunks().0;
        if const { !Self::LAYOUT.grid.has_exponent } {
            d.0 = simd.unload(simd.widen_f16(&halves[0]));
        }
        if const { Self::LAYOUT.grid.has_mins() } {
            dmin.0 = simd.unload(simd.widen_f16(&halves[1]));
        }
    }

    #[inline(always)]
    fn unit<S: Simd>(_: S, block: &[u8], factors: &[Line; 2], index: usize) -> impl Unit {
        Packed::<TYPE> { block, factors, index }
    }
}

/// A unit as its panel holds it.
struct Packed<'a, 'b, const TYPE: usize> {
    block: &'a [u8],
    factors: &'b [Line; 2],
    /// Which unit of the block.
    index: usize,
}

impl<const TYPE: usize> Packed<'_, '_, TYPE> {
    const LAYOUT: BlockLayout = GridPanel::<TYPE>::LAYOUT;

    #[inline(always)]
    fn field<const LEN: usize>(&self, at: usize) -> &[u8; LEN] {
        self.block[at..].first_chunk().expect("the layout keeps every field inside its block")
    }

    #[inline(always)]
    fn vector<S: Simd>(&self, simd: S, vector: usize) -> S::I {
        let first = self.index * Self::LAYOUT.grid.code_bits as usize;
        simd.load_bytes(self.field(Self::LAYOUT.codes + (first + vector) * STEP_BYTES))
    }
}

impl<const TYPE: usize> Unit for Packed<'_, '_, TYPE> {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, quad: usize) -> S::I {
        let layout = &Self::LAYOUT;
        let (vector, shift) = layout.place(quad, false);
        let low = simd.shift_right(self.vector(simd, vector), shift);
        let mut codes = simd.and(low, simd.splat_int(byte_mask(layout.low_bits) as i32));
        if const { Self::LAYOUT.high_bits > 0 } {
            let (vector, shift) = layout.place(quad, true);
            let target = layout.low_bits as u32;
            let high = match shift < target {
                true => simd.shift_left(self.vector(simd, vector), target - shift),
                false => simd.shift_right(self.vector(simd, vector), shift - target),
            };
            codes = simd.or(codes, simd.and(high, simd.splat_int((byte_mask(layout.high_bits) << target) as i32)));
        }
        if const { matches!(Self::LAYOUT.grid.levels, Levels::Iq4 | Levels::Fp4) } {
            simd.lookup(&const { Form::table::<S>(DType::ALL[TYPE]) }, codes)
        } else if const { matches!(Self::LAYOUT.grid.levels, Levels::Offset(128)) && S::SIGNED_WIDE_CODES } {
            simd.xor(codes, simd.splat_int(0x8080_8080_u32 as i32))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, group: usize) -> (S::F, S::F) {
        let layout = &Self::LAYOUT;
        let form = const { Form::of::<S>(DType::ALL[TYPE]) };
        if const { Self::LAYOUT.grid.has_exponent } {
            // As the exponent of a float, the stored byte gives twice the scale. The lowest, 2^-128, becomes 0.
            let exponents = simd.shift_right(simd.shift_left(simd.widen_bytes(self.field(0)), 24), 1);
            let scale = simd.mul(simd.with_bits(simd.xor(exponents, simd.splat_int(128 << 23))), simd.splat(0.5));
            return (scale, scale);
        }
        let mut scale = simd.load(&self.factors[0].0);
        let mut min = simd.load(&self.factors[1].0);
        if const { Self::LAYOUT.grid.groups() > 1 } {
            let group = self.index * form.groups + group;
            let mut scales = simd.widen_bytes(self.field(layout.scales + group * LANES));
            let mut mins = simd.widen_bytes(self.field(layout.mins + group * LANES));
            if form.has_mins && layout.min_shift() > 0 {
                mins = simd.and(simd.shift_right(mins, layout.min_shift()), simd.splat_int(15));
                scales = simd.and(scales, simd.splat_int(15));
            }
            scale = simd.mul(scale, simd.to_float(scales));
            min = simd.mul(min, simd.to_float(mins));
        }
        // What centring takes from the codes is given back by the minimum.
        (scale, if form.offset > 0 { simd.mul_add(scale, simd.splat(-f32::from(form.offset)), min) } else { min })
    }
}
