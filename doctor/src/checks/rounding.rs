//! Rounding. Where two choices are nearly as good, devices may differ, so the error that is left is what is compared.

use std::sync::LazyLock;

use fastrand::Rng;
use qconv_error::{Result, ensure};
use qconv_kernels::blocks::decode_matrix;
use qconv_kernels::{DType, Device, Inference, Matrix, Reference, Regularization, Search, Solver};

use super::Check;
use super::solver::correlated_hessian;
use crate::inputs::{random_values, rounded_types, rows_of};

/// 0.1% of the error. Each step of the search gains more than that.
const BY_IMPORTANCE: f64 = 1e-6;
/// 1.5% of the error. With GPTQ, one other choice changes all that follow in its row, for better or worse.
const WITH_FEEDBACK: f64 = 2.25e-4;

/// 4% of the error. One other choice changes all that follow in sixteen rows, which are half of those here. TF32 causes
/// such choices, and without it devices agree exactly.
const IN_TILES: f64 = 1.6e-3;

const SEARCHES: [Search; 3] = [Search::Quick, Search::Normal, Search::Thorough];
/// Two panels each, the second one short where the type allows.
const WIDTHS: [usize; 3] = [288, 320, 512];
static HESSIANS: LazyLock<[Vec<f32>; 3]> = LazyLock::new(|| WIDTHS.map(correlated_hessian));

pub(super) fn checks() -> Vec<Check> {
    let of_type = |dtype: DType| {
        let name = format!("solver rounding to {dtype}");
        // A trellis type's rounding always has feedback, within blocks.
        let limits = if dtype.is_trellis() { [WITH_FEEDBACK, IN_TILES] } else { [BY_IMPORTANCE, WITH_FEEDBACK] };
        let plain = Check::new(&name, limits[0], move |device| by_importance(device, dtype));
        [plain, Check::new(name + " with feedback", limits[1], move |device| with_feedback(device, dtype))]
    };
    rounded_types().flat_map(of_type).collect()
}

fn width_and_hessian(dtype: DType) -> (usize, &'static [f32]) {
    let index = WIDTHS.iter().position(|&width| dtype.fits(width)).unwrap_or(0);
    (WIDTHS[index], &HESSIANS[index])
}

/// Roughly normal.
fn weights(rows: usize, columns: usize) -> Vec<f32> {
    random_values(&mut Rng::with_seed(4), 3 * rows * columns).chunks(3).map(|terms| terms.iter().sum()).collect()
}

fn by_importance(device: &dyn Device, dtype: DType) -> Result<Vec<f32>> {
    let rows = if dtype.is_trellis() { 32 } else { 7 };
    let (columns, hessian) = width_and_hessian(dtype);
    let diagonal: Vec<f32> = hessian.iter().step_by(columns + 1).copied().collect();
    let weights = device.upload(rows, columns, weights(rows, columns));
    let importance = device.upload(1, columns, diagonal);
    let mut errors = Vec::new();
    for (search, importance) in SEARCHES.into_iter().zip([None, Some(&importance), Some(&importance)]) {
        let round = |weights: &Matrix| device.round(weights, dtype, importance, search);
        let bytes = round(&weights)?;
        ensure!(
            bytes.ends_with(&round(&rows_of(device, &weights, rows - dtype.tile_rows()..rows))?),
            "a row depends on its slab"
        );
        let error = device.rounding_error(&weights, dtype, &bytes);
        errors.push((device.sum_of_squares(&error, importance)? / device.sum_of_squares(&weights, importance)?) as f32);
    }
    survives(device, dtype, columns, |weights| Ok(device.round(weights, dtype, Some(&importance), Search::Normal)?))?;
    Ok(errors)
}

fn with_feedback(device: &dyn Device, dtype: DType) -> Result<Vec<f32>> {
    let rows = 21usize.next_multiple_of(dtype.tile_rows());
    let (columns, hessian) = width_and_hessian(dtype);
    // With little shrinkage, a trellis type's error is mostly that of its last few tiles, and so is left to chance.
    let regularization = Regularization { shrink: if dtype.is_trellis() { 0.5 } else { 0.1 }, damping: 0.01 };
    let factor = device.factorize(&device.upload(columns, columns, hessian.to_vec()), &[dtype], regularization)?;
    let [weights, on_host] = [device, &Reference].map(|device| device.upload(rows, columns, weights(rows, columns)));
    let hessian = Reference.upload(columns, columns, hessian.to_vec());
    let mean = Reference.download(&Reference.diagonal(&hessian))?.iter().sum::<f32>() / columns as f32;
    let mut errors = Vec::new();
    for search in SEARCHES {
        let round = |weights: &Matrix| device.round_gptq(weights, dtype, &factor, search);
        let bytes = round(&weights)?;
        ensure!(
            bytes.ends_with(&round(&rows_of(device, &weights, rows - dtype.tile_rows()..rows))?),
            "a row depends on its slab"
        );
        // `tr(E Hd Eᵀ)`, which is what feedback minimizes.
        let error = Reference.rounding_error(&on_host, dtype, &bytes);
        let parts = [
            (1.0 - regularization.shrink, Reference.quadratic_form(&error, &hessian)?),
            (regularization.shrink, Reference.sum_of_squares(&error, Some(&Reference.diagonal(&hessian)))?),
            (regularization.damping * mean, Reference.sum_of_squares(&error, None)?),
        ];
        errors.push(parts.iter().map(|&(share, part)| share * part as f32).sum());
    }
    survives(device, dtype, columns, |weights| Ok(device.round_gptq(weights, dtype, &factor, Search::Normal)?))?;
    Ok(errors)
}

/// Rounds rows that are zero, too small or too large for any type, or have outliers.
fn survives(
    device: &dyn Device,
    dtype: DType,
    columns: usize,
    round: impl Fn(&Matrix) -> Result<Vec<u8>>,
) -> Result<()> {
    let sizes = [0.0, 1e-12, 1e-42, 1e-7, 1e6, 1e30, 1.0];
    let rows = sizes.len().next_multiple_of(dtype.tile_rows());
    let mut values = weights(rows, columns);
    values.iter_mut().enumerate().for_each(|(index, value)| *value *= sizes[index / columns % sizes.len()]);
    let outliers = [6 * columns + 3, 7 * columns - 9];
    values[outliers[0]] = f32::MAX;
    values[outliers[1]] = -1e12;
    let found = decode_matrix(dtype, columns, &round(&device.upload(rows, columns, values))?);
    ensure!(found.iter().all(|value| value.is_finite()), "extreme weights give a block that is not finite");
    ensure!(found[..3 * columns].iter().all(|&value| value == 0.0), "negligible weights do not become zero");
    let reach = if dtype.is_trellis() { 1000.0 } else { 65_504.0 };
    ensure!(found[outliers[0]] >= reach && found[outliers[1]] <= -reach, "an outlier is lost, not clipped");
    Ok(())
}
