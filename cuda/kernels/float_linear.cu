// Linear layers of f32, bf16 or f16, as VALUE_BYTES and IS_F16 say. A panel is a run of chunks: 16 bytes of each of
// its rows. Rows and inputs are padded with zeros to whole units.
//
// Tensor cores would round the inputs, and could not keep the order of the matvec's sums, so only calibration uses them.
#include "linear.cuh"
#include "rms_norm.cuh"

constexpr int CHUNK_VALUES = 16 / VALUE_BYTES, UNIT_CHUNKS = 32 / CHUNK_VALUES;

DEVICE u32 panel_bytes(u32 units) { return units * UNIT_CHUNKS * PANEL_ROWS * 16; }

DEVICE const uint4* first_chunk(const u8* weights, u64 panel, u32 units, u32 row) {
    return (const uint4*)weights + panel * units * UNIT_CHUNKS * PANEL_ROWS + row;
}

DEVICE float value_of(u32 bits) { return VALUE_BYTES == 4 ? __uint_as_float(bits) : IS_F16 ? from_f16(bits) : from_bf16(bits); }

DEVICE void widen(const uint4& chunk, float (&values)[CHUNK_VALUES]) {
    u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int at = 0; at < CHUNK_VALUES; at++) {
        u32 word = words[at * VALUE_BYTES / 4];
        values[at] = value_of(VALUE_BYTES == 2 && at % 2 ? word >> 16 : word);
    }
}

struct FloatSlice {
    // Each round fetches the next one's weights, for the reason that `BlockSlice` gives.
    template <int TOKENS>
    static DEVICE void sum(const Linear& a, const Tile& tile, const u8* weights, u64 panel, u32 begin, u32 end,
                           float* sums) {
        // The assembler runs out of registers sooner for Volta and Blackwell.
        constexpr int CHUNKS = TOKENS > (__CUDA_ARCH__ == 700 || __CUDA_ARCH__ >= 1200 ? 1 : 4) ? 2 : 4;
        const uint4* chunks = first_chunk(weights, panel, a.units, threadIdx.x) + begin * UNIT_CHUNKS * PANEL_ROWS;
        uint4 next[CHUNKS];
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) next[chunk] = __ldg(chunks + chunk * PANEL_ROWS);
        const float4* inputs[TOKENS];
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            inputs[token] = (const float4*)a.input_values(tile, token);
        }
        await_inputs();
#pragma unroll 1
        for (u32 first = begin * UNIT_CHUNKS; first < end * UNIT_CHUNKS; first += CHUNKS) {
            float row[CHUNKS][CHUNK_VALUES];
            chunks += CHUNKS * PANEL_ROWS;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) widen(next[chunk], row[chunk]);
            if (first + CHUNKS < end * UNIT_CHUNKS) {
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++) next[chunk] = __ldg(chunks + chunk * PANEL_ROWS);
            }
#pragma unroll
            for (int token = 0; token < TOKENS; token++) {
                const float4* four = inputs[token] + first * (CHUNK_VALUES / 4);
#pragma unroll
                for (int at = 0; at < CHUNKS * CHUNK_VALUES; at += 4) {
                    const float* values = &row[at / CHUNK_VALUES][at % CHUNK_VALUES];
                    float4 input = four[at / 4];
                    sums[token] = fmaf(values[1], input.y, fmaf(values[0], input.x, sums[token]));
                    sums[token] = fmaf(values[3], input.w, fmaf(values[2], input.z, sums[token]));
                }
            }
        }
    }
};

// Left to choose the number of blocks on a multiprocessor, the assembler spills registers to fit one more.
KERNEL(256, 2) matvec_1(Linear a) { multiply_vectors<1, FloatSlice>(a); }
KERNEL(256, 2) matvec_4(Linear a) { multiply_vectors<4, FloatSlice>(a); }
KERNEL(256, 1) matvec_8(Linear a) { multiply_vectors<8, FloatSlice>(a); }

#include "narrow_linear.cuh"
#include "tf32_linear.cuh"

