//! Linear layers, dense and by expert: splitting the work into tasks and the tasks into tiles.

use super::Cpu;
use super::block_product::{self, DIRECT_ROWS};
use super::block_unit::{self, Rounded, UNIT};
use super::fixed_product::Operand;
use super::float_product::{self, MANY_ROWS, STAGED_PANELS};
use super::gemm::{view, view_mut};
use super::panels::Panels;
use super::pool::Disjoint;
use super::sharing::{Backlog, Pieces};
use super::simd::{LANES, dispatch};
use super::task::{Output, RowPair, Task};
use super::tile::{BF16, F16, F32, TILE_PANELS};
use crate::handles::HostRoutes;
use crate::{Encoding, InputTransform, Matrix, Recycled, Weights};

/// A task's weights stay in the second-level cache while every input row passes over them.
const TASK_BYTES: usize = 256 << 10;
/// Of rounding an input.
const UNITS_PER_TASK: usize = 512;

/// An input after an [`InputTransform`]. It has the form that the kernels of that transform's weights read.
#[derive(Default)]
struct Prepared<'a> {
    floats: &'a [f32],
    int8: Recycled<Rounded>,
}

/// Weights of one kind share their [`Prepared`] input.
fn input_kind(weights: &Panels) -> (InputTransform, bool) {
    (weights.input, block_unit::has_narrow_inputs(weights.dtype))
}

impl Cpu {
    pub(super) fn dense_linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix> {
        let rows: Recycled<RowPair> = (0..input.rows()).map(|row| (row, row)).collect();
        let directly = |weights: &[&Weights]| self.linear_by_expert(input, weights, &[(0, &rows)], input.rows());
        // Calibration may take its float products in fixed point.
        let is_float = |weights: &&Weights| !weights.data.get::<Panels>().dtype.is_quantized();
        let fixed = weights.iter().any(is_float).then(|| self.round_left(view(input)));
        let Some(fixed) = fixed.flatten() else { return directly(weights) };
        let mut outputs = directly(&Vec::from_iter(weights.iter().copied().filter(|weights| !is_float(weights))));
        for (index, weights) in weights.iter().enumerate().filter(|(_, weights)| is_float(weights)) {
            let mut output = self.zero_rows(input.rows(), weights.shape.rows);
            self.add_fixed_product(view_mut(&mut output), &fixed, Operand::Weights(weights.data.get()), false);
            outputs.insert(index, output);
        }
        outputs
    }

    pub(super) fn routed_linear(&self, input: &Matrix, routes: &HostRoutes, weights: &[&Weights]) -> Vec<Matrix> {
        let choices = routes.experts.len();
        let rows_per_input = if input.rows() == choices { 1 } else { routes.active };
        assert_eq!(input.rows() * rows_per_input, choices, "rows of an expert layer's input");
        let mut rows: Recycled<RowPair> = (0..choices).map(|choice| (choice / rows_per_input, choice)).collect();
        let expert_of = |pair: &RowPair| routes.experts[pair.1] as usize;
        rows.sort_unstable_by_key(|pair| (expert_of(pair), pair.1));
        let experts: Recycled<_> =
            rows.chunk_by(|a, b| expert_of(a) == expert_of(b)).map(|rows| (expert_of(&rows[0]), rows)).collect();
        self.linear_by_expert(input, weights, &experts, choices)
    }

    fn linear_by_expert(
        &self,
        input: &Matrix,
        weights: &[&Weights],
        experts: &[(usize, &[RowPair])],
        rows: usize,
    ) -> Vec<Matrix> {
        let mut wholes = Recycled::new();
        for (output, weights) in weights.iter().enumerate() {
            let weights: &Panels = weights.data.get();
            for &(expert, rows) in experts {
                wholes.push(Task { weights, expert, panels: 0..weights.count(), rows, output, output_panel: 0 });
            }
        }
        let mut outputs: Recycled<_> = weights.iter().map(|weights| self.zero_rows(rows, weights.shape.rows)).collect();
        self.run_tasks(input, &self.split(&wholes), &mut outputs);
        outputs.into()
    }

