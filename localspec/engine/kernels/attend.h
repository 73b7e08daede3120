/* Attention on vectors of eight floats (`f8`), written once for every instruction set.
 *
 * Each block of cached rows is read once and serves every token and every head that shares it.
 */
#pragma once

#include <math.h>

LS_INLINE f8 f8_exp(f8 x) {
    const f8 floor = f8_splat(LS_EXP_FLOOR), rounder = f8_splat(LS_ROUNDER);
    const f8 shifted = f8_fma(x, f8_splat(LS_LOG2_E), rounder), n = f8_sub(shifted, rounder);
    const f8 r = f8_fma(n, f8_splat(-LS_LN2_LOW), f8_fma(n, f8_splat(-LS_LN2_HIGH), x));
    f8 series = f8_splat(ls_exp_series[0]);
    LS_UNROLL for (int i = 1; i < 7; i++) series = f8_fma(series, r, f8_splat(ls_exp_series[i]));
    return f8_if_at_most(x, floor, f8_splat(0), f8_mul(series, f8_power_of_two(shifted)));
}

LS_INLINE f8 f8_tanh(f8 x) {
    const f8 zero = f8_splat(0), one = f8_splat(1);
    const f8 e = f8_exp(f8_mul(f8_splat(-2), f8_max(x, f8_sub(zero, x))));
    const f8 size = f8_div(f8_sub(one, e), f8_add(one, e));
    return f8_if_at_most(x, zero, f8_sub(zero, size), size);
}

LS_INLINE f8 load_part(const uint8_t *row, int i, bool halves) {
    return halves ? f8_from_halves(row + 2 * i) : f8_load((const float *)(const void *)row + i);
}

static void read_row(const ls_cache *c, const uint8_t *row, float *to) {
    if (c->type == T_F16 && c->size % 8 == 0) {
        for (int i = 0; i < c->size; i += 8) f8_store(to + i, f8_from_halves(row + 2 * i));
    } else if (c->type == T_BF16 && c->size % 8 == 0) {
        for (int i = 0; i < c->size; i += 8) f8_store(to + i, f8_from_bf16(row + 2 * i));
    } else if (c->type == T_Q8_0) {
        for (int i = 0; i < c->size; i += 32, row += 34) {
            const f8 scale = f8_splat_half(row);
            LS_UNROLL for (int j = 0; j < 32; j += 8) f8_store(to + i + j, f8_mul(scale, f8_from_i8(row + 2 + j)));
        }
    } else if (c->type == T_Q4_0) {
        for (int i = 0; i < c->size; i += 32, row += 18) {
            const f8 scale = f8_splat_half(row);
            LS_UNROLL for (int j = 0; j < 32; j += 8)
                f8_store(to + i + j, f8_mul(scale, f8_sub(f8_from_nibbles(row + 2 + j % 16, j / 16 * 4), f8_splat(8))));
        }
    } else {
        ls_read_row(c, row, to);
    }
}

LS_INLINE void score_block(const ls_attention *a, int head, int token, int first, const uint8_t *const *rows, bool halves) {
    const int size = LS_ROUND_UP(a->keys.size, 8), index = head * a->tokens + token;
    const float *query = a->queries + index * size;
    const f8 masked = f8_splat(-INFINITY);
    for (int j = 0; j < LS_CELLS; j += 8) {
        f8 sums[8];
        LS_UNROLL for (int c = 0; c < 8; c++) sums[c] = f8_splat(0);
        for (int i = 0; i < size; i += 8) {
            const f8 part = f8_load(query + i);
            LS_UNROLL for (int c = 0; c < 8; c++) sums[c] = f8_fma(part, load_part(rows[j + c], i, halves), sums[c]);
        }
        f8 score = f8_mul(f8_sum_each(sums), f8_splat(a->scale));
        if (a->softcap != 0) score = f8_mul(f8_tanh(score), f8_splat(a->softcap));
        const f8 mask = f8_load(a->mask + token * a->cells + first + j);
        score = f8_if_at_most(mask, masked, masked, f8_fma(mask, f8_splat(a->slopes[head]), score));
        f8_store(a->scores + (size_t)index * (size_t)a->cells + first + j, score);
        f8_store(a->totals + 8 * index, f8_max(f8_load(a->totals + 8 * index), score));
    }
}

/* Turn a row of scores into weights. `totals` comes with the running maxima and leaves as {0, the sink's weight}. */
static void weigh(const ls_attention *a, int head, int token) {
    const int index = head * a->tokens + token;
    float *scores = a->scores + (size_t)index * (size_t)a->cells, *totals = a->totals + 8 * index;
    float top = a->sinks ? a->sinks[head] : -0x1.fffffep127f; /* finite, so that masked - top is -inf */
    for (int i = 0; i < 8; i++) top = LS_MAX(top, totals[i]);
    for (int j = 0; j < a->cells; j += 8)
        if (a->sees[(token * a->cells + j) / LS_CELLS]) f8_store(scores + j, f8_exp(f8_sub(f8_load(scores + j), f8_splat(top))));
    f8_store(totals, a->sinks ? f8_exp(f8_splat(a->sinks[head] - top)) : f8_splat(0));
    totals[0] = 0;
}

