/* The matrix tile loop, written once for every weight type and instruction set.
 *
 * The including file defines LANES, SUMS_IN_PAIRS, the vector types vi and vf and the operations on them, and
 * the tile that its registers hold: HELD_TOKENS tokens by HELD_PANELS panels of rows. `f` and `tokens` are
 * constants wherever these functions are inlined, so each pair gets its own straight code. A quad of weights
 * is unpacked and at once meets every token, which keeps the multipliers busy during the unpacking.
 */
#pragma once

#include "blocks.h"

enum { VECTORS = LS_PANEL / LANES, RUNS = 256 / LS_RUN };
/* Panels that share each load of an activation, and whose chains of sums overlap. Expanded rows come one at a time. */
LS_INLINE int held_panels(ls_format f, int tokens) {
    return (tokens > 2 || !ls_is_float(f)) && f.type != T_EXPANDED ? HELD_PANELS : 1;
}

/* The held panels' vectors are numbered in one sequence. */
#define EACH_VECTOR(v) LS_FOR(int v = 0; v < VECTORS * held_panels(f, tokens); v++)
#define EACH_HELD(v, t) \
    LS_FOR(int t = 0; t < tokens; t++) \
        EACH_VECTOR(v)
#define LANE_OF(v) ((v) % VECTORS * LANES)
#define BLOCK_OF(v) (blocks.at[(v) / VECTORS])
#define OUT_OF(v, t) (out[(v) / VECTORS * tokens + (t)] + LANE_OF(v))

typedef struct {
    const uint8_t *at[HELD_PANELS];
} held_blocks;

/* An odd panel at the end is held twice. */
LS_INLINE held_blocks blocks_from(ls_panels w, int panel) {
    held_blocks blocks;
    LS_FOR(int i = 0; i < HELD_PANELS; i++)
        blocks.at[i] = w.first + (size_t)(panel + (i && panel + i < w.count)) * w.apart;
    return blocks;
}

/* Quads whose products may share a sum: a group has one scale, and a 16-bit sum must not overflow. */
LS_INLINE int quads_per_sum(ls_format f) { return f.group == 16 || (SUMS_IN_PAIRS && f.high && !f.zero) ? 4 : 8; }

/* Values that need all eight bits reach `dot_wide` signed; the others reach `dot_narrow` as value + zero. */
LS_INLINE bool is_wide(ls_format f) { return f.zero == 128; }

/* Where one instruction multiplies 16-bit halves and adds them to a sum, it scales a group's dot if that fits in 16
 * bits. Q4_K's do once `centre` is taken from each code, and the block's end makes up for that. */
#ifdef DOT_WORDS
enum { STARTS_DOTS = true }; /* from what cancels the zero, which saves adding it */
LS_INLINE bool has_short_dots(ls_format f) { return ls_is_grouped(f) && !f.table && f.low + f.high <= 4; }
#else
enum { STARTS_DOTS = false };
LS_INLINE bool has_short_dots(ls_format f) { return false; }
#define DOT_WORDS(sum, a, b) vi_add(sum, vi_dot_pairs(a, b))
#endif
LS_INLINE int centre(ls_format f) { return has_short_dots(f) && f.low == 4 ? 8 : 0; }

