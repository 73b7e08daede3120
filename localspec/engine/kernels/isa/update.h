/* A token's step of the delta rule on a block of columns, written once for every instruction set. */
#pragma once

enum { COLUMN_VECTORS = LS_COLUMNS / LANES };

static void update(const float *from, float *to, int64_t n, int64_t width, const ls_update *given) {
    if (width != LS_COLUMNS) {
        ls_scalar.update(from, to, n, width, given);
        return;
    }
    const ls_update u = *given;
    vf correction[COLUMN_VECTORS], out[COLUMN_VECTORS], recall[COLUMN_VECTORS];
    LS_FOR(int v = 0; v < COLUMN_VECTORS; v++) {
        out[v] = recall[v] = vf_splat(0);
        correction[v] = to ? vf_load(u.correction + v * LANES) : out[v];
    }
    for (int64_t i = 0; i < n && !to; i++, from += LS_COLUMNS) {
        LS_FOR(int at = 0; at < LS_COLUMNS; at += 16) LS_PREFETCH((uintptr_t)(from + at) + 2048);
        LS_FOR(int v = 0; v < COLUMN_VECTORS; v++)
            recall[v] = vf_fma(vf_load(from + v * LANES), vf_splat(u.next_key[i]), recall[v]);
    }
    for (int64_t i = 0; i < n && to; i++) {
        const vf decay = vf_splat(u.decays[i]), key = vf_splat(u.key[i]);
        const vf query = vf_splat(u.query[i]), next_key = vf_splat(u.next_key[i]);
        LS_FOR(int v = 0; v < COLUMN_VECTORS; v++) {
            const vf state = vf_fma(correction[v], key, vf_mul(vf_load(from + i * LS_COLUMNS + v * LANES), decay));
            vf_store(to + i * LS_COLUMNS + v * LANES, state);
            out[v] = vf_fma(state, query, out[v]);
            recall[v] = vf_fma(state, next_key, recall[v]);
        }
    }
    LS_FOR(int v = 0; v < COLUMN_VECTORS; v++) {
        if (to) vf_store(u.out + v * LANES, out[v]);
        vf_store(u.recall + v * LANES, recall[v]);
    }
}
