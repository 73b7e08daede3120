/* Attention on vectors of eight floats (`f8`), written once for every instruction set.
 *
 * Each block of cached rows is read once and serves every token and every head that shares it.
 */
#pragma once

#include "activate.h"

/* LS_CELLS cached rows of one head: converted to floats, or when only one query needs them, left as halves.
 * `size` and `in_place` are constants wherever these functions are inlined. */
typedef struct {
    size_t size; /* padded */
    bool in_place;
    const float *floats;
    const uint8_t *head;   /* the head's row in cell 0 */
    const size_t *offsets; /* of these cells */
} row_block;

LS_INLINE f8 part_of(row_block b, size_t row, size_t i) {
    return b.in_place ? f8_from_halves(b.head + b.offsets[row] + 2 * i) : f8_load(b.floats + row * b.size + i);
}

enum { STREAMS = 4 };

/* The next block's rows, fetched a few lines at a time and in the order of memory, which is not that of use. */
typedef struct {
    uintptr_t rows[LS_CELLS];
    size_t width, lines; /* of a row's part that we read; to fetch from each stream in one go */
    size_t row, at;
} coming_block;

LS_INLINE void fetch_some(coming_block *b) {
    for (size_t i = 0; i < b->lines && b->row < LS_CELLS / STREAMS; i++) {
        LS_FOR(size_t stream = 0; stream < STREAMS; stream++)
            LS_PREFETCH(b->rows[b->row + stream * (LS_CELLS / STREAMS)] + b->at);
        if ((b->at += 64) >= b->width) {
            b->at = 0;
            b->row++;
        }
    }
}

LS_INLINE void aim(coming_block *b, const ls_attention *a, const ls_cache *c, const int32_t *cells) {
    const uint8_t *first = ls_cache_row(c, 0, a->first_head);
    for (size_t j = 0; j < LS_CELLS; j++) b->rows[j] = (uintptr_t)first + (size_t)cells[j] * c->cell_stride;
    b->width = (size_t)(ls_cache_row(c, 0, a->first_head + a->heads - 1) - first) +
               LS_MIN(c->head_stride, 4 * (size_t)c->size);
    b->lines = LS_CEIL(LS_CEIL(b->width, 64) * (LS_CELLS / STREAMS), (size_t)(a->heads * a->tokens));
    b->row = b->at = 0;
}

LS_INLINE void read_row(const ls_cache *c, size_t size, const uint8_t *row, float *to) {
    if (c->type == T_F16 && (size_t)c->size == size) {
        LS_FOR_BY(8, size_t i = 0; i + LANES <= size; i += LANES) vf_store(to + i, vf_from_halves(row + 2 * i));
        if (size % LANES) f8_store(to + size - 8, f8_from_halves(row + 2 * (size - 8)));
    } else if (c->type == T_F32 && (size_t)c->size == size) {
        memcpy(to, row, size * sizeof *to);
    } else if (c->type == T_BF16 && (size_t)c->size == size) {
        for (size_t i = 0; i < size; i += 8) f8_store(to + i, f8_from_bf16(row + 2 * i));
    } else if (c->type == T_Q8_0) {
        for (size_t i = 0; i < size; i += 32, row += 34) {
            const f8 scale = f8_splat_half(row);
            LS_FOR(size_t j = 0; j < 32; j += 8) f8_store(to + i + j, f8_mul(scale, f8_from_i8(row + 2 + j)));
        }
    } else if (c->type == T_Q4_0) {
        for (size_t i = 0; i < size; i += 32, row += 18) {
            const f8 scale = f8_splat_half(row);
            LS_FOR(int j = 0; j < 32; j += 8)
                f8_store(to + i + j, f8_mul(scale, f8_sub(f8_from_nibbles(row + 2 + j % 16, j / 16 * 4), f8_splat(8))));
        }
    } else {
        ls_read_row(c, row, to);
    }
}

