// Rounds to a trellis type as kernels/src/cpu/solver/trellis.rs does. A warp takes one block of sixteen rows, tile by
// tile. The host defines TARGETS, METRIC_SHIFT, MOST_METRIC and ROW_WEIGHTS.
#pragma once
#include "trellis_code.cuh"

constexpr u32 STEPS = TILE_ROWS * TILE_COLUMNS, STATES = 256, OWN_STATES = STATES / 32, OWN_STEPS = STEPS / 32;

// In shared memory.
struct Viterbi {
    __align__(16) u32 metrics[2][STATES];
    u16 branches[STEPS][8];
    // Whether each state came from the upper half of the states.
    u8 decisions[STEPS][STATES / 8];
    // The latest nine path bits at each step: of the last pass, and of the best.
    u16 latest[STEPS], best[STEPS];

    // From `state`, or from any if that is NONE. The steps are even in number, so the metrics end where they began.
    DEVICE void forward(u32 state, u32 first, u32 steps) {
        u32 own = OWN_STATES * lane_index(), own_subset = subset_of(own);
        __syncwarp();
#pragma unroll
        for (int at = 0; at < OWN_STATES; at++) metrics[0][own + at] = state == NONE || state == own + at ? 0 : 1 << 22;
#pragma unroll 1
        for (u32 step = 0; step < steps; step++) {
            __syncwarp();
            uint4 low = *(uint4*)(metrics[step % 2] + own / 2), high = *(uint4*)(metrics[step % 2] + (STATES + own) / 2);
            u32 old[2][4] = {{low.x, low.y, low.z, low.w}, {high.x, high.y, high.z, high.w}}, branch[8], next[OWN_STATES], chosen = 0;
#pragma unroll
            for (int subset = 0; subset < 8; subset++) branch[subset] = branches[(first + step) % STEPS][subset ^ own_subset];
#pragma unroll
            for (int at = 0; at < OWN_STATES; at++) {
                u32 lower = old[0][at / 2] + branch[subset_of(at)], upper = old[1][at / 2] + branch[subset_of(STATES + at)];
                next[at] = min(lower, upper), chosen |= (upper < lower) << at;
            }
            uint4* to = (uint4*)(metrics[(step + 1) % 2] + own);
            to[0] = make_uint4(next[0], next[1], next[2], next[3]), to[1] = make_uint4(next[4], next[5], next[6], next[7]);
            decisions[step][lane_index()] = chosen;
        }
        __syncwarp();
    }

    // Goes back from `state` to step `begin` of the last pass, and gives the state there.
    DEVICE u32 trace(u32 state, u32 first, u32 begin, u32 end) {
#pragma unroll 1
        for (u32 step = end; step-- > begin; state >>= 1) {
            state |= (decisions[step][state / 8] >> state % 8 & 1) * STATES;
            if (lane_index() == 0) latest[(first + step) % STEPS] = state;
        }
        __syncwarp();
        return state;
    }

    DEVICE void search(u32 overlap, u32 seams) {
        u32 least = NONE;
#pragma unroll 1
        for (u32 seam = 0; seam < STEPS; seam += STEPS / seams) {
            u32 before = seam + STEPS - overlap, key = NONE;
            forward(NONE, before, 2 * overlap);
#pragma unroll
            for (u32 state = lane_index(); state < STATES; state += 32) key = min(key, metrics[0][state] * STATES + state);
            u32 state = trace(~warp_max(~key) % STATES, before, overlap, 2 * overlap);
            forward(state, seam, STEPS);
            trace(state, seam, 0, STEPS);
            if (metrics[0][state] >= least) continue;
            least = metrics[0][state];
#pragma unroll
            for (u32 step = lane_index(); step < STEPS; step += 32) best[step] = latest[step];
        }
    }
};

struct RoundTiles {
    // Rotated, and in the order of rounding.
    const float* weights;
    // These three are null without feedback between blocks. The shares then start anew in each block.
    const float* carried;
    const u32* originals;
    float* errors;
    const float* shares;
    // By target and subset.
    const u16* distances;
    const u8* rests;
    const i8* levels;
    u8* bytes;
    u32 first_row, first_block, columns, bits, overlap, seams;
    float rms, targets_per_level;
};

