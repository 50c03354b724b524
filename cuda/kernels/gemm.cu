// Products of f32 matrices: `output[i][j] = kept * output[i][j] + sign * sum of left(i, k) * right(j, k)`.
//
// Every entry is summed in the order of k, so it does not depend on the tile's size or on the other rows.
#include "tf32.cuh"

constexpr int THREADS = 256, DEPTH = 16;

struct Operand {
    const float* values;
    u32 stride;
    // Whether k runs along a row in memory, and not down a column.
    u32 is_along;
};

struct Gemm {
    Operand left, right;
    float* output;
    u32 stride, first_row, rows, columns, depth;
    // Row i is written up to column i + diagonal.
    u32 diagonal;
    u32 keeps;
    float sign;
};

// DEPTH values of k for each of a tile's rows. The padding spreads a tensor core's fragment over all the banks.
template <int TILE> struct __align__(16) Slice { float values[DEPTH][TILE + 8]; };

// A thread's part of an operand's next slice, which waits in registers while the one before is multiplied.
template <int TILE, bool TF32> struct Loader {
    static constexpr int QUADS = TILE * DEPTH / 4 / THREADS;
    float4 quads[QUADS];

    // Along a row, two neighbouring threads take a whole sector.
    static DEVICE uint2 row_and_k(const Operand& operand, int quad) {
        u32 index = quad * THREADS + threadIdx.x;
        if (operand.is_along) return make_uint2(index / 2 % TILE, (index % 2 + index / (2 * TILE) * 2) * 4);
        return make_uint2(index % (TILE / 4) * 4, index / (TILE / 4));
    }

    DEVICE void load(const Operand& operand, u32 first_row, u32 rows, u32 first_k, u32 depth) {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            uint2 place = row_and_k(operand, quad);
            u32 row = first_row + place.x, k = first_k + place.y;
            u32 line = operand.is_along ? row : k, within = operand.is_along ? k : row;
            int left = row < rows && k < depth ? (operand.is_along ? depth : rows) - within : 0;
            const float* from = operand.values + (u64)line * operand.stride + within;
            if (left >= 4 && (u64)from % 16 == 0) {
                quads[quad] = *(const float4*)from;
            } else {
                quads[quad] = make_float4(left > 0 ? from[0] : 0.0f, left > 1 ? from[1] : 0.0f,
                                          left > 2 ? from[2] : 0.0f, left > 3 ? from[3] : 0.0f);
            }
        }
    }

    DEVICE void store(const Operand& operand, Slice<TILE>& slice) const {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            uint2 place = row_and_k(operand, quad);
            float4 v = quads[quad];
            if constexpr (TF32) v = make_float4(to_tf32(v.x), to_tf32(v.y), to_tf32(v.z), to_tf32(v.w));
            float* to = &slice.values[place.y][place.x];
            if (operand.is_along) {
                to[0] = v.x, to[TILE + 8] = v.y, to[2 * (TILE + 8)] = v.z, to[3 * (TILE + 8)] = v.w;
            } else {
                *(float4*)to = v;
            }
        }
    }
};

// A thread's sums by multiply-adds: runs of four rows by runs of four columns, 64 apart.
template <int TILE> struct PlainSums {
    static constexpr int ROWS = TILE / 16, COLUMNS = TILE / 16;
    float sums[ROWS][COLUMNS] = {};

    static DEVICE u32 row(int index) { return index / 4 * 64 + threadIdx.x / 16 * 4 + index % 4; }
    static DEVICE u32 column(int index) { return index / 4 * 64 + threadIdx.x % 16 * 4 + index % 4; }

    DEVICE void add(const Slice<TILE>& left, const Slice<TILE>& right) {
#pragma unroll 2
        for (int k = 0; k < DEPTH; k++) {
            float a[ROWS], b[COLUMNS];
#pragma unroll
            for (int i = 0; i < ROWS; i += 4) {
                load_quad(&left.values[k][row(i)], a + i);
                load_quad(&right.values[k][column(i)], b + i);
            }
#pragma unroll
            for (int i = 0; i < ROWS * COLUMNS; i++) {
                sums[i / COLUMNS][i % COLUMNS] = fmaf(a[i / COLUMNS], b[i % COLUMNS], sums[i / COLUMNS][i % COLUMNS]);
            }
        }
    }
};

