/* The steps that treat each row on its own: norms, activations, arithmetic, routing and copies.
 *
 * This plain C is their definition, and the only version: compilers vectorise it without changing a bit.
 */
#include <stdlib.h>

#include "graph/program.h"

enum { FEW = 32 };           /* places of a ranking, for which insertion beats sorting */
enum { ITEM_VALUES = 8192 }; /* a few microseconds, below which a second thread gains nothing */

#define ROW(t) ls_row_at(t, at[1], at[2], at[3])
#define PART(t) ((float *)ROW(t) + at[0]) /* in a step that treats each value on its own */
#define PART_LENGTH LS_MIN(step->width, step->out->ne[0] - at[0])
#define ROW_FUNCTION(name) static void name(ls_program *p, const ls_step *step, const int64_t at[4], int thread)

static int64_t rows_per_item(const ls_tensor *t) { return LS_CEIL(ITEM_VALUES, t->ne[0]); }

/* A step that stores rows by index goes through those of its source. */
static const ls_tensor *walked(const ls_node *node) {
    return node->op == OP_SET_ROWS || node->op == OP_SUM_ROWS ? node->t.src[0] : &node->t;
}

static void run_rows(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const ls_tensor *t = walked(step->node);
    const int64_t across = LS_CEIL(t->ne[0], step->width), first = item / across * rows_per_item(t);
    const int64_t count = LS_MIN(rows_per_item(t), ls_rows(t) - first);
    int64_t at[4] = {item % across * step->width, first % t->ne[1], first / t->ne[1] % t->ne[2],
                     first / t->ne[1] / t->ne[2]};
    for (int64_t i = 0; i < count; i++) {
        step->row(p, step, at, thread);
        for (int axis = 1; axis < 4 && ++at[axis] == t->ne[axis]; axis++) at[axis] = 0;
    }
}

ls_step *ls_add_rows(ls_program *p, const ls_node *node, ls_row *row, void *detail) {
    const int64_t items = ls_is_empty(walked(node)) ? 0 : LS_CEIL(ls_rows(walked(node)), rows_per_item(walked(node)));
    return ls_add_step(
        p, node,
        (ls_step){.run = run_rows, .items = items, .row = row, .detail = detail, .width = walked(node)->ne[0]});
}

/* ---- Norms ---- */

/* `detail`, if any, is the weight of the multiplication that follows. */
void ls_normalise(ls_program *p, const ls_step *step, const int64_t at[4], int thread) {
    const ls_tensor *t = &step->node->t;
    const int64_t n = t->ne[0];
    const float *x = ROW(t->src[0]), *weight = step->detail ? ls_repeated_row(step->detail, at) : NULL,
                epsilon = ls_param(t, 0);
    float *y = ROW(step->out);
    if (step->node->op == OP_NORM) {
        const float mean = ls_sum(x, n) / (float)n;
        for (int64_t i = 0; i < n; i++) y[i] = x[i] - mean;
        x = y;
    }
    const float squares = ls_dot(x, x, n);
    const float scale =
        1 / (step->node->op == OP_L2_NORM ? LS_MAX(sqrtf(squares), epsilon) : sqrtf(squares / (float)n + epsilon));
    if (weight)
        for (int64_t i = 0; i < n; i++) y[i] = x[i] * scale * weight[i];
    else
        for (int64_t i = 0; i < n; i++) y[i] = x[i] * scale;
}

static void compile_norm(ls_program *p, ls_node *norm) {
    ls_node *product = ls_sole_reader(p, norm);
    ls_tensor *weight = product && product->op == OP_MUL && product->t.src[0] == &norm->t ? product->t.src[1] : NULL;
    ls_step *step = ls_add_rows(p, norm, ls_normalise, NULL);
    if (weight && !weight->op && ls_has_float_rows(weight) && weight->ne[0] == norm->t.ne[0] &&
        ls_has_float_rows(&product->t) && ls_may_overwrite(&product->t, norm->t.src[0]) &&
        ls_may_overwrite(&product->t, weight)) {
        step->detail = weight;
        step->out = &product->t;
        product->done = true;
    }
}

/* ---- Arithmetic ---- */