LS_INLINE vi unpack_quad(ls_format f, const uint8_t *planes, int j) {
    if (f.low == 6) {
        const uint8_t *slices = planes + j / 4 * 3 * LS_SLICE;
        if (j % 4 < 3) return byte_field(vi_load(slices + j % 4 * LS_SLICE), 0, 6, 0);
        vi codes = vi_splat(0);
        LS_FOR(int i = 0; i < 3; i++) codes = vi_xor(codes, vi_shift_right(vi_load(slices + i * LS_SLICE), 2 * i + 2));
        return byte_field(codes, 0, 6, 0);
    }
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

LS_INLINE vf plus_scaled(vf total, vi sum, vf scale, float x_scale) {
    return vf_fma(vf_from_ints(sum), vf_mul(scale, vf_splat(x_scale)), total);
}

LS_INLINE vf block_scale(ls_format f, const uint8_t *block, int lane) {
    if (f.table == TABLE_FP4) return vf_from_bits(vi_shift_left(vi_from_u8(block + lane), 23));
    return vf_from_halves(block + 2 * lane);
}

LS_INLINE vi group_scale(ls_format f, const uint8_t *block, int group, int lane) {
    const uint8_t *at = block + ls_group_scales_at(f) + group * LS_PANEL + lane;
    const vi scales = load_multipliers(at, !f.floor); /* only types without floors have negative scales */
    if (has_short_dots(f) && !f.floor) return vi_and(scales, vi_splat(0xffff));
    return f.floor == FLOOR_NIBBLES ? vi_and(scales, vi_splat(0x000f000f)) : scales;
}

/* The bytes of groups 2 * pair and 2 * pair + 1, in the two halves of each lane. */
LS_INLINE vi byte_pair(const uint8_t *field, int pair, int lane) {
    const uint8_t *at = field + 2 * pair * LS_PANEL + lane;
    return vi_or(vi_from_u8(at), vi_shift_left(vi_from_u8(at + LS_PANEL), 16));
}

LS_INLINE vi floor_pair(ls_format f, const uint8_t *block, int pair, int lane) {
    if (f.floor == FLOOR_BYTES) return byte_pair(block + ls_group_floors_at(f), pair, lane);
    return byte_field(byte_pair(block + ls_group_scales_at(f), pair, lane), 4, 4, 0);
}

LS_INLINE void read_ahead(ls_format f, held_blocks blocks, int ahead, int run, int tokens) {
    LS_FOR(int i = 0; i < held_panels(f, tokens); i++)
        LS_FOR(int at = 0; at < ls_read_per_run(f); at += 64)
            LS_PREFETCH((uintptr_t)blocks.at[i] + (size_t)(run * ls_read_per_run(f) + ahead + at));
}

typedef vi held_sums[HELD_TOKENS][HELD_PANELS * VECTORS];

#ifdef DOT_TOKEN_PAIRS
#include "i8mm.h"
#endif

/* The multipliers of the group that starts at quad `first`, or ones. */
LS_INLINE void held_scales(ls_format f, held_blocks blocks, int run, int first, int tokens, vi *scales) {
    const int group = run * (LS_RUN / f.group) + 4 * first / f.group;
    EACH_VECTOR(v)
        scales[v] = ls_is_grouped(f) ? group_scale(f, BLOCK_OF(v), group, LANE_OF(v)) : vi_splat(UNIT_MULTIPLIER);
}

/* Add each token's products with one run, times the group scales if there are any. */
LS_INLINE void add_run(ls_format f, held_blocks blocks, int run, const ls_run *x, int tokens, held_sums sums) {
    const uint8_t *planes[HELD_PANELS];
    LS_FOR(int i = 0; i < HELD_PANELS; i++) planes[i] = blocks.at[i] + ls_codes_at(f) + run * ls_run_bytes(f);
    const bool wide = is_wide(f), early = wide && SUMS_IN_PAIRS; /* then every quad is scaled on its own */
    LS_FOR(int first = 0; first < 8; first += quads_per_sum(f)) {
        vi scales[HELD_PANELS * VECTORS];
        held_sums dots;
        int paired = 0;
        EACH_VECTOR(v) scales[v] = vi_splat(0);
        if (early) held_scales(f, blocks, run, first, tokens, scales);
        EACH_HELD(v, t) dots[t][v] = vi_splat(STARTS_DOTS && f.zero + centre(f) ? x[t].start[first / 4] : 0);
#ifdef DOT_TOKEN_PAIRS
        LS_FOR(int v = 0; v < VECTORS && tokens > 1; v++) paired = paired_dots(f, planes[0], v, first, x, tokens, dots);
#endif
        LS_FOR(int j = first; j < first + quads_per_sum(f); j++) {
            vi quads[HELD_PANELS * VECTORS] = {0};
            if (tokens > 2 && HELD_PANELS == 1)
                LS_FORGET(planes[0]); /* loading a slice again is cheaper than spilling it */
            EACH_VECTOR(v) quads[v] = unpack_quad(f, planes[v / VECTORS] + 4 * LANE_OF(v), j);
            LS_FOR(int t = 0; t < tokens; t++) {
                const vx values = vx_load(x[t].values, j); /* once: clang would load it for each vector */
                EACH_VECTOR(v)
                    if (t >= paired) dots[t][v] = dot_step(dots[t][v], quads[v], values, j, wide, scales[v]);
            }
        }
        if (!early) held_scales(f, blocks, run, first, tokens, scales);
        EACH_HELD(v, t) {
            const int32_t start = f.zero && !STARTS_DOTS ? x[t].start[first / 4] : 0;
            if (has_short_dots(f)) sums[t][v] = DOT_WORDS(sums[t][v], dots[t][v], scales[v]);
            else sums[t][v] = vi_add(sums[t][v], dot_end(dots[t][v], start, wide, scales[v], ls_is_grouped(f)));
        }
    }
}

/* Add a block's sums, and its floors, to the totals. */
LS_INLINE void end_block(ls_format f, held_blocks blocks, held_sums sums, const ls_run *x, int tokens,
                         float (*restrict out)[LS_PANEL]) {
    EACH_VECTOR(v) {
        const uint8_t *block = BLOCK_OF(v);
        const int lane = LANE_OF(v), pairs = f.floor ? ls_groups(f) / 2 : 0;
        const vf scale = block_scale(f, block, lane);
        const vf floor = f.floor ? vf_from_halves(block + ls_floor_at(f) + 2 * lane) : scale;
        vi floors[8], centres[8];
        LS_FOR(int pair = 0; pair < pairs; pair++) {
            floors[pair] = floor_pair(f, block, pair, lane);
            centres[pair] = vi_shift_left(byte_pair(block + ls_group_scales_at(f), pair, lane), 3); /* scale * centre */
        }
        LS_FOR(int t = 0; t < tokens; t++) {
            vi products = sums[t][v], sum = vi_splat(pairs ? 0 : (uint32_t)x[t].sums);
            LS_FOR(int pair = 0; pair < pairs; pair++) {
                const ls_run *last = x + ((pair + 1) * RUNS / pairs - 1) * tokens + t; /* of the pair's runs */
                sum = DOT_WORDS(sum, floors[pair], vi_splat((uint32_t)last->sums));
                if (centre(f)) products = DOT_WORDS(products, centres[pair], vi_splat((uint32_t)last->sums));
            }
            const vf total = plus_scaled(vf_load(OUT_OF(v, t)), products, scale, x[t].scale);
            vf_store(OUT_OF(v, t), f.floor ? plus_scaled(total, sum, floor, x[t].scale) : total);
        }
    }
}

#define EACH_PANEL(panel) for (int panel = 0; panel < w.count; panel += held_panels(f, tokens))

LS_INLINE void quantised_panels(ls_format f, ls_panels w, int64_t k, const ls_run *x, int tokens,
                                float (*restrict out)[LS_PANEL]) {
    for (int64_t i = 0; i < k; i += f.block, w.first += ls_block_bytes(f), x += ls_runs(f) * tokens) {
        held_sums sums[LS_MOST_PANELS];
        if (ls_is_grouped(f))
            EACH_PANEL(panel)
                EACH_HELD(v, t) sums[panel][t][v] = vi_splat(0);
        LS_FOR_BY(1, int run = 0; run < ls_runs(f); run++)
            LS_FOR_BY(1, int panel = 0; panel < w.count; panel += held_panels(f, tokens)) {
                const held_blocks blocks = blocks_from(w, panel);
                held_sums own;
                EACH_HELD(v, t) own[t][v] = vi_splat(0);
                read_ahead(f, blocks, w.ahead, run, tokens);
                LS_FORGET(x); /* or it would keep, and spill, the activations from panel to panel */
                held_sums *kept = sums + panel;
                if (HELD_PANELS > 1) LS_FORGET(kept); /* these sums stay in memory: the dots need the registers */
                add_run(f, blocks, run, x + run * tokens, tokens, ls_is_grouped(f) ? *kept : own);
                if (!ls_is_grouped(f)) end_block(f, blocks, own, x, tokens, out + panel * tokens);
            }
        if (ls_is_grouped(f))
            EACH_PANEL(panel) end_block(f, blocks_from(w, panel), sums[panel], x, tokens, out + panel * tokens);
    }
}

/* `x` is [tokens][k]. */
LS_INLINE void float_columns(ls_format f, held_blocks blocks, int columns, const float *x, int64_t k, int tokens,
                             float (*restrict out)[LS_PANEL]) {
    vf sums[HELD_TOKENS][HELD_PANELS * VECTORS];
    EACH_HELD(v, t) sums[t][v] = vf_load(OUT_OF(v, t));
    LS_FOR_BY(2, int i = 0; i < columns; i++) {
        vf weights[HELD_PANELS * VECTORS] = {0};
        EACH_VECTOR(v) {
            const uint8_t *at = BLOCK_OF(v) + i * ls_block_bytes(f) + LANE_OF(v) * f.bytes;
            weights[v] = f.type == T_F16   ? vf_from_halves(at)
                         : f.type == T_F32 ? vf_from_bits(vi_load(at))
                                           : vf_from_bits(vi_shift_left(vi_from_u16(at), 16));
        }
        EACH_HELD(v, t) sums[t][v] = vf_fma(weights[v], vf_splat(x[t * k + i]), sums[t][v]);
    }
    EACH_HELD(v, t) vf_store(OUT_OF(v, t), sums[t][v]);
}

LS_INLINE void float_panels(ls_format f, ls_panels w, int64_t k, const float *x, int tokens,
                            float (*restrict out)[LS_PANEL]) {
    for (int64_t i = 0; i < k; i += LS_FLOAT_RUN, w.first += ls_read_per_run(f))
        EACH_PANEL(panel) {
            read_ahead(f, blocks_from(w, panel), w.ahead, 0, tokens);
            float_columns(f, blocks_from(w, panel), (int)LS_MIN(LS_FLOAT_RUN, k - i), x + i, k, tokens,
                          out + panel * tokens);
        }
}

LS_INLINE void any_panels(ls_format f, const ls_panels *w, int64_t k, const void *x, int tokens,
                          float (*out)[LS_PANEL]) {
    for (int row = 0; row < LS_ROUND_UP(w->count, held_panels(f, tokens)) * tokens; row++)
        LS_FOR(int lane = 0; lane < LS_PANEL; lane += LANES) vf_store(out[row] + lane, vf_splat(0));
    if (ls_is_float(f)) float_panels(f, *w, k, x, tokens, out);
    else quantised_panels(f, *w, k, x, tokens, out);
}

/* One function for each type keeps the compiler's register allocation simple. */
#define TOKENS(n) \
    case n: \
        if (n <= HELD_TOKENS) any_panels(f, w, k, x, LS_MIN(n, HELD_TOKENS), out); \
        break;
#define X(name, ...) \
    static void panel_##name(const ls_panels *w, int64_t k, const void *x, int tokens, float (*out)[LS_PANEL]) { \
        const ls_format f = LS_FORMAT(name, __VA_ARGS__); \
        switch (tokens) { \
            TOKENS(1) \
            TOKENS(2) \
            TOKENS(3) \
            TOKENS(4) \
            TOKENS(5) \
            TOKENS(6) \
            TOKENS(7) \
            TOKENS(8) \
        } \
    }
