//! Round-to-nearest, for a recipe that needs no calibration. Weights are rounded as they are read.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use qconv_error::Result;
use qconv_format::{Architecture, Provenance, TensorNote, TensorSource, TensorSpec};
use qconv_kernels::{DType, blocks};
use rayon::prelude::*;

use crate::Job;
use crate::allocation::Budget;
use crate::setup::checked_budget;
use crate::tensors::finite_rows;

/// What one thread reads and rounds at a time, which stays in its cache.
const WEIGHTS_AT_ONCE: usize = 1 << 16;

pub(crate) struct Nearest<'a> {
    source: &'a dyn TensorSource,
    pub budget: Budget,
    pub provenance: Provenance,
}

impl<'a> Nearest<'a> {
    pub fn new(job: &'a Job) -> Result<Self> {
        let budget = checked_budget(&*job.source, &job.recipe)?;
        Ok(Self { source: &*job.source, budget, provenance: job.recipe.record(&job.provenance, &[]) })
    }

    pub fn notes(&self) -> BTreeMap<String, TensorNote> {
        let note = |reason: &String| TensorNote { reason: reason.clone(), error: None };
        self.budget.settled.iter().map(|(name, choice)| (name.clone(), note(&choice.reason))).collect()
    }
}

impl TensorSource for Nearest<'_> {
    fn architecture(&self) -> &Architecture {
        self.source.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.budget.settled.get(&spec.name).map_or_else(|| self.source.dtype(spec), |choice| choice.dtype)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let dtype = self.dtype(spec);
        if dtype == self.source.dtype(spec) {
            return self.source.read_rows(spec, rows);
        }
        let step = WEIGHTS_AT_ONCE.div_ceil(spec.columns());
        let round = |first: usize| {
            let values = finite_rows(self.source, spec, first..rows.end.min(first + step))?;
            Ok(if dtype == DType::Q8_0 { blocks::round_q8_0(&values) } else { blocks::encode(dtype, &values) })
        };
        Ok(rows.clone().into_par_iter().step_by(step).map(round).collect::<Result<Vec<_>>>()?.concat().into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.source.file(name)
    }
}
