//! Panels of a codebook type. They hold a block's bits in another order, and are decoded as they are multiplied.
//!
//! A block has `d` as sixteen `f16`, then vectors with a word for each row: the header, which is its units' fields as
//! one stream of bits, and for each unit the low bytes of its indices and its signs.
//!
//! A unit decodes to four vectors of codes, one for each run of 8 weights. Weight `j` of a run is in byte `j % 4` of
//! its lane, in the upper nibble from 4 on. The signs lie likewise, with those of run `k` in bit `k` of each nibble.

use bytemuck::Zeroable;

use super::block_unit::{Form, Panel, Staged, UNIT, Unit};
use super::simd::{LANES, Portable, Simd, unrolled};
use super::tile::{Line, STEP_BYTES};
use crate::codebook::{Layout, RUNS};
use crate::{DType, Encoding};

const D_BYTES: usize = 2 * LANES;
/// Of the largest codebook.
const MOST_ENTRIES: usize = 2048;
/// In a unit, and in a block.
const MOST_VECTORS: usize = 8;
const BLOCK_UNITS: usize = 8;
/// Where a word of signs without the eighth ones has its unit's first fields.
const SPARE_AT: u32 = 28;

/// Moves nibble `j` to where weight `j` of a run lies.
const fn place_nibbles(nibbles: u32) -> u32 {
    let mut placed = 0;
    let mut weight = 0;
    while weight < 8 {
        placed |= (nibbles >> (4 * weight) & 15) << (8 * (weight % 4) + 4 * (weight / 4));
        weight += 1;
    }
    placed
}

/// For each byte of signs, its bits in the lowest of their weights' nibbles.
const PLACED_SIGNS: [u32; 256] = {
    let mut table = [0; 256];
    let mut bit = 0;
    while bit < 256 * 8 {
        table[bit / 8] |= place_nibbles(((bit / 8) as u32 >> (bit % 8) & 1) << (4 * (bit % 8)));
        bit += 1;
    }
    table
};

/// `TYPE` indexes [`DType::ALL`].
pub(super) struct CodebookPanel<const TYPE: usize>;

impl<const TYPE: usize> CodebookPanel<TYPE> {
    const LAYOUT: Layout = match Self::DTYPE.encoding() {
        Encoding::Codebook(layout) if 256 << layout.high_indices.bits <= MOST_ENTRIES && Self::UNITS == BLOCK_UNITS => {
            layout
        }
        _ => panic!("a codebook type"),
    };
    const HEADER_BITS: usize = Self::LAYOUT.header_bits();
    const HEADER_WORDS: usize = (Self::UNITS * Self::HEADER_BITS).div_ceil(32);
    const INDEX_WORDS: usize = Self::LAYOUT.vectors() / 4;
    const HAS_SIGN_WORD: bool = Self::LAYOUT.shared_signs() == 0;
    const UNIT_WORDS: usize = Self::INDEX_WORDS + Self::HAS_SIGN_WORD as usize;

    const ENTRIES: &[u32; MOST_ENTRIES] = &{
        let entries = Self::LAYOUT.codebook.entries;
        let mut placed = [0; MOST_ENTRIES];
        let mut index = 0;
        while index < entries.len() {
            placed[index] = place_nibbles(entries[index]);
            index += 1;
        }
        placed
    };

    #[inline(always)]
    fn word<S: Simd>(simd: S, block: &[u8], word: usize) -> S::I {
        simd.load_bytes(block[D_BYTES + word * STEP_BYTES..].first_chunk().expect("a word of the block"))
    }

    /// A unit's fields, with other bits above them, and its signs.
    #[inline(always)]
    fn fields_and_signs<S: Simd>(simd: S, block: &[u8], unit: usize) -> (S::I, S::I) {
        let layout = &Self::LAYOUT;
        let mut fields = simd.splat_int(0);
        if Self::HEADER_BITS > 0 {
            let word = unit * Self::HEADER_BITS / 32;
            let shift = unit * Self::HEADER_BITS % 32;
            fields = simd.shift_right(Self::word(simd, block, word), shift as u32);
            if 32 % Self::HEADER_BITS.max(1) > 0 && shift + Self::HEADER_BITS > 32 {
                fields = simd.or(fields, simd.shift_left(Self::word(simd, block, word + 1), 32 - shift as u32));
            }
        }
        if !Self::HAS_SIGN_WORD {
            let mut signs = bits(simd, fields, layout.shared_signs_at(), layout.shared_signs(), 0);
            for doubling in layout.shared_signs().ilog2()..5 {
                signs = simd.or(signs, simd.shift_left(signs, 1 << doubling));
            }
            return (fields, signs);
        }
        let stored = Self::word(simd, block, Self::HEADER_WORDS + unit * Self::UNIT_WORDS + Self::INDEX_WORDS);
        if !layout.has_parity() {
            return (fields, stored);
        }
        // The last nibble becomes the parity of all eight, which takes itself out of the stored one.
        let mut parity = stored;
        for shift in [16, 8, 4] {
            parity = simd.xor(parity, simd.shift_left(parity, shift));
        }
        let signs = simd.xor(stored, simd.and(parity, simd.splat_int(15 << SPARE_AT)));
        (simd.or(simd.shift_left(fields, 32 - SPARE_AT), simd.shift_right(stored, SPARE_AT)), signs)
    }

