//! The family of GGUF block types that store 4 or 8 weights as an index into a codebook: `iq1`, `iq2` and `iq3`.
//!
//! An entry of the codebook gives each of its weights a magnitude, and the block gives it a sign. Together they are a
//! code of four bits, and the weight is `d * step * (2 * scale[group] + 1) * levels[code]`. In the `iq1` types the
//! "sign" is that of the small shift which llama.cpp calls delta.

use half::f16;

/// The weights whose fields the kernels keep together.
pub const UNIT: usize = 32;
/// In a unit. A run of 8 weights has a byte of signs.
pub const RUNS: usize = UNIT / 8;

#[derive(Debug)]
pub struct Codebook {
    /// Weights in an entry.
    pub vector_len: usize,
    /// The magnitude of weight `j` is in nibble `j`. Their number is a power of two.
    pub entries: &'static [u32],
    /// By code: a magnitude, with 8 added for the negative sign.
    pub levels: [i8; 16],
    pub step: f32,
}

/// Reads a file of `kernels/codebooks`.
const fn parse<const ENTRIES: usize>(text: &str) -> [u32; ENTRIES] {
    let mut entries = [0; ENTRIES];
    let mut rest = text.as_bytes();
    let mut entry = 0;
    let mut shift = 0;
    while let [byte, after @ ..] = rest {
        if byte.is_ascii_digit() {
            entries[entry] |= ((*byte - b'0') as u32) << shift;
            shift += 4;
        } else {
            entry += 1;
            shift = 0;
        }
        rest = after;
    }
    assert!(entry == ENTRIES);
    entries
}

const fn mirrored(magnitudes: &[i8]) -> [i8; 16] {
    let mut levels = [0; 16];
    let mut code = 0;
    while code < magnitudes.len() {
        levels[code] = magnitudes[code];
        levels[8 + code] = -magnitudes[code];
        code += 1;
    }
    levels
}

pub(crate) const IQ3_S: Codebook = Codebook {
    vector_len: 4,
    entries: &parse::<512>(include_str!("../codebooks/iq3_s.txt")),
    levels: mirrored(&[1, 3, 5, 7, 9, 11, 13, 15]),
    step: 1.0,
};
pub(crate) const IQ3_XXS: Codebook = Codebook {
    vector_len: 4,
    entries: &parse::<256>(include_str!("../codebooks/iq3_xxs.txt")),
    levels: mirrored(&[4, 12, 20, 28, 36, 44, 52, 62]),
    step: 0.25,
};
pub(crate) const IQ2_S: Codebook = Codebook {
    vector_len: 8,
    entries: &parse::<1024>(include_str!("../codebooks/iq2_s.txt")),
    levels: mirrored(&[8, 25, 43]),
    step: 0.125,
};
pub(crate) const IQ2_XS: Codebook =
    Codebook { entries: &parse::<512>(include_str!("../codebooks/iq2_xs.txt")), ..IQ2_S };
pub(crate) const IQ2_XXS: Codebook =
    Codebook { entries: &parse::<256>(include_str!("../codebooks/iq2_xxs.txt")), ..IQ2_S };
/// -1, 0 and 1, an eighth up or an eighth down.
pub(crate) const IQ1: Codebook = Codebook {
    vector_len: 8,
    entries: &parse::<2048>(include_str!("../codebooks/iq1_s.txt")),
    levels: [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
    step: 0.125,
};

/// Where a block keeps a series of values. They come in runs of `run`, and all distances are in bits.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub at: usize,
    /// At most 8, or 16 on a whole byte.
    pub bits: usize,
    pub stride: usize,
    pub run: usize,
    pub run_stride: usize,
}

impl Field {
    pub(crate) const NONE: Self = Self::packed(0, 0);

    /// Side by side from byte `at` on.
    pub(crate) const fn packed(at: usize, bits: usize) -> Self {
        Self::every(8 * at, bits, bits)
    }

    pub(crate) const fn every(at: usize, bits: usize, stride: usize) -> Self {
        Self { at, bits, stride, run: 1, run_stride: stride }
    }

    /// `run` of them side by side, every `run_stride` bits.
    pub(crate) const fn runs(at: usize, bits: usize, run: usize, run_stride: usize) -> Self {
        Self { at, bits, stride: bits, run, run_stride }
    }

    const fn position(self, index: usize) -> usize {
        self.at + index / self.run * self.run_stride + index % self.run * self.stride
    }

    #[inline(always)]
    fn read(self, block: &[u8], index: usize) -> u32 {
        let bit = self.position(index);
        let pair = u16::from_le_bytes([block[bit / 8], block[(bit / 8 + 1).min(block.len() - 1)]]);
        u32::from(pair) >> (bit % 8) & ((1 << self.bits) - 1)
    }

