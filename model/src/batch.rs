//! Which rows of a batch belong to which sequence.

use std::ops::Range;

use qconv_kernels::{Inference, KvType, Matrix, PAGE_TOKENS, Recycled, Span};

use crate::CacheSize;
use crate::rope::Rotary;
use crate::vision::Position;

/// The next tokens of one sequence. A sequence appears at most once in a batch.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub tokens: &'a [u32],
    /// How many of the sequence's tokens come before these. At 0 the recurrent state starts afresh.
    pub start: usize,
    /// The pages that hold the sequence, in order, up to and including these tokens.
    pub pages: &'a [u32],
    pub slot: usize,
    /// How many of the last tokens are drafts, which enter the recurrent state only through
    /// [`Cache::accept`](crate::Cache::accept).
    pub tentative: usize,
}

impl<'a> Segment<'a> {
    fn span(&self) -> Span<'a> {
        let Self { tokens, start, pages, slot, tentative } = *self;
        Span { rows: tokens.len(), start, pages, slot, tentative }
    }
}

/// Without images, a token's position is its index on every axis.
pub(crate) fn text_positions(segments: &[Segment]) -> Recycled<Position> {
    let indices = segments.iter().flat_map(|segment| segment.start..segment.start + segment.tokens.len());
    indices.map(|index| [index; 3]).collect()
}

/// Cuts a batch into pieces of about `most` rows. A segment with drafts stays whole.
pub(crate) fn pieces<'a>(segments: &[Segment<'a>], most: usize) -> Vec<Vec<Segment<'a>>> {
    let mut pieces: Vec<Vec<Segment>> = Vec::new();
    let mut left: usize = 0;
    for mut rest in segments.iter().copied() {
        while !rest.tokens.is_empty() {
            if left == 0 {
                pieces.push(Vec::new());
                left = most;
            }
            let (taken, later) =
                rest.tokens.split_at(rest.tokens.len().min(if rest.tentative > 0 { usize::MAX } else { left }));
            pieces.last_mut().expect("a piece has begun").push(Segment { tokens: taken, ..rest });
            rest = Segment { tokens: later, start: rest.start + taken.len(), ..rest };
            left = left.saturating_sub(taken.len());
        }
    }
    pieces
}

pub(crate) fn rows_of(device: &dyn Inference, matrix: &Matrix, rows: Range<usize>) -> Matrix {
    device.gather(&rows.map(|row| (matrix, row)).collect::<Vec<_>>())
}

/// One matrix below the other.
pub(crate) fn stack<'a>(device: &dyn Inference, matrices: impl IntoIterator<Item = &'a Matrix>) -> Matrix {
    let rows = matrices.into_iter().flat_map(|matrix| (0..matrix.rows()).map(move |row| (matrix, row)));
    device.gather(&rows.collect::<Vec<_>>())
}

/// The same batch for each device, given its own copy of the rotary angles.
pub(crate) fn on_each<'a>(segments: &[Segment<'a>], rotaries: &'a [Matrix]) -> Recycled<Batch<'a>> {
    rotaries.iter().map(|rotary| Batch { spans: segments.iter().map(Segment::span).collect(), rotary }).collect()
}

pub(crate) struct Batch<'a> {
    pub(crate) spans: Recycled<Span<'a>>,
    pub(crate) rotary: &'a Matrix,
}

/// A batch of whole sequences, one after another, for running a layer with no cache to keep.
pub(crate) struct WholeSequences {
    lengths: Vec<usize>,
    /// Index of each sequence's first row.
    start: usize,
    pages: Vec<u32>,
    rotary: Matrix,
}

impl WholeSequences {
    pub(crate) fn new(device: &dyn Inference, rotary: &Rotary, start: usize, lengths: &[usize]) -> Self {
        let lengths: Vec<usize> = lengths.iter().copied().filter(|&length| length > start).collect();
        let pages = (0..).take(lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS)).sum()).collect();
        let positions = lengths.iter().flat_map(|&length| start..length).map(|index| [index; 3]);
        Self { rotary: rotary.table(device, positions), lengths, start, pages }
    }

    pub(crate) fn cache_size(&self, kv_type: KvType) -> CacheSize {
        CacheSize { pages: self.pages.len(), slots: self.lengths.len(), kv_type }
    }

    pub(crate) fn batch(&self) -> Batch<'_> {
        let mut free = self.pages.as_slice();
        let spans = self.lengths.iter().enumerate().map(|(slot, &length)| {
            let pages;
            (pages, free) = free.split_at(length.div_ceil(PAGE_TOKENS));
            Span { rows: length - self.start, start: self.start, pages, slot, tentative: 0 }
        });
        Batch { spans: spans.collect(), rotary: &self.rotary }
    }
}