    /// The indices of vectors `first` and `first + 2` of a unit, in the halves of each word.
    #[inline(always)]
    fn index_pairs<S: Simd>(simd: S, block: &[u8], unit: usize, fields: S::I, first: usize) -> S::I {
        let high_bits = Self::LAYOUT.high_indices.bits;
        let high_at = Self::LAYOUT.high_indices_at() + first * high_bits;
        let low = Self::word(simd, block, Self::HEADER_WORDS + unit * Self::UNIT_WORDS + first / 4);
        let low = simd.and(simd.shift_right(low, 8 * (first as u32 % 4)), simd.splat_int(0x00ff_00ff));
        let high = bits(simd, fields, high_at, high_bits, 8);
        simd.or(low, simd.or(high, bits(simd, fields, high_at + 2 * high_bits, high_bits, 24)))
    }

    /// Replaces pairs of indices by their entries, one by one. Gather instructions are slower on AMD's processors, and
    /// many times so on Intel's with the microcode against Downfall. So one copy serves every instruction set.
    #[inline(never)]
    fn look_up(entries: &mut [[Line; MOST_VECTORS]; BLOCK_UNITS]) {
        for entries in entries {
            let entries: &mut [[u64; LANES / 2]; MOST_VECTORS] = bytemuck::cast_mut(entries);
            unrolled!(first < Self::LAYOUT.vectors() => if first % 4 < 2 {
                unrolled!(lanes < LANES / 2 => {
                    // SAFETY: the pointers are references. An index has 8 bits and at most 3 high ones, so it is within
                    // the table. Volatile accesses keep the compiler from moving this into vector registers.
                    unsafe {
                        let pairs = (&raw const entries[first][lanes]).cast::<u32>();
                        let [even, odd] = [pairs.read_volatile(), pairs.add(1).read_volatile()];
                        let entry = |index: u32| u64::from(*Self::ENTRIES.get_unchecked(index as usize));
                        let low = entry(even & 0xffff) | entry(odd & 0xffff) << 32;
                        (&raw mut entries[first][lanes]).write_volatile(low);
                        (&raw mut entries[first + 2][lanes]).write_volatile(entry(even >> 16) | entry(odd >> 16) << 32);
                    }
                });
            });
        }
    }

    pub(super) fn pack(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
        let layout = &Self::LAYOUT;
        let stored_bytes = Self::DTYPE.block_bytes();
        for (index, packed) in panel.chunks_exact_mut(Self::BLOCK_BYTES).enumerate() {
            let (d, words) = packed.split_at_mut(D_BYTES);
            let words = words.as_chunks_mut::<4>().0.as_chunks_mut::<LANES>().0;
            for (lane, row) in rows.chunks_exact(row_bytes).take(LANES).enumerate() {
                let block = &row[index * stored_bytes..][..stored_bytes];
                d[2 * lane..][..2].copy_from_slice(&layout.d(block).to_le_bytes());
                let mut header = [0; 8];
                unrolled!(index < Self::UNITS => {
                    let mut unit = layout.unit(block, index);
                    let placed = |run: usize| PLACED_SIGNS[usize::from(unit.signs[run])] << run;
                    let mut signs = (0..RUNS).fold(0, |all, run| all | placed(run));
                    if layout.has_parity() {
                        signs |= unit.fields << SPARE_AT;
                        unit.fields >>= 32 - SPARE_AT;
                    }
                    let at = index * Self::HEADER_BITS;
                    let fields = u64::from(unit.fields) << (at % 32);
                    header[at / 32] |= fields as u32;
                    header[at / 32 + 1] |= (fields >> 32) as u32;
                    let own = unit.low_indices.as_chunks().0[..Self::INDEX_WORDS].iter().copied();
                    let words = &mut words[Self::HEADER_WORDS + index * Self::UNIT_WORDS..][..Self::UNIT_WORDS];
                    words.iter_mut().zip(own.chain([signs.to_le_bytes()])).for_each(|(word, own)| word[lane] = own);
                });
                for (word, own) in words[..Self::HEADER_WORDS].iter_mut().zip(header) {
                    word[lane] = own.to_le_bytes();
                }
            }
        }
    }

