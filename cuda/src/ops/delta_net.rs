//! Gated DeltaNet (Yang et al. 2024, arXiv:2412.06464). Accepting drafts only changes a count here: the slot's next
//! span replays them.

use std::sync::Arc;

use qconv_kernels::cache_copies::Drafts;
use qconv_kernels::{DeltaInputs, DeltaShape, MAX_TENTATIVE, Matrix, Span};

use crate::runtime::{Buffer, Gpu, Table, arguments};
use crate::{Cuda, Program};

/// The length of `readers` in `delta_net.cu`.
const MOST_DECODED_HEADS: usize = 1024;

pub(super) struct Slots {
    shape: DeltaShape,
    pool: Buffer,
    pub(super) drafts: Vec<Drafts>,
}

impl Slots {
    pub(super) fn new(gpu: &Arc<Gpu>, shape: DeltaShape, count: usize) -> Self {
        let pool = gpu.allocate(count * shape.padded_slot_bytes(), "recurrent states");
        Self { shape, pool, drafts: vec![Drafts::default(); count] }
    }

    pub(super) fn address(&self, slot: usize, bytes: usize) -> u64 {
        assert!(slot < self.drafts.len() && bytes == self.shape.padded_slot_bytes(), "a slot to copy");
        self.pool.at(slot * bytes)
    }

    pub(super) fn copy(&mut self, from: usize, to: usize) {
        self.drafts[to] = self.drafts[from];
        let bytes = self.shape.padded_slot_bytes();
        self.pool.gpu.copy(self.address(to, bytes), self.address(from, bytes), bytes);
    }

    pub(super) fn accept(&mut self, slot: usize, rows: usize) {
        assert!(rows <= self.drafts[slot].count, "drafts to accept");
        self.drafts[slot].accepted = rows;
    }

    /// A `Span` of `delta_net.cu` for each. The slots are then as the kernels will leave them.
    fn advance(&mut self, spans: &[Span]) -> Vec<u32> {
        let mut table = Vec::new();
        let mut first_row = 0;
        for &Span { rows, start, slot, tentative, .. } in spans {
            assert!(tentative <= rows.min(MAX_TENTATIVE), "tentative rows of a span");
            let earlier = std::mem::replace(&mut self.drafts[slot], Drafts { count: tentative, accepted: 0 });
            let replayed = if start == 0 { 0 } else { earlier.accepted };
            table.extend([first_row, rows, tentative, slot, replayed, usize::from(start == 0)].map(|word| word as u32));
            first_row += rows;
        }
        table
    }
}

impl Cuda {
    pub(super) fn run_delta_net(&self, inputs: &DeltaInputs, slots: &mut Slots, spans: &[Span]) -> Matrix {
        let shape @ DeltaShape { key_heads, value_heads, head_size, conv_kernel } = slots.shape;
        let rows = inputs.qkv.rows();
        assert_eq!(inputs.qkv.columns(), shape.channels(), "width of DeltaNet's input");
        assert_eq!(spans.iter().map(|span| span.rows).sum::<usize>(), rows, "rows of the spans");
        let program = Program::DeltaNet { head_size };
        let launch =
            |name, grid, threads, arguments| self.gpu.launch((program, name), grid, [threads, 1, 1], arguments);

        let table = self.tables.get(&self.gpu, Table::Spans, &[&slots.advance(spans)], 0);
        let weights = arguments![inputs.conv, inputs.decay_rate, inputs.dt_bias];
        let pointers = arguments![*table, slots.pool, inputs.qkv, inputs.alpha, inputs.beta, weights];
        let batch = arguments![pointers, key_heads, value_heads, conv_kernel - 1, shape.input_width()];
        let (output, fields) = self.activations(rows, value_heads * head_size);
        let norm = arguments![inputs.gate, inputs.norm, fields, inputs.eps];
        let longest = spans.iter().map(|span| span.rows).max().unwrap_or(0);
        if longest <= 1 + MAX_TENTATIVE && head_size <= 128 && spans.len() * key_heads <= MOST_DECODED_HEADS {
            launch("decode", [value_heads, spans.len(), 1], 8 * head_size, arguments![batch, norm]);
            return output;
        }

        let prepared = self.matrix(rows + spans.len() * MAX_TENTATIVE, shape.input_width());
        let readouts = self.matrix(rows, value_heads * head_size);
        let pass = arguments![batch, prepared, readouts];
        launch("prepare", [longest + MAX_TENTATIVE, (2 * key_heads + value_heads).div_ceil(4), spans.len()], 128, pass);
        launch("recur", [value_heads * head_size / 16, 1, spans.len()], 64, pass);
        let heads = rows * value_heads;
        launch("finish", [heads.div_ceil(4), 1, 1], 128, arguments![readouts, heads as u64, norm]);
        output
    }
}