    pub(super) fn grouped_linear(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix {
        let weights: &Panels = weights.data.get();
        let rows: Recycled<RowPair> = (0..input.rows()).map(|row| (row, row)).collect();
        let mut wholes = Recycled::new();
        let mut output_panel = 0;
        for run in groups.chunk_by(|a, b| a + 1 == *b) {
            let panels = run[0] as usize..run[0] as usize + run.len();
            wholes.push(Task { weights, expert: 0, panels, rows: &rows, output: 0, output_panel });
            output_panel += run.len();
        }
        let mut output = self.zero_rows(input.rows(), groups.len() * LANES);
        self.run_tasks(input, &self.split(&wholes), std::slice::from_mut(&mut output));
        output
    }

    /// Cuts the parts of one job into tasks that keep every thread busy to the end.
    fn split<'a>(&self, wholes: &[Task<'a>]) -> Recycled<Task<'a>> {
        let per_panel = |whole: &Task| whole.weights.panel_bytes * whole.rows.len();
        let work = wholes.iter().map(|whole| per_panel(whole) * whole.panels.len()).sum();
        let mut backlog = Backlog::new(work, self.pool.threads());
        let mut tasks = Recycled::new();
        for whole in wholes {
            let bytes = whole.weights.panel_bytes;
            // A few rows read each weight once, so the cache does not matter and long runs stream best.
            let cached = match whole.rows.len() {
                ..=DIRECT_ROWS => 8 * TASK_BYTES / bytes,
                _ if whole.weights.dtype.is_quantized() => super::staged_product::STAGED_PANELS,
                MANY_ROWS.. => STAGED_PANELS,
                _ => TASK_BYTES / bytes,
            };
            let range = whole.panels.clone();
            let pieces = Pieces { range, work: per_panel(whole), multiple: TILE_PANELS, most: cached };
            tasks.extend(backlog.cut(pieces).map(|panels| Task {
                output_panel: whole.output_panel + panels.start - whole.panels.start,
                panels,
                ..*whole
            }));
        }
        tasks
    }

    fn run_tasks(&self, input: &Matrix, tasks: &[Task], outputs: &mut [Matrix]) {
        let mut inputs = Recycled::new();
        for Task { weights, .. } in tasks {
            assert_eq!(weights.shape.columns, input.columns(), "width of a linear layer's input");
            if !inputs.iter().any(|(kind, _)| *kind == input_kind(weights)) {
                inputs.push((input_kind(weights), self.prepare_input(input, input_kind(weights))));
            }
        }
        let outputs: Recycled<_> =
            outputs.iter_mut().map(|output| (output.columns(), Disjoint::new(output.host_mut()))).collect();
        self.pool.run(tasks.len(), |index| {
            let task = &tasks[index];
            let (_, input) =
                inputs.iter().find(|(kind, _)| *kind == input_kind(task.weights)).expect("it was prepared");
            let (width, values) = &outputs[task.output];
            let output = Output { values, width: *width, task };
            match task.weights.dtype.encoding() {
                Encoding::F32 => dispatch!(self.isa, |simd| float_product::run::<_, F32>(simd, input.floats, &output)),
                Encoding::Bf16 => {
                    dispatch!(self.isa, |simd| float_product::run::<_, BF16>(simd, input.floats, &output))
                }
                Encoding::F16 => dispatch!(self.isa, |simd| float_product::run::<_, F16>(simd, input.floats, &output)),
                Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => {
                    block_product::run(self.isa, &input.int8, &output);
                }
            }
        });
    }

    fn prepare_input<'a>(&self, input: &'a Matrix, (transform, is_narrow): (InputTransform, bool)) -> Prepared<'a> {
        match transform {
            InputTransform::Identity => Prepared { floats: input.host(), ..Prepared::default() },
            InputTransform::Int8 => Prepared { int8: self.round_inputs(input.host()), ..Prepared::default() },
            InputTransform::RotatedInt8 => {
                Prepared { int8: self.round_rotated(input, is_narrow), ..Prepared::default() }
            }
        }
    }

    fn round_rotated(&self, input: &Matrix, is_narrow: bool) -> Recycled<Rounded> {
        let units = input.columns() / UNIT;
        let rows = UNITS_PER_TASK.div_ceil(units);
        self.build(input.rows() * units, rows * units, |task, rounded| {
            for (row, rounded) in (task * rows..).zip(rounded.chunks_exact_mut(units)) {
                dispatch!(self.isa, |simd| block_unit::round_rotated(simd, input.host_row(row), is_narrow, rounded));
            }
        })
    }

    fn round_inputs(&self, values: &[f32]) -> Recycled<Rounded> {
        self.build(values.len() / UNIT, UNITS_PER_TASK, |task, rounded| {
            let values = &values[task * UNITS_PER_TASK * UNIT..];
            dispatch!(self.isa, |simd| block_unit::round_inputs(simd, values, rounded));
        })
    }
}
