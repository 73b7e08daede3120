/* Attention for two queries at once in AVX-512, so that each load of a key or value serves both. They are two
 * tokens of a head, or where there is one token, two heads that share their keys.
 * Every sum keeps the order that it has in attend.h, which includes this file. */
#pragma once

LS_INLINE __m512 side_by_side(f8 low, f8 high) {
    return _mm512_castpd_ps(
        _mm512_insertf64x4(_mm512_castps_pd(_mm512_castps256_ps512(low)), _mm256_castps_pd(high), 1));
}

LS_INLINE __m512 twice(const float *at) {
    return _mm512_castpd_ps(_mm512_broadcast_f64x4(_mm256_castps_pd(f8_load(at))));
}

/* `f8_sum_each` in both halves. */
LS_INLINE __m512 pair_sum_each(const __m512 v[8]) {
    static const int32_t places[16] = {0, 1, 2, 3, 16, 17, 18, 19, 8, 9, 10, 11, 24, 25, 26, 27};
    __m512 halves[2];
    LS_FOR(int i = 0; i < 2; i++, v += 4) {
        const __m512 ab = _mm512_add_ps(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
        const __m512 cd = _mm512_add_ps(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
        halves[i] = _mm512_add_ps(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xee));
    }
    const vi low = vi_load(places), high = vi_add(low, vi_splat(4));
    return _mm512_add_ps(_mm512_permutex2var_ps(halves[0], low, halves[1]),
                         _mm512_permutex2var_ps(halves[0], high, halves[1]));
}

/* `score_block` for `index` and the one after it. */
LS_INLINE void score_pair(const ls_attention *a, row_block keys, size_t index, const float *slopes,
                          const uint16_t *mask, float *scores) {
    const float *query = a->queries + index * keys.size;
    const bool by_heads = a->tokens == 1;
    __m512 sums[LS_CELLS];
    LS_FOR(size_t c = 0; c < LS_CELLS; c++) sums[c] = vf_splat(0);
    LS_FOR_BY(8, size_t i = 0; i < keys.size; i += 8) {
        const __m512 parts = side_by_side(f8_load(query + i), f8_load(query + keys.size + i));
        LS_FOR(size_t c = 0; c < LS_CELLS; c++)
            sums[c] = vf_fma(parts, twice(keys.floats + c * keys.size + i), sums[c]);
    }
    LS_FOR(size_t j = 0; j < LS_CELLS; j += 8) {
        const __m512 dots = pair_sum_each(sums + j);
        const f8 second = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(dots), 1));
        store_scores(a, _mm512_castps512_ps256(dots), index, slopes[0], mask + j, scores + j);
        store_scores(a, second, index + 1, slopes[by_heads], mask + (by_heads ? 0 : a->cells) + j,
                     scores + LS_CELLS + j);
    }
}

/* `mix_block` for `index` and the one after it, which both see every cell. The size is a multiple of 64. */
LS_INLINE void mix_pair(const ls_attention *a, row_block values, size_t index, const float *weights) {
    for (size_t i = 0; i < values.size; i += 64) {
        float *out = a->out + index * values.size + i;
        __m512 sums[2][4];
        LS_FOR(size_t t = 0; t < 2; t++)
            LS_FOR(size_t v = 0; v < 4; v++) sums[t][v] = vf_load(out + t * values.size + 16 * v);
        LS_FOR_BY(4, size_t j = 0; j < LS_CELLS; j++)
            LS_FOR(size_t v = 0; v < 4; v++) {
                const __m512 part = vf_load(values.floats + j * values.size + i + 16 * v);
                LS_FOR(size_t t = 0; t < 2; t++)
                    sums[t][v] = vf_fma(vf_splat(weights[t * LS_CELLS + j]), part, sums[t][v]);
            }
        LS_FOR(size_t t = 0; t < 2; t++)
            LS_FOR(size_t v = 0; v < 4; v++) vf_store(out + t * values.size + 16 * v, sums[t][v]);
    }
    LS_FOR(size_t t = 0; t < 2; t++) {
        float total = a->totals[index + t];
        LS_FOR(size_t j = 0; j < LS_CELLS; j++) total += weights[t * LS_CELLS + j];
        a->totals[index + t] = total;
    }
}
