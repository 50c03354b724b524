//! One unit of a block panel times inputs rounded to 8 bits: integer sums within a group, `f32` across groups.

use bytemuck::{Pod, Zeroable};

use super::simd::{LANES, Portable, ROUNDER, Simd, Width, pack_sums, unrolled};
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
    /// From [`pack_sums`].
    sums: [i32; 3],
    scaled_sums: [f32; 4],
}

#[inline(always)]
pub(super) fn round_inputs<S: Simd>(_simd: S, values: &[f32], rounded: &mut [Rounded]) {
    for (values, rounded) in values.as_chunks::<UNIT>().0.iter().zip(rounded) {
        *rounded = Rounded::new(values, largest_magnitude(values));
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
            *rounded = Rounded::new(&std::array::from_fn(|at| values[at % 4 * QUADS + at / 4]), largest);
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
    fn new(values: &[f32; UNIT], largest: f32) -> Self {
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
        let sums = parts.map(|(even, odd)| pack_sums(even, odd));
        Self { quads: bytemuck::cast(codes), scale, sums, scaled_sums: [first, second, whole, 0.0] }
    }

    /// Where the dot product with one of a unit's groups starts, which takes the codes' offset away.
    #[inline(always)]
    pub(super) fn start<S: Simd>(&self, simd: S, form: Form, group: usize) -> S::I {
        match form.offset {
            0 => simd.splat_int(0),
            offset => simd.dot_start(self.sums[form.which_sum(group)], offset.ilog2(), form.width),
        }
    }

    /// Adds the finished dot product with a group, which has this scale and minimum, to `sum`.
    #[inline(always)]
    pub(super) fn add_to<S: Simd>(
        &self,
        simd: S,
        form: Form,
        group: usize,
        dot: S::I,
        (scale, min): (S::F, S::F),
        sum: &mut Line,
    ) {
        let mut total = simd.mul_add(simd.to_float(dot), simd.mul(scale, simd.splat(self.scale)), simd.load(&sum.0));
        if form.has_mins {
            total = simd.mul_add(min, simd.splat(self.scaled_sums[form.which_sum(group)]), total);
        }
        sum.0 = simd.unload(total);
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
}

impl Form {
    pub(super) const fn of<S: Simd>(dtype: DType) -> Self {
        let (width, offset) = match (dtype.grid(), largest(levels(dtype))) {
            // Their inputs are rounded to suit.
            _ if has_narrow_inputs(dtype) => (Width::Narrow, 64),
            (Some(Grid { levels: Levels::Offset(0), code_bits: 5, .. }), _) => (Width::Narrow, 16),
            (Some(Grid { levels: Levels::Offset(offset @ ..128), .. }), _) => (Width::Narrow, offset),
            (_, ..16) => (Width::Narrow, 16),
            (_, 16..64) => (Width::Medium, 64),
            _ => (Width::Wide, if S::SIGNED_WIDE_CODES { 0 } else { 128 }),
        };
        let has_mins = matches!(dtype.grid(), Some(grid) if grid.has_mins());
        Self { groups: UNIT.div_ceil(dtype.group_len()), has_mins, width, offset }
    }

    /// For a type with a table of levels, what [`Simd::dot_step`] takes for each.
    pub(super) const fn table<S: Simd>(dtype: DType) -> [u8; 16] {
        let mut table = [0; 16];
        let mut code = 0;
        while code < table.len() {
            table[code] = Self::of::<S>(dtype).offset.wrapping_add_signed(levels(dtype)[code]);
            code += 1;
        }
        table
    }

    /// The first block type with the same form, so that the two can share compiled code. Both index [`DType::ALL`].
    pub(super) const fn first_like(dtype: usize) -> usize {
        let form = Self::of::<Portable>(DType::ALL[dtype]);
        let mut first = 0;
        while !(DType::ALL[first].is_quantized() && form.equals(Self::of::<Portable>(DType::ALL[first]))) {
            first += 1;
        }
        first
    }

    const fn equals(self, other: Self) -> bool {
        let same_codes = self.width as u8 == other.width as u8 && self.offset == other.offset;
        self.groups == other.groups && self.has_mins == other.has_mins && same_codes
    }

    /// Of a [`Rounded`] input.
    #[inline(always)]
    fn which_sum(self, group: usize) -> usize {
        if self.groups == 1 { 2 } else { group }
    }
}

const fn levels(dtype: DType) -> [i8; 16] {
    if let Some(levels) = dtype.level_table() { levels } else { [i8::MIN; 16] }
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

/// Adds to `sums[row][panel]` the product of that row's inputs with that panel's unit, whose form is that of `TYPE`.
#[inline(always)]
pub(super) fn accumulate<S: Simd, const TYPE: usize, const ROWS: usize, const PANELS: usize>(
    simd: S,
    units: &[impl Unit; PANELS],
    inputs: [&Rounded; ROWS],
    sums: &mut [[Line; PANELS]; ROWS],
) {
    let form = const { Form::of::<S>(DType::ALL[TYPE]) };
    unrolled!(group < Form::of::<S>(DType::ALL[TYPE]).groups => {
        let mut partials = [[simd.splat_int(0); ROWS]; PANELS];
        for partials in &mut partials {
            for row in 0..ROWS {
                partials[row] = inputs[row].start(simd, form, group);
            }
        }
        unrolled!(quad < QUADS / Form::of::<S>(DType::ALL[TYPE]).groups => {
            step::<S, TYPE, ROWS, PANELS>(simd, units, inputs, group * QUADS / 2 + quad, &mut partials);
        });
        for panel in 0..PANELS {
            let scales = units[panel].scales(simd, group);
            for row in 0..ROWS {
                let dot = simd.dot_end(partials[panel][row], form.width);
                inputs[row].add_to(simd, form, group, dot, scales, &mut sums[row][panel]);
            }
        }
    }; 0 1);
}

#[inline(always)]
fn step<S: Simd, const TYPE: usize, const ROWS: usize, const PANELS: usize>(
    simd: S,
    units: &[impl Unit; PANELS],
    inputs: [&Rounded; ROWS],
    quad: usize,
    partials: &mut [[S::I; ROWS]; PANELS],
) {
    let width = const { Form::of::<S>(DType::ALL[TYPE]).width };
    for panel in 0..PANELS {
        let codes = units[panel].codes(simd, quad);
        let partials = &mut partials[panel];
        for row in 0..ROWS {
            partials[row] = simd.dot_step(partials[row], codes, inputs[row].quads[quad], width);
        }
    }
}

/// A unit that was unpacked once for many rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Staged {
    pub(super) codes: [Line; QUADS],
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

/// # Safety
/// Every row reaches `index`.
#[inline(always)]
pub(super) unsafe fn units_at<'a, const ROWS: usize>(
    rows: &[&'a [Rounded]; ROWS],
    index: usize,
) -> [&'a Rounded; ROWS] {
    // SAFETY: the caller's promise.
    std::array::from_fn(|row| unsafe { rows[row].get_unchecked(index) })
}
