/* The state behind one llama.cpp context, and what its operations share. */
#pragma once

#include "isa.h"

enum { LS_THREAD_LIMIT = 256 };
enum { LS_FAILED_MEMORY = 1, LS_FAILED_LOCK = 2 };
enum { LS_REPACK = 1, LS_LOCK = 2, LS_SPARE_BIG = 4, LS_GRIDS = 8 }; /* options of ls_hook_new */

/* What we remember of a tensor that outlives graphs: a weight's panels, or a cache's order of writing. */
typedef struct {
    const ls_tensor *tensor;
    uint8_t *panels;
    uint64_t claimed, packed; /* panels taken by a thread, and finished */
    uint64_t *written;        /* for each cell of a cache, the hook's clock when it was last written */
} ls_record;

/* Kept in a rewritten node's parameters, after ggml's own. */
typedef struct {
    uint64_t ticket; /* new for every run of every node */
    ls_record *record;
    int32_t op; /* what the node was */
    float scale, max_bias, softcap;
} ls_note;

typedef struct {
    void *allocation;
    size_t bytes;
} ls_scratch;

/* One thread's own memory. Only `queue` is touched by others, so it has a cache line to itself. */
typedef struct {
    uint8_t padding_before[128];
    uint64_t queue; /* ticket << 32 | items taken from this thread's share */
    uint8_t padding_after[128];
    ls_scratch rows, activations, panel, view, attention;
    struct {
        uint64_t graph;
        const ls_tensor *source;
        int type, tokens;
        const float *x[LS_TILE];
    } prepared; /* what `activations` holds */
    struct {
        uint64_t graph;
        const ls_tensor *source;
        const void *mask;
        int64_t slice;
        int tokens, cells;
    } viewed; /* what `view` holds */
} ls_thread;

typedef struct ls_slab {
    struct ls_slab *next;
    uint8_t *pages;
    size_t bytes, used;
} ls_slab;

/* The output head, and the rows of it that a draft model keeps. */
typedef struct {
    const ls_tensor *weights;
    ls_record *record; /* NULL unless it is repacked */
    uint8_t *rows;     /* the kept ones side by side, in panels if it is repacked */
    int32_t *ids;      /* of those rows */
    size_t bytes;
    int64_t count, capacity;
    bool trimmed;     /* whether passes compute only the kept rows */
    uint64_t cleared; /* the ticket of the last product whose gaps are filled */
} ls_head;

typedef struct {
    const ls_engine *engine;
    const ls_isa *isa;
    int options;
    int32_t custom_op;
    uint8_t custom_params[LS_CUSTOM_BYTES];
    uint64_t ticket, clock;
    uint64_t graph; /* counts graph runs, so that threads know when what they prepared is stale */
    bool computed;  /* since the last node was offered */
    uint64_t failures;
    const ls_tensor *final_norm; /* of the last graph: the input of the output head */
    ls_record **records; /* an open hash table */
    size_t record_slots, record_count;
    ls_slab *slabs;
    ls_head head;
    ls_thread threads[LS_THREAD_LIMIT];
} ls_hook;

/* One thread's part in one node. */
typedef struct {
    ls_hook *hook;
    ls_thread *self;
    ls_tensor *node;
    ls_note note;
    int index, threads;
    int visited; /* shares that this thread has found empty */
} ls_job;

/* work.c */
bool ls_next_item(ls_job *job, int64_t items, int64_t *item);
void *ls_reserve(ls_hook *hook, ls_scratch *scratch, size_t bytes); /* 64-byte aligned; NULL if out of memory */
void ls_fail(ls_hook *hook, uint64_t failure);

/* records.c */
ls_record *ls_record_of(ls_hook *hook, const ls_tensor *tensor, bool create);
ls_record *ls_panels_for(ls_hook *hook, const ls_tensor *weights); /* NULL if they stay as they are */
void ls_finish_packing(ls_hook *hook, ls_record *record);
void ls_note_cache_write(ls_hook *hook, const ls_tensor *set_rows);
void ls_free_records(ls_hook *hook);

/* head.c */
bool ls_is_head(const ls_tensor *weights);
void ls_free_head(ls_head *head);
LS_API bool ls_head_reserve(ls_hook *hook, int64_t width, int64_t capacity);
LS_API bool ls_head_keep(ls_hook *hook, int64_t place, int32_t id);
LS_API void ls_head_trim(ls_hook *hook, bool on);

/* matmul.c, attention.c */
bool ls_can_multiply(const ls_hook *hook, const ls_tensor *node);
void ls_multiply(ls_job *job);
bool ls_can_attend(const ls_hook *hook, const ls_tensor *node);
void ls_attend(ls_job *job);

/* likeliest.c */
LS_API void ls_likeliest(const float *logits, int rows, int32_t size, int count, float reach, int32_t *ids, float *chances);

/* hook.c: the library's interface */
LS_API const char *ls_isa_name(int index);
LS_API bool ls_repacks(int type);
LS_API bool ls_expands(int type);
LS_API bool ls_layout_matches(const ls_tensor *probe, const ls_tensor *source, const void *data);
LS_API ls_hook *ls_hook_new(const ls_engine *engine, int isa_index, int options);
LS_API bool ls_hook_adopt(ls_hook *hook, const ls_tensor *custom);
LS_API void ls_hook_free(ls_hook *hook);
LS_API int ls_hook_take_failures(ls_hook *hook);
LS_API const float *ls_final_states(const ls_hook *hook, int64_t rows, int64_t width);
LS_API bool ls_offer(ls_tensor *node, bool ask, void *hook);
LS_API void ls_compute(ls_tensor *node, int index, int threads, void *hook);
LS_API bool ls_flag_is_set(void *flag);
LS_API uint64_t ls_read_memory(const uint8_t *start, size_t bytes, size_t ahead);
