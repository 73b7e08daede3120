/* The IQ1, IQ2 and IQ3 types, whose codes pick 4 or 8 weights at a time from a grid.
 *
 * Repacking them would take up to twice their memory, so they stay in the file. One token reads them row by row;
 * for several, a panel is expanded to 8 bits in scratch memory and goes through the tile loop. Either way a weight is
 *   unit * scale * group_scale * value,  with 256 weights to a block and 16 to a group,
 * and the sums are those of the EXPANDED format, times `unit` at the end.
 */
#pragma once

#include "formats.h"

/*                      name     bytes unit */
#define LS_GRIDDED(X) \
    X(IQ2_XXS, 66, 0.125f) \
    X(IQ2_XS, 74, 0.125f) \
    X(IQ2_S, 82, 0.125f) X(IQ3_XXS, 98, 0.25f) X(IQ3_S, 110, 1.0f) X(IQ1_S, 50, 0.125f) X(IQ1_M, 56, 0.125f)

/* 32 weights, a byte each. Without `has_signs` the sizes are signed themselves. No size is 0. */
typedef struct {
    uint64_t sizes[4], signs[4]; /* a sign is 1 or -1 */
    int scales[2];
} ls_grid_run;

/* grids.c: the signs for 8 bits, and for 7 bits with an eighth that makes their count even. */
extern const uint64_t ls_signs[256], ls_even_signs[128];

LS_INLINE bool ls_has_signs(int type) { return type != T_IQ1_S && type != T_IQ1_M; }

LS_INLINE uint16_t ls_grid_scale(int type, const uint8_t *block) {
    if (type != T_IQ1_M) return ls_u16(block);
    return (uint16_t)(block[49] >> 4 | (block[51] & 0xf0) | (block[53] & 0xf0) << 4 | (block[55] & 0xf0) << 8);
}

LS_INLINE uint64_t ls_octet(const uint8_t *grid, size_t index) {
    uint64_t bytes;
    memcpy(&bytes, grid + 8 * index, 8);
    return bytes;
}

LS_INLINE uint64_t ls_two_quads(const uint8_t *grid, size_t first, size_t second) {
    return ls_u32(grid + 4 * first) | (uint64_t)ls_u32(grid + 4 * second) << 32;
}

/* For IQ1, `grid` holds 8 * value + 1 for 2048 codes and then 8 * value - 1, so the offset's sign is bit 11. */
LS_INLINE ls_grid_run ls_read_grid_run(int type, const uint8_t *grid, const uint8_t *block, int run) {
    ls_grid_run r = {{0}, {0}, {0}};
    const uint8_t *q = block + 2;
    unsigned low = 0, high = 0; /* a group's scale is 2n + 1 */
    LS_FOR(int i = 0; i < 4; i++) {
        const int at = 4 * run + i;
        switch (type) {
        case T_IQ2_XXS:
        case T_IQ3_XXS: {
            const uint32_t word = ls_u32(type == T_IQ2_XXS ? q + 8 * run + 4 : q + 64 + 4 * run);
            r.sizes[i] =
                type == T_IQ2_XXS ? ls_octet(grid, q[8 * run + i]) : ls_two_quads(grid, q[2 * at], q[2 * at + 1]);
            r.signs[i] = ls_even_signs[word >> 7 * i & 127];
            low = high = word >> 28;
            break;
        }
        case T_IQ2_XS:
            r.sizes[i] = ls_octet(grid, ls_u16(q + 2 * at) & 511);
            r.signs[i] = ls_even_signs[ls_u16(q + 2 * at) >> 9];
            low = q[64 + run] & 15;
            high = q[64 + run] >> 4;
            break;
        case T_IQ2_S:
            r.sizes[i] = ls_octet(grid, q[at] | (size_t)(q[64 + run] >> 2 * i & 3) << 8);
            r.signs[i] = ls_signs[q[32 + at]];
            low = q[72 + run] & 15;
            high = q[72 + run] >> 4;
            break;
        case T_IQ3_S: {
            const size_t ninth = (size_t)q[64 + run] << 8 >> 2 * i;
            r.sizes[i] = ls_two_quads(grid, q[2 * at] | (ninth & 256), q[2 * at + 1] | (ninth >> 1 & 256));
            r.signs[i] = ls_signs[q[72 + at]];
            low = high = q[104 + run / 2] >> run % 2 * 4 & 15;
            break;
        }
        case T_IQ1_S: {
            const size_t word = ls_u16(q + 32 + 2 * run);
            r.sizes[i] = ls_octet(grid, q[at] | (word >> 3 * i & 7) << 8 | word >> 15 << 11);
            low = high = word >> 12 & 7;
            break;
        }
        case T_IQ1_M:
            r.sizes[i] = ls_octet(grid, block[at] | (size_t)(block[32 + at / 2] >> i % 2 * 4 & 15) << 8);
            low = ls_u16(block + 48 + run / 2 * 2) >> run % 2 * 6 & 7;
            high = ls_u16(block + 48 + run / 2 * 2) >> (run % 2 * 6 + 3) & 7;
            break;
        }
    }
    r.scales[0] = (int)(2 * low + 1);
    r.scales[1] = (int)(2 * high + 1);
    return r;
}

/* grids.c */
float ls_grid_unit(int type); /* 0 for any other type */
void ls_expand_panel(int type, const uint8_t *grid, const uint8_t *first_row, size_t stride, int rows, int64_t k,
                     uint8_t *panel);
