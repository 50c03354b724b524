//! Float products in fixed point, for calibration. An x86 processor multiplies twice as many 16-bit integers as floats.
//!
//! Each run of 128 terms is rounded to 13 bits of its largest, which leaves room to sum the run exactly in 32 bits.

#[cfg(target_arch = "x86_64")]
mod amx;

use std::cell::RefCell;
use std::ops::Range;

use super::Cpu;
use super::gemm::{Update, View, ViewMut};
use super::panels::Panels;
use super::pool::Disjoint;
#[cfg(target_arch = "x86_64")]
use super::simd::Isa;
use super::simd::{LANES, Portable, ROUNDER, Simd, dispatch, dispatch_dots, unrolled};
use super::tile::{self, BF16, F16, F32, Line, STEP_BYTES, TILE_PANELS};
use crate::Encoding;

/// With fewer rows or terms, rounding costs more than it saves.
const LEAST: usize = 4 * LANES;
const RUN: usize = 128;
const LARGEST: i32 = 4095;
const _: () = assert!(RUN as i64 * (LARGEST as i64).pow(2) <= i32::MAX as i64);
/// A task's panels of rows. Their sums stay in the second-level cache.
const BLOCK_PANELS: usize = 64;
const TILE_ROWS: usize = 4;
/// How far ahead a task asks for the rows that it adds its sums to.
const ROWS_AHEAD: usize = 8;

/// One factor: some lanes, which become the rows or the columns of the product, each with the same number of terms.
#[derive(Clone, Copy)]
pub(super) enum Operand<'a> {
    /// A lane for each row.
    Rows(View<'a>),
    /// Dense, in a float type.
    Weights(&'a Panels),
}

impl Operand<'_> {
    /// Lanes and terms.
    fn shape(self) -> (usize, usize) {
        match self {
            Self::Rows(view) => (view.rows, view.columns),
            Self::Weights(weights) => (weights.shape.rows, weights.shape.columns),
        }
    }

    /// Fills `lines` with a panel's terms from `first` on.
    #[inline(always)]
    fn read<S: Simd>(self, simd: S, panel: usize, first: usize, lines: &mut [Line]) {
        let lanes = panel * LANES..self.shape().0.min((panel + 1) * LANES);
        match self {
            Self::Rows(view) if view.transposed => {
                for (term, line) in (first..).zip(lines) {
                    line.0 = simd.unload(simd.load_some(&view.values[term * view.stride..][lanes.clone()]));
                }
            }
            Self::Rows(view) => {
                for row in lanes {
                    for (line, &value) in lines.iter_mut().zip(&view.values[row * view.stride + first..]) {
                        line.0[row % LANES] = value;
                    }
                }
            }
            Self::Weights(weights) => {
                let steps = weights.panels(0, panel..panel + 1);
                match weights.dtype.encoding() {
                    Encoding::F32 => tile::widen::<S, F32>(simd, &steps[first * STEP_BYTES..], lines),
                    Encoding::Bf16 => tile::widen::<S, BF16>(simd, &steps[first / 2 * STEP_BYTES..], lines),
                    Encoding::F16 => tile::widen::<S, F16>(simd, &steps[first / 2 * STEP_BYTES..], lines),
                    Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => {
                        unreachable!("fixed point takes only float weights")
                    }
                }
            }
        }
    }
}

/// A run of terms of sixteen lanes.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Int16Run {
    /// NaN for a lane that is not finite, so that the product is not either.
    scales: [f32; LANES],
    /// Two consecutive terms in each word.
    pairs: [[i32; LANES]; RUN / 2],
}

