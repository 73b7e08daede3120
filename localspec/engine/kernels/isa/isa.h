/* What an instruction set provides. scalar.c defines the bits, and every other one must equal it. */
#pragma once

#include "grids.h"
#include "maths.h"

enum { LS_SPAN = 128 }; /* positions that share a softmax. The bits depend on it. */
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

/* A few tokens attending, with a range of their heads, to the cells of one span. A query is a head's token. */
typedef struct {
    ls_cache keys, values;
    int tokens, first_head, heads;
    int cells;            /* a multiple of LS_CELLS */
    const int32_t *cell;  /* [cells], in order of position, and LS_CELLS more that will be read next */
    const uint16_t *mask; /* [tokens][cells] halves: -inf, or what to add to the score after the head's slope */
    const uint8_t *sees;  /* [tokens][cells / LS_CELLS]: how many of these cells are unmasked */
    float scale, softcap; /* softcap 0: none */
    const float *slopes;  /* [heads] */
    const float *queries; /* [queries][key size, padded to 8 with zeros] */
    float *out;           /* [queries][value size, padded to 8], zeroed: the values, summed by weight */
    float *totals;        /* [queries], zeroed: the weights' sum */
    float *exponents;     /* [queries]: a weight is exp(score) over this power of two */
    float *scores;        /* scratch, queries * cells */
    float *maxima;        /* scratch, [queries][8] */
    float *rows;          /* scratch, [LS_CELLS][the larger padded size] */
} ls_attention;

enum { LS_MASKED = 0xfc00 }; /* minus infinity as a half */

/* SWISH is x * sigmoid(x * (slope + cubic * x^2)) * up, which covers SiLU and GELU. CLAMPED_SWISH first holds x below
 * `limit`, and up within it, and adds 1 to up. EXP is exp((x - limit) * slope), for x up to `limit`. */
typedef struct {
    enum { LS_SWISH, LS_CLAMPED_SWISH, LS_SIGMOID, LS_TANH, LS_EXP } kind;
    float slope, cubic, limit;
} ls_activation;

/* Panels that are read side by side, a run of each in turn: a core reads much faster from a few places than from one.
 */
typedef struct {
    const uint8_t *first;
    size_t apart;
    int count, ahead; /* bytes to prefetch */
} ls_panels;

enum { LS_COLUMNS = 32 }; /* of a recurrent state, that are updated at once */

/* One token of the delta rule. The correction and the results have a value for each column, the rest for each row. */
typedef struct {
    const float *decays, *key, *correction, *query, *next_key;
    float *out, *recall; /* the new state's products with the query and with the next key */
} ls_update;

enum { LS_GRID_TOKENS = 4, LS_MOST_HELD = 8, LS_MOST_PANELS = 4 };

typedef struct {
    const char *name;
    int held_tokens; /* the most in one call of `multiply` */
    int held_panels; /* `multiply` rounds its count of panels up to a multiple of this, in its work and in `out` */
    /* Round k activations into runs[0], runs[stride], ... */
    void (*quantise)(const ls_format *f, const float *x, int64_t k, ls_run *runs, int stride);
    /* out[panel * tokens + token][row] = row . token. `x` is ls_run[k / 32][tokens], or for float weights
     * float[tokens][k]. */
    void (*multiply)(int type, const ls_panels *panels, int64_t k, const void *x, int tokens, float (*out)[LS_PANEL]);
    /* What `multiply` gives for the expansion of these gridded rows, for up to LS_GRID_TOKENS. May be NULL. */
    void (*grid_rows)(int type, const uint8_t *grid, const uint8_t *first_row, size_t stride, int rows, int64_t k,
                      const ls_run *x, int tokens, float (*out)[LS_PANEL]);
    /* Repack a whole panel from the file's form. May be NULL. */
    void (*pack)(int type, const uint8_t *first_row, size_t stride, int rows, int64_t k, uint8_t *panel);
    /* `pack` and `multiply` in one, for whole panels of quantised rows and one token. May be NULL. */
    void (*multiply_mapped)(int type, const ls_panels *rows, size_t stride, int64_t k, const ls_run *x,
                            float (*out)[LS_PANEL]);
    void (*attend)(const ls_attention *a);
    void (*activate)(const ls_activation *how, const float *x, const float *up, float *out,
                     int64_t n); /* `up` NULL: ones */
    void (*to_halves)(const float *x, uint16_t *halves, int64_t n);
    /* n rows of a state decay and take in a token. With `to` NULL they only recall. */
    void (*update)(const float *from, float *to, int64_t n, int64_t width, const ls_update *u);
} ls_isa;

#define LS_ISA(name) \
    {name, HELD_TOKENS,     HELD_PANELS, quantise, multiply,  grid_rows, \
     pack, multiply_mapped, attend,      activate, to_halves, update}

extern const ls_isa ls_scalar, ls_avx2, ls_avx_vnni, ls_avx512, ls_avx512_vnni, ls_neon, ls_neon_i8mm;

/* The instruction sets of this CPU, fastest first, then NULL. The last is always `ls_scalar`. (cpu.c) */
const ls_isa *ls_isa_at(int index);

/* Repack `rows` (at most 16) rows of k weights. (pack.c) */
void ls_pack_panel(const ls_isa *isa, int type, const uint8_t *first_row, size_t stride, int rows, int64_t k,
                   uint8_t *panel);

/* A block whose largest activation is below this counts as zero, so that 127 / largest is finite. */
#define LS_TINY 1e-30f

LS_INLINE const uint8_t *ls_cache_row(const ls_cache *c, int32_t cell, int query_head) {
    return c->data + (size_t)cell * c->cell_stride + (size_t)(query_head / c->sharing) * c->head_stride;
}

/* A cached row as floats, padded to 8 with zeros. (scalar.c) */
void ls_read_row(const ls_cache *c, const uint8_t *row, float *to);

LS_INLINE float ls_float_at(int type, const void *data, int64_t i) {
    if (type == T_F32) return ls_from_bits(ls_u32((const uint8_t *)data + 4 * i));
    const uint16_t half = ls_u16((const uint8_t *)data + 2 * i);
    return type == T_F16 ? ls_from_half(half) : ls_from_bits((uint32_t)half << 16);
}
