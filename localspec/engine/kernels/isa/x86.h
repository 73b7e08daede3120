/* The x86 operations that tile.h and attend.h are written in.
 *
 * The including file sets LANES (8 for 256-bit registers, 16 for 512-bit ones), and with VNNI, DOT_BYTES and DOT_WORDS.
 * The rounding of activations, and attention for a single token, use 256-bit registers everywhere.
 */
#pragma once

#if LANES == 16
typedef __m512i vi;
typedef __m512 vf;
#define OP(name) _mm512_##name
#define WHOLE(name) _mm512_##name##_si512
#define LOAD_LANES_8(at) _mm_loadu_si128((const __m128i *)(at))
#define LOAD_LANES_16(at) _mm256_loadu_si256((const __m256i *)(at))
#define vf_from_bits _mm512_castsi512_ps
#define vi_table(at) _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(at)))
#define REPEAT_LANES_8 vi_table
#define SIGNED_AS(x, w) _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x)
#else
typedef __m256i vi;
typedef __m256 vf;
#define OP(name) _mm256_##name
#define WHOLE(name) _mm256_##name##_si256
#define LOAD_LANES_8(at) _mm_loadl_epi64((const __m128i *)(at))
#define LOAD_LANES_16(at) _mm_loadu_si128((const __m128i *)(at))
#define vf_from_bits _mm256_castsi256_ps
#define vi_table(at) _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(at)))
#define REPEAT_LANES_8(at) _mm256_broadcastq_epi64(LOAD_LANES_8(at))
#define SIGNED_AS _mm256_sign_epi8
#endif

#define vi_load(at) WHOLE(loadu)((const void *)(at))
#define vi_splat(bits) OP(set1_epi32)((int)(bits))
#define vi_from_u8(at) OP(cvtepu8_epi32)(LOAD_LANES_8(at))
#define vi_from_i8(at) OP(cvtepi8_epi32)(LOAD_LANES_8(at))
#define vi_from_u16(at) OP(cvtepu16_epi32)(LOAD_LANES_16(at))
#define vi_and WHOLE(and)
#define vi_or WHOLE(or)
#define vi_xor WHOLE(xor)
#define vi_add OP(add_epi32)
#define vi_lookup OP(shuffle_epi8)
#define vi_dot_pairs OP(madd_epi16)
LS_INLINE vi vi_shift_left(vi v, int bits) { return bits ? OP(slli_epi32)(v, bits) : v; }
LS_INLINE vi vi_shift_right(vi v, int bits) { return OP(srli_epi32)(v, bits); }

#define vi_store(at, v) WHOLE(storeu)((void *)(at), v)
#define LOAD_16(at) _mm_loadu_si128((const __m128i *)(at))

#if LANES == 16
#define vi_store_u8(at, v) _mm_storeu_si128((__m128i *)(at), _mm512_cvtepi32_epi8(v))
#define vi_store_u16(at, v) _mm256_storeu_si256((__m256i *)(at), _mm512_cvtepi32_epi16(v))

LS_INLINE vi load_apart(const uint8_t *at, size_t apart) {
    const vi two = _mm512_inserti32x4(_mm512_castsi128_si512(LOAD_16(at)), LOAD_16(at + apart), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(two, LOAD_16(at + 2 * apart), 2), LOAD_16(at + 3 * apart), 3);
}
#else
LS_INLINE void vi_store_u8(uint8_t *at, vi v) {
    const vi bytes = _mm256_shuffle_epi8(v, vi_splat(0x0c080400));
    _mm_storel_epi64((__m128i *)at,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}

LS_INLINE void vi_store_u16(uint8_t *at, vi v) {
    const vi halves = _mm256_shuffle_epi8(v, _mm256_set1_epi64x(0x0d0c090805040100));
    _mm_storeu_si128((__m128i *)at, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8)));
}

LS_INLINE vi load_apart(const uint8_t *at, size_t apart) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(LOAD_16(at)), LOAD_16(at + apart), 1);
}
#endif

