//! Causal attention over paged keys and values, with the online softmax of FlashAttention (Dao et al. 2022,
//! arXiv:2205.14135).
//!
//! Keys are taken in KV blocks that start at fixed absolute positions, and the blocks' results are merged in order. So
//! a row's arithmetic is the same in a long prefill, where one task walks all blocks, and in decode, where they go to
//! different threads.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use smallvec::SmallVec;

use super::Cpu;
use super::kv_pages::{KvPages, Side};
use super::pool::Disjoint;
use super::rowwise::normalize;
use super::sharing::Backlog;
use super::simd::{LANES, Simd, dispatch};
use super::tile::{self, BF16, F32, Line, Tiled};
use crate::host::places;
use crate::kv_rotation::KvRotation;
use crate::{
    AttentionInputs, AttentionShape, KeyInputs, KvType, MAX_TENTATIVE, Matrix, PAGE_TOKENS, Recycled, Span, WORKSPACE,
};

pub(super) const KV_BLOCK_PAGES: usize = 16;
const KV_BLOCK: usize = KV_BLOCK_PAGES * PAGE_TOKENS;
/// About how many queries (rows times the heads of a group) share each read of a KV block.
pub(super) const TASK_QUERIES: usize = 96;
/// From this many queries on, it pays to widen a KV block of bf16 once instead of for every tile.
const MANY_QUERIES: usize = 24;

/// Some rows of one sequence, for the query heads of one KV head.
struct Task<'a> {
    pages: &'a [u32],
    kv_head: usize,
    /// Rows of the batch, and the first one's index in its sequence.
    rows: Range<usize>,
    position: usize,
    kv_blocks: Range<usize>,
    /// Set where the task has only some of the KV blocks: which of the batch's partial results, by query, are its own.
    partial: Option<Range<usize>>,
}

/// A slice for each of a task's queries, or of a head's panels.
type Slices<'a, T> = SmallVec<[&'a [T]; TASK_QUERIES]>;

/// Unnormalized attention of some queries over some keys.
#[derive(Default)]
pub(super) struct Softmax {
    /// Per query, the largest score and the sum of `exp(score - largest)`.
    pub totals: Vec<(f32, f32)>,
    /// Per query, the values weighted by those exponentials.
    pub mixed: Vec<Line>,
}

impl Cpu {
    pub(super) fn store_heads(&self, inputs: &KeyInputs, cache: &mut KvPages, spans: &[Span]) {
        let size = cache.shape.head_size;
        assert_eq!(spans.iter().map(|span| span.rows).sum::<usize>(), inputs.key.rows(), "rows of an attention batch");
        let keys = self.prepare_heads(inputs, cache, cache.shape.kv_heads, 1.0);
        let rotated = KvRotation::of_values(cache.kv_type, size).map(|rotation| {
            self.build_rows(keys.rows(), keys.columns(), |row, values| {
                values.copy_from_slice(inputs.value.host_row(row));
                values.chunks_exact_mut(size).for_each(|head| rotation.rotate(head));
            })
        });
        let values = rotated.as_ref().unwrap_or(inputs.value);
        for (row, (pages, index)) in places(spans).enumerate() {
            let heads = keys.host_row(row).chunks_exact(size).zip(values.host_row(row).chunks_exact(size));
            for (head, (key, value)) in heads.enumerate() {
                cache.store(pages[index / PAGE_TOKENS], index % PAGE_TOKENS, head, key, value);
            }
        }
    }

