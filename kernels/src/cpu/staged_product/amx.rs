//! The integer sums of a staged product on AMX. They are scaled and added as on any other processor.

use bytemuck::{Zeroable, cast, cast_ref};

use super::Part;
use crate::DType;
use crate::cpu::block_unit::{Form, Rounded, Unit};
use crate::cpu::simd::amx::Tile;
use crate::cpu::simd::avx512::Avx512Vnni;
use crate::cpu::simd::{Isa, LANES, Simd};
use crate::cpu::tile::Line;

/// A tile can be loaded only once the stores to it have ended, and the same goes for its sums. So a unit's inputs are
/// gathered a turn before its product, and its sums are scaled a turn after.
const TURNS: usize = 3;

/// Continues the sums of as many rows from `first` on as AMX is there for, and gives that count.
pub(super) fn multiply<const FORM: usize>(part: &mut Part, first: usize, sums: &mut [[Line; 2]]) -> usize {
    // With two groups in a unit, storing the tiles would take as long as VNNI's products.
    if const { Form::of::<Avx512Vnni>(DType::ALL[FORM]).groups > 1 } {
        return 0;
    }
    let (Isa::Amx(amx), sums @ [_, ..]) = (part.operands.isa, sums.as_chunks_mut::<LANES>().0) else { return 0 };
    let staged = part.staged.as_chunks::<2>().0;
    let simd = amx.vectors();
    let tiles = amx.configure();
    let mut inputs = [Tile::zeroed(); TURNS];
    let mut dots = [[Tile::zeroed(); 2]; TURNS];
    simd.enter(
        #[inline(always)]
        || {
            let form = const { Form::of::<Avx512Vnni>(DType::ALL[FORM]) };
            let units = staged.len();
            for (index, sums) in sums.iter_mut().enumerate() {
                let rows = part.operands.inputs::<LANES>(first + index * LANES, part.units.clone());
                let lines = part.ahead.lines(LANES);
                for turn in 0..units + TURNS - 1 {
                    if let Some(unit) = turn.checked_sub(1).filter(|&unit| unit < units) {
                        let [left, right] = &staged[unit];
                        let codes = [cast_ref(&left.codes), cast_ref(&right.codes)];
                        tiles.dot_bytes(&inputs[unit % TURNS], codes, &mut dots[unit % TURNS]);
                    }
                    if turn < units {
                        part.ahead.fetch(simd, lines, 2);
                        for (gathered, row) in inputs[turn % TURNS].0.iter_mut().zip(rows) {
                            *gathered = cast(row[turn]);
                        }
                    }
                    let Some(unit) = turn.checked_sub(2) else { continue };
                    let scales = [staged[unit][0].scales(simd, 0), staged[unit][1].scales(simd, 0)];
                    let inputs: &[Rounded; LANES] = cast_ref(&inputs[unit % TURNS]);
                    for (row, (input, sums)) in inputs.iter().zip(sums.iter_mut()).enumerate() {
                        let start = input.start(simd, form, 0);
                        for panel in 0..2 {
                            let dot = amx.add(start, simd.load_bytes(cast_ref(&dots[unit % TURNS][panel].0[row])));
                            input.add_to(simd, form, 0, dot, scales[panel], &mut sums[panel]);
                        }
                    }
                }
            }
        },
    );
    sums.len() * LANES
}
