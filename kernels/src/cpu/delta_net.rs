//! Gated DeltaNet, token by token.
//!
//! Draft rows run on a copy of one strip of the state at a time, and their inputs are kept. Those that are accepted
//! are replayed into the state by the slot's next span, while the strip is in cache anyway.

use super::Cpu;
use super::pool::Disjoint;
use super::rowwise::{apply_silu_gate, normalize, sigmoid};
use super::simd::{LANES, Simd, dispatch};
use super::tile::Line;
use crate::{DeltaInputs, DeltaShape, Matrix, Span};

/// A head's state is stored in strips of this many value columns, which are independent and fit the first-level cache.
const STRIP: usize = 2 * LANES;
/// One key dimension of a strip.
type StripRow = [Line; 2];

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
            (to.history, to.drafts, to.accepted) = (from.history.clone(), from.drafts.clone(), from.accepted);
        } else {
            assert!(from == to && to < self.slots.len(), "slots {from} and {to} of {}", self.slots.len());
        }
    }

    pub(super) fn accept(&mut self, slot: usize, rows: usize) {
        let slot = &mut self.slots[slot];
        assert!(rows * prepared_width(self.shape) <= slot.drafts.len(), "more rows accepted than drafted");
        slot.accepted = rows;
    }
}

/// A prepared row holds queries, keys and values, then each value head's decay, then its write strength.
fn prepared_width(shape: DeltaShape) -> usize {
    shape.channels() + 2 * shape.value_heads
}

impl Slot {
    /// Leaves exactly the committed rows in `history`, and the accepted ones in `drafts`.
    fn settle(&mut self, shape: DeltaShape, fresh: bool) {
        let (channels, kept) = (shape.channels(), (shape.conv_kernel - 1) * shape.channels());
        if fresh || self.state.is_empty() {
            self.state.clear();
            self.state.resize(shape.value_heads * shape.head_size * shape.head_size / STRIP, StripRow::default());
            (self.history, self.accepted) = (vec![0.0; kept], 0);
        }
        self.history.drain(..self.accepted * channels);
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

/// One value head of one sequence.
struct Task<'a> {
    head: usize,
    state: &'a mut [StripRow],
    replayed: &'a [f32],
    span: &'a Span<'a>,
    first_row: usize,
}

impl Cpu {
    pub(super) fn run_delta_net(&self, inputs: &DeltaInputs, cache: &mut Slots, spans: &[Span]) -> Matrix {
        let shape = cache.shape;
        let (rows, channels, width) = (inputs.qkv.rows(), shape.channels(), prepared_width(shape));
        // Each row's span and its offset in it.
        let places: Vec<_> = spans.iter().flat_map(|span| (0..span.rows).map(move |offset| (span, offset))).collect();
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
            let taps: Vec<&[f32]> = taps.collect();
            dispatch!(self.isa, |simd| prepare(simd, shape, inputs, row, &taps, prepared));
        });

        let mut output = Matrix::host_zeros(rows, shape.value_heads * shape.head_size);
        let batch = Batch { shape, inputs, prepared: prepared.host(), output: Disjoint::new(output.host_mut()) };
        let first_rows = spans.iter().scan(0, |next, span| Some(std::mem::replace(next, *next + span.rows)));
        let mut slots: Vec<_> = cache.slots.iter_mut().map(Some).collect();
        let mut tasks = Vec::new();
        for (span, first_row) in spans.iter().zip(first_rows.clone()) {
            let Slot { state, drafts, .. } = slots[span.slot].take().expect("a slot appears once in a batch");
            let heads = state.chunks_exact_mut(shape.head_size * shape.head_size / STRIP).enumerate();
            tasks.extend(heads.map(|(head, state)| Task { head, state, replayed: drafts, span, first_row }));
        }
        self.pool.chunks_mut(&mut tasks, 1, |_, task| dispatch!(self.isa, |simd| batch.run(simd, &mut task[0])));
        for (span, first) in spans.iter().zip(first_rows) {
            let qkv = &inputs.qkv.host()[first * channels..][..span.rows * channels];
            cache.slots[span.slot].remember(
                shape,
                qkv,
                &batch.prepared[first * width..][..span.rows * width],
                span.tentative,
            );
        }
        output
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
    for (tap, values) in taps.iter().enumerate() {
        for ((sum, value), weight) in convolved.iter_mut().zip(*values).zip(inputs.conv.host_row(tap)) {
            *sum += value * weight;
        }
    }
    for values in convolved.as_chunks_mut().0 {
        let sums = simd.load(values);
        *values = simd.unload(simd.gated(sums, sums));
    }
    for (index, head) in convolved.chunks_exact_mut(shape.head_size).take(2 * shape.key_heads).enumerate() {
        let query_scale = if index < shape.key_heads { shape.head_size as f32 } else { 1.0 };
        let factor = 1.0 / ((simd.sum_of_squares(head) + LENGTH_EPS) * query_scale).sqrt();
        head.iter_mut().for_each(|value| *value *= factor);
    }
    let (alpha, beta) = (inputs.alpha.host_row(row), inputs.beta.host_row(row));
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
    inputs: &'a DeltaInputs<'a>,
    prepared: &'a [f32],
    output: Disjoint<'a, f32>,
}

