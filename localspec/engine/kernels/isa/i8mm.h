/* tile.h's dot products for pairs of tokens. One instruction multiplies 2 tokens by 2 rows over 8 weights. */
#pragma once

#ifdef __clang__
#define ALLOW_SMMLA ""
#else
#define ALLOW_SMMLA ".arch armv8.2-a+dotprod+i8mm\n\t"
#endif

/* Sets the dots of an even number of tokens with vector `v` of the rows, from quad `first` on, and returns that number.
 */
LS_INLINE int paired_dots(ls_format f, const uint8_t *planes, int v, int first, const ls_run *x, int tokens,
                          held_sums dots) {
    int32x4_t sums[HELD_TOKENS / 2][4]; /* [pair of tokens][pair of rows]: the first token's two, then the second's */
    LS_FOR(int pair = 0; pair < tokens / 2; pair++)
        LS_FOR(int i = 0; i < 4; i++) sums[pair][i] = vdupq_n_s32(0);
    LS_FOR(int j = first; j < first + quads_per_sum(f); j += 2) {
        const vi low = unpack_quad(f, planes + 4 * LANES * v, j), high = unpack_quad(f, planes + 4 * LANES * v, j + 1);
        const int32x4_t rows[4] = {vzip1q_s32(low.a, high.a), vzip2q_s32(low.a, high.a), vzip1q_s32(low.b, high.b),
                                   vzip2q_s32(low.b, high.b)};
        LS_FOR(int pair = 0; pair < tokens / 2; pair++) {
            const int8x16_t values =
                vcombine_s8(vld1_s8(x[2 * pair].values + 4 * j), vld1_s8(x[2 * pair + 1].values + 4 * j));
            LS_FOR(int i = 0; i < 4; i++)
                __asm__(ALLOW_SMMLA "smmla %0.4s, %1.16b, %2.16b" : "+w"(sums[pair][i]) : "w"(values), "w"(rows[i]));
        }
    }
    LS_FOR(int pair = 0; pair < tokens / 2; pair++) {
        const int32x4_t *s = sums[pair];
        dots[2 * pair][v] = (vi){vcombine_s32(vget_low_s32(s[0]), vget_low_s32(s[1])),
                                 vcombine_s32(vget_low_s32(s[2]), vget_low_s32(s[3]))};
        dots[2 * pair + 1][v] = (vi){vcombine_s32(vget_high_s32(s[0]), vget_high_s32(s[1])),
                                     vcombine_s32(vget_high_s32(s[2]), vget_high_s32(s[3]))};
    }
    return tokens / 2 * 2;
}