    pub(super) fn attend(&self, inputs: &AttentionInputs, cache: &mut KvPages, spans: &[Span]) -> Matrix {
        let shape = cache.shape;
        let rows = inputs.query.rows();
        let size = shape.head_size;
        assert_eq!(rows, inputs.key.rows(), "rows of the queries");
        self.store_heads(&inputs.keys(), cache, spans);
        let as_keys = KeyInputs { key: inputs.query, norm: inputs.norms.map(|(query, _)| query), ..inputs.keys() };
        let queries = self.prepare_heads(&as_keys, cache, shape.heads, 1.0 / (size as f32).sqrt());

        let mut output = self.zero_rows(rows, shape.heads * size);
        let batch = Batch { inputs, cache, queries: &queries, output: Disjoint::new(output.host_mut()) };
        let (tasks, partials) = plan(shape, spans, self.pool.threads());
        let panels = size / LANES;
        let mut totals = Recycled::filled(partials, (0.0, 0.0));
        let mut mixed = self.zeroed::<Line>(partials * panels);
        let places = (Disjoint::new(&mut totals), Disjoint::new(&mut mixed));
        self.pool.run(tasks.len(), |index| {
            let task = &tasks[index];
            SCRATCH.with_borrow_mut(|scratch| {
                dispatch!(self.isa, |simd| batch.run(simd, task, scratch));
                let Some(own) = &task.partial else { return };
                // SAFETY: the tasks' ranges do not overlap.
                let (totals, mixed) = unsafe {
                    (places.0.slice(own.start, own.len()), places.1.slice(own.start * panels, own.len() * panels))
                };
                totals.copy_from_slice(&scratch.running.totals);
                mixed.copy_from_slice(&scratch.running.mixed);
            });
        });
        let result = |own: Range<usize>| (&totals[own.clone()], &mixed[own.start * panels..own.end * panels]);
        for parts in tasks.chunk_by(|_, next| next.kv_blocks.start > 0) {
            let mut results = parts.iter().filter_map(|task| task.partial.clone()).map(result);
            let Some((totals, mixed)) = results.next() else { continue };
            SCRATCH.with_borrow_mut(|Scratch { running, .. }| {
                totals.clone_into(&mut running.totals);
                mixed.clone_into(&mut running.mixed);
                dispatch!(self.isa, |simd| {
                    for (totals, mixed) in results {
                        running.merge(simd, totals, mixed);
                    }
                    batch.finish(simd, &parts[0], running);
                });
            });
        }
        output
    }

    /// Keys, or queries in their place without the gates: normalized, rotated and scaled.
    fn prepare_heads(&self, inputs: &KeyInputs, cache: &KvPages, heads: usize, factor: f32) -> Matrix {
        let size = cache.shape.head_size;
        let rotation = KvRotation::of_keys(cache.kv_type, size);
        let source = inputs.key;
        let norm = inputs.norm.map(Matrix::host);
        self.build_rows(source.rows(), heads * size, |row, prepared| {
            let (cosines, sines) = inputs.rotary.host_row(row).split_at(inputs.rotary.columns() / 2);
            for (head, source) in
                prepared.chunks_exact_mut(size).zip(source.host_row(row).chunks(source.columns() / heads))
            {
                match norm {
                    Some(norm) => dispatch!(self.isa, |simd| normalize(simd, &source[..size], norm, inputs.eps, head)),
                    None => head.copy_from_slice(&source[..size]),
                }
                rotate(head, cosines, sines, inputs.adjacent_pairs);
                rotation.inspect(|rotation| rotation.rotate(head));
                head.iter_mut().for_each(|value| *value *= factor);
            }
        })
    }
}

/// The tasks, and how many partial results they give.
fn plan<'a>(shape: AttentionShape, spans: &[Span<'a>], threads: usize) -> (Recycled<Task<'a>>, usize) {
    let group = shape.heads / shape.kv_heads;
    // Many threads get fewer rows each, since a long prefill's partial results would not fit.
    let rows_per_thread = spans.iter().map(|span| span.rows).sum::<usize>() * shape.kv_heads / threads;
    let rows_per_task = rows_per_thread.max(1 + MAX_TENTATIVE).min(TASK_QUERIES / group).max(1);
    let mut wholes = Recycled::new();
    let mut first_row = 0;
    for span in spans {
        for kv_head in 0..shape.kv_heads {
            // Later rows see more keys, so they start first.
            for offset in (0..span.rows).step_by(rows_per_task).rev() {
                let rows = first_row + offset..first_row + span.rows.min(offset + rows_per_task);
                let position = span.start + offset;
                let kv_blocks = 0..(position + rows.len()).div_ceil(KV_BLOCK);
                wholes.push(Task { pages: span.pages, kv_head, rows, position, kv_blocks, partial: None });
            }
        }
        first_row += span.rows;
    }

    // A query's partial result is a vector, and its work on a KV block is to read this many of them.
    let vector_bytes = shape.head_size * size_of::<f32>();
    let work = |whole: &Task| whole.rows.len() * group * whole.kv_blocks.len() * KV_BLOCK * vector_bytes;
    let mut backlog = Backlog::new(wholes.iter().map(work).sum(), threads);
    let are_few = wholes.len() < 2 * threads;
    let mut tasks = Recycled::new();
    let mut partials = 0;
    for whole in wholes {
        // In a prefill the tasks are many, and merging their results would cost more than it saves.
        let is_decoding = whole.rows.len() <= 1 + MAX_TENTATIVE;
        let holds_up = is_decoding && work(&whole) > backlog.share();
        let partials_fit = backlog.left() / KV_BLOCK <= WORKSPACE;
        backlog.hand_out(work(&whole));
        if whole.kv_blocks.len() == 1 || !(partials_fit && (are_few || holds_up)) {
            tasks.push(whole);
            continue;
        }
        for kv_block in whole.kv_blocks.clone() {
            let partial = partials..partials + whole.rows.len() * group;
            partials = partial.end;
            let rows = whole.rows.clone();
            tasks.push(Task { rows, kv_blocks: kv_block..kv_block + 1, partial: Some(partial), ..whole });
        }
    }
    (tasks, partials)
}

