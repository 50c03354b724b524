// What the trellis types of every rate share: rotating, decoding stored rows, and the search.
#include "activations.cuh"
#include "trellis_search.cuh"

struct RotateInputs {
    const float* input;
    // Of whole blocks.
    Rounded output;
    u32 columns;
};

// Rotates and rounds, in the order of `trellis_unit.cuh`.
KERNEL(256) rotate_inputs(RotateInputs a) {
    Place place(a.columns);
    await_inputs();
    if (place.line >= a.output.rows) return;
    float values[TILE_COLUMNS] = {};
    if (place.is_inside) {
        const float* from = a.input + place.line * a.columns + place.column;
        load_quad(from, values), load_quad(from + 4, values + 4);
    }
    place.rotate(values);
    // As integers, magnitudes order with NaN on top, so a NaN is not lost.
    u32 most = 0, words[2] = {}, unit = place.column / 32, at = unit % RECORD_UNITS;
#pragma unroll
    for (int own = 0; own < TILE_COLUMNS; own++) most = max(most, __float_as_uint(values[own]) & 0x7fffffffu);
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 1)), most = max(most, __shfl_xor_sync(ALL_LANES, most, 2));
    float largest = __uint_as_float(most), inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
#pragma unroll
    for (int own = 0; own < TILE_COLUMNS; own++) words[own / 4] |= (__float2int_rn(values[own] * inverse) & 255) << 8 * (own % 4);
    Record* record = a.output.record(place.line, unit);
    u32* codes = (u32*)record->codes[at] + lane_index() % 4;
    codes[0] = words[0], codes[4] = words[1];
    if (lane_index() % 4 == 0) {
        record->pairs[at / 2].scales[at % 2] = largest / 127.0f;
        record->pairs[at / 2].sums[at % 2] = record->half_sums[at] = 0.0f;
    }
}

// What is rotated. A triangle's rows reach to the end of their block on the diagonal, and its columns start there.
enum Lines : u32 { ROWS, ROWS_BACK, TRIANGLE_ROWS, TRIANGLE_COLUMNS };

struct Rotate {
    float* values;
    u32 rows, columns;
    Lines lines;
};

KERNEL(256) rotate(Rotate a) {
    Place place(a.columns);
    u64 own_block = place.line / ROTATED_LEN, stride = a.lines == TRIANGLE_COLUMNS ? a.columns : 1;
    bool is_above = a.lines == TRIANGLE_ROWS ? place.block > own_block : a.lines == TRIANGLE_COLUMNS && place.block < own_block;
    if (place.line >= a.rows || is_above) return;
    float values[TILE_COLUMNS], *first = a.values + place.line * (a.lines == TRIANGLE_COLUMNS ? 1 : a.columns) + place.column * stride;
#pragma unroll
    for (int at = 0; at < TILE_COLUMNS; at++) values[at] = place.is_inside ? first[at * stride] : 0.0f;
    a.lines == ROWS_BACK ? place.unrotate(values) : place.rotate(values);
#pragma unroll
    for (int at = 0; at < TILE_COLUMNS && place.is_inside; at++) first[at * stride] = values[at];
}

struct Mirror {
    float* square;
    u32 size;
};

// Completes a lower triangle's blocks on the diagonal. A block of threads takes a row.
KERNEL(256) mirror(Mirror a) {
    u64 row = blockIdx.x, column = row - row % ROTATED_LEN + threadIdx.x;
    if (column < row) a.square[column * a.size + row] = a.square[row * a.size + column];
}

struct Decode {
    const u8* bytes;
    const i8* levels;
    float* output;
    u32 rows, columns, bits;
};

KERNEL(256) decode(Decode a) {
    Place place(a.columns);
    if (place.line >= a.rows) return;
    float values[TILE_COLUMNS] = {};
    if (place.is_inside) {
        u64 row_bytes = stored_bytes(a.columns, a.bits);
        const u8* row = a.bytes + place.line * row_bytes;
        u32 first = byte_of(place.column, 0, a.bits), latest = __brev(a.bytes[row_above(place.line) * row_bytes + first]) >> 24;
        float scale = scale_of(row[stored_bytes(place.block * ROTATED_LEN, a.bits)]);
#pragma unroll
        for (int at = 0; at < TILE_COLUMNS; at++) {
            latest = latest << 1 | row[first] >> at & 1;
            u32 index = subset_of(latest);
#pragma unroll 1
            for (u32 plane = 1; plane < a.bits; plane++) index |= (row[first + 4 * plane] >> at & 1) << plane + 2;
            values[at] = scale * a.levels[index];
        }
    }
    place.unrotate(values);
#pragma unroll
    for (int at = 0; at < TILE_COLUMNS && place.is_inside; at++) a.output[place.line * a.columns + place.column + at] = values[at];
}