KERNEL(32) round_tiles(RoundTiles a) {
    constexpr float WEIGHTS[] = {ROW_WEIGHTS};
    __shared__ Viterbi viterbi;
    __shared__ float carried[TILE_ROWS][ROTATED_LEN + TILE_COLUMNS], scales[TILE_ROWS];
    __shared__ __align__(16) float errors[STEPS];
    u32 lane = lane_index(), start = (a.first_block + blockIdx.y) * ROTATED_LEN, len = min(ROTATED_LEN, a.columns - start);
    u32 first = a.originals ? a.originals[start] : start, row_bytes = stored_bytes(a.columns, a.bits);
    u64 top = a.first_row + blockIdx.x * TILE_ROWS, stride = a.originals ? a.columns : ROTATED_LEN;
    // A whole triangle has this block's shares on its diagonal.
    const float *weights = a.weights + top * a.columns + start, *shares = a.shares + start * stride + (a.originals ? start : 0);
    u8* bytes = a.bytes + top * row_bytes;
#pragma unroll 1
    for (u32 at = lane; at < TILE_ROWS * len; at += 32) {
        carried[at / len][at % len] = a.carried ? a.carried[(top + at / len) * a.columns + start + at % len] : 0.0f;
    }
    __syncwarp();
    if (lane < TILE_ROWS) {
        float squares = 0.0f;
#pragma unroll 4
        for (u32 column = 0; column < len; column++) {
            float target = weights[lane * a.columns + column] + carried[lane][column];
            squares += target * target;
        }
        u32 byte = scale_byte(sqrtf(squares / len) / a.rms);
        bytes[lane * row_bytes + stored_bytes(first, a.bits)] = byte, scales[lane] = scale_of(byte);
    }
    __syncwarp();
    float squares = 0.0f;
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) squares += scales[row] * scales[row];
    float factor = WEIGHTS[1] * TILE_ROWS / squares;

#pragma unroll 1
    for (u32 tile = 0; tile < len; tile += TILE_COLUMNS) {
        u32 own = lane % TILE_COLUMNS, column = tile + own, entries[OWN_STEPS];
#pragma unroll
        for (int round = 0; round < OWN_STEPS; round++) {
            u32 step = 32 * round + lane, row = step / TILE_COLUMNS;
            float sum = carried[row][column], scale = scales[row];
#pragma unroll 1
            for (u32 earlier = 0; earlier + 1 < TILE_COLUMNS; earlier++) {
                float other = __shfl_sync(ALL_LANES, sum, earlier, TILE_COLUMNS);
                if (earlier < own) sum = fmaf(-shares[column * stride + tile + earlier], other, sum);
            }
            float place = (weights[row * a.columns + column] + sum) * (scale > 0.0f ? a.targets_per_level / scale : 0.0f) + TARGETS / 2;
            u32 weight = scale > 0.0f ? fminf(fmaxf(scale * scale * factor, WEIGHTS[0]), WEIGHTS[2]) : 0.0f;
            entries[round] = __float2int_rn(fminf(fmaxf(place, 0.0f), TARGETS - 1));
#pragma unroll
            for (int subset = 0; subset < 8; subset++) {
                viterbi.branches[step][subset] = min(a.distances[8 * entries[round] + subset] * weight >> METRIC_SHIFT, MOST_METRIC);
            }
        }
        viterbi.search(a.overlap, a.seams);
#pragma unroll
        for (int round = 0; round < OWN_STEPS; round++) {
            u32 step = 32 * round + lane, row = step / TILE_COLUMNS, latest = viterbi.best[step], subset = subset_of(latest);
            u32 rest = a.rests[8 * entries[round] + subset], bits = rest << 1 | latest & 1;
            errors[step] = weights[row * a.columns + column] - scales[row] * a.levels[rest << 3 | subset];
            if (a.errors) a.errors[(top + row) * ROTATED_LEN + column] = errors[step];
#pragma unroll 1
            for (u32 plane = 0; plane < a.bits; plane++) {
                u32 votes = __ballot_sync(ALL_LANES, bits >> plane & 1);
                if (own == 0) bytes[row * row_bytes + byte_of(first + tile, plane, a.bits)] = votes >> lane;
            }
        }
        __syncwarp();
#pragma unroll 1
        for (u32 later = tile + TILE_COLUMNS + lane; later < len; later += 32) {
            float own_shares[TILE_COLUMNS];
            load_quad(shares + later * stride + tile, own_shares), load_quad(shares + later * stride + tile + 4, own_shares + 4);
#pragma unroll 2
            for (u32 row = 0; row < TILE_ROWS; row++) {
                float sum = carried[row][later];
#pragma unroll
                for (int at = 0; at < TILE_COLUMNS; at++) sum = fmaf(own_shares[at], errors[row * TILE_COLUMNS + at], sum);
                carried[row][later] = sum;
            }
        }
        __syncwarp();
    }
}
