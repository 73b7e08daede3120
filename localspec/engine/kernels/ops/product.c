/* Matrix products, plain and mixture-of-experts. Those that share their activations make two steps together.
 *
 * The first rounds each token's activations, after the norm that comes before if there is one. The second cuts the
 * matrices into items of a few panels, and adds a bias or residual, or joins gate and up, as the sums come out.
 * Repacked and gridded weights go to the instruction set, and so do those that stay in their file, which are
 * packed as they pass. Anything else goes to ggml's own dot product, one row
 * and one token at a time, which is as independent of the batch but shares no work.
 */
#include "graph/program.h"

enum { MEMBERS = 4 };
enum { BATCH = 64 };                         /* tokens that pass a panel while it is in the cache */
enum { ITEM_BYTES = 16 << 10 };              /* of weights: enough to hide the cost of taking an item */
enum { DIRECT_TOKENS = 16 };                 /* the most for which gridded rows are not expanded */
enum { ITEMS_PER_THREAD = 4 };               /* the fewest that share a step out evenly */
enum { NEAR_BYTES = 768, FAR_BYTES = 4096 }; /* to prefetch */
enum { ROUNDED_PER_ITEM = 8192, BLANKED_PER_ITEM = 16384 };
enum { FORESEEN_BYTES = 256 << 10 }; /* that a waiting thread fetches: half of the smallest second cache */

typedef enum { REPACKED, MAPPED, GRIDDED, IN_PLACE } path;
typedef float panel_sums[LS_PANEL]; /* of one token */

typedef struct {
    const ls_tensor *weights, *out, *addend;
    path path;
    const ls_format *format; /* NULL in place */
    const uint8_t *panels;
    size_t stride; /* from panel to panel */
    int form;      /* the first member that wants its activations rounded in the same way */
    /* In a pass */
    size_t token_bytes;
    uint8_t *activations;
    const int32_t *ids; /* of a trimmed output matrix: where each row belongs */
    int64_t height, panel_count;
    int64_t stream_panels, panels_per_item, items; /* an item has that many panels from each stream of this many */
} member;

typedef struct {
    int64_t at[4]; /* its row of the result */
    int64_t part;  /* the first entry of those that the instruction set holds at once */
    int part_tokens;
} entry;

typedef struct {
    int64_t matrix; /* an expert, or ne[2] * i3 + i2 of a batched product */
    int64_t first;
    int tokens;
} batch;

typedef struct {
    member members[MEMBERS];
    int count;
    bool experts, gated; /* gated: the two members are gate and up, and only their activation is stored */
    ls_activation activation;
    ls_step norm;
    size_t largest_panel; /* of any member, in bytes */
    /* In a pass */
    entry *entries; /* grouped by the matrix that they meet */
    batch *batches;
    int64_t *places; /* the entry of each row of the result */
    int streams, ahead;
    int64_t entry_count, batch_count, items_per_batch;
} products;

/* ---- Rounding ---- */

static int64_t matrix_of(const ls_tensor *node, bool experts, const int64_t at[4]) {
    const ls_tensor *w = node->src[0], *x = node->src[1], *ids = node->src[2];
    if (!experts) return at[3] / (x->ne[3] / w->ne[3]) * w->ne[2] + at[2] / (x->ne[2] / w->ne[2]);
    const int32_t id = *(const int32_t *)((const uint8_t *)ls_row_at(ids, at[2], 0, 0) + (size_t)at[1] * ids->nb[0]);
    return id >= 0 && id < w->ne[2] ? id : w->ne[2]; /* one past the last, for none */
}

/* Cut a matrix's entries into batches, and those into parts, of nearly equal sizes. */
static void add_batches(products *all, int held, int64_t matrix, int64_t first, int64_t end) {
    for (int64_t parts = LS_CEIL(end - first, held), batches = LS_CEIL(parts, BATCH / held); batches; batches--) {
        batch *made = all->batches + all->batch_count++;
        *made = (batch){matrix, first, 0};
        for (int64_t now = parts / batches; now; now--, parts--) {
            const int tokens = (int)LS_CEIL(end - first, parts);
            for (int t = 0; t < tokens; t++) {
                all->entries[first + t].part = first;
                all->entries[first + t].part_tokens = tokens;
            }
            first += tokens;
            made->tokens += tokens;
        }
    }
}

