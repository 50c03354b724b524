//! Attention, one query at a time.

use half::bf16;

use super::{dot, rms_norm};
use crate::host::{places, sigmoid, softmax};
use crate::kv_rotation::{KvRotation, SIGNS};
use crate::{AttentionInputs, AttentionShape, KeyInputs, KvType, Matrix, PAGE_TOKENS, Span};

/// One token's key and value for each KV head.
type Entry = Vec<(Vec<f32>, Vec<f32>)>;

pub(super) struct Pages {
    pub shape: AttentionShape,
    pub kv_type: KvType,
    pub pages: Vec<[Entry; PAGE_TOKENS]>,
}

impl Pages {
    pub(super) fn store(&mut self, inputs: &KeyInputs, spans: &[Span]) {
        let size = self.shape.head_size;
        for (row, (pages, index)) in places(spans).enumerate() {
            let pairs = inputs.key.host_row(row).chunks(size).zip(inputs.value.host_row(row).chunks(size));
            let stored = |(key, value)| {
                let key =
                    self.stored(&position(inputs, row, key, inputs.norm), KvRotation::of_keys(self.kv_type, size));
                (key, self.stored(value, KvRotation::of_values(self.kv_type, size)))
            };
            let entry = pairs.map(stored).collect();
            self.pages[pages[index / PAGE_TOKENS] as usize][index % PAGE_TOKENS] = entry;
        }
    }

    pub(super) fn attend(&mut self, inputs: &AttentionInputs, spans: &[Span]) -> Matrix {
        let AttentionShape { heads, kv_heads, head_size: size, gated } = self.shape;
        let keys = inputs.keys();
        let mut output = Vec::new();
        self.store(&keys, spans);
        for (row, (pages, index)) in places(spans).enumerate() {
            for (head, query) in inputs.query.host_row(row).chunks(if gated { 2 * size } else { size }).enumerate() {
                let (query, gate) = query.split_at(size);
                let query = position(&keys, row, query, inputs.norms.map(|(query, _)| query));
                let entry = |seen: usize| &self.pages[pages[seen / PAGE_TOKENS] as usize][seen % PAGE_TOKENS];
                let seen: Vec<_> =
                    (inputs.first_key..=index).map(|seen| &entry(seen)[head / (heads / kv_heads)]).collect();
                let weights =
                    softmax(&seen.iter().map(|(key, _)| dot(&query, key) / (size as f32).sqrt()).collect::<Vec<_>>());
                output.extend((0..size).map(|dim| {
                    let mixed: f32 = seen.iter().zip(&weights).map(|((_, value), weight)| weight * value[dim]).sum();
                    mixed * gate.get(dim).map_or(1.0, |&gate| sigmoid(gate))
                }));
            }
        }
        Matrix::on_host(inputs.query.rows(), heads * size, output)
    }

    /// What the cache's type keeps of a vector. A rotation is undone at once, so queries and sums need none.
    fn stored(&self, vector: &[f32], rotation: Option<KvRotation>) -> Vec<f32> {
        let Some(KvRotation(run)) = rotation else { return self.rounded(vector) };
        let entry = |row: usize, column: usize| {
            let is_negative = ((row & column & (run - 1)).count_ones() + (SIGNS >> (column % 32) & 1)) % 2 == 1;
            f32::from(row / run == column / run) * if is_negative { -1.0 } else { 1.0 } / (run as f32).sqrt()
        };
        let times = |entry: &dyn Fn(usize, usize) -> f32, vector: &[f32]| {
            let dims = 0..vector.len();
            Vec::from_iter(dims.clone().map(|row| dot(&Vec::from_iter(dims.clone().map(|at| entry(row, at))), vector)))
        };
        times(&|row, column| entry(column, row), &self.rounded(&times(&entry, vector)))
    }

    fn rounded(&self, vector: &[f32]) -> Vec<f32> {
        let to_four_bits = |run: &[f32]| -> Vec<f32> {
            let largest = run.iter().fold(f32::MIN_POSITIVE, |most, value| most.max(value.abs()));
            let step = bf16::from_f32(largest / 8.0).to_f32();
            run.iter().map(|value| ((value / step).floor() + 0.5).clamp(-7.5, 7.5) * step).collect()
        };
        let to_eight_bits = |run: &[f32]| -> Vec<f32> {
            let scale = run.iter().fold(f32::MIN_POSITIVE, |most, value| most.max(value.abs())) / 127.0;
            run.iter().map(|value| (value / scale).round() * scale).collect()
        };
        match self.kv_type {
            KvType::F32 => vector.to_vec(),
            KvType::Bf16 => vector.iter().map(|&value| bf16::from_f32(value).to_f32()).collect(),
            KvType::Q8 => vector.chunks(32).flat_map(to_eight_bits).collect(),
            KvType::Q4 => vector.chunks(32).flat_map(to_four_bits).collect(),
        }
    }
}

/// A query or key head after its norm and rotation.
fn position(inputs: &KeyInputs, row: usize, head: &[f32], norm: Option<&Matrix>) -> Vec<f32> {
    let mut head = norm.map_or(head.to_vec(), |norm| rms_norm(head, norm.host(), inputs.eps));
    let rotary = inputs.rotary.host_row(row);
    let pairs = inputs.rotary.columns() / 2;
    for pair in 0..pairs {
        let (a, b) = if inputs.adjacent_pairs { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
        let cos = rotary[pair];
        let sin = rotary[pairs + pair];
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
    }
    head
}
