/* The ARM operations that tile.h and attend.h are written in.
 * A vector here is a pair of registers, so that it has the eight lanes that they expect. */
#pragma once

#define LANES 8
#define SUMS_IN_PAIRS 0
#define UNIT_MULTIPLIER 1

enum { HELD_TOKENS = 4, HELD_PANELS = 1 }; /* 16 registers of sums, 4 of weights and 4 of activations */

typedef struct {
    int32x4_t a, b;
} vi;
typedef struct {
    float32x4_t a, b;
} vf, f8;

#define BOTH(type, op, x, y) ((type){op(x.a, y.a), op(x.b, y.b)})
#define S32 vreinterpretq_s32_u32

LS_INLINE vi vi_load(const uint8_t *at) {
    return (vi){vreinterpretq_s32_u8(vld1q_u8(at)), vreinterpretq_s32_u8(vld1q_u8(at + 16))};
}
LS_INLINE vi vi_splat(uint32_t bits) { return (vi){S32(vdupq_n_u32(bits)), S32(vdupq_n_u32(bits))}; }
LS_INLINE vi vi_table(const uint8_t *at) {
    return (vi){vreinterpretq_s32_u8(vld1q_u8(at)), vreinterpretq_s32_u8(vld1q_u8(at))};
}
LS_INLINE vi widen_unsigned(uint16x8_t v) { return (vi){S32(vmovl_u16(vget_low_u16(v))), S32(vmovl_high_u16(v))}; }
LS_INLINE vi vi_from_u8(const uint8_t *at) { return widen_unsigned(vmovl_u8(vld1_u8(at))); }
LS_INLINE vi vi_from_u16(const uint8_t *at) { return widen_unsigned(vreinterpretq_u16_u8(vld1q_u8(at))); }
LS_INLINE vi vi_from_i8(const uint8_t *at) {
    const int16x8_t v = vmovl_s8(vreinterpret_s8_u8(vld1_u8(at)));
    return (vi){vmovl_s16(vget_low_s16(v)), vmovl_high_s16(v)};
}
LS_INLINE vi vi_and(vi x, vi y) { return BOTH(vi, vandq_s32, x, y); }
LS_INLINE vi vi_or(vi x, vi y) { return BOTH(vi, vorrq_s32, x, y); }
LS_INLINE vi vi_xor(vi x, vi y) { return BOTH(vi, veorq_s32, x, y); }
LS_INLINE vi vi_add(vi x, vi y) { return BOTH(vi, vaddq_s32, x, y); }
LS_INLINE vi vi_shift_left(vi v, int bits) {
    return (vi){S32(vreinterpretq_u32_s32(v.a) << bits), S32(vreinterpretq_u32_s32(v.b) << bits)};
}
LS_INLINE vi vi_shift_right(vi v, int bits) {
    return (vi){S32(vreinterpretq_u32_s32(v.a) >> bits), S32(vreinterpretq_u32_s32(v.b) >> bits)};
}

LS_INLINE void vi_store(uint8_t *at, vi v) {
    vst1q_u8(at, vreinterpretq_u8_s32(v.a));
    vst1q_u8(at + 16, vreinterpretq_u8_s32(v.b));
}

LS_INLINE uint16x8_t narrow(vi v) { return vuzp1q_u16(vreinterpretq_u16_s32(v.a), vreinterpretq_u16_s32(v.b)); }
LS_INLINE void vi_store_u16(uint8_t *at, vi v) { vst1q_u8(at, vreinterpretq_u8_u16(narrow(v))); }
LS_INLINE void vi_store_u8(uint8_t *at, vi v) { vst1_u8(at, vmovn_u16(narrow(v))); }

/* 16 bytes of each of LANES rows. Lane i of words[j] is word j of row i. */
LS_INLINE void vi_load_rows(const uint8_t *at, size_t stride, vi words[4]) {
    vi rows[4];
    LS_FOR(size_t i = 0; i < 4; i++)
        rows[i] = (vi){vreinterpretq_s32_u8(vld1q_u8(at + i * stride)),
                       vreinterpretq_s32_u8(vld1q_u8(at + (i + 4) * stride))};
    const vi low[2] = {BOTH(vi, vzip1q_s32, rows[0], rows[2]), BOTH(vi, vzip1q_s32, rows[1], rows[3])};
    const vi high[2] = {BOTH(vi, vzip2q_s32, rows[0], rows[2]), BOTH(vi, vzip2q_s32, rows[1], rows[3])};
    words[0] = BOTH(vi, vzip1q_s32, low[0], low[1]);
    words[1] = BOTH(vi, vzip2q_s32, low[0], low[1]);
    words[2] = BOTH(vi, vzip1q_s32, high[0], high[1]);
    words[3] = BOTH(vi, vzip2q_s32, high[0], high[1]);
}

