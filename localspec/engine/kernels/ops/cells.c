/* What the cells of a cache hold, so that attention can go by position whichever cells llama.cpp chose.
 *
 * The graph does not say. But a token's mask shows the cells before it, so its parent is the one of those with the
 * highest position, and its own position is one more. That holds for chains, trees and shared prefixes alike.
 */
#include <stdlib.h>

#include "graph/program.h"

enum { NARROW_CELL = 512, NARROW_CELLS = 4096 }; /* bytes, of which that many cells fill a huge page */
enum { MOST_TILE_TOKENS = 32 };                  /* share each read of a key or value */

bool ls_writes_cache(const ls_tensor *set_rows) {
    const ls_tensor *cache = set_rows->view_src, *cells = set_rows->src[1];
    return cache && !cache->op && !cells->op && cells->type == T_I64 && set_rows->ne[1] == cache->ne[1] &&
           cache->ne[2] == 1 && cache->buffer && cache->buffer != cells->buffer; /* or it is a graph's own tensor */
}

/* The list is copied, because ggml may reuse its memory before attention runs. */
static int64_t note_fresh_cells(ls_program *p, ls_step *step) {
    ls_record *record = step->detail;
    const ls_tensor *cells = step->node->t.src[1];
    const int64_t size = record->tensor->ne[1];
    record->fresh_count = LS_MIN(cells->ne[0], size);
    record->placed = false;
    for (int64_t i = 0; i < record->fresh_count; i++) {
        const int64_t cell = ((const int64_t *)cells->data)[i];
        record->fresh[i] = (int32_t)LS_MAX(LS_MIN(cell, size - 1), 0);
        record->positions[record->fresh[i]] = -1;
    }
    return 0;
}

/* At the first write nothing is cached, so the zeros that llama.cpp wrote can go back to the system. They return as
 * huge pages, because a cell can fill a small one, and then every cell would miss the TLB. */
static void renew_buffer(ls_hook *hook, void *buffer) {
    if (!ls_record_of(hook, buffer, false) && ls_record_of(hook, buffer, true))
        ls_pages_renew(hook->engine->buffer_base(buffer), hook->engine->buffer_bytes(buffer));
}

/* Caches that are written through the same list of cells form a family, whose first keeps the records. */
void ls_track_write(ls_program *p, const ls_node *set_rows) {
    const ls_tensor *cache = set_rows->t.view_src, *cells = set_rows->t.src[1];
    ls_record *record = ls_writes_cache(&set_rows->t) ? ls_record_of(p->hook, cache, true) : NULL;
    if (!record) return;
    if (!record->leader) {
        renew_buffer(p->hook, cache->buffer);
        /* Or a short text in a long context would take a huge page of every cache. */
        if (cache->nb[1] < NARROW_CELL)
            ls_pages_keep_small(cache->data, LS_MIN(cache->nb[2], NARROW_CELLS * cache->nb[1]));
    }
    for (int i = 0; i < p->family_count; i++)
        if (p->families[i].cells == cells && p->families[i].leader->tensor->ne[1] == cache->ne[1]) {
            record->leader = p->families[i].leader;
            return;
        }
    record->leader = record;
    if (!record->positions && !(record->positions = calloc(3 * (size_t)cache->ne[1], sizeof(int32_t)))) {
        ls_report(p->hook, LS_FAILED_MEMORY);
        return;
    }
    record->parents = record->positions + cache->ne[1];
    record->fresh = record->parents + cache->ne[1];
    if (p->family_count < LS_CACHE_FAMILIES) {
        p->families[p->family_count].cells = cells;
        p->families[p->family_count++].leader = record;
    }
    ls_add_step(p, set_rows, (ls_step){.begin = note_fresh_cells, .detail = record, .tracks_cells = true});
}

/* NULL if the keys are no cache of llama.cpp's: then the mask's columns are the positions. */
static ls_record *leader_of(ls_hook *hook, const ls_tensor *attention) {
    const ls_tensor *keys = attention->src[LS_KEYS], *cache = keys->view_src;
    const ls_record *record = cache && keys->nb[1] == cache->nb[1] ? ls_record_of(hook, cache, false) : NULL;
    return record ? record->leader : NULL;
}

static const uint16_t *mask_of(const ls_tensor *attention, int64_t slice, int64_t token) {
    return ls_row_at(attention->src[LS_MASK], token, 0, slice % attention->src[LS_MASK]->ne[3]);
}

/* Negative for padding. */
static int32_t cell_of(const ls_tensor *attention, int64_t slice, int64_t column) {
    const ls_tensor *list = attention->src[LS_CELL_LIST];
    return list ? ((const int32_t *)ls_row_at(list, slice, 0, 0))[column] : (int32_t)column;
}

