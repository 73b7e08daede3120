/* The definition of every result, one output at a time.
 *
 * Nothing here depends on how many tokens are scored together, on threads or on cache cells. Integer sums
 * are exact in any order. Float operations happen in the order written, and fused only where fmaf says so:
 * the library is built with contraction off.
 */
#include <math.h>

#include "isa.h"

static void quantise(const ls_format *f, const float *x, int64_t k, ls_run *runs, int stride) {
    for (int64_t first = 0; first < k; first += f->block) {
        float largest = 0;
        for (int i = 0; i < f->block; i++) largest = fmaxf(largest, fabsf(x[first + i]));
        const float inverse = largest < LS_TINY ? 0 : 127 / largest;
        for (int64_t i = first; i < first + f->block; i++) {
            ls_run *run = runs + i / LS_RUN * stride;
            run->values[i % LS_RUN] = (int8_t)fmaxf(rintf(x[i] * inverse), -128);
            run->scale = largest / 127;
        }
    }
}

static int plane_field(const uint8_t *plane, int bits, int row, int i) {
    const int quad = i / 4;
    return plane[quad % bits * LS_SLICE + row * 4 + i % 4] >> (quad / bits * bits) & ((1 << bits) - 1);
}

static int weight_value(ls_format f, const uint8_t *block, int row, int i) {
    const uint8_t *planes = block + ls_codes_at(f) + i / LS_RUN * ls_run_bytes(f);
    int code = plane_field(planes, f.low, row, i % LS_RUN);
    if (f.low == 8) return (int8_t)code;
    if (f.high) code |= plane_field(planes + f.low * LS_SLICE, f.high, row, i % LS_RUN) << f.low;
    return (f.table ? ls_tables[f.table][code] : code) - f.zero;
}

static float quantised_dot(ls_format f, const uint8_t *block, int row, int64_t k, const ls_run *runs, int stride) {
    float total = 0;
    for (int64_t first = 0; first < k; first += f.block, block += ls_block_bytes(f)) {
        int32_t products = 0, floors = 0;
        for (int i = 0; i < f.block; i++) {
            const int x = runs[(first + i) / LS_RUN * stride].values[i % LS_RUN];
            int group_scale = 1, group_floor = 1;
            if (ls_is_grouped(f)) {
                const int at = i / f.group * LS_PANEL + row, byte = block[ls_group_scales_at(f) + at];
                group_scale = f.floor == FLOOR_NIBBLES ? byte & 15 : (int8_t)byte;
                group_floor = f.floor == FLOOR_BYTES ? block[ls_group_floors_at(f) + at] : byte >> 4;
            }
            products += group_scale * weight_value(f, block, row, i) * x;
            floors += group_floor * x;
        }
        const float x_scale = runs[first / LS_RUN * stride].scale;
        const float scale = f.table == TABLE_FP4 ? ls_from_bits((uint32_t)block[row] << 23)
                                                 : ls_from_half(ls_u16(block + 2 * row));
        total = fmaf((float)products, scale * x_scale, total);
        if (f.floor) total = fmaf((float)floors, ls_from_half(ls_u16(block + ls_floor_at(f) + 2 * row)) * x_scale, total);
    }
    return total;
}

static float float_at(int type, const uint8_t *data, int64_t i) {
    if (type == T_F32) return ls_from_bits(ls_u32(data + 4 * i));
    return type == T_F16 ? ls_from_half(ls_u16(data + 2 * i)) : ls_from_bits((uint32_t)ls_u16(data + 2 * i) << 16);
}

static float float_dot(int type, const uint8_t *panel, int row, int64_t k, const float *x) {
    float total = 0;
    for (int64_t i = 0; i < k; i++) total = fmaf(float_at(type, panel, i * LS_PANEL + row), x[i], total);
    return total;
}

static void multiply(int type, const uint8_t *panel, int64_t k, const ls_run *runs, const float *const *x,
                     int tokens, float (*out)[LS_PANEL]) {
    const ls_format f = *ls_format_of(type);
    for (int t = 0; t < tokens; t++)
        for (int row = 0; row < LS_PANEL; row++)
            out[t][row] = ls_is_float(f) ? float_dot(type, panel, row, k, x[t])
                                         : quantised_dot(f, panel, row, k, runs + t, tokens);
}

