// Where GGUF keeps each field of a block. A weight is `d * scale * level(code) - dmin * min`.
//
// From the type's row in kernels/src/dtype.rs, the host defines BLOCK_LEN, BLOCK_BYTES, GROUP_LEN, CODE_BITS,
// LEVEL_OFFSET, HAS_TABLE, LEVEL_TABLE, SCALE_BITS, LOWEST_SCALE, HAS_MINS, HAS_EXPONENT, IS_CODEBOOK and IS_TRELLIS,
// and for a grid type its LAYOUT.
#pragma once
#include "common.cuh"

constexpr int D_BITS = HAS_EXPONENT ? 8 : 16;

#if IS_CODEBOOK
#include "codebook.cuh"
#elif !IS_TRELLIS
// Some bits of every code. A run of WIDTH bytes holds 8 / BITS runs of WIDTH codes, lowest bits first.
template <int AT, int BITS, int WIDTH, int SHIFT> struct Plane {
    static DEVICE u32 byte_of(u32 index) { return AT + index / WIDTH / (8 / BITS) * WIDTH + index % WIDTH; }
    static DEVICE u32 bit_of(u32 index) { return index / WIDTH % (8 / BITS) * BITS; }
    static DEVICE u32 read(const u8* block, u32 index) {
        return (block[byte_of(index)] >> bit_of(index) & ((1 << BITS) - 1)) << SHIFT;
    }
};

struct NoPlane {
    static DEVICE u32 read(const u8*, u32) { return 0; }
};

template <int D, typename LowCodes, typename HighCodes, typename LowScales, typename HighScales>
struct BlockLayout {
    static DEVICE u32 d(const u8* block) { return HAS_EXPONENT ? block[D] : block[D] | block[D + 1] << 8; }
    static DEVICE u32 dmin(const u8* block) { return HAS_MINS ? block[D + 2] | block[D + 3] << 8 : 0; }

    // Bytes are stored signed; as a code or a scale field they count from their lowest value.
    static DEVICE u32 code(const u8* block, u32 index) {
        return (LowCodes::read(block, index) | HighCodes::read(block, index)) ^ (CODE_BITS == 8 ? 0x80 : 0);
    }

    // The integer scale less LOWEST_SCALE, and above its SCALE_BITS the integer minimum.
    static DEVICE u32 fields(const u8* block, u32 group) {
        if (HAS_MINS && SCALE_BITS == 6) {
            u32 scale = block[4 + group % 4], min = block[8 + group % 4], rest = block[12 + group % 4];
            if (group < 4) return (scale & 63) | (min & 63) << 6;
            return (rest & 15) | scale >> 6 << 4 | (rest >> 4 | min >> 6 << 4) << 6;
        }
        return (LowScales::read(block, group) | HighScales::read(block, group)) ^ (SCALE_BITS == 8 ? 0x80 : 0);
    }
};

typedef BlockLayout<LAYOUT> Gguf;
#endif

// From the lowest D_BITS. An exponent e stands for 2^(e - 128).
DEVICE float d_of(u32 bits) {
    if (IS_TRELLIS) return from_bf16(bits);
    u32 exponent = bits & 255;
    return HAS_EXPONENT ? __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23) : from_f16(bits);
}

// The levels of the four codes in the lowest four nibbles, as signed bytes, for the types with a table.
DEVICE u32 look_up_levels(u32 nibbles) {
    constexpr u32 WORDS[4] = {LEVEL_TABLE};
    u32 low = __byte_perm(WORDS[0], WORDS[1], nibbles & 0x7777);
    u32 high = __byte_perm(WORDS[2], WORDS[3], nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
}

DEVICE int level_of(u32 code) { return HAS_TABLE ? (int)(i8)look_up_levels(code) : (int)code - LEVEL_OFFSET; }

// A group's weights are `step * level - offset`.
struct Group {
    float step, offset;

    static DEVICE Group of(float d, float dmin, u32 fields) {
        constexpr u32 MASK = (1 << SCALE_BITS) - 1;
#if IS_CODEBOOK
        return Group{d * STEP * (float)(2 * (fields & MASK) + 1), 0.0f};
#else
        float step = SCALE_BITS ? d * (float)((int)(fields & MASK) + LOWEST_SCALE) : d;
        // A block of one group stores a minimum that is added.
        return Group{step, !HAS_MINS ? 0.0f : SCALE_BITS ? dmin * (float)(fields >> SCALE_BITS & MASK) : -dmin};
#endif
    }

    DEVICE float weight(int level) const { return step * (float)level - offset; }
};

#if !IS_TRELLIS
DEVICE float decode_weight(const u8* blocks, u64 index) {
    const u8* block = blocks + index / BLOCK_LEN * BLOCK_BYTES;
    u32 within = index % BLOCK_LEN, fields = Gguf::fields(block, within / GROUP_LEN);
    Group group = Group::of(d_of(Gguf::d(block)), from_f16(Gguf::dmin(block)), fields);
    return group.weight(level_of(Gguf::code(block, within)));
}
#endif
