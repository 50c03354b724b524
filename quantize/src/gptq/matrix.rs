//! Rounds one matrix into the work folder, expert by expert and slab by slab.

use std::ops::Range;

use qconv_error::{Context, Result};
use qconv_format::TensorSpec;
use qconv_kernels::{DType, Device, Matrix, Search, blocks};

use super::heads::HeadFeedback;
use super::hessian::FactoredHessian;
use super::stored::Outcome;
use crate::tensors::{Sample, expert_rows, finite_rows, runs, slab_rows};
use crate::transform::Prepared;
use crate::work::Unsealed;

/// What is asked of one matrix. Any device can do any of its slabs.
pub(crate) struct Rounding<'a> {
    pub prepared: &'a Prepared<'a>,
    pub spec: TensorSpec,
    pub dtype: DType,
    pub search: Search,
    pub heads: Option<HeadFeedback>,
}

/// How one expert is rounded. A dense matrix is one.
#[derive(Clone, Copy)]
pub(crate) enum Method {
    /// To nearest, with every column alike.
    Uncalibrated,
    /// To nearest, weighted by the imatrix.
    Imatrix,
    /// The same, because GPTQ did worse.
    Fallback,
    /// With the squared error and signal of the sample on which it won.
    Gptq { error: f64, signal: f64 },
}

/// Some rounded rows of one expert.
pub(crate) struct Slab {
    rows: Range<usize>,
    method: Method,
    bytes: Vec<u8>,
    /// The squared error and signal of rows that were rounded without GPTQ.
    squares: (f64, f64),
}

/// Takes a matrix's slabs in order.
pub(crate) struct Output {
    pub spec: TensorSpec,
    pub file: Unsealed,
    pub outcome: Outcome,
    /// Of the latest expert's slabs so far.
    squares: (f64, f64),
}

impl Rounding<'_> {
    pub fn slabs(&self, expert: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let head_size = self.heads.as_ref().map_or(1, |heads| heads.head_size);
        runs(expert_rows(&self.spec, expert), slab_rows(&self.spec).next_multiple_of(head_size))
    }

    /// Rounds to the nearest values, by the importance of the columns if that is known.
    pub fn round_to_nearest(
        &self,
        device: &dyn Device,
        rows: Range<usize>,
        importance: Option<&Matrix>,
    ) -> Result<Slab> {
        let weights = self.prepared.rows(device, &self.spec, rows.clone())?;
        let bytes = device.round(&weights, self.dtype, importance, self.search).or_else(|error| {
            // A GPU gets its weights unchecked.
            finite_rows(&self.prepared.weights, &self.spec, rows.clone())?;
            Err(error).with_context(|| self.failed())
        })?;
        let error = device.sum_of_squares(&device.rounding_error(&weights, self.dtype, &bytes), importance)?;
        let method = if importance.is_some() { Method::Imatrix } else { Method::Uncalibrated };
        Ok(Slab { rows, method, bytes, squares: (error, device.sum_of_squares(&weights, importance)?) })
    }

    /// GPTQ, unless that does worse on a sample of rows and the held-out tokens.
    pub fn method(&self, expert: usize, factored: Option<&FactoredHessian>) -> Result<Method> {
        let Some(factored) = factored.filter(|_| self.dtype.is_quantized()) else { return Ok(Method::Uncalibrated) };
        self.try_gptq(expert, factored).with_context(|| self.failed())
    }

    /// Rounds by a [`method`](Self::method), with the factor that `device` has.
    pub fn round_with(
        &self,
        method: Method,
        device: &dyn Device,
        factored: Option<&FactoredHessian>,
        rows: Range<usize>,
    ) -> Result<Slab> {
        match (method, factored) {
            (Method::Gptq { .. }, Some(factored)) => {
                let indices: Vec<usize> = rows.clone().map(|row| row % self.spec.weight_shape().rows).collect();
                let target = factored.compensated(&self.prepared.rows(device, &self.spec, rows.clone())?, &indices);
                let factor = factored.factor_for(self.dtype);
                let round = |target: &Matrix| device.round_gptq(target, self.dtype, factor, self.search);
                let bytes = match &self.heads {
                    Some(heads) => heads.round(device, &target, rows.start, round),
                    None => round(&target),
                };
                Ok(Slab { rows, method, bytes: bytes.with_context(|| self.failed())?, squares: (0.0, 0.0) })
            }
            (Method::Fallback, Some(factored)) => {
                Ok(Slab { method, ..self.round_to_nearest(device, rows, Some(&factored.importance))? })
            }
            _ => self.round_to_nearest(device, rows, None),
        }
    }

    fn try_gptq(&self, expert: usize, factored: &FactoredHessian) -> Result<Method> {
        let device = factored.device;
        let dtype = self.dtype;
        let importance = Some(&factored.importance);
        let Sample { rows, weights } = Sample::new(device, &self.prepared.weights, &self.spec, expert)?;
        let target = factored.compensated(&weights, &rows);
        let bytes = device.round_gptq(&target, dtype, factored.factor_for(dtype), self.search)?;
        let error = device.rounding_error(&target, dtype, &bytes);
        let Some(held_out) = &factored.held_out else {
            let squares = |matrix| device.sum_of_squares(matrix, importance);
            return Ok(Method::Gptq { error: squares(&error)?, signal: squares(&target)? });
        };
        let wanted = held_out.wanted(&weights, &rows)?;
        let miss = |bytes: &[u8]| {
            let values = blocks::decode_matrix(dtype, weights.columns(), bytes);
            held_out.miss(&device.upload(rows.len(), weights.columns(), values), &wanted)
        };
        Ok(match miss(&bytes)? <= miss(&device.round(&weights, dtype, importance, self.search)?)? {
            true => Method::Gptq { error: held_out.energy(&error)?, signal: held_out.energy(&target)? },
            false => Method::Fallback,
        })
    }

    fn failed(&self) -> String {
        format!("cannot round `{}`", self.spec.name)
    }
}

impl Output {
    pub fn new(rounding: &Rounding, file: Unsealed) -> Self {
        Self { spec: rounding.spec.clone(), file, outcome: Outcome::new(rounding.dtype), squares: (0.0, 0.0) }
    }

    pub fn add(&mut self, Slab { rows, method, bytes, squares }: Slab) -> Result<()> {
        self.squares = (self.squares.0 + squares.0, self.squares.1 + squares.1);
        if rows.end.is_multiple_of(self.spec.weight_shape().rows) {
            let outcome = &mut self.outcome;
            let sums = std::mem::take(&mut self.squares);
            let (error, signal) = if let Method::Gptq { error, signal } = method { (error, signal) } else { sums };
            outcome.add_error(error, signal);
            outcome.fallbacks += usize::from(matches!(method, Method::Fallback));
            outcome.uncalibrated += usize::from(matches!(method, Method::Uncalibrated) && outcome.dtype.is_quantized());
        }
        self.file.write(&bytes)
    }
}
