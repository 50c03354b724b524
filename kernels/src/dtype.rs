//! The table of types that a tensor can be stored in. A row says all about its type, and the rest is derived from it.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::codebook::{self, Field, IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Signs::*};
use crate::grid::{Grid, Layout, Levels::*, Plane, Scales::*};
use crate::trellis::{self, Code, TRELLIS_1, TRELLIS_2, TRELLIS_3, TRELLIS_4, TRELLIS_5, TRELLIS_6};
use {InputTransform::*, Quantizer::*};

struct Row {
    /// In flags and manifests. GGUF's, if it has one.
    name: &'static str,
    encoding: Encoding,
    /// Values in a block, and its bytes.
    block_len: usize,
    block_bytes: usize,
    /// At [`Precision::Reduced`].
    input: InputTransform,
    gguf: Option<GgufIds>,
    /// What a manifest with this type lists in `requires`, usually its name. `None` if the first release reads it.
    feature: Option<&'static str>,
    /// `None` for a type that qconv only reads.
    quantizer: Option<Quantizer>,
    /// Whether allocation may choose it. `q4_0` is left out, as `iq4_nl` is as large and always better.
    is_candidate: bool,
    /// The relative squared error of rounding normally distributed weights, by which the baseline allocation ranks
    /// types.
    usual_error: f64,
}

/// How a type's bytes are decoded. `docs/extending.md` lists the places that a new variant needs.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    F32,
    Bf16,
    F16,
    Grid(Layout),
    Codebook(codebook::Layout),
    Trellis(Code),
}

/// What is done to a linear layer's input before the product. Weights with the same transform share its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InputTransform {
    Identity,
    /// Rounding to 8 bits, with a scale for each run of 32.
    Int8,
    /// [`trellis::rotate`], and then rounding to at most 8 bits in runs of 32.
    RotatedInt8,
}

/// How exactly a linear layer reads its input. Sums are `f32` either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// As `f32`. Block types may be expanded to `f32` for it, so it is meant for small tensors and for checks.
    Full,
    /// For block types, the device may round it to 8 bits in runs of 32.
    #[default]
    Reduced,
}

#[derive(Clone, Copy, Debug)]
pub struct GgufIds {
    /// ggml's number for the type.
    pub tensor: u32,
    /// The `general.file_type` of a model that is mostly of this type.
    pub file: u32,
}

/// How weights are rounded to a type.
#[derive(Clone, Copy)]
pub(crate) enum Quantizer {
    /// Each value on its own.
    Cast,
    /// A [`ScaleSearch`](crate::solver::ScaleSearch) of so many steps `below` and `above` the natural one, `stride`
    /// apart, and of `shifts` offsets to each side. The windows are tuned on SmolLM2-1.7B, where wider or denser ones
    /// gain about 1% at most. They reach far down so that an outlier in an unimportant column can be clipped.
    GridSearch { below: i8, above: i8, stride: f32, shifts: i8 },
    /// A [`TrellisSearch`](crate::solver::TrellisSearch).
    Viterbi,
}

/// The `usual_error` of a type that qconv only reads.
const UNRANKED: f64 = f64::INFINITY;

const fn search(below: i8, above: i8, stride: f32, shifts: i8) -> Quantizer {
    GridSearch { below, above, stride, shifts }
}

const fn plane(at: usize, bits: usize, width: usize, shift: usize) -> Plane {
    Plane { at, bits, width, shift }
}

