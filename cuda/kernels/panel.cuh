// The layout of a block type on the GPU. It has exactly GGUF's bytes, in another order.
//
// A panel is a run of blocks, each of 16 rows. First come the rows' headers, word by word: d, dmin, and each group's
// fields, as one stream of bits. Then comes each unit of 32 codes, as a plane of low bits and a plane of high bits.
// A plane of B bits gives each row B words, and the four codes from 4w on sit in word w % B, one in each byte.
//
// In a codebook type, the low plane has the low byte of the index for the weights from 4w on in byte w / 2 of that
// word, and the high plane is a word of signs, if the weights have their own. A trellis type's words are in
// `trellis_unit.cuh`.
#pragma once
#include "gguf.cuh"
#include "linear.cuh"

#if IS_CODEBOOK
constexpr int LOW_BITS = 8 / VECTOR_LEN;
#else
constexpr int LOW_BITS = CODE_BITS == 8 ? 8 : CODE_BITS >= 4 ? 4 : CODE_BITS >= 2 ? 2 : 1;
#endif
constexpr int HIGH_BITS = CODE_BITS - LOW_BITS;
constexpr int BLOCK_UNITS = BLOCK_LEN / 32, UNIT_GROUPS = 32 / GROUP_LEN;
constexpr int HEADER_BYTES = BLOCK_BYTES - BLOCK_LEN * CODE_BITS / 8, HEADER_WORDS = (HEADER_BYTES + 3) / 4;
constexpr int UNIT_BYTES = 4 * PANEL_ROWS * CODE_BITS;
constexpr int FIELD_BITS = SCALE_BITS * (1 + HAS_MINS);
// In the header: those of d and dmin, and those of each unit.
constexpr int FACTOR_BITS = D_BITS + 16 * HAS_MINS, UNIT_BITS = (8 * HEADER_BYTES - FACTOR_BITS) / BLOCK_UNITS;
static_assert(IS_CODEBOOK || UNIT_BITS == UNIT_GROUPS * FIELD_BITS, "the header is full");

DEVICE u64 block_offset(u64 panel, u32 units, u32 unit) {
    return (panel * (units / BLOCK_UNITS) + unit / BLOCK_UNITS) * (PANEL_ROWS * BLOCK_BYTES);
}

DEVICE u32 panel_bytes(u32 units) { return block_offset(1, units, 0); }

// The last word of a header may be half a word, or a byte.
DEVICE constexpr int word_bytes(int word) { return HEADER_BYTES % 4 && word == HEADER_WORDS - 1 ? HEADER_BYTES % 4 : 4; }
DEVICE u32 header_offset(u32 row, int word) { return 4 * PANEL_ROWS * word + row * word_bytes(word); }

// Eight words of a row are two runs of four, so that every load is at most 16 bytes.
DEVICE u32 low_offset(u32 unit, u32 row, u32 word) {
    u32 within = LOW_BITS == 8 ? word / 4 * 4 * PANEL_ROWS + row * 4 + word % 4 : row * LOW_BITS + word;
    return PANEL_ROWS * HEADER_BYTES + 4 * (unit * PANEL_ROWS * CODE_BITS + within);
}

DEVICE u32 high_offset(u32 unit, u32 row, u32 word) {
    return PANEL_ROWS * HEADER_BYTES + 4 * (PANEL_ROWS * (unit * CODE_BITS + LOW_BITS) + row * HIGH_BITS + word);
}

// Where the bits of a unit's code lie in its word. The table's codes lie side by side, as `__byte_perm` takes them.
template <int BITS> DEVICE u32 bit_in_word(u32 code) {
    return HAS_TABLE ? code / 16 * 16 + code % 4 * 4 : code % 4 * 8 + code / 4 / BITS * BITS;
}

#if IS_TRELLIS
#include "trellis_unit.cuh"
#endif

#if IS_CODEBOOK
// What a row's unit has beside its low plane.
struct Unit {
    u32 high, fields;

    static DEVICE Unit of(u32 high, u32 header_bits) {
        u32 fields = HAS_PARITY ? header_bits << 4 | high >> 28 : header_bits;
        return Unit{all_signs(high, fields), fields};
    }

    // Those of the weights from `4 * word` on, as signed bytes.
    DEVICE int levels(u32 low, u32 word) const { return look_up_levels(codebook_codes(low >> word / 2 * 8 & 255, high, fields, word)); }
};
#else
// The levels of the codes from `4 * word` on, as signed bytes, from the words of the two planes that hold them.
DEVICE int grid_levels(u32 low, u32 high, u32 word) {
    if (HAS_TABLE) return look_up_levels(low >> bit_in_word<LOW_BITS>(4 * word));
    u32 codes = low >> bit_in_word<LOW_BITS>(4 * word) & 0x01010101u * ((1 << LOW_BITS) - 1);
    if (HIGH_BITS) {
        constexpr int BITS = HIGH_BITS ? HIGH_BITS : 1;
        codes |= (high >> bit_in_word<BITS>(4 * word) & 0x01010101u * ((1 << BITS) - 1)) << LOW_BITS;
    }
    // No byte carries, so this subtracts the offset from each.
    return LEVEL_OFFSET ? (codes + 0x01010101u * (128 - LEVEL_OFFSET)) ^ 0x80808080u : codes;
}

