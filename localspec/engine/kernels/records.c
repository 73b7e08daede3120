/* What is remembered between graphs: each weight's panels, and the order in which cache cells were written. */
#include <stdlib.h>

#include "hook.h"

#define SLAB_BYTES ((size_t)64 << 20)

static ls_record **slot_of(ls_record **table, size_t slots, const ls_tensor *tensor) {
    size_t at = (size_t)((uint64_t)(uintptr_t)tensor * 0x9e3779b97f4a7c15ull >> 40) % slots;
    while (table[at] && table[at]->tensor != tensor) at = (at + 1) % slots;
    return table + at;
}

static bool grow(ls_hook *hook) {
    const size_t slots = LS_MAX(64, 2 * hook->record_slots);
    ls_record **table = calloc(slots, sizeof *table);
    if (!table) return false;
    for (size_t i = 0; i < hook->record_slots; i++)
        if (hook->records[i]) *slot_of(table, slots, hook->records[i]->tensor) = hook->records[i];
    free(hook->records);
    hook->records = table;
    hook->record_slots = slots;
    return true;
}

ls_record *ls_record_of(ls_hook *hook, const ls_tensor *tensor, bool create) {
    if (2 * hook->record_count >= hook->record_slots && !grow(hook)) return ls_fail(hook, LS_FAILED_MEMORY), NULL;
    ls_record **slot = slot_of(hook->records, hook->record_slots, tensor);
    if (*slot || !create) return *slot;
    if (!(*slot = calloc(1, sizeof **slot))) return ls_fail(hook, LS_FAILED_MEMORY), NULL;
    (*slot)->tensor = tensor;
    hook->record_count++;
    return *slot;
}

/* Matrices follow each other in the order of use, so prefetching runs on from one into the next. */
static uint8_t *allocate(ls_hook *hook, size_t bytes) {
    ls_slab *slab = hook->slabs;
    bytes = LS_ROUND_UP(bytes, 64);
    if (!slab || slab->bytes - slab->used < bytes) {
        if (!(slab = calloc(1, sizeof *slab))) return NULL;
        slab->bytes = LS_MAX(bytes, SLAB_BYTES);
        if (!(slab->pages = ls_pages_new(slab->bytes))) return free(slab), NULL;
        slab->next = hook->slabs;
        hook->slabs = slab;
    }
    slab->used += bytes;
    return slab->pages + slab->used - bytes;
}

static size_t panel_count(const ls_tensor *w) { return (size_t)(LS_CEIL(w->ne[1], LS_PANEL) * w->ne[2]); }

ls_record *ls_panels_for(ls_hook *hook, const ls_tensor *weights) {
    const ls_format *f = ls_format_of(weights->type);
    if (!(hook->options & LS_REPACK) || !f || weights->op || weights->view_src || weights->ne[3] != 1 ||
        !weights->buffer || hook->engine->buffer_usage(weights->buffer) != LS_USAGE_WEIGHTS)
        return NULL;
    ls_record *record = ls_record_of(hook, weights, true);
    if (record && !record->panels) record->panels = allocate(hook, panel_count(weights) * ls_panel_bytes(*f, weights->ne[0]));
    if (record && !record->panels) return ls_fail(hook, LS_FAILED_MEMORY), NULL;
    return record;
}

/* The first product with a matrix repacks it, on all threads. The one that finishes last gives the file's
 * copy back to the system, so memory never holds more than one matrix twice. */
void ls_finish_packing(ls_hook *hook, ls_record *record) {
    const ls_tensor *w = record->tensor;
    const size_t count = panel_count(w);
    if (ls_load(&record->packed) == count) return;
    const size_t per_matrix = count / (size_t)w->ne[2], bytes = ls_panel_bytes(*ls_format_of(w->type), w->ne[0]);
    /* Threads start far apart, or they would queue for the same page faults. */
    const size_t lanes = 8, stretch = LS_CEIL(count, lanes);
    for (size_t claim; (claim = ls_increment(&record->claimed) - 1) < stretch * lanes;) {
        const size_t panel = claim % lanes * stretch + claim / lanes, row = panel % per_matrix * LS_PANEL;
        if (panel >= count) continue;
        ls_pack_panel(w->type, (const uint8_t *)w->data + panel / per_matrix * w->nb[2] + row * w->nb[1], w->nb[1],
                      (int)LS_MIN((size_t)w->ne[1] - row, LS_PANEL), w->ne[0], record->panels + panel * bytes);
        if (ls_increment(&record->packed) < count) continue;
        if (!strcmp(hook->engine->buffer_name(w->buffer), "CPU_Mapped")) ls_pages_evict(w->data, w->nb[3]);
        if (hook->options & LS_LOCK && !ls_pages_lock(record->panels, count * bytes)) ls_fail(hook, LS_FAILED_LOCK);
    }
    while (ls_load(&record->packed) < count) ls_yield();
}

/* A token is always cached after the tokens that it attends to. So the order of writing is the order of
 * positions, whichever cells llama.cpp chose, and attention can sum in that order. */
void ls_note_cache_write(ls_hook *hook, const ls_tensor *set_rows) {
    const ls_tensor *cache = set_rows->view_src, *cells = set_rows->src[1];
    if (!cache || cache->op || cells->op || cells->type != T_I64 || set_rows->ne[1] != cache->ne[1] || cache->ne[2] != 1) return;
    if (!cache->buffer || cache->buffer == cells->buffer) return; /* a graph's own tensor, not a cache */
    ls_record *record = ls_record_of(hook, cache, true);
    if (!record) return;
    if (!record->written) {
        if (!(record->written = calloc((size_t)cache->ne[1], sizeof *record->written))) {
            ls_fail(hook, LS_FAILED_MEMORY);
            return;
        }
        /* Nothing is cached yet. A cell can fill a small page, so with those every cell would miss the TLB. */
        ls_pages_renew(cache->data, cache->nb[3]);
    }
    for (int64_t i = 0; i < cells->ne[0]; i++) {
        const int64_t cell = ((const int64_t *)cells->data)[i];
        if (cell >= 0 && cell < cache->ne[1]) record->written[cell] = ++hook->clock;
    }
}

void ls_free_records(ls_hook *hook) {
    for (size_t i = 0; i < hook->record_slots; i++) {
        if (hook->records[i]) free(hook->records[i]->written);
        free(hook->records[i]);
    }
    free(hook->records);
    for (ls_slab *slab = hook->slabs, *next; slab; slab = next) {
        next = slab->next;
        ls_pages_free(slab->pages, slab->bytes);
        free(slab);
    }
}
