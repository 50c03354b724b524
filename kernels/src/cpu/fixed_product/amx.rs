//! The fixed-point product on AMX, which has no 16-bit integers: the products of their bytes add up to the same sums.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_mut, cast_ref};

use super::{Int16Run, Operand, Rounded, Sums, add_scaled};
use crate::cpu::simd::amx::{Amx, SplitTerms, Tile};
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::tile::TILE_PANELS;

impl Int16Run {
    /// Turns the pairs into [`SplitTerms`]. A left factor has its lanes as the rows of its tiles.
    #[inline(always)]
    pub(super) fn split<S: Simd>(&mut self, simd: S, is_left: bool) {
        let low_bytes = simd.splat_int(0x00ff_00ff);
        for [low, high] in cast_mut::<_, SplitTerms>(&mut self.pairs) {
            // The terms of a sum may come in any order, as long as both factors have the same.
            for (low, high) in low.0.iter_mut().zip(&mut high.0) {
                let early = simd.load_bytes(cast_ref(low));
                let late = simd.load_bytes(cast_ref(high));
                // Swaps the high bytes of the one with the low bytes of the other.
                let differences = simd.and(simd.xor(simd.shift_right(early, 8), late), low_bytes);
                *low = cast(simd.unload(simd.with_bits(simd.xor(early, simd.shift_left(differences, 8)))));
                *high = cast(simd.unload(simd.with_bits(simd.xor(late, differences))));
            }
            for tile in [low, high].into_iter().filter(|_| is_left) {
                tile.0 = std::array::from_fn(|row| std::array::from_fn(|column| tile.0[column][row]));
            }
        }
    }
}

/// As [`super::multiply`], for a left factor that was split.
pub(super) fn multiply(amx: Amx, left: &Rounded, top: usize, right: Operand, columns: Range<usize>, sums: &mut Sums) {
    let simd = amx.vectors();
    let tiles = amx.configure();
    let mut staged = [Int16Run::zeroed(); TILE_PANELS];
    let staged = &mut staged[..columns.len().div_ceil(LANES)];
    let mut dots = [[Tile::zeroed(); 3]; TILE_PANELS];
    simd.enter(
        #[inline(always)]
        || {
            for (run, panels) in left.runs.chunks_exact(left.rows.div_ceil(LANES)).enumerate() {
                for (index, staged) in staged.iter_mut().enumerate() {
                    staged.round(simd, right, columns.start / LANES + index, run);
                    staged.split(simd, false);
                }
                for (rows, sums) in panels[top..].iter().zip(sums.as_chunks_mut::<LANES>().0) {
                    // All panels first, so that their tiles are stored by the time they are read.
                    for (staged, dots) in staged.iter().zip(&mut dots) {
                        tiles.dot_split(cast_ref(&rows.pairs), cast_ref(&staged.pairs), dots);
                    }
                    for (panel, (staged, [low, middle, high])) in staged.iter().zip(&dots).enumerate() {
                        for (row, sums) in sums.iter_mut().enumerate() {
                            let mut dot = simd.load_bytes(cast_ref(&high.0[row]));
                            for part in [middle, low] {
                                dot = amx.add(simd.shift_left(dot, 8), simd.load_bytes(cast_ref(&part.0[row])));
                            }
                            add_scaled(simd, dot, rows.scales[row], staged, &mut sums[panel]);
                        }
                    }
                }
            }
        },
    );
}
