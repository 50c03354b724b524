// Tokens times a block type, straight from the stored codes: how a matrix is shared among blocks and warps.
#pragma once
#include "block_pipeline.cuh"

#ifndef SKINNY_STAGES
#define SKINNY_STAGES 3
#endif
#ifndef MATMUL_STAGES
#define MATMUL_STAGES 3
#endif

// A few tokens, whose time is that of reading the weights. A warp takes a slice of a panel, and waits for no other.
template <int TOKENS> DEVICE void multiply_skinny(const Linear& a) {
    typedef Pipeline<1, 1, 1, TOKENS> Warp;
    union Room {
        typename Warp::Stage stages[stages_that_fit(MOST_SLICES * sizeof(typename Warp::Stage), SKINNY_STAGES)];
        float sums[4 * Warp::RUNS][32];
    };
    Room* rooms = dynamic_shared<Room[MOST_SLICES]>();
    if (a.tiles) await_inputs();
    Tile tile = a.tile(TOKENS);
    Target target = a.target(tile, panel_bytes(a.units));
    u32 warp = warp_index(), slices = a.slices(), slice = warp % slices, begin = slice * a.slice_units;
    u32 panel = (a.panel_block() - target.first_block) * (MOST_SLICES / slices) + warp / slices;
    if (!target.weights) return await_inputs();
    Warp(a, target, tile, panel).template run<true>(rooms[warp].stages, begin, min(begin + a.slice_units, a.units), [&](u32, typename Warp::Sums& sums) {
        __syncwarp();
#pragma unroll
        for (int at = 0; at < 4 * Warp::RUNS; at++) rooms[warp].sums[at][lane_index()] = sums[0][at / 4][at % 4];
    });
    __syncthreads();
    for (u32 at = slice; at < 4 * Warp::RUNS; at += slices) {
        u32 token = at / 4 * 8 + lane_index() % 4 * 2 + at % 2;
        float total = 0.0f;
#pragma unroll
        for (u32 index = 0; index < MOST_SLICES; index++) {
            if (index < slices) total += rooms[warp - slice + index].sums[at][lane_index()];
        }
        if (token < tile.count) a.store(target, a.output_row(tile, token), panel * PANEL_ROWS + at % 4 / 2 * 8 + lane_index() / 4, total);
    }
}

// For each tile that several blocks share: how many of them have stored their slices. The last one sets it back.
__device__ u32 arrivals[MOST_SHARED_TILES];

// Many tokens. A block takes a tile of them and some panels, or with `gridDim.y` blocks, its share of their slices.
template <int ROW_WARPS, int TOKEN_WARPS, int PANELS, int TOKENS> DEVICE void multiply_tile(const Linear& a) {
    typedef Pipeline<ROW_WARPS, TOKEN_WARPS, PANELS, TOKENS> Block;
    typedef typename Block::Stage Stage;
    constexpr int FRAGMENTS = PANELS * Block::RUNS, RUNS = Block::RUNS;
    // Totals are touched only once for each slice, so those that registers have no room for stay in shared memory.
    constexpr int STAGED = FRAGMENTS == 16 ? 4 : __CUDA_ARCH__ < 610 ? FRAGMENTS : 0, BLOCKS = Block::WARPS < 8 ? 2 : 1;
    typedef float4 Totals[STAGED ? STAGED * Block::THREADS : 1];
    struct Shared {
        Stage stages[stages_that_fit(BLOCKS * sizeof(Stage), MATMUL_STAGES, BLOCKS * sizeof(Totals))];
        Totals totals;
    };
    Shared& shared = dynamic_shared<Shared>();
    Tile tile = a.tile(TOKENS);
    Target target = a.target(tile, panel_bytes(a.units));
    if (!target.weights) return;
    u32 panel = (a.panel_block() - target.first_block) * Block::ALL_PANELS;
    u32 units = (a.slices() + gridDim.y - 1) / gridDim.y * a.slice_units, begin = blockIdx.y * units;
    auto partials = [&](u32 slice) { return a.partials + (slice * gridDim.x + blockIdx.x) * FRAGMENTS * Block::THREADS + threadIdx.x; };
    float4 kept[FRAGMENTS];
    auto total = [&](int index) -> float4& { return index < STAGED ? shared.totals[index * Block::THREADS + threadIdx.x] : kept[index]; };
    auto add = [&](int index, float4 sums) {
        float4 old = total(index);
        total(index) = make_float4(old.x + sums.x, old.y + sums.y, old.z + sums.z, old.w + sums.w);
    };
#pragma unroll
    for (int index = 0; index < FRAGMENTS; index++) total(index) = float4{};
    Block block(a, target, tile, panel);
    block.template run<false>(shared.stages, begin, min(begin + units, a.units), [&](u32 slice, typename Block::Sums& sums) {
#pragma unroll
        for (int index = 0; index < FRAGMENTS; index++) {
            const float* sum = sums[index / RUNS][index % RUNS];
            if (gridDim.y > 1) {
                partials(slice)[index * Block::THREADS] = make_float4(sum[0], sum[1], sum[2], sum[3]);
            } else {
                add(index, make_float4(sum[0], sum[1], sum[2], sum[3]));
            }
        }
    });
    if (gridDim.y > 1) {
        __threadfence();
        __syncthreads();
        if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrivals + blockIdx.x, gridDim.y - 1) == gridDim.y - 1)) return;
        __threadfence();
