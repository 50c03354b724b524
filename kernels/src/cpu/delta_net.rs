//! Gated DeltaNet (Yang et al. 2024, arXiv:2412.06464), token by token.
//!
//! Draft rows run on a copy of one strip of the state at a time, and their inputs are kept. Those that are accepted
//! are replayed into the state by the slot's next span, while the strip is in cache anyway.

use qconv_error::Error;
use smallvec::SmallVec;

use super::Cpu;
use super::pool::Disjoint;
use super::rowwise::{apply_silu_gate, normalize};
use super::sharing::{Backlog, Pieces};
use super::simd::{LANES, Simd, dispatch};
use super::tile::Line;
use crate::cache_copies::Drafts;
use crate::host::sigmoid;
use crate::{DeltaInputs, DeltaShape, MAX_TENTATIVE, Matrix, Recycled, Span};

/// A head's state is stored in strips of this many value columns, which are independent and fit the first-level cache.
const STRIP: usize = 2 * LANES;
/// One key dimension of a strip.
type StripRow = [Line; 2];
/// In decoding, the weights push the state out of the cache between one token and the next.
const PREFETCH_BYTES: usize = 8192;

/// Added to the squared length of queries and keys, whatever the model's norm epsilon.
const LENGTH_EPS: f32 = 1e-6;

/// Empty until first used.
#[derive(Clone, Default)]
struct Slot {
    /// By value head, strip and key dimension.
    state: Vec<StripRow>,
    /// The convolution's last committed inputs, then those of the draft rows.
    history: Vec<f32>,
    /// The draft rows, prepared as by [`prepare`].
    drafts: Vec<f32>,
    accepted: usize,
}

pub(super) struct Slots {
    shape: DeltaShape,
    slots: Vec<Slot>,
}

impl Slots {
    pub(super) fn new(shape: DeltaShape, slots: usize) -> Self {
        Self { shape, slots: vec![Slot::default(); slots] }
    }

    pub(super) fn copy(&mut self, from: usize, to: usize) {
        if let Ok([from, to]) = self.slots.get_disjoint_mut([from, to]) {
            to.state.clone_from(&from.state);
            to.history.clone_from(&from.history);
            to.drafts.clone_from(&from.drafts);
            to.accepted = from.accepted;
        } else {
            assert!(from == to && to < self.slots.len(), "slots {from} and {to} of {}", self.slots.len());
        }
    }

    pub(super) fn accept(&mut self, slot: usize, rows: usize) {
        let slot = &mut self.slots[slot];
        assert!(rows * prepared_width(self.shape) <= slot.drafts.len(), "more rows accepted than drafted");
        slot.accepted = rows;
    }

    pub(super) fn copied_bytes(shape: DeltaShape) -> usize {
        Drafts::BYTES + 4 * part_lengths(shape, MAX_TENTATIVE).iter().sum::<usize>()
    }

    /// A slot that was never used gives zeros, which is how it would start.
    pub(super) fn read(&self, slot: usize, out: &mut [u8]) -> Result<(), Error> {
        assert_eq!(out.len(), Self::copied_bytes(self.shape), "bytes of a slot");
        let Slot { state, history, drafts, accepted } = &self.slots[slot];
        let mut out = Drafts { count: drafts.len() / prepared_width(self.shape), accepted: *accepted }.write(out)?;
        for part in [bytemuck::cast_slice(state), &history[..], &drafts[..]] {
            let (bytes, rest) = out.split_at_mut(size_of_val(part));
            bytes.copy_from_slice(bytemuck::cast_slice(part));
            out = rest;
        }
        out.fill(0);
        Ok(())
    }

    pub(super) fn write(&mut self, slot: usize, bytes: &[u8]) -> Result<(), Error> {
        assert_eq!(bytes.len(), Self::copied_bytes(self.shape), "bytes of a slot");
        let (Drafts { count, accepted }, mut rest) = Drafts::read(bytes)?;
        let [state, history, drafts] = part_lengths(self.shape, count).map(|length| {
            let part;
            (part, rest) = rest.split_at(4 * length);
            part
        });
        self.slots[slot] = Slot {
            state: bytemuck::pod_collect_to_vec(state),
            history: bytemuck::pod_collect_to_vec(history),
            drafts: bytemuck::pod_collect_to_vec(drafts),
            accepted,
        };
        Ok(())
    }
}

