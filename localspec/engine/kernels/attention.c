/* Attention: cuts it into (tile of tokens, range of heads) items, and lists the cells that each tile sees. */
#include <math.h>
#include <stdlib.h>

#include "hook.h"

enum { SCORE_BYTES = 8 << 20 }; /* the most that one thread keeps, unless a single token needs more */
enum { HALF_MINUS_INFINITY = 0xfc00 };
enum { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LIST };

typedef struct {
    uint64_t written;
    int32_t column, cell;
} seen_cell;

static bool can_read(const ls_hook *hook, const ls_tensor *t) {
    return t->type < LS_TYPE_LIMIT && t->nb[0] == hook->engine->types[t->type].block_bytes &&
           (t->type == T_F32 || hook->engine->types[t->type].to_float);
}

bool ls_can_attend(const ls_hook *hook, const ls_tensor *node) {
    const ls_tensor *q = node->src[QUERIES], *mask = node->src[MASK];
    return q->type == T_F32 && q->nb[0] == sizeof(float) && can_read(hook, node->src[KEYS]) && can_read(hook, node->src[VALUES]) &&
           mask && mask->type == T_F16 && mask->ne[2] == 1 && !node->src[CELL_LIST + 1];
}

static int by_age(const void *left, const void *right) {
    const seen_cell *a = left, *b = right;
    return a->written != b->written ? (a->written < b->written ? -1 : 1) : a->cell - b->cell;
}

static int list_seen_cells(const ls_job *job, const uint8_t *mask_rows, int tokens, int64_t slice, seen_cell *seen) {
    const ls_tensor *mask = job->node->src[MASK], *list = job->node->src[CELL_LIST];
    const int32_t *cells = list ? (const int32_t *)((const uint8_t *)list->data + (size_t)slice * list->nb[1]) : NULL;
    const uint64_t *written = job->note.record ? job->note.record->written : NULL;
    int count = 0;
    bool sorted = true;
    for (int32_t column = 0; column < mask->ne[0]; column++) {
        int t = tokens - 1;
        while (t >= 0 && ls_u16(mask_rows + (size_t)t * mask->nb[1] + 2 * (size_t)column) == HALF_MINUS_INFINITY) t--;
        const int32_t cell = cells ? cells[column] : column;
        if (t < 0 || cell < 0) continue;
        seen[count] = (seen_cell){written ? written[cell] : 0, column, cell};
        sorted &= !count || seen[count - 1].written <= seen[count].written;
        count++;
    }
    if (!sorted) qsort(seen, (size_t)count, sizeof *seen, by_age);
    return count;
}

/* Fill in the cells that these tokens see, oldest first, and their masks. Layers that share a mask share the result. */
static bool view_cells(const ls_job *job, int64_t slice, int64_t first_token, ls_attention *a) {
    const ls_tensor *mask = job->node->src[MASK];
    const uint8_t *mask_rows = (const uint8_t *)mask->data + (size_t)first_token * mask->nb[1] + (size_t)(slice % mask->ne[3]) * mask->nb[3];
    const size_t most = (size_t)LS_ROUND_UP(mask->ne[0], LS_CELLS), tokens = (size_t)a->tokens;
    ls_thread *self = job->self;
    seen_cell *seen = ls_reserve(job->hook, &self->view, most * (sizeof *seen + 4 + 4 * tokens) + most / LS_CELLS * tokens);
    if (!seen) return self->viewed.mask = NULL, false;
    int32_t *cell = (int32_t *)(seen + most);
    float *masks = (float *)(cell + most);
    uint8_t *sees = (uint8_t *)(masks + most * tokens);
    if (self->viewed.graph != job->hook->graph || self->viewed.source != mask || self->viewed.mask != mask_rows ||
        self->viewed.tokens != a->tokens || self->viewed.slice != slice) {
        const int count = list_seen_cells(job, mask_rows, a->tokens, slice, seen), cells = LS_ROUND_UP(count, LS_CELLS);
        for (int j = 0; j < cells; j++) cell[j] = seen[LS_MIN(j, count - 1)].cell;
        memset(sees, 0, (size_t)cells / LS_CELLS * tokens);
        for (int t = 0; t < a->tokens; t++, mask_rows += mask->nb[1])
            for (int j = 0; j < cells; j++) {
                const uint16_t half = j < count ? ls_u16(mask_rows + 2 * (size_t)seen[j].column) : HALF_MINUS_INFINITY;
                masks[t * cells + j] = half ? ls_from_half(half) : 0;
                sees[(t * cells + j) / LS_CELLS] += half != HALF_MINUS_INFINITY;
            }
        self->viewed.graph = job->hook->graph;
        self->viewed.source = mask;
        self->viewed.mask = mask_rows - tokens * mask->nb[1];
        self->viewed.tokens = a->tokens;
        self->viewed.slice = slice;
        self->viewed.cells = cells;
    }
    a->cells = self->viewed.cells;
    a->cell = cell;
    a->mask = masks;
    a->sees = sees;
    return true;
}

