//! The rows of one stored tensor, as numbers.

use std::ops::Range;
use std::sync::LazyLock;

use half::f16;
use qconv_error::{Result, bail};
use qconv_kernels::{DType, blocks};
use safetensors::Dtype;

use super::shards::Stored;
use crate::config::ORIGINAL_HINT;

/// A stored tensor, seen as rows of its last axis.
#[derive(Clone)]
pub(super) struct StoredMatrix {
    pub stored: Stored,
    encoding: Encoding,
}

#[derive(Clone)]
enum Encoding {
    Native(DType),
    F16,
    Fp8 { scales: Box<StoredMatrix>, block: [usize; 2] },
}

impl StoredMatrix {
    pub fn plain(stored: Stored) -> Result<Self> {
        let encoding = match stored.dtype {
            Dtype::BF16 => Encoding::Native(DType::Bf16),
            Dtype::F32 => Encoding::Native(DType::F32),
            Dtype::F16 => Encoding::F16,
            other => bail!("`{}` is stored as {other}, which qconv does not read", stored.name, hint = ORIGINAL_HINT),
        };
        Ok(Self { stored, encoding })
    }

    pub fn block_scaled(stored: Stored, scales: Stored, block: [usize; 2]) -> Result<Self> {
        Ok(Self { stored, encoding: Encoding::Fp8 { scales: Box::new(Self::plain(scales)?), block } })
    }

    /// Whether the stored bytes are already of this type.
    pub fn is(&self, dtype: DType) -> bool {
        matches!(self.encoding, Encoding::Native(native) if native == dtype)
    }

    /// Whether bf16 would lose precision that the checkpoint has.
    pub fn needs_f32(&self) -> bool {
        matches!(self.encoding, Encoding::Native(DType::F32) | Encoding::F16)
    }

    pub fn columns(&self) -> usize {
        self.stored.shape.last().copied().unwrap_or(1)
    }

    /// As stored.
    pub fn read(&self, rows: Range<usize>, columns: usize) -> Result<Vec<u8>> {
        let row = columns * self.stored.dtype.bitsize() / 8;
        self.stored.read(rows.start * row..rows.end * row)
    }

    /// The rows must not be none.
    pub fn decode(&self, rows: Range<usize>, columns: usize) -> Result<Vec<f32>> {
        let bytes = self.read(rows.clone(), columns)?;
        Ok(match &self.encoding {
            Encoding::Native(dtype) => blocks::decode(*dtype, &bytes),
            Encoding::F16 => bytes.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half).to_f32()).collect(),
            Encoding::Fp8 { scales, block } => {
                let [first, last] = [rows.start, rows.end - 1].map(|row| self.scale_row(row, block[0]));
                let factors = scales.decode(first..last + 1, scales.columns())?;
                let table = &*E4M3;
                let mut values = Vec::with_capacity(bytes.len());
                for (row, codes) in rows.zip(bytes.chunks(columns)) {
                    let factors = &factors[(self.scale_row(row, block[0]) - first) * scales.columns()..];
                    for (codes, factor) in codes.chunks(block[1]).zip(factors) {
                        values.extend(codes.iter().map(|&code| table[code as usize] * factor));
                    }
                }
                values
            }
        })
    }

    /// Blocks start anew with each expert of a fused tensor.
    fn scale_row(&self, row: usize, block_rows: usize) -> usize {
        let height = self.stored.shape.iter().rev().nth(1).copied().unwrap_or(1);
        row / height * height.div_ceil(block_rows) + row % height / block_rows
    }
}

/// Every FP8 value: a sign, four exponent bits biased by 7, three fraction bits, and no infinity.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let magnitude = match (code as i32 >> 3 & 15, code as i32 & 7) {
            (15, 7) => f32::NAN,
            (0, fraction) => fraction as f32 / 512.0,
            (exponent, fraction) => ((8 + fraction) << exponent) as f32 / 1024.0,
        };
        if code < 128 { magnitude } else { -magnitude }
    })
});

/// Whether f32 or bf16 values are all finite.
///
/// An exponent of all ones, plus one, carries into the sign bit. That tests a word at a time without a branch,
/// which is fast even where the compiler does not vectorize.
pub(crate) fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    let lanes: u64 = if dtype == DType::F32 { 0x0001_0000_0001_0000 } else { 0x0001_0001_0001_0001 };
    let ones = lanes * if dtype == DType::F16 { 0x0400 } else { 0x0080 };
    let signs = lanes * 0x8000;
    let exponents = signs - ones;
    let carry = |word: [u8; 8]| (u64::from_le_bytes(word) & exponents).wrapping_add(ones);
    let (words, rest) = bytes.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    words.iter().fold(carry(last), |carries, &word| carries | carry(word)) & signs == 0
}
