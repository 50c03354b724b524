// Linear layers of one block type: integer sums within a group, f32 across groups.
#include "panel.cuh"

DEVICE int dot4(int left, int right, int sum) {
#if __CUDA_ARCH__ >= 610
    return __dp4a(left, right, sum);
#else
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) sum += (i8)(left >> shift) * (i8)(right >> shift);
    return sum;
#endif
}

// Only as much as the type reads.
DEVICE float4 load_stats(const float4* stats) {
    if (!HAS_MINS) return make_float4(__ldg(&stats->x), 0.0f, 0.0f, 0.0f);
    if (UNIT_GROUPS == 2) return __ldg(stats);
    float2 both = __ldg((const float2*)stats);
    return make_float4(both.x, both.y, 0.0f, 0.0f);
}

struct BlockSlice {
    template <int TOKENS>
    static DEVICE void sum(const Linear& a, const Tile& tile, const u8* weights, u64 panel, u32 begin, u32 end,
                           float (&sums)[TOKENS]) {
        // Enough loads in flight to keep the memory busy. With more tokens, their arithmetic hides the wait.
        constexpr int UNROLL = __CUDA_ARCH__ < 610 || TOKENS == 8 ? 1 : TOKENS == 4 ? 2 : 4;
        constexpr int BLOCK_UNROLL = BLOCK_UNITS == 1 ? UNROLL : 1, UNIT_UNROLL = BLOCK_UNITS == 1 ? 1 : UNROLL;
        u64 inputs[TOKENS];
#pragma unroll
        for (int token = 0; token < TOKENS; token++) inputs[token] = a.first_input_unit(tile, token);
        const u8* block = weights + block_offset(panel, a.units, begin);
#pragma unroll BLOCK_UNROLL
        for (u32 first = begin; first < end; first += BLOCK_UNITS, block += PANEL_ROWS * BLOCK_BYTES) {
            Header header;
            header.load(block, threadIdx.x);
#pragma unroll UNIT_UNROLL
            for (u32 unit = 0; unit < BLOCK_UNITS; unit++) {
                int codes[8];
                load_unit(block, unit, codes);
                Group groups[UNIT_GROUPS];
#pragma unroll
                for (int group = 0; group < UNIT_GROUPS; group++) groups[group] = header.next();
#pragma unroll
                for (int token = 0; token < TOKENS; token++) {
                    if (token > 0 && token >= tile.count) break;
                    sums[token] = add_unit(sums[token], codes, groups, a.rounded, inputs[token] + first + unit);
                }
            }
        }
    }

    static DEVICE void load_unit(const u8* block, u32 unit, int (&codes)[8]) {
        u32 low[8], high[4];
        load_words<LOW_BITS == 8 ? 4 : LOW_BITS>(block + low_offset(unit, threadIdx.x, 0), low);
        if (LOW_BITS == 8) load_words<4>(block + low_offset(unit, threadIdx.x, 4), low + 4);
        load_words<HIGH_BITS>(block + high_offset(unit, threadIdx.x, 0), high);
#pragma unroll
        for (int word = 0; word < 8; word++) {
            codes[word] = levels(low[word % LOW_BITS], high[HIGH_BITS == 2 ? word % 2 : 0], word);
        }
    }

    static DEVICE float add_unit(float sum, const int (&codes)[8], const Group (&groups)[UNIT_GROUPS],
                                 const Rounded& input, u64 unit) {
        u32 inputs[8];
        load_words<4>((const u8*)input.codes + 32 * unit, inputs);
        load_words<4>((const u8*)input.codes + 32 * unit + 16, inputs + 4);
        float4 stats = load_stats(input.stats + unit);
#pragma unroll
        for (int group = 0; group < UNIT_GROUPS; group++) {
            int dot = DOT_START;
#pragma unroll
            for (int word = group * GROUP_LEN / 4; word < (group + 1) * GROUP_LEN / 4; word++) {
                dot = dot4(codes[word], inputs[word], dot);
            }
            sum = add_group(sum, groups[group], dot, stats, group);
        }
        return sum;
    }
};

