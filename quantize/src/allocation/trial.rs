//! Rounds one section quickly, without scaling or error feedback, to measure what a choice of types costs.

use std::borrow::Cow;
use std::ops::Range;

use qconv_error::Result;
use qconv_format::{Architecture, Section, TensorSource, TensorSpec};
use qconv_kernels::{DType, Search};
use qconv_model::Layer;

use crate::imatrix::SectionImatrix;
use crate::run::Run;
use crate::tensors::{expert_rows, matrices, slabs, vector};
use crate::types::Types;
use crate::weights::SourceWeights;

/// A trellis type is too slow to round the whole model to for a trial, so this takes its place.
pub(super) const STAND_IN: DType = DType::Iq4Nl;

/// As a source, it rounds the rows that are read.
pub(super) struct Trial<'a> {
    pub run: &'a Run<'a>,
    pub source: &'a dyn TensorSource,
    pub importance: &'a SectionImatrix,
    pub types: &'a Types,
}

/// The importance that a section's trial needs. A tied embedding has the head's.
pub(super) fn importance(run: &Run, section: Section) -> Result<SectionImatrix> {
    let is_head = section == Section::Embedding && run.architecture().tied_embeddings;
    SectionImatrix::of(run, if is_head { Section::Output } else { section })
}

impl Trial<'_> {
    /// Gives `layer` this trial's matrices, where they differ from those that it has. `exact` is the source's.
    pub fn apply(&self, section: Section, exact: &Layer, layer: &mut Layer) -> Result<()> {
        for spec in matrices(self.architecture(), section) {
            let dtype = self.dtype(&spec);
            if dtype == layer.weights(spec.role).dtype() {
                continue;
            }
            let weights = exact.weights(spec.role);
            layer.replace(spec.role, weights.clone());
            match self.run.device.resident() {
                _ if !dtype.is_quantized() => {}
                Some(resident) => {
                    let rounded = resident.round_weights(weights, dtype, &self.importance.of_experts(&spec))?;
                    layer.replace(spec.role, rounded.into());
                }
                None => layer.reload(self, &spec)?,
            }
        }
        Ok(())
    }
}

impl TensorSource for Trial<'_> {
    fn architecture(&self) -> &Architecture {
        self.source.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        match self.types.get(&spec.name).map(|choice| choice.dtype) {
            Some(dtype) if dtype.is_trellis() => STAND_IN,
            Some(dtype) if dtype.is_quantized() => dtype,
            _ => self.source.dtype(spec),
        }
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let pool = &self.run.pool;
        let dtype = self.dtype(spec);
        if !dtype.is_quantized() {
            return self.source.read_rows(spec, rows);
        }
        let weights = SourceWeights { source: self.source, layer: None };
        let mut bytes = Vec::with_capacity(rows.len() * dtype.row_bytes(spec.columns()));
        let importance = self.importance.of_experts(spec);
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
                let slab = weights.rows(device, spec, rows.clone())?;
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
        self.source.file(name)
    }
}
