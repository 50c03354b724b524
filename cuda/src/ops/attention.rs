//! Paged attention: the table of a batch, and its launches.

use std::ops::Range;
use std::sync::Arc;

use qconv_kernels::{
    AttentionInputs, AttentionShape, Inference, KeyInputs, KvType, Matrix, PAGE_TOKENS, Span, WORKSPACE,
};

use crate::compile::{ATTENTION_WARPS, queries_together};
use crate::runtime::{Buffer, Gpu, Table, arguments};
use crate::{Cuda, Program};

/// As in `softmax.cuh`.
const CHAINS: usize = 4;
/// A span with more rows takes large tiles, which read the keys less often, in place of a slot for each KV block.
const FEW_ROWS: usize = 32;
/// Multiply-adds in one launch: under half a second on the slowest GPU, so that a desktop's watchdog lets it be.
const MOST_WORK: usize = 1 << 39;

pub(super) struct Pages {
    shape: AttentionShape,
    kv_type: KvType,
    count: usize,
    pool: Buffer,
}

impl Pages {
    pub(super) fn new(gpu: &Arc<Gpu>, shape: AttentionShape, kv_type: KvType, count: usize) -> Self {
        Self { shape, kv_type, count, pool: gpu.allocate(count * shape.page_bytes(kv_type), "keys and values") }
    }

    pub(super) fn address(&self, page: usize, bytes: usize) -> u64 {
        assert!(page < self.count && bytes == self.shape.page_bytes(self.kv_type), "a page to copy");
        self.pool.at(page * bytes)
    }

    pub(super) fn copy(&self, from: usize, to: usize) {
        let bytes = self.shape.page_bytes(self.kv_type);
        self.pool.gpu.copy(self.address(to, bytes), self.address(from, bytes), bytes);
    }
}

/// The kernels that multiply by keys and values, as `attention.cu` chooses them.
#[derive(Clone, Copy)]
struct Method {
    shape: AttentionShape,
    /// Those of `flash_attention.cuh`, and else those of `plain_attention.cuh`.
    is_flash: bool,
    /// In a block of `attend_many`.
    warps: usize,
}

struct Launch {
    rows: Range<usize>,
    /// Partial results for each row and head.
    slots: usize,
    /// Over all its rows.
    keys: usize,
}

impl Method {
    /// `KvBlocks::of`.
    fn kv_block_of(self, position: usize) -> usize {
        let (first_bits, last_bits) = if self.is_flash { (7, 10) } else { (5, 12) };
        let doublings = ((usize::BITS - (position / 4096).leading_zeros()) as usize).min(last_bits - first_bits);
        (2048 >> first_bits) * doublings + (position >> (first_bits + doublings))
    }

    fn partial_bytes(self, launch: &Launch) -> usize {
        launch.rows.len() * self.shape.heads * launch.slots * 4 * (self.shape.head_size + 8)
    }

    /// Consecutive rows share a launch as far as they are alike and fit.
    fn launches(self, spans: &[Span]) -> Vec<Launch> {
        let mut launches: Vec<Launch> = Vec::new();
        let rows = spans.iter().flat_map(|span| (span.start..span.start + span.rows).map(|at| (at, span.rows)));
        for (row, (position, span_rows)) in rows.enumerate() {
            // The count changes seldom, so that a step's graph stays valid.
            let slots =
                if span_rows <= FEW_ROWS { (self.kv_block_of(position) + 1).next_multiple_of(16) } else { CHAINS };
            let alone = Launch { rows: row..row + 1, slots, keys: position + 1 };
            let joined = launches.last().filter(|last| (last.slots > CHAINS) == (slots > CHAINS)).map(|last| Launch {
                rows: last.rows.start..row + 1,
                slots: last.slots.max(slots),
                keys: last.keys + alone.keys,
            });
            let fits = |launch: &Launch| {
                let work = 2 * launch.keys * self.shape.heads * self.shape.head_size;
                work <= if self.is_flash { 4 * MOST_WORK } else { MOST_WORK } && self.partial_bytes(launch) <= WORKSPACE
            };
            let joined = joined.filter(fits).inspect(|_| _ = launches.pop());
            launches.push(joined.unwrap_or(alone));
        }
        launches
    }

    /// The first and the last query of each tile, as `Flash::run` counts them. A tile stays within one span.
    fn tiles(self, spans: &[Span], launch: &Launch) -> Vec<[u32; 2]> {
        let group = self.shape.heads / self.shape.kv_heads;
        let size = if launch.slots > CHAINS { 16 } else { 16 * self.warps };
        let mut tiles = Vec::new();
        let mut row = 0;
        for span in spans.iter().filter(|_| self.is_flash) {
            let queries = group * row.max(launch.rows.start)..group * (row + span.rows).min(launch.rows.end);
            // Later queries have more keys, so they start first.
            let firsts = queries.clone().step_by(size).rev();
            tiles.extend(firsts.map(|first| [first, (first + size).min(queries.end) - 1].map(|query| query as u32)));
            row += span.rows;
        }
        tiles
    }
}

