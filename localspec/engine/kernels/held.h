/* The tile loop for AVX-512 with VNNI, whose 32 registers can hold the sums of several tokens.
 *
 * Each quad is unpacked and then meets every token, so the tokens' chains of dot products overlap and
 * nothing is stored between them. The sums are those of tile.h, which includes this file.
 */
#pragma once

enum { HELD_TOKENS = 8 };
enum { HELD_SPAN = 1024 }; /* weights of a row that all tokens finish together, while they are in the L1 cache */

/* dots[t] = token t's products with `count` quads of a run, from quad `first` on. */
LS_INLINE void held_dots(ls_format f, const uint8_t *planes, int first, int count, const ls_run *x, int tokens, vi *dots) {
    LS_UNROLL for (int t = 0; t < tokens; t++) dots[t] = vi_splat(f.zero ? x[t].start[first / 4] : 0);
    LS_UNROLL for (int j = first; j < first + count; j++) {
        const vi quad = vi_xor(unpack_quad(f, planes, j), vi_splat(is_wide(f) ? 0x80808080u : 0));
        LS_UNROLL for (int t = 0; t < tokens; t++) dots[t] = DOT_BYTES(dots[t], quad, vi_splat(ls_u32(x[t].values + 4 * j)));
    }
}

LS_INLINE void held_plain(ls_format f, const uint8_t *block, int64_t k, const ls_run *x, int stride, int tokens,
                          float (*restrict out)[LS_PANEL]) {
    vf totals[HELD_TOKENS];
    LS_UNROLL for (int t = 0; t < tokens; t++) totals[t] = vf_load(out[t]);
    for (int64_t i = 0; i < k; i += LS_RUN, block += ls_block_bytes(f), x += stride) {
        vi dots[HELD_TOKENS];
        prefetch_run(f, block, 0);
        held_dots(f, block + ls_codes_at(f), 0, 8, x, tokens, dots);
        const vf scale = block_scale(f, block, 0), floor = f.floor ? vf_from_halves(block + ls_floor_at(f)) : scale;
        LS_UNROLL for (int t = 0; t < tokens; t++) {
            totals[t] = plus_scaled(totals[t], dots[t], scale, x[t].scale);
            if (f.floor) totals[t] = plus_scaled(totals[t], vi_splat((uint32_t)x[t].sums), floor, x[t].scale);
        }
    }
    LS_UNROLL for (int t = 0; t < tokens; t++) vf_store(out[t], totals[t]);
}

LS_INLINE void held_grouped(ls_format f, const uint8_t *block, const ls_run *x, int stride, int tokens,
                            float (*restrict out)[LS_PANEL]) {
    const int groups_per_run = LS_RUN / f.group, quads = f.group / 4;
    vi sums[HELD_TOKENS], dots[HELD_TOKENS];
    LS_UNROLL for (int t = 0; t < tokens; t++) sums[t] = vi_splat(0);
    LS_UNROLL_BY(1) for (int run = 0; run < RUNS; run++) {
        prefetch_run(f, block, run);
        LS_UNROLL for (int g = 0; g < groups_per_run; g++) {
            held_dots(f, block + ls_codes_at(f) + run * ls_run_bytes(f), g * quads, quads, x + run * stride, tokens, dots);
            const vi scale = group_scale(f, block, run * groups_per_run + g, 0);
            LS_UNROLL for (int t = 0; t < tokens; t++) sums[t] = vi_add(sums[t], OP(mullo_epi32)(dots[t], scale));
        }
    }
    end_block(f, block, 0, sums, x, stride, tokens, out);
}

LS_INLINE void held_span(ls_format f, const uint8_t *block, int64_t k, const ls_run *x, int stride, int tokens,
                         float (*restrict out)[LS_PANEL]) {
    if (!ls_is_grouped(f)) held_plain(f, block, k, x, stride, tokens, out);
    else for (int64_t i = 0; i < k; i += f.block, block += ls_block_bytes(f), x += RUNS * stride) held_grouped(f, block, x, stride, tokens, out);
}

/* For two tokens or more, in parts of nearly equal size. */
LS_INLINE void held_panel(ls_format f, const uint8_t *block, int64_t k, const ls_run *x, int tokens, float (*restrict out)[LS_PANEL]) {
    const int parts = LS_CEIL(tokens, HELD_TOKENS), least = tokens / parts, larger = tokens % parts;
    for (int t = 0; t < tokens; t++) vf_store(out[t], vf_splat(0));
    for (; k > 0; k -= HELD_SPAN, block += ls_panel_bytes(f, HELD_SPAN), x += HELD_SPAN / LS_RUN * tokens)
        for (int part = 0, done = 0; part < parts; done += least + (part < larger), part++)
            switch (least + (part < larger)) {
#define X(n) case n: held_span(f, block, LS_MIN(k, HELD_SPAN), x + done, tokens, n, out + done); break;
                X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#undef X
            }
}
