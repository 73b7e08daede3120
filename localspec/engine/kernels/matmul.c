/* Matrix products, plain and mixture-of-experts: cuts them into (tile of tokens, panel of rows) items.
 *
 * Repacked and gridded weights go to the instruction set's tile loop. Anything else goes to ggml's own dot
 * product, one row and one token at a time, which is as independent of the batch but shares no work.
 * Of a trimmed output head (head.c) only the kept rows are multiplied, by the same code.
 */
#include <math.h>

#include "hook.h"

enum { ITEM_BYTES = 16 << 10 }; /* of weights: enough to hide the cost of taking an item */

typedef struct {
    int64_t matrix; /* an expert, or ne[2] * i3 + i2 of a batched product */
    int tokens;
    const float *x[LS_TILE];
    float *out[LS_TILE];
} token_tile;

static size_t row_bytes(const ls_type *type, int64_t k) { return (size_t)(k / type->block) * type->block_bytes; }

bool ls_can_multiply(const ls_hook *hook, const ls_tensor *node) {
    const ls_tensor *w = node->src[0], *x = node->src[1];
    if (w->type >= LS_TYPE_LIMIT || x->type != T_F32 || node->type != T_F32 || !w->ne[0]) return false;
    if (node->op == hook->engine->op_mul_mat && node->op_params[1]) return false; /* a Hadamard transform */
    if (hook->options & LS_SPARE_BIG && node->ne[0] >= 32 && node->ne[1] >= 32 && w->ne[0] >= 32) return false;
    const ls_type *type = &hook->engine->types[w->type];
    return type->dot && hook->engine->types[type->dot_type].from_float && w->nb[0] == type->block_bytes &&
           x->nb[0] == sizeof(float) && node->nb[0] == sizeof(float);
}

static void *element(const ls_tensor *t, int64_t i1, int64_t i2, int64_t i3) {
    return (uint8_t *)t->data + (size_t)i1 * t->nb[1] + (size_t)i2 * t->nb[2] + (size_t)i3 * t->nb[3];
}

/* `*open` is the matrix's unfilled tile, or -1. */
static void add_token(token_tile *tiles, int64_t *count, int64_t *open, int limit, int64_t matrix, const float *x, float *out) {
    if (*open < 0 || tiles[*open].tokens == limit || tiles[*open].matrix != matrix) {
        *open = (*count)++;
        tiles[*open].matrix = matrix;
        tiles[*open].tokens = 0;
    }
    token_tile *tile = tiles + *open;
    tile->x[tile->tokens] = x;
    tile->out[tile->tokens++] = out;
}

/* Group the tokens by the matrix that they meet. Every thread makes the same list. */
static token_tile *list_tiles(const ls_job *job, int64_t *count) {
    const ls_tensor *node = job->node, *w = node->src[0], *x = node->src[1], *ids = node->src[2];
    const int64_t tokens = node->ne[1] * node->ne[2] * node->ne[3], matrices = w->ne[2] * w->ne[3];
    const bool experts = job->note.op == job->hook->engine->op_mul_mat_id;
    const int limit = (int)(experts ? LS_TILE : LS_CEIL(node->ne[1], LS_CEIL(node->ne[1], LS_TILE))); /* even tiles */
    const size_t most = (size_t)(tokens / limit + LS_MIN(matrices, tokens));
    token_tile *tiles = ls_reserve(job->hook, &job->self->rows, most * sizeof *tiles + (size_t)matrices * sizeof(int64_t));
    if (!tiles) return NULL;
    int64_t *open = (int64_t *)(tiles + most);
    for (int64_t i = 0; i < matrices; i++) open[i] = -1;
    *count = 0;
    for (int64_t i3 = 0; i3 < node->ne[3]; i3++)
        for (int64_t i2 = 0; i2 < node->ne[2]; i2++)
            for (int64_t i1 = 0; i1 < node->ne[1]; i1++) {
                const int64_t matrix = experts ? *(const int32_t *)((const uint8_t *)element(ids, i2, 0, 0) + (size_t)i1 * ids->nb[0])
                                               : i3 / (x->ne[3] / w->ne[3]) * w->ne[2] + i2 / (x->ne[2] / w->ne[2]);
                float *out = element(node, i1, i2, i3);
                if (matrix < 0 || matrix >= matrices) memset(out, 0, (size_t)node->ne[0] * sizeof(float));
                else add_token(tiles, count, open + matrix, limit, matrix, element(x, i1 % x->ne[1], i2, i3), out);
            }
    return tiles;
}

