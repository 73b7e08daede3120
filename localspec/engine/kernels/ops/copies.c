/* The steps that only move 32-bit values, with any strides: copies, concatenations, repeats and fills. */
#include "graph/program.h"

enum { VALUE = 4, ITEM_VALUES = 8192, LONG_ROW = 16, SCATTERED_WIDTH = 1024, SCATTERED_ROWS = 64 };

/* Values from one place to another. Axis 0 is the inner loop. */
typedef struct {
    uint8_t *to;
    const uint8_t *from;
    int64_t ne[4];
    size_t to_nb[4], from_nb[4];
    const ls_tensor *ids; /* if set, where each index of axis 1 goes, below `id_limit` */
    int64_t id_limit;
    int64_t width, height; /* of an item */
} box;

static int64_t rows_of(const box *b) { return b->ne[1] * b->ne[2] * b->ne[3]; }

static void move_values(ls_program *p, const ls_step *step, int64_t item, int thread) {
    const box b = *(const box *)step->detail;
    const int64_t across = LS_CEIL(b.ne[0], b.width), first = item % across * b.width;
    const size_t count = (size_t)LS_MIN(b.width, b.ne[0] - first);
    for (int64_t row = item / across * b.height, end = LS_MIN(row + b.height, rows_of(&b)); row < end; row++) {
        const int64_t at[4] = {first, row % b.ne[1], row / b.ne[1] % b.ne[2], row / b.ne[1] / b.ne[2]};
        const int64_t id = b.ids ? ((const int32_t *)b.ids->data)[at[1]] : at[1];
        if (b.ids && (id < 0 || id >= b.id_limit)) {
            ls_report(p->hook, LS_FAILED_OTHER);
            return;
        }
        uint8_t *to = b.to;
        const uint8_t *from = b.from;
        for (int axis = 0; axis < 4; axis++) {
            to += (size_t)(axis == 1 ? id : at[axis]) * b.to_nb[axis];
            from += (size_t)at[axis] * b.from_nb[axis];
        }
        if (b.to_nb[0] == VALUE && b.from_nb[0] == VALUE) memmove(to, from, count * VALUE);
        else
            LS_FOR_BY(4, size_t i = 0; i < count; i++) memcpy(to + i * b.to_nb[0], from + i * b.from_nb[0], VALUE);
    }
}

static box box_of(const ls_tensor *to, const ls_tensor *from, const int64_t ne[4]) {
    box b = {.to = to->data, .from = from->data};
    memcpy(b.ne, ne, sizeof b.ne);
    memcpy(b.to_nb, to->nb, sizeof b.to_nb);
    memcpy(b.from_nb, from->nb, sizeof b.from_nb);
    return b;
}

/* The longest axis becomes the inner one, unless that has long rows in one piece already. */
static void add_box(ls_program *p, const ls_node *node, box given) {
    box *b = ls_allocate(p, sizeof *b);
    if (!b || !given.ne[0] || !rows_of(&given)) return;
    int inner = 0;
    const bool fine = given.ne[0] >= LONG_ROW && given.to_nb[0] == VALUE && given.from_nb[0] == VALUE;
    for (int axis = given.ids ? 2 : 1; axis < 4 && !fine; axis++)
        if (given.ne[axis] > given.ne[inner]) inner = axis;
    *b = given;
    for (int axis = 0; axis < 4; axis++) {
        const int old = axis == 0 ? inner : axis == inner ? 0 : axis;
        b->ne[axis] = given.ne[old];
        b->to_nb[axis] = given.to_nb[old];
        b->from_nb[axis] = given.from_nb[old];
    }
    const bool scattered = b->to_nb[0] != VALUE || b->from_nb[0] > VALUE; /* then rows share cache lines */
    b->width = LS_MIN(b->ne[0], scattered ? SCATTERED_WIDTH : ITEM_VALUES);
    b->height = scattered ? SCATTERED_ROWS : LS_CEIL(ITEM_VALUES, b->width);
    const int64_t items = LS_CEIL(b->ne[0], b->width) * LS_CEIL(rows_of(b), b->height);
    ls_add_step(p, node, (ls_step){.run = move_values, .items = items, .detail = b});
}

static bool is_one_piece(const ls_tensor *t) {
    size_t stride = VALUE;
    for (int axis = 0; axis < 4; stride *= (size_t)t->ne[axis++])
        if (t->ne[axis] > 1 && t->nb[axis] != stride) return false;
    return true;
}

