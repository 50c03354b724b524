//! Linear layers and embeddings, for every type.

use fastrand::Rng;
use qconv_error::{Result, ensure};
use qconv_kernels::{DType, Device, InputTransform, Precision, WeightShape};

use super::{Check, EXACT};
use crate::inputs::{random_matrix, random_values, random_weights, rows_of};

fn limit(dtype: DType) -> f64 {
    match dtype.loaded(Precision::Reduced).1 {
        InputTransform::Identity => EXACT,
        // Rounding uniform inputs to 8 bits costs 1 / 254^2 = 1.6e-5.
        InputTransform::Int8 => 4e-5,
        // Rotated ones are normal, and a processor rounds them to about 36 steps of their deviation: 6.4e-5.
        InputTransform::RotatedInt8 => 1.2e-4,
    }
}

/// With as many more rows as the type needs.
fn dense(rows: usize, columns: usize, dtype: DType) -> WeightShape {
    WeightShape::dense(rows.next_multiple_of(dtype.tile_rows()), columns)
}

pub(super) fn checks() -> Vec<Check> {
    let of_type = |dtype: DType| {
        let check = |name: &str, limit, case: fn(&dyn Device, DType) -> Result<Vec<f32>>| {
            Check::new(format!("{dtype}: {name}"), limit, move |device| case(device, dtype))
        };
        [
            check("ragged sizes", limit(dtype), |device, dtype| ragged(device, dtype, Precision::Reduced)),
            check("full precision", EXACT, |device, dtype| ragged(device, dtype, Precision::Full)),
            check("extreme inputs, past 65,504", if dtype.is_trellis() { limit(dtype) } else { EXACT }, extremes),
            check("embedding", 0.0, embedding),
            check("sums and groups of outputs", limit(dtype), sums_and_groups),
            check("the same bits in any batch", limit(dtype), |device, dtype| any_batch(device, dtype, 17_408)),
            check("the same bits in any batch of short rows", limit(dtype), |device, dtype| {
                any_batch(device, dtype, 768)
            }),
        ]
    };
    DType::ALL.into_iter().flat_map(of_type).collect()
}

fn ragged(device: &dyn Device, dtype: DType, precision: Precision) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(2);
    let mut results = Vec::new();
    let wide = 581usize.next_multiple_of(dtype.column_multiple());
    for (rows, columns, batches) in
        [([3, 133], 3 * dtype.column_multiple(), &[2, 67][..]), ([17, 2], wide, &[1, 7, 15])]
    {
        let [first, second] =
            rows.map(|rows| random_weights(device, random, dense(rows, columns, dtype), dtype, precision));
        let weights = [&first?, &second?];
        // Every type at full precision runs the kernels of `f32`, so one batch shows that it got there.
        for &tokens in &batches[..if precision == Precision::Full { 1 } else { batches.len() }] {
            let outputs = device.linear(&random_matrix(device, random, tokens, columns), &weights);
            results.extend(device.download_all(&[&outputs[0], &outputs[1]])?.concat());
        }
    }
    Ok(results)
}

/// Unless they are rotated, these round exactly and give the largest integer sums.
fn extremes(device: &dyn Device, dtype: DType) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(3);
    let weights = random_weights(device, random, WeightShape::dense(64, 256), dtype, Precision::Reduced)?;
    let signs = (0..9 * 256).map(|index| if index < 256 || index >= 512 && random.bool() { 127e3 } else { -127e3 });
    let input = device.upload(9, 256, signs.collect());
    let [few, many] = [3, 9].map(|tokens| device.linear(&rows_of(device, &input, 0..tokens), &[&weights]));
    Ok(device.download_all(&[&few[0], &many[0]])?.concat())
}

fn embedding(device: &dyn Device, dtype: DType) -> Result<Vec<f32>> {
    let shape = dense(37, 300usize.next_multiple_of(dtype.column_multiple().max(32)), dtype);
    let table = random_weights(device, &mut Rng::with_seed(4), shape, dtype, Precision::Reduced)?;
    Ok(device.download(&device.embed(&table, &[36, 0, 17, 17, 9]))?)
}

fn sums_and_groups(device: &dyn Device, dtype: DType) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(5);
    let mut results = Vec::new();
    let weights = random_weights(device, random, dense(53, 256, dtype), dtype, Precision::Reduced)?;
    for tokens in [2, 10] {
        let [raw, norm] = [tokens, 1].map(|rows| random_matrix(device, random, rows, 256));
        // A device may round an input as it makes it, and must do so again once that has changed.
        let mut input = device.swiglu(&raw, &raw);
        let mut sum = device.linear(&input, &[&weights]).remove(0);
        device.add(&mut input, &norm);
        device.add_linear(&mut sum, &input, &weights);
        results.extend(device.download_all(&[&sum, &device.linear_groups(&input, &weights, &[2, 3, 0, 2])])?.concat());
    }
    Ok(results)
}

fn any_batch(device: &dyn Device, dtype: DType, columns: usize) -> Result<Vec<f32>> {
    const TOKENS: usize = 66;
    let random = &mut Rng::with_seed(6);
    let shape = dense(5, columns, dtype);
    let weights = random_weights(device, random, shape, dtype, Precision::Reduced)?;
    let mut values = random_values(random, TOKENS * shape.columns);
    values[(TOKENS - 1) * shape.columns + 40] = f32::NAN;
    let input = device.upload(TOKENS, shape.columns, values);
    let mut together = device.download(&device.linear(&input, &[&weights])[0])?;
    let larger = [18..35, 0..50].into_iter().filter(|_| columns < 1024);
    for rows in [0..1, 3..7, 9..18].into_iter().chain(larger) {
        let alone = device.download(&device.linear(&rows_of(device, &input, rows.clone()), &[&weights])[0])?;
        let expected = &together[rows.start * shape.rows..rows.end * shape.rows];
        ensure!(alone == expected, "a batch of {} gives other bits than one of {TOKENS}", rows.len());
    }
    ensure!(together.split_off((TOKENS - 1) * shape.rows).iter().all(|value| value.is_nan()), "a NaN was lost");
    Ok(together)
}
