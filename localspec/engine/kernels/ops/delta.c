/* The gated delta rule (arXiv 2412.06464): a state forgets, and then corrects what it recalls for a key.
 *
 * A head is an item. Its state lies as [block of columns][key][LS_COLUMNS values], so that a block stays in the
 * nearest cache for all tokens and nothing is summed across lanes. llama.cpp only copies it, in any layout.
 *
 * llama.cpp's graph copies a state out of its cache, and after each drafted token back in, as a snapshot that a
 * later pass may ask for by its row. We work in the cache instead. A draft leaves the state after its first token in
 * row 1, and a log of what the others add. The next pass replays as many of those as were accepted.
 */
#include <fenv.h>
#include <stdlib.h>

#include "graph/program.h"

enum { Q, K, V, GATE, BETA, STATE };    /* the node's sources */
enum { DECAYED_KEY = GATE + 1, PARTS }; /* of a token in scratch memory, after those, with decays for its gate */
enum { DECAYS, KEY, CORRECTION, LOGGED_PARTS }; /* of a token in the log, each as long as a key */

typedef struct {
    ls_record *cache;
    int64_t row, replayed; /* where this pass starts, and how many logged tokens follow that */
} in_cache;

static float *state_in(const ls_record *cache, int64_t row, int64_t head) {
    return (float *)ls_row_at(cache->tensor, row, 0, 0) + head * cache->key_size * cache->key_size;
}

static float *logged(const ls_record *cache, int64_t head, int64_t token, int part) {
    return cache->log + ((head * cache->tensor->ne[1] + token) * LOGGED_PARTS + part) * cache->key_size;
}

/* The first `count` logged tokens, for the block of columns from `first`. Returns where the state then is. */
static const float *replay(const ls_isa *isa, const ls_record *cache, int64_t head, int64_t first, int64_t count,
                           const float *from, float *to) {
    const int64_t n = cache->key_size;
    float unused[2][LS_COLUMNS];
    for (int64_t token = 0; token < count; token++, from = to) {
        const float *key = logged(cache, head, token, KEY),
                    *correction = logged(cache, head, token, CORRECTION) + first;
        const ls_update update = {logged(cache, head, token, DECAYS), key, correction, key, key, unused[0], unused[1]};
        isa->update(from, to, n, LS_MIN(LS_COLUMNS, n - first), &update);
    }
    return from;
}

static const float *first_row(const ls_tensor *node, int source, int64_t item) {
    const ls_tensor *t = node->src[source], *v = node->src[V];
    return ls_row_at(t, item % v->ne[1] % t->ne[1], 0, item / v->ne[1] / (v->ne[3] / t->ne[3]));
}

static void run_head(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const ls_tensor *node = step->out, *v = node->src[V];
    const in_cache *own = step->detail;
    const ls_record *cache = own ? own->cache : NULL;
    const int64_t n = v->ne[0], tokens = v->ne[2], head = item % v->ne[1], sequence = item / v->ne[1];
    const bool logs = cache && cache->logged;
    float *spare =
        ls_reserve(p->hook, p->hook->own + thread, (size_t)((LS_COLUMNS + PARTS * tokens) * n) * sizeof(float));
    if (!spare) return;
    /* A head's rows lie far apart, and would push each other out of the cache. */
    float *inputs = spare + LS_COLUMNS * n;
    for (int source = Q; source <= V; source++) {
        const uint8_t *row = (const uint8_t *)first_row(node, source, item);
        for (int64_t token = 0; token < tokens; token++, row += node->src[source]->nb[2])
            memcpy(inputs + (token * PARTS + source) * n, row, (size_t)n * sizeof(float));
    }
    const float *gates = first_row(node, GATE, item), *betas = first_row(node, BETA, item);
    for (int64_t token = 0; token < tokens; token++) {
        float *own_inputs = inputs + token * PARTS * n, *decays = own_inputs + GATE * n;
        ls_find_decays(p, gates + (size_t)token * node->src[GATE]->nb[2] / sizeof(float), node->src[GATE]->ne[0], 1,
                       decays, n);
        for (int64_t i = 0; i < n; i++) own_inputs[DECAYED_KEY * n + i] = own_inputs[K * n + i] * decays[i];
    }
    const float *whole = cache ? state_in(cache, own->row, head)
                               : (const float *)ls_row_at(node->src[STATE], 0, 0, sequence) + head * n * n;
    const float scale = 1 / sqrtf((float)n);
    for (int64_t first = 0; first < n; first += LS_COLUMNS) {
        const int64_t width = LS_MIN(LS_COLUMNS, n - first);
        float recall[LS_COLUMNS], correction[LS_COLUMNS],
            *kept = cache ? state_in(cache, logs, head) + first * n : NULL;
        const float *from = whole + first * n;
        if (cache) from = replay(p->hook->isa, cache, head, first, own->replayed, from, kept);
        p->hook->isa->update(from, NULL, n, width,
                             &(ls_update){.next_key = inputs + DECAYED_KEY * n, .recall = recall});
        for (int64_t token = 0; token < tokens; token++) {
            const float *in = inputs + token * PARTS * n, *next = token + 1 < tokens ? in + PARTS * n : in;
            const float *value = in + V * n + first,
                        beta = betas[(size_t)token * node->src[BETA]->nb[2] / sizeof(float)];
            float *to = !cache ? ls_state_after(node, v, item, token, n * n) + first * n : logs && token ? spare : kept;
            float *out = ls_output_of(node, v, head, token, sequence) + first;
            for (int64_t j = 0; j < width; j++) correction[j] = (value[j] - recall[j]) * beta;
            float sums[LS_COLUMNS];
            const ls_update update = {in + GATE * n,          in + K * n, correction, in + Q * n,
                                      next + DECAYED_KEY * n, sums,       recall};
            p->hook->isa->update(from, to, n, width, &update);
            for (int64_t j = 0; j < width; j++) out[j] = sums[j] * scale;
            if (logs && token)
                memcpy(logged(cache, head, token - 1, CORRECTION) + first, correction, (size_t)width * sizeof(float));
            from = to;
        }
    }
    for (int64_t token = 1; logs && token < tokens; token++) {
        memcpy(logged(cache, head, token - 1, DECAYS), inputs + (token * PARTS + GATE) * n, (size_t)n * sizeof(float));
        memcpy(logged(cache, head, token - 1, KEY), inputs + (token * PARTS + K) * n, (size_t)n * sizeof(float));
    }
}

