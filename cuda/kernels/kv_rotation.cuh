// The rotation of a 4-bit cache, as in kernels/src/kv_rotation.rs. The host defines ROTATION_SIGNS, and how many
// dimensions are rotated together: KEYS_ROTATED and VALUES_ROTATED, which is at most 32. A lane holds every 32nd.
#pragma once
#include "kv_pages.cuh"

template <u32 TOGETHER> DEVICE float flipped(float value, u32 dim) {
    float factor = 1.0f / sqrtf(TOGETHER);
    return value * (ROTATION_SIGNS >> dim % 32 & 1 ? -factor : factor);
}

// The stages of the Hadamard transform that lie within a run of 32.
template <u32 TOGETHER> DEVICE float mix_lanes(float value, u32 lanes) {
#pragma unroll
    for (u32 distance = 1; distance < 32 && distance < TOGETHER; distance *= 2) {
        float other = __shfl_xor_sync(lanes, value, distance);
        value = lane_index() & distance ? other - value : value + other;
    }
    return value;
}

// A warp holds a head.
DEVICE void rotate_head(float (&values)[RUNS], bool is_value) {
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) {
        float value = is_value ? flipped<VALUES_ROTATED>(values[run], lane_index()) : flipped<KEYS_ROTATED>(values[run], lane_index());
        values[run] = mix_lanes<VALUES_ROTATED>(value, ALL_LANES);
    }
    if (is_value) return;
#pragma unroll
    for (u32 distance = 1; 32 * distance < KEYS_ROTATED; distance *= 2) {
#pragma unroll
        for (u32 run = 0; run < RUNS; run++) {
            if (run & distance) continue;
            float low = values[run], high = values[run + distance];
            values[run] = low + high, values[run + distance] = low - high;
        }
    }
}

// Consecutive threads hold consecutive dimensions. Half a warp may have no head left.
DEVICE float unrotate_value(float value, u32 dim) {
    u32 lanes = VALUES_ROTATED == 32 ? ALL_LANES : 0xffffu << (lane_index() & 16);
    return flipped<VALUES_ROTATED>(mix_lanes<VALUES_ROTATED>(value, lanes), dim);
}
