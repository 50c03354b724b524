// Routing for a mixture of experts. A visit is one token's stay with one of its experts.
#include "tile.cuh"

struct Route {
    const float* logits;
    // Null to choose.
    const u32* forced;
    // Per visit: its expert counted from `first_held`, or NONE if that is not held.
    u32* experts;
    float* shares;
    // A tile for each visit alone.
    Tile* tiles;
    u32 count, active, first_held, held;
};

// A warp per token.
KERNEL(32) route(Route a) {
    const float* logits = a.logits + (u64)blockIdx.x * a.count;
    u32 first = blockIdx.x * a.active;
    u64 previous = ~0ull;
    float largest = LOWEST;
    for (u32 visit = first; visit < first + a.active; visit++) {
        // The key orders experts by logit, and equal ones by index.
        u64 best = 0;
        for (u32 expert = threadIdx.x; expert < a.count; expert += 32) {
            u64 key = (u64)ordered(logits[expert]) << 32 | (0x7fffffffu - expert);
            if (key < previous) best = max(best, key);
        }
        previous = warp_max(best);
        u32 expert = a.forced ? a.forced[visit] : 0x7fffffffu - (u32)previous;
        largest = fmaxf(largest, logits[expert]);
        if (threadIdx.x == 0) a.experts[visit] = expert;
    }
    __syncwarp();
    float total = 0.0f;
    for (u32 visit = first + threadIdx.x; visit < first + a.active; visit += 32) {
        total += expf(logits[a.experts[visit]] - largest);
    }
    total = warp_sum(total);
    for (u32 visit = first + threadIdx.x; visit < first + a.active; visit += 32) {
        u32 expert = a.experts[visit];
        bool is_held = expert - a.first_held < a.held;
        a.shares[visit] = is_held ? expf(logits[expert] - largest) / total : 0.0f;
        a.experts[visit] = is_held ? expert - a.first_held : NONE;
        a.tiles[visit] = Tile{expert - a.first_held, visit, is_held, 0};
    }
}

struct GroupVisits {
    const u32* experts;
    // Scratch: the visits of each expert.
    u32* counts;
    u32* order;
    Tile* tiles;
    u32 visits, held, tile_rows, most_tiles;
};

// One block sorts the visits by expert and cuts them into tiles, so that an expert's weights are read once for all of
// its tokens. The tiles left over are empty.
KERNEL(256) group_visits(GroupVisits a) {
    u32 my_tiles = 0;
    for (u32 expert = threadIdx.x; expert < a.held; expert += 256) {
        u32 count = 0;
#pragma unroll 4
        for (u32 visit = 0; visit < a.visits; visit++) count += a.experts[visit] == expert;
        a.counts[expert] = count;
        my_tiles += (count + a.tile_rows - 1) / a.tile_rows;
    }
    u32 all_tiles = block_sum<256>(my_tiles);
    for (u32 tile = all_tiles + threadIdx.x; tile < a.most_tiles; tile += 256) a.tiles[tile] = Tile{0, 0, 0, 0};
    for (u32 expert = threadIdx.x; expert < a.held; expert += 256) {
        u32 count = a.counts[expert], first = 0, tile = 0;
        if (count == 0) continue;
#pragma unroll 4
        for (u32 earlier = 0; earlier < expert; earlier++) {
            first += a.counts[earlier];
            tile += (a.counts[earlier] + a.tile_rows - 1) / a.tile_rows;
        }
        for (u32 done = 0; done < count; done += a.tile_rows) {
            a.tiles[tile++] = Tile{expert, first + done, min(a.tile_rows, count - done), 0};
        }
#pragma unroll 4
        for (u32 visit = 0; visit < a.visits; visit++) {
            if (a.experts[visit] == expert) a.order[first++] = visit;
        }
    }
}

struct Combine {
    const float *experts, *shares, *shared, *shared_gate;
    float* output;
    u64 count;
    u32 columns, active;
};

KERNEL(256) combine(Combine a) {
    u64 index = thread_index();
    if (index >= a.count) return;
    u64 token = index / a.columns, column = index - token * a.columns;
    float sum = 0.0f;
#pragma unroll 4
    for (u64 visit = token * a.active; visit < (token + 1) * a.active; visit++) {
        sum = fmaf(a.shares[visit], a.experts[visit * a.columns + column], sum);
    }
    a.output[index] = fmaf(sigmoid(a.shared_gate[token]), a.shared[index], sum);
}
