//! Statistics, factorization and solving.

use fastrand::Rng;
use qconv_error::{Result, ensure};
use qconv_kernels::solver::not_finite;
use qconv_kernels::{
    DType, Device, Inference, Matrix, Precision, Reference, Regularization, Search, Solver, WeightShape,
};

use super::{Check, EXACT};
use crate::inputs::{random_bytes, random_matrix, random_values, random_weights, rows_of};

/// Tensor cores take factors that are rounded to 11 bits, which leaves each of the two a relative squared error of up
/// to 8e-8. Cutting the bits off would leave four times that.
const TF32: f64 = 1.6e-7;
/// The roundings of `f32`, magnified by a condition number of some hundreds.
const SOLVED: f64 = 1e-10;

pub(super) fn checks() -> Vec<Check> {
    let mut all = Vec::new();
    // From 1,665 columns on, a GPU's products take large tiles.
    for (rows, columns) in [(1, 1), (130, 37), (19, 601), (19, 1701)] {
        all.push(Check::new(format!("solver sums, {rows} x {columns}"), EXACT, move |device| {
            sums(device, rows, columns)
        }));
    }
    for (rows, columns) in [(0, 21), (130, 37), (70, 196), (19, 1701)] {
        all.push(Check::new(format!("solver Hessian, {rows} x {columns}"), TF32, move |device| {
            let random = &mut Rng::with_seed(1);
            let mut hessian = device.upload(columns, columns, vec![0.5; columns * columns]);
            device.add_hessian(&mut hessian, &random_matrix(device, random, rows, columns));
            Ok(device.download(&hessian)?)
        }));
    }
    for [rows, outputs, depth] in [[3, 70, 601], [67, 132, 40], [129, 12_200, 7]] {
        all.push(Check::new(format!("solver products, {rows} x {outputs} x {depth}"), TF32, move |device| {
            products(device, rows, outputs, depth)
        }));
    }
    for dtype in DType::ALL.into_iter().filter(|dtype| !dtype.is_quantized()) {
        all.push(Check::new(format!("{dtype}: linear layers for calibration"), TF32, move |device| {
            linear_layers(device.for_calibration().as_deref().unwrap_or(device), dtype)
        }));
    }
    for (size, dtypes) in [(1, &[][..]), (43, &[]), (288, &[DType::Q4_0]), (320, &[DType::Trellis4])] {
        all.push(Check::new(format!("solver factorization of {size}"), SOLVED, move |device| {
            let random = &mut Rng::with_seed(3);
            let hessian = correlated_hessian(size);
            let factor = device.factorize(&device.upload(size, size, hessian), dtypes, Regularization::default())?;
            let rows = random_matrix(device, random, 37, size);
            let solved = device.download(&device.solve(&rows, &factor))?;
            let alone = device.download(&device.solve(&rows_of(device, &rows, [36]), &factor))?;
            ensure!(solved.ends_with(&alone), "a row's solution depends on the other rows");
            Ok(solved)
        }));
    }
    all.push(Check::new("solver with bad statistics", SOLVED, bad_statistics));
    all
}

/// Of inputs that have a few strong directions and uneven columns. Above the diagonal it holds NaN, which nothing may
/// read.
pub(super) fn correlated_hessian(size: usize) -> Vec<f32> {
    let random = &mut Rng::with_seed(2);
    let mut directions = random_matrix(&Reference, random, 24, size);
    Reference.scale_columns(&mut directions, &(0..size).map(|_| (2.0 * random.f32()).exp()).collect::<Vec<_>>());
    let start = (0..size * size).map(|at| if at % size > at / size { f32::NAN } else { 0.0 });
    let mut hessian = Reference.upload(size, size, start.collect());
    Reference.add_hessian(&mut hessian, &directions);
    Reference.download(&hessian).expect("the reference never fails")
}