static void place_fresh_cells(const ls_tensor *attention, ls_record *record) {
    const int64_t tokens = attention->src[LS_QUERIES]->ne[1], columns = attention->src[LS_MASK]->ne[0];
    for (int64_t i = 0; i < record->fresh_count; i++) {
        const uint16_t *mask = mask_of(attention, i / tokens, i % tokens);
        int32_t parent = -1, position = -1;
        for (int64_t column = 0, slice = i / tokens; column < columns; column++) {
            const int32_t cell = mask[column] == LS_MASKED ? -1 : cell_of(attention, slice, column);
            if (cell >= 0 && record->positions[cell] > position) {
                parent = cell;
                position = record->positions[cell];
            }
        }
        record->positions[record->fresh[i]] = position + 1;
        record->parents[record->fresh[i]] = parent;
    }
    record->placed = true;
}

/* A tile ends where another request's tokens begin, since those see other cells. */
static int tile_length(const ls_record *record, int64_t first, int64_t left) {
    const int most = (int)LS_CEIL(left, LS_CEIL(left, MOST_TILE_TOKENS));
    for (int count = 1; record && count < most; count++) {
        const int32_t parent = record->parents[record->fresh[first + count]];
        int at = count - 1;
        while (at >= 0 && record->fresh[first + at] != parent) at--;
        if (at < 0 && (!first || parent != record->fresh[first - 1])) return count;
    }
    return most;
}

/* Without a cache, texts lie side by side, and a later one begins where no token sees across. */
static bool begins_text(const ls_tensor *attention, int64_t slice, int64_t token) {
    const uint16_t *mask = mask_of(attention, slice, token);
    if (attention->src[LS_CELL_LIST] || token >= attention->src[LS_MASK]->ne[0] || mask[token] == LS_MASKED)
        return false;
    if (mask_of(attention, slice, token - 1)[token] != LS_MASKED) return false;
    while (token && mask[token - 1] == LS_MASKED) token--;
    return !token;
}

/* Ends the tile where another text begins. Returns what to add to the columns so that its own begins a span. */
static int32_t keep_to_text(const ls_tensor *attention, ls_tile *tile, int32_t shift) {
    for (int t = 1; t < tile->tokens; t++)
        if (begins_text(attention, tile->slice, tile->first_token + t)) tile->tokens = t;
    const int64_t first = tile->first_token;
    return !first || begins_text(attention, tile->slice, first) ? (int32_t)(LS_ROUND_UP(first, LS_SPAN) - first)
                                                                : shift;
}

typedef struct {
    int32_t column, cell, position;
} seen_cell;

/* By counting, since the positions are dense. `spare` has room for as many as `seen`. */
static seen_cell *sort_by_position(ls_program *p, seen_cell *seen, int count, seen_cell *spare) {
    int32_t low = seen->position, high = low;
    for (int i = 0; i < count; i++) {
        low = LS_MIN(low, seen[i].position);
        high = LS_MAX(high, seen[i].position);
    }
    int32_t *starts = ls_reserve(p->hook, &p->partials, (size_t)(high - low + 2) * sizeof *starts);
    if (!starts) return seen;
    memset(starts, 0, (size_t)(high - low + 2) * sizeof *starts);
    for (int i = 0; i < count; i++) starts[seen[i].position - low + 1]++;
    for (int32_t i = 0; i < high - low; i++) starts[i + 1] += starts[i];
    for (int i = 0; i < count; i++) spare[starts[seen[i].position - low]++] = seen[i];
    return spare;
}

/* `seen` has room for twice the mask's columns. */
static seen_cell *list_seen(ls_program *p, const ls_tensor *attention, const ls_record *record, const ls_tile *tile,
                            int32_t shift, seen_cell *seen, int *count) {
    const ls_tensor *mask = attention->src[LS_MASK];
    const uint8_t *rows = (const uint8_t *)mask_of(attention, tile->slice, tile->first_token);
    bool sorted = true;
    int n = 0;
    for (int32_t column = 0; column < mask->ne[0]; column++) {
        int t = tile->tokens - 1;
        while (t >= 0 && ls_u16(rows + (size_t)t * mask->nb[1] + 2 * (size_t)column) == LS_MASKED) t--;
        const int32_t cell = t < 0 ? -1 : cell_of(attention, tile->slice, column);
        if (cell < 0) continue;
        seen[n] = (seen_cell){column, cell, record ? LS_MAX(record->positions[cell], 0) : column + shift};
        sorted &= !n || seen[n - 1].position <= seen[n].position;
        n++;
    }
    *count = n;
    return sorted ? seen : sort_by_position(p, seen, n, seen + mask->ne[0]);
}

