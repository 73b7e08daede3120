/* Reads GGUF blocks, into panels (formats.h) or into floats, and writes the blocks of a cache. */
#include "isa.h"

typedef struct {
    uint16_t scale, floor;
    uint8_t group_scales[16], group_floors[16];
    uint8_t codes[256];
} block_fields;

/* Append a bit field of each of n bytes to n codes, eight at a time. */
LS_INLINE void take(uint8_t *codes, int to_bit, const uint8_t *from, int from_bit, int bits, int n) {
    const uint64_t mask = 0x0101010101010101ull * ((1u << bits) - 1);
    LS_UNROLL for (int i = 0; i < n; i += 8) {
        uint64_t source, lower = 0;
        memcpy(&source, from + i, 8);
        if (to_bit) memcpy(&lower, codes + i, 8);
        lower |= (source >> from_bit & mask) << to_bit;
        memcpy(codes + i, &lower, 8);
    }
}

/* 2n codes: the low halves of n bytes, then their high halves. */
LS_INLINE void take_nibbles(uint8_t *codes, const uint8_t *from, int n) {
    take(codes, 0, from, 0, 4, n);
    take(codes + n, 0, from, 4, 4, n);
}

/* Bit i of a 32-bit word is the fifth bit of code i. The product spreads four bits over four bytes. */
LS_INLINE void take_fifth_bits(uint8_t *codes, const uint8_t *from) {
    LS_UNROLL for (int j = 0; j < 8; j++) {
        uint32_t quad = ls_u32(codes + 4 * j) | ((ls_u32(from) >> 4 * j & 15) * 0x204081u & 0x01010101u) << 4;
        memcpy(codes + 4 * j, &quad, 4);
    }
}

LS_INLINE void take_crumbs(uint8_t *codes, const uint8_t *from) {
    LS_UNROLL for (int run = 0; run < 8; run++) take(codes + 32 * run, 0, from + run / 4 * 32, run % 4 * 2, 2, 32);
}

/* Q4_K and Q5_K: two halves, then eight 6-bit scales and eight 6-bit floors in twelve bytes. */
LS_INLINE void take_k_header(block_fields *b, const uint8_t *from) {
    b->scale = ls_u16(from);
    b->floor = ls_u16(from + 2) ^ 0x8000; /* the file's floor is subtracted */
    const uint8_t *s = from + 4;
    LS_UNROLL for (int g = 0; g < 4; g++) {
        b->group_scales[g] = s[g] & 63;
        b->group_floors[g] = s[g + 4] & 63;
        b->group_scales[g + 4] = (uint8_t)((s[g + 8] & 15) | s[g] >> 6 << 4);
        b->group_floors[g + 4] = (uint8_t)(s[g + 8] >> 4 | s[g + 4] >> 6 << 4);
    }
}