static bool list_entries(ls_program *p, const ls_tensor *node, products *all) {
    const int64_t rows = ls_rows(node), matrices = node->src[0]->ne[2] * node->src[0]->ne[3];
    all->entries = ls_reserve(p->hook, &p->lists,
                              (size_t)rows * (sizeof(entry) + sizeof(batch) + sizeof(int64_t)) +
                                  (size_t)(matrices + 2) * sizeof(int64_t));
    if (!all->entries) return false;
    all->batches = (batch *)(all->entries + rows);
    all->places = (int64_t *)(all->batches + rows);
    int64_t *ends = memset(all->places + rows, 0, (size_t)(matrices + 2) * sizeof *ends), at[4] = {0};
    const bool plain = matrices == 1 && !all->experts, padded = p->hook->padded && rows == 2 && node->ne[1] == 2;
    for (int placing = 0; placing < 2; placing++) { /* a counting sort */
        for (at[3] = 0; at[3] < node->ne[3]; at[3]++)
            for (at[2] = 0; at[2] < node->ne[2]; at[2]++)
                for (at[1] = 0; at[1] < node->ne[1]; at[1]++) {
                    const int64_t matrix = plain ? padded && at[1] : matrix_of(node, all->experts, at);
                    if (placing) all->places[(at[3] * node->ne[2] + at[2]) * node->ne[1] + at[1]] = ends[matrix];
                    if (placing) memcpy(all->entries[ends[matrix]++].at, at, sizeof at);
                    else ends[matrix + 1]++;
                }
        for (int64_t i = 0; i < matrices && !placing; i++) ends[i + 1] += ends[i];
    }
    all->batch_count = 0;
    all->entry_count = ends[matrices - 1];
    for (int64_t i = 0; i < matrices; i++) add_batches(all, p->hook->isa->held_tokens, i, i ? ends[i - 1] : 0, ends[i]);
    return true;
}

/* A token's experts all take the same activations. */
static int64_t rows_alike(const ls_tensor *node) { return node->src[1]->ne[1] == 1 ? node->ne[1] : 1; }

static int64_t rows_per_item(const ls_tensor *node) {
    return LS_CEIL(ROUNDED_PER_ITEM, node->src[1]->ne[0]) * rows_alike(node);
}

static int64_t begin_rounding(ls_program *p, ls_step *step) {
    products *all = step->detail;
    if (!list_entries(p, &step->node->t, all)) return 0;
    size_t starts[MEMBERS] = {0}, bytes = 0;
    for (int i = 0; i < all->count; i++) {
        const member *m = all->members + i;
        starts[i] = m->form == i ? bytes : starts[m->form];
        if (m->form == i) bytes += LS_ROUND_UP((size_t)all->entry_count * m->token_bytes, 64);
    }
    uint8_t *activations = ls_reserve(p->hook, &p->activations, bytes);
    if (!activations) return 0;
    for (int i = 0; i < all->count; i++) all->members[i].activations = activations + starts[i];
    return LS_CEIL(ls_rows(&step->node->t), rows_per_item(&step->node->t));
}

static ls_run *runs_of(const products *all, const member *m, int64_t i) {
    const int64_t part = all->entries[i].part;
    return (ls_run *)(m->activations + (size_t)part * m->token_bytes) + (i - part);
}

/* Entry `i`, or a copy of entry `alike` if that is not negative. */
static void round_entry(const ls_hook *hook, const products *all, const member *m, const ls_tensor *x, int64_t i,
                        int64_t alike) {
    const ls_type *types = hook->engine->types;
    const entry *e = all->entries + i;
    const float *row = ls_repeated_row(x, e->at);
    uint8_t *own = m->activations + (size_t)i * m->token_bytes;
    if (!m->format) {
        types[types[m->weights->type].dot_type].from_float(row, own, x->ne[0]);
    } else if (ls_is_float(*m->format)) {
        memcpy(own, row, m->token_bytes);
    } else if (alike < 0) {
        hook->isa->quantise(m->format, row, x->ne[0], runs_of(all, m, i), e->part_tokens);
    } else {
        ls_run *to = runs_of(all, m, i), *from = runs_of(all, m, alike);
        const int64_t to_step = e->part_tokens, from_step = all->entries[alike].part_tokens;
        for (int64_t run = 0; run < x->ne[0] / LS_RUN; run++) to[run * to_step] = from[run * from_step];
    }
}