pub(super) fn rotate(head: &mut [f32], cosines: &[f32], sines: &[f32], adjacent_pairs: bool) {
    let turn =
        |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    let angles = cosines.iter().zip(sines);
    if adjacent_pairs {
        head.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| turn(a, b, angle));
    } else {
        let (firsts, seconds) = head.split_at_mut(cosines.len());
        firsts.iter_mut().zip(seconds).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
    }
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    /// By query and page: scores, then their exponentials.
    scores: Vec<Line>,
    /// A KV block of keys or values as `f32`.
    expanded: Vec<Line>,
    kv_block: Softmax,
    running: Softmax,
}

struct Batch<'a> {
    inputs: &'a AttentionInputs<'a>,
    cache: &'a KvPages,
    queries: &'a Matrix,
    output: Disjoint<'a, f32>,
}

impl Batch<'_> {
    fn group(&self) -> usize {
        self.cache.shape.heads / self.cache.shape.kv_heads
    }

    /// Leaves a partial result in the scratch's `running`.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, task: &Task, scratch: &mut Scratch) {
        let group = self.group();
        let size = self.cache.shape.head_size;
        let heads_of =
            |row| self.queries.host_row(row)[task.kv_head * group * size..][..group * size].chunks_exact(size);
        let mut queries = Slices::new();
        queries.extend(task.rows.clone().flat_map(heads_of));
        for kv_block in task.kv_blocks.clone() {
            self.attend_kv_block(simd, task, &queries, kv_block * KV_BLOCK, scratch);
            if kv_block == task.kv_blocks.start {
                std::mem::swap(&mut scratch.running, &mut scratch.kv_block);
            } else {
                scratch.running.merge(simd, &scratch.kv_block.totals, &scratch.kv_block.mixed);
            }
        }
        if task.partial.is_none() {
            self.finish(simd, task, &scratch.running);
        }
    }

    #[inline(always)]
    fn attend_kv_block<S: Simd>(&self, simd: S, task: &Task, queries: &[&[f32]], start: usize, scratch: &mut Scratch) {
        let Scratch { scores, expanded, kv_block, .. } = scratch;
        let size = self.cache.shape.head_size;
        let end = (task.position + task.rows.len()).min(start + KV_BLOCK);
        let pages = &task.pages[start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)];
        let count = pages.len();
        let panels = size / LANES;
        let part = |page: usize, side| self.cache.part(pages[page.min(count - 1)], task.kv_head, side);
        let as_stored = self.cache.kv_type == KvType::Bf16 && queries.len() < MANY_QUERIES;
        // Room for a whole KV block, so that it does not grow with the sequence.
        scores.resize(queries.len() * KV_BLOCK_PAGES, Line::default());
        let scores = &mut scores[..queries.len() * count];
        if as_stored {
            let keys = &from_fn::<_, KV_BLOCK_PAGES, _>(|page| part(page, Side::Keys))[..count];
            tile::cover(simd, queries.len(), count, &mut Scores::<BF16> { queries, keys, scores });
        } else {
            expanded.resize(KV_BLOCK_PAGES * size, Line::default());
            for page in 0..count {
                let keys = part(page, Side::Keys);
                let ahead = part(page + 1, Side::Keys);
                self.cache.expand(simd, keys, ahead, Side::Keys, &mut expanded[page * size..], PAGE_TOKENS);
            }
            let keys: Slices<u8> = expanded.chunks_exact(size).take(count).map(bytemuck::cast_slice).collect();
            tile::cover(simd, queries.len(), count, &mut Scores::<F32> { queries, keys: &keys, scores });
        }
        kv_block.totals.clear();
        for (query, scores) in scores.chunks_exact_mut(count).enumerate() {
            let seen_end = (task.position + query / self.group() + 1).clamp(start, end);
            let seen = self.inputs.first_key.clamp(start, seen_end) - start..seen_end - start;
            kv_block.totals.push(exponentiate(simd, scores, seen));
        }
        kv_block.mixed.resize(queries.len() * panels, Line::default());
        if as_stored {
            let values = &from_fn::<_, KV_BLOCK_PAGES, _>(|page| part(page, Side::Values))[..count];
            let mut mix = Mix::<BF16> { scores, values, mixed: &mut kv_block.mixed, panels };
            return tile::cover(simd, queries.len(), panels, &mut mix);
        }
        // With each panel of values in one piece over all pages, mixing is the same product as scoring.
        let tokens = count * PAGE_TOKENS;
        for page in 0..count {
            let values = part(page, Side::Values);
            let ahead = part(page + 1, Side::Values);
            self.cache.expand(simd, values, ahead, Side::Values, &mut expanded[page * PAGE_TOKENS..], tokens);
        }
        let weights: Slices<f32> = scores.chunks_exact(count).map(bytemuck::cast_slice).collect();
        let values: Slices<u8> = expanded.chunks_exact(tokens).take(panels).map(bytemuck::cast_slice).collect();
        let mut mix = Scores::<F32> { queries: &weights, keys: &values, scores: &mut kv_block.mixed };
        tile::cover(simd, queries.len(), panels, &mut mix);
    }

    /// Normalizes, gates and writes the task's rows.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, task: &Task, softmax: &Softmax) {
        let AttentionShape { heads, head_size: size, gated, .. } = self.cache.shape;
        let group = self.group();
        for (query, (mixed, (_, total))) in softmax.mixed.chunks_exact(size / LANES).zip(&softmax.totals).enumerate() {
            let row = task.rows.start + query / group;
            let head = task.kv_head * group + query % group;
            // SAFETY: a row's head is finished once, by one task or after all tasks.
            let output = unsafe { self.output.slice((row * heads + head) * size, size) };
            for (output, mixed) in output.as_chunks_mut().0.iter_mut().zip(mixed) {
                *output = simd.unload(simd.div(simd.load(&mixed.0), simd.splat(*total)));
            }
            KvRotation::of_values(self.cache.kv_type, size).inspect(|rotation| rotation.unrotate(output));
            let gates = if gated { &self.inputs.query.host_row(row)[(2 * head + 1) * size..] } else { &[] };
            for (output, gates) in output.as_chunks_mut().0.iter_mut().zip(gates.as_chunks().0) {
                *output = simd.unload(simd.gated(simd.load(output), simd.load(gates)));
            }
        }
    }
}

