/* Runs graphs that graph_recorder.py took from llama.cpp, so that whole models run where llama.cpp is not built.
 * Reads a recording from stdin, and prints "instruction-set logits-in-hexadecimal" for each row of each pass. */
#include "support.h"

enum {
    TYPE,
    BUFFER,
    BYTES,
    TENSOR,
    PASS
}; /* a record is one of these, two numbers, and the size of the bytes that follow */
enum { MOST_BUFFERS = 64, MOST_TENSORS = 8192 };

typedef struct {
    uint8_t *base;
    size_t bytes;
    int usage;
} buffer;

/* Number 0 of each stands for NULL. */
static buffer buffers[MOST_BUFFERS];
static ls_tensor tensors[MOST_TENSORS], *nodes[MOST_TENSORS];

static const char *op_name(const ls_tensor *t) { return op_names[(uintptr_t)t->extra]; }
static int usage(void *b) { return ((buffer *)b)->usage; }
static void *base(void *b) { return ((buffer *)b)->base; }
static size_t bytes(void *b) { return ((buffer *)b)->bytes; }

/* ---- Records ---- */

static ls_tensor *tensor_at(uintptr_t number) {
    REQUIRE(number < MOST_TENSORS);
    return number ? tensors + number : NULL;
}

/* ggml's own struct with numbers in place of pointers, and then the name of its operation. */
static void read_tensor(ls_tensor *t, const uint8_t *from) {
    uintptr_t op = 0;
    memcpy(t, from, sizeof *t);
    while (op < OP_OTHER && strcmp(op_names[op], (const char *)from + sizeof *t)) op++;
    t->extra = (void *)op;
    t->buffer = t->buffer ? buffers + (uintptr_t)t->buffer : NULL;
    t->data = t->buffer ? (uint8_t *)base(t->buffer) + (uintptr_t)t->data : NULL;
    t->view_src = tensor_at((uintptr_t)t->view_src);
    for (size_t i = 0; i < sizeof t->src / sizeof *t->src; i++) t->src[i] = tensor_at((uintptr_t)t->src[i]);
}

/* The count of threads keeps changing, which must change nothing. */
static void run_pass(ls_hook *hook, const ls_tensor *logits, const uint8_t *numbers, int count) {
    static int threads;
    for (int i = 0; i < count; i++) nodes[i] = tensor_at(ls_u32(numbers + 4 * i));
    threads++;
    ls_hook_prepare(hook, threads % 3 + 1, threads % 2, NULL, NULL);
    ls_run_nodes(hook, nodes, count);
    REQUIRE(!ls_hook_reports(hook));
    for (int64_t row = 0; row < logits->ne[1]; row++) {
        printf("%s ", hook->isa->name);
        for (size_t i = 0; i < logits->nb[1]; i++) printf("%02x", ((const uint8_t *)ls_row_at(logits, row, 0, 0))[i]);
        printf("\n");
    }
}

static void replay(int isa, const uint8_t *at, const uint8_t *end) {
    ls_hook *hook = ls_hook_new(&engine, isa, LS_REPACK | LS_TILES);
    for (uint64_t head[4]; at < end; at += head[3]) {
        memcpy(head, at, sizeof head);
        at += sizeof head;
        const uint64_t kind = head[0], number = head[1], more = head[2];
        if (kind == TYPE) {
            engine.types[number] = (ls_type){
                (int64_t)(more >> 32), (uint32_t)more, no_to_float, no_from_float, no_dot, T_F32, head[3] ? at : NULL};
        } else if (kind == BUFFER) {
            REQUIRE(number < MOST_BUFFERS);
            buffers[number] = (buffer){ls_pages_new(more), more, *at};
        } else if (kind == BYTES) {
            memcpy(buffers[number].base + more, at, head[3]);
        } else if (kind == TENSOR) {
            read_tensor(tensor_at(number), at);
        } else {
            run_pass(hook, tensor_at(number), at, (int)more);
        }
    }
    ls_hook_free(hook);
    for (buffer *b = buffers; b < buffers + MOST_BUFFERS; *b++ = (buffer){0})
        if (b->base) ls_pages_free(b->base, b->bytes);
}

int main(int count, char **arguments) {
    static uint8_t recording[32 << 20];
    const size_t size = fread(recording, 1, sizeof recording, stdin);
    REQUIRE(size < sizeof recording);
    engine = (ls_engine){.op_name = op_name,
                         .graph_bytes = 64,
                         .buffer_usage = usage,
                         .buffer_name = buffer_name,
                         .buffer_base = base,
                         .buffer_bytes = bytes};
    for (int isa = 0; ls_isa_name(isa); isa++)
        if (is_wanted(isa, count, arguments)) replay(isa, recording, recording + size);
    return 0;
}
