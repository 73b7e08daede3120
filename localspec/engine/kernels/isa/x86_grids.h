/* A block of a gridded type times a few tokens, in AVX2. It gives the sums of grids.h's plain reading.
 *
 * Looking up the grid is most of the work. So everything else is unpacked for the whole block at once, and each
 * lookup is a broadcast from memory and a blend, which leave the shuffle and multiply units free.
 */
#pragma once

typedef __m256i row_sum;

typedef struct {
    _Alignas(32) uint16_t codes[64]; /* where they have more than 8 bits */
    _Alignas(32) uint8_t signs[32];  /* a bit for each weight */
    __m256i scales;                  /* 16 bits each: of the runs' first halves, then of their second halves */
} grid_block;

#define Y(name) _mm256_##name
LS_INLINE __m256i load_32(const void *at) { return Y(loadu_si256)((const __m256i *)at); }
LS_INLINE __m256i bytes_as_words(const void *at) { return Y(cvtepu8_epi16)(_mm_loadu_si128((const __m128i *)at)); }
LS_INLINE __m256i masked(__m256i v, uint32_t bits) { return Y(and_si256)(v, Y(set1_epi32)((int)bits)); }

/* Seven signs to a byte, and an eighth that makes their count even. */
LS_INLINE __m256i with_parity(__m256i sevens) {
    const __m256i odd = Y(setr_epi32)((int)0x00808000, (int)0x80000080, (int)0x80000080, (int)0x00808000,
                                      (int)0x00808000, (int)0x80000080, (int)0x80000080, (int)0x00808000);
    return Y(or_si256)(sevens,
                       Y(shuffle_epi8)(odd, masked(Y(xor_si256)(sevens, Y(srli_epi32)(sevens, 4)), 0x0f0f0f0f)));
}

