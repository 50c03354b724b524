// The trellis types as an artifact stores them, which docs/format.md describes. The host defines the TAPS.
#pragma once
#include "rotation.cuh"

DEVICE constexpr u32 taps(int bit) {
    constexpr u32 ALL[] = {TAPS};
    return ALL[bit];
}

// Of the latest nine path bits, the latest lowest.
DEVICE u32 subset_of(u32 latest) {
    return __popc(latest & taps(0)) & 1 | (__popc(latest & taps(1)) & 1) << 1 | (__popc(latest & taps(2)) & 1) << 2;
}

DEVICE float scale_of(u32 byte) { return __uint_as_float(byte << 20) * 0x1p99f; }

DEVICE u32 scale_byte(float scale) {
    int byte = (int)((__float_as_uint(scale) + (1 << 19)) >> 20) - (99 << 3);
    return byte < 8 ? 0 : min(byte, 255);
}

DEVICE u32 stored_bytes(u32 columns, u32 bits) { return (columns + ROTATED_LEN - 1) / ROTATED_LEN + columns / 8 * bits; }

// Where in a row the byte lies that has one plane's bits of the tile at `column`.
DEVICE u32 byte_of(u32 column, u32 plane, u32 bits) {
    return column / ROTATED_LEN + 1 + (column / 32 * bits + plane) * 4 + column % 32 / TILE_COLUMNS;
}

// The row whose path bits come before this one's.
DEVICE u32 row_above(u32 row) { return row - row % TILE_ROWS + (row + TILE_ROWS - 1) % TILE_ROWS; }