    pub(super) fn read_row(panel: &[u8], lane: usize, values: &mut [f32]) {
        let form = Form::of::<Portable>(Self::DTYPE);
        let mut staged: Staged = Zeroable::zeroed();
        let mut entries = Zeroable::zeroed();
        let units = values.as_chunks_mut::<UNIT>().0.chunks_exact_mut(Self::UNITS);
        for (block, units) in panel.chunks_exact(Self::BLOCK_BYTES).zip(units) {
            Self::decode(Portable, block, &mut entries);
            for (index, values) in units.iter_mut().enumerate() {
                staged.fill(Portable, form, &Self::unit(Portable, block, &entries, index));
                *values = staged.row(form, lane);
            }
        }
    }
}

/// The `count` bits from bit `from` on, moved to bit `to`.
#[inline(always)]
fn bits<S: Simd>(simd: S, words: S::I, from: usize, count: usize, to: usize) -> S::I {
    simd.and(moved(simd, words, from, to), simd.splat_int(((1 << count) - 1) << to))
}

#[inline(always)]
fn moved<S: Simd>(simd: S, words: S::I, from: usize, to: usize) -> S::I {
    if from < to { simd.shift_left(words, (to - from) as u32) } else { simd.shift_right(words, (from - to) as u32) }
}

impl<const TYPE: usize> Panel for CodebookPanel<TYPE> {
    const DTYPE: DType = DType::ALL[TYPE];
    const BLOCK_BYTES: usize = D_BYTES + (Self::HEADER_WORDS + Self::UNITS * Self::UNIT_WORDS) * STEP_BYTES;
    const DECODES_SLOWLY: bool = true;

    /// The codebook's entry for each vector of each unit.
    type Decoded = [[Line; MOST_VECTORS]; BLOCK_UNITS];

    /// A whole block goes at once, since moving a value between vector and scalar registers takes long.
    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8], entries: &mut Self::Decoded) {
        for (unit, entries) in entries.iter_mut().enumerate() {
            let (fields, _) = Self::fields_and_signs(simd, block, unit);
            unrolled!(first < Self::LAYOUT.vectors() => if first % 4 < 2 {
                entries[first].0 = simd.unload(simd.with_bits(Self::index_pairs(simd, block, unit, fields, first)));
            });
        }
        Self::look_up(entries);
    }

    #[inline(always)]
    fn unit<S: Simd>(simd: S, block: &[u8], entries: &Self::Decoded, index: usize) -> impl Unit {
        let layout = &Self::LAYOUT;
        let (fields, signs) = Self::fields_and_signs(simd, block, index);
        let mut unit = Codes::<TYPE> { runs: [Line::default(); RUNS], scales: [Line::default(); 2] };
        unrolled!(run < RUNS => {
            let magnitudes = &entries[index][run * Self::INDEX_WORDS..];
            let mut codes = simd.to_bits(simd.load(&magnitudes[0].0));
            if Self::INDEX_WORDS == 2 {
                codes = simd.or(codes, simd.shift_left(simd.to_bits(simd.load(&magnitudes[1].0)), 4));
            }
            let signs = simd.and(moved(simd, signs, run, 3), simd.splat_int(0x8888_8888_u32 as i32));
            unit.runs[run].0 = simd.unload(simd.with_bits(simd.or(codes, signs)));
        });
        let d = simd.widen_f16(block.first_chunk().expect("a whole block"));
        let d = simd.mul(d, simd.splat(layout.codebook.step));
        unrolled!(group < Self::LAYOUT.groups() => {
            let doubled = bits(simd, fields, group * layout.scales.bits, layout.scales.bits, 1);
            unit.scales[group % 2].0 = simd.unload(simd.mul_add(d, simd.to_float(doubled), d));
        });
        unit
    }
}

struct Codes<const TYPE: usize> {
    runs: [Line; RUNS],
    scales: [Line; 2],
}

impl<const TYPE: usize> Unit for Codes<TYPE> {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, quad: usize) -> S::I {
        let run = simd.to_bits(simd.load(&self.runs[quad / 2].0));
        let codes = simd.and(simd.shift_right(run, 4 * (quad as u32 % 2)), simd.splat_int(0x0f0f_0f0f));
        simd.lookup(&const { Form::table::<S>(DType::ALL[TYPE]) }, codes)
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, group: usize) -> (S::F, S::F) {
        let scale = simd.load(&self.scales[group].0);
        // There is no minimum, so the second is never read.
        (scale, scale)
    }
}
