//! How fast a device does each kind of a job's work, found by timing a little of each.

use std::time::{Duration, Instant};

use qconv_error::Result;
use qconv_kernels::{DType, Device, Matrix, Precision, Regularization, Search, WeightShape, Weights};

const COLUMNS: usize = 1024;
/// Sizes double until an operation takes this long, or until its operands would take some hundred megabytes.
const LONG_ENOUGH: Duration = Duration::from_millis(15);
const MOST_ROWS: usize = 8192;

/// An amount of each kind of work, or how much of it is done in a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Amounts {
    /// Multiply-adds: in calibration's arithmetic, in `f32`, and with block types.
    pub fast_products: f64,
    pub exact_products: f64,
    pub block_products: f64,
    /// Weights rounded by the job's own method, and for a trial.
    pub rounded: f64,
    pub rounded_quickly: f64,
    /// Values that go through an operation which only streams, such as a copy or a norm.
    pub streamed: f64,
}

impl Amounts {
    /// The rates of one core of a Zen 3, for a job that is too short to be worth timing.
    pub const USUAL_CORE: Self = Self {
        fast_products: 50e9,
        exact_products: 35e9,
        block_products: 55e9,
        rounded: 12e6,
        rounded_quickly: 50e6,
        streamed: 1e9,
    };

    /// The same for a GPU. They are assumed: about half of an RTX 3060's peak.
    pub const USUAL_GPU: Self = Self {
        fast_products: 6e12,
        exact_products: 3e12,
        block_products: 8e12,
        rounded: 300e6,
        rounded_quickly: 1e9,
        streamed: 20e9,
    };

    pub fn seconds(&self, rates: &Self) -> f64 {
        self.fast_products / rates.fast_products
            + self.exact_products / rates.exact_products
            + self.block_products / rates.block_products
            + self.rounded / rates.rounded
            + self.rounded_quickly / rates.rounded_quickly
            + self.streamed / rates.streamed
    }

    /// Takes about a second. Weights are rounded to `dtype`.
    pub fn measure(exact: &dyn Device, dtype: DType, search: Search) -> Result<Self> {
        let twin = exact.for_calibration();
        let device = twin.as_deref().unwrap_or(exact);
        let values = |rows: usize| {
            let noise = |index: usize| (index.wrapping_mul(index ^ 0x9e37_79b9) >> 7 & 0xfff) as f32 / 4096.0 - 0.5;
            device.upload(rows, COLUMNS, (0..rows * COLUMNS).map(noise).collect())
        };
        let weights = |dtype: DType| {
            let bytes = vec![0x2c; 2 * COLUMNS * dtype.row_bytes(COLUMNS)];
            device.load(WeightShape::dense(2 * COLUMNS, COLUMNS), dtype, Precision::Reduced, &bytes)
        };
        let products = |device: &dyn Device, weights: Weights| {
            let per_row = 2 * COLUMNS * COLUMNS;
            rate(per_row, 256, values, |input| finish(device, &device.linear(input, &[&weights])[0]))
        };
        let mut hessian = device.zeros(COLUMNS, COLUMNS);
        device.add_hessian(&mut hessian, &values(64));
        let factor = device.factorize(&hessian, &[dtype], Regularization::default())?;
        let norm = values(1);
        Ok(Self {
            fast_products: products(device, weights(DType::Bf16)?)?,
            exact_products: products(exact, weights(DType::Bf16)?)?,
            block_products: products(device, weights(dtype)?)?,
            rounded: rate(COLUMNS, 64, values, |rows| {
                Ok(device.round_gptq(rows, dtype, &factor, search).map(drop)?)
            })?,
            rounded_quickly: rate(COLUMNS, 64, values, |rows| {
                Ok(device.round(rows, DType::Iq4Nl, None, Search::Quick).map(drop)?)
            })?,
            streamed: rate(COLUMNS, 2048, values, |rows| finish(device, &device.rms_norm(rows, &norm, 1e-6)))?,
        })
    }
}

/// Waits for the device to fill a matrix.
fn finish(device: &dyn Device, matrix: &Matrix) -> Result<()> {
    Ok(device.download(&device.gather(&[(matrix, 0)])).map(drop)?)
}

fn rate(
    per_row: usize,
    mut rows: usize,
    values: impl Fn(usize) -> Matrix,
    operation: impl Fn(&Matrix) -> Result<()>,
) -> Result<f64> {
    // The first call may compile a kernel.
    operation(&values(rows))?;
    loop {
        let input = values(rows);
        let time = || -> Result<Duration> {
            let start = Instant::now();
            operation(&input).map(|()| start.elapsed())
        };
        let first = time()?;
        if first >= LONG_ENOUGH || rows >= MOST_ROWS {
            let mut times = [first, time()?, time()?];
            times.sort();
            return Ok((rows * per_row) as f64 / times[1].as_secs_f64().max(1e-6));
        }
        rows *= 2;
    }
}
