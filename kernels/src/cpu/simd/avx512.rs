//! AVX-512, with and without VNNI.

use std::arch::x86_64::*;

use super::{LANES, Simd, Width, enter, isa_token, methods, settled};

isa_token!(Avx512, is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl");
isa_token!(Avx512Vnni, is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");

impl From<Avx512Vnni> for Avx512 {
    fn from(_: Avx512Vnni) -> Self {
        Self(())
    }
}

settled!(__m512i, zmm_reg, "avx512f");

/// Every method but the dot products.
macro_rules! vectors {
    () => {
        methods! {
            fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
            fn load(values: &[f32; LANES]) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
            fn unload(vector: __m512) -> [f32; LANES] { std::mem::transmute(vector) }
            fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
            fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
            fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
            fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
            fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
            fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
            fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
            fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
                _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
            }
            fn pick(table: &[f32; LANES], indices: __m512i) -> __m512 {
                _mm512_permutexvar_ps(indices, _mm512_loadu_ps(table.as_ptr()))
            }

            fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
            fn load_bytes(bytes: &[u8; 64]) -> __m512i { _mm512_loadu_si512(bytes.as_ptr().cast()) }
            fn widen_bytes(bytes: &[u8; 16]) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())) }
            fn widen_f16(bytes: &[u8; 32]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast())) }
            fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
            fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
            fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
            fn shift_left(a: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
            fn shift_right(a: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
            fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
            fn to_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
            fn with_bits(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }

            fn lookup(table: &[u8; 16], indices: __m512i) -> __m512i {
                _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
            }
            fn select_bytes(tops: __m512i, clear: __m512i, set: __m512i) -> __m512i {
                _mm512_mask_blend_epi8(_mm512_movepi8_mask(tops), clear, set)
            }
            fn previous_lanes(a: __m512i) -> __m512i { _mm512_alignr_epi32::<15>(a, a) }
            fn repeat_i16(values: &[i16; LANES]) -> __m512i {
                let low = _mm512_cvtepu16_epi32(_mm256_loadu_si256(values.as_ptr().cast()));
                _mm512_or_si512(low, _mm512_slli_epi32::<16>(low))
            }
            fn add_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
            fn min_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_min_epi16(a, b) }
        }
    };
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;

    const ROOMY: bool = true;
    const SEVERAL_STREAMS: bool = false;
    const SIGNED_WIDE_CODES: bool = true;

    enter!();
    vectors!();
    // As with AVX2.
    methods! {
        fn dot_start(sums: i32, doublings: u32, width: Width) -> __m512i {
            let sums = _mm512_set1_epi32(sums);
            if width == Width::Narrow {
                _mm512_sll_epi16(sums, _mm_cvtsi32_si128(doublings as i32))
            } else {
                _mm512_madd_epi16(sums, _mm512_set1_epi16(1 << doublings))
            }
        }
        fn dot_step(partial: __m512i, codes: __m512i, quad: i32, width: Width) -> __m512i {
            let quad = _mm512_set1_epi32(quad);
            settled(match width {
                Width::Narrow => _mm512_add_epi16(partial, _mm512_maddubs_epi16(codes, quad)),
                Width::Medium => _mm512_add_epi32(partial, add_halves(_mm512_maddubs_epi16(codes, quad))),
                Width::Wide => {
                    let quad = _mm512_mask_sub_epi8(quad, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), quad);
                    _mm512_add_epi32(partial, add_halves(_mm512_maddubs_epi16(_mm512_abs_epi8(codes), quad)))
                }
            })
        }
        fn dot_end(partial: __m512i, width: Width) -> __m512i {
            if width == Width::Narrow { add_halves(partial) } else { partial }
        }
        fn dot_pairs(sums: __m512i, pairs: __m512i, pair: i32) -> __m512i {
            settled(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi32(pair))))
        }
    }
}

/// Adds each lane's two 16-bit halves.
#[target_feature(enable = "avx512bw")]
#[inline]
fn add_halves(halves: __m512i) -> __m512i {
    _mm512_madd_epi16(halves, _mm512_set1_epi16(1))
}

impl Simd for Avx512Vnni {
    type F = __m512;
    type I = __m512i;

    const ROOMY: bool = true;
    const SEVERAL_STREAMS: bool = false;
    const SIGNED_WIDE_CODES: bool = false;

    enter!();
    vectors!();
    methods! {
        fn dot_start(sums: i32, doublings: u32, _width: Width) -> __m512i {
            _mm512_madd_epi16(_mm512_set1_epi32(sums), _mm512_set1_epi16(1 << doublings))
        }
        fn dot_step(partial: __m512i, codes: __m512i, quad: i32, _width: Width) -> __m512i {
            _mm512_dpbusd_epi32(partial, codes, _mm512_set1_epi32(quad))
        }
        fn dot_pairs(sums: __m512i, pairs: __m512i, pair: i32) -> __m512i {
            _mm512_dpwssd_epi32(sums, pairs, _mm512_set1_epi32(pair))
        }
    }
}
