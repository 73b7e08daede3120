/* The matrix tile loop, written once for every weight type and instruction set.
 *
 * The including file defines LANES, SUMS_IN_PAIRS, the vector types vi and vf, and the operations on them.
 * `f` is a constant wherever these functions are inlined, so each type gets its own straight code.
 * A run of weights is unpacked once, into registers, and every token then goes past it.
 */
#pragma once

enum { VECTORS = LS_PANEL / LANES, RUNS = 256 / LS_RUN, PREFETCH_BYTES = 256 * LANES };

/* Quads whose products may share a sum: a group has one scale, and a 16-bit sum must not overflow. */
LS_INLINE int quads_per_sum(ls_format f) { return f.group == 16 || (SUMS_IN_PAIRS && f.high && !f.zero) ? 4 : 8; }

/* Values that need all eight bits reach `dot_wide` signed; the others reach `dot_narrow` as value + zero. */
LS_INLINE bool is_wide(ls_format f) { return f.zero == 128; }

/* Bits [from, from + bits) of each byte, moved to bit `to`. */
LS_INLINE vi byte_field(vi bytes, int from, int bits, int to) {
    const vi moved = from > to ? vi_shift_right(bytes, from - to) : vi_shift_left(bytes, to - from);
    return vi_and(moved, vi_splat(0x01010101u * (((1u << bits) - 1) << to)));
}

LS_INLINE vi unpack_quad(ls_format f, const uint8_t *planes, int j) {
    vi codes = vi_load(planes + j % f.low * LS_SLICE);
    if (f.low == 8) return codes;
    codes = byte_field(codes, j / f.low * f.low, f.low, 0);
    if (f.high) {
        const vi slice = vi_load(planes + (f.low + j % f.high) * LS_SLICE);
        codes = vi_or(codes, byte_field(slice, j / f.high * f.high, f.high, f.low));
    }
    if (!f.table) return codes;
    return vi_lookup(vi_xor(vi_table(ls_tables[f.table]), vi_splat(is_wide(f) ? 0x80808080u : 0)), codes);
}

/* The sum of one run's products with each lane's weights, times the group scales if there are any. */
LS_INLINE vi run_dot(ls_format f, const vi *quads, const vi *scales, const ls_run *x) {
    const int n = quads_per_sum(f);
    vi total = vi_splat(0);
    LS_UNROLL for (int half = 0; half < 8 / n; half++) {
        const vi *scale = ls_is_grouped(f) ? &scales[f.group == 16 ? half : 0] : NULL;
        const int32_t *start = f.zero ? &x->start[half] : NULL;
        const int8_t *values = x->values + half * 16;
        const vi *some = quads + half * n;
        const vi part = is_wide(f) ? dot_wide(some, n, values, start, scale) : dot_narrow(some, n, values, start, scale);
        total = half ? vi_add(total, part) : part;
    }
    return total;
}

LS_INLINE vf plus_scaled(vf total, vi sum, vf scale, float x_scale) {
    return vf_fma(vf_from_ints(sum), vf_mul(scale, vf_splat(x_scale)), total);
}

LS_INLINE void add_scaled(float *total, vi sum, vf scale, float x_scale) {
    vf_store(total, plus_scaled(vf_load(total), sum, scale, x_scale));
}

LS_INLINE vf block_scale(ls_format f, const uint8_t *block, int lane) {
    if (f.table == TABLE_FP4) return vf_from_bits(vi_shift_left(vi_from_u8(block + lane), 23));
    return vf_from_halves(block + 2 * lane);
}

LS_INLINE vi group_scale(ls_format f, const uint8_t *block, int group, int lane) {
    const uint8_t *at = block + ls_group_scales_at(f) + group * LS_PANEL + lane;
    const vi scales = load_multipliers(at, !f.floor); /* only types without floors have negative scales */
    return f.floor == FLOOR_NIBBLES ? vi_and(scales, vi_splat(0x000f000f)) : scales;
}