MATVEC_KERNELS(BlockSlice)

#if __CUDA_ARCH__ >= 750
#include "block_matmul.cuh"
#endif

// A thread per row and unit.
KERNEL(256) pack(Pack a) {
    u64 index = thread_index();
    if (index >= a.count) return;
    u32 units = a.columns / 32, row = index % PANEL_ROWS, unit = index / PANEL_ROWS % units;
    u64 panel = a.first_padded_row / PANEL_ROWS + index / PANEL_ROWS / units;
    const u8* stored = a.row(panel * PANEL_ROWS + row, a.columns / BLOCK_LEN * BLOCK_BYTES);
    const u8* from = stored + unit / BLOCK_UNITS * BLOCK_BYTES;
    u8* block = a.panels + block_offset(panel, units, unit);
    unit %= BLOCK_UNITS;

    u32 low[LOW_BITS] = {}, high[2] = {};
    if (stored) {
#pragma unroll
        for (int word = 0; word < 8; word++) {
#pragma unroll 1
            for (u32 at = 4 * word; at < 4 * word + 4; at++) {
                u32 code = Gguf::code(from, 32 * unit + at);
                low[word % LOW_BITS] |= (code & ((1 << LOW_BITS) - 1)) << bit_in_word<LOW_BITS>(at);
                high[HIGH_BITS == 2 ? word % 2 : 0] |= code >> LOW_BITS << bit_in_word<HIGH_BITS ? HIGH_BITS : 1>(at);
            }
        }
    }
#pragma unroll
    for (int word = 0; word < LOW_BITS; word++) *(u32*)(block + low_offset(unit, row, word)) = low[word];
#pragma unroll
    for (int word = 0; word < HIGH_BITS; word++) *(u32*)(block + high_offset(unit, row, word)) = high[word];
    if (unit != 0) return;

    u64 bits = stored ? Gguf::d(from) | Gguf::dmin(from) << 16 : 0;
    u32 filled = 16 * (1 + HAS_MINS), group = 0;
#pragma unroll 1
    for (int word = 0; word < HEADER_WORDS; word++, bits >>= 32, filled -= 32) {
        for (; stored && filled < 32 && group < BLOCK_LEN / GROUP_LEN; group++, filled += FIELD_BITS) {
            bits |= (u64)Gguf::fields(from, group) << filled;
        }
        if (is_half_word(word)) {
            *(u16*)(block + header_offset(row, word)) = bits;
        } else {
            *(u32*)(block + header_offset(row, word)) = bits;
        }
    }
}

KERNEL(256) embed(Embed a) {
    u64 index = thread_index();
    if (index >= a.count) return;
    u32 token = a.row(index), row = token % PANEL_ROWS, column = index % a.columns;
    u32 unit = column % BLOCK_LEN / 32, word = column % 32 / 4;
    const u8* block = a.weights + block_offset(token / PANEL_ROWS, a.columns / 32, column / 32);
    Header header;
    header.load(block, row);
#pragma unroll 1
    for (u32 skipped = 0; skipped < column % BLOCK_LEN / GROUP_LEN; skipped++) header.next();
    u32 low = *(const u32*)(block + low_offset(unit, row, word % LOW_BITS));
    u32 high = HIGH_BITS ? *(const u32*)(block + high_offset(unit, row, HIGH_BITS == 2 ? word % 2 : 0)) : 0;
    a.output[index] = header.next().weight((i8)(levels(low, high, word) >> 8 * (column % 4)));
}

struct Decode {
    const u8* blocks;
    float* output;
    u64 count;
};

// From GGUF's bytes.
KERNEL(256) decode(Decode a) {
    u64 index = thread_index();
    if (index < a.count) a.output[index] = decode_weight(a.blocks, index);
}
