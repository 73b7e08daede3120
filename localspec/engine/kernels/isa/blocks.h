/* Takes GGUF blocks apart and writes them as panels (formats.h), for LANES rows at once.
 *
 * A lane holds 32 bits of one row, so a quad of codes is one lane and every step is the same for any LANES.
 * The including file defines `vi`, its operations, `vi_load_rows` and the stores. pack.c does so for one lane.
 */
#pragma once

/* Bits [from, from + bits) of each byte, moved to bit `to`. */
LS_INLINE vi byte_field(vi bytes, int from, int bits, int to) {
    const vi moved = from > to ? vi_shift_right(bytes, from - to) : vi_shift_left(bytes, to - from);
    return vi_and(moved, vi_splat(0x01010101u * (((1u << bits) - 1) << to)));
}

/* The same block of LANES rows. */
typedef struct {
    const uint8_t *first;
    size_t stride;
} row_blocks;

/* Each is in the low bits of its lanes, under bits of no meaning. */
typedef struct {
    vi scale, floor, group_scales[16], group_floors[8];
} block_scales;

LS_INLINE void load_words(row_blocks b, int at, int count, vi *words) {
    LS_FOR(int i = 0; i < count; i += 4) vi_load_rows(b.first + at + 4 * i, b.stride, words + i);
}

/* Loads are 16 bytes wide, and must stay within the block. */
LS_INLINE vi load_word(ls_format f, row_blocks b, int at) {
    const int back = at + 16 > f.bytes ? 3 : 0;
    vi words[4];
    load_words(b, at - 4 * back, 4, words);
    return words[back];
}

LS_INLINE void spread_bytes(vi word, vi *four) {
    LS_FOR(int i = 0; i < 4; i++) four[i] = vi_shift_right(word, 8 * i);
}

/* Of bytes below 64. */
LS_INLINE vi less_32(vi bytes) { return vi_xor(vi_add(bytes, vi_splat(0x60606060)), vi_splat(0x80808080u)); }

LS_INLINE void read_scales(ls_format f, row_blocks b, block_scales *s) {
    const int at = f.type == T_Q2_K ? 80 : f.type == T_Q3_K ? 106 : f.type == T_Q6_K ? 206 : 0;
    const vi halves = load_word(f, b, at);
    vi w[4];
    s->scale = at > 80 ? vi_shift_right(halves, 16) : halves;
    s->floor = vi_xor(vi_shift_right(halves, 16), vi_splat(ls_is_grouped(f) ? 0x8000 : 0)); /* theirs is subtracted */
    switch (f.type) {
    case T_MXFP4: { /* the table holds doubled values, so any exponent but 0 goes down by one */
        const vi lower = vi_add(vi_and(halves, vi_splat(255)), vi_splat(255));
        s->scale = vi_add(lower, vi_xor(vi_shift_right(lower, 8), vi_splat(1)));
        break;
    }
    case T_Q2_K:
    case T_Q6_K:
        load_words(b, f.type == T_Q6_K ? 192 : 0, 4, w);
        LS_FOR(int i = 0; i < 4; i++) spread_bytes(w[i], s->group_scales + 4 * i);
        break;
    case T_Q3_K: /* sixteen 6-bit scales in the twelve bytes from 96 */
        load_words(b, 92, 4, w);
        LS_FOR(int i = 0; i < 4; i++) {
            const vi scales = vi_or(byte_field(w[1 + i % 2], i / 2 * 4, 4, 0), byte_field(w[3], 2 * i, 2, 4));
            spread_bytes(less_32(scales), s->group_scales + 4 * i);
        }
        break;
    case T_Q4_K:
    case T_Q5_K: /* eight 6-bit scales and eight 6-bit floors in the twelve bytes from 4 */
        load_words(b, 0, 4, w);
        LS_FOR(int i = 0; i < 2; i++) {
            vi *to = i ? s->group_floors : s->group_scales;
            spread_bytes(byte_field(w[1 + i], 0, 6, 0), to);
            spread_bytes(vi_or(byte_field(w[3], 4 * i, 4, 0), byte_field(w[1 + i], 6, 2, 4)), to + 4);
        }
        break;
    case T_IQ4_XS:
        load_words(b, 0, 4, w);
        LS_FOR(int g = 0; g < 8; g++) {
            const vi low = byte_field(vi_shift_right(w[1], 4 * g), 0, 4, 0);
            s->group_scales[g] = less_32(vi_or(low, byte_field(vi_shift_right(w[0], 16 + 2 * g), 0, 2, 4)));
        }
        break;
    }
}

