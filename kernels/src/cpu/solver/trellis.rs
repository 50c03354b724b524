//! Rounding to a trellis type, by block LDLQ (Tseng et al. 2024, arXiv:2402.04396): a tile's eight columns are coded
//! together, after the errors of all earlier tiles are fed back.

use std::array::from_fn;

use super::cholesky::Cholesky;
use super::gptq::Carry;
use super::viterbi::{Branch, SUBSETS, Viterbi};
use crate::Matrix;
use crate::cpu::simd::{LANES, ROUNDER, Simd, unrolled};
use crate::solver::{
    FARTHEST, METRIC_SHIFT, MOST_METRIC, NEGLIGIBLE, Objective, ROW_WEIGHTS, Result, TARGETS, TrellisSearch,
    importance_feedback,
};
use crate::trellis::{BLOCK_LEN, STEPS, TILE_COLUMNS, TILE_ROWS, rotate, scale_byte, scale_of};

/// A value for each row of a tile.
type Column = [f32; TILE_ROWS];
const _: () = assert!(TILE_ROWS == LANES);

enum Feedback<'a> {
    /// From [`importance_feedback`].
    WithinBlocks(Vec<f32>),
    Gptq(&'a Cholesky),
}

pub(crate) struct TrellisRounding<'a> {
    search: TrellisSearch,
    weights: &'a Matrix,
    feedback: Feedback<'a>,
}

/// One block of sixteen rows, column by column.
struct Block<'a> {
    /// Its first column in the matrix.
    first: usize,
    weights: &'a [Column],
    /// What earlier blocks feed back.
    carried: &'a [Column],
    errors: &'a mut [Column],
    /// Each column's shares of the errors before it in the block, `stride` apart.
    shares: &'a [f32],
    stride: usize,
}

impl<'a> TrellisRounding<'a> {
    pub(super) fn new(weights: &'a Matrix, search: TrellisSearch, objective: Objective<'a>) -> Result<Self> {
        let feedback = match objective {
            Objective::Importance(importance) => {
                Feedback::WithinBlocks(importance_feedback(importance.map(Matrix::host), weights.columns())?)
            }
            Objective::Gptq(factor) => Feedback::Gptq(factor.data.get()),
        };
        Ok(Self { search, weights, feedback })
    }

    pub(super) fn round_slab<S: Simd>(&self, simd: S, first_row: usize, bytes: &mut [u8], carry: &Carry) {
        let columns = self.weights.columns();
        let row_bytes = self.search.code.row_bytes(columns);
        let tiles = bytes.len() / row_bytes / TILE_ROWS;
        let mut viterbi = Viterbi::new();
        let mut all_errors = vec![[0.0; TILE_ROWS]; columns * tiles];
        let mut all_carried = vec![[0.0; TILE_ROWS]; BLOCK_LEN * tiles];
        for start in (0..columns).step_by(BLOCK_LEN) {
            let len = BLOCK_LEN.min(columns - start);
            let (first, shares, stride) = match &self.feedback {
                Feedback::WithinBlocks(shares) => (start, &shares[start * BLOCK_LEN..], BLOCK_LEN),
                Feedback::Gptq(Cholesky { order, feedback, .. }) => {
                    let sums = all_carried[..len * tiles].as_flattened_mut();
                    carry(sums, feedback, start..start + len, all_errors[..start * tiles].as_flattened());
                    (order.columns[start], &feedback[start * (columns + 1)..], columns)
                }
            };
            for (tile, rows) in bytes.chunks_exact_mut(TILE_ROWS * row_bytes).enumerate() {
                let weights = &self.rotated(first_row + tile * TILE_ROWS, first, len)[..len];
                let carried = &from_fn::<_, BLOCK_LEN, _>(|column| all_carried[column * tiles + tile])[..len];
                let errors = &mut [[0.0; TILE_ROWS]; BLOCK_LEN][..len];
                let block = Block { first, weights, carried, errors, shares, stride };
                self.round_block(simd, &mut viterbi, block, rows);
                (start..).zip(errors).for_each(|(column, errors)| all_errors[column * tiles + tile] = *errors);
            }
        }
    }

    fn rotated(&self, first_row: usize, first: usize, len: usize) -> [Column; BLOCK_LEN] {
        let mut columns = [[0.0; TILE_ROWS]; BLOCK_LEN];
        let values = &mut [0.0; BLOCK_LEN][..len];
        for row in 0..TILE_ROWS {
            for (value, weight) in values.iter_mut().zip(&self.weights.host_row(first_row + row)[first..]) {
                *value = if weight.abs() < NEGLIGIBLE { 0.0 } else { weight.clamp(-FARTHEST, FARTHEST) };
            }
            rotate(values);
            columns.iter_mut().zip(&*values).for_each(|(column, value)| column[row] = *value);
        }
        columns
    }

