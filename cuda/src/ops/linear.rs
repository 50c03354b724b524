//! Linear layers: which kernel takes a batch, and how its work is cut up.

use std::collections::BTreeMap;

use qconv_kernels::{DType, Matrix, ROW_GROUP, Weights};

use super::experts::Visits;
use super::values::UNIT;
use super::weights::Panels;
use crate::compile::{MATMUL_FROM, MATMUL_TOKENS};
use crate::runtime::{Buffer, arguments};
use crate::{Cuda, Program};

/// As in `linear.cuh`.
const MOST_SLICES: usize = 16;
const TILE_TOKENS: usize = 64;
const TILE_PANELS: usize = 8;
const MOST_TARGETS: usize = 3;

/// Multiply-adds in one launch: well under a second on the slowest card, so that a desktop's watchdog lets it be.
const MOST_WORK: usize = 1 << 37;

#[derive(Clone, Copy, Default)]
pub(super) struct Options<'a> {
    /// For experts, whose outputs have a row per visit.
    pub visits: Option<&'a Visits>,
    /// The groups of outputs to compute, if not all.
    pub panels: Option<&'a Buffer>,
    pub adds: bool,
}

impl Cuda {
    /// Matrices of one type share a launch.
    pub(super) fn multiply(&self, input: &Matrix, weights: &[&Weights], outputs: &[&Matrix], options: Options) {
        let mut by_type: BTreeMap<DType, Vec<(&Weights, &Matrix)>> = BTreeMap::new();
        for (&weights, &output) in weights.iter().zip(outputs) {
            assert_eq!(weights.shape().columns, input.columns(), "width of a linear layer's input");
            by_type.entry(weights.data().get::<Panels>().dtype).or_default().push((weights, output));
        }
        let padding = input.columns().next_multiple_of(UNIT) - input.columns();
        let padded = (padding > 0).then(|| self.widen(input, None, padding));
        for (dtype, targets) in by_type.iter().filter(|_| input.rows() > 0) {
            for targets in targets.chunks(MOST_TARGETS) {
                self.launch_products(padded.as_ref().unwrap_or(input), *dtype, targets, options);
            }
        }
    }

    /// The kernel, and how many rows it takes at once. The choice changes no result.
    fn kernel_for(&self, dtype: DType, tokens: usize, visits: Option<&Visits>) -> (&'static str, usize) {
        let has_matmul = !dtype.is_quantized() || self.card.info.capability >= 75;
        let fills_tiles =
            tokens >= self.tuning.get(MATMUL_FROM).unwrap_or(9) && visits.is_none_or(|visits| visits.per_expert() > 2);
        let tile_tokens = self.tuning.get(MATMUL_TOKENS).filter(|_| dtype.is_quantized()).unwrap_or(TILE_TOKENS);
        match tokens {
            1 => ("matvec_1", 1),
            ..=4 => ("matvec_4", 4),
            _ if has_matmul && fills_tiles => ("matmul", tile_tokens),
            _ => ("matvec_8", 8),
        }
    }

    fn launch_products(&self, input: &Matrix, dtype: DType, targets: &[(&Weights, &Matrix)], options: Options) {
        let (rows, units) = (targets[0].1.rows(), input.columns() / UNIT);
        let block_units = dtype.block_len().div_ceil(UNIT);
        let slice_units = (units / block_units).div_ceil(MOST_SLICES) * block_units;
        let slices = units.div_ceil(slice_units);

        let (kernel, tile_rows) = self.kernel_for(dtype, options.visits.map_or(rows, Visits::tokens), options.visits);
        let (block, block_panels) = match kernel {
            "matmul" => ([32 * TILE_PANELS, 1, 1], TILE_PANELS),
            _ => ([ROW_GROUP, slices, MOST_SLICES / slices], MOST_SLICES / slices),
        };
        let tiles = options.visits.map(|visits| self.tiles(visits, tile_rows));
        let tile_count = tiles.as_ref().map_or(rows.div_ceil(tile_rows), |tiles| tiles.count);
        let widest = targets.iter().map(|(_, output)| output.columns()).max().unwrap_or(0);
        let at_once = (MOST_WORK / (tile_rows * targets.len() * widest * input.columns()).max(1)).max(1);

        let target = |index: usize| {
            let (weights, output) = targets[index.min(targets.len() - 1)];
            let panels = weights.shape().rows.div_ceil(ROW_GROUP);
            arguments![weights.data().get::<Panels>().buffer, output, panels, output.columns()]
        };
        let inputs = match dtype.is_quantized() {
            true => arguments![self.rounded(input), 0u64],
            false => arguments![0u64, 0u64, input],
        };
        let tables = arguments![
            tiles.as_ref().map(|tiles| &tiles.tiles),
            tiles.as_ref().and_then(|tiles| tiles.order.as_ref()),
            options.panels
        ];
        for first in (0..tile_count).step_by(at_once) {
            let count = at_once.min(tile_count - first);
            let sizes = arguments![rows, first, count, rows / input.rows(), units, slice_units, options.adds];
            let grid = [count * widest.div_ceil(block_panels * ROW_GROUP), 1, targets.len()];
            let arguments = arguments![target(0), target(1), target(2), inputs, tables, sizes];
            self.card.launch((Program::Linear(dtype), kernel), grid, block, arguments);
        }
    }
}
