/* The layers that carry a state from token to token, in recurrent and hybrid models. A head is an item.
 * As in rows.c, this plain C is their definition.
 *
 * A result holds the outputs and then some copies of the state: after the last token, the one before, and so on.
 */
#include "graph/program.h"

enum { CONVOLVED_PER_ITEM = 8192, COPIED_PER_ITEM = 64 << 10 };

/* A row of a state decays and takes in `amount` of `in`. Returns its product with `out`. */
static float advance_row(const float *from, float *to, const float *decay, const float *in, float amount,
                         const float *out, int64_t n) {
    if (from == to)
        for (int64_t i = 0; i < n; i++) to[i] = to[i] * decay[i] + in[i] * amount;
    else
        for (int64_t i = 0; i < n; i++) to[i] = from[i] * decay[i] + in[i] * amount;
    return ls_dot(to, out, n);
}

/* exp(rates * step), where one rate may stand for all. */
static void find_decays(const ls_program *p, const float *rates, int64_t count, float step, float *decays, int64_t n) {
    for (int64_t i = 0; i < count; i++) decays[i] = LS_MIN(rates[i] * step, 80);
    p->hook->isa->activate(&(ls_activation){.kind = LS_EXP, .slope = 1}, decays, NULL, decays, count);
    for (int64_t i = count; i < n; i++) decays[i] = decays[0];
}

/* Where a head's state goes after this token: into its copy, or into the last one until that is due. */
static float *state_after(const ls_tensor *node, const ls_tensor *x, int64_t item, int64_t token, int64_t size) {
    const int64_t heads = x->ne[1] * x->ne[3], back = LS_MIN(x->ne[2] - 1 - token, node->op_params[0] - 1);
    return (float *)node->data + x->ne[0] * ls_rows(x) + (back * heads + item) * size;
}

static float *output_of(const ls_tensor *node, const ls_tensor *x, int64_t head, int64_t token, int64_t sequence) {
    return (float *)node->data + ((sequence * x->ne[2] + token) * x->ne[1] + head) * x->ne[0];
}

/* The gated delta rule (arXiv 2412.06464): the state forgets, and then corrects what it recalls for the key. */
static void delta_rule(ls_program *p, const ls_step *step, int64_t item, int thread) {
    enum { Q, K, V, GATE, BETA, STATE };
    const ls_tensor *node = step->out, *const *src = (const ls_tensor *const *)node->src, *v = src[V];
    const int64_t n = v->ne[0], head = item % v->ne[1], sequence = item / v->ne[1];
    float *decays = ls_reserve(p->hook, p->hook->own + thread, 2 * (size_t)n * sizeof(float));
    if (!decays) return;
    float *decayed_key = decays + n;
    const float *state = (const float *)ls_row_at(src[STATE], 0, 0, sequence) + head * n * n,
                scale = 1 / sqrtf((float)n);
    for (int64_t token = 0; token < v->ne[2]; token++) {
        const float *query = ls_row_at(src[Q], head % src[Q]->ne[1], token, sequence / (v->ne[3] / src[Q]->ne[3]));
        const float *key = ls_row_at(src[K], head % src[K]->ne[1], token, sequence / (v->ne[3] / src[K]->ne[3]));
        const float *value = ls_row_at(v, head, token, sequence),
                    beta = *(const float *)ls_row_at(src[BETA], head, token, sequence);
        float *next = state_after(node, v, item, token, n * n), *out = output_of(node, v, head, token, sequence);
        find_decays(p, ls_row_at(src[GATE], head, token, sequence), src[GATE]->ne[0], 1, decays, n);
        for (int64_t i = 0; i < n; i++) decayed_key[i] = key[i] * decays[i];
        for (int64_t j = 0; j < n; j++) {
            const float correction = (value[j] - ls_dot(state + j * n, decayed_key, n)) * beta;
            out[j] = advance_row(state + j * n, next + j * n, decays, key, correction, query, n) * scale;
        }
        state = next;
    }
}

