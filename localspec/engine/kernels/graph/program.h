/* A pass compiled into steps. compile.c makes it, and each kind of step has its own file. */
#pragma once

#include "hook.h"

/* A copy of a node, whose sources are copies too, so that the compiler may move its result. */
typedef struct {
    ls_tensor t; /* first: a pointer to either is a pointer to both */
    ls_op op;
    bool done;              /* it needs no step: it is a view, or another step covers it */
    int readers, last_read; /* of its memory, through any view; llama.cpp reading it after the pass counts too */
    void *detail;           /* that an earlier node has left for its step */
} ls_node;

typedef struct ls_step ls_step;
typedef int64_t ls_begin(ls_program *p, ls_step *step); /* runs alone, and returns the count of items */
typedef void ls_item(ls_program *p, const ls_step *step, int64_t item, int thread);
typedef void ls_row(ls_program *p, const ls_step *step, const int64_t at[4], int thread); /* from column at[0] */

struct ls_step {
    ls_begin *begin; /* NULL: `items` is known */
    ls_item *run;
    int64_t items;
    const ls_node *node;
    const ls_tensor *out;        /* the node's, or that of the last node fused with it */
    void *detail;                /* the kind's own, in the program's memory */
    ls_row *row;                 /* of a step that goes through the node's rows */
    const ls_step *next_product; /* the next that reads weights which are known beforehand, or NULL */
    int64_t width;               /* of an item, if it has only a part of a row */
    bool reads_weights;
    bool tracks_cells; /* it runs in a transfer too */
};

enum { LS_VIEWS = 4, LS_ROPE_TABLES = 4, LS_CACHE_FAMILIES = 8 };

struct ls_program {
    ls_job job; /* first, as in ls_node */
    ls_hook *hook;
    bool compiled;
    size_t token_bytes; /* in all the caches, or 0 if they cannot be moved */
    ls_node *nodes;
    ls_step *steps;
    int node_count, step_count, at;
    ls_scratch node_memory, step_memory;
    void *allocations; /* a list of what `ls_allocate` gave out */
    struct {
        const char *name;
        ls_op op;
    } known[256]; /* by ggml's number */

    /* While compiling */
    struct {
        uint8_t *data;
        size_t bytes;
        int busy_until;
    } spare; /* for results that are computed early */
    struct {
        const ls_tensor *rope;
        float *table;
    } tables[LS_ROPE_TABLES];
    struct {
        const ls_tensor *cells;
        ls_record *leader;
    } families[LS_CACHE_FAMILIES];
    int table_count, family_count, view_count;

    /* While running */
    struct ls_view {
        const ls_tensor *mask;
        const ls_record *record;
        struct ls_tile *tiles;
        int count, room;
    } views[LS_VIEWS];
    ls_scratch lists, activations, partials, foreign;
};

/* compile.c. A failure is reported to the hook, and leaves a program that does nothing. */
void ls_compile(ls_program *p, ls_tensor **nodes, int count);
ls_op ls_op_of(ls_program *p, const ls_tensor *t);
void ls_free_program(ls_program *p);
void *ls_allocate(ls_program *p, size_t bytes); /* zeroed, until the next compilation; NULL if out of memory */
ls_step *ls_add_step(ls_program *p, const ls_node *node, ls_step step);
ls_node *ls_node_of(const ls_program *p, const ls_tensor *t);      /* NULL for a leaf */
ls_node *ls_next_node(const ls_program *p, const ls_node *node);   /* that needs a step, or NULL */
ls_node *ls_sole_reader(const ls_program *p, const ls_node *node); /* if nothing else reads it and it follows at once */
bool ls_may_overwrite(const ls_tensor *out, const ls_tensor *in);  /* element by element: they coincide or lie apart */

/* run.c */
void ls_run_program(ls_program *p);
void ls_compile_foreign(ls_program *p, ls_node *node);

/* profile.c: from now on, time counts for this step. No items: for its beginning. No step: for none. */
void ls_profile_step(const ls_program *p, const ls_step *step, int64_t items);