LS_INLINE int32x4_t lookup(int32x4_t table, int32x4_t codes) {
    return vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(codes)));
}
LS_INLINE vi vi_lookup(vi table, vi codes) { return BOTH(vi, lookup, table, codes); }

LS_INLINE int32x4_t dot_pairs(int32x4_t x, int32x4_t y) {
    const int16x8_t p = vreinterpretq_s16_s32(x), q = vreinterpretq_s16_s32(y);
    return vpaddq_s32(vmull_s16(vget_low_s16(p), vget_low_s16(q)), vmull_high_s16(p, q));
}
LS_INLINE vi vi_dot_pairs(vi x, vi y) { return BOTH(vi, dot_pairs, x, y); }

LS_INLINE vf vf_load(const float *at) { return (vf){vld1q_f32(at), vld1q_f32(at + 4)}; }
LS_INLINE void vf_store(float *at, vf v) {
    vst1q_f32(at, v.a);
    vst1q_f32(at + 4, v.b);
}
LS_INLINE vf vf_splat(float x) { return (vf){vdupq_n_f32(x), vdupq_n_f32(x)}; }
LS_INLINE vf vf_mul(vf x, vf y) { return BOTH(vf, vmulq_f32, x, y); }
LS_INLINE vf vf_fma(vf x, vf y, vf z) { return (vf){vfmaq_f32(z.a, x.a, y.a), vfmaq_f32(z.b, x.b, y.b)}; }
LS_INLINE vf vf_from_ints(vi v) { return (vf){vcvtq_f32_s32(v.a), vcvtq_f32_s32(v.b)}; }
LS_INLINE vf vf_from_bits(vi v) { return (vf){vreinterpretq_f32_s32(v.a), vreinterpretq_f32_s32(v.b)}; }
LS_INLINE vf widen_halves(float16x8_t v) { return (vf){vcvt_f32_f16(vget_low_f16(v)), vcvt_high_f32_f16(v)}; }
LS_INLINE vf vf_from_halves(const uint8_t *at) { return widen_halves(vreinterpretq_f16_u8(vld1q_u8(at))); }

/* In assembly, because compilers offer the intrinsic only when the whole build may assume the extension,
 * and cpu.c decides that at run time. */
#if defined(__ARM_FEATURE_DOTPROD) || defined(__clang__)
#define ALLOW_SDOT ""
#else
#define ALLOW_SDOT ".arch armv8.2-a+dotprod\n\t"
#endif
#define SDOT(sum, weights, x, quad) \
    __asm__(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.4b[" #quad "]" : "+w"(sum) : "w"(weights), "w"(x))

LS_INLINE vi load_multipliers(const uint8_t *at, bool is_signed) { return is_signed ? vi_from_i8(at) : vi_from_u8(at); }

/* Holds quad j of a run of activations. */
typedef int8x16_t vx;
LS_INLINE vx vx_load(const int8_t *x, int j) { return vld1q_s8(x + j / 4 * 16); }

LS_INLINE vi dot_step(vi sum, vi quad, vx values, int j, bool wide, vi scale) {
#define QUAD(i) \
    if (j % 4 == i) { \
        SDOT(sum.a, quad.a, values, i); \
        SDOT(sum.b, quad.b, values, i); \
    }
    QUAD(0)
    QUAD(1)
    QUAD(2)
    QUAD(3)
#undef QUAD
    return sum;
}

LS_INLINE vi dot_end(vi sum, int32_t start, bool wide, vi scale, bool scaled) {
    if (!wide) sum = vi_add(sum, vi_splat((uint32_t)start));
    return scaled ? BOTH(vi, vmulq_s32, sum, scale) : sum;
}

typedef int32x4_t row_sum;
typedef char grid_block; /* nothing is unpacked ahead here */

LS_INLINE void unpack_block(int type, const uint8_t *block, grid_block *b) { *b = 0; }

LS_INLINE int8x16_t from_octets(const uint64_t *o) { return vcombine_s8(vcreate_s8(o[0]), vcreate_s8(o[1])); }

/* A block of a gridded type times a few tokens. Each token's sum is that of its lanes. */
LS_INLINE void grid_sums(int type, const uint8_t *grid, const uint8_t *block, const grid_block *b, const ls_run *x,
                         int tokens, row_sum *sums) {
    LS_FOR(int t = 0; t < tokens; t++) sums[t] = vdupq_n_s32(0);
    LS_FOR_BY(2, int run = 0; run < 8; run++, x += tokens) {
        const ls_grid_run r = ls_read_grid_run(type, grid, block, run);
        LS_FOR(int half = 0; half < 2; half++) {
            const int8x16_t sizes = from_octets(r.sizes + 2 * half);
            const int8x16_t weights = ls_has_signs(type) ? vmulq_s8(sizes, from_octets(r.signs + 2 * half)) : sizes;
            LS_FOR(int t = 0; t < tokens; t++) {
                int32x4_t part = vdupq_n_s32(0);
                __asm__(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b"
                        : "+w"(part)
                        : "w"(weights), "w"(vld1q_s8(x[t].values + 16 * half)));
                sums[t] = vmlaq_n_s32(sums[t], part, r.scales[half]);
            }
        }
    }
}

/* Lane i is the total of sums[i]. */
LS_INLINE f8 row_totals(const row_sum s[8]) {
    return vf_from_ints((vi){vpaddq_s32(vpaddq_s32(s[0], s[1]), vpaddq_s32(s[2], s[3])),
                             vpaddq_s32(vpaddq_s32(s[4], s[5]), vpaddq_s32(s[6], s[7]))});
}

LS_INLINE float largest_size(const float *x, int n) {
    float32x4_t top = vdupq_n_f32(0);
    for (int i = 0; i < n; i += 8)
        top = vmaxnmq_f32(top, vmaxnmq_f32(vabsq_f32(vld1q_f32(x + i)), vabsq_f32(vld1q_f32(x + i + 4))));
    return vmaxnmvq_f32(top);
}

LS_INLINE void round_run(const float *x, float inverse, int8_t *values, int16_t sums[2][2]) {
    LS_FOR(int half = 0; half < 2; half++, x += 16) {
        int16x4_t words[4];
        LS_FOR(int i = 0; i < 4; i++) words[i] = vqmovn_s32(vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x + 4 * i), inverse)));
        const int8x16_t bytes =
            vcombine_s8(vqmovn_s16(vcombine_s16(words[0], words[1])), vqmovn_s16(vcombine_s16(words[2], words[3])));
        vst1q_s8(values + 16 * half, bytes);
        sums[half][0] = vaddlvq_s8(bytes); /* only a half's total matters without SUMS_IN_PAIRS */
        sums[half][1] = 0;
    }
}

