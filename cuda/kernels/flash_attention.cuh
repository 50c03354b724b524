// Attention on tensor cores, after FlashAttention-2 (Dao 2023, arXiv:2307.08691). Queries and weights are rounded to
// 16 bits, as the keys and values are; sums are f32.
//
// The rows of a product are queries: those of one token that share their keys, and then the next token's. Keys and
// values pass through shared memory, 32 at a time. In a fragment of scores or sums, lane 4g + t holds queries g and
// g + 8, at columns 2t and 2t + 1.
#pragma once
#include "pipeline.cuh"
#include "softmax.cuh"

typedef GrowingKvBlocks<7, 10> KvBlocks;

constexpr u32 KEYS = 32;

#if __CUDA_ARCH__ >= 800
constexpr float VALUE_SCALE = 1.0f;

DEVICE u32 pack_operands(float low, float high) {
    u32 both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

DEVICE void multiply_add(float (&sums)[4], const u32 (&left)[4], const u32* right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}
#else
// Turing multiplies only f16. Scaled, it holds values of up to four million, with steps no coarser than bf16's from
// 1 / 1,000 on.
constexpr float VALUE_SCALE = 1.0f / 64;

DEVICE u32 pack_operands(float low, float high) {
    u16 halves[2];
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
    return halves[0] | (u32)halves[1] << 16;
}

DEVICE void multiply_add(float (&sums)[4], const u32 (&left)[4], const u32* right) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(left[2 * half]), "r"(left[2 * half + 1]), "r"(right[half]));
    }
}
#endif

// A lane's share of a query and of a partial result lies in runs of 16 bytes.
DEVICE u32 place_in_run(u32 dim, u32 dims) { return dim / dims * dims + dim % 8 / 2 * (dims / 4) + dim % dims / 8 * 2 + dim % 2; }
DEVICE void store_query(float* query, u32 dim, float value) { ((u16*)query)[place_in_run(dim, 32)] = pack_operands(value, 0.0f); }
DEVICE u32 place_in_partial(u32 dim) { return place_in_run(dim, 16); }

// Otherwise they are converted on the way, through registers.
constexpr bool STORES_OPERANDS = __CUDA_ARCH__ >= 800 && VALUE_BITS == 16;

struct KeyStage {
    // Keys, then values. 16 bytes of padding spread eight rows over all banks.
    __align__(16) u16 vectors[2][KEYS][HEAD_SIZE + 8];

    // A key that is out of reach may hold anything, so one within reach stands in for it, and gets no weight.
    template <int THREADS>
    DEVICE void fill(const Pages& pages, const Place& place, u32 kv_head, u32 start, u32 first, u32 last) {
        constexpr u32 CHUNKS = HEAD_SIZE / 8, TOGETHER = THREADS / CHUNKS;
        u8* earlier = pages.head(place, max(start, first), kv_head).bytes;
        u8* later = pages.head(place, min(start + KEYS - 1, last), kv_head).bytes;
        u32 own = threadIdx.x / CHUNKS, dim = threadIdx.x % CHUNKS * 8;
        auto take = [&](u32 key, u8* keys, u32 token) {
            put(vectors[0][key] + dim, PageHead{keys}, token, dim, 1.0f);
            put(vectors[1][key] + dim, PageHead{keys + pages.kv_heads * HEAD_BYTES}, token, dim, VALUE_SCALE);
        };
        if (TOGETHER <= PAGE_TOKENS && start >= first && start + KEYS - 1 <= last) {
#pragma unroll
            for (u32 key = 0; key < KEYS; key += TOGETHER) take(key + own, key < PAGE_TOKENS ? earlier : later, key % PAGE_TOKENS + own);
            return;
        }
#pragma unroll(STORES_OPERANDS ? 1 : 2)
        for (u32 key = own; key < KEYS; key += TOGETHER) {
            u32 token = min(max(start + key, first), last) - start;
            take(key, token < PAGE_TOKENS ? earlier : later, token % PAGE_TOKENS);
        }
    }

