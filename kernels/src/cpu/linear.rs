//! Linear layers, dense and by expert: splitting the work into tasks and the tasks into tiles.

use std::collections::BTreeMap;

use super::Cpu;
use super::block_product::{self, DIRECT_ROWS};
use super::block_unit::{self, Rounded, UNIT};
use super::fixed_product::Operand;
use super::float_product::{self, MANY_ROWS, STAGED_PANELS};
use super::gemm::{view, view_mut};
use super::panels::Panels;
use super::pool::Disjoint;
use super::simd::{LANES, dispatch};
use super::task::{Output, RowPair, Task};
use super::tile::{BF16, F16, F32, TILE_PANELS};
use crate::{Encoding, InputTransform, Matrix, Routes, Weights};

/// A task's weights stay in the second-level cache while every input row passes over them.
const TASK_BYTES: usize = 256 << 10;
/// Below this many bytes of weights times rows, waking another thread costs more than it saves.
const SMALLEST_TASK: usize = 32 << 10;
/// Of rounding an input.
const UNITS_PER_TASK: usize = 512;

/// An input after an [`InputTransform`]. It has the form that the kernels of that transform's weights read.
#[derive(Default)]
struct Prepared<'a> {
    floats: &'a [f32],
    int8: Vec<Rounded>,
}

/// Weights of one kind share their [`Prepared`] input.
fn input_kind(weights: &Panels) -> (InputTransform, bool) {
    (weights.input, block_unit::has_narrow_inputs(weights.dtype))
}

impl Cpu {
    pub(super) fn dense_linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix> {
        let rows: Vec<RowPair> = (0..input.rows()).map(|row| (row, row)).collect();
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

    pub(super) fn routed_linear(&self, input: &Matrix, routes: &Routes, weights: &[&Weights]) -> Vec<Matrix> {
        let choices = routes.experts.len();
        let rows_per_input = if input.rows() == choices { 1 } else { routes.active };
        assert_eq!(input.rows() * rows_per_input, choices, "rows of an expert layer's input");
        let mut rows: Vec<RowPair> = (0..choices).map(|choice| (choice / rows_per_input, choice)).collect();
        let expert_of = |pair: &RowPair| routes.experts[pair.1] as usize;
        rows.sort_by_key(expert_of);
        let experts: Vec<_> =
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
        let mut tasks = Vec::new();
        for (output, weights) in weights.iter().enumerate() {
            let weights: &Panels = weights.data.get();
            for &(expert, rows) in experts {
                let task = Task { weights, expert, panels: 0..weights.count(), rows, output, output_panel: 0 };
                self.split(task, weights.count() * experts.len(), &mut tasks);
            }
        }
        let mut outputs: Vec<_> = weights.iter().map(|weights| self.zero_rows(rows, weights.shape.rows)).collect();
        self.run_tasks(input, &tasks, &mut outputs);
        outputs
    }

    pub(super) fn grouped_linear(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix {
        let weights: &Panels = weights.data.get();
        let rows: Vec<RowPair> = (0..input.rows()).map(|row| (row, row)).collect();
        let mut tasks = Vec::new();
        let mut output_panel = 0;
        for run in groups.chunk_by(|a, b| a + 1 == *b) {
            let panels = run[0] as usize..run[0] as usize + run.len();
            let task = Task { weights, expert: 0, panels, rows: &rows, output: 0, output_panel };
            self.split(task, groups.len(), &mut tasks);
            output_panel += run.len();
        }
        let mut output = self.zero_rows(input.rows(), groups.len() * LANES);
        self.run_tasks(input, &tasks, std::slice::from_mut(&mut output));
        output
    }

    /// Cuts `whole`, which is part of a job of `job_panels` panels, into tasks that keep every thread busy.
    fn split<'a>(&self, whole: Task<'a>, job_panels: usize, tasks: &mut Vec<Task<'a>>) {
        let bytes = whole.weights.panel_bytes;
        let fair_share = job_panels / (self.pool.threads() * if whole.rows.len() > 8 { 8 } else { 2 });
        let worthwhile = SMALLEST_TASK / (bytes * whole.rows.len().max(1));
        // A few rows read each weight once, so the cache does not matter and long runs stream best.
        let cached = match whole.rows.len() {
            ..=DIRECT_ROWS => 8 * TASK_BYTES / bytes,
            _ if whole.weights.dtype.is_quantized() => super::staged_product::STAGED_PANELS,
            MANY_ROWS.. => STAGED_PANELS,
            _ => TASK_BYTES / bytes,
        };
        let step = fair_share.min(cached).max(worthwhile).max(1).next_multiple_of(TILE_PANELS);
        tasks.extend(whole.panels.clone().step_by(step).map(|first| Task {
            panels: first..whole.panels.end.min(first + step),
            output_panel: whole.output_panel + first - whole.panels.start,
            ..whole
        }));
    }

    fn run_tasks(&self, input: &Matrix, tasks: &[Task], outputs: &mut [Matrix]) {
        let mut inputs = BTreeMap::new();
        for Task { weights, .. } in tasks {
            assert_eq!(weights.shape.columns, input.columns(), "width of a linear layer's input");
            inputs.entry(input_kind(weights)).or_insert_with(|| self.prepare_input(input, input_kind(weights)));
        }
        let outputs: Vec<_> =
            outputs.iter_mut().map(|output| (output.columns(), Disjoint::new(output.host_mut()))).collect();
        self.pool.run(tasks.len(), |index| {
            let task = &tasks[index];
            let input = &inputs[&input_kind(task.weights)];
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

    fn round_rotated(&self, input: &Matrix, is_narrow: bool) -> Vec<Rounded> {
        let units = input.columns() / UNIT;
        let rows = UNITS_PER_TASK.div_ceil(units);
        self.pool.build(input.rows() * units, rows * units, |task, rounded| {
            for (row, rounded) in (task * rows..).zip(rounded.chunks_exact_mut(units)) {
                dispatch!(self.isa, |simd| block_unit::round_rotated(simd, input.host_row(row), is_narrow, rounded));
            }
        })
    }

    fn round_inputs(&self, values: &[f32]) -> Vec<Rounded> {
        self.pool.build(values.len() / UNIT, UNITS_PER_TASK, |task, rounded| {
            let values = &values[task * UNITS_PER_TASK * UNIT..];
            dispatch!(self.isa, |simd| block_unit::round_inputs(simd, values, rounded));
        })
    }
}
