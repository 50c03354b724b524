//! Takes calibration text through the model, in batches of bounded size and one section at a time.
//!
//! The forward pass is the model's own. Between two sections the activations of all tokens wait in an
//! [`ActivationStore`], called a *stream*.

mod blame;
mod host_rows;
mod inputs;
mod read_ahead;
mod rerun;
mod snapshots;
mod store;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use qconv_error::{Error, Result, ensure};
use qconv_format::{Section, TensorSource};
use qconv_kernels::{Device, Matrix, Precision, Routes};
use qconv_model::streaming::{LoadedSection, Trace};

use blame::place_in_section;
pub(crate) use blame::{Place, not_finite, place_in_sublayer};
pub(crate) use host_rows::MAX_BYTES_IN_MEMORY;
pub(crate) use inputs::Input;
pub(crate) use read_ahead::ReadAhead;
pub(crate) use rerun::Rerun;
pub(crate) use snapshots::Snapshots;
pub(crate) use store::ActivationStore;

/// A longer sequence is a batch by itself.
pub(crate) const BATCH_TOKENS: usize = 1024;

pub(crate) struct Batches<'a> {
    pub device: &'a Arc<dyn Device>,
    pub sequences: &'a [Vec<u32>],
    /// Where stores go that are too large for memory.
    pub folder: &'a Path,
    batch_tokens: usize,
}

/// Whole sequences, and their rows in a store.
pub(crate) struct Batch<'a> {
    pub device: &'a dyn Device,
    pub sequences: &'a [Vec<u32>],
    pub rows: Range<usize>,
}

/// The MTP head has no row for a sequence's first token.
fn first_index(section: Section) -> usize {
    usize::from(section == Section::Mtp)
}

impl<'a> Batches<'a> {
    pub fn new(device: &'a Arc<dyn Device>, sequences: &'a [Vec<u32>], folder: &'a Path) -> Self {
        Self { device, sequences, folder, batch_tokens: BATCH_TOKENS }
    }

    pub fn of_size(self, batch_tokens: usize) -> Self {
        Self { batch_tokens, ..self }
    }

    pub fn of(&self, section: Section) -> Vec<Batch<'a>> {
        let mut batches = Vec::new();
        let mut rest = self.sequences;
        let mut row = 0;
        while !rest.is_empty() {
            let ends = rest.iter().scan(0, |end, sequence| {
                *end += sequence.len();
                Some(*end)
            });
            let sequences;
            (sequences, rest) = rest.split_at(ends.take_while(|&end| end <= self.batch_tokens).count().max(1));
            let rows: usize = sequences.iter().map(|sequence| sequence.len() - first_index(section)).sum();
            batches.push(Batch { device: &**self.device, sequences, rows: row..row + rows });
            row += rows;
        }
        batches
    }

    pub fn rows(&self, section: Section) -> usize {
        self.sequences.iter().map(|sequence| sequence.len() - first_index(section)).sum()
    }

    pub fn store(&self, rows: usize, columns: usize) -> Result<ActivationStore> {
        ActivationStore::new(self.device, rows, columns, self.folder)
    }

    pub fn load<'s>(&self, source: &'s dyn TensorSource, section: Section) -> Result<LoadedSection<'s>> {
        LoadedSection::load(self.device.clone(), source, section, Precision::Reduced)
    }

    /// A new stream, as it leaves the embedding.
    pub fn embed(&self, source: &dyn TensorSource) -> Result<ActivationStore> {
        let mut stream = self.store(0, 0)?;
        self.advance(&self.load(source, Section::Embedding)?, &mut stream)?;
        Ok(stream)
    }

    /// Takes the stream through the next section.
    pub fn advance(&self, loaded: &LoadedSection, stream: &mut ActivationStore) -> Result<()> {
        self.advance_observed(loaded, stream, |_, _| Ok(()))
    }

    pub fn advance_observed(
        &self,
        loaded: &LoadedSection,
        stream: &mut ActivationStore,
        mut observe: impl FnMut(&Batch, &Trace) -> Result<()>,
    ) -> Result<()> {
        let LoadedSection { source, section, .. } = *loaded;
        let has_other_rows = matches!(section, Section::Embedding | Section::Mtp);
        let new_stream = has_other_rows.then(|| self.store(self.rows(section), source.architecture().hidden_size));
        let mut new_stream = new_stream.transpose()?;
        for (before, batch) in self.of(Section::Output).iter().zip(self.of(section)) {
            let previous = (section != Section::Embedding).then(|| before.read(stream)).transpose()?;
            let trace = loaded.forward(batch.sequences, previous)?;
            let blame = || not_finite(source, section, place_in_section(loaded, &trace));
            batch.write(new_stream.as_mut().unwrap_or(stream), trace.output(), blame)?;
            observe(&batch, &trace)?;
        }
        new_stream.into_iter().for_each(|new_stream| *stream = new_stream);
        Ok(())
    }

    /// The rows for some positions of each sequence.
    pub fn select(
        &self,
        section: Section,
        store: &ActivationStore,
        positions: &[Vec<usize>],
    ) -> Result<ActivationStore> {
        let mut rows = Vec::new();
        let mut start = 0;
        for (sequence, positions) in self.sequences.iter().zip(positions) {
            rows.extend(positions.iter().map(|position| start + position - first_index(section)));
            start += sequence.len() - first_index(section);
        }
        let mut selected = self.store(rows.len(), store.columns())?;
        for (index, rows) in rows.chunks(BATCH_TOKENS).enumerate() {
            selected.write(index * BATCH_TOKENS, &store.gather(&**self.device, rows)?)?;
        }
        Ok(selected)
    }
}

impl Batch<'_> {
    pub fn lengths(&self) -> Vec<usize> {
        self.sequences.iter().map(Vec::len).collect()
    }

    pub fn read(&self, store: &ActivationStore) -> Result<Matrix> {
        store.read(self.rows.clone())
    }

    pub fn check(&self, matrix: &Matrix, blame: impl FnOnce() -> Error) -> Result<()> {
        ensure!(self.device.sum_of_squares(matrix, None)?.is_finite(), blame());
        Ok(())
    }

    /// Stores a row per token, or several, unless a value is not finite.
    pub fn write(&self, store: &mut ActivationStore, matrix: &Matrix, blame: impl FnOnce() -> Error) -> Result<()> {
        self.check(matrix, blame)?;
        store.write(self.rows.start * (matrix.rows() / self.rows.len()), matrix)
    }
}

/// For each expert that was chosen, the indices in `routes` where it was.
pub(crate) fn visits(routes: &Routes) -> BTreeMap<usize, Vec<usize>> {
    let mut visits: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (visit, &expert) in routes.experts.iter().enumerate() {
        visits.entry(expert as usize).or_default().push(visit);
    }
    visits
}
