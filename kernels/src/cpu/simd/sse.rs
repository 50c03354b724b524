//! Integers in four 128-bit registers, for x86 processors without AVX2. With AVX and F16C, floats are in two of 256.
//!
//! These processors have no fused multiply-add, so they round each twice. Imitating it in `f64` makes the block
//! products half as fast, and attention several times slower.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::{Floats, avx_floats, both};
use super::{LANES, Portable, Simd, Width, enter, isa_token, methods, settled};

isa_token!(Ssse3, is_x86_feature_detected: "ssse3");
isa_token!(Avx, is_x86_feature_detected: "avx", "f16c");

settled!(__m128i, xmm_reg, "sse2");

type Quarters = [__m128; 4];
type Ints = [__m128i; 4];

/// Applies an instruction to each quarter.
macro_rules! each {
    ($apply:ident($($vector:expr),*)) => {
        [$apply($($vector[0]),*), $apply($($vector[1]),*), $apply($($vector[2]),*), $apply($($vector[3]),*)]
    };
}

/// The methods that need only SSSE3, for floats of either type.
macro_rules! integers {
    ($floats:ty) => {
        methods! {
            fn pick(table: &[f32; LANES], indices: Ints) -> $floats {
                transmute::<[f32; LANES], $floats>(Portable.pick(table, transmute::<Ints, [i32; LANES]>(indices)))
            }
            fn splat_int(value: i32) -> Ints { [_mm_set1_epi32(value); 4] }
            fn load_bytes(bytes: &[u8; 64]) -> Ints { transmute::<[u8; 64], Ints>(*bytes) }
            fn and(a: Ints, b: Ints) -> Ints { each!(_mm_and_si128(a, b)) }
            fn xor(a: Ints, b: Ints) -> Ints { each!(_mm_xor_si128(a, b)) }
            fn or(a: Ints, b: Ints) -> Ints { each!(_mm_or_si128(a, b)) }
            fn shift_left(a: Ints, bits: u32) -> Ints { each!(_mm_sll_epi32(a, [_mm_cvtsi32_si128(bits as i32); 4])) }
            fn shift_right(a: Ints, bits: u32) -> Ints { each!(_mm_srl_epi32(a, [_mm_cvtsi32_si128(bits as i32); 4])) }
            fn to_bits(a: $floats) -> Ints { transmute::<$floats, Ints>(a) }
            fn with_bits(a: Ints) -> $floats { transmute::<Ints, $floats>(a) }

            fn lookup(table: &[u8; 16], indices: Ints) -> Ints {
                each!(_mm_shuffle_epi8([_mm_loadu_si128(table.as_ptr().cast()); 4], indices))
            }
            fn select_bytes(tops: Ints, clear: Ints, set: Ints) -> Ints {
                let is_set = each!(_mm_cmplt_epi8(tops, [_mm_setzero_si128(); 4]));
                each!(select(is_set, set, clear))
            }
            fn previous_lanes(a: Ints) -> Ints { each!(shift_in(a, [a[3], a[0], a[1], a[2]])) }
            fn repeat_i16(values: &[i16; LANES]) -> Ints {
                let values = transmute::<[i16; LANES], [__m128i; 2]>(*values);
                interleave(values, values)
            }
            fn add_i16(a: Ints, b: Ints) -> Ints { each!(_mm_add_epi16(a, b)) }
            fn min_i16(a: Ints, b: Ints) -> Ints { each!(_mm_min_epi16(a, b)) }

            // As with AVX2.
            fn dot_start(sums: i32, doublings: u32, width: Width) -> Ints {
                let sums = _mm_set1_epi32(sums);
                if width == Width::Narrow {
                    [_mm_sll_epi16(sums, _mm_cvtsi32_si128(doublings as i32)); 4]
                } else {
                    [_mm_madd_epi16(sums, _mm_set1_epi16(1 << doublings)); 4]
                }
            }
            fn dot_step(partial: Ints, codes: Ints, quad: i32, width: Width) -> Ints {
                each!(dot_step(partial, codes, [_mm_set1_epi32(quad); 4], [width; 4]))
            }
            fn dot_end(partial: Ints, width: Width) -> Ints {
                if width == Width::Narrow { each!(add_halves(partial)) } else { partial }
            }
            fn dot_pairs(sums: Ints, pairs: Ints, pair: i32) -> Ints {
                let sums = each!(_mm_add_epi32(sums, each!(_mm_madd_epi16(pairs, [_mm_set1_epi32(pair); 4]))));
                each!(settled(sums))
            }
        }
    };
}

impl Simd for Ssse3 {
    type F = Quarters;
    type I = Ints;

    const FLOAT_ROWS: usize = 2;
    const INTEGER_ROWS: usize = 1;
    const SIGNED_WIDE_CODES: bool = true;

