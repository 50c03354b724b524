//! The one way the rest of qconv reads a model, whether it is a checkpoint or an artifact.

use std::borrow::Cow;
use std::ops::Range;

use qconv_error::Result;
use qconv_kernels::{DType, blocks};

use crate::embedding::PIPELINE_FILE;
use crate::{Architecture, TensorSpec};

/// The small files that travel with the weights, where the source has them.
pub const MODEL_FILES: [&str; 12] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "config_sentence_transformers.json",
    PIPELINE_FILE,
    "LICENSE",
    "NOTICE",
];

/// Those of the [`MODEL_FILES`] that say how images are prepared for the vision tower.
pub const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

/// The two files of a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// What a checkpoint without a `LICENSE` may call that file.
pub const OTHER_LICENCE_FILES: [&str; 3] = ["LICENSE.txt", "LICENSE.md", "LICENCE"];

/// Canonical tensors: those of [`Architecture::tensors`], in GGUF's head order, with norms as `1 + w` where the
/// family adds one, and DeltaNet's decay rate as `-exp(A_log)`.
///
/// Opening a source checks every name and shape, so reading fails only on the contents.
pub trait TensorSource: Send + Sync {
    fn architecture(&self) -> &Architecture;

    /// The type in which [`read_rows`](Self::read_rows) gives one of the architecture's tensors.
    fn dtype(&self, spec: &TensorSpec) -> DType;

    /// Some of a tensor's [`rows`](TensorSpec::rows), as stored. Memory used is in proportion to the range.
    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>>;

    /// One of [`MODEL_FILES`], if the model has it.
    fn file(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// The type that holds the most weights of these tensors.
    fn main_type(&self, specs: &[TensorSpec]) -> DType {
        let weights = |dtype: &DType| -> usize {
            specs.iter().filter(|spec| self.dtype(spec) == *dtype).map(TensorSpec::elements).sum()
        };
        DType::ALL.into_iter().max_by_key(weights).unwrap_or(DType::F32)
    }

    fn read(&self, spec: &TensorSpec) -> Result<Cow<'_, [u8]>> {
        self.read_rows(spec, 0..spec.rows())
    }

    fn read_rows_f32(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Vec<f32>> {
        let dtype = self.dtype(spec);
        let first = rows.start - rows.start % dtype.tile_rows();
        let tiles = self.read_rows(spec, first..rows.end.next_multiple_of(dtype.tile_rows()))?;
        Ok(blocks::decode_rows(dtype, spec.columns(), &tiles, rows.start - first..rows.end - first))
    }

    fn read_f32(&self, spec: &TensorSpec) -> Result<Vec<f32>> {
        self.read_rows_f32(spec, 0..spec.rows())
    }
}