static bool add_copy(ls_program *p, const ls_node *node) {
    const ls_tensor *to = &node->t, *from = to->src[0];
    const bool reshapes = !ls_same_shape(to, from);
    if (!ls_may_overwrite(to, from) || (reshapes && !is_one_piece(to) && !is_one_piece(from))) return false;
    box b = box_of(to, from, is_one_piece(to) ? from->ne : to->ne);
    size_t *strides = is_one_piece(to) ? b.to_nb : b.from_nb;
    for (int axis = 0; axis < 4 && reshapes; axis++)
        strides[axis] = axis ? strides[axis - 1] * (size_t)b.ne[axis - 1] : VALUE;
    add_box(p, node, b);
    return true;
}

/* Whether it stores the snapshots of a convolution's input, whose rows are too short to go one by one. */
static bool scatters(const ls_node *node) {
    const ls_tensor *t = &node->t, *ids = t->src[1];
    return node->op == OP_SET_ROWS && t->type == T_F32 && t->ne[0] < LONG_ROW && ids->type == T_I32 &&
           ls_rows(ids) == 1;
}

/* A convolution's input has a short row of tokens for each channel. If only we read it, it gets a row of channels
 * for each token instead, which is how the tokens arrive and how a vector wants them. */
static void lay_out_by_token(ls_program *p, ls_node *node) {
    ls_tensor *t = &node->t;
    const size_t old = t->nb[1], row = (size_t)t->ne[1] * VALUE;
    if (t->op_params[0] || t->view_src || t->ne[0] < 2 || t->src[1]->nb[1] != VALUE) return;
    if (node->last_read >= p->node_count) return;
    for (const ls_node *later = node + 1; later <= p->nodes + node->last_read; later++) {
        const ls_tensor *l = &later->t;
        for (int axis = 0; axis < 4 && l->view_src == t; axis++) {
            const bool known = l->nb[axis] == VALUE || l->nb[axis] == old || l->nb[axis] == t->nb[2];
            if (later->op != OP_VIEW || l->view_offs >= old || l->ne[0] > t->ne[0] || (l->ne[axis] > 1 && !known))
                return;
        }
        const bool takes =
            later->op == OP_CPY || scatters(later) || (later->op == OP_SSM_CONV && l->src[1]->ne[0] <= LS_MOST_TAPS);
        for (size_t s = 0; s < sizeof l->src / sizeof *l->src && !later->done; s++)
            if (l->src[s] && ls_root(l->src[s]) == t && (s || !takes)) return;
    }
    for (ls_node *view = node; view <= p->nodes + node->last_read; view++) {
        ls_tensor *v = &view->t;
        if (ls_root(v) != t) continue;
        v->data = (uint8_t *)t->data + v->view_offs / VALUE * row;
        for (int axis = 0; axis < 4; axis++)
            if (v->ne[axis] > 1) v->nb[axis] = v->nb[axis] == VALUE ? row : v->nb[axis] == old ? VALUE : v->nb[axis];
    }
}

bool ls_compile_copies(ls_program *p, ls_node *node) {
    const ls_tensor *t = &node->t, *a = t->src[0], *b = t->src[1];
    if (!a || a->type != t->type || (t->type != T_F32 && t->type != T_I32)) return false;
    box moved = box_of(t, a, t->ne);
    switch (node->op) {
    case OP_CPY:
    case OP_CONT:
    case OP_DUP: return add_copy(p, node);
    case OP_CONCAT:
        lay_out_by_token(p, node);
        add_box(p, node, box_of(t, a, a->ne));
        moved = box_of(t, b, b->ne);
        moved.to += (size_t)a->ne[t->op_params[0]] * t->nb[t->op_params[0]];
        break;
    case OP_REPEAT:
        for (int axis = 0; axis < 4; axis++) {
            if (a->ne[axis] != 1 && a->ne[axis] != t->ne[axis]) return false;
            if (a->ne[axis] == 1) moved.from_nb[axis] = 0;
        }
        break;
    case OP_FILL:
        moved.from = (const uint8_t *)t->op_params;
        memset(moved.from_nb, 0, sizeof moved.from_nb);
        break;
    case OP_SET_ROWS:
        if (!scatters(node)) return false;
        moved = box_of(t, a, a->ne);
        moved.ids = b;
        moved.id_limit = t->ne[1];
        break;
    default: return false;
    }
    add_box(p, node, moved);
    return true;
}
