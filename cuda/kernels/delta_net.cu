// Gated DeltaNet, token by token, for one HEAD_SIZE.
//
// A slot holds the state after its committed tokens, and some tokens' inputs: the convolution's history, and then the
// tentative tokens. Those of them that were accepted are replayed ahead of the slot's next span, in the same pass over
// the state. So a span's tokens count from its first replayed one, and those below 0 are the history.
#include "common.cuh"

struct Span {
    u32 first_row, rows, tentative, slot, replayed, is_fresh;
};

struct Batch {
    const Span* spans;
    float* slots;
    const float *qkv, *alpha, *beta;
    // A row per token, laid out as the inputs are: queries, keys and values, then decays and strengths.
    float* prepared;
    u32 key_heads, value_heads, history, width;

    DEVICE u32 channels() const { return (2 * key_heads + value_heads) * HEAD_SIZE; }
    DEVICE u64 state_floats() const { return (u64)value_heads * HEAD_SIZE * HEAD_SIZE; }

    DEVICE float* state(const Span& span) const {
        return slots + span.slot * (state_floats() + (u64)(history + MAX_TENTATIVE) * width);
    }

    DEVICE float* kept(const Span& span, int token) const {
        return state(span) + state_floats() + (u64)(token + (int)history) * width;
    }

    DEVICE float input(const Span& span, int token, u32 column) const {
        if (token < (int)span.replayed) return span.is_fresh ? 0.0f : kept(span, token)[column];
        u64 row = span.first_row + token - span.replayed;
        if (column < channels()) return qkv[row * channels() + column];
        column -= channels();
        return column < value_heads ? alpha[row * value_heads + column] : beta[row * value_heads + column - value_heads];
    }

    // blockIdx.z is the span.
    DEVICE float* prepared_row(const Span& span, u32 token) const {
        return prepared + (u64)(span.first_row + blockIdx.z * MAX_TENTATIVE + token) * width;
    }
};

struct Prepare {
    Batch batch;
    const float *conv, *decay_rate, *dt_bias;
};

// Convolves, normalizes queries and keys, and works out the gates. A warp per token (x) and head (y).
KERNEL(128) prepare(Prepare a) {
    const Batch& batch = a.batch;
    Span span = batch.spans[blockIdx.z];
    u32 token = blockIdx.x, head = blockIdx.y * 4 + threadIdx.x / 32, channels = batch.channels();
    if (token >= span.replayed + span.rows || head * HEAD_SIZE >= channels) return;
    float values[HEAD_SIZE / 32] = {}, squares = 0.0f;
    u32 first = head * HEAD_SIZE + lane_index();
#pragma unroll 1
    for (u32 tap = 0; tap <= batch.history; tap++) {
#pragma unroll
        for (int run = 0; run < HEAD_SIZE / 32; run++) {
            float input = batch.input(span, (int)(token + tap - batch.history), first + 32 * run);
            values[run] = fmaf(a.conv[tap * channels + first + 32 * run], input, values[run]);
        }
    }
#pragma unroll
    for (int run = 0; run < HEAD_SIZE / 32; run++) {
        values[run] = silu(values[run]);
        squares = fmaf(values[run], values[run], squares);
    }
    bool is_value = head >= 2 * batch.key_heads;
    float factor = is_value ? 1.0f : 1.0f / sqrtf(warp_sum(squares) + 1e-6f);
    if (head < batch.key_heads) factor /= sqrtf(HEAD_SIZE);
    float* prepared = batch.prepared_row(span, token);
#pragma unroll
    for (int run = 0; run < HEAD_SIZE / 32; run++) prepared[first + 32 * run] = values[run] * factor;

    if (!is_value || lane_index() != 0) return;
    u32 value_head = head - 2 * batch.key_heads, decay = channels + value_head, strength = decay + batch.value_heads;
    float step = batch.input(span, token, decay) + a.dt_bias[value_head];
    prepared[decay] = expf(a.decay_rate[value_head] * (step > 20.0f ? step : log1pf(expf(step))));
    prepared[strength] = sigmoid(batch.input(span, token, strength));
}

// Eight lanes hold the state's vector for one value dimension, each every eighth run of four entries.
constexpr int VECTOR_LANES = 8, ENTRIES = HEAD_SIZE / VECTOR_LANES;