/// Turns the `seen` scores into exponentials and the others into zero. Gives the largest score and the sum.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, scores: &mut [Line], seen: Range<usize>) -> (f32, f32) {
    let flat: &mut [f32] = bytemuck::cast_slice_mut(scores);
    flat[..seen.start].fill(f32::NEG_INFINITY);
    flat[seen.end..].fill(f32::NEG_INFINITY);
    let mut largest = simd.splat(f32::MIN);
    for line in scores.iter() {
        largest = simd.max(simd.load(&line.0), largest);
    }
    let largest = simd.unload(largest).into_iter().fold(f32::MIN, f32::max);
    let mut total = simd.splat(0.0);
    for line in scores {
        let weights = simd.exp(simd.sub(simd.load(&line.0), simd.splat(largest)));
        total = simd.add(total, weights);
        line.0 = simd.unload(weights);
    }
    (largest, simd.sum(total))
}

impl Softmax {
    /// A query that saw none of the later keys keeps its values exactly, as it is scaled by `exp(0)`.
    #[inline(always)]
    pub(super) fn merge<S: Simd>(&mut self, simd: S, later_totals: &[(f32, f32)], later_mixed: &[Line]) {
        let panels = self.mixed.len() / self.totals.len();
        let mixed = self.mixed.chunks_exact_mut(panels).zip(later_mixed.chunks_exact(panels));
        for ((ours, theirs), (mixed, later)) in self.totals.iter_mut().zip(later_totals).zip(mixed) {
            let largest = ours.0.max(theirs.0);
            let keep = simd.exp(simd.splat(ours.0 - largest));
            let take = simd.exp(simd.splat(theirs.0 - largest));
            *ours = (largest, ours.1 * simd.unload(keep)[0] + theirs.1 * simd.unload(take)[0]);
            for (mixed, later) in mixed.iter_mut().zip(later) {
                mixed.0 = simd.unload(simd.mul_add(simd.load(&later.0), take, simd.mul(simd.load(&mixed.0), keep)));
            }
        }
    }
}