/* The file's own planes of a block. In the K types, `low` has runs of 32 bytes and `high` a field for each run. */
typedef struct {
    vi low[32], high[16];
} block_planes;

LS_INLINE void read_planes(ls_format f, row_blocks b, block_planes *p) {
    const int bits = f.low == 6 ? 4 : f.low, words = f.block * bits / 32;
    const int low_at = f.type == T_Q6_K ? 0 : f.type == T_Q2_K ? 16 : f.type == T_Q3_K ? 32 : f.bytes - 4 * words;
    load_words(b, low_at, words, p->low);
    if (f.type == T_Q6_K) load_words(b, 128, 16, p->high);
    else if (f.high && ls_is_grouped(f)) load_words(b, f.type == T_Q5_K ? 16 : 0, 8, p->high);
    else if (f.high) p->high[0] = load_word(f, b, f.bytes - 20);
}

/* Whether a run's four bits lie in the file as they do in a panel. */
LS_INLINE bool has_panel_order(ls_format f) { return f.low == 4 && (!ls_is_grouped(f) || f.table); }

/* Q8_0's codes stay signed: the kernels add `zero` only if their instructions need it. */
LS_INLINE vi low_quad(ls_format f, const block_planes *p, int run, int j) {
    if (f.low == 8) return p->low[j];
    if (f.low == 2) return byte_field(p->low[run / 4 * 8 + j], run % 4 * 2, 2, 0);
    if (has_panel_order(f)) return byte_field(p->low[4 * run + j % 4], j / 4 * 4, 4, 0);
    if (f.low == 4) return byte_field(p->low[run / 2 * 8 + j], run % 2 * 4, 4, 0);
    const vi low = byte_field(p->low[run / 4 * 16 + run % 2 * 8 + j], run % 4 / 2 * 4, 4, 0);
    return vi_or(low, byte_field(p->high[run / 4 * 8 + j], run % 4 * 2, 2, 4));
}

/* The high bit of each code of a quad, at bit `to`. */
LS_INLINE vi high_quad(ls_format f, const block_planes *p, int run, int j, int to) {
    if (ls_is_grouped(f)) return byte_field(p->high[j], run, 1, to);
    vi bits = vi_and(vi_shift_right(p->high[0], 4 * j), vi_splat(15)); /* bit i of the word is that of code i */
    bits = vi_or(bits, vi_shift_left(bits, 7));
    return byte_field(vi_or(bits, vi_shift_left(bits, 14)), 0, 1, to);
}

/* Each pair of the fourth quad's bits is set right by the two free bits of one slice. */
LS_INLINE void write_six_bits(const vi quads[4], uint8_t *to) {
    vi wrong = quads[3];
    LS_FOR(int i = 0; i < 3; i++) wrong = vi_xor(wrong, vi_shift_right(quads[i], 2 * i + 2));
    LS_FOR(int i = 0; i < 3; i++) vi_store(to + i * LS_SLICE, vi_or(quads[i], byte_field(wrong, 4 - 2 * i, 2, 6)));
}

LS_INLINE void write_run(ls_format f, const block_planes *p, int run, uint8_t *to) {
    vi quads[8], high = vi_splat(0);
    LS_FOR(int j = 0; j < 8; j++) {
        quads[j] = low_quad(f, p, run, j);
        if (f.high) high = vi_or(high, high_quad(f, p, run, j, j));
    }
    if (f.high) vi_store(to + f.low * LS_SLICE, high);
    if (f.low == 6) {
        write_six_bits(quads, to);
        write_six_bits(quads + 4, to + 3 * LS_SLICE);
        return;
    }
    LS_FOR(int slice = 0; slice < f.low; slice++) {
        vi word = quads[slice];
        LS_FOR(int j = slice + f.low; j < 8; j += f.low) word = vi_or(word, vi_shift_left(quads[j], j - slice));
        vi_store(to + slice * LS_SLICE, has_panel_order(f) ? p->low[4 * run + slice] : word);
    }
}