#define f8_load vf_load
#define f8_store vf_store
#define f8_splat vf_splat
#define f8_mul vf_mul
#define f8_fma vf_fma
#define f8_from_halves vf_from_halves
LS_INLINE f8 f8_add(f8 x, f8 y) { return BOTH(f8, vaddq_f32, x, y); }
LS_INLINE f8 f8_sub(f8 x, f8 y) { return BOTH(f8, vsubq_f32, x, y); }
LS_INLINE f8 f8_div(f8 x, f8 y) { return BOTH(f8, vdivq_f32, x, y); }
LS_INLINE f8 f8_max(f8 x, f8 y) { return BOTH(f8, vmaxq_f32, x, y); }
LS_INLINE void f8_store_halves(uint16_t *at, f8 v) {
    vst1q_u16(at, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(v.a), v.b)));
}
LS_INLINE f8 f8_splat_half(const uint8_t *at) { return widen_halves(vreinterpretq_f16_u16(vdupq_n_u16(ls_u16(at)))); }
LS_INLINE f8 f8_from_bf16(const uint8_t *at) { return vf_from_bits(vi_shift_left(vi_from_u16(at), 16)); }
LS_INLINE f8 f8_from_i8(const uint8_t *at) { return vf_from_ints(vi_from_i8(at)); }
LS_INLINE f8 f8_from_nibbles(const uint8_t *at, int bit) {
    return vf_from_ints(vi_and(vi_shift_right(vi_from_u8(at), bit), vi_splat(15)));
}

LS_INLINE f8 f8_if_at_most(f8 x, f8 limit, f8 then, f8 otherwise) {
    return (f8){vbslq_f32(vcleq_f32(x.a, limit.a), then.a, otherwise.a),
                vbslq_f32(vcleq_f32(x.b, limit.b), then.b, otherwise.b)};
}

/* 2^n, from n + LS_ROUNDER. */
LS_INLINE f8 f8_power_of_two(f8 shifted) {
    const vi bits = {vreinterpretq_s32_f32(shifted.a), vreinterpretq_s32_f32(shifted.b)};
    return vf_from_bits(vi_add(vi_shift_left(bits, 23), vi_splat(127u << 23)));
}

/* {x0 + x2, x1 + x3, y0 + y2, y1 + y3} */
LS_INLINE float32x4_t fold(float32x4_t x, float32x4_t y) {
    return vaddq_f32(vcombine_f32(vget_low_f32(x), vget_low_f32(y)), vcombine_f32(vget_high_f32(x), vget_high_f32(y)));
}

LS_INLINE float32x4_t sum_each_of_four(const f8 *v) {
    return vaddq_f32(vpaddq_f32(fold(v[0].a, v[1].a), fold(v[2].a, v[3].a)),
                     vpaddq_f32(fold(v[0].b, v[1].b), fold(v[2].b, v[3].b)));
}

/* Lane i is the sum of v[i]'s lanes, by the tree of `query_dot`. */
LS_INLINE f8 f8_sum_each(const f8 v[8]) { return (f8){sum_each_of_four(v), sum_each_of_four(v + 4)}; }