    #[inline(always)]
    fn round_block<S: Simd>(&self, simd: S, viterbi: &mut Viterbi, block: Block, rows: &mut [u8]) {
        let TrellisSearch { code, branches: table, .. } = &self.search;
        let row_bytes = rows.len() / TILE_ROWS;
        let scale_bytes = block.rms().map(|rms| scale_byte(rms / code.rms));
        (0..TILE_ROWS).for_each(|row| rows[row * row_bytes + code.row_bytes(block.first)] = scale_bytes[row]);
        let scales = scale_bytes.map(scale_of);
        let per_unit = scales.map(|scale| if scale > 0.0 { table.targets_per_level / scale } else { 0.0 });
        let row_weights = row_weights(&scales);
        for start in (0..block.weights.len()).step_by(TILE_COLUMNS) {
            let mut entries = [0; STEPS];
            let mut branches: [Branch; STEPS] = [[0; 8]; STEPS];
            simd.enter(
                #[inline(always)]
                || {
                    let targets = block.targets(simd, start);
                    for (step, (entry, branch)) in entries.iter_mut().zip(&mut branches).enumerate() {
                        let row = step / TILE_COLUMNS;
                        let place = targets[step % TILE_COLUMNS][row] * per_unit[row] + (TARGETS / 2) as f32;
                        *entry = (place.clamp(0.0, (TARGETS - 1) as f32) + ROUNDER).to_bits() as usize % TARGETS;
                        for (metric, &distance) in branch.iter_mut().zip(&table.distances[*entry]) {
                            *metric =
                                ((u32::from(distance) * row_weights[row]) >> METRIC_SHIFT).min(MOST_METRIC) as i16;
                        }
                    }
                },
            );
            let registers = viterbi.search(simd, &branches, &self.search);
            for (row, bytes) in rows.chunks_exact_mut(row_bytes).enumerate() {
                let mut codes = [0; TILE_COLUMNS];
                for (column, bits) in codes.iter_mut().enumerate() {
                    let step = row * TILE_COLUMNS + column;
                    let subset = SUBSETS[usize::from(registers[step])];
                    let rest = table.rests[entries[step]][usize::from(subset)];
                    let value = scales[row] * f32::from(code.level(usize::from(rest << 3 | subset)));
                    block.errors[start + column][row] = block.weights[start + column][row] - value;
                    *bits = rest << 1 | registers[step] as u8 & 1;
                }
                for plane in 0..code.bits {
                    let byte = codes.iter().rev().fold(0, |byte, bits| byte << 1 | bits >> plane & 1);
                    bytes[code.byte_of(block.first + start, plane)] = byte;
                }
            }
        }
    }
}

impl Block<'_> {
    fn rms(&self) -> Column {
        let mut squares = [0.0; TILE_ROWS];
        for (weights, carried) in self.weights.iter().zip(self.carried) {
            for (sum, (weight, carried)) in squares.iter_mut().zip(weights.iter().zip(carried)) {
                *sum += (weight + carried) * (weight + carried);
            }
        }
        squares.map(|sum| (sum / self.weights.len() as f32).sqrt())
    }

    /// The values of the tile at `start` that best make up for the errors before it. Its own columns feed nothing to
    /// one another, so what they are fed is divided by their corner of the triangle.
    #[inline(always)]
    fn targets<S: Simd>(&self, simd: S, start: usize) -> [Column; TILE_COLUMNS] {
        let shares: [&[f32]; TILE_COLUMNS] = from_fn(|own| &self.shares[(start + own) * self.stride..][..start + own]);
        let mut sums = [simd.splat(0.0); TILE_COLUMNS];
        unrolled!(own < TILE_COLUMNS => sums[own] = simd.load(&self.carried[start + own]));
        for (earlier, errors) in self.errors[..start].iter().enumerate() {
            let errors = simd.load(errors);
            unrolled!(own < TILE_COLUMNS => sums[own] = simd.mul_add(simd.splat(shares[own][earlier]), errors, sums[own]));
        }
        let mut targets = [[0.0; TILE_ROWS]; TILE_COLUMNS];
        for own in 0..TILE_COLUMNS {
            for earlier in 0..own {
                sums[own] = simd.mul_add(simd.splat(-shares[own][start + earlier]), sums[earlier], sums[own]);
            }
            targets[own] = simd.unload(simd.add(simd.load(&self.weights[start + own]), sums[own]));
        }
        targets
    }
}

/// An error of one level costs more in a row with a larger scale.
fn row_weights(scales: &Column) -> [u32; TILE_ROWS] {
    let [least, mean, most] = ROW_WEIGHTS;
    let squares: f32 = scales.iter().map(|scale| scale * scale).sum();
    let factor = mean * TILE_ROWS as f32 / squares;
    scales.map(|scale| if scale > 0.0 { (scale * scale * factor).clamp(least, most) as u32 } else { 0 })
}