LS_QUANTISED(X)
LS_EXPANDED(X)
LS_FLOATS(X)
#undef X
#undef TOKENS

static void multiply(int type, const ls_panels *w, int64_t k, const void *x, int tokens, float (*out)[LS_PANEL]) {
    static void (*const of_type[LS_TYPE_LIMIT])(const ls_panels *, int64_t, const void *, int, float (*)[LS_PANEL]) = {
#define X(name, ...) [T_##name] = panel_##name,
        LS_QUANTISED(X) LS_EXPANDED(X) LS_FLOATS(X)
#undef X
    };
    of_type[type](w, k, x, tokens, out);
}

/* One token waits for memory, so each block is multiplied as soon as it is packed, while the next ones arrive. */
LS_INLINE void mapped_panels(ls_format f, ls_panels w, size_t stride, int64_t k, const ls_run *x,
                             float (*restrict out)[LS_PANEL]) {
    const int tokens = 1, share = LS_PANEL * f.bytes / ls_runs(f);
    const ls_format in_file = f;
    f.type = T_EXPANDED; /* one panel at a time */
    _Alignas(64) uint8_t packed[LS_PANEL * 256];
    const held_blocks blocks = blocks_from((ls_panels){packed, 0, 1, 0}, 0);
    memset(out, 0, (size_t)w.count * sizeof *out);
    for (size_t at = 0; k; k -= f.block, at += (size_t)f.bytes, x += ls_runs(f))
        LS_FOR_BY(1, int panel = 0; panel < w.count; panel++) {
            const uint8_t *first_row = w.first + (size_t)panel * w.apart;
            held_sums sums;
            EACH_VECTOR(v) sums[0][v] = vi_splat(0);
            LS_FORGET(x);
            EACH_VECTOR(v)
                pack_block(in_file, (row_blocks){first_row + (size_t)LANE_OF(v) * stride + at, stride}, LANE_OF(v),
                           packed);
            LS_FOR(int run = 0; run < ls_runs(f); run++) {
                fetch_next_panel(first_row, stride, LS_PANEL * at + (size_t)(run * share), share);
                add_run(f, blocks, run, x + run, tokens, sums);
            }
            end_block(f, blocks, sums, x, tokens, out + panel);
        }
}

