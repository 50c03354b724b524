//! The best tail-biting path through one tile. The 256 states lie side by side in vectors of `i16`.

use bytemuck::{Pod, Zeroable, cast, cast_ref};

use crate::cpu::simd::{Simd, unrolled};
use crate::solver::{MOST_METRIC, TrellisSearch};
use crate::trellis::{STEPS, subset};

const STATES: usize = 256;
const IN_VECTOR: usize = 32;
/// More than any path of eight steps, after which every state is reached.
const UNREACHED: i16 = 8 * MOST_METRIC as i16 + 1;
/// State 0's metric is subtracted from all so often. Metrics then stay within 20 of the largest branches.
const RECENTRE_EVERY: usize = 4;
const _: () = assert!((16 + RECENTRE_EVERY as u32) * MOST_METRIC < i16::MAX as u32);

/// One step's metric for each subset.
pub(super) type Branch = [i16; 8];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Metrics([i16; STATES]);

/// For the first vector of states, the two bytes of a [`Branch`] that each takes if its subset is xored by the index.
const BRANCH_BYTES: [[u8; 2 * IN_VECTOR]; 8] = {
    let mut bytes = [[0; 2 * IN_VECTOR]; 8];
    let mut at = 0;
    while at < 8 * 2 * IN_VECTOR {
        let (other, byte) = (at / (2 * IN_VECTOR), at % (2 * IN_VECTOR));
        bytes[other][byte] = 2 * (subset(byte / 2) ^ other as u8) + byte as u8 % 2;
        at += 1;
    }
    bytes
};

/// Of each register.
pub(super) static SUBSETS: [u8; 2 * STATES] = {
    let mut subsets = [0; 2 * STATES];
    let mut register = 0;
    while register < subsets.len() {
        subsets[register] = subset(register);
        register += 1;
    }
    subsets
};

/// The metrics before every step. Tracing back from them is cheaper than recording each decision.
pub(super) struct Viterbi(Vec<Metrics>);

impl Viterbi {
    pub(super) fn new() -> Self {
        Self(vec![Metrics::zeroed(); STEPS + 1])
    }

    /// The register at each step: its latest nine path bits.
    pub(super) fn search<S: Simd>(
        &mut self,
        simd: S,
        branches: &[Branch; STEPS],
        search: &TrellisSearch,
    ) -> [u16; STEPS] {
        let overlap = search.overlap;
        let through = |seam: usize| {
            let mut registers = [0; STEPS];
            let before = (seam + STEPS - overlap) % STEPS;
            self.0[0].0.fill(0);
            self.forward(simd, branches, before, 2 * overlap);
            let ends = &self.0[2 * overlap].0;
            let least = ends.iter().copied().min();
            let best = ends.iter().position(|&metric| Some(metric) == least).unwrap_or(0);
            let state = self.trace(branches, before, overlap..2 * overlap, best, &mut registers);
            self.0[0].0.fill(UNREACHED);
            self.0[0].0[state] = 0;
            self.forward(simd, branches, seam, STEPS);
            self.trace(branches, seam, 0..STEPS, state, &mut registers);
            registers
        };
        let paths = (0..STEPS).step_by(STEPS / search.seams).map(through);
        paths.min_by_key(|registers| metric(branches, registers)).expect("there is a seam")
    }

    fn forward<S: Simd>(&mut self, simd: S, branches: &[Branch; STEPS], first: usize, steps: usize) {
        simd.enter(
            #[inline(always)]
            || {
                for step in 0..steps {
                    let [old, new] = &mut self.0[step..step + 2] else { unreachable!("two metrics") };
                    let offset = if step % RECENTRE_EVERY == 0 { old.0[0] } else { 0 };
                    let branch: [u8; 16] = cast(branches[(first + step) % STEPS].map(|metric| metric - offset));
                    let old = old.0.as_chunks().0;
                    let new = new.0.as_chunks_mut::<IN_VECTOR>().0;
                    unrolled!(vector < STATES / IN_VECTOR => {
                        let register = vector * IN_VECTOR;
                        let low = extend(simd, &old[vector], &branch, register);
                        let high = extend(simd, &old[vector + STATES / IN_VECTOR], &branch, register + STATES);
                        new[vector] = cast(simd.unload(simd.with_bits(simd.min_i16(low, high))));
                    });
                }
            },
        );
    }

    /// Goes back through some `steps` of a pass that began at `first`, and gives the state before them.
    fn trace(
        &self,
        branches: &[Branch; STEPS],
        first: usize,
        steps: std::ops::Range<usize>,
        last_state: usize,
        registers: &mut [u16; STEPS],
    ) -> usize {
        steps.rev().fold(last_state, |state, step| {
            let at = (first + step) % STEPS;
            let by = |register: usize| self.0[step].0[register >> 1] + branches[at][usize::from(SUBSETS[register] & 7)];
            let state = state % STATES;
            let register = state + STATES * usize::from(by(state + STATES) < by(state));
            registers[at] = register as u16;
            register >> 1
        })
    }
}

/// The metrics of a vector of registers from `first` on, which come in pairs from the states in `old`.
#[inline(always)]
fn extend<S: Simd>(simd: S, old: &[i16; IN_VECTOR / 2], branch: &[u8; 16], first: usize) -> S::I {
    let bytes = simd.load_bytes(cast_ref(&BRANCH_BYTES[usize::from(subset(first))]));
    simd.add_i16(simd.repeat_i16(old), simd.lookup(branch, bytes))
}

fn metric(branches: &[Branch; STEPS], registers: &[u16; STEPS]) -> i32 {
    let of_step = |(branch, &register): (&Branch, &u16)| i32::from(branch[usize::from(SUBSETS[usize::from(register)])]);
    branches.iter().zip(registers).map(of_step).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::{Isa, dispatch};
    use crate::{DType, Search};

    /// The least metric of a path that starts and ends in `state`, in wide integers.
    fn least_through(branches: &[Branch; STEPS], state: usize) -> i32 {
        let start: [i32; STATES] = std::array::from_fn(|other| if other == state { 0 } else { 1 << 28 });
        let step = |old: [i32; STATES], branch: &Branch| {
            let by = |register: usize| old[register >> 1] + i32::from(branch[usize::from(subset(register))]);
            std::array::from_fn(|state| by(state).min(by(state + STATES)))
        };
        branches.iter().fold(start, step)[state]
    }

    #[test]
    fn the_path_bites_its_tail_and_is_the_best_through_its_seam_even_with_the_largest_metrics() {
        let mut random = fastrand::Rng::with_seed(1);
        let search = TrellisSearch::new(DType::Trellis4, Search::Normal).unwrap();
        let most = MOST_METRIC as i16;
        for round in 0..60 {
            let mut metric_of = |subset| match round % 3 {
                0 => random.i16(0..=most),
                1 => most * i16::from(random.u8(..8) > 0),
                _ => most * i16::from(subset != round % 8),
            };
            let branches = [0; STEPS].map(|_| std::array::from_fn(&mut metric_of));
            for isa in Isa::available() {
                let path = dispatch!(isa, |simd| Viterbi::new().search(simd, &branches, &search));
                assert!((0..STEPS).all(|step| path[(step + 1) % STEPS] >> 1 == path[step] & 255), "{isa:?}");
                assert_eq!(metric(&branches, &path), least_through(&branches, usize::from(path[0] >> 1)), "{isa:?}");
            }
        }
    }
}