impl Int16Run {
    #[inline(always)]
    fn round<S: Simd>(&mut self, simd: S, operand: Operand, panel: usize, run: usize) {
        let mut lines = [Line::default(); RUN];
        operand.read(simd, panel, run * RUN, &mut lines[..RUN.min(operand.shape().1 - run * RUN)]);
        // The floor keeps the inverse finite.
        let zero = simd.splat(0.0);
        let mut largest = simd.splat(1e-30);
        let mut faults = simd.splat(0.0);
        for pair in lines.as_chunks::<2>().0 {
            let even = simd.load(&pair[0].0);
            let odd = simd.load(&pair[1].0);
            let sizes = simd.max(simd.max(even, odd), simd.sub(zero, simd.min(even, odd)));
            largest = simd.max(largest, sizes);
            faults = simd.add(faults, simd.mul_add(even, zero, simd.mul(odd, zero)));
        }
        let scales = simd.div(largest, simd.splat(LARGEST as f32));
        let inverse = simd.div(simd.splat(1.0), scales);
        self.scales = simd.unload(simd.add(scales, faults));
        for (words, pair) in self.pairs.iter_mut().zip(lines.as_chunks::<2>().0) {
            let even = simd.to_bits(simd.mul_add(simd.load(&pair[0].0), inverse, simd.splat(ROUNDER)));
            let odd = simd.to_bits(simd.mul_add(simd.load(&pair[1].0), inverse, simd.splat(ROUNDER)));
            let both = simd.or(simd.and(even, simd.splat_int(0xffff)), simd.shift_left(odd, 16));
            *words = bytemuck::cast(simd.unload(simd.with_bits(both)));
        }
    }
}

/// The left factor, rounded once for all tasks.
pub(super) struct Rounded {
    rows: usize,
    terms: usize,
    /// By run and panel.
    runs: Vec<Int16Run>,
}

/// A task's sums, by row and panel.
type Sums = [[Line; TILE_PANELS]];

thread_local! {
    static SUMS: RefCell<Vec<[Line; TILE_PANELS]>> = RefCell::default();
}

impl Cpu {
    /// Rounds a product's left factor, if this device works in fixed point and the factor is large enough for that.
    pub(super) fn round_left(&self, left: View) -> Option<Rounded> {
        let View { rows, columns: terms, .. } = left;
        let left = Operand::Rows(left);
        if !self.in_fixed_point || rows.min(terms) < LEAST {
            return None;
        }
        let panels = rows.div_ceil(LANES);
        let runs = self.pool.build(terms.div_ceil(RUN) * panels, BLOCK_PANELS, |task, runs: &mut [Int16Run]| {
            for (index, run) in (task * BLOCK_PANELS..).zip(runs) {
                dispatch!(self.isa, |simd| run.round(simd, left, index % panels, index / panels));
                #[cfg(target_arch = "x86_64")]
                if let Isa::Amx(amx) = self.isa {
                    amx.vectors().enter(
                        #[inline(always)]
                        || run.split(amx.vectors(), true),
                    );
                }
            }
        });
        Some(Rounded { rows, terms, runs })
    }

    /// Adds `a * b` to `c`, or with `lower` only on and below its diagonal, in fixed point where that is allowed.
    pub(super) fn add_product(&self, c: ViewMut, a: View, b: View, lower: bool) {
        match self.round_left(a) {
            Some(left) => self.add_fixed_product(c, &left, Operand::Rows(b.t()), lower),
            None => self.gemm_part(c, a, b, Update::Add, lower),
        }
    }