static void multiply_mapped(int type, const ls_panels *w, size_t stride, int64_t k, const ls_run *x,
                            float (*out)[LS_PANEL]) {
    switch (type) {
#define X(name, ...) \
    case T_##name: mapped_panels(LS_FORMAT(name, __VA_ARGS__), *w, stride, k, x, out); break;
        LS_QUANTISED(X)
#undef X
    }
}

/* Eight rows go along together, so that one sum across lanes serves them all. */
LS_INLINE void grid_tokens(int type, int bytes, const uint8_t *grid, const uint8_t *from, size_t stride, int rows,
                           int64_t k, const ls_run *runs, int tokens, float (*restrict out)[LS_PANEL]) {
    for (int first = 0; first < rows; first += 8)
        for (int64_t i = 0; i < k / 256; i++) {
            const ls_run *x = runs + i * RUNS * tokens;
            row_sum sums[LS_GRID_TOKENS][8], of_row[LS_GRID_TOKENS];
            const uint8_t *blocks[8];
            grid_block unpacked[8];
            uint16_t scales[8];
            LS_FOR_BY(1, int row = 0; row < 8; row++) { /* all first, so that their long chains of steps overlap */
                blocks[row] = from + (size_t)LS_MIN(first + row, rows - 1) * stride + i * bytes;
                LS_FOR(int at = 0; at < bytes; at += 64) LS_PREFETCH((uintptr_t)blocks[row] + 8 * stride + (size_t)at);
                unpack_block(type, blocks[row], unpacked + row);
                scales[row] = ls_grid_scale(type, blocks[row]);
            }
            LS_FOR_BY(1, int row = 0; row < 8; row++) {
                LS_FORGET(x);
                grid_sums(type, grid, blocks[row], unpacked + row, x, tokens, of_row);
                LS_FOR(int t = 0; t < tokens; t++) sums[t][row] = of_row[t];
            }
            LS_FOR(int t = 0; t < tokens; t++) {
                const f8 scale = f8_mul(f8_from_halves((const uint8_t *)scales), f8_splat(x[t].scale));
                f8_store(out[t] + first, f8_fma(row_totals(sums[t]), scale, i ? f8_load(out[t] + first) : f8_splat(0)));
            }
        }
}