static int span_length(const seen_cell *seen, int left) {
    int length = 1;
    while (length < left && seen[length].position / LS_SPAN == seen->position / LS_SPAN) length++;
    return length;
}

static void fill_span(const ls_tensor *attention, const ls_tile *tile, int span, const seen_cell *seen, int length) {
    const int start = tile->span_starts[span], padded = tile->span_starts[span + 1] - start;
    uint16_t *masks = tile->masks + (size_t)start * (size_t)tile->tokens;
    uint8_t *sees = memset(tile->sees + (size_t)start / LS_CELLS * (size_t)tile->tokens, 0,
                           (size_t)(padded / LS_CELLS * tile->tokens));
    for (int j = 0; j < padded + LS_CELLS; j++) tile->cells[start + j] = seen[LS_MIN(j, length - 1)].cell;
    for (int t = 0; t < tile->tokens; t++) {
        const uint16_t *mask = mask_of(attention, tile->slice, tile->first_token + t);
        for (int j = 0; j < padded; j++) {
            masks[t * padded + j] = j < length ? mask[seen[j].column] : LS_MASKED;
            sees[(t * padded + j) / LS_CELLS] += masks[t * padded + j] != LS_MASKED;
        }
    }
}

static bool fill_tile(ls_program *p, const ls_tensor *attention, ls_tile *tile, const seen_cell *seen, int count) {
    size_t spans = 0, cells = 0;
    for (int at = 0, length; at < count; at += length, spans++) {
        length = span_length(seen + at, count - at);
        cells += (size_t)LS_ROUND_UP(length, LS_CELLS);
    }
    const size_t pairs = cells * (size_t)tile->tokens;
    tile->span_starts =
        ls_reserve(p->hook, &tile->memory,
                   (spans + 1 + cells + LS_CELLS) * sizeof(int32_t) + pairs * sizeof(uint16_t) + pairs / LS_CELLS);
    if (!tile->span_starts) return false;
    tile->cells = tile->span_starts + spans + 1;
    tile->masks = (uint16_t *)(tile->cells + cells + LS_CELLS);
    tile->sees = (uint8_t *)(tile->masks + pairs);
    tile->span_starts[0] = 0;
    tile->spans = (int)spans;
    tile->widest_span = 0;
    for (int at = 0, span = 0, length; at < count; at += length, span++) {
        length = span_length(seen + at, count - at);
        tile->span_starts[span + 1] = tile->span_starts[span] + LS_ROUND_UP(length, LS_CELLS);
        tile->widest_span = LS_MAX(tile->widest_span, LS_ROUND_UP(length, LS_CELLS));
        fill_span(attention, tile, span, seen + at, length);
    }
    return true;
}

static ls_tile *add_tile(ls_program *p, struct ls_view *view) {
    if (view->count == view->room) {
        ls_tile *more = realloc(view->tiles, (size_t)(view->room + 16) * sizeof *more);
        if (!more) {
            ls_report(p->hook, LS_FAILED_MEMORY);
            return NULL;
        }
        memset(more + view->room, 0, 16 * sizeof *more);
        view->tiles = more;
        view->room += 16;
    }
    return view->tiles + view->count++;
}

static int64_t build_view(ls_program *p, ls_step *step) {
    const ls_tensor *attention = &step->node->t, *q = attention->src[LS_QUERIES];
    struct ls_view *view = step->detail;
    ls_record *record = leader_of(p->hook, attention);
    const bool own_tokens = record && record->fresh_count == q->ne[1] * q->ne[3];
    if (own_tokens && !record->placed) place_fresh_cells(attention, record);
    seen_cell *room = ls_reserve(p->hook, &p->lists, 2 * (size_t)attention->src[LS_MASK]->ne[0] * sizeof *room);
    const int64_t tokens = q->ne[1] - (p->hook->padded && q->ne[1] == 2);
    int32_t shift = 0;
    view->count = 0;
    for (int64_t slice = 0; room && slice < q->ne[3]; slice++)
        for (int64_t first = 0; first < tokens;) {
            ls_tile *tile = add_tile(p, view);
            int count;
            if (!tile) return 0;
            tile->slice = slice;
            tile->first_token = first;
            tile->tokens = tile_length(own_tokens ? record : NULL, slice * q->ne[1] + first, tokens - first);
            if (!record) shift = keep_to_text(attention, tile, shift);
            first += tile->tokens;
            const seen_cell *seen = list_seen(p, attention, record, tile, shift, room, &count);
            if (!fill_tile(p, attention, tile, seen, count)) return 0;
        }
    return 0;
}

