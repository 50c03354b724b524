//! Where each canonical tensor is among the stored ones.

use std::collections::HashMap;
use std::ops::Range;

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::{Architecture, Role, Section, TensorSpec};
use qconv_kernels::{DType, blocks};

use super::files::{DAMAGE_HINT, Files, Stored};
use crate::checkpoint::all_finite;

/// Matrices that llama.cpp's converter may store as one, with their rows one after another in each expert.
const MERGED: [(&str, &[Role]); 5] = [
    ("attn_qkv_gate.weight", &[Role::DeltaQkv, Role::DeltaGate]),
    ("ssm_beta_alpha.weight", &[Role::DeltaBeta, Role::DeltaAlpha]),
    ("ffn_gate_up_exps.weight", &[Role::ExpertGate, Role::ExpertUp]),
    ("attn_qkv.weight", &[Role::Query, Role::Key, Role::Value]),
    ("attn_qkv.bias", &[Role::QueryBias, Role::KeyBias, Role::ValueBias]),
];

/// By canonical name.
pub(super) type Views = HashMap<String, View>;

pub(super) struct View {
    stored: Stored,
    stored_name: String,
    /// Values before it in each expert, and values from one expert to the next.
    start: usize,
    stride: usize,
}

/// Finds every tensor of `specs`, and refuses a stored one that is neither among them nor spare.
pub(super) fn bind(
    files: &Files,
    architecture: &Architecture,
    specs: Vec<TensorSpec>,
    is_spare: impl Fn(&str) -> bool,
) -> Result<Views> {
    let locate = |spec: TensorSpec| View::locate(files, architecture, &spec).map(|view| (spec.name, view));
    let views: Views = specs.into_iter().map(locate).collect::<Result<_>>()?;
    let mut unused: Vec<_> =
        files.tensors.keys().filter(|name| !views.contains_key(*name) && !is_spare(name)).collect();
    unused.retain(|name| views.values().all(|view| view.stored_name != **name));
    if let Some(name) = unused.first() {
        bail!(
            "its tensor {name:?} has no place in a {} model",
            architecture.family,
            hint = "take a file of the plain model; qconv would compute something else without that tensor"
        );
    }
    Ok(views)
}

/// The values of one expert, or of the whole tensor.
fn expert_length(spec: &TensorSpec) -> usize {
    spec.shape.iter().rev().take(2).product()
}

impl View {
    fn locate(files: &Files, architecture: &Architecture, spec: &TensorSpec) -> Result<Self> {
        let mut name = spec.name.clone();
        let mut parts = vec![spec.clone()];
        if !files.tensors.contains_key(&name) {
            if let Some((suffix, roles)) = MERGED.iter().find(|(_, roles)| roles.contains(&spec.role)) {
                let layer = if let Section::Layer(index) = spec.section { index } else { architecture.layers.len() };
                name = format!("blk.{layer}.{suffix}");
                parts = roles.iter().filter_map(|&role| architecture.tensor(spec.section, role)).collect();
            } else if spec.role == Role::MtpOutputNorm {
                // As in llama.cpp.
                name = "output_norm.weight".into();
            }
        }
        let stored = files.tensors.get(&name).with_context(|| format!("it has no tensor `{}`", spec.name))?;
        let mut shape = spec.shape.clone();
        let axis = spec.shape.len().saturating_sub(2);
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&length| length != 1).collect::<Vec<_>>();
        ensure!(
            squeezed(&stored.shape) == squeezed(&shape) && stored.dtype.fits(spec.columns()),
            "its `{name}` has the shape {:?}, and its metadata implies {shape:?}",
            stored.shape
        );
        let start = parts.iter().take_while(|part| *part != spec).map(expert_length).sum();
        Ok(Self { stored: stored.clone(), stored_name: name, start, stride: parts.iter().map(expert_length).sum() })
    }

    /// The stored type, but for the few small tensors that the kernels take only as floats.
    pub fn dtype(&self, spec: &TensorSpec) -> DType {
        if spec.role.takes(self.stored.dtype) { self.stored.dtype } else { DType::F32 }
    }

    pub fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Vec<u8>> {
        ensure!(rows.start <= rows.end && rows.end <= spec.rows(), "`{}` has no rows {rows:?}", spec.name);
        let length = expert_length(spec);
        let first = rows.start * spec.columns();
        let end = rows.end * spec.columns();
        let position = |expert: usize, value: usize| expert * self.stride + self.start + value;
        let bytes = if self.stride == length || spec.elements() == length {
            self.stored.read(position(0, first)..position(0, end))?
        } else {
            let mut bytes = Vec::with_capacity(self.stored.dtype.row_bytes(end - first));
            for expert in first / length..end.div_ceil(length) {
                let within = first.saturating_sub(expert * length)..length.min(end - expert * length);
                bytes.extend(self.stored.read(position(expert, within.start)..position(expert, within.end))?);
            }
            bytes
        };
        let stored = self.stored.dtype;
        ensure!(
            stored.is_quantized() || all_finite(stored, &bytes),
            "the GGUF file's `{}` holds a NaN or an infinity",
            self.stored_name,
            hint = DAMAGE_HINT
        );
        Ok(if stored == self.dtype(spec) { bytes } else { blocks::encode_f32(&blocks::decode(stored, &bytes)) })
    }
}
