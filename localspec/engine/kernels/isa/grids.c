/* Expands rows of a gridded type into a panel of the EXPANDED format. */
#include "grids.h"

#define SIGN(bits, i) ((uint64_t)((bits) >> (i) & 1 ? 0xff : 0x01) << 8 * (i))
#define SIGNS(b) (SIGN(b, 0) | SIGN(b, 1) | SIGN(b, 2) | SIGN(b, 3) | SIGN(b, 4) | SIGN(b, 5) | SIGN(b, 6) | SIGN(b, 7))
#define EVEN_SIGNS(b) SIGNS((b) | (0x6996 >> (((b) ^ (b) >> 4) & 15) & 1) << 7)
#define TIMES_4(F, n) F(n), F((n) + 1), F((n) + 2), F((n) + 3)
#define TIMES_16(F, n) TIMES_4(F, n), TIMES_4(F, (n) + 4), TIMES_4(F, (n) + 8), TIMES_4(F, (n) + 12)
#define TIMES_64(F, n) TIMES_16(F, n), TIMES_16(F, (n) + 16), TIMES_16(F, (n) + 32), TIMES_16(F, (n) + 48)

const uint64_t ls_signs[256] = {TIMES_64(SIGNS, 0), TIMES_64(SIGNS, 64), TIMES_64(SIGNS, 128), TIMES_64(SIGNS, 192)};
const uint64_t ls_even_signs[128] = {TIMES_64(EVEN_SIGNS, 0), TIMES_64(EVEN_SIGNS, 64)};

LS_INLINE void expand(int type, int bytes, const uint8_t *grid, const uint8_t *from, size_t stride, int rows, int64_t k,
                      uint8_t *to) {
    const ls_format f = LS_EXPANDED(LS_FORMAT);
    for (int64_t i = 0; i < k / f.block; i++, to += ls_block_bytes(f))
        for (int row = 0; row < LS_PANEL; row++) {
            const uint8_t *block = from + (size_t)LS_MIN(row, rows - 1) * stride + i * bytes;
            const uint16_t scale = ls_grid_scale(type, block);
            LS_PREFETCH((uintptr_t)block + LS_PANEL * stride);
            memcpy(to + 2 * row, &scale, 2);
            for (int run = 0; run < 8; run++) {
                const ls_grid_run r = ls_read_grid_run(type, grid, block, run);
                LS_FOR(int g = 0; g < 2; g++)
                    to[ls_group_scales_at(f) + (2 * run + g) * LS_PANEL + row] = (uint8_t)r.scales[g];
                LS_FOR(int j = 0; j < 4; j++) {
                    /* -x is ~(x - 1), and no byte borrows because no size is 0. */
                    const uint64_t ones = 0x0101010101010101ull,
                                   negative = ls_has_signs(type) ? r.signs[j] >> 1 & ones : 0;
                    const uint64_t values = (r.sizes[j] - negative) ^ negative * 0xff;
                    uint8_t *quad = to + ls_codes_at(f) + run * ls_run_bytes(f) + 2 * j * LS_SLICE + 4 * row;
                    memcpy(quad, &(uint32_t){(uint32_t)values}, 4);
                    memcpy(quad + LS_SLICE, &(uint32_t){(uint32_t)(values >> 32)}, 4);
                }
            }
        }
}

void ls_expand_panel(int type, const uint8_t *grid, const uint8_t *first_row, size_t stride, int rows, int64_t k,
                     uint8_t *panel) {
    switch (type) {
#define X(name, bytes, unit) \
    case T_##name: expand(T_##name, bytes, grid, first_row, stride, rows, k, panel); break;
        LS_GRIDDED(X)
#undef X
    }
}

float ls_grid_unit(int type) {
#define X(name, bytes, unit) type == T_##name ? unit:
    return LS_GRIDDED(X)
    0;
#undef X
}
