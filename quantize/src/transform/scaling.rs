//! Activation-aware scaling, after AWQ (Lin et al. 2023, arXiv:2306.00978) and SmoothQuant (Xiao et al. 2022,
//! arXiv:2211.10438): a matrix's columns are multiplied by scales, and whatever produces its input is divided by them.
//!
//! The model computes the same, but a block of weights no longer mixes columns of very different size or importance.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use qconv_error::Result;
use qconv_format::{Architecture, Attention, Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{DType, Device, blocks};

use crate::forward::Input;
use crate::imatrix::SectionImatrix;
use crate::tensors::{expert_rows, matrices, slabs};
use crate::types::Types;
use crate::weights::SourceWeights;

const MAX_SCALE: f32 = 8.0;

/// A source in which one section is scaled.
pub(crate) struct Scaled<'a> {
    source: &'a dyn TensorSource,
    section: Section,
    /// Factors for a tensor's columns: one run for all, or one per expert.
    columns: BTreeMap<Role, Vec<f32>>,
    rows: BTreeMap<Role, Vec<f32>>,
}

/// Inputs that share their scales, and the tensors that produce them along a linear path.
const LINKS: [(&[Input], &[Role]); 6] = [
    (&[Input::Mixer], &[Role::MixerNorm]),
    (&[Input::Mixed], &[Role::Value, Role::ValueBias]),
    (&[Input::Ffn, Input::Routed], &[Role::FfnNorm]),
    (&[Input::Hidden], &[Role::Up]),
    (&[Input::ExpertHidden], &[Role::ExpertUp]),
    (&[Input::Joined], &[Role::MtpEmbeddingNorm, Role::MtpHiddenNorm]),
];

/// For each matrix that can be scaled, the sums of its columns' squares: one run for all, or one per expert.
pub(super) struct ColumnSquares(BTreeMap<Role, Vec<f32>>);

impl ColumnSquares {
    pub fn new(device: &dyn Device, weights: SourceWeights, section: Section) -> Result<Self> {
        let is_linked = |input| LINKS.iter().any(|(inputs, _)| inputs.contains(&input));
        let specs = matrices(weights.source.architecture(), section).into_iter();
        let mut all = BTreeMap::new();
        for spec in specs.filter(|spec| Input::of(spec.role).is_some_and(is_linked)) {
            let experts = spec.weight_shape().experts;
            let runs = if spec.role == Role::ExpertDown { experts } else { 1 };
            let mut sums = Vec::from_iter((0..runs).map(|_| device.zeros(1, spec.columns())));
            for expert in 0..experts {
                for rows in slabs(&spec, expert_rows(&spec, expert)) {
                    device.add_column_squares(&mut sums[expert % runs], &weights.rows(device, &spec, rows)?);
                }
            }
            all.insert(spec.role, device.download_all(&Vec::from_iter(&sums))?.concat());
        }
        Ok(Self(all))
    }
}

impl<'a> Scaled<'a> {
    pub fn unchanged(source: &'a dyn TensorSource, section: Section) -> Self {
        Self { source, section, columns: BTreeMap::new(), rows: BTreeMap::new() }
    }

    pub(super) fn new(
        source: &'a dyn TensorSource,
        section: Section,
        importance: &SectionImatrix,
        squares: &ColumnSquares,
        types: &Types,
    ) -> Self {
        let mut scaled = Self::unchanged(source, section);
        let specs = |roles: &[Role]| -> Vec<TensorSpec> {
            roles.iter().filter_map(|&role| source.architecture().tensor(section, role)).collect()
        };
        let is_rounded = |spec: &TensorSpec| types.get(&spec.name).is_some_and(|choice| choice.dtype.is_quantized());
        for (inputs, producers) in LINKS {
            let producers = specs(producers);
            // DeltaNet has no linear path to its output.
            if producers.is_empty() {
                continue;
            }
            let readers: Vec<_> = inputs.iter().flat_map(|input| specs(input.roles())).collect();
            let rounded: Vec<_> = readers.iter().filter(|spec| is_rounded(spec)).collect();
            let Some(mut scales) = scaled.scales(&rounded, importance, squares) else { continue };
            // Powers of two keep `bf16` exact.
            if readers.iter().chain(&producers).any(|spec| !spec.role.is_always_f32() && !is_rounded(spec)) {
                scales.iter_mut().for_each(|scale| *scale = 2f32.powi(scale.log2().round() as i32));
            }
            scaled.divide(&producers, &scales);
            for reader in readers {
                let attention = source.architecture().attention;
                let per_query = (reader.role == Role::AttentionOutput).then(|| per_query_head(&scales, attention));
                scaled.columns.insert(reader.role, per_query.unwrap_or_else(|| scales.clone()));
            }
        }
        scaled
    }