macro_rules! types {
    ($($variant:ident $name:literal { encoding: $encoding:ident $(($details:expr))?, $($fields:tt)* })*) => {
        /// How a tensor's values are stored. Block types are bit-exact with GGUF's of the same name, if it has one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        pub enum DType {
            $(#[serde(rename = $name)] $variant),*
        }

        impl DType {
            /// Every type, widest first.
            pub const ALL: [Self; TABLE.len()] = [$(Self::$variant),*];
        }

        const TABLE: &[Row] = &[$(Row { name: $name, encoding: Encoding::$encoding $(($details))?, $($fields)* }),*];

        /// Evaluates the arm for a block type's family with `index` as its constant index in [`DType::ALL`], so that a
        /// kernel is compiled for each layout.
        macro_rules! with_block_type {
            (@Grid $grid:expr, $codebook:expr, $trellis:expr) => { $grid };
            (@Codebook $grid:expr, $codebook:expr, $trellis:expr) => { $codebook };
            (@Trellis $grid:expr, $codebook:expr, $trellis:expr) => { $trellis };
            (@$other:ident $grid:expr, $codebook:expr, $trellis:expr) => { unreachable!("not a block type") };
            ($dtype:expr, $index:ident, Grid => $grid:expr, Codebook => $codebook:expr, Trellis => $trellis:expr) => {
                match $dtype {$(
                    DType::$variant => {
                        #[allow(unused, reason = "not every arm is taken")]
                        const $index: usize = DType::$variant as usize;
                        with_block_type!(@$encoding $grid, $codebook, $trellis)
                    }
                )*}
            };
        }
        pub(crate) use with_block_type;
    };
}

