//! The types a tensor can be stored in.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a tensor's values are stored. Block types are bit-exact with GGUF's of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DType {
    F32,
    Bf16,
    Q8_0,
    Q6K,
    Q5K,
    Q5_0,
    Q4K,
    Q4_0,
    Iq4Nl,
    Iq4Xs,
    Q3K,
    Q2K,
}

impl DType {
    /// Every type, widest first.
    pub const ALL: [Self; 12] = [
        Self::F32,
        Self::Bf16,
        Self::Q8_0,
        Self::Q6K,
        Self::Q5K,
        Self::Q5_0,
        Self::Q4K,
        Self::Q4_0,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Q3K,
        Self::Q2K,
    ];

    /// Name, values per block and bytes per block.
    const fn facts(self) -> (&'static str, usize, usize) {
        match self {
            Self::F32 => ("f32", 1, 4),
            Self::Bf16 => ("bf16", 1, 2),
            Self::Q8_0 => ("q8_0", 32, 34),
            Self::Q6K => ("q6_k", 256, 210),
            Self::Q5K => ("q5_k", 256, 176),
            Self::Q5_0 => ("q5_0", 32, 22),
            Self::Q4K => ("q4_k", 256, 144),
            Self::Q4_0 => ("q4_0", 32, 18),
            Self::Iq4Nl => ("iq4_nl", 32, 18),
            Self::Iq4Xs => ("iq4_xs", 256, 136),
            Self::Q3K => ("q3_k", 256, 110),
            Self::Q2K => ("q2_k", 256, 84),
        }
    }

    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// Values in one block; 1 for the float types.
    pub const fn block_len(self) -> usize {
        self.facts().1
    }

    pub const fn block_bytes(self) -> usize {
        self.facts().2
    }

    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether a row of `columns` values is a whole number of blocks.
    pub const fn fits(self, columns: usize) -> bool {
        columns.is_multiple_of(self.block_len())
    }

    /// Bytes of a row that the type [`fits`](Self::fits).
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block_len() * self.block_bytes()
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