    pub(super) fn add_fixed_product(&self, sum: ViewMut, left: &Rounded, right: Operand, lower: bool) {
        const BLOCK_ROWS: usize = BLOCK_PANELS * LANES;
        const BLOCK_COLUMNS: usize = TILE_PANELS * LANES;
        let (width, terms) = right.shape();
        assert_eq!((sum.rows, sum.columns, terms), (left.rows, width, left.terms), "shapes of a product");
        let across = width.div_ceil(BLOCK_COLUMNS);
        let stride = sum.stride;
        let output = Disjoint::new(sum.values);
        self.pool.run(left.rows.div_ceil(BLOCK_ROWS) * across, |task| {
            let top = task / across * BLOCK_ROWS;
            let first = task % across * BLOCK_COLUMNS;
            let rows = (if lower { top.max(first) } else { top })..left.rows.min(top + BLOCK_ROWS);
            let columns = first..width.min(first + BLOCK_COLUMNS);
            if rows.is_empty() {
                return;
            }
            SUMS.with_borrow_mut(|sums| {
                sums.clear();
                sums.resize(rows.len().next_multiple_of(LANES), Default::default());
                let top = rows.start / LANES;
                match self.isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Amx(amx) => amx::multiply(amx, left, top, right, columns.clone(), sums),
                    isa => dispatch_dots!(isa, |simd| multiply(simd, left, top, right, columns.clone(), sums)),
                }
                for (row, sums) in rows.zip(&*sums) {
                    let end = if lower { columns.end.min(row + 1) } else { columns.end };
                    // SAFETY: blocks do not overlap, and each belongs to one task.
                    let entries = unsafe { output.slice(row * stride + first, end - first) };
                    for line in entries.chunks(LANES) {
                        Portable.prefetch(line.as_ptr().wrapping_add(ROWS_AHEAD * stride).cast());
                    }
                    entries.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums)).for_each(|(entry, sum)| *entry += sum);
                }
            });
        });
    }
}

#[inline(always)]
fn multiply<S: Simd>(simd: S, left: &Rounded, top: usize, right: Operand, columns: Range<usize>, sums: &mut Sums) {
    let mut staged: [Int16Run; TILE_PANELS] = bytemuck::Zeroable::zeroed();
    let count = columns.len().div_ceil(LANES);
    for (run, panels) in left.runs.chunks_exact(left.rows.div_ceil(LANES)).enumerate() {
        for (index, staged) in staged[..count].iter_mut().enumerate() {
            staged.round(simd, right, columns.start / LANES + index, run);
        }
        for (rows, sums) in panels[top..].iter().zip(sums.as_chunks_mut().0) {
            if const { S::ROOMY } && count == TILE_PANELS {
                add_tiles(simd, rows, &staged, 0, sums);
                continue;
            }
            for (panel, staged) in staged[..count].iter().enumerate() {
                add_tiles(simd, rows, std::array::from_ref(staged), panel, sums);
            }
        }
    }
}

/// Adds one run of sixteen `rows` times some panels of `columns` to their sums, which start at `panel`.
#[inline(always)]
fn add_tiles<S: Simd, const PANELS: usize>(
    simd: S,
    rows: &Int16Run,
    columns: &[Int16Run; PANELS],
    panel: usize,
    sums: &mut [[Line; TILE_PANELS]; LANES],
) {
    let height = if const { S::INTEGER_ROWS > 1 } { TILE_ROWS } else { TILE_ROWS / 2 };
    for top in (0..LANES / height).map(|tile| tile * height) {
        let mut dots = [[simd.splat_int(0); PANELS]; TILE_ROWS];
        for (step, words) in rows.pairs.iter().enumerate() {
            // The next rows follow these in memory.
            simd.prefetch(words.as_ptr().cast::<u8>().wrapping_add(size_of::<Int16Run>()));
            let mut pairs = [simd.splat_int(0); PANELS];
            for (pairs, column) in pairs.iter_mut().zip(columns) {
                *pairs = simd.load_bytes(bytemuck::cast_ref(&column.pairs[step]));
            }
            for (dots, &word) in dots.iter_mut().zip(&words[top..][..height]) {
                for (dot, pairs) in dots.iter_mut().zip(pairs) {
                    *dot = simd.dot_pairs(*dot, pairs, word);
                }
            }
        }
        unrolled!(row < TILE_ROWS => unrolled!(index < PANELS => if row < height {
            add_scaled(simd, dots[row][index], rows.scales[top + row], &columns[index], &mut sums[top + row][panel + index]);
        }));
    }
}