types! {
    F32 "f32" {
        encoding: F32,
        block_len: 1, block_bytes: 4, input: Identity, gguf: Some(GgufIds { tensor: 0, file: 0 }), feature: None,
        quantizer: Some(Cast), is_candidate: false, usual_error: 0.0,
    }
    Bf16 "bf16" {
        encoding: Bf16,
        block_len: 1, block_bytes: 2, input: Identity, gguf: Some(GgufIds { tensor: 30, file: 32 }), feature: None,
        quantizer: Some(Cast), is_candidate: true, usual_error: 0.0,
    }
    F16 "f16" {
        encoding: F16,
        block_len: 1, block_bytes: 2, input: Identity, gguf: Some(GgufIds { tensor: 1, file: 1 }),
        feature: Some("f16"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Q8_0 "q8_0" {
        encoding: Grid(Layout {
            group_len: 32, levels: Offset(128), d: 0, scales: Absent,
            codes: &[plane(2, 8, 32, 0)],
        }),
        block_len: 32, block_bytes: 34, input: Int8, gguf: Some(GgufIds { tensor: 8, file: 7 }), feature: None,
        quantizer: Some(search(12, 36, 0.008, 0)), is_candidate: true, usual_error: 0.00003,
    }
    Q6K "q6_k" {
        encoding: Grid(Layout {
            group_len: 16, levels: Offset(32), d: 208, scales: Signed(&[plane(192, 8, 16, 0)]),
            codes: &[plane(0, 4, 64, 0), plane(128, 2, 32, 4)],
        }),
        block_len: 256, block_bytes: 210, input: Int8, gguf: Some(GgufIds { tensor: 14, file: 18 }), feature: None,
        quantizer: Some(search(16, 24, 0.011, 0)), is_candidate: true, usual_error: 0.0003,
    }
    Trellis6 "trellis6" {
        encoding: Trellis(TRELLIS_6),
        block_len: 256, block_bytes: 193, input: RotatedInt8, gguf: None, feature: Some("trellis"),
        quantizer: Some(Viterbi), is_candidate: true, usual_error: 0.00033,
    }
    Q5_1 "q5_1" {
        encoding: Grid(Layout {
            group_len: 32, levels: Offset(0), d: 0, scales: Minimum,
            codes: &[plane(8, 4, 16, 0), plane(4, 1, 1, 4)],
        }),
        block_len: 32, block_bytes: 24, input: Int8, gguf: Some(GgufIds { tensor: 7, file: 9 }),
        feature: Some("q5_1"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Q5K "q5_k" {
        encoding: Grid(Layout {
            group_len: 32, levels: Offset(0), d: 0, scales: SixBit,
            codes: &[plane(48, 4, 32, 0), plane(16, 1, 32, 4)],
        }),
        block_len: 256, block_bytes: 176, input: Int8, gguf: Some(GgufIds { tensor: 13, file: 17 }), feature: None,
        quantizer: Some(search(12, 6, 0.018, 4)), is_candidate: true, usual_error: 0.0013,
    }
    Q5_0 "q5_0" {
        encoding: Grid(Layout {
            group_len: 32, levels: Offset(16), d: 0, scales: Absent,
            codes: &[plane(6, 4, 16, 0), plane(2, 1, 1, 4)],
        }),
        block_len: 32, block_bytes: 22, input: Int8, gguf: Some(GgufIds { tensor: 6, file: 8 }), feature: None,
        quantizer: Some(search(16, 10, 0.021, 0)), is_candidate: true, usual_error: 0.0018,
    }
    Trellis5 "trellis5" {
        encoding: Trellis(TRELLIS_5),
        block_len: 256, block_bytes: 161, input: RotatedInt8, gguf: None, feature: Some("trellis"),
        quantizer: Some(Viterbi), is_candidate: true, usual_error: 0.0013,
    }
    Q4_1 "q4_1" {
        encoding: Grid(Layout {
            group_len: 32, levels: Offset(0), d: 0, scales: Minimum,
            codes: &[plane(4, 4, 16, 0)],
        }),
        block_len: 32, block_bytes: 20, input: Int8, gguf: Some(GgufIds { tensor: 3, file: 3 }),
        feature: Some("q4_1"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Q4K "q4_k" {
        encoding: Grid(Layout {
            group_len: 32, levels: Offset(0), d: 0, scales: SixBit,
            codes: &[plane(16, 4, 32, 0)],
        }),
        block_len: 256, block_bytes: 144, input: Int8, gguf: Some(GgufIds { tensor: 12, file: 15 }), feature: None,
        quantizer: Some(search(10, 4, 0.02, 4)), is_candidate: true, usual_error: 0.0051,
    }
    Q4_0 "q4_0" {
        encoding: Grid(Layout { group_len: 32, levels: Offset(8), d: 0, scales: Absent, codes: &[plane(2, 4, 16, 0)] }),
        block_len: 32, block_bytes: 18, input: Int8, gguf: Some(GgufIds { tensor: 2, file: 2 }), feature: None,
        quantizer: Some(search(16, 6, 0.025, 0)), is_candidate: false, usual_error: 0.0074,
    }
    Iq4Nl "iq4_nl" {
        encoding: Grid(Layout { group_len: 32, levels: Iq4, d: 0, scales: Absent, codes: &[plane(2, 4, 16, 0)] }),
        block_len: 32, block_bytes: 18, input: Int8, gguf: Some(GgufIds { tensor: 20, file: 25 }), feature: None,
        quantizer: Some(search(12, 12, 0.025, 0)), is_candidate: true, usual_error: 0.0058,
    }
    Iq4Xs "iq4_xs" {
        encoding: Grid(Layout {
            group_len: 32, levels: Iq4, d: 0, scales: Signed(&[plane(4, 4, 1, 0), plane(2, 2, 1, 4)]),
            codes: &[plane(8, 4, 16, 0)],
        }),
        block_len: 256, block_bytes: 136, input: Int8, gguf: Some(GgufIds { tensor: 23, file: 30 }), feature: None,
        quantizer: Some(search(8, 6, 0.025, 0)), is_candidate: true, usual_error: 0.0059,
    }
    Mxfp4 "mxfp4" {
        encoding: Grid(Layout { group_len: 32, levels: Fp4, d: 0, scales: Exponent, codes: &[plane(1, 4, 16, 0)] }),
        block_len: 32, block_bytes: 17, input: Int8, gguf: Some(GgufIds { tensor: 39, file: 38 }),
        feature: Some("mxfp4"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Trellis4 "trellis4" {
        encoding: Trellis(TRELLIS_4),
        block_len: 256, block_bytes: 129, input: RotatedInt8, gguf: None, feature: Some("trellis"),
        quantizer: Some(Viterbi), is_candidate: true, usual_error: 0.005,
    }
    Q3K "q3_k" {
        encoding: Grid(Layout {
            group_len: 16, levels: Offset(4), d: 108, scales: Signed(&[plane(96, 4, 8, 0), plane(104, 2, 4, 4)]),
            codes: &[plane(32, 2, 32, 0), plane(0, 1, 32, 2)],
        }),
        block_len: 256, block_bytes: 110, input: Int8, gguf: Some(GgufIds { tensor: 11, file: 12 }), feature: None,
        quantizer: Some(search(16, 4, 0.025, 0)), is_candidate: true, usual_error: 0.023,
    }
    Iq3S "iq3_s" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ3_S, group_len: 32, d: Field::packed(0, 16), scales: Field::packed(106, 4),
            low_indices: Field::packed(2, 8), high_indices: Field::packed(66, 1),
            signs: Each(Field::packed(74, 8)),
        }),
        block_len: 256, block_bytes: 110, input: Int8, gguf: Some(GgufIds { tensor: 21, file: 26 }),
        feature: Some("iq3_s"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Iq3Xxs "iq3_xxs" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ3_XXS, group_len: 32, d: Field::packed(0, 16), scales: Field::every(8 * 66 + 28, 4, 32),
            low_indices: Field::packed(2, 8), high_indices: Field::NONE,
            signs: Each(Field::runs(8 * 66, 7, 4, 32)),
        }),
        block_len: 256, block_bytes: 98, input: Int8, gguf: Some(GgufIds { tensor: 18, file: 23 }),
        feature: Some("iq3_xxs"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Trellis3 "trellis3" {
        encoding: Trellis(TRELLIS_3),
        block_len: 256, block_bytes: 97, input: RotatedInt8, gguf: None, feature: Some("trellis"),
        quantizer: Some(Viterbi), is_candidate: true, usual_error: 0.019,
    }
    Q2K "q2_k" {
        encoding: Grid(Layout {
            group_len: 16, levels: Offset(0), d: 80, scales: Nibbles(0),
            codes: &[plane(16, 2, 32, 0)],
        }),
        block_len: 256, block_bytes: 84, input: Int8, gguf: Some(GgufIds { tensor: 10, file: 10 }), feature: None,
        quantizer: Some(search(4, 2, 0.02, 4)), is_candidate: true, usual_error: 0.088,
    }
    Iq2S "iq2_s" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ2_S, group_len: 16, d: Field::packed(0, 16), scales: Field::packed(74, 4),
            low_indices: Field::packed(2, 8), high_indices: Field::packed(66, 2),
            signs: Each(Field::packed(34, 8)),
        }),
        block_len: 256, block_bytes: 82, input: Int8, gguf: Some(GgufIds { tensor: 22, file: 29 }),
        feature: Some("iq2_s"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Iq2Xs "iq2_xs" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ2_XS, group_len: 16, d: Field::packed(0, 16), scales: Field::packed(66, 4),
            low_indices: Field::every(16, 8, 16), high_indices: Field::every(24, 1, 16),
            signs: Each(Field::every(25, 7, 16)),
        }),
        block_len: 256, block_bytes: 74, input: Int8, gguf: Some(GgufIds { tensor: 17, file: 20 }),
        feature: Some("iq2_xs"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Iq2Xxs "iq2_xxs" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ2_XXS, group_len: 32, d: Field::packed(0, 16), scales: Field::every(76, 4, 64),
            low_indices: Field::runs(16, 8, 4, 64), high_indices: Field::NONE,
            signs: Each(Field::runs(48, 7, 4, 64)),
        }),
        block_len: 256, block_bytes: 66, input: Int8, gguf: Some(GgufIds { tensor: 16, file: 19 }),
        feature: Some("iq2_xxs"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Trellis2 "trellis2" {
        encoding: Trellis(TRELLIS_2),
        block_len: 256, block_bytes: 65, input: RotatedInt8, gguf: None, feature: Some("trellis"),
        quantizer: Some(Viterbi), is_candidate: true, usual_error: 0.074,
    }
    Iq1M "iq1_m" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ1, group_len: 16, d: Field::every(8 * 48 + 12, 4, 16), scales: Field::runs(8 * 48, 3, 4, 16),
            low_indices: Field::packed(0, 8), high_indices: Field::every(8 * 32, 3, 4),
            signs: Shared(Field::every(8 * 32 + 3, 1, 4), 8),
        }),
        block_len: 256, block_bytes: 56, input: Int8, gguf: Some(GgufIds { tensor: 29, file: 31 }),
        feature: Some("iq1_m"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Iq1S "iq1_s" {
        encoding: Codebook(codebook::Layout {
            codebook: &IQ1, group_len: 32, d: Field::packed(0, 16), scales: Field::every(8 * 34 + 12, 3, 16),
            low_indices: Field::packed(2, 8), high_indices: Field::runs(8 * 34, 3, 4, 16),
            signs: Shared(Field::every(8 * 34 + 15, 1, 16), 32),
        }),
        block_len: 256, block_bytes: 50, input: Int8, gguf: Some(GgufIds { tensor: 19, file: 24 }),
        feature: Some("iq1_s"), quantizer: None, is_candidate: false, usual_error: UNRANKED,
    }
    Trellis1 "trellis1" {
        encoding: Trellis(TRELLIS_1),
        block_len: 256, block_bytes: 33, input: RotatedInt8, gguf: None, feature: Some("trellis"),
        quantizer: Some(Viterbi), is_candidate: true, usual_error: 0.28,
    }
}

impl DType {
    const fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    pub const fn name(self) -> &'static str {
        self.row().name
    }

    pub const fn encoding(self) -> Encoding {
        self.row().encoding
    }

    /// `None` unless it is an [`Encoding::Grid`].
    pub const fn grid(self) -> Option<Grid> {
        if let Encoding::Grid(layout) = self.encoding() { Some(layout.grid(self.block_len())) } else { None }
    }

    /// `None` unless it is an [`Encoding::Trellis`].
    pub const fn trellis(self) -> Option<Code> {
        if let Encoding::Trellis(code) = self.encoding() { Some(code) } else { None }
    }

    pub const fn is_trellis(self) -> bool {
        self.trellis().is_some()
    }

    /// Consecutive values that share a scale; 1 for the float types.
    pub const fn group_len(self) -> usize {
        match self.encoding() {
            Encoding::F32 | Encoding::Bf16 | Encoding::F16 => 1,
            Encoding::Grid(layout) => layout.group_len,
            Encoding::Codebook(layout) => layout.group_len,
            Encoding::Trellis(_) => trellis::BLOCK_LEN,
        }
    }

    /// The levels of a type whose codes are indices into a table of sixteen.
    pub const fn level_table(self) -> Option<[i8; 16]> {
        match self.encoding() {
            Encoding::F32 | Encoding::Bf16 | Encoding::F16 | Encoding::Trellis(_) => None,
            Encoding::Grid(layout) => layout.levels.table(),
            Encoding::Codebook(layout) => Some(layout.codebook.levels),
        }
    }

    /// Values in one block; 1 for the float types.
    pub const fn block_len(self) -> usize {
        self.row().block_len
    }

    pub const fn block_bytes(self) -> usize {
        self.row().block_bytes
    }

    /// On a GPU, where a trellis type's scale takes two bytes so that its codes stay aligned.
    pub const fn padded_block_bytes(self) -> usize {
        self.block_bytes() + self.is_trellis() as usize
    }

    /// `None` for a type that GGUF does not have.
    pub const fn gguf(self) -> Option<GgufIds> {
        self.row().gguf
    }

    /// What an artifact with this type lists in `requires`, so that an older qconv refuses it by name.
    pub const fn feature(self) -> Option<&'static str> {
        self.row().feature
    }

    pub(crate) const fn quantizer(self) -> Option<Quantizer> {
        self.row().quantizer
    }

    /// Whether a [`Solver`](crate::Solver) can round weights to it.
    pub const fn can_be_made(self) -> bool {
        self.quantizer().is_some()
    }

    /// Those that [can be made](Self::can_be_made), widest first.
    pub fn made() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.into_iter().filter(|dtype| dtype.can_be_made())
    }

    /// Whether allocation may choose it unasked.
    pub const fn is_candidate(self) -> bool {
        self.row().is_candidate
    }

    /// The squared error that rounding usually leaves, relative to the weights' squares.
    pub const fn usual_error(self) -> f64 {
        self.row().usual_error
    }

    /// The type in which a device holds weights of this type, and what it does to their input.
    pub fn loaded(self, precision: Precision) -> (Self, InputTransform) {
        let held = if precision == Precision::Full && self.is_quantized() { Self::F32 } else { self };
        (held, held.row().input)
    }

    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether a row of `columns` values is a whole number of blocks. A trellis type's last may be short.
    pub const fn fits(self, columns: usize) -> bool {
        columns.is_multiple_of(self.column_multiple())
    }

    /// What a row's length must be a multiple of.
    pub const fn column_multiple(self) -> usize {
        if self.is_trellis() { trellis::SHORT_RUN } else { self.block_len() }
    }

    /// How many rows are coded together, so that none of them can be decoded or rounded without the others.
    pub const fn tile_rows(self) -> usize {
        if self.is_trellis() { trellis::TILE_ROWS } else { 1 }
    }

    /// Bytes of a row that the type [`fits`](Self::fits).
    pub const fn row_bytes(self, columns: usize) -> usize {
        match self.trellis() {
            Some(code) => code.row_bytes(columns),
            None => columns / self.block_len() * self.block_bytes(),
        }
    }

    pub fn bits_per_weight(self) -> f64 {
        8.0 * self.block_bytes() as f64 / self.block_len() as f64
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a tensor type; the types are {types}", types = DType::ALL.map(DType::name).join(", "))]
pub struct UnknownType(String);

impl FromStr for DType {
    type Err = UnknownType;

    fn from_str(text: &str) -> Result<Self, UnknownType> {
        let found = Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| UnknownType(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_agrees_with_itself_and_with_the_others() {
        assert!(DType::ALL.is_sorted());
        assert!(DType::ALL.is_sorted_by(|a, b| a.bits_per_weight() >= b.bits_per_weight()));
        for dtype in DType::ALL {
            assert_eq!(dtype.name().parse::<DType>().unwrap(), dtype);
            assert!(dtype.can_be_made() || !dtype.is_candidate(), "{dtype}");
            assert!(dtype.gguf().is_some() || dtype.feature().is_some(), "{dtype}");
            let id = |dtype: DType| dtype.gguf().map(|ids| ids.tensor);
            assert!(DType::ALL.iter().all(|&other| other == dtype || id(other).is_none() || id(other) != id(dtype)));
            match dtype.quantizer() {
                Some(Cast) => assert!(!dtype.is_quantized(), "{dtype}"),
                // The solver knows no other table, and gives a single group no minimum.
                Some(GridSearch { .. }) => {
                    let grid = dtype.grid().unwrap();
                    assert!(grid.levels != Fp4 && (grid.groups() > 1 || !grid.has_mins()), "{dtype}");
                }
                Some(Viterbi) => {
                    let code = dtype.trellis().unwrap();
                    assert_eq!(code.row_bytes(dtype.block_len()), dtype.block_bytes(), "{dtype}");
                    assert!(code.magnitudes.len() == 2 << code.bits && code.magnitudes.is_sorted(), "{dtype}");
                }
                None => {}
            }
        }
    }
}
