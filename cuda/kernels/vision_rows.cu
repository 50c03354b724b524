// A vision tower's operations on rows.
#include "common.cuh"

struct LayerNorm {
    const float *input, *weight, *bias;
    float* output;
    u32 rows, columns;
    float eps;
};

// A warp per row.
KERNEL(256) layer_norm(LayerNorm a) {
    u64 row = thread_index() / 32;
    if (row >= a.rows) return;
    const float* input = a.input + row * a.columns;
    float sum = 0.0f, squares = 0.0f;
    for (u32 column = lane_index(); column < a.columns; column += 32) sum += input[column];
    float mean = warp_sum(sum) / a.columns;
    for (u32 column = lane_index(); column < a.columns; column += 32) {
        squares = fmaf(input[column] - mean, input[column] - mean, squares);
    }
    float inverse = 1.0f / sqrtf(warp_sum(squares) / a.columns + a.eps);
    for (u32 column = lane_index(); column < a.columns; column += 32) {
        a.output[row * a.columns + column] = (input[column] - mean) * inverse * a.weight[column] + a.bias[column];
    }
}

struct Gelu {
    float* values;
    const float* bias;
    u64 count;
    u32 columns, is_exact;
};

KERNEL(256) gelu(Gelu a) {
    constexpr float SQRT_HALF = 0.707106781f, SQRT_8_OVER_PI = 1.595769122f;
    u64 index = thread_index();
    if (index >= a.count) return;
    float x = a.values[index] + a.bias[index % a.columns];
    // (1 + tanh u) / 2 is sigmoid(2u).
    a.values[index] =
        x * (a.is_exact ? 0.5f + 0.5f * erff(x * SQRT_HALF) : sigmoid(SQRT_8_OVER_PI * (x + 0.044715f * x * x * x)));
}
