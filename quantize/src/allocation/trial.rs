//! A `TensorSource` that rounds one section quickly as it is read, to measure sensitivity.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use qconv_error::Result;
use qconv_format::{Architecture, TensorSource, TensorSpec};
use qconv_kernels::{DType, Search};

use crate::Codec;
use crate::run::Run;
use crate::tensors::{Sample, expert_rows, slabs, spread, upload_rows, vector};
use crate::transform::Prepared;
use crate::types::Types;

pub(crate) struct Trial<'a> {
    pub run: &'a Run<'a>,
    pub prepared: Prepared<'a>,
    pub types: &'a Types,
}

impl Trial<'_> {
    /// The weighted squared error of some rows in each type that the tensor may get, and in the one that it has here.
    pub fn type_errors(&self, spec: &TensorSpec, codec: Codec) -> Result<BTreeMap<DType, f64>> {
        let device = &**self.run.device;
        let importance = self.prepared.importance_of(spec);
        let dtypes = BTreeSet::from_iter(codec.candidates(spec).chain([self.dtype(spec)]));
        let mut errors = BTreeMap::new();
        for expert in spread(4, importance.len()) {
            let weights = Sample::new(device, &self.prepared.weights, spec, expert)?.weights;
            let importance = importance[expert].clone().map(|columns| vector(device, columns));
            let importance = importance.as_ref();
            for &dtype in dtypes.iter().filter(|dtype| dtype.is_quantized()) {
                let error =
                    device.rounding_error(&weights, dtype, &device.round(&weights, dtype, importance, Search::Quick)?);
                *errors.entry(dtype).or_default() += device.sum_of_squares(&error, importance)?.min(1e300);
            }
        }
        Ok(errors)
    }
}

impl TensorSource for Trial<'_> {
    fn architecture(&self) -> &Architecture {
        self.run.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.types.get(&spec.name).map_or_else(|| self.prepared.weights.dtype(spec), |choice| choice.dtype)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let pool = &self.run.pool;
        let weights = &self.prepared.weights;
        let dtype = self.dtype(spec);
        if dtype == weights.dtype(spec) {
            return weights.read_rows(spec, rows);
        }
        let mut bytes = Vec::with_capacity(rows.len() * dtype.row_bytes(spec.columns()));
        let importance = self.prepared.importance_of(spec);
        let mut tasks = Vec::new();
        for (expert, importance) in importance.iter().enumerate() {
            let all = expert_rows(spec, expert);
            tasks.extend(slabs(spec, all.start.max(rows.start)..all.end.min(rows.end)).map(|rows| (rows, importance)));
        }
        pool.spread(
            &pool.devices,
            &tasks,
            |&device, (rows, importance)| {
                let importance = importance.as_ref().map(|columns| vector(device, columns.clone()));
                let slab = upload_rows(device, weights, spec, rows.clone())?;
                Ok(device.round(&slab, dtype, importance.as_ref(), Search::Quick)?)
            },
            |_, slab| {
                bytes.extend(slab);
                Ok(())
            },
        )?;
        Ok(bytes.into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.run.source.file(name)
    }
}