/* The floors of groups 2 * pair and 2 * pair + 1, in the two halves of each lane. */
LS_INLINE vi floor_pair(ls_format f, const uint8_t *block, int pair, int lane) {
    const uint8_t *at = block + (f.floor == FLOOR_BYTES ? ls_group_floors_at(f) : ls_group_scales_at(f));
    at += 2 * pair * LS_PANEL + lane;
    const vi both = vi_or(vi_from_u8(at), vi_shift_left(vi_from_u8(at + LS_PANEL), 16));
    return f.floor == FLOOR_BYTES ? both : byte_field(both, 4, 4, 0);
}

LS_INLINE void prefetch_run(ls_format f, const uint8_t *block, int run) {
    const int bytes = ls_block_bytes(f) / (f.block / LS_RUN);
    LS_UNROLL for (int at = 0; at < bytes; at += 64) LS_PREFETCH((uintptr_t)block + PREFETCH_BYTES + run * bytes + at);
}

LS_INLINE void plain_block(ls_format f, const uint8_t *block, const ls_run *x, int tokens, float (*out)[LS_PANEL]) {
    prefetch_run(f, block, 0);
    LS_UNROLL for (int lane = 0; lane < LS_PANEL; lane += LANES) {
        vi quads[8];
        LS_UNROLL for (int j = 0; j < 8; j++) quads[j] = unpack_quad(f, block + ls_codes_at(f) + 4 * lane, j);
        const vf scale = block_scale(f, block, lane);
        const vf floor = f.floor ? vf_from_halves(block + ls_floor_at(f) + 2 * lane) : scale;
        for (int t = 0; t < tokens; t++) {
            add_scaled(out[t] + lane, run_dot(f, quads, NULL, x + t), scale, x[t].scale);
            if (f.floor) add_scaled(out[t] + lane, vi_splat((uint32_t)x[t].sums), floor, x[t].scale);
        }
    }
}

/* Add a grouped block's sums and floors to the totals. A token's runs are `stride` apart. */
LS_INLINE void end_block(ls_format f, const uint8_t *block, int lane, const vi *sums, const ls_run *x, int stride, int tokens,
                         float (*out)[LS_PANEL]) {
    const int pairs = f.floor ? ls_groups(f) / 2 : 0;
    const vf scale = block_scale(f, block, lane);
    const vf floor = f.floor ? vf_from_halves(block + ls_floor_at(f) + 2 * lane) : scale;
    vi floors[8];
    LS_UNROLL for (int pair = 0; pair < pairs; pair++) floors[pair] = floor_pair(f, block, pair, lane);
    for (int t = 0; t < tokens; t++) {
        add_scaled(out[t] + lane, sums[t], scale, x[t].scale);
        if (!f.floor) continue;
        vi sum = vi_splat(0);
        LS_UNROLL for (int pair = 0; pair < pairs; pair++) {
            const ls_run *last = x + ((pair + 1) * RUNS / pairs - 1) * stride + t; /* of the pair's runs */
            sum = vi_add(sum, vi_dot_pairs(floors[pair], vi_splat((uint32_t)last->sums)));
        }
        add_scaled(out[t] + lane, sum, floor, x[t].scale);
    }
}

