//! Plain arrays, for any processor. The compiler vectorizes what it can.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd, Width};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

/// An x86 processor that ends up here lacks the fused multiply-add, and imitating that is very slow.
#[cfg(not(test))]
#[inline(always)]
fn is_fused() -> bool {
    cfg!(target_arch = "aarch64")
}

#[cfg(test)]
fn is_fused() -> bool {
    cfg!(target_arch = "aarch64") || IMITATES_FMA.get()
}

#[cfg(test)]
thread_local! {
    /// So that plain arrays can be the standard for instruction sets with a fused multiply-add too.
    pub(crate) static IMITATES_FMA: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

type Floats = [f32; LANES];
type Ints = [i32; LANES];

/// Defines each method by its result in one lane.
macro_rules! lanewise {
    ($lane:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $kind),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

#[inline(always)]
fn by_halves(a: Ints, b: Ints, apply: impl Fn(i16, i16) -> i16) -> Ints {
    let [a, b]: [[i16; 2 * LANES]; 2] = bytemuck::cast([a, b]);
    bytemuck::cast::<[i16; 2 * LANES], _>(from_fn(|half| apply(a[half], b[half])))
}

impl Simd for Portable {
    type F = Floats;
    type I = Ints;

    const VECTORIZED: bool = false;
    const FLOAT_ROWS: usize = 2;
    const INTEGER_ROWS: usize = 1;
    const SIGNED_WIDE_CODES: bool = false;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline]
    fn splat_int(self, value: i32) -> Ints {
        [value; LANES]
    }

    lanewise! { lane;
        fn load(values: &Floats) -> Floats { values[lane] }
        fn unload(vector: Floats) -> Floats { vector[lane] }
        fn add(a: Floats, b: Floats) -> Floats { a[lane] + b[lane] }
        fn sub(a: Floats, b: Floats) -> Floats { a[lane] - b[lane] }
        fn mul(a: Floats, b: Floats) -> Floats { a[lane] * b[lane] }
        fn div(a: Floats, b: Floats) -> Floats { a[lane] / b[lane] }
        fn max(a: Floats, b: Floats) -> Floats { if a[lane] > b[lane] { a[lane] } else { b[lane] } }
        fn min(a: Floats, b: Floats) -> Floats { if a[lane] < b[lane] { a[lane] } else { b[lane] } }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats {
            if is_fused() { a[lane].mul_add(b[lane], c[lane]) } else { a[lane] * b[lane] + c[lane] }
        }
        fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
            if a[lane] < b[lane] { then[lane] } else { otherwise[lane] }
        }
        fn pick(table: &Floats, indices: Ints) -> Floats { table[indices[lane] as usize & 15] }

        fn load_bytes(bytes: &[u8; 64]) -> Ints { i32::from_le_bytes(bytes.as_chunks().0[lane]) }
        fn widen_bytes(bytes: &[u8; 16]) -> Ints { i32::from(bytes[lane] as i8) }
        fn widen_f16(bytes: &[u8; 32]) -> Floats { f16::from_le_bytes(bytes.as_chunks().0[lane]).to_f32() }
        fn and(a: Ints, b: Ints) -> Ints { a[lane] & b[lane] }
        fn xor(a: Ints, b: Ints) -> Ints { a[lane] ^ b[lane] }
        fn or(a: Ints, b: Ints) -> Ints { a[lane] | b[lane] }
        fn shift_left(a: Ints, bits: u32) -> Ints { a[lane] << bits }
        fn shift_right(a: Ints, bits: u32) -> Ints { (a[lane] as u32 >> bits) as i32 }
        fn to_float(a: Ints) -> Floats { a[lane] as f32 }
        fn to_bits(a: Floats) -> Ints { a[lane].to_bits() as i32 }
        fn with_bits(a: Ints) -> Floats { f32::from_bits(a[lane] as u32) }

        fn select_bytes(tops: Ints, clear: Ints, set: Ints) -> Ints {
            let mask = (tops[lane] >> 7 & 0x0101_0101).wrapping_mul(255);
            clear[lane] & !mask | set[lane] & mask
        }
        fn previous_lanes(a: Ints) -> Ints { a[(lane + LANES - 1) % LANES] }
        fn repeat_i16(values: &[i16; LANES]) -> Ints { bytemuck::cast([values[lane]; 2]) }
    }

    #[inline]
    fn add_i16(self, a: Ints, b: Ints) -> Ints {
        by_halves(a, b, i16::wrapping_add)
    }

    #[inline]
    fn min_i16(self, a: Ints, b: Ints) -> Ints {
        by_halves(a, b, i16::min)
    }

    #[inline(never)]
    fn lookup(self, table: &[u8; 16], indices: Ints) -> Ints {
        indices.map(|lane| i32::from_le_bytes(lane.to_le_bytes().map(|index| table[usize::from(index & 15)])))
    }

    #[inline(never)]
    fn dot_step(self, mut partial: Ints, codes: Ints, quad: i32, _width: Width) -> Ints {
        for (place, byte) in quad.to_le_bytes().into_iter().enumerate() {
            for (sum, codes) in partial.iter_mut().zip(codes) {
                *sum += (codes >> (8 * place) & 0xff) * i32::from(byte as i8);
            }
        }
        partial
    }
}
