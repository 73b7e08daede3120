/* Attention for one token whose heads share no keys, which is all reading. It goes through four whole rows at a
 * time, as they lie in memory. Every sum keeps the order that it has in attend.h, which includes this file. */
#pragma once

enum { LONE_ROWS = 4, LONE_AHEAD = 512 };

typedef struct {
    const uint8_t *rows[LONE_ROWS];
    uintptr_t next[LONE_ROWS];
    size_t width;
} lone_rows;

LS_INLINE lone_rows lone_rows_of(const ls_attention *a, const ls_cache *c, const int32_t *cells,
                                 const coming_block *coming, size_t j) {
    lone_rows r = {.width = (size_t)a->heads * c->head_stride};
    const uint8_t *first = c->data + (size_t)a->first_head * c->head_stride;
    LS_FOR(size_t i = 0; i < LONE_ROWS; i++) {
        r.rows[i] = first + (size_t)cells[j + i] * c->cell_stride;
        r.next[i] = j + LONE_ROWS < LS_CELLS ? (uintptr_t)first + (size_t)cells[j + LONE_ROWS + i] * c->cell_stride
                                             : coming->rows[i];
    }
    return r;
}

LS_INLINE void fetch_lone(const lone_rows *r, size_t at, size_t bytes) {
    const bool beyond = at + LONE_AHEAD >= r->width;
    LS_FOR(size_t i = 0; i < LONE_ROWS; i++) {
        const uintptr_t start = beyond ? r->next[i] + at + LS_MIN(LONE_AHEAD, r->width) - r->width
                                       : (uintptr_t)r->rows[i] + at + LONE_AHEAD;
        LS_FOR_BY(4, size_t line = 0; line < bytes; line += 64) LS_PREFETCH(start + line);
    }
}

LS_INLINE void score_lone(const ls_attention *a, size_t size, size_t first, const coming_block *coming, float *scores) {
    for (size_t j = 0; j < LS_CELLS; j += LONE_ROWS) {
        const lone_rows r = lone_rows_of(a, &a->keys, a->cell + first, coming, j);
        for (size_t head = 0; head < (size_t)a->heads; head += 2) {
            const size_t heads[2] = {head, LS_MIN(head + 1, (size_t)a->heads - 1)};
            f8 sums[2 * LONE_ROWS];
            float dots[2 * LONE_ROWS];
            fetch_lone(&r, head * a->keys.head_stride, 4 * size);
            LS_FOR(size_t c = 0; c < 2 * LONE_ROWS; c++) sums[c] = f8_splat(0);
            LS_FOR_BY(8, size_t i = 0; i < size; i += 8)
                LS_FOR(size_t c = 0; c < 2 * LONE_ROWS; c++) {
                    const f8 key =
                        f8_from_halves(r.rows[c % LONE_ROWS] + heads[c / LONE_ROWS] * a->keys.head_stride + 2 * i);
                    sums[c] = f8_fma(f8_load(a->queries + heads[c / LONE_ROWS] * size + i), key, sums[c]);
                }
            f8_store(dots, f8_sum_each(sums));
            LS_FOR(size_t h = 0; h < 2; h++)
                memcpy(scores + heads[h] * LS_CELLS + j, dots + h * LONE_ROWS, sizeof dots / 2);
        }
    }
    for (size_t head = 0; head < (size_t)a->heads; head++, scores += LS_CELLS)
        LS_FOR(size_t j = 0; j < LS_CELLS; j += 8)
            store_scores(a, f8_load(scores + j), head, a->slopes[head], a->mask + first + j, scores + j);
}

LS_INLINE void mix_lone(const ls_attention *a, size_t size, size_t first, const coming_block *coming,
                        const float *weights) {
    for (size_t j = 0; j < LS_CELLS; j += LONE_ROWS) {
        const lone_rows r = lone_rows_of(a, &a->values, a->cell + first, coming, j);
        for (size_t head = 0, at = 0; head < (size_t)a->heads; head++, at += a->values.head_stride) {
            float *out = a->out + head * size, total = a->totals[head];
            f8 own[LONE_ROWS];
            fetch_lone(&r, at, 2 * size);
            LS_UNROLL for (size_t c = 0; c < LONE_ROWS; c++) {
                own[c] = f8_splat(weights[head * LS_CELLS + j + c]);
                total += weights[head * LS_CELLS + j + c];
            }
            a->totals[head] = total;
            LS_FOR_BY(8, size_t i = 0; i < size; i += 8) {
                f8 sum = f8_load(out + i);
                LS_FOR(size_t c = 0; c < LONE_ROWS; c++)
                    sum = f8_fma(own[c], f8_from_halves(r.rows[c] + at + 2 * i), sum);
                f8_store(out + i, sum);
            }
        }
    }
}
