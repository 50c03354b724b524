// Paged attention. QUERIES heads that share their keys are taken together, so that those are read once for them.
//
// Keys are cut into stretches at fixed positions, and a query's results for the stretches are merged in order. A few
// rows give each stretch a warp of its own; many rows have one warp merge as it goes. The bits are the same.
#include "kv_pages.cuh"

struct Prepare {
    Pages pages;
    const float *query, *key, *value, *query_norm, *key_norm, *rotary;
    float* queries;
    u32 rows, query_stride, pairs, adjacent_pairs;
    float eps;
};

// Norms and rotates queries and keys, and stores keys and values. A warp per row and head.
KERNEL(128) prepare(Prepare a) {
    u32 heads = a.pages.heads, kv_heads = a.pages.kv_heads, all_heads = heads + 2 * kv_heads;
    u64 row = thread_index() / 32 / all_heads;
    u32 head = thread_index() / 32 % all_heads;
    if (row >= a.rows) return;
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    const float* input = is_query ? a.query + (row * heads + head) * a.query_stride
                                  : (is_value ? a.value : a.key) + (row * kv_heads + (head - heads) % kv_heads) * HEAD_SIZE;
    const float* norm = is_query ? a.query_norm : is_value ? nullptr : a.key_norm;
    float inverse = 1.0f;
    if (norm) {
        float squares = 0.0f;
        for (u32 dim = lane_index(); dim < HEAD_SIZE; dim += 32) squares = fmaf(input[dim], input[dim], squares);
        inverse = 1.0f / sqrtf(warp_sum(squares) / HEAD_SIZE + a.eps);
    }
    auto normed = [&](u32 dim) { return norm ? input[dim] * inverse * norm[dim] : input[dim]; };
    Place place = a.pages.place(row);
#pragma unroll 1
    for (u32 run = 0; run < RUNS; run++) {
        u32 dim = 32 * run + lane_index();
        float value = dim < HEAD_SIZE ? normed(dim) : 0.0f;
        if (!is_value && dim < 2 * a.pairs) {
            bool is_second = a.adjacent_pairs ? dim % 2 : dim >= a.pairs;
            u32 pair = a.adjacent_pairs ? dim / 2 : dim - is_second * a.pairs;
            float other = normed(a.adjacent_pairs ? dim ^ 1 : pair + !is_second * a.pairs);
            const float* cosines = a.rotary + row * 2 * a.pairs;
            value = value * cosines[pair] + (is_second ? other : -other) * cosines[a.pairs + pair];
        }
        if (!is_query) {
            a.pages.head(place, place.position, head - heads).store(place.position % PAGE_TOKENS, dim, value);
        } else if (dim < HEAD_SIZE) {
            a.queries[(row * heads + head) * HEAD_SIZE + dim] = value / sqrtf(HEAD_SIZE);
        }
    }
}

// Stretches are 32 keys long up to position 4,096, and twice as long with each doubling after that. So a short context
// still has many, and the longest has only hundreds.
DEVICE u32 stretch_of(u32 position) {
    u32 doublings = 32 - __clz(position / 4096);
    return 64 * doublings + (position >> (5 + doublings));
}

DEVICE u32 stretch_start(u32 stretch) {
    u32 doublings = max(stretch / 64, 1u) - 1;
    return (stretch - 64 * doublings) << (5 + doublings);
}

// The state of a softmax over some keys.
struct Softmax {
    float largest, total;

    // Takes in later keys. Gives the factors for the sums so far, and for theirs.
    DEVICE float2 merge(const Softmax& later) {
        float both = fmaxf(largest, later.largest), kept = expf(largest - both), taken = expf(later.largest - both);
        largest = both;
        total = fmaf(total, kept, later.total * taken);
        return make_float2(kept, taken);
    }
};

// A partial result is a head's weighted sum of values, and then its Softmax.
constexpr u32 PARTIAL_FLOATS = HEAD_SIZE + 4;

struct Partials {
    float* values;
    u32 first_row, rows;
    // Per row and head: one for each stretch, or 1 for all of them merged.
    u32 slots;
    u32 first_key;

    DEVICE float* of(const Pages& pages, u32 row, u32 head, u32 slot) const {
        return values + (((u64)(row - first_row) * pages.heads + head) * slots + slot) * PARTIAL_FLOATS;
    }
};