impl Batch<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, task: &mut Task) {
        let (shape, size, width) = (self.shape, self.shape.head_size, prepared_width(self.shape));
        let rows = &self.prepared[task.first_row * width..][..task.span.rows * width];
        let (mut readouts, mut copy) = (vec![0.0; task.span.rows * size], Vec::new());
        for (index, strip) in task.state.chunks_exact_mut(size).enumerate() {
            for row in task.replayed.chunks_exact(width) {
                advance(simd, shape, task.head, index, row, strip);
            }
            for (offset, row) in rows.chunks_exact(width).enumerate() {
                let committed = task.span.rows - task.span.tentative;
                if offset == committed {
                    copy.clear();
                    copy.extend_from_slice(strip);
                }
                let readout =
                    advance(simd, shape, task.head, index, row, if offset < committed { strip } else { &mut copy });
                readouts[offset * size + index * STRIP..][..STRIP].copy_from_slice(readout.as_flattened());
            }
        }
        for (row, readout) in (task.first_row..).zip(readouts.chunks_exact(size)) {
            // SAFETY: each row's head belongs to one task.
            let output = unsafe { self.output.slice((row * shape.value_heads + task.head) * size, size) };
            normalize(simd, readout, self.inputs.norm.host(), self.inputs.eps, output);
            apply_silu_gate(simd, output, &self.inputs.gate.host_row(row)[task.head * size..][..size]);
        }
    }
}

/// Applies one prepared row to one strip of a head's state, and reads the strip out with the row's query.
#[inline(always)]
fn advance<S: Simd>(
    simd: S,
    shape: DeltaShape,
    head: usize,
    index: usize,
    row: &[f32],
    strip: &mut [StripRow],
) -> [[f32; LANES]; 2] {
    let (size, key_head) = (shape.head_size, head % shape.key_heads);
    // Even and odd key dimensions are summed apart, to hide the latency of the additions.
    let query = row[key_head * size..][..size].as_chunks::<2>().0;
    let key = row[(shape.key_heads + key_head) * size..][..size].as_chunks::<2>().0;
    let value = row[(2 * shape.key_heads + head) * size + index * STRIP..][..STRIP].as_chunks().0;
    let (decay, strength) =
        (simd.splat(row[shape.channels() + head]), simd.splat(row[shape.channels() + shape.value_heads + head]));
    let strip = strip.as_chunks_mut::<2>().0;

    let mut recalled = [[simd.splat(0.0); 2]; 2];
    for (rows, key) in strip.iter().zip(key) {
        for parity in 0..2 {
            for (recalled, line) in recalled[parity].iter_mut().zip(&rows[parity]) {
                *recalled = simd.mul_add(simd.load(&line.0), simd.splat(key[parity]), *recalled);
            }
        }
    }
    let mut change = [simd.splat(0.0); 2];
    for half in 0..2 {
        let recalled = simd.mul(decay, simd.add(recalled[0][half], recalled[1][half]));
        change[half] = simd.mul(strength, simd.sub(simd.load(&value[half]), recalled));
    }
    let mut read = [[simd.splat(0.0); 2]; 2];
    for ((rows, key), query) in strip.iter_mut().zip(key).zip(query) {
        for parity in 0..2 {
            for half in 0..2 {
                let line = &mut rows[parity][half].0;
                let updated = simd.mul_add(simd.splat(key[parity]), change[half], simd.mul(decay, simd.load(line)));
                *line = simd.unload(updated);
                read[parity][half] = simd.mul_add(updated, simd.splat(query[parity]), read[parity][half]);
            }
        }
    }
    [simd.unload(simd.add(read[0][0], read[1][0])), simd.unload(simd.add(read[0][1], read[1][1]))]
}
