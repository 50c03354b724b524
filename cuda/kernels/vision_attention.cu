// A vision tower's attention, of every row to every row, for heads of HEAD_SIZE, in tiles of TILE_QUERIES.
#include "common.cuh"

struct Turn {
    float* qkv;
    const float* rotary;
    u64 count;
    u32 heads;
};

// A thread per pair of each query and key. Queries are also scaled for the softmax.
KERNEL(256) turn_heads(Turn a) {
    constexpr u32 PAIRS = HEAD_SIZE / 2;
    u64 index = thread_index();
    if (index >= a.count) return;
    u32 pair = index % PAIRS, head = index / PAIRS % (2 * a.heads);
    u64 row = index / PAIRS / (2 * a.heads);
    float* values = a.qkv + (row * 3 * a.heads + head) * HEAD_SIZE + pair;
    float cosine = a.rotary[row * HEAD_SIZE + pair], sine = a.rotary[row * HEAD_SIZE + PAIRS + pair];
    float first = values[0], second = values[PAIRS], factor = head < a.heads ? 1.0f / sqrtf(HEAD_SIZE) : 1.0f;
    values[0] = (first * cosine - second * sine) * factor;
    values[PAIRS] = (second * cosine + first * sine) * factor;
}

constexpr u32 TILE_KEYS = 32, THREADS = 2 * TILE_QUERIES;
// Eight lanes share four queries. Each scores four keys of a tile, and sums OWN_DIMS dimensions of the values.
constexpr u32 OWN_DIMS = (HEAD_SIZE + 7) / 8, DIMS_IN_FOURS = HEAD_SIZE / 32 * 4;

// As far as it can be, a lane's dimensions come in runs of four, which are one load each.
DEVICE u32 own_dim(u32 lane, u32 at) { return at < DIMS_IN_FOURS ? at / 4 * 32 + lane * 4 + at % 4 : at * 8 + lane; }

struct AttendWhole {
    const float* qkv;
    float* output;
    u32 rows, heads, first_tile;

    // Zero past the last row and the last dimension.
    DEVICE float at(u32 row, u32 head, u32 dim) const {
        return row < rows && dim < HEAD_SIZE ? __ldg(qkv + ((u64)row * 3 * heads + head) * HEAD_SIZE + dim) : 0.0f;
    }
};

// A block takes one head of a tile of queries through all keys, with a running softmax, so no score leaves the chip.
KERNEL(THREADS) attend_whole(AttendWhole a) {
    __shared__ __align__(16) float queries[HEAD_SIZE][TILE_QUERIES], keys[HEAD_SIZE][TILE_KEYS + 4];
    __shared__ __align__(16) float values[TILE_KEYS][8 * OWN_DIMS], weights[TILE_KEYS][TILE_QUERIES + 4];
    u32 head = blockIdx.y, first_row = (a.first_tile + blockIdx.x) * TILE_QUERIES;
    u32 lane = threadIdx.x % 8, query = threadIdx.x / 8 * 4;
#pragma unroll 4
    for (u32 index = threadIdx.x; index < TILE_QUERIES * HEAD_SIZE; index += THREADS) {
        queries[index % HEAD_SIZE][index / HEAD_SIZE] = a.at(first_row + index / HEAD_SIZE, head, index % HEAD_SIZE);
    }
    float largest[4] = {LOWEST, LOWEST, LOWEST, LOWEST}, totals[4] = {}, mixed[4][OWN_DIMS] = {};
#pragma unroll 1
    for (u32 first_key = 0; first_key < a.rows; first_key += TILE_KEYS) {
        __syncthreads();
#pragma unroll 2
        for (u32 index = threadIdx.x; index < TILE_KEYS * 8 * OWN_DIMS; index += THREADS) {
            u32 key = index / (8 * OWN_DIMS), dim = index % (8 * OWN_DIMS);
            if (dim < HEAD_SIZE) keys[dim][key] = a.at(first_key + key, a.heads + head, dim);
            values[key][dim] = a.at(first_key + key, 2 * a.heads + head, dim);
        }
        __syncthreads();

        float scores[4][4] = {};
#pragma unroll 4
        for (u32 dim = 0; dim < HEAD_SIZE; dim++) {
            float of_queries[4], of_keys[4];
            load_quad(&queries[dim][query], of_queries);
            load_quad(&keys[dim][4 * lane], of_keys);
#pragma unroll
            for (int at = 0; at < 16; at++) {
                scores[at / 4][at % 4] = fmaf(of_queries[at / 4], of_keys[at % 4], scores[at / 4][at % 4]);
            }
        }
#pragma unroll
        for (int row = 0; row < 4; row++) {
            float most = largest[row];
#pragma unroll
            for (int key = 0; key < 4; key++) {
                if (first_key + 4 * lane + key >= a.rows) scores[row][key] = minus_infinity();
                most = fmaxf(most, scores[row][key]);
            }
#pragma unroll
            for (int distance = 4; distance > 0; distance /= 2) {
                most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, distance));
            }
            float kept = expf(largest[row] - most);
            largest[row] = most;
            totals[row] *= kept;
#pragma unroll
            for (int at = 0; at < OWN_DIMS; at++) mixed[row][at] *= kept;
#pragma unroll
            for (int key = 0; key < 4; key++) totals[row] += scores[row][key] = expf(scores[row][key] - most);
        }
#pragma unroll
        for (int key = 0; key < 4; key++) {
            *(float4*)&weights[4 * lane + key][query] =
                make_float4(scores[0][key], scores[1][key], scores[2][key], scores[3][key]);
        }
        __syncwarp();

#pragma unroll 4
        for (u32 key = 0; key < TILE_KEYS; key++) {
            float of_queries[4];
            load_quad(&weights[key][query], of_queries);
#pragma unroll
            for (int at = 0; at < OWN_DIMS; at++) {
                float value = values[key][own_dim(lane, at)];
#pragma unroll
                for (int row = 0; row < 4; row++) mixed[row][at] = fmaf(of_queries[row], value, mixed[row][at]);
            }
        }
    }
#pragma unroll
    for (int row = 0; row < 4; row++) {
        float inverse = 1.0f / warp_sum<8>(totals[row]);
        u64 output_row = first_row + query + row;
#pragma unroll
        for (int at = 0; at < OWN_DIMS; at++) {
            if (output_row < a.rows && own_dim(lane, at) < HEAD_SIZE) {
                a.output[(output_row * a.heads + head) * HEAD_SIZE + own_dim(lane, at)] = mixed[row][at] * inverse;
            }
        }
    }
}
