//! The levels of each rate. Lloyd's algorithm fitted them to normal samples, with the Viterbi search as its assignment.

#[derive(Clone, Copy, Debug)]
pub struct Code {
    /// Of each weight.
    pub bits: usize,
    /// The upper half of the levels.
    pub magnitudes: &'static [i8],
    /// The root mean square, in levels, of the weights that they suit best.
    pub rms: f32,
}

impl Code {
    /// Whether the levels have only seven bits, which lets AVX2 sum their products in 16.
    pub const fn is_narrow(&self) -> bool {
        self.magnitudes[self.magnitudes.len() - 1] < 64
    }
}

pub const TRELLIS_1: Code = Code { bits: 1, magnitudes: &[12, 22, 26, 63], rms: 41.8 };

pub const TRELLIS_2: Code = Code { bits: 2, magnitudes: &[3, 6, 13, 18, 25, 33, 42, 63], rms: 29.9 };

pub const TRELLIS_3: Code =
    Code { bits: 3, magnitudes: &[1, 3, 5, 7, 9, 11, 14, 16, 19, 22, 25, 28, 33, 39, 48, 63], rms: 23.5 };

pub const TRELLIS_4: Code = Code {
    bits: 4,
    magnitudes: &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 19, 20, 22, 23, 25, 27, 29, 31, 34, 37, 41, 46,
        52, 63,
    ],
    rms: 20.3,
};

pub const TRELLIS_5: Code = Code {
    bits: 5,
    magnitudes: &[
        0, 1, 2, 3, 4, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 16, 18, 18, 19, 20, 22, 22, 24, 24, 26, 26, 28,
        29, 30, 31, 32, 33, 34, 36, 37, 38, 39, 41, 42, 43, 45, 46, 48, 50, 51, 53, 55, 57, 58, 61, 63, 66, 69, 73, 77,
        81, 86, 92, 100, 111, 127,
    ],
    rms: 35.0,
};

pub const TRELLIS_6: Code = Code {
    bits: 6,
    magnitudes: &[
        0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 13, 14,
        14, 15, 15, 16, 16, 16, 17, 17, 18, 19, 19, 19, 20, 20, 21, 21, 22, 22, 23, 23, 24, 24, 25, 25, 26, 26, 27, 27,
        28, 28, 29, 30, 30, 31, 31, 32, 32, 33, 34, 34, 35, 35, 36, 36, 37, 38, 38, 39, 40, 40, 41, 42, 42, 43, 43, 45,
        45, 46, 47, 47, 48, 49, 50, 51, 52, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 63, 64, 65, 67, 68, 70, 71, 73, 75,
        77, 79, 82, 85, 88, 91, 95, 101, 107, 116, 127,
    ],
    rms: 33.2,
};