// A block stages a unit of 128 rows and 64 tokens, and a thread sums 8 rows for 4 tokens.
KERNEL(256) matmul_64(Linear a) {
    constexpr u32 ROWS = 128, TILE_TOKENS = 64;
    __shared__ __align__(16) float staged_rows[32][ROWS], staged_tokens[32][TILE_TOKENS];
    Tile tile = a.tile(TILE_TOKENS);
    Target target = a.target(tile, panel_bytes(a.units));
    u32 first_row = (a.panel_block() - target.first_block) * ROWS;
    if (!target.weights || first_row >= target.output_columns) return;
    u32 loaded_row = threadIdx.x % ROWS, loaded_token = threadIdx.x % TILE_TOKENS;
    u64 panel = a.stored_panel(target, (first_row + loaded_row) / PANEL_ROWS);
    const uint4* chunks = first_chunk(target.weights, panel, a.units, loaded_row % PANEL_ROWS);
    const float4* inputs = (const float4*)a.input_values(tile, loaded_token);
    // A warp takes 32 rows of 32 tokens, so one that has only padding can skip its work.
    u32 row = threadIdx.x / 32 % 4 * 32 + threadIdx.x % 4 * 4, token = threadIdx.x / 128 * 32 + lane_index() / 4 * 4;
    bool has_work = first_row + row < target.output_columns && token < tile.count;

    float sums[4][8] = {}, totals[4][8] = {};
    u32 slice_end = a.slice_units;
#pragma unroll 1
    for (u32 unit = 0; unit < a.units; unit++) {
        __syncthreads();
#pragma unroll
        for (u32 pair = 0; pair < UNIT_CHUNKS; pair += 2) {
            u32 chunk = pair + threadIdx.x / ROWS;
            float values[CHUNK_VALUES];
            widen(__ldg(chunks + (unit * UNIT_CHUNKS + chunk) * PANEL_ROWS), values);
#pragma unroll
            for (int at = 0; at < CHUNK_VALUES; at++) staged_rows[chunk * CHUNK_VALUES + at][loaded_row] = values[at];
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            u32 column = threadIdx.x / TILE_TOKENS * 8 + 4 * half;
            float4 input = inputs[8 * unit + column / 4];
            staged_tokens[column][loaded_token] = input.x, staged_tokens[column + 1][loaded_token] = input.y;
            staged_tokens[column + 2][loaded_token] = input.z, staged_tokens[column + 3][loaded_token] = input.w;
        }
        __syncthreads();
        if (!has_work) continue;
#pragma unroll 4
        for (int column = 0; column < 32; column++) {
            float4 near = *(float4*)&staged_rows[column][row], far = *(float4*)&staged_rows[column][row + 16];
            float4 input = *(float4*)&staged_tokens[column][token];
            float weights[8] = {near.x, near.y, near.z, near.w, far.x, far.y, far.z, far.w};
            float values[4] = {input.x, input.y, input.z, input.w};
#pragma unroll
            for (int at = 0; at < 32; at++) {
                sums[at / 8][at % 8] = fmaf(weights[at % 8], values[at / 8], sums[at / 8][at % 8]);
            }
        }
        if (unit + 1 == slice_end || unit + 1 == a.units) {
            slice_end += a.slice_units;
#pragma unroll
            for (int at = 0; at < 32; at++) {
                totals[at / 8][at % 8] += sums[at / 8][at % 8];
                sums[at / 8][at % 8] = 0.0f;
            }
        }
    }
#pragma unroll
    for (int at = 0; at < 32; at++) {
        if (token + at / 8 >= tile.count) break;
        u32 column = first_row + row + at % 8 / 4 * 16 + at % 4;
        a.store(target, a.output_row(tile, token + at / 8), column, totals[at / 8][at % 8]);
    }
}

#if VALUE_BYTES == 4
typedef u32 Value;
#else
typedef u16 Value;
#endif

DEVICE u64 value_index(u64 row, u32 column, u32 columns) {
    u64 chunk = row / PANEL_ROWS * ((columns + 31) / 32 * UNIT_CHUNKS) + column / CHUNK_VALUES;
    return (chunk * PANEL_ROWS + row % PANEL_ROWS) * CHUNK_VALUES + column % CHUNK_VALUES;
}

// A thread per row and unit.
KERNEL(256) pack(Pack a) {
    u64 index = thread_index();
    if (index >= a.count) return;
    u32 units = (a.columns + 31) / 32, first = index / PANEL_ROWS % units * 32;
    u64 row = a.first_padded_row + index / PANEL_ROWS / units * PANEL_ROWS + index % PANEL_ROWS;
    const Value* stored = (const Value*)a.row(row, a.columns * VALUE_BYTES);
    uint4* chunks = (uint4*)((Value*)a.panels + value_index(row, first, a.columns));
#pragma unroll 1
    for (int chunk = 0; chunk < UNIT_CHUNKS; chunk++) {
        u32 words[4] = {};
#pragma unroll
        for (int at = 0; at < CHUNK_VALUES; at++) {
            u32 column = first + chunk * CHUNK_VALUES + at;
            if (stored && column < a.columns) words[at * VALUE_BYTES / 4] |= stored[column] << at * VALUE_BYTES % 4 * 8;
        }
        chunks[chunk * PANEL_ROWS] = make_uint4(words[0], words[1], words[2], words[3]);
    }
}

KERNEL(256) embed(Embed a) {
    u64 index = thread_index();
    if (index >= a.count) return;
    u32 bits = ((const Value*)a.weights)[value_index(a.row(index), index % a.columns, a.columns)];
    a.output[index] = value_of(bits);
}