void ls_read_row(const ls_cache *c, const uint8_t *row, float *to) {
    if (c->type == T_F32 || c->type == T_F16 || c->type == T_BF16) {
        for (int i = 0; i < c->size; i++) to[i] = float_at(c->type, row, i);
    } else if (c->type == T_Q8_0) {
        for (int i = 0; i < c->size; i++)
            to[i] = ls_from_half(ls_u16(row + i / 32 * 34)) * (float)(int8_t)row[i / 32 * 34 + 2 + i % 32];
    } else if (c->type == T_Q4_0) {
        for (int i = 0; i < c->size; i++) {
            const uint8_t *block = row + i / 32 * 18;
            to[i] = ls_from_half(ls_u16(block)) * (float)((block[2 + i % 16] >> i % 32 / 16 * 4 & 15) - 8);
        }
    } else {
        c->to_float(row, to, c->size);
    }
    for (int i = c->size; i % 8; i++) to[i] = 0;
}

static float exp_of(float x) {
    if (x <= LS_EXP_FLOOR) return 0;
    const float shifted = fmaf(x, LS_LOG2_E, LS_ROUNDER), n = shifted - LS_ROUNDER;
    const float r = fmaf(n, -LS_LN2_LOW, fmaf(n, -LS_LN2_HIGH, x));
    float series = ls_exp_series[0];
    for (int i = 1; i < 7; i++) series = fmaf(series, r, ls_exp_series[i]);
    return series * ls_from_bits((ls_u32(&shifted) + 127) << 23);
}

static float tanh_of(float x) {
    const float e = exp_of(-2 * fabsf(x)), size = (1 - e) / (1 + e);
    return x <= 0 ? 0 - size : size;
}

/* Eight interleaved partial sums, then a fixed tree. */
static float query_dot(const float *query, const float *key, int size) {
    float p[8] = {0};
    for (int i = 0; i < size; i++) p[i % 8] = fmaf(query[i], key[i], p[i % 8]);
    return ((p[0] + p[2]) + (p[1] + p[3])) + ((p[4] + p[6]) + (p[5] + p[7]));
}

/* A softmax over all scores at once, then the values summed from the oldest cell to the newest. */
static void attend_one(const ls_attention *a, int head, int token) {
    const int key_size = LS_ROUND_UP(a->keys.size, 8), value_size = LS_ROUND_UP(a->values.size, 8);
    const float *query = a->queries + (head * a->tokens + token) * key_size, *mask = a->mask + token * a->cells;
    float *out = a->out + (head * a->tokens + token) * value_size;
    float top = a->sinks ? a->sinks[head] : -INFINITY, total = 0;
    for (int j = 0; j < a->cells; j++) {
        if (mask[j] == -INFINITY) continue;
        ls_read_row(&a->keys, ls_cache_row(&a->keys, a->cell[j], a->first_head + head), a->rows);
        float score = query_dot(query, a->rows, key_size) * a->scale;
        if (a->softcap != 0) score = tanh_of(score) * a->softcap;
        a->scores[j] = fmaf(mask[j], a->slopes[head], score);
        top = fmaxf(top, a->scores[j]);
    }
    for (int j = 0; j < a->cells; j++) {
        if (mask[j] == -INFINITY) continue;
        const float weight = exp_of(a->scores[j] - top);
        ls_read_row(&a->values, ls_cache_row(&a->values, a->cell[j], a->first_head + head), a->rows);
        for (int i = 0; i < value_size; i++) out[i] = fmaf(weight, a->rows[i], out[i]);
        total += weight;
    }
    if (a->sinks) total += exp_of(a->sinks[head] - top);
    for (int i = 0; i < value_size; i++) out[i] *= total == 0 ? 0 : 1 / total;
}

static void attend(const ls_attention *a) {
    for (int head = 0; head < a->heads; head++)
        for (int token = 0; token < a->tokens; token++) attend_one(a, head, token);
}

const ls_isa ls_scalar = {"scalar", quantise, multiply, attend, NULL};
