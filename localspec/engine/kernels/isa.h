/* What an instruction set provides. scalar.c defines the bits, and every other one must equal it. */
#pragma once

#include "grids.h"

enum { LS_TILE = 32 };  /* the most tokens in one call */
enum { LS_CELLS = 16 }; /* attention works on this many cache cells at a time */

/* 32 activations of one token, rounded to 8 bits. `start` and `sums` are the instruction set's own. */
typedef struct {
    int8_t values[LS_RUN];
    int32_t start[2]; /* what each half's sum starts from, to cancel the codes' zero */
    int32_t sums;     /* of the values, for the floors */
    float scale;      /* of the whole block */
} ls_run;

/* Cached keys or values: the row of a cell and head is at data + cell * cell_stride + head * head_stride. */
typedef struct {
    const uint8_t *data;
    size_t cell_stride, head_stride;
    int type, size;
    int sharing; /* query heads for each head here */
    void (*to_float)(const void *from, float *to, int64_t n);
} ls_cache;

/* A few tokens attending, with a range of their heads, to a list of cells. */
typedef struct {
    ls_cache keys, values;
    int tokens, first_head, heads;
    int cells;            /* a multiple of LS_CELLS */
    const int32_t *cell;  /* [cells], oldest first */
    const float *mask;    /* [tokens][cells]: -inf, or what to add to the score after the head's slope */
    const uint8_t *sees;  /* [tokens][cells / LS_CELLS]: how many of these cells are unmasked */
    float scale, softcap; /* softcap 0: none */
    const float *slopes;  /* [heads] */
    const float *sinks;   /* [heads], or NULL */
    const float *queries; /* [heads][tokens][key size, padded to 8 with zeros] */
    float *out;           /* [heads][tokens][value size, padded to 8], zeroed */
    float *scores;        /* scratch, heads * tokens * cells */
    float *totals;        /* scratch, [heads][tokens][8] */
    float *rows;          /* scratch, [LS_CELLS][the larger padded size] */
} ls_attention;

typedef struct {
    const char *name;
    /* Round k activations into runs[0], runs[stride], ... */
    void (*quantise)(const ls_format *f, const float *x, int64_t k, ls_run *runs, int stride);
    /* out[token][row] = panel row . token, from runs[k / 32][tokens], or for float weights from x[token]. */
    void (*multiply)(int type, const uint8_t *panel, int64_t k, const ls_run *runs, const float *const *x,
                     int tokens, float (*out)[LS_PANEL]);
    void (*attend)(const ls_attention *a);
    /* What `multiply` gives for one token and the expansion of one gridded row. May be NULL. */
    float (*grid_dot)(int type, const uint8_t *grid, const uint8_t *row, int64_t k, const ls_run *runs);
} ls_isa;

extern const ls_isa ls_scalar, ls_avx2, ls_avx_vnni, ls_avx512, ls_avx512_vnni, ls_neon;

/* The instruction sets of this CPU, fastest first, then NULL. The last is always `ls_scalar`. (cpu.c) */
const ls_isa *ls_isa_at(int index);

/* A block whose largest activation is below this counts as zero, so that 127 / largest is finite. */
#define LS_TINY 1e-30f

/* exp(x) for x <= 0 is 2^n * p(r), where x = n ln 2 + r and p is the Taylor series; below LS_EXP_FLOOR, 0. */
#define LS_EXP_FLOOR -60.0f
#define LS_LOG2_E 0x1.715476p+0f
#define LS_LN2_HIGH 0x1.62e4p-1f
#define LS_LN2_LOW 0x1.7f7d1cp-20f
#define LS_ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */
static const float ls_exp_series[7] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};

LS_INLINE const uint8_t *ls_cache_row(const ls_cache *c, int32_t cell, int query_head) {
    return c->data + (size_t)cell * c->cell_stride + (size_t)(query_head / c->sharing) * c->head_stride;
}

/* A cached row as floats, padded to 8 with zeros. (scalar.c) */
void ls_read_row(const ls_cache *c, const uint8_t *row, float *to);