    /// The values from `first` on, as one number with the first lowest.
    #[inline(always)]
    fn join(self, block: &[u8], first: usize, count: usize) -> u32 {
        (0..count).fold(0, |all, index| all | self.read(block, first + index) << (index * self.bits))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Signs {
    /// A bit for each weight. Of a run of 7 bits, the eighth is such that an even number of weights is negative.
    Each(Field),
    /// One bit for so many weights.
    Shared(Field, usize),
}

/// Where a block keeps each field. One description serves the CPU and CUDA.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub codebook: &'static Codebook,
    /// Consecutive weights that share a scale.
    pub group_len: usize,
    /// The `f16` scale, whole or in pieces.
    pub d: Field,
    /// The lowest 8 bits of each index, and the others.
    pub low_indices: Field,
    pub high_indices: Field,
    pub signs: Signs,
    pub scales: Field,
}

/// The fields of [`UNIT`] weights.
pub(crate) struct Unit {
    pub low_indices: [u8; 8],
    /// Those of each run. 0 for shared signs.
    pub signs: [u8; RUNS],
    /// The scales, then the high bits of the indices, then any shared signs.
    pub fields: u32,
}

impl Layout {
    /// In a unit, as are the next.
    pub const fn vectors(&self) -> usize {
        UNIT / self.codebook.vector_len
    }

    pub const fn groups(&self) -> usize {
        UNIT / self.group_len
    }

    pub const fn shared_signs(&self) -> usize {
        if let Signs::Shared(_, weights) = self.signs { UNIT / weights } else { 0 }
    }

    /// Whether each eighth sign is left out.
    pub const fn has_parity(&self) -> bool {
        matches!(self.signs, Signs::Each(Field { bits: 7, .. }))
    }

    /// Where the high bits of the indices begin among a unit's fields.
    pub const fn high_indices_at(&self) -> usize {
        self.groups() * self.scales.bits
    }

    pub const fn shared_signs_at(&self) -> usize {
        self.high_indices_at() + self.vectors() * self.high_indices.bits
    }

    /// The bits of a unit's fields that the kernels keep in a block's header. The first four take the place of the
    /// signs that are left out, if any are.
    pub const fn header_bits(&self) -> usize {
        self.shared_signs_at() + self.shared_signs() - if self.has_parity() { RUNS } else { 0 }
    }

    #[inline(always)]
    pub(crate) fn d(&self, block: &[u8]) -> f16 {
        f16::from_bits(self.d.join(block, 0, 16 / self.d.bits) as u16)
    }

    pub(crate) fn set_d(&self, block: &mut [u8], d: f16) {
        for bit in 0..16 {
            let at = self.d.position(bit / self.d.bits) + bit % self.d.bits;
            block[at / 8] = block[at / 8] & !(1 << (at % 8)) | ((d.to_bits() >> bit & 1) as u8) << (at % 8);
        }
    }

    #[inline(always)]
    pub(crate) fn unit(&self, block: &[u8], unit: usize) -> Unit {
        let join = |field: Field, count: usize| field.join(block, unit * count, count);
        let mut low_indices = [0; 8];
        for (vector, index) in low_indices[..self.vectors()].iter_mut().enumerate() {
            *index = self.low_indices.read(block, unit * self.vectors() + vector) as u8;
        }
        let (signs, shared) = match self.signs {
            Signs::Each(field) => (std::array::from_fn(|run| field.read(block, unit * RUNS + run) as u8), 0),
            Signs::Shared(field, _) => ([0; RUNS], join(field, self.shared_signs())),
        };
        let fields = join(self.scales, self.groups())
            | join(self.high_indices, self.vectors()) << self.high_indices_at()
            | shared << self.shared_signs_at();
        Unit { low_indices, signs, fields }
    }

    /// Writes a block's weights, which are exact in `f32`.
    pub(crate) fn decode(&self, block: &[u8], values: &mut [f32]) {
        let Codebook { vector_len, entries, levels, step } = *self.codebook;
        let d = self.d(block).to_f32() * step;
        for (unit, values) in values.chunks_exact_mut(UNIT).enumerate() {
            let Unit { low_indices, signs, fields } = self.unit(block, unit);
            let field = |at: usize, bits: usize, index: usize| fields >> (at + index * bits) & ((1 << bits) - 1);
            for (weight, value) in values.iter_mut().enumerate() {
                let vector = weight / vector_len;
                let high = field(self.high_indices_at(), self.high_indices.bits, vector);
                let entry = entries[usize::from(low_indices[vector]) | (high as usize) << 8];
                let is_negative = match self.signs {
                    Signs::Shared(_, weights) => field(self.shared_signs_at(), 1, weight / weights),
                    Signs::Each(_) if self.has_parity() && weight % 8 == 7 => signs[weight / 8].count_ones() % 2,
                    Signs::Each(_) => u32::from(signs[weight / 8]) >> (weight % 8) & 1,
                };
                let code = entry >> (4 * (weight % vector_len)) & 7 | is_negative << 3;
                let scale = 2 * field(0, self.scales.bits, weight / self.group_len) + 1;
                *value = d * scale as f32 * f32::from(levels[code as usize]);
            }
        }
    }
}
