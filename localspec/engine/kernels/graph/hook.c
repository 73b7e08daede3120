/* How the kernels enter llama.cpp.
 *
 * Its `cb_eval` offers every node before a graph runs. `ls_offer` lists them and tells ggml to skip all but one,
 * the trigger, which it turns into a custom operation. ggml, on one thread, then calls `ls_compute` for that
 * one, and the whole pass runs inside the call. A graph that llama.cpp reuses comes back already rewritten,
 * and ggml is then told to stop after the trigger.
 */
#include <stdlib.h>

#include "program.h"

/* Kept in the trigger's parameters, after ggml's own. */
typedef struct {
    uint32_t serial;
    int32_t op, op_params[8]; /* what the node was; its other parameters are zero */
} trigger_note;

_Static_assert(LS_CUSTOM_BYTES + sizeof(trigger_note) <= sizeof(((ls_tensor *)0)->op_params), "the note must fit");

const char *ls_isa_name(int index) { return ls_isa_at(index) ? ls_isa_at(index)->name : NULL; }

bool ls_repacks(int type) { return type != T_EXPANDED && ls_format_of(type); }

bool ls_expands(int type) { return ls_grid_unit(type) != 0; }

/* `probe` is a 2 x 3 x 5 x 7 F16 node named "probe", made by ggml from `source`, with its data at `data`. */
bool ls_layout_matches(const ls_tensor *probe, const ls_tensor *source, const void *data, size_t tensor_bytes) {
    return probe->type == T_F16 && probe->ne[0] == 2 && probe->ne[3] == 7 && probe->nb[0] == 2 && probe->nb[3] == 60 &&
           probe->op && !source->op && probe->src[0] == source && !probe->src[1] && !probe->view_src &&
           probe->data == data && !strncmp(probe->name, "probe", sizeof probe->name) && tensor_bytes == sizeof *probe;
}

ls_hook *ls_hook_new(const ls_engine *engine, int isa_index, int options) {
    ls_hook *hook = ls_isa_at(isa_index) ? calloc(1, sizeof *hook) : NULL;
    if (!hook || !(hook->program = calloc(1, sizeof *hook->program))) {
        free(hook);
        return NULL;
    }
    hook->program->hook = hook;
    hook->engine = engine;
    hook->isa = ls_isa_at(isa_index);
    hook->options = options;
    hook->threads = 1;
    return hook;
}

static bool zero_from(const ls_tensor *node, size_t bytes) {
    for (size_t i = bytes / 4; i < sizeof node->op_params / 4; i++)
        if (node->op_params[i]) return false;
    return true;
}

/* Copy the op and parameters of a custom node that calls `ls_compute`. False if they leave no room for a note. */
bool ls_hook_adopt(ls_hook *hook, const ls_tensor *custom) {
    hook->custom_op = custom->op;
    memcpy(hook->custom_params, custom->op_params, LS_CUSTOM_BYTES);
    return zero_from(custom, LS_CUSTOM_BYTES);
}

void ls_hook_free(ls_hook *hook) {
    ls_free_program(hook->program);
    ls_free_kept(&hook->kept);
    ls_free_records(hook);
    for (int i = 0; i < LS_THREAD_LIMIT; i++) free(hook->own[i].allocation);
    free(hook->offered);
    free(hook);
}

void ls_hook_prepare(ls_hook *hook, int threads, bool far_ahead, const uint64_t *cancel, void (*alongside)(void)) {
    hook->alongside = alongside;
    hook->far_ahead = far_ahead;
    hook->threads = LS_MAX(1, LS_MIN(threads, LS_THREAD_LIMIT));
    hook->cancel = cancel;
}

void ls_hook_pad(ls_hook *hook, bool on) { hook->padded = on; }

int ls_hook_reports(ls_hook *hook) {
    if (hook->offered_count && !hook->has_trigger && !(hook->options & LS_BESIDE_GPU))
        ls_report(hook, LS_FAILED_OTHER); /* nothing ran them */
    const uint64_t reports = hook->reports;
    hook->reports &= LS_DECLINED | LS_NOT_PORTABLE | LS_FOREIGN;
    hook->offered_count = 0;
    hook->has_trigger = false;
    return (int)reports;
}

/* llama.cpp marks this node as an output, so it outlasts the graph's run. NULL unless it has the given shape. */
const float *ls_final_states(const ls_hook *hook, int64_t rows, int64_t width) {
    const ls_tensor *t = hook->final_norm;
    return t && t->type == T_F32 && t->ne[0] == width && t->ne[1] == rows && t->nb[1] == (size_t)width * sizeof(float)
               ? t->data
               : NULL;
}