LS_INLINE void pack_block(ls_format f, row_blocks b, int lane, uint8_t *restrict to) {
    block_scales s;
    block_planes p;
    read_scales(f, b, &s);
    if (ls_scale_bytes(f) == 1) vi_store_u8(to + lane, s.scale);
    else vi_store_u16(to + 2 * lane, s.scale);
    if (f.floor) vi_store_u16(to + ls_floor_at(f) + 2 * lane, s.floor);
    LS_FOR(int g = 0; g < ls_groups(f); g++) {
        vi_store_u8(to + ls_group_scales_at(f) + g * LS_PANEL + lane, s.group_scales[g]);
        if (f.floor == FLOOR_BYTES) vi_store_u8(to + ls_group_floors_at(f) + g * LS_PANEL + lane, s.group_floors[g]);
    }
    read_planes(f, b, &p);
    LS_FOR(int run = 0; run < ls_runs(f); run++)
        write_run(f, &p, run, to + ls_codes_at(f) + run * ls_run_bytes(f) + 4 * lane);
}

/* 16 bytes of each row. */
LS_INLINE void pack_floats(ls_format f, row_blocks b, int lane, uint8_t *restrict to) {
    vi words[4];
    load_words(b, 0, 4, words);
    LS_FOR(int i = 0; i < 4; i++) {
        uint8_t *at = to + i * LS_SLICE + lane * f.bytes;
        if (f.bytes == 4) {
            vi_store(at, words[i]);
        } else {
            vi_store_u16(at, words[i]);
            vi_store_u16(at + LS_SLICE / 2, vi_shift_right(words[i], 16));
        }
    }
}

/* The next panel's rows follow in the file. They are fetched in order, as far as this one has been `done`. */
LS_INLINE void fetch_next_panel(const uint8_t *first_row, size_t stride, size_t done, int bytes) {
    const uintptr_t start = (uintptr_t)first_row + LS_PANEL * stride + done;
    LS_FOR_BY(4, int at = 0; at < bytes; at += 64) LS_PREFETCH(start + (size_t)at);
    LS_PREFETCH(start + 8192); /* a file has small pages, and this finds a later one in time */
}

/* `rows` is a multiple of LANES. */
LS_INLINE void pack_rows(ls_format f, const uint8_t *first_row, size_t stride, int rows, int64_t k, uint8_t *to) {
    const int step = ls_is_float(f) ? 16 / f.bytes : f.block, bytes = ls_is_float(f) ? 16 : f.bytes;
    size_t at = 0;
    for (; k >= step; k -= step, at += (size_t)bytes, to += ls_panel_bytes(f, step))
        LS_FOR_BY(1, int lane = 0; lane < rows; lane += LANES) {
            const row_blocks b = {first_row + (size_t)lane * stride + at, stride};
            fetch_next_panel(first_row, stride, LS_PANEL * at + (size_t)(lane * bytes), LANES * bytes);
            if (ls_is_float(f)) pack_floats(f, b, lane, to);
            else pack_block(f, b, lane, to);
        }
    for (int i = 0; i < k * rows; i++) { /* the last few floats */
        const uint8_t *from = first_row + (size_t)(i % rows) * stride + at + i / rows * f.bytes;
        memcpy(to + (i / rows * LS_PANEL + i % rows) * f.bytes, from, (size_t)f.bytes);
    }
}

static void pack(int type, const uint8_t *first_row, size_t stride, int rows, int64_t k, uint8_t *panel) {
    switch (type) {
#define X(name, ...) \
    case T_##name: pack_rows(LS_FORMAT(name, __VA_ARGS__), first_row, stride, rows, k, panel); break;
        LS_QUANTISED(X)
        LS_FLOATS(X)
#undef X
    }
}
