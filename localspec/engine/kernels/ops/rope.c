/* Rotary position embeddings. The angles are worked out once in a pass, and keys go straight into the cache. */
#include "graph/program.h"

enum {
    DIMS = 1,
    MODE,
    UNROUNDED,
    TRAINED,
    BASE,
    SCALE,
    EXTENSION,
    MAGNITUDE,
    FAST,
    SLOW,
    SECTIONS,
    OFFSET = 15
}; /* op_params */
enum { ADJACENT = 0, HALVES = 2, SECTIONED = 8, INTERLEAVED = 40 }; /* modes */
enum { WIDEST = 1024, TOKENS_PER_ITEM = 8 };

/* Both are in one allocation. */
typedef struct {
    float *turns;        /* [token][cosines, then sines] */
    double *frequencies; /* radians for each position, of each pair */
    float magnitude;
} table;

/* The pair that makes this many turns within the trained context. */
static double pair_turning(const ls_tensor *rope, double turns) {
    return rope->op_params[DIMS] * ls_log(rope->op_params[TRAINED] / (turns * 2 * LS_PI)) /
           (2 * ls_log(ls_param(rope, BASE)));
}

/* Under YaRN, llama.cpp multiplies a term by its inverse, both from the system's logf. What it means is 1. */
static float magnitude_of(const ls_tensor *rope) {
    const float given = ls_param(rope, MAGNITUDE);
    return ls_param(rope, EXTENSION) != 0 && fabsf(given - 1) < 1e-6f ? 1 : given;
}

/* YaRN (arXiv 2309.00071) leaves fast pairs as they are, slows the slow ones, and blends those between. */
static void find_frequencies(const ls_tensor *rope, table *to) {
    const int dims = rope->op_params[DIMS];
    const double scale = ls_param(rope, SCALE), extension = ls_param(rope, EXTENSION);
    const double ratio = ls_wide_exp(-2.0 / dims * ls_log(ls_param(rope, BASE)));
    double low = 0, high = 0, frequency = 1;
    if (extension != 0) {
        low = pair_turning(rope, ls_param(rope, FAST));
        high = pair_turning(rope, ls_param(rope, SLOW));
        if (!rope->op_params[UNROUNDED]) {
            low = floor(low);
            high = ceil(high);
        }
        low = LS_MAX(low, 0);
        high = LS_MIN(high, dims - 1);
    }
    for (int pair = 0; pair < dims / 2; pair++, frequency *= ratio) {
        const double slowed = (pair - low) / LS_MAX(high - low, 0.001),
                     kept = extension * (1 - LS_MIN(LS_MAX(slowed, 0), 1));
        to->frequencies[pair] =
            frequency / (rope->src[2] ? ((const float *)rope->src[2]->data)[pair] : 1) * (scale * (1 - kept) + kept);
    }
    to->magnitude = (float)(magnitude_of(rope) * (extension != 0 ? 1 - 0.1 * ls_log(scale) : 1));
}

/* Multimodal models give a token four positions. This is the one that turns a pair. */
static int axis_of(const ls_tensor *rope, int pair) {
    const int32_t *sizes = rope->op_params + SECTIONS;
    if (!(rope->op_params[MODE] & SECTIONED)) return 0;
    int place = pair % (sizes[0] + sizes[1] + sizes[2] + sizes[3]), axis = 0;
    if (rope->op_params[MODE] == INTERLEAVED) return place < 3 * sizes[place % 3] ? place % 3 : 3;
    while (axis < 3 && place >= sizes[axis]) place -= sizes[axis++];
    return axis;
}

static int64_t begin_table(ls_program *p, ls_step *step) {
    find_frequencies(&step->node->t, step->detail);
    return LS_CEIL(step->node->t.ne[2], TOKENS_PER_ITEM);
}

static void fill_table(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const ls_tensor *rope = &step->node->t;
    const table *to = step->detail;
    const int32_t *positions = rope->src[1]->data, pairs = rope->op_params[DIMS] / 2;
    for (int64_t token = item * TOKENS_PER_ITEM; token < LS_MIN((item + 1) * TOKENS_PER_ITEM, rope->ne[2]); token++)
        for (int pair = 0; pair < pairs; pair++) {
            double cosine, sine;
            ls_sincos(positions[axis_of(rope, pair) * rope->ne[2] + token] * to->frequencies[pair], &cosine, &sine);
            to->turns[2 * token * pairs + pair] = (float)(cosine * to->magnitude);
            to->turns[(2 * token + 1) * pairs + pair] = (float)(sine * to->magnitude);
        }
}

static bool same_angles(const ls_tensor *a, const ls_tensor *b) {
    return a->src[1] == b->src[1] && a->src[2] == b->src[2] && !memcmp(a->op_params, b->op_params, sizeof a->op_params);
}

