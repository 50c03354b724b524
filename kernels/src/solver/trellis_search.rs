//! What every device's Viterbi search shares. Its metrics are integers, so equal targets give equal paths.

use std::sync::OnceLock;

use super::{Result, costs};
use crate::trellis::{BLOCK_LEN, Code, MOST_BITS, SHORT_RUN, hadamard};
use crate::{DType, Search};

/// Targets in a [`Branches`] table, evenly spread over twice the range of the levels.
pub const TARGETS: usize = 2048;
/// A branch's metric is its distance times its row's weight, shifted right by this.
pub const METRIC_SHIFT: u32 = 5;
/// Keeps the metrics of paths within `i16`.
pub const MOST_METRIC: u32 = 1600;
/// The least, the mean and the largest weight of a row, which follows its squared scale.
pub const ROW_WEIGHTS: [f32; 3] = [2.0, 8.0, 16.0];
/// A type's usual squared error, as a distance.
const USUAL_DISTANCE: f32 = 64.0;
/// The share of the mean importance that every column gets. With less, feedback overloads the levels.
const DAMPING: f32 = 0.1;

/// By target and subset.
pub struct Branches {
    /// The squared distance to the subset's nearest level, less the least of all subsets.
    pub distances: Vec<[u16; 8]>,
    /// Which of the subset's levels that is.
    pub rests: Vec<[u8; 8]>,
    pub targets_per_level: f32,
}

pub struct TrellisSearch {
    pub code: Code,
    pub branches: &'static Branches,
    /// A sequence is cut at a seam, whose state comes from a search of this many steps to each side of it.
    pub overlap: usize,
    /// How many seams are tried.
    pub seams: usize,
}

impl TrellisSearch {
    /// `None` unless it is a trellis type.
    pub fn new(dtype: DType, search: Search) -> Option<Self> {
        static TABLES: [OnceLock<Branches>; MOST_BITS] = [const { OnceLock::new() }; MOST_BITS];
        let code = dtype.trellis()?;
        let branches = TABLES[code.bits - 1].get_or_init(|| Branches::new(code, dtype.usual_error() as f32));
        let (overlap, seams) = match search {
            Search::Quick => (24, 1),
            Search::Normal => (64, 1),
            Search::Thorough => (64, 4),
        };
        Some(Self { code, branches, overlap, seams })
    }
}

impl Branches {
    fn new(code: Code, usual_error: f32) -> Self {
        let levels = 2 * code.magnitudes.len();
        let targets_per_level = TARGETS as f32 / if code.is_narrow() { 256.0 } else { 512.0 };
        let unit = usual_error * code.rms * code.rms / USUAL_DISTANCE;
        let of_target = |index: usize| {
            let target = (index as f32 - (TARGETS / 2) as f32) / targets_per_level;
            let distance =
                |level: usize| (target - f32::from(code.level(level))) * (target - f32::from(code.level(level)));
            let nearer = |best: usize, level: usize| if distance(level) < distance(best) { level } else { best };
            let nearest: [usize; 8] = std::array::from_fn(|subset| (subset..levels).step_by(8).fold(subset, nearer));
            let least = distance(nearest.into_iter().fold(0, nearer));
            let distances = nearest.map(|level| ((distance(level) - least) / unit).round() as u16);
            (distances, nearest.map(|level| level as u8 >> 3))
        };
        let (distances, rests) = (0..TARGETS).map(of_target).unzip();
        Self { distances, rests, targets_per_level }
    }
}

/// The feedback that makes rounding heed an imatrix, whose weights the rotation would otherwise even out. It stays
/// within blocks, so each column has a row of [`BLOCK_LEN`] shares: those of the columns before it in its block.
pub fn importance_feedback(importance: Option<&[f32]>, columns: usize) -> Result<Vec<f32>> {
    let mut feedback = vec![0.0; columns * BLOCK_LEN];
    if importance.is_none() {
        return Ok(feedback);
    }
    let mut costs = costs(importance, columns)?;
    for (costs, square) in costs.chunks_mut(BLOCK_LEN).zip(feedback.chunks_mut(BLOCK_LEN * BLOCK_LEN)) {
        // A rotated diagonal matrix has the transform of its diagonal in every row, at the xor of row and column.
        costs.iter_mut().for_each(|cost| *cost += DAMPING);
        hadamard(costs);
        let run = if costs.len() == BLOCK_LEN { BLOCK_LEN } else { SHORT_RUN };
        let rows = square.as_chunks_mut::<BLOCK_LEN>().0;
        for (row, entries) in rows.iter_mut().enumerate() {
            let first = row - row % run;
            (first..=row).for_each(|column| entries[column] = costs[first + (row ^ column)]);
        }
        for row in (0..rows.len()).rev() {
            let (pending, [current, ..]) = rows.split_at_mut(row) else { continue };
            // In exact arithmetic no pivot is smaller than this.
            let pivot = current[row].max(DAMPING * run as f32);
            for (earlier, entries) in pending.iter_mut().enumerate() {
                let share = current[earlier] / pivot;
                entries[..=earlier].iter_mut().zip(&*current).for_each(|(entry, own)| *entry -= share * own);
            }
            current.iter_mut().for_each(|entry| *entry /= pivot);
        }
    }
    Ok(feedback)
}