LS_INLINE void read_block(ls_format f, const uint8_t *from, block_fields *b) {
    uint8_t *codes = b->codes;
    b->scale = ls_u16(from);
    b->floor = ls_u16(from + 2);
    switch (f.type) {
    case T_MXFP4:
        b->scale = from[0] ? from[0] - 1 : 0; /* the table holds doubled values */
        take_nibbles(codes, from + 1, 16);
        break;
    case T_Q4_0: case T_Q4_1: case T_IQ4_NL:
        take_nibbles(codes, from + f.bytes - 16, 16);
        break;
    case T_Q5_0: case T_Q5_1:
        take_nibbles(codes, from + f.bytes - 16, 16);
        take_fifth_bits(codes, from + f.bytes - 20);
        break;
    case T_Q8_0: /* kept signed: the kernels add `zero` only if their instructions need it */
        memcpy(codes, from + 2, 32);
        break;
    case T_Q2_K:
        memcpy(b->group_scales, from, 16);
        take_crumbs(codes, from + 16);
        b->scale = ls_u16(from + 80);
        b->floor = ls_u16(from + 82) ^ 0x8000;
        break;
    case T_Q3_K:
        take_crumbs(codes, from + 32);
        LS_UNROLL for (int run = 0; run < 8; run++) take(codes + 32 * run, 2, from, run, 1, 32);
        LS_UNROLL for (int g = 0; g < 16; g++)
            b->group_scales[g] =
                (uint8_t)(((from[96 + g % 8] >> g / 8 * 4 & 15) | (from[104 + g % 4] >> g / 4 * 2 & 3) << 4) - 32);
        b->scale = ls_u16(from + 108);
        break;
    case T_Q4_K: case T_Q5_K:
        take_k_header(b, from);
        LS_UNROLL for (int i = 0; i < 4; i++) take_nibbles(codes + 64 * i, from + f.bytes - 128 + 32 * i, 32);
        LS_UNROLL for (int run = 0; run < 8 * f.high; run++) take(codes + 32 * run, 4, from + 16, run, 1, 32);
        break;
    case T_Q6_K:
        LS_UNROLL for (int i = 0; i < 2; i++) take_nibbles(codes + 128 * i, from + 64 * i, 64);
        LS_UNROLL for (int run = 0; run < 8; run++)
            take(codes + 32 * run, 4, from + 128 + run / 4 * 32, run % 4 * 2, 2, 32);
        memcpy(b->group_scales, from + 192, 16);
        b->scale = ls_u16(from + 208);
        break;
    case T_IQ4_XS:
        LS_UNROLL for (int g = 0; g < 8; g++) {
            take_nibbles(codes + 32 * g, from + 8 + 16 * g, 16);
            b->group_scales[g] =
                (uint8_t)(((from[4 + g / 2] >> g % 2 * 4 & 15) | (ls_u16(from + 2) >> 2 * g & 3) << 4) - 32);
        }
        break;
    }
}

LS_INLINE void write_plane(uint8_t *row, const uint8_t *codes, int from_bit, int bits) {
    const uint32_t mask = 0x01010101u * ((1u << bits) - 1);
    LS_UNROLL for (int slice = 0; slice < bits; slice++) {
        uint32_t word = 0;
        LS_UNROLL for (int j = slice; j < 8; j += bits) word |= (ls_u32(codes + 4 * j) >> from_bit & mask) << (j - slice);
        memcpy(row + slice * LS_SLICE, &word, 4);
    }
}

/* Each pair of the fourth quad's bits is set right by the two free bits of one slice. */
LS_INLINE void write_six_bits(uint8_t *row, const uint8_t *codes) {
    const uint32_t wrong = ls_u32(codes) >> 2 ^ ls_u32(codes + 4) >> 4 ^ ls_u32(codes + 8) >> 6 ^ ls_u32(codes + 12);
    LS_UNROLL for (int i = 0; i < 3; i++) {
        const uint32_t word = ls_u32(codes + 4 * i) | (wrong << (2 * i + 2) & 0xc0c0c0c0u);
        memcpy(row + i * LS_SLICE, &word, 4);
    }
}

LS_INLINE void write_block(ls_format f, const block_fields *b, int row, uint8_t *to) {
    memcpy(to + row * ls_scale_bytes(f), &b->scale, (size_t)ls_scale_bytes(f));
    if (f.floor) memcpy(to + ls_floor_at(f) + row * 2, &b->floor, 2);
    LS_UNROLL for (int g = 0; g < ls_groups(f); g++) {
        to[ls_group_scales_at(f) + g * LS_PANEL + row] = b->group_scales[g];
        if (f.floor == FLOOR_BYTES) to[ls_group_floors_at(f) + g * LS_PANEL + row] = b->group_floors[g];
    }
    for (int run = 0; run < f.block / LS_RUN; run++) {
        uint8_t *planes = to + ls_codes_at(f) + run * ls_run_bytes(f) + row * 4;
        const uint8_t *codes = b->codes + run * LS_RUN;
        if (f.low == 6) write_six_bits(planes, codes), write_six_bits(planes + 3 * LS_SLICE, codes + 16);
        else write_plane(planes, codes, 0, f.low);
        if (f.high) write_plane(planes + f.low * LS_SLICE, codes, f.low, f.high);
    }
}

