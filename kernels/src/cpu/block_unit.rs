//! One unit of a block panel times inputs rounded to 8 bits: integer sums within a group, `f32` across groups.

use bytemuck::{Pod, Zeroable};

use super::simd::{LANES, ROUNDER, Simd, Width, unrolled};
use super::tile::Line;
use crate::grid::{Grid, Levels};
use crate::{DType, trellis};

/// Columns that share one scale of the rounded input.
pub(super) const UNIT: usize = crate::codebook::UNIT;
const QUADS: usize = UNIT / 4;

/// [`UNIT`] inputs as signed bytes. Sums are negated, and are of the first half, the second half and the whole.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Rounded {
    quads: [i32; QUADS],
    scale: f32,
    /// From [`Simd::pack_sums`].
    sums: [i32; 3],
    scaled_sums: [f32; 4],
}

#[inline(always)]
pub(super) fn round_inputs<S: Simd>(simd: S, values: &[f32], rounded: &mut [Rounded]) {
    for (values, rounded) in values.as_chunks::<UNIT>().0.iter().zip(rounded) {
        *rounded = Rounded::new(simd, values, largest_magnitude(values));
    }
}

/// Rotates and rounds one row, in the order of a [`TrellisPanel`](super::trellis_panel::TrellisPanel).
#[inline(always)]
pub(super) fn round_rotated<S: Simd>(simd: S, row: &[f32], is_narrow: bool, rounded: &mut [Rounded]) {
    /// Sixteen codes that add up to this, and are each rounded up, times levels of up to 64 still fit `i16`.
    const MOST_SUM: f32 = (i16::MAX / 64 - 8) as f32;
    let mut buffer = [0.0; trellis::BLOCK_LEN];
    for (block, rounded) in row.chunks(trellis::BLOCK_LEN).zip(rounded.chunks_mut(trellis::BLOCK_LEN / UNIT)) {
        let rotated = &mut buffer[..block.len()];
        rotated.copy_from_slice(block);
        trellis::rotate(rotated);
        for (values, rounded) in rotated.as_chunks::<UNIT>().0.iter().zip(rounded) {
            let mut largest = largest_magnitude(values);
            for half in values.as_chunks::<LANES>().0.iter().filter(|_| is_narrow) {
                let needed = simd.sum(simd.load(&half.map(f32::abs))) * (127.0 / MOST_SUM);
                largest = if needed > largest { needed } else { largest };
            }
            *rounded = Rounded::new(simd, &std::array::from_fn(|at| values[at % 4 * QUADS + at / 4]), largest);
        }
    }
}

/// As integers, magnitudes order with NaN on top, so a NaN reaches the scale and is not lost.
#[inline(always)]
fn largest_magnitude(values: &[f32; UNIT]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

impl Rounded {
    /// With a code of 127 for `largest`.
    #[inline(always)]
    fn new<S: Simd>(_simd: S, values: &[f32; UNIT], largest: f32) -> Self {
        let scale = largest / 127.0;
        let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
        let mut codes = [0_i8; UNIT];
        let mut by_place = [[0; 4]; 2];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        for (quad, codes) in codes.as_chunks::<4>().0.iter().enumerate() {
            for (sum, &code) in by_place[quad / 4].iter_mut().zip(codes) {
                *sum -= i32::from(code);
            }
        }
        let [first, second] = by_place.map(|[a, b, c, d]| (a + b, c + d));
        let parts = [first, second, (first.0 + second.0, first.1 + second.1)];
        let [first, second, whole] = parts.map(|(even, odd)| scale * (even + odd) as f32);
        let sums = parts.map(|(even, odd)| S::pack_sums(even, odd));
        Self { quads: bytemuck::cast(codes), scale, sums, scaled_sums: [first, second, whole, 0.0] }
    }
}

/// What the arithmetic needs to know of a block type.
#[derive(Clone, Copy)]
pub(super) struct Form {
    /// In a unit.
    pub(super) groups: usize,
    pub(super) has_mins: bool,
    width: Width,
    /// Subtracted from every code. Centred codes keep a group's sums within what their [`Width`] allows.
    pub(super) offset: u8,
    /// For a type with a table of levels, what [`Simd::dot_step`] takes for each.
    pub(super) table: [u8; 16],
}

impl Form {
    pub(super) const fn of<S: Simd>(dtype: DType) -> Self {
        let levels = if let Some(levels) = dtype.level_table() { levels } else { [i8::MIN; 16] };
        let (width, offset) = match (dtype.grid(), largest(levels)) {
            // Their inputs are rounded to suit.
            _ if has_narrow_inputs(dtype) => (Width::Narrow, 64),
            (Some(Grid { levels: Levels::Offset(0), code_bits: 5, .. }), _) => (Width::Narrow, 16),
            (Some(Grid { levels: Levels::Offset(offset @ ..128), .. }), _) => (Width::Narrow, offset),
            (_, ..16) => (Width::Narrow, 16),
            (_, 16..64) => (Width::Medium, 64),
            _ => (Width::Wide, if S::SIGNED_WIDE_CODES { 0 } else { 128 }),
        };
        let mut table = [0; 16];
        let mut code = 0;
        while code < table.len() {
            table[code] = offset.wrapping_add_signed(levels[code]);
            code += 1;
        }
        let has_mins = matches!(dtype.grid(), Some(grid) if grid.has_mins());
        Self { groups: UNIT.div_ceil(dtype.group_len()), has_mins, width, offset, table }
    }
}

pub(super) const fn has_narrow_inputs(dtype: DType) -> bool {
    matches!(dtype.trellis(), Some(code) if code.is_narrow())
}

const fn largest(levels: [i8; 16]) -> u8 {
    let mut largest = 0;
    let mut code = 0;
    while code < levels.len() {
        if levels[code].unsigned_abs() > largest {
            largest = levels[code].unsigned_abs();
        }
        code += 1;
    }
    largest
}

/// The layout of one block type's panels.
pub(super) trait Panel {
    const DTYPE: DType;
    /// Of a block of sixteen rows.
    const BLOCK_BYTES: usize;
    /// In a block.
    const UNITS: usize = Self::DTYPE.block_len() / UNIT;
    /// Whether decoding a unit takes longer than reading it from memory.
    const DECODES_SLOWLY: bool;

    /// What is decoded for a whole block before its first unit.
    type Decoded: Zeroable;

    fn decode<S: Simd>(simd: S, block: &[u8], decoded: &mut Self::Decoded);
    fn unit<S: Simd>(simd: S, block: &[u8], decoded: &Self::Decoded, index: usize) -> impl Unit;
}

/// [`UNIT`] columns of a panel.
pub(super) trait Unit {
    /// A byte for each code of one quad.
    fn codes<S: Simd>(&self, simd: S, quad: usize) -> S::I;
    /// The real scale and minimum of one of the unit's groups.
    fn scales<S: Simd>(&self, simd: S, group: usize) -> (S::F, S::F);
}

/// Adds to `sums[row][panel]` the product of that row's inputs with that panel's unit.
#[inline(always)]
pub(super) fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    form: Form,
    units: &[impl Unit; PANELS],
    inputs: [&Rounded; ROWS],
    sums: &mut [[Line; PANELS]; ROWS],
) {
    if form.groups == 1 {
        accumulate_group::<S, ROWS, PANELS, 0, QUADS>(simd, form, units, inputs, sums);
    } else {
        accumulate_group::<S, ROWS, PANELS, 0, { QUADS / 2 }>(simd, form, units, inputs, sums);
        accumulate_group::<S, ROWS, PANELS, 1, { QUADS / 2 }>(simd, form, units, inputs, sums);
    }
}

