//! Seeded inputs.

use fastrand::Rng;
use qconv_error::Result;
use qconv_kernels::{DType, Device, Matrix, Precision, WeightShape, Weights, blocks};

pub(crate) fn random_values(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

pub(crate) fn random_matrix(device: &dyn Device, random: &mut Rng, rows: usize, columns: usize) -> Matrix {
    device.upload(rows, columns, random_values(random, rows * columns))
}

pub(crate) fn rows_of(device: &dyn Device, matrix: &Matrix, rows: impl IntoIterator<Item = usize>) -> Matrix {
    device.gather(&rows.into_iter().map(|row| (matrix, row)).collect::<Vec<_>>())
}

/// Block types get random bits everywhere but in their two scales, so every code and extreme appears.
pub(crate) fn random_bytes(random: &mut Rng, dtype: DType, rows: usize, columns: usize) -> Vec<u8> {
    if !dtype.is_quantized() {
        return blocks::encode(dtype, &random_values(random, rows * columns));
    }
    let mut bytes = vec![0; rows * dtype.row_bytes(columns)];
    random.fill(&mut bytes);
    for block in bytes.chunks_mut(dtype.row_bytes(columns)).flat_map(|row| row.chunks_mut(dtype.block_bytes())) {
        blocks::set_scales(dtype, block, random.f32() - 0.5, random.f32());
    }
    bytes
}

/// The block types that a solver rounds to. One search serves the trellis types, so two stand for them all.
pub(crate) fn rounded_types() -> impl Iterator<Item = DType> {
    DType::made().filter(|dtype| dtype.grid().is_some()).chain([DType::Trellis5, DType::Trellis2])
}

pub(crate) fn random_weights(
    device: &dyn Device,
    random: &mut Rng,
    shape: WeightShape,
    dtype: DType,
    precision: Precision,
) -> Result<Weights> {
    let bytes = random_bytes(random, dtype, shape.experts * shape.rows, shape.columns);
    Ok(device.load(shape, dtype, precision, &bytes)?)
}