/* 16 bytes of each of LANES rows. Lane i of words[j] is word j of row i. */
LS_INLINE void vi_load_rows(const uint8_t *at, size_t stride, vi words[4]) {
    vi rows[4];
    LS_FOR(size_t i = 0; i < 4; i++) rows[i] = load_apart(at + i * stride, 4 * stride);
    const vi low[2] = {OP(unpacklo_epi32)(rows[0], rows[1]), OP(unpacklo_epi32)(rows[2], rows[3])};
    const vi high[2] = {OP(unpackhi_epi32)(rows[0], rows[1]), OP(unpackhi_epi32)(rows[2], rows[3])};
    words[0] = OP(unpacklo_epi64)(low[0], low[1]);
    words[1] = OP(unpackhi_epi64)(low[0], low[1]);
    words[2] = OP(unpacklo_epi64)(high[0], high[1]);
    words[3] = OP(unpackhi_epi64)(high[0], high[1]);
}

#define vf_load OP(loadu_ps)
#define vf_store OP(storeu_ps)
#define vf_splat OP(set1_ps)
#define vf_mul OP(mul_ps)
#define vf_fma OP(fmadd_ps)
#define vf_from_ints OP(cvtepi32_ps)
#define vf_from_halves(at) OP(cvtph_ps)(LOAD_LANES_16(at))

/* Sixteen registers hold a whole panel for four tokens, and each broadcast of an activation serves both halves. */
enum { HELD_TOKENS = LANES == 16 ? 8 : 4 };

/* Regrouped, a chain of sums would spill its products to memory. */
LS_INLINE vi in_order(vi sum) {
    LS_KEEP_VECTOR(sum);
    return sum;
}

/* Quad j of a run of activations. */
typedef vi vx;
LS_INLINE vx vx_load(const int8_t *x, int j) { return vi_splat(ls_u32(x + 4 * j)); }

#ifdef DOT_BYTES
#define SUMS_IN_PAIRS 0
enum { HELD_PANELS = LANES == 16 ? 2 : 1 }; /* a load for each product would leave half of the multipliers idle */
#define UNIT_MULTIPLIER 1

LS_INLINE vi load_multipliers(const uint8_t *at, bool is_signed) { return is_signed ? vi_from_i8(at) : vi_from_u8(at); }

LS_INLINE vi dot_step(vi sum, vi quad, vx values, int j, bool wide, vi scale) {
    return in_order(DOT_BYTES(sum, wide ? vi_xor(quad, vi_splat(0x80808080u)) : quad, values));
}

LS_INLINE vi dot_end(vi sum, int32_t start, bool wide, vi scale, bool scaled) {
    sum = vi_add(sum, vi_splat(start));
    return scaled ? OP(mullo_epi32)(sum, scale) : sum;
}
#else
/* Each lane holds two 16-bit sums. They may wrap on the way, since the final ones are known to fit. */
#define SUMS_IN_PAIRS 1
enum { HELD_PANELS = 1 };
#define UNIT_MULTIPLIER 0x00010001

/* A byte for each lane, in both of the lane's halves. */
LS_INLINE vi load_multipliers(const uint8_t *at, bool is_signed) {
#define LANE(i) i, 0x80, i, 0x80
    static const uint8_t spread[65] = {0x80,     LANE(0),  LANE(1),  LANE(2),  LANE(3), LANE(4),
                                       LANE(5),  LANE(6),  LANE(7),  LANE(8),  LANE(9), LANE(10),
                                       LANE(11), LANE(12), LANE(13), LANE(14), LANE(15)};
#undef LANE
    const vi bytes = REPEAT_LANES_8(at);
    return is_signed ? OP(srai_epi16)(vi_lookup(bytes, vi_load(spread)), 8) : vi_lookup(bytes, vi_load(spread + 1));
}

/* Full bytes would saturate as value + 128, so the weight's sign moves to the activation. */
LS_INLINE vi dot_step(vi sum, vi quad, vx values, int j, bool wide, vi scale) {
    if (!wide) return in_order(OP(add_epi16)(sum, OP(maddubs_epi16)(quad, values)));
    return in_order(vi_add(sum, vi_dot_pairs(OP(maddubs_epi16)(OP(abs_epi8)(quad), SIGNED_AS(values, quad)), scale)));
}

