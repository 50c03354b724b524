// The solver's operations that stream through a matrix once.
#include "common.cuh"

struct ColumnSquares {
    float* sums;
    const float* input;
    u32 rows, columns;
};

// A block takes 32 columns, and each of its 16 warps every sixteenth row.
KERNEL(512) add_column_squares(ColumnSquares a) {
    __shared__ float of_warps[16][32];
    u32 column = blockIdx.x * 32 + lane_index(), warp = threadIdx.x / 32;
    float sum = 0.0f;
#pragma unroll 4
    for (u32 row = warp; row < a.rows && column < a.columns; row += 16) {
        float value = a.input[(u64)row * a.columns + column];
        sum = fmaf(value, value, sum);
    }
    of_warps[warp][lane_index()] = sum;
    __syncthreads();
    if (warp > 0 || column >= a.columns) return;
    for (int other = 1; other < 16; other++) sum += of_warps[other][lane_index()];
    a.sums[column] += sum;
}

struct AddScaled {
    float* sum;
    const float* addend;
    u64 count;
    float factor;
};

KERNEL(256) add_scaled(AddScaled a) {
    u64 index = thread_index();
    if (index < a.count) a.sum[index] += a.factor * a.addend[index];
}

struct Scale {
    float* values;
    const float* factors;
    u32 columns, by_row;
};

// A block takes a row.
KERNEL(256) scale(Scale a) {
    for (u32 column = threadIdx.x; column < a.columns; column += 256) {
        a.values[(u64)blockIdx.x * a.columns + column] *= a.factors[a.by_row ? blockIdx.x : column];
    }
}

struct Diagonal {
    const float* square;
    float* output;
    u32 size;
};

KERNEL(256) diagonal(Diagonal a) {
    u64 index = thread_index();
    if (index < a.size) a.output[index] = a.square[index * (a.size + 1)];
}

struct RowProducts {
    const float *left, *right;
    // Of the columns; ones if null.
    const float* weights;
    // One of these is null.
    double* sums;
    float* root_means;
    u32 columns;
    // Whether both are lower triangles, which stand for symmetric matrices.
    u32 are_triangles;
};

// A block sums a row's products, in f64 so that no square overflows.
KERNEL(128) row_products(RowProducts a) {
    u64 row = blockIdx.x, first = row * a.columns;
    double sum = 0.0;
    for (u32 column = threadIdx.x; column < (a.are_triangles ? row + 1 : a.columns); column += 128) {
        float weight = a.weights ? a.weights[column] : a.are_triangles && column < row ? 2.0f : 1.0f;
        sum = fma((double)a.left[first + column] * a.right[first + column], (double)weight, sum);
    }
    sum = block_sum<128>(sum);
    if (threadIdx.x == 0 && a.sums) a.sums[row] = sum;
    if (threadIdx.x == 0 && a.root_means) a.root_means[row] = sqrt(sum / a.columns);
}

struct Prepare {
    const float* weights;
    // The original index of each column; null if they stay in place.
    const u32* order;
    float *output, *is_not_finite;
    u32 columns;
    float negligible, farthest;
};

// Puts a row of weights in the order of rounding, and within the range in which the search is safe.
KERNEL(256) prepare_weights(Prepare a) {
    u64 first = (u64)blockIdx.x * a.columns;
    for (u32 column = threadIdx.x; column < a.columns; column += 256) {
        float weight = a.weights[first + (a.order ? a.order[column] : column)];
        if (!is_finite(weight)) *a.is_not_finite = 1.0f;
        a.output[first + column] = fabsf(weight) < a.negligible ? 0.0f : fminf(fmaxf(weight, -a.farthest), a.farthest);
    }
}

// As on the host.
struct LogitSums {
    double sum, lead;
    float largest;
    u32 best;
    float label_logit;
    u32 padding;
};

struct Logits {
    const float *own, *others;
    const u32* labels;
    LogitSums* sums;
    u32 columns;
};

// A block takes a row. A NaN or an infinity shows in the sums.
KERNEL(256) logit_sums(Logits a) {
    const float *own = a.own + (u64)blockIdx.x * a.columns, *others = a.others + (u64)blockIdx.x * a.columns;
    float largest = LOWEST;
    for (u32 column = threadIdx.x; column < a.columns; column += 256) largest = fmaxf(largest, own[column]);
    largest = block_max<256>(largest);
    double sum = 0.0, lead = 0.0;
    u32 best = NONE;
    for (u32 column = threadIdx.x; column < a.columns; column += 256) {
        float logit = own[column], weight = is_finite(logit) ? expf(logit - largest) : not_a_number();
        sum += weight;
        lead = fma((double)weight, (double)(logit - others[column]), lead);
        if (logit == largest) best = min(best, column);
    }
    sum = block_sum<256>(sum), lead = block_sum<256>(lead), best = ~block_max<256>(~best);
    u32 label = a.labels[blockIdx.x];
    if (threadIdx.x == 0) a.sums[blockIdx.x] = {sum, lead, largest, best, label < a.columns ? own[label] : 0.0f, 0};
}
