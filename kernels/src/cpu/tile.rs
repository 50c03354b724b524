//! The register tile behind every float product: linear layers, attention and general matrix products.

use super::simd::{LANES, Simd};
use crate::DType;

/// The float types, as the constant `TYPE` of a kernel.
pub(super) const F32: usize = DType::F32 as usize;
pub(super) const BF16: usize = DType::Bf16 as usize;
pub(super) const F16: usize = DType::F16 as usize;

/// Bytes of one step of a panel: an `f32` in each lane, or two consecutive columns. Those share each lane in bf16, and
/// follow one another in `f16`.
pub(super) const STEP_BYTES: usize = 4 * LANES;

/// The most rows, and the most panels, that one tile takes.
pub(super) const TILE_ROWS: usize = 6;
pub(super) const TILE_PANELS: usize = 4;

/// Columns in a step.
pub(super) const fn per_step(dtype: usize) -> usize {
    if dtype == F32 { 1 } else { 2 }
}

/// A step's only column, or its first or second.
#[inline(always)]
fn column<S: Simd, const TYPE: usize>(simd: S, step: &[u8; STEP_BYTES], part: usize) -> S::F {
    let bits = simd.load_bytes(step);
    match (TYPE, part) {
        (F32, _) => simd.with_bits(bits),
        (BF16, 0) => simd.with_bits(simd.shift_left(bits, 16)),
        (BF16, _) => simd.with_bits(simd.and(bits, simd.splat_int(-1 << 16))),
        _ => simd.widen_f16(&step.as_chunks().0[part]),
    }
}

/// Fills `lines` with the first columns of `steps`.
#[inline(always)]
pub(super) fn widen<S: Simd, const TYPE: usize>(simd: S, steps: &[u8], lines: &mut [Line]) {
    for (step, lines) in steps.as_chunks().0.iter().zip(lines.chunks_exact_mut(per_step(TYPE))) {
        for (part, line) in lines.iter_mut().enumerate() {
            line.0 = simd.unload(column::<S, TYPE>(simd, step, part));
        }
    }
}

/// Adds to `sums[row][panel]` the products of that row with that panel's sixteen lanes, one column after another.
///
/// A row's columns are `stride` apart. The first panel's length sets the number of columns, and as many bytes are
/// prefetched from each address `ahead`.
#[inline(always)]
pub(super) fn accumulate<S: Simd, const TYPE: usize, const ROWS: usize, const PANELS: usize>(
    simd: S,
    rows: [&[f32]; ROWS],
    stride: usize,
    panels: [&[u8]; PANELS],
    ahead: &[*const u8],
    sums: &mut [[S::F; PANELS]; ROWS],
) {
    let steps = panels[0].len() / STEP_BYTES;
    let per_step = per_step(TYPE);
    for row in rows {
        assert!(row.len() > (steps * per_step - 1) * stride);
    }
    for panel in panels {
        assert!(panel.len() == steps * STEP_BYTES);
    }
    for step in 0..steps {
        for start in ahead {
            simd.prefetch(start.wrapping_add(step * STEP_BYTES));
        }
        for part in 0..per_step {
            let mut weights = [simd.splat(0.0); PANELS];
            for (weights, panel) in weights.iter_mut().zip(panels) {
                // SAFETY: every panel has `steps` steps, as asserted.
                *weights = column::<S, TYPE>(simd, unsafe { &*panel.as_ptr().add(step * STEP_BYTES).cast() }, part);
            }
            for (sums, row) in sums.iter_mut().zip(rows) {
                // SAFETY: every row reaches the last column, as asserted.
                let input = simd.splat(unsafe { *row.get_unchecked((step * per_step + part) * stride) });
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = simd.mul_add(input, weights, *sum);
                }
            }
        }
    }
}

/// Writes a tile into `lines`, whose rows are `stride` apart.
#[inline(always)]
pub(super) fn store<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: [[S::F; PANELS]; ROWS],
    lines: &mut [Line],
    stride: usize,
) {
    for (row, sums) in sums.iter().enumerate() {
        for (line, sum) in lines[row * stride..][..PANELS].iter_mut().zip(sums) {
            line.0 = simd.unload(*sum);
        }
    }
}

/// A product that can be computed one tile at a time.
pub(super) trait Tiled {
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(&mut self, simd: S, row: usize, panel: usize);
}

/// Covers `rows` by `panels` with the largest tiles that fit, keeping to the same panels for as long as it can.
#[inline(always)]
pub(super) fn cover<S: Simd>(simd: S, rows: usize, panels: usize, product: &mut impl Tiled) {
    let mut panel = 0;
    while const { S::ROOMY } && panel + TILE_PANELS <= panels {
        cover_rows::<S, TILE_PANELS>(simd, rows, panel, product);
        panel += TILE_PANELS;
    }
    // One row has room for more panels, and too few sums to hide their latency without them.
    while const { S::FLOAT_ROWS >= TILE_PANELS } && rows == 1 && panel + TILE_PANELS <= panels {
        run::<S, 1, TILE_PANELS>(simd, 0, panel, product);
        panel += TILE_PANELS;
    }
    for panel in panel..panels {
        cover_rows::<S, 1>(simd, rows, panel, product);
    }
}

#[inline(always)]
fn cover_rows<S: Simd, const PANELS: usize>(simd: S, rows: usize, panel: usize, product: &mut impl Tiled) {
    let mut row = 0;
    while row < rows {
        row += match rows - row {
            TILE_ROWS.. if const { S::FLOAT_ROWS >= TILE_ROWS } => {
                run::<S, TILE_ROWS, PANELS>(simd, row, panel, product)
            }
            4.. if const { S::FLOAT_ROWS >= 4 } => run::<S, 4, PANELS>(simd, row, panel, product),
            2.. => run::<S, 2, PANELS>(simd, row, panel, product),
            _ => run::<S, 1, PANELS>(simd, row, panel, product),
        };
    }
}

/// A function per tile shape keeps each one's sums in registers.
#[inline(always)]
fn run<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    row: usize,
    panel: usize,
    product: &mut impl Tiled,
) -> usize {
    simd.enter(
        #[inline(always)]
        || product.tile::<S, ROWS, PANELS>(simd, row, panel),
    );
    ROWS
}

/// Sixteen values on a cache line of their own.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line(pub(super) [f32; LANES]);