    /// `h^(1/8) / m^(1/4)` around a median of 1, where `h` is an input's importance and `m` the mean square of the
    /// weights that read it.
    fn scales(&self, readers: &[&TensorSpec], importance: &SectionImatrix, of: &ColumnSquares) -> Option<Vec<f32>> {
        let first = readers.first()?;
        let per_expert = first.role == Role::ExpertDown;
        let mut inputs = if per_expert { importance.per_expert(first) } else { importance.pooled(first) }?;
        let mut squares = vec![0.0; inputs.len()];
        for spec in readers {
            squares.iter_mut().zip(&of.0[&spec.role]).for_each(|(sum, own)| *sum += own);
        }
        let mut width = first.columns();
        if first.role == Role::AttentionOutput {
            let attention = self.architecture().attention;
            inputs = per_kv_head(&inputs, attention);
            squares = per_kv_head(&squares, attention);
            width = inputs.len();
        }
        Some(inputs.chunks(width).zip(squares.chunks(width)).flat_map(|(h, m)| balance(h, m)).collect())
    }

    fn divide(&mut self, producers: &[TensorSpec], scales: &[f32]) {
        let inverse: Vec<f32> = scales.iter().map(|scale| scale.recip()).collect();
        for spec in producers {
            let is_second_half = spec.role == Role::MtpHiddenNorm;
            match spec.shape[..] {
                [length] => {
                    self.columns.insert(spec.role, inverse[length * usize::from(is_second_half)..][..length].to_vec())
                }
                _ => self.rows.insert(spec.role, inverse.clone()),
            };
        }
    }

    /// The factors of a tensor's columns and of its rows.
    fn factors(&self, spec: &TensorSpec) -> [Option<&Vec<f32>>; 2] {
        [&self.columns, &self.rows].map(|factors| factors.get(&spec.role).filter(|_| spec.section == self.section))
    }

    pub fn changes(&self, spec: &TensorSpec) -> bool {
        self.factors(spec).iter().any(Option::is_some)
    }

    pub fn column_factors(&self, spec: &TensorSpec, expert: usize) -> Option<&[f32]> {
        let [factors, _] = self.factors(spec);
        factors.map(|factors| &factors[expert * spec.columns() % factors.len()..][..spec.columns()])
    }

    /// Counted over all experts.
    pub fn row_factors(&self, spec: &TensorSpec) -> Option<&[f32]> {
        let [_, factors] = self.factors(spec);
        factors.map(Vec::as_slice)
    }
}

fn balance(inputs: &[f32], squares: &[f32]) -> Vec<f32> {
    let mean = |values: &[f32]| values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
    let damping = 0.01 * mean(inputs);
    let floor = 1e-6 * mean(squares);
    let scale = |(&h, &m): (&f32, &f32)| (f64::from(h) + damping).powf(0.125) / (f64::from(m) + floor).powf(0.25);
    let scales: Vec<f64> = inputs.iter().zip(squares).map(scale).collect();
    let median = *scales.clone().select_nth_unstable_by(scales.len() / 2, f64::total_cmp).1;
    let relative = scales.iter().map(|scale| (scale / median) as f32);
    relative.map(|scale| if scale.is_finite() { scale.clamp(MAX_SCALE.recip(), MAX_SCALE) } else { 1.0 }).collect()
}

/// The value channel that a channel of the attention's output reads.
fn value_channel(channel: usize, attention: Attention) -> usize {
    let size = attention.head_size;
    channel / size / (attention.heads / attention.kv_heads) * size + channel % size
}

fn per_kv_head(values: &[f32], attention: Attention) -> Vec<f32> {
    let mut sums = vec![0.0; attention.kv_heads * attention.head_size];
    values.iter().enumerate().for_each(|(channel, value)| sums[value_channel(channel, attention)] += value);
    sums
}

fn per_query_head(values: &[f32], attention: Attention) -> Vec<f32> {
    (0..attention.heads * attention.head_size).map(|channel| values[value_channel(channel, attention)]).collect()
}

impl TensorSource for Scaled<'_> {
    fn architecture(&self) -> &Architecture {
        self.source.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        let is_power_of_two = |factor: &f32| factor.to_bits() << 9 == 0;
        let exact = self.factors(spec).into_iter().flatten().flatten().all(is_power_of_two);
        if exact { self.source.dtype(spec) } else { DType::F32 }
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        if !self.changes(spec) {
            return self.source.read_rows(spec, rows);
        }
        let dtype = self.dtype(spec);
        let mut bytes = Vec::with_capacity(rows.len() * dtype.row_bytes(spec.columns()));
        for rows in slabs(spec, rows) {
            bytes.extend_from_slice(&blocks::encode(dtype, &self.read_rows_f32(spec, rows)?));
        }
        Ok(bytes.into())
    }

    fn read_rows_f32(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = self.source.read_rows_f32(spec, rows.clone())?;
        for (row, values) in rows.zip(values.chunks_exact_mut(spec.columns())) {
            if let Some(factors) = self.column_factors(spec, row / spec.weight_shape().rows) {
                values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            }
            if let Some(factors) = self.row_factors(spec) {
                values.iter_mut().for_each(|value| *value *= factors[row]);
            }
        }
        Ok(values)
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.source.file(name)
    }
}
