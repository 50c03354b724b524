//! Random models in a block type, made about as fast as memory is written, so that one of any size can be timed.

use std::borrow::Cow;
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use qconv_error::{Result, ensure};
use qconv_format::{Architecture, TensorSource, TensorSpec};
use qconv_kernels::{Cpu, DType, Inference, Search, Solver};

use super::{Synthetic, bell, distribution, mix};

/// Rounded values for each distribution: few enough to stay in a processor's cache.
const POOL_VALUES: usize = 1 << 18;
const RUN_LEN: usize = 256;

/// A [`Synthetic`] model whose large matrices are blocks picked at random from a pool of rounded ones.
pub struct QuantizedSynthetic {
    model: Synthetic,
    dtype: DType,
    /// By the bits of the standard deviation. Large matrices have a mean of zero.
    pools: HashMap<u32, Vec<u8>>,
}

impl QuantizedSynthetic {
    /// A matrix whose rows the type does not fit stays in `bf16`.
    pub fn new(model: Synthetic, dtype: DType) -> Result<Self> {
        ensure!(dtype.can_be_made(), "qconv reads {dtype}, but cannot make it", hint = "choose another type");
        let cpu = Cpu::new(1);
        let mut pools = HashMap::new();
        for spec in model.architecture.tensors().iter().filter(|spec| is_rounded(spec, dtype)) {
            let (_, deviation) = distribution(spec);
            if let Entry::Vacant(pool) = pools.entry(deviation.to_bits()) {
                let values = (0..POOL_VALUES as u64).map(|index| deviation * bell(mix(mix(model.seed) ^ index)));
                let weights = cpu.upload(POOL_VALUES / RUN_LEN, RUN_LEN, values.collect());
                pool.insert(cpu.round(&weights, dtype, None, Search::Quick)?);
            }
        }
        Ok(Self { model, dtype, pools })
    }
}

fn is_rounded(spec: &TensorSpec, dtype: DType) -> bool {
    spec.role.is_quantizable() && spec.fits(dtype)
}

impl TensorSource for QuantizedSynthetic {
    fn architecture(&self) -> &Architecture {
        self.model.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        if is_rounded(spec, self.dtype) { self.dtype } else { self.model.dtype(spec) }
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        if !is_rounded(spec, self.dtype) {
            return self.model.read_rows(spec, rows);
        }
        ensure!(rows.start <= rows.end && rows.end <= spec.rows(), "`{}` has no rows {rows:?}", spec.name);
        let pool = &self.pools[&distribution(spec).1.to_bits()];
        // Short blocks go in runs, as copying them one by one is slow. A row's last run may be cut short.
        let run_bytes = self.dtype.row_bytes(RUN_LEN);
        let runs = spec.columns().div_ceil(RUN_LEN);
        let seed = self.model.tensor_seed(spec);
        let mut output = Vec::with_capacity(rows.len() * runs * run_bytes);
        for run in rows.start * runs..rows.end * runs {
            let chosen = mix(seed ^ run as u64) as usize & (POOL_VALUES / RUN_LEN - 1);
            let len = RUN_LEN.min(spec.columns() - run % runs * RUN_LEN);
            output.extend_from_slice(&pool[chosen * run_bytes..][..self.dtype.row_bytes(len)]);
        }
        Ok(output.into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.model.file(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::tiny_moe;

    #[test]
    fn rows_differ_keep_their_distribution_and_do_not_depend_on_the_range() {
        for dtype in [DType::Q4K, DType::Q8_0, DType::Bf16] {
            let source = QuantizedSynthetic::new(Synthetic::new(tiny_moe(), 1), dtype).unwrap();
            for spec in source.architecture().tensors().iter().filter(|spec| spec.role.is_quantizable()).step_by(5) {
                assert_eq!(source.dtype(spec), dtype);
                let whole = source.read(spec).unwrap();
                let rows: Vec<&[u8]> = whole.chunks(dtype.row_bytes(spec.columns())).collect();
                assert_eq!(rows.len(), spec.rows());
                assert_eq!(source.read_rows(spec, 3..5).unwrap(), rows[3..5].concat());
                assert!(rows.iter().collect::<std::collections::HashSet<_>>().len() > rows.len() / 2, "{}", spec.name);
                let values = source.read_f32(spec).unwrap();
                let rms = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
                assert!((rms / distribution(spec).1 - 1.0).abs() < 0.05, "{} in {dtype}", spec.name);
            }
        }
    }
}
