/* Mamba's scan, and the convolution that comes before it and before the delta rule (delta.c).
 * As in rows.c, this plain C is their definition.
 *
 * A result holds the outputs and then some copies of the state: after the last token, the one before, and so on.
 */
#include "graph/program.h"

enum { CHANNELS = 512, TOKENS = 32 };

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
void ls_find_decays(const ls_program *p, const float *rates, int64_t count, float step, float *decays, int64_t n) {
    for (int64_t i = 0; i < count; i++) decays[i] = LS_MIN(rates[i] * step, 80);
    p->hook->isa->activate(&(ls_activation){.kind = LS_EXP, .slope = 1}, decays, NULL, decays, count);
    for (int64_t i = count; i < n; i++) decays[i] = decays[0];
}

/* Where a head's state goes after this token: into its copy, or into the last one until that is due. */
float *ls_state_after(const ls_tensor *node, const ls_tensor *x, int64_t item, int64_t token, int64_t size) {
    const int64_t heads = x->ne[1] * x->ne[3], back = LS_MIN(x->ne[2] - 1 - token, node->op_params[0] - 1);
    return (float *)node->data + x->ne[0] * ls_rows(x) + (back * heads + item) * size;
}

float *ls_output_of(const ls_tensor *node, const ls_tensor *x, int64_t head, int64_t token, int64_t sequence) {
    return (float *)node->data + ((sequence * x->ne[2] + token) * x->ne[1] + head) * x->ne[0];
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
        float *next = ls_state_after(node, x, item, token, x->ne[0] * n),
              *out = ls_output_of(node, x, head, token, sequence);
        ls_find_decays(p, (const float *)src[RATES]->data + head * src[RATES]->ne[0], src[RATES]->ne[0], size, decays,
                       n);
        for (int64_t j = 0; j < x->ne[0]; j++)
            out[j] = advance_row(state + j * n, next + j * n, decays, in, values[j] * size, read, n);
        state = next;
    }
}

/* Each channel's short causal convolution along the tokens, and the SiLU after it if that is fused. */
static void convolve(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const ls_tensor *node = &step->node->t, *input = node->src[0], *taps = node->src[1];
    const int64_t across = LS_CEIL(node->ne[0], CHANNELS), first = item % across * CHANNELS,
                  start = item / across * TOKENS;
    const int64_t count = LS_MIN(CHANNELS, node->ne[0] - first), tap_count = taps->ne[0];
    const size_t apart = input->nb[1] / sizeof(float); /* 1 if copies.c has laid it out by token */
    float weights[LS_MOST_TAPS][CHANNELS];
    const float *given = ls_row_at(taps, first, 0, 0);
    for (int64_t c = 0; c < count && tap_count == 4; c++) /* the usual count, which a compiler turns with shuffles */
        LS_FOR(int i = 0; i < 4; i++) weights[i][c] = given[4 * c + i];
    for (int64_t i = 0; i < tap_count && tap_count != 4; i++)
        for (int64_t c = 0; c < count; c++) weights[i][c] = given[c * tap_count + i];
    for (int64_t sequence = 0; sequence < node->ne[2]; sequence++)
        for (int64_t token = start; token < LS_MIN(start + TOKENS, node->ne[1]); token++) {
            float sums[CHANNELS] = {0};
            for (int64_t i = 0; i < tap_count; i++) {
                const uint8_t *row =
                    (const uint8_t *)ls_row_at(input, first, sequence, 0) + (size_t)(token + i) * input->nb[0];
                const float *x = (const float *)row;
                if (apart == 1)
                    for (int64_t c = 0; c < count; c++) sums[c] += x[c] * weights[i][c];
                else
                    for (int64_t c = 0; c < count; c++) sums[c] += x[(size_t)c * apart] * weights[i][c];
            }
            float *out = (float *)ls_row_at(step->out, token, sequence, 0) + first;
            if (step->out == node) memcpy(out, sums, (size_t)count * sizeof(float));
            else p->hook->isa->activate(&(ls_activation){.kind = LS_SWISH, .slope = 1}, sums, NULL, out, count);
        }
}

bool ls_compile_recurrent(ls_program *p, ls_node *node) {
    const ls_tensor *t = &node->t;
    const bool convolves = node->op == OP_SSM_CONV && t->src[0]->type == T_F32 && t->src[1]->ne[0] <= LS_MOST_TAPS;
    if (!convolves && node->op != OP_SSM_SCAN) return false;
    for (int i = convolves; i < 6 && t->src[i]; i++)
        if (!ls_has_float_rows(t->src[i])) return false;
    if (!convolves) return ls_add_step(p, node, (ls_step){.run = scan, .items = t->src[1]->ne[1] * t->src[1]->ne[3]});
    ls_node *silu = ls_sole_reader(p, node);
    ls_step *step = ls_add_step(
        p, node, (ls_step) { .run = convolve, .items = LS_CEIL(t->ne[0], CHANNELS) * LS_CEIL(t->ne[1], TOKENS) });
    if (silu && silu->op == OP_SILU && silu->t.data == t->data && ls_same_shape(&silu->t, t)) {
        step->out = &silu->t;
        silu->done = true;
    }
    return true;
}
