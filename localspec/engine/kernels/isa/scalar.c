/* The definition of every result, one output at a time.
 *
 * Nothing here depends on how many tokens are scored together, on threads or on cache cells. Integer sums
 * are exact in any order. Float operations happen in the order written, and fused only where fmaf says so:
 * the library is built with contraction off.
 */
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
    if (bits == 6) {
        const uint8_t *at = plane + quad / 4 * 3 * LS_SLICE + row * 4;
        if (quad % 4 < 3) return at[quad % 4 * LS_SLICE + i % 4] & 63;
        return (ls_u32(at) >> 2 ^ ls_u32(at + LS_SLICE) >> 4 ^ ls_u32(at + 2 * LS_SLICE) >> 6) >> i % 4 * 8 & 63;
    }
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
        const float scale =
            f.table == TABLE_FP4 ? ls_from_bits((uint32_t)block[row] << 23) : ls_from_half(ls_u16(block + 2 * row));
        total = fmaf((float)products, scale * x_scale, total);
        if (f.floor)
            total = fmaf((float)floors, ls_from_half(ls_u16(block + ls_floor_at(f) + 2 * row)) * x_scale, total);
    }
    return total;
}

static float float_dot(int type, const uint8_t *panel, int row, int64_t k, const float *x) {
    float total = 0;
    for (int64_t i = 0; i < k; i++) total = fmaf(ls_float_at(type, panel, i * LS_PANEL + row), x[i], total);
    return total;
}

static void multiply(int type, const ls_panels *panels, int64_t k, const void *x, int tokens, float (*out)[LS_PANEL]) {
    const ls_format f = *ls_format_of(type);
    for (int i = 0; i < panels->count * tokens; i++) {
        const uint8_t *panel = panels->first + (size_t)(i / tokens) * panels->apart;
        for (int row = 0, t = i % tokens; row < LS_PANEL; row++)
            out[i][row] = ls_is_float(f) ? float_dot(type, panel, row, k, (const float *)x + t * k)
                                         : quantised_dot(f, panel, row, k, (const ls_run *)x + t, tokens);
    }
}

void ls_read_row(const ls_cache *c, const uint8_t *row, float *to) {
    if (ls_format_of(c->type)) ls_unpack_row(c->type, row, to, c->size);
    else c->to_float(row, to, c->size);
    for (int i = c->size; i % 8; i++) to[i] = 0;
}

static float activated(ls_activation how, float x, float up) {
    if (how.kind == LS_EXP) return ls_exp((x - how.limit) * how.slope);
    if (how.kind == LS_TANH) return ls_tanh(x);
    if (how.kind == LS_SIGMOID) return ls_sigmoid(x);
    if (how.kind == LS_CLAMPED_SWISH) {
        x = how.limit <= x ? how.limit : x;
        up = (how.limit <= up ? how.limit : up <= -how.limit ? -how.limit : up) + 1;
    }
    return x * ls_sigmoid(x * fmaf(how.cubic * x, x, how.slope)) * up;
}

static void activate(const ls_activation *how, const float *x, const float *up, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = activated(*how, x[i], up ? up[i] : 1);
}

static void to_halves(const float *x, uint16_t *halves, int64_t n) {
    for (int64_t i = 0; i < n; i++) halves[i] = ls_to_half(x[i]);
}

/* Eight interleaved partial sums, then a fixed tree. */
static float query_dot(const float *query, const float *key, int size) {
    float p[8] = {0};
    for (int i = 0; i < size; i++) p[i % 8] = fmaf(query[i], key[i], p[i % 8]);
    return ((p[0] + p[2]) + (p[1] + p[3])) + ((p[4] + p[6]) + (p[5] + p[7]));
}

/* A softmax over the span's scores, then the values summed in order of position. */
static void attend_one(const ls_attention *a, int head, int token) {
    const int key_size = LS_ROUND_UP(a->keys.size, 8), value_size = LS_ROUND_UP(a->values.size, 8),
              index = head * a->tokens + token;
    const uint16_t *mask = a->mask + token * a->cells;
    float *out = a->out + index * value_size, top = -INFINITY;
    for (int j = 0; j < a->cells; j++) {
        if (mask[j] == LS_MASKED) continue;
        ls_read_row(&a->keys, ls_cache_row(&a->keys, a->cell[j], a->first_head + head), a->rows);
        float score = query_dot(a->queries + index * key_size, a->rows, key_size) * a->scale;
        if (a->softcap != 0) score = ls_tanh(score) * a->softcap;
        a->scores[j] = fmaf(ls_from_half(mask[j]), a->slopes[head], score);
        top = fmaxf(top, a->scores[j]);
    }
    top = ls_score_of_exponent(a->exponents[index] = ls_exponent_above(top), top);
    for (int j = 0; j < a->cells; j++) {
        if (mask[j] == LS_MASKED) continue;
        const float weight = ls_exp(a->scores[j] - top);
        ls_read_row(&a->values, ls_cache_row(&a->values, a->cell[j], a->first_head + head), a->rows);
        for (int i = 0; i < value_size; i++) out[i] = fmaf(weight, a->rows[i], out[i]);
        a->totals[index] += weight;
    }
}

static void attend(const ls_attention *a) {
    for (int head = 0; head < a->heads; head++)
        for (int token = 0; token < a->tokens; token++) attend_one(a, head, token);
}

static void update(const float *from, float *to, int64_t n, int64_t width, const ls_update *u) {
    for (int64_t j = 0; j < width; j++) {
        float out = 0, recall = 0;
        for (int64_t i = 0; i < n; i++) {
            float state = from[i * width + j];
            if (to) to[i * width + j] = state = fmaf(u->correction[j], u->key[i], state * u->decays[i]);
            if (to) out = fmaf(state, u->query[i], out);
            recall = fmaf(state, u->next_key[i], recall);
        }
        if (to) u->out[j] = out;
        u->recall[j] = recall;
    }
}

const ls_isa ls_scalar = {"scalar", 8, 1, quantise, multiply, NULL, NULL, NULL, attend, activate, to_halves, update};