/* Mamba's selective scan (arXiv 2312.00752), with a rate for each place in the state or one for the head. */
static void scan(ls_program *p, const ls_step *step, int64_t item, int thread) {
    enum { STATES, X, STEP, RATES, IN, OUT, IDS };
    const ls_tensor *node = step->out, *const *src = (const ls_tensor *const *)node->src, *x = src[X];
    const int64_t n = src[STATES]->ne[0], head = item % x->ne[1], sequence = item / x->ne[1],
                  group = head / (x->ne[1] / src[IN]->ne[1]);
    float *decays = ls_reserve(p->hook, p->hook->own + thread, (size_t)n * sizeof(float));
    const float *state = ls_row_at(src[STATES], 0, head, ((const int32_t *)src[IDS]->data)[sequence]);
    for (int64_t token = 0; token < x->ne[2] && decays; token++) {
        const float size = ls_softplus(((const float *)ls_row_at(src[STEP], token, sequence, 0))[head]);
        const float *values = (const float *)ls_row_at(x, 0, token, sequence) + head * x->ne[0];
        const float *in = (const float *)ls_row_at(src[IN], 0, token, sequence) + group * n;
        const float *read = (const float *)ls_row_at(src[OUT], 0, token, sequence) + group * n;
        float *next = state_after(node, x, item, token, x->ne[0] * n), *out = output_of(node, x, head, token, sequence);
        find_decays(p, (const float *)src[RATES]->data + head * src[RATES]->ne[0], src[RATES]->ne[0], size, decays, n);
        for (int64_t j = 0; j < x->ne[0]; j++)
            out[j] = advance_row(state + j * n, next + j * n, decays, in, values[j] * size, read, n);
        state = next;
    }
}

static int64_t channels_per_item(const ls_tensor *node) {
    return LS_ROUND_UP(LS_CEIL(CONVOLVED_PER_ITEM, node->ne[1] * node->src[1]->ne[0]), 16);
}

/* Each channel's short causal convolution along the tokens. */
static void convolve(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const ls_tensor *node = step->out, *taps = node->src[1];
    const int64_t first = item * channels_per_item(node), end = LS_MIN(first + channels_per_item(node), node->ne[0]),
                  n = taps->ne[0];
    for (int64_t sequence = 0; sequence < node->ne[2]; sequence++)
        for (int64_t token = 0; token < node->ne[1]; token++) {
            float *out = ls_row_at(node, token, sequence, 0);
            for (int64_t channel = first; channel < end; channel++) {
                const float *x = (const float *)ls_row_at(node->src[0], channel, sequence, 0) + token,
                            *weights = ls_row_at(taps, channel, 0, 0);
                float sum = 0;
                for (int64_t i = 0; i < n; i++) sum += x[i] * weights[i];
                out[channel] = sum;
            }
        }
}

static size_t float_bytes(const ls_tensor *t) { return (size_t)(t->ne[0] * ls_rows(t)) * sizeof(float); }

static bool is_one_piece(const ls_tensor *t) {
    size_t stride = sizeof(float);
    for (int axis = 0; axis < 4; stride *= (size_t)t->ne[axis++])
        if (t->ne[axis] > 1 && t->nb[axis] != stride) return false;
    return t->type == T_F32;
}

/* States are megabytes long, and are copied back into the cache in every pass. */
static void copy_piece(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const size_t at = (size_t)item * COPIED_PER_ITEM;
    memmove((uint8_t *)step->out->data + at, (const uint8_t *)step->out->src[0]->data + at,
            LS_MIN(COPIED_PER_ITEM, float_bytes(step->out) - at));
}

bool ls_compile_recurrent(ls_program *p, ls_node *node) {
    const ls_tensor *t = &node->t;
    ls_step step = {0};
    for (int i = 0; i < 6 && t->src[i]; i++)
        if (!ls_has_float_rows(t->src[i])) return false;
    if (node->op == OP_GATED_DELTA_NET && !t->src[6])
        step = (ls_step){.run = delta_rule, .items = t->src[2]->ne[1] * t->src[2]->ne[3]};
    if (node->op == OP_SSM_SCAN) step = (ls_step){.run = scan, .items = t->src[1]->ne[1] * t->src[1]->ne[3]};
    if (node->op == OP_SSM_CONV) step = (ls_step){.run = convolve, .items = LS_CEIL(t->ne[0], channels_per_item(t))};
    if (node->op == OP_CPY && is_one_piece(t) && is_one_piece(t->src[0]) && ls_may_overwrite(t, t->src[0]))
        step = (ls_step){.run = copy_piece, .items = (int64_t)LS_CEIL(float_bytes(t), COPIED_PER_ITEM)};
    if (step.run) ls_add_step(p, node, step);
    return step.run != NULL;
}