/* Turn eight dot products into scores, and keep the running maxima. `index` is head * tokens + token. */
LS_INLINE void store_scores(const ls_attention *a, f8 dots, size_t index, float slope, const uint16_t *mask,
                            float *scores) {
    const f8 masked = f8_splat(-INFINITY), bias = f8_from_halves((const uint8_t *)mask);
    f8 score = f8_mul(dots, f8_splat(a->scale));
    if (a->softcap != 0) score = f8_mul(f8_tanh(score), f8_splat(a->softcap));
    score = f8_if_at_most(bias, masked, masked, f8_fma(bias, f8_splat(slope), score));
    f8_store(scores, score);
    f8_store(a->maxima + 8 * index, f8_max(f8_load(a->maxima + 8 * index), score));
}

/* `mask` is the token's for this block. */
LS_INLINE void score_block(const ls_attention *a, row_block keys, size_t index, float slope, const uint16_t *mask,
                           float *scores) {
    const float *query = a->queries + index * keys.size;
    for (size_t j = 0; j < LS_CELLS; j += 8) {
        f8 sums[8];
        LS_FOR(size_t c = 0; c < 8; c++) sums[c] = f8_splat(0);
        LS_FOR_BY(8, size_t i = 0; i < keys.size; i += 8) {
            const f8 part = f8_load(query + i);
            LS_FOR(size_t c = 0; c < 8; c++) sums[c] = f8_fma(part, part_of(keys, j + c, i), sums[c]);
        }
        store_scores(a, f8_sum_each(sums), index, slope, mask + j, scores + j);
    }
}

/* Turn a query's scores into weights. */
static void weigh(const ls_attention *a, int head, int token) {
    const size_t index = (size_t)(head * a->tokens + token), blocks = (size_t)a->cells / LS_CELLS;
    float *scores = a->scores + index * LS_CELLS, top = -INFINITY;
    for (int i = 0; i < 8; i++) top = LS_MAX(top, a->maxima[8 * index + i]);
    top = ls_score_of_exponent(a->exponents[index] = ls_exponent_above(top), top);
    for (size_t block = 0; block < blocks; block++, scores += (size_t)(a->heads * a->tokens) * LS_CELLS) {
        if (!a->sees[(size_t)token * blocks + block]) continue;
        LS_FOR(int j = 0; j < LS_CELLS; j += 8)
            f8_store(scores + j, f8_exp(f8_sub(f8_load(scores + j), f8_splat(top))));
    }
}

/* `mask` is NULL if the token sees every cell. A masked one may hold anything, even infinities. */
LS_INLINE float mix_columns(row_block values, const float *weights, const uint16_t *mask, size_t i, size_t vectors,
                            float *out, float total) {
    f8 sums[8];
    LS_FOR(size_t v = 0; v < vectors; v++) sums[v] = f8_load(out + i + 8 * v);
    LS_FOR_BY(2, size_t j = 0; j < LS_CELLS; j++) {
        if (mask && mask[j] == LS_MASKED) continue;
        const f8 weight = f8_splat(weights[j]);
        LS_FOR(size_t v = 0; v < vectors; v++) sums[v] = f8_fma(weight, part_of(values, j, i + 8 * v), sums[v]);
        total += weights[j];
    }
    LS_FOR(size_t v = 0; v < vectors; v++) f8_store(out + i + 8 * v, sums[v]);
    return total;
}

LS_INLINE void mix_block(const ls_attention *a, row_block values, size_t index, const uint16_t *mask,
                         const float *weights) {
    const float before = a->totals[index];
    float *out = a->out + index * values.size, total = before;
    size_t i = 0;
    for (; i + 64 <= values.size; i += 64) total = mix_columns(values, weights, mask, i, 8, out, before);
    for (; i + 32 <= values.size; i += 32) total = mix_columns(values, weights, mask, i, 4, out, before);
    for (; i < values.size; i += 8) total = mix_columns(values, weights, mask, i, 1, out, before);
    a->totals[index] = total;
}

#include "lone.h"
#if LANES == 16
#include "paired.h"
#endif

/* Take every block of the keys (to score it) or of the values (to mix it) past all heads and tokens.
 * Scores are kept as [block][head][token][LS_CELLS], the order in which both sweeps meet them. */
