/* Shares out a node's work without barriers, and gives each thread its scratch memory. */
#include <stdlib.h>

#include "hook.h"

/* Each thread starts on its own contiguous share, which keeps its reads sequential, and then helps with the
 * others', so a slow core holds up no more than one item. A queue that bears another ticket counts as
 * untouched, so nobody has to reset it. */
bool ls_next_item(ls_job *job, int64_t items, int64_t *item) {
    const uint64_t ticket = job->note.ticket << 32;
    while (job->visited < job->threads) {
        const int owner = (job->index + job->visited) % job->threads;
        const int64_t first = items * owner / job->threads, end = items * (owner + 1) / job->threads;
        uint64_t *queue = &job->hook->threads[owner].queue;
        const uint64_t seen = ls_load(queue), taken = (seen ^ ticket) >> 32 ? 0 : seen & 0xffffffff;
        if (first + (int64_t)taken >= end) {
            job->visited++;
        } else if (ls_swap(queue, seen, ticket | (taken + 1))) {
            *item = first + (int64_t)taken;
            return true;
        }
    }
    return false;
}

void *ls_reserve(ls_hook *hook, ls_scratch *scratch, size_t bytes) {
    if (!scratch->allocation || bytes > scratch->bytes) {
        free(scratch->allocation);
        scratch->bytes = bytes + bytes / 4;
        scratch->allocation = malloc(scratch->bytes + 64);
        if (!scratch->allocation) return ls_fail(hook, LS_FAILED_MEMORY), NULL;
    }
    return (uint8_t *)scratch->allocation + (-(uintptr_t)scratch->allocation & 63);
}

void ls_fail(ls_hook *hook, uint64_t failure) {
    uint64_t seen;
    do seen = ls_load(&hook->failures);
    while (!ls_swap(&hook->failures, seen, seen | failure));
}
