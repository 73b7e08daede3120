/* The state behind one llama.cpp context, and the library's interface. */
#pragma once

#include "isa/isa.h"
#include "os/pool.h"

/* What Python hears of. Failures are cleared by the asking; the last three last as long as the hook. */
enum {
    LS_FAILED_MEMORY = 1,
    LS_FAILED_LOCK = 2,
    LS_CANCELLED = 4,
    LS_FAILED_OTHER = 8,
    LS_DECLINED = 16,
    LS_NOT_PORTABLE = 32,
    LS_FOREIGN = 64
};
/* Options of ls_hook_new. Without tiles, ggml multiplies. Beside a GPU we see a graph in parts, so any node may
 * have a reader that we do not know of. */
enum { LS_REPACK = 1, LS_LOCK = 2, LS_TILES = 4, LS_BESIDE_GPU = 8 };

typedef struct {
    void *allocation;
    size_t bytes;
} ls_scratch;

/* What we remember of a tensor that outlives graphs: a weight's panels, or what a cache's cells hold. */
typedef struct ls_record {
    const ls_tensor *tensor;
    uint8_t *panels;
    struct ls_record *leader;     /* the first cache that shares its cell numbers: only that one has the rest */
    int32_t *positions, *parents; /* of each cell; a parent is the cell of the token before, or -1 */
    int32_t *fresh;               /* the cell of each token of this pass */
    int64_t fresh_count;
    bool placed; /* whether the fresh cells have their positions yet */
    float *log;  /* of a recurrent state: see delta.c */
    int64_t logged, key_size;
} ls_record;

typedef struct ls_slab {
    struct ls_slab *next;
    uint8_t *pages;
    size_t bytes, used;
} ls_slab;

/* The output matrix, and the rows of it that a draft model keeps. */
typedef struct {
    const ls_tensor *weights;
    const uint8_t *panels; /* NULL unless it is repacked */
    uint8_t *rows;         /* the kept ones side by side, in panels if it is repacked */
    int32_t *ids;          /* of those rows */
    size_t bytes;
    int64_t count, capacity;
    bool trimmed; /* whether passes compute only the kept rows */
} ls_kept;

/* While `rows` is set, a pass computes nothing and moves cached tokens in or out (cells.c). */
typedef struct {
    uint8_t *rows;
    int64_t start, stop, length;
    bool out;
} ls_transfer;

typedef struct ls_program ls_program;

typedef struct {
    const ls_engine *engine;
    const ls_isa *isa;
    int options, threads;
    bool padded;    /* the pass has two tokens, and nothing is wanted of the second */
    bool far_ahead; /* how weights are read: see `measure` in product.c */
    int32_t custom_op;
    uint8_t custom_params[LS_CUSTOM_BYTES];
    uint64_t reports;
    const uint64_t *cancel;  /* while it is set, passes stop before their next step */
    void (*alongside)(void); /* as in ls_job */

    ls_tensor **offered; /* the nodes of the graph that llama.cpp is about to run */
    size_t offered_count, offered_room;
    bool has_trigger;
    uint32_t serial; /* of the graph that `program` is compiled from */
    ls_program *program;

    const ls_tensor *final_norm; /* of the last graph: the input of the output matrix */
    ls_record **records;         /* an open hash table */
    size_t record_slots, record_count;
    ls_slab *slabs;
    ls_kept kept;
    ls_transfer transfer;
    ls_scratch own[LS_THREAD_LIMIT]; /* each thread's, for the length of an item */
} ls_hook;

/* records.c */
void *ls_reserve(ls_hook *hook, ls_scratch *scratch, size_t bytes); /* 64-byte aligned; NULL if out of memory */
void ls_report(ls_hook *hook, uint64_t what);
ls_record *ls_record_of(ls_hook *hook, const ls_tensor *tensor, bool create);
bool ls_is_packable(const ls_hook *hook, const ls_tensor *weights);
const uint8_t *ls_panels_of(ls_hook *hook,
                            const ls_tensor *weights); /* repacks them once; NULL if they stay as they are */
void ls_free_records(ls_hook *hook);
LS_API uint64_t ls_packed_bytes(void); /* of all files so far, to show progress */

/* kept_rows.c */
bool ls_is_output_matrix(const ls_tensor *weights);
void ls_free_kept(ls_kept *kept);
LS_API bool ls_kept_reserve(ls_hook *hook, int64_t width, int64_t capacity);
LS_API bool ls_kept_add(ls_hook *hook, int64_t place, int32_t id);
LS_API void ls_kept_use(ls_hook *hook, bool on);

/* cells.c */
LS_API size_t ls_token_bytes(ls_hook *hook);
LS_API void ls_hook_transfer(ls_hook *hook, uint8_t *rows, int64_t start, int64_t stop, int64_t length, bool out);

/* delta.c */
LS_API void ls_settle_states(ls_hook *hook, int64_t rejected);

/* compile.c */
LS_API const char *ls_op_name(int op); /* NULL past the last */

/* profile.c */
LS_API void ls_profile_into(void *table, int64_t widest, const ls_hook *target);

/* logits.c */
LS_API void ls_likeliest(const float *logits, int rows, int32_t size, int count, float reach, bool of_all, int32_t *ids,
                         float *chances);
LS_API void ls_weigh(const float *scores, int64_t count, float top, float factor, float *weights);
LS_API void ls_sums(const float *values, int64_t count, int64_t width, double *sums);
LS_API void ls_logs(double *values, int64_t count);

/* hook.c */
LS_API const char *ls_isa_name(int index);
LS_API bool ls_repacks(int type);
LS_API bool ls_expands(int type);
LS_API bool ls_layout_matches(const ls_tensor *probe, const ls_tensor *source, const void *data, size_t tensor_bytes);
LS_API ls_hook *ls_hook_new(const ls_engine *engine, int isa_index, int options);
LS_API bool ls_hook_adopt(ls_hook *hook, const ls_tensor *custom);
LS_API void ls_hook_free(ls_hook *hook);
LS_API void ls_hook_prepare(ls_hook *hook, int threads, bool far_ahead, const uint64_t *cancel,
                            void (*alongside)(void));
LS_API void ls_hook_pad(ls_hook *hook, bool on);
LS_API int ls_hook_reports(ls_hook *hook);
LS_API const float *ls_final_states(const ls_hook *hook, int64_t rows, int64_t width);
LS_API bool ls_offer(ls_tensor *node, bool ask, void *hook);
LS_API void ls_compute(ls_tensor *node, int index, int threads, void *hook);
LS_API void ls_run_nodes(ls_hook *hook, ls_tensor **nodes, int count);
LS_API bool ls_flag_is_set(void *flag);
LS_API uint64_t ls_read_memory(const uint8_t *start, size_t bytes, size_t streams, size_t ahead);