impl Cuda {
    /// `Pages::table` in `kv_pages.cuh`. Its length changes seldom, so that a step's graph stays valid.
    fn page_table(&self, cache: &Pages, spans: &[Span], rows: usize, tiles: &[u32]) -> Arc<Buffer> {
        let mut places = Vec::with_capacity(2 * rows);
        let mut parts = Vec::new();
        let mut pages = 0;
        for span in spans {
            let first_page = (2 * rows + tiles.len() + pages) as u32;
            places.extend((span.start..span.start + span.rows).flat_map(|position| [position as u32, first_page]));
            let used = &span.pages[..(span.start + span.rows).div_ceil(PAGE_TOKENS)];
            // With no early exit, this is vectorized.
            assert!(used.iter().fold(true, |all, &page| all & (page < cache.count as u32)), "a span's pages");
            parts.push(used);
            pages += used.len();
        }
        assert_eq!(places.len(), 2 * rows, "rows of the spans");
        parts.splice(..0, [&places[..], tiles]);
        self.tables.get(&self.gpu, Table::Pages, &parts, pages.next_power_of_two().max(256) - pages)
    }

    pub(super) fn attend(&self, inputs: &AttentionInputs, cache: &Pages, spans: &[Span]) -> Matrix {
        let AttentionShape { heads, kv_heads, head_size, gated } = cache.shape;
        let rows = inputs.query.rows();
        let query_stride = if gated { 2 * head_size } else { head_size };
        assert_eq!(inputs.query.columns(), heads * query_stride, "width of the queries");
        let together = queries_together(cache.shape);
        let program = Program::attention(cache.shape, cache.kv_type);
        let launch = |name, grid, arguments| self.gpu.launch((program, name), grid, [128, 1, 1], arguments);

        let is_flash = self.rounds_attention(cache.shape, cache.kv_type);
        let method = Method { shape: cache.shape, is_flash, warps: self.tuning.get(ATTENTION_WARPS).unwrap_or(8) };
        let mut all_tiles = Vec::new();
        let mut launches = Vec::new();
        for part in method.launches(spans) {
            let tiles = method.tiles(spans, &part);
            launches.push((part, 2 * rows + all_tiles.len(), tiles.len()));
            all_tiles.extend(tiles.as_flattened());
        }
        let table = self.page_table(cache, spans, rows, &all_tiles);
        let pages = arguments![cache.pool, *table, heads, kv_heads];
        let queries = self.matrix(rows, heads * head_size);
        let AttentionInputs { query, key, value, norms, eps, rotary, adjacent_pairs, first_key } = *inputs;
        let (query_norm, key_norm) = norms.unzip();
        let matrices = arguments![query, key, value, query_norm, key_norm, rotary, queries];
        let arguments = arguments![pages, matrices, rows, query_stride, rotary.columns() / 2, adjacent_pairs, eps];
        launch("prepare", [(rows * (heads + 2 * kv_heads)).div_ceil(4), 1, 1], arguments);

        let (output, fields) = self.activations(rows, heads * head_size);
        for (part, first_tile, tiles) in launches {
            let count = part.rows.len();
            let workspace = self.gpu.allocate(method.partial_bytes(&part), "attention");
            let partials = arguments![workspace, part.rows.start, count, part.slots, first_key];
            let (kernel, grid, threads) = match (is_flash, part.slots) {
                (false, slots) => ("attend", [(count * slots).div_ceil(4), heads / together, 1], 128),
                (true, CHAINS) => ("attend_many", [tiles, kv_heads, CHAINS], 32 * method.warps),
                (true, slots) => ("attend_few", [tiles, kv_heads, slots], 128),
            };
            self.gpu.launch((program, kernel), grid, [threads, 1, 1], arguments![pages, partials, queries, first_tile]);
            let grid = [(count * heads * head_size).div_ceil(128), 1, 1];
            let finish = if part.slots == CHAINS { "finish_many" } else { "finish_few" };
            launch(finish, grid, arguments![pages, partials, gated.then_some(query), fields]);
        }
        output
    }

    /// `prepare` with no query heads.
    pub(super) fn store_heads(&self, inputs: &KeyInputs, cache: &Pages, spans: &[Span]) {
        let KeyInputs { key, value, norm, eps, rotary, adjacent_pairs } = *inputs;
        let rows = key.rows();
        let kv_heads = cache.shape.kv_heads;
        let table = self.page_table(cache, spans, rows, &[]);
        let pages = arguments![cache.pool, *table, 0usize, kv_heads];
        let matrices = arguments![0u64, key, value, 0u64, norm, rotary, 0u64];
        let arguments = arguments![pages, matrices, rows, 0usize, rotary.columns() / 2, adjacent_pairs, eps];
        let kernel = (Program::attention(cache.shape, cache.kv_type), "prepare");
        self.gpu.launch(kernel, [(rows * 2 * kv_heads).div_ceil(4), 1, 1], [128, 1, 1], arguments);
    }
}
