/* Attention, cut into items of a tile of tokens, a range of heads and some spans of positions.
 *
 * Each span of LS_SPAN positions gets its own softmax, and the spans are merged in order. The cuts are at fixed
 * positions, so the bits are the same whether one item takes all the spans or threads share a long context.
 */
#include "graph/program.h"

enum { PARTIAL_BYTES = 16 << 20 }; /* the most that is kept between scoring spans and merging them */
enum { NARROWEST_BYTES = 1024 };   /* of a cached row: memory delivers shorter pieces slowly */
enum { QUERIES_PER_ITEM = 64, ITEMS_PER_THREAD = 3, MERGED_PER_ITEM = 8192 };

typedef struct {
    const ls_tile *tile;
    int first_head, heads;
    int span;       /* -1: all of them, and the result is stored at once */
    float *partial; /* otherwise, where its sums wait */
} item;

typedef struct {
    const struct ls_view *view;
    item *items;
    int64_t count;
    bool split;
} layer;

static size_t padded(const ls_tensor *t) { return (size_t)LS_ROUND_UP(t->ne[0], 8); }

/* Sums are [query][value size], then [query] totals, then [query] exponents, with a query for each head and token. */
static size_t sums_size(const ls_tensor *node, size_t queries) { return LS_ROUND_UP(queries * (padded(node) + 2), 16); }

static ls_cache cache_of(const ls_program *p, const ls_tensor *node, int source, int64_t slice) {
    const ls_tensor *q = node->src[LS_QUERIES], *t = node->src[source];
    return (ls_cache){ls_row_at(t, 0, 0, slice / (q->ne[3] / t->ne[3])),
                      t->nb[1],
                      t->nb[2],
                      t->type,
                      (int)t->ne[0],
                      (int)(q->ne[2] / t->ne[2]),
                      p->hook->engine->types[t->type].to_float};
}

/* Before any span, a query's sums hold only its head's sink. */
static void start_sums(const ls_tensor *node, const item *it, float *sums) {
    const size_t queries = (size_t)(it->heads * it->tile->tokens);
    float *totals = sums + queries * padded(node), *exponents = totals + queries;
    memset(sums, 0, sums_size(node, queries) * sizeof *sums);
    for (size_t i = 0; i < queries && node->src[LS_SINKS]; i++) {
        const float sink =
            ((const float *)node->src[LS_SINKS]->data)[(size_t)it->first_head + i / (size_t)it->tile->tokens];
        exponents[i] = ls_exponent_above(sink);
        totals[i] = ls_exp(sink - ls_score_of_exponent(exponents[i], sink));
    }
}

static void merge(float *restrict sums, const float *restrict span, size_t queries, size_t size) {
    for (size_t i = 0, total = queries * size, exponent = total + queries; i < queries; i++, total++, exponent++) {
        if (span[total] == 0) continue; /* the query sees nothing there */
        const float top = sums[total] == 0 ? span[exponent] : LS_MAX(sums[exponent], span[exponent]);
        const float old = sums[total] == 0 ? 0 : ls_power_of_two(sums[exponent] - top),
                    added = ls_power_of_two(span[exponent] - top);
        for (size_t j = i * size; j < (i + 1) * size; j++) sums[j] = sums[j] * old + span[j] * added;
        sums[total] = sums[total] * old + span[total] * added;
        sums[exponent] = top;
    }
}

static void store_result(const ls_tensor *node, const item *it, const float *sums) {
    const float *totals = sums + (size_t)(it->heads * it->tile->tokens) * padded(node);
    for (int head = 0; head < it->heads; head++)
        for (int token = 0; token < it->tile->tokens; token++, sums += padded(node), totals++) {
            float *out = ls_row_at(node, it->first_head + head, it->tile->first_token + token, it->tile->slice);
            const float inverse = *totals == 0 ? 0 : 1 / *totals;
            for (int64_t j = 0, n = node->ne[0]; j < n; j++) out[j] = sums[j] * inverse;
        }
}