    enter!();
    integers!(Quarters);
    methods! {
        fn splat(value: f32) -> Quarters { [_mm_set1_ps(value); 4] }
        fn load(values: &[f32; LANES]) -> Quarters { transmute::<[f32; LANES], Quarters>(*values) }
        fn unload(vector: Quarters) -> [f32; LANES] { transmute(vector) }
        fn add(a: Quarters, b: Quarters) -> Quarters { each!(_mm_add_ps(a, b)) }
        fn sub(a: Quarters, b: Quarters) -> Quarters { each!(_mm_sub_ps(a, b)) }
        fn mul(a: Quarters, b: Quarters) -> Quarters { each!(_mm_mul_ps(a, b)) }
        fn div(a: Quarters, b: Quarters) -> Quarters { each!(_mm_div_ps(a, b)) }
        fn mul_add(a: Quarters, b: Quarters, c: Quarters) -> Quarters { each!(_mm_add_ps(each!(_mm_mul_ps(a, b)), c)) }
        fn max(a: Quarters, b: Quarters) -> Quarters { each!(_mm_max_ps(a, b)) }
        fn min(a: Quarters, b: Quarters) -> Quarters { each!(_mm_min_ps(a, b)) }
        fn if_less(a: Quarters, b: Quarters, then: Quarters, otherwise: Quarters) -> Quarters {
            let [less, then, otherwise] = transmute::<[Quarters; 3], [Ints; 3]>([each!(_mm_cmplt_ps(a, b)), then, otherwise]);
            transmute::<Ints, Quarters>(each!(select(less, then, otherwise)))
        }
        fn widen_bytes(bytes: &[u8; 16]) -> Ints {
            let bytes = _mm_loadu_si128(bytes.as_ptr().cast());
            let doubled = [_mm_unpacklo_epi8(bytes, bytes), _mm_unpackhi_epi8(bytes, bytes)];
            let repeated = interleave(doubled, doubled);
            each!(_mm_sra_epi32(repeated, [_mm_cvtsi32_si128(24); 4]))
        }
        fn widen_f16(bytes: &[u8; 32]) -> Quarters {
            let tops = interleave([_mm_setzero_si128(); 2], transmute::<[u8; 32], [__m128i; 2]>(*bytes));
            each!(widen_f16(tops))
        }
        fn to_float(a: Ints) -> Quarters { each!(_mm_cvtepi32_ps(a)) }
    }
}

impl Simd for Avx {
    type F = Floats;
    type I = Ints;

    const INTEGER_ROWS: usize = 1;
    const SIGNED_WIDE_CODES: bool = true;

    enter!();
    integers!(Floats);
    avx_floats!();
    methods! {
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(_mm256_add_ps(both!(_mm256_mul_ps(a, b)), c)) }
        fn widen_bytes(bytes: &[u8; 16]) -> Ints {
            let quads = transmute::<[u8; 16], [i32; 4]>(*bytes);
            each!(_mm_cvtepi8_epi32(each!(_mm_cvtsi32_si128(quads))))
        }
        fn to_float(a: Ints) -> Floats { both!(_mm256_cvtepi32_ps(transmute::<Ints, [__m256i; 2]>(a))) }
    }
}

#[target_feature(enable = "ssse3")]
#[inline]
fn dot_step(partial: __m128i, codes: __m128i, quad: __m128i, width: Width) -> __m128i {
    settled(match width {
        Width::Narrow => _mm_add_epi16(partial, _mm_maddubs_epi16(codes, quad)),
        Width::Medium => _mm_add_epi32(partial, add_halves(_mm_maddubs_epi16(codes, quad))),
        Width::Wide => {
            _mm_add_epi32(partial, add_halves(_mm_maddubs_epi16(_mm_abs_epi8(codes), _mm_sign_epi8(quad, codes))))
        }
    })
}

/// Adds each lane's two 16-bit halves.
#[target_feature(enable = "sse2")]
#[inline]
fn add_halves(halves: __m128i) -> __m128i {
    _mm_madd_epi16(halves, _mm_set1_epi16(1))
}

#[target_feature(enable = "sse2")]
#[inline]
fn select(mask: __m128i, set: __m128i, clear: __m128i) -> __m128i {
    _mm_or_si128(_mm_and_si128(mask, set), _mm_andnot_si128(mask, clear))
}

/// Moves the lanes up by one, after the last of `before`.
#[target_feature(enable = "ssse3")]
#[inline]
fn shift_in(lanes: __m128i, before: __m128i) -> __m128i {
    _mm_alignr_epi8::<12>(lanes, before)
}

/// Makes each lane of a 16-bit word of `low` and one of `high`.
#[target_feature(enable = "sse2")]
#[inline]
fn interleave(low: [__m128i; 2], high: [__m128i; 2]) -> Ints {
    let [first, third] = both!(_mm_unpacklo_epi16(low, high));
    let [second, fourth] = both!(_mm_unpackhi_epi16(low, high));
    [first, second, third, fourth]
}

/// Of the upper half of each lane. It computes with no subnormal `f32`, which old processors take very long over.
#[target_feature(enable = "sse2")]
#[inline]
fn widen_f16(tops: __m128i) -> __m128 {
    let sign = _mm_and_si128(tops, _mm_set1_epi32(i32::MIN));
    let size = _mm_srli_epi32::<3>(_mm_xor_si128(tops, sign));
    // The exponents' biases differ by 112. Read as the other kind, a number only ever comes out too large.
    let normal = _mm_castsi128_ps(_mm_add_epi32(size, _mm_set1_epi32(112 << 23)));
    let least_normal = _mm_set1_epi32(113 << 23);
    let subnormal = _mm_sub_ps(_mm_castsi128_ps(_mm_add_epi32(size, least_normal)), _mm_castsi128_ps(least_normal));
    let not_finite = _mm_and_si128(_mm_cmpgt_epi32(size, _mm_set1_epi32((31 << 23) - 1)), _mm_set1_epi32(255 << 23));
    _mm_or_ps(_mm_min_ps(normal, subnormal), _mm_castsi128_ps(_mm_or_si128(sign, not_finite)))
}
