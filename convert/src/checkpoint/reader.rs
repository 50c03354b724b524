//! How one canonical tensor comes from stored ones: which rows, in which order, with what done to the values.

use std::ops::Range;

use qconv_error::{Result, bail};
use qconv_format::{Architecture, DeltaNet, Family, Role, TensorSpec};
use qconv_kernels::{DType, blocks};
use rayon::prelude::*;

use super::matrix::all_finite;
use super::names::{ExpertLayout, patch_frame};
use super::part::Part;

/// Values that are decoded together, on their way to another type.
const DECODED_AT_ONCE: usize = 1 << 18;

/// Where each canonical row or column is in the checkpoint.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Permutation {
    Same,
    /// From `start` on, heads of `size` go from grouped by key head to tiled over the key heads.
    TiledHeads {
        start: usize,
        size: usize,
        key_heads: usize,
        group: usize,
    },
    /// The two halves of each head are interleaved.
    RotaryPairs {
        head_size: usize,
    },
    /// Runs of `length` take turns between `count` tensors, of which this is number `index`.
    Slice {
        length: usize,
        count: usize,
        index: usize,
    },
}

impl Permutation {
    fn tiled(delta: DeltaNet, start: usize, size: usize) -> Self {
        match delta.value_heads / delta.key_heads {
            1 => Self::Same,
            group => Self::TiledHeads { start, size, key_heads: delta.key_heads, group },
        }
    }

    pub fn of_rows(architecture: &Architecture, spec: &TensorSpec, layout: ExpertLayout) -> Self {
        if let (Some(index), Some(vision)) = (patch_frame(spec), architecture.vision) {
            return Self::Slice { length: vision.patch_size, count: vision.temporal_patch_size, index };
        }
        match (spec.role, architecture.delta_net) {
            (Role::DeltaQkv | Role::DeltaConv, Some(delta)) => {
                Self::tiled(delta, 2 * delta.key_heads * delta.head_size, delta.head_size)
            }
            (Role::DeltaGate, Some(delta)) => Self::tiled(delta, 0, delta.head_size),
            (Role::DeltaAlpha | Role::DeltaBeta, Some(delta)) => Self::tiled(delta, 0, 1),
            (Role::Query | Role::Key, _) if architecture.family == Family::Llama => {
                Self::RotaryPairs { head_size: architecture.attention.head_size }
            }
            (Role::ExpertGate | Role::ExpertUp, _) if layout == ExpertLayout::Fused => {
                Self::Slice { length: spec.shape[1], count: 2, index: usize::from(spec.role == Role::ExpertUp) }
            }
            _ => Self::Same,
        }
    }

    pub fn of_columns(architecture: &Architecture, role: Role) -> Self {
        match (role, architecture.delta_net) {
            (Role::DeltaOutput, Some(delta)) => Self::tiled(delta, 0, delta.head_size),
            (Role::DeltaDecayRate | Role::DeltaDtBias, Some(delta)) => Self::tiled(delta, 0, 1),
            _ => Self::Same,
        }
    }

    /// The stored position of canonical position `at`, and how many from there on stay together.
    pub fn run(self, at: usize) -> (usize, usize) {
        match self {
            Self::Same => (at, usize::MAX),
            Self::TiledHeads { start, .. } if at < start => (at, start - at),
            Self::TiledHeads { start, size, key_heads, group } => {
                let head = (at - start) / size;
                let within = (at - start) % size;
                (start + (head % key_heads * group + head / key_heads) * size + within, size - within)
            }
            Self::RotaryPairs { head_size } => {
                let within = at % head_size;
                (at - within + within / 2 + within % 2 * (head_size / 2), 1)
            }
            Self::Slice { length, count, index } => {
                ((at / length * count + index) * length + at % length, length - at % length)
            }
        }
    }

    /// The stored ranges that make up a canonical one.
    fn runs(self, mut range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let (start, length) = (!range.is_empty()).then(|| self.run(range.start))?;
            let length = length.min(range.len());
            range.start += length;
            Some(start..start + length)
        })
    }
}

pub(super) fn value_transform(family: Family, role: Role) -> Option<fn(f32) -> f32> {
    use Role::*;
    match role {
        // In f64, so that the rounded result does not depend on the platform's `expf`.
        DeltaDecayRate => Some(|log| -f64::from(log).exp() as f32),
        OutputNorm | MixerNorm | FfnNorm | QueryNorm | KeyNorm | MtpEmbeddingNorm | MtpHiddenNorm | MtpOutputNorm
            if family == Family::Qwen35 =>
        {
            Some(|weight| 1.0 + weight)
        }
        _ => None,
    }
}