// A thread's sums on tensor cores. The warps divide the tile two by four.
template <int TILE> struct TensorSums {
    static constexpr int ROWS = TILE / 16, COLUMNS = TILE / 16;
    float sums[ROWS][COLUMNS] = {};

    static DEVICE u32 row(int index) { return threadIdx.x / 128 * (TILE / 2) + index * 8 + lane_index() / 4; }
    static DEVICE u32 first_column(int index) { return threadIdx.x / 32 % 4 * (TILE / 4) + index / 2 * 8; }
    static DEVICE u32 column(int index) { return first_column(index) + lane_index() % 4 * 2 + index % 2; }

    DEVICE void add(const Slice<TILE>& left, const Slice<TILE>& right) {
#pragma unroll
        for (int first = 0; first < DEPTH; first += 8) {
            u32 k = first + lane_index() % 4, a[ROWS][2], b[COLUMNS];
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                a[i][0] = __float_as_uint(left.values[k][row(i)]);
                a[i][1] = __float_as_uint(left.values[k + 4][row(i)]);
                b[i] = __float_as_uint(right.values[k + i % 2 * 4][first_column(i) + lane_index() / 4]);
            }
#pragma unroll
            for (int i = 0; i < ROWS; i += 2) {
#pragma unroll
                for (int j = 0; j < COLUMNS; j += 2) {
                    multiply_tf32(&sums[i][j], &sums[i + 1][j], {a[i][0], a[i + 1][0], a[i][1], a[i + 1][1]},
                                  {b[j], b[j + 1]});
                }
            }
        }
    }
};

template <int TILE, bool TF32, typename Sums> DEVICE void multiply(const Gemm& a) {
    __shared__ Slice<TILE> lefts[2], rights[2];
    u32 first_row = a.first_row + blockIdx.y * TILE, first_column = blockIdx.x * TILE;
    if (first_column >= first_row + TILE + a.diagonal) return;

    Loader<TILE, TF32> left, right;
    Sums tile;
    // Each turn fetches one slice and multiplies the one before.
    for (u32 k = 0, turn = 0; k < a.depth + DEPTH; k += DEPTH, turn ^= 1) {
        if (k < a.depth) {
            left.load(a.left, first_row, a.rows, k, a.depth);
            right.load(a.right, first_column, a.columns, k, a.depth);
        }
        if (k > 0) tile.add(lefts[turn ^ 1], rights[turn ^ 1]);
        if (k >= a.depth) break;
        left.store(a.left, lefts[turn]);
        right.store(a.right, rights[turn]);
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < Sums::ROWS; i++) {
        u32 row = first_row + Sums::row(i), end = row < a.rows ? min(a.columns, row + a.diagonal + 1) : 0;
        float* to = a.output + (u64)row * a.stride;
#pragma unroll
        for (int j = 0; j < Sums::COLUMNS; j++) {
            u32 column = first_column + Sums::column(j);
            if (column < end) to[column] = fmaf(a.sign, tile.sums[i][j], a.keeps ? to[column] : 0.0f);
        }
    }
}

KERNEL(THREADS) gemm_64(Gemm a) { multiply<64, false, PlainSums<64>>(a); }
KERNEL(THREADS, 2) gemm_128(Gemm a) { multiply<128, false, PlainSums<128>>(a); }

#if __CUDA_ARCH__ >= 800
KERNEL(THREADS) gemm_tf32_64(Gemm a) { multiply<64, true, TensorSums<64>>(a); }
KERNEL(THREADS, 2) gemm_tf32_128(Gemm a) { multiply<128, true, TensorSums<128>>(a); }
#endif
