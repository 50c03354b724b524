//! The family of GGUF block types that store a weight as `d * scale[group] * level(code) - dmin * min[group]`.
//!
//! A [`Layout`] says where a block keeps those fields. The [`Grid`] that follows from it gives only their ranges, and
//! is all that rounding and the matrix kernels know of a type. A *group* is llama.cpp's sub-block. The grid here is the
//! evenly scaled set of values that a weight can take, not a codebook such as llama.cpp's `iq3s_grid`.

/// The sixteen unevenly spaced levels of `iq4_nl` and `iq4_xs`.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Those of `mxfp4`: the OCP Microscaling format's E2M1 values, doubled.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The code minus this number.
    Offset(u8),
    /// The entry of [`IQ4_LEVELS`].
    Iq4,
    /// A float of four bits, doubled.
    Fp4,
}

impl Levels {
    pub const fn table(self) -> Option<[i8; 16]> {
        match self {
            Self::Offset(_) => None,
            Self::Iq4 => Some(IQ4_LEVELS),
            Self::Fp4 => Some(FP4_LEVELS),
        }
    }
}

/// The values that one block type can represent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub block_len: usize,
    /// Consecutive values that share an integer scale and minimum.
    pub group_len: usize,
    pub code_bits: u32,
    pub levels: Levels,
    /// Lowest and highest integer scale; both 1 where the block is a single group.
    pub scale_range: (i8, i8),
    /// Highest integer minimum; 0 for a type without minima.
    pub max_min: u8,
    /// Whether a block has no `d`, and its one scale stands for that power of two.
    pub has_exponent: bool,
}

impl Grid {
    pub const fn groups(&self) -> usize {
        self.block_len / self.group_len
    }

    pub const fn has_mins(&self) -> bool {
        self.max_min > 0
    }

    #[inline]
    pub const fn level(&self, code: u8) -> i32 {
        match self.levels {
            Levels::Offset(offset) => code as i32 - offset as i32,
            Levels::Iq4 => IQ4_LEVELS[code as usize & 15] as i32,
            Levels::Fp4 => FP4_LEVELS[code as usize & 15] as i32,
        }
    }
}

/// Where a block keeps each field. One description serves reading and writing, on the CPU and in CUDA.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub group_len: usize,
    pub levels: Levels,
    /// The offset of the `f16` scale `d`. In a type with minima, `dmin` follows it.
    pub d: usize,
    pub scales: Scales,
    pub codes: &'static [Plane],
}

/// How a block keeps its groups' integer scales and minima.
#[derive(Clone, Copy, Debug)]
pub enum Scales {
    /// The block is a single group, with no minimum.
    Absent,
    /// The block is a single group, and `d` is followed by a minimum that is added: `-dmin`.
    Minimum,
    /// The block is a single group, and in place of `d` has a byte `e`, which stands for `2^(e - 128)`.
    Exponent,
    /// Scales around zero, and no minima.
    Signed(&'static [Plane]),
    /// From this offset on, a byte for each group: the scale in its lower half, the minimum in its upper.
    Nibbles(usize),
    /// Six bits each, in the twelve bytes from the fifth on.
    SixBit,
}

impl Layout {
    pub const fn grid(&self, block_len: usize) -> Grid {
        let (scale_range, max_min) = match self.scales {
            Scales::Absent => ((1, 1), 0),
            Scales::Minimum => ((1, 1), 1),
            Scales::Exponent => ((i8::MIN, i8::MAX), 0),
            Scales::Signed(planes) => ((i8::MIN >> (8 - bits(planes)), i8::MAX >> (8 - bits(planes))), 0),
            Scales::Nibbles(_) => ((0, 15), 15),
            Scales::SixBit => ((0, 63), 63),
        };
        let Self { group_len, levels, codes, .. } = *self;
        let has_exponent = matches!(self.scales, Scales::Exponent);
        Grid { block_len, group_len, code_bits: bits(codes), levels, scale_range, max_min, has_exponent }
    }
}

/// Some bits of every code or scale, from byte `at` on. Each `width` bytes hold `8 / bits` runs of `width` fields,
/// lowest bits first. So with `bits` 4 and `width` 16, byte `j` has field `j` in its low half and field `j + 16` in its
/// high half.
///
/// A field has one plane or two, the lower first, and counts from its lowest value. Whole bytes are stored signed.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    pub at: usize,
    pub bits: usize,
    pub width: usize,
    /// Position of these bits within the field.
    pub shift: usize,
}

const fn bits(planes: &[Plane]) -> u32 {
    let highest = planes.last().expect("a field has a plane");
    (highest.shift + highest.bits) as u32
}

impl Plane {
    #[inline(always)]
    pub(crate) fn read(self, bytes: &[u8], fields: &mut [u8]) {
        let per_byte = 8 / self.bits;
        let mask = 0xff >> (8 - self.bits);
        for (run, fields) in fields.chunks_exact_mut(self.width).enumerate() {
            let bytes = &bytes[self.at + run / per_byte * self.width..][..self.width];
            for (field, byte) in fields.iter_mut().zip(bytes) {
                *field |= (byte >> (run % per_byte * self.bits) & mask) << self.shift;
            }
        }
    }

    pub(crate) fn write(self, fields: &[u8], bytes: &mut [u8]) {
        let per_byte = 8 / self.bits;
        let mask = 0xff >> (8 - self.bits);
        for (run, fields) in fields.chunks_exact(self.width).enumerate() {
            let bytes = &mut bytes[self.at + run / per_byte * self.width..][..self.width];
            for (field, byte) in fields.iter().zip(bytes) {
                *byte |= (field >> self.shift & mask) << (run % per_byte * self.bits);
            }
        }
    }
}