static void attend_span(const ls_isa *isa, ls_attention *a, const ls_tile *tile, int span, float *sums) {
    const size_t start = (size_t)tile->span_starts[span], queries = (size_t)(a->heads * a->tokens),
                 size = (size_t)LS_ROUND_UP(a->values.size, 8);
    a->cells = tile->span_starts[span + 1] - tile->span_starts[span];
    a->cell = tile->cells + start;
    a->mask = tile->masks + start * (size_t)a->tokens;
    a->sees = tile->sees + start / LS_CELLS * (size_t)a->tokens;
    a->out = memset(sums, 0, queries * (size + 2) * sizeof *sums);
    a->totals = sums + queries * size;
    a->exponents = a->totals + queries;
    isa->attend(a);
}

static void attend_item(ls_program *p, const ls_step *step, int64_t index, int thread) {
    const ls_tensor *node = &step->node->t, *q = node->src[LS_QUERIES];
    const item *it = ((const layer *)step->detail)->items + index;
    const ls_tile *tile = it->tile;
    const float scale = ls_param(node, 0), softcap = ls_param(node, 2);
    ls_attention a = {.keys = cache_of(p, node, LS_KEYS, tile->slice),
                      .values = cache_of(p, node, LS_VALUES, tile->slice),
                      .tokens = tile->tokens,
                      .first_head = it->first_head,
                      .heads = it->heads,
                      .scale = softcap != 0 ? scale / softcap : scale,
                      .softcap = softcap};
    const size_t queries = (size_t)(a.heads * a.tokens), key_size = padded(q),
                 row_floats = LS_CELLS * LS_MAX(key_size, padded(node));
    const size_t scores = queries * (size_t)tile->widest_span, sums_floats = sums_size(node, queries);
    a.rows = ls_reserve(p->hook, p->hook->own + thread,
                        sizeof(float) *
                            (row_floats + scores + 2 * sums_floats + queries * (key_size + 8) + (size_t)a.heads));
    if (!a.rows) return;
    a.scores = a.rows + row_floats;
    float *sums = a.scores + scores, *one_span = sums + sums_floats, *copied = one_span + sums_floats,
          *slopes = copied + queries * (key_size + 8);
    a.queries = copied;
    a.maxima = copied + queries * key_size;
    a.slopes = slopes;
    for (int head = 0; head < a.heads; head++) {
        slopes[head] = ls_alibi_slope(ls_param(node, 1), a.first_head + head, (int)q->ne[2]);
        for (int token = 0; token < a.tokens; token++, copied += key_size) {
            memset(copied + key_size - 8, 0, 8 * sizeof(float));
            memcpy(copied, ls_row_at(q, tile->first_token + token, a.first_head + head, tile->slice),
                   (size_t)q->ne[0] * sizeof(float));
        }
    }
    if (it->span >= 0) {
        attend_span(p->hook->isa, &a, tile, it->span, it->partial);
        return;
    }
    start_sums(node, it, sums);
    for (int span = 0; span < tile->spans; span++) {
        attend_span(p->hook->isa, &a, tile, span, one_span);
        merge(sums, one_span, queries, padded(node));
    }
    store_result(node, it, sums);
}

/* A cell's heads lie side by side in memory, so with few tokens a range has many. Heads that share keys
 * stay together unless threads would idle. */
static int64_t heads_per_item(const ls_tensor *node, const ls_tile *tile, int64_t pieces, int threads) {
    const int64_t heads = node->ne[1], sharing = heads / node->src[LS_KEYS]->ne[2], groups = heads / sharing;
    int64_t ranges = LS_CEIL(groups, LS_MAX(1, QUERIES_PER_ITEM / (sharing * tile->tokens)));
    const int64_t needed = LS_CEIL(threads, pieces),
                  wanted = threads > 1 ? LS_CEIL(ITEMS_PER_THREAD * threads, pieces) : 1;
    const int64_t affordable = (int64_t)(node->src[LS_KEYS]->nb[1] / NARROWEST_BYTES) * tile->tokens;
    ranges = LS_MIN(groups, LS_MAX(LS_MAX(ranges, needed), LS_MIN(wanted, affordable)));
    return groups * pieces < threads ? LS_CEIL(heads, LS_CEIL(threads, pieces)) : sharing * LS_CEIL(groups, ranges);
}

