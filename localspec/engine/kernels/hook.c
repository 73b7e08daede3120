/* How the kernels enter llama.cpp. Its `cb_eval` offers every node before a graph runs; `ls_offer` turns
 * matrix products and attention into custom operations, and ggml's threads then call `ls_compute`. */
#include <stdlib.h>

#include "hook.h"

_Static_assert(LS_CUSTOM_BYTES + sizeof(ls_note) <= sizeof(((ls_tensor *)0)->op_params), "the note must fit");

const char *ls_isa_name(int index) { return ls_isa_at(index) ? ls_isa_at(index)->name : NULL; }

bool ls_repacks(int type) { return type != T_EXPANDED && ls_format_of(type); }

bool ls_expands(int type) { return ls_grid_unit(type) != 0; }

/* `probe` is a 2 x 3 x 5 x 7 F16 node named "probe", made by ggml from `source`, with its data at `data`. */
bool ls_layout_matches(const ls_tensor *probe, const ls_tensor *source, const void *data) {
    return probe->type == T_F16 && probe->ne[0] == 2 && probe->ne[3] == 7 && probe->nb[0] == 2 && probe->nb[3] == 60 &&
           probe->op && !source->op && probe->src[0] == source && !probe->src[1] && !probe->view_src &&
           probe->data == data && !strncmp(probe->name, "probe", sizeof probe->name);
}

ls_hook *ls_hook_new(const ls_engine *engine, int isa_index, int options) {
    ls_hook *hook = ls_isa_at(isa_index) ? calloc(1, sizeof *hook) : NULL;
    if (!hook) return NULL;
    hook->engine = engine;
    hook->isa = ls_isa_at(isa_index);
    hook->options = options;
    hook->graph = 1;
    return hook;
}

/* Copy the op and parameters of a custom node that calls `ls_compute`. False if they leave no room for a note. */
bool ls_hook_adopt(ls_hook *hook, const ls_tensor *custom) {
    hook->custom_op = custom->op;
    memcpy(hook->custom_params, custom->op_params, LS_CUSTOM_BYTES);
    for (size_t i = LS_CUSTOM_BYTES / 4; i < sizeof custom->op_params / 4; i++)
        if (custom->op_params[i]) return false;
    return true;
}

void ls_hook_free(ls_hook *hook) {
    ls_free_head(&hook->head);
    ls_free_records(hook);
    for (ls_thread *t = hook->threads; t < hook->threads + LS_THREAD_LIMIT; t++) {
        free(t->rows.allocation);
        free(t->activations.allocation);
        free(t->panel.allocation);
        free(t->view.allocation);
        free(t->attention.allocation);
    }
    free(hook);
}

int ls_hook_take_failures(ls_hook *hook) {
    const int failures = (int)hook->failures;
    hook->failures = 0;
    return failures;
}

/* llama.cpp marks this node as an output, so it outlasts the graph's run. NULL unless it has the given shape. */
const float *ls_final_states(const ls_hook *hook, int64_t rows, int64_t width) {
    const ls_tensor *t = hook->final_norm;
    return t && t->type == T_F32 && t->ne[0] == width && t->ne[1] == rows && t->nb[1] == (size_t)width * sizeof(float) ? t->data : NULL;
}

static bool plan(ls_hook *hook, const ls_tensor *node, ls_note *note) {
    const ls_engine *engine = hook->engine;
    *note = (ls_note){.op = node->op};
    if ((node->op == engine->op_mul_mat || node->op == engine->op_mul_mat_id) && ls_can_multiply(hook, node)) {
        note->record = ls_panels_for(hook, node->src[0]);
        if (!hook->head.rows && ls_is_head(node->src[0])) hook->head.weights = node->src[0], hook->head.record = note->record;
        return true;
    }
    if (node->op == engine->op_flash_attn && ls_can_attend(hook, node)) {
        memcpy(&note->scale, node->op_params, sizeof(float));
        memcpy(&note->max_bias, node->op_params + 1, sizeof(float));
        memcpy(&note->softcap, node->op_params + 2, sizeof(float));
        const ls_tensor *keys = node->src[1], *cache = keys->view_src;
        if (cache && keys->data == cache->data && keys->nb[1] == cache->nb[1]) note->record = ls_record_of(hook, cache, false);
        return true;
    }
    return false;
}

/* Always answers false, so that ggml runs the graph in one piece. A reused graph comes back already rewritten. */
bool ls_offer(ls_tensor *node, bool ask, void *user) {
    ls_hook *hook = user;
    uint8_t *params = (uint8_t *)node->op_params;
    ls_note note;
    if (!ask) return true;
    if (hook->computed) hook->graph++, hook->computed = false, hook->final_norm = NULL;
    if (!strcmp(node->name, "result_norm")) hook->final_norm = node;
    if (node->op == hook->engine->op_set_rows) ls_note_cache_write(hook, node);
    if (node->op == hook->custom_op && !memcmp(params, hook->custom_params, LS_CUSTOM_BYTES)) {
        memcpy(&note, params + LS_CUSTOM_BYTES, sizeof note);
    } else if (plan(hook, node, &note)) {
        node->op = hook->custom_op;
        memcpy(params, hook->custom_params, LS_CUSTOM_BYTES);
    } else {
        return false;
    }
    note.ticket = ++hook->ticket;
    memcpy(params + LS_CUSTOM_BYTES, &note, sizeof note);
    return false;
}

void ls_compute(ls_tensor *node, int index, int threads, void *user) {
    ls_hook *hook = user;
    if (index >= LS_THREAD_LIMIT || !(node->ne[0] && node->ne[1] && node->ne[2] && node->ne[3])) return;
    ls_job job = {.hook = hook, .self = hook->threads + index, .node = node, .index = index, .threads = LS_MIN(threads, LS_THREAD_LIMIT)};
    memcpy(&job.note, (const uint8_t *)node->op_params + LS_CUSTOM_BYTES, sizeof job.note);
    if (index == 0 && !hook->computed) hook->computed = true;
    if (job.note.op == hook->engine->op_flash_attn) ls_attend(&job);
    else ls_multiply(&job);
}

/* ggml's abort callback. It is polled after every node, too often for a Python function. */
bool ls_flag_is_set(void *flag) { return ls_load(flag) != 0; }

/* Pulls memory through the cache and does nothing else, to measure the limit that a pass is compared with. */
uint64_t ls_read_memory(const uint8_t *start, size_t bytes, size_t ahead) {
    uint64_t sum = 0;
    for (size_t at = 0; at < bytes; at += 64) {
        if (ahead) LS_PREFETCH((uintptr_t)start + at + ahead);
        sum += start[at];
    }
    return sum;
}
