//! Which scales and minima the search tries, for each type and effort.

use crate::dtype::Quantizer;
use crate::grid::Grid;
use crate::{DType, Search};

/// Finalists come in batches of this many, which go through feedback together on a processor.
pub(crate) const BATCH: usize = 4;
pub const MAX_FINALISTS: usize = 8 * BATCH;

/// A search's settings. A group's *natural* step is the one at which the levels just span its weights.
pub struct ScaleSearch {
    pub dtype: DType,
    pub grid: Grid,
    /// The values that the lowest and the highest code stand for.
    pub lowest: f32,
    pub highest: f32,
    /// Steps to try, in strides from the natural one.
    pub steps: Vec<f32>,
    /// That stride as a fraction of the natural step. It grows to one integer scale if it is less.
    pub step_stride: f32,
    /// Where to center the levels, in strides of [`SHIFT_STRIDE`] from the middle of the weights.
    pub shifts: Vec<f32>,
    /// How many of the candidates that do best without feedback are tried with it.
    pub finalists: usize,
    /// Values of `d` and `dmin` to try, relative to those at which the natural steps and offsets just fit.
    pub super_scales: &'static [f32],
}

/// A fraction of the step. It grows to one integer minimum if it is less.
pub const SHIFT_STRIDE: f32 = 0.12;

impl ScaleSearch {
    /// `None` for a type without a grid.
    pub fn new(dtype: DType, search: Search) -> Option<Self> {
        let (below, above, step_stride, reach) = match dtype.quantizer().expect("the type can be made") {
            Quantizer::Cast | Quantizer::Viterbi => return None,
            Quantizer::GridSearch { below, above, stride, shifts } => (below, above, stride, shifts),
        };
        let grid = dtype.grid().expect("a searched type has a grid");
        let every = |first: i8, last: i8, nth: i8| (first..=last).filter(move |index| index % nth == 0).map(f32::from);
        let single = grid.groups() == 1;
        let steps = match search {
            Search::Quick if single => every(-below / 2, above / 2, 2).collect(),
            Search::Quick => every(-below / 2, above / 3, 1).collect(),
            Search::Thorough if single => every(-3 * below, 3 * above, 1).map(|index| index / 3.0).collect(),
            _ => every(-below, above, 1).collect(),
        };
        let (shifts, finalists, super_scales): (_, _, &[f32]) = match search {
            Search::Quick => (every(-reach / 2, reach / 2, 1), 1, &[1.03]),
            Search::Normal => (every(-reach, reach, 1), 2 * BATCH, &[1.03]),
            Search::Thorough if single => (every(0, 0, 1), MAX_FINALISTS, &[1.0]),
            Search::Thorough => (every(-reach, reach, 1), 4 * BATCH, &[1.03, 0.98, 1.005, 1.055, 1.08, 1.11]),
        };
        let lowest = grid.level(0) as f32;
        let highest = grid.level(u8::MAX >> (8 - grid.code_bits)) as f32;
        Some(Self {
            dtype,
            grid,
            lowest,
            highest,
            steps,
            step_stride,
            shifts: shifts.collect(),
            finalists,
            super_scales,
        })
    }
}
