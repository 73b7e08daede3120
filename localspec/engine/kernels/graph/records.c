/* What a hook keeps between graphs: scratch memory, reports, and a record of each weight and cache. */
#include <stdlib.h>

#include "hook.h"

#define SLAB_BYTES ((size_t)64 << 20)

void *ls_reserve(ls_hook *hook, ls_scratch *scratch, size_t bytes) {
    if (!scratch->allocation || bytes > scratch->bytes) {
        free(scratch->allocation);
        scratch->bytes = bytes + bytes / 4;
        scratch->allocation = malloc(scratch->bytes + 64);
        if (!scratch->allocation) {
            ls_report(hook, LS_FAILED_MEMORY);
            return NULL;
        }
    }
    return (uint8_t *)scratch->allocation + (-(uintptr_t)scratch->allocation & 63);
}

void ls_report(ls_hook *hook, uint64_t what) {
    uint64_t seen;
    do seen = ls_load(&hook->reports);
    while (!ls_swap(&hook->reports, seen, seen | what));
}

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
    if (2 * hook->record_count >= hook->record_slots && !grow(hook)) {
        ls_report(hook, LS_FAILED_MEMORY);
        return NULL;
    }
    ls_record **slot = slot_of(hook->records, hook->record_slots, tensor);
    if (*slot || !create) return *slot;
    if (!(*slot = calloc(1, sizeof **slot))) {
        ls_report(hook, LS_FAILED_MEMORY);
        return NULL;
    }
    (*slot)->tensor = tensor;
    hook->record_count++;
    return *slot;
}

static uint8_t *allocate(ls_hook *hook, size_t bytes) {
    ls_slab *slab = hook->slabs;
    bytes = LS_ROUND_UP(bytes, 64);
    if (!slab || slab->bytes - slab->used < bytes) {
        if (!(slab = calloc(1, sizeof *slab))) return NULL;
        slab->bytes = LS_MAX(bytes, SLAB_BYTES);
        if (!(slab->pages = ls_pages_new(slab->bytes))) {
            free(slab);
            return NULL;
        }
        slab->next = hook->slabs;
        hook->slabs = slab;
    }
    slab->used += bytes;
    return slab->pages + slab->used - bytes;
}

static uint64_t packed_bytes;

uint64_t ls_packed_bytes(void) { return ls_load(&packed_bytes); }

typedef struct {
    ls_job job;
    const ls_tensor *weights;
    const ls_isa *isa;
    uint8_t *panels;
    int64_t per_matrix, left;
    size_t panel_bytes;
} packing;

static int64_t begin_packing(ls_job *job, int thread) {
    packing *all = (packing *)job;
    const int64_t items = all->left;
    all->left = 0;
    return items;
}

static void pack_one(ls_job *job, int64_t panel, int thread) {
    const packing *all = (packing *)job;
    const ls_tensor *w = all->weights;
    const int64_t row = panel % all->per_matrix * LS_PANEL;
    ls_pack_panel(all->isa, w->type,
                  (const uint8_t *)w->data + (size_t)(panel / all->per_matrix) * w->nb[2] + (size_t)row * w->nb[1],
                  w->nb[1], (int)LS_MIN(w->ne[1] - row, LS_PANEL), w->ne[0],
                  all->panels + (size_t)panel * all->panel_bytes);
}

bool ls_is_packable(const ls_hook *hook, const ls_tensor *w) {
    return hook->options & LS_TILES && ls_format_of(w->type) && !w->op && !w->view_src && w->ne[3] == 1 && w->buffer &&
           hook->engine->buffer_usage(w->buffer) == LS_USAGE_WEIGHTS;
}

/* The file's copy is given back to the system at once, so memory never holds more than one matrix twice. */
const uint8_t *ls_panels_of(ls_hook *hook, const ls_tensor *w) {
    const ls_format *f = ls_format_of(w->type);
    if (!(hook->options & LS_REPACK) || !ls_is_packable(hook, w)) return NULL;
    ls_record *record = ls_record_of(hook, w, true);
    if (!record || record->panels) return record ? record->panels : NULL;
    packing all = {{.advance = begin_packing, .run = pack_one},
                   w,
                   hook->isa,
                   NULL,
                   LS_CEIL(w->ne[1], LS_PANEL),
                   LS_CEIL(w->ne[1], LS_PANEL) * w->ne[2],
                   ls_panel_bytes(*f, w->ne[0])};
    const size_t bytes = (size_t)all.left * all.panel_bytes;
    if (!(all.panels = allocate(hook, bytes))) {
        ls_report(hook, LS_FAILED_MEMORY);
        return NULL;
    }
    ls_pool_run(&all.job, hook->threads);
    ls_add(&packed_bytes, w->nb[3]);
    if (!strcmp(hook->engine->buffer_name(w->buffer), "CPU_Mapped")) ls_pages_evict(w->data, w->nb[3]);
    if (hook->options & LS_LOCK && !ls_pages_lock(all.panels, bytes)) ls_report(hook, LS_FAILED_LOCK);
    return record->panels = all.panels;
}

void ls_free_records(ls_hook *hook) {
    for (size_t i = 0; i < hook->record_slots; i++) {
        if (!hook->records[i]) continue;
        free(hook->records[i]->positions);
        free(hook->records[i]->log);
        free(hook->records[i]);
    }
    free(hook->records);
    for (ls_slab *slab = hook->slabs, *next; slab; slab = next) {
        next = slab->next;
        ls_pages_free(slab->pages, slab->bytes);
        free(slab);
    }
}