static void round_entries(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const products *all = step->detail;
    const ls_tensor *node = &step->node->t;
    const int64_t first = item * rows_per_item(node), end = LS_MIN(first + rows_per_item(node), ls_rows(node));
    for (int64_t row = first, alike = -1; row < end; row++) {
        const int64_t i = all->places[row];
        if (row % rows_alike(node) == 0) alike = -1;
        if (i >= all->entry_count) continue; /* it meets no expert, or is padding */
        if (all->norm.row) all->norm.row(p, &all->norm, all->entries[i].at, thread);
        for (const member *m = all->members; m < all->members + all->count; m++)
            if (m->form == m - all->members) round_entry(p->hook, all, m, node->src[1], i, alike);
        alike = i;
    }
}

/* ---- Multiplying ---- */

static const uint8_t *first_panel(const member *m, int64_t matrix) {
    if (m->panels) return m->panels + (size_t)(matrix * m->panel_count) * m->stride;
    return ls_row_at(m->weights, 0, matrix % m->weights->ne[2], matrix / m->weights->ne[2]);
}

/* Size the items, for the whole output matrix or for the rows of it that are kept (kept_rows.c).
 * An item has panels from several streams of its matrix, each of which the next item continues.
 * Some CPUs read four streams fastest with a short prefetch, and others two with a long one. */
static void measure(const ls_hook *hook, products *all) {
    int64_t panels = 0;
    all->streams = hook->far_ahead ? LS_MOST_PANELS / 2 : LS_MOST_PANELS;
    all->ahead = hook->far_ahead ? FAR_BYTES : NEAR_BYTES * hook->isa->held_panels;
    all->items_per_batch = 0;
    for (member *m = all->members; m < all->members + all->count; m++) {
        if (m->weights == hook->kept.weights) {
            m->ids = hook->kept.trimmed ? hook->kept.ids : NULL;
            m->panels = m->ids ? hook->kept.rows : hook->kept.panels;
            m->height = m->ids ? hook->kept.count : m->weights->ne[1];
        }
        m->panel_count = LS_CEIL(m->height, LS_PANEL);
        if (!all->gated || m == all->members) panels += m->panel_count;
        const bool paired = m->path == MAPPED && all->entry_count > all->batch_count;
        if (m->path != REPACKED) all->streams = LS_MIN(all->streams, paired ? hook->isa->held_panels : 1);
    }
    while (all->streams > hook->isa->held_panels &&
           panels * all->batch_count < all->streams * ITEMS_PER_THREAD * hook->threads)
        all->streams /= 2;
    for (member *m = all->members; m < all->members + all->count; m++) {
        m->stream_panels = LS_CEIL(m->panel_count, all->streams);
        m->panels_per_item = all->gated && m > all->members
                                 ? m[-1].panels_per_item
                                 : (int64_t)LS_CEIL(ITEM_BYTES, m->stride * (size_t)all->streams);
        m->items = LS_CEIL(m->stream_panels, m->panels_per_item);
        if (!all->gated || m == all->members) all->items_per_batch += m->items;
    }
}

/* A trimmed output matrix leaves gaps in its result. */
static int64_t begin_blanking(ls_program *p, ls_step *step) {
    const ls_tensor *node = &step->node->t;
    const bool trimmed = node->src[0] == p->hook->kept.weights && p->hook->kept.trimmed;
    return trimmed ? ls_rows(node) * LS_CEIL(node->ne[0], BLANKED_PER_ITEM) : 0;
}

static void blank(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const products *all = step->detail;
    const int64_t n = step->out->ne[0], across = LS_CEIL(n, BLANKED_PER_ITEM), first = item % across * BLANKED_PER_ITEM;
    float *out = ls_repeated_row(step->out, all->entries[item / across].at);
    for (int64_t j = first, end = LS_MIN(first + BLANKED_PER_ITEM, n); j < end; j++) out[j] = -INFINITY;
}

