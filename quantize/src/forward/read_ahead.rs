//! A source that has one section's tensors in memory, so that a GPU need not wait for the disk.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use qconv_error::Result;
use qconv_format::{Architecture, Section, TensorSource, TensorSpec};
use qconv_kernels::DType;

pub(crate) struct ReadAhead<'a> {
    source: &'a dyn TensorSource,
    tensors: BTreeMap<String, Vec<u8>>,
}

impl<'a> ReadAhead<'a> {
    /// Only a layer is read. A tensor that fails is left to the source, which then says why.
    pub fn new(source: &'a dyn TensorSource, section: Option<Section>) -> Self {
        let architecture = source.architecture();
        let layer = section.filter(|&section| architecture.layer_kind(section).is_some());
        let specs = layer.into_iter().flat_map(|section| architecture.section_tensors(section));
        let read = |spec: TensorSpec| Some((spec.name.clone(), source.read(&spec).ok()?.into_owned()));
        Self { source, tensors: specs.filter_map(read).collect() }
    }
}

impl TensorSource for ReadAhead<'_> {
    fn architecture(&self) -> &Architecture {
        self.source.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.source.dtype(spec)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let Some(bytes) = self.tensors.get(&spec.name) else { return self.source.read_rows(spec, rows) };
        let row_bytes = self.dtype(spec).row_bytes(spec.columns());
        Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.source.file(name)
    }
}
