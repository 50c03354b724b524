// Staged weights and tokens as the fragments of integer products. GPUs without tensor cores follow the same layout.
//
// In a fragment, lane 4g + t holds weight rows g and g + 8 and token g, at the codes from 4t and from 16 + 4t on. It
// gets those two rows' sums for tokens 2t and 2t + 1.
#pragma once
#include "panel.cuh"
#include "pipeline.cuh"

constexpr u32 STAGE_UNITS = RECORD_UNITS;
// A panel's stage is four blocks of one unit, or else room for a block's header, and half of its units.
constexpr u32 STAGE_BYTES = PANEL_ROWS * HEADER_BYTES * (BLOCK_UNITS == 1 ? STAGE_UNITS : 1) + STAGE_UNITS * UNIT_BYTES;

DEVICE u32 staged_block(u32 unit) { return BLOCK_UNITS == 1 ? unit * PANEL_ROWS * BLOCK_BYTES : 0; }

// Each of a row's four lanes works out the scales of one unit of the stage, and hands them to the others.
struct StagedScales {
    // Of rows g and g + 8.
    Group groups[2][UNIT_GROUPS];
    Unit units[2];
    // A block's header comes only with the first of its two stages.
    u32 factors[2], later_fields[2];

    // Units past the matrix's end get no weight.
    DEVICE void load(const u8* panel, u32 first_unit, u32 all_units) {
        u32 unit = lane_index() % 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            HeaderReader header{panel + staged_block(unit), lane_index() / 4, (u32)half};
            u32 fields = later_fields[half];
            if (first_unit % BLOCK_UNITS == 0) {
                factors[half] = header.factors(), fields = header.fields(unit), later_fields[half] = header.fields(STAGE_UNITS + unit);
            }
            u32 high = IS_CODEBOOK && HIGH_BITS ? *(const u32*)(panel + high_offset(unit, lane_index() / 4 + 8 * half, 0)) : 0;
            units[half] = Unit::of(high, fields);
            float d = d_of(factors[half]), dmin = HAS_MINS ? from_f16(factors[half] >> 16) : 0.0f;
#pragma unroll
            for (int group = 0; group < UNIT_GROUPS; group++) groups[half][group] = Group::of(d, dmin, units[half].fields >> group * FIELD_BITS);
            if (BLOCK_UNITS == 1 && first_unit + unit >= all_units) groups[half][0] = Group{};
        }
    }

    // `high` is the word of a grid type's high plane. A codebook type's signs were worked out with the scales.
    DEVICE Unit unit(int unit, int half, const u8* high) const {
        if (!IS_CODEBOOK) return Unit{HIGH_BITS ? *(const u32*)high : 0, 0};
        return Unit{__shfl_sync(ALL_LANES, units[half].high, unit, 4), __shfl_sync(ALL_LANES, units[half].fields, unit, 4)};
    }

    DEVICE Group of(int unit, int half, int group) const {
        const Group& own = groups[half][group];
        return Group{__shfl_sync(ALL_LANES, own.step, unit, 4), HAS_MINS ? __shfl_sync(ALL_LANES, own.offset, unit, 4) : 0.0f};
    }
};

// Fragments hold two units, of a panel or of a run of 8 tokens. A run of fewer TOKENS repeats them.
#if __CUDA_ARCH__ >= 750
struct WeightFragments {
    // By unit, then by half of the unit, then by row.
    int codes[2][2][2];

    DEVICE void load(const u8* panel, u32 first_unit, const StagedScales& scales) {
#if IS_TRELLIS
#pragma unroll
        for (int at = 0; at < 4; at++) {
            TrellisUnit own(panel, first_unit + at / 2, lane_index() / 4 + at % 2 * 8);
            codes[at / 2][0][at % 2] = own.levels(lane_index() % 4, 0), codes[at / 2][1][at % 2] = own.levels(lane_index() % 4, 1);
        }
#else
        constexpr u32 STRIDE = BLOCK_UNITS == 1 ? PANEL_ROWS * BLOCK_BYTES : UNIT_BYTES;
        u32 lane = lane_index(), row = lane / 4, word = lane % 4, low[2][4];
        panel += first_unit * STRIDE;
        if (LOW_BITS == 4) load_matrices(low[0], panel + lane / 16 * STRIDE + low_offset(0, lane % 16, 0));
        const u8 *lows = panel + low_offset(0, row, word % LOW_BITS), *highs = panel + high_offset(0, row, HIGH_BITS == 2 ? word % 2 : 0);
#pragma unroll
        for (int unit = 0; unit < 2; unit++) {
            if (LOW_BITS == 8) load_matrices(low[unit], panel + unit * STRIDE + low_offset(0, 0, 0) + 16 * lane);
            const u8* high = highs + unit * STRIDE;
            Unit of_rows[2] = {scales.unit(first_unit + unit, 0, high), scales.unit(first_unit + unit, 1, high + 32 * HIGH_BITS)};
#pragma unroll
            for (int at = 0; at < 4; at++) {
                int half = at / 2, lower = at % 2;
                u32 own = LOW_BITS == 8 ? low[unit][at] : LOW_BITS == 4 ? low[0][2 * unit + lower] : *(const u32*)(lows + unit * STRIDE + 32 * LOW_BITS * lower);
                codes[unit][half][lower] = of_rows[lower].levels(own, 4 * half + word);
            }
        }
#endif
    }
};