struct Unit {
    u32 high, fields;

    static DEVICE Unit of(u32 high, u32 header_bits) { return Unit{high, header_bits}; }
    DEVICE int levels(u32 low, u32 word) const { return grid_levels(low, high, word); }
};
#endif

template <int WORDS> DEVICE void load_words(const u8* from, u32* words) {
    if (WORDS == 4) {
        uint4 loaded = __ldg((const uint4*)from);
        words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
    } else if (WORDS == 2) {
        uint2 loaded = __ldg((const uint2*)from);
        words[0] = loaded.x, words[1] = loaded.y;
    } else {
        words[0] = WORDS ? __ldg((const u32*)from) : 0;
    }
}

// One row's header, which gives its units one after another.
struct Header {
    u32 words[HEADER_WORDS];
    float d, dmin;

    DEVICE void load(const u8* block, u32 row) {
        fetch(block, row);
        begin();
    }

    // Starts the loads, and does not wait for them.
    DEVICE void fetch(const u8* block, u32 row) {
#pragma unroll
        for (int word = 0; word < HEADER_WORDS; word++) {
            const u8* from = block + header_offset(row, word);
            words[word] = word_bytes(word) == 1 ? __ldg(from) : word_bytes(word) == 2 ? __ldg((const u16*)from) : __ldg((const u32*)from);
        }
    }

    DEVICE void begin() {
        d = d_of(take<D_BITS>());
        dmin = HAS_MINS ? from_f16(take<16>()) : 0.0f;
    }

    DEVICE u32 next() { return take<UNIT_BITS>(); }
    DEVICE Group group(u32 fields, u32 index) const { return Group::of(d, dmin, fields >> index * FIELD_BITS); }

    // Bits above those asked for are not cleared.
    template <int BITS> DEVICE u32 take() {
        u32 taken = words[0];
#pragma unroll
        for (int word = 0; word + 1 < HEADER_WORDS; word++) {
            words[word] = __funnelshift_r(words[word], words[word + 1], BITS);
        }
        words[HEADER_WORDS - 1] >>= BITS;
        return taken;
    }
};

// Any part of the header of row `8 * half + row`, where `Header` gives them all in turn.
struct HeaderReader {
    const u8* block;
    u32 row, half;

    DEVICE u32 half_word(u32 index) const {
        u32 row_bytes = word_bytes(index / 2);
        return *(const u16*)(block + (4 * PANEL_ROWS * (index / 2) + row * row_bytes + index % 2 * 2) + 8 * half * row_bytes);
    }

    // d, and dmin above it.
    DEVICE u32 factors() const {
        const u8* first = block + header_offset(8 * half + row, 0);
        return HAS_EXPONENT ? *first : HAS_MINS ? *(const u32*)first : half_word(0);
    }

    // A unit's bits. Those above them are not cleared.
    DEVICE u32 fields(u32 unit) const {
        if (UNIT_BITS == 0) return 0;
        u32 bit = FACTOR_BITS + unit * UNIT_BITS, bits = half_word(bit / 16);
        auto later = [&](u32 distance) { return half_word(min(bit / 16 + distance, HEADER_BYTES / 2 - 1)); };
        if (16 % (UNIT_BITS + !UNIT_BITS)) bits |= later(1) << 16;
        return UNIT_BITS > 16 ? __funnelshift_r(bits, later(2), bit % 16) : bits >> bit % 16;
    }
};

// What goes with a unit's codes: its scale, and that times the sum of each group. What a type does not use is not read.
struct UnitStats {
    float scale, sums[UNIT_GROUPS];

    static DEVICE UnitStats of(const Record& record, const Record::Pair& pair, u32 unit) {
        UnitStats stats{pair.scales[unit % 2], {pair.sums[unit % 2]}};
        if (UNIT_GROUPS == 2) stats.sums[UNIT_GROUPS - 1] = stats.sums[0] - record.half_sums[unit], stats.sums[0] = record.half_sums[unit];
        return stats;
    }
};

DEVICE int dot4(int left, int right, int sum) {
#if __CUDA_ARCH__ >= 610
    // Older releases of NVRTC, such as 12.1, have no `__dp4a`.
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
#else
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) sum += (i8)(left >> shift) * (i8)(right >> shift);
    return sum;
#endif
}

// An integer dot product starts from this. Read as a float it is then 1.5 * 2^23 plus the product, so it needs no
// conversion. A step has at most 19 bits, so its product with that constant is exact, and cancels.
constexpr int DOT_START = 0x4b400000;

// Adds one group's share to a slice's sum.
DEVICE float add_group(float sum, const Group& weights, int dot, const UnitStats& input, int group) {
    sum = fmaf(fmaf(__int_as_float(dot), weights.step, -12582912.0f * weights.step), input.scale, sum);
    return HAS_MINS ? fmaf(-weights.offset, input.sums[group], sum) : sum;
}
