// Many tokens times a block type, on tensor cores. Each warp takes a panel, straight from its stored codes, and the
// block's warps share a tile of tokens.
//
// In a fragment, lane 4g + t holds weight rows g and g + 8 and token g, at the codes from 4t and from 16 + 4t on. It
// gets the sums of those two rows for tokens 2t and 2t + 1.
#pragma once
#include "panel.cuh"

#ifndef STAGE_UNITS
#define STAGE_UNITS 8
#endif
// Four words of padding spread a fragment over all banks.
constexpr u32 STAGE_WORDS = 8 * STAGE_UNITS + 4;

DEVICE void multiply_16(int (&dots)[4], int top, int bottom, int input) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
        : "r"(top), "r"(bottom), "r"(input));
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(dots[0]), "+r"(dots[1])
        : "r"(top), "r"(input));
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(dots[2]), "+r"(dots[3])
        : "r"(bottom), "r"(input));
#endif
}

// The integer products of one group. `codes` goes by half of the unit, then by row.
DEVICE void multiply_group(int (&dots)[4], const int (&codes)[2][2], const int (&inputs)[2], int group) {
    dots[0] = dots[1] = dots[2] = dots[3] = DOT_START;
    if (UNIT_GROUPS == 2) return multiply_16(dots, codes[group][0], codes[group][1], inputs[group]);
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
        : "r"(codes[0][0]), "r"(codes[0][1]), "r"(codes[1][0]), "r"(codes[1][1]), "r"(inputs[0]), "r"(inputs[1]));
#else
    multiply_16(dots, codes[0][0], codes[0][1], inputs[0]);
    multiply_16(dots, codes[1][0], codes[1][1], inputs[1]);
#endif
}

// The stored words behind one lane's part of a row's unit.
struct Packed {
    u32 low[2], high;

    DEVICE void load(const u8* panel, u32 unit, u32 row, u32 word) {
        const u8* block = panel + unit / BLOCK_UNITS * (PANEL_ROWS * BLOCK_BYTES);
        unit %= BLOCK_UNITS;
        low[0] = __ldg((const u32*)(block + low_offset(unit, row, word % LOW_BITS)));
        low[1] = LOW_BITS == 8 ? __ldg((const u32*)(block + low_offset(unit, row, 4 + word))) : low[0];
        high = HIGH_BITS ? __ldg((const u32*)(block + high_offset(unit, row, HIGH_BITS == 2 ? word % 2 : 0))) : 0;
    }
};

struct Stage {
    __align__(16) int codes[TILE_TOKENS][STAGE_WORDS];
    float4 stats[STAGE_UNITS][TILE_TOKENS];

    // Four threads per token. `unit` counts from the start of the whole input.
    DEVICE void fill(const Rounded& input, u64 unit, u32 units) {
        u32 token = threadIdx.x / 4;
#pragma unroll
        for (u32 half = threadIdx.x % 4; half < 2 * STAGE_UNITS; half += 4) {
            if (half < 2 * units) *(int4*)&codes[token][4 * half] = __ldg((const int4*)input.codes + 2 * unit + half);
        }
#pragma unroll
        for (u32 index = threadIdx.x % 4; index < STAGE_UNITS; index += 4) {
            if (index < units) stats[index][token] = __ldg(input.stats + unit + index);
        }
    }
};

// Two blocks on a processor hide each other's loads, but the types with groups of 16 need the registers of both.
#ifndef MATMUL_BLOCKS
#define MATMUL_BLOCKS (UNIT_GROUPS == 1 ? 2 : 1)
#endif

KERNEL(256, MATMUL_BLOCKS) matmul(Linear a) {
    __shared__ Stage stage;
    Target target = a.target();
    Tile tile = a.tile(TILE_TOKENS);
    u32 first_panel = a.panel_block() * TILE_PANELS, panel = first_panel + threadIdx.x / 32;
    if (tile.count == 0 || first_panel * PANEL_ROWS >= target.output_columns) return;
    const u8* weights = target.weights + block_offset(a.stored_panel(target, tile, panel), a.units, 0);
    u64 staged_input = a.first_input_unit(tile, threadIdx.x / 4);
    u32 row = lane_index() / 4, word = lane_index() % 4;

    float sums[TILE_TOKENS / 8][4] = {}, totals[TILE_TOKENS / 8][4] = {};
    Header headers[2];
    Packed next[2];
    for (int half = 0; half < 2; half++) next[half].load(weights, 0, row + 8 * half, word);
    u32 slice_end = a.slice_units;
#pragma unroll 1
    for (u32 unit = 0; unit < a.units; unit++) {
        if (unit % STAGE_UNITS == 0) {
            __syncthreads();
            if (threadIdx.x / 32 * 8 < tile.count) stage.fill(a.rounded, staged_input + unit, a.units - unit);
            __syncthreads();
        }
        if (panel * PANEL_ROWS >= target.output_columns) continue;
        int codes[2][2];
        Group groups[UNIT_GROUPS][2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (unit % BLOCK_UNITS == 0) headers[half].load(weights + block_offset(0, 0, unit), row + 8 * half);
            codes[0][half] = levels(next[half].low[0], next[half].high, word);
            codes[1][half] = levels(next[half].low[1], next[half].high, 4 + word);
            if (unit + 1 < a.units) next[half].load(weights, unit + 1, row + 8 * half, word);
#pragma unroll
            for (int group = 0; group < UNIT_GROUPS; group++) groups[group][half] = headers[half].next();
        }
#pragma unroll
        for (int run = 0; run < TILE_TOKENS / 8; run++) {
            if (8 * run >= tile.count) break;
            const int* staged = &stage.codes[8 * run + row][unit % STAGE_UNITS * 8 + word];
            const float4* stats = &stage.stats[unit % STAGE_UNITS][8 * run + 2 * word];
            int inputs[2] = {staged[0], staged[4]}, dots[4];
#pragma unroll
            for (int group = 0; group < UNIT_GROUPS; group++) {
                multiply_group(dots, codes, inputs, group);
#pragma unroll
                for (int at = 0; at < 4; at++) {
                    sums[run][at] = add_group(sums[run][at], groups[group][at / 2], dots[at], stats[at % 2], group);
                }
            }
        }
        if (unit + 1 == slice_end || unit + 1 == a.units) {
            slice_end += a.slice_units;
#pragma unroll
            for (int at = 0; at < TILE_TOKENS / 2; at++) {
                totals[at / 4][at % 4] += sums[at / 4][at % 4];
                sums[at / 4][at % 4] = 0.0f;
            }
        }
    }
#pragma unroll
    for (int at = 0; at < TILE_TOKENS / 2; at++) {
        u32 token = at / 4 * 8 + 2 * word + at % 2, column = panel * PANEL_ROWS + row + at % 4 / 2 * 8;
        a.store(target, tile, token, column, totals[at / 4][at % 4]);
    }
}