/* Sixteen codes, each with `bits` more bits from `high` above its byte. */
LS_INLINE void widen_codes(uint16_t *to, const uint8_t *low, const uint8_t *high, int bits) {
    const __m256i spread =
        bits == 1 ? Y(setr_epi64x)(0x0000000000000000, 0x0000000000000000, 0x0101010101010101, 0x0101010101010101)
                  : Y(setr_epi64x)(0x0000000000000000, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i lifts = bits == 1 ? Y(setr_epi16)(256, 128, 64, 32, 16, 8, 4, 2, 256, 128, 64, 32, 16, 8, 4, 2)
                                    : Y(set1_epi64x)(0x0004001000400100);
    const __m256i own = masked(Y(shuffle_epi8)(Y(set1_epi32)((int)ls_u32(high)), spread), 0x00ff00ff);
    Y(storeu_si256)((__m256i *)to, Y(or_si256)(bytes_as_words(low), masked(Y(mullo_epi16)(own, lifts),
                                                                           bits == 1 ? 0x01000100 : 0x03000300)));
}

LS_INLINE void unpack_block(int type, const uint8_t *block, grid_block *b) {
    const uint8_t *q = block + 2;
    if (!ls_has_signs(type)) return;
    __m256i steps; /* a scale is 2 * step + 1 */
    if (type == T_IQ2_XXS || type == T_IQ3_XXS) {
        const __m256i words =
            type == T_IQ3_XXS
                ? load_32(q + 64)
                : Y(permute4x64_epi64)(Y(castps_si256)(Y(shuffle_ps)(Y(castsi256_ps)(load_32(q)),
                                                                     Y(castsi256_ps)(load_32(q + 32)), 0xdd)),
                                       0xd8);
        __m256i sevens = masked(words, 0x7f);
        LS_FOR(int i = 1; i < 4; i++) sevens = Y(or_si256)(sevens, masked(Y(slli_epi32)(words, i), 0x7fu << 8 * i));
        Y(storeu_si256)((__m256i *)b->signs, with_parity(sevens));
        steps = Y(permute4x64_epi64)(Y(packs_epi32)(Y(srli_epi32)(words, 28), words), 0x88);
    } else if (type == T_IQ3_S) {
        LS_FOR(int i = 0; i < 4; i++) widen_codes(b->codes + 16 * i, q + 16 * i, q + 64 + 2 * i, 1);
        const __m256i pairs =
            Y(shuffle_epi8)(Y(set1_epi32)((int)ls_u32(q + 104)), Y(setr_epi32)(0, 0x01010101, 0x02020202, 0x03030303, 0,
                                                                               0x01010101, 0x02020202, 0x03030303));
        steps = Y(srli_epi16)(Y(mullo_epi16)(pairs, Y(set1_epi32)(0x00011000)), 12);
    } else {
        if (type == T_IQ2_S) {
            LS_FOR(int i = 0; i < 2; i++) widen_codes(b->codes + 16 * i, q + 16 * i, q + 64 + 4 * i, 2);
        } else {
            LS_FOR(int i = 0; i < 2; i++)
                Y(storeu_si256)((__m256i *)b->codes + i, masked(load_32(q + 32 * i), 0x01ff01ff));
            const __m256i sevens = Y(packs_epi16)(Y(srli_epi16)(load_32(q), 9), Y(srli_epi16)(load_32(q + 32), 9));
            Y(storeu_si256)((__m256i *)b->signs, with_parity(Y(permute4x64_epi64)(sevens, 0xd8)));
        }
        const __m128i both = _mm_loadl_epi64((const __m128i *)(q + (type == T_IQ2_S ? 72 : 64)));
        steps = masked(Y(cvtepu8_epi16)(_mm_unpacklo_epi64(both, _mm_srli_epi16(both, 4))), 0x000f000f);
    }
    b->scales = Y(add_epi16)(Y(add_epi16)(steps, steps), Y(set1_epi16)(1));
}

LS_INLINE __m256i from_octets(const uint64_t *o) {
    const __m256i low = Y(blend_epi32)(Y(set1_epi64x)((int64_t)o[0]), Y(set1_epi64x)((int64_t)o[1]), 0x0c);
    return Y(blend_epi32)(low, Y(blend_epi32)(Y(set1_epi64x)((int64_t)o[2]), Y(set1_epi64x)((int64_t)o[3]), 0xc0),
                          0xf0);
}

LS_INLINE __m256i look_up(int type, const uint8_t *grid, const uint8_t *q, const grid_block *b, int run) {
    if (type != T_IQ3_XXS && type != T_IQ3_S) {
        uint64_t octets[4];
        LS_FOR(int i = 0; i < 4; i++)
            octets[i] = ls_octet(grid, type == T_IQ2_XXS ? q[8 * run + i] : b->codes[4 * run + i]);
        return from_octets(octets);
    }
    __m256i quads[8];
    LS_FOR(int i = 0; i < 8; i++)
        quads[i] =
            Y(set1_epi32)((int)ls_u32(grid + 4 * (size_t)(type == T_IQ3_S ? b->codes[8 * run + i] : q[8 * run + i])));
    LS_FOR(int i = 0; i < 8; i += 2) quads[i] = Y(blend_epi32)(quads[i], quads[i + 1], 0xaa);
    return Y(blend_epi32)(Y(blend_epi32)(quads[0], quads[2], 0xcc), Y(blend_epi32)(quads[4], quads[6], 0xcc), 0xf0);
}

/* Each token's sum is that of its lanes. */
LS_INLINE void grid_sums(int type, const uint8_t *grid, const uint8_t *block, const grid_block *b, const ls_run *x,
                         int tokens, row_sum *sums) {
    const uint8_t *signs = type == T_IQ2_S ? block + 34 : type == T_IQ3_S ? block + 74 : b->signs;
    LS_FOR(int t = 0; t < tokens; t++) sums[t] = Y(setzero_si256)();
    LS_FOR(int run = 0; run < 8; run++, x += tokens) {
        __m256i sizes, flips, scales; /* a flip's sign is the weight's */
        if (ls_has_signs(type)) {
            const __m256i spread =
                Y(setr_epi64x)(0x0000000000000000, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
            const __m256i bits = Y(set1_epi64x)((int64_t)0x8040201008040201);
            const __m256i own =
                Y(and_si256)(Y(shuffle_epi8)(Y(set1_epi32)((int)ls_u32(signs + 4 * run)), spread), bits);
            sizes = look_up(type, grid, block + 2, b, run);
            flips = Y(or_si256)(Y(cmpeq_epi8)(own, bits), Y(set1_epi8)(1));
            scales = Y(shuffle_epi8)(b->scales, Y(set1_epi16)((short)(0x0100 + 0x0202 * run)));
        } else {
            const ls_grid_run r = ls_read_grid_run(type, grid, block, run);
            flips = from_octets(r.sizes);
            sizes = Y(abs_epi8)(flips);
            scales = Y(blend_epi32)(Y(set1_epi16)((short)r.scales[0]), Y(set1_epi16)((short)r.scales[1]), 0xf0);
        }
        LS_FOR(int t = 0; t < tokens; t++) {
            sums[t] = Y(add_epi32)(
                sums[t], Y(madd_epi16)(Y(maddubs_epi16)(sizes, Y(sign_epi8)(load_32(x[t].values), flips)), scales));
            LS_KEEP_VECTOR(sums[t]);
        }
    }
}

/* Lane i is the total of sums[i]. */
LS_INLINE f8 row_totals(const row_sum sums[8]) {
    __m256i fours[2];
    LS_FOR(int i = 0; i < 2; i++, sums += 4)
        fours[i] = Y(hadd_epi32)(Y(hadd_epi32)(sums[0], sums[1]), Y(hadd_epi32)(sums[2], sums[3]));
    return Y(cvtepi32_ps)(
        Y(add_epi32)(Y(blend_epi32)(fours[0], fours[1], 0xf0), Y(permute2x128_si256)(fours[0], fours[1], 0x21)));
}
#undef Y
