// The inner loop of a block type's matrix products. Weights and tokens pass through shared memory in stages of four
// units, which are copied while earlier ones are multiplied.
#pragma once
#include "block_fragments.cuh"

// ROW_WARPS x TOKEN_WARPS warps share the stages. Each takes PANELS panels, and its share of the TOKENS.
template <int ROW_WARPS, int TOKEN_WARPS, int PANELS, int TOKENS> struct Pipeline {
    static constexpr int WARPS = ROW_WARPS * TOKEN_WARPS, THREADS = 32 * WARPS, ALL_PANELS = ROW_WARPS * PANELS;
    static constexpr int RUN_TOKENS = TOKENS < 8 ? TOKENS : 8, RUNS = TOKENS / TOKEN_WARPS / RUN_TOKENS;
    static constexpr int COPIED_PANELS = ALL_PANELS / WARPS, INPUT_ROUNDS = (TOKENS * sizeof(Record) / 16 + THREADS - 1) / THREADS;
    // The larger tiles have no registers left for the places of an expert's tokens.
    static constexpr bool TAKES_EXPERTS = PANELS * RUNS < 16;
    static constexpr int PAIRS_UNROLLED = __CUDA_ARCH__ < 750 ? 1 : 2;

    struct Stage {
        __align__(16) u8 panels[ALL_PANELS][STAGE_BYTES];
        Record tokens[TOKENS];
    };

    typedef float Sums[PANELS][RUNS][4];

    const Linear& a;
    Tile tile;
    // Among the warps that share the stages, and where this one's panels and tokens begin in them.
    u32 warp, first_panel, first_token;
    bool has_work;
    const u8* weights[COPIED_PANELS];
    // In bytes from a stage's first record.
    u32 input_offsets[TAKES_EXPERTS ? INPUT_ROUNDS : 1];

    DEVICE u32 input_byte(int round) const { return 16 * (round * THREADS + threadIdx.x % THREADS); }

    // The stages begin at output panel `panel`.
    DEVICE Pipeline(const Linear& a, const Target& target, const Tile& tile, u32 panel) : a(a), tile(tile) {
        warp = WARPS == 1 ? 0 : warp_index();
        first_panel = warp % ROW_WARPS * PANELS, first_token = warp / ROW_WARPS * RUNS * 8;
        has_work = (panel + first_panel) * PANEL_ROWS < target.output_columns && first_token < tile.count;
#pragma unroll
        for (int index = 0; index < COPIED_PANELS; index++) {
            weights[index] = target.weights + block_offset(a.stored_panel(target, panel + warp * COPIED_PANELS + index), a.units, 0);
        }
#pragma unroll
        for (int round = 0; round < INPUT_ROUNDS && TAKES_EXPERTS; round++) {
            u32 token = input_byte(round) / sizeof(Record);
            input_offsets[round] = token < tile.count ? (a.input_row(tile, token) - token) * (u32)sizeof(Record) + input_byte(round) : 0;
        }
    }

    // Units past the matrix's end repeat its last bytes.
    DEVICE void copy_weights(Stage& stage, u32 unit) const {
        u32 block = unit / BLOCK_UNITS * PANEL_ROWS * BLOCK_BYTES, half = unit % BLOCK_UNITS * UNIT_BYTES;
#pragma unroll
        for (int index = 0; index < COPIED_PANELS; index++) {
#pragma unroll
            for (u32 round = 0; round < STAGE_BYTES; round += 512) {
                u32 at = round + 16 * lane_index();
                const u8* from = weights[index] + (block + half + 16 * lane_index()) + round;
                if (BLOCK_UNITS == 1) from = weights[index] + min(block + at, panel_bytes(a.units) - 16);
                if (at < STAGE_BYTES && (half == 0 || at >= PANEL_ROWS * HEADER_BYTES)) {
                    copy_async(stage.panels[warp * COPIED_PANELS + index] + at, from);
                }
            }
        }
    }

    // Tokens past the tile's end are zeros. If they repeated a token, every block would queue for the same bytes.
    DEVICE void copy_inputs(Stage& stage, u32 unit) const {
        const u8* records = (const u8*)a.rounded.record(TAKES_EXPERTS ? 0 : tile.first, unit);
#pragma unroll
        for (int round = 0; round < INPUT_ROUNDS; round++) {
            u32 at = input_byte(round);
            bool is_past = at >= tile.count * (u32)sizeof(Record);
            u32 offset = TAKES_EXPERTS ? input_offsets[round] : is_past ? 0 : at;
            if (at < sizeof(stage.tokens)) {
                copy_async<WARPS == 1>((u8*)stage.tokens + at, records + offset, is_past);
            }
        }
    }

    // Two units of a run of tokens.
    struct Run {
        InputFragments<RUN_TOKENS> inputs;
        UnitStats stats[2][2];

        DEVICE void load(const Record* tokens, int first_unit) {
            inputs.load(tokens, first_unit);
#pragma unroll
            for (int token = 0; token < 2; token++) {
                const Record& record = tokens[lane_index() * 2 % RUN_TOKENS + token];
                Record::Pair pair = record.pairs[first_unit / 2];
#pragma unroll
                for (int unit = 0; unit < 2; unit++) stats[unit][token] = UnitStats::of(record, pair, first_unit / 2 * 2 + unit);
            }
        }
    };

    // Two units of a stage.
    DEVICE void multiply(const Stage& stage, const StagedScales (&scales)[PANELS], int first_unit, Sums& sums) const {
        Run next;
        next.load(stage.tokens + first_token, first_unit);
        WeightFragments fragments[PANELS];
        Group groups[2][PANELS][UNIT_GROUPS][2];
#pragma unroll
        for (int index = 0; index < 2 * PANELS; index++) {
            int unit = index / PANELS, panel = index % PANELS;
            if (unit == 0) fragments[panel].load(stage.panels[first_panel + panel], first_unit, scales[panel]);
#pragma unroll
            for (int at = 0; at < 2 * UNIT_GROUPS; at++) {
                groups[unit][panel][at / 2][at % 2] = scales[panel].of(first_unit + unit, at % 2, at / 2);
            }
        }
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            // This also keeps the assembler from starting so many products at once that it spills.
            if (run > 0 && first_token + 8 * run >= tile.count) break;
            Run now = next;
            if (run + 1 < RUNS) next.load(stage.tokens + first_token + 8 * (run + 1), first_unit);
#pragma unroll
            for (int index = 0; index < 2 * UNIT_GROUPS * PANELS; index++) {
                int unit = index / PANELS / UNIT_GROUPS, group = index / PANELS % UNIT_GROUPS, panel = index % PANELS, dots[4];
                now.inputs.multiply(dots, fragments[panel], unit, group);
#pragma unroll
                for (int at = 0; at < 4; at++) {
                    sums[panel][run][at] = add_group(sums[panel][run][at], groups[unit][panel][group][at / 2], dots[at], now.stats[unit][at % 2], group);
                }
            }
        }
    }

    // Calls `take(slice, sums)` for each slice of the units from `begin` to `end`. The first weights are on their way
    // before `await_inputs` if the kernel OVERLAPS with the one before it.
    template <bool OVERLAPS, int STAGES, typename Take> DEVICE void run(Stage (&stages)[STAGES], u32 begin, u32 end, Take take) const {
        Ring<STAGES, WARPS == 1> ring;
        u32 next = begin;
#pragma unroll
        for (int stage = 0; stage < STAGES - 1 && OVERLAPS; stage++) {
            if (begin + stage * STAGE_UNITS < end) copy_weights(stages[stage], begin + stage * STAGE_UNITS);
        }
        if (OVERLAPS) await_inputs();
        auto copy = [&](u32 stage, bool has_weights) {
            if (next >= end) return;
            if (!has_weights) copy_weights(stages[stage], next);
            copy_inputs(stages[stage], next);
            next += STAGE_UNITS;
        };
        auto fill = [&](u32 stage) { copy(stage, false); };
        ring.begin([&](u32 stage) { copy(stage, OVERLAPS); });
#pragma unroll 1
        for (u32 first = begin; first < end; first += a.slice_units) {
            Sums sums = {};
            StagedScales scales[PANELS] = {};
#pragma unroll 1
            for (u32 unit = first; unit < min(first + a.slice_units, end); unit += STAGE_UNITS) {
                ring.advance(fill);
                const Stage& stage = stages[ring.stage];
                // Right after the barrier, every warp's copies would stand in the way of every warp's loads.
                bool refills_late = WARPS > 1 && has_work;
                if (!refills_late) ring.refill(fill);
                if (!has_work) continue;
#pragma unroll
                for (int panel = 0; panel < PANELS; panel++) scales[panel].load(stage.panels[first_panel + panel], unit, a.units);
#pragma unroll(PAIRS_UNROLLED)
                for (int pair = 0; pair < STAGE_UNITS; pair += 2) {
                    multiply(stage, scales, pair, sums);
                    if (refills_late && pair == 0) ring.refill(fill);
                }
            }
            take(first / a.slice_units, sums);
        }
    }
};