LS_INLINE void sweep(const ls_attention *a, bool scoring, size_t size, bool in_place) {
    const ls_cache *c = scoring ? &a->keys : &a->values;
    const size_t cells = (size_t)a->cells, tokens = (size_t)a->tokens;
    size_t offsets[LS_CELLS];
    const uint8_t *head_in_first_cell = ls_cache_row(c, 0, a->first_head);
    float *scores = a->scores;
    for (size_t first = 0; first < cells; first += LS_CELLS) {
        const bool last = first + LS_CELLS == cells; /* then the span's values come next, or the next span's keys */
        coming_block coming;
        aim(&coming, a, last == scoring ? &a->values : &a->keys,
            last && scoring ? a->cell : a->cell + first + LS_CELLS);
        if (in_place && a->sees[first / LS_CELLS] == LS_CELLS) {
            if (scoring) score_lone(a, size, first, &coming, scores);
            else mix_lone(a, size, first, &coming, scores);
            scores += (size_t)a->heads * LS_CELLS;
            continue;
        }
        for (size_t j = 0; j < LS_CELLS; j++) offsets[j] = (size_t)a->cell[first + j] * c->cell_stride;
        row_block rows = {size, in_place, a->rows, head_in_first_cell, offsets};
        for (int head = 0, shared = a->first_head % c->sharing; head < a->heads; head++, shared++) {
            if (shared == c->sharing) {
                shared = 0;
                rows.head += c->head_stride;
            }
            for (size_t j = 0; j < LS_CELLS && !in_place && (!head || !shared); j++)
                read_row(c, size, rows.head + offsets[j], a->rows + j * size);
            for (size_t token = 0; token < tokens; token++, scores += LS_CELLS) {
                const size_t index = (size_t)head * tokens + token, seen = a->sees[(token * cells + first) / LS_CELLS];
                const uint16_t *mask = a->mask + token * cells + first;
                fetch_some(&coming);
                if (!seen) continue;
#if LANES == 16
                const bool by_heads = tokens == 1 && head + 1 < a->heads && shared + 1 < c->sharing;
                const size_t next = in_place             ? 0
                                    : by_heads           ? seen
                                    : token + 1 < tokens ? a->sees[((token + 1) * cells + first) / LS_CELLS]
                                                         : 0;
                if (scoring ? next > 0 : seen + next == 2 * LS_CELLS && size % 64 == 0) {
                    if (scoring) score_pair(a, rows, index, a->slopes + head, mask, scores);
                    else mix_pair(a, rows, index, scores);
                    fetch_some(&coming);
                    token++;
                    head += by_heads;
                    shared += by_heads;
                    scores += LS_CELLS;
                    continue;
                }
#endif
                if (scoring) score_block(a, rows, index, a->slopes[head], mask, scores);
                else if (seen == LS_CELLS) mix_block(a, rows, index, NULL, scores);
                else mix_block(a, rows, index, mask, scores);
            }
        }
    }
}

LS_INLINE void sweep_any(const ls_attention *a, bool scoring) {
    const ls_cache *c = scoring ? &a->keys : &a->values;
    const size_t size = (size_t)LS_ROUND_UP(c->size, 8);
    const bool in_place = a->tokens * c->sharing == 1 && c->type == T_F16 && c->size % 8 == 0;
    if (size == 64 && in_place) sweep(a, scoring, 64, true);
    else if (size == 64) sweep(a, scoring, 64, false);
    else if (size == 128 && !in_place) sweep(a, scoring, 128, false);
    else if (in_place) sweep(a, scoring, size, true);
    else sweep(a, scoring, size, false);
}

static void attend(const ls_attention *a) {
    for (int i = 0; i < a->heads * a->tokens; i++) f8_store(a->maxima + 8 * i, f8_splat(-INFINITY));
    sweep_any(a, true);
    for (int head = 0; head < a->heads; head++)
        for (int token = 0; token < a->tokens; token++) weigh(a, head, token);
    sweep_any(a, false);
}
