// Paged attention: what comes before the products with keys and values, and what comes after.
#include "activations.cuh"
#include "kv_rotation.cuh"
#if __CUDA_ARCH__ >= 750 && VALUE_BITS < 32 && (HEAD_SIZE == 64 || HEAD_SIZE == 128 || HEAD_SIZE == 256)
#include "flash_attention.cuh"
#else
#include "plain_attention.cuh"
#endif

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
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    const float* input = is_query ? a.query + (row * heads + head) * a.query_stride
                                  : (is_value ? a.value : a.key) + (row * kv_heads + (head - heads) % kv_heads) * HEAD_SIZE;
    const float* norm = is_query ? a.query_norm : is_value ? nullptr : a.key_norm;
    if (norm) prefetch(norm, 4 * HEAD_SIZE, lane_index(), 32);
    if (row >= a.rows) return await_inputs();
    prefetch(a.rotary + row * 2 * a.pairs, 8 * a.pairs, lane_index(), 32);
    Place place = a.pages.place(row);
    PageHead page = a.pages.head(place, place.position, is_query ? 0 : head - heads);
    await_inputs();
    float inverse = 1.0f, values[RUNS];
    if (norm) {
        float squares = 0.0f;
#pragma unroll
        for (u32 run = 0; run < RUNS; run++) {
            float value = 32 * run + lane_index() < HEAD_SIZE ? input[32 * run + lane_index()] : 0.0f;
            squares = fmaf(value, value, squares);
        }
        inverse = 1.0f / sqrtf(warp_sum(squares) / HEAD_SIZE + a.eps);
    }
    auto normed = [&](u32 dim) { return norm ? input[dim] * inverse * norm[dim] : input[dim]; };
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) values[run] = 32 * run + lane_index() < HEAD_SIZE ? normed(32 * run + lane_index()) : 0.0f;
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) {
        u32 dim = 32 * run + lane_index();
        if (!is_value && dim < 2 * a.pairs) {
            bool is_second = a.adjacent_pairs ? dim % 2 : dim >= a.pairs;
            u32 pair = a.adjacent_pairs ? dim / 2 : dim - is_second * a.pairs;
            float other = normed(a.adjacent_pairs ? dim ^ 1 : pair + !is_second * a.pairs);
            const float* cosines = a.rotary + row * 2 * a.pairs;
            values[run] = values[run] * cosines[pair] + (is_second ? other : -other) * cosines[a.pairs + pair];
        }
    }
    if constexpr (VALUE_BITS == 4) rotate_head(values, is_value);
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) {
        u32 dim = 32 * run + lane_index();
        float value = values[run];
        if (!is_query) {
            page.store(place.position % PAGE_TOKENS, dim, value);
        } else if (dim < HEAD_SIZE) {
            store_query(a.queries + (row * heads + head) * HEAD_SIZE, dim, value * (LOG2_E / sqrtf(HEAD_SIZE)));
        }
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
template <u32 ROUND> DEVICE void finish(const Finish& a) {
    const Partials& partials = a.partials;
    u64 index = (u64)partials.first_row * a.pages.heads * HEAD_SIZE + thread_index();
    u32 dim = index % HEAD_SIZE, head = index / HEAD_SIZE % a.pages.heads, row = index / HEAD_SIZE / a.pages.heads;
    if (row >= partials.first_row + partials.rows) return await_inputs();
    u32 count = min(partials.slots, KvBlocks::of(a.pages.place(row).position) + 1);
    await_inputs();
    float gate = a.gated ? a.gated[2 * (index - dim) + HEAD_SIZE + dim] : 0.0f;
    const float* first = partials.of(a.pages, row, head, 0);
    Weighted chains[CHAINS];
#pragma unroll 1
    for (u32 slot = 0; slot < count; slot += ROUND) {
        // The loads of a round are under way together.
        Weighted loaded[ROUND];
#pragma unroll
        for (u32 at = 0; at < ROUND; at++) {
            const float* partial = first + (slot + at) * PARTIAL_FLOATS;
            if (slot + at < count) loaded[at] = Weighted{*(const Softmax*)(partial + HEAD_SIZE), partial[place_in_partial(dim)]};
        }
#pragma unroll
        for (u32 at = 0; at < ROUND; at++) chains[at % CHAINS].merge(loaded[at]);
    }
#pragma unroll
    for (u32 chain = 1; chain < CHAINS; chain++) chains[0].merge(chains[chain]);
    float value = chains[0].sum / chains[0].softmax.total;
    if constexpr (VALUE_BITS == 4) value = unrotate_value(value, dim);
    a.output.store(index, value * (a.gated ? sigmoid(gate) : 1.0f));
}

KERNEL(128, 2) finish_few(Finish a) { finish<9 * CHAINS>(a); }
KERNEL(128) finish_many(Finish a) { finish<CHAINS>(a); }
