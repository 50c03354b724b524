// Where GGUF keeps each field of a codebook type's block, as kernels/src/codebook.rs describes.
//
// Beside what `gguf.cuh` names, the host defines VECTOR_LEN, STEP, the ENTRIES, SHARED_SIGNS in a unit, HAS_PARITY, and
// the fields D_FIELD, LOW_INDICES, HIGH_INDICES, SIGNS and SCALES.
#pragma once
#include "common.cuh"

// Lanes read unrelated entries, which constant memory would serve one after another.
__device__ const u32 CODEBOOK[] = {ENTRIES};

template <int AT, int BITS_, int STRIDE, int RUN, int RUN_STRIDE> struct Field {
    static constexpr int BITS = BITS_;

    static DEVICE u32 read(const u8* block, u32 index) {
        u32 bit = AT + index / RUN * RUN_STRIDE + index % RUN * STRIDE;
        return BITS ? (block[bit / 8] | block[min(bit / 8 + 1, BLOCK_BYTES - 1)] << 8) >> bit % 8 & ((1 << BITS) - 1) : 0;
    }

    // COUNT values from the one that `unit` begins with, the first lowest.
    template <int COUNT> static DEVICE u32 join(const u8* block, u32 unit) {
        u32 all = 0;
#pragma unroll
        for (int at = 0; at < COUNT; at++) all |= read(block, unit * COUNT + at) << at * BITS;
        return all;
    }
};

constexpr int UNIT_VECTORS = 32 / VECTOR_LEN;
// A unit's fields are its scales, then the high bits of its indices, then any shared signs.
constexpr int HIGH_INDICES_AT = 32 / GROUP_LEN * SCALE_BITS, SHARED_SIGNS_AT = HIGH_INDICES_AT + UNIT_VECTORS * HIGH_INDICES::BITS;

// A word of signs has that of weight j of run k, of 8 weights each, in bit 4j + k. One without the eighth signs has the
// first four bits of its unit's fields in their place.
DEVICE u32 all_signs(u32 stored, u32 fields) {
    if (SHARED_SIGNS) return (fields >> SHARED_SIGNS_AT & ((1 << SHARED_SIGNS) - 1)) * (SHARED_SIGNS == 1 ? ~0u : 0x11111111u);
    if (!HAS_PARITY) return stored;
    // The last nibble becomes the parity of all eight, which takes itself out of the stored one.
    u32 parity = stored ^ stored << 16;
    parity ^= parity << 8;
    return stored ^ ((parity ^ parity << 4) & 0xf0000000u);
}

// The codes of a unit's weights from `4 * word` on, in the lowest four nibbles.
DEVICE u32 codebook_codes(u32 low_index, u32 signs, u32 fields, u32 word) {
    u32 high = fields >> (HIGH_INDICES_AT + word * 4 / VECTOR_LEN * HIGH_INDICES::BITS) & ((1 << HIGH_INDICES::BITS) - 1);
    u32 entry = __ldg(CODEBOOK + (low_index | high << 8)), negatives = signs << (3 - word / 2) & 0x88888888u;
    return VECTOR_LEN == 8 ? (entry | negatives) >> word % 2 * 16 : entry | negatives >> word % 2 * 16;
}

struct Gguf {
    static DEVICE u32 d(const u8* block) { return D_FIELD::join<16 / D_FIELD::BITS>(block, 0); }
    static DEVICE u32 dmin(const u8*) { return 0; }
    static DEVICE u32 fields(const u8* block, u32 group) { return SCALES::read(block, group); }
    static DEVICE u32 low_index(const u8* block, u32 index) { return LOW_INDICES::read(block, index / VECTOR_LEN); }

    static DEVICE u32 unit_fields(const u8* block, u32 unit) {
        return SCALES::join<32 / GROUP_LEN>(block, unit) | HIGH_INDICES::join<UNIT_VECTORS>(block, unit) << HIGH_INDICES_AT |
               SIGNS::join<SHARED_SIGNS>(block, unit) << SHARED_SIGNS_AT;
    }

    static DEVICE u32 stored_signs(const u8* block, u32 unit) {
        u32 signs = HAS_PARITY ? unit_fields(block, unit) << 28 : 0;
#pragma unroll 1
        for (u32 run = 0; run < 4 && !SHARED_SIGNS; run++) {
            u32 own = SIGNS::read(block, 4 * unit + run);
#pragma unroll
            for (int weight = 0; weight < 8; weight++) signs |= (own >> weight & 1) << (4 * weight + run);
        }
        return signs;
    }

    static DEVICE u32 code(const u8* block, u32 index) {
        u32 fields = unit_fields(block, index / 32), signs = all_signs(stored_signs(block, index / 32), fields);
        return codebook_codes(low_index(block, index), signs, fields, index % 32 / 4) >> index % 4 * 4 & 15;
    }
};
