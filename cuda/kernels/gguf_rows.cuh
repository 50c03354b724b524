// Puts the rows of one of GGUF's block types into panels, and decodes them.
#pragma once
#include "panel.cuh"

#if IS_CODEBOOK
DEVICE void pack_planes(const u8* block, u32 unit, u32* low, u32* high) {
#pragma unroll
    for (int word = 0; word < 8; word += VECTOR_LEN / 4) low[word % LOW_BITS] |= Gguf::low_index(block, 32 * unit + 4 * word) << word / 2 * 8;
    high[0] = Gguf::stored_signs(block, unit);
}

DEVICE u32 header_bits(const u8* block, u32 unit) { return Gguf::unit_fields(block, unit) >> (HAS_PARITY ? 4 : 0); }
#else
DEVICE void pack_planes(const u8* block, u32 unit, u32* low, u32* high) {
#pragma unroll
    for (int word = 0; word < 8; word++) {
#pragma unroll 1
        for (u32 at = 4 * word; at < 4 * word + 4; at++) {
            u32 code = Gguf::code(block, 32 * unit + at);
            low[word % LOW_BITS] |= (code & ((1 << LOW_BITS) - 1)) << bit_in_word<LOW_BITS>(at);
            high[HIGH_BITS == 2 ? word % 2 : 0] |= code >> LOW_BITS << bit_in_word<HIGH_BITS ? HIGH_BITS : 1>(at);
        }
    }
}

DEVICE u32 header_bits(const u8* block, u32 unit) {
    return Gguf::fields(block, unit * UNIT_GROUPS) | (UNIT_GROUPS == 2 ? Gguf::fields(block, 2 * unit + 1) << FIELD_BITS : 0);
}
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
    if (stored) pack_planes(from, unit, low, high);
#pragma unroll
    for (int word = 0; word < LOW_BITS; word++) *(u32*)(block + low_offset(unit, row, word)) = low[word];
#pragma unroll
    for (int word = 0; word < HIGH_BITS; word++) *(u32*)(block + high_offset(unit, row, word)) = high[word];
    if (unit != 0) return;

    u64 bits = stored ? Gguf::d(from) | Gguf::dmin(from) << 16 : 0;
    u32 filled = FACTOR_BITS;
#pragma unroll 1
    for (int word = 0; word < HEADER_WORDS; word++, bits >>= 32, filled -= 32) {
#pragma unroll 1
        for (; stored && filled < 32 && unit < BLOCK_UNITS; unit++, filled += UNIT_BITS) bits |= (u64)header_bits(from, unit) << filled;
        if (word_bytes(word) == 1) {
            block[header_offset(row, word)] = bits;
        } else if (word_bytes(word) == 2) {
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
    for (u32 skipped = 0; skipped < unit; skipped++) header.next();
    u32 low = *(const u32*)(block + low_offset(unit, row, word % LOW_BITS));
    u32 high = HIGH_BITS ? *(const u32*)(block + high_offset(unit, row, HIGH_BITS == 2 ? word % 2 : 0)) : 0;
    Unit own = Unit::of(high, header.next());
    a.output[index] = header.group(own.fields, column % 32 / GROUP_LEN).weight((i8)(own.levels(low, word) >> 8 * (column % 4)));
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