/// The values in a used slot's state, history and drafts.
fn part_lengths(shape: DeltaShape, drafts: usize) -> [usize; 3] {
    let state = shape.value_heads * shape.head_size * shape.head_size;
    [state, (shape.conv_kernel - 1 + drafts) * shape.channels(), drafts * prepared_width(shape)]
}

/// A prepared row holds queries, keys and values, then each value head's decay, then its write strength.
fn prepared_width(shape: DeltaShape) -> usize {
    shape.channels() + 2 * shape.value_heads
}

impl Slot {
    /// Leaves exactly the committed rows in `history`, and the accepted ones in `drafts`.
    fn settle(&mut self, shape: DeltaShape, fresh: bool) {
        let kept = (shape.conv_kernel - 1) * shape.channels();
        if fresh || self.state.is_empty() {
            self.state.clear();
            self.state.resize(shape.value_heads * shape.head_size * shape.head_size / STRIP, StripRow::default());
            self.history = vec![0.0; kept];
            self.accepted = 0;
        }
        self.history.drain(..self.accepted * shape.channels());
        self.history.truncate(kept);
        self.drafts.truncate(self.accepted * prepared_width(shape));
        self.accepted = 0;
    }

    /// Keeps what the next span needs from this one's convolution inputs and prepared rows.
    fn remember(&mut self, shape: DeltaShape, inputs: &[f32], prepared: &[f32], tentative: usize) {
        let kept = (shape.conv_kernel - 1 + tentative) * shape.channels();
        self.history.extend_from_slice(&inputs[inputs.len().saturating_sub(kept)..]);
        self.history.drain(..self.history.len() - kept);
        self.drafts.clear();
        self.drafts.extend_from_slice(&prepared[prepared.len() - tentative * prepared_width(shape)..]);
    }
}

/// Some strips of one sequence's state.
struct Task<'a> {
    /// Counted over all value heads.
    first_strip: usize,
    state: &'a mut [StripRow],
    replayed: &'a [f32],
    span: &'a Span<'a>,
    first_row: usize,
}

impl Cpu {
    pub(super) fn run_delta_net(&self, inputs: &DeltaInputs, cache: &mut Slots, spans: &[Span]) -> Matrix {
        let shape = cache.shape;
        let rows = inputs.qkv.rows();
        let channels = shape.channels();
        let width = prepared_width(shape);
        // Each row's span and its offset in it.
        let places: Recycled<_> =
            spans.iter().flat_map(|span| (0..span.rows).map(move |offset| (span, offset))).collect();
        assert_eq!((places.len(), channels), (rows, inputs.qkv.columns()), "shape of a DeltaNet batch");
        spans.iter().for_each(|span| cache.slots[span.slot].settle(shape, span.start == 0));
        let prepared = self.build_rows(rows, width, |row, prepared| {
            let (span, offset) = places[row];
            let taps = (0..shape.conv_kernel).rev().map(|back| match back <= offset {
                true => inputs.qkv.host_row(row - back),
                false => {
                    &cache.slots[span.slot].history[(shape.conv_kernel - 1 + offset - back) * channels..][..channels]
                }
            });
            let taps: SmallVec<[&[f32]; 8]> = taps.collect();
            dispatch!(self.isa, |simd| prepare(simd, shape, inputs, row, &taps, prepared));
        });

        let overlaps = self.build_rows(rows, shape.key_heads, |row, overlaps| {
            dispatch!(self.isa, |simd| {
                for (head, overlap) in overlaps.iter_mut().enumerate() {
                    *overlap = Step::of(shape, head, prepared.host_row(row)).overlap(simd);
                }
            });
        });

        let mut readouts = self.zero_rows(rows, shape.value_heads * shape.head_size);
        let batch = Batch {
            shape,
            prepared: prepared.host(),
            overlaps: overlaps.host(),
            readouts: Disjoint::new(readouts.host_mut()),
        };
        let first_rows = spans.iter().scan(0, |next, span| Some(std::mem::replace(next, *next + span.rows)));
        let mut tasks = cache.tasks(spans.iter().zip(first_rows.clone()), rows, self.pool.threads());
        self.pool.chunks_mut(&mut tasks, 1, |_, task| dispatch!(self.isa, |simd| batch.run(simd, &mut task[0])));
        drop(tasks);
        for (span, first) in spans.iter().zip(first_rows) {
            let qkv = &inputs.qkv.host()[first * channels..][..span.rows * channels];
            let prepared = &batch.prepared[first * width..][..span.rows * width];
            cache.slots[span.slot].remember(shape, qkv, prepared, span.tentative);
        }
        self.build_rows(rows, readouts.columns(), |row, output| {
            let size = shape.head_size;
            let heads = readouts.host_row(row).chunks_exact(size).zip(inputs.gate.host_row(row).chunks_exact(size));
            dispatch!(self.isa, |simd| {
                for (output, (readout, gates)) in output.chunks_exact_mut(size).zip(heads) {
                    normalize(simd, readout, inputs.norm.host(), inputs.eps, output);
                    apply_silu_gate(simd, output, gates);
                }
            });
        })
    }
}