/* Each adds the steps for a node, and for those that it fuses with it, or returns false and changes nothing. */
bool ls_compile_product(ls_program *p, ls_node *node);   /* product.c */
bool ls_compile_attention(ls_program *p, ls_node *node); /* attention.c */
bool ls_compile_rope(ls_program *p, ls_node *node);      /* rope.c */
bool ls_compile_recurrent(ls_program *p, ls_node *node); /* recurrent.c */
bool ls_compile_delta(ls_program *p, ls_node *node);     /* delta.c */
bool ls_compile_copies(ls_program *p, ls_node *node);    /* copies.c */
bool ls_compile_rows(ls_program *p, ls_node *node);      /* rows.c */

/* product.c */
void ls_foresee_product(const ls_program *p, const ls_step *step, int thread, int threads, ls_forecast *next);

/* recurrent.c */
enum { LS_MOST_TAPS = 16 };
void ls_find_decays(const ls_program *p, const float *rates, int64_t count, float step, float *decays, int64_t n);
float *ls_state_after(const ls_tensor *node, const ls_tensor *x, int64_t item, int64_t token, int64_t size);
float *ls_output_of(const ls_tensor *node, const ls_tensor *x, int64_t head, int64_t token, int64_t sequence);

/* rows.c */
ls_step *ls_add_rows(ls_program *p, const ls_node *node, ls_row *row, void *detail);
ls_row ls_normalise;
bool ls_activation_of(const ls_node *node, ls_activation *how);
bool ls_can_set_rows(ls_program *p, const ls_node *node);
uint8_t *ls_row_to_set(const ls_tensor *set_rows, const int64_t at[4]); /* NULL if its index is out of range */
void ls_write_row(const ls_hook *hook, int type, const float *from, void *to, int64_t n);

/* cells.c: a few tokens that follow each other, and the cells that any of them sees, in order of position. */
typedef struct ls_tile {
    int64_t slice, first_token;
    int tokens, spans, widest_span;
    int32_t *span_starts; /* [spans + 1], multiples of LS_CELLS */
    int32_t *cells;       /* with LS_CELLS more after the last span, to prefetch */
    uint16_t *masks;      /* [span][token][its cells] */
    uint8_t *sees;        /* [span][token][its cells / LS_CELLS] */
    ls_scratch memory;
} ls_tile;

enum { LS_QUERIES, LS_KEYS, LS_VALUES, LS_MASK, LS_SINKS, LS_CELL_LIST }; /* the sources of attention */

bool ls_writes_cache(const ls_tensor *set_rows);
void ls_track_write(ls_program *p, const ls_node *set_rows);
struct ls_view *ls_view_for(ls_program *p, const ls_node *attention);
void ls_free_view(struct ls_view *view);
size_t ls_count_token_bytes(ls_program *p);
void ls_move_cells(ls_program *p);

LS_INLINE void ls_fetch(const void *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64) LS_PREFETCH_FAR((uintptr_t)start + at);
}

LS_INLINE void *ls_row_at(const ls_tensor *t, int64_t i1, int64_t i2, int64_t i3) {
    return (uint8_t *)t->data + (size_t)i1 * t->nb[1] + (size_t)i2 * t->nb[2] + (size_t)i3 * t->nb[3];
}

LS_INLINE int64_t ls_rows(const ls_tensor *t) { return t->ne[1] * t->ne[2] * t->ne[3]; }
LS_INLINE bool ls_is_empty(const ls_tensor *t) { return !t->ne[0] || !ls_rows(t); }
LS_INLINE bool ls_has_float_rows(const ls_tensor *t) {
    return t->type == T_F32 && (t->nb[0] == sizeof(float) || t->ne[0] == 1);
}
LS_INLINE bool ls_same_shape(const ls_tensor *a, const ls_tensor *b) { return !memcmp(a->ne, b->ne, sizeof a->ne); }
LS_INLINE const ls_tensor *ls_root(const ls_tensor *t) { return t->view_src ? t->view_src : t; }
LS_INLINE float ls_param(const ls_tensor *t, int index) { return ls_from_bits((uint32_t)t->op_params[index]); }
LS_INLINE size_t ls_row_bytes(const ls_type *type, int64_t n) { return (size_t)(n / type->block) * type->block_bytes; }

/* The row of `t` that meets row `at` of a larger tensor. */
LS_INLINE void *ls_repeated_row(const ls_tensor *t, const int64_t at[4]) {
    return ls_row_at(t, at[1] < t->ne[1] ? at[1] : at[1] % t->ne[1], at[2] < t->ne[2] ? at[2] : at[2] % t->ne[2],
                     at[3] < t->ne[3] ? at[3] : at[3] % t->ne[3]);
}
