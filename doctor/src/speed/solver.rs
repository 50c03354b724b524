//! The speed of quantization's operations. That of rounding counts the weights that it takes in, as `f32`.

use qconv_error::Result;
use qconv_kernels::{DType, Factor, Matrix, Regularization, Search};

use super::Unit::{Gigabytes, Teraflops};
use super::{HIDDEN, Timer};
use crate::inputs::{random_matrix, rounded_types};

impl Timer<'_> {
    pub(super) fn solver(&mut self) -> Result<()> {
        let Self { device, tokens: rows, .. } = *self;
        let size = (self.bytes / 8).isqrt().next_multiple_of(256).clamp(256, HIDDEN);
        let input = random_matrix(device, &mut self.random, rows, size);
        let mut hessian = device.zeros(size, size);
        let mut other = device.zeros(size, size);
        let mut sums = device.zeros(1, size);
        let bytes = 4 * rows * size;
        let work = rows * size * size;

        self.time(format!("Hessian of {size}"), Teraflops, work / 2, || device.add_hessian(&mut hessian, &input))?;
        self.time("cross products".into(), Teraflops, work, || device.add_cross(&mut other, &input, &input))?;
        self.time("f32 product".into(), Teraflops, work, || device.product(&input, &other))?;
        self.time("column squares".into(), Gigabytes, 4 * size * size, || {
            device.add_column_squares(&mut sums, &other)
        })?;
        self.time("sum of squares".into(), Gigabytes, 4 * size * size, || device.row_rms(&other))?;
        self.time("scaled sum".into(), Gigabytes, 12 * size * size, || device.add_scaled(&mut other, 1.0, &hessian))?;
        drop(other);

        let dtypes = Vec::from_iter(rounded_types().filter(|dtype| !dtype.is_trellis()));
        let factorize = || device.factorize(&hessian, &dtypes, Regularization::default());
        self.time(format!("factorization of {size}"), Teraflops, size.pow(3) / 6, factorize)?;
        let factor = factorize()?;
        let search = Search::Normal;
        self.time("solving".into(), Teraflops, work, || device.solve(&input, &factor))?;
        self.time("rounding to q4_k".into(), Gigabytes, bytes, || device.round(&input, DType::Q4K, None, search))?;
        dtypes.iter().try_for_each(|&dtype| self.feedback(&input, dtype, &factor))?;
        drop(factor);
        let factor = device.factorize(&hessian, &[DType::Trellis4], Regularization::default())?;
        let tiles = random_matrix(device, &mut self.random, rows.next_multiple_of(DType::Trellis4.tile_rows()), size);
        self.feedback(&tiles, DType::Trellis4, &factor)
    }

    fn feedback(&mut self, weights: &Matrix, dtype: DType, factor: &Factor) -> Result<()> {
        let device = self.device;
        let round = || device.round_gptq(weights, dtype, factor, Search::Normal);
        // A failure would be used up by the call that reports it, and its time would count.
        round()?;
        self.time(
            format!("rounding to {dtype} with feedback"),
            Gigabytes,
            4 * weights.rows() * weights.columns(),
            round,
        )
    }
}