static int64_t begin_attending(ls_program *p, ls_step *step) {
    const ls_tensor *node = &step->node->t;
    layer *l = step->detail;
    const ls_tile *tiles = l->view->tiles, *end = tiles + l->view->count;
    const int64_t heads = node->ne[1], threads = p->hook->threads;
    int64_t spans = 0, whole_items = 0;
    size_t floats = 0;
    for (const ls_tile *tile = tiles; tile < end; tile++) {
        spans += LS_MAX(tile->spans, 1);
        whole_items += LS_CEIL(heads, heads_per_item(node, tile, 1, 1));
        floats += (size_t)(tile->spans * heads) * sums_size(node, (size_t)tile->tokens);
    }
    l->split = spans > end - tiles && threads > 1 && whole_items < ITEMS_PER_THREAD * threads &&
               floats * sizeof(float) <= PARTIAL_BYTES;
    const int64_t pieces = l->split ? spans : end - tiles;
    float *partial = l->split ? ls_reserve(p->hook, &p->partials, floats * sizeof(float)) : NULL;
    l->items = ls_reserve(p->hook, &p->lists, (size_t)(pieces * heads) * sizeof *l->items);
    l->count = 0;
    if (!l->items || (l->split && !partial)) return 0;
    for (const ls_tile *tile = tiles; tile < end; tile++)
        for (int64_t first = 0, range = heads_per_item(node, tile, pieces, (int)threads); first < heads;
             first += range) {
            const item whole = {tile, (int)first, (int)LS_MIN(range, heads - first), -1, NULL};
            if (!l->split || tile->spans < 2) l->items[l->count++] = whole;
            for (int span = 0; l->split && tile->spans >= 2 && span < tile->spans; span++) {
                l->items[l->count++] = (item){tile, whole.first_head, whole.heads, span, partial};
                partial += sums_size(node, (size_t)(whole.heads * tile->tokens));
            }
        }
    return l->count;
}

/* Little merging is done by one item, and much by one for each item that scored: only a first span's acts. */
static int64_t begin_merging(ls_program *p, ls_step *step) {
    const layer *l = step->detail;
    if (!l->split || !l->count) return 0;
    return sums_size(&step->node->t, (size_t)(l->items->heads * l->items->tile->tokens)) * (size_t)l->count >
                   MERGED_PER_ITEM
               ? l->count
               : 1;
}

static void merge_item(ls_program *p, const ls_step *step, int64_t index, int thread) {
    const ls_tensor *node = &step->node->t;
    const layer *l = step->detail;
    for (const item *it = l->items + index, *end = step->items > 1 ? it + 1 : it + l->count; it < end; it++) {
        const size_t queries = (size_t)(it->heads * it->tile->tokens);
        float *sums =
            it->span ? NULL : ls_reserve(p->hook, p->hook->own + thread, sums_size(node, queries) * sizeof *sums);
        if (!sums) continue;
        start_sums(node, it, sums);
        for (int span = 0; span < it->tile->spans; span++) merge(sums, it[span].partial, queries, padded(node));
        store_result(node, it, sums);
    }
}

static bool can_read(const ls_hook *hook, const ls_tensor *t) {
    return t->type < LS_TYPE_LIMIT && t->nb[0] == hook->engine->types[t->type].block_bytes &&
           (ls_repacks(t->type) || hook->engine->types[t->type].to_float);
}

bool ls_compile_attention(ls_program *p, ls_node *node) {
    ls_tensor *const *src = node->t.src;
    if (!ls_has_float_rows(src[LS_QUERIES]) || !can_read(p->hook, src[LS_KEYS]) || !can_read(p->hook, src[LS_VALUES]))
        return false;
    if (!src[LS_MASK] || src[LS_MASK]->type != T_F16 || src[LS_MASK]->ne[2] != 1 || src[LS_CELL_LIST + 1]) return false;
    layer *l = ls_allocate(p, sizeof *l);
    if (!l) return false;
    l->view = ls_view_for(p, node);
    ls_add_step(p, node, (ls_step){.begin = begin_attending, .run = attend_item, .detail = l});
    ls_add_step(p, node, (ls_step){.begin = begin_merging, .run = merge_item, .detail = l});
    return true;
}