static bool is_trigger(const ls_hook *hook, const ls_tensor *node) {
    return node->op == hook->custom_op && !memcmp(node->op_params, hook->custom_params, LS_CUSTOM_BYTES);
}

static void make_trigger(ls_hook *hook, ls_tensor *node) {
    trigger_note note = {.op = node->op};
    memcpy(note.op_params, node->op_params, sizeof note.op_params);
    node->op = hook->custom_op;
    memcpy(node->op_params, hook->custom_params, LS_CUSTOM_BYTES);
    memcpy((uint8_t *)node->op_params + LS_CUSTOM_BYTES, &note, sizeof note);
}

static trigger_note note_of(const ls_tensor *trigger) {
    trigger_note note;
    memcpy(&note, (const uint8_t *)trigger->op_params + LS_CUSTOM_BYTES, sizeof note);
    return note;
}

static bool is_compiled(const ls_hook *hook, const ls_tensor *trigger) {
    return hook->program->compiled && note_of(trigger).serial == hook->serial;
}

/* While it answers false, ggml goes on offering before it runs anything. After a true it runs what it has offered,
 * and calls again without `ask`; a false then makes it skip the rest. */
bool ls_offer(ls_tensor *node, bool ask, void *user) {
    ls_hook *hook = user;
    const bool beside_gpu = hook->options & LS_BESIDE_GPU;
    if (!ask || (beside_gpu && !(node->buffer && hook->engine->buffer_is_host(node->buffer)))) return false;
    if (is_trigger(hook, node) && is_compiled(hook, node)) return true;
    if (hook->offered_count == hook->offered_room) {
        ls_tensor **more = realloc(hook->offered, (2 * hook->offered_room + 1024) * sizeof *more);
        if (more) {
            hook->offered = more;
            hook->offered_room = 2 * hook->offered_room + 1024;
        }
    }
    if (hook->offered_count < hook->offered_room) hook->offered[hook->offered_count++] = node;
    else ls_report(hook, LS_FAILED_MEMORY);
    if (!(node->flags & LS_FLAG_COMPUTE)) return false;
    if (beside_gpu && ls_op_of(hook->program, node) <= OP_TRANSPOSE) return false; /* it may be in the GPU's part */
    if (hook->has_trigger || ls_is_empty(node) ||
        !(is_trigger(hook, node) || zero_from(node, sizeof(((trigger_note *)0)->op_params)))) {
        node->flags ^= LS_FLAG_COMPUTE | LS_FLAG_OURS;
    } else {
        if (!is_trigger(hook, node)) make_trigger(hook, node);
        hook->has_trigger = true;
    }
    return false;
}

void ls_compute(ls_tensor *node, int index, int threads, void *user) {
    ls_hook *hook = user;
    if (index) return;
    if (!is_compiled(hook, node)) {
        trigger_note note = note_of(node);
        const ls_tensor trigger = *node; /* the compiler copies the node as it was */
        node->op = note.op;
        memset(node->op_params, 0, sizeof node->op_params);
        memcpy(node->op_params, note.op_params, sizeof note.op_params);
        ls_compile(hook->program, hook->offered, (int)hook->offered_count);
        note.serial = hook->serial = hook->serial % UINT32_MAX + 1;
        node->op = trigger.op;
        memcpy(node->op_params, trigger.op_params, LS_CUSTOM_BYTES);
        memcpy((uint8_t *)node->op_params + LS_CUSTOM_BYTES, &note, sizeof note);
    }
    hook->offered_count = 0;
    hook->has_trigger = false;
    ls_run_program(hook->program);
}

/* Run a graph that llama.cpp knows nothing of. */
void ls_run_nodes(ls_hook *hook, ls_tensor **nodes, int count) {
    hook->serial = hook->serial % UINT32_MAX + 1;
    ls_compile(hook->program, nodes, count);
    ls_run_program(hook->program);
}

/* ggml's abort callback. Without a hook it is polled after every node, too often for a Python function. */
bool ls_flag_is_set(void *flag) { return ls_load(flag) != 0; }

/* Pulls memory through the cache and does nothing else, to measure the limit that a pass is compared with. */
uint64_t ls_read_memory(const uint8_t *start, size_t bytes, size_t streams, size_t ahead) {
    const size_t apart = bytes / streams / 64 * 64;
    uint64_t sum = 0;
    for (size_t at = 0; at < apart; at += 64)
        for (size_t i = 0; i < streams; i++) {
            if (ahead) LS_PREFETCH((uintptr_t)start + i * apart + at + ahead);
            sum += start[i * apart + at];
        }
    return sum;
}