static ls_cache cache_of(const ls_job *job, const ls_tensor *t, int64_t slice) {
    const ls_tensor *q = job->node->src[QUERIES];
    return (ls_cache){(const uint8_t *)t->data + (size_t)(slice / (q->ne[3] / t->ne[3])) * t->nb[3], t->nb[1], t->nb[2], t->type,
                      (int)t->ne[0], (int)(q->ne[2] / t->ne[2]), job->hook->engine->types[t->type].to_float};
}

/* ALiBi's slopes (arXiv 2108.12409): a geometric series, with a second one for heads past a power of two. */
static float slope_of(float max_bias, int head, int heads) {
    if (max_bias <= 0) return 1;
    int power = 1;
    while (2 * power <= heads) power *= 2;
    const float step = head < power ? (float)(head + 1) : (float)(head - power) + 0.5f;
    return exp2f(-max_bias * step / (float)power);
}

static bool attend_item(const ls_job *job, int64_t slice, int64_t first_token, ls_attention *a) {
    const ls_tensor *node = job->node, *q = node->src[QUERIES];
    a->keys = cache_of(job, node->src[KEYS], slice);
    a->values = cache_of(job, node->src[VALUES], slice);
    if (!view_cells(job, slice, first_token, a)) return false;
    const size_t key_size = (size_t)LS_ROUND_UP(a->keys.size, 8), value_size = (size_t)LS_ROUND_UP(a->values.size, 8);
    const size_t count = (size_t)(a->heads * a->tokens), row_floats = LS_CELLS * LS_MAX(key_size, value_size);
    float *scratch = ls_reserve(job->hook, &job->self->attention,
                                sizeof(float) * (count * (key_size + value_size + 8 + (size_t)a->cells) + row_floats + (size_t)a->heads));
    if (!scratch) return false;
    a->rows = scratch; /* these three start on cache lines, if the sizes allow */
    a->scores = a->rows + row_floats;
    a->out = a->scores + count * (size_t)a->cells;
    float *queries = a->out + count * value_size;
    a->queries = queries;
    a->totals = queries + count * key_size;
    float *slopes = a->totals + count * 8;
    a->slopes = slopes;
    a->sinks = node->src[SINKS] ? (const float *)node->src[SINKS]->data + a->first_head : NULL;

    memset(a->out, 0, count * (key_size + value_size) * sizeof(float));
    for (int h = 0; h < a->heads; h++) slopes[h] = slope_of(job->note.max_bias, a->first_head + h, (int)q->ne[2]);
    for (size_t i = 0; i < count; i++) {
        const size_t head = (size_t)a->first_head + i / (size_t)a->tokens, token = (size_t)first_token + i % (size_t)a->tokens;
        memcpy(queries + i * key_size, (const uint8_t *)q->data + token * q->nb[1] + head * q->nb[2] + (size_t)slice * q->nb[3],
               (size_t)a->keys.size * sizeof(float));
    }
    job->hook->isa->attend(a);
    for (size_t i = 0; i < count; i++) {
        const size_t head = (size_t)a->first_head + i / (size_t)a->tokens, token = (size_t)first_token + i % (size_t)a->tokens;
        memcpy((uint8_t *)node->data + head * node->nb[1] + token * node->nb[2] + (size_t)slice * node->nb[3], a->out + i * value_size,
               (size_t)a->values.size * sizeof(float));
    }
    return true;
}

void ls_attend(ls_job *job) {
    const ls_tensor *q = job->node->src[QUERIES];
    const int64_t tokens = q->ne[1], heads = q->ne[2], sharing = heads / job->node->src[KEYS]->ne[2];
    const int64_t fit = SCORE_BYTES / (int64_t)sizeof(float) / (sharing * LS_MAX(1, job->node->src[MASK]->ne[0]));
    const int64_t tiles = LS_CEIL(tokens, LS_MAX(1, LS_MIN(LS_TILE, fit))), tile_tokens = LS_CEIL(tokens, tiles);
    /* Heads that share keys stay together unless threads would idle. With few tokens a range spans several
     * key heads, because a cell's heads lie side by side in memory. */
    int64_t range = LS_MIN(heads, sharing * LS_MAX(1, LS_TILE / (sharing * tile_tokens)));
    if (tiles * q->ne[3] * LS_CEIL(heads, range) < 2 * job->threads) range = LS_MIN(range, LS_CEIL(heads, job->threads));
    const int64_t ranges = LS_CEIL(heads, range);

    const float softcap = job->note.softcap;
    ls_attention a = {.scale = softcap != 0 ? job->note.scale / softcap : job->note.scale, .softcap = softcap};
    for (int64_t item; ls_next_item(job, q->ne[3] * tiles * ranges, &item);) {
        const int64_t first_token = item / ranges % tiles * tile_tokens;
        a.tokens = (int)LS_MIN(tile_tokens, tokens - first_token);
        a.first_head = (int)(item % ranges * range);
        a.heads = (int)LS_MIN(range, heads - a.first_head);
        if (a.tokens > 0 && !attend_item(job, item / ranges / tiles, first_token, &a)) return;
    }
}
