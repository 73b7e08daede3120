/* One description for every weight type that we repack, and the layout that it is repacked into.
 *
 * A quantised weight is   scale * group_scale * value(code)  +  floor * group_floor,
 * where scale and floor are floats that hold for a block, and the other three are small integers.
 * Types with blocks of 32 have no group scales: both count as 1.
 *
 * A panel is 16 matrix rows, stored block after block. Within a block every field holds all 16 rows
 * side by side, so that a vector lane is an output row and no kernel ever sums across lanes:
 *   scale | floor | group scales | group floors | codes, in runs of 32 weights
 * A run is eight quads of four codes. Its codes are cut into a low and a high bit plane. A plane of b
 * bits has b slices of 64 bytes (16 rows of 4 bytes), and quad j lies in slice j % b at bit j / b * b.
 * Six bits, which would take long to join from two planes, lie four quads to three slices: three in the low
 * bits, and the fourth as (first >> 2 ^ second >> 4 ^ third >> 6) of the slices' 32-bit words.
 * A float panel is simply transposed: 16 rows of column 0, then of column 1, and so on.
 */
#pragma once

#include "graph/ggml_abi.h"

enum { LS_PANEL = 16, LS_RUN = 32, LS_SLICE = 64 };
enum { FLOOR_NONE, FLOOR_PLAIN, FLOOR_BYTES, FLOOR_NIBBLES }; /* NIBBLES: in the group scale's high half */
enum { TABLE_NONE, TABLE_IQ4, TABLE_FP4 };

typedef struct {
    int type;
    int block;     /* weights that share a float scale; 1 for float types */
    int bytes;     /* of one block in the GGUF */
    int group;     /* weights that share an integer scale */
    int low, high; /* bits in each plane */
    int zero;      /* value(code) = table[code] - zero */
    int floor;
    int table;
} ls_format;

// clang-format off
/*    name    block bytes group low high zero floor          table */
#define LS_QUANTISED(X)                                           \
    X(Q4_0,   32,   18,   32,   4,  0,   8,   FLOOR_NONE,    TABLE_NONE) \
    X(Q4_1,   32,   20,   32,   4,  0,   0,   FLOOR_PLAIN,   TABLE_NONE) \
    X(Q5_0,   32,   22,   32,   4,  1,   16,  FLOOR_NONE,    TABLE_NONE) \
    X(Q5_1,   32,   24,   32,   4,  1,   0,   FLOOR_PLAIN,   TABLE_NONE) \
    X(Q8_0,   32,   34,   32,   8,  0,   128, FLOOR_NONE,    TABLE_NONE) \
    X(IQ4_NL, 32,   18,   32,   4,  0,   128, FLOOR_NONE,    TABLE_IQ4)  \
    X(MXFP4,  32,   17,   32,   4,  0,   12,  FLOOR_NONE,    TABLE_FP4)  \
    X(Q2_K,   256,  84,   16,   2,  0,   0,   FLOOR_NIBBLES, TABLE_NONE) \
    X(Q3_K,   256,  110,  16,   2,  1,   4,   FLOOR_NONE,    TABLE_NONE) \
    X(Q4_K,   256,  144,  32,   4,  0,   0,   FLOOR_BYTES,   TABLE_NONE) \
    X(Q5_K,   256,  176,  32,   4,  1,   0,   FLOOR_BYTES,   TABLE_NONE) \
    X(Q6_K,   256,  210,  16,   6,  0,   32,  FLOOR_NONE,    TABLE_NONE) \
    X(IQ4_XS, 256,  136,  32,   4,  0,   128, FLOOR_NONE,    TABLE_IQ4)

#define LS_EXPANDED(X) X(EXPANDED, 256, 0, 16, 8, 0, 128, FLOOR_NONE, TABLE_NONE)

#define LS_FLOATS(X) X(F32, 1, 4, 0, 0, 0, 0, 0, 0) X(F16, 1, 2, 0, 0, 0, 0, 0, 0) X(BF16, 1, 2, 0, 0, 0, 0, 0, 0)

// clang-format on
#define LS_FORMAT(name, ...) ((ls_format){T_##name, __VA_ARGS__})

/* Each table holds value + zero. */
static const uint8_t ls_tables[3][16] = {
    [TABLE_IQ4] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
    [TABLE_FP4] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
};

LS_INLINE bool ls_is_float(ls_format f) { return f.block == 1; }
LS_INLINE bool ls_is_grouped(ls_format f) { return f.block > LS_RUN; }
LS_INLINE int ls_groups(ls_format f) { return ls_is_grouped(f) ? f.block / f.group : 0; }

/* Byte offsets within one block of a panel. MXFP4's scale is a bare 8-bit exponent; the others are halves. */
LS_INLINE int ls_scale_bytes(ls_format f) { return f.table == TABLE_FP4 ? 1 : 2; }
LS_INLINE int ls_floor_at(ls_format f) { return LS_PANEL * ls_scale_bytes(f); }
LS_INLINE int ls_group_scales_at(ls_format f) { return ls_floor_at(f) + (f.floor ? LS_PANEL * 2 : 0); }
LS_INLINE int ls_group_floors_at(ls_format f) { return ls_group_scales_at(f) + LS_PANEL * ls_groups(f); }
LS_INLINE int ls_codes_at(ls_format f) {
    return ls_group_floors_at(f) + (f.floor == FLOOR_BYTES ? LS_PANEL * ls_groups(f) : 0);
}
LS_INLINE int ls_run_bytes(ls_format f) { return (f.low + f.high) * LS_SLICE; }
LS_INLINE int ls_block_bytes(ls_format f) {
    return ls_is_float(f) ? LS_PANEL * f.bytes : ls_codes_at(f) + f.block / LS_RUN * ls_run_bytes(f);
}
LS_INLINE size_t ls_panel_bytes(ls_format f, int64_t k) { return (size_t)(k / f.block) * (size_t)ls_block_bytes(f); }

/* The tile loop goes a run at a time: 32 weights of each row, or LS_FLOAT_RUN floats. */
enum { LS_FLOAT_RUN = 8 };
LS_INLINE int ls_runs(ls_format f) { return f.block / LS_RUN; }
LS_INLINE int ls_read_per_run(ls_format f) {
    return ls_is_float(f) ? LS_FLOAT_RUN * ls_block_bytes(f) : ls_block_bytes(f) / ls_runs(f);
}

/* pack.c */
const ls_format *ls_format_of(int type);                                /* NULL for a type that we do not repack */
void ls_unpack_row(int type, const uint8_t *row, float *to, int64_t n); /* from the file's form of any type here */
bool ls_can_round_to(int type);
void ls_round_row(int type, const float *from, uint8_t *to, int64_t n);