#pragma unroll(FRAGMENTS < 16 ? 16 / FRAGMENTS : 1)
        for (u32 slice = 0; slice < a.slices(); slice++) {
#pragma unroll
            for (int index = 0; index < FRAGMENTS; index++) add(index, __ldcg(partials(slice) + index * Block::THREADS));
        }
    }
    u32 column = (panel + block.first_panel) * PANEL_ROWS + lane_index() / 4;
#pragma unroll
    for (int index = 0; index < 2 * RUNS; index++) {
        u32 token = block.first_token + index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
        if (token >= tile.count) break;
        u32 row = a.output_row(tile, token);
#pragma unroll
        for (int own = 0; own < PANELS; own++) {
            float4 sums = total(own * RUNS + index / 2);
            a.store(target, row, column + PANEL_ROWS * own, index % 2 ? sums.y : sums.x);
            a.store(target, row, column + PANEL_ROWS * own + 8, index % 2 ? sums.w : sums.z);
        }
    }
}

// The blocks that must fit on a multiprocessor limit the registers. Groups of 16 need more of them, as do codebooks
// and products without tensor cores.
#define IS_LEAN (GROUP_LEN == 32 && __CUDA_ARCH__ >= 750)
#ifndef SKINNY_BLOCKS
#define SKINNY_BLOCKS (IS_LEAN && !IS_CODEBOOK ? 3 : 2)
#endif
#ifndef MATMUL_BLOCKS
#define MATMUL_BLOCKS (IS_LEAN && __CUDA_ARCH__ != 800 && !(__CUDA_ARCH__ == 900 && BLOCK_LEN == 32 && HAS_MINS) ? 3 : 2)
#endif
#ifndef LARGE_TOKENS
#define LARGE_TOKENS 128
#endif

#if __CUDA_ARCH__ >= 750
KERNEL(32 * MOST_SLICES, SKINNY_BLOCKS) skinny_4(Linear a) { multiply_skinny<4>(a); }
KERNEL(32 * MOST_SLICES, SKINNY_BLOCKS) skinny_8(Linear a) { multiply_skinny<8>(a); }
KERNEL(32 * MOST_SLICES, GROUP_LEN == 16 && (HAS_MINS || IS_CODEBOOK) ? 1 : 2) skinny_16(Linear a) { multiply_skinny<16>(a); }
#endif
KERNEL(128, MATMUL_BLOCKS) matmul_32(Linear a) { multiply_tile<4, 1, 1, 32>(a); }
KERNEL(128, MATMUL_BLOCKS) matmul_64(Linear a) { multiply_tile<4, 1, 1, 64>(a); }
#if IS_LEAN
KERNEL(2 * LARGE_TOKENS, 128 / LARGE_TOKENS) matmul_large(Linear a) { multiply_tile<4, LARGE_TOKENS / 64, 2, LARGE_TOKENS>(a); }
#endif