DEVICE constexpr int power_of_two_from(int least) { return least <= 1 ? 1 : 2 * power_of_two_from((least + 1) / 2); }

// A lane holds DIMS dimensions of every query. A warp scores KEYS keys at a time, and each score ends up in SPREAD lanes.
constexpr int DIMS = power_of_two_from(RUNS), KEYS = 4;
constexpr int SCORES = power_of_two_from(QUERIES) * KEYS, SPREAD = 32 / SCORES;

// A lane's dimensions of one vector, which move in loads and stores of up to 16 bytes.
struct __align__(DIMS < 4 ? 4 * DIMS : 16) Dims {
    float values[DIMS];
};

// Sums every entry over the warp. Each step halves the entries that a lane keeps, which saves most of the shuffles.
template <int COUNT> DEVICE float sum_and_deal(float (&entries)[SCORES]) {
    if constexpr (COUNT == 1) {
        return warp_sum<SPREAD>(entries[0]);
    } else {
        constexpr int HALF = COUNT / 2, DISTANCE = HALF * SPREAD;
        bool keeps_upper = lane_index() & DISTANCE;
#pragma unroll
        for (int at = 0; at < HALF; at++) {
            float lower = entries[at], upper = entries[HALF + at];
            entries[at] = (keeps_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, keeps_upper ? lower : upper, DISTANCE);
        }
        return sum_and_deal<HALF>(entries);
    }
}

DEVICE float from_score(float value, int query, int key) {
    return __shfl_sync(ALL_LANES, value, (query * KEYS + key) * SPREAD);
}

// One warp's work on one stretch.
struct Stretch {
    float sums[QUERIES][DIMS];
    // Of the query whose scores this lane gets.
    Softmax softmax;

    DEVICE void attend(const Pages& pages, const Place& place, u32 kv_head, u32 dim,
                       const Dims (&queries)[QUERIES], u32 first, u32 last) {
        softmax = Softmax{minus_infinity(), 0.0f};
#pragma unroll
        for (int at = 0; at < QUERIES * DIMS; at++) sums[at / DIMS][at % DIMS] = 0.0f;
#pragma unroll 1
        for (u32 start = first - first % KEYS; start <= last; start += KEYS) {
            // A key that is out of reach may hold anything, so one within reach stands in for it, with no weight.
            auto token = [&](int key) { return min(max(start + key, first), last) % PAGE_TOKENS; };
            PageHead keys = pages.head(place, start, kv_head), values{keys.bytes + (u64)pages.kv_heads * HEAD_BYTES};
            float scores[SCORES] = {}, vector[DIMS];
#pragma unroll
            for (int key = 0; key < KEYS; key++) {
                keys.load(token(key), dim, vector);
#pragma unroll
                for (int at = 0; at < QUERIES * DIMS; at++) {
                    float& score = scores[at / DIMS * KEYS + key];
                    score = fmaf(queries[at / DIMS].values[at % DIMS], vector[at % DIMS], score);
                }
            }
            float score = sum_and_deal<SCORES>(scores);
            u32 position = start + lane_index() / SPREAD % KEYS;
            if (position < first || position > last) score = minus_infinity();
            float largest = fmaxf(score, __shfl_xor_sync(ALL_LANES, score, SPREAD));
            largest = fmaxf(softmax.largest, fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2 * SPREAD)));
            float weight = expf(score - largest), kept = expf(softmax.largest - largest);
            softmax = Softmax{largest, fmaf(softmax.total, kept, weight)};
#pragma unroll
            for (int query = 0; query < QUERIES; query++) {
                float factor = from_score(kept, query, 0);
#pragma unroll
                for (int at = 0; at < DIMS; at++) sums[query][at] *= factor;
            }
#pragma unroll
            for (int key = 0; key < KEYS; key++) {
                values.load(token(key), dim, vector);
#pragma unroll
                for (int query = 0; query < QUERIES; query++) {
                    float share = from_score(weight, query, key);
#pragma unroll
                    for (int at = 0; at < DIMS; at++) sums[query][at] = fmaf(share, vector[at], sums[query][at]);
                }
            }
        }
        softmax.total += __shfl_xor_sync(ALL_LANES, softmax.total, SPREAD);
        softmax.total += __shfl_xor_sync(ALL_LANES, softmax.total, 2 * SPREAD);
    }
};

