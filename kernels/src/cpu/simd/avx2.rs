//! AVX2 with FMA and F16C, with and without AVX-VNNI. A vector is a pair of registers.

use std::arch::x86_64::*;

use super::{LANES, Simd, Width, enter, isa_token, methods, settled};

isa_token!(Avx2, is_x86_feature_detected: "avx2", "fma", "f16c");
isa_token!(AvxVnni, is_x86_feature_detected: "avx2", "fma", "f16c", "avxvnni");

impl From<AvxVnni> for Avx2 {
    fn from(_: AvxVnni) -> Self {
        Self(())
    }
}

settled!(__m256i, ymm_reg, "avx2");

pub(super) type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Applies an instruction to the low halves and to the high halves.
macro_rules! both {
    ($instruction:ident($($pair:expr),*)) => { [$instruction($($pair[0]),*), $instruction($($pair[1]),*)] };
}

/// The methods that need only AVX and F16C.
macro_rules! avx_floats {
    () => {
        methods! {
            fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
            fn load(values: &[f32; LANES]) -> Floats { both!(_mm256_loadu_ps([values.as_ptr(), values[8..].as_ptr()])) }
            fn unload(vector: Floats) -> [f32; LANES] { std::mem::transmute(vector) }
            fn add(a: Floats, b: Floats) -> Floats { both!(_mm256_add_ps(a, b)) }
            fn sub(a: Floats, b: Floats) -> Floats { both!(_mm256_sub_ps(a, b)) }
            fn mul(a: Floats, b: Floats) -> Floats { both!(_mm256_mul_ps(a, b)) }
            fn div(a: Floats, b: Floats) -> Floats { both!(_mm256_div_ps(a, b)) }
            fn max(a: Floats, b: Floats) -> Floats { both!(_mm256_max_ps(a, b)) }
            fn min(a: Floats, b: Floats) -> Floats { both!(_mm256_min_ps(a, b)) }
            fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
                let less = [_mm256_cmp_ps::<_CMP_LT_OQ>(a[0], b[0]), _mm256_cmp_ps::<_CMP_LT_OQ>(a[1], b[1])];
                both!(_mm256_blendv_ps(otherwise, then, less))
            }
            fn widen_f16(bytes: &[u8; 32]) -> Floats {
                let halves = both!(_mm_loadu_si128([bytes.as_ptr().cast(), bytes[16..].as_ptr().cast()]));
                both!(_mm256_cvtph_ps(halves))
            }
        }
    };
}
pub(super) use {avx_floats, both};