LS_INLINE void pack(ls_format f, const uint8_t *from, size_t stride, int rows, int64_t k, uint8_t *to) {
    const int64_t blocks = k / f.block, step = ls_is_float(f) ? 32 : 1; /* floats: a cache line at a time */
    for (int64_t first = 0; first < blocks; first += step)
        for (int row = 0; row < rows; row++)
            for (int64_t i = first; i < LS_MIN(first + step, blocks); i++) {
                const uint8_t *block = from + (size_t)row * stride + i * f.bytes;
                if (ls_is_float(f)) {
                    memcpy(to + (i * LS_PANEL + row) * f.bytes, block, (size_t)f.bytes);
                } else {
                    block_fields fields;
                    LS_PREFETCH((uintptr_t)block + LS_PANEL * stride);
                    read_block(f, block, &fields);
                    write_block(f, &fields, row, to + i * ls_block_bytes(f));
                }
            }
}

void ls_pack_panel(int type, const uint8_t *first_row, size_t stride, int rows, int64_t k, uint8_t *panel) {
    switch (type) {
#define X(name, ...) case T_##name: pack(LS_FORMAT(name, __VA_ARGS__), first_row, stride, rows, k, panel); break;
        LS_QUANTISED(X) LS_FLOATS(X)
#undef X
    }
}

LS_INLINE void unpack(ls_format f, const uint8_t *from, float *to, int64_t n) {
    if (f.type == T_F32) memmove(to, from, (size_t)n * sizeof *to);
    for (int64_t i = 0; i < n && ls_is_float(f) && f.type != T_F32; i++) to[i] = ls_float_at(f.type, from, i);
    for (int64_t first = 0; first < n && !ls_is_float(f); first += f.block, from += f.bytes) {
        block_fields b;
        read_block(f, from, &b);
        const float scale = f.table == TABLE_FP4 ? ls_from_bits((uint32_t)b.scale << 23) : ls_from_half(b.scale), floor = f.floor ? ls_from_half(b.floor) : 0;
        for (int g = 0; g < f.block / f.group; g++) {
            const int byte = ls_is_grouped(f) ? b.group_scales[g] : 1;
            const float step = scale * (float)(f.floor == FLOOR_NIBBLES ? byte & 15 : (int8_t)byte);
            const float low = floor * (float)(f.floor == FLOOR_NIBBLES ? byte >> 4 : f.floor == FLOOR_BYTES ? b.group_floors[g] : 1);
            for (int i = g * f.group; i < (g + 1) * f.group; i++) {
                const float value = step * (float)(f.low == 8 ? (int8_t)b.codes[i] : (f.table ? ls_tables[f.table][b.codes[i]] : b.codes[i]) - f.zero);
                to[first + i] = f.floor ? value + low : value;
            }
        }
    }
}

void ls_unpack_row(int type, const uint8_t *row, float *to, int64_t n) {
    switch (type) {
#define X(name, ...) case T_##name: unpack(LS_FORMAT(name, __VA_ARGS__), row, to, n); break;
        LS_QUANTISED(X) LS_FLOATS(X)
#undef X
    }
}

bool ls_can_round_to(int type) { return type == T_F32 || type == T_BF16 || type == T_Q8_0 || type == T_Q4_0; }

/* The value of the largest size sets the scale: it becomes 127 in size, or in four bits exactly -8. */
static void round_block(int type, const float *x, uint8_t *to) {
    float largest = 0;
    for (int i = 0; i < LS_RUN; i++) largest = fabsf(x[i]) > fabsf(largest) ? x[i] : largest;
    const float scale = type == T_Q8_0 ? fabsf(largest) / 127 : largest / -8, inverse = fabsf(largest) < LS_TINY ? 0 : 1 / scale;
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
        const uint32_t bits = ls_u32(from + i), rounded = from[i] != from[i] ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
        memcpy(to + 2 * i, &(uint16_t){(uint16_t)(rounded >> 16)}, 2);
    }
    for (int64_t i = 0; i < n && (type == T_Q8_0 || type == T_Q4_0); i += LS_RUN, to += type == T_Q8_0 ? 34 : 18) round_block(type, from + i, to);
}

const ls_format *ls_format_of(int type) {
#define X(name, ...) {T_##name, __VA_ARGS__},
    static const ls_format formats[] = {LS_QUANTISED(X) LS_FLOATS(X) LS_EXPANDED(X)};
#undef X
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (formats[i].type == type) return &formats[i];
    return NULL;
}
