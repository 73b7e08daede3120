/* Runs a program's steps on the pool, and hands ggml the operations that are not ours. */
#include "program.h"

static int64_t advance(ls_job *job, int thread) {
    ls_program *p = (ls_program *)job;
    ls_hook *hook = p->hook;
    while (++p->at < p->step_count) {
        ls_step *step = p->steps + p->at;
        if (hook->transfer.rows && !step->tracks_cells) continue;
        if (hook->cancel && ls_load(hook->cancel)) ls_report(hook, LS_CANCELLED);
        if (ls_load(&hook->reports) & (LS_FAILED_MEMORY | LS_FAILED_OTHER | LS_CANCELLED)) return 0;
        ls_profile_step(p, step, 0);
        if (step->begin) step->items = step->begin(p, step);
        ls_profile_step(p, step, step->items);
        if (step->items) return step->items;
    }
    if (hook->transfer.rows && !(ls_load(&hook->reports) & LS_FAILED_MEMORY)) ls_move_cells(p);
    return 0;
}

static void run(ls_job *job, int64_t item, int thread) {
    ls_program *p = (ls_program *)job;
    p->steps[p->at].run(p, p->steps + p->at, item, thread);
}

static void foresee(ls_job *job, int thread, int threads, ls_forecast *next) {
    const ls_program *p = (ls_program *)job;
    const ls_step *product = p->steps[p->at].next_product;
    if (!product || product == next->purpose) return;
    /* The weights have pushed the coming steps themselves out of the cache. */
    for (const ls_step *step = p->steps + p->at + 1; step < product; step++) {
        ls_fetch(step->node, offsetof(ls_tensor, name));
        ls_fetch(step->out, offsetof(ls_tensor, name));
    }
    ls_foresee_product(p, product, thread, threads, next);
}

void ls_run_program(ls_program *p) {
    if (!p->compiled) return;
    p->job = (ls_job){advance, run, foresee, p->hook->alongside};
    p->at = -1;
    ls_pool_run(&p->job, p->hook->threads);
    ls_profile_step(p, NULL, 0);
}

/* As a graph of one node, on one thread, so that OpenMP never starts. */
static int64_t run_foreign(ls_program *p, ls_step *step) {
    const ls_engine *engine = p->hook->engine;
    ls_tensor node = step->node->t;
    node.flags = LS_FLAG_COMPUTE;
    void *arena = ls_reserve(p->hook, &p->foreign, engine->graph_bytes);
    void *context = arena ? engine->context_new((ls_context_params){engine->graph_bytes, arena, true}) : NULL;
    if (!context) return 0;
    void *graph = engine->graph_new(context, 1, false);
    engine->graph_add(graph, &node);
    ls_plan plan = engine->graph_plan(graph, 1, NULL);
    plan.work = ls_reserve(p->hook, &p->partials, plan.work_bytes);
    if (plan.work && engine->graph_compute(graph, &plan)) ls_report(p->hook, LS_FAILED_OTHER);
    engine->context_free(context);
    return 0;
}

/* Those that only move values, or round once as IEEE 754 prescribes, give the same bits everywhere. */
static bool is_portable(const ls_program *p, const ls_node *node) {
    switch (node->op) {
    case OP_ADD:
    case OP_SUB:
    case OP_MUL:
    case OP_DIV:
    case OP_CPY:
    case OP_CONT:
    case OP_DUP:
    case OP_CONCAT:
    case OP_REPEAT:
    case OP_PAD:
    case OP_SQR:
    case OP_RELU:
    case OP_NEG:
    case OP_GET_ROWS:
    case OP_SET_ROWS: return p->hook->engine->types[node->t.type].block == 1;
    default: return false;
    }
}

void ls_compile_foreign(ls_program *p, ls_node *node) {
    ls_report(p->hook, is_portable(p, node) ? LS_FOREIGN : LS_FOREIGN | LS_NOT_PORTABLE);
    ls_add_step(p, node, (ls_step){.begin = run_foreign});
}