/* The tile's activations in the form that the weights want. Each thread converts for itself, which needs no
 * barrier, and keeps the result: the query, key and value products all start from the same activations. */
static void *prepare(const ls_job *job, const token_tile *tile, const ls_format *f) {
    const ls_tensor *w = job->node->src[0], *x = job->node->src[1];
    const ls_type *dot_type = &job->hook->engine->types[job->hook->engine->types[w->type].dot_type];
    const size_t token_bytes = f ? (size_t)w->ne[0] / LS_RUN * sizeof(ls_run) : row_bytes(dot_type, w->ne[0]);
    const size_t list_bytes = (size_t)tile->tokens * sizeof *tile->x;
    const int type = f ? f->type : -1 - w->type;
    ls_thread *self = job->self;
    uint8_t *data = ls_reserve(job->hook, &self->activations, (size_t)tile->tokens * token_bytes);
    if (!data) return self->prepared.source = NULL, NULL;
    if (self->prepared.graph == job->hook->graph && self->prepared.source == x && self->prepared.type == type &&
        self->prepared.tokens == tile->tokens && !memcmp(self->prepared.x, tile->x, list_bytes))
        return data;
    for (int t = 0; t < tile->tokens; t++) {
        if (f) job->hook->isa->quantise(f, tile->x[t], w->ne[0], (ls_run *)data + t, tile->tokens);
        else dot_type->from_float(tile->x[t], data + (size_t)t * token_bytes, w->ne[0]);
    }
    self->prepared.graph = job->hook->graph;
    self->prepared.source = x;
    self->prepared.type = type;
    self->prepared.tokens = tile->tokens;
    memcpy(self->prepared.x, tile->x, list_bytes);
    return data;
}

typedef float panel_sums[LS_PANEL]; /* of one token */

static bool multiply_gridded(const ls_job *job, int tokens, const ls_run *runs, const uint8_t *first, int rows, panel_sums *sums) {
    const ls_tensor *w = job->node->src[0];
    const ls_isa *isa = job->hook->isa;
    const uint8_t *grid = job->hook->engine->types[w->type].grid;
    if (tokens == 1 && isa->grid_dot) {
        for (int i = 0; i < rows; i++) sums[0][i] = isa->grid_dot(w->type, grid, first + (size_t)i * w->nb[1], w->ne[0], runs);
    } else {
        uint8_t *panel = ls_reserve(job->hook, &job->self->panel, ls_panel_bytes(*ls_format_of(T_EXPANDED), w->ne[0]));
        if (!panel) return false;
        ls_expand_panel(w->type, grid, first, w->nb[1], rows, w->ne[0], panel);
        isa->multiply(T_EXPANDED, panel, w->ne[0], runs, NULL, tokens, sums);
    }
    const float unit = ls_grid_unit(w->type);
    for (int t = 0; t < tokens; t++)
        for (int i = 0; i < rows; i++) sums[t][i] *= unit;
    return true;
}

static void multiply_in_place(const ls_job *job, int tokens, const uint8_t *x, const uint8_t *first, int rows, panel_sums *sums) {
    const ls_tensor *w = job->node->src[0];
    const ls_type *type = &job->hook->engine->types[w->type];
    const size_t token_bytes = row_bytes(&job->hook->engine->types[type->dot_type], w->ne[0]);
    for (int t = 0; t < tokens; t++, x += token_bytes)
        for (int i = 0; i < rows; i++) type->dot((int)w->ne[0], sums[t] + i, 0, first + (size_t)i * w->nb[1], 0, x, 0, 1);
}

/* Another core often read these lines last. Fetched now, they do not stall the taking of the next item. */
static void claim_output(const token_tile *tile, int64_t row) {
    for (int t = 0; t < tile->tokens; t++) LS_PREFETCH_TO_WRITE((uintptr_t)(tile->out[t] + row) + sizeof(panel_sums) - 1);
}

