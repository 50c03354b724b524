//! One number for each of sixteen rows, with operators. Rounding treats every row alike, so lanes never meet.

use std::ops::{Add, Div, Mul, Sub};

use crate::cpu::simd::{LANES, ROUNDER, Simd};

const F16_MAX: f32 = 65_504.0;
const F16_TINIEST: f32 = 1.0 / 16_777_216.0;
const F16_MIN_NORMAL: f32 = 1.0 / 16_384.0;

#[derive(Clone, Copy)]
pub(super) struct Lanes<S: Simd>(S, S::F);

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<S: Simd> $operator for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$method(self.1, other.1))
            }
        }

        impl<S: Simd> $operator<f32> for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.all(other))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub(super) fn load(simd: S, values: &[f32; LANES]) -> Self {
        Self(simd, simd.load(values))
    }

    #[inline(always)]
    pub(super) fn unload(self) -> [f32; LANES] {
        self.0.unload(self.1)
    }

    /// Whole numbers, cut to eight bits.
    #[inline(always)]
    pub(super) fn lowest_bytes(self) -> [u8; LANES] {
        self.unload().map(|value| (value + ROUNDER).to_bits() as u8)
    }

    /// `value` in every lane.
    #[inline(always)]
    pub(super) fn all(self, value: f32) -> Self {
        Self(self.0, self.0.splat(value))
    }

    #[inline(always)]
    pub(super) fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.mul_add(self.1, factor.1, addend.1))
    }

    #[inline(always)]
    pub(super) fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max(self.1, other.1))
    }

    #[inline(always)]
    pub(super) fn min(self, other: Self) -> Self {
        Self(self.0, self.0.min(self.1, other.1))
    }

    /// NaN becomes `low`.
    #[inline(always)]
    pub(super) fn clamp(self, low: f32, high: f32) -> Self {
        self.max(self.all(low)).min(self.all(high))
    }

    #[inline(always)]
    pub(super) fn abs(self) -> Self {
        self.max(self * -1.0)
    }

    /// `then` where `self < other`, else `otherwise`.
    #[inline(always)]
    pub(super) fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(self.0, self.0.if_less(self.1, other.1, then.1, otherwise.1))
    }

    /// The nearest whole number from `low` to `high`.
    #[inline(always)]
    pub(super) fn round_within(self, low: f32, high: f32) -> Self {
        self.clamp(low, high) + ROUNDER - ROUNDER
    }

    /// The entry of `table` named by a number from 0 to 15 that has had [`ROUNDER`] added.
    #[inline(always)]
    pub(super) fn pick(self, table: &[f32; LANES]) -> Self {
        Self(self.0, self.0.pick(table, self.0.to_bits(self.1)))
    }

    /// `1 / self`, or zero for zero.
    #[inline(always)]
    pub(super) fn inverse(self) -> Self {
        self.abs().if_less(self.all(f32::MIN_POSITIVE), self.all(0.0), self.all(1.0) / self)
    }

    /// The nearest finite `f16`, except that only zero gives zero: a tiny scale still serves a block, none does not.
    #[inline(always)]
    pub(super) fn nearest_f16(self) -> Self {
        let size = self.abs().clamp(F16_TINIEST, F16_MAX);
        // Veltkamp's splitting keeps 11 bits; and around 0.75 an `f32` is spaced as the subnormal `f16` are.
        let spread = size * 8193.0;
        let size = size.if_less(self.all(F16_MIN_NORMAL), size + 0.75 - 0.75, spread - (spread - size));
        let zero = self.all(0.0);
        self.if_less(zero, zero - size, zero.if_less(self, size, zero))
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::cpu::simd::{Isa, dispatch};

    #[test]
    fn nearest_f16_agrees_with_the_half_crate() {
        let mut random = fastrand::Rng::with_seed(1);
        for isa in Isa::available() {
            let nearest = |values| dispatch!(isa, |simd| Lanes::load(simd, &values).nearest_f16().unload());
            for _ in 0..2000 {
                let values = [0; LANES].map(|_| (random.f32() * 39.9 - 24.0).exp2() * [1.0, -1.0][random.usize(..2)]);
                for (value, found) in values.into_iter().zip(nearest(values)) {
                    assert_eq!(f16::from_f32(found).to_f32(), found);
                    assert_eq!((found - value).abs(), (f16::from_f32(value).to_f32() - value).abs(), "{value}");
                }
            }
            for (value, expected) in [(0.0, 0.0), (1e-20, F16_TINIEST), (-1e30, -F16_MAX), (f32::NAN, 0.0)] {
                assert_eq!(nearest([value; LANES]), [expected; LANES]);
            }
        }
    }
}