LS_INLINE void grouped_block(ls_format f, const uint8_t *block, const ls_run *x, int tokens, float (*out)[LS_PANEL]) {
    const int groups_per_run = LS_RUN / f.group;
    vi sums[VECTORS][LS_TILE];
    for (int t = 0; t < tokens; t++)
        LS_UNROLL for (int v = 0; v < VECTORS; v++) sums[v][t] = vi_splat(0);
    for (int run = 0; run < RUNS; run++) {
        prefetch_run(f, block, run);
        LS_UNROLL for (int v = 0; v < VECTORS; v++) {
            const uint8_t *planes = block + ls_codes_at(f) + run * ls_run_bytes(f) + 4 * v * LANES;
            vi quads[8], scales[2];
            LS_UNROLL for (int j = 0; j < 8; j++) quads[j] = unpack_quad(f, planes, j);
            LS_UNROLL for (int g = 0; g < groups_per_run; g++)
                scales[g] = group_scale(f, block, run * groups_per_run + g, v * LANES);
            for (int t = 0; t < tokens; t++) sums[v][t] = vi_add(sums[v][t], run_dot(f, quads, scales, x + run * tokens + t));
        }
    }
    LS_UNROLL for (int v = 0; v < VECTORS; v++) end_block(f, block, v * LANES, sums[v], x, tokens, tokens, out);
}

LS_INLINE void quantised_panel(ls_format f, const uint8_t *block, int64_t k, const ls_run *x, int tokens,
                               float (*restrict out)[LS_PANEL]) {
    for (int t = 0; t < tokens; t++)
        LS_UNROLL for (int lane = 0; lane < LS_PANEL; lane += LANES) vf_store(out[t] + lane, vf_splat(0));
    for (int64_t i = 0; i < k; i += f.block, block += ls_block_bytes(f), x += f.block / LS_RUN * tokens) {
        if (ls_is_grouped(f)) grouped_block(f, block, x, tokens, out);
        else plain_block(f, block, x, tokens, out);
    }
}

#if LANES == 16 && defined(DOT_BYTES)
#include "held.h"
#define panel_for_many held_panel
#else
#define panel_for_many quantised_panel
#endif

enum { FLOAT_TOKENS = 6 }; /* as many as keep their sums in registers */

LS_INLINE void float_tokens(ls_format f, const uint8_t *column, int64_t k, const float *const *x, int tokens,
                            float (*out)[LS_PANEL]) {
    vf sums[FLOAT_TOKENS][VECTORS];
    LS_UNROLL for (int t = 0; t < tokens; t++)
        LS_UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] = vf_splat(0);
    for (int64_t i = 0; i < k; i++, column += ls_block_bytes(f)) {
        LS_PREFETCH((uintptr_t)column + PREFETCH_BYTES);
        vf weights[VECTORS];
        LS_UNROLL for (int v = 0; v < VECTORS; v++) {
            const uint8_t *at = column + v * LANES * f.bytes;
            weights[v] = f.type == T_F16   ? vf_from_halves(at)
                         : f.type == T_F32 ? vf_from_bits(vi_load(at))
                                           : vf_from_bits(vi_shift_left(vi_from_u16(at), 16));
        }
        LS_UNROLL for (int t = 0; t < tokens; t++)
            LS_UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] = vf_fma(weights[v], vf_splat(x[t][i]), sums[t][v]);
    }
    LS_UNROLL for (int t = 0; t < tokens; t++)
        LS_UNROLL for (int v = 0; v < VECTORS; v++) vf_store(out[t] + v * LANES, sums[t][v]);
}

LS_INLINE void float_panel(ls_format f, const uint8_t *panel, int64_t k, const float *const *x, int tokens,
                           float (*out)[LS_PANEL]) {
    for (int done = 0, passes = LS_CEIL(tokens, FLOAT_TOKENS); passes; passes--) {
        const int now = (tokens - done) / passes;
        switch (now) {
#define X(n) case n: float_tokens(f, panel, k, x + done, n, out + done); break;
            X(1) X(2) X(3) X(4) X(5) X(6)
#undef X
        }
        done += now;
    }
}

/* One function for each type keeps the compiler's register allocation simple. */
#define X(name, ...)                                                                                             \
    static void one_##name(const uint8_t *panel, int64_t k, const ls_run *x, float (*restrict out)[LS_PANEL]) {  \
        quantised_panel(LS_FORMAT(name, __VA_ARGS__), panel, k, x, 1, out);                                      \
    }                                                                                                            \
    static void many_##name(const uint8_t *panel, int64_t k, const ls_run *x, int tokens,                        \
                            float (*restrict out)[LS_PANEL]) {                                                   \
        panel_for_many(LS_FORMAT(name, __VA_ARGS__), panel, k, x, tokens, out);                                  \
    }