impl Slots {
    /// Each span comes with its first row among the batch's `rows`.
    fn tasks<'a>(
        &'a mut self,
        spans: impl Iterator<Item = (&'a Span<'a>, usize)>,
        rows: usize,
        threads: usize,
    ) -> Recycled<Task<'a>> {
        let size = self.shape.head_size;
        let strips = self.shape.value_heads * size / STRIP;
        let strip_bytes = size * size_of::<StripRow>();
        let mut backlog = Backlog::new(rows * strips * strip_bytes, threads);
        let mut slots: Recycled<_> = self.slots.iter_mut().map(Some).collect();
        let mut tasks = Recycled::new();
        for (span, first_row) in spans {
            let Slot { state, drafts, .. } = slots[span.slot].take().expect("a slot appears once in a batch");
            let mut rest = &mut state[..];
            let pieces = Pieces { range: 0..strips, work: span.rows * strip_bytes, multiple: 1, most: strips };
            for strips in backlog.cut(pieces) {
                let state = rest.split_off_mut(..strips.len() * size).expect("the strips are the state's");
                tasks.push(Task { first_strip: strips.start, state, replayed: drafts, span, first_row });
            }
        }
        tasks
    }
}

#[inline(always)]
fn prepare<S: Simd>(
    simd: S,
    shape: DeltaShape,
    inputs: &DeltaInputs,
    row: usize,
    taps: &[&[f32]],
    prepared: &mut [f32],
) {
    let (convolved, gates) = prepared.split_at_mut(shape.channels());
    let conv = inputs.conv.host();
    for (index, values) in convolved.as_chunks_mut().0.iter_mut().enumerate() {
        let mut sums = simd.splat(0.0);
        for (tap, inputs) in taps.iter().enumerate() {
            let weights = &conv.as_chunks().0[tap * (shape.channels() / LANES) + index];
            sums = simd.mul_add(simd.load(&inputs.as_chunks().0[index]), simd.load(weights), sums);
        }
        *values = simd.unload(simd.gated(sums, sums));
    }
    for (index, head) in convolved.chunks_exact_mut(shape.head_size).take(2 * shape.key_heads).enumerate() {
        let query_scale = if index < shape.key_heads { shape.head_size as f32 } else { 1.0 };
        let factor = 1.0 / ((simd.sum_of_squares(head) + LENGTH_EPS) * query_scale).sqrt();
        head.iter_mut().for_each(|value| *value *= factor);
    }
    let alpha = inputs.alpha.host_row(row);
    let beta = inputs.beta.host_row(row);
    for (head, (rate, bias)) in inputs.decay_rate.host().iter().zip(inputs.dt_bias.host()).enumerate() {
        let step = alpha[head] + bias;
        let decay = (rate * if step > 20.0 { step } else { step.exp().ln_1p() }).exp();
        // So small a decay leaves nothing that f32 can add to, and would fill the state with slow subnormals.
        gates[head] = if decay < 1e-20 { 0.0 } else { decay };
        gates[shape.value_heads + head] = sigmoid(beta[head]);
    }
}

struct Batch<'a> {
    shape: DeltaShape,
    prepared: &'a [f32],
    /// By row and key head.
    overlaps: &'a [f32],
    /// By row and strip.
    readouts: Disjoint<'a, f32>,
}

