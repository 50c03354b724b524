//! Which tensors are rounded, and reading them in pieces.

use std::ops::Range;

use qconv_error::{Result, ensure};
use qconv_format::{Architecture, Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{Device, Matrix};

const SLAB_VALUES: usize = 1 << 23;

/// Cuts some rows of a tensor into slabs small enough to hold several times over.
pub(crate) fn slabs(spec: &TensorSpec, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    runs(rows, slab_rows(spec))
}

pub(crate) fn slab_rows(spec: &TensorSpec) -> usize {
    (SLAB_VALUES / spec.columns()).next_multiple_of(64).max(64)
}

pub(crate) fn expert_rows(spec: &TensorSpec, expert: usize) -> Range<usize> {
    let rows = spec.weight_shape().rows;
    expert * rows..(expert + 1) * rows
}

pub(crate) fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

pub(crate) fn finite_rows(source: &dyn TensorSource, spec: &TensorSpec, rows: Range<usize>) -> Result<Vec<f32>> {
    let values = source.read_rows_f32(spec, rows)?;
    ensure!(
        all_finite(&values),
        "`{}` holds a NaN or an infinity",
        spec.name,
        hint = "the source is damaged; fetch it again or use another revision"
    );
    Ok(values)
}

pub(crate) fn vector(device: &dyn Device, values: Vec<f32>) -> Matrix {
    device.upload(1, values.len(), values)
}

pub(crate) fn pick_rows(device: &dyn Device, matrix: &Matrix, rows: impl IntoIterator<Item = usize>) -> Matrix {
    device.gather(&rows.into_iter().map(|row| (matrix, row)).collect::<Vec<_>>())
}

/// One matrix below the other.
pub(crate) fn stack<'a>(device: &dyn Device, matrices: impl IntoIterator<Item = &'a Matrix>) -> Matrix {
    let rows = matrices.into_iter().flat_map(|matrix| (0..matrix.rows()).map(move |row| (matrix, row)));
    device.gather(&rows.collect::<Vec<_>>())
}

pub(crate) fn copy(device: &dyn Device, matrix: &Matrix) -> Matrix {
    pick_rows(device, matrix, 0..matrix.rows())
}

/// The section in which a tensor is calibrated and rounded. A tied embedding is a head.
pub(crate) fn host_section(architecture: &Architecture, spec: &TensorSpec) -> Section {
    if spec.role == Role::Embedding && architecture.tied_embeddings { Section::Output } else { spec.section }
}

/// The large matrices whose [`host_section`] is `section`.
pub(crate) fn matrices(architecture: &Architecture, section: Section) -> Vec<TensorSpec> {
    let mut specs = match section {
        Section::Output => vec![architecture.head()],
        _ => architecture.section_tensors(section),
    };
    specs.retain(|spec| spec.role.is_quantizable() && host_section(architecture, spec) == section);
    specs
}

/// Cuts a range into runs of at most `length`.
pub(crate) fn runs(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

/// `count` indices spread evenly over `0..total`.
pub(crate) fn spread(count: usize, total: usize) -> impl Iterator<Item = usize> {
    let count = count.min(total);
    (0..count).map(move |index| (2 * index + 1) * total / (2 * count))
}

pub(crate) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1);
    values.sum::<f64>() / count as f64
}

/// A few rows of a matrix, on which methods and types are compared.
pub(crate) struct Sample {
    pub rows: Vec<usize>,
    pub weights: Matrix,
}

impl Sample {
    pub fn new(device: &dyn Device, source: &dyn TensorSource, spec: &TensorSpec, expert: usize) -> Result<Self> {
        let all = expert_rows(spec, expert);
        let rows: Vec<usize> = spread((all.len() / 512).clamp(2, 4) * 16, all.len()).collect();
        let mut values = Vec::new();
        for row in &rows {
            values.extend(finite_rows(source, spec, all.start + row..all.start + row + 1)?);
        }
        Ok(Self { weights: device.upload(rows.len(), spec.columns(), values), rows })
    }
}
