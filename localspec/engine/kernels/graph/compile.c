/* Turns a graph's nodes into steps.
 *
 * ggml's allocator has already given later nodes the memory of earlier ones, assuming that they run in order.
 * So a step covers only nodes that follow each other, and a result that is computed early gets memory of ours.
 */
#include <stdlib.h>

#include "program.h"

enum { MOST_STEPS_PER_NODE = 3 };
enum { INDEX_SHIFT = 12, MOST_NODES = (1 << (31 - INDEX_SHIFT)) - 1 }; /* a node's index is kept in its unused flags */

const char *ls_op_name(int op) {
#define X(name) #name,
    static const char *const names[] = {LS_OPS(X) "OTHER", NULL};
#undef X
    return names[op];
}

ls_op ls_op_of(ls_program *p, const ls_tensor *t) {
    const char *name = p->hook->engine->op_name(t);
    const int slot = t->op & 255;
    if (p->known[slot].name != name) {
        int op = 0;
        while (op < OP_OTHER && strcmp(ls_op_name(op), name)) op++;
        p->known[slot].name = name;
        p->known[slot].op = (ls_op)op;
    }
    return p->known[slot].op;
}

void *ls_allocate(ls_program *p, size_t bytes) {
    void **block = calloc(1, bytes + 128);
    if (!block) {
        ls_report(p->hook, LS_FAILED_MEMORY);
        return NULL;
    }
    *block = p->allocations;
    p->allocations = block;
    return (void *)LS_ROUND_UP((uintptr_t)(block + 1), 64);
}

static void free_allocations(ls_program *p) {
    for (void **block; (block = p->allocations) != NULL; free(block)) p->allocations = *block;
}

void ls_free_program(ls_program *p) {
    free_allocations(p);
    const ls_scratch *all[] = {&p->node_memory, &p->step_memory, &p->lists, &p->activations, &p->partials, &p->foreign};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i]->allocation);
    for (int i = 0; i < LS_VIEWS; i++) ls_free_view(p->views + i);
    free(p);
}

ls_step *ls_add_step(ls_program *p, const ls_node *node, ls_step step) {
    step.node = node;
    step.out = &node->t;
    p->steps[p->step_count] = step;
    return p->steps + p->step_count++;
}

ls_node *ls_node_of(const ls_program *p, const ls_tensor *t) {
    return (uintptr_t)t - (uintptr_t)p->nodes < (size_t)p->node_count * sizeof *p->nodes ? (ls_node *)t : NULL;
}

ls_node *ls_next_node(const ls_program *p, const ls_node *node) {
    for (ls_node *next = p->nodes + (node - p->nodes) + 1; next < p->nodes + p->node_count; next++)
        if (!next->done) return next;
    return NULL;
}

ls_node *ls_sole_reader(const ls_program *p, const ls_node *node) {
    ls_node *next = ls_next_node(p, node);
    return next && !node->t.view_src && node->readers == 1 && node->last_read == next - p->nodes ? next : NULL;
}

static uintptr_t end_of(const ls_tensor *t) {
    return (uintptr_t)ls_row_at(t, t->ne[1] - 1, t->ne[2] - 1, t->ne[3] - 1) + (size_t)t->ne[0] * t->nb[0];
}

bool ls_may_overwrite(const ls_tensor *out, const ls_tensor *in) {
    if (end_of(out) <= (uintptr_t)in->data || end_of(in) <= (uintptr_t)out->data) return true;
    return out->data == in->data && ls_same_shape(out, in) && !memcmp(out->nb, in->nb, sizeof in->nb);
}

static ls_tensor *copy_of(const ls_program *p, ls_tensor **nodes, ls_tensor *t) {
    const int index = t ? t->flags >> INDEX_SHIFT : -1;
    return index >= 0 && index < p->node_count && nodes[index] == t ? &p->nodes[index].t : t;
}

static void note_read(const ls_program *p, const ls_tensor *t, int reader) {
    ls_node *root = ls_node_of(p, ls_root(t));
    if (root) {
        root->readers++;
        root->last_read = LS_MAX(root->last_read, reader);
    }
}

