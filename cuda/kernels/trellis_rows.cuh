// Puts a trellis type's rows into panels, and reads single ones back. A short block is padded, and a scale is a bf16.
#pragma once
#include "panel.cuh"

// A thread per row and unit.
KERNEL(256) pack(Pack a) {
    u64 index = thread_index();
    if (index >= a.count) return;
    u32 units = (a.columns + BLOCK_LEN - 1) / BLOCK_LEN * BLOCK_UNITS, row = index % PANEL_ROWS, unit = index / PANEL_ROWS % units;
    u64 panel = a.first_padded_row / PANEL_ROWS + index / PANEL_ROWS / units;
    const u8* stored = a.row(panel * PANEL_ROWS + row, stored_bytes(a.columns, CODE_BITS));
    u8* block = a.panels + block_offset(panel, units, unit);
    auto plane = [&](u32 which) {
        u32 word = 0;
#pragma unroll 1
        for (u32 tile = 0; tile < 4 && 32 * unit < a.columns; tile++) {
            u32 byte = stored[byte_of(32 * unit + TILE_COLUMNS * tile, which, CODE_BITS)];
#pragma unroll
            for (int column = 0; column < TILE_COLUMNS; column++) word |= (byte >> column & 1) << 4 * column + tile;
        }
        return word;
    };
    u32 signs = ~plane(CODE_BITS - 1);
#pragma unroll 1
    for (u32 at = 0; at < CODE_BITS; at++) {
        u32 offset = at < LOW_BITS ? low_offset(unit % BLOCK_UNITS, row, at) : high_offset(unit % BLOCK_UNITS, row, at - LOW_BITS);
        *(u32*)(block + offset) = at == 0 ? plane(0) : at == 1 ? signs : plane(at - 1) ^ signs;
    }
    if (unit % BLOCK_UNITS == 0) *(u16*)(block + header_offset(row, 0)) = to_bf16(scale_of(stored[stored_bytes(32 * unit, CODE_BITS)]));
}

// A thread per row of a tile, padding included.
KERNEL(256) embed(Embed a) {
    if (thread_index() >= a.count) return;
    Place place(a.columns);
    u32 token = a.row(place.line * a.columns), row = token % PANEL_ROWS, units = (a.columns + BLOCK_LEN - 1) / BLOCK_LEN * BLOCK_UNITS;
    const u8* block = a.weights + block_offset(token / PANEL_ROWS, units, place.column / 32);
    TrellisUnit unit(block, lane_index() / 4, row);
    float values[TILE_COLUMNS], scale = d_of(*(const u16*)(block + header_offset(row, 0)));
#pragma unroll
    for (int at = 0; at < TILE_COLUMNS; at++) values[at] = scale * (i8)(unit.levels(lane_index() % 4, at / 4) >> 8 * (at % 4));
    place.unrotate(values);
#pragma unroll
    for (int at = 0; at < TILE_COLUMNS && place.is_inside; at++) a.output[place.line * a.columns + place.column + at] = values[at];
}
