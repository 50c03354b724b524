//! What keeps a job's weights, activations and logits on a GPU.

use fastrand::Rng;
use qconv_error::{Context, Result, ensure};
use qconv_kernels::solver::ResidentOps;
use qconv_kernels::{DType, Device, Precision, Search, WeightShape};

use super::{Check, EXACT};
use crate::inputs::{random_matrix, random_values, random_weights};

/// Experts whose rows end in part of a panel.
const SHAPE: WeightShape = WeightShape { experts: 2, rows: 19, columns: 64 };

pub(super) fn checks() -> Vec<Check> {
    vec![
        Check::new("resident rows", 0.0, rows),
        Check::new("resident weights, rounded in place", 0.0, rounded_weights),
        Check::new("resident logits", EXACT, logits),
    ]
}

fn resident(device: &dyn Device) -> Result<&dyn ResidentOps> {
    device.resident().context("the device has no memory of its own")
}

fn rows(device: &dyn Device) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(1);
    let weights = random_weights(device, random, SHAPE, DType::Bf16, Precision::Reduced)?;
    let mut matrix = random_matrix(device, random, 20, SHAPE.columns);
    resident(device)?.copy_rows(&mut matrix, 3, &resident(device)?.weight_rows(&weights, 1, 2..19), 1..17);
    Ok(device.download(&matrix)?)
}

fn rounded_weights(device: &dyn Device) -> Result<Vec<f32>> {
    let random = &mut Rng::with_seed(2);
    let resident = resident(device)?;
    let weights = random_weights(device, random, SHAPE, DType::Bf16, Precision::Reduced)?;
    let importance = [None, Some((0..SHAPE.columns).map(|_| random.f32()).collect())];
    let rounded = resident.round_weights(&weights, DType::Q8_0, &importance)?;
    let mut results = Vec::new();
    for (expert, importance) in importance.into_iter().enumerate() {
        let [before, after] = [&weights, &rounded].map(|weights| resident.weight_rows(weights, expert, 0..SHAPE.rows));
        let importance = importance.map(|columns| device.upload(1, SHAPE.columns, columns));
        let bytes = device.round(&before, DType::Q8_0, importance.as_ref(), Search::Quick)?;
        let error = device.rounding_error(&after, DType::Q8_0, &bytes);
        ensure!(device.sum_of_squares(&error, None)? == 0.0, "they differ from those that go through the host");
        results.extend(device.download(&before)?);
    }
    Ok(results)
}

fn logits(device: &dyn Device) -> Result<Vec<f32>> {
    const COLUMNS: usize = 601;
    let random = &mut Rng::with_seed(3);
    let others = random_matrix(device, random, 4, COLUMNS);
    let mut values: Vec<f32> = random_values(random, 4 * COLUMNS).iter().map(|value| 9.0 * value).collect();
    // A tie for the best.
    values[300] = 10.0;
    values[7] = 10.0;
    values[3 * COLUMNS + 5] = f32::NAN;
    let mut sums = resident(device)?.logit_sums(&device.upload(4, COLUMNS, values), &others, &[0, 600, 601, 0])?;
    ensure!(sums.pop().is_some_and(|sums| sums.sum.is_nan()), "a NaN was lost");
    let fields = sums.iter().map(|of| [of.sum as f32, of.lead as f32, of.max, of.best as f32, of.label_logit]);
    Ok(fields.flatten().collect())
}
