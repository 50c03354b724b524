// Linear layers of one block type: integer sums within a group, f32 across groups.
#include "block_matmul.cuh"

// What a thread has asked memory for: UNITS units of its row, and the headers of the blocks that begin among them.
template <int UNITS> struct Fetched {
    u32 low[UNITS][LOW_BITS], high[UNITS][2];
    Header headers[BLOCK_UNITS == 1 ? UNITS : 1];

    // A slice is whole blocks, so only blocks of one unit can end within a fetch.
    static DEVICE bool is_past(u32 first, int at, u32 end) { return BLOCK_UNITS == 1 && at > 0 && first + at >= end; }
    static DEVICE bool begins_block(u32 first, int at) { return BLOCK_UNITS == 1 || (at == 0 && first % BLOCK_UNITS == 0); }

    DEVICE void fetch(const u8* panel, u32 first, u32 end) {
        const u8* first_block = panel + block_offset(0, 0, first);
#pragma unroll
        for (int at = 0; at < UNITS; at++) {
            if (is_past(first, at, end)) continue;
            const u8* block = first_block + (BLOCK_UNITS == 1 ? at * PANEL_ROWS * BLOCK_BYTES : 0);
            const u8* unit = block + (BLOCK_UNITS == 1 ? 0 : (first % BLOCK_UNITS + at) * UNIT_BYTES);
            if (begins_block(first, at)) headers[at].fetch(block, threadIdx.x);
            load_words<LOW_BITS == 8 ? 4 : LOW_BITS>(unit + low_offset(0, threadIdx.x, 0), low[at]);
            if (LOW_BITS == 8) load_words<4>(unit + low_offset(0, threadIdx.x, 4), low[at] + LOW_BITS / 2);
            load_words<HIGH_BITS>(unit + high_offset(0, threadIdx.x, 0), high[at]);
        }
    }

    // Gives the unit's fields.
    DEVICE u32 decode(int at, u32 header_bits, int (&codes)[8]) const {
#if IS_TRELLIS
        TrellisUnit unit(low[at], high[at]);
#pragma unroll
        for (int word = 0; word < 8; word++) codes[word] = unit.levels(word % 4, word / 4);
        return 0;
#else
        Unit units[2] = {Unit::of(high[at][0], header_bits), Unit::of(high[at][HIGH_BITS == 2], header_bits)};
#pragma unroll
        for (int word = 0; word < 8; word++) codes[word] = units[word % 2].levels(low[at][word % LOW_BITS], word);
        return units[0].fields;
#endif
    }
};

// What a thread fetches in each round for a single token.
#ifndef MATVEC_UNITS
#define MATVEC_UNITS (__CUDA_ARCH__ < 610 ? 1 : LOW_BITS == 8 ? 2 : 4)
#endif

struct BlockSlice {
    // Each round fetches the next one's weights. Within a round the assembler would move every load down to its use,
    // and a thread would have only one under way. With more tokens, their arithmetic hides more of the wait.
    template <int TOKENS>
    static DEVICE void sum(const Linear& a, const Tile& tile, const u8* weights, u64 panel, u32 begin, u32 end,
                           float* sums) {
        constexpr int UNITS = TOKENS == 1 ? MATVEC_UNITS : __CUDA_ARCH__ < 610 || TOKENS == 8 || UNIT_GROUPS == 2 ? 1 : 2;
        weights += block_offset(panel, a.units, 0);
        Fetched<UNITS> next = {};
        next.fetch(weights, begin, end);
        u32 rows[TOKENS];
#pragma unroll
        for (int token = 0; token < TOKENS; token++) rows[token] = a.input_row(tile, token);
        await_inputs();
        Header header = {};
#pragma unroll 1
        for (u32 first = begin; first < end; first += UNITS) {
            Fetched<UNITS> now = next;
            if (first + UNITS < end) next.fetch(weights, first + UNITS, end);
#pragma unroll
            for (int at = 0; at < UNITS; at++) {
                if (now.is_past(first, at, end)) break;
                if (now.begins_block(first, at)) {
                    header = now.headers[at];
                    header.begin();
                }
                int codes[8];
                u32 fields = now.decode(at, header.next(), codes);
                Group groups[UNIT_GROUPS];
#pragma unroll
                for (int group = 0; group < UNIT_GROUPS; group++) groups[group] = header.group(fields, group);
#pragma unroll
                for (int token = 0; token < TOKENS; token++) {
                    sums[token] = add_unit(sums[token], codes, groups, *a.rounded.record(rows[token], first), first % RECORD_UNITS / UNITS * UNITS + at);
                }
            }
        }
    }

    static DEVICE float add_unit(float sum, const int (&codes)[8], const Group (&groups)[UNIT_GROUPS],
                                 const Record& input, u32 unit) {
        int4 low = ((const int4*)input.codes[unit])[0], high = ((const int4*)input.codes[unit])[1];
        int inputs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UnitStats stats = UnitStats::of(input, input.pairs[unit / 2], unit);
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

#ifndef MATVEC_BLOCKS
#define MATVEC_BLOCKS (IS_LEAN && HIGH_BITS == 0 && !(IS_TRELLIS && __CUDA_ARCH__ == 1000) ? 3 : 2)
#endif
#ifndef SKINNY_FROM
#define SKINNY_FROM 2
#endif

#if __CUDA_ARCH__ < 750 || SKINNY_FROM > 1
KERNEL(256, MATVEC_BLOCKS) matvec_1(Linear a) { multiply_vectors<1, BlockSlice>(a); }
#endif
#if __CUDA_ARCH__ < 750
// On sm_70, the codebooks of 3 bits need more registers.
KERNEL(256, IS_CODEBOOK && CODE_BITS == 3 && __CUDA_ARCH__ == 700 ? 1 : 2) matvec_4(Linear a) { multiply_vectors<4, BlockSlice>(a); }
KERNEL(256, 1) matvec_8(Linear a) { multiply_vectors<8, BlockSlice>(a); }
#endif

#if IS_TRELLIS
#include "trellis_rows.cuh"
#else
#include "gguf_rows.cuh"
#endif