static int64_t begin_multiplying(ls_program *p, ls_step *step) {
    products *all = step->detail;
    measure(p->hook, all);
    for (const member *m = all->members; all->experts && m < all->members + all->count; m++) /* rows that meet none */
        for (int64_t i = all->entry_count; i < ls_rows(&step->node->t); i++)
            memset(ls_repeated_row(m->out, all->entries[i].at), 0, (size_t)m->out->ne[0] * sizeof(float));
    return all->batch_count * all->items_per_batch;
}

/* Which member an item of a batch belongs to. `*item` becomes its number within that member. */
static const member *member_of(const products *all, int64_t *item) {
    const member *m = all->members;
    for (; *item >= m->items; m++) *item -= m->items;
    return m;
}

/* The start of a thread's share, as the items were last measured. */
void ls_foresee_product(const ls_program *p, const ls_step *step, int thread, int threads, ls_forecast *next) {
    const products *all = step->detail;
    const int64_t first = ls_share_start(all->items_per_batch, thread, threads);
    int64_t own = first;
    const member *m = member_of(all, &own);
    const int64_t items = LS_MIN(ls_share_start(all->items_per_batch, thread + 1, threads) - first, m->items - own);
    const ls_tensor *norm_weights = all->norm.detail;
    if (norm_weights) ls_fetch(norm_weights->data, norm_weights->nb[1]);
    next->purpose = step;
    next->streams = next->fetched = 0;
    for (int side = 0; side <= all->gated; side++)
        for (int i = 0; i < all->streams; i++)
            next->starts[next->streams++] =
                (uintptr_t)m[side].panels + (size_t)(own * m->panels_per_item + i * m->stream_panels) * m[side].stride;
    next->bytes = LS_MIN((size_t)(items * m->panels_per_item) * m->stride, FORESEEN_BYTES / next->streams);
}

/* An item's panels on their way past a batch. */
typedef struct {
    const member *member;
    ls_panels weights;
    int rows; /* in the first */
    bool expanded;
} panel;

static void multiply_in_place(const ls_type *type, const panel *from, const uint8_t *x, int tokens, panel_sums *sums) {
    const ls_tensor *w = from->member->weights;
    for (int t = 0; t < tokens; t++, x += from->member->token_bytes)
        for (int i = 0; i < from->rows; i++)
            type->dot((int)w->ne[0], sums[t] + i, 0, from->weights.first + (size_t)i * w->nb[1], 0, x, 0, 1);
}

static void multiply_part(const ls_hook *hook, const panel *from, int64_t first_entry, int tokens, panel_sums *sums) {
    const member *m = from->member;
    const ls_tensor *w = m->weights;
    const ls_type *type = hook->engine->types + w->type;
    const void *x = m->activations + (size_t)first_entry * m->token_bytes;
    if (m->path == REPACKED || from->expanded) {
        hook->isa->multiply(m->format->type, &from->weights, w->ne[0], x, tokens, sums);
    } else if (m->path == MAPPED) {
        hook->isa->multiply_mapped(w->type, &from->weights, w->nb[1], w->ne[0], x, sums);
    } else {
        memset(sums, 0, (size_t)tokens * sizeof *sums);
        if (m->path == IN_PLACE) multiply_in_place(type, from, x, tokens, sums);
        else
            hook->isa->grid_rows(w->type, type->grid, from->weights.first, w->nb[1], from->rows, w->ne[0], x, tokens,
                                 sums);
    }
    if (m->path != GRIDDED) return;
    const float unit = ls_grid_unit(w->type);
    for (int t = 0; t < tokens; t++)
        for (int i = 0; i < LS_PANEL; i++) sums[t][i] *= unit;
}

/* Gives rows of the file the form of panels, in the thread's own memory. Gridded rows are worth that only for many
 * tokens. */