pub(super) struct TensorReader {
    pub dtype: DType,
    /// One tensor, or one per expert.
    parts: Vec<Part>,
    rows_per_part: usize,
    columns: usize,
    row_order: Permutation,
    column_order: Permutation,
    transform: Option<fn(f32) -> f32>,
}

impl TensorReader {
    pub fn new(architecture: &Architecture, spec: &TensorSpec, layout: ExpertLayout, parts: Vec<Part>) -> Self {
        let wide = spec.role.is_always_f32() || parts.iter().any(|part| part.base.needs_f32());
        Self {
            dtype: if wide { DType::F32 } else { DType::Bf16 },
            rows_per_part: spec.rows() / parts.len(),
            parts,
            columns: spec.columns(),
            row_order: Permutation::of_rows(architecture, spec, layout),
            column_order: Permutation::of_columns(architecture, spec.role),
            transform: value_transform(architecture.family, spec.role),
        }
    }

    pub fn rows(&self) -> usize {
        self.rows_per_part * self.parts.len()
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        if self.parts[0].edit.is_none() {
            return self.read_on_one_thread(rows);
        }
        // Merging takes a multiplication for each weight and rank, which is far more work than reading.
        let row_bytes = self.dtype.row_bytes(self.columns);
        let step = DECODED_AT_ONCE.div_ceil(self.columns);
        let mut output = vec![0; rows.len() * row_bytes];
        output.par_chunks_mut(step * row_bytes).enumerate().try_for_each(|(index, piece)| {
            let first = rows.start + index * step;
            self.read_on_one_thread(first..first + piece.len() / row_bytes).map(|bytes| piece.copy_from_slice(&bytes))
        })?;
        Ok(output)
    }

    fn read_on_one_thread(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let runs = self.stored_runs(rows.clone());
        if let [(part, run)] = &runs[..]
            && self.column_order == Permutation::Same
        {
            return self.read_run(part, run.clone());
        }
        let value_bytes = self.dtype.block_bytes();
        let row_bytes = self.dtype.row_bytes(self.columns);
        let column_runs: Vec<_> = self.column_order.runs(0..self.columns).collect();
        let mut output = Vec::with_capacity(rows.len() * row_bytes);
        for (part, run) in runs {
            for row in self.read_run(part, run)?.chunks_exact(row_bytes) {
                for columns in &column_runs {
                    output.extend_from_slice(&row[columns.start * value_bytes..columns.end * value_bytes]);
                }
            }
        }
        Ok(output)
    }

    fn stored_runs(&self, rows: Range<usize>) -> Vec<(&Part, Range<usize>)> {
        let mut runs = Vec::new();
        for index in rows.start / self.rows_per_part..rows.end.div_ceil(self.rows_per_part) {
            let first = index * self.rows_per_part;
            let within = rows.start.saturating_sub(first)..self.rows_per_part.min(rows.end - first);
            runs.extend(self.row_order.runs(within).map(|run| (&self.parts[index], run)));
        }
        runs
    }

    /// Consecutive stored rows in the canonical type, with their columns still in stored order.
    fn read_run(&self, part: &Part, rows: Range<usize>) -> Result<Vec<u8>> {
        if part.base.is(self.dtype) && part.edit.is_none() && self.transform.is_none() {
            let bytes = part.base.read(rows.clone(), self.columns)?;
            self.require_finite(part, rows.start, self.dtype, &bytes)?;
            return Ok(bytes);
        }
        let mut output = Vec::with_capacity(rows.len() * self.dtype.row_bytes(self.columns));
        let step = DECODED_AT_ONCE.div_ceil(self.columns);
        for first in rows.clone().step_by(step) {
            let mut values = part.decode(first..rows.end.min(first + step), self.columns)?;
            if let Some(transform) = self.transform {
                // Checked before as well as after, since `exp` makes negative infinity finite.
                self.require_finite(part, first, DType::F32, &blocks::encode_f32(&values))?;
                values.iter_mut().for_each(|value| *value = transform(*value));
            }
            output.append(&mut blocks::encode(self.dtype, &values));
        }
        self.require_finite(part, rows.start, self.dtype, &output)?;
        Ok(output)
    }

    fn require_finite(&self, part: &Part, first_row: usize, dtype: DType, bytes: &[u8]) -> Result<()> {
        if all_finite(dtype, bytes) {
            return Ok(());
        }
        let rows = bytes.chunks_exact(dtype.row_bytes(self.columns));
        let row = first_row + rows.take_while(|row| all_finite(dtype, row)).count();
        bail!(
            "`{}` in {} has a NaN or infinite weight in row {row}{}",
            part.base.stored.name,
            part.base.stored.shard.path().display(),
            if part.edit.is_some() { ", with the adapter merged" } else { "" },
            hint = "download the file again; if it is intact, the model was saved with broken weights"
        )
    }
}
