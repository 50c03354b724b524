//! One list of cases for every device.

mod attention;
mod delta_net;
mod experts;
mod linear;
mod resident;
mod rounding;
mod rows;
mod sampling;
mod solver;
mod vision;

use std::sync::OnceLock;

use qconv_error::{Error, Result, ensure};
use qconv_kernels::{AttentionShape, Device, KvType, Reference};
use serde::{Deserialize, Serialize};

/// A few roundings of `f32`.
const EXACT: f64 = 1e-11;

type Case = dyn Fn(&dyn Device) -> Result<Vec<f32>> + Send + Sync;

/// Some operations, whose results are compared with the reference's. It also fails if they break a rule of their own,
/// such as giving a row other bits in another batch.
pub struct Check {
    pub name: String,
    /// On the squared error over the reference's squared size.
    limit: f64,
    case: Box<Case>,
    expected: OnceLock<Vec<f32>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub name: String,
    /// `None` if there was no result to compare.
    pub error: Option<f64>,
    pub limit: f64,
    /// `None` if it passed.
    pub failure: Option<String>,
}

/// The checks that apply to a device.
pub fn checks(device: &dyn Device) -> Vec<Check> {
    let language =
        [rows::checks(), linear::checks(), experts::checks(), attention::checks(device), delta_net::checks()];
    let optional = [
        device.sampling().map(|_| sampling::checks()),
        device.vision().map(|_| vision::checks()),
        device.resident().map(|_| resident::checks()),
    ];
    let families = language.into_iter().chain(optional.into_iter().flatten());
    families.chain([solver::checks(), rounding::checks()]).flatten().collect()
}

/// The shapes in the checks for which a device may compile kernels of their own.
pub struct Shapes {
    pub attention: Vec<(AttentionShape, KvType)>,
    pub delta_net_head_sizes: Vec<usize>,
    pub vision_head_sizes: Vec<usize>,
}

pub fn shapes() -> Shapes {
    let short = attention::cases().into_iter().map(|(shape, kv_type, _)| (shape, kv_type));
    Shapes {
        attention: short.chain(attention::LONG.map(|(shape, _)| (shape, KvType::Bf16))).collect(),
        delta_net_head_sizes: delta_net::SHAPES.map(|shape| shape.head_size).into(),
        vision_head_sizes: vision::ATTENTIONS.map(|(_, _, head_size)| head_size).into(),
    }
}

impl Check {
    fn new(
        name: impl Into<String>,
        limit: f64,
        case: impl Fn(&dyn Device) -> Result<Vec<f32>> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), limit, case: Box::new(case), expected: OnceLock::new() }
    }

    pub fn results(&self, device: &dyn Device) -> Result<Vec<f32>> {
        (self.case)(device)
    }

    pub fn run(&self, device: &dyn Device) -> Verdict {
        self.judge(self.results(device))
    }

    /// Fails unless another run gives the bits of the `earlier` results.
    pub fn repeat(&self, device: &dyn Device, earlier: &[f32]) -> Result<()> {
        let found = self.results(device)?;
        let same = found.iter().zip(earlier).filter(|(found, earlier)| found.to_bits() == earlier.to_bits()).count();
        let all = earlier.len().max(found.len());
        ensure!(same == all, "{} of {all} values have other bits", all - same);
        Ok(())
    }

    pub fn judge(&self, results: Result<Vec<f32>>) -> Verdict {
        let (error, failure) = match results.map(|found| self.error_of(&found)) {
            Ok(error) if error <= self.limit => (Some(error), None),
            Ok(error) => (Some(error), Some(format!("the error is {error:.1e}, and {:.0e} is allowed", self.limit))),
            Err(failure) => (None, Some(Error::from(failure).to_string())),
        };
        Verdict { name: self.name.clone(), error, limit: self.limit, failure }
    }

    /// NaN, which passes no limit, if a value is NaN or the counts differ.
    fn error_of(&self, found: &[f32]) -> f64 {
        let expected = self.expected.get_or_init(|| self.results(&Reference).expect("the reference keeps every rule"));
        let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
        let error: f64 = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
        if found.len() == expected.len() { error / size } else { f64::NAN }
    }
}