LS_QUANTISED(X) LS_EXPANDED(X)
#undef X

static void multiply(int type, const uint8_t *panel, int64_t k, const ls_run *runs, const float *const *x,
                     int tokens, float (*out)[LS_PANEL]) {
    static const struct {
        void (*one)(const uint8_t *, int64_t, const ls_run *, float (*)[LS_PANEL]);
        void (*many)(const uint8_t *, int64_t, const ls_run *, int, float (*)[LS_PANEL]);
    } quantised[LS_TYPE_LIMIT] = {
#define X(name, ...) [T_##name] = {one_##name, many_##name},
        LS_QUANTISED(X) LS_EXPANDED(X)
#undef X
    };
    switch (type) {
#define X(name, ...) case T_##name: float_panel(LS_FORMAT(name, __VA_ARGS__), panel, k, x, tokens, out); break;
        LS_FLOATS(X)
#undef X
    default:
        if (tokens == 1) quantised[type].one(panel, k, runs, out);
        else quantised[type].many(panel, k, runs, tokens, out);
    }
}

LS_INLINE float grid_row(int type, int bytes, const uint8_t *grid, const uint8_t *block, int64_t k, const ls_run *x) {
    float total = 0;
    for (int64_t i = 0; i < k; i += 256, block += bytes, x += 8) {
        row_sum sum = row_sum_zero();
        LS_PREFETCH((uintptr_t)block + PREFETCH_BYTES);
        LS_UNROLL_BY(2) for (int run = 0; run < 8; run++)
            sum = row_sum_add(sum, ls_read_grid_run(type, grid, block, run), ls_has_signs(type), x[run].values);
        total = fmaf((float)row_sum_total(sum), ls_from_half(ls_grid_scale(type, block)) * x->scale, total);
    }
    return total;
}

static float grid_dot(int type, const uint8_t *grid, const uint8_t *row, int64_t k, const ls_run *runs) {
#define X(name, bytes, unit) type == T_##name ? grid_row(T_##name, bytes, grid, row, k, runs):
    return LS_GRIDDED(X) 0;
#undef X
}

/* ---- Activations ---- */

LS_INLINE int32_t pair_of(int low, int high) { return (int32_t)((uint32_t)(low & 0xffff) | (uint32_t)high << 16); }

static void quantise(const ls_format *format, const float *x, int64_t k, ls_run *run, int stride) {
    const ls_format f = *format;
    const bool by_halves = quads_per_sum(f) == 4;
    int previous = 0;
    for (int64_t first = 0; first < k; first += f.block) {
        const float largest = largest_size(x + first, f.block);
        const float inverse = largest < LS_TINY ? 0 : 127 / largest, scale = largest / 127;
        for (int i = 0; i < f.block; i += LS_RUN, run += stride) {
            int16_t sums[2][2]; /* [half of the run][bytes 0 and 1, or 2 and 3, of its quads] */
            round_run(x + first + i, inverse, run->values, sums);
            const int low = sums[0][0] + sums[0][1], high = sums[1][0] + sums[1][1];
            for (int half = 0; half < 2; half++) {
                const int even = -f.zero * (by_halves ? sums[half][0] : sums[0][0] + sums[1][0]);
                const int odd = -f.zero * (by_halves ? sums[half][1] : sums[0][1] + sums[1][1]);
                run->start[half] = SUMS_IN_PAIRS ? pair_of(even, odd) : even + odd;
            }
            run->sums = !ls_is_grouped(f) ? low + high : f.group == 16 ? pair_of(low, high) : pair_of(previous, low + high);
            run->scale = scale;
            previous = low + high;
        }
    }
}