LS_INLINE float mix_columns(const float *weights, const uint8_t *const *rows, int i, int vectors, bool halves,
                            float *out, float total) {
    f8 sums[8];
    LS_UNROLL for (int v = 0; v < vectors; v++) sums[v] = f8_load(out + i + 8 * v);
    for (int j = 0; j < LS_CELLS; j++) {
        if (!ls_u32(weights + j)) continue; /* a masked cell may hold anything, even infinities */
        const f8 weight = f8_splat(weights[j]);
        LS_UNROLL for (int v = 0; v < vectors; v++) sums[v] = f8_fma(weight, load_part(rows[j], i + 8 * v, halves), sums[v]);
        total += weights[j];
    }
    LS_UNROLL for (int v = 0; v < vectors; v++) f8_store(out + i + 8 * v, sums[v]);
    return total;
}

LS_INLINE void mix_block(const ls_attention *a, int head, int token, int first, const uint8_t *const *rows, bool halves) {
    const int size = LS_ROUND_UP(a->values.size, 8), index = head * a->tokens + token;
    const float *weights = a->scores + (size_t)index * (size_t)a->cells + first, before = a->totals[8 * index];
    float *out = a->out + index * size, total = before;
    int i = 0;
    for (; i + 64 <= size; i += 64) total = mix_columns(weights, rows, i, 8, halves, out, before);
    for (; i + 32 <= size; i += 32) total = mix_columns(weights, rows, i, 4, halves, out, before);
    for (; i < size; i += 8) total = mix_columns(weights, rows, i, 1, halves, out, before);
    a->totals[8 * index] = total;
}

/* Where prefetching has got to. It goes through the next block cell by cell, which is the order of memory. */
typedef struct {
    const ls_cache *cache;
    const int32_t *cell, *end;
    size_t offset, first, last; /* bytes within a cell */
} lookahead;

LS_INLINE void prefetch_lines(lookahead *ahead, int lines) {
    for (; lines > 0 && ahead->cell < ahead->end; lines--) {
        LS_PREFETCH(ahead->cache->data + (size_t)*ahead->cell * ahead->cache->cell_stride + ahead->offset);
        ahead->offset += 64;
        if (ahead->offset >= ahead->last) ahead->offset = ahead->first, ahead->cell++;
    }
}

/* Take every block of the keys (to score it) or of the values (to mix it) past all tokens and heads. */
LS_INLINE void sweep(const ls_attention *a, const ls_cache *c, bool scoring) {
    const int size = LS_ROUND_UP(c->size, 8), last_head = a->first_head + a->heads - 1;
    const bool used_once = a->tokens * c->sharing == 1 && c->type == T_F16 && c->size == size;
    lookahead ahead = {c, a->cell, a->cell + a->cells, 0, (size_t)(a->first_head / c->sharing) * c->head_stride,
                       (size_t)(last_head / c->sharing + 1) * c->head_stride};
    ahead.offset = ahead.first;
    const int lines_per_block = LS_CELLS * (int)LS_CEIL(ahead.last - ahead.first, 64);
    const int lines_per_step = LS_CEIL(lines_per_block, a->heads * a->tokens);
    prefetch_lines(&ahead, lines_per_block);
    for (int first = 0; first < a->cells; first += LS_CELLS) {
        const uint8_t *rows[LS_CELLS];
        ahead.end = a->cell + LS_MIN(first + 2 * LS_CELLS, a->cells);
        for (int head = 0; head < a->heads; head++) {
            if (head == 0 || (a->first_head + head) % c->sharing == 0) {
                const uint8_t *start = ls_cache_row(c, 0, a->first_head + head);
                for (int j = 0; j < LS_CELLS; j++) {
                    rows[j] = start + (size_t)a->cell[first + j] * c->cell_stride;
                    if (used_once) continue;
                    read_row(c, rows[j], a->rows + j * size);
                    rows[j] = (const uint8_t *)(a->rows + j * size);
                }
            }
            for (int token = 0; token < a->tokens; token++) {
                prefetch_lines(&ahead, lines_per_step);
                if (!a->sees[(token * a->cells + first) / LS_CELLS]) continue;
                if (scoring && used_once) score_block(a, head, token, first, rows, true);
                else if (scoring) score_block(a, head, token, first, rows, false);
                else if (used_once) mix_block(a, head, token, first, rows, true);
                else mix_block(a, head, token, first, rows, false);
            }
        }
    }
}

static void attend(const ls_attention *a) {
    const int size = LS_ROUND_UP(a->values.size, 8), count = a->heads * a->tokens;
    for (int i = 0; i < count; i++) f8_store(a->totals + 8 * i, f8_splat(-INFINITY));
    sweep(a, &a->keys, true);
    for (int i = 0; i < count; i++) weigh(a, i / a->tokens, i % a->tokens);
    sweep(a, &a->values, false);
    for (int i = 0; i < count; i++) {
        const float total = a->totals[8 * i] + a->totals[8 * i + 1];
        float *out = a->out + i * size;
        for (int j = 0; j < size; j += 8) f8_store(out + j, f8_mul(f8_load(out + j), f8_splat(total == 0 ? 0 : 1 / total)));
    }
}