static bool pack_in_passing(ls_hook *hook, const products *all, const batch *b, panel *from, int64_t index, int side,
                            int thread) {
    const member *m = from->member;
    const ls_tensor *w = m->weights;
    const bool few = b->tokens <= DIRECT_TOKENS && all->entries[b->first].part_tokens <= LS_GRID_TOKENS;
    if (m->path == REPACKED || m->path == IN_PLACE || (m->path == GRIDDED && hook->isa->grid_rows && few)) return true;
    const bool whole = (index + (from->weights.count - 1) * m->stream_panels + 1) * LS_PANEL <= m->height;
    if (m->path == MAPPED && hook->isa->multiply_mapped && b->tokens == 1 && whole && !ls_is_float(*m->format))
        return true;
    const size_t bytes = LS_ROUND_UP(all->largest_panel, 64), each_side = (size_t)all->streams * bytes;
    uint8_t *room = ls_reserve(hook, hook->own + thread, 2 * each_side);
    if (!room) return false;
    room += (size_t)side * each_side;
    for (int i = 0; i < from->weights.count; i++) {
        const uint8_t *first_row = from->weights.first + (size_t)i * from->weights.apart;
        const int rows = (int)LS_MIN(LS_PANEL, m->height - (index + i * m->stream_panels) * LS_PANEL);
        if (m->path == MAPPED)
            ls_pack_panel(hook->isa, w->type, first_row, w->nb[1], rows, w->ne[0], room + (size_t)i * bytes);
        else ls_expand_panel(w->type, hook->engine->types[w->type].grid, first_row, w->nb[1], rows, w->ne[0], room);
    }
    from->weights = (ls_panels){room, bytes, from->weights.count, 0};
    return from->expanded = true;
}

LS_INLINE void store_row(float *restrict sums, const float *addend, float *out, int rows) {
    if (addend)
        for (int i = 0; i < rows; i++) sums[i] += addend[i];
    memcpy(out, sums, (size_t)rows * sizeof(float));
}

/* The tokens that the instruction set holds at once meet a panel of each stream, or a gate's and an up's. */
static void finish_part(const ls_hook *hook, const products *all, const panel *sides, int64_t first_row,
                        int64_t first_entry, int tokens) {
    const member *m = sides->member;
    const int64_t apart = m->stream_panels * LS_PANEL, end = first_row + sides->weights.count * apart;
    _Alignas(64) panel_sums sums[2][LS_MOST_PANELS * LS_MOST_HELD];
    float *outs[LS_MOST_HELD];
    const float *addends[LS_MOST_HELD];
    for (int t = 0; t < tokens; t++) {
        const int64_t *at = all->entries[first_entry + t].at;
        outs[t] = ls_row_at(m->out, at[1], at[2], at[3]);
        addends[t] = m->addend ? ls_repeated_row(m->addend, at) : NULL;
        for (int64_t row = first_row; row < end && !m->ids; row += apart) { /* another core often has these lines */
            LS_PREFETCH_TO_WRITE((uintptr_t)(outs[t] + row) + sizeof(panel_sums) - 1);
            if (m->addend) LS_PREFETCH((uintptr_t)(addends[t] + row) + sizeof(panel_sums) - 1);
        }
    }
    for (int side = 0; side <= all->gated; side++) multiply_part(hook, sides + side, first_entry, tokens, sums[side]);
    if (all->gated)
        hook->isa->activate(&all->activation, (float *)sums[0], (float *)sums[1], (float *)sums[0],
                            sides->weights.count * tokens * LS_PANEL);
    panel_sums *next = sums[0];
    for (int64_t row = first_row; row < end; row += apart)
        for (int t = 0, rows = (int)LS_MIN(LS_PANEL, m->height - row); t < tokens; t++, next++) {
            const float *addend = addends[t] ? addends[t] + row : NULL;
            if (m->ids)
                for (int i = 0; i < rows; i++) outs[t][m->ids[row + i]] = (*next)[i];
            else if (rows == LS_PANEL) store_row(*next, addend, outs[t] + row, LS_PANEL);
            else store_row(*next, addend, outs[t] + row, rows);
        }
}

static void multiply_item(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const products *all = step->detail;
    const batch *b = all->batches + (all->batch_count > 1 ? item / all->items_per_batch : 0);
    int64_t own = item - (b - all->batches) * all->items_per_batch;
    const member *m = member_of(all, &own);
    const int64_t first = own * m->panels_per_item, end = LS_MIN(first + m->panels_per_item, m->stream_panels);
    panel sides[2];
    for (int64_t index = first; index < end; index++) {
        int count = all->streams;
        while (index + (count - 1) * m->stream_panels >= m->panel_count) count--;
        for (int side = 0; side <= all->gated; side++) {
            const ls_panels weights = {first_panel(m + side, b->matrix) + (size_t)index * m[side].stride,
                                       (size_t)m->stream_panels * m[side].stride, count, all->ahead};
            sides[side] = (panel){m + side, weights, (int)LS_MIN(LS_PANEL, m->height - index * LS_PANEL), false};
            if (!pack_in_passing(p->hook, all, b, sides + side, index, side, thread)) return;
        }
        for (int64_t at = b->first; at < b->first + b->tokens; at += all->entries[at].part_tokens)
            finish_part(p->hook, all, sides, index * LS_PANEL, at, all->entries[at].part_tokens);
    }
}

