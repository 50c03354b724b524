//! Arm's NEON with dot products. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{LANES, Simd, Width, enter, isa_token, methods};

isa_token!(Neon, is_aarch64_feature_detected: "neon", "dotprod");

/// Adds to each lane the products of its four signed bytes in `codes` and in `bytes`.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn dot(mut sum: int32x4_t, codes: int32x4_t, bytes: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches these registers only. Stable Rust has no intrinsic for it.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {codes:v}.16b, {bytes:v}.16b",
            sum = inout(vreg) sum, codes = in(vreg) codes, bytes = in(vreg) bytes,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];

/// Applies an instruction to each quarter.
macro_rules! each {
    ($apply:ident($($vector:expr),*)) => {
        [$apply($($vector[0]),*), $apply($($vector[1]),*), $apply($($vector[2]),*), $apply($($vector[3]),*)]
    };
}

impl Simd for Neon {
    type F = Floats;
    type I = Ints;

    const SIGNED_WIDE_CODES: bool = true;

    enter!();
    methods! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load(values: &[f32; LANES]) -> Floats { transmute::<[f32; LANES], Floats>(*values) }
        fn unload(vector: Floats) -> [f32; LANES] { transmute(vector) }
        fn add(a: Floats, b: Floats) -> Floats { each!(vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(vmulq_f32(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { each!(vdivq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(vfmaq_f32(c, a, b)) }
        // The processor's own maximum and minimum treat NaN and the sign of zero otherwise than x86's.
        fn max(a: Floats, b: Floats) -> Floats { let more = each!(vcgtq_f32(a, b)); each!(vbslq_f32(more, a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { let less = each!(vcltq_f32(a, b)); each!(vbslq_f32(less, a, b)) }
        fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
            let less = each!(vcltq_f32(a, b));
            each!(vbslq_f32(less, then, otherwise))
        }
        fn pick(table: &[f32; LANES], indices: Ints) -> Floats {
            // Entry `i` is bytes `4i` to `4i + 3`.
            let entries = each!(vandq_s32(indices, [vdupq_n_s32(15); 4]));
            let bytes = each!(vmlaq_s32([vdupq_n_s32(0x0302_0100); 4], entries, [vdupq_n_s32(0x0404_0404); 4]));
            let table = [vld1q_u8_x4(table.as_ptr().cast()); 4];
            let bytes = each!(vreinterpretq_u8_s32(bytes));
            transmute::<[uint8x16_t; 4], Floats>(each!(vqtbl4q_u8(table, bytes)))
        }

        fn splat_int(value: i32) -> Ints { [vdupq_n_s32(value); 4] }
        fn load_bytes(bytes: &[u8; 64]) -> Ints { transmute::<[u8; 64], Ints>(*bytes) }
        fn widen_bytes(bytes: &[u8; 16]) -> Ints {
            let bytes = vld1q_s8(bytes.as_ptr().cast());
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)]
        }
        fn widen_f16(bytes: &[u8; 32]) -> Floats {
            let quarters = transmute::<[u8; 32], [float16x4_t; 4]>(*bytes);
            each!(vcvt_f32_f16(quarters))
        }
        fn and(a: Ints, b: Ints) -> Ints { each!(vandq_s32(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { each!(veorq_s32(a, b)) }
        fn or(a: Ints, b: Ints) -> Ints { each!(vorrq_s32(a, b)) }
        fn shift_left(a: Ints, bits: u32) -> Ints { each!(vshlq_s32(a, [vdupq_n_s32(bits as i32); 4])) }
        fn shift_right(a: Ints, bits: u32) -> Ints {
            let unsigned = each!(vreinterpretq_u32_s32(a));
            transmute::<[uint32x4_t; 4], Ints>(each!(vshlq_u32(unsigned, [vdupq_n_s32(-(bits as i32)); 4])))
        }
        fn to_float(a: Ints) -> Floats { each!(vcvtq_f32_s32(a)) }
        fn to_bits(a: Floats) -> Ints { each!(vreinterpretq_s32_f32(a)) }
        fn with_bits(a: Ints) -> Floats { each!(vreinterpretq_f32_s32(a)) }

        fn lookup(table: &[u8; 16], indices: Ints) -> Ints {
            let indices = each!(vreinterpretq_u8_s32(indices));
            transmute::<[uint8x16_t; 4], Ints>(each!(vqtbl1q_u8([vld1q_u8(table.as_ptr()); 4], indices)))
        }
        fn select_bytes(tops: Ints, clear: Ints, set: Ints) -> Ints {
            let is_set = each!(vreinterpretq_u32_u8(each!(vcltzq_s8(each!(vreinterpretq_s8_s32(tops))))));
            each!(vbslq_s32(is_set, set, clear))
        }
        fn previous_lanes(a: Ints) -> Ints {
            let [a, b, c, d] = a;
            [vextq_s32::<3>(d, a), vextq_s32::<3>(a, b), vextq_s32::<3>(b, c), vextq_s32::<3>(c, d)]
        }
        fn repeat_i16(values: &[i16; LANES]) -> Ints {
            let [low, high] = transmute::<[i16; LANES], [int16x8_t; 2]>(*values);
            let quarters = [vzip1q_s16(low, low), vzip2q_s16(low, low), vzip1q_s16(high, high), vzip2q_s16(high, high)];
            each!(vreinterpretq_s32_s16(quarters))
        }
        fn add_i16(a: Ints, b: Ints) -> Ints {
            let [a, b] = transmute::<[Ints; 2], [[int16x8_t; 4]; 2]>([a, b]);
            transmute::<[int16x8_t; 4], Ints>(each!(vaddq_s16(a, b)))
        }
        fn min_i16(a: Ints, b: Ints) -> Ints {
            let [a, b] = transmute::<[Ints; 2], [[int16x8_t; 4]; 2]>([a, b]);
            transmute::<[int16x8_t; 4], Ints>(each!(vminq_s16(a, b)))
        }

        fn dot_step(partial: Ints, codes: Ints, quad: i32, _width: Width) -> Ints {
            each!(dot(partial, codes, [vdupq_n_s32(quad); 4]))
        }
    }
}