#[inline(always)]
fn add_scaled<S: Simd>(simd: S, dots: S::I, row_scale: f32, columns: &Int16Run, sum: &mut Line) {
    let scaled = simd.mul(simd.to_float(dots), simd.splat(row_scale));
    sum.0 = simd.unload(simd.mul_add(scaled, simd.load(&columns.scales), simd.load(&sum.0)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Inference, Matrix, Precision, Reference, WeightShape, blocks};

    fn fixed(threads: usize) -> impl Iterator<Item = Cpu> {
        Cpu::every_variant(threads).into_iter().map(|cpu| Cpu { in_fixed_point: true, ..cpu })
    }

    /// Sums that start at 1, a Hessian's lower triangle, and linear layers in both float types.
    fn products(device: &dyn crate::Device, left: &Matrix, right: &Matrix) -> [Vec<f32>; 4] {
        let ones = |rows, columns| device.upload(rows, columns, vec![1.0; rows * columns]);
        let size = left.columns();
        let shape = WeightShape::dense(right.columns(), left.columns());
        let mut hessian = ones(size, size);
        let mut cross = ones(size, right.columns());
        device.add_hessian(&mut hessian, left);
        device.add_cross(&mut cross, left, right);
        let values: Vec<f32> = right.host().iter().cycle().take(shape.rows * size).copied().collect();
        let [wide, narrow] = [(DType::F32, blocks::encode_f32(&values)), (DType::Bf16, blocks::encode_bf16(&values))]
            .map(|(dtype, bytes)| device.load(shape, dtype, Precision::Reduced, &bytes).unwrap());
        let outputs = device.linear(left, &[&wide, &narrow]);
        let lower = (0..size).flat_map(|row| hessian.host_row(row)[..=row].to_vec()).collect();
        [lower, cross.host().to_vec(), outputs[0].host().to_vec(), outputs[1].host().to_vec()]
    }

    #[test]
    fn products_keep_about_twelve_bits_whatever_the_shape_and_the_threads() {
        let mut random = fastrand::Rng::with_seed(1);
        for (rows, size, width) in [(64, 64, 1), (65, 130, 17), (257, 79, 150), (1100, 66, 70), (70, 1090, 33)] {
            let mut noise = |columns| {
                Matrix::on_host(rows, columns, (0..rows * columns).map(|_| 1e5 * (random.f32() - 0.5)).collect())
            };
            let (left, right) = (noise(size), noise(width));
            let exact = products(&Reference, &left, &right);
            for (one, several) in fixed(1).zip(fixed(3)) {
                let found = products(&one, &left, &right);
                assert_eq!(found, products(&several, &left, &right));
                for (found, exact) in found.iter().zip(&exact) {
                    let error: f64 = found.iter().zip(exact).map(|(a, b)| f64::from(a - b).powi(2)).sum();
                    let signal: f64 = exact.iter().map(|&value| f64::from(value).powi(2)).sum();
                    assert!(
                        (0.25f64.powi(16)..0.25f64.powi(11)).contains(&(error / signal)),
                        "{rows} by {size} by {width} on {}",
                        one.name()
                    );
                }
            }
        }
    }

    #[test]
    fn a_run_of_largest_values_does_not_overflow_and_zeros_add_nothing() {
        for (cpu, value) in [0.0, -2.0].into_iter().flat_map(|value| fixed(1).map(move |cpu| (cpu, value))) {
            let input = Matrix::on_host(256, 64, vec![value; 256 * 64]);
            let expected = 1.0 + 256.0 * value * value;
            assert!(products(&cpu, &input, &input)[1].iter().all(|sum| (sum - expected).abs() < 1e-3));
        }
    }

    #[test]
    fn a_value_that_is_not_finite_spoils_its_own_row_alone() {
        for (fault, place) in [(f32::NAN, 0), (f32::NAN, 5), (f32::INFINITY, 130), (f32::NEG_INFINITY, 199)] {
            let (mut left, right) =
                (Matrix::on_host(64, 200, vec![1.0; 12_800]), Matrix::on_host(64, 1, vec![1.0; 64]));
            left.host_mut()[3 * 200 + place] = fault;
            for cpu in fixed(1) {
                let outputs = &products(&cpu, &left, &right)[2];
                assert!(outputs.iter().enumerate().all(|(row, output)| output.is_finite() == (row != 3)));
            }
        }
    }
}