/* In place of the copy out of the cache, whose row says how many of the last pass's tokens were rejected. */
static int64_t note_row(ls_program *p, ls_step *step) {
    in_cache *own = step->detail;
    ls_record *cache = own->cache;
    const int64_t row = *(const int32_t *)step->out->src[1]->data, rows = cache->tensor->ne[1];
    const int64_t tokens = p->nodes[step->node->last_read].t.src[V]->ne[2];
    if (row < 0 || row > (cache->logged ? cache->logged : rows - 1)) ls_report(p->hook, LS_FAILED_OTHER);
    own->row = cache->logged ? 1 : row;
    own->replayed = cache->logged ? cache->logged - row : 0;
    cache->logged = tokens <= rows ? tokens - 1 : 0; /* llama.cpp never goes back in a longer pass */
    return 0;
}

static bool is_delta_rule(const ls_node *node) {
    for (int i = 0; i <= STATE && node->op == OP_GATED_DELTA_NET; i++)
        if (!ls_has_float_rows(node->t.src[i])) return false;
    return node->op == OP_GATED_DELTA_NET && !node->t.src[STATE + 1];
}

static bool work_in_cache(ls_program *p, ls_node *gather) {
    const ls_tensor *cache = ls_root(gather->t.src[0]);
    if (gather->readers != 1 || gather->last_read >= p->node_count || ls_rows(&gather->t) != 1 || cache->op)
        return false;
    ls_node *rule = p->nodes + gather->last_read, *store = rule;
    if (!is_delta_rule(rule) || rule->t.src[STATE]->data != gather->t.data || cache->type != T_F32) return false;
    const int64_t n = rule->t.src[V]->ne[0], heads = rule->t.src[V]->ne[1];
    if (cache->ne[0] != heads * n * n || cache->ne[1] != rule->t.op_params[0]) return false;
    while (store->op != OP_CPY || ls_root(store->t.src[0]) != &rule->t || store->t.data != cache->data)
        if (++store == p->nodes + p->node_count) return false;
    in_cache *own = ls_allocate(p, sizeof *own);
    if (!own || !(own->cache = ls_record_of(p->hook, cache, true))) return false;
    own->cache->key_size = n;
    if (!own->cache->log) own->cache->log = calloc((size_t)(heads * cache->ne[1] * LOGGED_PARTS * n), sizeof(float));
    if (!own->cache->log) ls_report(p->hook, LS_FAILED_MEMORY);
    ls_add_step(p, gather, (ls_step){.begin = note_row, .detail = rule->detail = own});
    return store->done = true;
}

bool ls_compile_delta(ls_program *p, ls_node *node) {
    if (node->op == OP_GET_ROWS) return work_in_cache(p, node);
    if (!is_delta_rule(node)) return false;
    const ls_tensor *v = node->t.src[V];
    ls_add_step(p, node, (ls_step){.run = run_head, .items = v->ne[1] * v->ne[3], .detail = node->detail});
    return true;
}

/* Call it before llama.cpp reads its states, with the count of rejected tokens. With -1, after it has replaced them. */
void ls_settle_states(ls_hook *hook, int64_t rejected) {
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    for (size_t i = 0; i < hook->record_slots; i++) {
        ls_record *cache = hook->records[i];
        if (!cache || !cache->logged) continue;
        const int64_t n = cache->key_size,
                      heads = rejected < 0 || rejected > cache->logged ? 0 : cache->tensor->ne[0] / (n * n);
        for (int64_t head = 0; head < heads; head++)
            for (int64_t first = 0; first < n; first += LS_COLUMNS) {
                float *to = state_in(cache, rejected, head) + first * n;
                const float *from = state_in(cache, 1, head) + first * n;
                from = replay(hook->isa, cache, head, first, cache->logged - rejected, from, to);
                memmove(to, from, (size_t)(LS_MIN(LS_COLUMNS, n - first) * n) * sizeof(float));
            }
        if (rejected) cache->logged = 0; /* llama.cpp goes back only once after a pass */
    }
    fesetenv(&callers);
}