#[inline(always)]
fn accumulate_group<S: Simd, const ROWS: usize, const PANELS: usize, const GROUP: usize, const LEN: usize>(
    simd: S,
    form: Form,
    units: &[impl Unit; PANELS],
    inputs: [&Rounded; ROWS],
    sums: &mut [[Line; PANELS]; ROWS],
) {
    let mut partials = [[simd.splat_int(0); ROWS]; PANELS];
    let which_sum = if LEN == QUADS { 2 } else { GROUP };
    if form.offset > 0 {
        for partials in &mut partials {
            for (partial, input) in partials.iter_mut().zip(inputs) {
                *partial = simd.dot_start(input.sums[which_sum], form.offset.ilog2(), form.width);
            }
        }
    }
    unrolled!(quad < LEN => step(simd, form, units, inputs, GROUP * LEN + quad, &mut partials));
    for panel in 0..PANELS {
        let (scale, min) = units[panel].scales(simd, GROUP);
        for row in 0..ROWS {
            let dot = simd.to_float(simd.dot_end(partials[panel][row], form.width));
            let input = inputs[row];
            let mut sum = simd.mul_add(dot, simd.mul(scale, simd.splat(input.scale)), simd.load(&sums[row][panel].0));
            if form.has_mins {
                sum = simd.mul_add(min, simd.splat(input.scaled_sums[which_sum]), sum);
            }
            sums[row][panel].0 = simd.unload(sum);
        }
    }
}

#[inline(always)]
fn step<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    form: Form,
    units: &[impl Unit; PANELS],
    inputs: [&Rounded; ROWS],
    quad: usize,
    partials: &mut [[S::I; ROWS]; PANELS],
) {
    for panel in 0..PANELS {
        let codes = units[panel].codes(simd, quad);
        let partials = &mut partials[panel];
        for row in 0..ROWS {
            partials[row] = simd.dot_step(partials[row], codes, inputs[row].quads[quad], form.width);
        }
    }
}

/// A unit that was unpacked once for many rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Staged {
    codes: [Line; QUADS],
    scales: [[Line; 2]; 2],
}

impl Staged {
    #[inline(always)]
    pub(super) fn fill<S: Simd>(&mut self, simd: S, form: Form, unit: &impl Unit) {
        unrolled!(quad < QUADS => self.codes[quad].0 = simd.unload(simd.with_bits(unit.codes(simd, quad))));
        for group in 0..form.groups {
            let (scale, min) = unit.scales(simd, group);
            self.scales[group][0].0 = simd.unload(scale);
            if form.has_mins {
                self.scales[group][1].0 = simd.unload(min);
            }
        }
    }

    /// One lane's weights, in a type without minima whose codes are unsigned.
    pub(super) fn row(&self, form: Form, lane: usize) -> [f32; UNIT] {
        std::array::from_fn(|column| {
            let code = self.codes[column / 4].0[lane].to_le_bytes()[column % 4];
            self.scales[column * form.groups / UNIT][0].0[lane] * (f32::from(code) - f32::from(form.offset))
        })
    }
}

impl Unit for Staged {
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, quad: usize) -> S::I {
        simd.load_bytes(bytemuck::cast_ref(&self.codes[quad]))
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, group: usize) -> (S::F, S::F) {
        (simd.load(&self.scales[group][0].0), simd.load(&self.scales[group][1].0))
    }
}