/* Layers that share a mask share its view. */
struct ls_view *ls_view_for(ls_program *p, const ls_node *node) {
    const ls_tensor *attention = &node->t;
    const ls_record *record = leader_of(p->hook, attention);
    for (struct ls_view *view = p->views; view < p->views + LS_MIN(p->view_count, LS_VIEWS); view++)
        if (view->mask == attention->src[LS_MASK] && view->record == record) return view;
    struct ls_view *view = p->views + p->view_count++ % LS_VIEWS;
    view->mask = attention->src[LS_MASK];
    view->record = record;
    ls_add_step(p, node, (ls_step){.begin = build_view, .detail = view, .tracks_cells = true});
    return view;
}

void ls_free_view(struct ls_view *view) {
    for (int i = 0; i < view->room; i++) free(view->tiles[i].memory.allocation);
    free(view->tiles);
}

/* ---- Moving cached tokens out and in. A token is its rows of all the caches, in the graph's order. ---- */

/* The records of the keys beside which a node's rows are read, or NULL. */
static const ls_record *records_for(ls_program *p, const ls_node *write) {
    for (const ls_node *node = write; node < p->nodes + p->node_count; node++)
        if (node->op == OP_FLASH_ATTN_EXT && (node->t.src[LS_KEYS]->view_src == write->t.view_src ||
                                              node->t.src[LS_VALUES]->view_src == write->t.view_src))
            return leader_of(p->hook, &node->t);
    return NULL;
}

/* The snapshots of a recurrent state are written in the same way, but are no part of a token. */
static bool is_cache_write(const ls_node *node) {
    if (node->op != OP_SET_ROWS || !(node->t.flags & (LS_FLAG_COMPUTE | LS_FLAG_OURS))) return false;
    const ls_tensor *cache = ls_root(&node->t);
    return !cache->op && strncmp(cache->name, "cache_r_", 8) && strncmp(cache->name, "cache_ple_r_", 12);
}

/* By the last graph. 0 if it has no cache that can be moved, or one that cannot. */
size_t ls_token_bytes(ls_hook *hook) {
    ls_program *p = hook->program;
    return p->compiled ? p->token_bytes : 0;
}

size_t ls_count_token_bytes(ls_program *p) {
    size_t bytes = 0;
    for (const ls_node *node = p->nodes; node < p->nodes + p->node_count; node++) {
        if (!is_cache_write(node)) continue;
        if (!ls_writes_cache(&node->t) || !records_for(p, node)) return 0;
        bytes += node->t.nb[1];
    }
    return bytes;
}

/* Until it is called with NULL, passes compute nothing. `rows` holds positions `start` to `stop`, and the next pass
 * follows `length` tokens. Inwards, its tokens take their rows from there. Outwards, it has one token, and those
 * positions are copied from the tokens before it. */
void ls_hook_transfer(ls_hook *hook, uint8_t *rows, int64_t start, int64_t stop, int64_t length, bool out) {
    hook->transfer = (ls_transfer){rows, start, stop, length, out};
}

void ls_move_cells(ls_program *p) {
    const ls_transfer *move = &p->hook->transfer;
    uint8_t *rows = move->rows;
    bool whole = p->token_bytes != 0;
    for (const ls_node *node = p->nodes; whole && node < p->nodes + p->node_count; node++) {
        if (!is_cache_write(node)) continue;
        const ls_record *record = records_for(p, node);
        const size_t bytes = node->t.nb[1];
        if (move->out) {
            int32_t cell = record->parents[record->fresh[0]];
            for (int64_t position = record->positions[record->fresh[0]] - 1; position >= move->start && whole;
                 position--, cell = record->parents[cell]) {
                if (!(whole = cell >= 0 && record->positions[cell] == position)) break;
                if (position < move->stop)
                    memcpy(rows + (size_t)(position - move->start) * p->token_bytes, ls_row_at(&node->t, cell, 0, 0),
                           bytes);
            }
            whole &= record->positions[record->fresh[0]] == move->length;
        }
        for (int64_t i = 0; !move->out && i < record->fresh_count && whole; i++) {
            const int64_t position = record->positions[record->fresh[i]];
            if ((whole = position == move->length + i && position >= move->start && position < move->stop))
                memcpy(ls_row_at(&node->t, record->fresh[i], 0, 0),
                       rows + (size_t)(position - move->start) * p->token_bytes, bytes);
        }
        rows += bytes;
    }
    if (!whole) ls_report(p->hook, LS_FAILED_OTHER);
}
