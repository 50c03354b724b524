//! Linear layers: which matrices share a launch, and its arguments.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use qconv_kernels::{Inference, Matrix, ROW_GROUP, Weights};

use super::routing::Visits;
use super::tiling::{FEW_TOKENS, KernelFamily, Product};
use super::values::UNIT;
use super::weights::Panels;
use crate::runtime::{Arguments, Buffer, arguments};
use crate::{Cuda, Program};

/// As in `linear.cuh`.
const MOST_TARGETS: usize = 3;

/// Multiply-adds in one launch: well under a second on the slowest GPU, so that a desktop's watchdog lets it be.
const MOST_WORK: usize = 1 << 37;

#[derive(Clone, Copy, Default)]
pub(super) struct Options<'a> {
    /// For experts, whose outputs have a row per visit.
    pub visits: Option<&'a Visits>,
    /// Beside each of the weights, if the shared expert has visits.
    pub shared_expert: &'a [&'a Weights],
    /// The groups of outputs to compute, if not all.
    pub panels: Option<&'a Buffer>,
    pub adds: bool,
    /// The `RmsNorm` of the input, for a kernel that works it out on the way.
    pub norm: Option<&'a Arguments>,
}

/// `Target` in `linear.cuh`.
#[derive(Clone, Copy)]
struct Target<'a> {
    weights: Option<&'a Buffer>,
    shared_expert: Option<&'a Buffer>,
    rows: usize,
    output: &'a Matrix,
}

impl Cuda {
    /// Matrices of one kind share a launch.
    pub(super) fn multiply(&self, input: &Matrix, weights: &[&Weights], outputs: &[&Matrix], options: Options) {
        let mut by_kind: BTreeMap<KernelFamily, Vec<Target>> = BTreeMap::new();
        for (index, (&weights, &output)) in weights.iter().zip(outputs).enumerate() {
            assert_eq!(weights.shape().columns, input.columns(), "width of a linear layer's input");
            let kind = KernelFamily::of(weights);
            let shared = options.shared_expert.get(index).copied();
            let [routed, shared_expert] = [Some(weights), shared].map(|own| Some(&own?.data.get::<Panels>().buffer));
            let mut target = Target { weights: routed, shared_expert, rows: weights.shape().rows, output };
            if let Some(other) = shared.map(KernelFamily::of).filter(|&other| other != kind) {
                by_kind.entry(other).or_default().push(Target { weights: None, ..target });
                target.shared_expert = None;
            }
            by_kind.entry(kind).or_default().push(target);
        }
        let padding = input.columns().next_multiple_of(UNIT) - input.columns();
        let padded = (padding > 0).then(|| self.widen(input, None, padding));
        let input = padded.as_ref().unwrap_or(input);
        let rotated = OnceCell::new();
        for (kind, targets) in by_kind.iter().filter(|_| input.rows() > 0) {
            let prepared = self.prepare_input(input, kind.input, &rotated);
            for targets in targets.chunks(MOST_TARGETS) {
                self.launch_products(input, prepared, *kind, targets, options);
            }
        }
    }

    /// The norm of `input`, and its products with `weights`. Narrow ones take a few tokens' norm in the same launch.
    pub(super) fn normed_linear(
        &self,
        input: &Matrix,
        norm: &Matrix,
        eps: f32,
        weights: [&Weights; 2],
    ) -> (Matrix, Vec<Matrix>) {
        let [kind, other] = weights.map(KernelFamily::of);
        if !(kind.is_narrow && kind == other && input.rows() <= FEW_TOKENS && input.columns().is_multiple_of(UNIT)) {
            let normed = self.rms_norm(input, norm, eps);
            let outputs = self.linear(&normed, &weights);
            return (normed, outputs);
        }
        let (normed, norm) = self.room_for_norm(input, norm, eps);
        let outputs = weights.map(|weights| self.matrix(input.rows(), weights.shape().rows));
        self.multiply(input, &weights, &outputs.each_ref(), Options { norm: Some(&norm), ..Options::default() });
        (normed, outputs.into())
    }

    fn launch_products(
        &self,
        input: &Matrix,
        prepared: Arguments,
        kind: KernelFamily,
        targets: &[Target],
        options: Options,
    ) {
        let rows = targets[0].output.rows();
        let units = input.columns().next_multiple_of(kind.dtype.block_len()) / UNIT;
        let outputs = targets.iter().map(|target| target.output.columns()).sum();
        let product = Product { kind, rows, units, outputs, visits: options.visits };
        let tiling = self.tiling(&product);
        let tiles = options.visits.map(|visits| self.tiles(visits, tiling.tokens));
        let tile_count = tiles.as_ref().map_or(rows.div_ceil(tiling.tokens), |tiles| tiles.count);
        let mut all_targets = Arguments::default();
        let mut panel_blocks = 0;
        for index in 0..MOST_TARGETS {
            let Target { weights, shared_expert, rows, output } = targets[index.min(targets.len() - 1)];
            let sizes = arguments![rows.div_ceil(ROW_GROUP), output.columns(), panel_blocks];
            all_targets = arguments![all_targets, weights, shared_expert, output, sizes];
            panel_blocks += if index < targets.len() { output.columns().div_ceil(tiling.rows) } else { 0 };
        }
        let weight_count = panel_blocks * tiling.rows * input.columns();
        let most_work = if self.has_tensor_cores(kind) { 8 * MOST_WORK } else { MOST_WORK };
        let at_once = (most_work / (tiling.tokens * weight_count).max(1)).max(1);

        let tables = arguments![
            tiles.as_ref().map(|tiles| &tiles.tiles),
            tiles.as_ref().and_then(|tiles| tiles.order.as_ref()),
            options.panels
        ];
        let shared_expert = options.visits.and_then(Visits::shared_expert).unwrap_or(u32::MAX as usize);
        let slice_units = product.slice_units();
        for first in (0..tile_count).step_by(at_once) {
            let count = at_once.min(tile_count - first);
            let (splits, partials) = self.split(&product, &tiling, count * panel_blocks);
            let sizes =
                arguments![rows, first, count, rows / input.rows(), units, slice_units, shared_expert, options.adds];
            let arguments = arguments![all_targets, prepared, tables, partials, sizes];
            let (kernel, arguments) = match options.norm {
                Some(norm) => {
                    (if rows == 1 { "normed_narrow_1" } else { "normed_narrow_4" }, arguments![arguments, norm])
                }
                None => (tiling.kernel, arguments),
            };
            let grid = [count * panel_blocks, splits, 1];
            self.gpu.launch((Program::Linear(kind.dtype), kernel), grid, tiling.block, arguments);
        }
    }
}