/* ---- Compiling ---- */

static bool can_multiply(const ls_hook *hook, const ls_node *node) {
    const ls_tensor *t = &node->t, *w = t->src[0];
    if (w->type >= LS_TYPE_LIMIT || !ls_has_float_rows(t->src[1]) || !ls_has_float_rows(t) || !w->ne[0]) return false;
    if (node->op == OP_MUL_MAT && t->op_params[1]) return false; /* a hint that the matrix is a transform */
    const ls_type *type = &hook->engine->types[w->type];
    return type->dot && hook->engine->types[type->dot_type].from_float && w->nb[0] == type->block_bytes;
}

static member *add_member(ls_hook *hook, products *all, ls_node *node) {
    const ls_tensor *w = node->t.src[0];
    const ls_type *type = hook->engine->types + w->type;
    member *m = all->members + all->count;
    *m = (member){
        .weights = w, .out = &node->t, .panels = ls_panels_of(hook, w), .height = w->ne[1], .form = all->count++};
    m->path = m->panels                                ? REPACKED
              : ls_is_packable(hook, w)                ? MAPPED
              : hook->options & LS_TILES && type->grid ? GRIDDED
                                                       : IN_PLACE;
    m->format = m->path == IN_PLACE ? NULL : ls_format_of(m->path == GRIDDED ? T_EXPANDED : w->type);
    m->stride = m->panels ? ls_panel_bytes(*m->format, w->ne[0]) : LS_PANEL * w->nb[1];
    if (m->format) all->largest_panel = LS_MAX(all->largest_panel, ls_panel_bytes(*m->format, w->ne[0]));
    m->token_bytes = !m->format                ? ls_row_bytes(hook->engine->types + type->dot_type, w->ne[0])
                     : ls_is_float(*m->format) ? (size_t)w->ne[0] * sizeof(float)
                                               : (size_t)w->ne[0] / LS_RUN * sizeof(ls_run);
    for (const member *other = m; other-- > all->members;)
        if (other->format == m->format && (m->format || other->weights->type == w->type)) m->form = other->form;
    if (m->path == IN_PLACE) ls_report(hook, LS_NOT_PORTABLE);
    if (!hook->kept.rows && ls_is_output_matrix(w)) {
        hook->kept.weights = w;
        hook->kept.panels = m->panels;
    }
    node->done = true;
    return m;
}

/* The addition that follows a product, if the product can do it. An early one can add only a weight. */
static ls_node *addition_after(const ls_program *p, const ls_node *node, bool early) {
    ls_node *sum = ls_sole_reader(p, node);
    if (!sum || sum->op != OP_ADD || node->op != OP_MUL_MAT || ls_is_output_matrix(node->t.src[0]) || sum->t.view_src)
        return NULL;
    if (ls_root(node->t.src[0])->op) return NULL; /* the sum may have been given the memory of a computed matrix */
    const ls_tensor *other = sum->t.src[sum->t.src[0] == &node->t];
    if (sum->t.src[0] != &node->t && sum->t.src[1] != &node->t) return NULL;
    const bool fits = ls_same_shape(&sum->t, &node->t) && ls_has_float_rows(&sum->t) && ls_has_float_rows(other) &&
                      other->ne[0] == node->t.ne[0];
    return fits && (early ? !ls_root(other)->op : ls_may_overwrite(&sum->t, other)) ? sum : NULL;
}

static void take_addition(member *m, const ls_node *node, ls_node *sum) {
    if (sum) {
        m->out = &sum->t;
        m->addend = sum->t.src[sum->t.src[0] == &node->t];
        sum->done = true;
    }
}