/* `ids`, if any, says where each row belongs. */
static void store(const token_tile *tile, const int32_t *ids, int64_t row, int rows, panel_sums *sums) {
    for (int t = 0; t < tile->tokens; t++) {
        if (ids) for (int i = 0; i < rows; i++) tile->out[t][ids[row + i]] = sums[t][i];
        else if (rows == LS_PANEL) memcpy(tile->out[t] + row, sums[t], sizeof sums[t]);
        else memcpy(tile->out[t] + row, sums[t], (size_t)rows * sizeof(float));
    }
}

/* One thread sets all of a trimmed head's logits to minus infinity before any thread stores the kept ones. */
static void clear_logits(const ls_job *job, const token_tile *tiles, int64_t count) {
    const int64_t width = job->node->ne[0];
    if (job->index == 0) {
        for (const token_tile *tile = tiles; tile < tiles + count; tile++)
            for (int t = 0; t < tile->tokens; t++)
                for (float *out = tile->out[t], *end = out + width; out < end; out++) *out = -INFINITY;
        ls_store(&job->hook->head.cleared, job->note.ticket);
    }
    while (ls_load(&job->hook->head.cleared) != job->note.ticket) ls_yield();
}

void ls_multiply(ls_job *job) {
    const ls_tensor *w = job->node->src[0];
    ls_record *record = job->note.record;
    const ls_head *kept = job->hook->head.trimmed && w == job->hook->head.weights && record == job->hook->head.record ? &job->hook->head : NULL;
    const bool gridded = job->hook->options & LS_GRIDS && job->hook->engine->types[w->type].grid;
    const ls_format *f = record || gridded ? ls_format_of(gridded ? T_EXPANDED : w->type) : NULL;
    if (record) ls_finish_packing(job->hook, record);

    int64_t tile_count = 0;
    const token_tile *tiles = list_tiles(job, &tile_count), *current = NULL;
    if (kept) clear_logits(job, tiles, tile_count);
    if (!tiles) return;
    const size_t panel_bytes = f ? ls_panel_bytes(*f, w->ne[0]) : LS_PANEL * row_bytes(&job->hook->engine->types[w->type], w->ne[0]);
    const size_t stride = record ? panel_bytes : LS_PANEL * w->nb[1];
    const int64_t height = kept ? kept->count : w->ne[1], panels = LS_CEIL(height, LS_PANEL);
    const int64_t step = (int64_t)LS_CEIL(ITEM_BYTES, panel_bytes * (size_t)LS_MIN(job->node->ne[1], LS_TILE));
    const int64_t steps = LS_CEIL(panels, step);
    const void *x = NULL;
    _Alignas(64) panel_sums sums[LS_TILE];
    for (int64_t item; ls_next_item(job, tile_count * steps, &item);) {
        const token_tile *tile = tiles + item / steps;
        if (tile != current && !(f && ls_is_float(*f)) && !(x = prepare(job, tile, f))) return;
        current = tile;
        const uint8_t *matrix = kept     ? kept->rows
                                : record ? record->panels + (size_t)(tile->matrix * panels) * panel_bytes
                                         : element(w, 0, tile->matrix % w->ne[2], tile->matrix / w->ne[2]);
        for (int64_t first = item % steps * step, panel = first; panel < LS_MIN(first + step, panels); panel++) {
            const uint8_t *from = matrix + (size_t)panel * stride;
            const int rows = (int)LS_MIN(LS_PANEL, height - panel * LS_PANEL);
            if (!kept) claim_output(tile, panel * LS_PANEL);
            if (record) job->hook->isa->multiply(f->type, from, w->ne[0], x, tile->x, tile->tokens, sums);
            else if (!gridded) multiply_in_place(job, tile->tokens, x, from, rows, sums);
            else if (!multiply_gridded(job, tile->tokens, x, from, rows, sums)) return;
            store(tile, kept ? kept->ids : NULL, panel * LS_PANEL, rows, sums);
        }
    }
}
