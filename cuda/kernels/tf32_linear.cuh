// A float type's linear layer on tensor cores, for calibration. Inputs and f32 weights are rounded to TF32, which holds
// bf16 and f16 exactly. An output is summed unit by unit, whatever the batch.
#pragma once
#if __CUDA_ARCH__ >= 800
#include "pipeline.cuh"
#include "tf32.cuh"

constexpr u32 TF32_TILE = 128;

// One unit of each of a tile's lines, which are rows of weights or tokens. The four lanes that share a line each take
// eight neighbouring values. Any order of a unit's columns gives the same products, so no value has to change lanes.
template <int CHUNKS> struct Tf32Lines {
    uint4 chunks[TF32_TILE][CHUNKS];

    // A line of floats spans all banks, so odd lines swap their pairs of chunks.
    DEVICE uint4& at(u32 line, u32 chunk) { return chunks[line][CHUNKS == 8 ? chunk ^ line % 2 : chunk]; }

    DEVICE void load(u32 line, u32 (&values)[8]) {
#pragma unroll
        for (int part = 0; part < CHUNKS / 4; part++) {
            uint4 chunk = at(line, lane_index() % 4 * (CHUNKS / 4) + part);
            u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
            for (int word = 0; word < 4; word++) {
                if constexpr (CHUNKS == 8) {
                    values[4 * part + word] = __float_as_uint(to_tf32(__uint_as_float(words[word])));
                } else {
                    values[2 * word] = __float_as_uint(value_of(words[word]));
                    values[2 * word + 1] = __float_as_uint(value_of(words[word] >> 16));
                }
            }
        }
    }
};

struct Tf32Stage {
    Tf32Lines<UNIT_CHUNKS> rows;
    Tf32Lines<8> tokens;
};

constexpr int TF32_STAGES = stages_that_fit(sizeof(Tf32Stage), 3);

struct Tf32Stages {
    Tf32Stage all[TF32_STAGES];
};

// A block takes 128 rows of 128 tokens, and a warp four panels of 32 tokens.
KERNEL(256, 1) matmul_tf32(Linear a) {
    Tf32Stage* stages = dynamic_shared<Tf32Stages>().all;
    Tile tile = a.tile(TF32_TILE);
    Target target = a.target(tile, panel_bytes(a.units));
    u32 first_row = (a.panel_block() - target.first_block) * TF32_TILE;
    if (!target.weights || first_row >= target.output_columns) return;

    // Neighbouring threads copy neighbouring bytes: the rows of a panel, and the chunks of a token.
    u32 copied_row = threadIdx.x % TF32_TILE, copied_token = threadIdx.x / 8;
    u64 panel = a.stored_panel(target, (first_row + copied_row) / PANEL_ROWS);
    const uint4* weights = first_chunk(target.weights, panel, a.units, copied_row % PANEL_ROWS);
    const uint4* inputs[4];
#pragma unroll
    for (int round = 0; round < 4; round++) {
        inputs[round] = (const uint4*)a.input_values(tile, copied_token + 32 * round) + threadIdx.x % 8;
    }
    u32 next_unit = 0;
    auto fill = [&](u32 index) {
        u32 unit = next_unit++;
        if (unit >= a.units) return;
#pragma unroll
        for (u32 pair = 0; pair < UNIT_CHUNKS; pair += 2) {
            u32 chunk = pair + threadIdx.x / TF32_TILE;
            copy_async(&stages[index].rows.at(copied_row, chunk), weights + (unit * UNIT_CHUNKS + chunk) * PANEL_ROWS);
        }
#pragma unroll
        for (int round = 0; round < 4; round++) {
            u32 token = copied_token + 32 * round;
            copy_async(&stages[index].tokens.at(token, threadIdx.x % 8), inputs[round] + 8 * unit, token >= tile.count);
        }
    };

    u32 row = warp_index() % 2 * 64, token = warp_index() / 2 * 32, line = lane_index() / 4;
    bool has_work = first_row + row < target.output_columns && token < tile.count;
    float sums[4][4][4] = {};
    Ring<TF32_STAGES> ring;
    ring.begin(fill);
#pragma unroll 1
    for (u32 unit = 0; unit < a.units; unit++) {
        ring.advance(fill);
        ring.refill(fill);
        if (!has_work) continue;
        Tf32Stage& stage = stages[ring.stage];
        u32 tokens[4][8];
#pragma unroll
        for (int run = 0; run < 4; run++) stage.tokens.load(token + 8 * run + line, tokens[run]);
#pragma unroll
        for (int index = 0; index < 4; index++) {
            u32 upper[8], lower[8];
            stage.rows.load(row + PANEL_ROWS * index + line, upper);
            stage.rows.load(row + PANEL_ROWS * index + 8 + line, lower);
#pragma unroll
            for (int k = 0; k < 8; k += 2) {
#pragma unroll
                for (int run = 0; run < 4; run++) {
                    float* sum = sums[index][run];
                    multiply_tf32(sum, sum + 2, {upper[k], lower[k], upper[k + 1], lower[k + 1]},
                                  {tokens[run][k], tokens[run][k + 1]});
                }
            }
        }
    }
#pragma unroll
    for (int at = 0; at < 8; at++) {
        u32 own = token + at / 2 * 8 + lane_index() % 4 * 2 + at % 2;
        if (own >= tile.count) break;
        u32 output_row = a.output_row(tile, own);
#pragma unroll
        for (int half = 0; half < 8; half++) {
            a.store(target, output_row, first_row + row + 8 * half + line, sums[half / 2][at / 2][half % 2 * 2 + at % 2]);
        }
    }
}
#endif