static void copy_nodes(ls_program *p, ls_tensor **nodes, int count) {
    p->hook->final_norm = NULL;
    for (int i = 0; i < count; i++) {
        ls_node *node = p->nodes + i;
        ls_tensor *t = &node->t;
        nodes[i]->flags = (nodes[i]->flags & ((1 << INDEX_SHIFT) - 1)) | i << INDEX_SHIFT;
        *t = *nodes[i];
        p->node_count = i + 1;
        node->op = ls_op_of(p, t);
        node->done = node->op <= OP_TRANSPOSE || ls_is_empty(t) || !(t->flags & (LS_FLAG_COMPUTE | LS_FLAG_OURS));
        node->readers = node->last_read = 0;
        node->detail = NULL;
        t->view_src = copy_of(p, nodes, t->view_src);
        for (size_t s = 0; s < sizeof t->src / sizeof *t->src; s++) {
            t->src[s] = copy_of(p, nodes, t->src[s]);
            if (t->src[s] && !node->done) note_read(p, t->src[s], i);
        }
        if (t->flags & LS_FLAG_OUTPUT || p->hook->options & LS_BESIDE_GPU) note_read(p, t, count);
        if (t->name[0] == 'r' && !strcmp(t->name, "result_norm")) p->hook->final_norm = nodes[i];
    }
}

/* llama.cpp casts the whole of an F32 cache to F16 in every pass. Attention reads the cache itself instead. */
static void drop_cache_casts(ls_program *p) {
    for (ls_node *node = p->nodes; node < p->nodes + p->node_count; node++)
        for (int s = LS_KEYS; s <= LS_VALUES && node->op == OP_FLASH_ATTN_EXT; s++) {
            ls_node *cast = ls_node_of(p, node->t.src[s]);
            if (!cast || cast->op != OP_CPY || cast->readers > 2) continue; /* a cast counts as its own reader */
            ls_tensor *source = cast->t.src[0];
            if (ls_has_float_rows(source) && source->view_src && !source->view_src->op) {
                node->t.src[s] = source;
                cast->done = true;
            }
        }
}

void ls_compile(ls_program *p, ls_tensor **nodes, int count) {
    ls_hook *hook = p->hook;
    free_allocations(p);
    p->compiled = false;
    p->node_count = p->step_count = p->table_count = p->family_count = p->view_count = 0;
    memset(&p->spare, 0, sizeof p->spare);
    p->nodes = ls_reserve(hook, &p->node_memory, (size_t)count * sizeof *p->nodes);
    p->steps = ls_reserve(hook, &p->step_memory, (size_t)count * MOST_STEPS_PER_NODE * sizeof *p->steps);
    if (count > MOST_NODES) ls_report(hook, LS_FAILED_OTHER);
    if (hook->reports & (LS_FAILED_MEMORY | LS_FAILED_OTHER)) return;
    copy_nodes(p, nodes, count);
    drop_cache_casts(p);
    for (ls_node *node = p->nodes; node < p->nodes + count; node++) {
        if (node->done) continue;
        const bool product = node->op == OP_MUL_MAT || node->op == OP_MUL_MAT_ID,
                   attention = node->op == OP_FLASH_ATTN_EXT;
        const bool ours = product               ? ls_compile_product(p, node) || ls_compile_rows(p, node)
                          : attention           ? ls_compile_attention(p, node)
                          : node->op == OP_ROPE ? ls_compile_rope(p, node)
                                                : ls_compile_delta(p, node) || ls_compile_recurrent(p, node) ||
                                                      ls_compile_copies(p, node) || ls_compile_rows(p, node);
        if (hook->reports & LS_FAILED_MEMORY) return;
        if (!ours && (product || attention)) ls_report(hook, LS_DECLINED); /* ggml's depend on the batch */
        if (!ours) ls_compile_foreign(p, node);
    }
    for (int i = p->step_count - 2; i >= 0; i--)
        p->steps[i].next_product = p->steps[i + 1].reads_weights ? p->steps + i + 1 : p->steps[i + 1].next_product;
    p->token_bytes = ls_count_token_bytes(p);
    p->compiled = true;
}