DEVICE void load_entries(const float* vector, float (&entries)[ENTRIES]) {
#pragma unroll
    for (int at = 0; at < ENTRIES; at += 4) {
        load_quad(vector + at * VECTOR_LANES + threadIdx.x % VECTOR_LANES * 4, entries + at);
    }
}

DEVICE void store_entries(float* vector, const float (&entries)[ENTRIES]) {
#pragma unroll
    for (int at = 0; at < ENTRIES; at += 4) {
        float4 four = make_float4(entries[at], entries[at + 1], entries[at + 2], entries[at + 3]);
        *(float4*)(vector + at * VECTOR_LANES + threadIdx.x % VECTOR_LANES * 4) = four;
    }
}

// Four chains, since a token's time is their latency.
DEVICE float dot(const float (&left)[ENTRIES], const float (&right)[ENTRIES]) {
    float sums[4] = {};
#pragma unroll
    for (int at = 0; at < ENTRIES; at++) sums[at % 4] = fmaf(left[at], right[at], sums[at % 4]);
    return warp_sum<VECTOR_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Moves the inputs that the slot needs next to its front. A thread reads each row of a column before it writes it.
DEVICE void keep_inputs(const Batch& batch, const Span& span, int committed) {
    u32 columns = batch.channels() + 2 * batch.value_heads;
    for (u32 column = thread_index(); column < columns; column += gridDim.x * blockDim.x) {
#pragma unroll 1
        for (int token = -(int)batch.history; token < (int)span.tentative; token++) {
            batch.kept(span, token)[column] = batch.input(span, committed + token, column);
        }
    }
}

struct Recur {
    Batch batch;
    float* readouts;
};

// The delta rule. The state stays in registers for the whole span.
KERNEL(128) recur(Recur a) {
    const Batch& batch = a.batch;
    Span span = batch.spans[blockIdx.z];
    u32 dim = thread_index() / VECTOR_LANES, head = dim / HEAD_SIZE, channels = batch.channels();
    u32 queries = head % batch.key_heads * HEAD_SIZE, keys = queries + batch.key_heads * HEAD_SIZE;
    u32 tokens = span.replayed + span.rows, committed = tokens - span.tentative;
    float* stored = batch.state(span) + (u64)dim * HEAD_SIZE;
    float state[ENTRIES] = {}, key[ENTRIES], query[ENTRIES];
    if (!span.is_fresh) load_entries(stored, state);
#pragma unroll 1
    for (u32 token = 0;; token++) {
        if (token == committed) store_entries(stored, state);
        if (token == tokens) break;
        const float* prepared = batch.prepared_row(span, token);
        load_entries(prepared + keys, key);
        load_entries(prepared + queries, query);
        float decay = prepared[channels + head], strength = prepared[channels + batch.value_heads + head];
        float value = prepared[2 * batch.key_heads * HEAD_SIZE + dim];
#pragma unroll
        for (int at = 0; at < ENTRIES; at++) state[at] *= decay;
        float change = strength * (value - dot(state, key));
#pragma unroll
        for (int at = 0; at < ENTRIES; at++) state[at] = fmaf(key[at], change, state[at]);
        if (token < span.replayed) continue;
        float readout = dot(state, query);
        u64 row = span.first_row + token - span.replayed;
        if (threadIdx.x % VECTOR_LANES == 0) a.readouts[row * batch.value_heads * HEAD_SIZE + dim] = readout;
    }
    keep_inputs(batch, span, committed);
}

struct Finish {
    const float *readouts, *gate, *norm;
    Activations output;
    u64 heads;
    float eps;
};

// The gated norm. A warp per row and head.
KERNEL(128) finish(Finish a) {
    u64 head = thread_index() / 32, first = head * HEAD_SIZE;
    if (head >= a.heads) return;
    float squares = 0.0f;
    for (u32 dim = lane_index(); dim < HEAD_SIZE; dim += 32) {
        squares = fmaf(a.readouts[first + dim], a.readouts[first + dim], squares);
    }
    float inverse = 1.0f / sqrtf(warp_sum(squares) / HEAD_SIZE + a.eps);
#pragma unroll
    for (u32 run = 0; run < HEAD_SIZE / 32; run++) {
        u32 dim = 32 * run + lane_index();
        a.output.store(first + dim, a.readouts[first + dim] * inverse * a.norm[dim] * silu(a.gate[first + dim]));
    }
}
