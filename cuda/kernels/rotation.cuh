// The rotation of the trellis types, as in kernels/src/trellis/rotation.rs. A warp takes a block, and each lane eight
// consecutive values. The host defines ROTATION_SIGNS.
#pragma once
#include "common.cuh"

constexpr u32 ROTATED_LEN = 256, TILE_ROWS = 16, TILE_COLUMNS = 8;
__device__ const u8 SIGNS[] = {ROTATION_SIGNS};

// A thread's place, where each line of some columns has a warp for each of its blocks.
struct Place {
    u64 line;
    u32 block, column;
    bool is_short, is_inside;

    DEVICE Place(u32 columns) {
        u64 warp = thread_index() / 32;
        u32 blocks = (columns + ROTATED_LEN - 1) / ROTATED_LEN;
        line = warp / blocks, block = warp - line * blocks, column = block * ROTATED_LEN + TILE_COLUMNS * lane_index();
        is_short = columns - block * ROTATED_LEN < ROTATED_LEN, is_inside = column < columns;
    }

    DEVICE void rotate(float (&values)[TILE_COLUMNS]) const { flip(values), hadamard(values); }
    DEVICE void unrotate(float (&values)[TILE_COLUMNS]) const { hadamard(values), flip(values); }

    DEVICE void flip(float (&values)[TILE_COLUMNS]) const {
        u32 signs = SIGNS[lane_index()];
        float factor = is_short ? 0.125f : 0.0625f;
#pragma unroll
        for (int at = 0; at < TILE_COLUMNS; at++) values[at] *= signs >> at & 1 ? -factor : factor;
    }

    DEVICE void hadamard(float (&values)[TILE_COLUMNS]) const {
#pragma unroll
        for (int distance = 1; distance < TILE_COLUMNS; distance *= 2) {
#pragma unroll
            for (int at = 0; at < TILE_COLUMNS; at++) {
                if (at & distance) continue;
                float low = values[at], high = values[at + distance];
                values[at] = low + high, values[at + distance] = low - high;
            }
        }
#pragma unroll 1
        for (u32 distance = 1; distance < (is_short ? 8 : 32); distance *= 2) {
#pragma unroll
            for (int at = 0; at < TILE_COLUMNS; at++) {
                float other = __shfl_xor_sync(ALL_LANES, values[at], distance);
                values[at] = lane_index() & distance ? other - values[at] : values[at] + other;
            }
        }
    }
};
