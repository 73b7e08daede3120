/* Reads GGUF blocks, into panels (formats.h) or into floats, and writes the blocks of a cache. */
#include "isa.h"

#define LANES 1
typedef uint32_t vi;
#define vi_splat(bits) ((vi)(bits))
#define vi_and(a, b) ((a) & (b))
#define vi_or(a, b) ((a) | (b))
#define vi_xor(a, b) ((a) ^ (b))
#define vi_add(a, b) ((a) + (b))
#define vi_shift_left(v, bits) ((v) << (bits))
#define vi_shift_right(v, bits) ((v) >> (bits))
#define vi_load_rows(at, stride, words) memcpy(words, at, 16)
#define vi_store(at, v) memcpy(at, &(vi){v}, 4)
#define vi_store_u16(at, v) memcpy(at, &(vi){v}, 2)
#define vi_store_u8(at, v) memcpy(at, &(vi){v}, 1)
#include "blocks.h"

void ls_pack_panel(const ls_isa *isa, int type, const uint8_t *first_row, size_t stride, int rows, int64_t k,
                   uint8_t *panel) {
    if (rows < LS_PANEL) memset(panel, 0, ls_panel_bytes(*ls_format_of(type), k));
    (rows == LS_PANEL && isa->pack ? isa->pack : pack)(type, first_row, stride, rows, k, panel);
}

LS_INLINE void unpack_block(ls_format f, const uint8_t *from, float *to) {
    block_scales s;
    block_planes p;
    uint8_t codes[256];
    read_scales(f, (row_blocks){from, 0}, &s);
    read_planes(f, (row_blocks){from, 0}, &p);
    LS_FOR(int run = 0; run < ls_runs(f); run++)
        LS_FOR(int j = 0; j < 8; j++)
            vi_store(codes + run * LS_RUN + 4 * j,
                     low_quad(f, &p, run, j) | (f.high ? high_quad(f, &p, run, j, f.low) : 0));
    const float scale = f.table == TABLE_FP4 ? ls_from_bits((s.scale & 255) << 23) : ls_from_half((uint16_t)s.scale);
    const float floor = f.floor ? ls_from_half((uint16_t)s.floor) : 0;
    for (int g = 0; g < f.block / f.group; g++) {
        const uint8_t byte = ls_is_grouped(f) ? (uint8_t)s.group_scales[g] : 1;
        const float step = scale * (float)(f.floor == FLOOR_NIBBLES ? byte & 15 : (int8_t)byte);
        const float low = floor * (float)(f.floor == FLOOR_NIBBLES ? byte >> 4
                                          : f.floor == FLOOR_BYTES ? (uint8_t)s.group_floors[g]
                                                                   : 1);
        for (int i = g * f.group; i < (g + 1) * f.group; i++) {
            const int code = f.table ? ls_tables[f.table][codes[i]] : codes[i];
            const float value = step * (float)(f.low == 8 ? (int8_t)code : code - f.zero);
            to[i] = f.floor ? value + low : value;
        }
    }
}

LS_INLINE void unpack(ls_format f, const uint8_t *from, float *to, int64_t n) {
    if (f.type == T_F32) memmove(to, from, (size_t)n * sizeof *to);
    for (int64_t i = 0; i < n && ls_is_float(f) && f.type != T_F32; i++) to[i] = ls_float_at(f.type, from, i);
    for (int64_t i = 0; i < n && !ls_is_float(f); i += f.block, from += f.bytes) unpack_block(f, from, to + i);
}

void ls_unpack_row(int type, const uint8_t *row, float *to, int64_t n) {
    switch (type) {
#define X(name, ...) \
    case T_##name: unpack(LS_FORMAT(name, __VA_ARGS__), row, to, n); break;
        LS_QUANTISED(X)
        LS_FLOATS(X)
#undef X
    }
}

bool ls_can_round_to(int type) { return type == T_F32 || type == T_BF16 || type == T_Q8_0 || type == T_Q4_0; }

/* The value of the largest size sets the scale: it becomes 127 in size, or in four bits exactly -8. */
static void round_block(int type, const float *x, uint8_t *to) {
    float largest = 0;
    for (int i = 0; i < LS_RUN; i++) largest = fabsf(x[i]) > fabsf(largest) ? x[i] : largest;
    const float scale = type == T_Q8_0 ? fabsf(largest) / 127 : largest / -8,
                inverse = fabsf(largest) < LS_TINY ? 0 : 1 / scale;
    memcpy(to, &(uint16_t){ls_to_half(scale)}, 2);
    for (int i = 0; i < LS_RUN; i++) {
        const float shifted = x[i] * inverse + LS_ROUNDER;
        const int8_t value = (int8_t)(uint8_t)ls_u32(&shifted);
        if (type == T_Q8_0) to[2 + i] = (uint8_t)value;
        else to[2 + i % 16] = (uint8_t)((i < 16 ? 0 : to[2 + i % 16]) | ((LS_MIN(value, 7) + 8) & 15) << i / 16 * 4);
    }
}

void ls_round_row(int type, const float *from, uint8_t *to, int64_t n) {
    if (type == T_F32) memmove(to, from, (size_t)n * sizeof *from);
    for (int64_t i = 0; i < n && type == T_BF16; i++) {
        const uint32_t bits = ls_u32(from + i),
                       rounded = from[i] != from[i] ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
        memcpy(to + 2 * i, &(uint16_t){(uint16_t)(rounded >> 16)}, 2);
    }
    for (int64_t i = 0; i < n && (type == T_Q8_0 || type == T_Q4_0); i += LS_RUN, to += type == T_Q8_0 ? 34 : 18)
        round_block(type, from + i, to);
}

const ls_format *ls_format_of(int type) {
#define X(name, ...) {T_##name, __VA_ARGS__},
    static const ls_format formats[] = {LS_QUANTISED(X) LS_FLOATS(X) LS_EXPANDED(X)};
#undef X
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (formats[i].type == type) return &formats[i];
    return NULL;
}