struct Attend {
    Pages pages;
    Partials partials;
    const float* queries;
};

#ifndef ATTENTION_BLOCKS
#define ATTENTION_BLOCKS 2
#endif

// A warp per slot and row (x) and run of heads (y). Rows vary fastest, so that neighbours share keys in the cache.
KERNEL(128, ATTENTION_BLOCKS) attend(Attend a) {
    const Partials& partials = a.partials;
    // Taken from one lane, so that the assembler knows that the warp stays together.
    u32 warp = blockIdx.x * 4 + __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), row = partials.first_row + warp % partials.rows;
    u32 slot = warp / partials.rows, first_head = blockIdx.y * QUERIES;
    Place place = a.pages.place(row);
    u32 first = stretch_of(partials.first_key), last = stretch_of(place.position);
    if (slot >= partials.slots) return;
    if (partials.slots > 1) {
        if (slot < first || slot > last) return;
        first = last = slot;
    }
    // Lanes past the head's end read its start, times a query of zeros.
    bool has_dims = lane_index() * DIMS < HEAD_SIZE;
    u32 dim = has_dims ? lane_index() * DIMS : 0, kv_head = first_head / (a.pages.heads / a.pages.kv_heads);
    const float* stored = a.queries + ((u64)row * a.pages.heads + first_head) * HEAD_SIZE + dim;
    Dims queries[QUERIES] = {};
    if (has_dims) {
#pragma unroll
        for (int query = 0; query < QUERIES; query++) queries[query] = *(const Dims*)(stored + query * HEAD_SIZE);
    }

    Softmax merged{minus_infinity(), 0.0f};
    float* results = partials.of(a.pages, row, first_head, slot);
    u32 result_stride = partials.slots * PARTIAL_FLOATS;
#pragma unroll 1
    for (u32 index = first; index <= last; index++) {
        Stretch stretch;
        u32 start = max(stretch_start(index), partials.first_key), end = min(stretch_start(index + 1) - 1, place.position);
        stretch.attend(a.pages, place, kv_head, dim, queries, start, end);
        float2 factors = merged.merge(stretch.softmax);
#pragma unroll
        for (int query = 0; query < QUERIES; query++) {
            float kept = from_score(factors.x, query, 0), taken = from_score(factors.y, query, 0);
            Dims sums = {}, *result = (Dims*)(results + query * result_stride + dim);
            if (has_dims && index != first) sums = *result;
#pragma unroll
            for (int at = 0; at < DIMS; at++) sums.values[at] = fmaf(sums.values[at], kept, stretch.sums[query][at] * taken);
            if (has_dims) *result = sums;
        }
    }
    u32 query = lane_index() / (KEYS * SPREAD);
    if (lane_index() % (KEYS * SPREAD) == 0 && query < QUERIES) {
        *(Softmax*)(results + query * result_stride + HEAD_SIZE) = merged;
    }
}

struct Finish {
    Pages pages;
    Partials partials;
    // The queries, each followed by its gate; null if there are no gates.
    const float* gated;
    Activations output;
};

// Merges the partial results and gates them. A thread per value.
KERNEL(128) finish(Finish a) {
    const Partials& partials = a.partials;
    u64 index = (u64)partials.first_row * a.pages.heads * HEAD_SIZE + thread_index();
    u32 dim = index % HEAD_SIZE, head = index / HEAD_SIZE % a.pages.heads, row = index / HEAD_SIZE / a.pages.heads;
    if (row >= partials.first_row + partials.rows) return;
    u32 first = partials.slots > 1 ? stretch_of(partials.first_key) : 0;
    u32 last = partials.slots > 1 ? stretch_of(a.pages.place(row).position) : 0;
    Softmax merged{minus_infinity(), 0.0f};
    float sum = 0.0f;
    const float* partial = partials.of(a.pages, row, head, first);
#pragma unroll 4
    for (u32 slot = first; slot <= last; slot++, partial += PARTIAL_FLOATS) {
        float2 factors = merged.merge(*(const Softmax*)(partial + HEAD_SIZE));
        sum = fmaf(sum, factors.x, partial[dim] * factors.y);
    }
    float gate = a.gated ? sigmoid(a.gated[2 * (index - dim) + HEAD_SIZE + dim]) : 1.0f;
    a.output.store(index, sum / merged.total * gate);
}
