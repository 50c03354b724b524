//! Models with one thing changed, to be quantized, measured or exported as another kind of model is.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use qconv_error::Result;
use qconv_format::{Architecture, Section, TensorSource, TensorSpec};
use qconv_kernels::{DType, blocks};

/// A model whose language tensors in `f16` and `q8_0` are read as `f32`, which is exact, and which scaling keeps so.
/// So is an MTP head of any block type.
pub struct Widened {
    pub model: Arc<dyn TensorSource>,
    /// Leaves all but the MTP head as it is.
    pub only_head: bool,
}

impl TensorSource for Widened {
    fn architecture(&self) -> &Architecture {
        self.model.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        match (self.model.dtype(spec), spec.section) {
            (stored @ DType::Bf16, _) | (stored, Section::Vision) => stored,
            // However narrow a head is, rounding it again changes no reply.
            (_, Section::Mtp) => DType::F32,
            (DType::F16 | DType::Q8_0, _) if !self.only_head => DType::F32,
            (stored, _) => stored,
        }
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        if self.dtype(spec) == self.model.dtype(spec) {
            return self.model.read_rows(spec, rows);
        }
        Ok(blocks::encode_f32(&self.read_rows_f32(spec, rows)?).into())
    }

    fn read_rows_f32(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Vec<f32>> {
        self.model.read_rows_f32(spec, rows)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.model.file(name)
    }
}

/// A model whose block types are read as `bf16`.
pub struct Dequantized<'a>(pub &'a dyn TensorSource);

impl TensorSource for Dequantized<'_> {
    fn architecture(&self) -> &Architecture {
        self.0.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        Some(self.0.dtype(spec)).filter(|stored| !stored.is_quantized()).unwrap_or(DType::Bf16)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        if !self.0.dtype(spec).is_quantized() {
            return self.0.read_rows(spec, rows);
        }
        Ok(blocks::encode_bf16(&self.0.read_rows_f32(spec, rows)?).into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.0.file(name)
    }
}

/// The weights of one model with the tokenizer and the other small files of another.
pub struct WithTextOf<'a> {
    pub weights: &'a dyn TensorSource,
    pub text: &'a dyn TensorSource,
}

impl TensorSource for WithTextOf<'_> {
    fn architecture(&self) -> &Architecture {
        self.weights.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.weights.dtype(spec)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        self.weights.read_rows(spec, rows)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.text.file(name)
    }
}
