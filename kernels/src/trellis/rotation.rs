//! The randomized Hadamard transform that makes a block's weights look normal. It is orthogonal, so rotating both a
//! row and the input keeps their product.

use super::{BLOCK_LEN, SHORT_RUN};

/// Column `c` of a block is negated if bit `c % 8` of byte `c / 8` is set. They are the SHA-256 of `qconv`.
pub const SIGNS: [u8; BLOCK_LEN / 8] = [
    0x66, 0x31, 0x44, 0x04, 0x4b, 0xb1, 0x96, 0xea, 0xfe, 0x30, 0x10, 0x28, 0x45, 0x20, 0x85, 0x2f, 0x9a, 0x76, 0xf7,
    0x66, 0x5a, 0x3d, 0xb0, 0xd6, 0x16, 0x72, 0xf0, 0xed, 0x2a, 0x56, 0x7b, 0x33,
];

/// The signs, over the root of the length that is rotated together: of a whole block, and of a short one.
static FACTORS: [[f32; BLOCK_LEN]; 2] = {
    let mut factors = [[0.0; BLOCK_LEN]; 2];
    let mut column = 0;
    while column < BLOCK_LEN {
        let sign = if SIGNS[column / 8] >> (column % 8) & 1 == 1 { -1.0 } else { 1.0 };
        (factors[0][column], factors[1][column]) = (sign / 16.0, sign / 8.0);
        column += 1;
    }
    factors
};

#[inline(always)]
fn factors(block_len: usize) -> &'static [f32; BLOCK_LEN] {
    &FACTORS[usize::from(block_len < BLOCK_LEN)]
}

#[inline(always)]
pub(crate) fn butterfly(low: &mut [f32], high: &mut [f32]) {
    for (low, high) in low.iter_mut().zip(high) {
        (*low, *high) = (*low + *high, *low - *high);
    }
}

#[inline(always)]
fn stage<const DISTANCE: usize>(block: &mut [f32]) {
    for [low, high] in block.as_chunks_mut::<DISTANCE>().0.as_chunks_mut().0 {
        butterfly(low, high);
    }
}

/// Multiplies a block, or each run of a short one, by Sylvester's matrix of ones and minus ones.
#[inline(always)]
pub(crate) fn hadamard(block: &mut [f32]) {
    // With constant lengths, the compiler vectorizes the stages within a register too.
    for run in block.as_chunks_mut::<SHORT_RUN>().0 {
        stage::<1>(run);
        stage::<2>(run);
        stage::<4>(run);
        stage::<8>(run);
        stage::<16>(run);
        stage::<32>(run);
    }
    if block.len() == BLOCK_LEN {
        stage::<64>(block);
        stage::<128>(block);
    }
}

#[inline(always)]
fn flip(block: &mut [f32]) {
    let factors = factors(block.len());
    block.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}

/// Of a row of weights or inputs, or of some of its blocks.
#[inline(always)]
pub fn rotate(row: &mut [f32]) {
    for block in row.chunks_mut(BLOCK_LEN) {
        flip(block);
        hadamard(block);
    }
}

pub fn unrotate(row: &mut [f32]) {
    for block in row.chunks_mut(BLOCK_LEN) {
        hadamard(block);
        flip(block);
    }
}

/// Turns the lower triangle of a Hessian into that of the rotated inputs. It overwrites some entries above it.
pub(crate) fn rotate_lower_triangle(square: &mut [f32], size: usize) {
    for (first, rows) in (0..).step_by(BLOCK_LEN).zip(square.chunks_mut(BLOCK_LEN * size)) {
        let count = rows.len() / size;
        let end = first + count;
        for row in 0..count {
            (0..row).for_each(|other| rows[other * size + first + row] = rows[row * size + first + other]);
        }
        for (row, factor) in rows.chunks_exact_mut(size).zip(factors(count)) {
            row[..end].iter_mut().for_each(|value| *value *= factor);
            rotate(&mut row[..end]);
        }
        let run = if count == BLOCK_LEN { BLOCK_LEN } else { SHORT_RUN };
        for distance in (0..run.ilog2()).map(|stage| 1 << stage) {
            for row in (0..count).filter(|row| row & distance == 0) {
                let (low, high) = rows[row * size..].split_at_mut(distance * size);
                butterfly(&mut low[..end], high);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotating_keeps_products_and_can_be_undone() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [64, 192, 256, 576] {
            let rows: [Vec<f32>; 2] = [0; 2].map(|_| (0..size).map(|_| f32::from(random.i8(..))).collect());
            let mut rotated = rows.clone();
            rotated.iter_mut().for_each(|row| rotate(row));
            let dot = |[a, b]: &[Vec<f32>; 2]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
            assert_eq!(dot(&rotated), dot(&rows));
            assert_ne!(rotated, rows);

            let outer = |row: &[f32]| Vec::from_iter((0..size * size).map(|at| row[at / size] * row[at % size]));
            let mut hessian = outer(&rows[0]);
            (0..size).for_each(|row| hessian[row * size..][row + 1..size].fill(f32::NAN));
            rotate_lower_triangle(&mut hessian, size);
            let entries = hessian.iter().zip(outer(&rotated[0])).enumerate();
            let mut lower = entries.filter(|(at, _)| at % size <= at / size);
            assert!(lower.all(|(_, (found, expected))| (found - expected).abs() < 0.1), "{size}");

            unrotate(&mut rotated[0]);
            assert_eq!(rotated[0], rows[0]);
        }
    }
}
