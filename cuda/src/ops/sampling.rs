//! Choosing tokens on the GPU.

use qconv_kernels::sampling::{Draws, Sampling};
use qconv_kernels::{Matrix, ROW_GROUP, Weights};

use super::values::count;
use super::weights::Panels;
use crate::runtime::arguments;
use crate::{Cuda, Program};

/// `Draw` and `Adjustment` in `sampling.cu`. The second table's length changes seldom, so that a step's graph stays
/// valid.
fn tables(draws: &Draws) -> (Vec<u32>, Vec<[u32; 3]>) {
    let mut adjustments = Vec::new();
    let mut firsts = Vec::new();
    for rule in draws.rules {
        firsts.push(adjustments.len());
        let entries = rule.adjustments.iter();
        adjustments.extend(entries.map(|entry| [entry.token, entry.bias.to_bits(), entry.count.unwrap_or(u32::MAX)]));
    }
    adjustments.resize(adjustments.len().next_power_of_two().max(1024), [0; 3]);
    let mut words = Vec::new();
    for draw in draws.rows {
        assert!(draw.guesses.is_empty() || draw.guesses.end <= draws.guesses.map_or(0, count), "a draw's guesses");
        let rule = &draws.rules[draw.rule];
        let key = draw.noise.key();
        words.extend([key as u32, (key >> 32) as u32]);
        words.extend([rule.temperature, rule.top_p, rule.min_p].map(f32::to_bits));
        words.extend([rule.presence_penalty, rule.frequency_penalty, rule.repetition_penalty].map(f32::to_bits));
        let counts = [rule.top_k, firsts[draw.rule], rule.adjustments.len(), draw.guesses.start, draw.guesses.len()];
        words.extend(counts.map(|count| u32::try_from(count).unwrap_or(u32::MAX)));
    }
    (words, adjustments)
}

impl Sampling for Cuda {
    fn choose(&self, logits: Matrix, draws: &Draws) -> Matrix {
        let rows = logits.rows();
        let columns = logits.columns();
        assert_eq!(draws.rows.len(), rows, "a draw for each row");
        assert!(draws.groups.is_none_or(|groups| groups.len() * ROW_GROUP == columns), "groups of logits");
        let (words, adjustments) = tables(draws);
        let table = self.gpu.filled(&words);
        let adjustments = self.gpu.filled(&adjustments);
        let groups = draws.groups.map(|groups| self.gpu.filled(groups));
        let peaks = self.matrix(rows, columns.div_ceil(ROW_GROUP));
        let tokens = self.matrix(rows, 1);
        let all = arguments![logits, table, groups, peaks, columns, draws.vocabulary];
        let launch = |name, blocks, threads, arguments| {
            self.gpu.launch((Program::Sampling, name), [rows, blocks, 1], [threads, 1, 1], arguments);
        };
        launch("adjust", 1, 256, arguments![all, adjustments, draws.guesses]);
        launch("find_peaks", columns.div_ceil(256), 256, all);
        launch("choose", 1, 512, arguments![all, tokens]);
        tokens
    }

    fn embed_chosen(&self, table: &Weights, tokens: &Matrix) -> Matrix {
        let Panels { buffer, dtype, .. } = table.data.get();
        self.unpack_rows(buffer.address(), *dtype, table.shape(), tokens)
    }
}
