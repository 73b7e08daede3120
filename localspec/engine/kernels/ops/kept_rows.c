/* A compact copy of some rows of the output matrix, which a draft model multiplies in place of the whole.
 * These functions are called between passes. */
#include <stdlib.h>

#include "graph/hook.h"

bool ls_is_output_matrix(const ls_tensor *w) {
    return !w->op && !w->view_src && w->ne[2] == 1 && w->ne[3] == 1 &&
           (!strcmp(w->name, "output.weight") || !strcmp(w->name, "token_embd.weight")); /* the second if tied */
}

/* A field of a panel in which each row has `width` bytes of every 16 * width. Returns where it ends. */
LS_INLINE size_t copy_lane(uint8_t *to, size_t to_row, const uint8_t *from, size_t from_row, size_t at, size_t bytes,
                           size_t width) {
    for (const size_t end = at + bytes; at < end; at += LS_PANEL * width)
        memcpy(to + at + to_row * width, from + at + from_row * width, width);
    return at;
}

/* From panel to panel, since the file's own copy has been given back. */
static void copy_packed_row(ls_format f, int64_t k, uint8_t *to, size_t to_row, const uint8_t *from, size_t from_row) {
    const size_t bytes = ls_panel_bytes(f, k);
    to += to_row / LS_PANEL * bytes;
    to_row %= LS_PANEL;
    from += from_row / LS_PANEL * bytes;
    from_row %= LS_PANEL;
    if (ls_is_float(f)) {
        copy_lane(to, to_row, from, from_row, 0, bytes, (size_t)f.bytes);
        return;
    }
    for (size_t at = 0; at < bytes;) {
        at = copy_lane(to, to_row, from, from_row, at, (size_t)ls_group_scales_at(f), (size_t)ls_scale_bytes(f));
        at = copy_lane(to, to_row, from, from_row, at, (size_t)(ls_codes_at(f) - ls_group_scales_at(f)), 1);
        at = copy_lane(to, to_row, from, from_row, at, (size_t)(ls_block_bytes(f) - ls_codes_at(f)), 4);
    }
}

void ls_free_kept(ls_kept *kept) {
    if (kept->rows) ls_pages_free(kept->rows, kept->bytes);
    free(kept->ids);
    *kept = (ls_kept){.weights = kept->weights, .panels = kept->panels};
}

/* Forget any kept rows and make room for `capacity`. False unless a pass has run an output matrix of `width` rows here.
 */
bool ls_kept_reserve(ls_hook *hook, int64_t width, int64_t capacity) {
    ls_kept *kept = &hook->kept;
    const ls_tensor *w = kept->weights;
    ls_free_kept(kept);
    if (!w || w->ne[1] != width || capacity < 1) return false;
    const size_t panel_bytes = kept->panels ? ls_panel_bytes(*ls_format_of(w->type), w->ne[0]) : LS_PANEL * w->nb[1];
    kept->bytes = (size_t)LS_CEIL(capacity, LS_PANEL) * panel_bytes;
    kept->rows = ls_pages_new(kept->bytes);
    kept->ids = calloc((size_t)capacity, sizeof *kept->ids);
    if (!kept->rows || !kept->ids) {
        ls_free_kept(kept);
        ls_report(hook, LS_FAILED_MEMORY);
        return false;
    }
    kept->capacity = capacity;
    return true;
}

/* Keep row `id` at `place`: the next free one, or one whose row is then dropped. */
bool ls_kept_add(ls_hook *hook, int64_t place, int32_t id) {
    ls_kept *kept = &hook->kept;
    const ls_tensor *w = kept->weights;
    if (place < 0 || place > kept->count || place >= kept->capacity || id < 0 || id >= w->ne[1]) return false;
    if (kept->panels)
        copy_packed_row(*ls_format_of(w->type), w->ne[0], kept->rows, (size_t)place, kept->panels, (size_t)id);
    else memcpy(kept->rows + (size_t)place * w->nb[1], (const uint8_t *)w->data + (size_t)id * w->nb[1], w->nb[1]);
    kept->ids[place] = id;
    kept->count = LS_MAX(kept->count, place + 1);
    return true;
}

void ls_kept_use(ls_hook *hook, bool on) { hook->kept.trimmed = on && hook->kept.count; }