ROW_FUNCTION(combine) {
    const ls_tensor *t = step->out;
    const float *a = PART(t->src[0]), *b = ls_repeated_row(t->src[1], at);
    float *y = PART(t);
    const int64_t n = PART_LENGTH;
    if (t->src[1]->ne[0] > 1) b += at[0];
    const float only = b[0];
#define COMBINE(name, op) \
    case OP_##name: \
        if (t->src[1]->ne[0] == 1) \
            for (int64_t i = 0; i < n; i++) y[i] = a[i] op only; \
        else \
            for (int64_t i = 0; i < n; i++) y[i] = a[i] op b[i]; \
        break;
    switch (step->node->op) {
        COMBINE(ADD, +)
        COMBINE(SUB, -)
        COMBINE(MUL, *)
        COMBINE(DIV, /)
    default: break;
    }
#undef COMBINE
}

/* A square, or a rectifier. */
ROW_FUNCTION(bend) {
    const float *x = PART(step->out->src[0]);
    float *y = PART(step->out);
    const bool square = step->node->op == OP_SQR;
    for (int64_t i = 0, n = PART_LENGTH; i < n; i++) y[i] = square ? x[i] * x[i] : x[i] > 0 ? x[i] : 0;
}

static int64_t index_at(const ls_tensor *ids, int64_t i0, int64_t i1, int64_t i2) {
    const void *at = (const uint8_t *)ls_row_at(ids, i1, i2, 0) + (size_t)i0 * ids->nb[0];
    return ids->type == T_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

/* Each expert's own bias. */
ROW_FUNCTION(add_by_id) {
    const ls_tensor *t = step->out, *biases = t->src[1];
    const int64_t id = index_at(t->src[2], at[1], at[2], 0);
    const float *a = ROW(t->src[0]), *b = id >= 0 && id < biases->ne[1] ? ls_row_at(biases, id, 0, 0) : NULL;
    float *y = ROW(t);
    for (int64_t i = 0; i < t->ne[0]; i++) y[i] = b ? a[i] + b[i] : a[i];
}

ROW_FUNCTION(adjust) {
    const ls_tensor *t = step->out;
    const float *x = PART(t->src[0]), first = ls_param(t, 0), second = ls_param(t, 1);
    float *y = PART(t);
    const int64_t n = PART_LENGTH;
    if (step->node->op == OP_SUM_ROWS) y[0] = ls_sum(x, t->src[0]->ne[0]);
    else if (step->node->op == OP_SOFTPLUS)
        for (int64_t i = 0; i < n; i++) y[i] = ls_softplus(x[i]);
    else if (step->node->op == OP_EXP)
        for (int64_t i = 0; i < n; i++) y[i] = (float)ls_wide_exp(x[i]);
    else if (step->node->op == OP_CLAMP)
        for (int64_t i = 0; i < n; i++) y[i] = x[i] < first ? first : x[i] > second ? second : x[i];
    else
        for (int64_t i = 0; i < n; i++) y[i] = x[i] * first + second;
}

/* The Walsh-Hadamard transform, by which llama.cpp spreads outliers before it quantises a cache. */
ROW_FUNCTION(spread) {
    const int64_t n = step->out->ne[0];
    const float *x = ROW(step->out->src[1]), scale = 1 / sqrtf((float)n);
    float *y = ROW(step->out);
    for (int64_t i = 0; i < n; i++) y[i] = x[i] * scale;
    for (int64_t half = 1; half < n; half *= 2)
        for (float *low = y; low < y + n; low += 2 * half)
            for (int64_t i = 0; i < half; i++) {
                const float sum = low[i] + low[half + i];
                low[half + i] = low[i] - low[half + i];
                low[i] = sum;
            }
}

/* ---- Activations and routing ---- */

static bool is_gated(ls_op op) { return op >= OP_SWIGLU && op <= OP_SWIGLU_OAI; }

bool ls_activation_of(const ls_node *node, ls_activation *how) {
    const float root = 1.5957691216f; /* twice the root of 2 / pi: tanh(x) = 2 sigmoid(2x) - 1 */
    switch (node->op) {
    case OP_SILU:
    case OP_SWIGLU: *how = (ls_activation){.kind = LS_SWISH, .slope = 1}; return true;
    case OP_GELU:
    case OP_GEGLU: *how = (ls_activation){.kind = LS_SWISH, .slope = root, .cubic = root * 0.044715f}; return true;
    case OP_GELU_QUICK:
    case OP_GEGLU_QUICK: *how = (ls_activation){.kind = LS_SWISH, .slope = 1.702f}; return true;
    case OP_SWIGLU_OAI:
        *how =
            (ls_activation){.kind = LS_CLAMPED_SWISH, .slope = ls_param(&node->t, 2), .limit = ls_param(&node->t, 3)};
        return true;
    case OP_SIGMOID: *how = (ls_activation){.kind = LS_SIGMOID}; return true;
    case OP_TANH: *how = (ls_activation){.kind = LS_TANH}; return true;
    default: return false;
    }
}

ROW_FUNCTION(activate) {
    const ls_tensor *t = step->out;
    const float *x = PART(t->src[0]), *up = t->src[1] ? PART(t->src[1]) : NULL;
    ls_activation how;
    ls_activation_of(step->node, &how);
    if (is_gated(step->node->op) && !up) {
        up = x + (t->op_params[1] ? 0 : t->ne[0]); /* two halves */
        x += t->op_params[1] ? t->ne[0] : 0;
    }
    p->hook->isa->activate(&how, x, up, PART(t), PART_LENGTH);
}

ROW_FUNCTION(soft_max) {
    const ls_tensor *t = step->out, *mask = t->src[1];
    const float *x = ROW(t->src[0]), slope = ls_alibi_slope(ls_param(t, 1), (int)at[2], (int)t->ne[2]);
    const float sink = t->src[2] ? ((const float *)t->src[2]->data)[at[2]] : -INFINITY;
    const void *biases = mask ? ls_repeated_row(mask, at) : NULL;
    float *y = ROW(t), top = sink;
    for (int64_t i = 0; i < t->ne[0]; i++) {
        const float bias = mask ? ls_float_at(mask->type, biases, i) : 0;
        y[i] = bias == -INFINITY ? bias : x[i] * ls_param(t, 0) + slope * bias;
        top = LS_MAX(top, y[i]);
    }
    p->hook->isa->activate(&(ls_activation){.kind = LS_EXP, .slope = 1, .limit = top}, y, NULL, y, t->ne[0]);
    const float inverse = 1 / (ls_sum(y, t->ne[0]) + ls_exp(sink - top));
    for (int64_t i = 0; i < t->ne[0]; i++) y[i] *= inverse;
}

static int ascending(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* The lower index wins a tie. `detail`, if any, is the widest view that is read of the result. */
ROW_FUNCTION(rank) {
    const ls_tensor *t = step->out, *read = step->detail ? step->detail : t;
    const float *x = ROW(t->src[0]);
    const int64_t n = t->ne[0], wanted = read->ne[0];
    uint64_t *keys = ls_reserve(p->hook, p->hook->own + thread, (size_t)n * sizeof *keys);
    if (!keys) return;
    for (int64_t i = 0; i < n; i++) {
        const uint32_t bits = ls_u32(x + i), order = bits >> 31 ? ~bits : bits | 0x80000000u;
        const uint64_t key = (uint64_t)(t->op_params[0] ? ~order : order) << 32 | (uint64_t)i;
        int64_t place = wanted > FEW ? i : LS_MIN(i, wanted);
        for (; wanted <= FEW && place && key < keys[place - 1]; place--) keys[place] = keys[place - 1];
        keys[place] = key;
    }
    if (wanted > FEW) qsort(keys, (size_t)n, sizeof *keys, ascending);
    for (int64_t i = 0; i < wanted; i++) ((int32_t *)ROW(t))[i] = (int32_t)(uint32_t)keys[i];
}

/* A router reads only the first few of its ranking. NULL if anything else may be read. */
static ls_tensor *widest_read(const ls_program *p, const ls_node *node) {
    ls_tensor *widest = NULL;
    if (node->last_read >= p->node_count) return NULL;
    for (const ls_node *later = node + 1; later <= p->nodes + node->last_read; later++)
        for (size_t s = 0; s < sizeof later->t.src / sizeof *later->t.src && !later->done; s++) {
            ls_tensor *read = later->t.src[s];
            if (!read || ls_root(read) != &node->t) continue;
            if (read->view_offs || memcmp(read->nb, node->t.nb, 2 * sizeof *read->nb)) return NULL;
            if (!widest || read->ne[0] > widest->ne[0]) widest = read;
        }
    return widest && widest->ne[0] <= node->t.ne[0] ? widest : NULL;
}

/* A token's experts, each times its weight, and summed in order. `step->node` is the product. */
static void mix_experts(ls_program *p, const ls_step *step, int64_t token, int thread) {
    const ls_tensor *results = step->node->t.src[0], *weights = step->node->t.src[1];
    float *restrict y = ls_row_at(step->out, token, 0, 0);
    for (int64_t expert = 0, n = results->ne[0]; expert < results->ne[1]; expert++) {
        const float *x = ls_row_at(results, expert, token, 0),
                    weight = *(const float *)ls_row_at(weights, expert, token, 0);
        if (expert)
            for (int64_t i = 0; i < n; i++) y[i] += x[i] * weight;
        else
            for (int64_t i = 0; i < n; i++) y[i] = x[i] * weight;
    }
}

static bool is_expert_view(const ls_tensor *view, const ls_tensor *t, int64_t expert) {
    return view->data == ls_row_at(t, expert, 0, 0) && view->ne[0] == t->ne[0] && view->nb[1] == t->nb[2] &&
           ls_rows(view) == t->ne[2] && view->ne[1] == t->ne[2];
}

static bool compile_mixture(ls_program *p, ls_node *product) {
    const ls_tensor *t = &product->t, *weights = t->src[1];
    if (product->op != OP_MUL || t->ne[1] < 2 || product->readers != t->ne[1] || t->ne[3] != 1 || t->view_src)
        return false;
    if (weights->ne[0] != 1 || weights->ne[1] != t->ne[1] || weights->ne[2] != t->ne[2]) return false;
    ls_node *sum = ls_next_node(p, product);
    if (!sum || sum->op != OP_ADD || !is_expert_view(sum->t.src[0], t, 0)) return false;
    for (int64_t expert = 1;; expert++) {
        if (!is_expert_view(sum->t.src[1], t, expert)) return false;
        if (expert == t->ne[1] - 1) break;
        const ls_node *before = sum;
        if (!(sum = ls_sole_reader(p, before)) || sum->op != OP_ADD || sum->t.src[0] != &before->t) return false;
    }
    if (!ls_has_float_rows(&sum->t) || !ls_may_overwrite(&sum->t, t->src[0]) || !ls_may_overwrite(&sum->t, weights))
        return false;
    for (ls_node *each = product + 1; each <= sum; each++) each->done = true;
    ls_add_step(p, product, (ls_step){.run = mix_experts, .items = t->ne[2]})->out = &sum->t;
    return true;
}

/* ---- Copies ---- */

ROW_FUNCTION(get_row) {
    const ls_tensor *t = step->out, *table = t->src[0];
    const int64_t id = index_at(t->src[1], at[1], at[2], at[3]);
    if (id < 0 || id >= table->ne[1]) ls_report(p->hook, LS_FAILED_OTHER);
    else if (t->type == T_I32) memmove(ROW(t), ls_row_at(table, id, at[2], at[3]), (size_t)t->ne[0] * sizeof(int32_t));
    else ls_unpack_row(table->type, ls_row_at(table, id, at[2], at[3]), ROW(t), t->ne[0]);
}

void ls_write_row(const ls_hook *hook, int type, const float *from, void *to, int64_t n) {
    if (type == T_F16) hook->isa->to_halves(from, to, n);
    else if (ls_can_round_to(type)) ls_round_row(type, from, to, n);
    else hook->engine->types[type].from_float(from, to, n);
}

uint8_t *ls_row_to_set(const ls_tensor *t, const int64_t at[4]) {
    const ls_tensor *ids = t->src[1];
    const int64_t id = index_at(ids, at[1], at[2] % ids->ne[1], at[3] % ids->ne[2]);
    return id >= 0 && id < t->ne[1] ? ls_row_at(t, id, at[2], at[3]) : NULL;
}

ROW_FUNCTION(set_row) {
    const ls_tensor *t = step->out;
    uint8_t *to = ls_row_to_set(t, at);
    if (to) ls_write_row(p->hook, t->type, ROW(t->src[0]), to, t->ne[0]);
    else ls_report(p->hook, LS_FAILED_OTHER);
}

bool ls_can_set_rows(ls_program *p, const ls_node *node) {
    const ls_tensor *t = &node->t;
    if (node->op != OP_SET_ROWS || !ls_has_float_rows(t->src[0])) return false;
    if (t->type == T_F16 || ls_can_round_to(t->type)) return true;
    ls_report(p->hook, LS_NOT_PORTABLE);
    return p->hook->engine->types[t->type].from_float != NULL;
}

ROW_FUNCTION(copy_row) {
    ls_write_row(p->hook, step->out->type, ROW(step->out->src[0]), ROW(step->out), step->out->ne[0]);
}

ROW_FUNCTION(count_up) {
    for (int64_t i = 0; i < step->out->ne[0]; i++)
        ((float *)ROW(step->out))[i] = ls_param(step->out, 0) + ls_param(step->out, 2) * (float)i;
}

ROW_FUNCTION(to_integers) {
    for (int64_t i = 0; i < step->out->ne[0]; i++)
        ((int32_t *)ROW(step->out))[i] = (int32_t)((const float *)ROW(step->out->src[0]))[i];
}

static ls_row *row_function(const ls_node *node) {
    const ls_tensor *t = &node->t, *a = t->src[0], *b = t->src[1];
    ls_activation how;
    if (node->op == OP_MUL_MAT)
        return t->op_params[1] == LS_HINT_HADAMARD && ls_has_float_rows(b) && ls_same_shape(t, b) ? spread : NULL;
    if (node->op == OP_GET_ROWS && t->type == T_I32) return a->type == T_I32 && a->nb[0] == 4 ? get_row : NULL;
    if (node->op == OP_GET_ROWS)
        return t->type == T_F32 && ls_repacks(a->type) && a->nb[0] == (size_t)ls_format_of(a->type)->bytes ? get_row
                                                                                                           : NULL;
    if (node->op == OP_ARANGE) return count_up;
    if (!a || !ls_has_float_rows(a)) return NULL;
    if (node->op == OP_CPY && t->type == T_I32) return ls_same_shape(t, a) && t->nb[0] == 4 ? to_integers : NULL;
    if (node->op == OP_ARGSORT) return rank;
    if (node->op == OP_CPY || node->op == OP_CONT || node->op == OP_DUP)
        return ls_same_shape(t, a) && (ls_has_float_rows(t) || (t->type == T_F16 && t->nb[0] == 2)) ? copy_row : NULL;
    if (!ls_has_float_rows(t)) return NULL;
    switch (node->op) {
    case OP_ADD:
    case OP_SUB:
    case OP_MUL:
    case OP_DIV: return ls_has_float_rows(b) && (b->ne[0] == t->ne[0] || b->ne[0] == 1) ? combine : NULL;
    case OP_ADD_ID: return ls_has_float_rows(b) ? add_by_id : NULL;
    case OP_SCALE:
    case OP_CLAMP:
    case OP_SUM_ROWS:
    case OP_SOFTPLUS:
    case OP_EXP: return adjust;
    case OP_SQR:
    case OP_RELU: return bend;
    case OP_SOFT_MAX: return soft_max;
    case OP_RMS_NORM:
    case OP_NORM:
    case OP_L2_NORM: return ls_normalise;
    default: return ls_activation_of(node, &how) && (!b || ls_has_float_rows(b)) ? activate : NULL;
    }
}

/* A row as long as a vocabulary, as in a soft cap, is shared out too. */
static void cut_long_rows(ls_step *step) {
    ls_row *row = step->row;
    const bool by_value =
        row == combine || row == bend || row == activate || (row == adjust && step->node->op != OP_SUM_ROWS);
    if (!by_value || step->width <= ITEM_VALUES) return;
    step->items *= LS_CEIL(step->width, ITEM_VALUES);
    step->width = ITEM_VALUES;
}

bool ls_compile_rows(ls_program *p, ls_node *node) {
    ls_row *row = ls_can_set_rows(p, node) ? set_row : row_function(node);
    if (row == set_row) ls_track_write(p, node);
    if (row == ls_normalise) compile_norm(p, node);
    else if (row && !(row == combine && compile_mixture(p, node)))
        cut_long_rows(ls_add_rows(p, node, row, row == rank ? widest_read(p, node) : NULL));
    return row != NULL;
}