static float *table_for(ls_program *p, const ls_node *node) {
    const ls_tensor *rope = &node->t;
    for (int i = 0; i < LS_MIN(p->table_count, LS_ROPE_TABLES); i++)
        if (same_angles(p->tables[i].rope, rope)) return p->tables[i].table;
    const size_t pairs = (size_t)rope->op_params[DIMS] / 2;
    table *made = ls_allocate(p, sizeof *made + pairs * (sizeof(double) + 2 * (size_t)rope->ne[2] * sizeof(float)));
    if (!made) return NULL;
    made->frequencies = (double *)(made + 1);
    made->turns = (float *)(made->frequencies + pairs);
    ls_add_step(p, node, (ls_step){.begin = begin_table, .run = fill_table, .detail = made});
    p->tables[p->table_count % LS_ROPE_TABLES].rope = rope;
    return p->tables[p->table_count++ % LS_ROPE_TABLES].table = made->turns;
}

LS_INLINE void turn_pairs(const float *x, float *restrict y, const float *cosines, int pairs, int step, int apart) {
    for (int i = 0; i < pairs; i++) {
        const float first = x[i * step], second = x[i * step + apart], cosine = cosines[i], sine = cosines[pairs + i];
        y[i * step] = first * cosine - second * sine;
        y[i * step + apart] = first * sine + second * cosine;
    }
}

/* A row is one head of one token. */
static void rotate(ls_program *p, const ls_step *step, const int64_t at[4], int thread) {
    const ls_tensor *rope = &step->node->t, *out = step->out;
    const int pairs = rope->op_params[DIMS] / 2, offset = rope->op_params[OFFSET];
    const float *x = ls_row_at(rope->src[0], at[1], at[2], at[3]),
                *cosines = (const float *)step->detail + 2 * at[2] * pairs;
    float y[WIDEST];
    if (2 * pairs < rope->ne[0]) memcpy(y, x, (size_t)rope->ne[0] * sizeof *y);
    if (rope->op_params[MODE] == ADJACENT) turn_pairs(x + offset, y + offset, cosines, pairs, 2, 1);
    else turn_pairs(x + offset, y + offset, cosines, pairs, 1, pairs);
    uint8_t *to = out == rope ? ls_row_at(rope, at[1], at[2], at[3]) : ls_row_to_set(out, (int64_t[4]){0, at[2]});
    const size_t head_at =
        out == rope ? 0 : (size_t)at[1] * ls_row_bytes(p->hook->engine->types + out->type, rope->ne[0]);
    if (to) ls_write_row(p->hook, out->type, y, to + head_at, rope->ne[0]);
    else ls_report(p->hook, LS_FAILED_OTHER);
}

/* The node that stores each token's heads side by side in the cache, if nothing else needs them. */
static ls_node *cache_write_of(ls_program *p, const ls_node *node) {
    ls_node *write = ls_sole_reader(p, node);
    if (!write || !ls_can_set_rows(p, write) || !ls_writes_cache(&write->t)) return NULL;
    const ls_tensor *rope = &node->t, *rows = write->t.src[0];
    const bool whole = rows->data == rope->data && rows->ne[0] == rope->ne[0] * rope->ne[1] &&
                       rows->nb[1] == rope->nb[2] && rows->ne[1] == rope->ne[2] &&
                       ls_rows(rows) == rope->ne[2] * rope->ne[3];
    return whole && rope->ne[0] % p->hook->engine->types[write->t.type].block == 0 ? write : NULL;
}

bool ls_compile_rope(ls_program *p, ls_node *node) {
    const ls_tensor *rope = &node->t, *factors = rope->src[2];
    const int32_t *params = rope->op_params, mode = params[MODE], *sizes = params + SECTIONS;
    const bool sectioned = (mode == SECTIONED || mode == INTERLEAVED) && sizes[0] + sizes[1] + sizes[2] + sizes[3] > 0;
    if (!(mode == ADJACENT || mode == HALVES || sectioned) || !ls_has_float_rows(rope) ||
        !ls_has_float_rows(rope->src[0]))
        return false;
    if (params[DIMS] < 2 || params[DIMS] % 2 || params[OFFSET] < 0 || params[DIMS] > rope->ne[0] - params[OFFSET] ||
        rope->ne[0] > WIDEST)
        return false;
    if (factors && (factors->type != T_F32 || factors->ne[0] < params[DIMS] / 2)) return false;
    if (ls_param(rope, EXTENSION) != 0 && magnitude_of(rope) != 1) ls_report(p->hook, LS_NOT_PORTABLE);
    float *turns = table_for(p, node);
    ls_node *write = cache_write_of(p, node);
    if (write) {
        ls_track_write(p, write);
        write->done = true;
    }
    ls_add_rows(p, node, rotate, turns)->out = write ? &write->t : rope;
    return true;
}
