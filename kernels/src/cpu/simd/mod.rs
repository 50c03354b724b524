//! Vectors of sixteen lanes on every processor, so that each kernel is written once and sums in one order.
//!
//! Holding a [`Simd`] value proves that the processor has its instructions. Kernels are `#[inline(always)]` functions
//! generic over it, entered through [`dispatch!`]. A closure inside one is compiled without those instructions unless
//! it is inlined, so hot loops avoid closures.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod portable;
#[cfg(target_arch = "x86_64")]
mod sse;

pub use isa::check_isa_cap;
pub(crate) use isa::{Isa, dispatch, dispatch_dots};
pub(crate) use portable::Portable;

pub(crate) const LANES: usize = 16;
/// Adding this to anything below 2²² rounds it to a whole number, which is left in the lowest bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// How large the codes of a dot product are. Without VNNI, x86 sums small ones in 16 bits, which is faster.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Width {
    /// Unsigned and below 128. The finished sum over the first two bytes of every quad must fit 16 bits, and so must
    /// that over the last two.
    Narrow,
    /// Unsigned and below 128.
    Medium,
    /// A whole byte, which is signed if [`Simd::SIGNED_WIDE_CODES`].
    Wide,
}

/// A loop over a constant count of at most eight, written out so that what it indexes can stay in registers. The
/// turns past the count are never compiled, and `identity` keeps the lints from judging them.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:expr) => {
        unrolled!($index < $count => $body; 0 1 2 3 4 5 6 7)
    };
    ($index:ident < $count:expr => $body:expr; $($value:literal)*) => {{$(
        if const { std::convert::identity::<usize>($value) < $count } {
            let $index: usize = std::convert::identity($value);
            $body;
        }
    )*}};
}
pub(crate) use unrolled;

/// Defines the proof that the processor has some features, and a function that compiles a kernel with the same ones.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! isa_token {
    ($name:ident, $is_detected:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            pub(crate) fn detect() -> Option<Self> {
                ($($is_detected!($feature))&&*).then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
        }
    };
}

/// Defines [`Simd::enter`] for an [`isa_token!`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! enter {
    () => {
        #[inline(always)]
        fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
            // SAFETY: `self` exists only where the instructions were detected.
            unsafe { Self::with_features(kernel) }
        }
    };
}

/// Defines methods whose bodies are a processor's own instructions.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` exists only where the instructions were detected, and loads read whole arrays.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {enter, isa_token, methods};

/// Defines a function that hides a running sum from the compiler, which would otherwise put off the additions and run
/// out of registers.
#[cfg(target_arch = "x86_64")]
macro_rules! settled {
    ($vector:ty, $class:ident, $feature:tt) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn settled(mut sum: $vector) -> $vector {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout($class) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
    };
}
#[cfg(target_arch = "x86_64")]
use settled;

/// What [`Simd::dot_start`] takes, from sums over the first two and the last two bytes of quads. On x86 they stay
/// apart, for [`Width::Narrow`].
#[inline(always)]
pub(crate) fn pack_sums(even: i32, odd: i32) -> i32 {
    if cfg!(target_arch = "x86_64") { even & 0xffff | odd << 16 } else { even + odd }
}

pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// Sixteen `f32`.
    type F: Copy;
    /// Sixteen `i32`, or four bytes in each lane.
    type I: Copy;

    /// Whether vectors are registers, so that large tiles pay.
    const VECTORIZED: bool = true;
    /// Whether 32 whole vectors fit in registers.
    const ROOMY: bool = false;
    /// The most rows whose sums stay in registers, in a tile of floats and in one of integers.
    const FLOAT_ROWS: usize = 6;
    const INTEGER_ROWS: usize = 4;
    /// Whether few rows should read several panels side by side. Memory then gives Zen 3 a third more, and Zen 5 a
    /// fifth less.
    const SEVERAL_STREAMS: bool = true;
    /// Whether [`dot_step`](Self::dot_step) takes wide codes as signed bytes.
    const SIGNED_WIDE_CODES: bool;

    /// Runs `kernel` in a function of its own that is compiled with these instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn load(self, values: &[f32; LANES]) -> Self::F;
    fn unload(self, vector: Self::F) -> [f32; LANES];
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once where the processor can.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `then` where `a < b`, else `otherwise`.
    fn if_less(self, a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F;
    /// The entries of `table` that the lowest four bits of `indices` name.
    fn pick(self, table: &[f32; LANES], indices: Self::I) -> Self::F;

    fn splat_int(self, value: i32) -> Self::I;
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::I;
    /// Sign-extends a byte into each lane.
    fn widen_bytes(self, bytes: &[u8; LANES]) -> Self::I;
    fn widen_f16(self, bytes: &[u8; 2 * LANES]) -> Self::F;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: u32) -> Self::I;
    /// Fills with zeros.
    fn shift_right(self, a: Self::I, bits: u32) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn to_bits(self, a: Self::F) -> Self::I;
    fn with_bits(self, a: Self::I) -> Self::F;
    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn lookup(self, table: &[u8; 16], indices: Self::I) -> Self::I;
    /// Byte by byte, `set` where the top bit of `tops` is set, else `clear`.
    fn select_bytes(self, tops: Self::I, clear: Self::I, set: Self::I) -> Self::I;
    /// Gives each lane the one before it, and the first the last.
    fn previous_lanes(self, a: Self::I) -> Self::I;
    /// Puts a value in both 16-bit halves of each lane.
    fn repeat_i16(self, values: &[i16; LANES]) -> Self::I;
    fn add_i16(self, a: Self::I, b: Self::I) -> Self::I;
    fn min_i16(self, a: Self::I, b: Self::I) -> Self::I;

    /// Adds to each lane of a dot product its four codes times the four signed bytes of `quad`, which are above -128.
    fn dot_step(self, partial: Self::I, codes: Self::I, quad: i32, width: Width) -> Self::I;

    /// A dot product that starts at `sums` from [`pack_sums`], doubled so many times.
    #[inline(always)]
    fn dot_start(self, sums: i32, doublings: u32, _width: Width) -> Self::I {
        let sum = if cfg!(target_arch = "x86_64") { (sums << 16 >> 16) + (sums >> 16) } else { sums };
        self.shift_left(self.splat_int(sum), doublings)
    }

    /// Each lane's finished dot product.
    #[inline(always)]
    fn dot_end(self, partial: Self::I, _width: Width) -> Self::I {
        partial
    }

    /// Adds to each lane its two `i16` times the two of `pair`.
    #[inline(always)]
    fn dot_pairs(self, sums: Self::I, pairs: Self::I, pair: i32) -> Self::I {
        let [mut sums, pairs]: [[i32; LANES]; 2] =
            [sums, pairs].map(|vector| bytemuck::cast(self.unload(self.with_bits(vector))));
        for (sum, lane) in sums.iter_mut().zip(pairs) {
            *sum = sum.wrapping_add((lane << 16 >> 16) * (pair << 16 >> 16)).wrapping_add((lane >> 16) * (pair >> 16));
        }
        self.load_bytes(bytemuck::cast_ref(&sums))
    }

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above, for every 64-bit Arm processor.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        let _ = address;
    }

    /// Loads up to sixteen values; the other lanes are zero.
    #[inline(always)]
    fn load_some(self, values: &[f32]) -> Self::F {
        if let Some(values) = values.first_chunk() {
            return self.load(values);
        }
        let mut padded = [0.0; LANES];
        padded[..values.len()].copy_from_slice(values);
        self.load(&padded)
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_some(self, vector: Self::F, values: &mut [f32]) {
        match values.first_chunk_mut() {
            Some(values) => *values = self.unload(vector),
            None => values.copy_from_slice(&self.unload(vector)[..values.len()]),
        }
    }

    /// The sum of the lanes, by halving.
    #[inline(always)]
    fn sum(self, vector: Self::F) -> f32 {
        let mut lanes = self.unload(vector);
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
        }
        lanes[0]
    }

    #[inline(always)]
    fn sum_of_squares(self, values: &[f32]) -> f32 {
        let mut squares = self.splat(0.0);
        for values in values.chunks(LANES) {
            let values = self.load_some(values);
            squares = self.mul_add(values, values, squares);
        }
        self.sum(squares)
    }

    /// Within 3e-7 relative from -87 to 88, constant above that, exactly 0 from -88 down, and NaN for NaN.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding this rounds to a whole number and leaves it, with the exponent's bias, in the lowest bits.
        const BIASED_ROUNDER: f32 = ROUNDER + 127.0;
        const LN2_HIGH: f32 = 355.0 / 512.0;
        const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let rounded = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(BIASED_ROUNDER));
        let doublings = self.sub(rounded, self.splat(BIASED_ROUNDER));
        let rest = self.mul_add(doublings, self.splat(-LN2_HIGH), x);
        let rest = self.mul_add(doublings, self.splat(-LN2_LOW), rest);
        let mut series = self.splat(1.0 / 5040.0);
        for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(term));
        }
        self.mul(series, self.with_bits(self.shift_left(self.to_bits(rounded), 23)))
    }

    /// `value * sigmoid(gate)`.
    #[inline(always)]
    fn gated(self, value: Self::F, gate: Self::F) -> Self::F {
        // The limit keeps the quotient from becoming subnormal, which is slow.
        let negated = self.min(self.splat(60.0), self.sub(self.splat(0.0), gate));
        self.div(value, self.add(self.splat(1.0), self.exp(negated)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_keeps_its_stated_bounds() {
        for isa in Isa::available() {
            let exp = |x: f32| dispatch!(isa, |simd| simd.unload(simd.exp(simd.splat(x)))[0]);
            for x in (-87_000..88_000).step_by(7).map(|x| x as f32 / 1000.0) {
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{isa:?} at {x}");
            }
            assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan() && exp(1e9).is_finite());
        }
    }
}