/// Queries times pages of keys.
pub(super) struct Scores<'a, const TYPE: usize> {
    pub queries: &'a [&'a [f32]],
    pub keys: &'a [&'a [u8]],
    pub scores: &'a mut [Line],
}

impl<const TYPE: usize> Tiled for Scores<'_, TYPE> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(&mut self, simd: S, row: usize, page: usize) {
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        let queries = from_fn(|index| self.queries[row + index]);
        let keys = from_fn(|index| self.keys[page + index]);
        // Pages lie anywhere, so the processor cannot foresee them: the next keys, and the values that follow these.
        let ahead: [_; PANELS] = from_fn(|index| {
            let next = self.keys.get(page + PANELS + index).unwrap_or(&self.keys[page]);
            [next.as_ptr(), self.keys[page + index].as_ptr_range().end]
        });
        let ahead = ahead.as_flattened();
        match TYPE == BF16 && row == 0 {
            true => tile::accumulate::<S, TYPE, ROWS, PANELS>(simd, queries, 1, keys, ahead, &mut sums),
            false => tile::accumulate::<S, TYPE, ROWS, PANELS>(simd, queries, 1, keys, &[], &mut sums),
        }
        tile::store(simd, sums, &mut self.scores[row * self.keys.len() + page..], self.keys.len());
    }
}

/// Exponentials times pages of values.
pub(super) struct Mix<'a, const TYPE: usize> {
    pub scores: &'a [Line],
    pub values: &'a [&'a [u8]],
    pub mixed: &'a mut [Line],
    pub panels: usize,
}

impl<const TYPE: usize> Tiled for Mix<'_, TYPE> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(&mut self, simd: S, row: usize, panel: usize) {
        let panel_bytes = PAGE_TOKENS * LANES * 4 / tile::per_step(TYPE);
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        let scores: [_; ROWS] = from_fn(|index| &self.scores[(row + index) * self.values.len()..][..self.values.len()]);
        for (page, values) in self.values.iter().enumerate() {
            let values = &values[panel * panel_bytes..][..PANELS * panel_bytes];
            let mut weights = [&[][..]; ROWS];
            let mut panels = [&[][..]; PANELS];
            for (weights, scores) in weights.iter_mut().zip(scores) {
                *weights = &scores[page].0;
            }
            for (index, panel) in panels.iter_mut().enumerate() {
                *panel = &values[index * panel_bytes..][..panel_bytes];
            }
            tile::accumulate::<S, TYPE, ROWS, PANELS>(simd, weights, 1, panels, &[], &mut sums);
        }
        tile::store(simd, sums, &mut self.mixed[row * self.panels + panel..], self.panels);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sequence_among_short_ones_is_shared_out_and_a_prefill_is_not() {
        let shape = AttentionShape { heads: 8, kv_heads: 2, head_size: 256, gated: true };
        let span = |start, rows| Span { rows, start, pages: &[], slot: 0, tentative: 0 };
        let longest = |spans: &[Span]| plan(shape, spans, 4).0.iter().map(|task| task.kv_blocks.len()).max();
        assert_eq!(longest(&[30_000, 100, 100, 100, 100].map(|start| span(start, 1))), Some(1));
        assert_eq!(longest(&[span(30_000, 240)]), Some(30_240_usize.div_ceil(KV_BLOCK)));
        let (tasks, partials) = plan(shape, &[span(100_000, 9); 8], 4);
        assert!(tasks[0].partial.is_none() && (1..=WORKSPACE / 1024).contains(&partials), "{partials}");
        let (tasks, partials) = plan(shape, &[span(250_000, 240)], 48);
        assert!((1..=WORKSPACE / 1024).contains(&partials), "{partials}");
        assert_eq!(tasks.iter().filter(|task| task.kv_blocks.start == 0).count(), 48);
    }
}