static bool shares_input(const ls_program *p, const ls_node *first, const ls_node *other) {
    const ls_tensor *a = first->t.src[0], *b = other->t.src[0];
    return !other->done && other->op == first->op && other->t.src[1] == first->t.src[1] &&
           other->t.src[2] == first->t.src[2] && !a->op && !b->op && a->ne[2] == b->ne[2] && a->ne[3] == b->ne[3] &&
           !ls_is_output_matrix(a) && !ls_is_output_matrix(b) && can_multiply(p->hook, other);
}

static bool take_gated_pair(ls_program *p, products *all, ls_node *first) {
    ls_node *second = ls_next_node(p, first), *glu = second ? ls_sole_reader(p, second) : NULL;
    if (!glu || !shares_input(p, first, second) || first->readers != 1 || !glu->t.src[1] ||
        !ls_activation_of(glu, &all->activation))
        return false;
    const bool swapped = glu->t.src[0] == &second->t;
    if (glu->t.src[swapped] != &first->t || glu->t.src[!swapped] != &second->t || !ls_has_float_rows(&glu->t))
        return false;
    add_member(p->hook, all, swapped ? second : first)->out = &glu->t;
    add_member(p->hook, all, swapped ? first : second)->out = &glu->t;
    return all->gated = glu->done = true;
}

/* Give a node, and its views, other memory. */
static void move_result(ls_program *p, ls_node *node, uint8_t *data) {
    node->t.data = data;
    for (ls_node *view = node + 1; view <= p->nodes + node->last_read; view++)
        if (view->t.view_src == &node->t) view->t.data = data + view->t.view_offs;
    p->spare.busy_until = LS_MAX(p->spare.busy_until, node->last_read);
}

/* Later products of the same activations, such as the keys and values after the queries, run with the first. */
static void take_later_products(ls_program *p, products *all, const ls_node *first) {
    const ls_node *x = ls_node_of(p, first->t.src[1]);
    ls_node *moved[MEMBERS];
    size_t bytes = 0;
    if (!x || x->t.view_src || p->spare.busy_until > first - p->nodes) return;
    for (ls_node *node = ls_next_node(p, first); node && node - p->nodes <= x->last_read && all->count < MEMBERS;
         node = ls_next_node(p, node)) {
        if (node->t.view_src == &x->t) break; /* it changes them in place */
        if (!shares_input(p, first, node)) continue;
        ls_node *sum = addition_after(p, node, true), *result = sum ? sum : node;
        if (result->t.view_src || result->last_read >= p->node_count) continue;
        moved[all->count] = result;
        bytes += LS_ROUND_UP((size_t)result->t.ne[3] * result->t.nb[3], 64);
        take_addition(add_member(p->hook, all, node), node, sum);
    }
    if (bytes > p->spare.bytes) {
        p->spare.data = ls_allocate(p, bytes);
        p->spare.bytes = bytes;
    }
    bytes = 0;
    for (int i = 1; i < all->count && p->spare.data; i++) {
        move_result(p, moved[i], p->spare.data + bytes);
        bytes += LS_ROUND_UP((size_t)moved[i]->t.ne[3] * moved[i]->t.nb[3], 64);
    }
}

bool ls_compile_product(ls_program *p, ls_node *node) {
    products *all = can_multiply(p->hook, node) ? ls_allocate(p, sizeof *all) : NULL;
    if (!all) return false;
    all->experts = node->op == OP_MUL_MAT_ID;
    if (!take_gated_pair(p, all, node)) {
        take_addition(add_member(p->hook, all, node), node, addition_after(p, node, false));
        take_later_products(p, all, node);
    }
    const ls_step *before = p->step_count ? p->steps + p->step_count - 1 : NULL;
    if (before && before->row == ls_normalise && before->out == node->t.src[1] && !all->experts)
        all->norm = p->steps[--p->step_count];
    ls_add_step(p, node, (ls_step){.begin = begin_rounding, .run = round_entries, .detail = all});
    if (ls_is_output_matrix(node->t.src[0]))
        ls_add_step(p, node, (ls_step){.begin = begin_blanking, .run = blank, .detail = all});
    ls_step *step = ls_add_step(p, node, (ls_step){.begin = begin_multiplying, .run = multiply_item, .detail = all});
    step->reads_weights = !all->experts && all->members->path == REPACKED && ls_rows(&node->t) <= BATCH;
    all->batch_count = 1;
    measure(p->hook, all);
    return true;
}