/// Each result over its own size, so that a small one counts as much as a large one.
fn sums(device: &dyn Device, rows: usize, columns: usize) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(1);
    let [input, mut scaled, mut squares] = [rows, rows, 1].map(|rows| random_matrix(device, random, rows, columns));
    let hessian = device.upload(columns, columns, correlated_hessian(columns));
    device.add_column_squares(&mut squares, &input);
    device.add_scaled(&mut scaled, -0.5, &input);
    device.scale_rows(&mut scaled, &random_values(random, rows));
    device.scale_columns(&mut scaled, &random_values(random, columns));
    let importance = device.diagonal(&hessian);
    let totals = [
        device.sum_of_squares(&input, None)?,
        device.sum_of_squares(&input, Some(&importance))?,
        device.quadratic_form(&input, &hessian)?,
        device.sum_of_squares(&device.upload(1, 2, vec![3e30, 1.0]), None)?.sqrt(),
    ];
    let mut results = device.download_all(&[&squares, &scaled, &importance, &device.row_rms(&input)])?;
    for dtype in [DType::F32, DType::Bf16] {
        let bytes = random_bytes(random, dtype, rows, columns);
        results.push(device.download(&device.rounding_error(&input, dtype, &bytes))?);
    }
    results.extend(totals.map(|total| vec![total as f32]));
    Ok(results.into_iter().flat_map(near_unit_size).collect())
}

/// Divides by a power of four, which results that nearly agree hardly ever disagree on.
fn near_unit_size(values: Vec<f32>) -> impl Iterator<Item = f32> {
    let size = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let divisor = 4f64.powf(size.log(4.0).round()) as f32;
    values.into_iter().map(move |value| value / divisor)
}

fn products(device: &dyn Device, rows: usize, outputs: usize, depth: usize) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(2);
    let [mut input, weights, mut left, right] = [(rows, depth), (outputs, depth), (depth, rows), (depth, outputs)]
        .map(|(rows, columns)| random_matrix(device, random, rows, columns));
    // Past the range of `f16`.
    device.scale_rows(&mut input, &vec![1e6; rows]);
    device.scale_rows(&mut left, &vec![1e6; depth]);
    let mut sum = device.product(&input, &weights);
    let pair = [&rows_of(device, &sum, [rows - 1]), &device.product(&rows_of(device, &input, [rows - 1]), &weights)];
    let pair = device.download_all(&pair)?;
    ensure!(pair[0] == pair[1], "a row's product depends on the other rows");
    device.add_cross(&mut sum, &left, &right);
    Ok(device.download(&sum)?)
}

fn linear_layers(device: &dyn Device, dtype: DType) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(4);
    let shapes = [WeightShape::dense(133, 150), WeightShape { experts: 2, rows: 21, columns: 150 }];
    let [dense, experts] = shapes.map(|shape| random_weights(device, random, shape, dtype, Precision::Reduced));
    let input = random_matrix(device, random, 131, 150);
    let routing = device.route(&random_matrix(device, random, 131, 2), 1, None);
    let outputs = [device.linear(&input, &[&dense?]), device.expert_linear(&input, &routing, &[&experts?])];
    Ok(device.download_all(&[&outputs[0][0], &outputs[1][0]])?.concat())
}

fn bad_statistics(device: &dyn Device) -> Result<Vec<f32>> {
    let ones = device.upload(1, 64, vec![1.0; 64]);
    let regularization = Regularization { shrink: 0.0, damping: 0.01 };
    let factorize = |hessian: &Matrix| device.factorize(hessian, &[], regularization);
    let place = |error| {
        ["weights", "importance", "input statistics"]
            .into_iter()
            .find(|place| error == Some(not_finite(place)))
            .unwrap_or("none")
    };
    let [on_diagonal, below] = [65, 64 * 40 + 3]
        .map(|at| device.upload(64, 64, (0..64 * 64).map(|index| if index == at { f32::NAN } else { 1.0 }).collect()));
    let places = [
        place(device.round(&below, DType::Q8_0, None, Search::Quick).err()),
        place(device.round(&below, DType::Bf16, None, Search::Quick).err()),
        place(device.round(&ones, DType::Q8_0, Some(&device.diagonal(&on_diagonal)), Search::Quick).err()),
        place(factorize(&below).err()),
    ];
    ensure!(places == ["weights", "weights", "importance", "input statistics"], "a NaN was blamed on {places:?}");

    let solved = device.download(&device.solve(&ones, &factorize(&device.zeros(64, 64))?))?;
    ensure!(solved == [0.0; 64], "a Hessian of zeros does not solve to zero");
    // Its eigenvalues are 2.5 and -0.5.
    let factor = factorize(&device.upload(2, 2, vec![1.0, 0.0, 1.5, 1.0]))?;
    Ok([device.download(&device.solve(&device.upload(1, 2, vec![1.0, 2.0]), &factor))?, vec![factor.damping()]]
        .concat())
}
