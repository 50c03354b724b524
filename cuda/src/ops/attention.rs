//! Paged attention: the table of a batch, and its launches.

use std::ops::Range;
use std::sync::Arc;

use qconv_kernels::{ATTENTION_WORKSPACE, AttentionInputs, AttentionShape, KvType, Matrix, PAGE_TOKENS, Span};

use crate::compile::queries_together;
use crate::runtime::{Buffer, Card, Table, arguments};
use crate::{Cuda, Program};

/// A span with more rows fills the card without a warp for each stretch of keys.
const FEW_ROWS: usize = 32;
/// Multiply-adds in one launch: under half a second on the slowest card, so that a desktop's watchdog lets it be.
const MOST_WORK: usize = 1 << 39;

pub(super) struct Pages {
    shape: AttentionShape,
    kv_type: KvType,
    count: usize,
    pool: Buffer,
}

impl Pages {
    pub(super) fn new(card: &Arc<Card>, shape: AttentionShape, kv_type: KvType, count: usize) -> Self {
        Self { shape, kv_type, count, pool: card.allocate(count * shape.page_bytes(kv_type), "keys and values") }
    }

    pub(super) fn copy(&self, from: usize, to: usize) {
        assert!(from.max(to) < self.count, "pages to copy");
        let bytes = self.shape.page_bytes(self.kv_type);
        self.pool.card.copy(self.pool.at(to * bytes), self.pool.at(from * bytes), bytes);
    }

    /// `Pages::table` in `kv_pages.cuh`. Its length changes seldom, so that a step's graph stays valid.
    fn table(&self, spans: &[Span], rows: usize) -> Vec<u32> {
        let (mut places, mut pages) = (Vec::new(), Vec::new());
        for span in spans {
            let first_page = (2 * rows + pages.len()) as u32;
            places.extend((span.start..span.start + span.rows).flat_map(|position| [position as u32, first_page]));
            pages.extend(&span.pages[..(span.start + span.rows).div_ceil(PAGE_TOKENS)]);
        }
        assert!(places.len() == 2 * rows && pages.iter().all(|&page| (page as usize) < self.count), "a batch's spans");
        pages.resize(pages.len().next_power_of_two().max(256), 0);
        [places, pages].concat()
    }

    fn partial_bytes(&self, launch: &Launch) -> usize {
        launch.rows.len() * self.shape.heads * launch.slots * 4 * (self.shape.head_size + 4)
    }

    /// Consecutive rows share a launch as far as they are alike and fit.
    fn launches(&self, spans: &[Span]) -> Vec<Launch> {
        let mut launches: Vec<Launch> = Vec::new();
        let rows = spans.iter().flat_map(|span| (span.start..span.start + span.rows).map(|at| (at, span.rows)));
        for (row, (position, span_rows)) in rows.enumerate() {
            let slots = if span_rows <= FEW_ROWS { (stretch_of(position) + 1).next_power_of_two().max(16) } else { 1 };
            let alone = Launch { rows: row..row + 1, slots, keys: position + 1 };
            let joined = launches.last().filter(|last| (last.slots > 1) == (slots > 1)).map(|last| Launch {
                rows: last.rows.start..row + 1,
                slots: last.slots.max(slots),
                keys: last.keys + alone.keys,
            });
            let fits = |launch: &Launch| {
                let work = 2 * launch.keys * self.shape.heads * self.shape.head_size;
                work <= MOST_WORK && self.partial_bytes(launch) <= ATTENTION_WORKSPACE
            };
            let joined = joined.filter(fits).inspect(|_| _ = launches.pop());
            launches.push(joined.unwrap_or(alone));
        }
        launches
    }
}

struct Launch {
    rows: Range<usize>,
    /// Partial results for each row and head.
    slots: usize,
    /// Over all its rows.
    keys: usize,
}

/// As in `attention.cu`.
fn stretch_of(position: usize) -> usize {
    let doublings = (usize::BITS - (position / 4096).leading_zeros()) as usize;
    64 * doublings + (position >> (5 + doublings))
}

impl Cuda {
    pub(super) fn attend(&self, inputs: &AttentionInputs, cache: &Pages, spans: &[Span]) -> Matrix {
        let (AttentionShape { heads, kv_heads, head_size, gated }, rows) = (cache.shape, inputs.query.rows());
        let query_stride = if gated { 2 * head_size } else { head_size };
        assert_eq!(inputs.query.columns(), heads * query_stride, "width of the queries");
        let together = queries_together(cache.shape);
        let program = Program::attention(cache.shape, cache.kv_type);
        let launch = |name, grid, arguments| self.card.launch((program, name), grid, [128, 1, 1], arguments);

        let table = self.tables.get(&self.card, Table::Pages, cache.table(spans, rows));
        let (pages, queries) = (arguments![cache.pool, *table, heads, kv_heads], self.matrix(rows, heads * head_size));
        let AttentionInputs { query, key, value, norms, eps, rotary, adjacent_pairs, first_key } = *inputs;
        let (query_norm, key_norm) = norms.unzip();
        let matrices = arguments![query, key, value, query_norm, key_norm, rotary, queries];
        let arguments = arguments![pages, matrices, rows, query_stride, rotary.columns() / 2, adjacent_pairs, eps];
        launch("prepare", [(rows * (heads + 2 * kv_heads)).div_ceil(4), 1, 1], arguments);

        let (output, fields) = self.activations(rows, heads * head_size);
        for part in cache.launches(spans) {
            let (count, workspace) = (part.rows.len(), self.card.allocate(cache.partial_bytes(&part), "attention"));
            let partials = arguments![workspace, part.rows.start, count, part.slots, first_key];
            launch(
                "attend",
                [(count * part.slots).div_ceil(4), heads / together, 1],
                arguments![pages, partials, queries],
            );
            let grid = [(count * heads * head_size).div_ceil(128), 1, 1];
            launch("finish", grid, arguments![pages, partials, gated.then_some(query), fields]);
        }
        output
    }
}