/// The other methods, but for dot products.
macro_rules! avx2_vectors {
    () => { methods! {
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(_mm256_fmadd_ps(a, b, c)) }
        fn pick(table: &[f32; LANES], indices: Ints) -> Floats {
            let low = both!(_mm256_permutevar8x32_ps([_mm256_loadu_ps(table.as_ptr()); 2], indices));
            let high = both!(_mm256_permutevar8x32_ps([_mm256_loadu_ps(table[8..].as_ptr()); 2], indices));
            let is_high = both!(_mm256_sllv_epi32(indices, [_mm256_set1_epi32(28); 2]));
            both!(_mm256_blendv_ps(low, high, both!(_mm256_castsi256_ps(is_high))))
        }

        fn splat_int(value: i32) -> Ints { [_mm256_set1_epi32(value); 2] }
        fn load_bytes(bytes: &[u8; 64]) -> Ints {
            both!(_mm256_loadu_si256([bytes.as_ptr().cast(), bytes[32..].as_ptr().cast()]))
        }
        fn widen_bytes(bytes: &[u8; 16]) -> Ints {
            let halves = both!(_mm_loadl_epi64([bytes.as_ptr().cast(), bytes[8..].as_ptr().cast()]));
            both!(_mm256_cvtepi8_epi32(halves))
        }
        fn and(a: Ints, b: Ints) -> Ints { both!(_mm256_and_si256(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { both!(_mm256_xor_si256(a, b)) }
        fn or(a: Ints, b: Ints) -> Ints { both!(_mm256_or_si256(a, b)) }
        fn shift_left(a: Ints, bits: u32) -> Ints { both!(_mm256_sllv_epi32(a, [_mm256_set1_epi32(bits as i32); 2])) }
        fn shift_right(a: Ints, bits: u32) -> Ints { both!(_mm256_srlv_epi32(a, [_mm256_set1_epi32(bits as i32); 2])) }
        fn to_float(a: Ints) -> Floats { both!(_mm256_cvtepi32_ps(a)) }
        fn to_bits(a: Floats) -> Ints { both!(_mm256_castps_si256(a)) }
        fn with_bits(a: Ints) -> Floats { both!(_mm256_castsi256_ps(a)) }

        fn lookup(table: &[u8; 16], indices: Ints) -> Ints {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            both!(_mm256_shuffle_epi8([table; 2], indices))
        }
        fn select_bytes(tops: Ints, clear: Ints, set: Ints) -> Ints { both!(_mm256_blendv_epi8(clear, set, tops)) }
        fn previous_lanes(a: Ints) -> Ints {
            let [low, high] = both!(_mm256_permutevar8x32_epi32(a, [_mm256_setr_epi32(7, 0, 1, 2, 3, 4, 5, 6); 2]));
            [_mm256_blend_epi32::<1>(low, high), _mm256_blend_epi32::<1>(high, low)]
        }
        fn repeat_i16(values: &[i16; LANES]) -> Ints {
            let halves = both!(_mm_loadu_si128([values.as_ptr().cast(), values[8..].as_ptr().cast()]));
            let twice = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(0x0202_0202));
            let bytes = _mm256_add_epi32(twice, _mm256_set1_epi32(0x0100_0100));
            both!(_mm256_shuffle_epi8(both!(_mm256_broadcastsi128_si256(halves)), [bytes; 2]))
        }
        fn add_i16(a: Ints, b: Ints) -> Ints { both!(_mm256_add_epi16(a, b)) }
        fn min_i16(a: Ints, b: Ints) -> Ints { both!(_mm256_min_epi16(a, b)) }
    } };
}

impl Simd for Avx2 {
    type F = Floats;
    type I = Ints;

    const SIGNED_WIDE_CODES: bool = true;

    enter!();
    avx_floats!();
    avx2_vectors!();
    methods! {
        // For narrow codes each lane is two 16-bit sums, which may wrap on the way. The others take one 32-bit sum.
        fn dot_start(sums: i32, doublings: u32, width: Width) -> Ints {
            let sums = _mm256_set1_epi32(sums);
            if width == Width::Narrow {
                [_mm256_sll_epi16(sums, _mm_cvtsi32_si128(doublings as i32)); 2]
            } else {
                [_mm256_madd_epi16(sums, _mm256_set1_epi16(1 << doublings)); 2]
            }
        }
        fn dot_step(partial: Ints, codes: Ints, quad: i32, width: Width) -> Ints {
            let quad = [_mm256_set1_epi32(quad); 2];
            let sum = match width {
                Width::Narrow => both!(_mm256_add_epi16(partial, both!(_mm256_maddubs_epi16(codes, quad)))),
                Width::Medium => both!(_mm256_add_epi32(partial, add_halves(both!(_mm256_maddubs_epi16(codes, quad))))),
                Width::Wide => {
                    // A pair of full-range products would saturate, so the code's sign moves to the input.
                    let sizes = both!(_mm256_abs_epi8(codes));
                    let quad = both!(_mm256_sign_epi8(quad, codes));
                    both!(_mm256_add_epi32(partial, add_halves(both!(_mm256_maddubs_epi16(sizes, quad)))))
                }
            };
            both!(settled(sum))
        }
        fn dot_end(partial: Ints, width: Width) -> Ints {
            if width == Width::Narrow { add_halves(partial) } else { partial }
        }
        fn dot_pairs(sums: Ints, pairs: Ints, pair: i32) -> Ints {
            let sums = both!(_mm256_add_epi32(sums, both!(_mm256_madd_epi16(pairs, [_mm256_set1_epi32(pair); 2]))));
            both!(settled(sums))
        }
    }
}

impl Simd for AvxVnni {
    type F = Floats;
    type I = Ints;

    const SIGNED_WIDE_CODES: bool = false;

    enter!();
    avx_floats!();
    avx2_vectors!();
    methods! {
        fn dot_start(sums: i32, doublings: u32, _width: Width) -> Ints {
            [_mm256_madd_epi16(_mm256_set1_epi32(sums), _mm256_set1_epi16(1 << doublings)); 2]
        }
        fn dot_step(partial: Ints, codes: Ints, quad: i32, _width: Width) -> Ints {
            both!(_mm256_dpbusd_avx_epi32(partial, codes, [_mm256_set1_epi32(quad); 2]))
        }
        fn dot_pairs(sums: Ints, pairs: Ints, pair: i32) -> Ints {
            both!(_mm256_dpwssd_avx_epi32(sums, pairs, [_mm256_set1_epi32(pair); 2]))
        }
    }
}

/// Adds each lane's two 16-bit halves.
#[target_feature(enable = "avx2")]
#[inline]
fn add_halves(halves: Ints) -> Ints {
    both!(_mm256_madd_epi16(halves, [_mm256_set1_epi16(1); 2]))
}
