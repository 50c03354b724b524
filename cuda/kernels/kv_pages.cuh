// The pages of keys and values, for one HEAD_SIZE and VALUE_BITS (32 for f32, 16 for bf16, 8 or 4).
//
// A page holds each head's keys, then each head's values: 16 vectors, followed by a step per run of 32, which is an f32
// for 8 bits and a bf16 for 4. Of two dimensions in a byte, the even one has the low half.
#pragma once
#include "common.cuh"

constexpr u32 PAGE_TOKENS = 16, RUNS = (HEAD_SIZE + 31) / 32;
constexpr u32 VECTORS_BYTES = PAGE_TOKENS * HEAD_SIZE * VALUE_BITS / 8;
constexpr u32 HEAD_BYTES = VECTORS_BYTES + (VALUE_BITS <= 8 ? VALUE_BITS / 2 * PAGE_TOKENS * RUNS : 0);

template <int BYTES> struct __align__(BYTES < 16 ? BYTES : 16) Bytes {
    u32 words[BYTES / 4];
    DEVICE u32 from_bit(int bit) const { return words[bit / 32] >> bit % 32; }
};

template <> struct Bytes<2> {
    u16 word;
    DEVICE u32 from_bit(int bit) const { return word >> bit; }
};

template <> struct Bytes<1> {
    u8 word;
    DEVICE u32 from_bit(int bit) const { return word >> bit; }
};

// The keys or the values of one head in one page.
struct PageHead {
    u8* bytes;

    template <typename T> DEVICE T& step_of(u32 token, u32 dim) const { return ((T*)(bytes + VECTORS_BYTES))[token * RUNS + dim / 32]; }

    // The warp holds a run of 32 dimensions. Those past the head's end hold 0.
    DEVICE void store(u32 token, u32 dim, float value) const {
        u32 index = token * HEAD_SIZE + dim;
        float largest = VALUE_BITS <= 8 ? warp_largest_magnitude(value) : 0.0f;
        if constexpr (VALUE_BITS == 4) {
            u16 step = to_bf16(largest / 8.0f);
            u32 code = __float2int_rn(fminf(fmaxf(floorf(value / from_bf16(step)) + 8.0f, 0.0f), 15.0f));
            u32 both = code | __shfl_xor_sync(ALL_LANES, code, 1) << 4;
            if (dim < HEAD_SIZE && dim % 2 == 0) bytes[index / 2] = both;
            if (dim % 32 == 0) step_of<u16>(token, dim) = step;
        }
        if (dim >= HEAD_SIZE) return;
        if (VALUE_BITS == 32) ((float*)bytes)[index] = value;
        if (VALUE_BITS == 16) ((u16*)bytes)[index] = to_bf16(value);
        if (VALUE_BITS == 8) {
            float step = (largest < 1.17549435e-38f ? 1.17549435e-38f : largest) / 127.0f;
            ((i8*)bytes)[index] = __float2int_rn(roundf(value / step));
            if (dim % 32 == 0) step_of<float>(token, dim) = step;
        }
    }

    template <int DIMS> DEVICE void load(u32 token, u32 dim, float (&values)[DIMS]) const {
        typedef Bytes<(DIMS * VALUE_BITS + 7) / 8> Stored;
        u32 index = token * HEAD_SIZE + dim;
        Stored stored = *(const Stored*)(bytes + (VALUE_BITS == 4 ? index / 2 : index * (VALUE_BITS / 8)));
        float step = VALUE_BITS == 8 ? step_of<float>(token, dim) : VALUE_BITS == 4 ? from_bf16(step_of<u16>(token, dim)) : 0.0f;
#pragma unroll
        for (int at = 0; at < DIMS; at++) {
            u32 word = stored.from_bit(DIMS * VALUE_BITS == 4 ? dim % 2 * 4 : at * VALUE_BITS);
            // As the low bits of 2^23 or 2^22, a code needs no conversion, which is slow.
            float level = VALUE_BITS == 4 ? __uint_as_float(word << 1 & 0x1e | 0x4a800000) - 4194311.5f
                                          : __uint_as_float(word & 0xff ^ 0x4b000080) - 8388736.0f;
            values[at] = VALUE_BITS == 32 ? __uint_as_float(word) : VALUE_BITS == 16 ? from_bf16(word) : step * level;
        }
    }
};

// Where a row of the batch is in its sequence.
struct Place {
    u32 position;
    // The index of the sequence's first page in `Pages::table`.
    u32 pages;
};

struct Pages {
    u8* pool;
    // A place for each row, then any tiles of queries, and then the pages.
    const u32* table;
    u32 heads, kv_heads;

    DEVICE Place place(u32 row) const { return Place{table[2 * row], table[2 * row + 1]}; }

    // The heads of values are numbered after those of keys.
    DEVICE PageHead head(const Place& place, u32 position, u32 head) const {
        return PageHead{pool + ((u64)table[place.pages + position / PAGE_TOKENS] * 2 * kv_heads + head) * HEAD_BYTES};
    }
};