    // Eight dimensions.
    static DEVICE void put(u16* to, const PageHead& page, u32 token, u32 dim, float scale) {
        if constexpr (STORES_OPERANDS) {
            copy_async(to, page.bytes + 2 * (token * HEAD_SIZE + dim));
        } else {
            float values[8];
            page.load(token, dim, values);
            auto pair = [&](int at) { return pack_operands(scale * values[at], scale * values[at + 1]); };
            *(uint4*)to = make_uint4(pair(0), pair(2), pair(4), pair(6));
        }
    }
};

// Over the four lanes that hold a query.
DEVICE float query_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// A block takes a tile of up to 16 * WARPS / PARTS queries of one sequence, and one slot of their partial results.
// PARTS warps share 16 queries: each scores some of the keys, and sums some of the values' dimensions.
template <int WARPS, int PARTS, int MOST_STAGES> struct Flash {
    static constexpr int KEY_RUNS = KEYS / 8, OWN_KEY_RUNS = KEY_RUNS / PARTS, DIM_RUNS = HEAD_SIZE / 8 / PARTS;
    // Runs of 16 dimensions of the queries. Beside the sums of the widest heads, registers hold only some of them.
    static constexpr int QUERY_RUNS = HEAD_SIZE / 16, STAGED_RUNS = DIM_RUNS > 24 ? 6 : 0;
    // Turing needs more of them for the keys, and has no more shared memory, so it loads the last runs again each time.
    static constexpr int KEPT_RUNS = QUERY_RUNS - (__CUDA_ARCH__ < 800 && STAGED_RUNS ? 6 : 0);
    static constexpr int EXCHANGED = PARTS > 1 ? 32 * KEY_RUNS : STAGED_RUNS ? 32 * WARPS * STAGED_RUNS : 1;
    static constexpr int STAGES = STORES_OPERANDS ? stages_that_fit(sizeof(KeyStage), MOST_STAGES, 16 * EXCHANGED) : 1;
    static_assert(PARTS == 1 || PARTS == WARPS, "all warps that exchange scores meet at the block's barrier");

    struct Shared {
        KeyStage stages[STAGES];
        union {
            float4 scores[KEY_RUNS][32];
            uint4 queries[EXCHANGED];
        };
    };

    const Attend& a;
    u32 part;
    // Of queries g and g + 8.
    u32 positions[2];
    Softmax softmax[2];
    const uint4* stored[2];
    uint4 queries[QUERY_RUNS];
    float sums[DIM_RUNS][4];

    DEVICE uint4 load_queries(int run) const {
        uint4 top = stored[0][run / 2 * 4], bottom = stored[1][run / 2 * 4];
        return run % 2 ? make_uint4(top.z, bottom.z, top.w, bottom.w) : make_uint4(top.x, bottom.x, top.y, bottom.y);
    }

    DEVICE void score(Shared& shared, const KeyStage& stage, float (&scores)[KEY_RUNS][4]) const {
        float own[OWN_KEY_RUNS][4] = {};
#pragma unroll
        for (int at = 0; at < QUERY_RUNS; at += 2) {
            u32 two[2][4];
#pragma unroll
            for (int run = at; run < at + 2; run++) {
                uint4 words = run < STAGED_RUNS ? shared.queries[run * 32 * WARPS + threadIdx.x] : run < KEPT_RUNS ? queries[run] : load_queries(run);
                two[run - at][0] = words.x, two[run - at][1] = words.y, two[run - at][2] = words.z, two[run - at][3] = words.w;
            }
#pragma unroll
            for (int run = 0; run < OWN_KEY_RUNS; run++) {
                u32 keys[4], key = 8 * (part * OWN_KEY_RUNS + run) + lane_index() % 8;
                load_matrices(keys, &stage.vectors[0][key][16 * at + lane_index() / 8 * 8]);
                multiply_add(own[run], two[0], keys);
                multiply_add(own[run], two[1], keys + 2);
            }
        }
        if constexpr (PARTS > 1) {
            shared.scores[part][lane_index()] = make_float4(own[0][0], own[0][1], own[0][2], own[0][3]);
            __syncthreads();
#pragma unroll
            for (int run = 0; run < KEY_RUNS; run++) load_quad(&shared.scores[run][lane_index()].x, scores[run]);
        } else {
#pragma unroll
            for (int at = 0; at < 4 * KEY_RUNS; at++) scores[at / 4][at % 4] = own[at / 4][at % 4];
        }
    }

    // Turns scores into weights, and scales what came before to match. Each lane keeps the total of its own keys.
    DEVICE void weigh(u32 start, float (&scores)[KEY_RUNS][4]) {
        if (start < a.partials.first_key || start + KEYS - 1 > positions[0]) {
#pragma unroll
            for (int at = 0; at < 4 * KEY_RUNS; at++) {
                u32 key = start + at / 4 * 8 + lane_index() % 4 * 2 + at % 2;
                if (key < a.partials.first_key || key > positions[at % 4 / 2]) scores[at / 4][at % 4] = minus_infinity();
            }
        }
        float kept[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float largest = softmax[half].largest, total = 0.0f;
#pragma unroll
            for (int at = 0; at < 2 * KEY_RUNS; at++) largest = fmaxf(largest, scores[at / 2][2 * half + at % 2]);
            largest = query_max(largest), kept[half] = power_of_2(softmax[half].largest - largest);
#pragma unroll
            for (int at = 0; at < 2 * KEY_RUNS; at++) {
                float& score = scores[at / 2][2 * half + at % 2];
                score = power_of_2(score - largest), total += score;
            }
            softmax[half] = Softmax{largest, fmaf(softmax[half].total, kept[half], total)};
        }
        if (__all_sync(ALL_LANES, kept[0] == 1.0f && kept[1] == 1.0f)) return;
#pragma unroll
        for (int at = 0; at < 4 * DIM_RUNS; at++) sums[at / 4][at % 4] *= kept[at % 4 / 2];
    }

    DEVICE void add_values(const KeyStage& stage, const float (&weights)[KEY_RUNS][4]) {
#pragma unroll
        for (int first = 0; first < KEY_RUNS; first += 2) {
            u32 packed[4];
#pragma unroll
            for (int at = 0; at < 4; at++) {
                packed[at] = pack_operands(weights[first + at / 2][at % 2 * 2], weights[first + at / 2][at % 2 * 2 + 1]);
            }
#pragma unroll
            for (int run = 0; run < DIM_RUNS; run += 2) {
                u32 values[4], dim = 8 * (part * DIM_RUNS + run + lane_index() / 16);
                load_transposed(values, &stage.vectors[1][8 * first + lane_index() % 16][dim]);
                multiply_add(sums[run], packed, values);
                multiply_add(sums[run + 1], packed, values + 2);
            }
        }
    }

    // Merges one query's KV block into its slot. `result` is null for a query past the tile's end.
    DEVICE void end_kv_block(int half, float* result, bool is_first) {
        Softmax own = softmax[half], merged;
        own.total = warp_sum<4>(own.total);
        if (result && !is_first) merged = *(const Softmax*)(result + HEAD_SIZE);
        float2 factors = merged.merge(own);
        __syncwarp();
        if (result) {
            if (part == 0 && lane_index() % 4 == 0) *(Softmax*)(result + HEAD_SIZE) = merged;
            float4* quads = (float4*)result + 2 * part * DIM_RUNS + lane_index() % 4;
            constexpr int QUADS = DIM_RUNS / 2, ROUND = QUADS < 8 ? QUADS : 8;
#pragma unroll
            for (int first = 0; first < QUADS; first += ROUND) {
                float4 earlier[ROUND] = {};
#pragma unroll
                for (int at = 0; at < ROUND; at++) {
                    if (!is_first) earlier[at] = quads[4 * (first + at)];
                }
#pragma unroll
                for (int at = 0; at < ROUND; at++) {
                    auto merge = [&](float sum, int index) {
                        return Softmax::merged(sum, sums[2 * (first + at) + index / 2][2 * half + index % 2] / VALUE_SCALE, factors);
                    };
                    const float4& quad = earlier[at];
                    quads[4 * (first + at)] = make_float4(merge(quad.x, 0), merge(quad.y, 1), merge(quad.z, 2), merge(quad.w, 3));
                }
            }
        }
    }

    // A block per tile (x), head of keys (y) and slot (z). Tiles vary fastest, so that they share keys in the cache, and
    // the last slots come first, as their KV blocks are the longest.
    DEVICE void run() {
        Shared& shared = dynamic_shared<Shared>();
        const Pages& pages = a.pages;
        const Partials& partials = a.partials;
        u32 group = pages.heads / pages.kv_heads, kv_head = blockIdx.y, slot = gridDim.z - 1 - blockIdx.z;
        // Queries count through all rows, `group` to a row.
        u32 tile_first = pages.table[a.tiles + 2 * blockIdx.x], tile_last = pages.table[a.tiles + 2 * blockIdx.x + 1];
        Place last = pages.place(tile_last / group);
        // The next keys to copy.
        u32 next_kv_block = slot, next = KvBlocks::start(slot), next_end = KvBlocks::start(slot + 1);
        if constexpr (PARTS > 1) {
            // A short KV block would spend its time waiting for the first keys.
            u32 position = next + threadIdx.x / 16 * PAGE_TOKENS, kind = threadIdx.x / 8 % 2;
            if (position <= last.position && gridDim.z <= 64) {
                prefetch(pages.head(last, position, kv_head + kind * pages.kv_heads).bytes, HEAD_BYTES, threadIdx.x % 8, 8);
            }
            await_inputs();
        }
        if (next > last.position) return;
        auto fill = [&](u32 stage) {
            if (next > last.position) return;
            shared.stages[stage].template fill<32 * WARPS>(pages, last, kv_head, next, partials.first_key, last.position);
            if ((next += KEYS) < next_end) return;
            next_kv_block += partials.slots, next = KvBlocks::start(next_kv_block), next_end = KvBlocks::start(next_kv_block + 1);
        };
        Ring<STAGES> ring;
        ring.begin(fill);

        u32 warp_first = tile_first + warp_index() / PARTS * 16;
        auto query_of = [&](int half) { return warp_first + lane_index() / 4 + 8 * half; };
        part = warp_index() % PARTS;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            u32 query = min(query_of(half), tile_last), row = query / group, head = kv_head * group + query % group;
            positions[half] = last.position - (tile_last / group - row);
            stored[half] = (const uint4*)(a.queries + ((u64)row * pages.heads + head) * HEAD_SIZE) + lane_index() % 4;
        }
#pragma unroll
        for (int run = 0; run < KEPT_RUNS; run++) {
            queries[run] = load_queries(run);
            if (run < STAGED_RUNS) shared.queries[run * 32 * WARPS + threadIdx.x] = queries[run];
        }
        // With many queries, shared memory is idle only while scores are weighed.
        bool has_work = warp_first <= tile_last, refills_late = PARTS == 1 && has_work;
#pragma unroll 1
        for (u32 kv_block = slot; KvBlocks::start(kv_block) <= last.position; kv_block += partials.slots) {
            softmax[0] = softmax[1] = Softmax{};
#pragma unroll
            for (int at = 0; at < 4 * DIM_RUNS; at++) sums[at / 4][at % 4] = 0.0f;
            u32 end = min(KvBlocks::start(kv_block + 1), last.position + 1);
#pragma unroll 1
            for (u32 start = KvBlocks::start(kv_block); start < end; start += KEYS) {
                ring.advance(fill);
                if (!refills_late) ring.refill(fill);
                if (!has_work) continue;
                float scores[KEY_RUNS][4];
                score(shared, shared.stages[ring.stage], scores);
                if (refills_late) ring.refill(fill);
                weigh(start, scores);
                add_values(shared.stages[ring.stage], scores);
            }
            bool is_first = PARTS > 1 || kv_block == slot;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                u32 query = query_of(half), head = kv_head * group + query % group;
                end_kv_block(half, query <= tile_last ? partials.of(pages, query / group, head, slot) : nullptr, is_first);
            }
        }
    }
};

#ifndef ATTENTION_STAGES
#define ATTENTION_STAGES 2
#endif
#ifndef ATTENTION_WARPS
#define ATTENTION_WARPS 8
#endif

// For a slot of one KV block.
KERNEL(128, 2) attend_few(Attend a) { Flash<4, 4, ATTENTION_STAGES>{a}.run(); }
KERNEL(32 * ATTENTION_WARPS, 1) attend_many(Attend a) { Flash<ATTENTION_WARPS, 1, ATTENTION_STAGES>{a}.run(); }