LS_INLINE vi dot_end(vi sum, int32_t start, bool wide, vi scale, bool scaled) {
    return wide ? sum : vi_dot_pairs(OP(add_epi16)(sum, vi_splat(start)), scale);
}
#endif

LS_INLINE float largest_size(const float *x, int n) {
    const __m256 sign = _mm256_set1_ps(-0.0f);
    __m256 top = _mm256_setzero_ps();
    for (int i = 0; i < n; i += 8) top = _mm256_max_ps(_mm256_andnot_ps(sign, _mm256_loadu_ps(x + i)), top);
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(top), _mm256_extractf128_ps(top, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_shuffle_ps(half, half, 1)));
}

LS_INLINE void round_run(const float *x, float inverse, int8_t *values, int16_t sums[2][2]) {
    __m128i pairs[2];
    LS_FOR(int half = 0; half < 2; half++) {
        __m128i words[2];
        LS_FOR(int i = 0; i < 2; i++) {
            const __m256i v =
                _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 16 * half + 8 * i), _mm256_set1_ps(inverse)));
            words[i] = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
        }
        const __m128i bytes = _mm_packs_epi16(words[0], words[1]);
        _mm_storeu_si128((__m128i *)(values + 16 * half), bytes);
        pairs[half] = _mm_maddubs_epi16(_mm_set1_epi8(1), bytes);
    }
    const __m128i mixed = _mm_add_epi16(_mm_unpacklo_epi32(pairs[0], pairs[1]), _mm_unpackhi_epi32(pairs[0], pairs[1]));
    const int64_t both = _mm_cvtsi128_si64(_mm_add_epi16(mixed, _mm_unpackhi_epi64(mixed, mixed)));
    memcpy(sums, &both, sizeof both);
}

typedef __m256 f8;
#define f8_load _mm256_loadu_ps
#define f8_store _mm256_storeu_ps
#define f8_splat _mm256_set1_ps
#define f8_add _mm256_add_ps
#define f8_sub _mm256_sub_ps
#define f8_mul _mm256_mul_ps
#define f8_div _mm256_div_ps
#define f8_max _mm256_max_ps
#define f8_fma _mm256_fmadd_ps
#define f8_from_halves(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define f8_store_halves(at, v) _mm_storeu_si128((__m128i *)(at), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define f8_splat_half(at) _mm256_cvtph_ps(_mm_set1_epi16((short)ls_u16(at)))
#define f8_from_i8(at) _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(at))))

LS_INLINE f8 f8_from_bf16(const uint8_t *at) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)), 16));
}

LS_INLINE f8 f8_from_nibbles(const uint8_t *at, int bit) {
    const __m128i nibbles = _mm_and_si128(_mm_srli_epi16(_mm_loadl_epi64((const __m128i *)at), bit), _mm_set1_epi8(15));
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(nibbles));
}

LS_INLINE f8 f8_if_at_most(f8 x, f8 limit, f8 then, f8 otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(x, limit, _CMP_LE_OQ));
}

/* 2^n, from n + LS_ROUNDER. */
LS_INLINE f8 f8_power_of_two(f8 shifted) {
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_add_epi32(_mm256_castps_si256(shifted), _mm256_set1_epi32(127)), 23));
}

/* Lane i is the sum of v[i]'s lanes, by the tree of `query_dot`. */
LS_INLINE f8 f8_sum_each(const f8 v[8]) {
    __m128 fours[2];
    LS_FOR(int i = 0; i < 2; i++, v += 4) {
        const f8 ab = f8_add(_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1]));
        const f8 cd = f8_add(_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3]));
        const f8 halves = f8_add(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
        fours[i] = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
    }
    return _mm256_insertf128_ps(_mm256_castps128_ps256(fours[0]), fours[1], 1);
}

#include "x86_grids.h"