impl Batch<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, task: &mut Task) {
        let shape @ DeltaShape { head_size: size, key_heads, value_heads, .. } = self.shape;
        let width = prepared_width(shape);
        let committed = task.span.rows - task.span.tentative;
        // On the stack for heads of up to this size.
        let mut copy = SmallVec::<[StripRow; 128]>::new();
        for (number, strip) in (task.first_strip..).zip(task.state.chunks_exact_mut(size)) {
            let (head, index) = (number / (size / STRIP), number % (size / STRIP));
            for row in task.replayed.chunks_exact(width) {
                let step = Step::of(shape, head, row);
                let (change, _) = step.read(simd, index, strip, 0.0);
                step.update(simd, change, strip);
            }
            for (offset, row) in (task.first_row..).take(task.span.rows).enumerate() {
                let step = Step::of(shape, head, &self.prepared[row * width..][..width]);
                let overlap = self.overlaps[row * key_heads + head % key_heads];
                let (change, readout) =
                    step.read(simd, index, if offset <= committed { strip } else { &copy }, overlap);
                // SAFETY: each row's strip belongs to one task.
                let place = unsafe { self.readouts.slice(row * value_heads * size + number * STRIP, STRIP) };
                place.copy_from_slice(readout.as_flattened());
                if offset < committed {
                    step.update(simd, change, strip);
                } else if offset + 1 < task.span.rows {
                    if offset == committed {
                        copy.clear();
                        copy.extend_from_slice(strip);
                    }
                    step.update(simd, change, &mut copy);
                }
            }
        }
    }
}

/// One prepared row as one value head sees it.
struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    strength: f32,
}

impl<'a> Step<'a> {
    #[inline(always)]
    fn of(shape: DeltaShape, head: usize, row: &'a [f32]) -> Self {
        let vector = |index| &row[index * shape.head_size..][..shape.head_size];
        let key_head = head % shape.key_heads;
        Self {
            query: vector(key_head),
            key: vector(shape.key_heads + key_head),
            value: vector(2 * shape.key_heads + head),
            decay: row[shape.channels() + head],
            strength: row[shape.channels() + shape.value_heads + head],
        }
    }

    /// The query times the key.
    #[inline(always)]
    fn overlap<S: Simd>(&self, simd: S) -> f32 {
        let mut sums = simd.splat(0.0);
        for (query, key) in self.query.as_chunks().0.iter().zip(self.key.as_chunks().0) {
            sums = simd.mul_add(simd.load(query), simd.load(key), sums);
        }
        simd.sum(sums)
    }

    /// What the row writes into strip `index`, and what its query would read there afterwards.
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, index: usize, strip: &[StripRow], overlap: f32) -> ([S::F; 2], [[f32; LANES]; 2]) {
        let mut recalled = [simd.splat(0.0); 2];
        let mut read = [simd.splat(0.0); 2];
        for ((lines, &key), &query) in strip.iter().zip(self.key).zip(self.query) {
            for half in 0..2 {
                let state = simd.load(&lines[half].0);
                simd.prefetch(lines[half].0.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                recalled[half] = simd.mul_add(state, simd.splat(key), recalled[half]);
                read[half] = simd.mul_add(state, simd.splat(query), read[half]);
            }
        }
        let value = self.value[index * STRIP..][..STRIP].as_chunks().0;
        let decay = simd.splat(self.decay);
        let mut change = recalled;
        let mut readout = [[0.0; LANES]; 2];
        for half in 0..2 {
            let missing = simd.sub(simd.load(&value[half]), simd.mul(decay, recalled[half]));
            change[half] = simd.mul(simd.splat(self.strength), missing);
            readout[half] = simd.unload(simd.mul_add(change[half], simd.splat(overlap), simd.mul(decay, read[half])));
        }
        (change, readout)
    }

    #[inline(always)]
    fn update<S: Simd>(&self, simd: S, change: [S::F; 2], strip: &mut [StripRow]) {
        let decay = simd.splat(self.decay);
        for (lines, &key) in strip.iter_mut().zip(self.key) {
            for (line, change) in lines.iter_mut().zip(change) {
                line.0 = simd.unload(simd.mul_add(simd.splat(key), change, simd.mul(decay, simd.load(&line.0))));
            }
        }
    }
}
