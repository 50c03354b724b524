//! A panel of a block type times inputs rounded to 8 bits: integer sums within a group, `f32` across groups.

use bytemuck::{Pod, Zeroable};

use super::panels::{BlockLayout, QUADS, UNIT, byte_mask};
use super::simd::{LANES, Simd};
use super::tile::STEP_BYTES;
use crate::DType;
use crate::blocks::{IQ4_LEVELS, Levels};

/// How far ahead of the current unit a panel is prefetched. Panels are contiguous, so this runs on into the next.
const PREFETCH_BYTES: usize = 2048;

/// [`UNIT`] inputs as signed bytes. Sums are negated, and are of the first half, the second half and the whole.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Rounded {
    halves: [[i32; 4]; 2],
    scale: f32,
    sums: [i32; 3],
    scaled_sums: [f32; 4],
}

#[inline(always)]
pub(super) fn round_inputs(values: &[f32], rounded: &mut [Rounded]) {
    // Adding this rounds to a whole number and leaves it in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    for (values, rounded) in values.as_chunks::<UNIT>().0.iter().zip(rounded) {
        // As integers, magnitudes order with NaN on top, so a NaN reaches the scale and is not lost.
        let largest = f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())));
        let (scale, inverse) = (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 });
        let (mut codes, mut sums) = ([0_i8; UNIT], [0; 3]);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        for (sum, half) in sums.iter_mut().zip(codes.as_chunks::<16>().0) {
            *sum = -half.iter().map(|&code| i32::from(code)).sum::<i32>();
        }
        sums[2] = sums[0] + sums[1];
        let scaled_sums = [scale * sums[0] as f32, scale * sums[1] as f32, scale * sums[2] as f32, 0.0];
        *rounded = Rounded { halves: bytemuck::cast(codes), scale, sums, scaled_sums };
    }
}

/// The panel's sixteen outputs for each of `rows`. `TYPE` indexes [`DType::ALL`].
#[inline(always)]
pub(super) fn multiply<S: Simd, const TYPE: usize, const ROWS: usize>(
    simd: S,
    panel: &[u8],
    rows: [&[Rounded]; ROWS],
) -> [S::F; ROWS] {
    let layout = const { BlockLayout::of(DType::ALL[TYPE]) };
    let (grid, unit_bytes) = (layout.grid, layout.grid.code_bits as usize * STEP_BYTES);
    let (units, groups_per_unit) = (grid.block_len / UNIT, UNIT / grid.group_len);
    let (max_code, offset) = match grid.levels {
        Levels::Offset(offset) if offset < 128 => ((1 << grid.code_bits) - 1, offset),
        _ => (255, if S::CENTERS_WIDE_CODES { 0 } else { 128 }),
    };
    for row in rows {
        assert!(row.len() == panel.len() / layout.bytes * units);
    }
    let mut sums = [simd.splat(0.0); ROWS];
    for (index, block) in panel.chunks_exact(layout.bytes).enumerate() {
        for line in 0..layout.codes.div_ceil(STEP_BYTES) {
            simd.prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES + line * STEP_BYTES));
        }
        let d = simd.widen_f16(field(block, 0));
        let dmin = if grid.has_mins() { simd.widen_f16(field(block, 2 * LANES)) } else { d };
        for unit in 0..units {
            let codes = unpack(simd, &layout, &block[layout.codes + unit * unit_bytes..][..unit_bytes]);
            for part in 0..groups_per_unit {
                let (scale, min) = group_scales(simd, &layout, block, unit * groups_per_unit + part, d, dmin);
                let which_sum = if groups_per_unit == 1 { 2 } else { part };
                for (sum, row) in sums.iter_mut().zip(rows) {
                    // SAFETY: every row has a unit for each of the panel's, as asserted.
                    let input = unsafe { row.get_unchecked(index * units + unit) };
                    let mut dot = match offset {
                        0 => simd.splat_int(0),
                        _ => simd.shift_left(simd.splat_int(input.sums[which_sum]), offset.ilog2()),
                    };
                    dot = simd.dot(dot, &codes[part], &input.halves[part], max_code);
                    if groups_per_unit == 1 {
                        dot = simd.dot(dot, &codes[1], &input.halves[1], max_code);
                    }
                    *sum = simd.mul_add(simd.to_float(dot), simd.mul(scale, simd.splat(input.scale)), *sum);
                    if grid.has_mins() {
                        *sum = simd.mul_add(min, simd.splat(input.scaled_sums[which_sum]), *sum);
                    }
                }
            }
        }
    }
    sums
}

#[inline(always)]
fn field<const LEN: usize>(bytes: &[u8], at: usize) -> &[u8; LEN] {
    bytes[at..].first_chunk().expect("the layout keeps every field inside its block")
}

/// A group's real scale and minimum.
#[inline(always)]
fn group_scales<S: Simd>(
    simd: S,
    layout: &BlockLayout,
    block: &[u8],
    group: usize,
    d: S::F,
    dmin: S::F,
) -> (S::F, S::F) {
    if layout.grid.groups() == 1 {
        return (d, dmin);
    }
    let mut scales = simd.widen_bytes(field(block, layout.scales + group * LANES));
    let mut mins = simd.widen_bytes(field(block, layout.mins + group * LANES));
    if layout.grid.has_mins() && layout.min_shift() > 0 {
        mins = simd.and(simd.shift_right(mins, layout.min_shift()), simd.splat_int(15));
        scales = simd.and(scales, simd.splat_int(15));
    }
    (simd.mul(d, simd.to_float(scales)), simd.mul(dmin, simd.to_float(mins)))
}

/// The IQ4 levels plus 128, which makes them codes like `q8_0`'s.
const IQ4_CODES: [u8; 16] = {
    let (mut codes, mut index) = ([0; 16], 0);
    while index < 16 {
        codes[index] = IQ4_LEVELS[index] as u8 ^ 0x80;
        index += 1;
    }
    codes
};

/// A unit's codes as unsigned bytes, by half and quad.
#[inline(always)]
fn unpack<S: Simd>(simd: S, layout: &BlockLayout, unit: &[u8]) -> [[S::I; 4]; 2] {
    for line in 0..unit.len() / STEP_BYTES {
        simd.prefetch(unit.as_ptr().wrapping_add(PREFETCH_BYTES + line * STEP_BYTES));
    }
    let mut halves = [[simd.splat_int(0); 4]; 2];
    for quad in 0..QUADS {
        let (vector, shift) = layout.place(quad, false);
        let low = simd.shift_right(simd.load_bytes(field(unit, vector * STEP_BYTES)), shift);
        let mut codes = simd.and(low, simd.splat_int(byte_mask(layout.low_bits) as i32));
        if layout.high_bits > 0 {
            let ((vector, shift), target) = (layout.place(quad, true), layout.low_bits as u32);
            let high = simd.load_bytes(field(unit, vector * STEP_BYTES));
            let high = if shift < target {
                simd.shift_left(high, target - shift)
            } else {
                simd.shift_right(high, shift - target)
            };
            codes = simd.or(codes, simd.and(high, simd.splat_int((byte_mask(layout.high_bits) << target) as i32)));
        }
        halves[quad / 4][quad % 4] =
            if matches!(layout.grid.levels, Levels::Iq4) { simd.lookup(&IQ4_CODES, codes) } else { codes };
    }
    halves
}