template <int TOKENS> struct InputFragments {
    u32 codes[4];

    DEVICE void load(const Record* tokens, u32 first_unit) {
        load_matrices(codes, (const u8*)tokens[lane_index() % TOKENS].codes + 32 * first_unit + lane_index() / 8 * 16);
    }

    DEVICE void multiply(int (&dots)[4], const WeightFragments& weights, int unit, int group) const {
        const u32* inputs = codes + 2 * unit;
#if __CUDA_ARCH__ >= 800
        if (UNIT_GROUPS == 2) {
            asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
                : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3])
                : "r"(weights.codes[unit][group][0]), "r"(weights.codes[unit][group][1]), "r"(inputs[group]), "r"(DOT_START));
        } else {
            asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                "{%10, %10, %10, %10};"
                : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3])
                : "r"(weights.codes[unit][0][0]), "r"(weights.codes[unit][0][1]), "r"(weights.codes[unit][1][0]), "r"(weights.codes[unit][1][1]),
                  "r"(inputs[0]), "r"(inputs[1]), "r"(DOT_START));
        }
#else
        dots[0] = dots[1] = dots[2] = dots[3] = DOT_START;
#pragma unroll
        for (int at = 2 * group; at < 2 * group + 4 / UNIT_GROUPS; at++) {
            asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+r"(dots[at % 2 * 2]), "+r"(dots[at % 2 * 2 + 1])
                : "r"(weights.codes[unit][at / 2][at % 2]), "r"(inputs[at / 2]));
        }
#endif
    }
};
#else
struct WeightFragments {
    // By unit, then by row.
    int codes[2][2][8];

    DEVICE void load(const u8* panel, u32 first_unit, const StagedScales& scales) {
#if IS_TRELLIS
#pragma unroll
        for (int at = 0; at < 4; at++) {
            TrellisUnit own(panel, first_unit + at / 2, lane_index() / 4 + at % 2 * 8);
#pragma unroll
            for (int word = 0; word < 8; word++) codes[at / 2][at % 2][word] = own.levels(word % 4, word / 4);
        }
#else
        Unit own;
#pragma unroll
        for (int at = 0; at < 32; at++) {
            u32 unit = first_unit + at / 16, row = lane_index() / 4 + at / 8 % 2 * 8, word = at % 8;
            const u8* block = panel + staged_block(unit);
            u32 low = *(const u32*)(block + low_offset(unit % BLOCK_UNITS, row, word % LOW_BITS));
            const u8* high = block + high_offset(unit % BLOCK_UNITS, row, HIGH_BITS == 2 ? word % 2 : 0);
            if (!IS_CODEBOOK || word == 0) own = scales.unit(unit, at / 8 % 2, high);
            codes[at / 16][at / 8 % 2][word] = own.levels(low, word);
        }
#endif
    }
};

template <int TOKENS> struct InputFragments {
    const i8* first;

    DEVICE void load(const Record* tokens, u32 first_unit) { first = tokens[lane_index() * 2 % TOKENS].codes[first_unit]; }

    DEVICE void multiply(int (&dots)[4], const WeightFragments& weights, int unit, int group) const {
        dots[0] = dots[1] = dots[2] = dots[3] = DOT_START;
#pragma unroll
        for (int word = 4 * group; word < 4 * group + 8 / UNIT_GROUPS; word += 4) {
#pragma unroll
            for (int at = 0; at < 4; at++) {
                int4 inputs = *(const int4*)(first + at % 2 * sizeof(Record) + 32 * unit + 4 * word);
                const int* codes = weights.codes[unit][at / 2] + word;
                dots[at] = dot4(codes[1], inputs.y, dot4(codes[0], inputs.x, dots[at]));
                dots[at] = dot4(codes[3], inputs.w, dot4(codes[2], inputs.z, dots[at]));
            }
        }
    }
};
#endif