static void grid_rows(int type, const uint8_t *grid, const uint8_t *from, size_t stride, int rows, int64_t k,
                      const ls_run *x, int tokens, float (*out)[LS_PANEL]) {
#define TOKENS(name, bytes, n) \
    case T_##name * 8 + n: grid_tokens(T_##name, bytes, grid, from, stride, rows, k, x, n, out); break;
#define X(name, bytes, unit) \
    TOKENS(name, bytes, 1) \
    TOKENS(name, bytes, 2) \
    TOKENS(name, bytes, 3) \
    TOKENS(name, bytes, 4)
    switch (type * 8 + tokens) { LS_GRIDDED(X) }
#undef X
#undef TOKENS
}

/* ---- Activations ---- */

LS_INLINE int32_t pair_of(int low, int high) { return (int32_t)((uint32_t)(low & 0xffff) | (uint32_t)high << 16); }

static void quantise(const ls_format *format, const float *x, int64_t k, ls_run *run, int stride) {
    const ls_format f = *format;
    const bool by_halves = quads_per_sum(f) == 4;
    const int zero = f.zero + centre(f);
    int previous = 0;
    for (int64_t first = 0; first < k; first += f.block) {
        const float largest = largest_size(x + first, f.block);
        const float inverse = largest < LS_TINY ? 0 : 127 / largest, scale = largest / 127;
        for (int i = 0; i < f.block; i += LS_RUN, run += stride) {
            int16_t sums[2][2]; /* [half of the run][bytes 0 and 1, or 2 and 3, of its quads] */
            round_run(x + first + i, inverse, run->values, sums);
            const int low = sums[0][0] + sums[0][1], high = sums[1][0] + sums[1][1];
            for (int half = 0; half < 2; half++) {
                const int even = -zero * (by_halves ? sums[half][0] : sums[0][0] + sums[1][0]);
                const int odd = -zero * (by_halves ? sums[half][1] : sums[0][1] + sums[1][1]);
                run->start[half] = SUMS_IN_PAIRS ? pair_of(even, odd) : even + odd;
            }
            run->sums = !ls_is_grouped(f) ? low + high
                        : f.group == 16   ? pair_of(low, high)
                                          : pair_of(previous, low + high);
            run->scale = scale;
            previous = low + high;
        }
    }
}
