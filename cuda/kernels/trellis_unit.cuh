// One row's unit of a trellis type in a panel. The host defines the words of its TABLE: the magnitudes, or at one bit
// the levels.
//
// Its words are the path bits, the signs, and the bits of the magnitudes above their subsets. Column c of tile t is
// bit 4c + t, so a step along the sequence is a shift, and a tile's bits lie as `__byte_perm` takes them. A unit's
// levels, and its inputs, come as the first halves of its four tiles and then the second.
#pragma once
#include "trellis_code.cuh"

template <int FIRST, int BITS> DEVICE u32 look_up(const u32* selectors) {
    constexpr u32 WORDS[] = {TABLE};
    if constexpr (BITS == 0) {
        return __byte_perm(WORDS[2 * FIRST], WORDS[2 * FIRST + 1], selectors[0]);
    } else {
        return __byte_perm(look_up<FIRST, BITS - 1>(selectors), look_up<FIRST + (1 << BITS - 1), BITS - 1>(selectors), selectors[BITS]);
    }
}

struct TrellisUnit {
    u32 words[CODE_BITS], subsets[3];

    // `above` has the path bits of the row above.
    DEVICE void begin(u32 above) {
#pragma unroll
        for (int bit = 0; bit < 3; bit++) {
            // A negative level counts its subset from the other end.
            subsets[bit] = CODE_BITS > 1 ? words[1 % CODE_BITS] : 0;
#pragma unroll
            for (int delay = 0; delay <= 8; delay++) {
                if (taps(bit) >> delay & 1) subsets[bit] ^= delay == 8 ? above : __funnelshift_l(above, words[0], 4 * delay);
            }
        }
    }

    // From a block in shared or global memory.
    DEVICE TrellisUnit(const u8* block, u32 unit, u32 row) {
        struct __align__(4 * LOW_BITS) Low { u32 words[LOW_BITS]; } low = *(const Low*)(block + low_offset(unit, row, 0));
#pragma unroll
        for (int at = 0; at < CODE_BITS; at++) {
            words[at] = at < LOW_BITS ? low.words[at % LOW_BITS] : *(const u32*)(block + high_offset(unit, row, at - LOW_BITS));
        }
        begin(*(const u32*)(block + low_offset(unit, row_above(row), 0)));
    }

    // From what a thread has fetched. The block is a panel's rows wide, so half a warp has them.
    DEVICE TrellisUnit(const u32* low, const u32* high) {
#pragma unroll
        for (int at = 0; at < CODE_BITS; at++) words[at] = at < LOW_BITS ? low[at] : high[at - LOW_BITS];
        u32 half = (threadIdx.z * blockDim.y + threadIdx.y) % 2;
        begin(__shfl_sync(0xffffu << 16 * half, words[0], row_above(threadIdx.x), TILE_ROWS));
    }

    // Half of a tile's row, as signed bytes.
    DEVICE int levels(u32 tile, int half) const {
        auto moved = [&](u32 word, int to) { return word >> tile << to & 0x11111111u << to; };
        auto chooser = [&](u32 word) { return (moved(word, 2) | 0x32103210u) >> 16 * half; };
        u32 selectors[CODE_BITS] = {(moved(subsets[0], 0) | moved(subsets[1], 1) | moved(subsets[2], 2)) >> 16 * half};
#pragma unroll
        for (int at = 2; at < CODE_BITS; at++) selectors[at - 1] = chooser(words[at]);
        u32 found = look_up<0, (CODE_BITS > 2 ? CODE_BITS - 2 : 0)>(selectors);
        return CODE_BITS > 1 ? __byte_perm(found, ~found, chooser(words[1 % CODE_BITS])) : found;
    }
};
